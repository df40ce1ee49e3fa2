//! Reads and writes a table's Parquet files.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::{BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow_select::filter::filter_record_batch;
use arrow_select::take::take_record_batch;
use futures_util::TryStreamExt;
use iceberg::arrow::{
    ArrowFileReader, PartitionValueCalculator, arrow_struct_to_literal, schema_to_arrow_schema,
};
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, Literal, NestedFieldRef, PartitionSpecRef, Schema,
    SchemaRef, Struct, TableMetadata,
};
use iceberg::writer::CurrentFileStatus;
use iceberg::writer::file_writer::{
    FileWriter, FileWriterBuilder, ParquetWriter, ParquetWriterBuilder,
};
use millrace_columnar::{Spool, rows_by_key};
use millrace_model::{Diagnostic, record_batch};
use parquet::arrow::async_reader::ParquetRecordBatchStream;
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use roaring::RoaringTreemap;
use tokio::task::{block_in_place, yield_now};
use uuid::Uuid;

use crate::layout::cast;
use crate::storage::{Draft, Storage};

/// Each holds a row group in memory. The rows of further partitions wait in the spool.
const MOST_OPEN_FILES: usize = 3;
const ROW_GROUP_BYTES: usize = 16 << 20;
/// Filling a larger dictionary for each row group costs more time than compressing.
const DICTIONARY_BYTES: usize = 64 << 10;

/// How a table's properties have its files written, and up to which size.
pub(crate) fn settings(
    properties: &HashMap<String, String>,
) -> Result<(WriterProperties, u64), Diagnostic> {
    let compression = match properties
        .get("write.parquet.compression-codec")
        .map(|codec| codec.to_lowercase())
        .as_deref()
    {
        None | Some("zstd") => Compression::ZSTD(Default::default()),
        Some("snappy") => Compression::SNAPPY,
        Some("gzip") => Compression::GZIP(Default::default()),
        Some("uncompressed") => Compression::UNCOMPRESSED,
        Some(_) => {
            return Err(Diagnostic::new(
                "`write.parquet.compression-codec` must be `snappy`, `zstd`, `gzip` or `uncompressed`",
            ));
        }
    };
    let builder = WriterProperties::builder()
        .set_compression(compression)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES);
    Ok((
        builder.set_max_row_group_bytes(Some(ROW_GROUP_BYTES)).build(),
        number(properties, "write.target-file-size-bytes", 512 << 20)?,
    ))
}

pub(crate) fn number(
    properties: &HashMap<String, String>,
    key: &str,
    usual: u64,
) -> Result<u64, Diagnostic> {
    properties.get(key).map_or(Ok(usual), |text| {
        text.parse().map_err(|_| {
            Diagnostic::new(format!("the table property `{key}` must be a whole number"))
        })
    })
}

pub(crate) fn arrow_schema(fields: &[NestedFieldRef]) -> Result<arrow_schema::SchemaRef> {
    Ok(schema_to_arrow_schema(&Schema::builder().with_fields(fields.iter().cloned()).build()?)?
        .into())
}

/// One file's rows in today's fields.
pub(crate) struct Reader {
    batches: ParquetRecordBatchStream<ArrowFileReader>,
    arrow: arrow_schema::SchemaRef,
    /// For each field, its place among the columns that are read.
    places: Vec<Option<usize>>,
    /// In the file, of the next row.
    pub(crate) position: u64,
}

impl Reader {
    pub(crate) async fn open(
        storage: &Storage,
        file: &DataFile,
        fields: &[NestedFieldRef],
    ) -> Result<Self> {
        let open = async {
            let builder = ParquetRecordBatchStreamBuilder::new(
                storage.parquet(file.file_path(), file.file_size_in_bytes()).await?,
            )
            .await?;
            let infos = builder
                .parquet_schema()
                .root_schema()
                .get_fields()
                .iter()
                .map(|field| field.get_basic_info());
            ensure!(
                infos.clone().all(|info| info.has_id()),
                Diagnostic::new("it has no field ids").help("rewrite the table's data files")
            );
            let read = Vec::from_iter(
                infos
                    .map(|info| info.id())
                    .enumerate()
                    .filter(|(_, id)| fields.iter().any(|field| field.id == *id)),
            );
            let places = fields
                .iter()
                .map(|field| read.iter().position(|(_, id)| *id == field.id))
                .collect();
            let mask = ProjectionMask::roots(
                builder.parquet_schema(),
                read.iter().map(|(index, _)| *index),
            );
            let batches = builder.with_projection(mask).with_batch_size(8192).build()?;
            Ok(Reader { batches, arrow: arrow_schema(fields)?, places, position: 0 })
        };
        open.await.with_context(|| format!("cannot read {}", file.file_path()))
    }

    pub(crate) async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let Some(rows) = self.batches.try_next().await? else { return Ok(None) };
        let columns =
            self.arrow.fields().iter().zip(&self.places).map(|(field, place)| match place {
                Some(index) => cast(rows.column(*index), field.data_type()),
                None => Ok(new_null_array(field.data_type(), rows.num_rows())),
            });
        self.position += rows.num_rows() as u64;
        record_batch(&self.arrow, columns.collect::<Result<_>>()?, rows.num_rows()).map(Some)
    }

    pub(crate) async fn next_alive(
        &mut self,
        deleted: &RoaringTreemap,
    ) -> Result<Option<RecordBatch>> {
        let (start, Some(rows)) = (self.position, self.next().await?) else { return Ok(None) };
        let alive = BooleanArray::from_iter(
            (start..self.position).map(|position| Some(!deleted.contains(position))),
        );
        Ok(Some(filter_record_batch(&rows, &alive)?))
    }
}

