//! Times each component in a folder: through the sandbox, boundary and checks included, and the
//! same Rust code compiled natively. Prints one JSON object for each.

mod rows;
#[path = "../../../sdk/templates/rust/transform.rs"]
mod template;
// The other templates are here to be linted and tested.
#[cfg(test)]
#[path = "../../../sdk/templates/rust/function.rs"]
mod function;
#[cfg(test)]
#[path = "../../../sdk/templates/rust/router.rs"]
mod router;

use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use millrace_guest::bindings::function::exports::millrace::guest::scalar::GuestCall;
use millrace_guest::bindings::router::exports::millrace::guest::routing::GuestTableRouter;
use millrace_guest::bindings::transform::exports::millrace::guest::transformer::GuestTableTransform;
use millrace_guest::bindings::types as guest;
use millrace_guest::{ByRow, OpenFunction, OpenRouter, OpenTransform};
use millrace_model::{Limits, Schema, TableId};
use millrace_sandbox::{
    Component, Function, Rejection, Router, Sandbox, Settings, Transform, World,
};

use crate::rows::{Generated, ROWS, buffers, generate};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RUNS: usize = 7;
const RUN_TIME: Duration = Duration::from_millis(150);

enum Made {
    Columns(Vec<guest::Array>),
    Routes(Vec<u32>),
}

type Native = Box<dyn Fn(guest::Batch) -> Result<Made, String>>;
/// Gives its first column of output.
type Sandboxed = Box<dyn FnMut() -> Result<ArrayRef>>;
type OpenNative = fn(&str, guest::Schema) -> Result<Native, String>;

