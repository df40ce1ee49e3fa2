//! Runs a component natively, for unit tests. Values are text, as [`Value::parse`] reads it, and
//! `NULL` is NULL. A rejected row is an error.

use crate::bindings::function::exports::millrace::guest::scalar::GuestCall;
use crate::bindings::router::exports::millrace::guest::routing::GuestTableRouter;
use crate::bindings::transform::exports::millrace::guest::transformer::{
    GuestTableTransform, OutputColumn,
};
use crate::bindings::types::{self, Array, Rejection};
use crate::buffers::{Builder, Reader};
use crate::{
    Any, Column, DataType, Function, Kind, OpenFunction, OpenRouter, OpenTransform, Result, Router,
    Schema, TableId, Transform, Value,
};

const NULL: &str = "NULL";

/// The input of a test: the table `test.sample`, without a key.
pub struct Sample {
    columns: Vec<Column>,
    arrays: Vec<Array>,
    rows: usize,
}

impl Sample {
    /// Each column is a name and a type, such as `id BIGINT`. It may be NULL if one of its values is.
    pub fn new<const N: usize>(columns: [&str; N], rows: &[[&str; N]]) -> Result<Self> {
        let mut sample = Sample { columns: Vec::new(), arrays: Vec::new(), rows: rows.len() };
        for (index, column) in columns.iter().enumerate() {
            let (name, data_type) =
                column.split_once(' ').ok_or_else(|| format!("`{column}` has no type"))?;
            let data_type: DataType = data_type.parse()?;
            let mut builder = Builder::new(&data_type, rows.len());
            for text in rows.iter().map(|row| row[index]) {
                match Value::parse(&data_type, text) {
                    _ if text == NULL => builder.push_null(),
                    Some(value) => Any::push(&mut builder, value),
                    None => return Err(format!("`{text}` is no {data_type}").into()),
                }
            }
            let array = builder.finish();
            sample.columns.push(Column {
                nullable: !array.validity.is_empty(),
                ..Column::new(name, data_type)
            });
            sample.arrays.push(array);
        }
        Ok(sample)
    }

    /// The output's rows, with the columns that pass through. `config` is JSON, here and below.
    pub fn transform<T: Transform>(&self, config: &str) -> Result<Vec<Vec<String>>> {
        let transform = OpenTransform::<T>::new(config, table(), self.schema())?;
        let output = transform.apply(self.batch(transform.plan.reads.iter().copied()))?;
        accepted(&output.rejected)?;
        let parents = output.parents.unwrap_or_else(|| (0..self.rows as u32).collect());
        let rows = parents.iter().enumerate().map(|(row, &parent)| {
            let mut computed = output.columns.iter();
            let cells = transform.plan.columns.iter().filter_map(|column| match column {
                OutputColumn::Passed(passed) => Some(text(
                    &self.arrays[passed.input as usize],
                    &self.columns[passed.input as usize].data_type,
                    parent as usize,
                )),
                OutputColumn::Computed(column) => {
                    Some(text(computed.next()?, &column.data_type, row))
                }
            });
            cells.collect()
        });
        Ok(rows.collect())
    }

    /// Each row's table, as `database.table`.
    pub fn route<R: Router>(&self, config: &str) -> Result<Vec<String>> {
        let router = OpenRouter::<R>::new(config, table(), self.schema())?;
        let routes = router.route(self.batch(router.plan.reads.iter().copied()))?;
        accepted(&routes.rejected)?;
        let tables =
            routes.destinations.iter().map(|&index| &router.plan.destinations[index as usize]);
        Ok(tables.map(|id| format!("{}.{}", id.database, id.table)).collect())
    }

    /// Each row's result, with its columns as the arguments.
    pub fn call<F: Function>(&self, config: &str) -> Result<Vec<String>> {
        let function = OpenFunction::<F>::new(config, self.columns.clone())?;
        let results = function.apply(self.batch(0..self.columns.len() as u32))?;
        accepted(&results.rejected)?;
        Ok((0..self.rows).map(|row| text(&results.values, &function.result, row)).collect())
    }

    fn schema(&self) -> Schema {
        Schema { columns: self.columns.clone(), key: Vec::new() }
    }

    fn batch(&self, reads: impl Iterator<Item = u32>) -> types::Batch {
        types::Batch {
            rows: self.rows as u32,
            columns: reads.map(|index| self.arrays[index as usize].clone()).collect(),
        }
    }
}

fn table() -> TableId {
    TableId { database: "test".into(), table: "sample".into() }
}

fn accepted(rejected: &[Rejection]) -> Result<()> {
    rejected
        .first()
        .map_or(Ok(()), |first| Err(format!("row {}: {}", first.row, first.message).into()))
}

fn text(array: &Array, data_type: &DataType, row: usize) -> String {
    let reader = Reader::new(array, data_type);
    if reader.is_null(row) { NULL.into() } else { Any::get(&reader, row).to_string() }
}
