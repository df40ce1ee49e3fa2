//! Tries a tenant's connection as a pipeline would use it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_model::{Browse, Diagnostic, Options};

use crate::connectors;

const TIMEOUT: Duration = Duration::from_secs(40);

/// Says what has answered.
pub(super) async fn run(
    kind: &str,
    mut settings: BTreeMap<String, String>,
    bucket: Option<String>,
) -> Result<String> {
    settings.insert("type".into(), if kind == "s3" { "parquet" } else { kind }.into());
    if kind == "s3" {
        let bucket =
            bucket.ok_or_else(|| Diagnostic::new("a test of S3 needs a `bucket` to look into"))?;
        settings
            .insert("path".into(), format!("s3://{}", bucket.trim().trim_start_matches("s3://")));
    }
    let options = Options::of_pairs("the connection", ".".into(), settings);
    let late = |_| {
        Diagnostic::new(format!("there is no answer in {TIMEOUT:?}"))
            .help("check the address and the port")
    };
    tokio::time::timeout(TIMEOUT, connect(kind, &options)).await.map_err(late)?
}

/// A database may be meant as a source or as a sink, and its user may have the rights for just one.
async fn connect(kind: &str, options: &Options) -> Result<String> {
    let job = millrace_model::JobFacts {
        database: options.text("database").map(String::from),
        ..connectors::facts_without_pipeline()
    };
    if connectors::source_specs().iter().any(|spec| spec.name == kind)
        && let Ok(mut source) = connectors::source(options, &job).await
    {
        return describe(source.location(), source.as_mut()).await;
    }
    let mut sink = connectors::sink(options, &job).await?;
    let location = sink.location();
    match (sink.catalog(), options.text("url").and_then(millrace_net::plain_url)) {
        (Some(catalog), _) => describe(location, catalog).await,
        // Any request could be taken for a change.
        (None, Some(url)) => {
            let (host, port) =
                (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
            let addresses = millrace_net::admitted(host, port).await?.unwrap_or_default();
            tokio::net::TcpStream::connect(&addresses[..])
                .await
                .with_context(|| format!("cannot connect to {host}:{port}"))?;
            Ok(format!(
                "{host}:{port} takes connections. No request was sent, so its credentials are untried."
            ))
        }
        (None, None) => Ok(format!("Connected to {location}.")),
    }
}

async fn describe(location: String, catalog: &mut dyn Browse) -> Result<String> {
    let tables: usize = catalog.list().await?.values().map(Vec::len).sum();
    Ok(format!("Connected to {location}. Tables that it shows: {tables}."))
}
