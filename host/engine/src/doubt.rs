//! Targets that may be ahead of their entries, since DDL in a sink cannot commit with the progress.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Position, Source, TableId};

use crate::branch::Branch;
use crate::reshape::Revised;
use crate::state::{Altering, TableEntry};

impl Branch {
    /// Commits which tables are about to change, so that a run after a crash does not take them
    /// for damaged. That run comes to the same steps, and takes them again.
    pub(crate) async fn announce(&mut self, tables: BTreeMap<TableId, Altering>) -> Result<()> {
        if self.job.is_some() && !tables.is_empty() {
            self.state.altering.extend(tables);
            let entries = self.state.announce()?;
            self.load()?.commit(&entries).await?;
        }
        Ok(())
    }

    pub(crate) fn is_in_doubt(&self, revised: &Revised) -> bool {
        self.state.altering.contains_key(&revised.id) && !revised.is_new
    }

    pub(crate) fn feeds_doubtful(&self, table: &TableEntry) -> bool {
        table.targets.iter().any(|(id, _)| self.state.altering.contains_key(id))
    }

    /// Follows the claim: until then, a statement that an earlier run has announced could still arrive.
    pub(crate) async fn review_doubts(
        &mut self,
        revision: &[Revised],
        source: &mut dyn Source,
    ) -> Result<()> {
        if self.state.altering.is_empty() {
            return Ok(());
        }
        self.doubts_end = Some(source.log_end().await?);
        for revised in revision.iter().filter(|own| own.steps.is_empty()) {
            if let Some(target) = revised.target.as_ref().filter(|_| self.is_in_doubt(revised)) {
                self.wire_in_doubt(target, source).await?;
            }
        }
        Ok(())
    }

    /// A target that fits its entry, and that no statement up to here has concerned, is as it seems.
    pub(crate) fn settle_doubts(&mut self, reached: &Position) {
        if self.doubts_end.take_if(|end| reached.includes(end)).is_some() {
            let fits = |id: &TableId| {
                self.wiring.targets.get(id).is_some_and(|stored| stored.obstacle.is_none())
            };
            self.state.altering.retain(|id, _| !fits(id));
        }
    }
}
