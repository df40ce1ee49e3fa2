//! Chooses how each column of a Parquet file is stored, by writing a sample of it in several ways.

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
/// A sample with this share of distinct values is from ten thousand or more, which overflow a dictionary.
const DISTINCT_PERCENT: usize = 95;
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
    let sample = first_rows.slice(0, SAMPLE_ROWS);
    for (index, values) in sample.columns().iter().enumerate() {
        if values.to_data().get_slice_memory_size()? > SAMPLE_BYTES || !is_mostly_distinct(values) {
            continue;
        }
        let (encoding, compression) = best_storage(&sample.project(&[index])?, codec)?;
        let path = ColumnPath::from(sample.schema_ref().field(index).name().as_str());
        properties = properties
            .set_column_dictionary_enabled(path.clone(), false)
            .set_column_encoding(path.clone(), encoding)
            .set_column_compression(path, compression);
    }
    Ok(properties)
}

/// Never larger for these values than their plain encoding under the codec.
fn best_storage(column: &RecordBatch, codec: Codec) -> Result<(Encoding, Compression)> {
    let compression = codec.compression;
    let delta = match column.column(0).data_type() {
        DataType::Utf8 | DataType::Binary => Encoding::DELTA_LENGTH_BYTE_ARRAY,
        // Parquet stores these as integers.
        DataType::Decimal128(2..=18, _) => Encoding::DELTA_BINARY_PACKED,
        other if other.is_integer() || other.is_temporal() => Encoding::DELTA_BINARY_PACKED,
        _ => return Ok((Encoding::PLAIN, compression)),
    };
    let plain_bytes = stored_bytes(column, Encoding::PLAIN, compression)?;
    let delta_bytes = stored_bytes(column, delta, compression)?;
    // Hashes and tokens hardly shrink, and Snappy takes longest over just those.
    if codec.is_optional && delta == Encoding::DELTA_LENGTH_BYTE_ARRAY {
        let bare_bytes = stored_bytes(column, delta, Compression::UNCOMPRESSED)?;
        if bare_bytes <= plain_bytes && bare_bytes * (100 - WORTHWHILE_PERCENT) <= delta_bytes * 100
        {
            return Ok((delta, Compression::UNCOMPRESSED));
        }
    }
    Ok((if delta_bytes < plain_bytes { delta } else { Encoding::PLAIN }, compression))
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
