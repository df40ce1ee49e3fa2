//! Finds a target's rows by other columns than their key, inside the open transaction.

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Cells, LogicalType, Table, Visit};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Value};

use crate::columns::select_list;
use crate::connect::{Plainly, select};
use crate::{QUOTE, catalog, literal};

/// Whether an index begins with the first of `columns`.
pub(super) async fn has_index(conn: &mut Conn, table: &Table, columns: &[usize]) -> Result<bool> {
    let query = format!(
        "SELECT COLUMN_NAME FROM information_schema.STATISTICS {} \
         AND SEQ_IN_INDEX = 1 AND INDEX_TYPE = 'BTREE' AND IS_VISIBLE = 'YES' AND COLUMN_NAME IS NOT NULL",
        catalog::filter(std::slice::from_ref(&table.id))
    );
    let leading: Vec<String> = select(conn, &query).await?;
    Ok(leading.iter().any(|name| table.schema.position(name).as_ref() == columns.first()))
}

pub(super) async fn find(
    conn: &mut Conn,
    Table { id, schema }: &Table,
    columns: &[usize],
    rows: &RecordBatch,
    visit: &mut Visit<'_>,
) -> Result<()> {
    // The text protocol rounds a FLOAT, and gives a BIT as bytes.
    let selected = schema.columns.iter().map(|column| match column.data_type {
        LogicalType::Float | LogicalType::Double => format!("{} + 0e0", QUOTE.name(&column.name)),
        LogicalType::Bit { .. } => format!("{} + 0", QUOTE.name(&column.name)),
        _ => select_list(std::slice::from_ref(column), &[]),
    });
    let head =
        format!("SELECT {} FROM {} WHERE ", Vec::from_iter(selected).join(", "), QUOTE.table(id));
    for condition in literal::matching(schema, columns, &Cells::of(rows, schema), rows.num_rows()) {
        let mut found = conn.query_iter([head.as_bytes(), &condition].concat()).await.plainly()?;
        while let Some(row) = found.next().await.plainly()? {
            let cells = row.unwrap().into_iter();
            visit(
                Vec::from_iter(
                    cells.map(|cell| if let Value::Bytes(text) = cell { Some(text) } else { None }),
                )
                .into(),
            )?;
        }
    }
    Ok(())
}
