//! A sink of any [`Delivery`]. It keeps to the contract, and grants nothing beyond it: DDL is durable
//! at once, and so is whatever else may be.

use std::collections::BTreeMap;
use std::iter::zip;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    Alteration, Browse, Capabilities, Catalog, ChangeBatch, CheckpointStore, Delivery, Diagnostic,
    KeyedWriter, Operation, Outline, Placement, Scan, ScannedRow, Session, Shard, Sieve, Sink,
    StoredCheckpoint, Table, TableId, Value, Visit, Writer, Written, apply_entries,
};

use crate::network::Network;
use crate::rows::{self, Row, cells_of};
use crate::store::{Lease, Store, Tables, TargetTable, find, names, not_null};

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
        let parallel_rows = (self.delivery == Delivery::Transactional).then_some(1);
        Capabilities { delivery: self.delivery, parallel_rows, ..Capabilities::APPEND_ONLY }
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
            is_sibling: false,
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
            visit(ScannedRow { cells: cells_of(schema, &row), change })?;
        }
        Ok(())
    }

    fn sieves(&self) -> bool {
        true
    }

    async fn scan_sieved(
        &mut self,
        placement: &Placement,
        sieve: &Arc<Sieve>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let column = placement.table.schema.position(&sieve.column).unwrap();
        let mut sieved = |row: ScannedRow| {
            let truncates = matches!(row.change, Some((Operation::Truncate, _)));
            let value = row.cells[column].as_deref().map_or(Value::Null, Value::Bytes);
            if truncates || sieve.passes(value) { visit(row) } else { Ok(()) }
        };
        self.scan(placement, &mut sieved).await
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
    /// The engine commits each of its calls, so they take effect at once. Siblings may share a table.
    is_sibling: bool,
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
            Delivery::Transactional => {
                self.is_sibling || self.is_backfill && table.schema.key.is_some()
            }
            Delivery::AtLeastOnce => true,
        };
        self.sink
            .call(|store| {
                let (committed, mut uncommitted) =
                    (find(&mut store.tables, &table.id)?, self.uncommitted.lock().unwrap());
                ensure!(
                    !self.is_sibling || !uncommitted.contains_key(&table.id),
                    Diagnostic::new(format!(
                        "a sibling would wait for the job's own locks on {}",
                        table.id
                    ))
                );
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

    async fn sibling(&mut self, _: usize) -> Result<Box<dyn Session>> {
        Ok(Box::new(MemorySession { is_sibling: true, ..self.clone() }))
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        if self.is_sibling {
            return self.sink.call(|_| Ok(())).await;
        }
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

    async fn index(&mut self, _: &Placement, _: &[usize]) -> Result<bool> {
        Ok(self.sink.delivery == Delivery::Transactional)
    }

    async fn find(
        &mut self,
        placement: &Placement,
        columns: &[usize],
        batch: &RecordBatch,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let schema = &placement.table.schema;
        let names =
            Vec::from_iter(columns.iter().map(|&column| schema.columns[column].name.clone()));
        let sought = rows::from_batch(schema, batch);
        let mut found = self.with_table(placement, |table| table.rows.clone()).await?;
        found.retain(|row| sought.iter().any(|other| rows::is_same(&names, row, other)));
        found
            .iter()
            .try_for_each(|row| visit(ScannedRow { cells: cells_of(schema, row), change: None }))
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
