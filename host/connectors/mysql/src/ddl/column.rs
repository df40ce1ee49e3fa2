//! A column's definition.

use millrace_model::{Automatic, Column, Encoding, IndexKind, LogicalType, Size};

use super::Read;
use super::constant::Literal;
use super::foreign_key::references;
use super::session::Session;
use super::tokens::Cursor;
use crate::column_type;

const MAX_VARYING_BYTES: u64 = 65_535;

/// Each type as `information_schema` names it, with all its spellings, the longest first.
const TYPES: &[(&str, &[&str])] = &[
    ("tinyint", &["TINYINT", "INT1"]),
    ("boolean", &["BOOLEAN", "BOOL"]),
    ("smallint", &["SMALLINT", "INT2"]),
    ("mediumint", &["MEDIUMINT", "MIDDLEINT", "INT3"]),
    ("int", &["INT", "INTEGER", "INT4"]),
    ("bigint", &["BIGINT", "INT8"]),
    ("decimal", &["DECIMAL", "DEC", "NUMERIC", "FIXED"]),
    ("float", &["FLOAT", "FLOAT4"]),
    ("double", &["DOUBLE PRECISION", "DOUBLE", "FLOAT8"]),
    ("real", &["REAL"]),
    (
        "nvarchar",
        &[
            "NATIONAL VARCHAR",
            "NATIONAL CHAR VARYING",
            "NATIONAL CHARACTER VARYING",
            "NCHAR VARCHAR",
            "NCHAR VARYING",
            "NVARCHAR",
        ],
    ),
    ("nchar", &["NATIONAL CHAR", "NATIONAL CHARACTER", "NCHAR"]),
    ("varchar", &["VARCHAR", "VARCHARACTER", "CHAR VARYING", "CHARACTER VARYING"]),
    ("char", &["CHAR", "CHARACTER"]),
    ("mediumblob", &["LONG VARBINARY"]),
    ("mediumtext", &["LONG VARCHAR", "LONG CHAR VARYING", "LONG CHARACTER VARYING", "LONG"]),
];

/// A column as a statement gives it. Its type may still depend on the table's character set.
#[derive(Default)]
pub(super) struct ColumnDefinition {
    pub(super) name: String,
    type_name: String,
    arguments: Vec<u32>,
    labels: Vec<String>,
    unsigned: bool,
    zerofill: bool,
    charset: Option<String>,
    collation: Option<String>,
    binary_collation: bool,
    srid: Option<u32>,
    nullable: Option<bool>,
    comment: String,
    invisible: bool,
    automatic: Option<Automatic>,
    /// The words of its generation expression or default that may name columns.
    operands: Vec<String>,
    pub(super) default: Option<Literal>,
    /// The indexes that it declares on itself.
    pub(super) keys: Vec<IndexKind>,
    pub(super) place: Option<Place>,
}

pub(super) enum Place {
    First,
    After(String),
}

impl ColumnDefinition {
    pub(super) fn read(cursor: &mut Cursor, session: &Session) -> Read<Self> {
        let mut column = ColumnDefinition { name: cursor.name()?, ..Self::default() };
        column.read_type(cursor, session)?;
        while !cursor.is_at_end() && column.read_attribute(cursor)? {}
        Ok(column)
    }

    fn read_type(&mut self, cursor: &mut Cursor, session: &Session) -> Read<()> {
        self.type_name =
            match TYPES.iter().find(|(_, spellings)| cursor.eat_any(spellings).is_some()) {
                Some((name, _)) => (*name).into(),
                None => cursor.name()?.to_ascii_lowercase(),
            };
        for mut argument in cursor.group().into_iter().flat_map(Cursor::clauses) {
            if matches!(&*self.type_name, "enum" | "set") {
                self.labels.push(argument.text()?.trim_end_matches(' ').into());
            } else {
                self.arguments.push(argument.number()?);
            }
        }
        let name = match (&*self.type_name, &self.arguments[..]) {
            ("boolean", _) => {
                self.arguments = vec![1];
                "tinyint"
            }
            ("serial", _) => {
                self.unsigned = true;
                self.make_serial();
                "bigint"
            }
            ("real", _) if session.settings.real_is_float() => "float",
            ("real", _) => "double",
            ("float", &[bits]) => {
                self.arguments.clear();
                if bits > 24 { "double" } else { "float" }
            }
            ("nchar" | "nvarchar", _) => {
                self.charset = Some("utf8mb3".into());
                &self.type_name[1..]
            }
            ("json", _) if session.dialect.is_mariadb => {
                self.collation = Some("utf8mb4_bin".into());
                "longtext"
            }
            (name, _) => name,
        };
        self.type_name = name.into();
        Ok(())
    }

