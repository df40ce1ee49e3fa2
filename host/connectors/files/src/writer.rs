//! Writes batches into staged Parquet files, in bounded memory however many tables there are.

use std::collections::{HashMap, HashSet};
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use arrow_array::{Array, RecordBatch};
use arrow_schema::SchemaRef;
use async_trait::async_trait;
use millrace_model::{Cells, Load, Placement, Schema, Value, Writer, Written, record_batch};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::schema::types::ColumnPath;
use tokio::task::block_in_place;

use crate::columns::Mapping;
use crate::folders::EXTENSION;
use crate::staging::{Rename, Staging};

/// What one writer's unfinished row groups may take together.
const BUFFER_BYTES: usize = 16 << 20;
const FORMAT_VERSION: &str = "1";

#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub(crate) compression: Compression,
    pub(crate) file_bytes: u64,
    pub(crate) mapping: Mapping,
}

/// One job's files.
pub(crate) struct Output {
    staging: Staging,
    format: Format,
    tables: Vec<Destination>,
    started: AtomicUsize,
    finished: Mutex<Vec<Rename>>,
}

struct Destination {
    folder: String,
    schema: Schema,
    arrow: SchemaRef,
    files: AtomicUsize,
}

struct OpenFile {
    writer: ArrowWriter<Appender>,
    rename: Rename,
    buffered_bytes: usize,
}

struct ParquetWriter {
    output: Arc<Output>,
    /// By table.
    files: HashMap<usize, OpenFile>,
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

impl Output {
    pub(crate) fn new(staging: Staging, format: Format, placements: &[Placement]) -> Self {
        let tables = placements.iter().map(|placement| Destination {
            folder: placement.name.clone(),
            schema: placement.table.schema.clone(),
            arrow: format.mapping.schema(&placement.table.schema),
            files: AtomicUsize::new(0),
        });
        Output {
            staging,
            format,
            tables: tables.collect(),
            started: AtomicUsize::new(0),
            finished: Mutex::default(),
        }
    }

    pub(crate) fn open(self: Arc<Self>, writers: usize) -> (Box<dyn Load>, Vec<Box<dyn Writer>>) {
        let writer = |_| {
            Box::new(ParquetWriter {
                output: self.clone(),
                files: HashMap::new(),
                buffered_bytes: 0,
            }) as _
        };
        let writers = (0..writers).map(writer).collect();
        (Box::new(ParquetLoad(self)), writers)
    }

    /// `sample` is the file's first rows.
    fn start_file(&self, table: &Destination, sample: Option<&RecordBatch>) -> Result<OpenFile> {
        // Not named *.parquet yet, so that a reader's `**/*.parquet` does not find it.
        let from = format!("{}.staged", self.started.fetch_add(1, Ordering::Relaxed));
        let number = table.files.fetch_add(1, Ordering::Relaxed);
        let to = format!("{}/part-{}-{number:05}.{EXTENSION}", table.folder, self.staging.run);
        let path = self.staging.folder.join(&from);
        File::create_new(&path)?;
        let version = KeyValue::new("millrace.format_version".into(), FORMAT_VERSION.to_owned());
        let mut properties = WriterProperties::builder()
            .set_compression(self.format.compression)
            .set_key_value_metadata(Some(vec![version]));
        let samples = sample.into_iter().flat_map(|rows| {
            Cells::of(rows, &table.schema).into_iter().map(|cells| (cells, rows.num_rows()))
        });
        for (column, (cells, rows)) in table.schema.columns.iter().zip(samples) {
            let path = ColumnPath::new(vec![column.name.clone()]);
            properties =
                properties.set_column_dictionary_enabled(path, !is_mostly_distinct(&cells, rows));
        }
        let writer =
            ArrowWriter::try_new(Appender(path), table.arrow.clone(), Some(properties.build()))?;
        Ok(OpenFile { writer, rename: Rename { from, to }, buffered_bytes: 0 })
    }

    fn finish_file(&self, file: OpenFile) -> Result<()> {
        let Appender(path) = file.writer.into_inner()?;
        File::open(path)?.sync_all()?;
        self.finished.lock().unwrap_or_else(PoisonError::into_inner).push(file.rename);
        Ok(())
    }
}

/// Whether a dictionary would only cost time: filling one takes longer than compressing.
fn is_mostly_distinct(cells: &Cells, rows: usize) -> bool {
    const SAMPLE_ROWS: usize = 2048;
    let values =
        (0..rows.min(SAMPLE_ROWS)).map(|row| cells.get(row)).filter(|value| *value != Value::Null);
    let values: Vec<_> = values.map(Value::to_text).collect();
    values.len() >= SAMPLE_ROWS / 8
        && values.iter().collect::<HashSet<_>>().len() * 10 > values.len() * 9
}

impl ParquetWriter {
    fn append(&mut self, index: usize, rows: &RecordBatch) -> Result<Written> {
        let (table, format) = (&self.output.tables[index], self.output.format);
        let (mut columns, mut written) = (Vec::new(), Written::default());
        for (position, (array, column)) in
            rows.columns().iter().zip(&table.schema.columns).enumerate()
        {
            let converted = format.mapping.convert(
                array,
                &column.data_type,
                table.arrow.field(position).data_type(),
                position,
            )?;
            written.altered_values += (converted.null_count() - array.null_count()) as u64;
            columns.push(converted);
        }
        let mut file = self
            .files
            .remove(&index)
            .map_or_else(|| self.output.start_file(table, Some(rows)), Ok)?;
        self.buffered_bytes -= file.buffered_bytes;
        file.writer.write(&record_batch(&table.arrow, columns, rows.num_rows())?)?;
        if (file.writer.bytes_written() + file.writer.in_progress_size()) as u64
            >= format.file_bytes
        {
            self.output.finish_file(file)?;
            return Ok(written);
        }
        file.buffered_bytes = file.writer.memory_size();
        self.buffered_bytes += file.buffered_bytes;
        self.files.insert(index, file);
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
    async fn write(&mut self, table: usize, rows: &RecordBatch) -> Result<Written> {
        block_in_place(|| self.append(table, rows))
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        let ParquetWriter { output, files, .. } = *self;
        block_in_place(|| files.into_values().try_for_each(|file| output.finish_file(file)))
    }
}

struct ParquetLoad(Arc<Output>);

#[async_trait]
impl Load for ParquetLoad {
    async fn commit(self: Box<Self>) -> Result<()> {
        let output = &self.0;
        block_in_place(|| {
            // An empty table gets a file too, which gives readers its columns.
            for table in
                output.tables.iter().filter(|table| table.files.load(Ordering::Relaxed) == 0)
            {
                output.finish_file(output.start_file(table, None)?)?;
            }
            output.staging.commit(std::mem::take(
                &mut output.finished.lock().unwrap_or_else(PoisonError::into_inner),
            ))
        })
    }

    async fn abort(self: Box<Self>) -> Result<()> {
        block_in_place(|| self.0.staging.remove())
    }
}
