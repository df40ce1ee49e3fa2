//! Arrow arrays as the raw buffers that cross into a guest, and back.

use arrow_array::{Array, ArrayRef, BooleanArray, make_array};
use arrow_buffer::{BooleanBufferBuilder, Buffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use arrow_select::filter::{FilterBuilder, FilterPredicate};
use millrace_model::{Column, Rejection};
use wasmtime::component::{ComponentType, Lower};

use crate::bindings::types as wit;
use crate::instance::State;
use crate::{separated, values};

/// The WIT's `batch`. It borrows, so that values are copied only once, into the guest.
#[derive(ComponentType, Lower)]
#[component(record)]
pub(crate) struct LentBatch<'a> {
    rows: u32,
    columns: Vec<LentArray<'a>>,
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub(crate) struct LentArray<'a> {
    validity: &'a [u8],
    offsets: &'a [u32],
    values: &'a [u8],
}

/// Each column's validity, offsets and values, cut to its rows.
pub(crate) struct Buffers {
    rows: usize,
    columns: Vec<[Buffer; 3]>,
}

impl Buffers {
    /// In the form that `guest` takes.
    pub(crate) fn of(columns: &[ArrayRef], rows: usize, guest: &State) -> Self {
        let buffers = columns.iter().map(|array| buffers_of(array, guest.separates_texts));
        Buffers { rows, columns: buffers.collect() }
    }

    pub(crate) fn lend(&self) -> LentBatch<'_> {
        let columns = self.columns.iter().map(|[validity, offsets, values]| LentArray {
            validity,
            offsets: offsets.typed_data(),
            values,
        });
        LentBatch { rows: self.rows as u32, columns: columns.collect() }
    }
}

fn buffers_of(array: &ArrayRef, separates_texts: bool) -> [Buffer; 3] {
    let (data, rows, none) = (array.to_data(), array.len(), || Buffer::from_vec(Vec::<u32>::new()));
    let bits = |buffer: Buffer| buffer.slice_with_length(0, rows.div_ceil(8));
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let validity = nulls.map_or_else(none, |nulls| bits(nulls.inner().sliced()));
    if separates_texts && let Some(joined) = separated::join(array) {
        return [validity, none(), Buffer::from_vec(joined)];
    }
    let first = &data.buffers()[0];
    match data.data_type().primitive_width() {
        Some(width) => {
            [validity, none(), first.slice_with_length(data.offset() * width, rows * width)]
        }
        None if *data.data_type() == DataType::Boolean => {
            [validity, none(), bits(first.bit_slice(data.offset(), rows))]
        }
        None => {
            let offsets = &data.buffer::<i32>(0)[..=rows];
            let (start, end) = (offsets[0], offsets[rows]);
            let values =
                data.buffers()[1].slice_with_length(start as usize, (end - start) as usize);
            let offsets = match start {
                0 => {
                    first.slice_with_length(data.offset() * size_of::<i32>(), size_of_val(offsets))
                }
                _ => offsets.iter().map(|offset| offset - start).collect(),
            };
            [validity, offsets, values]
        }
    }
}

/// Keeps the output rows whose input rows are not rejected. `None` if that is all of them.
/// Without `parents`, each of the `rows` input rows has one output row.
pub(crate) fn accepted(
    rejected: &[Rejection],
    rows: usize,
    parents: Option<&[u32]>,
) -> Option<FilterPredicate> {
    rejected.first()?;
    let mut inputs = BooleanBufferBuilder::new(rows);
    inputs.append_n(rows, true);
    rejected.iter().for_each(|rejection| inputs.set_bit(rejection.row, false));
    let outputs = match parents {
        Some(parents) => parents.iter().map(|&parent| inputs.get_bit(parent as usize)).collect(),
        None => inputs.finish(),
    };
    Some(FilterBuilder::new(&BooleanArray::new(outputs, None)).optimize().build())
}

