//! Brings one batch of the log to every sink: its gaps, its rows, and what those cascade into.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;

use anyhow::{Context, Result};
use millrace_model::{Gap, GapCause, LogBatch, Position, TableId, TableImages};
use tracing::Instrument;

use super::apply::SharedImages;
use super::partial::{self, Reread};
use super::{Stream, apply};
use crate::backfill::{Round, first_copy, phases};
use crate::cascade::{self, Cascader};
use crate::checkpoint::{Missed, TableEntry};
use crate::evolution::gaps;
use crate::operators::events;
use crate::review::Reviews;
use crate::runtime::Party;
use crate::sink::versions;

/// After this many rounds in a row have been given up, a first copy may repeat rows rather than never end.
pub(super) const MOST_LOST_ROUNDS: u32 = 8;

/// By the index of the subscription.
type Rereads = BTreeMap<usize, Reread>;

impl Stream<'_> {
    pub(super) async fn apply(&mut self, batch: &mut LogBatch) -> Result<()> {
        let metrics = &self.copier.job.metrics;
        self.subscriptions.count(batch, metrics);
        self.begin_mirrors(batch).await?;
        let rereads = metrics.waits.on(Party::Source, self.fill(batch)).await?;
        self.check_round(batch, &rereads)?;
        self.note_strangers(batch).await?;
        let mut shared = SharedImages::new(self.tasks.len());
        for index in 0..self.tasks.len() {
            let (span, party) = (self.tasks[index].span(), self.tasks[index].party());
            let applying = self.apply_to(index, batch, &rereads, &mut shared);
            metrics.waits.on(party, applying.instrument(span)).await?;
        }
        self.is_at_boundary = batch.end.is_some();
        if let Some(end) = &batch.end {
            metrics.note_applied(end.time().filter(|_| batch.end != self.reached));
            self.reached = Some(end.clone());
        }
        Ok(())
    }

    /// Inside a transaction nothing can be committed, and a cascade that needs a new mirror is left to a backfill.
    async fn begin_mirrors(&mut self, batch: &LogBatch) -> Result<()> {
        for index in (0..self.tasks.len()).filter(|_| self.is_at_boundary).collect::<Vec<_>>() {
            let triggers = cascade::triggers(
                &self.graphs[index],
                batch,
                &self.subscriptions.watched_by(batch, index),
            );
            if !cascade::lacks_mirrors(&mut self.tasks[index], &self.graphs[index], &triggers)
                .await?
            {
                continue;
            }
            let (task, reached) =
                (&mut self.tasks[index], self.reached.as_ref().context("the job has no position")?);
            task.checkpoint.advance(reached);
            task.commit().await?;
            cascade::begin_mirrors(task, &self.graphs[index], &triggers).await?;
        }
        Ok(())
    }

    /// Completes the batch's images from the source.
    async fn fill(&mut self, batch: &mut LogBatch) -> Result<Rereads> {
        let (mut tables, mut rereads) = (std::mem::take(&mut batch.tables), Rereads::new());
        for images in &mut tables {
            let shared = self.subscriptions.get(images.table);
            if !shared.sinks.is_empty() || shared.watchers.is_empty() {
                let reread = partial::fill(self.source, shared.table(), images, batch).await?;
                rereads.extend(reread.map(|reread| (images.table, reread)));
            }
        }
        batch.tables = tables;
        if rereads.is_empty() {
            return Ok(rereads);
        }
        let log_end = self.source.log_end().await?;
        for (&index, reread) in &rereads {
            let shared = self.subscriptions.get(index);
            let id = &shared.table().id;
            for &sink in &shared.sinks {
                let task = &mut self.tasks[sink];
                if let Some(&image) = reread.unfilled.first().filter(|_| !reread.is_answered) {
                    let cause = format!(
                        "a row of {id} at {} is logged without all its columns, and cannot be read again by its key",
                        batch.position_of(image)
                    );
                    if gaps::mark(task, id, Missed::Changes, &cause)? {
                        tracing::warn!("{cause}, so the table is backfilled");
                    }
                    continue;
                }
                task.checkpoint
                    .tracked_mut(id)
                    .into_iter()
                    .for_each(|tracked| tracked.backfill_end = Some(log_end.clone()));
                task.read_ahead.insert(id.clone(), log_end.clone());
                task.scope.warn(self.to.iter().map(|_| {
                    format!("rows of {id} had to be read again, and may be later than `--to`")
                }));
            }
        }
        Ok(rereads)
    }

    /// Shows the batch to a round that waits for the log. Gives that round up if the batch has changes
    /// for its tables that it cannot be shown, since its snapshot may lack them.
    fn check_round(&mut self, batch: &LogBatch, rereads: &Rereads) -> Result<()> {
        let Some(round) = &mut self.round else { return Ok(()) };
        let unanswered =
            rereads.iter().filter(|(_, reread)| !reread.is_answered).map(|(index, _)| *index);
        let gaps = batch.gaps.iter().map(|gap| gap.table).chain(unanswered);
        let mut unseen =
            BTreeSet::from_iter(gaps.map(|index| &self.subscriptions.get(index).table().id));
        for (index, graph) in self.graphs.iter().enumerate() {
            unseen.extend(Vec::from_iter(unseen.iter().flat_map(|id| graph.descendants(id))));
            let triggers =
                cascade::triggers(graph, batch, &self.subscriptions.watched_by(batch, index));
            unseen.extend(cascade::reached_by(graph, &triggers));
        }
        let lost = Vec::from_iter(round.tables().filter(|id| unseen.contains(id)).cloned());
        if !lost.is_empty() {
            (self.round, self.lost_rounds) = (None, self.lost_rounds + 1);
            let reached = self.reached.as_ref().context("the job has no position")?;
            for task in self.tasks.iter_mut().filter(|_| self.lost_rounds >= MOST_LOST_ROUNDS) {
                for id in lost
                    .iter()
                    .filter(|id| phases::is_wanted(task, id) && task.scope.is_change_log())
                    .collect::<Vec<_>>()
                {
                    phases::mark_begun(task, id, reached);
                }
            }
            return Ok(());
        }
        let Some(window) = Round::window(round) else { return Ok(()) };
        for images in &batch.tables {
            let Some(table) = self.subscriptions.in_window(images.table) else { continue };
            let is_filled = |row: usize| {
                rereads
                    .get(&images.table)
                    .is_none_or(|reread| !reread.unfilled.contains(&images.images[row]))
            };
            window.note(table, &events::only(images, is_filled)?, batch);
        }
        Ok(())
    }

    /// A table that was created with the log turned off shows only by its rows.
    async fn note_strangers(&mut self, batch: &LogBatch) -> Result<()> {
        let mut listed = None;
        for task in self.tasks.iter_mut() {
            let newcomers = task.scope.pipeline().newcomers;
            let is_news = self
                .reached
                .as_ref()
                .zip(task.checkpoint.log.seen.as_ref())
                .is_some_and(|(reached, seen)| reached.includes(seen));
            for id in
                batch.strangers.iter().filter(|_| is_news && newcomers.at_start && newcomers.in_log)
            {
                if task.checkpoint.tables.contains(id) || !task.scope.selects(id) {
                    continue;
                }
                let listed = match &listed {
                    Some(listed) => listed,
                    None => listed.insert(self.source.list_tables().await?),
                };
                if listed.contains(id) {
                    task.checkpoint.tables.insert(id.clone(), TableEntry::default());
                }
            }
        }
        Ok(())
    }

    async fn apply_to(
        &mut self,
        index: usize,
        batch: &LogBatch,
        rereads: &Rereads,
        work: &mut SharedImages,
    ) -> Result<()> {
        let (task, graph, mut no_reviews) =
            (&mut self.tasks[index], &self.graphs[index], Reviews::default());
        let reached = self.reached.as_ref().context("the job has no position")?;
        let replays = task.checkpoint.replays_at(Some(reached))
            && !task.checkpoint.log.is_ahead_only_in_parallel;
        let partial_tables = batch.tables.iter().filter(|images| !images.missing.is_empty());
        let partial_ids =
            partial_tables.map(|images| &self.subscriptions.get(images.table).table().id);
        let advice =
            BTreeMap::from_iter(partial_ids.map(|id| (id, self.source.advise_full_images(id))));
        let advice = |id: &TableId| advice.get(id).cloned().unwrap_or_default();
        let start: Position = reached.clone().later(task.checkpoint.start());
        let reviews =
            self.backfill.as_mut().map_or(&mut no_reviews, |backfill| &mut backfill.reviews[index]);
        let mut sink = Cascader {
            task,
            source: self.source,
            reviews,
            doubts: &mut self.doubts[index],
            graph,
            batch,
            start,
        };
        for gap in &batch.gaps {
            let shared = self.subscriptions.get(gap.table);
            note_gap(
                &mut sink,
                &shared.table().id,
                gap,
                [&shared.sinks, &shared.watchers].map(|sinks| sinks.contains(&index)),
            )?;
        }
        let mut tables = self.subscriptions.of_sink(batch, index);
        tables.retain(|(id, _)| {
            sink.task.checkpoint.tracked(id).is_some_and(|tracked| !tracked.lacks_schema)
        });
        let mut parts = Vec::new();
        for &table in &tables {
            parts.push(applicable_part(&mut sink, table, rereads.get(&table.1.table)).await?);
        }
        for ((_, images), part) in zip(&mut tables, &parts) {
            *images = part.as_ref().unwrap_or(images);
        }
        let triggers =
            cascade::triggers(graph, batch, &self.subscriptions.watched_by(batch, index));
        let own_images = tables.iter().flat_map(|(_, images)| images.images.iter().copied());
        versions::time_transactions(
            sink.task,
            batch,
            own_images.chain(triggers.iter().map(|trigger| trigger.images.start)),
        );
        for (range, triggers) in cascade::segments((graph, sink.task), batch, &tables, &triggers) {
            let within = Vec::from_iter(
                tables.iter().map(|(id, images)| (*id, events::within(images, &range))),
            );
            let within = Vec::from_iter(
                within
                    .iter()
                    .map(|(id, images)| (*id, images))
                    .filter(|(_, images)| !images.images.is_empty()),
            );
            sink.check_logged(&within).await?;
            apply::apply(sink.task, batch, &within, (replays, &advice), sink.reviews, work).await?;
            if !triggers.is_empty() || sink.task.deferred_deletes.is_full() {
                sink.task.apply_deferred_deletes().await?;
            }
            sink.take(triggers, range.end.saturating_sub(1)).await?;
        }
        if batch.end.is_some() {
            sink.task.apply_deferred_deletes().await?;
        }
        sink.task.checkpoint.log.sequence += batch.images.len() as u64;
        Ok(())
    }
}

