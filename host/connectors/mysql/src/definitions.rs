//! Reads the rules of some tables, and the views, routines, triggers and events of their databases.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use millrace_model::TableId;
use millrace_model::definitions::{Definitions, Omission, ProgramKind, Rule};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use crate::connect::{Endpoint, Plainly, is_denied, is_mariadb, select, select_one};
use crate::ddl::program::{Objects, read_program};
use crate::ddl::rules::rules_of;
use crate::ddl::session::folded;
use crate::trigger_rights::{TriggerRights, sees_all_routines};
use crate::{QUOTE, catalog, literal};

/// The names of a server's objects. Those of routines have no case, and those of tables may have none.
struct Names {
    relations: BTreeSet<TableId>,
    /// By their lower case. A table or a view has the kind of a view.
    by_lower_case: BTreeMap<(ProgramKind, TableId), TableId>,
    relations_have_case: bool,
}

impl Objects for Names {
    fn relation(&self, id: &TableId) -> Option<TableId> {
        let caseless = || self.routine(ProgramKind::View, id).filter(|_| !self.relations_have_case);
        self.relations.get(id).cloned().or_else(caseless)
    }

    fn routine(&self, kind: ProgramKind, id: &TableId) -> Option<TableId> {
        self.by_lower_case.get(&(kind, folded(id))).cloned()
    }
}

/// A connection that gets every definition in UTF-8, whatever it was written in.
pub(crate) async fn connect(endpoint: &Endpoint) -> Result<Conn> {
    let mut conn = endpoint.connect().await?;
    conn.query_drop("SET character_set_results = utf8mb4, sql_quote_show_create = 1")
        .await
        .plainly()
        .map(|()| conn)
}

/// The programs that the user can see, in all databases. Triggers are in the order in which they fire.
pub(crate) async fn list_programs(conn: &mut Conn) -> Result<Vec<(ProgramKind, TableId)>> {
    let mut programs = Vec::new();
    for (kind, names, rest) in [
        (
            ProgramKind::Function,
            "ROUTINE_SCHEMA, ROUTINE_NAME",
            "ROUTINES WHERE ROUTINE_TYPE = 'FUNCTION' ORDER BY 1, 2",
        ),
        (
            ProgramKind::Procedure,
            "ROUTINE_SCHEMA, ROUTINE_NAME",
            "ROUTINES WHERE ROUTINE_TYPE = 'PROCEDURE' ORDER BY 1, 2",
        ),
        (
            ProgramKind::View,
            "TABLE_SCHEMA, TABLE_NAME",
            "TABLES WHERE TABLE_TYPE = 'VIEW' ORDER BY 1, 2",
        ),
        (
            ProgramKind::Trigger,
            "TRIGGER_SCHEMA, TRIGGER_NAME",
            "TRIGGERS ORDER BY ACTION_ORDER, 1, 2",
        ),
        (ProgramKind::Event, "EVENT_SCHEMA, EVENT_NAME", "EVENTS ORDER BY 1, 2"),
    ] {
        let rows = select::<(String, String)>(
            conn,
            &format!("SELECT {names} FROM information_schema.{rest}"),
        )
        .await?;
        programs
            .extend(rows.into_iter().map(|(database, name)| (kind, TableId::new(database, name))));
    }
    Ok(programs)
}

pub(crate) async fn rules(conn: &mut Conn, id: &TableId) -> Result<Vec<Rule>> {
    let row = conn
        .query_first::<Row, _>(format!("SHOW CREATE TABLE {}", QUOTE.table(id)))
        .await
        .plainly();
    let shown = row.and_then(|row| {
        row.and_then(|row| text_of(&row, "Create Table")).context("the server does not show it")
    });
    let rules =
        shown.and_then(|shown| rules_of(id, &shown, is_mariadb(conn)).map_err(|why| anyhow!(why)));
    rules.with_context(|| format!("cannot read the definition of {id}"))
}

