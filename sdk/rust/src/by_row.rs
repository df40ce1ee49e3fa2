//! Components that work on one row at a time.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::{
    Any, Batch, DataType, Declared, Destination, Field, Function, FunctionPlan, Input, Output,
    Result, Router, RouterPlan, Row, Rows, TablePlan, Transform, TransformPlan,
};

/// Export it as `ByRow<Self>`.
///
/// ```
/// use millrace_guest::{ByRow, NoConfig, Result, RowTransform};
///
/// millrace_guest::row! {
///     struct Person { email: String }
///     struct Added { domain: String }
/// }
///
/// struct Domain;
///
/// impl RowTransform for Domain {
///     type Config = NoConfig;
///     type Input = Person;
///     type Output = Added;
///
///     fn new(_: NoConfig) -> Result<Self> {
///         Ok(Domain)
///     }
///
///     fn apply(&self, person: Person) -> Result<Added> {
///         let (_, domain) = person.email.split_once('@').ok_or("it has no @")?;
///         Ok(Added { domain: domain.into() })
///     }
/// }
///
/// millrace_guest::export_transform!(ByRow<Domain>);
/// ```
pub trait RowTransform: Sized + 'static {
    /// The rule's `config`.
    type Config: DeserializeOwned + JsonSchema;
    /// The columns that it reads.
    type Input: Row;
    /// The columns that it writes, each in place of its namesake or else at the end. All others
    /// pass through. An `Option` of a row filters, and a `Vec` of rows expands.
    type Output: Outputs;

    fn new(config: Self::Config) -> Result<Self>;

    /// Removes or renames columns of the output, or changes its key.
    fn arrange(&self, _plan: &mut TransformPlan) -> Result<()> {
        Ok(())
    }

    /// An error rejects the row.
    fn apply(&self, row: Self::Input) -> Result<Self::Output>;
}

/// Export it as `ByRow<Self>`.
pub trait RowRouter: Sized + 'static {
    /// The rule's `config`.
    type Config: DeserializeOwned + JsonSchema;
    /// The columns that it reads.
    type Input: Row;

    fn new(config: Self::Config) -> Result<Self>;

    /// Every table that a row may go to, as `database.table`.
    fn tables(&self) -> Vec<&str>;

    /// One of the tables. An error rejects the row.
    fn route(&self, row: Self::Input) -> Result<&str>;
}

/// Export it as `ByRow<Self>`.
pub trait RowFunction: Sized + 'static {
    /// The function's `config`.
    type Config: DeserializeOwned + JsonSchema;
    /// A field for each argument, in their order.
    type Arguments: Row;
    type Output: Field;

    fn new(config: Self::Config) -> Result<Self>;

    fn returns(&self) -> DataType {
        Self::Output::data_type()
    }

    /// An error rejects the row.
    fn call(&self, arguments: Self::Arguments) -> Result<Self::Output>;
}

/// What one input row gives: a [`Row`], or an `Option` or `Vec` of one.
pub trait Outputs {
    #[doc(hidden)]
    type Row: Row;
    #[doc(hidden)]
    const IS_ONE: bool;

    #[doc(hidden)]
    fn rows(&self) -> &[Self::Row];
}

impl<R: Row> Outputs for R {
    type Row = R;
    const IS_ONE: bool = true;

    fn rows(&self) -> &[R] {
        std::slice::from_ref(self)
    }
}

impl<R: Row> Outputs for Option<R> {
    type Row = R;
    const IS_ONE: bool = false;

    fn rows(&self) -> &[R] {
        self.as_slice()
    }
}

impl<R: Row> Outputs for Vec<R> {
    type Row = R;
    const IS_ONE: bool = false;

    fn rows(&self) -> &[R] {
        self
    }
}

/// Runs a [`RowTransform`], [`RowRouter`] or [`RowFunction`] on batches.
pub struct ByRow<T> {
    inner: T,
    inputs: Vec<Input<Any>>,
    outputs: Vec<Output<Any>>,
    /// In the order of their names.
    destinations: Vec<(String, Destination)>,
}

