//! A quick test on one column, by which a scan may leave rows out before it makes texts of them.

use std::collections::HashSet;

use crate::{LogicalType, Value};

pub struct Sieve {
    /// Its name.
    pub column: String,
    texts: HashSet<Vec<u8>>,
    /// Those of `texts` that are integers.
    numbers: HashSet<i128>,
}

impl Sieve {
    /// Values of other types have several spellings.
    pub fn takes(data_type: &LogicalType) -> bool {
        use LogicalType::*;
        matches!(data_type, Int { .. } | Text { .. } | Binary { .. })
    }

    pub fn new(column: &str, texts: HashSet<Vec<u8>>) -> Self {
        let numbers = texts.iter().filter_map(|text| str::from_utf8(text).ok()?.parse().ok());
        Sieve { column: column.into(), numbers: numbers.collect(), texts }
    }

    /// False only for a value that is surely none of the sought ones. NULL is none of them.
    pub fn passes(&self, value: Value) -> bool {
        match value {
            Value::Null => false,
            Value::Int(number) => self.numbers.contains(&number.into()),
            Value::UInt(number) => self.numbers.contains(&number.into()),
            Value::Text(text) => self.texts.contains(text.as_bytes()),
            Value::Bytes(bytes) => self.texts.contains(bytes),
            _ => true,
        }
    }
}