pub(crate) struct OpenFile {
    pub(crate) parquet: ParquetWriter,
    draft: Draft,
}

impl OpenFile {
    pub(crate) async fn start(
        storage: &Storage,
        table: &str,
        builder: &ParquetWriterBuilder,
    ) -> Result<Self> {
        let (draft, output) = storage.draft(format!("{table}/data/{}.parquet", Uuid::new_v4()))?;
        Ok(OpenFile { parquet: builder.build(output).await?, draft })
    }

    /// It has rows.
    pub(crate) async fn finish(
        self,
        content: DataContentType,
        spec: i32,
        partition: Struct,
    ) -> Result<DataFileBuilder> {
        let mut file = self.parquet.close().await?.pop().context("a file has no rows")?;
        file.file_path(self.draft.publish().await?)
            .content(content)
            .partition_spec_id(spec)
            .partition(partition);
        Ok(file)
    }
}

/// Spreads rows over files by the table's partitions.
pub(crate) struct DataWriter {
    pub(crate) arrow: arrow_schema::SchemaRef,
    storage: Arc<Storage>,
    table: String,
    spec: PartitionSpecRef,
    partitioner: Option<PartitionValueCalculator>,
    builder: ParquetWriterBuilder,
    file_bytes: u64,
    open: HashMap<Struct, OpenFile>,
    spool: Spool<Struct>,
    done: Vec<DataFile>,
}

impl DataWriter {
    pub(crate) fn new(
        storage: &Arc<Storage>,
        metadata: &TableMetadata,
        schema: &SchemaRef,
    ) -> Result<Self> {
        let (spec, (properties, file_bytes)) =
            (metadata.default_partition_spec().clone(), settings(metadata.properties())?);
        let partitioner = || PartitionValueCalculator::try_new(&spec, schema);
        Ok(DataWriter {
            arrow: schema_to_arrow_schema(schema)?.into(),
            storage: storage.clone(),
            table: metadata.location().into(),
            partitioner: (!spec.fields().is_empty()).then(partitioner).transpose()?,
            spec,
            builder: ParquetWriterBuilder::new(properties, schema.clone()),
            file_bytes,
            open: HashMap::new(),
            spool: Spool::new(std::env::temp_dir()),
            done: Vec::new(),
        })
    }

    pub(crate) async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        let partitioner = match &self.partitioner {
            _ if rows.num_rows() == 0 => return Ok(()),
            Some(partitioner) => partitioner,
            None => return self.append(Struct::empty(), &rows).await,
        };
        let values =
            arrow_struct_to_literal(&partitioner.calculate(&rows)?, partitioner.partition_type())?;
        let partitions = values.into_iter().map(|value| match value {
            Some(Literal::Struct(partition)) => Some(partition),
            _ => None,
        });
        let partitions =
            partitions.collect::<Option<Vec<_>>>().context("a row has no partition")?;
        let mut spooled = Vec::new();
        for (partition, indices) in rows_by_key(partitions) {
            let may_open = self.open.len() < MOST_OPEN_FILES && !self.spool.contains(&partition);
            match may_open || self.open.contains_key(&partition) {
                true => {
                    self.append(partition, &take_record_batch(&rows, &UInt32Array::from(indices))?)
                        .await?
                }
                false => spooled.push((partition, indices)),
            }
        }
        block_in_place(|| self.spool.add(rows, spooled))?;
        if self.spool.is_full() { self.end_files().await } else { Ok(()) }
    }

    async fn append(&mut self, partition: Struct, rows: &RecordBatch) -> Result<()> {
        let mut file = match self.open.remove(&partition) {
            Some(file) => file,
            None => OpenFile::start(&self.storage, &self.table, &self.builder).await?,
        };
        file.parquet.write(rows).await?;
        let is_full = file.parquet.current_written_size() as u64 >= self.file_bytes;
        self.open.insert(partition.clone(), file);
        if is_full { self.close(partition).await } else { Ok(()) }
    }

    async fn close(&mut self, partition: Struct) -> Result<()> {
        if let Some(file) = self.open.remove(&partition) {
            self.done.push(
                file.finish(DataContentType::Data, self.spec.spec_id(), partition)
                    .await?
                    .build()?,
            );
        }
        Ok(())
    }

    /// Ends the open files, and gives the spool's rows theirs. Further rows go into new ones.
    pub(crate) async fn end_files(&mut self) -> Result<()> {
        for partition in Vec::from_iter(self.open.keys().cloned()) {
            self.close(partition).await?;
        }
        let mut spooled = self.spool.drain();
        for partition in spooled.keys() {
            for rows in spooled.take(&partition)? {
                self.append(partition.clone(), &rows?).await?;
                // A stop takes effect only where the task gives way.
                yield_now().await;
            }
            self.close(partition).await?;
        }
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<Vec<DataFile>> {
        self.end_files().await.map(|()| self.done)
    }
}
