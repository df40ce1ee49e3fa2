//! Values in the server's binary format, for COPY and for arrays.

use std::net::IpAddr;

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use bytes::BytesMut;
use millrace_model::extremes;
use millrace_model::temporal::DAY;
use millrace_model::{Cells, Column, Schema, Unstorable, Value, normal_json, uuid_text};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::layout::stored_native;
use super::layout::{Layout, Misfit, split_type, without_nul};

const COPY_HEADER: &[u8] = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";
const NULL: [u8; 4] = (-1_i32).to_be_bytes();

const ZERO_DATES: &str = "set `zero-dates: null` on the sink to write NULL instead, or `zero-dates: text` and drop the table there";
const ZERO_KEYS: &str =
    "set `zero-dates: text` on the sink to store dates as text, and drop the table there";
const NUL_BYTES: &str = "set `nul-bytes: replace` on the sink to write U+FFFD instead, or `nul-bytes: bytea` and drop the table there";
const NUL_KEYS: &str =
    "set `nul-bytes: bytea` on the sink to store text as bytes, and drop the table there";
const NO_LONGER_TYPED: &str = "give that column the type `text` there";
const NOT_MAPPED: &str = "set `column-types.DATABASE.TABLE.COLUMN: default` on the sink, and alter or drop the table there";
const LONG_TIMES: &str =
    "set `times: interval` or `times: text` on the sink, and drop the table there";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Boolean,
    Integer {
        bytes: usize,
    },
    Numeric,
    Real,
    Double,
    Date,
    Timestamp {
        has_zone: bool,
    },
    Time,
    Interval,
    Text,
    Json,
    Jsonb,
    Bytea,
    Uuid,
    Inet,
    /// Text that the server must parse, which COPY in the binary format cannot have it do.
    Literal,
}

impl Kind {
    pub(super) fn of(column: &Column) -> Kind {
        let Some(native) = stored_native(column) else {
            return Kind::named(column.declared.as_deref().unwrap_or_default());
        };
        match Kind::named(&native.base) {
            kind if column.data_type.encoding().is_none() => kind,
            kind @ (Kind::Uuid | Kind::Numeric | Kind::Json) => kind,
            _ if native.is_plain_text() || native.base == "enum" => Kind::Text,
            _ => Kind::Literal,
        }
    }

    pub(super) fn named(declared: &str) -> Kind {
        match &*split_type(declared).0 {
            "boolean" => Kind::Boolean,
            "smallint" => Kind::Integer { bytes: 2 },
            "integer" => Kind::Integer { bytes: 4 },
            "bigint" => Kind::Integer { bytes: 8 },
            "numeric" => Kind::Numeric,
            "real" => Kind::Real,
            "double precision" => Kind::Double,
            "date" => Kind::Date,
            "timestamp without time zone" => Kind::Timestamp { has_zone: false },
            "timestamp with time zone" => Kind::Timestamp { has_zone: true },
            "time without time zone" => Kind::Time,
            "interval" => Kind::Interval,
            "json" => Kind::Json,
            "jsonb" => Kind::Jsonb,
            "bytea" => Kind::Bytea,
            "uuid" => Kind::Uuid,
            "inet" => Kind::Inet,
            _ => Kind::Text,
        }
    }

    /// The type, and that of its arrays.
    fn types(self) -> (Type, Type) {
        match self {
            Kind::Boolean => (Type::BOOL, Type::BOOL_ARRAY),
            Kind::Integer { bytes: 2 } => (Type::INT2, Type::INT2_ARRAY),
            Kind::Integer { bytes: 4 } => (Type::INT4, Type::INT4_ARRAY),
            Kind::Integer { .. } => (Type::INT8, Type::INT8_ARRAY),
            Kind::Numeric => (Type::NUMERIC, Type::NUMERIC_ARRAY),
            Kind::Real => (Type::FLOAT4, Type::FLOAT4_ARRAY),
            Kind::Double => (Type::FLOAT8, Type::FLOAT8_ARRAY),
            Kind::Date => (Type::DATE, Type::DATE_ARRAY),
            Kind::Timestamp { has_zone: false } => (Type::TIMESTAMP, Type::TIMESTAMP_ARRAY),
            Kind::Timestamp { has_zone: true } => (Type::TIMESTAMPTZ, Type::TIMESTAMPTZ_ARRAY),
            Kind::Time => (Type::TIME, Type::TIME_ARRAY),
            Kind::Interval => (Type::INTERVAL, Type::INTERVAL_ARRAY),
            Kind::Text | Kind::Literal => (Type::TEXT, Type::TEXT_ARRAY),
            Kind::Json => (Type::JSON, Type::JSON_ARRAY),
            Kind::Jsonb => (Type::JSONB, Type::JSONB_ARRAY),
            Kind::Bytea => (Type::BYTEA, Type::BYTEA_ARRAY),
            Kind::Uuid => (Type::UUID, Type::UUID_ARRAY),
            Kind::Inet => (Type::INET, Type::INET_ARRAY),
        }
    }
}

