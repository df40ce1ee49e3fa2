//! Runs one case, and prints its events as Flink CDC's `values` sink would.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Int64Array, StringArray, UInt32Array};
use arrow_select::take::take;
use millrace_expr::{
    Events, Fault, Filter, Functions, Output, Program, Projection, Scope, Settings, TextOperators,
    Type, Zone, text,
};
use millrace_model::Diagnostic;

use crate::table::{Column, columns};

pub(crate) type Case = BTreeMap<String, String>;

/// Each row image: its row of the table, its kind, and its event's number.
const IMAGES: [(u32, &str, i64); 6] =
    [(0, "+I", 1), (0, "-U", 2), (1, "+U", 2), (1, "-D", 3), (2, "+I", 4), (2, "-D", 5)];

/// The pipeline's keys under which a case runs.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub(crate) is_lossy: bool,
    pub(crate) text_operators: TextOperators,
}

struct NoFunctions;

impl Functions for NoFunctions {
    fn names(&self) -> Vec<String> {
        Vec::new()
    }

    fn result(
        &self,
        _: usize,
        _: &[millrace_model::Column],
    ) -> Result<millrace_model::Column, Diagnostic> {
        Err(Diagnostic::new("a case has no functions of its own"))
    }
}

pub(crate) fn run(case: &Case, keys: Keys) -> Result<Vec<String>> {
    let (table, get) = (columns(), |key: &str| case.get(key).map(String::as_str));
    let program = compile(case, &table, keys)?;
    let images = &IMAGES[..if get("non-null") == Some("true") { 4 } else { 6 }];
    let rows = UInt32Array::from_iter_values(images.iter().map(|image| image.0));
    let inputs = table
        .iter()
        .map(|column| take(&column.values, &rows, None).map(Some))
        .collect::<Result<Vec<_>, _>>()?;
    let events = Events {
        types: Arc::new(StringArray::from_iter_values(images.iter().map(|image| image.1))),
        times: Arc::new(Int64Array::from_iter_values(images.iter().map(|image| image.2))),
    };
    let evaluated = program
        .run(&inputs, &events, images.len(), &mut |_, _, _| Err(Diagnostic::new("no function")))
        .map_err(|fault| match fault {
            Fault::Row { problem, .. } => anyhow!(problem),
            Fault::Call(error) => error.into(),
        })?;
    let mut computed = evaluated.computed.iter();
    let outputs = Vec::from_iter(program.outputs.iter().filter_map(|output| {
        Some((
            output.passes.map_or_else(|| computed.next(), |input| inputs[input].as_ref())?,
            &output.field.data_type,
        ))
    }));
    let image = |row: usize| {
        let is_kept = evaluated.kept.as_ref().is_none_or(|kept| kept.value(row));
        is_kept.then(|| {
            Vec::from_iter(outputs.iter().map(|(array, data_type)| show(array, data_type, row)))
                .join(", ")
        })
    };

    let mut lines = vec![creation(case, &table, &program.outputs)?];
    let is_soft = get("converters").is_some_and(|text| text.contains("SOFT_DELETE"));
    for (before, after) in
        [(None, Some(0)), (Some(1), Some(2)), (Some(3), None), (None, Some(4)), (Some(5), None)]
            .into_iter()
            .take(images.len() - 1)
    {
        let (before, after, operation) = match (before.and_then(image), after.and_then(image)) {
            (Some(before), Some(after)) => (before, after, "UPDATE"),
            (Some(before), None) if !is_soft => (before, String::new(), "DELETE"),
            (Some(row), None) | (None, Some(row)) => (String::new(), row, "INSERT"),
            (None, None) => continue,
        };
        lines.push(format!("DataChangeEvent{{tableId=foo.bar.baz, before=[{before}], after=[{after}], op={operation}, meta=()}}"));
    }
    Ok(lines)
}

