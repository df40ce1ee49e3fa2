//! The enums, domains, ranges and extensions that a PostgreSQL source's columns have.

use anyhow::Result;
use millrace_model::{Column, Diagnostic, TableId, TypeDefinition};
use tokio_postgres::types::Type;

use super::catalog::QUALIFIED_TYPE;
use super::{LOCK_CREATING, PostgresSink};
use crate::connect::{Plainly, is_refusal, reason};
use crate::sql::{QUOTE, string};

const AS_TEXT: &str =
    "`column-types.DATABASE.TABLE.COLUMN: default` on the sink stores a column without its type";

impl PostgresSink {
    /// Commits by itself, since a new label of an enum cannot be used before that.
    pub(super) async fn create_types<'a>(
        &self,
        columns: impl Iterator<Item = &'a Column> + Send,
    ) -> Result<()> {
        let statements = self.missing_types(columns).await?;
        if statements.is_empty() {
            return Ok(());
        }
        match self.connection.transact(&format!("{LOCK_CREATING}; {}", statements.join("; "))).await
        {
            // Another worker has made it meanwhile.
            Err(error) if error.code().is_some_and(|code| code.code() == "42710") => {
                Err(Diagnostic::new(reason(&error))
                    .with_kind(millrace_model::ErrorKind::StalePlan)
                    .into())
            }
            Err(error) if is_refusal(&error) => {
                let message = format!(
                    "cannot make the source's types in {}: {}",
                    self.endpoint,
                    reason(&error)
                );
                Err(Diagnostic::new(message)
                    .help(format!("run there: {}; {AS_TEXT}", statements.join("; ")))
                    .into())
            }
            result => result.plainly(),
        }
    }

    /// The statements that give the database what it lacks of the columns' types. Fails if it has
    /// something else under one of their names.
    pub(super) async fn missing_types<'a>(
        &self,
        columns: impl Iterator<Item = &'a Column> + Send,
    ) -> Result<Vec<String>> {
        let mut definitions = Vec::new();
        for definition in
            columns.flat_map(|column| &column.native).flat_map(|native| &native.definitions)
        {
            definitions.extend((!definitions.contains(&definition)).then_some(definition));
        }
        let mut statements = Vec::new();
        for definition in definitions {
            let (schema, own) = self.statements_for(definition).await?;
            let schema = (!own.is_empty() && !self.schemas.contains(schema))
                .then(|| format!("CREATE SCHEMA IF NOT EXISTS {}", QUOTE.name(schema)));
            for statement in schema.into_iter().chain(own) {
                statements.extend((!statements.contains(&statement)).then_some(statement));
            }
        }
        Ok(statements)
    }

    /// With the schema that they need.
    async fn statements_for<'a>(
        &self,
        definition: &'a TypeDefinition,
    ) -> Result<(&'a str, Vec<String>)> {
        let (id, kind, wanted, creation) = match definition {
            TypeDefinition::Extension { name, schema } => {
                return Ok((schema, self.extension(name, schema).await?));
            }
            TypeDefinition::Enum { id, labels } => {
                let labels = Vec::from_iter(labels.iter().map(|label| string(label))).join(", ");
                (id, "e", None, format!("CREATE TYPE {} AS ENUM ({labels})", QUOTE.table(id)))
            }
            TypeDefinition::Domain { id, base } => {
                (id, "d", Some(base), format!("CREATE DOMAIN {} AS {base}", QUOTE.table(id)))
            }
            TypeDefinition::Range { id, subtype, multirange } => {
                let options = format!(
                    "subtype = {subtype}, multirange_type_name = {}",
                    QUOTE.table(multirange)
                );
                (
                    id,
                    "r",
                    Some(subtype),
                    format!("CREATE TYPE {} AS RANGE ({options})", QUOTE.table(id)),
                )
            }
        };
        let query = format!(
            "SELECT t.typtype::text, (SELECT {QUALIFIED_TYPE} FROM (SELECT coalesce(r.rngsubtype, t.typbasetype), nullif(t.typtypmod, -1)) a(atttypid, atttypmod)), \
             ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid) \
             FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace LEFT JOIN pg_range r ON r.rngtypid = t.oid WHERE n.nspname = $1 AND t.typname = $2"
        );
        let found = self
            .connection
            .query(&query, &[(&id.database, Type::TEXT), (&id.table, Type::TEXT)])
            .await?
            .pop();
        let Some(found) = found else { return Ok((&id.database, vec![creation])) };
        let (found_kind, base): (&str, Option<String>) = (found.try_get(0)?, found.try_get(1)?);
        if found_kind != kind || wanted.is_some_and(|wanted| base.as_ref() != Some(wanted)) {
            let message =
                format!("the type {id} in {} is not the source's type of that name", self.endpoint);
            return Err(Diagnostic::new(message)
                .help(format!("rename or drop it there; {AS_TEXT}"))
                .into());
        }
        let labels =
            if let TypeDefinition::Enum { labels, .. } = definition { &labels[..] } else { &[] };
        Ok((&id.database, add_labels(id, labels, &found.try_get::<_, Vec<String>>(2)?)))
    }

    async fn extension(&self, name: &String, schema: &String) -> Result<Vec<String>> {
        let query = "SELECT n.nspname::text FROM pg_available_extensions a LEFT JOIN pg_extension e ON e.extname = a.name \
                     LEFT JOIN pg_namespace n ON n.oid = e.extnamespace WHERE a.name = $1";
        let found = self.connection.query(query, &[(name, Type::TEXT)]).await?.pop();
        let problem = match found.map(|row| row.try_get::<_, Option<String>>(0)).transpose()? {
            Some(None) => {
                return Ok(vec![format!(
                    "CREATE EXTENSION IF NOT EXISTS {} SCHEMA {} CASCADE",
                    QUOTE.name(name),
                    QUOTE.name(schema)
                )]);
            }
            Some(Some(found)) if found == *schema => return Ok(Vec::new()),
            Some(Some(found)) => format!("has it in the schema {found}"),
            None => "lacks it".into(),
        };
        let message = format!(
            "the source has the extension {name} in the schema {schema}, and {} {problem}",
            self.endpoint
        );
        Err(Diagnostic::new(message)
            .help(format!("install it there as in the source; {AS_TEXT}"))
            .into())
    }
}

/// Each goes where the source has it, since that decides how values sort.
fn add_labels(id: &TableId, labels: &[String], present: &[String]) -> Vec<String> {
    let missing = labels.iter().enumerate().filter(|(_, label)| !present.contains(label));
    let statements = missing.map(|(index, label)| {
        let place =
            match (index.checked_sub(1), labels.iter().find(|label| present.contains(label))) {
                (Some(previous), _) => format!(" AFTER {}", string(&labels[previous])),
                (None, first) => {
                    first.map(|first| format!(" BEFORE {}", string(first))).unwrap_or_default()
                }
            };
        format!("ALTER TYPE {} ADD VALUE IF NOT EXISTS {}{place}", QUOTE.table(id), string(label))
    });
    statements.collect()
}
