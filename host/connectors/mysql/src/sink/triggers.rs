//! Refuses targets with triggers, since MySQL has no way to turn them off for a session.

use std::collections::HashMap;

use anyhow::Result;
use millrace_model::{Table, TableId};
use millrace_sql::reactions::{TARGET_TRIGGERS, trigger_would_fire};
use mysql_async::prelude::Queryable;

use super::MySqlSink;
use crate::connect::{Plainly, select, select_one};
use crate::trigger_rights::TriggerRights;
use crate::{QUOTE, literal};

const REMEDY: &str =
    "drop it there, since the binlog has the rows that the source's triggers write";

impl MySqlSink {
    /// `tables` exist. Gives a warning if the user may not see all of their triggers.
    pub(super) async fn refuse_triggers(&mut self, tables: &[&Table]) -> Result<Option<String>> {
        if self.server.fires_triggers || tables.is_empty() {
            return Ok(None);
        }
        let ids = Vec::from_iter(tables.iter().map(|table| self.stored_id(&table.id)));
        let query = format!(
            "SELECT EVENT_OBJECT_SCHEMA, EVENT_OBJECT_TABLE, TRIGGER_NAME FROM information_schema.TRIGGERS \
             WHERE EVENT_OBJECT_SCHEMA IN ({})",
            literal::strings(ids.iter().map(|id| &id.database))
        );
        let triggers = select::<(String, String, String)>(&mut self.conn, &query).await?;
        let triggers: HashMap<_, _> = triggers
            .into_iter()
            .map(|(database, table, name)| (TableId { database, table }, name))
            .collect();
        let (rights, mut warning) = (TriggerRights::load(&mut self.conn).await?, None);
        for (id, table) in ids.iter().zip(tables) {
            let trigger = match triggers.get(id) {
                Some(name) => format!("the trigger `{name}`"),
                None if rights.cover(id) => continue,
                None if self.writing_opens_other_tables(table).await? => {
                    "a trigger that the user has no right to see".into()
                }
                None => {
                    warning = Some(format!(
                        "without the TRIGGER right in {}, the job cannot tell whether a trigger changes its rows; \
                         grant that, or set `{TARGET_TRIGGERS}: fire` on the sink",
                        self.endpoint
                    ));
                    continue;
                }
            };
            let table = format!("{id} in {}", self.endpoint);
            return Err(trigger_would_fire(&table, &trigger, REMEDY).into());
        }
        Ok(warning)
    }

    /// To explain a write, the server locks each table that its triggers use, and counts the locks.
    async fn writing_opens_other_tables(&mut self, table: &Table) -> Result<bool> {
        let Some(column) = table.schema.columns.first() else { return Ok(false) };
        let (name, column) = (QUOTE.table(&table.id), QUOTE.name(&column.name));
        let alone = self.locks_to_explain(&format!("SELECT {column} FROM {name}")).await?;
        let replace = format!("REPLACE INTO {name} ({column}) SELECT NULL FROM DUAL WHERE FALSE");
        let update = format!("UPDATE {name} SET {column} = {column}");
        Ok(self.locks_to_explain(&replace).await? > alone
            || self.locks_to_explain(&update).await? > alone)
    }

    /// Counts a second EXPLAIN, since the first may also lock the data dictionary.
    async fn locks_to_explain(&mut self, statement: &str) -> Result<u64> {
        const LOCKS: &str = "SHOW SESSION STATUS LIKE 'Handler_external_lock'";
        let mut counts = [0; 2];
        for count in &mut counts {
            self.conn.query_drop(format!("EXPLAIN {statement}")).await.plainly()?;
            *count = select_one::<(String, u64)>(&mut self.conn, LOCKS).await?.1;
        }
        Ok(counts[1] - counts[0])
    }
}
