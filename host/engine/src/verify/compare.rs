//! Compares the rows that have one identity.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use millrace_model::{Cells, Column, Value, parse_column};
use millrace_plan::Change;

use super::group::{Group, Kind};
use super::records::{Record, Role, Sorter};
use super::repair::Repairs;
use super::subject::Subject;
use super::verdict::{ColumnDifference, Difference};
use crate::runtime::scanned::is_same_value;
use crate::runtime::spill::Cell;
use crate::sink::{Found, SinkTask};

/// What the comparison of one subject goes by.
struct Rules {
    identity: Vec<usize>,
    shard: Option<usize>,
    /// The names of the sources whose rows must all be the source's; `None` if that holds for every row.
    exact_shards: Option<BTreeSet<Vec<u8>>>,
    /// The values of the shard column that this job has written.
    shards: BTreeSet<Vec<u8>>,
    /// Those that other jobs write. Not empty if there is such a job, with or without the column.
    shards_of_others: BTreeSet<String>,
    may_have_older_rows: bool,
    /// For each column, whether the target may keep a value where its source has none.
    is_retired: Vec<bool>,
    /// The column whose `-` marks a row that is softly deleted, if the target keeps no others.
    event_column: Option<usize>,
    kind: Kind,
}

/// Who may have written a row.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    ThisJob,
    ThisJobOrEarlier,
    /// This job, or another that writes the same target.
    AnyJob,
    Other,
}

impl Rules {
    fn new(
        subject: &Subject,
        SinkTask { scope, checkpoint, dataflow, ownership, .. }: &SinkTask,
    ) -> Self {
        let (placed, entry) = (
            &subject.placed,
            checkpoint.targets.get(subject.placed.id()).cloned().unwrap_or_default(),
        );
        let (shard, sources) = (subject.shard_column, &placed.target.sources);
        let has_strangers = !entry.leftovers.is_empty()
            || entry.sources.iter().any(|source| !sources.contains(source));
        let exact =
            sources.iter().filter(|source| shard.is_some() && !entry.leftovers.contains(source));
        let soft = || dataflow.sources_of(placed).filter(|branch| branch.soft_deletes);
        let marks: BTreeSet<_> =
            soft().map(|branch| placed.schema().position(branch.event_column()?)).collect();
        let is_marked = marks.len() == 1
            && soft().count() == sources.len()
            && entry.sources.len() <= sources.len()
            && scope.policy().allows(Change::TruncateTable);
        Rules {
            event_column: marks.into_iter().flatten().next().filter(|_| is_marked),
            identity: subject.identity(),
            shard,
            shards: entry
                .sources
                .iter()
                .chain(sources)
                .map(|source| source.to_string().into())
                .collect(),
            shards_of_others: ownership.shards_of_others(scope, placed.id()),
            may_have_older_rows: ownership.older_rows(scope, checkpoint, placed.id())
                != Found::Empty,
            exact_shards: has_strangers
                .then(|| exact.map(|source| source.to_string().into()).collect()),
            is_retired: placed
                .schema()
                .columns
                .iter()
                .map(|column| entry.retired.contains(&column.name.to_lowercase()))
                .collect(),
            kind: match (scope.is_change_log(), placed.is_keyless()) {
                (false, _) => Kind::Table,
                (true, false) => Kind::KeyedLog,
                (true, true) => Kind::KeylessLog,
            },
        }
    }

    /// For a row that the source does not give.
    fn owner(&self, row: &Record) -> Owner {
        let Some(column) = self.shard else {
            return match (self.shards_of_others.is_empty(), self.may_have_older_rows) {
                (false, _) => Owner::AnyJob,
                (true, true) => Owner::ThisJobOrEarlier,
                (true, false) => Owner::ThisJob,
            };
        };
        match row.cells[column].as_ref().filter(|shard| self.shards.contains(*shard)) {
            None => Owner::Other,
            Some(shard) if self.shards_of_others.contains(&*String::from_utf8_lossy(shard)) => {
                Owner::AnyJob
            }
            Some(_) => Owner::ThisJob,
        }
    }

    fn is_kept(&self, row: &Record) -> bool {
        if let Some(column) = self.event_column {
            return row.cells[column].as_ref().is_some_and(|event| event.starts_with(b"-"));
        }
        let shard = self.shard.and_then(|column| row.cells[column].as_ref());
        self.exact_shards
            .as_ref()
            .is_some_and(|exact| !shard.is_some_and(|shard| exact.contains(shard)))
    }
}

/// Fills in the subjects' verdicts, with up to `limit` differences each.
pub(super) fn compare(
    subjects: &mut [Subject],
    tasks: &[SinkTask],
    sorter: &Sorter,
    limit: usize,
    folder: &Path,
) -> Result<Repairs> {
    let rules =
        Vec::from_iter(subjects.iter().map(|subject| Rules::new(subject, &tasks[subject.sink])));
    let mut repairs = Repairs::new(folder)?;
    for part in sorter.parts() {
        let mut groups = HashMap::<_, (usize, Group)>::new();
        for record in part {
            let mut record = record?;
            let (subject, rules) = (&subjects[record.subject], &rules[record.subject]);
            if subject.is_compared() && !subject.is_truncated(&record, rules) {
                subject.drop_varying_values(&mut record);
                let entry = groups.entry(record.identity(&rules.identity));
                entry.or_insert((record.subject, Group::default())).1.add(record, rules.kind);
            }
        }
        for (index, group) in groups.into_values() {
            subjects[index].compare(group, &rules[index], limit, &mut repairs)?;
        }
    }
    for subject in subjects {
        subject.verdict.differences.sort_by(|a, b| (a.kind, &a.key).cmp(&(b.kind, &b.key)));
    }
    Ok(repairs)
}

