//! Turns what the catalog shows into the statements that the log lacks.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{
    Ddl, Edit, Edited, Encoding, Event, Gap, GapCause, KnownTable, Position, Schema, TableId,
};

use super::compare::{self, Replacement};
use super::describe::Described;
use super::position::WalPosition;
use super::rows::Subscribed;
use super::version::Identified;
use super::watch::View;

/// What has been found at one position.
#[derive(Default)]
pub(super) struct Findings {
    events: Vec<Event>,
    texts: Vec<String>,
    /// The indices of subscriptions, each with why its table needs a backfill.
    gaps: Vec<(usize, &'static str)>,
    altered: HashSet<TableId>,
}

/// What has been reported. A reader whose findings nobody follows must not repeat them.
#[derive(Default)]
pub(super) struct Reported {
    /// By a table's oid, the pairs of an old and a new schema since the view has last changed.
    alterations: HashMap<u32, Vec<(Schema, Schema)>>,
    /// A table's oid, with a name that it has lost or got, and from where on.
    names: HashSet<(u32, TableId, u64)>,
}

/// A new table gets its schema from its backfill.
struct Undefined;

impl Edit for Undefined {
    fn apply(&self, _: &Schema, _: Option<&Encoding>) -> Result<Option<Edited>, String> {
        Ok(None)
    }

    fn changes_cascades(&self) -> bool {
        false
    }
}

impl Reported {
    pub(super) fn note_new_view(&mut self) {
        self.alterations.clear();
    }
}

impl Findings {
    pub(super) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    fn add(&mut self, event: Event, text: String) {
        self.events.push(event);
        self.texts.push(text);
    }

    /// Gives the table of the subscription with this index `schema`, unless it has that.
    pub(super) fn alter(
        &mut self,
        (index, table): (usize, &Subscribed),
        schema: &Schema,
        (view, current): (&View, &Described),
        reported: &mut Reported,
    ) -> Result<()> {
        let (id, tracked) = (&table.table.id, &table.table.schema);
        let earlier = reported.alterations.entry(table.oid).or_default();
        let is_again = earlier.iter().any(|(old, new)| old == tracked && new == schema);
        if tracked == schema || is_again && !self.altered.contains(id) {
            return Ok(());
        }
        earlier.push((tracked.clone(), schema.clone()));
        let (old, new) = (Identified::of(tracked)?, Identified::of(schema)?);
        self.gaps.extend(compare::unlogged_change(&old, &new, current).map(|cause| (index, cause)));
        if !self.altered.insert(id.clone()) {
            return Ok(());
        }
        let edit =
            Arc::new(Replacement { schema: schema.clone(), constants: current.constants.clone() });
        self.add(
            Event::Alter { table: id.clone(), edit },
            format!("ALTER TABLE {id} {}", compare::summary(&old, &new)),
        );
        let gone = Vec::from_iter(
            old.version.parts.iter().filter(|part| new.version.part(part.oid).is_none()),
        );
        if !gone.is_empty() {
            self.add(
                Event::RemoveRows { table: id.clone(), adds: false },
                format!("ALTER TABLE {id} DETACH PARTITION"),
            );
        }
        let homes =
            gone.iter().filter_map(|part| view.catalog.table(view.catalog.root_of(part.oid)));
        self.events
            .extend(homes.map(|home| Event::MoveRows { from: id.clone(), to: home.id.clone() }));
        Ok(())
    }

    pub(super) fn truncate(&mut self, table: &TableId, is_whole: bool) {
        if self.altered.insert(table.clone()) {
            match is_whole {
                true => self.add(Event::Truncate(table.clone()), format!("TRUNCATE {table}")),
                false => self.add(
                    Event::RemoveRows { table: table.clone(), adds: false },
                    format!("TRUNCATE a partition of {table}"),
                ),
            }
        }
    }

