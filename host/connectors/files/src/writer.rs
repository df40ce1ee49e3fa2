//! Writes batches into staged files, in bounded memory however many tables and partitions there are.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_columnar::{Spool, rows_by_key};
use millrace_model::{
    Cells, ChangeBatch, Placement, Schema, Session, StoredCheckpoint, Writer, Written,
};
use tokio::task::{block_in_place, yield_now};

use crate::format::{Encoder, Format, Prepared, Turn};
use crate::store::{Rename, Transaction};
use crate::{CONCURRENCY, change_log, folders};

/// What one writer's unfinished row groups may take together.
const BUFFER_BYTES: usize = 14 << 20;
/// And for each column of its widest table. A column's tables and pages take much of this when they
/// are empty, so a wide table would otherwise get a row group for each batch.
const COLUMN_BYTES: usize = 160 << 10;
/// Each holds its footer in memory.
const MOST_OPEN_FILES: usize = 512;
/// With this many files open, a further partition's rows wait in the spool. Otherwise the partitions
/// would share the buffer in row groups of a few rows, and close each other's files.
const MOST_OPEN_PARTITIONS: usize = 8;

/// The tables made since the last commit.
pub(crate) type Created = Arc<Mutex<Vec<Placement>>>;

/// One run's files.
pub(crate) struct Output {
    pub(crate) transaction: Box<dyn Transaction>,
    pub(crate) format: Format,
    pub(crate) file_bytes: u64,
    pub(crate) is_change_log: bool,
    pub(crate) created: Created,
    /// The folder in which committed files wait.
    pub(crate) held_folder: Option<String>,
    /// How many files it has begun.
    pub(crate) started: AtomicUsize,
    pub(crate) staged: Mutex<Vec<Rename>>,
}

pub(crate) struct FileSession(Arc<Output>);

struct OpenFile {
    encoder: Encoder,
    rename: Rename,
    buffered_bytes: usize,
    /// The writer's count of writes at this file's last one.
    last_write: u64,
}

struct FileWriter {
    output: Arc<Output>,
    is_only_writer: bool,
    /// By folder.
    files: HashMap<String, OpenFile>,
    /// The rows of the folders that have no open file, and each such folder's columns.
    spool: Spool<String>,
    spooled_schemas: HashMap<String, Arc<Schema>>,
    buffered_bytes: usize,
    most_columns: usize,
    writes: u64,
}

impl FileSession {
    pub(crate) fn new(output: Output) -> Self {
        FileSession(Arc::new(output))
    }

    fn new_writer(&self, is_only_writer: bool) -> Box<dyn Writer> {
        Box::new(FileWriter {
            output: self.0.clone(),
            is_only_writer,
            files: HashMap::new(),
            spool: Spool::new(self.0.transaction.scratch().into()),
            spooled_schemas: HashMap::new(),
            buffered_bytes: 0,
            most_columns: 0,
            writes: 0,
        })
    }
}

impl Output {
    fn start_file(&self, folder: &str, schema: &Schema, has_rows: bool) -> Result<OpenFile> {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        // Without the format's extension, so that a reader's `**/*.parquet` does not find it.
        let from = format!("{number}.staged");
        let to = format!(
            "{folder}/{}",
            folders::data_file(
                self.transaction.run(),
                has_rows.then_some(number),
                self.format.extension()
            )
        );
        let encoder = self.format.start(self.transaction.scratch().join(&from), schema)?;
        Ok(OpenFile { encoder, rename: Rename { from, to }, buffered_bytes: 0, last_write: 0 })
    }

    async fn finish(&self, files: Vec<OpenFile>) -> Result<()> {
        let finish = |OpenFile { encoder, rename, .. }| async move {
            block_in_place(|| encoder.finish())?;
            self.transaction.stage(&rename.from).await?;
            self.staged.lock().unwrap_or_else(PoisonError::into_inner).push(rename);
            Ok(())
        };
        stream::iter(files).map(Ok).try_for_each_concurrent(CONCURRENCY, finish).await
    }
}

impl FileWriter {
    /// Spools the rows of some folders. Gives the others' rows, and how many values the format's
    /// options have changed.
    fn split(
        &mut self,
        table: &Placement,
        schema: &Schema,
        rows: RecordBatch,
    ) -> Result<(Vec<(String, Prepared)>, u64)> {
        // Also with partitions, so that a refusal names its row in the whole batch.
        let (whole, altered) = self.output.format.prepare(schema, &rows)?;
        let is_partitioned = !table.partition_keys.is_empty();
        let most_open = match () {
            _ if is_partitioned => MOST_OPEN_PARTITIONS,
            // The log's tables take turns, where a copy is done with one before the next.
            _ if self.is_only_writer => MOST_OPEN_FILES,
            _ => usize::MAX,
        };
        let mut room = most_open.saturating_sub(self.files.len());
        let mut is_direct = |folder: &String| {
            let may_open =
                !self.spool.contains(folder) && !self.files.contains_key(folder) && room > 0;
            room -= usize::from(may_open);
            may_open || self.files.contains_key(folder)
        };
        let groups = match is_partitioned {
            true => {
                let cells = Cells::of(&rows, schema);
                let folders =
                    (0..rows.num_rows()).map(|row| folders::partition(table, &cells, row));
                rows_by_key(folders.collect::<Result<Vec<_>, _>>()?)
            }
            false if is_direct(&table.name) => {
                return Ok((vec![(table.name.clone(), whole)], altered));
            }
            false => vec![(table.name.clone(), (0..rows.num_rows() as u32).collect())],
        };
        let (direct, spooled): (Vec<_>, Vec<_>) =
            groups.into_iter().partition(|(folder, _)| is_direct(folder));
        let parts = direct.into_iter().map(|(folder, indices)| {
            let rows = take_record_batch(&rows, &UInt32Array::from(indices))?;
            Ok((folder, self.output.format.prepare(schema, &rows)?.0))
        });
        let (parts, schema) = (parts.collect::<Result<_>>()?, Arc::new(schema.clone()));
        for (folder, _) in spooled.iter().filter(|(folder, _)| !self.spool.contains(folder)) {
            self.spooled_schemas.insert(folder.clone(), schema.clone());
        }
        self.spool.add(rows, spooled)?;
        Ok((parts, altered))
    }

