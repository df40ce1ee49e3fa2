//! Turns the log's DDL into events.

use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Ddl, LogPosition, Position};

use super::log::Log;
use super::position::BinlogPosition;
use super::statement::Query;
use super::stream::Item;
use crate::charsets;
use crate::ddl::session::Session;
use crate::ddl::statement;

/// A statement that may be DDL, with its place in the log.
pub(super) struct Logged {
    pub(super) query: Query,
    pub(super) start: BinlogPosition,
    pub(super) gtid: Option<(String, u64)>,
    pub(super) end: Option<BinlogPosition>,
}

/// `None` for a statement that changes no table and no database.
pub(super) async fn read_ddl(log: &Log, logged: Logged) -> Result<Option<Ddl>> {
    let Logged { query: Query { text: bytes, database, settings }, start, gtid, end } = logged;
    let client = log.dialect.collations.get(&settings.client);
    let mut text = String::new();
    match client
        .filter(|client| !bytes.is_ascii() && !client.is_utf8() && client.charset != "binary")
    {
        Some(client) => {
            let charset =
                charsets::load(&mut log.endpoint.connect().await?, &client.charset).await?;
            charset.decode(&bytes, &mut text);
        }
        None => text = String::from_utf8_lossy(&bytes).into(),
    }
    let session = Session { dialect: log.dialect.clone(), settings, database };
    let events = statement::events(&text, &session);
    let (ddl_start, end) = (start.clone().into(), end.map(Position::from));
    let precedes = Arc::new(move |position: &Position| {
        let position = position.get::<BinlogPosition>();
        position.is_ok_and(|position| position.covers(&start, gtid.as_ref()))
    });
    Ok((!events.is_empty()).then_some(Ddl { text, start: ddl_start, precedes, end, events }))
}

pub(crate) async fn ddl_between(
    log: &Log,
    start: &BinlogPosition,
    end: &BinlogPosition,
) -> Result<Vec<Ddl>> {
    let mut found = Vec::new();
    if start.includes(end) {
        return Ok(found);
    }
    let mut stream = log.open(start.clone()).await?;
    while !stream.position.includes(end) {
        if let Item::Defines(logged) = stream.next_before_end(log).await? {
            found.extend(read_ddl(log, *logged).await?);
        }
    }
    Ok(found)
}
