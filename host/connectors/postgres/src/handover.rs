//! At a cut-over: identity columns, plain defaults, unique keys and foreign keys.

use std::collections::BTreeSet;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::definitions::{Addition, Additions, DefaultValue, Item, Omission, Rule};
use millrace_model::{Handover, IndexKind, TableId};
use tokio_postgres::types::Type;

use crate::catalog::{self, Existing};
use crate::connect::{Plainly, is_refusal, reason};
use crate::encode::Kind;
use crate::layout::string;
use crate::{PostgresSink, QUOTE};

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
            Rule::Increment { column, next } => {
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
                let (own_name, query) = (
                    layout.stored_name(&key.name),
                    "SELECT FROM pg_constraint WHERE conrelid = $1::regclass AND conname = $2",
                );
                let found = self
                    .connection
                    .query(query, &[(&name, Type::TEXT), (&own_name, Type::TEXT)])
                    .await?;
                Vec::from_iter(found.is_empty().then(|| {
                    format!(
                        "ALTER TABLE {name} ADD CONSTRAINT {} FOREIGN KEY ({}) REFERENCES {} ({}){}",
                        QUOTE.name(&own_name),
                        layout.quoted_list(&key.columns),
                        QUOTE.table(&layout.stored_id(&key.parent)),
                        layout.quoted_list(&key.parent_columns),
                        key.actions
                    )
                }))
            }
        };
        Ok(Ok(statements))
    }
}
