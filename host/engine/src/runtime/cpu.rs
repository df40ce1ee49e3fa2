//! Keeps long computations from holding up the runtime's other tasks.
//!
//! On a runtime with one thread they run in line instead, which makes a simulation repeatable.

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::JoinSet;
use tracing::Instrument;

fn has_one_thread() -> bool {
    Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread
}

pub(crate) fn compute<T>(work: impl FnOnce() -> T) -> T {
    if has_one_thread() { work() } else { tokio::task::block_in_place(work) }
}

/// For a task that computes most of the time. It cannot be aborted, so it must end once its
/// channels close.
pub(crate) fn spawn_on_thread<T: Send + 'static>(
    tasks: &mut JoinSet<T>,
    task: impl Future<Output = T> + Send + 'static,
) {
    let task = task.in_current_span();
    match has_one_thread() {
        true => tasks.spawn(task),
        false => tasks.spawn_blocking(|| Handle::current().block_on(task)),
    };
}
