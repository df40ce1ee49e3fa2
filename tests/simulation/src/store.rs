//! What a simulated sink holds, which outlasts the job's processes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use millrace_model::{
    Alteration, Capabilities, Constant, Delivery, Diagnostic, Filling, Operation, Reshape, Schema,
    Shard, StoredCheckpoint, Table, TableId,
};

use crate::rows::{self, Contents, Row};

pub(crate) struct Store {
    pub(crate) delivery: Delivery,
    pub(crate) tables: Tables,
    pub(crate) checkpoints: BTreeMap<String, StoredCheckpoint>,
    /// Each lease goes to whoever has asked last.
    pub(crate) epochs: BTreeMap<String, u64>,
}

pub(crate) type Tables = BTreeMap<TableId, TargetTable>;

#[derive(Clone, Default)]
pub(crate) struct TargetTable {
    pub(crate) columns: BTreeSet<String>,
    pub(crate) not_null: BTreeSet<String>,
    pub(crate) key: Vec<String>,
    pub(crate) rows: Vec<Row>,
    /// In place of `rows`, for a change log: each with its sequence number.
    pub(crate) changes: Vec<(u64, Operation, Row)>,
}

/// A lease's name and epoch.
pub(crate) type Lease = Option<(String, u64)>;

impl Store {
    pub(crate) fn new(delivery: Delivery) -> Self {
        Store {
            delivery,
            tables: Tables::new(),
            checkpoints: BTreeMap::new(),
            epochs: BTreeMap::new(),
        }
    }

    /// What a reader sees.
    pub(crate) fn contents(&self) -> Contents {
        let targets = self.tables.iter().filter(|(id, _)| id.database != Capabilities::ARCHIVE);
        rows::sorted(targets.map(|(id, table)| (id.clone(), table.current_rows())).collect())
    }

    /// A change that does not fit the changes before it, as a reader that counts rows would see them.
    pub(crate) fn first_repeat(&self) -> Option<String> {
        self.tables.iter().find_map(|(id, table)| {
            let mut current = Vec::new();
            let repeat = table.ordered_changes().into_iter().find(|(_, operation, row)| {
                if !operation.adds() {
                    return !rows::delete(&mut current, &[], row);
                }
                let count = current.len();
                rows::upsert(&mut current, &table.key, row.clone());
                current.len() == count
            });
            repeat.map(|change| format!("{change:?} out of place in {id}: {:?}", table.changes))
        })
    }

    pub(crate) fn grant(&mut self, name: &str) -> Lease {
        let epoch = self.epochs.entry(name.into()).or_default();
        *epoch += 1;
        Some((name.into(), *epoch))
    }

    pub(crate) fn alter(&mut self, step: &Alteration) -> Result<()> {
        let is_in = |shard: &Option<Shard>, row: &Row| {
            shard.as_ref().is_none_or(|shard| row.get(&shard.column) == Some(&shard.source))
        };
        match step {
            Alteration::Rename { to, .. } if self.tables.contains_key(to) => {}
            Alteration::Rename { from, to } => {
                let table = self.tables.remove(from);
                self.tables.extend(table.map(|table| (to.clone(), table)));
            }
            Alteration::Drop(id) => drop(self.tables.remove(id)),
            _ if !self.tables.contains_key(step.table()) => {}
            Alteration::Archive(archival) if self.tables.contains_key(&archival.to) => {}
            Alteration::Archive(archival) => {
                let mut copy = find(&mut self.tables, &archival.table)?.clone();
                copy.rows.retain(|row| is_in(&archival.shard, row));
                self.tables.insert(archival.to.clone(), copy);
            }
            Alteration::Clear { table, shard } => {
                find(&mut self.tables, table)?.rows.retain(|row| !is_in(shard, row))
            }
            Alteration::Reshape(reshape) => {
                find(&mut self.tables, &reshape.after.id)?.reshape(reshape)
            }
            Alteration::Fill { table, column, with, shard } => {
                for row in
                    find(&mut self.tables, table)?.rows.iter_mut().filter(|row| is_in(shard, row))
                {
                    let value = match with {
                        Filling::Constant(constant) => text_of(constant),
                        Filling::Column(other) => row.get(other).cloned(),
                    };
                    row.remove(column);
                    row.extend(value.map(|value| (column.clone(), value)));
                }
            }
            _ => bail!(Diagnostic::new(format!("no scenario asks for {step:?}"))),
        }
        Ok(())
    }
}

pub(crate) fn find<'a>(tables: &'a mut Tables, id: &TableId) -> Result<&'a mut TargetTable> {
    Ok(tables.get_mut(id).ok_or_else(|| Diagnostic::new(format!("there is no target {id}")))?)
}

pub(crate) fn text_of(constant: &Constant) -> Option<String> {
    String::from_utf8(constant.value().cell()?).ok()
}

pub(crate) fn names(schema: &Schema) -> BTreeSet<String> {
    schema.columns.iter().map(|column| column.name.clone()).collect()
}

pub(crate) fn not_null(schema: &Schema) -> BTreeSet<String> {
    schema
        .columns
        .iter()
        .filter(|column| !column.nullable)
        .map(|column| column.name.clone())
        .collect()
}

impl TargetTable {
    pub(crate) fn ordered_changes(&self) -> Vec<(u64, Operation, Row)> {
        let mut changes = self.changes.clone();
        changes.sort_by_key(|(sequence, ..)| *sequence);
        changes
    }

    pub(crate) fn current_rows(&self) -> Vec<Row> {
        let mut current = self.rows.clone();
        for (_, operation, row) in self.ordered_changes() {
            match operation {
                Operation::Truncate => current
                    .retain(|other| row.get("shard").is_some_and(|shard| other["shard"] != *shard)),
                _ if operation.adds() => rows::upsert(&mut current, &self.key, row),
                _ => drop(rows::delete(&mut current, &self.key, &row)),
            }
        }
        current
    }

    pub(crate) fn reshape(&mut self, reshape: &Reshape) {
        for (from, to) in &reshape.renames {
            if !self.columns.contains(to) && self.columns.remove(from) {
                self.columns.insert(to.clone());
                for row in &mut self.rows {
                    let value = row.remove(from);
                    row.extend(value.map(|value| (to.clone(), value)));
                }
            }
        }
        let (before, after) = (names(&reshape.renamed()), names(&reshape.after.schema));
        for name in before.difference(&after) {
            self.columns.remove(name);
            self.rows.iter_mut().for_each(|row| drop(row.remove(name)));
        }
        for name in after.difference(&before).filter(|name| self.columns.insert(name.to_string())) {
            let default =
                reshape.default_of(name).and_then(text_of).map(|value| (name.clone(), value));
            self.rows.iter_mut().for_each(|row| row.extend(default.clone()));
        }
        (self.key, self.not_null) =
            (reshape.after.schema.key_names(), not_null(&reshape.after.schema));
    }

    pub(crate) fn check_fits(&self, table: &Table) -> Result<()> {
        let missing = Vec::from_iter(names(&table.schema).difference(&self.columns).cloned());
        ensure!(missing.is_empty(), Diagnostic::new(format!("{} lacks {missing:?}", table.id)));
        let stricter = Vec::from_iter(
            self.not_null
                .intersection(&names(&table.schema))
                .filter(|name| !not_null(&table.schema).contains(*name))
                .cloned(),
        );
        ensure!(
            stricter.is_empty(),
            Diagnostic::new(format!("{} refuses NULL in {stricter:?}", table.id))
        );
        Ok(())
    }
}
