//! What can go wrong with an expression, and where in its text.

use millrace_model::Diagnostic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Projection,
    Filter,
}

/// A character of an expression's text. Both numbers start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub part: Part,
    pub line: u32,
    pub column: u32,
}

/// Found before any row is read.
#[derive(Debug)]
pub struct Mistake {
    pub at: Spot,
    pub error: Diagnostic,
}

/// Found in a row. It shows no value, since a transform may be there to hide them.
#[derive(Debug)]
pub enum Fault {
    Row {
        row: usize,
        at: Spot,
        problem: String,
        help: &'static str,
    },
    /// A user-defined function has failed as a whole.
    Call(Diagnostic),
}

pub(crate) type Result<T, E = Mistake> = std::result::Result<T, E>;

impl Spot {
    pub(crate) fn mistake(self, message: impl Into<String>) -> Mistake {
        Mistake { at: self, error: Diagnostic::new(message) }
    }
}

impl Mistake {
    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Mistake { error: self.error.help(help), ..self }
    }
}
