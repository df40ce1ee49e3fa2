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
        self.push_fixed(value);
        self.array.offsets.push(self.array.values.len() as u32);
    }

    pub(crate) fn finish(mut self) -> Array {
        if !self.array.validity.is_empty() {
            self.array.validity.resize(self.rows.div_ceil(8), 0xFF);
        }
        self.array
    }
}

#[inline]
fn bit(bits: &[u8], index: usize) -> bool {
    bits[index / 8] >> (index % 8) & 1 == 1
}
