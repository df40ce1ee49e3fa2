//! Hashes of rows, which are the same for a row in Arrow form and for a sink's texts of it.

use arrow_array::ArrayRef;
use millrace_model::{Cells, Column, Value, parse_value};
use xxhash_rust::xxh3::xxh3_128;

use crate::runtime::spill::Cell;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Digest {
    /// Of the columns that tell the row from others.
    pub(super) identity: u128,
    /// Of all columns that are compared.
    pub(super) values: u128,
}

/// One target's.
pub(super) struct Digester {
    /// The indices of the compared columns, with those of the identity first.
    order: Vec<usize>,
    identity_columns: usize,
    bytes: Vec<u8>,
}

impl Digester {
    /// `varies` says for each column whether it is left out, unless it is in the `identity`.
    pub(super) fn new(identity: &[usize], varies: &[bool]) -> Self {
        let others =
            (0..varies.len()).filter(|column| !varies[*column] && !identity.contains(column));
        let order = identity.iter().copied().chain(others).collect();
        Digester { order, identity_columns: identity.len(), bytes: Vec::new() }
    }

    pub(super) fn of_arrays(
        &mut self,
        arrays: &[ArrayRef],
        columns: &[Column],
        rows: usize,
    ) -> Vec<Digest> {
        let cells = arrays.iter().zip(columns);
        let cells =
            Vec::from_iter(cells.map(|(array, column)| Cells::new(array, &column.data_type)));
        (0..rows).map(|row| self.digest(|column| Ok(cells[column].get(row)))).collect()
    }

    pub(super) fn of_texts(&mut self, texts: &[Cell], columns: &[Column]) -> Digest {
        self.digest(|column| match &texts[column] {
            Some(text) => parse_value(&columns[column].data_type, text).ok_or(&text[..]),
            None => Ok(Value::Null),
        })
    }

    /// A column has a value, or else a text that is no value of its type.
    #[inline]
    fn digest<'a>(&mut self, value_of: impl Fn(usize) -> Result<Value<'a>, &'a [u8]>) -> Digest {
        self.bytes.clear();
        let mut identity_end = 0;
        for (place, &column) in self.order.iter().enumerate() {
            write_value(&mut self.bytes, value_of(column));
            if place < self.identity_columns {
                identity_end = self.bytes.len();
            }
        }
        Digest { identity: xxh3_128(&self.bytes[..identity_end]), values: xxh3_128(&self.bytes) }
    }
}

/// Within one column, the bytes are equal only for equal values, and tell where they end.
#[inline(always)]
fn write_value(out: &mut Vec<u8>, value: Result<Value, &[u8]>) {
    #[derive(Clone, Copy)]
    enum Tag {
        Null,
        Number,
        Negative,
        Bytes,
        Foreign,
    }
    let (tag, word, rest): (_, u64, &[u8]) = match value {
        Ok(Value::Null) => (Tag::Null, 0, &[]),
        Ok(Value::Int(number @ ..0)) => (Tag::Negative, number as u64, &[]),
        Ok(
            Value::Int(number)
            | Value::DateTime { packed: number, .. }
            | Value::Time { micros: number, .. },
        ) => (Tag::Number, number as u64, &[]),
        Ok(Value::UInt(number)) => (Tag::Number, number, &[]),
        Ok(Value::Date(date)) => (Tag::Number, date as u64, &[]),
        Ok(Value::Float(float)) => (Tag::Number, float.to_bits(), &[]),
        Ok(Value::Decimal { unscaled, .. }) => (Tag::Number, 0, &unscaled.to_le_bytes()),
        Ok(Value::Text(text)) => (Tag::Bytes, text.len() as u64, text.as_bytes()),
        Ok(Value::Bytes(bytes)) => (Tag::Bytes, bytes.len() as u64, bytes),
        Err(text) => (Tag::Foreign, text.len() as u64, text),
    };
    out.push(tag as u8);
    out.extend_from_slice(&word.to_le_bytes());
    if !rest.is_empty() {
        out.extend_from_slice(rest);
    }
}

#[cfg(test)]
mod tests {
    use millrace_model::LogicalType::{self, *};
    use millrace_model::parse_column;

    use super::*;

    fn digests(types: &[LogicalType], texts: &[Option<&str>]) -> (Option<Digest>, Digest) {
        let columns = Vec::from_iter(types.iter().map(|kind| Column::new("c", kind.clone(), true)));
        let mut digester = Digester::new(&[0], &vec![false; types.len()]);
        let arrays = types
            .iter()
            .zip(texts)
            .map(|(kind, text)| parse_column(kind, &[text.map(str::as_bytes)]));
        let arrays = arrays.collect::<Option<Vec<_>>>();
        let cells = Vec::from_iter(texts.iter().map(|text| text.map(Vec::from)));
        (
            arrays.map(|arrays| digester.of_arrays(&arrays, &columns, 1)[0]),
            digester.of_texts(&cells, &columns),
        )
    }

    #[test]
    fn just_the_spellings_of_one_value_have_its_digest() {
        let cases: [(LogicalType, &[&[&str]]); 9] = [
            (Int { bits: 64, signed: true }, &[&["0"], &["-1"], &["9223372036854775807"], &["x"]]),
            (Int { bits: 64, signed: false }, &[&["1"], &["18446744073709551615"], &["-1"]]),
            (Double, &[&["1.5", "1.5e0", "15e-1"], &["0"], &["-0"], &["1.5000000000000002"]]),
            (
                Decimal { precision: 65, scale: 2 },
                &[&["1.5", "1.50", "01.500"], &["-1.5"], &["1.501"], &["0"]],
            ),
            (Date, &[&["2024-02-29"], &["0000-00-00"], &["2024-02-28"]]),
            (
                DateTime { precision: 3 },
                &[
                    &["2024-02-29 01:02:03.4", "2024-02-29 01:02:03.400"],
                    &["2024-02-29 01:02:03.4001"],
                ],
            ),
            (Timestamp { precision: 0 }, &[&["1970-01-01 00:00:01"], &["0000-00-00 00:00:00"]]),
            (Time { precision: 6 }, &[&["-01:00:00", "-01:00:00.000000"], &["01:00:00"]]),
            (LogicalType::long_text(), &[&[""], &["NULL"], &["a"], &["A"], &["a "]]),
        ];
        for (kind, values) in cases {
            let types = [kind];
            let mut seen = vec![digests(&types, &[None]).1];
            for spellings in values {
                let (of_array, digest) = digests(&types, &[Some(spellings[0])]);
                assert!(of_array.is_none_or(|of_array| of_array == digest), "{spellings:?}");
                assert!(
                    spellings.iter().all(|text| digests(&types, &[Some(text)]).1 == digest),
                    "{spellings:?}"
                );
                assert!(seen.iter().all(|other| other.values != digest.values), "{spellings:?}");
                seen.push(digest);
            }
        }
    }

    #[test]
    fn a_value_that_moves_to_its_neighbour_changes_the_digest_but_not_the_identity() {
        let types = [(); 3].map(|()| LogicalType::long_text());
        let [first, second] =
            [["k", "ab", "c"], ["k", "a", "bc"]].map(|row| digests(&types, &row.map(Some)).1);
        assert_eq!(first.identity, second.identity);
        assert_ne!(first.values, second.values);
    }
}
