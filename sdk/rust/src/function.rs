//! Components that expressions call.

use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::bindings::function::exports::millrace::guest::scalar as wit;
use crate::bindings::{schema_of, start, types};
use crate::plan::check_kind;
use crate::{Batch, Column, DataType, Input, Kind, Output, Result, Rows};

pub trait Function: Sized + 'static {
    /// The function's `config`.
    type Config: DeserializeOwned + JsonSchema;

    /// Checks the arguments of one call, and says what it returns.
    fn plan(config: Self::Config, plan: &mut FunctionPlan) -> Result<Self>;

    /// Pushes one result for each row, from that row's arguments alone.
    fn apply(&self, arguments: &Batch, rows: &mut Rows) -> Result<()>;
}

pub struct FunctionPlan {
    arguments: Vec<Column>,
    result: Option<DataType>,
}

impl FunctionPlan {
    pub fn arguments(&self) -> &[Column] {
        &self.arguments
    }

    /// Fails unless the call has just this many arguments.
    pub fn takes(&self, count: usize) -> Result<()> {
        match self.arguments.len() {
            given if given == count => Ok(()),
            given => Err(format!("it is given {given} arguments, and takes {count}").into()),
        }
    }

    /// The first is 0.
    pub fn argument<K: Kind>(&self, index: usize) -> Result<Input<K>> {
        let column = self
            .arguments
            .get(index)
            .ok_or_else(|| format!("it needs at least {} arguments", index + 1))?;
        check_kind::<K>(column)
            .map_err(|error| error.to_string().replacen("column", "argument", 1))?;
        Ok(Input(index, PhantomData))
    }

    /// A result may always be NULL.
    pub fn returns<K: Kind>(&mut self, data_type: DataType) -> Result<Output<K>> {
        check_kind::<K>(&Column::new("result", data_type.clone()))?;
        self.result = Some(data_type);
        Ok(Output(0, PhantomData))
    }
}

/// A [`Function`] behind the WIT interface.
pub struct OpenFunction<F> {
    function: F,
    arguments: Vec<DataType>,
    pub(crate) result: DataType,
}

impl<F: Function> OpenFunction<F> {
    pub fn new(config: &str, arguments: Vec<Column>) -> Result<Self, String> {
        let mut plan = FunctionPlan { arguments, result: None };
        let function = F::plan(start(config)?, &mut plan).map_err(|error| error.to_string())?;
        let result = plan.result.ok_or("its plan must call `returns`")?;
        Ok(OpenFunction {
            function,
            arguments: plan.arguments.into_iter().map(|argument| argument.data_type).collect(),
            result,
        })
    }
}

impl<F: Function> wit::Guest for OpenFunction<F> {
    type Call = Self;

    fn config_schema() -> String {
        schema_of::<F::Config>()
    }

    fn plan(config: String, arguments: Vec<Column>) -> Result<wit::ResultType, String> {
        Ok(wit::ResultType { data_type: Self::new(&config, arguments)?.result, nullable: true })
    }
}

impl<F: Function> wit::GuestCall for OpenFunction<F> {
    fn open(config: String, arguments: Vec<Column>) -> Result<wit::Call, String> {
        Self::new(&config, arguments).map(wit::Call::new)
    }

    fn apply(&self, arguments: types::Batch) -> Result<wit::Results, String> {
        let batch = Batch::new(&arguments, &self.arguments);
        let mut rows = Rows::new(std::slice::from_ref(&self.result), batch.rows(), true);
        self.function.apply(&batch, &mut rows).map_err(|error| error.to_string())?;
        let mut output = rows.finish();
        Ok(wit::Results { values: output.columns.remove(0), rejected: output.rejected })
    }
}
