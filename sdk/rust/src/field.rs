//! The types that a row's fields may have.

use crate::buffers::Layout;
use crate::{DataType, Date, DateTime, Decimal, IntegerType, Size, Time, Timestamp, Value};

/// `bool`, an integer or float type, `String`, `Vec<u8>`, [`Decimal`], [`Date`], [`DateTime`],
/// [`Timestamp`] or [`Time`]; or an `Option` of one, where there may be NULL.
pub trait Field: Sized {
    #[doc(hidden)]
    const NULLABLE: bool = false;

    /// That of a written column, unless its field names another.
    #[doc(hidden)]
    fn data_type() -> DataType;
    /// Whether it holds every value of the type.
    #[doc(hidden)]
    fn holds(data_type: &DataType) -> bool;
    /// Whether the type has values of its kind.
    #[doc(hidden)]
    fn suits(data_type: &DataType) -> bool {
        Self::holds(data_type)
    }
    /// `None` for a value that it does not hold.
    #[doc(hidden)]
    fn from_value(value: Option<Value>) -> Option<Self>;
    #[doc(hidden)]
    fn to_value(&self) -> Option<Value<'_>>;
}

impl<F: Field> Field for Option<F> {
    const NULLABLE: bool = true;

    fn data_type() -> DataType {
        F::data_type()
    }

    fn holds(data_type: &DataType) -> bool {
        F::holds(data_type)
    }

    fn suits(data_type: &DataType) -> bool {
        F::suits(data_type)
    }

    #[inline]
    fn from_value(value: Option<Value>) -> Option<Self> {
        if value.is_none() { Some(None) } else { F::from_value(value).map(Some) }
    }

    #[inline]
    fn to_value(&self) -> Option<Value<'_>> {
        self.as_ref()?.to_value()
    }
}

macro_rules! integer_fields {
    ($($field:ty),*) => {$(
        impl Field for $field {
            fn data_type() -> DataType {
                DataType::Integer(IntegerType { bits: Self::BITS as u8, signed: Self::MIN != 0 })
            }

            fn holds(data_type: &DataType) -> bool {
                let fits = |end: &i128| Self::try_from(*end).is_ok();
                data_type.integers().is_some_and(|range| fits(range.start()) && fits(range.end()))
            }

            fn suits(data_type: &DataType) -> bool {
                data_type.integers().is_some()
            }

            #[inline]
            fn from_value(value: Option<Value>) -> Option<Self> {
                if let Value::Integer(value) = value? { value.try_into().ok() } else { None }
            }

            #[inline]
            fn to_value(&self) -> Option<Value<'_>> {
                Some(Value::Integer((*self).into()))
            }
        }
    )*};
}

integer_fields!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! fields {
    ($($field:ty: $case:ident, $default:expr, $holds:expr, $borrow:expr;)*) => {$(
        impl Field for $field {
            fn data_type() -> DataType {
                $default
            }

            fn holds(data_type: &DataType) -> bool {
                ($holds)(data_type)
            }

            #[inline]
            fn from_value(value: Option<Value>) -> Option<Self> {
                if let Value::$case(value) = value? { Some(value.to_owned()) } else { None }
            }

            #[inline]
            fn to_value(&self) -> Option<Value<'_>> {
                Some(Value::$case(($borrow)(self)))
            }
        }
    )*};
}

fields! {
    bool: Boolean, DataType::Boolean, <bool as crate::Kind>::suits, Clone::clone;
    f32: Float, DataType::Float, <f32 as crate::Kind>::suits, Clone::clone;
    f64: Double, DataType::Double, <f64 as crate::Kind>::suits, Clone::clone;
    Decimal: Decimal, DataType::decimal(65, 30), <Decimal as crate::Kind>::suits, Clone::clone;
    Date: Date, DataType::Date, <Date as crate::Kind>::suits, Clone::clone;
    DateTime: DateTime, DataType::Datetime(6), <DateTime as crate::Kind>::suits, Clone::clone;
    Timestamp: Timestamp, DataType::Timestamp(6), <Timestamp as crate::Kind>::suits, Clone::clone;
    Time: Time, DataType::Time(6), <Time as crate::Kind>::suits, Clone::clone;
    String: Text, DataType::LONGTEXT, <crate::Text as crate::Kind>::suits, String::as_str;
    Vec<u8>: Bytes, DataType::Binary(Size::Large(u32::MAX)), is_binary, Vec::as_slice;
}

fn is_binary(data_type: &DataType) -> bool {
    Layout::of(data_type) == Layout::Bytes
}
