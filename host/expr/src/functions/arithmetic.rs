//! Arithmetic, with Calcite's result types. A result that its type cannot hold is refused.

use arrow_buffer::i256;

use super::call_site::TOO_MANY_DIGITS;
use super::{CallSite, Family, Want};
use crate::Type;
use crate::decimal::{self, Rounding, rescale};
use crate::kernel::{Exact, Kernel, Refusal, kernel};
use crate::mistake::Result;
use crate::node::Node;

pub(super) const ALL: Family = &[
    ("+", binary),
    ("-", binary),
    ("*", binary),
    ("/", binary),
    ("%", binary),
    ("MOD", binary),
    ("ABS", abs),
    ("CEIL", |call_site| whole(call_site, Rounding::Ceiling, f64::ceil)),
    ("CEILING", |call_site| whole(call_site, Rounding::Ceiling, f64::ceil)),
    ("FLOOR", |call_site| whole(call_site, Rounding::Floor, f64::floor)),
    ("ROUND", round),
];

const OVERFLOW: &Refusal = &Refusal::new(
    "the result is too big for its integer type",
    "`CAST` an operand to BIGINT or DECIMAL first",
);
const BY_ZERO: &Refusal =
    &Refusal::new("the divisor is zero", "divide by `NULLIF(divisor, 0)` to get NULL there");
/// MySQL's most decimal places.
const MAX_SCALE: u8 = 30;

#[inline]
pub(super) fn in_range(value: Option<i64>, bits: u8) -> Exact<i64> {
    value.filter(|number| matches!(number >> (bits - 1), 0 | -1)).ok_or(OVERFLOW)
}

fn binary(mut call_site: CallSite) -> Result<Node> {
    if call_site.arguments.len() == 1 && matches!(call_site.name, "+" | "-") {
        call_site.takes(&[Want::Number], &[])?;
        return if call_site.name == "+" {
            Ok(call_site.arguments.remove(0))
        } else {
            sign(call_site, i64::checked_neg, i256::wrapping_neg, |number| -number)
        };
    }
    if let Some(time) = call_site.arguments.iter().find(|argument| argument.data_type.is_temporal())
    {
        return Err(call_site
            .misfit(time, "a number")
            .help("add an interval, as in `d + INTERVAL '1' DAY`, or use `TIMESTAMPDIFF`"));
    }
    call_site.takes(&[Want::Number; 2], &[])?;
    let operator = if call_site.name == "MOD" { "%" } else { call_site.name };
    match (call_site.type_of(0).clone(), call_site.type_of(1).clone()) {
        (Type::Int(a), Type::Int(b)) => {
            let bits = if operator == "%" { b } else { a.max(b) };
            call_site.gives(Type::Int(bits), integers(operator, bits))
        }
        (a, b) => match a.digits().zip(b.digits()) {
            Some((a, b)) => decimals(call_site, operator, a, b),
            None => {
                let data_type = call_site.unify(0..2)?;
                let kernel = floats(operator, data_type == Type::Float);
                call_site.gives(data_type, kernel)
            }
        },
    }
}

fn integers(operator: &str, bits: u8) -> Kernel {
    match operator {
        "+" => kernel!(|a: i64, b: i64| in_range(a.checked_add(b), bits)),
        "-" => kernel!(|a: i64, b: i64| in_range(a.checked_sub(b), bits)),
        "*" => kernel!(|a: i64, b: i64| in_range(a.checked_mul(b), bits)),
        "/" => kernel!(|a: i64, b: i64| if b == 0 {
            Err(BY_ZERO)
        } else {
            in_range(a.checked_div(b), bits)
        }),
        _ => kernel!(|a: i64, b: i64| if b == 0 { Err(BY_ZERO) } else { Ok(a.wrapping_rem(b)) }),
    }
}

