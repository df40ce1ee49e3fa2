//! The writers: one kind streams a copy into files, and the other gathers changes by key.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use async_trait::async_trait;
use iceberg::spec::NestedFieldRef;
use millrace_model::{ChangeBatch, KeyedWriter, Placement, TableId, Writer, Written};

use crate::catalog::Loaded;
use crate::contents::Contents;
use crate::keys::{ByHash, Keys, Span};
use crate::layers::Layers;
use crate::rows::{self, DataWriter};
use crate::{Lake, layout};

const MOST_OPEN_TABLES: usize = 16;
const MOST_GATHERED_BYTES: usize = 48 << 20;
/// What a gathered key takes in the sets that hold it.
const KEY_BYTES: usize = 100;

/// One table's new files.
struct Output {
    table: Loaded,
    key: Vec<NestedFieldRef>,
    files: DataWriter,
}

impl Output {
    async fn open(lake: &Lake, placement: &Placement) -> Result<Self> {
        let table = lake.table(&placement.table.id).await?;
        let (schema, names) = (table.metadata.current_schema(), placement.table.schema.key_names());
        let key = names
            .iter()
            .map(|name| layout::field(schema, name).cloned())
            .collect::<Result<_, _>>()?;
        Ok(Output { key, files: DataWriter::new(&table.storage, &table.metadata, schema)?, table })
    }

    /// The key's columns of rows in the placement's.
    fn key_of(
        &self,
        lake: &Lake,
        placement: &Placement,
        rows: &RecordBatch,
    ) -> Result<Vec<ArrayRef>> {
        Ok(lake
            .layout
            .prepare(placement, rows, &rows::arrow_schema(&self.key)?)?
            .0
            .columns()
            .into())
    }

    async fn finish(self, layers: &Layers, doomed: Option<Keys>) -> Result<()> {
        layers.add(&self.table, self.key, self.files.finish().await?, doomed)
    }
}

pub(crate) struct CopyWriter {
    lake: Arc<Lake>,
    layers: Layers,
    /// The one that was last written to is last.
    open: Vec<Output>,
}

impl CopyWriter {
    pub(crate) fn new(lake: Arc<Lake>, layers: Layers) -> Self {
        CopyWriter { lake, layers, open: Vec::new() }
    }
}

#[async_trait]
impl Writer for CopyWriter {
    async fn write(&mut self, placement: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let rows = &batch.rows;
        if self.open.len() > MOST_OPEN_TABLES {
            self.open.remove(0).finish(&self.layers, None).await?;
        }
        let found = self.open.iter().position(|output| output.table.id == placement.table.id);
        let output = match found {
            Some(index) => self.open.remove(index),
            None => Output::open(&self.lake, placement).await?,
        };
        let files = &mut self.open.push_mut(output).files;
        let (rows, altered_values) = self.lake.layout.prepare(placement, rows, &files.arrow)?;
        files.write(rows).await.map(|()| Written::altered(altered_values))
    }

    async fn flush(&mut self) -> Result<()> {
        for output in std::mem::take(&mut self.open) {
            output.finish(&self.layers, None).await?;
        }
        Ok(())
    }
}

/// One table's changes since the last flush.
struct Gathered {
    output: Output,
    /// Each with which of its rows no later change has replaced.
    batches: Vec<(RecordBatch, Vec<bool>)>,
    /// Where each key's living row is among them.
    places: HashMap<u128, (usize, usize), ByHash>,
    doomed: Keys,
}

impl Gathered {
    /// Gives the keys' hashes.
    fn remove(&mut self, key: &[ArrayRef]) -> Vec<u128> {
        let hashes = self.doomed.add(key);
        for (batch, row) in hashes.iter().filter_map(|hash| self.places.remove(hash)) {
            self.batches[batch].1[row] = false;
        }
        hashes
    }
}

pub(crate) struct ChangeWriter {
    lake: Arc<Lake>,
    layers: Layers,
    tables: BTreeMap<TableId, Gathered>,
    bytes: usize,
}

