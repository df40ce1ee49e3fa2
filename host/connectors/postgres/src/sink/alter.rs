//! The statements that bring a table from what it is to what an alteration asks for.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{
    Alteration, Archival, Constant, Diagnostic, Fate, Filling, LogicalType, Shard, TableId, Value,
    temporal,
};

use super::catalog::{self, Existing};
use super::connection::Connection;
use super::encode::Kind;
use super::layout::{Layout, Misfit};
use crate::sql::QUOTE;
use crate::sql::string;

/// For any step but a reshape. They run in one transaction. `schemas` are those that are known to exist.
pub(super) async fn statements(
    connection: &Connection,
    layout: Layout,
    alteration: &Alteration,
    schemas: &BTreeSet<String>,
    is_replica: bool,
) -> Result<Vec<String>> {
    let id = layout.stored_id(alteration.table());
    let other = match alteration {
        Alteration::Rename { from, .. } | Alteration::Swap { shadow: from, .. } => {
            Some(layout.stored_id(from))
        }
        Alteration::Archive(archival) => Some(layout.stored_id(&archival.to)),
        _ => None,
    };
    let found =
        catalog::describe(connection, &Vec::from_iter(other.iter().chain([&id]).cloned())).await?;
    let (name, other) = (QUOTE.table(&id), other.filter(|other| found.contains_key(other)));
    let only = |shard: &Option<Shard>| layout.only(shard.as_ref());
    Ok(match (alteration, found.get(&id), other) {
        (Alteration::Archive(archival), Some(actual), None) => {
            layout.archive(archival, actual, schemas)?
        }
        (Alteration::Archive(_), ..) => Vec::new(),
        (_, None, Some(from)) => rename(&from, &id, schemas),
        (Alteration::Swap { table, keeps_schema: true, .. }, _, Some(shadow)) => {
            let (shadow, columns) = (
                QUOTE.table(&shadow),
                layout.quoted_list(table.schema.columns.iter().map(|column| &column.name)),
            );
            [&millrace_sql::refill(&name, &shadow, &columns)[..], &[format!("DROP TABLE {shadow}")]]
                .concat()
        }
        (Alteration::Swap { .. }, _, Some(shadow)) => {
            [vec![format!("DROP TABLE {name}")], rename(&shadow, &id, schemas)].concat()
        }
        (
            Alteration::Rename { .. }
            | Alteration::Swap { .. }
            | Alteration::Custom { .. }
            | Alteration::Reshape(_),
            ..,
        )
        | (_, None, _) => Vec::new(),
        // The server would refuse, and the table may well be created again, as when a dump is loaded.
        (Alteration::Drop(_), Some(actual), _) if actual.relation.has_views => {
            vec![format!("DELETE FROM {name}")]
        }
        (Alteration::Drop(_), ..) => vec![format!("DROP TABLE {name}")],
        // Even a replica may not truncate a table that a foreign key refers to.
        (Alteration::Clear { shard: None, .. }, Some(actual), _)
            if !(is_replica && actual.relation.is_referenced) =>
        {
            vec![format!("TRUNCATE {name}")]
        }
        (Alteration::Clear { shard, .. }, ..) => {
            vec![format!("DELETE FROM {name}{}", only(shard)?)]
        }
        (Alteration::ClearPartition { values, .. }, ..) => {
            let equals = |(column, constant): &(String, Constant)| {
                let exactly = if let Value::Text(_) = constant.value() {
                    r#"::text COLLATE "C""#
                } else {
                    ""
                };
                Ok(format!("{}{exactly} = {}", layout.quoted(column), layout.constant(constant)?))
            };
            let conditions = values.iter().map(equals).collect::<Result<Vec<_>>>()?;
            vec![format!("DELETE FROM {name} WHERE {}", conditions.join(" AND "))]
        }
        (Alteration::Fill { column, with, shard, .. }, ..) => {
            let value = match with {
                Filling::Constant(constant) => layout.constant(constant)?,
                Filling::Column(other) => layout.quoted(other),
            };
            vec![format!("UPDATE {name} SET {} = {value}{}", layout.quoted(column), only(shard)?)]
        }
    })
}