/// A double has digits enough that rounding its result to a float gives that of float arithmetic.
fn floats(operator: &str, is_single: bool) -> Kernel {
    let narrow = move |value: f64| Ok(if is_single { f64::from(value as f32) } else { value });
    match operator {
        "+" => kernel!(|a: f64, b: f64| narrow(a + b)),
        "-" => kernel!(|a: f64, b: f64| narrow(a - b)),
        "*" => kernel!(|a: f64, b: f64| narrow(a * b)),
        "/" => kernel!(|a: f64, b: f64| narrow(a / b)),
        _ => kernel!(|a: f64, b: f64| narrow(a % b)),
    }
}

/// Precision and scale. A decimal has at most `most` digits.
fn result_digits(operator: &str, (p1, s1): (u8, u8), (p2, s2): (u8, u8), most: u8) -> (u8, u8) {
    let (p1, p2) = (p1.min(most).max(s1), p2.min(most).max(s2));
    let is_flinks = most <= 38;
    let most_scale = if is_flinks { most } else { MAX_SCALE };
    let (precision, scale) = match operator {
        "*" => (p1 + p2, (s1 + s2).min(most_scale)),
        "/" => {
            let whole = (p1 - s1 + s2).min(most);
            // Calcite gives up every decimal place for digits that few quotients have.
            let room = if is_flinks { most - whole } else { (most - whole).max(s1).max(6) };
            let scale = (s1 + p2 + 1).max(6).min(room).min(most_scale);
            (whole + scale, scale)
        }
        "%" if s1 == 0 && s2 == 0 => (p2, 0),
        "%" => ((p1 - s1).min(p2 - s2) + s1.max(s2), s1.max(s2)),
        _ => ((p1 - s1).max(p2 - s2) + s1.max(s2) + 1, s1.max(s2)),
    };
    (precision.min(most).max(scale).max(1), scale)
}

fn decimals(mut call_site: CallSite, operator: &str, a: (u8, u8), b: (u8, u8)) -> Result<Node> {
    let (precision, scale) = result_digits(operator, a, b, call_site.settings.decimal_digits);
    for (index, (precision, scale)) in [a, b].into_iter().enumerate() {
        call_site.convert(index, &Type::Decimal { precision, scale })?;
    }
    let [s1, s2, to] = [a.1, b.1, scale].map(i32::from);
    let aligned =
        move |a, b| rescale(a, s1, to, Rounding::Never).zip(rescale(b, s2, to, Rounding::Never));
    let kernel = match operator {
        "+" => kernel!(|a: i256, b: i256| aligned(a, b)
            .and_then(|(a, b)| a.checked_add(b))
            .ok_or(TOO_MANY_DIGITS)),
        "-" => kernel!(|a: i256, b: i256| aligned(a, b)
            .and_then(|(a, b)| a.checked_sub(b))
            .ok_or(TOO_MANY_DIGITS)),
        "%" => kernel!(|a: i256, b: i256| aligned(a, b)
            .ok_or(TOO_MANY_DIGITS)
            .and_then(|(a, b)| a.checked_rem(b).ok_or(BY_ZERO))),
        "*" => kernel!(call => |a: i256, b: i256| {
            let product = decimal::multiply(a, b).ok_or(TOO_MANY_DIGITS)?;
            let rounded = || rescale(product, s1 + s2, to, Rounding::HalfUp).filter(|_| call.may_lose());
            rescale(product, s1 + s2, to, Rounding::Never).or_else(rounded).ok_or(TOO_MANY_DIGITS)
        }),
        _ => kernel!(call => |a: i256, b: i256| {
            let quotient = |scale: i32, rounding| {
                let shift = scale + s2 - s1;
                decimal::divide(rescale(a, 0, shift.max(0), rounding)?, rescale(b, shift.min(0), 0, rounding)?, rounding)
            };
            let full = quotient(to, Rounding::HalfUp).ok_or(if b == i256::ZERO { BY_ZERO } else { TOO_MANY_DIGITS })?;
            // Flink CDC cuts a quotient off after the dividend's decimal places.
            let cut = || rescale(quotient(s1, Rounding::Down)?, s1, to, Rounding::HalfUp).filter(|cut| *cut != full && call.may_lose());
            Ok(call.context.is_lossy.then(cut).flatten().unwrap_or(full))
        }),
    };
    call_site.gives(Type::Decimal { precision, scale }, kernel)
}

