//! Table names and schemas.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{Encoding, LogicalType};
use crate::{Identity, NativeType};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId {
    pub database: String,
    pub table: String,
}

impl TableId {
    pub fn new(database: impl Into<String>, table: impl Into<String>) -> Self {
        TableId { database: database.into(), table: table.into() }
    }

    /// The table that is loaded beside this one. It is named like a ghost table, so that no job copies it.
    /// Checkpoints rely on that name.
    pub fn shadow(&self) -> TableId {
        let hash = xxh3_128(serde_json::json!(self.table).to_string().as_bytes());
        TableId::new(&self.database, format!("_millrace_{:016x}_new", hash >> 64))
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: TableId,
    pub schema: Schema,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<Column>,
    /// What identifies a row: the primary key, or else a unique key without NULLs.
    pub key: Option<Index>,
    /// The other indexes.
    pub indexes: Vec<Index>,
    pub comment: String,
    /// The default for new text columns.
    pub encoding: Option<Encoding>,
    /// In a source only: the table keeps its rows' earlier versions too, which are not copied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub versioning: Option<Versioning>,
    /// In a source only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
}

/// Where a system-versioned table says until when each version of a row has held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Versioning {
    /// In a column that the schema lacks.
    Hidden,
    Column(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub data_type: LogicalType,
    pub nullable: bool,
    pub comment: String,
    /// Left out of `SELECT *`.
    pub invisible: bool,
    /// The type as the source spells it, in capitals, where that says more than `data_type`:
    /// `TINYINT(1)`, `FLOAT(7,3) UNSIGNED`, or for text `UUID`, `INET4` and `INET6`.
    pub declared: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<Arc<NativeType>>,
    /// In a source only.
    pub automatic: Option<Automatic>,
    /// In a source only: the columns that its generation expression or its default reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub derived_from: Vec<String>,
}

/// How a source comes by a column's values without being given them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Automatic {
    Increment,
    Expression,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub kind: IndexKind,
    pub parts: Vec<IndexPart>,
    pub comment: String,
    /// The source has made it for a foreign key, and drops it once another index serves that.
    pub implied: bool,
    /// The source keeps it unique through a hidden column with a hash of its values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hashed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexKind {
    Primary,
    Unique,
    Plain,
    Fulltext,
    Spatial,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexPart {
    /// A column's name, or the source's SQL when `expression` is set.
    pub column: String,
    pub expression: bool,
    /// How many leading characters or bytes are indexed.
    pub prefix: Option<u32>,
    pub descending: bool,
}

impl Table {
    /// The table for a sink that has only UTF-8, and compares whole keys byte by byte.
    pub fn in_unicode(&self) -> Table {
        let mut table = self.clone();
        for column in &mut table.schema.columns {
            if column.data_type.encoding().is_some() {
                column.data_type = LogicalType::long_text();
            }
        }
        for part in table.schema.key.iter_mut().flat_map(|key| &mut key.parts) {
            part.prefix = None;
        }
        table
    }
}

impl Schema {
    /// Column names compare without case, as in MySQL.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.is_named(name))
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.is_named(name))
    }

    pub fn key_parts(&self) -> &[IndexPart] {
        self.key.as_ref().map_or(&[], |key| &key.parts)
    }

    pub fn key_columns(&self) -> Vec<usize> {
        self.key_parts().iter().filter_map(|part| self.position(&part.column)).collect()
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key_parts().iter().map(|part| part.column.clone()).collect()
    }

    /// Whether values with different bytes can be the same in part `part` of the key.
    pub fn key_part_folds(&self, part: usize) -> bool {
        let part = &self.key_parts()[part];
        let encoding = self.column(&part.column).and_then(|column| column.data_type.encoding());
        part.prefix.is_some() || encoding.is_some_and(Encoding::folds)
    }

    /// Also in the key and the indexes.
    pub fn rename_column(&mut self, from: &str, to: &str) {
        let Some(position) = self.position(from) else { return };
        let old = &self.columns[position];
        for part in self.key.iter_mut().chain(&mut self.indexes).flat_map(|index| &mut index.parts)
        {
            if !part.expression && old.is_named(&part.column) {
                part.column = to.into();
            }
        }
        self.columns[position].name = to.into();
    }

    /// Only the columns that `keep` accepts, and the indexes on those.
    pub fn restricted(&self, keep: impl Fn(&Column) -> bool) -> Schema {
        let columns: Vec<_> = self.columns.iter().filter(|column| keep(column)).cloned().collect();
        let is_whole = |index: &&Index| {
            let has = |name: &str| columns.iter().any(|column| column.is_named(name));
            index.parts.iter().all(|part| part.expression || has(&part.column))
        };
        let indexes = self.indexes.iter().filter(is_whole).cloned().collect();
        let key = self.key.iter().find(is_whole).cloned();
        Schema {
            columns,
            key,
            indexes,
            comment: self.comment.clone(),
            encoding: self.encoding.clone(),
            versioning: self.versioning.clone(),
            identity: None,
        }
    }

    /// Turns each [`Column::derived_from`] from the words of an expression into the names of those
    /// other columns that are among them, in the order of the alphabet.
    pub fn resolve_derivations(&mut self) {
        for index in 0..self.columns.len() {
            let words = std::mem::take(&mut self.columns[index].derived_from);
            let inputs = words.iter().filter_map(|word| self.position(word));
            let names =
                inputs.filter(|&input| input != index).map(|input| &self.columns[input].name);
            let names = std::collections::BTreeSet::from_iter(names.cloned());
            self.columns[index].derived_from = names.into_iter().collect();
        }
    }

    /// Takes [`Column::derived_from`] from the columns of the same names in `other`.
    pub fn copy_derivations(&mut self, other: &Schema) {
        for column in &mut self.columns {
            let namesake = other.column(&column.name);
            column.derived_from =
                namesake.map(|other| other.derived_from.clone()).unwrap_or_default();
        }
        self.resolve_derivations();
    }

    pub fn has_secondary_unique_key(&self) -> bool {
        self.indexes.iter().any(|index| index.kind == IndexKind::Unique)
    }
}