fn text_of(row: &Row, column: &str) -> Option<String> {
    let bytes: Option<Vec<u8>> = row.get_opt(column)?.ok()?;
    Some(String::from_utf8_lossy(&bytes?).into())
}

pub(crate) async fn read(endpoint: &Endpoint, tables: &[TableId]) -> Result<Definitions> {
    let (mut conn, mut definitions) = (connect(endpoint).await?, Definitions::default());
    for id in tables {
        definitions.rules.insert(id.clone(), rules(&mut conn, id).await?);
    }
    let (programs, mut relations) = (
        list_programs(&mut conn).await?,
        BTreeSet::from_iter(catalog::list_tables(&mut conn).await?),
    );
    relations.extend(catalog::list_uncopyable(&mut conn).await?.into_iter().map(|other| other.id));
    let all =
        programs.iter().cloned().chain(relations.iter().map(|id| (ProgramKind::View, id.clone())));
    // Every server has its own databases, so a program may use those as they are.
    let all =
        all.filter(|(_, id)| !catalog::OWN_DATABASES.contains(&literal::string(&id.database)));
    let by_lower_case = all.map(|(kind, id)| ((kind, folded(&id)), id)).collect();
    let relations_have_case = select_one(&mut conn, "SELECT @@lower_case_table_names = 0").await?;
    let names = Names { relations, by_lower_case, relations_have_case };

    let databases = BTreeSet::from_iter(tables.iter().map(|id| &id.database));
    for (kind, id) in programs.into_iter().filter(|(_, id)| databases.contains(&id.database)) {
        let row = match conn
            .query_first::<Row, _>(format!("SHOW CREATE {kind} {}", QUOTE.table(&id)))
            .await
        {
            Err(error) if is_denied(&error) => None,
            row => row.plainly().with_context(|| format!("cannot read the {kind} {id}"))?,
        };
        let column = if kind == ProgramKind::Trigger {
            "SQL Original Statement".into()
        } else {
            format!("Create {kind:?}")
        };
        let Some((shown, row)) = row.and_then(|row| text_of(&row, &column).zip(Some(row))) else {
            let grant = if kind == ProgramKind::View {
                format!("SHOW VIEW ON {}.*", QUOTE.name(&id.database))
            } else {
                "SELECT ON *.*".into()
            };
            definitions
                .unreadable
                .push(Omission { what: format!("the {kind} {id}"), reason: lacks(&grant) });
            continue;
        };
        let settings = ["sql_mode", "time_zone", "collation_connection"]
            .into_iter()
            .filter_map(|name| Some((name, text_of(&row, name)?)));
        definitions.programs.push(read_program(
            (kind, id),
            &shown,
            settings.collect(),
            &names,
            is_mariadb(&conn),
        ));
    }
    for database in databases {
        definitions.unreadable.extend(invisible(&mut conn, database, tables).await?);
    }
    Ok(definitions)
}

fn lacks(grant: &str) -> String {
    format!("the source's user needs `GRANT {grant}`")
}

/// Without these rights, the server lists no such programs and says nothing of them.
async fn invisible(conn: &mut Conn, database: &str, tables: &[TableId]) -> Result<Vec<Omission>> {
    let (name, mut omissions) = (QUOTE.name(database), Vec::new());
    let rights = TriggerRights::load(conn).await?;
    if tables.iter().any(|id| id.database == database && !rights.cover(id)) {
        omissions.push(Omission {
            what: format!("any triggers in {database}"),
            reason: lacks(&format!("TRIGGER ON {name}.*")),
        });
    }
    match conn.query_drop(format!("SHOW EVENTS FROM {name}")).await {
        Err(error) if is_denied(&error) => omissions.push(Omission {
            what: format!("any events in {database}"),
            reason: lacks(&format!("EVENT ON {name}.*")),
        }),
        result => result.plainly()?,
    }
    if !sees_all_routines(conn).await? {
        omissions.push(Omission {
            what: format!("any routines of other users in {database}"),
            reason: lacks("SELECT ON *.*"),
        });
    }
    Ok(omissions)
}
