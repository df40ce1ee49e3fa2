//! Notices a job that gets nowhere, as behind a connection that is neither closed nor alive.

use std::time::Duration;

use anyhow::Result;
use millrace_engine::Metrics;
use millrace_model::{Diagnostic, ErrorKind};

const HELP: &str = "look for a lock or a dead connection at both ends; if a statement needs that long, raise `stall-timeout` under `pipeline:`";

/// Gives `work` up once the job's pulse has stood still for `timeout`.
pub(crate) async fn watch<T>(
    metrics: &Metrics,
    timeout: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    const LOOKS: u32 = 10;
    let stalled = async {
        // It counts looks and not time, so that a process that was paused does not give up at once.
        let (mut pulse, mut still) = (metrics.pulse(), 0);
        while still < LOOKS {
            tokio::time::sleep(timeout / LOOKS).await;
            let before = std::mem::replace(&mut pulse, metrics.pulse());
            still = if pulse.is_some() && pulse == before { still + 1 } else { 0 };
        }
    };
    tokio::select! {
        result = work => result,
        () = stalled => {
            let message = format!("nothing has been read or written for {timeout:?}");
            Err(Diagnostic::new(message).help(HELP).with_kind(ErrorKind::Stalled).into())
        }
    }
}
