//! `millrace serve`, and the commands that ask it.

mod confinement;
mod control;
mod gateway;
mod isolation;
mod lifecycle;
mod on_call;
mod outsiders;
mod quotas;
mod schedules;
pub mod secrets;
mod sinks;

use serde_json::Value;

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";

/// A database with the table `t` of `rows` rows.
fn numbers(database: &str, rows: usize) {
    SOURCE.create(
        database,
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, email TEXT); {}",
            fill("t", rows, "i, CONCAT('u', i)")
        ),
    );
}

fn is(state: &str) -> impl Fn(&Value) -> bool {
    move |run| run["state"] == state
}

fn follows_the_log(run: &Value) -> bool {
    run["state"] == "running" && run["activity"]["position"].is_string()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}