/// The component, the columns that it reads, its config, and its native twin.
const CASES: [(&str, &[&str], &str, OpenNative); 13] = [
    ("passthrough", &["note", "id", "email", "day"], "{}", transform::<passthrough::Passthrough>),
    (
        "mask",
        &["email", "phone"],
        r#"{"columns": ["email", "phone"], "key": "k"}"#,
        transform::<mask::Mask>,
    ),
    ("redact", &["note"], r#"{"columns": ["note"]}"#, transform::<redact::Redact>),
    ("flatten_json", &["doc"], FIELDS, transform::<flatten_json::FlattenJson>),
    ("explode_json", &["tags"], r#"{"column": "tags"}"#, transform::<explode_json::ExplodeJson>),
    (
        "lookup",
        &["city"],
        r#"{"column": "city", "add": [{"name": "land", "type": "TEXT"}]}"#,
        transform::<lookup::Lookup>,
    ),
    ("pseudonym", &["email"], r#"{"key": "k"}"#, function::<pseudonym::Pseudonym>),
    ("route_by_column", &["city"], BY_CITY, router::<route_by_column::RouteByColumn>),
    (
        "route_by_hash",
        &["id"],
        r#"{"column": "id", "tables": ["d.a", "d.b", "d.c"]}"#,
        router::<route_by_hash::RouteByHash>,
    ),
    ("route_by_month", &["day"], BY_MONTH, router::<route_by_month::RouteByMonth>),
    ("template_rust", &["email"], "{}", transform::<ByRow<template::AddDomain>>),
    ("template_python", &["email"], "{}", transform::<ByRow<template::AddDomain>>),
    ("template_js", &["email"], "{}", transform::<ByRow<template::AddDomain>>),
];
const FIELDS: &str = r#"{"column": "doc", "fields": [{"name": "total", "type": "DECIMAL(10,2)"}, {"name": "city", "type": "TEXT", "path": "$.to.city"}]}"#;
const BY_CITY: &str =
    r#"{"column": "city", "tables": {"city1": "d.a", "city2": "d.b"}, "default": "d.c"}"#;
const BY_MONTH: &str = r#"{"column": "day", "table": "d.t", "from": "2024-01", "to": "2024-12"}"#;

fn main() -> Result<()> {
    millrace_sandbox::compile_if_asked();
    let folder = std::path::absolute(
        std::env::args().nth(1).context("usage: millrace-bench-calls FOLDER")?,
    )?;
    let scratch = tempfile::tempdir()?;
    std::env::set_current_dir(&scratch)?;
    std::fs::write(
        "table",
        String::from_iter(
            ["city,land\n".into()]
                .into_iter()
                .chain((0..200).map(|n| format!("city{n},land{}\n", n % 7))),
        ),
    )?;
    for (name, columns, config, open_native) in CASES {
        let columns = columns.iter().map(|name| generate(name)).collect::<Result<Vec<_>>>()?;
        let start = || start(name, &folder, config, &columns);
        let ((_, compile_time), (mut sandboxed, cached_time)) = (start()?, start()?);
        let schema = guest::Schema {
            columns: columns.iter().map(|column| column.guest_column.clone()).collect(),
            key: Vec::new(),
        };
        let native = open_native(config, schema).map_err(Error::msg)?;
        let batch = guest::Batch {
            rows: ROWS as u32,
            columns: columns.iter().map(|column| column.guest_array.clone()).collect(),
        };
        let expected = match native(batch.clone()).map_err(Error::msg)? {
            Made::Columns(arrays) => arrays[0].values.clone(),
            Made::Routes(routes) => routes.into_iter().flat_map(u32::to_le_bytes).collect(),
        };
        ensure!(buffers(&sandboxed()?).values == expected, "the two builds of {name} disagree");
        let (mut sandboxed_times, mut native_times) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            sandboxed_times.push(nanoseconds_per_row(|| (), |()| sandboxed())?);
            native_times.push(nanoseconds_per_row(
                || batch.clone(),
                |batch| native(batch).map_err(Error::msg),
            )?);
        }
        let figures = serde_json::json!({
            "name": name,
            "bytes_per_row": batch.columns.iter().map(|array| array.values.len()).sum::<usize>() as f64 / ROWS as f64,
            "sandboxed_ns": sandboxed_times,
            "native_ns": native_times,
            "compile_ms": compile_time.as_secs_f64() * 1e3,
            "cached_ms": cached_time.as_secs_f64() * 1e3,
        });
        println!("{figures}");
    }
    Ok(())
}

/// The time is from reading the component's file to an instance that is ready for rows.
fn start(
    name: &str,
    folder: &Path,
    config: &str,
    columns: &[Generated],
) -> Result<(Sandboxed, Duration)> {
    let (mut sandbox, started) = (Sandbox::new(Some("cache".into()))?, Instant::now());
    let component = sandbox.load(name, &folder.join(format!("{name}.wasm")), &Limits::default())?;
    let settings = Settings::new(
        name,
        config.into(),
        Vec::new(),
        &[("table".into(), "table".into())],
        Limits::default(),
    )?;
    let (opened, time) = (open(&component, settings, columns)?, started.elapsed());
    sandbox.save_cache();
    Ok((opened, time))
}

fn open(
    component: &Component,
    settings: Arc<Settings>,
    columns: &[Generated],
) -> Result<Sandboxed> {
    let (table, schema) = (
        TableId::new("d", "t"),
        Schema {
            columns: columns.iter().map(|column| column.column.clone()).collect(),
            ..Schema::default()
        },
    );
    let rows = RecordBatch::try_from_iter(columns.iter().map(|column| ("", column.array.clone())))?;
    let rejected = |rejection: Rejection| anyhow!(rejection.message);
    Ok(match component.world(&settings.name)?.0 {
        World::Transform => {
            let guest = Transform::new(component, settings)?;
            let mut opened = guest.open(&table, &schema, &guest.plan(&table, &schema)?)?;
            Box::new(move || {
                Ok(opened.apply(rows.columns(), &rows)?.map_err(rejected)?.columns.swap_remove(0))
            })
        }
        World::Router => {
            let guest = Router::new(component, settings)?;
            let mut opened =
                guest.open(&table, &schema, guest.plan(&table, &schema)?.destinations.len())?;
            Box::new(move || {
                Ok(Arc::new(UInt32Array::from(
                    opened.route(rows.columns(), ROWS)?.map_err(rejected)?,
                )))
            })
        }
        World::Function => {
            let guest = Function::new(component, settings)?;
            let mut opened =
                guest.open(&table, &schema.columns, &guest.plan(&table, &schema.columns)?)?;
            Box::new(move || opened.apply(rows.columns(), ROWS)?.map_err(rejected))
        }
    })
}

fn table() -> guest::TableId {
    guest::TableId { database: "d".into(), table: "t".into() }
}

fn transform<T: millrace_guest::Transform>(
    config: &str,
    schema: guest::Schema,
) -> Result<Native, String> {
    let opened = OpenTransform::<T>::new(config, table(), schema)?;
    Ok(Box::new(move |batch| Ok(Made::Columns(opened.apply(batch)?.columns))))
}

fn router<R: millrace_guest::Router>(
    config: &str,
    schema: guest::Schema,
) -> Result<Native, String> {
    let opened = OpenRouter::<R>::new(config, table(), schema)?;
    Ok(Box::new(move |batch| Ok(Made::Routes(opened.route(batch)?.destinations))))
}

fn function<F: millrace_guest::Function>(
    config: &str,
    schema: guest::Schema,
) -> Result<Native, String> {
    let opened = OpenFunction::<F>::new(config, schema.columns)?;
    Ok(Box::new(move |batch| Ok(Made::Columns(vec![opened.apply(batch)?.values]))))
}

/// Only `call` is timed.
fn nanoseconds_per_row<I, O>(
    input: impl Fn() -> I,
    mut call: impl FnMut(I) -> Result<O>,
) -> Result<f64> {
    let (mut total, mut rows) = (Duration::ZERO, 0);
    while total < RUN_TIME {
        let (input, started) = (input(), Instant::now());
        black_box(call(input)?);
        (total, rows) = (total + started.elapsed(), rows + ROWS);
    }
    Ok(total.as_nanos() as f64 / rows as f64)
}
