//! Tells a SIGHUP that asks for a reload from one that comes because a terminal was closed.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel and the shell each send a signal within this time of the terminal's last sign of life.
const CLOSING_TIME: Duration = Duration::from_secs(3);

pub(super) struct Hangups {
    signal: Signal,
    terminal_seen: Option<Instant>,
    /// Under `nohup` it does not, and the job is meant to outlive the terminal.
    logs_to_terminal: bool,
}

fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

impl Hangups {
    pub(super) fn listen() -> io::Result<Self> {
        Ok(Hangups {
            signal: signal(SignalKind::hangup())?,
            terminal_seen: has_terminal().then(Instant::now),
            logs_to_terminal: io::stderr().is_terminal(),
        })
    }

    /// Waits for one that asks for a reload. Meanwhile, it stops the job if its terminal is closed.
    pub(super) async fn next_reload(&mut self, stop: &CancellationToken) {
        loop {
            let is_signalled =
                tokio::time::timeout(POLL_INTERVAL, self.signal.recv()).await.is_ok();
            let is_open = has_terminal();
            let is_closing =
                !is_open && self.terminal_seen.is_some_and(|seen| seen.elapsed() < CLOSING_TIME);
            self.terminal_seen = is_open.then(Instant::now).or(self.terminal_seen);
            if is_signalled && !is_closing {
                return;
            }
            if is_signalled && self.logs_to_terminal {
                stop.cancel();
            }
        }
    }
}
