//! Measures a replication slot while its job is held up.
//!
//! The job itself does that after each commit. But a slot grows most when there are none.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use millrace_engine::{Metrics, Party};
use millrace_model::JobFacts;
use millrace_plan::Pipeline;

use crate::connectors;

const INTERVAL: Duration = Duration::from_secs(5);

pub(crate) async fn measure_during_waits(
    pipeline: Arc<Pipeline>,
    job: JobFacts,
    metrics: Arc<Metrics>,
) -> Infallible {
    let mut connected = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let is_held_up =
            metrics.waits.current().is_some_and(|wait| wait.party != Some(Party::Source));
        if !is_held_up || metrics.retention().retained_bytes.is_none() {
            connected = None;
            continue;
        }
        // The last figures stand if the source does not answer, which the job will report.
        if connected.is_none() {
            connected = connectors::source(&pipeline.source, &job).await.ok();
        }
        if let Some(source) = &mut connected {
            match source.retention().await {
                Ok(retention) => metrics.note_retention(retention),
                Err(_) => connected = None,
            }
        }
    }
}
