//! At a cut-over: identity columns, sequences, defaults, unique keys and foreign keys, and the checks
//! of a PostgreSQL source.

use std::collections::BTreeSet;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::definitions::Sequence;
use millrace_model::definitions::{Addition, Additions, DefaultValue, Item, Omission, Rule};
use millrace_model::{Handover, IndexKind, TableId};
use tokio_postgres::types::Type;

use super::PostgresSink;
use super::catalog::{self, Existing};
use super::encode::Kind;
use crate::connect::{Plainly, is_refusal, reason};
use crate::sql::QUOTE;
use crate::sql::SEQUENCE_OF_ATTRIBUTE;
use crate::sql::string;

const IN_MYSQL: &str = "it is written in the source's SQL";

#[async_trait]
impl Handover for PostgresSink {
    fn takes_programs(&self) -> bool {
        false
    }

    async fn add(&mut self, additions: &[Addition], is_dry_run: bool) -> Result<Additions> {
        let tables = additions.iter().filter_map(|addition| match &addition.item {
            Item::Rule(id, _) => Some(self.layout.stored_id(id)),
            _ => None,
        });
        let tables =
            catalog::describe(&self.connection, &Vec::from_iter(BTreeSet::from_iter(tables)))
                .await?;
        let mut outcome = Additions::default();
        for addition in additions {
            let (id, rule) = match &addition.item {
                Item::Rule(id, rule) => (self.layout.stored_id(id), rule),
                Item::Program(_) => {
                    outcome.leave_out(addition, IN_MYSQL);
                    continue;
                }
                Item::Encoding(..) => continue,
            };
            let Some(table) = tables.get(&id) else {
                outcome.note_refusal(addition, format!("{id} does not exist there"));
                continue;
            };
            if let Rule::Default { on_update: Some(_), .. } = rule {
                let what = addition.what.replacen("the default", "ON UPDATE", 1);
                outcome
                    .left_out
                    .push(Omission { what, reason: "PostgreSQL needs a trigger for that".into() });
            }
            let statements = match self.statements(&id, table, rule).await? {
                Ok(statements) if statements.is_empty() => continue,
                Ok(statements) => statements,
                Err(why) => {
                    outcome.leave_out(addition, why);
                    continue;
                }
            };
            let result = if is_dry_run {
                Ok(())
            } else {
                self.connection.transact(&statements.join("; ")).await
            };
            match result {
                Ok(()) => outcome.statements.extend(statements.iter().map(|sql| format!("{sql};"))),
                // PostgreSQL compares and reads some values otherwise than the source does.
                Err(error)
                    if addition.doubt.is_none()
                        && error.code().is_some_and(|code| {
                            ["22", "23", "428"].iter().any(|class| code.code().starts_with(class))
                        }) =>
                {
                    outcome
                        .leave_out(addition, &format!("the target refuses it: {}", reason(&error)))
                }
                Err(error) if is_refusal(&error) => outcome.note_refusal(addition, reason(&error)),
                result => result.plainly()?,
            }
        }
        Ok(outcome)
    }
}