fn abs(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Want::Number], &[])?;
    sign(call_site, i64::checked_abs, i256::wrapping_abs, f64::abs)
}

fn sign(
    call_site: CallSite,
    integer: fn(i64) -> Option<i64>,
    decimal: fn(i256) -> i256,
    float: fn(f64) -> f64,
) -> Result<Node> {
    let data_type = call_site.type_of(0).clone();
    let kernel = match data_type {
        Type::Int(bits) => kernel!(|value: i64| in_range(integer(value), bits)),
        Type::Decimal { .. } => kernel!(|value: i256| Ok(decimal(value))),
        _ => kernel!(|value: f64| Ok(float(value))),
    };
    call_site.gives(data_type, kernel)
}

fn whole(mut call_site: CallSite, rounding: Rounding, float: fn(f64) -> f64) -> Result<Node> {
    call_site.takes(&[Want::Number], &[])?;
    match call_site.type_of(0).clone() {
        Type::Decimal { precision, scale } => call_site.gives(
            Type::Decimal { precision, scale: 0 },
            kernel!(|value: i256| rescale(value, scale.into(), 0, rounding).ok_or(TOO_MANY_DIGITS)),
        ),
        data_type @ Type::Int(_) => call_site.gives(data_type, kernel!(|value: i64| Ok(value))),
        data_type => call_site.gives(data_type, kernel!(|value: f64| Ok(float(value)))),
    }
}

fn round(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Want::Number], &[Want::Integer])?;
    call_site.or_integer(1, 0);
    // The rounded value, and its scale.
    let rounded = |value: i256, scale: i32, places: i64| {
        let places = places.clamp(-1000, scale.max(-1000).into()) as i32;
        rescale(value, scale, places, Rounding::HalfUp).map(|unscaled| (unscaled, places))
    };
    let at_scale = move |value, from, places, to| {
        rounded(value, from, places)
            .and_then(|(unscaled, scale)| rescale(unscaled, scale, to, Rounding::Never))
    };
    match call_site.type_of(0).clone() {
        Type::Int(bits) => {
            let kernel = kernel!(|value: i64, places: i64| in_range(
                at_scale(value.into(), 0, places, 0)
                    .and_then(|number| number.to_i128()?.try_into().ok()),
                bits
            ));
            call_site.gives(Type::Int(bits), kernel)
        }
        Type::Decimal { precision, scale: from } => {
            let precision = precision.min(call_site.settings.decimal_digits).max(from);
            let (precision, scale) = match call_site.arguments[1]
                .as_integer()
                .filter(|places| *places < from.into())
            {
                Some(places) => (precision - from + 1 + places.max(0) as u8, places.max(0) as u8),
                None => (precision, from),
            };
            let kernel = kernel!(|value: i256, places: i64| at_scale(
                value,
                from.into(),
                places,
                scale.into()
            )
            .ok_or(TOO_MANY_DIGITS));
            call_site.gives(Type::Decimal { precision, scale }, kernel)
        }
        data_type => {
            let is_single = data_type == Type::Float;
            // As Java does, by the digits that the float prints as.
            let kernel = kernel!(|value: f64, places: i64| {
                let digits = decimal::parse(&if is_single {
                    format!("{:e}", value as f32)
                } else {
                    format!("{value:e}")
                });
                Ok(match digits.and_then(|(unscaled, scale)| rounded(unscaled, scale, places)) {
                    Some((unscaled, scale)) if is_single => {
                        decimal::to_float::<f32>(unscaled, scale).into()
                    }
                    Some((unscaled, scale)) => decimal::to_float(unscaled, scale),
                    None => value,
                })
            });
            call_site.gives(data_type, kernel)
        }
    }
}
