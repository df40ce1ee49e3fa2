//! Saves a table's rows in the archive: by renaming it if nothing hangs on it, and else by a copy.

use anyhow::Result;
use millrace_model::{Archival, Catalog, Diagnostic, Fate, Schema, Table, TableId};

use super::{MySqlSink, alter, ddl, rights};
use crate::connect::select_one;
use crate::{QUOTE, literal};

pub(super) fn grant(database: &str) -> String {
    format!(
        "run `GRANT CREATE, ALTER, DROP, SELECT, INSERT, UPDATE, DELETE ON {}.* TO ...` there, and grant ALTER and DROP on the targets",
        QUOTE.name(database)
    )
}

impl MySqlSink {
    pub(super) async fn check_archive_rights(&mut self, to: &TableId) -> Result<()> {
        match self.denial(&rights::writing(to, false)).await? {
            Some(denial) => {
                let message = format!("cannot keep an archive in {}: {denial}", self.endpoint);
                Err(Diagnostic::new(message).help(grant(&to.database)).into())
            }
            None => Ok(()),
        }
    }

    /// `actual` is the schema of the table that is archived.
    pub(super) async fn archive_statements(
        &mut self,
        archival: &Archival,
        actual: &Schema,
    ) -> Result<Vec<Vec<u8>>> {
        let Archival { table, to, shard, fate, .. } = archival;
        if self.exist(std::slice::from_ref(to)).await? == [true] {
            return Ok(Vec::new());
        }
        let scratch = TableId::new(&to.database, format!("{}_new", to.table));
        let [name, to_name, scratch_name] = [table, to, &scratch].map(|id| QUOTE.table(id));
        let mut statements = vec![
            format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&to.database)),
            format!("DROP TABLE IF EXISTS {scratch_name}"),
        ];
        let can_move = archival.may_move() && !self.has_attachments(table).await?;
        statements.extend(match fate {
            Fate::Dropped if can_move => vec![format!("RENAME TABLE {name} TO {to_name}")],
            Fate::Emptied if can_move => vec![
                format!("CREATE TABLE {scratch_name} LIKE {name}"),
                format!("RENAME TABLE {name} TO {to_name}, {scratch_name} TO {name}"),
            ],
            _ => {
                let saved = actual.restricted(|column| archival.has_column(&column.name));
                let (schema, columns) =
                    (Schema { indexes: Vec::new(), ..saved.clone() }, QUOTE.columns(&saved));
                vec![
                    ddl::create_table(&Table { id: scratch, schema }),
                    format!(
                        "INSERT INTO {scratch_name} ({columns}) SELECT {columns} FROM {name}{}",
                        alter::only(shard)
                    ),
                    format!("RENAME TABLE {scratch_name} TO {to_name}"),
                ]
            }
        });
        Ok(statements.into_iter().map(Vec::from).collect())
    }

    /// Triggers, foreign keys and checks would follow a table into the archive.
    async fn has_attachments(&mut self, id: &TableId) -> Result<bool> {
        let id = self.stored_id(id);
        let name = format!("({}, {})", literal::string(&id.database), literal::string(&id.table));
        let query = format!(
            "SELECT {name} IN (SELECT EVENT_OBJECT_SCHEMA, EVENT_OBJECT_TABLE FROM information_schema.TRIGGERS) \
             OR {name} IN (SELECT UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS) \
             OR {name} IN (SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLE_CONSTRAINTS \
             WHERE CONSTRAINT_TYPE IN ('FOREIGN KEY', 'CHECK'))"
        );
        select_one(&mut self.conn, &query).await
    }
}
