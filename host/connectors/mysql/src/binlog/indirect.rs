//! Writes that are logged as statements. The job cannot apply one, so it works out which tables the
//! write may have changed: by name, or through a view, a trigger or a stored function.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use millrace_model::{Event, LogPosition, TableId};
use mysql_async::Conn;

use super::definitions::{Logged, read_ddl};
use super::log::Log;
use super::position::BinlogPosition;
use super::statement::Write;
use super::stored_programs::{Kind, StoredPrograms};
use super::stream::Item;
use super::written::written_tables;
use crate::ddl::session::folded;
use crate::ddl::tokens::{Token, name_at, names_in, tokens};

/// What may stand before a bracket without being a stored function. Any other is taken for one.
const BUILT_IN: &str = "ALL AND ANY AS AVG BIT_XOR CAST CHAR COALESCE CONCAT CONCAT_WS CONV CONVERT COUNT CRC32 \
    EXISTS FROM IF IFNULL IN INDEX ISNULL JOIN LOWER MAX MIN NAME_CONST NOT NOW ON OR SELECT SUM UPPER USING \
    VALUE VALUES WHERE";

/// The tables that one write may have changed. Each text completes "it may reach the table ...".
/// None quotes the statement, whose values a transform may hide.
#[derive(Default)]
pub(super) struct Reach {
    /// By their names in lower case.
    tables: HashMap<TableId, String>,
    /// Why it may have changed any table that it has opened.
    any_table: Option<String>,
}

/// The server's stored programs, which are known only as they are now.
pub(super) struct Detours {
    conn: Conn,
    programs: StoredPrograms,
    /// Where the log ended once they had been read.
    as_of: BinlogPosition,
    /// The last statement up to there that may have removed a program, by the lower-case name of a
    /// table whose triggers those were, or of a database with no table's name.
    removals: HashMap<TableId, BinlogPosition>,
}

impl Reach {
    pub(super) fn way_to(&self, id: &TableId, write: &Write) -> Option<&String> {
        self.tables.get(&folded(id)).or(self.any_table.as_ref().filter(|_| has_opened(write, id)))
    }
}

pub(super) fn has_opened(write: &Write, id: &TableId) -> bool {
    write.opened_databases.as_ref().is_none_or(|databases| {
        databases.iter().any(|name| name.to_lowercase() == id.database.to_lowercase())
    })
}

/// Tables of the server and of pt-table-checksum have no triggers, and those writes call no stored
/// function. Hosted servers write their heartbeat in this way.
fn is_housekeeping(statement: &[Token], written: &[TableId]) -> bool {
    let has = |word| statement.iter().any(|token| token.is(word));
    let is_checksum = has("chunk_index") && has("this_crc")
        || has("chunk_time") && (has("master_crc") || has("source_crc"));
    let is_own = |id: &TableId| id.database == "mysql" || id.database == "percona" || is_checksum;
    !written.is_empty() && written.iter().all(is_own)
}

impl Detours {
    pub(super) async fn open(log: &Log, at: &BinlogPosition) -> Result<Self> {
        let mut conn = log.endpoint.connect().await?;
        let programs = StoredPrograms::new(&mut conn).await?;
        Ok(Detours { conn, programs, as_of: at.clone(), removals: HashMap::new() })
    }

    /// `at` is where the write's transaction starts.
    pub(super) async fn reach(
        &mut self,
        log: &Log,
        write: &Write,
        at: &BinlogPosition,
    ) -> Result<Reach> {
        if at.includes(&self.as_of) {
            (self.programs, self.as_of) = (StoredPrograms::new(&mut self.conn).await?, at.clone());
        }
        let (mut reach, mut relied_on) = (Reach::default(), HashSet::new());
        let is_housekeeping =
            is_housekeeping(&write.tokens, &written_tables(&write.tokens, &write.database));
        // Each piece of SQL with its default database, the way to it, and whether it is a view that is written.
        let mut waiting =
            vec![(write.tokens.clone(), write.database.clone(), "directly".to_owned(), false)];
        let mut visited = HashSet::new();
        while let Some((sql, database, way, is_written_view)) = waiting.pop() {
            let names = names_in(&sql, &database);
            let written =
                if is_written_view { names.clone() } else { written_tables(&sql, &database) };
            self.programs.load(&mut self.conn, &[&names[..], &written].concat()).await?;
            let unseen = self.unseen_detour(&sql, &written).filter(|_| !is_housekeeping);
            reach.any_table = reach.any_table.or(unseen);
            let read =
                names.iter().flat_map(|id| [(Kind::View, id, false), (Kind::Routine, id, false)]);
            let changed =
                written.iter().flat_map(|id| [(Kind::View, id, true), (Kind::Triggers, id, false)]);
            for (kind, id, is_written) in read.chain(changed) {
                relied_on.insert(TableId::new(id.database.to_lowercase(), ""));
                let Some(program) = self
                    .programs
                    .get(kind, id)
                    .filter(|_| visited.insert((kind, folded(id), is_written)))
                else {
                    continue;
                };
                let (noun, right) = match kind {
                    Kind::View => ("the view", "SHOW VIEW"),
                    Kind::Triggers => ("a trigger of", "TRIGGER"),
                    Kind::Routine => ("the routine", "global SELECT"),
                };
                let way = format!("through {noun} {}", program.id);
                match &program.bodies {
                    Some(bodies) => waiting.extend(bodies.iter().map(|body| {
                        (body.clone(), program.id.database.clone(), way.clone(), is_written)
                    })),
                    None => {
                        reach.any_table = Some(format!(
                            "{way}, which the user cannot read without the {right} right"
                        ))
                    }
                }
            }
            relied_on.extend(written.iter().map(folded));
            written.iter().for_each(|id| _ = reach.tables.entry(folded(id)).or_insert(way.clone()));
        }
        if self.programs.take_news() {
            self.note_removals(log).await?;
        }
        let is_removed =
            |name: &TableId| self.removals.get(name).is_some_and(|removal| removal.includes(at));
        if reach.any_table.is_none() && !is_housekeeping && relied_on.iter().any(is_removed) {
            reach.any_table =
                Some("through a view, trigger or function that has been changed since".into());
        }
        Ok(reach)
    }

