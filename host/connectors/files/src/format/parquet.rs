//! Parquet files.

use std::fs::File;

use anyhow::{Context, Result};
use arrow_array::{Array, RecordBatch};
use millrace_columnar::{Mapping, Times};
use millrace_model::{
    AnyKey, Cells, Diagnostic, Key, Options, OutlineColumn, Schema, ZeroDates, record_batch,
};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::Visit;
use super::{Appender, RowGroups};

/// A column with more distinct values than fit here is written plainly. Filling a larger
/// dictionary for each row group costs more time than compressing.
const DICTIONARY_BYTES: usize = 64 << 10;
/// Each column holds a page while it is filled, and another while that is compressed.
const PAGE_BYTES: usize = 128 << 10;
/// Values this large get no dictionary and no statistics, which would each hold copies of them.
const BULKY_BYTES: usize = 64 << 10;
const FORMAT_VERSION: &str = "1";

#[derive(Clone, Copy)]
pub(crate) struct Parquet {
    compression: Compression,
    pub(super) mapping: Mapping,
}

/// `ZSTD` has no constant form, so each choice is a function.
const COMPRESSION: Key<fn() -> Compression> = Key::<fn() -> Compression>::choice(
    "compression",
    &[
        ("snappy", || Compression::SNAPPY),
        ("zstd", || Compression::ZSTD(Default::default())),
        ("none", || Compression::UNCOMPRESSED),
    ],
)
.or("snappy");
const TIMES: Key<Times> = Mapping::TIMES.or("time");

impl Parquet {
    pub(super) const KEYS: &[&dyn AnyKey] = &[&COMPRESSION, &ZeroDates::KEY, &TIMES];

    pub(super) fn read(options: &Options) -> Result<Self, Diagnostic> {
        Ok(Parquet {
            compression: COMPRESSION.read(options)?(),
            mapping: Mapping::read(options, &TIMES)?,
        })
    }

    pub(super) fn start(
        self,
        file: Appender,
        schema: &Schema,
        sample: Option<&RecordBatch>,
    ) -> Result<RowGroups> {
        let version = KeyValue::new("millrace.format_version".into(), FORMAT_VERSION.to_owned());
        let mut properties = WriterProperties::builder()
            .set_compression(self.compression)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_dictionary_page_size_limit(DICTIONARY_BYTES)
            .set_key_value_metadata(Some(vec![version]));
        for (array, column) in sample.iter().flat_map(|rows| rows.columns()).zip(&schema.columns) {
            if array.to_data().get_slice_memory_size()? > BULKY_BYTES * array.len() {
                let path = ColumnPath::from(column.name.as_str());
                properties = properties
                    .set_column_dictionary_enabled(path.clone(), false)
                    .set_column_statistics_enabled(path, EnabledStatistics::None);
            }
        }
        RowGroups::new(file, self.mapping.schema(schema), properties.build())
    }

    pub(super) fn prepare(self, schema: &Schema, rows: &RecordBatch) -> Result<(RecordBatch, u64)> {
        let (arrow, mut columns, mut altered) = (self.mapping.schema(schema), Vec::new(), 0);
        for (index, (array, column)) in rows.columns().iter().zip(&schema.columns).enumerate() {
            let converted = self.mapping.convert(
                array,
                &column.data_type,
                arrow.field(index).data_type(),
                index,
            )?;
            altered += (converted.null_count() - array.null_count()) as u64;
            columns.push(converted);
        }
        Ok((record_batch(&arrow, columns, rows.num_rows())?, altered))
    }
}

pub(super) fn outline(file: File) -> Result<Vec<OutlineColumn>> {
    Ok(millrace_columnar::outline(ParquetRecordBatchReaderBuilder::try_new(file)?.schema()))
}

pub(super) fn scan(file: File, schema: &Schema, visit: &mut Visit<'_>) -> Result<()> {
    for rows in ParquetRecordBatchReaderBuilder::try_new(file)?.build()? {
        let rows = rows?;
        let restored = schema.columns.iter().map(|column| {
            let index =
                rows.schema_ref().fields().iter().position(|field| column.is_named(field.name()));
            let restore = |index| {
                millrace_columnar::restore(rows.column(index), &column.data_type)
                    .with_context(|| format!("`{}` has a foreign type", column.name))
            };
            index.map(restore).transpose()
        });
        let restored = restored.collect::<Result<Vec<_>>>()?;
        let cells: Vec<_> = restored
            .iter()
            .map(|column| column.as_ref().map(|(array, data_type)| Cells::new(array, data_type)))
            .collect();
        (0..rows.num_rows()).try_for_each(|row| {
            visit(cells.iter().map(|column| column.as_ref()?.get(row).cell()).collect())
        })?;
    }
    Ok(())
}
