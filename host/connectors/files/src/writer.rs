//! Writes batches into staged Parquet files, in bounded memory however many tables there are.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use arrow_array::{Array, RecordBatch};

use async_trait::async_trait;
use millrace_model::{Entries, Load, Placement, Writer, Written, record_batch};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use tokio::task::block_in_place;

use crate::columns::Mapping;
use crate::folders::{EXTENSION, has_data_files};
use crate::progress::Claim;
use crate::staging::{Rename, Staging};

/// What one writer's unfinished row groups may take together.
const BUFFER_BYTES: usize = 16 << 20;
/// A column with more distinct values than fit here is written plainly. Filling a larger
/// dictionary for each row group costs more time than compressing.
const DICTIONARY_BYTES: usize = 64 << 10;
const FORMAT_VERSION: &str = "1";

#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub(crate) compression: Compression,
    pub(crate) file_bytes: u64,
    pub(crate) mapping: Mapping,
}

/// One job's files.
struct Output {
    staging: Staging,
    format: Format,
    created: Created,
    started: AtomicUsize,
    finished: Mutex<Vec<Rename>>,
}

/// The tables made since the last commit.
pub(crate) type Created = Arc<Mutex<Vec<Placement>>>;

struct OpenFile {
    writer: ArrowWriter<Appender>,
    rename: Rename,
    buffered_bytes: usize,
}

struct ParquetWriter {
    output: Arc<Output>,
    /// By folder.
    files: HashMap<String, OpenFile>,
    buffered_bytes: usize,
}

/// Opens its file for each write, so that thousands of tables need no more descriptors than one.
struct Appender(PathBuf);

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        OpenOptions::new().append(true).open(&self.0)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ParquetLoad {
    pub(crate) fn new(
        staging: Staging,
        format: Format,
        created: Created,
        claim: Option<Claim>,
    ) -> Self {
        let output = Output {
            staging,
            format,
            created,
            started: AtomicUsize::new(0),
            finished: Mutex::default(),
        };
        ParquetLoad { output: Arc::new(output), claim }
    }

    fn writer(&self) -> Box<dyn Writer> {
        Box::new(ParquetWriter {
            output: self.output.clone(),
            files: HashMap::new(),
            buffered_bytes: 0,
        })
    }
}

impl Output {
    fn start_file(&self, table: &Placement) -> Result<OpenFile> {
        // Not named *.parquet yet, so that a reader's `**/*.parquet` does not find it.
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let from = format!("{number}.staged");
        let to = format!("{}/part-{}-{number:05}.{EXTENSION}", table.name, self.staging.run);
        let path = self.staging.folder.join(&from);
        File::create_new(&path)?;
        let properties = WriterProperties::builder()
            .set_compression(self.format.compression)
            .set_dictionary_page_size_limit(DICTIONARY_BYTES)
            .set_key_value_metadata(Some(vec![KeyValue::new(
                "millrace.format_version".into(),
                FORMAT_VERSION.to_owned(),
            )]))
            .build();
        let writer = ArrowWriter::try_new(
            Appender(path),
            self.format.mapping.schema(&table.table.schema),
            Some(properties),
        )?;
        Ok(OpenFile { writer, rename: Rename { from, to }, buffered_bytes: 0 })
    }

    fn finish_file(&self, file: OpenFile) -> Result<()> {
        let Appender(path) = file.writer.into_inner()?;
        File::open(path)?.sync_all()?;
        self.finished.lock().unwrap_or_else(PoisonError::into_inner).push(file.rename);
        Ok(())
    }
}

impl ParquetWriter {
    fn append(&mut self, table: &Placement, rows: &RecordBatch) -> Result<Written> {
        let format = self.output.format;
        let arrow = format.mapping.schema(&table.table.schema);
        let (mut columns, mut written) = (Vec::new(), Written::default());
        for (position, (array, column)) in
            rows.columns().iter().zip(&table.table.schema.columns).enumerate()
        {
            let converted = format.mapping.convert(
                array,
                &column.data_type,
                arrow.field(position).data_type(),
                position,
            )?;
            written.altered_values += (converted.null_count() - array.null_count()) as u64;
            columns.push(converted);
        }
        let mut file =
            self.files.remove(&table.name).map_or_else(|| self.output.start_file(table), Ok)?;
        self.buffered_bytes -= file.buffered_bytes;
        file.writer.write(&record_batch(&arrow, columns, rows.num_rows())?)?;
        if (file.writer.bytes_written() + file.writer.in_progress_size()) as u64
            >= format.file_bytes
        {
            self.output.finish_file(file)?;
            return Ok(written);
        }
        file.buffered_bytes = file.writer.memory_size();
        self.buffered_bytes += file.buffered_bytes;
        self.files.insert(table.name.clone(), file);
        while self.buffered_bytes > BUFFER_BYTES
            && let Some(largest) = self.files.values_mut().max_by_key(|file| file.buffered_bytes)
        {
            largest.writer.flush()?;
            self.buffered_bytes -= std::mem::take(&mut largest.buffered_bytes);
        }
        Ok(written)
    }
}

#[async_trait]
impl Writer for ParquetWriter {
    async fn write(&mut self, table: &Placement, rows: &RecordBatch) -> Result<Written> {
        block_in_place(|| self.append(table, rows))
    }

    async fn delete(&mut self, _: &Placement, _: &RecordBatch) -> Result<u64> {
        bail!("files are only appended to")
    }

    async fn has_any(&mut self, _: &Placement, _: &RecordBatch) -> Result<bool> {
        bail!("files are only appended to")
    }

    async fn flush(&mut self) -> Result<()> {
        self.buffered_bytes = 0;
        block_in_place(|| {
            self.files.drain().try_for_each(|(_, file)| self.output.finish_file(file))
        })
    }
}

pub(crate) struct ParquetLoad {
    output: Arc<Output>,
    claim: Option<Claim>,
}

#[async_trait]
impl Load for ParquetLoad {
    async fn writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism).map(|_| self.writer()).collect())
    }

    async fn atomic_writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(self.writer())
    }

    async fn commit(&mut self, progress: &Entries) -> Result<()> {
        let (output, staging) = (&self.output, &self.output.staging);
        block_in_place(|| {
            // An empty table gets a file too, which gives readers its columns.
            let created =
                std::mem::take(&mut *output.created.lock().unwrap_or_else(PoisonError::into_inner));
            let folder = |rename: &Rename| Some(rename.to.rsplit_once('/')?.0.to_owned());
            let filled: std::collections::HashSet<_> = output
                .finished
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .iter()
                .filter_map(folder)
                .collect();
            for table in created.iter().filter(|table| !filled.contains(&table.name)) {
                if !has_data_files(&staging.root.join(&table.name))? {
                    output.finish_file(output.start_file(table)?)?;
                }
            }
            let mut renames = std::mem::take(
                &mut *output.finished.lock().unwrap_or_else(PoisonError::into_inner),
            );
            renames.extend(
                self.claim.as_ref().map(|claim| claim.stage(staging, progress)).transpose()?,
            );
            staging.commit(renames)
        })
    }

    async fn close(self: Box<Self>) -> Result<()> {
        block_in_place(|| self.output.staging.remove())
    }
}
