//! Schemas between the model and WIT. What comes from a guest is checked on the way.

use millrace_model::{Column, Encoding, LogicalType, Schema, Size, TableId};

use crate::bindings::types::{self as wit, DataType};

const SHAPES: [&str; 8] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geomcollection",
];

pub(crate) fn table_to_guest(id: &TableId) -> wit::TableId {
    wit::TableId { database: id.database.clone(), table: id.table.clone() }
}

pub(crate) fn schema_to_guest(schema: &Schema) -> wit::Schema {
    let columns = schema.columns.iter().map(column_to_guest);
    let key = schema.key_columns().into_iter().map(|index| index as u32);
    wit::Schema { columns: columns.collect(), key: key.collect() }
}

pub(crate) fn column_to_guest(column: &Column) -> wit::Column {
    wit::Column {
        name: column.name.clone(),
        data_type: type_to_guest(&column.data_type),
        nullable: column.nullable,
        comment: column.comment.clone(),
    }
}

fn type_to_guest(data_type: &LogicalType) -> DataType {
    let size = |size| match size {
        Size::Fixed(length) => wit::Size::Fixed(length),
        Size::Varying(length) => wit::Size::Varying(length),
        Size::Large(length) => wit::Size::Large(length),
    };
    let encoding = data_type.encoding().cloned();
    let encoding =
        encoding.map(|Encoding { charset, collation }| wit::Encoding { charset, collation });
    match data_type.clone() {
        LogicalType::Boolean => DataType::Boolean,
        LogicalType::Int { bits, signed } => DataType::Integer(wit::Integer { bits, signed }),
        LogicalType::Bit { width } => DataType::Bit(width),
        LogicalType::Year => DataType::Year,
        LogicalType::Float => DataType::Float,
        LogicalType::Double => DataType::Double,
        LogicalType::Decimal { precision, scale } => {
            DataType::Decimal(wit::Decimal { precision, scale })
        }
        LogicalType::Date => DataType::Date,
        LogicalType::DateTime { precision } => DataType::Datetime(precision),
        LogicalType::Timestamp { precision } => DataType::Timestamp(precision),
        LogicalType::Time { precision } => DataType::Time(precision),
        LogicalType::Text { size: declared, .. } => {
            DataType::Text(wit::Text { size: size(declared), encoding })
        }
        LogicalType::Binary { size: declared } => DataType::Binary(size(declared)),
        LogicalType::Enum { members, .. } => {
            DataType::Enumeration(wit::Labels { members, encoding })
        }
        LogicalType::Set { members, .. } => DataType::Set(wit::Labels { members, encoding }),
        LogicalType::Json => DataType::Json,
        LogicalType::Geometry { shape, srid } => DataType::Geometry(wit::Geometry { shape, srid }),
        LogicalType::Vector { dimensions } => DataType::Vector(dimensions),
    }
}

pub(crate) fn column_from_guest(column: wit::Column) -> Result<Column, String> {
    let wit::Column { name, data_type, nullable, comment } = column;
    let described = format!("{data_type:?}");
    let data_type = type_from_guest(data_type)
        .ok_or_else(|| format!("`{name}` has the impossible type {described}"))?;
    Ok(Column { comment, ..Column::new(name, data_type, nullable) })
}

fn type_from_guest(data_type: DataType) -> Option<LogicalType> {
    let size = |size| match size {
        wit::Size::Fixed(length) => Size::Fixed(length),
        wit::Size::Varying(length) => Size::Varying(length),
        wit::Size::Large(bytes) => Size::large(bytes.into()),
    };
    Some(match data_type {
        DataType::Boolean => LogicalType::Boolean,
        DataType::Integer(wit::Integer { bits: bits @ (8 | 16 | 24 | 32 | 64), signed }) => {
            LogicalType::Int { bits, signed }
        }
        DataType::Bit(width @ 1..=64) => LogicalType::Bit { width },
        DataType::Year => LogicalType::Year,
        DataType::Float => LogicalType::Float,
        DataType::Double => LogicalType::Double,
        DataType::Decimal(wit::Decimal { precision: precision @ 1..=65, scale })
            if scale <= precision =>
        {
            LogicalType::Decimal { precision, scale }
        }
        DataType::Date => LogicalType::Date,
        DataType::Datetime(precision @ ..=6) => LogicalType::DateTime { precision },
        DataType::Timestamp(precision @ ..=6) => LogicalType::Timestamp { precision },
        DataType::Time(precision @ ..=6) => LogicalType::Time { precision },
        DataType::Text(text) => {
            LogicalType::Text { size: size(text.size), encoding: encoding(text.encoding)? }
        }
        DataType::Binary(declared) => LogicalType::Binary { size: size(declared) },
        DataType::Enumeration(labels) if are_labels(&labels.members, 65_535) => {
            LogicalType::Enum { members: labels.members, encoding: encoding(labels.encoding)? }
        }
        DataType::Set(labels)
            if are_labels(&labels.members, 64) && !labels.members.concat().contains(',') =>
        {
            LogicalType::Set { members: labels.members, encoding: encoding(labels.encoding)? }
        }
        DataType::Json => LogicalType::Json,
        DataType::Geometry(wit::Geometry { shape, srid }) if SHAPES.contains(&shape.as_str()) => {
            LogicalType::Geometry { shape, srid }
        }
        DataType::Vector(dimensions @ 1..) => LogicalType::Vector { dimensions },
        _ => return None,
    })
}

/// MySQL would drop a label's trailing spaces.
fn are_labels(members: &[String], most: usize) -> bool {
    (1..=most).contains(&members.len()) && !members.iter().any(|label| label.ends_with(' '))
}

fn encoding(encoding: Option<wit::Encoding>) -> Option<Encoding> {
    let Some(wit::Encoding { charset, collation }) = encoding else {
        return Some(Encoding::utf8());
    };
    let is_word = |name: &str| name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let belongs = collation.strip_prefix(&charset).is_some_and(|rest| rest.starts_with('_'));
    (!charset.is_empty() && belongs && is_word(&collation))
        .then_some(Encoding { charset, collation })
}

/// Indices into a list of `length` items, none twice.
pub(crate) fn indices(what: &str, indices: &[u32], length: usize) -> Result<Vec<usize>, String> {
    let mut seen = vec![false; length];
    let check =
        |&index: &u32| match seen.get_mut(index as usize).map(|seen| std::mem::replace(seen, true))
        {
            Some(false) => Ok(index as usize),
            Some(true) => Err(format!("{what} has column {index} twice")),
            None => Err(format!("{what} has column {index} of {length}")),
        };
    indices.iter().map(check).collect()
}

pub(crate) fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains('\0') {
        return Err(format!("{name:?} cannot be the name of {what}"));
    }
    Ok(())
}
