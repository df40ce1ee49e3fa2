//! Which tables a statement changes, and in what way. Their definitions are read later, if at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_model::{Edit, Edited, Encoding, Event, Schema, TableId};

use super::Read;
use super::edit::Definition;
use super::options::TableOptions;
use super::session::Session;
use super::tokens::{Cursor, Token, names_in, tokens};

pub(crate) fn events(text: &str, session: &Session) -> Vec<Event> {
    let tokens = tokens(text, session.settings, session.dialect.is_mariadb);
    let mut reader = Reader { cursor: Cursor(&tokens), session, events: Vec::new() };
    let Err(reason) = reader.statement() else { return reader.events };
    let names = names_in(&tokens, &session.database).into_iter();
    let tables = BTreeSet::from_iter(names.map(|id| session.dialect.names.table(id)));
    let edit = Arc::new(Unreadable(reason));
    tables.into_iter().map(|table| Event::Alter { table, edit: edit.clone() }).collect()
}

/// What a statement that cannot be read may have done to any table that it names.
struct Unreadable(String);

impl Edit for Unreadable {
    fn apply(&self, _: &Schema, _: Option<&Encoding>) -> Read<Option<Edited>> {
        Err(self.0.clone())
    }

    fn changes_cascades(&self) -> bool {
        true
    }
}

struct Reader<'a> {
    cursor: Cursor<'a>,
    session: &'a Session,
    events: Vec<Event>,
}