impl Column {
    pub fn new(name: impl Into<String>, data_type: LogicalType, nullable: bool) -> Self {
        let (name, comment) = (name.into(), String::new());
        Column {
            name,
            data_type,
            nullable,
            comment,
            invisible: false,
            declared: None,
            native: None,
            automatic: None,
            derived_from: Vec::new(),
        }
    }

    /// The source's own type, if the values travel as its text.
    pub fn textual_type(&self) -> Option<&str> {
        self.declared.as_deref().filter(|_| matches!(self.data_type, LogicalType::Text { .. }))
    }

    /// Whether a sink with native types could turn this column into `planned`, and keep its values.
    pub fn converts_to(&self, planned: &Column) -> bool {
        let native = planned.native.as_ref().filter(|_| planned.data_type.encoding().is_some());
        native.is_none_or(|native| native.reads(self.native.as_deref()))
    }

    pub fn is_named(&self, name: &str) -> bool {
        if self.name.is_ascii() && name.is_ascii() {
            return self.name.eq_ignore_ascii_case(name);
        }
        let lower = |text| str::chars(text).flat_map(char::to_lowercase);
        lower(&self.name).eq(lower(name))
    }
}

impl Index {
    pub fn primary(parts: Vec<IndexPart>) -> Self {
        Index {
            name: "PRIMARY".into(),
            kind: IndexKind::Primary,
            parts,
            comment: String::new(),
            implied: false,
            is_hashed: false,
        }
    }

    /// Whether both tell rows apart in the same way: the same parts, in any order.
    pub fn covers_same(&self, other: &Index) -> bool {
        let sorted = |index: &Index| {
            let parts = index.parts.iter().map(|part| (part.column.to_lowercase(), part.prefix));
            parts.collect::<std::collections::BTreeSet<_>>()
        };
        sorted(self) == sorted(other)
    }

    pub fn same_key(a: Option<&Index>, b: Option<&Index>) -> bool {
        a.zip(b).map_or(a.is_some() == b.is_some(), |(a, b)| a.covers_same(b))
    }

    /// A key for a message, as in `key (tenant, id)`.
    pub fn describe(key: Option<&Index>) -> String {
        let Some(key) = key else { return "no key".into() };
        let parts = key.parts.iter().map(|part| match part.prefix {
            Some(prefix) => format!("{}({prefix})", part.column),
            None => part.column.clone(),
        });
        format!("key ({})", parts.collect::<Vec<_>>().join(", "))
    }
}

impl IndexPart {
    pub fn whole(column: impl Into<String>) -> Self {
        IndexPart { column: column.into(), ..IndexPart::default() }
    }
}
