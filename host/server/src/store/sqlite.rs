//! The embedded store.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rusqlite::{Connection, params_from_iter};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::{CREATE_FORMATS, Change, READ_FORMAT, preparation};

/// Reads do not wait for a write's disk.
pub(crate) struct Sqlite {
    writer: Arc<Mutex<Connection>>,
    reader: Arc<Mutex<Connection>>,
}

impl Sqlite {
    /// With the store's format.
    pub(super) fn open(path: &Path) -> Result<(Self, i64)> {
        let open = || -> Result<_> {
            let mut writer = Connection::open(path)?;
            writer.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON",
            )?;
            let transaction = writer.transaction()?;
            transaction.execute_batch(CREATE_FORMATS)?;
            let format = transaction.query_row(READ_FORMAT, [], |row| row.get(0))?;
            transaction.execute_batch(&preparation(format, "TEXT")?)?;
            transaction.commit()?;
            let reader = Arc::new(Connection::open(path)?.into());
            Ok((Sqlite { writer: Arc::new(writer.into()), reader }, format))
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    pub(super) async fn write(&self, changes: Vec<Change>) -> Result<()> {
        let mut writer = self.writer.clone().lock_owned().await;
        let write = move || {
            let transaction = writer.transaction()?;
            for Change(statement, parameters) in changes {
                transaction.prepare_cached(statement)?.execute(params_from_iter(parameters))?;
            }
            transaction.commit()
        };
        Ok(spawn_blocking(write).await??)
    }

    pub(super) async fn vacuum(&self) -> Result<()> {
        let writer = self.writer.clone().lock_owned().await;
        let vacuum = move || writer.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
        Ok(spawn_blocking(vacuum).await??)
    }

    pub(super) async fn read(&self, query: String, parameters: [String; 3]) -> Result<Vec<String>> {
        let reader = self.reader.clone().lock_owned().await;
        let read = move || -> rusqlite::Result<_> {
            reader.prepare_cached(&query)?.query_map(parameters, |row| row.get(0))?.collect()
        };
        Ok(spawn_blocking(read).await??)
    }
}
