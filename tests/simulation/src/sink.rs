//! A sink of any [`Delivery`]. It keeps to the contract, and grants nothing beyond it: DDL is durable
//! at once, and so is whatever else may be.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    Alteration, Browse, Capabilities, Catalog, ChangeBatch, CheckpointStore, Constant, Delivery,
    Diagnostic, Filling, KeyedWriter, Operation, Outline, Placement, Reshape, Scan, ScannedRow,
    Schema, Session, Shard, Sink, StoredCheckpoint, Table, TableId, Visit, Writer, Written,
    apply_entries,
};

use crate::network::Network;
use crate::rows::{self, Contents, Row};

pub(crate) struct Store {
    delivery: Delivery,
    tables: Tables,
    checkpoints: BTreeMap<String, StoredCheckpoint>,
    /// Each lease goes to whoever has asked last.
    epochs: BTreeMap<String, u64>,
}

type Tables = BTreeMap<TableId, TargetTable>;

#[derive(Clone, Default)]
struct TargetTable {
    columns: BTreeSet<String>,
    not_null: BTreeSet<String>,
    key: Vec<String>,
    rows: Vec<Row>,
    /// In place of `rows`, for a change log: each with its sequence number.
    changes: Vec<(u64, Operation, Row)>,
}

/// A lease's name and epoch.
type Lease = Option<(String, u64)>;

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

    fn grant(&mut self, name: &str) -> Lease {
        let epoch = self.epochs.entry(name.into()).or_default();
        *epoch += 1;
        Some((name.into(), *epoch))
    }

    fn alter(&mut self, step: &Alteration) -> Result<()> {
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

fn find<'a>(tables: &'a mut Tables, id: &TableId) -> Result<&'a mut TargetTable> {
    Ok(tables.get_mut(id).ok_or_else(|| Diagnostic::new(format!("there is no target {id}")))?)
}

fn text_of(constant: &Constant) -> Option<String> {
    String::from_utf8(constant.value().cell()?).ok()
}

fn names(schema: &Schema) -> BTreeSet<String> {
    schema.columns.iter().map(|column| column.name.clone()).collect()
}

fn not_null(schema: &Schema) -> BTreeSet<String> {
    schema
        .columns
        .iter()
        .filter(|column| !column.nullable)
        .map(|column| column.name.clone())
        .collect()
}

impl TargetTable {
    fn ordered_changes(&self) -> Vec<(u64, Operation, Row)> {
        let mut changes = self.changes.clone();
        changes.sort_by_key(|(sequence, ..)| *sequence);
        changes
    }

    fn current_rows(&self) -> Vec<Row> {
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

    fn reshape(&mut self, reshape: &Reshape) {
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

    fn check_fits(&self, table: &Table) -> Result<()> {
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

#[derive(Clone)]
pub(crate) struct MemorySink {
    index: usize,
    delivery: Delivery,
    store: Arc<Mutex<Store>>,
    network: Network,
    lease: Lease,
}

impl MemorySink {
    pub(crate) fn new(index: usize, store: Arc<Mutex<Store>>, network: Network) -> Self {
        let delivery = store.lock().unwrap().delivery;
        MemorySink { index, delivery, store, network, lease: None }
    }

    /// Fails once this connection has lost its lease.
    async fn call<T>(&self, work: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        let fenced_work = || {
            let mut store = self.store.lock().unwrap();
            ensure!(
                self.lease.as_ref().is_none_or(|(name, epoch)| store.epochs[name] == *epoch),
                Diagnostic::taken_over()
            );
            work(&mut store)
        };
        self.network.call(fenced_work).await
    }
}

#[async_trait]
impl Sink for MemorySink {
    fn location(&self) -> String {
        format!("store {}", self.index)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { delivery: self.delivery, ..Capabilities::APPEND_ONLY }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        Ok(Placement::new(table.clone(), table.id.to_string(), Vec::new()))
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        for Placement { table: Table { id, schema }, .. } in placements {
            let new = TargetTable {
                columns: names(schema),
                not_null: not_null(schema),
                key: schema.key_names(),
                ..TargetTable::default()
            };
            self.call(|store| Ok(store.tables.entry(id.clone()).or_insert(new).columns.len()))
                .await?;
        }
        Ok(())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        self.lease = self.call(|store| Ok(job.and_then(|name| store.grant(name)))).await?;
        Ok(Box::new(MemorySession {
            sink: self.clone(),
            uncommitted: Arc::default(),
            is_backfill: false,
        }))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }

    fn scanner(&self) -> Option<Box<dyn Scan>> {
        Some(Box::new(self.clone()))
    }
}

#[async_trait]
impl Scan for MemorySink {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        let Table { id, schema } = &placement.table;
        let table = self.call(|store| Ok(find(&mut store.tables, id)?.clone())).await?;
        let changes = table
            .changes
            .into_iter()
            .map(|(sequence, operation, row)| (Some((operation, sequence)), row));
        for (change, row) in table.rows.into_iter().map(|row| (None, row)).chain(changes) {
            let cells =
                schema.columns.iter().map(|column| row.get(&column.name).cloned().map(Vec::from));
            visit(ScannedRow { cells: cells.collect(), change })?;
        }
        Ok(())
    }
}

#[async_trait]
impl Browse for MemorySink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        bail!("a run does not browse")
    }

    async fn outline(&mut self, _: &TableId) -> Result<Option<Outline>> {
        bail!("a run does not browse")
    }
}

#[async_trait]
impl Catalog for MemorySink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        self.call(|store| Ok(tables.iter().map(|id| store.tables.contains_key(id)).collect())).await
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        // Like files and topics, a change log counts as filled even if its last entry is a truncation.
        let has_rows = |store: &mut Store, id| {
            let table = find(&mut store.tables, id)?;
            Ok(!table.rows.is_empty() || !table.changes.is_empty())
        };
        self.call(|store| tables.iter().map(|id| has_rows(store, id)).collect()).await
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let place = |store: &Store, table: &Table| {
            let found = store.tables.get(&table.id);
            found
                .iter()
                .filter(|_| self.delivery != Delivery::Append)
                .try_for_each(|found| found.check_fits(table))?;
            Ok(Placement { exists: found.is_some(), ..self.design(table)? })
        };
        self.call(|store| tables.iter().map(|table| place(store, table)).collect()).await
    }

    async fn alter(&mut self, step: &Alteration) -> Result<()> {
        self.call(|store| store.alter(step)).await
    }
}

