//! Values of any column, for components that take whatever type they are given.

use std::fmt;

use ethnum::I256;

use crate::buffers::{Builder, Layout, Reader};
use crate::{Bytes, DataType, Date, DateTime, IntegerType, Kind, Text, Time, Timestamp};

/// Any column, as [`Value`].
pub struct Any;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Boolean(bool),
    /// Every integer type, BIT and YEAR.
    Integer(i128),
    Float(f32),
    Double(f64),
    Decimal(Decimal),
    Date(Date),
    DateTime(DateTime),
    Timestamp(Timestamp),
    Time(Time),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A decimal of up to 65 digits. One that is written must fit its column without rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decimal {
    pub(crate) unscaled: I256,
    pub(crate) scale: u8,
}

impl Decimal {
    /// `Decimal::new(1250, 2)` is 12.50.
    pub fn new(unscaled: i128, scale: u8) -> Self {
        Decimal { unscaled: unscaled.into(), scale }
    }

    /// The digits without the point. Always there up to a precision of 38.
    pub fn unscaled(self) -> Option<i128> {
        self.unscaled.try_into().ok()
    }

    pub fn scale(self) -> u8 {
        self.scale
    }

    /// The same number with `scale` places. `None` if that would round it.
    pub fn with_scale(self, scale: u8) -> Option<Self> {
        if scale == self.scale {
            return Some(self);
        }
        let places = scale.abs_diff(self.scale).into();
        // Wide arithmetic is slow in WebAssembly, and most numbers do without it.
        if scale > self.scale
            && let Some((small, factor)) =
                i64::try_from(self.unscaled).ok().zip(10_i64.checked_pow(places))
        {
            return Some(Decimal::new(i128::from(small) * i128::from(factor), scale));
        }
        let factor = I256::new(10).checked_pow(places)?;
        let unscaled = match scale > self.scale {
            true => self.unscaled.checked_mul(factor)?,
            false => (self.unscaled % factor == 0).then(|| self.unscaled / factor)?,
        };
        Some(Decimal { unscaled, scale })
    }
}

impl Kind for Decimal {
    type Value<'a> = Decimal;

    fn suits(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Decimal(_))
    }

    fn get(reader: &Reader, row: usize) -> Decimal {
        let DataType::Decimal(column) = reader.data_type else {
            unreachable!("checked by the plan")
        };
        let unscaled = match column.precision {
            ..=38 => i128::from_le_bytes(reader.fixed(row)).into(),
            _ => I256::from_le_bytes(reader.fixed(row)),
        };
        Decimal { unscaled, scale: column.scale }
    }

    fn push(builder: &mut Builder, value: Decimal) {
        let scaled = match builder.data_type {
            DataType::Decimal(column) => value.with_scale(column.scale),
            _ => None,
        };
        match (builder.layout, scaled, scaled.and_then(Decimal::unscaled)) {
            (Layout::Fixed(32), Some(scaled), _) => {
                builder.push_fixed(&scaled.unscaled.to_le_bytes())
            }
            (_, _, Some(unscaled)) => builder.push_fixed(&unscaled.to_le_bytes()),
            _ => panic!("{value} does not fit {}", builder.data_type),
        }
    }
}

impl Kind for Any {
    type Value<'a> = Value<'a>;

    fn suits(_: &DataType) -> bool {
        true
    }

