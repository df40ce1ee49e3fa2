//! Converts a column to a wider type, as the plan has chosen it.

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, PrimitiveArray};
use arrow_buffer::i256;
use arrow_schema::DataType;
use millrace_model::{Cells, LogicalType, Value, decimal_array, temporal};

/// `to` must hold every value of `from`. Text is [`crate::text`]'s job.
pub(crate) fn widen(array: &ArrayRef, from: &LogicalType, to: &LogicalType) -> Result<ArrayRef> {
    let arrow = to.arrow();
    if *array.data_type() == arrow {
        return Ok(array.clone());
    }
    let cells = Cells::new(array, from);
    let values = (0..array.len()).map(|row| cells.get(row));
    let float = |value: Value| match value {
        Value::Float(float) => Some(float),
        _ => Some(value.integer()? as f64),
    };
    let widened = match (to, &arrow) {
        (LogicalType::DateTime { .. }, _) => convert::<Int64Type>(values, |value| match value {
            Value::Date(date) => Some(temporal::datetime(date, 0)),
            _ => None,
        }),
        (LogicalType::Decimal { scale, .. }, _) => {
            let own_scale = if let LogicalType::Decimal { scale, .. } = from { *scale } else { 0 };
            let factor = i256::from(10).wrapping_pow((scale - own_scale).into());
            let unscaled = values.map(|value| match value {
                Value::Null => Some(i256::ZERO),
                Value::Decimal { unscaled, .. } => unscaled.checked_mul(factor),
                _ => i256::from_i128(value.integer()?).checked_mul(factor),
            });
            let unscaled = unscaled.collect::<Option<_>>();
            unscaled.map(|unscaled| decimal_array(unscaled, array.nulls().cloned(), arrow.clone()))
        }
        (_, DataType::Float32) => {
            convert::<Float32Type>(values, |value| Some(float(value)? as f32))
        }
        (_, DataType::Float64) => convert::<Float64Type>(values, float),
        (_, DataType::Int8) => convert::<Int8Type>(values, integer),
        (_, DataType::Int16) => convert::<Int16Type>(values, integer),
        (_, DataType::Int32) => convert::<Int32Type>(values, integer),
        (_, DataType::Int64) => convert::<Int64Type>(values, integer),
        (_, DataType::UInt8) => convert::<UInt8Type>(values, integer),
        (_, DataType::UInt16) => convert::<UInt16Type>(values, integer),
        (_, DataType::UInt32) => convert::<UInt32Type>(values, integer),
        (_, DataType::UInt64) => convert::<UInt64Type>(values, integer),
        _ => None,
    };
    match widened {
        Some(array) => Ok(array),
        None => bail!("the plan widens {from} to {to}, which does not hold its values"),
    }
}

fn integer<T: TryFrom<i128>>(value: Value) -> Option<T> {
    value.integer()?.try_into().ok()
}

fn convert<'a, T: ArrowPrimitiveType>(
    values: impl Iterator<Item = Value<'a>>,
    convert: impl Fn(Value<'a>) -> Option<T::Native>,
) -> Option<ArrayRef> {
    let values = values
        .map(|value| if value == Value::Null { Some(None) } else { convert(value).map(Some) });
    Some(Arc::new(values.collect::<Option<PrimitiveArray<T>>>()?))
}
