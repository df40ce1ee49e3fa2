//! Deletes or patches one page of a child's rows in one target.

use anyhow::{Context, Result};
use millrace_model::{Change, ChangeBatch, LogBatch, Operation};

use super::child::{Child, ChildTarget};
use super::graph::Effect;
use super::lookup::{convert, types_in};
use super::triggers::KeyChange;
use crate::review::{Event, Given, Reviews};
use crate::runtime::scanned::to_batch;
use crate::runtime::spill::Cell;
use crate::sink::SinkTask;
use crate::sink::write::{delete, write};

/// One of a target's rows, and the parent's change that reaches it.
pub(super) struct Hit<'a> {
    pub(super) before: Vec<Cell>,
    /// `None` if the row leaves the target.
    pub(super) after: Option<Vec<Cell>>,
    pub(super) change: &'a KeyChange,
}

/// The target's column for `__data_event_type__`.
pub(super) fn event_column(child: &Child, target: &ChildTarget) -> Option<usize> {
    target.placed.schema().position(child.flow.branch_to(target.placed.id())?.event_column()?)
}

/// Gives each hit its row after the action, and both rows the event type that a logged change would have.
pub(super) fn patch(
    task: &SinkTask,
    (child, target): (&Child, &ChildTarget),
    effect: Effect,
    hits: &mut [Hit],
) -> Result<()> {
    for hit in hits.iter_mut().filter(|_| effect != Effect::Delete || child.flow.soft_deletes) {
        hit.after = Some(hit.before.clone());
    }
    for (part, (&column, own_type)) in
        child.columns.iter().zip(child.types()).enumerate().filter(|_| effect != Effect::Delete)
    {
        for copy in child.copies(&target.placed, column) {
            let new = hits.iter().map(|hit| {
                vec![if effect == Effect::Update { hit.change.new[part].clone() } else { None }]
            });
            let new =
                convert(task, new.collect(), &vec![own_type], &types_in(&target.placed, &[copy]))?;
            // A part that the parent has kept stays as the child spells it.
            let changed = hits.iter_mut().zip(new).filter(|(hit, _)| {
                effect == Effect::SetNull || hit.change.old[part] != hit.change.new[part]
            });
            for (hit, mut value) in changed {
                hit.after.iter_mut().for_each(|after| after[copy] = value[0].take());
            }
        }
    }
    let Some(column) = event_column(child, target) else { return Ok(()) };
    let [before_type, after_type] = match effect {
        Effect::Delete => ["-D", "-D"],
        _ if child.moves_keys(target) => ["-D", "+I"],
        _ => ["-U", "+U"],
    };
    for Hit { before, after, .. } in hits {
        before[column] = Some(before_type.into());
        after.iter_mut().for_each(|after| after[column] = Some(after_type.into()));
    }
    Ok(())
}

/// A change log numbers the entries from after the logged image `last_image` on.
pub(super) async fn write_hits(
    (task, reviews): (&mut SinkTask, &mut Reviews),
    (child, target): (&Child, &ChildTarget),
    (batch, last_image): (&LogBatch, u32),
    effect: Effect,
    hits: &[Hit<'_>],
) -> Result<()> {
    let (placed, source_of) = (&target.placed, |_| child.id());
    let rows_of = |rows: Vec<&[Cell]>| {
        to_batch(placed.schema(), &rows)
            .with_context(|| format!("cannot read {} in {}", placed.id(), placed.location))
    };
    let is_removed = |hit: &&Hit| {
        hit.after.is_none()
            || placed.is_keyless()
            || effect != Effect::Delete && child.moves_keys(target)
    };
    let removed = rows_of(hits.iter().filter(is_removed).map(|hit| &hit.before[..]).collect())?;
    task.schedule.note_changes(placed.settings.flush_interval.unwrap_or(task.commit_interval()));
    if task.takes_each_change(placed) {
        let entries = Vec::from_iter(hits.iter().flat_map(|hit| {
            let entries = match (&hit.after, effect) {
                (None, _) => vec![(Operation::Delete, &hit.before)],
                (Some(after), Effect::Delete) => vec![(Operation::Insert, after)],
                (Some(after), _) => {
                    vec![(Operation::UpdateBefore, &hit.before), (Operation::UpdateAfter, after)]
                }
            };
            entries.into_iter().map(|(operation, row)| (operation, row, hit.change.image))
        }));
        let sequences = task.checkpoint.log.sequence + u64::from(last_image) + 2..;
        let changes = entries.iter().zip(sequences).map(|(&(operation, _, image), sequence)| {
            task.logged_change(placed, (batch, image), operation, sequence)
        });
        let (changes, rows) = (
            Vec::from_iter(changes),
            rows_of(entries.iter().map(|(_, row, _)| &row[..]).collect())?,
        );
        write(task.client.writer()?, placed, &ChangeBatch::new(rows, &changes), false, source_of)
            .await?;
        task.checkpoint.log.sequence += changes.len() as u64;
    } else {
        delete(task.client.writer()?, placed, &removed, false, source_of).await?;
        placed.written.add(removed.num_rows(), 0);
        let added = rows_of(hits.iter().filter_map(|hit| hit.after.as_deref()).collect())?;
        let insert = Change { operation: Operation::Insert, ..Change::UNLOGGED };
        write(
            task.client.writer()?,
            placed,
            &ChangeBatch::uniform(added, insert),
            false,
            source_of,
        )
        .await?;
    }
    // A patched row gets no mark: it may be a stale one, which the review is there to remove.
    if reviews.watches(placed) {
        let given = (0..removed.num_rows()).map(|row| Given {
            row,
            source: child.id(),
            source_row: 0,
            event: Event::Excused,
        });
        reviews
            .note_changes(task.client.writer()?, placed.id(), &removed, &Vec::from_iter(given))
            .await?;
    }
    Ok(())
}