/// How large an array of these rows of `array` would be.
pub(crate) fn taken_bytes(array: &ArrayRef, rows: &[u32]) -> u64 {
    let data = array.to_data();
    if !matches!(data.data_type(), DataType::Utf8 | DataType::Binary) {
        return rows.len() as u64 * data.data_type().primitive_width().unwrap_or(1) as u64;
    }
    let offsets = data.buffer::<i32>(0);
    rows.iter().map(|&row| (offsets[row as usize + 1] - offsets[row as usize]) as u64 + 4).sum()
}

/// The `accepted` ones of `rows` values, if they are valid for `column`, or else what is wrong.
pub(crate) fn from_guest(
    array: wit::Array,
    column: &Column,
    rows: usize,
    accepted: Option<&FilterPredicate>,
) -> Result<ArrayRef, String> {
    let array = assemble(array, column.data_type.decoded().arrow(), rows).and_then(|mut array| {
        if let Some(accepted) = accepted {
            array = accepted.filter(&array).map_err(|error| error.to_string())?;
        }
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

#[cfg(test)]
mod tests {
    use millrace_model::{Cells, Encoding, LogicalType, Size, parse_column};
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Whatever is accepted must print, and read back as the same value of its type.
    #[test]
    fn fuzz_accepted_output_is_valid() {
        use LogicalType::*;
        let types = [
            Boolean,
            Year,
            Date,
            Json,
            Int { bits: 24, signed: true },
            Bit { width: 9 },
            Decimal { precision: 5, scale: 2 },
            Decimal { precision: 65, scale: 30 },
            DateTime { precision: 6 },
            Timestamp { precision: 6 },
            Time { precision: 2 },
            Text { size: Size::Varying(2), encoding: Encoding::utf8() },
            Binary { size: Size::Fixed(1) },
            Set { members: vec!["1".into()], encoding: Encoding::utf8() },
            Vector { dimensions: 1 },
        ];
        let rounds = std::env::var("FUZZ_ROUNDS").map_or(50_000, |rounds| rounds.parse().unwrap());
        let (mut random, mut accepted) = (SmallRng::seed_from_u64(7), 0);
        for _ in 0..rounds {
            let column =
                Column::new("c", types.choose(&mut random).unwrap().clone(), random.random());
            let (rows, width) =
                (random.random_range(0..4), column.data_type.arrow().primitive_width());
            let has_offsets = width.is_none() && column.data_type != Boolean;
            let mut near = |length: usize| {
                if random.random_ratio(1, 10) { random.random_range(0..9) } else { length }
            };
            let lengths = [
                near(0),
                near(if has_offsets { rows + 1 } else { 0 }),
                near(width.map_or(if has_offsets { 6 } else { 1 }, |width| width * rows)),
            ];
            let mut bytes = |length| {
                Vec::from_iter((0..length).map(|_| {
                    *[0, 0, 0, 0, b'1', b',', 0x80, 0xC3, 0xFF].choose(&mut random).unwrap()
                }))
            };
            let (validity, values) = (bytes(lengths[0]), bytes(lengths[2]));
            let mut offsets =
                Vec::from_iter((0..lengths[1]).map(|_| {
                    *[0, 1, 2, 3, 4, 6, 7, 1 << 31, u32::MAX].choose(&mut random).unwrap()
                }));
            if random.random() {
                offsets.sort();
            }
            let Ok(array) =
                from_guest(wit::Array { validity, offsets, values }, &column, rows, None)
            else {
                continue;
            };
            accepted += 1;
            array.to_data().validate_full().unwrap();
            let texts = Cells::new(&array, &column.data_type).texts(rows);
            let parsed = parse_column(
                &column.data_type,
                &Vec::from_iter(texts.iter().map(Option::as_deref)),
            );
            assert!(parsed.as_ref() == Some(&array), "{} accepts {array:?}", column.data_type);
        }
        assert!(
            (rounds / 10..rounds / 2).contains(&accepted),
            "{accepted} of {rounds} are accepted"
        );
    }
}
