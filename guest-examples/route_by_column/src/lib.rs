//! Sends each row to the table that `tables` gives for the text of its `column`, or else to
//! `default`. Without a default, a row with NULL or an unlisted value is rejected.

use std::collections::{BTreeMap, HashMap};

use millrace_guest::{Any, Batch, Destination, Input, Result, Router, RouterPlan, Value};
use rustc_hash::FxBuildHasher;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    column: String,
    tables: BTreeMap<String, String>,
    default: Option<String>,
}

pub struct RouteByColumn {
    column: Input<Any>,
    tables: HashMap<String, Destination, FxBuildHasher>,
    default: Option<Destination>,
}

impl Router for RouteByColumn {
    type Config = Config;

    fn plan(config: Config, plan: &mut RouterPlan) -> Result<Self> {
        let tables =
            config.tables.into_iter().map(|(value, table)| Ok((value, plan.destination(&table)?)));
        Ok(RouteByColumn {
            tables: tables.collect::<Result<_>>()?,
            default: config.default.map(|table| plan.destination(&table)).transpose()?,
            column: plan.read(&config.column)?,
        })
    }

    fn route(&self, batch: &Batch, row: usize) -> Result<Destination> {
        let value = batch.get(self.column, row);
        let listed = value.and_then(|value| match value {
            Value::Text(text) => self.tables.get(text),
            other => self.tables.get(&other.to_string()),
        });
        listed.copied().or(self.default).ok_or_else(|| {
            let value = value.map_or("NULL".into(), |value| format!("`{value}`"));
            format!("{value} is not in `tables`, and there is no `default`").into()
        })
    }
}

millrace_guest::export_router!(RouteByColumn);
