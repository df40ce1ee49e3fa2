//! Components that change a table's columns and rows.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::bindings::transform::exports::millrace::guest::transformer::{
    self as wit, OutputColumn,
};
use crate::bindings::{schema_of, start, types};
use crate::plan::{check_kind, find};
use crate::{Batch, Column, DataType, Kind, Output, Result, Rows, Schema, TableId, TablePlan};

pub trait Transform: Sized + 'static {
    /// The rule's `config`.
    type Config: DeserializeOwned + JsonSchema;

    /// Says what it reads and writes of one table. An error refuses the job before it starts.
    fn plan(config: Self::Config, plan: &mut TransformPlan) -> Result<Self>;

    /// Fills the written columns for one batch. Each row's output must depend on that row alone.
    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()>;
}

/// A transform's output. At first it is the input: every column passed through, with the same key.
pub struct TransformPlan {
    table: TablePlan,
    /// Each with its [`Output`] handle's number, if it is written.
    columns: Vec<(OutputColumn, Option<usize>)>,
    key: Vec<String>,
    written: Vec<DataType>,
    one_to_one: bool,
}

impl TransformPlan {
    /// Computes a column, in place of the one with its name or else at the end.
    pub fn write<K: Kind>(&mut self, column: Column) -> Result<Output<K>> {
        check_kind::<K>(&column)?;
        let (slot, position) = (self.written.len(), self.position(&column.name).ok());
        self.written.push(column.data_type.clone());
        let computed = (OutputColumn::Computed(column), Some(slot));
        match position.map(|position| &mut self.columns[position]) {
            Some((earlier, Some(_))) => {
                return Err(format!("column `{}` is written twice", name(earlier)).into());
            }
            Some(passed) => *passed = computed,
            None => self.columns.push(computed),
        }
        Ok(Output(slot, PhantomData))
    }

    /// Leaves a column out of the output. It can still be read.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.columns.remove(self.position(name)?);
        Ok(())
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let position = self.position(from)?;
        let (OutputColumn::Passed(wit::Passed { name, .. })
        | OutputColumn::Computed(Column { name, .. })) = &mut self.columns[position].0;
        if let Some(part) = self.key.iter_mut().find(|part| *part == name) {
            *part = to.into();
        }
        *name = to.into();
        Ok(())
    }

    /// The names of the output's key columns, to be changed at will. Empty for no key.
    pub fn key(&mut self) -> &mut Vec<String> {
        &mut self.key
    }

    /// Lets an input row give any number of output rows, each through [`Rows::add_row`].
    pub fn change_row_count(&mut self) {
        self.one_to_one = false;
    }

    fn position(&self, wanted: &str) -> Result<usize> {
        find(self.columns.iter().map(|(column, _)| name(column)), wanted)
    }
}

fn name(column: &OutputColumn) -> &str {
    let (OutputColumn::Passed(wit::Passed { name, .. })
    | OutputColumn::Computed(Column { name, .. })) = column;
    name
}

impl Deref for TransformPlan {
    type Target = TablePlan;

    fn deref(&self) -> &TablePlan {
        &self.table
    }
}

impl DerefMut for TransformPlan {
    fn deref_mut(&mut self) -> &mut TablePlan {
        &mut self.table
    }
}

/// A [`Transform`] behind the WIT interface.
pub struct OpenTransform<T> {
    transform: T,
    pub(crate) plan: wit::TransformPlan,
    read: Vec<DataType>,
    written: Vec<DataType>,
    /// The handle of each computed column, in the output's order.
    order: Vec<usize>,
}

impl<T: Transform> OpenTransform<T> {
    pub fn new(config: &str, table: TableId, input: Schema) -> Result<Self, String> {
        let config = start(config)?;
        let passed = input.columns.iter().zip(0..).map(|(column, input)| {
            (OutputColumn::Passed(wit::Passed { input, name: column.name.clone() }), None)
        });
        let columns = passed.collect();
        let key =
            input.key.iter().map(|&index| input.columns[index as usize].name.clone()).collect();
        let table = TablePlan::new(table, input);
        let mut plan = TransformPlan { table, columns, key, written: Vec::new(), one_to_one: true };
        let transform = T::plan(config, &mut plan).map_err(|error| error.to_string())?;

        let key = plan.key.iter().map(|name| plan.position(name).map(|position| position as u32));
        let key = key.collect::<Result<_>>().map_err(|error| format!("in its key, {error}"))?;
        let read = plan.read_types();
        let order = plan.columns.iter().filter_map(|(_, slot)| *slot).collect();
        let TransformPlan { table, columns, written, one_to_one, .. } = plan;
        let columns = columns.into_iter().map(|(column, _)| column).collect();
        let plan = wit::TransformPlan { reads: table.reads, columns, key, one_to_one };
        Ok(OpenTransform { transform, plan, read, written, order })
    }
}

impl<T: Transform> wit::Guest for OpenTransform<T> {
    type TableTransform = Self;

    fn config_schema() -> String {
        schema_of::<T::Config>()
    }

    fn plan(config: String, table: TableId, input: Schema) -> Result<wit::TransformPlan, String> {
        Ok(Self::new(&config, table, input)?.plan)
    }
}

impl<T: Transform> wit::GuestTableTransform for OpenTransform<T> {
    fn open(config: String, table: TableId, input: Schema) -> Result<wit::TableTransform, String> {
        Self::new(&config, table, input).map(wit::TableTransform::new)
    }

    fn apply(&self, input: types::Batch) -> Result<wit::Output, String> {
        let batch = Batch::new(&input, &self.read);
        let mut rows = Rows::new(&self.written, batch.rows(), self.plan.one_to_one);
        self.transform.apply(&batch, &mut rows).map_err(|error| error.to_string())?;
        let mut output = rows.finish();
        let mut arrays: Vec<_> = output.columns.into_iter().map(Some).collect();
        output.columns = self.order.iter().filter_map(|&slot| arrays[slot].take()).collect();
        Ok(output)
    }
}
