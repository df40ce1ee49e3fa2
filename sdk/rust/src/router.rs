//! Components that choose each row's target table.

use std::ops::{Deref, DerefMut};

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::bindings::router::exports::millrace::guest::routing as wit;
use crate::bindings::{schema_of, start, types};
use crate::{Batch, DataType, Result, Schema, TableId, TablePlan};

pub trait Router: Sized + 'static {
    /// The rule's `config`.
    type Config: DeserializeOwned + JsonSchema;

    /// Says what it reads of one table, and every table that a row may go to.
    fn plan(config: Self::Config, plan: &mut RouterPlan) -> Result<Self>;

    /// Chooses for one row, from that row alone. An error rejects the row.
    fn route(&self, batch: &Batch, row: usize) -> Result<Destination>;
}

/// A table that the plan has declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination(u32);

pub struct RouterPlan {
    table: TablePlan,
    destinations: Vec<TableId>,
}

impl RouterPlan {
    /// Declares the table `database.table`. It is created even if no row goes there.
    pub fn destination(&mut self, name: &str) -> Result<Destination> {
        let id = match name.split('.').collect::<Vec<_>>()[..] {
            [database, table] if !database.is_empty() && !table.is_empty() => {
                TableId { database: database.into(), table: table.into() }
            }
            _ => return Err(format!("`{name}` is not of the form `database.table`").into()),
        };
        let index = self.destinations.iter().position(|known| *known == id).unwrap_or_else(|| {
            self.destinations.push(id);
            self.destinations.len() - 1
        });
        Ok(Destination(index as u32))
    }
}

impl Deref for RouterPlan {
    type Target = TablePlan;

    fn deref(&self) -> &TablePlan {
        &self.table
    }
}

impl DerefMut for RouterPlan {
    fn deref_mut(&mut self) -> &mut TablePlan {
        &mut self.table
    }
}

/// A [`Router`] behind the WIT interface.
pub struct OpenRouter<R> {
    router: R,
    pub(crate) plan: wit::RouterPlan,
    read: Vec<DataType>,
}

impl<R: Router> OpenRouter<R> {
    pub fn new(config: &str, table: TableId, input: Schema) -> Result<Self, String> {
        let mut plan = RouterPlan { table: TablePlan::new(table, input), destinations: Vec::new() };
        let router = R::plan(start(config)?, &mut plan).map_err(|error| error.to_string())?;
        let read = plan.read_types();
        let plan = wit::RouterPlan { reads: plan.table.reads, destinations: plan.destinations };
        Ok(OpenRouter { router, plan, read })
    }
}

impl<R: Router> wit::Guest for OpenRouter<R> {
    type TableRouter = Self;

    fn config_schema() -> String {
        schema_of::<R::Config>()
    }

    fn plan(config: String, table: TableId, input: Schema) -> Result<wit::RouterPlan, String> {
        Ok(Self::new(&config, table, input)?.plan)
    }
}

impl<R: Router> wit::GuestTableRouter for OpenRouter<R> {
    fn open(config: String, table: TableId, input: Schema) -> Result<wit::TableRouter, String> {
        Self::new(&config, table, input).map(wit::TableRouter::new)
    }

    fn route(&self, input: types::Batch) -> Result<wit::Routes, String> {
        let batch = Batch::new(&input, &self.read);
        let mut rejected = Vec::new();
        let destinations =
            (0..input.rows).map(|row| match self.router.route(&batch, row as usize) {
                Ok(Destination(index)) => index,
                Err(error) => {
                    rejected.push(types::Rejection { row, message: error.to_string() });
                    0
                }
            });
        Ok(wit::Routes { destinations: destinations.collect(), rejected })
    }
}
