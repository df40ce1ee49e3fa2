//! Takes the actions that some triggers set off, level by level.
//!
//! An action finds the right rows if the child's targets are as of the job's position. Two things can
//! stand in the way. Targets that are being backfilled *lack* rows, so the next level is missed. And
//! rows that were read from the source are *ahead* for a moment, so a value may since have passed to
//! another parent. Each case that could go wrong is left to a backfill.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use anyhow::Result;
use millrace_model::{
    Cells, Diagnostic, LogBatch, Operation, Position, Source, TableId, TableImages,
};

use super::child::{Child, ChildTarget};
use super::graph::{Edge, Effect, Graph, overlap};
use super::lookup::{self, Values, convert, identities, types_in};
use super::patch::{self, Hit};
use super::report::obstacle_to_backfill;
use super::triggers::{self, KeyChange, Trigger};
use crate::checkpoint::Missed;
use crate::evolution::gaps;
use crate::review::Reviews;
use crate::runtime::spill::Cell;
use crate::sink::{Found, SinkTask};

const IS_AHEAD: &str = "rows had just been read from the source";

/// What one sink remembers from batch to batch.
pub(crate) struct Doubts {
    /// The replay boundary that the run has found. Up to it, any table may be ahead in any way.
    inherited: Option<Position>,
    /// The tables that an action has reached while their rows were ahead.
    reached_ahead: BTreeSet<TableId>,
}

/// One sink's work on one batch.
pub(crate) struct Cascader<'a> {
    pub(crate) task: &'a mut SinkTask,
    pub(crate) source: &'a mut dyn Source,
    pub(crate) reviews: &'a mut Reviews,
    pub(crate) doubts: &'a mut Doubts,
    pub(crate) graph: &'a Graph,
    pub(crate) batch: &'a LogBatch,
    /// Where the sink was before the batch.
    pub(crate) start: Position,
}

impl Doubts {
    pub(crate) fn new(task: &SinkTask) -> Self {
        Doubts {
            inherited: task.checkpoint.log.replay_boundary.clone(),
            reached_ahead: BTreeSet::new(),
        }
    }
}