    /// Writes the spool's rows, one folder after another.
    async fn unspool(&mut self) -> Result<()> {
        let (mut spooled, mut ended) = (self.spool.drain(), Vec::new());
        for (folder, schema) in std::mem::take(&mut self.spooled_schemas) {
            for rows in spooled.take(&folder)? {
                ended.extend(block_in_place(|| {
                    let (rows, _) = self.output.format.prepare(&schema, &rows?)?;
                    self.append(folder.clone(), &schema, &rows)
                })?);
                // A stop takes effect only where the task gives way.
                yield_now().await;
            }
            ended.extend(self.take(&folder));
            block_in_place(|| ended.last_mut().map(|file| file.encoder.flush()).transpose())?;
            if ended.len() >= CONCURRENCY {
                self.output.finish(std::mem::take(&mut ended)).await?;
            }
        }
        self.output.finish(ended).await
    }

    /// Gives a file that must now end.
    fn append(
        &mut self,
        folder: String,
        schema: &Schema,
        rows: &Prepared,
    ) -> Result<Option<OpenFile>> {
        let mut file =
            self.take(&folder).map_or_else(|| self.output.start_file(&folder, schema, true), Ok)?;
        let is_uninterrupted = self.files.is_empty() || file.last_write == self.writes;
        file.encoder
            .append(rows, Turn { is_only_writer: self.is_only_writer, is_uninterrupted })?;
        if file.encoder.size() >= self.output.file_bytes {
            return Ok(Some(file));
        }
        self.writes += 1;
        (file.buffered_bytes, file.last_write) = (file.encoder.buffered_bytes(), self.writes);
        self.buffered_bytes += file.buffered_bytes;
        self.files.insert(folder, file);
        self.most_columns = self.most_columns.max(schema.columns.len());
        while self.buffered_bytes > BUFFER_BYTES + COLUMN_BYTES * self.most_columns
            && let Some(largest) = self.files.values_mut().max_by_key(|file| file.buffered_bytes)
        {
            largest.encoder.flush()?;
            self.buffered_bytes -= std::mem::take(&mut largest.buffered_bytes);
        }
        let files =
            self.files.iter().take(if self.files.len() > MOST_OPEN_FILES { usize::MAX } else { 0 });
        let idlest =
            files.min_by_key(|(_, file)| file.last_write).map(|(folder, _)| folder.clone());
        Ok(idlest.and_then(|folder| self.take(&folder)))
    }

    fn take(&mut self, folder: &str) -> Option<OpenFile> {
        self.files.remove(folder).inspect(|file| self.buffered_bytes -= file.buffered_bytes)
    }
}

#[async_trait]
impl Writer for FileWriter {
    async fn write(&mut self, table: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let schema = change_log::file_schema(&table.table.schema, self.output.is_change_log);
        let rows = match self.output.is_change_log {
            true => change_log::file_rows(batch, &schema)?,
            false => batch.rows.clone(),
        };
        let (parts, altered_values) = block_in_place(|| self.split(table, &schema, rows))?;
        for (folder, rows) in parts {
            let full = block_in_place(|| self.append(folder, &schema, &rows))?;
            self.output.finish(Vec::from_iter(full)).await?;
        }
        if self.spool.is_full() {
            self.unspool().await?;
        }
        Ok(Written::altered(altered_values))
    }

    async fn flush(&mut self) -> Result<()> {
        self.buffered_bytes = 0;
        let files = self.files.drain().map(|(_, file)| file).collect();
        self.output.finish(files).await?;
        self.unspool().await
    }
}

#[async_trait]
impl Session for FileSession {
    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism).map(|_| self.new_writer(false)).collect())
    }

    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(self.new_writer(true))
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let output = &self.0;
        let take_staged =
            || std::mem::take(&mut *output.staged.lock().unwrap_or_else(PoisonError::into_inner));
        let (mut renames, created) = (
            take_staged(),
            std::mem::take(&mut *output.created.lock().unwrap_or_else(PoisonError::into_inner)),
        );
        // An empty table gets a file too, which gives readers its columns. Among partitions they would refuse it.
        let filled: HashSet<_> = renames
            .iter()
            .filter_map(|rename| Some(rename.to.rsplit_once('/')?.0.to_owned()))
            .collect();
        for table in created
            .iter()
            .filter(|table| table.partition_keys.is_empty() && !filled.contains(&table.name))
        {
            let schema = change_log::file_schema(&table.table.schema, output.is_change_log);
            output.finish(vec![output.start_file(&table.name, &schema, false)?]).await?;
        }
        renames.extend(take_staged());
        if let Some(folder) = &output.held_folder {
            renames.iter_mut().for_each(|rename| rename.to = folders::held(folder, &rename.to));
        }
        output.transaction.commit(renames, entries).await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.0.transaction.close().await
    }
}
