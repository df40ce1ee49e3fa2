//! Gives each of the server's types a logical type that loses nothing, and says how another
//! PostgreSQL comes by it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use millrace_model::{Encoding, LogicalType, NativeType, Size, TableId, TypeDefinition};
use serde::Deserialize;

use super::session::{Parameter, Session};

/// The types of the columns of the tables `$1`, and all that those are made of.
const USED_TYPES: &str = "WITH RECURSIVE used(oid) AS ( \
      SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0 AND NOT attisdropped \
      UNION SELECT part FROM used JOIN pg_type t USING (oid), LATERAL ( \
        VALUES (t.typbasetype), (t.typelem) UNION ALL SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid \
        UNION ALL SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid \
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0) parts(part) WHERE part <> 0) \
    SELECT t.oid::int8, n.nspname AS schema, t.typname AS name, t.typtype AS kind, format_type(t.oid, NULL) AS spelling, format_type(t.oid, -1) AS unbounded, \
      coalesce(r.rngsubtype, m.rngtypid, nullif(t.typbasetype, 0), CASE WHEN t.typcategory = 'A' THEN t.typelem END)::int8 AS inner, \
      t.typtypmod AS modifier, format_type(coalesce(r.rngsubtype, t.typbasetype), nullif(t.typtypmod, -1)) AS inner_name, \
      (SELECT ARRAY[nspname, typname] FROM pg_type JOIN pg_namespace s ON s.oid = typnamespace WHERE pg_type.oid = r.rngmultitypid) AS multirange, \
      ARRAY(SELECT json_build_array(oid::int8, enumlabel) FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels, \
      ARRAY(SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum) AS fields, \
      (SELECT ARRAY[extname, nspname] FROM pg_depend JOIN pg_extension e ON e.oid = refobjid JOIN pg_namespace s ON s.oid = extnamespace \
       WHERE (classid, objid, deptype) = ('pg_type'::regclass, t.oid, 'e')) AS extension \
    FROM used JOIN pg_type t USING (oid) JOIN pg_namespace n ON n.oid = t.typnamespace \
    LEFT JOIN pg_range r ON r.rngtypid = t.oid LEFT JOIN pg_range m ON m.rngmultitypid = t.oid";

/// A length or precision is stored with this added.
const MODIFIER_OFFSET: i32 = 4;
/// A longer `varchar` counts as long text, since MySQL's rows have room for only a few of them.
const LONGEST_VARYING: i32 = 2000;
/// The longest label of an enum, in bytes.
const LONGEST_LABEL: u32 = 63;
/// MySQL has no more.
const MOST_DECIMAL_PLACES: i32 = 30;

#[derive(Deserialize)]
struct CatalogType {
    oid: u32,
    schema: String,
    name: String,
    /// `b`ase, `c`omposite, `d`omain, `e`num, `r`ange or `m`ultirange.
    kind: char,
    spelling: String,
    unbounded: String,
    /// A domain's base, an array's element, a range's subtype or a multirange's range.
    inner: Option<u32>,
    modifier: i32,
    inner_name: String,
    multirange: Option<(String, String)>,
    labels: Vec<(u32, String)>,
    /// A composite's; 0 for one that has been dropped.
    fields: Vec<u32>,
    /// Its name and its schema.
    extension: Option<(String, String)>,
}

pub(super) struct Types(HashMap<u32, CatalogType>);

pub(super) struct ColumnType {
    pub(super) logical: LogicalType,
    pub(super) native: NativeType,
    /// What its stored values print as without being rewritten: each label of an enum, and the fields
    /// of a composite. An item that goes has changed values.
    pub(super) meaning: Vec<String>,
}

impl Types {
    pub(super) async fn of_tables(session: &Session, tables: &[u32]) -> Result<Self> {
        let rows = session.rows::<CatalogType>(USED_TYPES, Parameter::Oids(tables)).await?;
        Ok(Types(rows.into_iter().map(|row| (row.oid, row)).collect()))
    }

    fn get(&self, oid: u32) -> Result<&CatalogType> {
        self.0.get(&oid).context("the catalog lacks a column's type")
    }