/// The sink may get the table's rows, or those of its children, or both.
fn note_gap(
    sink: &mut Cascader,
    id: &TableId,
    gap: &Gap,
    [gets_rows, gets_children]: [bool; 2],
) -> Result<()> {
    let position = &gap.position;
    let cause = match &gap.cause {
        GapCause::Statement(way) => format!(
            "a write at {position} is logged as a statement, not as rows, and may reach {id} {way}"
        ),
        GapCause::Unlogged(what) => format!("at {position}, {id} {what}"),
        GapCause::OtherSchema => {
            format!("at {position}, {id} has other columns than the job has tracked for it")
        }
    };
    match gap.cause {
        _ if !gets_rows => {}
        GapCause::OtherSchema => gaps::lose_schema(sink.task, id, &cause)?,
        GapCause::Statement(_) | GapCause::Unlogged(_) => {
            if gaps::mark(sink.task, id, Missed::Changes, &cause)? {
                tracing::warn!("{cause}, so that table is backfilled");
            }
        }
    }
    if gets_children {
        sink.note_gap(id, &cause, position)?;
        for child in
            sink.graph.descendants(id).into_iter().filter(|_| gap.cause == GapCause::OtherSchema)
        {
            sink.task
                .checkpoint
                .tracked_mut(child)
                .into_iter()
                .for_each(|tracked| tracked.ancestry = None);
        }
    }
    Ok(())
}

/// `None` if the sink is to get all of the table's images.
async fn applicable_part(
    sink: &mut Cascader<'_>,
    (id, images): (&TableId, &TableImages),
    reread: Option<&Reread>,
) -> Result<Option<TableImages>> {
    let mut filled = None;
    if let Some((reread, &first)) =
        reread.and_then(|reread| Some(reread).zip(reread.unfilled.first()))
    {
        sink.note_early_removal(id, sink.batch.position_of(first))?;
        filled = Some(partial::without_unfilled(sink.task, (id, images), sink.batch, reread)?);
    }
    let copied =
        first_copy::copied_part(sink.source, sink.task, (id, filled.as_ref().unwrap_or(images)))
            .await?;
    Ok(copied.or(filled))
}