/// Encodes the values of one batch.
pub(super) struct Encoder<'a> {
    layout: Layout,
    rows: usize,
    schema: &'a Schema,
    /// Each with whether it is part of the key, where no value may be replaced.
    columns: Vec<(Cells<'a>, Kind, bool)>,
    digits: Vec<u8>,
    pub(super) altered_values: u64,
}

/// A parameter that is encoded already.
#[derive(Debug)]
pub(super) struct Encoded(Vec<u8>);

impl ToSql for Encoded {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> Encoder<'a> {
    pub(super) fn new(layout: Layout, schema: &'a Schema, rows: &'a RecordBatch) -> Self {
        let (key, cells) = (schema.key_columns(), Cells::of(rows, schema).into_iter().enumerate());
        let columns = cells
            .map(|(index, cells)| (cells, Kind::of(&schema.columns[index]), key.contains(&index)))
            .collect();
        Encoder {
            layout,
            schema,
            rows: rows.num_rows(),
            columns,
            digits: Vec::new(),
            altered_values: 0,
        }
    }

    /// The whole input of COPY.
    pub(super) fn copy(&mut self, capacity: usize) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(capacity);
        out.extend_from_slice(COPY_HEADER);
        for row in 0..self.rows {
            out.extend((self.columns.len() as i16).to_be_bytes());
            (0..self.columns.len()).try_for_each(|column| self.write(&mut out, column, row))?;
        }
        out.extend((-1_i16).to_be_bytes());
        Ok(out)
    }

    /// The first value of each row that cannot be encoded.
    pub(super) fn refusals(&mut self) -> Result<Vec<Unstorable>> {
        let (mut out, mut refusals) = (Vec::new(), Vec::new());
        let may_refuse = |&column: &usize| {
            use Kind::*;
            matches!(
                self.columns[column].1,
                Date | Timestamp { .. } | Time | Text | Uuid | Inet | Boolean | Jsonb
            )
        };
        let columns = Vec::from_iter((0..self.columns.len()).filter(may_refuse));
        for row in 0..self.rows {
            out.clear();
            if let Err(error) =
                columns.iter().try_for_each(|&column| self.write(&mut out, column, row))
            {
                refusals.push(error.downcast()?);
            }
        }
        Ok(refusals)
    }

    /// One array for each of `columns`.
    pub(super) fn arrays(&mut self, columns: &[usize]) -> Result<Vec<(Encoded, Type)>> {
        let arrays = columns.iter().map(|&column| {
            let (element, array) = self.columns[column].1.types();
            // One dimension, which may have NULLs, and its length and first index.
            let mut out = [1, 1, element.oid(), self.rows as u32, 1].map(u32::to_be_bytes).concat();
            (0..self.rows).try_for_each(|row| self.write(&mut out, column, row))?;
            Ok((Encoded(out), array))
        });
        arrays.collect()
    }

    /// A value after its length.
    #[inline]
    fn write(&mut self, out: &mut Vec<u8>, column: usize, row: usize) -> Result<()> {
        let (ref cells, kind, is_key) = self.columns[column];
        let (value, start) = (cells.get(row), out.len());
        out.extend_from_slice(&NULL);
        let refuse =
            |help| Err(Unstorable::new(column, row, "PostgreSQL cannot store", help).into());
        let mut is_date = true;
        match (kind, value) {
            (_, Value::Null) => return Ok(()),
            (Kind::Boolean, _) => match value.integer() {
                Some(flag @ (0 | 1)) => out.push(flag as u8),
                _ => {
                    return Err(Unstorable::new(
                        column,
                        row,
                        "a `boolean` cannot hold",
                        NOT_MAPPED,
                    )
                    .into());
                }
            },
            (Kind::Integer { bytes }, Value::Int(value)) => {
                out.extend_from_slice(&value.to_be_bytes()[8 - bytes..])
            }
            (Kind::Integer { bytes }, Value::UInt(value)) => {
                out.extend_from_slice(&value.to_be_bytes()[8 - bytes..])
            }
            (Kind::Numeric, _) => numeric(out, value, &mut self.digits),
            (Kind::Real, Value::Float(value)) => out.extend((value as f32).to_be_bytes()),
            (Kind::Double, Value::Float(value)) => out.extend(value.to_be_bytes()),
            (Kind::Date, Value::Date(date)) => {
                is_date =
                    extremes::days_of(date).map(|days| out.extend(days.to_be_bytes())).is_some();
            }
            (Kind::Timestamp { .. }, Value::DateTime { packed, .. }) => {
                is_date = extremes::micros_of(packed)
                    .map(|micros| out.extend(micros.to_be_bytes()))
                    .is_some();
            }
            (Kind::Time, Value::Time { micros: micros @ 0..=DAY, .. }) => {
                out.extend(micros.to_be_bytes())
            }
            (Kind::Time, _) => return refuse(LONG_TIMES),
            (Kind::Interval, Value::Time { micros, .. }) => {
                out.extend([micros, 0].map(i64::to_be_bytes).as_flattened())
            }
            (Kind::Text, Value::Text(text)) if memchr::memchr(0, text.as_bytes()).is_some() => {
                if self.layout.nul_bytes != Misfit::Replace || is_key {
                    return refuse(if is_key { NUL_KEYS } else { NUL_BYTES });
                }
                out.extend(without_nul(text.as_bytes()));
                self.altered_values += 1;
            }
            (Kind::Text | Kind::Literal | Kind::Json | Kind::Bytea, _) => value.write_text(out),
            (Kind::Uuid, Value::Text(text)) => {
                match u128::from_str_radix(&text.replace('-', ""), 16) {
                    Ok(number) if uuid_text(number.to_be_bytes()) == text => {
                        out.extend(number.to_be_bytes())
                    }
                    _ => return refuse(NO_LONGER_TYPED),
                }
            }
            // The family, the bits of the netmask, whether it is a network, and the length.
            (Kind::Inet, Value::Text(text)) => match text.parse() {
                Ok(IpAddr::V4(address)) => {
                    out.extend([2, 32, 0, 4].into_iter().chain(address.octets()))
                }
                Ok(IpAddr::V6(address)) => {
                    out.extend([3, 128, 0, 16].into_iter().chain(address.octets()))
                }
                Err(_) => return refuse(NO_LONGER_TYPED),
            },
            (Kind::Jsonb, _)
                if self.schema.columns[column].native.is_none()
                    && value.bytes().and_then(normal_json).is_none() =>
            {
                return Err(Unstorable::new(column, row, "`jsonb` would change", NOT_MAPPED).into());
            }
            (Kind::Jsonb, _) => {
                out.push(1);
                value.write_text(out);
            }
            _ => bail!("a column's values are not of its type"),
        }
        if !is_date {
            if self.layout.zero_dates != Misfit::Replace || is_key {
                return refuse(if is_key { ZERO_KEYS } else { ZERO_DATES });
            }
            self.altered_values += 1;
            return Ok(());
        }
        let length = i32::try_from(out.len() - start - 4)?;
        out[start..start + 4].copy_from_slice(&length.to_be_bytes());
        Ok(())
    }
}

