//! Finds a stored position in the source's log, or finds that this is another log.

use anyhow::Result;
use millrace_model::{Diagnostic, LogPosition};
use mysql_async::Conn;

use super::gtids::GtidSet;
use super::log::{Log, START_OVER, replaced};
use super::position::{BinlogPosition, Locator};

impl Log {
    pub(crate) async fn resume(
        &self,
        conn: &mut Conn,
        stored: &BinlogPosition,
    ) -> Result<BinlogPosition> {
        let end = self.end(conn).await?;
        let executed_gtids = stored.gtids.clone().filter(|gtids| {
            *gtids != GtidSet::default()
                && end.gtids.as_ref().is_some_and(|executed| executed.includes(gtids))
        });
        if stored.server != self.server {
            return match executed_gtids {
                Some(gtids) => self.locate(conn, &Locator::Gtids(gtids)).await,
                None => Err(Diagnostic::new("the job's progress is from another source server, whose transactions this one lacks")
                    .help(format!("point the job at that server or at a replica that has caught up; or {START_OVER}"))
                    .into()),
            };
        }
        if !end.includes(stored) {
            return Err(replaced(stored, &format!("the binlog ends at {end}")).into());
        }
        let files = self.files(conn).await?;
        match (files.iter().find(|(name, _)| *name == stored.file), executed_gtids) {
            (Some((_, size)), _) if stored.offset > *size => {
                Err(replaced(stored, &format!("that file has only {size} bytes")).into())
            }
            // Checkpoints before format 3 have none of MariaDB's GTIDs.
            (Some(_), _) if self.dialect.is_mariadb && stored.gtids.is_none() => {
                let BinlogPosition { file, offset, .. } = self.resume_in_file(stored).await?;
                self.locate(conn, &Locator::Offset { file, offset }).await
            }
            (Some(_), _) => self.resume_in_file(stored).await,
            (None, Some(gtids)) => self.resume_after_purge(conn, stored, gtids).await,
            (None, None) => Err(self.purged(&stored.to_string()).into()),
        }
    }

    async fn resume_in_file(&self, stored: &BinlogPosition) -> Result<BinlogPosition> {
        let gtids = stored.gtids.clone().filter(|_| self.has_gtids);
        let position = self.identified(BinlogPosition { gtids, ..stored.clone() }).await?;
        let is_same_file = match stored.file_created {
            Some(_) => position.file_created == stored.file_created,
            None => self.has_same_last_commit(stored).await?,
        };
        match is_same_file {
            true => Ok(position),
            false => Err(replaced(stored, "that file has been written anew since").into()),
        }
    }

    /// Checkpoints before format 3 do not say when their file was created. The commit time of the
    /// transaction before the position tells as much, but only by reading the file up to there.
    async fn has_same_last_commit(&self, stored: &BinlogPosition) -> Result<bool> {
        let mut stream = self.open(self.start_of(&stored.file)).await?;
        while !stream.position.includes(stored) {
            stream.next().await?;
        }
        let BinlogPosition { offset, time, .. } = stream.position;
        Ok(time.is_none()
            || offset == stored.offset && (stored.time.is_none() || time == stored.time))
    }

    /// The purged files may have held no transaction that the job lacks.
    async fn resume_after_purge(
        &self,
        conn: &mut Conn,
        stored: &BinlogPosition,
        gtids: GtidSet,
    ) -> Result<BinlogPosition> {
        // A reset server gives the same GTIDs to other transactions, which are then still in its log.
        let purged_gtids = self.locate(conn, &Locator::Earliest).await?.gtids.unwrap_or_default();
        if !purged_gtids.includes(&gtids.of_server(&self.server)) {
            return Err(
                replaced(stored, "later files have transactions with the same GTIDs").into()
            );
        }
        self.locate(conn, &Locator::Gtids(gtids)).await
    }
}
