//! A job's checkpoint, in a table of the database.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint};
use rusqlite::Connection;

/// The right to commit for a job: a lock on a file, which even a paused run keeps.
pub(crate) struct Lease {
    pub(crate) job: String,
    _lock: File,
}

pub(crate) fn read(connection: &Connection, job: &str) -> Result<StoredCheckpoint> {
    if !connection.table_exists(None::<&str>, "_millrace_progress")? {
        return Ok(StoredCheckpoint::new());
    }
    let mut statement =
        connection.prepare("SELECT name, value FROM _millrace_progress WHERE job = ?")?;
    Ok(statement.query_map([job], |row| row.try_into())?.collect::<Result<_, _>>()?)
}

impl Lease {
    pub(crate) fn take(database: &Path, job: &str) -> Result<Lease> {
        let name: String =
            job.chars()
                .map(|c| {
                    if c.is_ascii_alphanumeric() {
                        c.into()
                    } else {
                        format!("-{:x}", u32::from(c))
                    }
                })
                .collect();
        let lock = File::create(database.with_added_extension(format!("{name}.lock")))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Diagnostic::already_running(job).into()),
            locked => Ok(locked.map(|()| Lease { job: job.into(), _lock: lock })?),
        }
    }
}

/// Writes `entries` in the open transaction.
pub(crate) fn write(connection: &Connection, job: &str, entries: &StoredCheckpoint) -> Result<()> {
    connection.execute_batch("CREATE TABLE IF NOT EXISTS _millrace_progress (job TEXT, name TEXT, value TEXT, PRIMARY KEY (job, name))")?;
    for (name, value) in entries {
        match value.is_empty() {
            true => connection
                .prepare_cached("DELETE FROM _millrace_progress WHERE job = ? AND name = ?")?
                .execute((job, name)),
            false => connection
                .prepare_cached("REPLACE INTO _millrace_progress VALUES (?, ?, ?)")?
                .execute((job, name, value)),
        }?;
    }
    Ok(())
}