fn rename(from: &TableId, to: &TableId, schemas: &BTreeSet<String>) -> Vec<String> {
    let (mut statements, mut current) = (Vec::new(), from.clone());
    if from.database != to.database {
        let schema = QUOTE.name(&to.database);
        statements.extend(
            (!schemas.contains(&to.database))
                .then(|| format!("CREATE SCHEMA IF NOT EXISTS {schema}")),
        );
        statements.push(format!("ALTER TABLE {} SET SCHEMA {schema}", QUOTE.table(from)));
        current.database.clone_from(&to.database);
    }
    statements.extend((current != *to).then(|| {
        format!("ALTER TABLE {} RENAME TO {}", QUOTE.table(&current), QUOTE.name(&to.table))
    }));
    statements
}

impl Layout {
    /// The WHERE clause for one shard's rows.
    pub(super) fn only(self, shard: Option<&Shard>) -> Result<String> {
        let Some(Shard { column, source }) = shard else { return Ok(String::new()) };
        let source = self.literal(Value::Text(source), &LogicalType::long_text())?;
        Ok(format!(" WHERE {} = {source}", self.quoted(column)))
    }

    /// Views, foreign keys and grants follow a renamed table. So one that stays is copied.
    fn archive(
        self,
        archival: &Archival,
        actual: &Existing,
        schemas: &BTreeSet<String>,
    ) -> Result<Vec<String>> {
        let (from, to) = (self.stored_id(&archival.table), self.stored_id(&archival.to));
        let (name, schema) = (QUOTE.table(&from), QUOTE.name(&to.database));
        let mut statements = Vec::from_iter(
            (!schemas.contains(&to.database))
                .then(|| format!("CREATE SCHEMA IF NOT EXISTS {schema}")),
        );
        if archival.may_move()
            && archival.fate == Fate::Dropped
            && actual.relation.obstacle(false).is_none()
        {
            // Its indexes move too, and their names may be taken in the archive.
            statements.extend(actual.keys.iter().enumerate().map(|(number, key)| {
                let index = QUOTE.table(&TableId::new(&from.database, &key.name));
                format!(
                    "ALTER INDEX {index} RENAME TO {}",
                    QUOTE.name(&format!("{}_{number}", to.table))
                )
            }));
            let renamed = TableId::new(&from.database, &to.table);
            statements.extend(rename(&from, &renamed, schemas));
            statements.push(format!("ALTER TABLE {} SET SCHEMA {schema}", QUOTE.table(&renamed)));
            return Ok(statements);
        }
        let listed = archival
            .columns
            .as_ref()
            .map(|columns| Vec::from_iter(columns.iter().map(|column| self.stored_name(column))));
        let columns = actual.columns.iter().map(|column| &column.name);
        let columns =
            columns.filter(|name| listed.as_ref().is_none_or(|listed| listed.contains(name)));
        statements.push(format!(
            "CREATE TABLE {} AS SELECT {} FROM {name}{}",
            QUOTE.table(&to),
            QUOTE.list(columns),
            self.only(archival.shard.as_ref())?
        ));
        Ok(statements)
    }

    pub(super) fn constant(self, constant: &Constant) -> Result<String, Diagnostic> {
        self.literal(constant.value(), &constant.data_type)
    }

    /// Text in quotes, which the server reads as a value of the column that it meets.
    fn literal(self, value: Value, data_type: &LogicalType) -> Result<String, Diagnostic> {
        let mut cell = value.cell();
        self.as_stored(data_type, &mut cell);
        let (Some(bytes), kind) = (cell, Kind::named(&self.type_for(data_type))) else {
            return Ok("NULL".into());
        };
        if kind == Kind::Bytea {
            return Ok(format!(
                r"'\x{}'",
                bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()
            ));
        }
        let is_zero_date = data_type.has_date()
            && self.zero_dates == Misfit::Error
            && temporal::is_zero_date(&bytes);
        if is_zero_date || bytes.contains(&0) {
            let option = if is_zero_date { "zero-dates: null" } else { "nul-bytes: replace" };
            return Err(Diagnostic::new(format!(
                "PostgreSQL cannot store {value}, which a new column holds"
            ))
            .help(format!("set `{option}` on the sink")));
        }
        Ok(string(&String::from_utf8_lossy(&bytes)))
    }
}
