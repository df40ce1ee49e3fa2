//! Texts with a NUL between them in place of offsets, for guests that call the WIT's `separate-texts`.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use memchr::{memchr, memchr_iter};
use millrace_model::Column;

use crate::bindings::types as wit;

const SEPARATOR: u8 = 0;

/// `None` unless `array` has texts, of which none holds the separator.
pub(crate) fn join(array: &ArrayRef) -> Option<Vec<u8>> {
    let texts = array.as_string_opt::<i32>().filter(|texts| !texts.is_empty())?;
    let offsets = texts.value_offsets();
    let bytes = &texts.value_data()[offsets[0] as usize..offsets[texts.len()] as usize];
    if memchr(SEPARATOR, bytes).is_some() {
        return None;
    }
    let mut joined = Vec::with_capacity(bytes.len() + texts.len());
    for row in 0..texts.len() {
        joined.extend_from_slice(texts.value(row).as_bytes());
        joined.push(SEPARATOR);
    }
    joined.pop();
    Some(joined)
}

/// Gives separated texts their offsets. Any other number of them than `rows` gives a wrong number of offsets.
pub(crate) fn split(array: &mut wit::Array, column: &Column, rows: usize) {
    if !array.offsets.is_empty() || column.data_type.decoded().arrow() != DataType::Utf8 {
        return;
    }
    let (joined, mut start) = (std::mem::take(&mut array.values), 0);
    array.values.reserve(joined.len());
    array.offsets.push(0);
    for end in memchr_iter(SEPARATOR, &joined).take(rows).chain([joined.len()]) {
        array.values.extend_from_slice(&joined[start..end]);
        array.offsets.push(array.values.len() as u32);
        start = end + 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::StringArray;
    use millrace_model::LogicalType;

    use super::*;

    #[test]
    fn texts_are_joined_unless_one_holds_the_separator() {
        let texts = StringArray::from(vec![Some("a\0"), Some("é"), None, Some("b"), Some("")]);
        let texts: ArrayRef = Arc::new(texts);
        assert_eq!(join(&texts.slice(1, 4)).unwrap(), "é\0\0b\0".as_bytes());
        assert_eq!([join(&texts), join(&texts.slice(1, 0))], [None, None]);
    }

    #[test]
    fn a_wrong_number_of_texts_shows_in_their_offsets() {
        let offsets = |rows| {
            let mut array =
                wit::Array { validity: vec![], offsets: vec![], values: "é\0\0b\0".into() };
            split(&mut array, &Column::new("c", LogicalType::long_text(), false), rows);
            array.offsets
        };
        assert_eq!(offsets(4), [0, 2, 2, 3, 3]);
        for rows in [0, 1, 3, 5] {
            assert_ne!(offsets(rows).len(), rows + 1);
        }
    }
}
