//! The steps of save modes and schema changes.

use anyhow::{Context, Result};
use millrace_model::{
    Alteration, Archival, Column, Constant, Diagnostic, Filling, LogicalType, Reshape, Shard,
    TableId,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::kind::{Kind, is_bytes, literal};
use crate::layout::{Field, Stored};
use crate::{Cluster, Dialect, QUOTE};

/// Where a table is rebuilt. Its name starts with a letter, which older servers need.
fn scratch_of(id: &TableId) -> TableId {
    TableId::new(&id.database, format!("millrace_{:016x}_new", xxh3_64(id.table.as_bytes())))
}

fn field<'a>(table: &'a Stored, name: &str) -> Result<&'a Field> {
    table.field(name).with_context(|| format!("the table has no column `{name}`"))
}

/// SQL for a column's values once its type has changed, where the server's own cast will not do.
fn conversion(field: &Field, from: &Column, to: &Column, needed: Kind) -> Option<String> {
    let (name, stays_text) =
        (QUOTE.name(&field.name), field.kind.most_bytes().and(needed.most_bytes()).is_some());
    let gains_time = matches!(
        (&from.data_type, &to.data_type),
        (LogicalType::Date, LogicalType::DateTime { .. })
    );
    (stays_text && gains_time)
        .then(|| format!("IF(LENGTH({name}) = 10, CONCAT({name}, ' 00:00:00'), {name})"))
}

impl Cluster {
    fn constant(&self, constant: &Constant, field: &Field) -> Result<Option<String>, Diagnostic> {
        let refuse = |(reason, help)| {
            Diagnostic::new(format!(
                "`{}` is to hold {}, which {reason}",
                field.name,
                constant.value()
            ))
            .help(help)
        };
        self.layout.cell(constant.value(), field).map_err(refuse)
    }

    async fn drop_table(&self, id: &TableId) -> Result<()> {
        self.frontend.change(id, &format!("DROP TABLE IF EXISTS {}", QUOTE.table(id))).await
    }

    pub(crate) async fn take_step(&self, step: &Alteration) -> Result<()> {
        let (id, frontend) = (step.table(), &self.frontend);
        let name = QUOTE.table(id);
        if let Alteration::Custom { text, .. } = step {
            return frontend.change(id, text).await;
        }
        let other = match step {
            Alteration::Rename { from, .. } | Alteration::Swap { shadow: from, .. } => {
                Some(from).zip(frontend.find(from).await?)
            }
            _ => None,
        };
        if frontend.exist(std::slice::from_ref(id)).await? == [false] {
            return match other {
                Some((from, stored)) => self.rename(from, &stored, id).await,
                None => Ok(()),
            };
        }
        // A killed run may have left a schema change under way.
        frontend.settle(id).await?;
        let actual = frontend.describe(id).await?;
        let of_shard = |Shard { column, source }: &Shard| {
            anyhow::Ok(field(&actual, column)?.equals(Some(source)))
        };
        let statement = match (step, other) {
            (Alteration::Archive(archival), _) => {
                let only = archival.shard.as_ref().map(of_shard).transpose()?;
                return self.archive(archival, actual, only).await;
            }
            (Alteration::Drop(_), _) => return self.drop_table(id).await,
            (Alteration::Swap { table, keeps_schema: true, .. }, Some((shadow, _))) => {
                let columns = QUOTE.columns(&table.schema);
                frontend
                    .change(
                        id,
                        &format!(
                            "INSERT OVERWRITE TABLE {name} ({columns}) SELECT {columns} FROM {}",
                            QUOTE.table(shadow)
                        ),
                    )
                    .await?;
                return self.drop_table(shadow).await;
            }
            (Alteration::Swap { .. }, Some((shadow, _))) => return self.replace(id, shadow).await,
            (Alteration::Clear { shard: None, .. }, _) => format!("TRUNCATE TABLE {name}"),
            (Alteration::Clear { shard: Some(shard), .. }, _) => {
                format!("DELETE FROM {name} WHERE {}", of_shard(shard)?)
            }
            (Alteration::ClearPartition { values, .. }, _) => {
                let equals = |(column, value): &(String, Constant)| {
                    field(&actual, column).and_then(|stored| {
                        Ok(stored.equals(self.constant(value, stored)?.as_deref()))
                    })
                };
                format!(
                    "DELETE FROM {name} WHERE {}",
                    values.iter().map(equals).collect::<Result<Vec<_>>>()?.join(" AND ")
                )
            }
            (Alteration::Fill { column, with, shard, .. }, _) => {
                let stored = field(&actual, column)?;
                let value = match with {
                    Filling::Constant(constant) => {
                        literal(self.constant(constant, stored)?.as_deref())
                    }
                    Filling::Column(other) => QUOTE.name(other),
                };
                let (column, condition) = (
                    QUOTE.name(&stored.name),
                    shard.as_ref().map_or(Ok("1 = 1".into()), of_shard)?,
                );
                // Only the values of a table with a key can be updated.
                if stored.is_key || actual.key().is_empty() {
                    let select = |other: &Field| {
                        if other.name == stored.name {
                            format!("IF({condition}, {value}, {column})")
                        } else {
                            QUOTE.name(&other.name)
                        }
                    };
                    return self
                        .rebuild(id, &actual, actual.columns.iter().map(select).collect())
                        .await;
                }
                format!("UPDATE {name} SET {column} = {value} WHERE {condition}")
            }
            (Alteration::Reshape(reshape), _) => return self.reshape(reshape, actual).await,
            _ => return Ok(()),
        };
        frontend.change(id, &statement).await
    }

