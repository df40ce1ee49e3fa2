//! At a cut-over: everything that the source's database has, and the job has left out.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::definitions::{
    Addition, Additions, DefaultValue, Item, Omission, Piece, Program, ProgramKind, Rule,
};
use millrace_model::{
    Column, Encoding, Handover, Index, IndexKind, LogicalType, Schema, Size, Table, TableId,
};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::{MySqlSink, ddl, limits};
use crate::connect::{Plainly, is_refusal, reason, select, select_one};
use crate::{QUOTE, catalog, definitions, literal};

/// Those of MySQL 8. MySQL 5.7 and MariaDB have more, which it would refuse.
const SQL_MODES: &str = "ALLOW_INVALID_DATES ANSI ANSI_QUOTES ERROR_FOR_DIVISION_BY_ZERO HIGH_NOT_PRECEDENCE IGNORE_SPACE \
    NO_AUTO_VALUE_ON_ZERO NO_BACKSLASH_ESCAPES NO_DIR_IN_CREATE NO_ENGINE_SUBSTITUTION NO_UNSIGNED_SUBTRACTION NO_ZERO_DATE NO_ZERO_IN_DATE \
    ONLY_FULL_GROUP_BY PAD_CHAR_TO_FULL_LENGTH PIPES_AS_CONCAT REAL_AS_FLOAT STRICT_ALL_TABLES STRICT_TRANS_TABLES TIME_TRUNCATE_FRACTIONAL TRADITIONAL";
/// A rebuilt table must keep a row whose id is 0, and its dates that are on no calendar.
const TABLE_SESSION: &str = "SET sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO', time_zone = '+00:00'";

struct Run<'a> {
    sink: &'a MySqlSink,
    conn: Conn,
    is_dry_run: bool,
    outcome: Additions,
    /// The last statement of each kind that has set the session up.
    session: HashMap<&'static str, String>,
}

#[async_trait]
impl Handover for MySqlSink {
    fn takes_programs(&self) -> bool {
        true
    }

    async fn add(&mut self, additions: &[Addition], is_dry_run: bool) -> Result<Additions> {
        let conn = definitions::connect(&self.endpoint).await?;
        let mut run = Run {
            sink: self,
            conn,
            is_dry_run,
            outcome: Additions::default(),
            session: HashMap::new(),
        };
        let programs = BTreeSet::from_iter(definitions::list_programs(&mut run.conn).await?);
        let is_same_table = |a: &Addition, b: &Addition| matches!((&a.item, &b.item), (Item::Rule(a, _), Item::Rule(b, _)) if a == b);
        for group in additions.chunk_by(is_same_table) {
            match &group[0].item {
                Item::Encoding(database, encoding) => {
                    run.set_encoding(&group[0], database, encoding).await?
                }
                Item::Rule(id, _) => run.alter(id, group).await?,
                Item::Program(program)
                    if programs.contains(&(program.kind, program.id.clone())) => {}
                Item::Program(program)
                    if programs.contains(&(program.kind, self.stored_id(&program.id))) => {}
                Item::Program(program) => run.create(&group[0], program).await?,
            }
        }
        Ok(run.outcome)
    }
}

