//! Asks the target which keys its collations take for equal.

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_array::{ArrayRef, BinaryArray};
use millrace_model::{Cells, Schema};
use mysql_async::Conn;

use crate::connect::select;
use crate::literal;

/// Keeps a query well under any `max_allowed_packet` in use.
const QUERY_BYTES: usize = 512 << 10;

/// The sort keys of the values of one part of a table's key, cut to the part's prefix.
pub(super) async fn weights(
    conn: &mut Conn,
    schema: &Schema,
    part: usize,
    values: &ArrayRef,
) -> Result<ArrayRef> {
    let column = &schema.columns[schema.key_columns()[part]];
    let mut expression = "UNHEX(hex)".to_owned();
    let encoding = column.data_type.encoding();
    if let Some(encoding) = encoding {
        let arrives_in = column.data_type.raw_charset().unwrap_or("utf8mb4");
        expression =
            format!("CONVERT(CONVERT({expression} USING {arrives_in}) USING {})", encoding.charset);
    }
    if let Some(prefix) = schema.key_parts()[part].prefix {
        expression = format!("LEFT({expression}, {prefix})");
    }
    if let Some(encoding) = encoding {
        // Only the collations of Unicode 9 count trailing spaces.
        let trim = if encoding.collation.contains("_0900_") { "" } else { "RTRIM" };
        expression = format!("WEIGHT_STRING({trim}({expression}) COLLATE {})", encoding.collation);
    }

    let cells = Cells::new(values, &column.data_type);
    let (mut weights, mut list) = (Vec::<Vec<u8>>::new(), String::new());
    for row in 0..values.len() {
        list +=
            &format!(",\"{}\"", literal::hexadecimal(cells.get(row).bytes().unwrap_or_default()));
        if list.len() >= QUERY_BYTES || row + 1 == values.len() {
            let query = format!(
                "SELECT {expression} FROM JSON_TABLE('[{}]', '$[*]' COLUMNS (\
                 hex LONGTEXT CHARACTER SET ascii PATH '$')) k",
                &list[1..]
            );
            weights.extend(select::<Vec<u8>>(conn, &query).await?);
            list.clear();
        }
    }
    ensure!(
        weights.len() == values.len(),
        "the server gave {} sort keys for {} values",
        weights.len(),
        values.len()
    );
    Ok(Arc::new(BinaryArray::from_iter_values(weights)))
}
