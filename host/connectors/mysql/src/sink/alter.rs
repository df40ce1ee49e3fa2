//! The statements that bring a table from what it is to what an alteration asks for.

use millrace_model::{
    Alteration, Column, Constant, Filling, Index, IndexKind, Reshape, Schema, Shard, Table,
    TableId, Value, holds,
};

use super::{ddl, limits};
use crate::{QUOTE, literal};

/// `actual` is the table that the alteration names, if that exists.
pub(super) fn statements(alteration: &Alteration, actual: Option<&Schema>) -> Vec<Vec<u8>> {
    let name = QUOTE.table(alteration.table());
    match (alteration, actual) {
        (
            Alteration::Rename { from, to }
            | Alteration::Swap { shadow: from, table: Table { id: to, .. }, .. },
            None,
        ) => vec![
            format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&to.database)).into(),
            format!("RENAME TABLE {} TO {name}", QUOTE.table(from)).into(),
        ],
        (Alteration::Rename { .. } | Alteration::Custom { .. } | Alteration::Archive(_), _)
        | (_, None) => Vec::new(),
        (Alteration::Swap { shadow, table, keeps_schema: true }, _) => {
            let shadow = QUOTE.table(shadow);
            let [delete, insert] =
                millrace_sql::refill(&name, &shadow, &QUOTE.columns(&table.schema));
            [
                "START TRANSACTION".into(),
                delete,
                insert,
                "COMMIT".into(),
                format!("DROP TABLE {shadow}"),
            ]
            .map(Vec::from)
            .into()
        }
        (Alteration::Swap { shadow, .. }, _) => {
            let old = QUOTE.table(&TableId::new(&shadow.database, format!("{}_old", shadow.table)));
            let rename = format!("RENAME TABLE {name} TO {old}, {} TO {name}", QUOTE.table(shadow));
            [format!("DROP TABLE IF EXISTS {old}"), rename, format!("DROP TABLE {old}")]
                .map(Vec::from)
                .into()
        }
        (Alteration::Drop(_), _) => vec![format!("DROP TABLE {name}").into()],
        (Alteration::Clear { shard: None, .. }, _) => vec![format!("TRUNCATE TABLE {name}").into()],
        (Alteration::Clear { shard, .. }, _) => {
            vec![format!("DELETE FROM {name}{}", only(shard)).into()]
        }
        (Alteration::ClearPartition { values, .. }, _) => {
            let mut sql = format!("DELETE FROM {name} WHERE TRUE").into_bytes();
            for (column, constant) in values {
                let column = QUOTE.name(column);
                sql.extend(
                    match constant.value() {
                        Value::Text(_) => {
                            format!(" AND CAST(CONVERT({column} USING utf8mb4) AS BINARY) = ")
                        }
                        _ => format!(" AND {column} = "),
                    }
                    .bytes(),
                );
                literal::write_value(&mut sql, constant.value());
            }
            vec![sql]
        }
        (Alteration::Fill { column, with, shard, .. }, _) => {
            let mut sql = format!("UPDATE {name} SET {} = ", QUOTE.name(column)).into_bytes();
            match with {
                Filling::Constant(constant) => literal::write_value(&mut sql, constant.value()),
                Filling::Column(other) => sql.extend(QUOTE.name(other).bytes()),
            }
            sql.extend(only(shard).bytes());
            vec![sql]
        }
        (Alteration::Reshape(reshape), Some(actual)) => {
            // A default only fills the rows that are there. A row that lacks the column later gets NULL.
            let filled = reshape
                .after
                .schema
                .columns
                .iter()
                .filter(|column| reshape.default_of(&column.name).is_some());
            let undefaulted = filled
                .map(|column| format!("MODIFY COLUMN {}", ddl::column_definition(column, None)));
            let lists = [clauses(reshape, actual), undefaulted.collect()];
            let lists = lists.into_iter().filter(|clauses| !clauses.is_empty());
            lists
                .map(|clauses| format!("ALTER TABLE {name} {}", clauses.join(", ")).into())
                .collect()
        }
    }
}

pub(super) fn only(shard: &Option<Shard>) -> String {
    let condition = |Shard { column, source }: &Shard| {
        format!(" WHERE {} = {}", QUOTE.name(column), literal::string(source))
    };
    shard.as_ref().map(condition).unwrap_or_default()
}