impl Run<'_> {
    /// The inner error is the server's refusal. Only a statement that has gone through is recorded.
    async fn execute(&mut self, sql: &str, is_compound: bool) -> Result<Result<(), String>> {
        match if self.is_dry_run { Ok(()) } else { self.conn.query_drop(sql).await } {
            Err(error) if is_refusal(&error) => return Ok(Err(reason(&error))),
            result => result.plainly()?,
        }
        self.outcome.statements.push(if is_compound {
            format!("DELIMITER ;;\n{sql}\n;;\nDELIMITER ;")
        } else {
            format!("{sql};")
        });
        Ok(Ok(()))
    }

    /// Runs `sql` in a session that the statements of `setup` have prepared.
    async fn execute_in(
        &mut self,
        setup: &[(&'static str, String)],
        sql: &str,
        is_compound: bool,
    ) -> Result<Result<(), String>> {
        for (kind, statement) in setup {
            if self.session.get(kind) != Some(statement) {
                if let Err(refusal) = self.execute(statement, false).await? {
                    return Ok(Err(refusal));
                }
                self.session.insert(kind, statement.clone());
            }
        }
        self.execute(sql, is_compound).await
    }

    fn note(&mut self, addition: &Addition, result: Result<(), String>) {
        result.unwrap_or_else(|refusal| self.outcome.note_refusal(addition, refusal));
    }

    async fn set_encoding(
        &mut self,
        addition: &Addition,
        database: &str,
        encoding: &Encoding,
    ) -> Result<()> {
        let mut schema = Schema { encoding: Some(encoding.clone()), ..Schema::default() };
        self.sink.server.replace_collations(&TableId::default(), &mut schema);
        let query = format!(
            "SELECT MAX(DEFAULT_COLLATION_NAME) FROM information_schema.SCHEMATA WHERE SCHEMA_NAME = {}",
            literal::string(database)
        );
        if let Some(wanted) = schema.encoding.as_ref()
            && catalog::encoding(select_one(&mut self.conn, &query).await?) != schema.encoding
        {
            let result = self
                .execute(
                    &format!(
                        "ALTER DATABASE {}{}",
                        QUOTE.name(database),
                        ddl::encoding_clause(wanted)
                    ),
                    false,
                )
                .await?;
            self.note(addition, result);
        }
        Ok(())
    }

    /// Most changes rebuild the table, so those that are beyond doubt are first tried as one.
    async fn alter(&mut self, id: &TableId, additions: &[Addition]) -> Result<()> {
        let stored = self.sink.stored_id(id);
        let Some(described) =
            catalog::describe(&mut self.conn, std::slice::from_ref(&stored)).await?.remove(&stored)
        else {
            additions.iter().for_each(|addition| {
                self.outcome.note_refusal(addition, format!("{id} does not exist there"))
            });
            return Ok(());
        };
        let (table, present) = (
            Table { id: stored, schema: described.schema },
            definitions::rules(&mut self.conn, id).await?,
        );
        let mut waiting = Vec::new();
        for addition in additions {
            let Item::Rule(_, rule) = &addition.item else { continue };
            match clauses(rule, &table, &present) {
                Ok(clauses) => {
                    waiting.extend((!clauses.is_empty()).then(|| (addition, clauses.join(", "))))
                }
                Err(why) => self.outcome.leave_out(addition, why),
            }
        }
        let setup = |checks: bool| {
            [
                ("mode", TABLE_SESSION.into()),
                ("checks", format!("SET foreign_key_checks = {}", u8::from(checks))),
            ]
        };
        let statement = |clauses: &str| format!("ALTER TABLE {} {clauses}", QUOTE.table(id));
        // Without the checks, a foreign key is added without a copy of the table, and takes the orphans that the source has.
        let is_joined = |(addition, clauses): &(&Addition, String)| {
            addition.doubt.is_none() && !clauses.contains("DROP COLUMN")
        };
        let joined = Vec::from_iter(
            waiting.iter().filter(|change| is_joined(change)).map(|(_, clauses)| &**clauses),
        );
        if joined.len() > 1
            && self
                .execute_in(&setup(false), &statement(&joined.join(",\n  ")), false)
                .await?
                .is_ok()
        {
            waiting.retain(|change| !is_joined(change));
        }
        for (addition, clauses) in waiting {
            let result = self
                .execute_in(&setup(addition.doubt.is_some()), &statement(&clauses), false)
                .await?;
            self.note(addition, result);
        }
        Ok(())
    }

    async fn create(&mut self, addition: &Addition, program: &Program) -> Result<()> {
        let mut definer = "DEFINER = CURRENT_USER".to_owned();
        if let Some((user, host)) = &program.definer {
            let query = format!(
                "SELECT 1 FROM mysql.user WHERE User = {} AND Host = {}",
                hexadecimal(user),
                hexadecimal(host)
            );
            match select::<u8>(&mut self.conn, &query).await.is_ok_and(|rows| !rows.is_empty()) {
                true => definer = format!("DEFINER = {}@{}", QUOTE.name(user), QUOTE.name(host)),
                false => self.outcome.left_out.push(Omission {
                    what: format!("the definer of {}", addition.what),
                    reason: format!("the sink's user finds no account {user}@{host} there, and is the definer itself"),
                }),
            }
        }
        let pieces = program.statement.iter().map(|piece| match piece {
            Piece::Sql(sql) => sql.clone(),
            Piece::Database(name) => QUOTE.name(name),
            Piece::Definer => definer.clone(),
        });
        let settings = program.settings.iter().filter_map(|(name, value)| {
            let value = match *name {
                "sql_mode" => Vec::from_iter(
                    value
                        .split(',')
                        .filter(|mode| SQL_MODES.split(' ').any(|known| known == *mode)),
                )
                .join(","),
                // The statement goes out in UTF-8, and its strings are converted to this.
                "collation_connection" => {
                    catalog::encoding(Some(value.clone()))
                        .filter(|encoding| {
                            self.sink.server.collations.contains(&encoding.collation)
                        })?
                        .collation
                }
                _ => value.clone(),
            };
            Some(format!("{name} = {}", literal::string(&value)))
        });
        // The server prints a view for a session with no mode.
        let settings = Vec::from_iter(
            (program.kind == ProgramKind::View)
                .then(|| "sql_mode = ''".into())
                .into_iter()
                .chain(settings),
        );
        let setup = [
            ("database", format!("USE {}", QUOTE.name(&program.id.database))),
            ("mode", format!("SET {}", settings.join(", "))),
        ];
        let result = self
            .execute_in(&setup, &String::from_iter(pieces), program.kind != ProgramKind::View)
            .await?;
        self.note(addition, result);
        Ok(())
    }
}

/// A string that reads the same under every `sql_mode`.
fn hexadecimal(text: &str) -> String {
    format!("x'{}'", literal::hexadecimal(text.as_bytes()))
}

/// The clauses of ALTER TABLE that add the rule; none if it is `present`. The error says why there can be none.
fn clauses(rule: &Rule, table: &Table, present: &[Rule]) -> Result<Vec<String>, &'static str> {
    let schema = &table.schema;
    let stored = |name: &str| schema.column(name).ok_or("the target lacks that column");
    let modify = |column: &Column, attributes: &str| {
        format!("MODIFY {}", ddl::column_definition_with(column, None, attributes))
    };
    let own = present.iter().find(|other| match (rule, other) {
        (Rule::Default { column: a, .. }, Rule::Default { column: b, .. })
        | (Rule::Increment { column: a, .. }, Rule::Increment { column: b, .. })
        | (Rule::Generated { column: a, .. }, Rule::Generated { column: b, .. })
        | (Rule::Check { name: a, .. }, Rule::Check { name: b, .. }) => a == b,
        (Rule::ForeignKey(a), Rule::ForeignKey(b)) => a.name == b.name,
        _ => false,
    });
    Ok(match (rule, own) {
        (Rule::Increment { next, .. }, Some(Rule::Increment { next: own, .. })) if own < next => {
            vec![format!("AUTO_INCREMENT = {next}")]
        }
        (_, Some(_)) => Vec::new(),
        (
            Rule::Default { value: Some(DefaultValue::Expression(expression)), .. }
            | Rule::Generated { expression, .. }
            | Rule::Check { expression, .. },
            _,
        ) if expression.is_native => return Err("it is written in the source's SQL"),
        (Rule::Increment { column, sequence: Some(_), .. }, _)
            if schema.key_names().first() != Some(column) =>
        {
            return Err("MySQL counts only for the first column of a key");
        }
        (Rule::Increment { column, next, .. }, _) => {
            vec![modify(stored(column)?, " AUTO_INCREMENT"), format!("AUTO_INCREMENT = {next}")]
        }
        (Rule::Default { column, value, on_update }, _) => {
            let (column, on_update) =
                (stored(column)?, on_update.as_ref().map(|sql| format!(" ON UPDATE {sql}")));
            let value =
                value.as_ref().map(|value| default_clause(value, &column.data_type)).transpose()?;
            vec![modify(column, &(value.unwrap_or_default() + &on_update.unwrap_or_default()))]
        }
        (Rule::Generated { column, expression, is_stored: true }, _) => vec![modify(
            stored(column)?,
            &format!(" GENERATED ALWAYS AS ({}) STORED", expression.sql),
        )],
        (Rule::Generated { column, expression, .. }, _) => {
            make_virtual(stored(column)?, &expression.sql, schema)
        }
        (Rule::Check { name, expression, is_enforced }, _) => {
            vec![format!(
                "ADD CONSTRAINT {} CHECK ({}){}",
                QUOTE.name(name),
                expression.sql,
                if *is_enforced { "" } else { " NOT ENFORCED" }
            )]
        }
        (Rule::Index(index), _) => add_index(index, table)?,
        (Rule::ForeignKey(key), _) => vec![format!(
            "ADD CONSTRAINT {} FOREIGN KEY ({}) REFERENCES {} ({}){}",
            QUOTE.name(&key.name),
            QUOTE.list(&key.columns),
            QUOTE.table(&key.parent),
            QUOTE.list(&key.parent_columns),
            key.actions
        )],
    })
}

