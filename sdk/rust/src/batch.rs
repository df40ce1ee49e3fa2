//! The rows that a component gets, and the rows that it gives back.

use std::marker::PhantomData;

use crate::bindings::transform::exports::millrace::guest::transformer;
use crate::bindings::types;
use crate::buffers::{Builder, Reader};
use crate::{DataType, Kind};

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<K>(pub(crate) usize, pub(crate) PhantomData<K>);

        impl<K> Clone for $name<K> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<K> Copy for $name<K> {}
    };
}

handle! {
    /// A column that the plan reads.
    Input
}

handle! {
    /// A column that the plan writes.
    Output
}

/// Input rows, by column. NULL is `None`.
pub struct Batch<'a> {
    rows: usize,
    columns: Vec<Reader<'a>>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(batch: &'a types::Batch, types: &'a [DataType]) -> Self {
        let columns =
            batch.columns.iter().zip(types).map(|(array, data_type)| Reader::new(array, data_type));
        Batch { rows: batch.rows as usize, columns: columns.collect() }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline]
    pub fn get<K: Kind>(&self, column: Input<K>, row: usize) -> Option<K::Value<'a>> {
        let reader = &self.columns[column.0];
        (!reader.is_null(row)).then(|| K::get(reader, row))
    }

    pub fn values<K: Kind>(&self, column: Input<K>) -> impl Iterator<Item = Option<K::Value<'a>>> {
        (0..self.rows).map(move |row| self.get(column, row))
    }
}

/// Output rows, built column by column or row by row.
pub struct Rows<'a> {
    columns: Vec<Builder<'a>>,
    parents: Option<Vec<u32>>,
    rejected: Vec<types::Rejection>,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(types: &'a [DataType], capacity: usize, one_to_one: bool) -> Self {
        let columns = types.iter().map(|data_type| Builder::new(data_type, capacity)).collect();
        Rows { columns, parents: (!one_to_one).then(Vec::new), rejected: Vec::new() }
    }

    /// Appends a value to a column.
    #[inline]
    pub fn push<K: Kind>(&mut self, column: Output<K>, value: Option<K::Value<'_>>) {
        let builder = &mut self.columns[column.0];
        match value {
            Some(value) => K::push(builder, value),
            None => builder.push_null(),
        }
    }

    /// Fills a written column with all values of a read one of the same type, at once. That gives each
    /// row its value, so push no others to it.
    pub fn copy<K: Kind>(&mut self, to: Output<K>, batch: &Batch, from: Input<K>) {
        self.columns[to.0].copy(&batch.columns[from.0], batch.rows);
    }

    /// Adds an output row that comes from input row `parent`; push a value to each written column
    /// for it. Needs [`TransformPlan::change_row_count`](crate::TransformPlan::change_row_count).
    pub fn add_row(&mut self, parent: usize) {
        let parents =
            self.parents.as_mut().expect("`add_row` needs `change_row_count` in the plan");
        parents.push(parent as u32);
    }

    /// Refuses an input row. In a one-to-one transform, push `None` in its place.
    pub fn reject(&mut self, row: usize, message: impl ToString) {
        self.rejected.push(types::Rejection { row: row as u32, message: message.to_string() });
    }

    pub(crate) fn finish(self) -> transformer::Output {
        let columns = self.columns.into_iter().map(Builder::finish).collect();
        transformer::Output { columns, parents: self.parents, rejected: self.rejected }
    }
}