impl ChangeWriter {
    pub(crate) fn new(lake: Arc<Lake>, layers: Layers) -> Self {
        ChangeWriter { lake, layers, tables: BTreeMap::new(), bytes: 0 }
    }

    /// With the rows' keys.
    async fn gathered(
        &mut self,
        placement: &Placement,
        rows: &RecordBatch,
    ) -> Result<(&mut Gathered, Vec<ArrayRef>)> {
        if self.bytes > MOST_GATHERED_BYTES {
            self.flush().await?;
        }
        self.bytes += KEY_BYTES * rows.num_rows();
        let id = &placement.table.id;
        if !self.tables.contains_key(id) {
            let (output, (batches, places, doomed)) =
                (Output::open(&self.lake, placement).await?, Default::default());
            self.tables.insert(id.clone(), Gathered { output, batches, places, doomed });
        }
        let gathered = self.tables.get_mut(id).context("the table is not open")?;
        let key = gathered.output.key_of(&self.lake, placement, rows)?;
        Ok((gathered, key))
    }
}

#[async_trait]
impl Writer for ChangeWriter {
    async fn write(&mut self, placement: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let rows = &batch.rows;
        let lake = self.lake.clone();
        let (gathered, key) = self.gathered(placement, rows).await?;
        let (rows, altered_values) =
            lake.layout.prepare(placement, rows, &gathered.output.files.arrow)?;
        let (hashes, bytes, batch) =
            (gathered.remove(&key), rows.get_array_memory_size(), gathered.batches.len());
        let mut alive = vec![true; rows.num_rows()];
        for (row, hash) in hashes.into_iter().enumerate() {
            gathered
                .places
                .insert(hash, (batch, row))
                .iter()
                .for_each(|(_, earlier)| alive[*earlier] = false);
        }
        gathered.batches.push((rows, alive));
        self.bytes += bytes;
        Ok(Written::altered(altered_values))
    }

    async fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        for Gathered { mut output, batches, doomed, .. } in
            std::mem::take(&mut self.tables).into_values()
        {
            for (rows, alive) in batches {
                output.files.write(filter_record_batch(&rows, &BooleanArray::from(alive))?).await?;
            }
            output.finish(&self.layers, Some(doomed)).await?;
        }
        Ok(())
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        Some(self)
    }
}

#[async_trait]
impl KeyedWriter for ChangeWriter {
    /// Which of them the table has shows only at the commit, so all are counted.
    async fn delete(&mut self, placement: &Placement, rows: &RecordBatch) -> Result<u64> {
        let (gathered, key) = self.gathered(placement, rows).await?;
        anyhow::ensure!(!key.is_empty(), "a row without a key cannot be deleted");
        Ok(gathered.remove(&key).len() as u64)
    }

    async fn has_any(&mut self, placement: &Placement, rows: &RecordBatch) -> Result<bool> {
        let (lake, layers, mut keys) = (self.lake.clone(), self.layers.clone(), Keys::default());
        let (gathered, key) = self.gathered(placement, rows).await?;
        if keys.add(&key).iter().any(|hash| gathered.places.contains_key(hash)) {
            return Ok(true);
        }
        keys.hashes.retain(|hash| !gathered.doomed.hashes.contains(hash));
        for layer in layers.of(&placement.table.id).iter().rev() {
            for file in &layer.files {
                if !file.find(&layer.storage, &layer.key, &keys).await?.is_empty() {
                    return Ok(true);
                }
            }
            if let Some(doomed) = &layer.doomed
                && Span::may_meet(doomed.span.as_ref(), keys.span.as_ref())
            {
                doomed.hashes()?.iter().for_each(|hash| _ = keys.hashes.remove(hash));
            }
        }
        for file in Contents::read(&lake, gathered.output.table.clone()).await?.files {
            if !file
                .find(&gathered.output.table.storage, &gathered.output.key, &keys)
                .await?
                .is_subset(&file.deleted)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
