//! Converts a column to the type of its target.

use std::sync::Arc;

use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, PrimitiveArray};
use arrow_buffer::i256;
use arrow_schema::DataType;
use millrace_model::{
    Cells, LogicalType, Unstorable, Value, decimal_array, extremes, holds, parse_column, temporal,
};

use crate::runtime::{Counter, Text};

/// `array` is column `column` of some batch. Character sets are [`crate::runtime::Text`]'s job, and the
/// sink checks lengths and labels. A target is narrower than its rows only where a schema change
/// has been left out; then each value must fit exactly.
pub(crate) fn fit(
    array: &ArrayRef,
    from: &LogicalType,
    to: &LogicalType,
    column: usize,
) -> Result<ArrayRef, Unstorable> {
    let arrow = to.arrow();
    if from == to
        || *array.data_type() == arrow && matches!(arrow, DataType::Utf8 | DataType::Binary)
    {
        return Ok(array.clone());
    }
    if *array.data_type() != arrow {
        extremes::refuse(array, from, column, &format!("cannot become a {to}"))?;
    }
    if let Some(widened) = holds(to, from).then(|| widen(array, from, to)).flatten() {
        return Ok(widened);
    }
    narrow(array, from, to).ok_or_else(|| {
        let row = (0..array.len())
            .find(|&row| narrow(&array.slice(row, 1), from, to).is_none())
            .unwrap_or(0);
        let help =
            "let the job change the column, with `schema.change.behavior: evolve` or `lenient`";
        Unstorable::new(column, row, format!("the target's {to} cannot hold"), help)
    })
}

/// As [`fit`], between any two character sets. `read` counts the values that lose a character.
pub(crate) fn recode(
    text: &Text,
    array: &ArrayRef,
    (from, to): (&LogicalType, &LogicalType),
    column: usize,
    read: &Counter,
) -> Result<ArrayRef, Unstorable> {
    if from.raw_charset() == to.raw_charset() {
        return fit(array, from, to, column);
    }
    let decoded =
        fit(&text.decode(array, from, column, read)?, &from.decoded(), &to.decoded(), column)?;
    text.encode(decoded, to, column)
}

fn narrow(array: &ArrayRef, from: &LogicalType, to: &LogicalType) -> Option<ArrayRef> {
    use LogicalType::*;
    let texts = Cells::new(array, from).texts(array.len());
    let converted = parse_column(to, &Vec::from_iter(texts.iter().map(Option::as_deref)))?;
    let is_same_kind = matches!(
        (from, to),
        (Int { .. } | Decimal { .. }, Int { .. } | Decimal { .. })
            | (DateTime { .. }, DateTime { .. })
            | (Timestamp { .. }, Timestamp { .. })
            | (Time { .. }, Time { .. })
    );
    (is_same_kind || Cells::new(&converted, to).texts(array.len()) == texts).then_some(converted)
}

/// `to` holds every value of `from`.
fn widen(array: &ArrayRef, from: &LogicalType, to: &LogicalType) -> Option<ArrayRef> {
    let arrow = to.arrow();
    if *array.data_type() == arrow {
        return Some(array.clone());
    }
    let cells = Cells::new(array, from);
    let values = (0..array.len()).map(|row| cells.get(row));
    let float = |value: Value| match value {
        Value::Float(float) => Some(float),
        _ => Some(value.integer()? as f64),
    };
    match (to, &arrow) {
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
