//! A transform that fails in the way that its config names. It uses the WIT bindings directly,
//! because the SDK would not let it lie.

use std::hint::black_box;
use std::sync::atomic::{AtomicU8, Ordering};

use millrace_guest::bindings::transform::exports::millrace::guest::transformer::*;
use millrace_guest::bindings::{host, types};
use millrace_guest::{DataType, Level};

static CALLS: AtomicU8 = AtomicU8::new(0);

pub struct Faulty(String);

impl Guest for Faulty {
    type TableTransform = Self;

    fn config_schema() -> String {
        "{}".into()
    }

    fn plan(config: String, _: TableId, input: Schema) -> Result<TransformPlan, String> {
        let id = OutputColumn::Passed(Passed { input: 0, name: input.columns[0].name.clone() });
        let mut column = Column::new("out", DataType::varchar(3));
        let mut plan =
            TransformPlan { reads: vec![0], columns: vec![id], key: vec![0], one_to_one: true };
        match config.trim_matches('"') {
            "plan-spins" => spin(),
            "plan-reads" => plan.reads = vec![99],
            "plan-twice" => column.name = "ID".into(),
            "plan-null-key" => (column.nullable, plan.key) = (true, vec![1]),
            "plan-type" => column.data_type = DataType::Datetime(9),
            "stray-parent" | "unordered-parents" => plan.one_to_one = false,
            "many-rows" => plan.one_to_one = false,
            "amplifies" => {
                plan.one_to_one = false;
                plan.columns.push(OutputColumn::Passed(Passed { input: 1, name: "big".into() }));
            }
            "piecemeal" => column.data_type = DataType::LONGTEXT,
            "same-key" => plan.key = vec![1],
            "bad-json" => column.data_type = DataType::Json,
            "bad-date" => column.data_type = DataType::Date,
            "nan" => column.data_type = DataType::Float,
            _ => {}
        }
        plan.columns.push(OutputColumn::Computed(column));
        Ok(plan)
    }
}

impl GuestTableTransform for Faulty {
    fn open(config: String, _: TableId, _: Schema) -> Result<TableTransform, String> {
        Ok(TableTransform::new(Faulty(config.trim_matches('"').into())))
    }

    fn apply(&self, input: Batch) -> Result<Output, String> {
        let rows = input.rows;
        let repeated = |value: &[u8], width: u32| Array {
            validity: Vec::new(),
            offsets: if width == 0 {
                Vec::new()
            } else {
                (0..=rows).map(|row| row * width).collect()
            },
            values: value.repeat(rows as usize),
        };
        let mut output =
            Output { columns: vec![repeated(b"a", 1)], parents: None, rejected: Vec::new() };
        let array = &mut output.columns[0];
        match self.0.as_str() {
            "spins" => spin(),
            "hoards" => loop {
                black_box(vec![1_u8; 1 << 20]).leak();
            },
            "recurses" => drop(recurse(0)),
            "panics" => {
                host::panicking("out of cheese");
                panic!();
            }
            "logs" => (0..10_000).for_each(|_| millrace_guest::log(Level::Warn, "hello")),
            "shouts" => loop {
                millrace_guest::log(Level::Warn, &"a".repeat(1 << 20));
            },
            "hoards-handles" => loop {
                std::mem::forget(TableTransform::new(Faulty(String::new())));
            },
            "floods" => array.values = vec![b'a'; 8 << 20],
            "many-rows" | "amplifies" => {
                let count = if self.0 == "amplifies" { 5000 } else { 200_000 };
                (array.offsets, output.parents) = (vec![0; count + 1], Some(vec![0; count]));
            }
            // These two need a megabyte for each row.
            "greedy" => drop(black_box(vec![1_u8; (rows as usize) << 20])),
            "piecemeal" => *array = repeated(&vec![b'a'; 1 << 20], 1 << 20),
            "leaks" => _ = black_box(vec![1_u8; 6 << 20]).leak(),
            "counts-calls" => {
                *array = repeated(&[b'0' + CALLS.fetch_add(1, Ordering::Relaxed) % 10], 1)
            }
            "counts-rows" => *array = repeated(&[b'0' + rows as u8 % 10], 1),
            "stray-offsets" => array.offsets[rows as usize] = 1 << 30,
            "falling-offsets" => array.offsets.swap(1, 2),
            "few-rows" => drop(array.offsets.pop()),
            "bad-utf8" => *array = repeated(&[0xFF], 1),
            "too-long" => *array = repeated(b"abcd", 4),
            "null" => array.validity = vec![0; rows.div_ceil(8) as usize],
            "bad-date" => *array = repeated(&20_241_301_i32.to_le_bytes(), 0),
            "nan" => *array = repeated(&f32::NAN.to_le_bytes(), 0),
            "no-columns" => output.columns.clear(),
            "stray-parent" => output.parents = Some((1..=rows).collect()),
            "unordered-parents" => output.parents = Some((0..rows).rev().collect()),
            "drops-rows" => output.parents = Some(Vec::new()),
            "rejects" => {
                output.rejected.push(types::Rejection { row: 1, message: "not this one".into() })
            }
            "stray-rejection" => {
                output.rejected.push(types::Rejection { row: rows, message: String::new() })
            }
            "same-key" | "bad-json" => {}
            other => return Err(format!("it was told {other}")),
        }
        Ok(output)
    }
}

fn spin() {
    while black_box(true) {}
}

fn recurse(depth: u64) -> String {
    if black_box(depth) == u64::MAX { String::new() } else { black_box(recurse(depth + 1)) + "x" }
}

#[cfg(target_arch = "wasm32")]
#[allow(unsafe_code)]
const _: () = {
    millrace_guest::bindings::transform::export_transform_world!(
        Faulty with_types_in millrace_guest::bindings::transform
    );
};
