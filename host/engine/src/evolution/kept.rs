//! Moves a job over to `preserve` from a behaviour that has kept rows and columns in its targets.

use millrace_model::{Diagnostic, Shard, TableId};
use millrace_plan::{Behavior, Change};

use super::migration::{Rows, SourceChange};
use crate::checkpoint::{TableEntry, TargetEntry};
use crate::sink::{Purpose, SinkTask};

/// Gives the changes that take what has been kept out of the targets, and so into the archive. The
/// pipeline file must ask for that: a job of an earlier release has had `lenient` without naming it.
pub(crate) fn follow_behavior(task: &mut SinkTask) -> Result<Vec<SourceChange>, Diagnostic> {
    let (policy, mut changes) = (task.scope.policy().clone(), Vec::new());
    let preserves = policy.behavior == Behavior::Preserve;
    let has_preserved = std::mem::replace(&mut task.checkpoint.notes.preserves, preserves);
    if !preserves || has_preserved || task.scope.purpose != Purpose::Run {
        return Ok(changes);
    }
    for id in task.checkpoint.targets.ids() {
        let Some(entry) = task.checkpoint.targets.get(&id) else { continue };
        let rows = kept_rows(task, &id, entry);
        let drops_columns =
            !entry.is_merged && !task.scope.appends() && policy.allows(Change::DropColumn);
        let column = entry.retired.first().filter(|_| drops_columns);
        let kept = match (rows.first(), column) {
            (Some(change), _) => format!("rows that {} has lost", change.source),
            (None, Some(column)) => format!("the column `{column}`, which its source has lost"),
            (None, None) => continue,
        };
        if !policy.is_explicit {
            return Err(Diagnostic::new(format!(
                "{id} in the sink `{}` keeps {kept}, and the default of `schema.change.behavior` is now `preserve`",
                task.scope.name()
            ))
            .help(
                "under `pipeline`, set `schema.change.behavior: lenient` to go on as before, or `preserve` to move \
                 what has been kept to the archive",
            ));
        }
        task.checkpoint.targets.update(&id, |entry| {
            entry.leftovers.retain(|source| rows.iter().all(|change| change.source != *source));
            entry.retired.retain(|_| !drops_columns);
        });
        changes.extend(rows);
    }
    Ok(changes)
}

/// For each source whose lost rows the target keeps: the change that removes them.
fn kept_rows(task: &SinkTask, id: &TableId, entry: &TargetEntry) -> Vec<SourceChange> {
    let (SinkTask { scope, checkpoint, dataflow, .. }, mut changes) = (task, Vec::new());
    let fed = || checkpoint.tables.values().flat_map(|table| &table.targets);
    let shard_column = || fed().find(|(target, _)| target == id)?.1.clone();
    for source in &entry.leftovers {
        let shard = shard_column().map(|column| Shard { column, source: source.to_string() });
        let change = match dataflow.flows.get(source) {
            Some(flow)
                if !flow.keeps_rows_in(id) && scope.policy().allows(Change::TruncateTable) =>
            {
                SourceChange::staying(flow.clone(), Rows::Fewer { adds: false })
            }
            None if !checkpoint.tables.contains(source)
                && scope.policy().allows(Change::DropTable) =>
            {
                SourceChange::leaving(source, &TableEntry::default(), Rows::Dropped)
            }
            _ => continue,
        };
        changes.push(SourceChange { shards: vec![(id.clone(), shard)], ..change });
    }
    changes
}
