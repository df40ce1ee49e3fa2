//! Events in the words of Flink CDC's `values` sink.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use millrace_expr::{Type, from_stored, text};
use millrace_model::{Column, LogicalType, Size, Table};

/// How many columns the engine adds to a table in a job that reads the log. The first is the operation.
pub(crate) const LOG_COLUMNS: usize = 3;

fn type_name(data_type: &LogicalType) -> String {
    match data_type {
        LogicalType::Text { size: Size::Fixed(_) | Size::Varying(_), .. } => data_type.to_string(),
        LogicalType::DateTime { precision } => format!("TIMESTAMP({precision})"),
        LogicalType::Timestamp { precision } => format!("TIMESTAMP_LTZ({precision})"),
        LogicalType::Time { precision } => format!("TIME({precision})"),
        _ => Type::of(data_type).to_string(),
    }
}

/// `width` is how many of its columns are not the log's.
pub(crate) fn creation(table: &Table, width: usize) -> String {
    let key = table.schema.key_columns();
    let describe = |(index, column): (usize, &Column)| {
        let required = if column.nullable && !key.contains(&index) { "" } else { " NOT NULL" };
        let comment = if column.comment.is_empty() {
            String::new()
        } else {
            format!(" '{}'", column.comment.replace('\'', "''"))
        };
        format!("`{}` {}{required}{comment}", column.name, type_name(&column.data_type))
    };
    let columns =
        Vec::from_iter(table.schema.columns[..width].iter().enumerate().map(describe)).join(",");
    format!(
        "CreateTableEvent{{tableId={}, schema=columns={{{columns}}}, primaryKeys={}, options=()}}",
        table.id,
        table.schema.key_names().join(";")
    )
}

/// `before` holds the first half of an update until its second comes, perhaps in a later batch.
pub(crate) fn changes(
    table: &Table,
    width: usize,
    rows: &RecordBatch,
    before: &mut Vec<String>,
) -> Vec<String> {
    let columns = table.schema.columns.iter().zip(rows.columns()).take(width);
    let columns = Vec::from_iter(columns.map(|(column, array)| {
        (from_stored(array, &column.data_type), Type::of(&column.data_type))
    }));
    let operations = rows.columns().get(width).map(|array| array.as_string::<i32>());
    let event = |before: &str, after: &str, operation| {
        format!(
            "DataChangeEvent{{tableId={}, before=[{before}], after=[{after}], op={operation}, meta=()}}",
            table.id
        )
    };
    let mut events = Vec::new();
    for row in 0..rows.num_rows() {
        let values =
            Vec::from_iter(columns.iter().map(|(array, own)| text(array, own, row))).join(", ");
        let operation = operations.map_or("insert", |own| own.value(row));
        if operation == "update_before" {
            before.push(values);
            continue;
        }
        // A transform may give the two halves different numbers of rows.
        let own = before.pop().filter(|_| operation == "update_after");
        events.extend(before.drain(..).map(|values| event(&values, "", "DELETE")));
        events.push(match (operation, own) {
            (_, Some(own)) => event(&own, &values, "UPDATE"),
            ("delete", _) => event(&values, "", "DELETE"),
            ("truncate", _) => format!("TruncateTableEvent{{tableId={}}}", table.id),
            _ => event("", &values, "INSERT"),
        });
    }
    events
}
