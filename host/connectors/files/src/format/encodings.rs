//! Chooses how each column of a Parquet file is stored, by writing a sample of it in several ways.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::DataType;
use millrace_model::{Cells, LogicalType, write_key};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;

/// Fewer rows say too little.
pub(super) const SAMPLE_ROWS: usize = 1024;
/// Writing larger values several times would cost more than their encoding can save.
const SAMPLE_BYTES: usize = 256 << 10;
/// Values are looked through for repeats in up to this many rows, about as many as a dictionary holds.
const SEARCHED_ROWS: usize = 8192;
/// Rows with this share of distinct values are from so many that a dictionary would overflow.
const DISTINCT_PERCENT: usize = 90;
/// The library reserves a megabyte for each column that it stores by differences.
const MOST_DELTA_COLUMNS: usize = 8;
/// A column with more distinct values than fit here is written plainly. Filling a larger
/// dictionary for each row group costs more time than compressing.
pub(super) const DICTIONARY_BYTES: usize = 64 << 10;
/// Compression that saves less of a column is not worth its time.
const WORTHWHILE_PERCENT: i64 = 5;

#[derive(Clone, Copy)]
pub(super) struct Codec {
    pub(super) compression: Compression,
    /// A column that it hardly shrinks may do without.
    pub(super) is_optional: bool,
}

/// `first_rows` are in the file's own types.
pub(super) fn choose(
    mut properties: WriterPropertiesBuilder,
    codec: Codec,
    first_rows: &RecordBatch,
) -> Result<WriterPropertiesBuilder> {
    if first_rows.num_rows() < SAMPLE_ROWS {
        return Ok(properties);
    }
    let (sample, mut deltas) = (first_rows.slice(0, SAMPLE_ROWS), Vec::new());
    for (index, field) in sample.schema_ref().fields().iter().enumerate() {
        let path = ColumnPath::from(field.name().as_str());
        let searched = first_rows.column(index).slice(0, first_rows.num_rows().min(SEARCHED_ROWS));
        if byte_size(sample.column(index))? > SAMPLE_BYTES
            || !is_mostly_distinct(sample.column(index))
            || !is_mostly_distinct(&searched)
        {
            continue;
        }
        if byte_size(&searched)? >= DICTIONARY_BYTES {
            properties = properties.set_column_dictionary_enabled(path.clone(), false);
        }
        deltas.extend(try_delta(&sample.project(&[index])?, codec)?.map(|delta| (path, delta)));
    }
    deltas.sort_by_key(|(_, delta)| Reverse(delta.saved_bytes));
    for (path, delta) in deltas.into_iter().take(MOST_DELTA_COLUMNS) {
        properties = properties
            .set_column_dictionary_enabled(path.clone(), false)
            .set_column_encoding(path.clone(), delta.encoding)
            .set_column_compression(path, delta.compression);
    }
    Ok(properties)
}

/// A way to store a column by differences, and what that saves beside its plain encoding.
struct Delta {
    encoding: Encoding,
    compression: Compression,
    saved_bytes: i64,
}

/// `None` if it would save nothing.
fn try_delta(column: &RecordBatch, codec: Codec) -> Result<Option<Delta>> {
    let encoding = match column.column(0).data_type() {
        DataType::Utf8 | DataType::Binary => Encoding::DELTA_LENGTH_BYTE_ARRAY,
        // Parquet stores these as integers.
        DataType::Decimal128(2..=18, _) => Encoding::DELTA_BINARY_PACKED,
        other if other.is_integer() || other.is_temporal() => Encoding::DELTA_BINARY_PACKED,
        _ => return Ok(None),
    };
    let mut compression = codec.compression;
    let plain_bytes = stored_bytes(column, Encoding::PLAIN, compression)?;
    let mut bytes = stored_bytes(column, encoding, compression)?;
    // Hashes and tokens hardly shrink, and Snappy takes longest over just those.
    if codec.is_optional && encoding == Encoding::DELTA_LENGTH_BYTE_ARRAY {
        let bare_bytes = stored_bytes(column, encoding, Compression::UNCOMPRESSED)?;
        if bare_bytes < plain_bytes && bare_bytes * (100 - WORTHWHILE_PERCENT) <= bytes * 100 {
            (compression, bytes) = (Compression::UNCOMPRESSED, bare_bytes);
        }
    }
    Ok((bytes < plain_bytes).then_some(Delta {
        encoding,
        compression,
        saved_bytes: plain_bytes - bytes,
    }))
}

fn byte_size(values: &ArrayRef) -> Result<usize> {
    Ok(values.to_data().get_slice_memory_size()?)
}

fn is_mostly_distinct(values: &ArrayRef) -> bool {
    let Some((values, data_type)) = millrace_columnar::restore(values, &LogicalType::Double) else {
        return false;
    };
    let (cells, mut text) = ([Cells::new(&values, &data_type)], Vec::new());
    let texts = (0..values.len()).filter(|&row| values.is_valid(row)).map(|row| {
        write_key(&mut text, &cells, row);
        text.clone()
    });
    let present = values.len() - values.null_count();
    present >= SAMPLE_ROWS / 2
        && HashSet::<_>::from_iter(texts).len() * 100 >= present * DISTINCT_PERCENT
}

fn stored_bytes(column: &RecordBatch, encoding: Encoding, compression: Compression) -> Result<i64> {
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_encoding(encoding)
        .set_compression(compression);
    let mut writer =
        ArrowWriter::try_new(std::io::sink(), column.schema(), Some(properties.build()))?;
    writer.write(column)?;
    Ok(writer.close()?.row_groups().iter().map(|group| group.compressed_size()).sum())
}