impl Reader<'_> {
    fn statement(&mut self) -> Read<()> {
        if self.cursor.eat("SET STATEMENT") {
            while !self.cursor.0.is_empty() && !self.cursor.eat("FOR") {
                self.cursor.skip();
            }
        }
        let Some(verb) = self.cursor.eat_any(&["CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE"])
        else {
            return Ok(());
        };
        let replaces = self.cursor.eat("OR REPLACE");
        self.cursor.eat_any(&["ONLINE", "OFFLINE"]);
        let ignores = self.cursor.eat("IGNORE");
        let kind = self.cursor.eat_any(&["UNIQUE", "FULLTEXT", "SPATIAL"]);
        let object = self.cursor.eat_any(&["TABLES", "TABLE", "INDEX", "DATABASE", "SCHEMA"]);
        let is_conditional = self.cursor.eat_any(&["IF NOT EXISTS", "IF EXISTS"]).is_some();
        match (verb, object) {
            ("TRUNCATE", _) => {
                let table = self.table()?;
                self.events.push(Event::Truncate(table));
            }
            ("CREATE", Some("TABLE")) => self.create(is_conditional, replaces)?,
            ("ALTER", Some("TABLE")) => self.alter(ignores)?,
            ("DROP", Some("TABLE" | "TABLES")) => loop {
                let table = self.table()?;
                self.events.push(Event::Drop(table));
                if !self.cursor.eat(",") {
                    break;
                }
            },
            ("RENAME", Some("TABLE" | "TABLES")) => loop {
                let from = self.table()?;
                self.cursor.expect("TO")?;
                let to = self.new_table()?;
                self.events.push(Event::Rename { from, to });
                if !self.cursor.eat(",") {
                    break;
                }
            },
            ("CREATE" | "DROP", Some("INDEX")) => self.index(verb == "CREATE", kind)?,
            (_, Some("DATABASE" | "SCHEMA")) => self.database(verb, is_conditional, replaces)?,
            _ => {}
        }
        Ok(())
    }

    fn table(&mut self) -> Read<TableId> {
        Ok(self.session.dialect.names.table(self.name()?))
    }

    /// A name that the statement gives to a table.
    fn new_table(&mut self) -> Read<TableId> {
        Ok(self.session.dialect.names.declare(self.name()?))
    }

    fn name(&mut self) -> Read<TableId> {
        // `.t` is an old spelling of `t`.
        self.cursor.eat(".");
        let (mut database, mut table) = (self.session.database.clone(), self.cursor.name()?);
        if self.cursor.eat(".") {
            database = std::mem::replace(&mut table, self.cursor.name()?);
        }
        if !self.cursor.eat("NOWAIT") && self.cursor.eat("WAIT") {
            self.cursor.next();
        }
        Ok(TableId { database, table })
    }

    fn definition(&self, tokens: Vec<Token>, creates: bool) -> Arc<Definition> {
        Arc::new(Definition { tokens, creates, session: self.session.clone() })
    }

    fn create(&mut self, if_absent: bool, replaces: bool) -> Read<()> {
        let table = if if_absent || replaces { self.table() } else { self.new_table() }?;
        self.session.dialect.names.learn([&table]);
        // MariaDB's other way to make a sequence, which is no table to a job.
        if self.cursor.has("SEQUENCE = 1") {
            return Ok(());
        }
        let like = self.cursor.eat_any(&["LIKE", "( LIKE"]).map(|_| self.table()).transpose()?;
        let edit = match like {
            Some(_) => self.definition(Vec::new(), false),
            None => self.definition(self.cursor.0.into(), true),
        };
        self.events.extend(replaces.then(|| Event::Drop(table.clone())));
        self.events.push(Event::Create { table, if_absent, like, edit });
        Ok(())
    }

    fn alter(&mut self, ignores: bool) -> Read<()> {
        let table = self.table()?;
        let (whole, mut new_name) = (self.cursor, None);
        let edit = self.definition(whole.0.into(), false);
        self.events.push(Event::Alter { table: table.clone(), edit });
        let removal = |table: &TableId, adds| Event::RemoveRows { table: table.clone(), adds };
        // MariaDB's ALTER IGNORE drops the rows that a new unique key does not allow.
        self.events.extend(ignores.then(|| removal(&table, false)));
        for clause in whole.clauses() {
            self.cursor = clause;
            let removes = ["DROP PARTITION", "TRUNCATE PARTITION", "DISCARD"];
            // A list partition's rows go when no new partition lists their value.
            if self.cursor.eat_any(&removes).is_some()
                || clause.sees("REORGANIZE PARTITION") && whole.has("VALUES IN")
            {
                self.events.push(removal(&table, false));
            } else if clause.sees("IMPORT") {
                self.events.push(removal(&table, true));
            } else if self.cursor.eat("EXCHANGE PARTITION") {
                self.cursor.next();
                self.cursor.expect("WITH TABLE")?;
                let other = self.table()?;
                self.events.extend([removal(&table, true), removal(&other, true)]);
                for (from, to) in [(&table, &other), (&other, &table)] {
                    self.events.push(Event::MoveRows { from: from.clone(), to: to.clone() });
                }
            } else if self.cursor.eat("CONVERT PARTITION") {
                self.cursor.next();
                self.cursor.expect("TO TABLE")?;
                let (from, to) = (table.clone(), self.new_table()?);
                let edit = Arc::new(Unreadable("it is made of a partition".into()));
                self.events.extend([
                    removal(&table, false),
                    Event::Create { table: to.clone(), if_absent: false, like: None, edit },
                    Event::MoveRows { from, to },
                ]);
            } else if self.cursor.eat("CONVERT TABLE") {
                let from = self.table()?;
                let moved = Event::MoveRows { from: from.clone(), to: table.clone() };
                self.events.extend([removal(&table, true), moved, Event::Drop(from)]);
            } else if self.cursor.eat("RENAME")
                && self.cursor.eat_any(&["COLUMN", "INDEX", "KEY"]).is_none()
            {
                self.cursor.eat_any(&["TO", "AS", "="]);
                new_name = Some(self.new_table()?);
            }
        }
        let new_name = new_name.filter(|to| *to != table);
        self.events.extend(new_name.map(|to| Event::Rename { from: table, to }));
        Ok(())
    }

    /// CREATE INDEX and DROP INDEX, as the ALTER TABLE that does the same.
    fn index(&mut self, creates: bool, kind: Option<&str>) -> Read<()> {
        let words = [Some(if creates { "ADD" } else { "DROP" }), kind, Some("INDEX")];
        let mut tokens: Vec<_> =
            words.into_iter().flatten().map(|word| Token::Word(word.into())).collect();
        tokens.push(Token::Name(self.cursor.name()?));
        while !self.cursor.eat("ON") {
            self.cursor.next().ok_or("it names no table")?;
        }
        let table = self.table()?;
        tokens.extend_from_slice(self.cursor.0);
        self.events.push(Event::Alter { table, edit: self.definition(tokens, false) });
        Ok(())
    }

    fn database(&mut self, verb: &str, is_conditional: bool, replaces: bool) -> Read<()> {
        let options = ["DEFAULT", "CHARACTER SET", "CHAR SET", "CHARSET", "COLLATE", "READ ONLY"];
        let is_unnamed = verb == "ALTER" && options.iter().any(|words| self.cursor.sees(words));
        let name = if is_unnamed { self.session.database.clone() } else { self.cursor.name()? };
        let (names, id) = (&self.session.dialect.names, TableId::new(name, ""));
        let name =
            if verb == "CREATE" && !is_conditional { names.declare(id) } else { names.table(id) }
                .database;
        if verb == "DROP" || replaces {
            self.events.push(Event::DropDatabase(name.clone()));
        }
        let mut options = TableOptions::default();
        while !self.cursor.0.is_empty() {
            if !options.read_encoding(&mut self.cursor)? {
                self.cursor.skip();
            }
        }
        let (session, if_absent) = (self.session, is_conditional);
        if options.names_encoding() {
            self.events.push(Event::Database {
                name,
                encoding: options.encoding(session, None),
                if_absent,
            });
        } else if verb == "CREATE" {
            let encoding = session.dialect.collations.get(&session.settings.server).cloned();
            self.events.push(Event::Database { name, encoding, if_absent });
        }
        Ok(())
    }
}
