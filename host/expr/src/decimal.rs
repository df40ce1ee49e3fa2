//! Arithmetic on unscaled decimals.

use std::sync::LazyLock;

use arrow_buffer::i256;

/// As many as 256 bits hold.
pub(crate) const MAX_DIGITS: u8 = 76;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    /// Fails rather than round.
    Never,
    Down,
    HalfUp,
    Floor,
    Ceiling,
}

pub(crate) fn power(exponent: u32) -> Option<i256> {
    static POWERS: LazyLock<Vec<i256>> = LazyLock::new(|| {
        (0..=MAX_DIGITS.into()).map(|exponent| i256::from(10).wrapping_pow(exponent)).collect()
    });
    POWERS.get(exponent as usize).copied()
}

pub(crate) fn digits(value: i256) -> usize {
    value.to_string().trim_start_matches('-').len()
}

#[inline]
pub(crate) fn fits(value: i256, precision: u8) -> bool {
    power(precision.into()).is_some_and(|limit| limit.wrapping_neg() < value && value < limit)
}

/// Most values are small, and 256-bit arithmetic is many times slower.
#[inline]
fn small(value: i256) -> Option<i64> {
    value.to_i128()?.try_into().ok()
}

#[inline]
pub(crate) fn multiply(a: i256, b: i256) -> Option<i256> {
    match small(a).zip(small(b)) {
        Some((a, b)) => Some(i256::from_i128(i128::from(a) * i128::from(b))),
        None => a.checked_mul(b),
    }
}

#[inline]
pub(crate) fn divide(dividend: i256, divisor: i256, rounding: Rounding) -> Option<i256> {
    let narrow = small(dividend)
        .zip(small(divisor))
        .and_then(|(a, b)| Some((a.checked_div(b)?.into(), a.checked_rem(b)?.into())));
    let (quotient, rest): (i256, i256) =
        narrow.or_else(|| dividend.checked_div(divisor).zip(dividend.checked_rem(divisor)))?;
    let is_negative = dividend.is_negative() != divisor.is_negative();
    let goes_outward = match rounding {
        _ if rest == i256::ZERO => false,
        Rounding::Never => return None,
        Rounding::Down => false,
        Rounding::HalfUp => rest.wrapping_abs() >= divisor.wrapping_abs() - rest.wrapping_abs(),
        Rounding::Floor => is_negative,
        Rounding::Ceiling => !is_negative,
    };
    quotient.checked_add(i256::from(i64::from(goes_outward) * if is_negative { -1 } else { 1 }))
}

#[inline]
pub(crate) fn rescale(value: i256, from: i32, to: i32, rounding: Rounding) -> Option<i256> {
    match power(from.abs_diff(to)) {
        _ if from == to || value == i256::ZERO => Some(value),
        factor if to > from => multiply(value, factor?),
        factor => divide(value, factor.unwrap_or(i256::MAX), rounding),
    }
}

/// The unscaled value and scale of text such as `-1.50` or `2e3`.
pub(crate) fn parse(text: &str) -> Option<(i256, i32)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut digits = whole.chars().chain(fraction.chars()).peekable();
    digits.peek()?;
    let value = digits.try_fold(i256::ZERO, |sum, digit| {
        multiply(sum, i256::from(10))?.checked_add(i64::from(digit.to_digit(10)?).into())
    })?;
    let scale =
        i32::from(i16::try_from(fraction.len()).ok()?) - i32::from(exponent.parse::<i16>().ok()?);
    Some((if mantissa.starts_with('-') { value.wrapping_neg() } else { value }, scale))
}

/// The nearest float.
pub(crate) fn to_float<T: std::str::FromStr + Default>(value: i256, scale: i32) -> T {
    format!("{value}e{}", -scale).parse().unwrap_or_default()
}

#[inline]
pub(crate) fn to_double(value: i256, scale: u8) -> f64 {
    // Both are exact as doubles, so their quotient is rounded once.
    match small(value).filter(|unscaled| unscaled.unsigned_abs() < 1 << 53 && scale <= 18) {
        Some(unscaled) => unscaled as f64 / 10_i64.pow(scale.into()) as f64,
        None => to_float(value, scale.into()),
    }
}
