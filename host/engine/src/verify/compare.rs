//! Compares the rows that have one identity.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use millrace_model::{Cells, Column, LogicalType, Value, parse_column};
use millrace_plan::Change;
use serde_json::Value as Json;

use super::mend::Remedies;
use super::records::{Cell, Record, Role, Sorter, respell};
use super::{ColumnDifference, Difference, Subject, Verifier};
use crate::branch::Branch;
use crate::change_log;

/// What the comparison of one subject goes by.
struct Rules {
    identity: Vec<usize>,
    shard: Option<usize>,
    /// The names of the sources whose rows must all be the source's; `None` if that holds for every row.
    exact_shards: Option<BTreeSet<Vec<u8>>>,
    /// For each column, whether the target may keep a value where its source has none.
    is_retired: Vec<bool>,
    /// The column whose `-` marks a row that is softly deleted, if the target keeps no others.
    event_column: Option<usize>,
    is_log: bool,
    /// Files without a change log, or a keyless table in a sink that deletes only by key.
    cannot_delete: bool,
}

impl Rules {
    fn new(subject: &Subject, branch: &Branch) -> Self {
        let (stored, entry) = (
            &subject.stored,
            branch.state.targets.get(subject.stored.id()).cloned().unwrap_or_default(),
        );
        let (shard, sources) = (subject.shard_column(&branch.wiring), &stored.target.sources);
        let has_strangers = !entry.leftovers.is_empty()
            || entry.sources.iter().any(|source| !sources.contains(source));
        let exact =
            sources.iter().filter(|source| shard.is_some() && !entry.leftovers.contains(source));
        let soft = || branch.wiring.sources_of(stored).filter(|flow| flow.soft_deletes);
        let marks: BTreeSet<_> =
            soft().map(|flow| stored.schema().position(flow.event_column()?)).collect();
        let is_marked = marks.len() == 1
            && soft().count() == sources.len()
            && entry.sources.len() <= sources.len()
            && branch.policy().allows(Change::TruncateTable);
        let abilities = branch.sink.abilities();
        Rules {
            event_column: marks.into_iter().flatten().next().filter(|_| is_marked),
            identity: subject.identity(),
            shard,
            exact_shards: has_strangers
                .then(|| exact.map(|source| source.to_string().into()).collect()),
            is_retired: stored
                .schema()
                .columns
                .iter()
                .map(|column| entry.retired.contains(&column.name.to_lowercase()))
                .collect(),
            is_log: branch.appends(),
            cannot_delete: abilities.appends && !branch.appends()
                || !abilities.commits_whole && stored.is_keyless(),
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

impl Verifier<'_> {
    pub(super) fn compare(&mut self, sorter: Sorter) -> Result<Remedies> {
        let rules: Vec<_> = self
            .subjects
            .iter()
            .map(|subject| Rules::new(subject, &self.job.branches[subject.branch]))
            .collect();
        let mut remedies = Remedies::new(&self.job.shared.folder)?;
        for part in sorter.into_parts() {
            let mut groups = HashMap::<_, Vec<Record>>::new();
            for record in part?
                .into_iter()
                .filter(|record| self.subjects[record.subject].verdict.skipped.is_none())
            {
                groups
                    .entry(record.identity(&rules[record.subject].identity))
                    .or_default()
                    .push(record);
            }
            for group in groups.into_values() {
                let index = group[0].subject;
                self.subjects[index].compare(group, &rules[index], self.limit, &mut remedies)?;
            }
        }
        self.subjects.iter_mut().for_each(|subject| {
            subject.verdict.differences.sort_by(|a, b| (a.kind, &a.key).cmp(&(b.kind, &b.key)))
        });
        Ok(remedies)
    }
}

impl Subject {
    fn compare(
        &mut self,
        group: Vec<Record>,
        rules: &Rules,
        limit: usize,
        remedies: &mut Remedies,
    ) -> Result<()> {
        if group.iter().any(|record| record.role == Role::Touched) {
            self.verdict.in_flight += 1;
            return Ok(());
        }
        let (expected, mut actual): (Vec<_>, Vec<_>) =
            group.into_iter().partition(|record| record.role == Role::Expected);
        if rules.is_log {
            actual = self.current(actual, rules);
        }
        let mut unmatched = Vec::new();
        for row in expected {
            let Some(twin) =
                actual.iter().position(|other| self.differing(&row, other, rules).next().is_none())
            else {
                unmatched.push(row);
                continue;
            };
            actual.swap_remove(twin);
            self.verdict.equal += 1;
            if self.is_mended && rules.cannot_delete {
                remedies.writes.add(&Record { role: Role::Right, ..row })?;
            }
        }
        for row in unmatched {
            let other = actual.pop();
            *if other.is_some() {
                &mut self.verdict.differing
            } else {
                &mut self.verdict.missing
            } += 1;
            self.is_rewritten |= other.is_some() && rules.cannot_delete;
            self.note(
                if other.is_some() { "differing" } else { "missing" },
                (&row, other.as_ref()),
                rules,
                limit,
            );
            self.is_mended.then(|| remedies.writes.add(&row)).transpose()?;
        }
        for row in actual {
            if rules.is_kept(&row) {
                self.verdict.kept += 1;
                continue;
            }
            self.verdict.extra += 1;
            self.is_rewritten |= rules.cannot_delete;
            self.note("extra", (&row, None), rules, limit);
            (self.is_mended && !rules.cannot_delete)
                .then(|| remedies.deletes.add(&row))
                .transpose()?;
        }
        Ok(())
    }

    /// The rows that a change log's entries for one identity leave.
    fn current(&self, entries: Vec<Record>, rules: &Rules) -> Vec<Record> {
        let mut live: Vec<_> = entries
            .into_iter()
            .map(|row| (change_log::read(&row.cells[self.width..]), row))
            .collect();
        live.retain(|(logged, row)| {
            let shard = rules.shard.and_then(|column| self.truncations.get(&row.cells[column]));
            let truncated = shard.max(self.truncations.get(&None));
            truncated.is_none_or(|truncated| {
                logged.as_ref().is_some_and(|own| own.sequence > *truncated)
            })
        });
        live.sort_by_key(|(logged, _)| logged.as_ref().map(|own| own.sequence));
        let mut rows = Vec::new();
        for (logged, row) in live {
            let adds = logged.is_none_or(|own| own.adds);
            if !adds || !self.stored.is_keyless() {
                rows.pop();
            }
            rows.extend(adds.then_some(row));
        }
        rows
    }

    fn differing<'a>(
        &'a self,
        expected: &'a Record,
        actual: &'a Record,
        rules: &'a Rules,
    ) -> impl Iterator<Item = usize> {
        (0..self.width).filter(move |&index| {
            let (own, other) = (&expected.cells[index], &actual.cells[index]);
            !(own == other
                || self.varies[index]
                || own.is_none() && rules.is_retired[index]
                || is_same_value(own, other, &self.stored.schema().columns[index].data_type))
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
        let all = &self.stored.schema().columns;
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

fn is_same_value(expected: &Cell, actual: &Cell, data_type: &LogicalType) -> bool {
    let mut actual = actual.clone();
    respell(&mut actual, data_type);
    // A column that stores parsed JSON prints it in its own way.
    let parse = |cell: &Cell| serde_json::from_slice::<Json>(cell.as_ref()?).ok();
    *expected == actual
        || *data_type == LogicalType::Json
            && parse(expected).is_some_and(|own| !has_float(&own) && Some(own) == parse(&actual))
}

/// Parsing would round such a number, and so could hide a difference.
fn has_float(json: &Json) -> bool {
    match json {
        Json::Number(number) => number.is_f64(),
        Json::Array(items) => items.iter().any(has_float),
        Json::Object(fields) => fields.values().any(has_float),
        _ => false,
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
    let Some((own, other)) = expected.as_ref().zip(actual.as_ref()).filter(|_| shown.0 == shown.1)
    else {
        return shown;
    };
    let start = own.iter().zip(other).take_while(|(a, b)| a == b).count().saturating_sub(16);
    let rest = |bytes: &[u8]| format!("...{}", Value::Bytes(&bytes[start..]));
    (rest(own), rest(other))
}