    fn make_serial(&mut self) {
        (self.nullable, self.automatic) = (Some(false), Some(Automatic::Increment));
        self.keys.push(IndexKind::Unique);
    }

    /// Says whether one came next.
    fn read_attribute(&mut self, cursor: &mut Cursor) -> Read<bool> {
        const ATTRIBUTES: &[&str] = &[
            "UNSIGNED",
            "SIGNED",
            "ZEROFILL",
            "CHARACTER SET",
            "CHAR SET",
            "CHARSET",
            "COLLATE",
            "BINARY",
            "ASCII",
            "UNICODE",
            "BYTE",
            "NOT NULL",
            "NULL",
            "DEFAULT",
            "ON UPDATE",
            "AUTO_INCREMENT",
            "SERIAL DEFAULT VALUE",
            "PRIMARY KEY",
            "UNIQUE KEY",
            "UNIQUE",
            "KEY",
            "COMMENT",
            "VISIBLE",
            "INVISIBLE",
            "SRID",
            "GENERATED ALWAYS",
            "AS",
            "VIRTUAL",
            "STORED",
            "PERSISTENT",
            "COLUMN_FORMAT",
            "STORAGE",
            "ENGINE_ATTRIBUTE",
            "SECONDARY_ENGINE_ATTRIBUTE",
            "NOT SECONDARY",
            "CONSTRAINT",
            "CHECK",
            "NOT ENFORCED",
            "ENFORCED",
            "REFERENCES",
            "COMPRESSED = zlib",
            "COMPRESSED",
            "WITHOUT SYSTEM VERSIONING",
            "FIRST",
            "AFTER",
        ];
        let Some(attribute) = cursor.eat_any(ATTRIBUTES) else { return Ok(false) };
        match attribute {
            "UNSIGNED" => self.unsigned = true,
            "ZEROFILL" => (self.unsigned, self.zerofill) = (true, true),
            "CHARACTER SET" | "CHAR SET" | "CHARSET" => self.charset = Some(cursor.name_or_text()?),
            "COLLATE" => self.collation = Some(cursor.name_or_text()?),
            "BINARY" => self.binary_collation = true,
            "ASCII" => self.charset = Some("latin1".into()),
            "UNICODE" => self.charset = Some("ucs2".into()),
            "BYTE" => self.charset = Some("binary".into()),
            "NOT NULL" | "NULL" => self.nullable = Some(attribute == "NULL"),
            "DEFAULT" => {
                let rest = cursor.0;
                self.default = Some(Literal::read(cursor)?);
                if let Some(Literal::Expression) = self.default {
                    self.operands = Cursor(&rest[..rest.len() - cursor.0.len()]).operands();
                }
            }
            "ON UPDATE" => drop(Literal::read(cursor)?),
            "AUTO_INCREMENT" => {
                (self.nullable, self.automatic) = (Some(false), Some(Automatic::Increment))
            }
            "SERIAL DEFAULT VALUE" => self.make_serial(),
            "PRIMARY KEY" | "KEY" => self.keys.push(IndexKind::Primary),
            "UNIQUE KEY" | "UNIQUE" => self.keys.push(IndexKind::Unique),
            "COMMENT" => self.comment = comment(cursor)?,
            "VISIBLE" | "INVISIBLE" => self.invisible = attribute == "INVISIBLE",
            "SRID" => self.srid = Some(cursor.number()?),
            "AS" => {
                self.operands = cursor.required_group()?.operands();
                self.automatic = Some(Automatic::Expression);
            }
            "COLUMN_FORMAT" | "STORAGE" | "ENGINE_ATTRIBUTE" | "SECONDARY_ENGINE_ATTRIBUTE" => {
                cursor.eat("=");
                cursor.next();
            }
            "CONSTRAINT" if !cursor.sees("CHECK") => drop(cursor.name()?),
            "CHECK" => drop(cursor.required_group()?),
            "REFERENCES" => drop(references(cursor)?),
            "FIRST" => self.place = Some(Place::First),
            "AFTER" => self.place = Some(Place::After(cursor.name()?)),
            _ => {}
        }
        Ok(true)
    }

