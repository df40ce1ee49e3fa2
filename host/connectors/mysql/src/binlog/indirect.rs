//! Writes that are logged as statements. The job cannot apply one, so it stops if one may have
//! changed a selected table: by name, or through a view, a trigger or a stored function.

use std::collections::HashSet;

use anyhow::Result;
use millrace_model::{Diagnostic, TableId};

use super::position::BinlogPosition;
use super::statement::Write;
use super::stream::Log;
use crate::connect::select;
use crate::literal;
use crate::trigger_rights::TriggerRights;

const USE_ROWS: &str = "have every session use `binlog_format = ROW`";
/// Its tables can have no triggers. Hosted servers write their heartbeat there as a statement.
const SYSTEM_DATABASE: &str = "mysql";

/// Without case, as some servers compare names.
fn folded(id: &TableId) -> TableId {
    TableId::new(id.database.to_lowercase(), id.table.to_lowercase())
}

/// The errors leave the statement's text out: it has values, which a transform may hide.
pub(super) async fn check_statement(
    log: &Log,
    write: &Write,
    selected: &[&TableId],
    at: &BinlogPosition,
) -> Result<()> {
    let names: HashSet<_> = write.names.iter().map(folded).collect();
    if let Some(id) = selected.iter().find(|id| names.contains(&folded(id))) {
        let message = format!("a write to {id} at {at} is logged as a statement, not as rows");
        let help = format!("{USE_ROWS}, then {}", Diagnostic::resnapshot(id));
        return Err(Diagnostic::new(message).help(help).into());
    }
    let is_opened = |id: &TableId| {
        write.opened_databases.as_ref().is_none_or(|databases| {
            databases.iter().any(|name| name.to_lowercase() == id.database.to_lowercase())
        })
    };
    let in_reach = Vec::from_iter(selected.iter().filter(|id| is_opened(id)));
    if in_reach.is_empty() {
        return Ok(());
    }
    let Some(detour) = find_detour(log, write, &names).await? else { return Ok(()) };
    let flags = Vec::from_iter(in_reach.iter().map(|id| format!("--resnapshot {id}")));
    let message = format!(
        "a write at {at} is logged as a statement, not as rows, and may reach a selected table through {detour}"
    );
    let help = format!("{USE_ROWS}, then run once with `{}`", flags.join(" "));
    Err(Diagnostic::new(message).help(help).into())
}

/// Describes something by which the statement may write to a table that it does not name.
async fn find_detour(log: &Log, write: &Write, names: &HashSet<TableId>) -> Result<Option<String>> {
    if write.is_function_call {
        return Ok(Some("a stored function".into()));
    }
    let databases = write.names.iter().map(|id| &id.database).collect::<HashSet<_>>();
    let databases = literal::strings(databases);
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, IF(TABLE_TYPE = 'VIEW', 'the view', NULL) \
         FROM information_schema.TABLES WHERE TABLE_SCHEMA IN ({databases}) \
         UNION ALL SELECT EVENT_OBJECT_SCHEMA, EVENT_OBJECT_TABLE, 'a trigger of' \
         FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA IN ({databases}) \
         UNION ALL SELECT ROUTINE_SCHEMA, ROUTINE_NAME, 'the function' \
         FROM information_schema.ROUTINES WHERE ROUTINE_TYPE = 'FUNCTION' AND ROUTINE_SCHEMA IN ({databases})"
    );
    let mut conn = log.endpoint.connect().await?;
    let mut tables = Vec::new();
    for (database, table, kind) in
        select::<(String, String, Option<String>)>(&mut conn, &query).await?
    {
        let id = TableId { database, table };
        match kind {
            _ if !names.contains(&folded(&id)) => {}
            Some(kind) => return Ok(Some(format!("{kind} {id}"))),
            None => tables.push(id),
        }
    }
    let rights = TriggerRights::load(&mut conn).await?;
    let unseen = tables.iter().find(|id| id.database != SYSTEM_DATABASE && !rights.cover(id));
    Ok(match unseen {
        Some(id) => Some(format!(
            "a trigger of {id}, which the user cannot rule out without the TRIGGER right"
        )),
        None if tables.is_empty()
            && !names.iter().any(|id| id.database == SYSTEM_DATABASE)
            && !rights.cover_all() =>
        {
            Some("a table or view that the user has no right to see".into())
        }
        None => None,
    })
}
