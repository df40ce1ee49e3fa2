//! What must hold for a target that keeps history, beyond its present rows.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use millrace_model::{Delivery, TableId};

use crate::database::{Database, LogEntry};
use crate::rows::{Contents, Row, sorted};
use crate::scenario::Scenario;

/// Without the columns of history, and those that the sources have lost.
pub(crate) fn open_versions(mut contents: Contents, database: &Database) -> Contents {
    for (id, rows) in &mut contents {
        rows.retain(|row| !row.contains_key("_valid_to"));
        for row in rows {
            let sources = database.tables.iter().filter(|(source, _)| match row.get("shard") {
                Some(shard) => source.to_string() == *shard,
                None => *source == id || id.database == "dw" && id.table.starts_with(&source.table),
            });
            let schemas = Vec::from_iter(sources.map(|(_, table)| &table.schema));
            row.retain(|name, _| {
                name == "shard" || schemas.iter().any(|schema| schema.column(name).is_some())
            });
        }
    }
    sorted(contents)
}

/// No two versions of a row overlap. Where nothing disturbs the log, those of `app.b` are its
/// committed states from some point on.
pub(crate) fn check(
    contents: &Contents,
    database: &Database,
    scenario: &Scenario,
    delivery: Delivery,
) -> Result<()> {
    for (id, rows) in contents {
        let mut timelines = BTreeMap::<_, Vec<&Row>>::new();
        rows.iter()
            .for_each(|row| timelines.entry((row.get("shard"), &row["id"])).or_default().push(row));
        for ((_, key), mut versions) in timelines {
            versions.sort_by_key(|row| &row["_valid_from"]);
            // Another worker numbers the transactions of one second in its own way.
            let may_repeat = delivery == Delivery::AtLeastOnce && scenario.has_workers;
            let second = |row: &Row| row["_valid_from"].split('.').next().map(String::from);
            let is_apart = |pair: &[&Row]| {
                pair[0].get("_valid_to").is_some_and(|end| *end <= pair[1]["_valid_from"])
                    || may_repeat && second(pair[0]) == second(pair[1])
            };
            ensure!(versions.windows(2).all(is_apart), "versions overlap in {id}: {versions:?}");
            let mut states = committed_states(database, id, key);
            if !scenario.copies_once || *id != TableId::new("app", "b") || states.is_empty() {
                continue;
            }
            let values = |row: &&Row| {
                Row::from_iter(
                    (*row).clone().into_iter().filter(|(name, _)| !name.starts_with('_')),
                )
            };
            let mut rest = states.iter().flatten();
            let is_committed =
                versions.iter().all(|version| rest.any(|state| *state == values(version)));
            // A transaction that spans batches, and leaves a row as it was, may give it a version.
            let repeats = |pair: &[&Row]| {
                pair[0].get("_valid_to") == pair[1].get("_valid_from")
                    && values(&pair[0]) == values(&pair[1])
            };
            let later =
                versions.windows(2).filter(|pair| !repeats(pair)).map(|pair| values(&pair[1]));
            let distinct = Vec::from_iter([values(&versions[0])].into_iter().chain(later));
            states.dedup();
            let states = Vec::from_iter(states.into_iter().flatten());
            // After a crash, such a sink merges versions of one second that the log gives again.
            let is_right =
                is_committed && (delivery == Delivery::AtLeastOnce || states.ends_with(&distinct));
            ensure!(
                is_right,
                "{id} has the versions {versions:?} of a row that has been {states:?}"
            );
        }
    }
    Ok(())
}

/// The row before its first transaction, and after each. Empty if the log has no change to it.
fn committed_states(database: &Database, id: &TableId, key: &String) -> Vec<Option<Row>> {
    let mut states = Vec::<Option<Row>>::new();
    for entry in &database.log {
        let LogEntry::Transaction(logged) = entry else { continue };
        let own = Vec::from_iter(
            logged.iter().filter(|logged| logged.table == *id && logged.row["id"] == *key),
        );
        let Some((first, last)) = own.first().zip(own.last()) else { continue };
        if states.is_empty() {
            states.push((!first.operation.adds()).then(|| first.row.clone()));
        }
        states.push(last.operation.adds().then(|| last.row.clone()));
    }
    states
}