/// The arrays of `columns` as a table, in which column 3 is `c3`.
pub(super) fn unnest(schema: &Schema, columns: &[usize]) -> String {
    let parameters: Vec<_> =
        (1..=columns.len()).map(|number| format!("unnest(${number})")).collect();
    let names: Vec<_> = columns.iter().map(|column| format!("c{column}")).collect();
    let typed = columns.iter().zip(&names).map(|(&index, name)| {
        let column = &schema.columns[index];
        match stored_native(column)
            .filter(|_| matches!(Kind::of(column), Kind::Text | Kind::Literal))
        {
            Some(native) => format!("{name}::{}", native.unbounded),
            None => name.clone(),
        }
    });
    let (typed, names) = (Vec::from_iter(typed).join(", "), names.join(", "));
    format!(
        "(SELECT {typed} FROM ROWS FROM ({}) sent({names})) given({names})",
        parameters.join(", ")
    )
}

pub(super) fn parameters(arrays: &[(Encoded, Type)]) -> Vec<(&(dyn ToSql + Sync), Type)> {
    arrays.iter().map(|(array, array_type)| (array as _, array_type.clone())).collect()
}

/// Digits of base 10,000 on both sides of the point. The server drops zeros at either end itself.
fn numeric(out: &mut Vec<u8>, value: Value, text: &mut Vec<u8>) {
    text.clear();
    value.write_text(text);
    let special = [(&b"NaN"[..], 0xC000), (b"Infinity", 0xD000), (b"-Infinity", 0xF000)];
    if let Some((_, sign)) = special.into_iter().find(|(name, _)| name == text) {
        return out.extend([0, 0, sign, 0].map(u16::to_be_bytes).as_flattened());
    }
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    let mut parts = digits.split(|byte| *byte == b'.');
    let (whole, fraction) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let (before, after) = (whole.len().div_ceil(4) as u16, fraction.len().div_ceil(4) as u16);
    let sign = if digits.len() < text.len() { 0x4000 } else { 0 };
    out.extend(
        [before + after, before - 1, sign, fraction.len() as u16]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    let number =
        |group: &[u8]| group.iter().fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'));
    out.extend(whole.rchunks(4).rev().flat_map(|group| number(group).to_be_bytes()));
    out.extend(
        fraction
            .chunks(4)
            .flat_map(|group| (number(group) * 10_u16.pow(4 - group.len() as u32)).to_be_bytes()),
    );
}
