//! The Rust types through which columns are read and written.

use crate::buffers::{Builder, Layout, Reader};
use crate::{DataType, Date, DateTime, Time, Timestamp};

/// A way to see a column: `bool`, an integer or float type, [`Text`], [`Bytes`],
/// [`Decimal`](crate::Decimal), [`Date`], [`DateTime`], [`Timestamp`], [`Time`] or
/// [`Any`](crate::Any).
pub trait Kind {
    type Value<'a>: Copy;

    #[doc(hidden)]
    fn suits(data_type: &DataType) -> bool;
    #[doc(hidden)]
    fn get<'a>(reader: &Reader<'a>, row: usize) -> Self::Value<'a>;
    #[doc(hidden)]
    fn push(builder: &mut Builder, value: Self::Value<'_>);
}

/// Text, ENUM, SET and JSON columns as `&str`.
pub struct Text;

/// Binary, geometry and vector columns as `&[u8]`, and text columns as their UTF-8.
pub struct Bytes;

impl Kind for Text {
    type Value<'a> = &'a str;

    fn suits(data_type: &DataType) -> bool {
        Layout::of(data_type) == Layout::Text
    }

    #[inline]
    fn get<'a>(reader: &Reader<'a>, row: usize) -> &'a str {
        reader.text(row)
    }

    #[inline]
    fn push(builder: &mut Builder, value: &str) {
        builder.push_bytes(value.as_bytes());
    }
}

impl Kind for Bytes {
    type Value<'a> = &'a [u8];

    fn suits(data_type: &DataType) -> bool {
        matches!(Layout::of(data_type), Layout::Text | Layout::Bytes)
    }

    #[inline]
    fn get<'a>(reader: &Reader<'a>, row: usize) -> &'a [u8] {
        reader.bytes(row)
    }

    #[inline]
    fn push(builder: &mut Builder, value: &[u8]) {
        builder.push_bytes(value);
    }
}

impl Kind for bool {
    type Value<'a> = bool;

    fn suits(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Boolean)
    }

    fn get(reader: &Reader, row: usize) -> bool {
        reader.bit(row)
    }

    fn push(builder: &mut Builder, value: bool) {
        builder.push_bit(value);
    }
}

macro_rules! fixed_kinds {
    ($($kind:ty: $suits:pat),* $(,)?) => {$(
        impl Kind for $kind {
            type Value<'a> = $kind;

            fn suits(data_type: &DataType) -> bool {
                matches!(data_type, $suits)
            }

            #[inline]
            fn get(reader: &Reader, row: usize) -> $kind {
                <$kind>::from_le_bytes(reader.fixed(row))
            }

            #[inline]
            fn push(builder: &mut Builder, value: $kind) {
                builder.push_fixed(&value.to_le_bytes());
            }
        }
    )*};
}

macro_rules! integer {
    ($bits:pat, $signed:literal) => {
        DataType::Integer(crate::IntegerType { bits: $bits, signed: $signed })
    };
}

fixed_kinds! {
    i8: integer!(8, true),
    u8: integer!(8, false),
    i16: integer!(16, true),
    u16: integer!(16, false) | DataType::Year,
    i32: integer!(24 | 32, true),
    u32: integer!(24 | 32, false),
    i64: integer!(64, true),
    u64: integer!(64, false) | DataType::Bit(_),
    f32: DataType::Float,
    f64: DataType::Double,
    Date: DataType::Date,
    DateTime: DataType::Datetime(_),
    Timestamp: DataType::Timestamp(_),
    Time: DataType::Time(_),
}
