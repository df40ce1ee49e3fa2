//! Whether `information_schema` shows triggers and routines to the connected user.

use anyhow::Result;
use millrace_model::TableId;
use mysql_async::Conn;

use crate::connect::{select, select_one};

/// The databases and tables on which the user has the TRIGGER right. `None` stands for all.
pub(crate) struct TriggerRights(Vec<(Option<String>, Option<String>)>);

impl TriggerRights {
    pub(crate) async fn load(conn: &mut Conn) -> Result<Self> {
        let levels = [
            ("NULL, NULL", "USER"),
            ("TABLE_SCHEMA, NULL", "SCHEMA"),
            ("TABLE_SCHEMA, TABLE_NAME", "TABLE"),
        ];
        let queries = levels.map(|(names, level)| {
            format!(
                "SELECT {names} FROM information_schema.{level}_PRIVILEGES \
                 WHERE PRIVILEGE_TYPE = 'TRIGGER' AND REPLACE(GRANTEE, '''', '') = CURRENT_USER()"
            )
        });
        Ok(TriggerRights(select(conn, &queries.join(" UNION ALL ")).await?))
    }

    pub(crate) fn cover(&self, id: &TableId) -> bool {
        self.0.iter().any(|(database, table)| {
            database.as_ref().is_none_or(|name| name.replace('\\', "") == id.database)
                && table.as_ref().is_none_or(|name| *name == id.table)
        })
    }
}

pub(crate) async fn sees_all_routines(conn: &mut Conn) -> Result<bool> {
    let query = "SELECT COUNT(*) > 0 FROM information_schema.USER_PRIVILEGES \
        WHERE PRIVILEGE_TYPE IN ('SELECT', 'SHOW_ROUTINE') AND REPLACE(GRANTEE, '''', '') = CURRENT_USER()";
    select_one(conn, query).await
}