impl PostgresSink {
    /// None if the table has the rule. The inner error says why it cannot have it.
    async fn statements(
        &self,
        id: &TableId,
        table: &Existing,
        rule: &Rule,
    ) -> Result<Result<Vec<String>, &'static str>> {
        let (layout, name) = (self.layout, QUOTE.table(id));
        let unfilled = |column: &String| {
            table.column(&layout.stored_name(column)).filter(|column| !column.has_default)
        };
        let statements = match rule {
            Rule::Default { column, value, .. } => {
                let Some((stored, value)) = unfilled(column).zip(value.as_ref()) else {
                    return Ok(Ok(Vec::new()));
                };
                let value = match (value, Kind::named(&stored.declared)) {
                    (DefaultValue::Expression(expression), _) if expression.is_native => {
                        expression.sql.clone()
                    }
                    (DefaultValue::CurrentTime { .. }, Kind::Timestamp { .. }) => {
                        "CURRENT_TIMESTAMP".into()
                    }
                    (DefaultValue::Literal { text: Some(text), .. }, kind)
                        if kind != Kind::Bytea && !text.contains('\0') =>
                    {
                        string(text)
                    }
                    _ => return Ok(Err(IN_MYSQL)),
                };
                vec![format!(
                    "ALTER TABLE {name} ALTER {} SET DEFAULT {value}",
                    layout.quoted(column)
                )]
            }
            Rule::Increment { column, sequence: Some(sequence), .. } => {
                self.sequence(id, table, column, sequence).await?
            }
            Rule::Increment { column, next, .. } => {
                match unfilled(column).map(|stored| Kind::named(&stored.declared)) {
                    None => Vec::new(),
                    Some(Kind::Integer { .. }) => vec![format!(
                        "ALTER TABLE {name} ALTER {} ADD GENERATED BY DEFAULT AS IDENTITY (START WITH {next})",
                        layout.quoted(column)
                    )],
                    // Only an integer can be an identity, and BIGINT UNSIGNED is a `numeric`.
                    Some(_) => {
                        let sequence = QUOTE.table(&layout.stored_id(&TableId::new(
                            &id.database,
                            format!("{}_{column}_seq", id.table),
                        )));
                        let column = layout.quoted(column);
                        vec![
                            format!(
                                "CREATE SEQUENCE {sequence} START WITH {next} OWNED BY {name}.{column}"
                            ),
                            format!(
                                "ALTER TABLE {name} ALTER {column} SET DEFAULT nextval({})",
                                string(&sequence)
                            ),
                        ]
                    }
                }
            }
            Rule::Generated { expression, .. } if expression.is_native => {
                return Ok(Err("PostgreSQL cannot make an existing column generated"));
            }
            Rule::Check { name: check, expression, .. } if expression.is_native => {
                self.constraint(&name, check, &expression.sql).await?
            }
            Rule::Generated { .. } | Rule::Check { .. } => return Ok(Err(IN_MYSQL)),
            Rule::Index(index) => {
                let columns =
                    Vec::from_iter(index.parts.iter().map(|part| layout.stored_name(&part.column)));
                match index.kind {
                    IndexKind::Fulltext | IndexKind::Spatial => {
                        return Ok(Err("PostgreSQL has no such index"));
                    }
                    _ if index.parts.iter().any(|part| part.expression) => {
                        return Ok(Err(IN_MYSQL));
                    }
                    IndexKind::Plain => Vec::new(),
                    _ if index.parts.iter().any(|part| part.prefix.is_some()) => {
                        return Ok(Err("it is of its values' beginnings"));
                    }
                    _ if table.keys.iter().any(|key| key.columns == columns) => Vec::new(),
                    _ => vec![format!("ALTER TABLE {name} ADD UNIQUE ({})", QUOTE.list(columns))],
                }
            }
            Rule::ForeignKey(key) => {
                let definition = format!(
                    "FOREIGN KEY ({}) REFERENCES {} ({}){}",
                    layout.quoted_list(&key.columns),
                    QUOTE.table(&layout.stored_id(&key.parent)),
                    layout.quoted_list(&key.parent_columns),
                    key.actions
                );
                self.constraint(&name, &key.name, &definition).await?
            }
        };
        Ok(Ok(statements))
    }

    /// None if the table has a constraint of that name. `table` is quoted already.
    async fn constraint(
        &self,
        table: &String,
        name: &str,
        definition: &str,
    ) -> Result<Vec<String>> {
        let (name, query) = (
            self.layout.stored_name(name),
            "SELECT FROM pg_constraint WHERE conrelid = $1::regclass AND conname = $2",
        );
        let found =
            self.connection.query(query, &[(table, Type::TEXT), (&name, Type::TEXT)]).await?;
        Ok(Vec::from_iter(found.is_empty().then(|| {
            format!("ALTER TABLE {table} ADD CONSTRAINT {} {definition}", QUOTE.name(&name))
        })))
    }

    /// Has a column count on from where the source's sequence is. A table that was made by hand may
    /// have a sequence of its own, which is never set back.
    async fn sequence(
        &self,
        target: &TableId,
        table: &Existing,
        column: &str,
        sequence: &Sequence,
    ) -> Result<Vec<String>> {
        let (stored, quoted) = (self.layout.stored_name(column), self.layout.quoted(column));
        let name = &QUOTE.table(target);
        let Sequence { id, options, next, generation } = sequence;
        if table.column(&stored).is_some_and(|column| !column.has_default) {
            if let Some(generation) = generation {
                return Ok(vec![format!(
                    "ALTER TABLE {name} ALTER {quoted} ADD GENERATED {generation} AS IDENTITY ({options} START WITH {next})"
                )]);
            }
            // Several tables may share it. It lives beside the target, so that it is never the source's own.
            let own = QUOTE.table(&TableId::new(&target.database, &id.table));
            return Ok(vec![
                format!("CREATE SEQUENCE IF NOT EXISTS {own} {options} OWNED BY {name}.{quoted}"),
                format!("SELECT setval({}, {next}, false)", string(&own)),
                format!("ALTER TABLE {name} ALTER {quoted} SET DEFAULT nextval({})", string(&own)),
            ]);
        }
        let query = format!(
            "SELECT s.seqrelid::regclass::text, s.seqincrement FROM pg_attribute a {SEQUENCE_OF_ATTRIBUTE} WHERE a.attrelid = $1::regclass AND a.attname = $2"
        );
        let Some(found) = self
            .connection
            .query(&query, &[(name, Type::TEXT), (&stored, Type::TEXT)])
            .await?
            .pop()
        else {
            return Ok(Vec::new());
        };
        let (own, step): (String, i64) = (found.try_get(0)?, found.try_get(1)?);
        let query = format!(
            "SELECT ({next} - last_value::numeric - is_called::int * {step}::numeric) * sign({step}::numeric) > 0 FROM {own}"
        );
        let is_behind: bool = self.connection.query_one(&query, &[]).await?.try_get(0)?;
        Ok(Vec::from_iter(
            is_behind.then(|| format!("SELECT setval({}, {next}, false)", string(&own))),
        ))
    }
}
