//! Sets of rows, known by the values of some of their columns.

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use iceberg::spec::{DataFile, Datum, PrimitiveLiteral};
use xxhash_rust::xxh3::xxh3_128;

/// The keys are hashes already.
#[derive(Default)]
pub(crate) struct Unhashed(u64);

impl Hasher for Unhashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

pub(crate) type ByHash = BuildHasherDefault<Unhashed>;

#[derive(Clone, PartialEq, PartialOrd)]
enum Bound {
    Number(i128),
    Bytes(Vec<u8>),
}

/// The least and the greatest value of a column.
#[derive(Clone)]
pub(crate) struct Span(Bound, Bound);

/// Two of 2^32 keys have the same hash with a chance of 2^-65.
#[derive(Clone, Default)]
pub(crate) struct Keys {
    pub(crate) hashes: HashSet<u128, ByHash>,
    /// Of the first column, if its type has bounds.
    pub(crate) span: Option<Span>,
}

/// Calls `visit` with each row's bytes in a column.
fn each(column: &ArrayRef, mut visit: impl FnMut(usize, &[u8])) {
    let data = column.to_data();
    for row in (0..column.len()).filter(|&row| column.is_valid(row)) {
        match (column.data_type(), column.data_type().primitive_width()) {
            (_, Some(width)) => {
                visit(row, &data.buffers()[0][(data.offset() + row) * width..][..width])
            }
            (DataType::Boolean, _) => visit(row, &[column.as_boolean().value(row).into()]),
            (DataType::Utf8, _) => visit(row, column.as_string::<i32>().value(row).as_bytes()),
            _ => visit(row, column.as_binary::<i64>().value(row)),
        }
    }
}

/// One for each row. With several columns, it is of the hashes of their values.
pub(crate) fn hashes(columns: &[ArrayRef]) -> Vec<u128> {
    let mut hashes = vec![0_u128; columns.first().map_or(0, |column| column.len())];
    for (index, column) in columns.iter().enumerate() {
        each(column, |row, bytes| {
            hashes[row] = match index {
                0 => xxh3_128(bytes),
                _ => xxh3_128(
                    [hashes[row], xxh3_128(bytes), index as u128]
                        .map(u128::to_le_bytes)
                        .as_flattened(),
                ),
            }
        });
    }
    hashes
}

impl Span {
    fn of_column(column: &ArrayRef) -> Option<Self> {
        let (kind, mut span) = (column.data_type(), None::<Span>);
        if kind.is_floating() || *kind == DataType::Boolean {
            return None;
        }
        each(column, |_, bytes| {
            let bound = match (kind.is_primitive(), bytes.len()) {
                (true, 4) => {
                    bytes.try_into().ok().map(|word| Bound::Number(i32::from_ne_bytes(word).into()))
                }
                (true, 8) => {
                    bytes.try_into().ok().map(|word| Bound::Number(i64::from_ne_bytes(word).into()))
                }
                (true, _) => {
                    bytes.try_into().ok().map(|word| Bound::Number(i128::from_ne_bytes(word)))
                }
                (false, _) => Some(Bound::Bytes(bytes.into())),
            };
            span = bound.map(|value| Span(value.clone(), value).with(span.take()));
        });
        span
    }

    pub(crate) fn of_file(file: &DataFile, field: i32) -> Option<Self> {
        let bound = |datum: &Datum| match datum.literal() {
            PrimitiveLiteral::Int(number) => Some(Bound::Number((*number).into())),
            PrimitiveLiteral::Long(number) => Some(Bound::Number((*number).into())),
            PrimitiveLiteral::Int128(number) => Some(Bound::Number(*number)),
            PrimitiveLiteral::String(text) => Some(Bound::Bytes(text.clone().into())),
            PrimitiveLiteral::Binary(bytes) => Some(Bound::Bytes(bytes.clone())),
            _ => None,
        };
        // Parquet cuts long values in a row group's statistics, and the file's bounds then leave that group out.
        let is_text = |bound: &Bound| matches!(bound, Bound::Bytes(_));
        let span = Span(
            bound(file.lower_bounds().get(&field)?)?,
            bound(file.upper_bounds().get(&field)?)?,
        );
        (!is_text(&span.0) || file.split_offsets().is_some_and(|groups| groups.len() == 1))
            .then_some(span)
    }

    fn with(self, other: Option<Span>) -> Span {
        let Some(Span(least, greatest)) = other else { return self };
        Span(
            if least < self.0 { least } else { self.0 },
            if greatest > self.1 { greatest } else { self.1 },
        )
    }

    /// One that is unknown may hold anything.
    pub(crate) fn may_meet(a: Option<&Span>, b: Option<&Span>) -> bool {
        a.zip(b).is_none_or(|(a, b)| a.0 <= b.1 && b.0 <= a.1)
    }
}

impl Keys {
    /// Gives the rows' hashes.
    pub(crate) fn add(&mut self, columns: &[ArrayRef]) -> Vec<u128> {
        let hashes = hashes(columns);
        if let Some(span) = columns.first().and_then(Span::of_column) {
            self.span = Some(span.with(self.span.take()));
        }
        self.hashes.extend(&hashes);
        hashes
    }
}
