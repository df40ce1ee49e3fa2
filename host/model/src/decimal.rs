//! Decimals between text and unscaled integers.

use std::sync::Arc;

use arrow_array::{ArrayRef, Decimal128Array, Decimal256Array};
use arrow_buffer::{NullBuffer, i256};
use arrow_schema::DataType;

/// The unscaled value of text such as `-12.50`, which has exactly `scale` decimal places.
pub fn parse_decimal(text: &[u8], scale: u8) -> Option<i256> {
    let (negative, digits) = match text {
        [b'-', digits @ ..] => (true, digits),
        _ => (false, text),
    };
    let (whole, fraction) = match scale {
        0 => (digits, &[][..]),
        _ => {
            let (whole, rest) = digits.split_at(digits.len().checked_sub(usize::from(scale) + 1)?);
            (whole, rest.strip_prefix(b".")?)
        }
    };
    let mut digits = whole.iter().chain(fraction).map(|byte| char::from(*byte).to_digit(10));
    let value = if text.len() <= 18 {
        i256::from(digits.try_fold(0, |sum, digit| Some(sum * 10 + i64::from(digit?)))?)
    } else {
        digits.try_fold(i256::ZERO, |sum, digit| {
            sum.checked_mul(i256::from(10))?.checked_add(i256::from(i64::from(digit?)))
        })?
    };
    Some(if negative { value.wrapping_neg() } else { value })
}

/// An array of the decimal type `data_type`, whose precision the values must fit.
pub fn decimal_array(
    values: Vec<i256>,
    nulls: Option<NullBuffer>,
    data_type: DataType,
) -> ArrayRef {
    match data_type {
        DataType::Decimal128(..) => {
            let values = values.iter().map(|value| value.as_i128()).collect();
            Arc::new(Decimal128Array::new(values, nulls).with_data_type(data_type))
        }
        _ => Arc::new(Decimal256Array::new(values.into(), nulls).with_data_type(data_type)),
    }
}

pub(crate) fn write_decimal(out: &mut Vec<u8>, unscaled: i256, scale: u8) {
    let (mut small, large);
    let text = match unscaled.to_i128() {
        Some(value) => {
            small = itoa::Buffer::new();
            small.format(value)
        }
        None => {
            large = unscaled.to_string();
            &large
        }
    };
    let digits = text.trim_start_matches('-').as_bytes();
    if digits.len() < text.len() {
        out.push(b'-');
    }
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale.into()));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.resize(out.len() + usize::from(scale) - fraction.len(), b'0');
        out.extend_from_slice(fraction);
    }
}