#[async_trait]
impl CheckpointStore for MemorySink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        self.call(|store| Ok(store.checkpoints.get(job).cloned().unwrap_or_default())).await
    }

    async fn fence(&mut self, job: &str) -> Result<()> {
        self.call(|store| Ok(store.grant(job))).await.map(drop)
    }

    async fn post(&mut self, list: &str, entries: &StoredCheckpoint) -> Result<()> {
        self.call(|store| {
            apply_entries(store.checkpoints.entry(list.into()).or_default(), entries);
            Ok(())
        })
        .await
    }
}

/// A session, and each of its writers.
#[derive(Clone)]
struct MemorySession {
    sink: MemorySink,
    /// The tables that the open transaction has changed.
    uncommitted: Arc<Mutex<Tables>>,
    is_backfill: bool,
}

impl MemorySession {
    async fn with_table<T>(
        &self,
        placement: &Placement,
        work: impl FnOnce(&mut TargetTable) -> T,
    ) -> Result<T> {
        let (table, delivery) = (&placement.table, self.sink.delivery);
        let is_durable_at_once = match delivery {
            Delivery::Append => false,
            Delivery::Transactional => self.is_backfill && table.schema.key.is_some(),
            Delivery::AtLeastOnce => true,
        };
        self.sink
            .call(|store| {
                let (committed, mut uncommitted) =
                    (find(&mut store.tables, &table.id)?, self.uncommitted.lock().unwrap());
                if delivery != Delivery::Append {
                    committed.check_fits(table)?;
                }
                Ok(work(if is_durable_at_once {
                    committed
                } else {
                    uncommitted.entry(table.id.clone()).or_insert_with(|| committed.clone())
                }))
            })
            .await
    }
}

#[async_trait]
impl Session for MemorySession {
    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.clone()))
    }

    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism)
            .map(|_| {
                Box::new(MemorySession { is_backfill: true, ..self.clone() }) as Box<dyn Writer>
            })
            .collect())
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let (job, _) = self.sink.lease.clone().unwrap_or_default();
        self.sink
            .call(|store| {
                if std::env::var_os("SIMULATION_TRACE").is_some() {
                    eprintln!("{job} commits");
                    entries.iter().for_each(|(name, value)| eprintln!("  {name} {value}"));
                }
                store.tables.append(&mut self.uncommitted.lock().unwrap());
                apply_entries(store.checkpoints.entry(job).or_default(), entries);
                Ok(())
            })
            .await
    }
}

#[async_trait]
impl Writer for MemorySession {
    async fn write(&mut self, placement: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let written = zip(batch.changes(), rows::from_batch(&placement.table.schema, &batch.rows));
        let written =
            Vec::from_iter(written.map(|(change, row)| (change.sequence, change.operation, row)));
        let write = |table: &mut TargetTable| match self.sink.delivery {
            Delivery::Append => table.changes.extend(written),
            _ => written
                .into_iter()
                .for_each(|(.., row)| rows::upsert(&mut table.rows, &table.key, row)),
        };
        self.with_table(placement, write).await.map(|()| Written::default())
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        (self.sink.delivery != Delivery::Append).then_some(self)
    }
}

#[async_trait]
impl KeyedWriter for MemorySession {
    async fn delete(&mut self, placement: &Placement, batch: &RecordBatch) -> Result<u64> {
        let deleted = rows::from_batch(&placement.table.schema, batch);
        self.with_table(placement, |table| {
            deleted.iter().filter(|row| rows::delete(&mut table.rows, &table.key, row)).count()
                as u64
        })
        .await
    }

    async fn clear(&mut self, placement: &Placement, shard: Option<&Shard>) -> Result<bool> {
        let is_kept = |row: &Row| shard.is_some_and(|shard| row[&shard.column] != shard.source);
        self.with_table(placement, |table| table.rows.retain(is_kept)).await.map(|()| true)
    }

    async fn has_any(&mut self, placement: &Placement, batch: &RecordBatch) -> Result<bool> {
        let sought = rows::from_batch(&placement.table.schema, batch);
        self.with_table(placement, |table| {
            sought
                .iter()
                .any(|row| table.rows.iter().any(|other| rows::is_same(&table.key, row, other)))
        })
        .await
    }
}
