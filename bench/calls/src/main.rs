//! Times `mask` on two text columns: through the sandbox, boundary and checks included, and the
//! same code compiled natively. Prints one JSON object.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, StringArray};
use millrace_guest::bindings::transform::exports::millrace::guest::transformer::GuestTableTransform;
use millrace_guest::bindings::types as guest;
use millrace_guest::{DataType, OpenTransform};
use millrace_model::{Column, LogicalType, Schema, TableId};
use millrace_sandbox::{Sandbox, Settings, Transform};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROWS: usize = 8192;
const BATCHES: usize = 100;
const RUNS: usize = 5;
const COLUMNS: [&str; 2] = ["email", "phone"];
const CONFIG: &str = r#"{"columns": ["email", "phone"], "key": "bench"}"#;

fn main() -> Result<()> {
    let wasm =
        std::fs::read(std::env::args().nth(1).context("usage: millrace-bench-calls MASK.wasm")?)?;
    let cache = tempfile::tempdir()?;
    let load = || -> Result<_> {
        let mut sandbox = Sandbox::new(Some(cache.path().into()))?;
        let started = Instant::now();
        let component = sandbox.load("mask", &wasm)?;
        let time = started.elapsed();
        sandbox.save_cache();
        Ok((component, time))
    };
    let ((_, compile_time), (component, cached_time)) = (load()?, load()?);

    let emails = (0..ROWS).map(|n| format!("user{}@shop{}.example", n * 7919 % 200_000, n % 50));
    let phones = (0..ROWS).map(|n| format!("+1-555-{:07}", n * 104_729 % 10_000_000));
    let texts = [StringArray::from_iter_values(emails), StringArray::from_iter_values(phones)];
    let arrays = texts.clone().map(|array| Arc::new(array) as ArrayRef);

    let settings = Settings {
        name: "mask".into(),
        config_json: CONFIG.into(),
        secrets: Vec::new(),
        memory_bytes: 256 << 20,
        call_time: Duration::from_secs(10),
    };
    let columns = COLUMNS.map(|name| Column::new(name, LogicalType::long_text(), false)).into();
    let (table, schema) =
        (TableId::new("bench", "orders"), Schema { columns, ..Schema::default() });
    let transform = Transform::new(&component, Arc::new(settings))?;
    let mut sandboxed = transform.open(&table, &schema, &transform.plan(&table, &schema)?)?;
    let mut call_sandboxed =
        || sandboxed.apply(&arrays, ROWS)?.map_err(|rejection| anyhow!(rejection.message));

    let columns = COLUMNS.map(|name| guest::Column::new(name, DataType::LONGTEXT)).into();
    let table = guest::TableId { database: table.database, table: table.table };
    let native =
        OpenTransform::<mask::Mask>::new(CONFIG, table, guest::Schema { columns, key: Vec::new() });
    let native = native.map_err(anyhow::Error::msg)?;
    let buffers = texts.map(|array| guest::Array {
        validity: Vec::new(),
        offsets: array.offsets().iter().map(|&offset| offset as u32).collect(),
        values: array.value_data().into(),
    });
    let batch = guest::Batch { rows: ROWS as u32, columns: buffers.into() };
    let call_native = |batch| native.apply(batch).map_err(anyhow::Error::msg);

    let same = call_sandboxed()?.columns[0].as_string::<i32>().value_data()
        == call_native(batch.clone())?.columns[0].values;
    ensure!(same, "the two builds disagree");
    let (mut sandboxed_times, mut native_times) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        sandboxed_times.push(nanoseconds_per_row(|| (), |()| call_sandboxed())?);
        native_times.push(nanoseconds_per_row(|| batch.clone(), call_native)?);
    }
    let figures = serde_json::json!({
        "sandboxed_ns": sandboxed_times,
        "native_ns": native_times,
        "compile_ms": compile_time.as_secs_f64() * 1e3,
        "cached_ms": cached_time.as_secs_f64() * 1e3,
    });
    println!("{figures}");
    Ok(())
}

/// Only `call` is timed.
fn nanoseconds_per_row<I, O>(
    input: impl Fn() -> I,
    mut call: impl FnMut(I) -> Result<O>,
) -> Result<f64> {
    let mut total = Duration::ZERO;
    for _ in 0..BATCHES {
        let (input, started) = (input(), Instant::now());
        black_box(call(input)?);
        total += started.elapsed();
    }
    Ok(total.as_nanos() as f64 / (ROWS * BATCHES) as f64)
}