    /// A way to other tables that the user's rights do not let the job rule out.
    fn unseen_detour(&self, sql: &[Token], written: &[TableId]) -> Option<String> {
        if let Some(id) = written.iter().find(|id| !self.programs.trigger_rights.cover(id)) {
            return Some(format!(
                "through a trigger of {id}, which the user cannot rule out without the TRIGGER right"
            ));
        }
        let is_call = |pair: &[Token]| {
            let is_harmless = |name: &str| {
                BUILT_IN.split(' ').any(|word| word.eq_ignore_ascii_case(name))
                    || written.iter().any(|id| id.table == name)
            };
            pair[1].is("(") && pair[0].name().is_some_and(|name| !is_harmless(name))
        };
        (!self.programs.sees_all_routines && sql.windows(2).any(is_call))
            .then(|| "through a stored function, which the user cannot rule out without the global SELECT right".into())
    }

    /// Reads the log ahead, up to its end.
    async fn note_removals(&mut self, log: &Log) -> Result<()> {
        let end = log.end(&mut self.conn).await?;
        if self.as_of.includes(&end) {
            return Ok(());
        }
        let mut stream = log.open(self.as_of.clone()).await?;
        while !stream.position.includes(&end) {
            if let Item::Defines(logged) = stream.next_before_end(log).await? {
                let start = logged.start.clone();
                let names = removed_by(log, *logged).await?;
                self.removals.extend(names.iter().map(|name| (folded(name), start.clone())));
            }
        }
        self.as_of = stream.position;
        Ok(())
    }
}

/// See [`Detours::removals`].
async fn removed_by(log: &Log, logged: Logged) -> Result<Vec<TableId>> {
    let (query, in_database) = (&logged.query, |name: &str| TableId::new(name, ""));
    let sql = tokens(&String::from_utf8_lossy(&query.text), query.settings, log.dialect.is_mariadb);
    let only_adds = matches!(&sql[..], [verb, next, ..] if verb.is("CREATE") && !next.is("OR"));
    let is_object = |token: &Token| {
        ["TABLE", "INDEX", "VIEW", "TRIGGER", "FUNCTION", "PROCEDURE"]
            .iter()
            .any(|word| token.is(word))
    };
    let program = sql
        .iter()
        .position(is_object)
        .filter(|&index| !sql[index].is("TABLE") && !sql[index].is("INDEX"));
    if let Some(index) = program {
        let names = (index..sql.len()).filter_map(|start| name_at(&sql[start..], &query.database));
        return Ok(names.filter(|_| !only_adds).map(|(id, _)| in_database(&id.database)).collect());
    }
    let events = read_ddl(log, logged).await?.into_iter().flat_map(|ddl| ddl.events);
    let removed = events.filter_map(|event| match event {
        Event::Drop(table) | Event::Rename { from: table, .. } => Some(table),
        Event::DropDatabase(name) => Some(in_database(&name)),
        _ => None,
    });
    Ok(removed.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_column_name_of_pt_table_checksum_makes_no_housekeeping() {
        for (sql, expected) in [
            ("REPLACE INTO d.t (chunk_index, this_cnt, this_crc) SELECT 1, 2, 3", true),
            ("UPDATE d.t SET chunk_time = 1, master_crc = 2", true),
            ("UPDATE d.t SET chunk_index = next_index()", false),
        ] {
            let statement = tokens(sql, Default::default(), false);
            assert_eq!(is_housekeeping(&statement, &[TableId::new("d", "t")]), expected, "{sql}");
        }
    }
}
