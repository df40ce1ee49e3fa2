//! Turns the log's DDL into events.

use anyhow::Result;
use millrace_model::{Ddl, Diagnostic, Position};

use super::statement::Query;
use super::stream::{Item, Log};
use crate::ddl::session::Session;
use crate::ddl::statement;
use crate::source::charsets;

/// A statement that may be DDL, with its place in the log.
pub(super) struct Logged {
    pub(super) query: Query,
    pub(super) start: Position,
    pub(super) gtid: Option<(String, u64)>,
    pub(super) end: Option<Position>,
}

impl Log {
    /// `None` for a statement that changes no table and no database.
    pub(super) async fn read_ddl(&self, logged: Logged) -> Result<Option<Ddl>> {
        let Logged { query: Query { text: bytes, database, settings }, start, gtid, end } = logged;
        let client = self.dialect.collations.get(&settings.client);
        let mut text = String::new();
        match client
            .filter(|client| !bytes.is_ascii() && !client.is_utf8() && client.charset != "binary")
        {
            Some(client) => {
                let charset =
                    charsets::load(&mut self.endpoint.connect().await?, &client.charset).await?;
                charset.decode(&bytes, &mut text);
            }
            None => text = String::from_utf8_lossy(&bytes).into(),
        }
        let session = Session { dialect: self.dialect.clone(), settings, database };
        let events = statement::events(&text, &session).map_err(|reason| {
            Diagnostic::new(format!(
                "cannot tell which tables the statement at {start} changes: {reason}: {text:.300}"
            ))
            .help("drop the target tables and run with `--restart`")
        })?;
        Ok((!events.is_empty()).then_some(Ddl { text, start, gtid, end, events }))
    }

    pub(crate) async fn ddl_between(&self, start: &Position, end: &Position) -> Result<Vec<Ddl>> {
        let mut found = Vec::new();
        if start.includes(end) {
            return Ok(found);
        }
        let mut stream = self.open(start.clone()).await?;
        while !stream.position.includes(end) {
            if let Item::Defines(logged) = stream.next().await? {
                found.extend(self.read_ddl(*logged).await?);
            }
        }
        Ok(found)
    }
}
