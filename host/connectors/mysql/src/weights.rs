//! Asks a server which texts its collations take for equal.

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_array::{ArrayRef, BinaryArray};
use millrace_model::{Cells, LogicalType};
use mysql_async::{Conn, Row};

use crate::connect::{is_mariadb, select};
use crate::literal;

/// Keeps a query well under any `max_allowed_packet` in use.
const QUERY_BYTES: usize = 512 << 10;
/// Of a server without JSON_TABLE, which gives them as the columns of one row.
const QUERY_VALUES: usize = 1000;

/// The sort keys of `values`, each cut to `prefix` first.
pub(crate) async fn weights(
    conn: &mut Conn,
    data_type: &LogicalType,
    prefix: Option<u32>,
    values: &ArrayRef,
) -> Result<ArrayRef> {
    let has_json_table = conn.server_version() >= (8, 0, 4) && !is_mariadb(conn);
    let cells = Cells::new(values, data_type);
    let (mut weights, mut list) = (Vec::<Vec<u8>>::new(), String::new());
    for row in 0..values.len() {
        let digits = literal::hexadecimal(cells.get(row).bytes().unwrap_or_default());
        list += &match has_json_table {
            true => format!(",\"{digits}\""),
            false => format!(",{}", weight(&format!("x'{digits}'"), data_type, prefix)),
        };
        let is_full = list.len() >= QUERY_BYTES || !has_json_table && (row + 1) % QUERY_VALUES == 0;
        if !is_full && row + 1 < values.len() {
            continue;
        }
        let query = match has_json_table {
            true => format!(
                "SELECT {} FROM JSON_TABLE('[{}]', '$[*]' COLUMNS (hex LONGTEXT CHARACTER SET ascii PATH '$')) k",
                weight("UNHEX(hex)", data_type, prefix),
                &list[1..]
            ),
            false => format!("SELECT {}", &list[1..]),
        };
        for answer in select::<Row>(conn, &query).await? {
            weights.extend((0..answer.len()).filter_map(|index| answer.get_opt(index)?.ok()));
        }
        list.clear();
    }
    ensure!(
        weights.len() == values.len(),
        "the server gave {} sort keys for {} values",
        weights.len(),
        values.len()
    );
    Ok(Arc::new(BinaryArray::from_iter_values(weights)))
}

/// The SQL for the sort key of the value whose bytes are `bytes`.
fn weight(bytes: &str, data_type: &LogicalType, prefix: Option<u32>) -> String {
    let (mut expression, encoding) = (bytes.to_owned(), data_type.encoding());
    if let Some(encoding) = encoding {
        let arrives_in = data_type.raw_charset().unwrap_or("utf8mb4");
        expression =
            format!("CONVERT(CONVERT({expression} USING {arrives_in}) USING {})", encoding.charset);
    }
    if let Some(prefix) = prefix {
        expression = format!("LEFT({expression}, {prefix})");
    }
    let Some(encoding) = encoding else { return expression };
    let trim = if encoding.counts_trailing_spaces() { "" } else { "RTRIM" };
    format!("WEIGHT_STRING({trim}({expression}) COLLATE {})", encoding.collation)
}