impl<T> ByRow<T> {
    fn reading<R: Row>(inner: T, plan: &mut TablePlan) -> Result<Self> {
        let inputs = R::fields().into_iter().map(|field| {
            field.check_holds(plan.column(field.name)?)?;
            plan.read(field.name)
        });
        Ok(ByRow {
            inner,
            inputs: inputs.collect::<Result<_>>()?,
            outputs: Vec::new(),
            destinations: Vec::new(),
        })
    }

    #[inline]
    fn row<R: Row>(&self, batch: &Batch, row: usize) -> Result<R> {
        R::read(batch, &self.inputs, row)
            .ok_or_else(|| "it has a value that its column's type lacks".into())
    }
}

impl<T: RowTransform> Transform for ByRow<T> {
    type Config = T::Config;

    fn plan(config: T::Config, plan: &mut TransformPlan) -> Result<Self> {
        let mut adapter = Self::reading::<T::Input>(T::new(config)?, plan)?;
        for field in <T::Output as Outputs>::Row::fields() {
            adapter.outputs.push(plan.write(field.column()?)?);
        }
        if !T::Output::IS_ONE {
            plan.change_row_count();
        }
        adapter.inner.arrange(plan)?;
        Ok(adapter)
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        for index in 0..batch.rows() {
            match self.row(batch, index).and_then(|row| self.inner.apply(row)) {
                Ok(outputs) => outputs.rows().iter().for_each(|row| {
                    if !T::Output::IS_ONE {
                        rows.add_row(index);
                    }
                    row.write(rows, &self.outputs);
                }),
                Err(error) => {
                    rows.reject(index, error);
                    self.outputs
                        .iter()
                        .filter(|_| T::Output::IS_ONE)
                        .for_each(|column| rows.push(*column, None));
                }
            }
        }
        Ok(())
    }
}

impl<T: RowRouter> Router for ByRow<T> {
    type Config = T::Config;

    fn plan(config: T::Config, plan: &mut RouterPlan) -> Result<Self> {
        let mut adapter = Self::reading::<T::Input>(T::new(config)?, plan)?;
        for table in adapter.inner.tables() {
            adapter.destinations.push((table.into(), plan.destination(table)?));
        }
        adapter.destinations.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(adapter)
    }

    fn route(&self, batch: &Batch, row: usize) -> Result<Destination> {
        let table = self.inner.route(self.row(batch, row)?)?;
        let found = self.destinations.binary_search_by(|(name, _)| name.as_str().cmp(table));
        Ok(self.destinations[found.map_err(|_| format!("`{table}` is not among its tables"))?].1)
    }
}

impl<T: RowFunction> Function for ByRow<T> {
    type Config = T::Config;

    fn plan(config: T::Config, plan: &mut FunctionPlan) -> Result<Self> {
        let (inner, fields) = (T::new(config)?, T::Arguments::fields());
        plan.takes(fields.len())?;
        let inputs = fields.iter().enumerate().map(|(index, field)| {
            field.check_holds(&plan.arguments()[index])?;
            plan.argument(index)
        });
        let inputs = inputs.collect::<Result<_>>()?;
        let result = Declared::new::<T::Output>("result", std::any::type_name::<T::Output>())
            .written_as(inner.returns());
        let outputs = vec![plan.returns(result.column()?.data_type)?];
        Ok(ByRow { inner, inputs, outputs, destinations: Vec::new() })
    }

    fn apply(&self, arguments: &Batch, rows: &mut Rows) -> Result<()> {
        for index in 0..arguments.rows() {
            let result = self.row(arguments, index).and_then(|row| self.inner.call(row));
            rows.push(self.outputs[0], result.as_ref().ok().and_then(Field::to_value));
            if let Err(error) = result {
                rows.reject(index, error);
            }
        }
        Ok(())
    }
}
