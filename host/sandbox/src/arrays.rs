//! Arrow arrays as the raw buffers that cross into a guest, and back.

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::DataType;
use millrace_model::Column;

use crate::bindings::types as wit;
use crate::values;

pub(crate) fn batch_to_guest(columns: &[ArrayRef], rows: usize) -> wit::Batch {
    wit::Batch { rows: rows as u32, columns: columns.iter().map(to_guest).collect() }
}

fn to_guest(array: &ArrayRef) -> wit::Array {
    let (data, rows) = (array.to_data(), array.len());
    let bits = |buffer: Buffer| buffer[..rows.div_ceil(8)].to_vec();
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let validity = nulls.map(|nulls| bits(nulls.inner().sliced())).unwrap_or_default();
    let (offsets, values) = match data.data_type().primitive_width() {
        Some(width) => {
            (Vec::new(), data.buffers()[0][data.offset() * width..][..rows * width].to_vec())
        }
        None if *data.data_type() == DataType::Boolean => {
            (Vec::new(), bits(data.buffers()[0].bit_slice(data.offset(), rows)))
        }
        None => {
            let offsets = &data.buffer::<i32>(0)[..=rows];
            let values = data.buffers()[1][offsets[0] as usize..offsets[rows] as usize].to_vec();
            (offsets.iter().map(|offset| (offset - offsets[0]) as u32).collect(), values)
        }
    };
    wit::Array { validity, offsets, values }
}

/// An array of `rows` valid values of `column`, or what is wrong with it.
pub(crate) fn from_guest(
    array: wit::Array,
    column: &Column,
    rows: usize,
) -> Result<ArrayRef, String> {
    let array = assemble(array, column.data_type.decoded().arrow(), rows).and_then(|array| {
        values::check(&array, column)?;
        Ok(array)
    });
    array.map_err(|problem| format!("column `{}` {problem}", column.name))
}

fn assemble(array: wit::Array, data_type: DataType, rows: usize) -> Result<ArrayRef, String> {
    let wit::Array { validity, offsets, values } = array;
    let expect = |what: &str, actual: usize, expected: usize| match actual == expected {
        true => Ok(()),
        false => Err(format!("has {actual} {what} for {rows} rows, not {expected}")),
    };
    if !validity.is_empty() {
        expect("bytes of validity", validity.len(), rows.div_ceil(8))?;
    }
    let buffers = if matches!(data_type, DataType::Utf8 | DataType::Binary) {
        expect("offsets", offsets.len(), rows + 1)?;
        vec![Buffer::from_vec(offsets), Buffer::from_vec(values)]
    } else {
        expect("offsets", offsets.len(), 0)?;
        let bytes = data_type.primitive_width().map_or(rows.div_ceil(8), |width| rows * width);
        expect("bytes of values", values.len(), bytes)?;
        vec![Buffer::from_vec(values)]
    };
    // `build` checks that offsets rise and stay in bounds, and that text is UTF-8.
    let data = ArrayData::builder(data_type)
        .len(rows)
        .null_bit_buffer((!validity.is_empty()).then(|| Buffer::from_vec(validity)))
        .buffers(buffers)
        .align_buffers(true)
        .build();
    data.map(make_array).map_err(|error| format!("has bad buffers ({error})"))
}
