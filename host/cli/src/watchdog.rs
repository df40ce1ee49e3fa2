//! Notices a job that gets nowhere, as behind a connection that is neither closed nor alive.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use millrace_engine::Progress;

#[derive(Debug)]
pub(crate) struct Stalled(Duration);

impl Stalled {
    pub(crate) const HELP: &str = "look for a lock or a dead connection at both ends; if a statement needs that long, raise `stall-timeout` under `pipeline:`";
}

impl fmt::Display for Stalled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nothing has been read or written for {:?}", self.0)
    }
}

impl std::error::Error for Stalled {}

/// Gives `work` up once the job's pulse has stood still for `timeout`.
pub(crate) async fn watch<T>(
    progress: &Progress,
    timeout: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    const LOOKS: u32 = 10;
    let stalled = async {
        // It counts looks and not time, so that a process that was paused does not give up at once.
        let (mut pulse, mut still) = (progress.pulse(), 0);
        while still < LOOKS {
            tokio::time::sleep(timeout / LOOKS).await;
            let before = std::mem::replace(&mut pulse, progress.pulse());
            still = if pulse.is_some() && pulse == before { still + 1 } else { 0 };
        }
    };
    tokio::select! {
        result = work => result,
        () = stalled => Err(Stalled(timeout).into()),
    }
}