impl Subject {
    fn compare(
        &mut self,
        mut group: Group,
        rules: &Rules,
        limit: usize,
        repairs: &mut Repairs,
    ) -> Result<()> {
        if group.is_touched {
            self.verdict.in_flight += 1;
            return Ok(());
        }
        let (mut actual, mut unmatched) = (group.take_actual(rules.kind), Vec::new());
        for (row, mut left) in group.expected {
            while left > 0
                && let Some(twin) = actual
                    .iter()
                    .position(|(other, _)| self.differing(&row, other, rules).next().is_none())
            {
                let equal = left.min(actual[twin].1);
                (left, actual[twin].1) = (left - equal, actual[twin].1 - equal);
                if actual[twin].1 == 0 {
                    actual.swap_remove(twin);
                }
                self.verdict.equal += equal;
                if self.is_repaired && self.cannot_delete {
                    repairs.writes.add(&Record { role: Role::Right, ..row.clone() }, equal)?;
                }
            }
            unmatched.extend((left > 0).then_some((row, left)));
        }
        for (row, copies) in unmatched {
            for _ in 0..copies {
                let other = actual.last().map(|(other, _)| other);
                let (kind, count) = match other {
                    Some(_) => ("differing", &mut self.verdict.differing),
                    None => ("missing", &mut self.verdict.missing),
                };
                *count += 1;
                self.is_rewritten |= other.is_some() && self.cannot_delete;
                self.note(kind, (&row, other), rules, limit);
                actual.pop_if(|(_, left)| std::mem::replace(left, *left - 1) == 1);
            }
            self.is_repaired.then(|| repairs.writes.add(&row, copies)).transpose()?;
        }
        for (row, copies) in actual {
            let owner = rules.owner(&row);
            if owner == Owner::Other {
                self.verdict.others += copies;
                continue;
            }
            if owner == Owner::AnyJob || rules.is_kept(&row) {
                self.verdict.kept += copies;
                continue;
            }
            self.verdict.extra += copies;
            (0..copies).for_each(|_| self.note("extra", (&row, None), rules, limit));
            if owner == Owner::ThisJobOrEarlier {
                self.has_spared_rows = true;
                continue;
            }
            self.is_rewritten |= self.cannot_delete;
            (self.is_repaired && !self.cannot_delete)
                .then(|| repairs.deletes.add(&row, copies))
                .transpose()?;
        }
        Ok(())
    }

    /// Whether it is an entry of a change log that a later truncation has made void.
    fn is_truncated(&self, row: &Record, rules: &Rules) -> bool {
        let of_shard = rules.shard.and_then(|column| self.truncations.get(&row.cells[column]));
        let truncation = of_shard.max(self.truncations.get(&None));
        row.change
            .zip(truncation)
            .is_some_and(|((_, sequence), truncation)| sequence <= *truncation)
    }

    /// Values that are not compared would keep equal rows from being counted as one. A repair needs them.
    fn drop_varying_values(&self, row: &mut Record) {
        if !self.is_repaired && self.placed.is_keyless() {
            let cells = row.cells.iter_mut().zip(&self.varies);
            cells.filter(|(_, varies)| **varies).for_each(|(cell, _)| *cell = None);
        }
    }

    fn differing<'a>(
        &'a self,
        expected: &'a Record,
        actual: &'a Record,
        rules: &'a Rules,
    ) -> impl Iterator<Item = usize> {
        (0..self.varies.len()).filter(move |&index| {
            let (wanted, found) = (&expected.cells[index], &actual.cells[index]);
            !(wanted == found
                || self.varies[index]
                || wanted.is_none() && rules.is_retired[index]
                || is_same_value(wanted, found, &self.placed.schema().columns[index].data_type))
        })
    }

    fn note(
        &mut self,
        kind: &'static str,
        (row, other): (&Record, Option<&Record>),
        rules: &Rules,
        limit: usize,
    ) {
        if self.verdict.differences.len() >= limit {
            return;
        }
        let all = &self.placed.schema().columns;
        let key: Vec<_> = rules
            .identity
            .iter()
            .map(|&index| format!("{} = {}", all[index].name, show(&row.cells[index], &all[index])))
            .collect();
        let columns = other.into_iter().flat_map(|other| {
            self.differing(row, other, rules).map(|index| {
                let (source, target) =
                    show_apart(&row.cells[index], &other.cells[index], &all[index]);
                ColumnDifference { column: all[index].name.clone(), source, target }
            })
        });
        let difference = Difference { kind, key: key.join(", "), columns: columns.collect() };
        self.verdict.differences.push(difference);
    }
}

fn show(cell: &Cell, column: &Column) -> String {
    match parse_column(&column.data_type, &[cell.as_deref()]) {
        Some(array) => Cells::new(&array, &column.data_type).get(0).to_string(),
        None => Value::Bytes(cell.as_deref().unwrap_or_default()).to_string(),
    }
}

/// Long values are shown from shortly before their first difference.
fn show_apart(expected: &Cell, actual: &Cell, column: &Column) -> (String, String) {
    let shown = (show(expected, column), show(actual, column));
    let Some((expected, actual)) =
        expected.as_ref().zip(actual.as_ref()).filter(|_| shown.0 == shown.1)
    else {
        return shown;
    };
    let start = expected.iter().zip(actual).take_while(|(a, b)| a == b).count().saturating_sub(16);
    let rest = |bytes: &[u8]| format!("...{}", Value::Bytes(&bytes[start..]));
    (rest(expected), rest(actual))
}