    /// `table` is the table's default encoding.
    pub(super) fn column(&self, table: &Encoding, session: &Session) -> Read<Column> {
        let charset = self.charset.as_deref().or(self.collation.as_ref().map(|_| &*table.charset));
        let named = session.encoding(charset, self.collation.as_deref());
        if named.is_none() && self.charset.is_some() {
            return Err(format!("the character set of `{}` is not known", self.name));
        }
        let mut encoding = named.unwrap_or_else(|| table.clone());
        if self.binary_collation && self.collation.is_none() && encoding.charset != "binary" {
            encoding.collation = format!("{}_bin", encoding.charset);
        }
        let (spelling, members) = (self.spelling(&encoding), self.labels.clone());
        let data_type = match &*self.type_name {
            "enum" | "set" if encoding.charset == "binary" => None,
            "enum" => Some(LogicalType::Enum { members, encoding }),
            "set" => Some(LogicalType::Set { members, encoding }),
            _ => column_type::parse(&spelling, Some(encoding), self.srid),
        };
        let data_type =
            data_type.ok_or_else(|| format!("the type of `{}` is not supported", self.name))?;
        let is_required = self.type_name == "timestamp"
            && session.settings.old_timestamps.unwrap_or(session.dialect.old_timestamps)
            && self.automatic.is_none();
        Ok(Column {
            name: self.name.clone(),
            nullable: self.nullable.unwrap_or(!is_required),
            comment: self.comment.clone(),
            invisible: self.invisible,
            declared: column_type::declared(&spelling, &data_type),
            automatic: self.automatic,
            native: None,
            derived_from: self.operands.clone(),
            data_type: settle(data_type),
        })
    }

    /// The type as `information_schema` spells it.
    fn spelling(&self, encoding: &Encoding) -> String {
        let (name, mut arguments) = (&*self.type_name, self.arguments.clone());
        let digits =
            [("tinyint", 3), ("smallint", 5), ("mediumint", 8), ("int", 10), ("bigint", 20)];
        match (name, &self.arguments[..], digits.iter().find(|(known, _)| *known == name)) {
            (_, [] | [0], Some((_, digits))) if self.zerofill => arguments = vec![*digits],
            ("tinyint", [1], _) if !self.unsigned => {}
            (.., Some(_)) if !self.zerofill => arguments.clear(),
            ("decimal", [] | [0] | [0, 0], _) => arguments = vec![10, 0],
            ("decimal", [_], _) => arguments.push(0),
            ("bit" | "char" | "binary", [], _) => arguments.push(1),
            ("vector", [], _) => arguments.push(2048),
            ("text" | "blob", &[length @ 1..=u32::MAX], _) => {
                let width = if name == "text" { encoding.max_char_bytes() } else { 1 };
                let size = Size::large(u64::from(length) * u64::from(width));
                return LogicalType::Text { size, encoding: encoding.clone() }
                    .to_string()
                    .to_ascii_lowercase()
                    .replace("text", name);
            }
            _ => {}
        }
        let list: Vec<_> = arguments.iter().map(u32::to_string).collect();
        format!(
            "{name}{}{}{}",
            if list.is_empty() { String::new() } else { format!("({})", list.join(",")) },
            if self.unsigned { " unsigned" } else { "" },
            if self.zerofill { " zerofill" } else { "" }
        )
    }
}

/// The type that the server makes of text that is binary, or too long for a VARCHAR.
pub(super) fn settle(data_type: LogicalType) -> LogicalType {
    let fitted = |size: Size, width: u32| match (size, u64::from(size.length()) * u64::from(width))
    {
        (Size::Varying(_), bytes) if bytes > MAX_VARYING_BYTES => Size::large(bytes),
        _ => size,
    };
    match data_type {
        LogicalType::Text { size, encoding } if encoding.charset != "binary" => {
            LogicalType::Text { size: fitted(size, encoding.max_char_bytes()), encoding }
        }
        LogicalType::Text { size, .. } | LogicalType::Binary { size } => {
            LogicalType::Binary { size: fitted(size, 1) }
        }
        other => other,
    }
}

/// The dictionary is in utf8mb3.
pub(super) fn comment(cursor: &mut Cursor) -> Read<String> {
    cursor.eat("=");
    Ok(cursor.text()?.chars().map(|c| if c > '\u{FFFF}' { '?' } else { c }).collect())
}
