//! The wall behind the WebAssembly sandbox. A worker gives up all files but its tenant's, by Landlock,
//! and the system calls that reach other processes, by seccomp.
//!
//! Both hold for the calling thread, and for the threads and processes that it starts afterwards.

use std::path::{Path, PathBuf};

use anyhow::Result;

/// Leaves `folder` to read and write, and `programs` to run. Gives what this system cannot enforce.
pub fn lock_down(folder: &Path, programs: &[PathBuf]) -> Result<Vec<&'static str>> {
    let walls = [
        (
            system::restrict_files(folder, programs)?,
            "Landlock (Linux 5.19 or later), so a worker that escapes its sandbox can open any file of the server",
        ),
        (
            system::restrict_calls()?,
            "seccomp, so a worker that escapes its sandbox can trace or signal other processes",
        ),
    ];
    Ok(walls.into_iter().filter(|(is_enforced, _)| !is_enforced).map(|(_, lack)| lack).collect())
}

/// Tries the walls on a thread of its own, and logs those that workers will lack.
pub(crate) fn report(folder: &Path) -> Result<()> {
    let tried = std::thread::scope(|scope| scope.spawn(|| lock_down(folder, &[])).join());
    let lacks = tried.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    lacks.iter().for_each(|lack| tracing::warn!("this system lacks {lack}"));
    if lacks.is_empty() {
        tracing::info!("workers are confined by Landlock and seccomp");
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{Path, PathBuf, Result};

    pub(super) fn restrict_files(_: &Path, _: &[PathBuf]) -> Result<bool> {
        Ok(false)
    }

    pub(super) fn restrict_calls() -> Result<bool> {
        Ok(false)
    }
}

#[cfg(target_os = "linux")]
mod system;
