//! Reads and builds the raw buffers of one column.

use crate::DataType;
use crate::bindings::types::Array;

/// How a type's values lie in an array.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    Bits,
    Fixed(usize),
    Text,
    Bytes,
}

impl Layout {
    pub(crate) fn of(data_type: &DataType) -> Self {
        use DataType::*;
        match data_type {
            Boolean => Layout::Bits,
            Integer(integer) => Layout::Fixed(usize::from(integer.bits / 8).next_power_of_two()),
            Year => Layout::Fixed(2),
            Float | Date => Layout::Fixed(4),
            Bit(_) | Double | Datetime(_) | Timestamp(_) | Time(_) => Layout::Fixed(8),
            Decimal(decimal) => Layout::Fixed(if decimal.precision <= 38 { 16 } else { 32 }),
            Text(_) | Enumeration(_) | Set(_) | Json => Layout::Text,
            Binary(_) | Geometry(_) | Vector(_) => Layout::Bytes,
        }
    }
}

pub struct Reader<'a> {
    pub(crate) data_type: &'a DataType,
    array: &'a Array,
    /// The values of a text column, checked once for the whole batch.
    text: std::cell::OnceCell<&'a str>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(array: &'a Array, data_type: &'a DataType) -> Self {
        Reader { data_type, array, text: Default::default() }
    }

    #[inline]
    pub(crate) fn is_null(&self, row: usize) -> bool {
        !self.array.validity.is_empty() && !bit(&self.array.validity, row)
    }

    #[inline]
    pub(crate) fn bit(&self, row: usize) -> bool {
        bit(&self.array.values, row)
    }

    #[inline]
    pub(crate) fn fixed<const N: usize>(&self, row: usize) -> [u8; N] {
        self.array.values.as_chunks().0[row]
    }

    #[inline]
    pub(crate) fn bytes(&self, row: usize) -> &'a [u8] {
        &self.array.values[self.range(row)]
    }

    #[inline]
    pub(crate) fn text(&self, row: usize) -> &'a str {
        let values = || str::from_utf8(&self.array.values).expect("the host sends UTF-8");
        &self.text.get_or_init(values)[self.range(row)]
    }

    #[inline]
    fn range(&self, row: usize) -> std::ops::Range<usize> {
        self.array.offsets[row] as usize..self.array.offsets[row + 1] as usize
    }
}

pub struct Builder<'a> {
    pub(crate) data_type: &'a DataType,
    pub(crate) layout: Layout,
    pub(crate) rows: usize,
    array: Array,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(data_type: &'a DataType, capacity: usize) -> Self {
        let layout = Layout::of(data_type);
        let mut array = Array { validity: Vec::new(), offsets: Vec::new(), values: Vec::new() };
        match layout {
            Layout::Bits => {}
            Layout::Fixed(width) => array.values.reserve(capacity * width),
            Layout::Text | Layout::Bytes => {
                array.values.reserve(capacity * 32);
                array.offsets.reserve(capacity + 1);
                array.offsets.push(0);
            }
        }
        Builder { data_type, layout, rows: 0, array }
    }

    pub(crate) fn push_null(&mut self) {
        self.array.validity.resize(self.rows / 8 + 1, 0xFF);
        self.array.validity[self.rows / 8] &= !(1 << (self.rows % 8));
        match self.layout {
            Layout::Bits => self.push_bit(false),
            Layout::Fixed(width) => self.push_fixed(&[0; 32][..width]),
            Layout::Text | Layout::Bytes => self.push_bytes(&[]),
        }
    }

    #[inline]
    pub(crate) fn push_bit(&mut self, value: bool) {
        self.array.values.resize(self.rows / 8 + 1, 0);
        self.array.values[self.rows / 8] |= u8::from(value) << (self.rows % 8);
        self.rows += 1;
    }

    #[inline]
    pub(crate) fn push_fixed(&mut self, value: &[u8]) {
        self.array.values.extend_from_slice(value);
        self.rows += 1;
    }

    #[inline]
    pub(crate) fn push_bytes(&mut self, value: &[u8]) {
        append(&mut self.array.values, value);
        self.array.offsets.push(self.array.values.len() as u32);
        self.rows += 1;
    }

    /// Takes all `rows` of a column of its own type. It must be empty.
    pub(crate) fn copy(&mut self, from: &Reader, rows: usize) {
        assert!(self.rows == 0, "`copy` needs a column without values");
        assert!(from.data_type == self.data_type, "{} is not {}", from.data_type, self.data_type);
        (self.array, self.rows) = (from.array.clone(), rows);
    }

    pub(crate) fn finish(mut self) -> Array {
        if !self.array.validity.is_empty() {
            self.array.validity.resize(self.rows.div_ceil(8), 0xFF);
        }
        self.array
    }
}

/// In WebAssembly, a copy of any length but a fixed one is a call out of the guest. So a short value
/// is copied as two pieces of a fixed length, which overlap.
#[inline]
fn append(values: &mut Vec<u8>, value: &[u8]) {
    #[inline(always)]
    fn in_two<const N: usize>(values: &mut Vec<u8>, value: &[u8]) {
        let end = values.len() + value.len();
        values.extend_from_slice(&value[..N]);
        values.truncate(end - N);
        values.extend_from_slice(&value[value.len() - N..]);
    }
    match value.len() {
        _ if cfg!(not(any(target_arch = "wasm32", test))) => values.extend_from_slice(value),
        0 => {}
        1 => values.push(value[0]),
        2..4 => in_two::<2>(values, value),
        4..8 => in_two::<4>(values, value),
        8..16 => in_two::<8>(values, value),
        16..32 => in_two::<16>(values, value),
        32..=64 => in_two::<32>(values, value),
        _ => values.extend_from_slice(value),
    }
}

#[inline]
fn bit(bits: &[u8], index: usize) -> bool {
    bits[index / 8] >> (index % 8) & 1 == 1
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_of_any_length_is_appended_whole() {
        let bytes = Vec::from_iter(1..=80);
        for length in 0..bytes.len() {
            let mut values = vec![0];
            super::append(&mut values, &bytes[..length]);
            assert_eq!(values, [&[0], &bytes[..length]].concat());
        }
    }
}
