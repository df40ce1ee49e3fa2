//! Under `preserve`: saves what a target's steps would destroy.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{Alteration, Archival, Fate, Schema, Shard, TableId};
use serde_json::json;

use super::steps::TargetWork;
use super::targets::Draft;
use crate::checkpoint::TargetEntry;
use crate::sink::SinkTask;
use crate::sink::archive::{self, Cause};

impl Draft<'_> {
    /// Puts an archive step before each of `steps` that destroys something. `before` is the target as
    /// it was.
    pub(super) fn with_archiving(
        &mut self,
        (id, before): (&TableId, &TargetEntry),
        work: &TargetWork,
        steps: Vec<Alteration>,
    ) -> Vec<Alteration> {
        if !self.scope.archives_for_ddl() || before.shadow.is_some() || before.keeps_history {
            return steps;
        }
        let lower = |schema: &Schema| {
            BTreeSet::from_iter(schema.columns.iter().map(|column| column.name.to_lowercase()))
        };
        let allowed = Vec::from_iter(lower(&before.schema).difference(&before.exposed).cloned());
        let rows = Some(allowed.clone()).filter(|_| !before.exposed.is_empty());
        let altering = |lost: &BTreeSet<String>| {
            let key =
                Vec::from_iter(before.schema.key_names().iter().map(|key| key.to_lowercase()));
            let is_saved =
                |name: &&String| lost.contains(*name) || key.is_empty() || key.contains(name);
            let columns = Vec::from_iter(allowed.iter().filter(is_saved).cloned());
            allowed.iter().any(|name| lost.contains(name)).then_some((
                Fate::Altered,
                Some(columns),
                None,
            ))
        };
        let (mut all, mut converted) = (Vec::new(), work.converted.clone());
        // A rewrite may keep a column's type, and then only its backfill overwrites the values.
        if steps.is_empty() {
            all.extend(
                altering(&converted).map(|saved| self.archive_step(id, &before.schema, saved)),
            );
        }
        for step in steps {
            let saved = match &step {
                Alteration::Drop(_) => Some((Fate::Dropped, rows.clone(), None)),
                Alteration::Clear { shard, .. } => {
                    Some((Fate::Emptied, rows.clone(), shard.clone()))
                }
                Alteration::Reshape(reshape) => {
                    let mut lost = std::mem::take(&mut converted);
                    lost.extend(
                        lower(&reshape.renamed())
                            .difference(&lower(&reshape.after.schema))
                            .cloned(),
                    );
                    altering(&lost)
                }
                _ => None,
            };
            all.extend(saved.map(|saved| self.archive_step(step.table(), &before.schema, saved)));
            all.push(step);
        }
        all
    }

    /// A run after a crash comes to the same name, and so finds the step done.
    fn archive_step(
        &mut self,
        table: &TableId,
        schema: &Schema,
        (fate, columns, shard): (Fate, Option<Vec<String>>, Option<Shard>),
    ) -> Alteration {
        let spelled = |name: &String| Some(schema.column(name)?.name.clone());
        let columns = columns.map(|columns| Vec::from_iter(columns.iter().filter_map(spelled)));
        let source = shard.as_ref().map(|shard| &shard.source);
        let moment = (self.checkpoint.position_text(), self.checkpoint.next_sequence());
        let occasion = json!([moment, format!("{fate:?}"), columns, source]);
        let to = archive::name_for(self.scope, table, &occasion);
        Alteration::Archive(Box::new(Archival { table: table.clone(), to, columns, shard, fate }))
    }
}

/// Takes an archive step, unless the table has no rows.
pub(super) async fn take_step(task: &mut SinkTask, archival: &Archival) -> Result<()> {
    let table = std::slice::from_ref(&archival.table);
    if task.client.exist(table).await? == [false] || task.client.have_rows(table).await? == [false]
    {
        return Ok(());
    }
    let cause = match archival.fate {
        Fate::Altered => Cause::ColumnsChanged,
        Fate::Emptied => Cause::Emptied,
        Fate::Dropped => Cause::Dropped,
    };
    archive::record(task, archival, cause).await?;
    task.client.alter(&Alteration::Archive(Box::new(archival.clone()))).await
}

/// Warns if the sink will refuse the archive once the job needs it.
pub(crate) async fn check_rights(task: &mut SinkTask) -> Result<()> {
    if !task.scope.archives_for_ddl() || !task.scope.has_checkpoint() || !task.client.has_catalog {
        return Ok(());
    }
    let probe = TableId::new(task.scope.capabilities.archive, "probe");
    match task.client.check_archive(&probe).await {
        Err(error) => {
            let refusal = error.downcast::<millrace_model::Diagnostic>()?;
            task.scope.warn([format!(
                "{}; the job will stop at DDL that destroys rows, unless you {}",
                refusal.message,
                refusal.help.unwrap_or_default()
            )]);
            Ok(())
        }
        Ok(()) => Ok(()),
    }
}
