//! Finds out beforehand what the target would refuse.

use std::collections::HashMap;

use anyhow::Result;
use millrace_model::{Alteration, Diagnostic, TableId};
use mysql_async::prelude::Queryable;

use super::MySqlSink;
use crate::QUOTE;
use crate::connect::{Plainly, is_denied, reason, select};

/// Statements that need the rights to fill a table.
pub(super) fn writing(id: &TableId, exists: bool) -> Vec<String> {
    let table = QUOTE.table(id);
    let creation = (!exists).then(|| format!("CREATE TABLE {table} (a INT)"));
    [format!("REPLACE INTO {table} VALUES ()")].into_iter().chain(creation).collect()
}

impl MySqlSink {
    /// Why the user may not run `statements`. Preparing one checks its rights without running it.
    pub(super) async fn denial(&mut self, statements: &[String]) -> Result<Option<String>> {
        for statement in statements {
            match self.conn.prep(statement).await {
                Ok(statement) => self.conn.close(statement).await.plainly()?,
                Err(error) if is_denied(&error) => return Ok(Some(reason(&error))),
                Err(_) => {}
            }
        }
        Ok(None)
    }

    pub(super) async fn check_removals(&mut self, steps: &[Alteration]) -> Result<()> {
        let mut removals: Vec<_> =
            steps.iter().filter(|step| !matches!(step, Alteration::Custom { .. })).collect();
        if removals.is_empty() {
            return Ok(());
        }
        let tables = removals.iter().map(|step| (step.table(), step.clears()));
        self.check_writes(tables.collect()).await?;
        // That is a plain DELETE.
        removals.retain(|step| !matches!(step, Alteration::ClearPartition { .. }));
        self.check_drops(removals.iter().map(|step| step.table()).collect()).await?;
        // Only MySQL's own tables can be emptied or dropped, and only while no other refers to them.
        let query = "SELECT UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME, CONCAT('the foreign key `', CONSTRAINT_NAME, '` of ', TABLE_NAME, ' refers to it') \
            FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE (CONSTRAINT_SCHEMA, TABLE_NAME) <> (UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME) \
            UNION ALL SELECT TABLE_SCHEMA, TABLE_NAME, 'it is a view' FROM information_schema.VIEWS";
        let obstacles =
            select::<(String, String, String)>(&mut self.conn, query).await?.into_iter();
        let obstacles: HashMap<_, _> =
            obstacles.map(|(database, table, why)| (TableId { database, table }, why)).collect();
        match removals
            .iter()
            .find_map(|step| obstacles.get_key_value(&self.stored_id(step.table())))
        {
            Some((id, why)) => Err(Diagnostic::new(format!(
                "the save mode cannot replace {id} in {}: {why}",
                self.endpoint
            ))
            .help("drop that first, or choose another `save-mode` for the table")
            .into()),
            None => Ok(()),
        }
    }

    /// Preparing a DROP checks nothing, so this asks to truncate a table that does not exist.
    async fn check_drops(&mut self, tables: Vec<&TableId>) -> Result<()> {
        let query = "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLE_PRIVILEGES WHERE PRIVILEGE_TYPE = 'DROP'";
        let one_by_one: Vec<(String, String)> = select(&mut self.conn, query).await?;
        let rest = tables
            .into_iter()
            .filter(|id| !one_by_one.contains(&(id.database.clone(), id.table.clone())));
        for (database, id) in
            rest.map(|id| (QUOTE.name(&id.database), id)).collect::<HashMap<_, _>>()
        {
            if self
                .conn
                .query_drop(format!("TRUNCATE {database}._millrace_probe"))
                .await
                .is_err_and(|error| is_denied(&error))
            {
                return Err(Diagnostic::new(format!(
                    "the save mode cannot replace {id} in {}: the user may not drop it",
                    self.endpoint
                ))
                .help(format!("run `GRANT ALTER, DROP ON {database}.* TO ...` there"))
                .into());
            }
        }
        Ok(())
    }

    /// Each table comes with whether it exists.
    pub(super) async fn check_writes(&mut self, tables: Vec<(&TableId, bool)>) -> Result<()> {
        // One probe settles the whole server or a whole database, unless rights are granted table by table.
        let mut granted = HashMap::new();
        if tables.is_empty()
            || self.denial(&writing(&TableId::new("_millrace_probe", "t"), false)).await?.is_none()
        {
            return Ok(());
        }
        for (id, exists) in tables {
            if !granted.contains_key(&id.database) {
                let denial = self
                    .denial(&writing(&TableId::new(&id.database, "_millrace_probe"), false))
                    .await?;
                granted.insert(&id.database, denial.is_none());
            }
            if !granted[&id.database]
                && let Some(denial) = self.denial(&writing(id, exists)).await?
            {
                return Err(Diagnostic::new(format!(
                    "cannot write {id} to {}: {denial}",
                    self.endpoint
                ))
                .help(format!(
                    "run `GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON {}.* TO ...` there",
                    QUOTE.name(&id.database)
                ))
                .into());
            }
        }
        Ok(())
    }
}