    /// `name` is the type as the column has it, with its arguments.
    pub(super) fn of_column(
        &self,
        (oid, mut modifier): (u32, i32),
        name: String,
        as_text: &[&str],
    ) -> Result<ColumnType> {
        let (own, mut definitions, mut meaning) = (self.get(oid)?, Vec::new(), Vec::new());
        let mut base = own;
        while let Some(inner) = base.inner.filter(|_| base.kind == 'd') {
            (modifier, base) = (modifier.max(base.modifier), self.get(inner)?);
        }
        let base_name = if base.kind == 'e' { "enum" } else { &base.spelling };
        let logical = logical_type(base_name, modifier)
            .filter(|_| !as_text.contains(&base_name))
            .unwrap_or_else(LogicalType::long_text);
        let native = match self.define(own, &mut definitions, &mut meaning)? {
            true => NativeType {
                name,
                unbounded: own.unbounded.clone(),
                base: base_name.into(),
                definitions,
            },
            // Another server could not make the type, so there it is text. Its base tells it from real text.
            false => NativeType {
                name: "text".into(),
                unbounded: "text".into(),
                base: base.spelling.clone(),
                definitions: Vec::new(),
            },
        };
        Ok(ColumnType { logical, native, meaning })
    }

    /// Says whether the definitions are enough to make the type.
    fn define(
        &self,
        of: &CatalogType,
        definitions: &mut Vec<TypeDefinition>,
        meaning: &mut Vec<String>,
    ) -> Result<bool> {
        if of.schema == "pg_catalog" {
            return Ok(true);
        }
        if let Some((name, schema)) = of.extension.clone() {
            definitions.push(TypeDefinition::Extension { name, schema });
            return Ok(true);
        }
        let mut is_whole = of.inner.is_some() || of.kind == 'e';
        for &part in of.inner.iter().chain(&of.fields).filter(|oid| **oid != 0) {
            is_whole &= self.define(self.get(part)?, definitions, meaning)?;
        }
        meaning.extend(of.labels.iter().map(|(oid, label)| format!("{oid} {label}")));
        meaning.extend((of.kind == 'c').then(|| format!("{:?}", of.fields)));
        let (id, inner) = (TableId::new(&of.schema, &of.name), of.inner_name.clone());
        definitions.extend(match (of.kind, &of.multirange) {
            ('e', _) => Some(TypeDefinition::Enum {
                id,
                labels: of.labels.iter().map(|(_, label)| label.clone()).collect(),
            }),
            ('d', _) => Some(TypeDefinition::Domain { id, base: inner }),
            ('r', Some((schema, name))) => Some(TypeDefinition::Range {
                id,
                subtype: inner,
                multirange: TableId::new(schema, name),
            }),
            _ => None,
        });
        Ok(is_whole)
    }
}

/// `None` for a type whose values only their text describes.
fn logical_type(base: &str, modifier: i32) -> Option<LogicalType> {
    use LogicalType::*;
    let (precision, length) = (u8::try_from(modifier).unwrap_or(6), modifier - MODIFIER_OFFSET);
    let text = |length: u32| Text { size: Size::Varying(length), encoding: Encoding::utf8() };
    Some(match base {
        "boolean" => Boolean,
        "smallint" => Int { bits: 16, signed: true },
        "integer" => Int { bits: 32, signed: true },
        "bigint" => Int { bits: 64, signed: true },
        "real" => Float,
        "double precision" => Double,
        "numeric" if length >= 0 => {
            // A negative scale shows as one above 1000.
            let (precision, scale) = (length >> 16, length & 0xFFFF);
            let fits = precision <= LogicalType::MAX_DECIMAL_PRECISION.into()
                && scale <= precision.min(MOST_DECIMAL_PLACES);
            fits.then_some(Decimal { precision: precision as u8, scale: scale as u8 })?
        }
        "date" => Date,
        "timestamp without time zone" => DateTime { precision },
        "timestamp with time zone" => Timestamp { precision },
        "time without time zone" => Time { precision },
        // `character` keeps its padding, which a fixed size would have MySQL drop.
        "character varying" | "character" if (1..=LONGEST_VARYING).contains(&length) => {
            text(length as u32)
        }
        "uuid" => text(36),
        "enum" => text(LONGEST_LABEL),
        "jsonb" => Json,
        "bytea" => Binary { size: Size::Large(u32::MAX) },
        _ => return None,
    })
}
