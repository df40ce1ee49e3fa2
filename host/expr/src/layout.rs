//! Columns between the layout in which they are stored and that in which they are evaluated.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, BooleanArray, PrimitiveArray, StringArray, new_null_array};
use arrow_buffer::i256;
use arrow_schema::DataType;
use millrace_model::LogicalType;
use millrace_model::temporal::ZERO_TIMESTAMP;

use crate::{Moment, Type, render};

fn map<From: ArrowPrimitiveType, To: ArrowPrimitiveType>(
    array: &ArrayRef,
    convert: impl Fn(From::Native) -> To::Native,
) -> PrimitiveArray<To> {
    array.as_primitive::<From>().unary(convert)
}

/// `array` has its text in UTF-8. The result is of the type [`Type::of`] gives.
pub fn from_stored(array: &ArrayRef, stored: &LogicalType) -> ArrayRef {
    fn integers<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &ArrayRef) -> ArrayRef {
        Arc::new(map::<T, Int64Type>(array, Into::into))
    }
    let data_type = Type::of(stored);
    match (array.data_type(), &data_type) {
        (DataType::Int8, _) => integers::<Int8Type>(array),
        (DataType::Int16, _) => integers::<Int16Type>(array),
        (DataType::Int32, _) => integers::<Int32Type>(array),
        (DataType::UInt8, _) => integers::<UInt8Type>(array),
        (DataType::UInt16, _) => integers::<UInt16Type>(array),
        (DataType::UInt32, _) => integers::<UInt32Type>(array),
        (DataType::UInt64, Type::Boolean) => {
            Arc::new(BooleanArray::from_unary(array.as_primitive::<UInt64Type>(), |bit| bit != 0))
        }
        (DataType::UInt64, Type::Int(_)) => {
            Arc::new(map::<UInt64Type, Int64Type>(array, |bits| bits as i64))
        }
        (DataType::UInt64, _) => Arc::new(map::<UInt64Type, Decimal256Type>(array, |number| {
            i256::from_i128(number.into())
        })),
        (DataType::Float32, _) => Arc::new(map::<Float32Type, Float64Type>(array, Into::into)),
        (DataType::Decimal128(..), _) => {
            Arc::new(map::<Decimal128Type, Decimal256Type>(array, i256::from_i128))
        }
        (DataType::Decimal256(..), _) => Arc::new(
            array.as_primitive::<Decimal256Type>().clone().with_data_type(data_type.arrow()),
        ),
        (_, Type::Timestamp(..)) => {
            Arc::new(map::<Int64Type, Decimal128Type>(array, |micros| Moment::at(micros).into()))
        }
        _ => array.clone(),
    }
}

/// The result is of the type [`Type::stored`] gives. Only a cast leaves more decimal places in a
/// time than its type has; they are cut off here.
pub fn to_stored(array: &ArrayRef, data_type: &Type) -> ArrayRef {
    let step = 10_i64.pow(6 - u32::from(data_type.fraction().stored));
    let cut = move |micros: i64| {
        if step == 1 || micros == ZERO_TIMESTAMP {
            micros
        } else {
            micros - micros.rem_euclid(step)
        }
    };
    match (data_type, data_type.stored().arrow()) {
        (Type::Null, arrow) => new_null_array(&arrow, array.len()),
        (Type::Time(_), _) => {
            Arc::new(map::<Int64Type, Int64Type>(array, |micros| micros - micros % step))
        }
        (Type::Timestamp(..), _) => Arc::new(map::<Decimal128Type, Int64Type>(array, |packed| {
            cut(Moment::from(packed).micros)
        })),
        (_, DataType::Int8) => Arc::new(map::<Int64Type, Int8Type>(array, |number| number as i8)),
        (_, DataType::Int16) => {
            Arc::new(map::<Int64Type, Int16Type>(array, |number| number as i16))
        }
        (_, DataType::Int32) => {
            Arc::new(map::<Int64Type, Int32Type>(array, |number| number as i32))
        }
        (_, DataType::Float32) => {
            Arc::new(map::<Float64Type, Float32Type>(array, |number| number as f32))
        }
        (_, arrow @ DataType::Decimal128(..)) => Arc::new(
            map::<Decimal256Type, Decimal128Type>(array, i256::as_i128).with_data_type(arrow),
        ),
        (_, arrow @ DataType::Decimal256(..)) => {
            Arc::new(array.as_primitive::<Decimal256Type>().clone().with_data_type(arrow))
        }
        _ if data_type.is_nested() => {
            let documents = (0..array.len())
                .map(|row| array.is_valid(row).then(|| render::json(array, data_type, row)));
            Arc::new(StringArray::from_iter(documents))
        }
        _ => array.clone(),
    }
}
