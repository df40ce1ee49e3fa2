//! Sends a batch's rows, by LOAD DATA or INSERT, and takes each warning for an error.

use anyhow::{Result, anyhow};
use arrow_array::RecordBatch;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use millrace_model::{Cells, Deadlock, Unstorable};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::rows::Destination;
use super::{DEADLOCK, Server};
use crate::connect::{error_code, reason, select};

/// The smallest `max_allowed_packet` in common use is 1 MB.
const PACKET_BYTES: usize = 512 << 10;
/// NULL, duplicate, range, cut, wrong value, too long, geometry, foreign key, SIGNAL, JSON, SRID, check.
const ROW_ERRORS: [u16; 16] = [
    1048, 1062, 1263, 1264, 1265, 1292, 1366, 1406, 1416, 1452, 1644, 3140, 3144, 3157, 3643, 3819,
];

pub(super) async fn write_rows(
    conn: &mut Conn,
    server: &Server,
    to: &Destination<'_>,
    batch: &RecordBatch,
) -> Result<()> {
    let cells = Cells::of(batch, &to.table.schema);
    let load = to.load.as_ref().filter(|_| server.local_infile);
    let (loaded, inserted): (Vec<usize>, Vec<usize>) =
        (0..batch.num_rows()).partition(|&row| load.is_some() && !to.needs_statement(&cells, row));
    if let (Some(load), [_, ..]) = (load, &loaded[..]) {
        let mut file = Vec::new();
        loaded.iter().try_for_each(|&row| to.write_line(&mut file, &cells, row))?;
        let (file, size) = (Bytes::from(file), packet_bytes(server));
        let packets = (0..file.len())
            .step_by(size)
            .map(move |start| Ok(file.slice(start..file.len().min(start + size))));
        conn.set_infile_handler(async move { Ok(stream::iter(packets).boxed()) });
        execute(conn, load.as_bytes(), to, &loaded).await?;
    }
    insert(conn, server, to, &cells, &inserted).await
}

async fn insert(
    conn: &mut Conn,
    server: &Server,
    to: &Destination<'_>,
    cells: &[Cells<'_>],
    rows: &[usize],
) -> Result<()> {
    let (head, tail) = (to.insert.0.as_bytes(), to.insert.1.as_bytes());
    let (mut statement, mut tuple, mut first) = (Vec::new(), Vec::new(), 0);
    for (position, &row) in rows.iter().enumerate() {
        tuple.clear();
        to.write_tuple(&mut tuple, cells, row)?;
        if head.len() + tuple.len() + tail.len() + 2 >= server.max_packet_bytes {
            let reason =
                format!("takes {} bytes, more than the target's max_allowed_packet", tuple.len());
            let help = "run `SET GLOBAL max_allowed_packet = 1073741824` on the target".into();
            return Err(Unstorable { column: None, row: Some(row), reason, help }.into());
        }
        if position > first && statement.len() + tuple.len() + tail.len() > packet_bytes(server) {
            statement.extend_from_slice(tail);
            execute(conn, &statement, to, &rows[first..position]).await?;
            statement.clear();
            first = position;
        }
        statement.extend_from_slice(if position == first { head } else { b"," });
        statement.extend_from_slice(&tuple);
    }
    if !statement.is_empty() {
        statement.extend_from_slice(tail);
        execute(conn, &statement, to, &rows[first..]).await?;
    }
    Ok(())
}

fn packet_bytes(server: &Server) -> usize {
    PACKET_BYTES.min(server.max_packet_bytes / 2)
}

/// Runs a statement that writes `rows` of a batch, and takes a warning for an error.
async fn execute(
    conn: &mut Conn,
    statement: &[u8],
    to: &Destination<'_>,
    rows: &[usize],
) -> Result<()> {
    let complaint = match conn.query_drop(statement).await {
        Ok(()) if conn.get_warnings() == 0 => return Ok(()),
        Ok(()) => {
            let warnings: Vec<(String, u32, Vec<u8>)> =
                select(conn, "SHOW WARNINGS LIMIT 1").await?;
            let describe = |(_, code, text): &(_, _, Vec<u8>)| {
                format!("{} (MySQL warning {code})", String::from_utf8_lossy(text))
            };
            warnings.first().map_or("the server gave a warning".into(), describe)
        }
        Err(error) if error_code(&error) == Some(DEADLOCK) => return Err(Deadlock.into()),
        Err(error) if error_code(&error).is_some_and(|code| ROW_ERRORS.contains(&code)) => {
            reason(&error)
        }
        Err(error) => return Err(anyhow!(reason(&error))),
    };
    let number = complaint
        .rsplit_once(" at row ")
        .and_then(|(_, rest)| rest.split([' ', '.']).next()?.parse::<usize>().ok());
    let row = number.and_then(|number| rows.get(number.checked_sub(1)?)).copied();
    let column = to
        .table
        .schema
        .columns
        .iter()
        .position(|column| complaint.contains(&format!("column '{}'", column.name)));
    let help = millrace_sql::MAKE_ROOM.into();
    Err(Unstorable { column, row, reason: format!("the target refuses: {complaint}"), help }.into())
}
