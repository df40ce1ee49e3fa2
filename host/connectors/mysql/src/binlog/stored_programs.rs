//! The views, triggers and routines through which a statement can reach tables that it does not name.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use millrace_model::TableId;
use mysql_async::Conn;

use crate::connect::{is_mariadb, select};
use crate::ddl::session::folded;
use crate::ddl::tokens::{Token, tokens};
use crate::literal;
use crate::trigger_rights::{TriggerRights, sees_all_routines};

/// As far as the user may see them. Names are in lower case.
pub(super) struct StoredPrograms {
    databases: HashSet<String>,
    programs: HashMap<(Kind, TableId), Program>,
    /// Programs have been read since [`StoredPrograms::take_news`] was last called.
    has_news: bool,
    pub(super) trigger_rights: TriggerRights,
    pub(super) sees_all_routines: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    View,
    /// All of one table, under that table's name.
    Triggers,
    /// A function or a procedure.
    Routine,
}

#[derive(Clone)]
pub(super) struct Program {
    pub(super) id: TableId,
    /// `None` if the user may not see them.
    pub(super) bodies: Option<Vec<Vec<Token>>>,
}

impl StoredPrograms {
    pub(super) async fn new(conn: &mut Conn) -> Result<Self> {
        Ok(StoredPrograms {
            databases: HashSet::new(),
            programs: HashMap::new(),
            has_news: false,
            trigger_rights: TriggerRights::load(conn).await?,
            sees_all_routines: sees_all_routines(conn).await?,
        })
    }

    pub(super) fn get(&self, kind: Kind, id: &TableId) -> Option<&Program> {
        self.programs.get(&(kind, folded(id)))
    }

    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Reads the programs in the databases of these names, unless it has done so.
    pub(super) async fn load(&mut self, conn: &mut Conn, names: &[TableId]) -> Result<()> {
        let databases = names.iter().map(|id| &id.database);
        let databases =
            literal::strings(databases.filter(|name| self.databases.insert((*name).clone())));
        if databases.is_empty() {
            return Ok(());
        }
        self.has_news = true;
        for (kind, database, name, body, table) in [
            (Kind::View, "TABLE_SCHEMA", "TABLE_NAME", "VIEW_DEFINITION", "VIEWS"),
            (
                Kind::Triggers,
                "EVENT_OBJECT_SCHEMA",
                "EVENT_OBJECT_TABLE",
                "ACTION_STATEMENT",
                "TRIGGERS",
            ),
            (Kind::Routine, "ROUTINE_SCHEMA", "ROUTINE_NAME", "ROUTINE_DEFINITION", "ROUTINES"),
        ] {
            let query = format!(
                "SELECT {database}, {name}, {body} FROM information_schema.{table} WHERE {database} IN ({databases})"
            );
            for (database, table, body) in
                select::<(String, String, Option<Vec<u8>>)>(conn, &query).await?
            {
                let id = TableId { database, table };
                let program = self
                    .programs
                    .entry((kind, folded(&id)))
                    .or_insert(Program { id, bodies: Some(Vec::new()) });
                match (&mut program.bodies, body.filter(|body| !body.is_empty())) {
                    (Some(bodies), Some(body)) => bodies.extend(readings(&body, is_mariadb(conn))),
                    (bodies, _) => *bodies = None,
                }
            }
        }
        Ok(())
    }
}

/// The catalog drops the escapes in a body's strings, so that a quote in one can hide the code after
/// it. The second reading takes nothing for a string or a comment.
fn readings(body: &[u8], is_mariadb: bool) -> [Vec<Token>; 2] {
    let text = String::from_utf8_lossy(body);
    let bare = text.replace(['\'', '"', '#', '-', '/'], " ");
    [&*text, &bare].map(|text| tokens(text, Default::default(), is_mariadb))
}