fn compile(case: &Case, table: &[Column], keys: Keys) -> Result<Program> {
    let settings = &Settings {
        zone: case
            .get("time-zone")
            .map_or(Some(Zone::UTC), |name| Zone::parse(name))
            .context("unknown time zone")?,
        namespace: String::new(),
        decimal_digits: if case
            .get("decimal-precision-mode")
            .is_some_and(|mode| mode.ends_with("38"))
        {
            38
        } else {
            19
        },
        is_lossy: keys.is_lossy,
        text_operators: keys.text_operators,
        metadata: vec!["op_ts".into()],
    };
    let fields = &Vec::from_iter(table.iter().map(|column| column.field.clone()));
    let compile = || {
        let projection =
            case.get("projection")
                .map(|lines| {
                    Projection::parse(&Vec::from_iter(lines.lines()).join(", "), &|text| {
                        Ok(text.into())
                    })
                })
                .transpose()?;
        let filter = case
            .get("filter")
            .map(|condition| Filter::parse(condition, &|text| Ok(text.into())))
            .transpose()?;
        Program::compile(
            projection.as_ref(),
            filter.as_ref(),
            Scope { table: ["foo", "bar", "baz"], fields, settings, functions: &NoFunctions },
        )
    };
    Ok(compile().map_err(|mistake| mistake.error)?)
}

fn creation(case: &Case, table: &[Column], outputs: &[Output]) -> Result<String> {
    let list = |key: &str| {
        Vec::from_iter(case.get(key).into_iter().flat_map(|text| text.split(',')).map(str::trim))
    };
    let (key, partitions, options) =
        (list("primary-key"), list("partition-key"), list("table-options"));
    if let Some(name) =
        key.iter().find(|name| !outputs.iter().any(|output| output.field.name == **name))
    {
        return Err(anyhow!("the key names `{name}`, which the projection lacks"));
    }
    let describe = |Output { field, passes, .. }: &Output| {
        let declared = passes
            .map_or_else(|| field.data_type.to_string(), |input| table[input].declared.clone());
        let (data_type, remarks) = declared.split_at(declared.find(" '").unwrap_or(declared.len()));
        format!(
            "`{}` {data_type}{}{remarks}",
            field.name,
            if field.nullable && !key.contains(&field.name.as_str()) { "" } else { " NOT NULL" }
        )
    };
    let columns = Vec::from_iter(outputs.iter().map(describe)).join(",");
    let partitions = if partitions.is_empty() {
        String::new()
    } else {
        format!(", partitionKeys={}", partitions.join(";"))
    };
    let options = in_java_order(
        options
            .iter()
            .map(|option| {
                (java_hash(option.split('=').next().unwrap_or_default()), (*option).to_owned())
            })
            .collect(),
    );
    let options = if options.is_empty() { options } else { format!("{{{options}}}") };
    Ok(format!(
        "CreateTableEvent{{tableId=foo.bar.baz, schema=columns={{{columns}}}, primaryKeys={}{partitions}, options=({options})}}",
        key.join(";")
    ))
}

fn show(array: &ArrayRef, data_type: &Type, row: usize) -> String {
    match data_type {
        _ if array.is_null(row) => "null".into(),
        Type::Array(item) => {
            let items = array.as_list::<i32>().value(row);
            format!(
                "[{}]",
                Vec::from_iter((0..items.len()).map(|index| show(&items, item, index))).join(", ")
            )
        }
        Type::Map(key_type, value) => {
            let pairs = array.as_list::<i32>().value(row);
            let pair = |index| {
                let key = show(pairs.as_struct().column(0), key_type, index);
                format!("{key} -> {}", show(pairs.as_struct().column(1), value, index))
            };
            format!("{{{}}}", Vec::from_iter((0..pairs.len()).map(pair)).join(", "))
        }
        Type::Row(fields) => {
            let fields = fields.iter().zip(array.as_struct().columns()).map(
                |((name, data_type), column)| {
                    format!("{name}: {data_type} -> {}", show(column, data_type, row))
                },
            );
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        _ => text(array, data_type, row),
    }
}

fn java_hash(text: &str) -> u32 {
    text.encode_utf16().fold(0, |hash: u32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

/// Upstream prints table options in the order of a `HashMap`.
fn in_java_order(mut entries: Vec<(u32, String)>) -> String {
    entries.sort_by_key(|(hash, _)| (hash ^ hash >> 16) % 16);
    Vec::from_iter(entries.into_iter().map(|(_, text)| text)).join(", ")
}
