//! The source's tables and log, and the application that changes them at random.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::Int64Array;
use millrace_model::{
    Column, Delivery, Edit, Edited, Encoding, Event, ForeignKey, Index, IndexPart, LogicalType,
    Operation, Origin, Schema, TableId,
};

use crate::foreign_keys::{cascade, outsider, random_key};
use crate::network::Dice;
use crate::rows::Row;
use crate::scenario::Scenario;

/// Few, so that keys are used again.
const KEYS: usize = 9;
const MOST_LOG_ENTRIES: usize = 60;

pub(crate) struct Database {
    pub(crate) tables: BTreeMap<TableId, StoredTable>,
    /// What queries see while the log's last transaction is still committing.
    committed: Option<BTreeMap<TableId, StoredTable>>,
    pub(crate) foreign_keys: Vec<ForeignKey>,
    pub(crate) log: Vec<LogEntry>,
    /// The log before this index has been acknowledged, and is gone.
    pub(crate) purged: usize,
    /// A change log is never altered, so its old rows cannot follow DDL that changes their values.
    has_change_log: bool,
    allows_keyless: bool,
    has_shard_column: bool,
    reuses_names: bool,
    has_ddl: bool,
    has_cascades: bool,
    has_sparse_log: bool,
}

#[derive(Clone)]
pub(crate) struct StoredTable {
    pub(crate) schema: Schema,
    pub(crate) rows: Vec<Row>,
}

pub(crate) enum LogEntry {
    Transaction(Vec<LoggedRow>),
    Statement { text: String, event: Event },
}

pub(crate) struct LoggedRow {
    pub(crate) table: TableId,
    /// That of the table when the row was logged.
    pub(crate) schema: Schema,
    pub(crate) operation: Operation,
    pub(crate) row: Row,
    pub(crate) cascades: bool,
    /// The columns that the log leaves out.
    pub(crate) missing: Vec<usize>,
    /// The log only says that a statement has written to the table.
    pub(crate) is_statement: bool,
}

#[derive(Clone, Debug)]
enum Definition {
    Create {
        has_key: bool,
    },
    /// With its default.
    Add(String, Option<i64>),
    /// A column whose values the statement does not tell, so that the job must backfill it.
    AddComputed(String),
    Drop(String),
    Rename(String, String),
    /// Makes `v` NOT NULL, or nullable again.
    ToggleNullable,
    ChangeForeignKeys,
}

impl Database {
    pub(crate) fn new(scenario: &Scenario, dice: &Dice) -> Self {
        let mut database = Database {
            tables: BTreeMap::new(),
            committed: None,
            foreign_keys: Vec::new(),
            log: Vec::new(),
            purged: 0,
            has_change_log: scenario.sinks.contains(&Delivery::Append),
            allows_keyless: !scenario.sinks.contains(&Delivery::AtLeastOnce)
                && !scenario.keeps_history,
            has_shard_column: scenario.has_shard_column,
            reuses_names: scenario.reuses_names,
            has_ddl: !scenario.copies_once,
            has_cascades: scenario.has_cascades,
            has_sparse_log: scenario.has_sparse_log,
        };
        for (name, table) in [("app", "a"), ("app", "b"), ("shard_0", "t"), ("shard_1", "t")] {
            let has_key = table != "b" || !database.allows_keyless || dice.one_in(2);
            database.define(TableId::new(name, table), Definition::Create { has_key });
        }
        if scenario.has_cascades {
            for id in [outsider(), TableId::new("app", "c"), TableId::new("app", "d")] {
                database.define(id, Definition::Create { has_key: true });
            }
            (0..4).for_each(|_| database.change_foreign_key(dice));
            (0..12).for_each(|_| database.transact(dice));
        }
        (0..dice.below(12)).for_each(|_| database.transact(dice));
        database.log.clear();
        database.commit_all();
        database
    }

    pub(crate) fn change(&mut self, dice: &Dice) {
        if self.log.len() < MOST_LOG_ENTRIES {
            if self.has_ddl && dice.one_in(5) {
                self.run_statement(dice)
            } else {
                self.transact(dice)
            }
        }
    }

    pub(crate) fn visible(&self) -> &BTreeMap<TableId, StoredTable> {
        self.committed.as_ref().unwrap_or(&self.tables)
    }

    pub(crate) fn commit_all(&mut self) {
        self.committed = None;
    }

