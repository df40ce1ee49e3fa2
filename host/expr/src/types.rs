//! The types of expressions, which are Flink CDC's.

use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields};
use millrace_model::{LogicalType, Size};

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// That of a bare `NULL`.
    Null,
    Boolean,
    /// Signed, of 8, 16, 32 or 64 bits.
    Int(u8),
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Text,
    Bytes(Size),
    Date,
    Time(Fraction),
    Timestamp(Clock, Fraction),
    Variant,
    Array(Box<Type>),
    Map(Box<Type>, Box<Type>),
    Row(Vec<(String, Type)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// A reading without a zone: MySQL's DATETIME.
    Plain,
    /// MySQL's TIMESTAMP.
    Instant,
    /// A reading with its offset.
    Zoned,
}

/// The decimal places of a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fraction {
    /// What Flink CDC declares: at most three, whatever the values have.
    pub(crate) declared: u8,
    /// What a target's column gets.
    pub(crate) stored: u8,
}

impl Fraction {
    pub const fn of(digits: u8) -> Self {
        Fraction {
            declared: if digits < 3 { digits } else { 3 },
            stored: if digits < 6 { digits } else { 6 },
        }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Fraction {
            declared: self.declared.max(other.declared),
            stored: self.stored.max(other.stored),
        }
    }
}

impl Type {
    pub(crate) const INT: Type = Type::Int(32);
    pub(crate) const BIGINT: Type = Type::Int(64);
    pub(crate) const BYTES: Type = Type::Bytes(Size::Varying(65_536));

    /// As Flink CDC maps MySQL's types, except that a BIT of several bits is a number.
    pub fn of(stored: &LogicalType) -> Type {
        use LogicalType as Stored;
        match *stored {
            Stored::Boolean | Stored::Bit { width: 1 } => Type::Boolean,
            Stored::Int { bits: 64, signed: false } | Stored::Bit { width: 64 } => {
                Type::Decimal { precision: 20, scale: 0 }
            }
            Stored::Int { bits, signed } => {
                Type::Int((bits + u8::from(!signed)).next_power_of_two())
            }
            Stored::Bit { .. } => Type::BIGINT,
            Stored::Year => Type::INT,
            Stored::Float => Type::Float,
            Stored::Double => Type::Double,
            Stored::Decimal { precision, scale } => Type::Decimal { precision, scale },
            Stored::Date => Type::Date,
            Stored::DateTime { precision } => {
                Type::Timestamp(Clock::Plain, Fraction::of(precision))
            }
            Stored::Timestamp { precision } => {
                Type::Timestamp(Clock::Instant, Fraction::of(precision))
            }
            Stored::Time { precision } => Type::Time(Fraction::of(precision)),
            Stored::Text { .. } | Stored::Enum { .. } | Stored::Set { .. } | Stored::Json => {
                Type::Text
            }
            Stored::Binary { size } => Type::Bytes(size),
            Stored::Geometry { .. } | Stored::Vector { .. } => Type::Bytes(Size::Large(u32::MAX)),
        }
    }

    /// The type of a column that holds such values.
    pub fn stored(&self) -> LogicalType {
        match *self {
            Type::Boolean => LogicalType::Boolean,
            Type::Int(bits) => LogicalType::Int { bits, signed: true },
            Type::Float => LogicalType::Float,
            Type::Double => LogicalType::Double,
            Type::Decimal { precision, scale } => LogicalType::Decimal { precision, scale },
            Type::Text | Type::Null => LogicalType::long_text(),
            Type::Bytes(_) => LogicalType::Binary { size: Size::Large(u32::MAX) },
            Type::Date => LogicalType::Date,
            Type::Time(fraction) => LogicalType::Time { precision: fraction.stored },
            Type::Timestamp(Clock::Instant, fraction) => {
                LogicalType::Timestamp { precision: fraction.stored }
            }
            Type::Timestamp(_, fraction) => LogicalType::DateTime { precision: fraction.stored },
            Type::Variant | Type::Array(_) | Type::Map(..) | Type::Row(_) => LogicalType::Json,
        }
    }

    /// The layout during evaluation. It has one width for each family, so that one kernel serves all.
    /// A timestamp is a [`crate::Moment`], a variant is its JSON, and a map is a list of pairs.
    pub fn arrow(&self) -> DataType {
        match self {
            Type::Null => DataType::Null,
            Type::Boolean => DataType::Boolean,
            Type::Int(_) | Type::Date | Type::Time(_) => DataType::Int64,
            Type::Float | Type::Double => DataType::Float64,
            Type::Decimal { .. } => DataType::Decimal256(76, 10),
            Type::Timestamp(..) => DataType::Decimal128(38, 10),
            Type::Text | Type::Variant => DataType::Utf8,
            Type::Bytes(_) => DataType::Binary,
            Type::Array(item) => DataType::List(list_field(item.arrow())),
            Type::Map(key, value) => {
                DataType::List(list_field(DataType::Struct(fields([key.arrow(), value.arrow()]))))
            }
            Type::Row(members) => {
                DataType::Struct(fields(members.iter().map(|(_, field)| field.arrow())))
            }
        }
    }