fn clauses(reshape: &Reshape, actual: &Schema) -> Vec<String> {
    let fitted = |schema: Schema| {
        let mut table = Table { id: reshape.after.id.clone(), schema };
        limits::fit_indexes(&mut table, &mut Vec::new());
        table.schema
    };
    let (before, after) = (fitted(reshape.renamed()), fitted(reshape.after.schema.clone()));
    let mut clauses = index_clauses(&before, &after, actual, reshape);
    let dropped = before
        .columns
        .iter()
        .filter(|old| after.column(&old.name).is_none() && actual.column(&old.name).is_some());
    clauses.extend(dropped.map(|column| format!("DROP COLUMN {}", QUOTE.name(&column.name))));

    let shared = |schema: &Schema, other: &Schema| -> Vec<String> {
        let columns = schema.columns.iter().filter(|column| other.column(&column.name).is_some());
        columns.map(|column| column.name.to_lowercase()).collect()
    };
    let reorders = shared(&before, &after) != shared(&after, &before);
    for (index, column) in after.columns.iter().enumerate() {
        let place = match index.checked_sub(1) {
            Some(previous) => format!(" AFTER {}", QUOTE.name(&after.columns[previous].name)),
            None => " FIRST".into(),
        };
        let old_name =
            reshape.renames.iter().find(|(_, to)| column.is_named(to)).map(|(from, _)| from);
        let Some(stored) = actual.column(&column.name).or_else(|| actual.column(old_name?)) else {
            let default = reshape.default_of(&column.name).map(default_clause).unwrap_or_default();
            clauses.push(format!(
                "ADD COLUMN {}{default}{place}",
                ddl::column_definition(column, None)
            ));
            continue;
        };
        let old = before.column(&column.name);
        if reorders || old != Some(column) && stored != column {
            // A table that was made by hand may be wider than planned, and stays so.
            let is_wider = old.is_some_and(|old| old.data_type != stored.data_type)
                && holds(&stored.data_type, &column.data_type);
            let wanted = match is_wider {
                true => Column {
                    data_type: stored.data_type.clone(),
                    declared: stored.declared.clone(),
                    ..column.clone()
                },
                false => column.clone(),
            };
            let place = if reorders { &place } else { "" };
            clauses.push(format!(
                "CHANGE COLUMN {} {}{place}",
                QUOTE.name(&stored.name),
                ddl::column_definition(&wanted, None)
            ));
        } else if stored.name != column.name && old_name.is_some() {
            clauses.push(format!(
                "RENAME COLUMN {} TO {}",
                QUOTE.name(&stored.name),
                QUOTE.name(&column.name)
            ));
        }
    }
    if before.comment != after.comment {
        clauses.push(format!("COMMENT {}", literal::string(&after.comment)));
    }
    clauses.extend(
        after
            .encoding
            .iter()
            .filter(|_| before.encoding != after.encoding)
            .map(ddl::encoding_clause),
    );
    clauses
}

fn index_clauses(
    before: &Schema,
    after: &Schema,
    actual: &Schema,
    reshape: &Reshape,
) -> Vec<String> {
    let all = |schema: &Schema| -> Vec<Index> {
        schema.key.iter().chain(&schema.indexes).cloned().collect()
    };
    let mut actual = actual.clone();
    for (from, to) in &reshape.renames {
        if actual.column(to).is_none() {
            actual.rename_column(from, to);
        }
    }
    let (before, after, actual) = (all(before), all(after), all(&actual));
    let has_namesake = |list: &[Index], index: &Index| {
        list.iter().any(|other| other.name.to_lowercase() == index.name.to_lowercase())
    };
    let obsolete: Vec<_> = before.iter().filter(|index| !after.contains(index)).cloned().collect();
    let new: Vec<_> = after.iter().filter(|index| !before.contains(index)).cloned().collect();
    let doomed = actual.iter().filter(|index| {
        !after.contains(index) && (has_namesake(&obsolete, index) || has_namesake(&new, index))
    });
    let drops = doomed.map(|index| match index.kind {
        IndexKind::Primary => "DROP PRIMARY KEY".into(),
        _ => format!("DROP INDEX {}", QUOTE.name(&index.name)),
    });
    let adds = new.iter().filter(|index| !actual.contains(index));
    drops.chain(adds.map(|index| format!("ADD {}", ddl::index_definition(index)))).collect()
}

fn default_clause(constant: &Constant) -> String {
    use millrace_model::{LogicalType::*, Size, Value};
    let mut text = Vec::new();
    match constant.value() {
        Value::Bytes(bytes) => text.extend(format!("x'{}'", literal::hexadecimal(bytes)).bytes()),
        value => literal::write_value(&mut text, value),
    }
    let text = String::from_utf8_lossy(&text);
    match constant.data_type {
        // These take only an expression.
        Text { size: Size::Large(_), .. } | Binary { size: Size::Large(_) } => {
            format!(" DEFAULT ({text})")
        }
        _ => format!(" DEFAULT {text}"),
    }
}