fn default_clause(value: &DefaultValue, data_type: &LogicalType) -> Result<String, &'static str> {
    use LogicalType::*;
    let takes_literals = !matches!(
        data_type,
        Text { size: Size::Large(_), .. }
            | Binary { size: Size::Large(_) }
            | Json
            | Geometry { .. }
    );
    match value {
        DefaultValue::Literal { sql, .. } if sql.contains(char::REPLACEMENT_CHARACTER) => {
            Err("the source does not show its bytes")
        }
        DefaultValue::Literal { sql, .. } | DefaultValue::CurrentTime { sql } if takes_literals => {
            Ok(format!(" DEFAULT {sql}"))
        }
        DefaultValue::Literal { sql, .. } | DefaultValue::CurrentTime { sql } => {
            Ok(format!(" DEFAULT ({sql})"))
        }
        DefaultValue::Expression(expression) => Ok(format!(" DEFAULT ({})", expression.sql)),
    }
}

/// A column cannot become virtual. So it is dropped and added in its place, with its indexes.
fn make_virtual(column: &Column, expression: &str, schema: &Schema) -> Vec<String> {
    let (name, definition) =
        (QUOTE.name(&column.name), format!(" GENERATED ALWAYS AS ({expression}) VIRTUAL"));
    let has_column = |index: &&Index| {
        index.parts.iter().any(|part| {
            if part.expression {
                part.column.contains(&name)
            } else {
                column.is_named(&part.column)
            }
        })
    };
    let indexes = Vec::from_iter(schema.key.iter().chain(&schema.indexes).filter(has_column));
    let previous = schema.columns.iter().take_while(|other| other.name != column.name).last();
    let place =
        previous.map_or("FIRST".into(), |previous| format!("AFTER {}", QUOTE.name(&previous.name)));
    let drops = indexes.iter().map(|index| format!("DROP INDEX {}", QUOTE.name(&index.name)));
    let column = [
        format!("DROP COLUMN {name}"),
        format!("ADD COLUMN {} {place}", ddl::column_definition_with(column, None, &definition)),
    ];
    drops
        .chain(column)
        .chain(indexes.iter().map(|index| format!("ADD {}", ddl::index_definition(index))))
        .collect()
}

/// The job has made most indexes. It leaves out those on changed columns, and makes some unique ones plain.
fn add_index(index: &Index, table: &Table) -> Result<Vec<String>, &'static str> {
    let schema = &table.schema;
    let own = schema.key.iter().chain(&schema.indexes).find(|own| own.name == index.name);
    if own.is_some_and(|own| index.kind != IndexKind::Unique || own.kind == index.kind) {
        return Ok(Vec::new());
    }
    let mut fitted = Table {
        schema: Schema { indexes: vec![index.clone()], ..schema.clone() },
        id: table.id.clone(),
    };
    limits::fit_indexes(&mut fitted, &mut Vec::new());
    let index =
        fitted.schema.indexes.first().ok_or("its columns are too long for an index there")?;
    let drop = own.map(|own| format!("DROP INDEX {}", QUOTE.name(&own.name)));
    Ok(drop.into_iter().chain([format!("ADD {}", ddl::index_definition(index))]).collect())
}
