//! Parquet files.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::{Array, BooleanArray, RecordBatch};
use millrace_columnar::{Mapping, Times};
use millrace_model::{
    AnyKey, Cells, Diagnostic, Key, Operation, Options, OutlineColumn, Schema, Sieve, ZeroDates,
    record_batch,
};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowPredicateFn, ParquetRecordBatchReaderBuilder, RowFilter};
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::Visit;
use super::encodings::{self, Codec, DICTIONARY_BYTES};
use crate::change_log;

/// Each column holds a page while it is filled, and another while that is compressed.
const PAGE_BYTES: usize = 128 << 10;
/// Values this large get no dictionary and no statistics, which would each hold copies of them.
const BULKY_BYTES: usize = 64 << 10;
pub(super) const VERSION_KEY: &str = "millrace.format_version";
pub(super) const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Copy)]
pub(crate) struct Parquet {
    codec: Codec,
    chooses_encodings: bool,
    pub(crate) mapping: Mapping,
}

/// `ZSTD` has no constant form, so each choice is a function.
const COMPRESSION: Key<fn() -> Codec> = Key::<fn() -> Codec>::choice(
    "compression",
    &[
        ("auto", || Codec { compression: Compression::SNAPPY, is_optional: true }),
        ("snappy", || Codec { compression: Compression::SNAPPY, is_optional: false }),
        ("zstd", || Codec {
            compression: Compression::ZSTD(Default::default()),
            is_optional: false,
        }),
        ("none", || Codec { compression: Compression::UNCOMPRESSED, is_optional: false }),
    ],
)
.or("auto");
const ENCODINGS: Key<bool> =
    Key::choice("encodings", &[("auto", true), ("plain", false)]).or("auto");
const TIMES: Key<Times> = Mapping::TIMES.or("time");

impl Parquet {
    pub(super) const KEYS: &[&dyn AnyKey] = &[&COMPRESSION, &ENCODINGS, &ZeroDates::KEY, &TIMES];

    pub(super) fn read(options: &Options) -> Result<Self, Diagnostic> {
        Ok(Parquet {
            codec: COMPRESSION.read(options)?(),
            chooses_encodings: ENCODINGS.read(options)?,
            mapping: Mapping::read(options, &TIMES)?,
        })
    }

    pub(super) fn with_plain_encodings(self) -> Self {
        Parquet { chooses_encodings: false, ..self }
    }

    /// For row groups that begin with these rows, which are in the file's own types.
    pub(super) fn properties(self, first_rows: Option<&RecordBatch>) -> Result<WriterProperties> {
        let version = KeyValue::new(VERSION_KEY.into(), FORMAT_VERSION.to_string());
        let mut properties = WriterProperties::builder()
            .set_compression(self.codec.compression)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_dictionary_page_size_limit(DICTIONARY_BYTES)
            .set_key_value_metadata(Some(vec![version]));
        let Some(rows) = first_rows else { return Ok(properties.build()) };
        for (array, field) in rows.columns().iter().zip(rows.schema_ref().fields()) {
            if array.to_data().get_slice_memory_size()? > BULKY_BYTES * array.len() {
                let path = ColumnPath::from(field.name().as_str());
                properties = properties
                    .set_column_dictionary_enabled(path.clone(), false)
                    .set_column_statistics_enabled(path, EnabledStatistics::None);
            }
        }
        if self.chooses_encodings {
            properties = encodings::choose(properties, self.codec, rows)?;
        }
        Ok(properties.build())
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

/// Decodes the other columns only for the rows that it keeps.
fn row_filter(
    reader: &ParquetRecordBatchReaderBuilder<File>,
    sieve: &Arc<Sieve>,
) -> Option<RowFilter> {
    let name = sieve.column.to_lowercase();
    let fields = reader.schema().fields();
    let sought = fields.iter().position(|field| field.name().to_lowercase() == name)?;
    let operation = fields.iter().position(|field| field.name() == change_log::COLUMNS[0]);
    let operation = operation.filter(|&operation| operation > sought);
    let mask =
        ProjectionMask::roots(reader.parquet_schema(), [sought].into_iter().chain(operation));
    let sieve = sieve.clone();
    let predicate = ArrowPredicateFn::new(mask, move |rows: RecordBatch| {
        let passes = millrace_columnar::sieved(rows.column(0), &sieve);
        let Some(operations) = rows.columns().get(1).and_then(|array| array.as_string_opt::<i32>())
        else {
            return Ok(passes);
        };
        let truncates = BooleanArray::from_unary(operations, |name| {
            name == change_log::name_of(Operation::Truncate)
        });
        Ok(BooleanArray::from(passes.values() | truncates.values()))
    });
    Some(RowFilter::new(vec![Box::new(predicate)]))
}

pub(super) fn scan(
    file: File,
    schema: &Schema,
    sieve: Option<&Arc<Sieve>>,
    visit: &mut Visit<'_>,
) -> Result<()> {
    let mut reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
    if let Some(filter) = sieve.and_then(|sieve| row_filter(&reader, sieve)) {
        reader = reader.with_row_filter(filter);
    }
    let fields = reader.schema().fields().iter().enumerate();
    let wanted =
        fields.filter(|(_, field)| schema.column(field.name()).is_some()).map(|(index, _)| index);
    let mask = ProjectionMask::roots(reader.parquet_schema(), wanted);
    for rows in reader.with_projection(mask).build()? {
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
