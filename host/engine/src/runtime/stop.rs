//! Giving up on work when the job is told to stop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Pause};
use tokio_util::sync::CancellationToken;

use super::Metrics;

/// Drops `work` at its next await once `stop` is cancelled, and fails as interrupted.
pub async fn unless_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    stop.run_until_cancelled(work).await.ok_or_else(Diagnostic::interrupted)?
}

/// As [`unless_stopped`], but `work` gets `grace` to end by itself.
pub(crate) async fn unless_stopped_for<T>(
    stop: &CancellationToken,
    grace: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let stopped = async {
        stop.cancelled().await;
        tokio::time::sleep(grace).await;
    };
    tokio::select! {
        biased;
        result = work => result,
        () = stopped => Err(Diagnostic::interrupted().into()),
    }
}

/// Waits, or fails as interrupted.
pub async fn pause(stop: &CancellationToken, time: Duration) -> Result<(), Diagnostic> {
    stop.run_until_cancelled(tokio::time::sleep(time)).await.ok_or_else(Diagnostic::interrupted)
}

/// How the connectors of a job with these metrics wait.
pub fn connector_pause(metrics: Arc<Metrics>, stop: CancellationToken) -> Pause {
    Arc::new(move |time| {
        let (metrics, stop) = (metrics.clone(), stop.clone());
        Box::pin(async move { Ok(metrics.however_long(pause(&stop, time)).await?) })
    })
}