    /// Neither server moves a table to another database.
    async fn rename(&self, from: &TableId, stored: &Stored, to: &TableId) -> Result<()> {
        if from.database == to.database {
            return self.rename_in_database(from, to).await;
        }
        self.copy_whole(from, to, stored, None).await?;
        self.drop_table(from).await
    }

    async fn rename_in_database(&self, from: &TableId, to: &TableId) -> Result<()> {
        let rename = format!("ALTER TABLE {} RENAME {}", QUOTE.table(from), QUOTE.name(&to.table));
        self.frontend.change(to, &rename).await
    }

    async fn archive(
        &self,
        archival: &Archival,
        mut stored: Stored,
        only: Option<String>,
    ) -> Result<()> {
        if self.frontend.exist(std::slice::from_ref(&archival.to)).await? == [true] {
            return Ok(());
        }
        // A part of a key would merge rows.
        let keeps_key = stored.key().iter().all(|name| archival.has_column(name));
        stored.columns.retain(|field| archival.has_column(&field.name));
        stored.columns.iter_mut().for_each(|field| field.is_key &= keeps_key);
        self.copy_whole(&archival.table, &archival.to, &stored, only).await
    }

    /// `to` appears only once it has all the rows.
    async fn copy_whole(
        &self,
        from: &TableId,
        to: &TableId,
        stored: &Stored,
        condition: Option<String>,
    ) -> Result<()> {
        let database = format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&to.database));
        self.frontend.change(to, &database).await?;
        let values = stored.columns.iter().map(|field| QUOTE.name(&field.name)).collect();
        self.copy(from, &scratch_of(to), stored, values, condition).await?;
        self.rename_in_database(&scratch_of(to), to).await
    }

    /// Makes `to` anew, and fills its columns with `values` from the rows of `from` that meet `condition`.
    async fn copy(
        &self,
        from: &TableId,
        to: &TableId,
        stored: &Stored,
        values: Vec<String>,
        condition: Option<String>,
    ) -> Result<()> {
        self.drop_table(to).await?;
        self.frontend.change(from, &self.layout.create(to, stored)).await?;
        let columns = QUOTE.list(stored.columns.iter().map(|field| &field.name));
        let insert = format!(
            "INSERT INTO {} ({columns}) SELECT {} FROM {}{}",
            QUOTE.table(to),
            values.join(", "),
            QUOTE.table(from),
            condition.map(|condition| format!(" WHERE {condition}")).unwrap_or_default()
        );
        self.frontend.change(from, &insert).await
    }

    async fn replace(&self, id: &TableId, by: &TableId) -> Result<()> {
        let clause = match self.settings.dialect {
            Dialect::Doris => format!(
                "REPLACE WITH TABLE {} PROPERTIES ('swap' = 'false')",
                QUOTE.name(&by.table)
            ),
            Dialect::StarRocks => format!("SWAP WITH {}", QUOTE.name(&by.table)),
        };
        self.frontend.change(id, &format!("ALTER TABLE {} {clause}", QUOTE.table(id))).await?;
        self.drop_table(by).await
    }

    async fn rebuild(&self, id: &TableId, stored: &Stored, values: Vec<String>) -> Result<()> {
        self.copy(id, &scratch_of(id), stored, values, None).await?;
        self.replace(id, &scratch_of(id)).await
    }

    /// The servers alter value columns within their families of types. For anything else the table is rebuilt.
    async fn reshape(&self, reshape: &Reshape, mut actual: Stored) -> Result<()> {
        let (id, before, after) = (&reshape.after.id, reshape.renamed(), &reshape.after.schema);
        for (from, to) in reshape
            .renames
            .iter()
            .filter(|(from, to)| actual.field(from).is_some() && actual.field(to).is_none())
        {
            let word = if self.settings.dialect == Dialect::Doris { "" } else { " TO" };
            self.frontend
                .alter(id, &format!("RENAME COLUMN {}{word} {}", QUOTE.name(from), QUOTE.name(to)))
                .await?;
        }
        if !reshape.renames.is_empty() {
            actual = self.frontend.describe(id).await?;
        }
        let mut needed = self.layout.design(&reshape.after)?;
        let (mut clauses, mut values, mut is_rebuilt) =
            (Vec::new(), Vec::new(), !actual.has_key_of(&needed));
        // StarRocks sorts a table without a key by its first column, and a float cannot take that one's place.
        let is_sort_key = |field: &Field| {
            self.settings.dialect == Dialect::StarRocks
                && actual.columns.first().is_some_and(|first| first.name == field.name)
        };
        for new in &mut needed.columns {
            let Some(stored) = actual.field(&new.name) else {
                let default = reshape
                    .default_of(&new.name)
                    .map(|constant| self.constant(constant, new))
                    .transpose()?
                    .flatten();
                clauses.push(format!("ADD COLUMN {}", new.definition(default.as_deref())));
                values.push(literal(default.as_deref()));
                continue;
            };
            let types = before.column(&new.name).zip(after.column(&new.name));
            if types.is_some_and(|(from, to)| is_bytes(&from.data_type) != is_bytes(&to.data_type))
            {
                let message = format!(
                    "cannot change `{}` of {id} between text and bytes, which are stored in Base64",
                    new.name
                );
                return Err(Diagnostic::new(message)
                    .help("drop the table there to have it copied again")
                    .into());
            }
            let converted = types.and_then(|(from, to)| conversion(stored, from, to, new.kind));
            is_rebuilt |= converted.is_some();
            values.push(converted.unwrap_or_else(|| QUOTE.name(&stored.name)));
            if stored.kind.holds(new.kind) && stored.is_key == new.is_key {
                (new.kind, new.declared) = (stored.kind, stored.declared.clone());
            }
            if stored.kind != new.kind
                || !stored.nullable && after.column(&new.name).is_some_and(|column| column.nullable)
            {
                is_rebuilt |= stored.is_key || !new.kind.holds(stored.kind);
                // Leaving the default out would count as changing it, which both servers refuse.
                clauses
                    .push(format!("MODIFY COLUMN {}", new.definition(stored.default.as_deref())));
            }
        }
        for stored in actual.columns.iter().filter(|stored| after.column(&stored.name).is_none()) {
            if before.column(&stored.name).is_some() {
                is_rebuilt |= is_sort_key(stored);
                clauses.push(format!("DROP COLUMN {}", QUOTE.name(&stored.name)));
            } else {
                needed.columns.push(Field { is_key: false, ..stored.clone() });
                values.push(QUOTE.name(&stored.name));
            }
        }
        if is_rebuilt {
            return self.rebuild(id, &needed, values).await;
        }
        for clause in clauses {
            self.frontend.alter(id, &clause).await?;
        }
        Ok(())
    }
}
