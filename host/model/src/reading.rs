//! What a snapshot may leave out of a table, because the job would drop it anyway.

use arrow_buffer::i256;

#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Columns that may be NULL in every row.
    pub unused: Vec<usize>,
    /// Rows that fail it may be left out.
    pub condition: Option<Condition>,
    /// Rows after this key, in the source's own notation, must be left out.
    pub through: Option<Vec<String>>,
}

/// Is true or false, never unknown: a comparison with NULL is false. Numbers are columns' indices.
#[derive(Clone, Debug)]
pub enum Condition {
    Compare(usize, Comparison, Literal),
    OneOf(usize, Vec<Literal>),
    IsNull(usize),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    Less,
    AtMost,
    AtLeast,
    Greater,
}

#[derive(Clone)]
pub enum Literal {
    /// Unscaled, with its scale.
    Number(i256, u8),
    /// Compares byte by byte in UTF-8, whatever the column's collation.
    Text(String),
}

/// Shows no value, which may come from a variable.
impl std::fmt::Debug for Literal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Literal")
    }
}

impl Reading {
    /// The reading that serves both.
    pub fn or(mut self, other: Reading) -> Reading {
        self.unused.retain(|column| other.unused.contains(column));
        let condition =
            self.condition.zip(other.condition).map(|(a, b)| Condition::Any(vec![a, b]));
        Reading { unused: self.unused, condition, through: None }
    }
}
