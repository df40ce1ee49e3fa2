//! Posts a server's notification to its tenant's address.

use std::time::Duration;

use anyhow::Result;
use millrace_model::Diagnostic;
use millrace_net::Http;
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Gives the address's origin. No error names more of it, since its path may be a secret.
pub(super) async fn send(url: &str, body: Option<Value>) -> Result<String> {
    let url = millrace_net::plain_url(url)
        .ok_or_else(|| Diagnostic::new("`url` must be an `http` or `https` address without `@`"))?;
    let (origin, client) =
        (url.origin().ascii_serialization(), Http::new(TIMEOUT, TIMEOUT).client(&url).await?);
    if let Some(body) = body {
        let request = client
            .post(url)
            .header(CONTENT_TYPE, "application/json")
            .timeout(TIMEOUT)
            .body(body.to_string());
        let answer = request.send().await.map_err(|error| {
            Diagnostic::new(format!("cannot reach {origin}: {}", millrace_net::reason(&error)))
        })?;
        anyhow::ensure!(
            answer.status().is_success(),
            Diagnostic::new(format!("{origin} has answered {}", answer.status()))
                .help("check the address")
        );
    }
    Ok(origin)
}
