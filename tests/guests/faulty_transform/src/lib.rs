//! A transform that fails in the way that its config names. It uses the WIT bindings directly,
//! because the SDK would not let it lie.

use std::hint::black_box;

use millrace_guest::bindings::transform::exports::millrace::guest::transformer::*;
use millrace_guest::bindings::{host, types};
use millrace_guest::{DataType, Level};

pub struct Faulty(String);

impl Guest for Faulty {
    type TableTransform = Self;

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