    pub(crate) fn transact(&mut self, dice: &Dice) {
        self.committed = dice.one_in(2).then(|| self.tables.clone());
        let mut logged = Vec::new();
        for _ in 0..=dice.below(5) {
            let id = dice.pick(&Vec::from_iter(self.tables.keys())).clone();
            let cascades = self.has_cascades && !dice.one_in(8);
            let untouched = cascades.then(|| self.tables.clone());
            let images = self.change_row(&id, dice);
            if let Some(untouched) = untouched
                && let Some((_, old)) = images.first().filter(|(operation, _)| !operation.adds())
                && let change = (&id, old, images.get(1).map(|(_, new)| new))
                && cascade(&mut self.tables, &self.foreign_keys, change).is_none()
            {
                self.tables = untouched;
                continue;
            }
            let schema = &self.tables[&id].schema;
            let is_minimal = self.has_sparse_log && schema.key.is_some() && dice.one_in(2);
            let is_statement = self.has_sparse_log && dice.one_in(25);
            for (operation, row) in &images {
                let is_missing = |&column: &usize| {
                    let name = &schema.columns[column].name;
                    *operation != Operation::Insert && row.get(name) == images[0].1.get(name)
                };
                logged.push(LoggedRow {
                    table: id.clone(),
                    schema: schema.clone(),
                    operation: *operation,
                    row: row.clone(),
                    cascades,
                    missing: (1..schema.columns.len())
                        .filter(|column| is_minimal && is_missing(column))
                        .collect(),
                    is_statement,
                });
            }
        }
        self.log.push(LogEntry::Transaction(logged));
    }

    /// Inserts, updates or deletes at most one row, and gives its images.
    fn change_row(&mut self, id: &TableId, dice: &Dice) -> Vec<(Operation, Row)> {
        let columns = self.tables[id].schema.columns.iter();
        let mut new =
            Row::from_iter(columns.map(|column| (column.name.clone(), dice.below(4).to_string())));
        new.insert("id".into(), dice.below(KEYS).to_string());
        let is_free = !self.has_key_of(id, &new);
        let rows = &mut self.tables.get_mut(id).unwrap().rows;
        let old = (!rows.is_empty() && (!is_free || dice.one_in(2)))
            .then(|| rows.remove(dice.below(rows.len())));
        let images = match old {
            None if is_free => vec![(Operation::Insert, new)],
            None => Vec::new(),
            Some(old) if dice.one_in(3) => vec![(Operation::Delete, old)],
            Some(old) => {
                if !is_free || dice.one_in(2) {
                    new.insert("id".into(), old["id"].clone());
                }
                vec![(Operation::UpdateBefore, old), (Operation::UpdateAfter, new)]
            }
        };
        rows.extend(
            images.iter().filter(|(operation, _)| operation.adds()).map(|(_, row)| row.clone()),
        );
        images
    }

    /// Adds a foreign key, in place of any other on its column, or drops that one.
    fn change_foreign_key(&mut self, dice: &Dice) {
        let key = random_key(dice);
        let child = key.child.clone();
        self.foreign_keys.retain(|other| other.name != key.name);
        if !dice.one_in(6) && self.tables[&child].schema.columns[1].nullable {
            self.foreign_keys.push(key);
        }
        self.define(child, Definition::ChangeForeignKeys);
    }

    /// Shards without a shard column have one range of keys between them.
    fn has_key_of(&self, id: &TableId, row: &Row) -> bool {
        let shares_keys = |other: &TableId| {
            other == id || is_shard(id) && is_shard(other) && !self.has_shard_column
        };
        let mut tables = self
            .tables
            .iter()
            .filter(|(other, table)| shares_keys(other) && table.schema.key.is_some());
        tables.any(|(_, table)| table.rows.iter().any(|other| other["id"] == row["id"]))
    }

    fn run_statement(&mut self, dice: &Dice) {
        if self.reuses_names && dice.one_in(3) {
            return self.reuse_name(dice);
        }
        if self.has_cascades && dice.one_in(5) {
            return self.change_foreign_key(dice);
        }
        let id = dice.pick(&Vec::from_iter(self.tables.keys())).clone();
        let fresh_name = format!("n{}", self.log.len());
        let added_column = self.tables[&id].schema.columns.get(2).map(|column| column.name.clone());
        let (is_added_table, changes_values) =
            (id.table.starts_with('n'), !self.has_change_log && !is_shard(&id));
        match (dice.below(11), added_column) {
            (0, _) => self.define(
                TableId::new("app", fresh_name),
                Definition::Create { has_key: !self.allows_keyless || dice.one_in(2) },
            ),
            (1, _) if is_added_table => self.drop_table(id),
            (2, _) if is_added_table && changes_values => {
                self.rename(id, TableId::new("app", fresh_name))
            }
            (3, _) if dice.one_in(3) => {
                self.tables.get_mut(&id).unwrap().rows.retain(|_| dice.one_in(2));
                self.record(
                    format!("DROP PARTITION of {id}"),
                    Event::RemoveRows { table: id, adds: false },
                );
            }
            (3, _) => {
                self.tables.get_mut(&id).unwrap().rows.clear();
                self.record(format!("TRUNCATE {id}"), Event::Truncate(id));
            }
            (4, _) if changes_values => self.define(id, Definition::Add(fresh_name, Some(7))),
            (5, _) if changes_values => self.define(id, Definition::AddComputed(fresh_name)),
            (6, Some(column)) if changes_values => self.define(id, Definition::Drop(column)),
            (7, Some(column)) if changes_values => {
                self.define(id, Definition::Rename(column, fresh_name))
            }
            (8 | 9, _) if !self.has_cascades => self.define(id, Definition::ToggleNullable),
            _ => self.define(id, Definition::Add(fresh_name, None)),
        }
    }