    /// The drops, renames and new tables whose time has come at `lsn`. Gives the position of the next.
    pub(super) fn follow_names(
        &mut self,
        view: &View,
        known: &[KnownTable],
        lsn: u64,
        reported: &mut Reported,
    ) -> Result<u64> {
        let mut next = u64::MAX;
        let mut is_due = |from: u64| {
            next = if from > lsn { next.min(from) } else { next };
            from <= lsn
        };
        // After a crash between two sinks' commits, they may have different tables under one name.
        let mut holders = BTreeMap::<&TableId, BTreeSet<u32>>::new();
        known
            .iter()
            .for_each(|table| _ = holders.entry(&table.id).or_default().insert(table.number));
        let mut leaving = BTreeMap::<&TableId, (u32, Option<&TableId>)>::new();
        for KnownTable { id, number, position } in known {
            let now = view.catalog.table(*number).map(|table| &table.id);
            let from = view.holds_from(*number).max(position.get::<WalPosition>()?.lsn);
            if now != Some(id)
                && is_due(from)
                && !reported.names.contains(&(*number, id.clone(), view.holds_from(*number)))
            {
                leaving.insert(id, (*number, now.filter(|_| holders[id].len() == 1)));
            }
        }
        let is_taken = |leaving: &BTreeMap<&TableId, _>, name: &TableId, by: u32| {
            holders.get(name).is_some_and(|holders| !holders.contains(&by))
                && !leaving.contains_key(name)
        };
        while let Some((&id, _)) = leaving
            .iter()
            .find(|(_, (number, to))| to.is_some_and(|to| is_taken(&leaving, to, *number)))
        {
            leaving.remove(id);
        }
        self.leave(view, &leaving);
        reported.names.extend(
            leaving.iter().map(|(&id, &(number, _))| (number, id.clone(), view.holds_from(number))),
        );
        let renamed = HashSet::<u32>::from_iter(
            leaving.values().filter(|(_, to)| to.is_some()).map(|(number, _)| *number),
        );
        let numbers = HashSet::<u32>::from_iter(known.iter().map(|table| table.number));
        let successors = leaving.keys().filter_map(|id| Some((view.catalog.named(id)?.oid, lsn)));
        let arrivals = view
            .named_at
            .iter()
            .map(|(&oid, &from)| (oid, from))
            .filter(|(oid, _)| !numbers.contains(oid));
        for (oid, from) in
            BTreeMap::from_iter(successors.chain(arrivals.filter(|(_, from)| is_due(*from))))
        {
            let Some(id) = view.catalog.table(oid).map(|table| &table.id) else { continue };
            if !renamed.contains(&oid)
                && !is_taken(&leaving, id, oid)
                && reported.names.insert((oid, id.clone(), from))
            {
                self.add(
                    Event::Create {
                        table: id.clone(),
                        if_absent: true,
                        like: None,
                        edit: Arc::new(Undefined),
                    },
                    format!("CREATE TABLE {id}"),
                );
            }
        }
        Ok(next)
    }

    /// A table goes through a name of its own if its new one is only just being given up.
    fn leave(&mut self, view: &View, leaving: &BTreeMap<&TableId, (u32, Option<&TableId>)>) {
        let mut last_steps = Vec::new();
        for (&from, &(oid, to)) in leaving {
            let Some(to) = to else {
                let root =
                    view.catalog.table(view.catalog.root_of(oid)).filter(|root| root.oid != oid);
                self.events.extend(
                    root.map(|root| Event::MoveRows { from: from.clone(), to: root.id.clone() }),
                );
                self.add(Event::Drop(from.clone()), format!("DROP TABLE {from}"));
                continue;
            };
            let mut next = to.clone();
            if leaving.contains_key(to) {
                next = TableId::new("", oid.to_string());
                last_steps.push(Event::Rename { from: next.clone(), to: to.clone() });
            }
            self.add(
                Event::Rename { from: from.clone(), to: next },
                format!("ALTER TABLE {from} RENAME TO {to}"),
            );
        }
        self.events.extend(last_steps);
    }

    /// As one statement between two positions. If those are the same, the job's schemas tell whether
    /// it has been followed: then it is not found again.
    pub(super) fn into_ddl(self, start: &WalPosition, end: &WalPosition) -> (Ddl, Vec<Gap>) {
        let (first, last) = (start.order(), end.order());
        let precedes = move |position: &Position| {
            position
                .get::<WalPosition>()
                .is_ok_and(|position| position.order() > first && position.order() >= last)
        };
        let gaps = self.gaps.into_iter().map(|(table, cause)| Gap {
            table,
            cause: GapCause::Unlogged(cause),
            position: start.to_string(),
        });
        let ddl = Ddl {
            text: self.texts.join("; "),
            start: start.clone().into(),
            precedes: Arc::new(precedes),
            end: Some(end.clone().into()),
            events: self.events,
        };
        (ddl, gaps.collect())
    }
}
