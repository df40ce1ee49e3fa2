//! CREATE TABLE for a planned table.

use millrace_model::{Column, Encoding, Index, IndexKind, LogicalType, Table};

use crate::{QUOTE, literal};

pub(super) fn create_table(table: &Table) -> String {
    let schema = &table.schema;
    let columns =
        schema.columns.iter().map(|column| column_definition(column, schema.encoding.as_ref()));
    let definitions: Vec<_> =
        columns.chain(schema.key.iter().chain(&schema.indexes).map(index_definition)).collect();
    let default = schema.encoding.as_ref().map(encoding_clause).unwrap_or_default();
    let options = format!(" ENGINE=InnoDB{default}{}", comment_clause(&schema.comment));
    millrace_sql::create_table(&QUOTE.table(&table.id), &definitions, &options)
}

/// The type in full, with its character set unless that is `default`.
pub(crate) fn column_type(column: &Column, default: Option<&Encoding>) -> String {
    let data_type = &column.data_type;
    let name = match data_type {
        LogicalType::Enum { members, .. } | LogicalType::Set { members, .. } => {
            format!("{data_type}({})", literal::strings(members))
        }
        LogicalType::Geometry { srid: Some(srid), .. } => format!("{data_type} SRID {srid}"),
        LogicalType::Text { .. } => data_type.to_string(),
        _ => column.declared.clone().unwrap_or_else(|| data_type.to_string()),
    };
    name + &data_type
        .encoding()
        .filter(|encoding| Some(*encoding) != default)
        .map(encoding_clause)
        .unwrap_or_default()
}

pub(super) fn column_definition(column: &Column, default: Option<&Encoding>) -> String {
    column_definition_with(column, default, "")
}

/// `attributes` follow the type.
pub(super) fn column_definition_with(
    column: &Column,
    default: Option<&Encoding>,
    attributes: &str,
) -> String {
    format!(
        "{} {}{attributes}{}{}{}",
        QUOTE.name(&column.name),
        column_type(column, default),
        if column.nullable { "" } else { " NOT NULL" },
        if column.invisible { " INVISIBLE" } else { "" },
        comment_clause(&column.comment)
    )
}

pub(super) fn index_definition(index: &Index) -> String {
    let name = QUOTE.name(&index.name);
    let head = match index.kind {
        IndexKind::Primary => "PRIMARY KEY".into(),
        IndexKind::Unique => format!("UNIQUE KEY {name}"),
        IndexKind::Plain => format!("KEY {name}"),
        IndexKind::Fulltext => format!("FULLTEXT KEY {name}"),
        IndexKind::Spatial => format!("SPATIAL KEY {name}"),
    };
    let parts = index.parts.iter().map(|part| {
        let column =
            if part.expression { format!("({})", part.column) } else { QUOTE.name(&part.column) };
        let prefix = part.prefix.map(|prefix| format!("({prefix})")).unwrap_or_default();
        format!("{column}{prefix}{}", if part.descending { " DESC" } else { "" })
    });
    format!("{head} ({}){}", parts.collect::<Vec<_>>().join(", "), comment_clause(&index.comment))
}

/// Both names are plain words: the catalog and the sandbox let no others through.
pub(super) fn encoding_clause(encoding: &Encoding) -> String {
    format!(" CHARACTER SET {} COLLATE {}", encoding.charset, encoding.collation)
}

fn comment_clause(comment: &str) -> String {
    if comment.is_empty() {
        String::new()
    } else {
        format!(" COMMENT {}", literal::string(comment))
    }
}