    /// Frees the name `app.b`, and takes it again.
    fn reuse_name(&mut self, dice: &Dice) {
        let (id, aside) = (TableId::new("app", "b"), TableId::new("app", "aside"));
        if dice.one_in(2) {
            let has_key = self.tables[&id].schema.key.is_some();
            self.drop_table(id.clone());
            self.define(id, Definition::Create { has_key });
        } else {
            self.rename(id.clone(), aside.clone());
            self.transact(dice);
            self.rename(aside, id);
        }
    }

    fn drop_table(&mut self, id: TableId) {
        self.tables.remove(&id);
        self.record(format!("DROP {id}"), Event::Drop(id));
    }

    fn rename(&mut self, from: TableId, to: TableId) {
        let table = self.tables.remove(&from).unwrap();
        self.tables.insert(to.clone(), table);
        self.record(format!("RENAME {from} TO {to}"), Event::Rename { from, to });
    }

    fn define(&mut self, id: TableId, definition: Definition) {
        let table = self
            .tables
            .entry(id.clone())
            .or_insert(StoredTable { schema: Schema::default(), rows: Vec::new() });
        table.schema = definition.edited(&table.schema).schema;
        for row in &mut table.rows {
            let value = match &definition {
                Definition::Create { .. }
                | Definition::ToggleNullable
                | Definition::ChangeForeignKeys => None,
                Definition::Add(name, default) => {
                    default.map(|default| (name.clone(), default.to_string()))
                }
                Definition::AddComputed(name) => Some((name.clone(), format!("1{}", row["id"]))),
                Definition::Drop(name) => row.remove(name).and(None),
                Definition::Rename(from, to) => row.remove(from).map(|value| (to.clone(), value)),
            };
            row.extend(value);
        }
        let text = format!("{id}: {definition:?}");
        let event = match definition {
            Definition::Create { .. } => Event::Create {
                table: id,
                if_absent: false,
                like: None,
                edit: Arc::new(definition),
            },
            _ => Event::Alter { table: id, edit: Arc::new(definition) },
        };
        self.record(text, event);
    }

    fn record(&mut self, text: String, event: Event) {
        self.commit_all();
        self.log.push(LogEntry::Statement { text, event });
    }

    /// The log's statements, for the report of a failure.
    pub(crate) fn history(&self) -> String {
        let statements = self.log.iter().enumerate().filter_map(|(index, entry)| match entry {
            LogEntry::Statement { text, .. } => Some(format!("  {index}: {text}\n")),
            LogEntry::Transaction(_) => None,
        });
        let keys = self.foreign_keys.iter().map(|key| {
            format!(
                "  now {} -> {}: {:?}, {:?}\n",
                key.name, key.parent, key.on_delete, key.on_update
            )
        });
        statements.chain(keys).collect()
    }
}

fn is_shard(id: &TableId) -> bool {
    id.database.starts_with("shard")
}

impl Definition {
    fn edited(&self, schema: &Schema) -> Edited {
        let column = |name: &str, nullable| {
            Column::new(name, LogicalType::Int { bits: 64, signed: true }, nullable)
        };
        let (mut schema, mut origins) =
            (schema.clone(), Vec::from_iter((0..schema.columns.len()).map(Origin::Kept)));
        match self {
            Definition::Create { has_key } => {
                (schema.columns, origins) =
                    (vec![column("id", false), column("v", true)], vec![Origin::Unknown; 2]);
                schema.key = has_key.then(|| Index::primary(vec![IndexPart::whole("id")]));
            }
            Definition::Add(name, default) => {
                schema.columns.push(column(name, true));
                origins.push(Origin::Constant(Arc::new(Int64Array::from(vec![*default]))));
            }
            Definition::AddComputed(name) => {
                schema.columns.push(column(name, true));
                origins.push(Origin::Unknown);
            }
            Definition::Drop(name) => {
                let index = schema
                    .position(name)
                    .expect("the job has the schema from before the statement");
                schema.columns.remove(index);
                origins.remove(index);
            }
            Definition::Rename(from, to) => schema.rename_column(from, to),
            Definition::ToggleNullable => schema.columns[1].nullable ^= true,
            Definition::ChangeForeignKeys => {}
        }
        Edited { schema, origins }
    }
}

impl Edit for Definition {
    fn apply(&self, schema: &Schema, _: Option<&Encoding>) -> Result<Option<Edited>, String> {
        match self {
            // As with a real server's statement. A parent's stored schema may be a moment too old.
            Definition::Drop(name) if schema.position(name).is_none() => {
                Err(format!("there is no column {name}"))
            }
            _ => Ok(Some(self.edited(schema))),
        }
    }

    fn changes_cascades(&self) -> bool {
        matches!(self, Definition::ChangeForeignKeys)
    }
}
