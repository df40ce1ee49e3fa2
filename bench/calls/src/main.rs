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

use anyhow::{Context, Error, Result, ensure};
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use millrace_guest::bindings::function::exports::millrace::guest::scalar::GuestCall;
use millrace_guest::bindings::router::exports::millrace::guest::routing::GuestTableRouter;
use millrace_guest::bindings::transform::exports::millrace::guest::transformer::GuestTableTransform;
use millrace_guest::bindings::types as guest;
use millrace_guest::{ByRow, OpenFunction, OpenRouter, OpenTransform};
use millrace_model::{Answer, Limits, Schema, TableId};
use millrace_sandbox::{Component, Function, Router, Sandbox, Settings, Transform, World};

use crate::rows::{Generated, ROWS, buffers, generate, generate_with_rejects};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RUNS: usize = 7;
const RUN_TIME: Duration = Duration::from_millis(150);

enum Made {
    Columns(Vec<guest::Array>),
    Routes(Vec<u32>),
}

type Native = Box<dyn Fn(guest::Batch) -> Result<Made, String>>;
/// Gives its first column of output, and how many rows it has rejected.
type Sandboxed = Box<dyn FnMut() -> Result<(ArrayRef, usize)>>;
type Call = Box<dyn FnMut(&RecordBatch) -> Result<(ArrayRef, usize)>>;
type OpenNative = fn(&str, guest::Schema) -> Result<Native, String>;

/// The component, the columns that it reads, its config, and its native twin.
const CASES: [(&str, &[&str], &str, OpenNative); 15] = [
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
    ("columns_python", &["email"], "{}", transform::<ByRow<template::AddDomain>>),
    ("columns_js", &["email"], "{}", transform::<ByRow<template::AddDomain>>),
];
const FIELDS: &str = r#"{"column": "doc", "fields": [{"name": "total", "type": "DECIMAL(10,2)"}, {"name": "city", "type": "TEXT", "path": "$.to.city"}]}"#;
const BY_CITY: &str =
    r#"{"column": "city", "tables": {"city1": "d.a", "city2": "d.b"}, "default": "d.c"}"#;
const BY_MONTH: &str = r#"{"column": "day", "table": "d.t", "from": "2024-01", "to": "2024-12"}"#;

fn main() -> Result<()> {
    millrace_sandbox::compile_if_asked();
    let mut arguments = std::env::args().skip(1);
    let folder = std::path::absolute(arguments.next().context("usage: calls FOLDER [NAME]...")?)?;
    let chosen = Vec::from_iter(arguments);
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
        if !chosen.is_empty() && !chosen.iter().any(|wanted| wanted == name) {
            continue;
        }
        let columns = columns.iter().map(|name| generate(name)).collect::<Result<Vec<_>>>()?;
        let start = |columns: &[Generated]| start(name, &folder, config, columns);
        let (compile_time, mut cached_times) = (start(&columns)?.1, Vec::new());
        for _ in 0..RUNS {
            cached_times.push(start(&columns)?.1.as_secs_f64() * 1e3);
        }
        let mut sandboxed = start(&columns)?.0;
        // The templates reject an address without an @.
        let is_template = name.starts_with("template") || name.starts_with("columns");
        let mut rejecting = is_template.then(|| start(&[generate_with_rejects()?])).transpose()?;
        if let Some((rejecting, _)) = &mut rejecting {
            ensure!(rejecting()?.1 == ROWS.div_ceil(10), "{name} does not reject a tenth");
        }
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
        ensure!(buffers(&sandboxed()?.0).values == expected, "the two builds of {name} disagree");
        let (mut sandboxed_times, mut native_times, mut rejecting_times) =
            (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..RUNS {
            if let Some((rejecting, _)) = &mut rejecting {
                rejecting_times.push(nanoseconds_per_row(|| (), |()| rejecting())?);
            }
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
            "cached_ms": cached_times,
            "rejecting_ns": rejecting_times,
        });
        println!("{figures}");
    }
    Ok(())
}

/// The time is from reading the component's file to its answer for a first row.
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
    let world = component.world(&settings)?.0;
    let (opened, time) = (open(&component, world, settings, columns)?, started.elapsed());
    sandbox.save_cache();
    Ok((opened, time))
}

fn open(
    component: &Component,
    world: World,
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
    let mut call: Call = match world {
        World::Transform => {
            let guest = Transform::new(component, settings)?;
            let mut opened = guest.open(&table, &schema, &guest.plan(&table, &schema)?);
            Box::new(move |rows| {
                let Answer { mut output, rejected } = opened.apply(rows.columns(), rows)?;
                Ok((output.columns.swap_remove(0), rejected.len()))
            })
        }
        World::Router => {
            let guest = Router::new(component, settings)?;
            let mut opened =
                guest.open(&table, &schema, guest.plan(&table, &schema)?.destinations.len());
            Box::new(move |rows| {
                let Answer { output, rejected } = opened.route(rows.columns(), rows.num_rows())?;
                Ok((Arc::new(UInt32Array::from(output)), rejected.len()))
            })
        }
        World::Function => {
            let guest = Function::new(component, settings)?;
            let mut opened =
                guest.open(&table, &schema.columns, &guest.plan(&table, &schema.columns)?);
            Box::new(move |rows| {
                let Answer { output, rejected } = opened.apply(rows.columns(), rows.num_rows())?;
                Ok((output, rejected.len()))
            })
        }
    };
    let rows = RecordBatch::try_from_iter(columns.iter().map(|column| ("", column.array.clone())))?;
    call(&rows.slice(0, 1))?;
    Ok(Box::new(move || call(&rows)))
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
