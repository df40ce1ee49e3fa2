//! Reads rows by their keys.

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Cells, ErrorKind, Table, arrow_schema};
use mysql_async::Conn;

use super::column_check::keeps_columns;
use super::reader::read_rows;
use crate::columns::{Extent, select_list};
use crate::connect::{Plainly, read_error};
use crate::wire::Wire;
use crate::{QUOTE, catalog, literal};

const MOST_BYTES: usize = 64 << 20;

/// `None` if DDL has changed the table, or the rows are too large. Leaves a transaction open on `wire`.
pub(super) async fn rows_by_key(
    (wire, control): (&mut Wire, &mut Conn),
    table: &Table,
    keys: &RecordBatch,
) -> Result<Option<RecordBatch>> {
    let (Table { id, schema }, mut batches, mut bytes) = (table, Vec::new(), 0);
    // From its first query on, the transaction holds DDL off the table, so the columns stay as checked.
    wire.execute("START TRANSACTION READ ONLY").await.plainly()?;
    let head =
        format!("SELECT {} FROM {} WHERE ", select_list(&schema.columns, &[]), QUOTE.table(id));
    let (cells, key) = (Cells::of(keys, schema), schema.key_columns());
    let locked = wire.execute(&format!("DO (SELECT 1 FROM {} LIMIT 1)", QUOTE.table(id))).await;
    match locked.map_err(read_error) {
        Err(error) if ErrorKind::of(&error) == ErrorKind::StalePlan => return Ok(None),
        result => result?,
    }
    let present = catalog::describe_columns(control, std::slice::from_ref(id)).await?;
    if !present.get(id).is_some_and(|now| keeps_columns(&schema.columns, &now.schema.columns)) {
        return Ok(None);
    }
    for condition in literal::matching(schema, &key, &cells, keys.num_rows()) {
        wire.query([head.as_bytes(), &condition].concat()).await.map_err(read_error)?;
        let mut is_full = true;
        while is_full {
            let rows;
            (rows, is_full) = read_rows(wire, table, &mut Extent::default()).await?;
            bytes += rows.get_array_memory_size();
            batches.extend((bytes <= MOST_BYTES).then_some(rows));
        }
        if bytes > MOST_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(arrow_select::concat::concat_batches(&arrow_schema(schema), &batches)?))
}