    #[inline]
    fn get<'a>(reader: &Reader<'a>, row: usize) -> Value<'a> {
        match *reader.data_type {
            DataType::Boolean => Value::Boolean(bool::get(reader, row)),
            DataType::Integer(IntegerType { bits, signed }) => {
                Value::Integer(match (bits, signed) {
                    (8, true) => i8::get(reader, row).into(),
                    (8, false) => u8::get(reader, row).into(),
                    (16, true) => i16::get(reader, row).into(),
                    (16, false) => u16::get(reader, row).into(),
                    (24 | 32, true) => i32::get(reader, row).into(),
                    (24 | 32, false) => u32::get(reader, row).into(),
                    (_, true) => i64::get(reader, row).into(),
                    (_, false) => u64::get(reader, row).into(),
                })
            }
            DataType::Bit(_) => Value::Integer(u64::get(reader, row).into()),
            DataType::Year => Value::Integer(u16::get(reader, row).into()),
            DataType::Float => Value::Float(f32::get(reader, row)),
            DataType::Double => Value::Double(f64::get(reader, row)),
            DataType::Decimal(_) => Value::Decimal(Decimal::get(reader, row)),
            DataType::Date => Value::Date(Date::get(reader, row)),
            DataType::Datetime(_) => Value::DateTime(DateTime::get(reader, row)),
            DataType::Timestamp(_) => Value::Timestamp(Timestamp::get(reader, row)),
            DataType::Time(_) => Value::Time(Time::get(reader, row)),
            DataType::Binary(_) | DataType::Geometry(_) | DataType::Vector(_) => {
                Value::Bytes(reader.bytes(row))
            }
            DataType::Text(_) | DataType::Enumeration(_) | DataType::Set(_) | DataType::Json => {
                Value::Text(reader.text(row))
            }
        }
    }

    /// Panics if the value is not of the column's type.
    #[inline]
    fn push(builder: &mut Builder, value: Value) {
        fn checked<K: Kind>(builder: &mut Builder, value: K::Value<'_>) {
            let kind = std::any::type_name::<K>();
            assert!(K::suits(builder.data_type), "{kind} does not fit {}", builder.data_type);
            K::push(builder, value);
        }
        match value {
            Value::Boolean(value) => checked::<bool>(builder, value),
            Value::Integer(value) => push_integer(builder, value),
            Value::Float(value) => checked::<f32>(builder, value),
            Value::Double(value) => checked::<f64>(builder, value),
            Value::Decimal(value) => Decimal::push(builder, value),
            Value::Date(value) => checked::<Date>(builder, value),
            Value::DateTime(value) => checked::<DateTime>(builder, value),
            Value::Timestamp(value) => checked::<Timestamp>(builder, value),
            Value::Time(value) => checked::<Time>(builder, value),
            Value::Text(value) if builder.layout == Layout::Text => Text::push(builder, value),
            Value::Text(value) => checked::<Text>(builder, value),
            Value::Bytes(value) => checked::<Bytes>(builder, value),
        }
    }
}

fn push_integer(builder: &mut Builder, value: i128) {
    let fits = builder.data_type.integers().is_some_and(|range| range.contains(&value));
    match builder.layout {
        Layout::Fixed(8) if fits => builder.push_fixed(&(value as u64).to_le_bytes()),
        Layout::Fixed(4) if fits => builder.push_fixed(&(value as u32).to_le_bytes()),
        Layout::Fixed(width) if fits => builder.push_fixed(&value.to_le_bytes()[..width]),
        _ => panic!("{value} does not fit {}", builder.data_type),
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = usize::from(self.scale);
        let digits = format!("{:0>1$}", self.unscaled.unsigned_abs().to_string(), scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        let (sign, point) =
            (if self.unscaled < 0 { "-" } else { "" }, if scale > 0 { "." } else { "" });
        write!(f, "{sign}{whole}{point}{fraction}")
    }
}

/// The value as unquoted text; bytes in hexadecimal.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Boolean(value) => value.fmt(f),
            Value::Integer(value) => value.fmt(f),
            Value::Float(value) => value.fmt(f),
            Value::Double(value) => value.fmt(f),
            Value::Decimal(value) => value.fmt(f),
            Value::Date(value) => value.fmt(f),
            Value::DateTime(value) => value.fmt(f),
            Value::Timestamp(value) => value.fmt(f),
            Value::Time(value) => value.fmt(f),
            Value::Text(value) => value.fmt(f),
            Value::Bytes(value) => value.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}
