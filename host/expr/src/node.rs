//! An expression whose names are resolved, and whose types are known.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int64Array, NullArray, StringArray};

use crate::kernel::Kernel;
use crate::{Spot, Type, Variance};

pub(crate) struct Node {
    pub(crate) data_type: Type,
    pub(crate) at: Spot,
    pub(crate) kind: Kind,
    pub(crate) arguments: Vec<Node>,
    /// Known never to be NULL.
    pub(crate) is_required: bool,
    /// A constant as it was typed, rather than one that was computed.
    pub(crate) is_literal: bool,
    /// That of the node itself or of any below it.
    pub(crate) variance: Variance,
}

pub(crate) enum Kind {
    /// An array of one value.
    Constant(ArrayRef),
    Input(usize),
    /// A computed column, as the filter sees it.
    Output(usize),
    EventType,
    EventTime,
    Kernel(Kernel),
    /// Each of these four evaluates an argument only for the rows that those before it leave open.
    And,
    Or,
    Coalesce,
    /// Conditions and their results in turn, and then the last result.
    Case,
    /// Evaluates its first argument, which is the [`Kind::Operand`] inside its second.
    Let,
    Operand,
    /// An index into the program's calls.
    User(usize),
}

impl Node {
    pub(crate) fn new(kind: Kind, data_type: Type, at: Spot, arguments: Vec<Node>) -> Self {
        let variance = arguments.iter().map(|argument| argument.variance).max().unwrap_or_default();
        Node { data_type, at, kind, arguments, is_required: false, is_literal: false, variance }
    }

    pub(crate) fn constant(value: ArrayRef, data_type: Type, at: Spot) -> Self {
        Node {
            is_required: value.logical_null_count() == 0,
            ..Node::new(Kind::Constant(value), data_type, at, Vec::new())
        }
    }

    pub(crate) fn null(at: Spot) -> Self {
        Node::constant(Arc::new(NullArray::new(1)), Type::Null, at)
    }

    pub(crate) fn text(text: &str, at: Spot) -> Self {
        Node {
            is_literal: true,
            ..Node::constant(Arc::new(StringArray::from(vec![text])), Type::Text, at)
        }
    }

    pub(crate) fn integer(value: i64, at: Spot) -> Self {
        let data_type = if i32::try_from(value).is_ok() { Type::INT } else { Type::BIGINT };
        Node {
            is_literal: true,
            ..Node::constant(Arc::new(Int64Array::from(vec![value])), data_type, at)
        }
    }

    pub(crate) fn as_constant(&self) -> Option<&ArrayRef> {
        if let Kind::Constant(value) = &self.kind { Some(value) } else { None }
    }

    pub(crate) fn as_text(&self) -> Option<&str> {
        self.as_constant()?.as_string_opt::<i32>()?.iter().next()?
    }

    pub(crate) fn as_integer(&self) -> Option<i64> {
        self.as_constant()
            .filter(|_| matches!(self.data_type, Type::Int(_)))?
            .as_primitive::<Int64Type>()
            .iter()
            .next()?
    }

    pub(crate) fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Kind)) {
        visit(&self.kind);
        self.arguments.iter().for_each(|argument| argument.visit(visit));
    }
}