    pub(crate) fn is_number(&self) -> bool {
        self.digits().is_some() || self.is_float()
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Type::Float | Type::Double)
    }

    pub(crate) fn is_temporal(&self) -> bool {
        matches!(self, Type::Date | Type::Time(_) | Type::Timestamp(..))
    }

    pub(crate) fn is_nested(&self) -> bool {
        matches!(self, Type::Array(_) | Type::Map(..) | Type::Row(_))
    }

    /// The precision and scale of an exact number.
    pub(crate) fn digits(&self) -> Option<(u8, u8)> {
        match *self {
            Type::Int(8) => Some((3, 0)),
            Type::Int(16) => Some((5, 0)),
            Type::Int(32) => Some((10, 0)),
            Type::Int(_) => Some((19, 0)),
            Type::Decimal { precision, scale } => Some((precision, scale)),
            _ => None,
        }
    }

    pub(crate) fn fraction(&self) -> Fraction {
        if let Type::Time(fraction) | Type::Timestamp(_, fraction) = *self {
            fraction
        } else {
            Fraction::of(0)
        }
    }

    /// The type of a result that is one or the other. A decimal gets at most `most` digits.
    pub(crate) fn unify(&self, other: &Type, most: u8) -> Option<Type> {
        use Type::*;
        let unify = |a: &Type, b| a.unify(b, most).map(Box::new);
        Some(match (self, other) {
            (Null, known) | (known, Null) => known.clone(),
            (Int(a), Int(b)) => Int(*a.max(b)),
            (Float, Float | Int(_)) | (Int(_), Float) => Float,
            (a, b) if a.is_number() && b.is_number() => match a.digits().zip(b.digits()) {
                Some(((p1, s1), (p2, s2))) => {
                    let precision = ((p1 - s1).max(p2 - s2) + s1.max(s2)).min(most);
                    Decimal { precision, scale: s1.max(s2).min(precision) }
                }
                None => Double,
            },
            (a, b) if a == b => a.clone(),
            (Boolean, integer @ Int(_)) | (integer @ Int(_), Boolean) => integer.clone(),
            (Bytes(_), Bytes(_)) => Type::BYTES,
            (Time(a), Time(b)) => Time(a.max(*b)),
            (Date, timestamp @ Timestamp(..)) | (timestamp @ Timestamp(..), Date) => {
                timestamp.clone()
            }
            (Timestamp(a, fraction), Timestamp(b, others)) => {
                Timestamp(if a == b { *a } else { Clock::Instant }, fraction.max(*others))
            }
            (Text, known) | (known, Text)
                if known.is_number() || known.is_temporal() || *known == Boolean =>
            {
                Text
            }
            (Array(a), Array(b)) => Array(unify(a, b)?),
            (Map(a, values), Map(b, others)) => Map(unify(a, b)?, unify(values, others)?),
            (Row(a), Row(b)) if a.len() == b.len() => {
                let fields = a
                    .iter()
                    .zip(b)
                    .map(|((name, a), (_, b))| Some((name.clone(), a.unify(b, most)?)));
                Row(fields.collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }
}

pub(crate) fn list_field(item: DataType) -> Arc<Field> {
    Arc::new(Field::new_list_field(item, true))
}

pub(crate) fn fields(types: impl IntoIterator<Item = DataType>) -> Fields {
    types.into_iter().map(|data_type| Field::new("", data_type, true)).collect()
}

/// In Flink CDC's words.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Type::Null => f.write_str("NULL"),
            Type::Boolean | Type::Int(_) | Type::Float | Type::Double | Type::Date => {
                self.stored().fmt(f)
            }
            Type::Decimal { precision, scale } => write!(f, "DECIMAL({precision}, {scale})"),
            Type::Text => f.write_str("STRING"),
            Type::Bytes(Size::Large(_)) => f.write_str("BYTES"),
            Type::Bytes(size) => LogicalType::Binary { size: *size }.fmt(f),
            Type::Time(fraction) => write!(f, "TIME({})", fraction.declared),
            Type::Timestamp(Clock::Instant, fraction) => {
                write!(f, "TIMESTAMP_LTZ({})", fraction.declared)
            }
            Type::Timestamp(_, fraction) => write!(f, "TIMESTAMP({})", fraction.declared),
            Type::Variant => f.write_str("VARIANT"),
            Type::Array(item) => write!(f, "ARRAY<{item}>"),
            Type::Map(key, value) => write!(f, "MAP<{key}, {value}>"),
            Type::Row(fields) => {
                let fields: Vec<_> = fields
                    .iter()
                    .map(|(name, data_type)| format!("`{name}` {data_type}"))
                    .collect();
                write!(f, "ROW<{}>", fields.join(", "))
            }
        }
    }
}