impl Cascader<'_> {
    fn is_replaying(&self) -> bool {
        self.doubts.inherited.as_ref().is_some_and(|boundary| !self.start.includes(boundary))
    }

    fn is_ahead(&self, id: &TableId) -> bool {
        self.is_replaying()
            || self.task.read_ahead.get(id).is_some_and(|until| !self.start.includes(until))
    }

    /// Marks every table that these edges may reach. `why` completes "since ...".
    fn leave_to_backfill(
        &mut self,
        edges: impl IntoIterator<Item = Edge>,
        why: &str,
        position: &str,
    ) -> Result<()> {
        for edge in self.graph.spread(edges) {
            let key = self.graph.key(edge);
            if !self.task.dataflow.flows.contains_key(&key.child)
                || self.task.checkpoint.tracked(&key.child).is_none()
            {
                continue;
            }
            let cause = format!(
                "the foreign key `{}` may have changed rows of {} at {position}, which the job cannot apply, since {why}",
                key.name, key.child
            );
            if let Some(obstacle) = obstacle_to_backfill(self.task, &key.child) {
                let help = "mend that, and then run once with `--restart`; or accept the difference with `foreign-key-cascades: ignore`";
                return Err(Diagnostic::new(format!("{cause}, and {obstacle}")).help(help).into());
            }
            if gaps::mark(
                self.task,
                &key.child,
                if edge.on_delete { Missed::Deletes } else { Missed::Changes },
                &cause,
            )? {
                tracing::info!("{cause}; it is backfilled");
            }
        }
        Ok(())
    }

    /// For changes to a parent that the log does not spell out.
    pub(crate) fn note_gap(&mut self, parent: &TableId, why: &str, position: &str) -> Result<()> {
        self.leave_to_backfill(self.graph.edges_from(parent), why, position)
    }

    /// For a row that has left a table's targets before its delete has come through the log, so that
    /// no cascade will find it.
    pub(crate) fn note_early_removal(&mut self, id: &TableId, position: &str) -> Result<()> {
        let graph = self.graph;
        let deletes = graph.edges_into(id).filter(|edge| graph.effect(*edge) == Effect::Delete);
        let why = format!("a row of {id} was gone before it could be read");
        self.leave_to_backfill(
            Vec::from_iter(deletes.flat_map(|edge| graph.next(edge))),
            &why,
            position,
        )
    }

    /// The triggers' own changes, and all up to `last_image`, have been applied.
    pub(crate) async fn take(&mut self, triggers: &[Trigger<'_>], last_image: u32) -> Result<()> {
        let mut changes = BTreeMap::<Edge, Vec<KeyChange>>::new();
        for trigger in triggers {
            for (edge, change) in &trigger.actions {
                match change {
                    Some(change) => changes.entry(*edge).or_default().push(change.clone()),
                    None => {
                        let why = format!("the log lacks the old values of {}", trigger.parent);
                        self.leave_to_backfill(
                            [*edge],
                            &why,
                            self.batch.position_of(trigger.images.start),
                        )?
                    }
                }
            }
        }
        let mut waiting = VecDeque::from_iter(changes);
        while let Some((edge, changes)) = waiting.pop_front() {
            let Some(position) = changes.first().map(|change| self.batch.position_of(change.image))
            else {
                continue;
            };
            let Some(child) = self.prepare(edge, position).await? else { continue };
            let mut next_level = Vec::new();
            for next in self.graph.next(edge) {
                match self.referenced(&child, [edge, next], position)? {
                    Ok(columns) => next_level.push((next, columns, Vec::new())),
                    Err(why) => self.leave_to_backfill([next], &why, position)?,
                }
            }
            self.apply(&child, edge, &changes, &mut next_level, last_image).await?;
            waiting.extend(next_level.into_iter().map(|(next, _, changes)| (next, changes)));
        }
        Ok(())
    }

    /// `None` if the edge is not to be applied, and backfills see to it.
    async fn prepare(&mut self, edge: Edge, position: &str) -> Result<Option<Child>> {
        let (graph, id) = (self.graph, &self.graph.key(edge).child);
        let checkpoint = &self.task.checkpoint;
        let own_position =
            checkpoint.tables.get(id).and_then(|entry| checkpoint.position_of(entry));
        let has_no_rows = own_position.is_none()
            || self.task.dataflow.has_keyless_target(id) && !checkpoint.is_backfilled(id);
        if has_no_rows
            && self.task.dataflow.flows.contains_key(id)
            && self
                .task
                .dataflow
                .targets_of(id)
                .all(|placed| own_position.is_none() || placed.is_keyless())
        {
            self.leave_to_backfill(
                graph.next(edge),
                &format!("{id} is still to be copied"),
                position,
            )?;
            return Ok(None);
        }
        let is_later = own_position.is_some_and(|own| !self.start.includes(own));
        let is_unsure = is_later
            || has_no_rows
            || checkpoint.tracked(id).is_some_and(|tracked| tracked.lacks_schema)
            || self.task.dataflow.has_keyless_target(id) && !checkpoint.is_exact(id);
        let why = match Child::study(self.task, graph, edge) {
            Err(why) => why,
            Ok(_) if is_unsure => format!("{id} is not as of that position"),
            Ok(_) if graph.effect(edge) == Effect::Update && self.is_ahead(id) => IS_AHEAD.into(),
            // A row could move from the part that is still to be read into the part that has been.
            Ok(child)
                if !checkpoint.is_backfilled(id)
                    && graph.effect(edge) == Effect::Update
                    && overlap(
                        &graph.key(edge).columns,
                        &child.flow.source.table.schema.key_names(),
                    ) =>
            {
                format!("it changes keys of {id} during its backfill")
            }
            Ok(child) => match self.can_find(&child).await? {
                true => return Ok(Some(child)),
                false => "the sink has no index for it".into(),
            },
        };
        self.leave_to_backfill([edge], &why, position).map(|()| None)
    }

    async fn can_find(&mut self, child: &Child) -> Result<bool> {
        for target in &child.targets {
            if !lookup::can_find(self.task, child, target).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As [`Child::referenced`], for the rows that the child's targets have now.
    fn referenced(
        &mut self,
        child: &Child,
        [edge, next]: [Edge; 2],
        position: &str,
    ) -> Result<Result<Vec<usize>, String>> {
        let (SinkTask { scope, checkpoint, ownership, .. }, id) = (&*self.task, child.id());
        let columns = match child.referenced(self.task, self.graph, [edge, next]) {
            Ok(columns) => columns,
            failure => return Ok(failure),
        };
        let Some(tracked) = checkpoint.tracked(id) else { return Ok(Ok(columns)) };
        // Rows from before the job are taken for the user's own copy.
        let is_loaded = |target: &ChildTarget| {
            ownership.older_rows(scope, checkpoint, target.placed.id()) == Found::Rows
        };
        if tracked.is_uncopied && !child.targets.iter().all(is_loaded) {
            let why = format!("the job has no copy of {id}");
            if checkpoint.is_backfilled(id) {
                gaps::mark(
                    self.task,
                    id,
                    Missed::Changes,
                    &format!("a cascade at {position} goes through {id}, but {why}"),
                )?;
            }
            return Ok(Err(why));
        }
        // Rows that have only missed their deletes do no harm, if no other row can have their values.
        let has_only_extra_rows = tracked.missed < Some(Missed::Changes)
            && (checkpoint.is_backfilled(id) || tracked.is_pruning)
            && BTreeSet::from_iter(&columns)
                == BTreeSet::from_iter(&child.flow.source.table.schema.key_columns());
        Ok(match checkpoint.is_exact(id) || has_only_extra_rows {
            _ if self.is_replaying() => Err(format!("the targets of {id} may be ahead of the job")),
            true => Ok(columns),
            false => Err(format!("{id} is being backfilled")),
        })
    }

    /// Adds to each edge of `next_level` the changes of the source columns that it refers to.
    async fn apply(
        &mut self,
        child: &Child,
        edge: Edge,
        changes: &[KeyChange],
        next_level: &mut [(Edge, Vec<usize>, Vec<KeyChange>)],
        last_image: u32,
    ) -> Result<()> {
        if self.is_ahead(child.id()) && !next_level.is_empty() {
            self.doubts.reached_ahead.insert(child.id().clone());
        }
        let (effect, mut by_identity) = (self.graph.effect(edge), HashMap::new());
        let old = changes.iter().map(|change| change.old.clone()).collect();
        let (mut values, mut sought) = (Values::new(), Vec::new());
        for (identity, change) in
            identities(child, self.source, old).await?.into_iter().zip(changes)
        {
            by_identity.entry(identity).or_insert_with_key(|identity| {
                values.push(change.old.clone());
                sought.push(identity.clone());
                change
            });
        }
        for target in &child.targets {
            let mut found =
                lookup::find((self.task, self.source), (child, target), values.clone(), &sought)
                    .await?;
            while let Some(page) = Some(found.take()?).filter(|page| !page.is_empty()) {
                let mut hits = self.hits((child, target), page, &by_identity).await?;
                patch::patch(self.task, (child, target), effect, &mut hits)?;
                for (next, columns, changes) in next_level.iter_mut() {
                    changes.extend(self.changes_of(
                        (child, target),
                        &hits,
                        columns,
                        next.on_delete,
                    )?);
                }
                patch::write_hits(
                    (self.task, self.reviews),
                    (child, target),
                    (self.batch, last_image),
                    effect,
                    &hits,
                )
                .await?;
                self.task.scope.job.metrics.beat();
            }
        }
        Ok(())
    }

    /// Those of the found rows that are the child's, and that one of the changes reaches.
    async fn hits<'c>(
        &mut self,
        (child, target): (&Child, &ChildTarget),
        mut rows: Values,
        by_identity: &HashMap<Vec<u8>, &'c KeyChange>,
    ) -> Result<Vec<Hit<'c>>> {
        let (shard, event_column) = (
            child.id().to_string(),
            patch::event_column(child, target).filter(|_| child.flow.soft_deletes),
        );
        rows.retain(|row| {
            target
                .shard_column
                .is_none_or(|column| row[column].as_deref() == Some(shard.as_bytes()))
                && !event_column.is_some_and(|column| {
                    row[column].as_ref().is_some_and(|event| event.starts_with(b"-"))
                })
        });
        let stored = rows.iter().map(|row| pick(row, &target.columns)).collect();
        let own = convert(
            self.task,
            stored,
            &types_in(&target.placed, &target.columns),
            &child.types().collect(),
        )?;
        let hits = rows.into_iter().zip(identities(child, self.source, own).await?);
        Ok(hits
            .filter_map(|(before, identity)| {
                Some(Hit { before, after: None, change: by_identity.get(&identity)? })
            })
            .collect())
    }

    /// What has become of these source columns in each hit.
    fn changes_of(
        &self,
        (child, target): (&Child, &ChildTarget),
        hits: &[Hit],
        columns: &[usize],
        is_delete: bool,
    ) -> Result<Vec<KeyChange>> {
        let places = child.places(&target.placed, columns).map_err(anyhow::Error::msg)?;
        let own_types = columns
            .iter()
            .map(|&column| &child.flow.source.table.schema.columns[column].data_type)
            .collect();
        let values =
            |rows: Values| convert(self.task, rows, &types_in(&target.placed, &places), &own_types);
        let old = values(hits.iter().map(|hit| pick(&hit.before, &places)).collect())?;
        let afters = hits.iter().filter_map(|hit| hit.after.as_ref()).filter(|_| !is_delete);
        let mut new = values(afters.map(|after| pick(after, &places)).collect())?.into_iter();
        let changes = hits.iter().zip(old).map(|(hit, old)| KeyChange {
            old,
            new: new.next().unwrap_or_default(),
            image: hit.change.image,
        });
        Ok(changes
            .filter(|change| change.old.iter().all(Option::is_some) && change.old != change.new)
            .collect())
    }

    /// Comes before logged changes are applied. If a row was ahead of them when an action reached its
    /// table, the action has missed it or hit it wrongly. The log now sets that row right, but not its children.
    pub(crate) async fn check_logged(&mut self, tables: &[(&TableId, &TableImages)]) -> Result<()> {
        let still_ahead =
            self.doubts.reached_ahead.iter().filter(|id| self.is_ahead(id)).cloned().collect();
        self.doubts.reached_ahead = still_ahead;
        for &(id, images) in tables {
            let Some(flow) = self
                .task
                .dataflow
                .flows
                .get(id)
                .filter(|_| self.doubts.reached_ahead.contains(id))
                .cloned()
            else {
                continue;
            };
            let (graph, batch, schema) = (self.graph, self.batch, &flow.source.table.schema);
            let (cells, position) =
                (Cells::of(&images.rows, schema), batch.position_of(images.images[0]));
            let positions = |names: &[String]| {
                Vec::from_iter(names.iter().filter_map(|name| schema.position(name)))
            };
            let rows_with = |operation| {
                (0..images.images.len())
                    .filter(move |&row| batch.operation_of(images.images[row]) == operation)
            };
            let own = graph.edges_into(id).flat_map(|edge| positions(&graph.key(edge).columns));
            let referenced =
                graph.edges_from(id).flat_map(|edge| positions(&graph.key(edge).parent_columns));
            let links = Vec::from_iter(own.chain(referenced).chain(schema.key_columns()));
            let is_whole =
                |row: &usize| images.images.get(row + 1) == Some(&(images.images[*row] + 1));
            if rows_with(Operation::UpdateBefore)
                .filter(is_whole)
                .any(|row| triggers::changes(images, &cells, row, &links))
            {
                self.leave_to_backfill(graph.edges_from(id), IS_AHEAD, position)?;
                continue;
            }
            for edge in graph.edges_from(id).filter(|edge| edge.on_delete) {
                let columns = positions(&graph.key(edge).parent_columns);
                let values = rows_with(Operation::Insert).map(|row| {
                    Vec::from_iter(columns.iter().map(|&column| cells[column].get(row).cell()))
                });
                let values =
                    Vec::from_iter(values.filter(|value| value.iter().all(Option::is_some)));
                if !values.is_empty() && self.may_have_children(edge, values).await? {
                    self.leave_to_backfill([edge], IS_AHEAD, position)?;
                }
            }
        }
        Ok(())
    }

    async fn may_have_children(&mut self, edge: Edge, values: Values) -> Result<bool> {
        let Ok(child) = Child::study(self.task, self.graph, edge) else { return Ok(true) };
        if values[0].len() != child.columns.len() || !self.can_find(&child).await? {
            return Ok(true);
        }
        let sought = identities(&child, self.source, values.clone()).await?;
        for target in &child.targets {
            if !lookup::find((self.task, self.source), (&child, target), values.clone(), &sought)
                .await?
                .take()?
                .is_empty()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn pick(row: &[Cell], columns: &[usize]) -> Vec<Cell> {
    columns.iter().map(|&column| row[column].clone()).collect()
}
