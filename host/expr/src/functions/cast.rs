//! Casts. One that the user writes wraps, rounds and gives NULL as Flink CDC's does.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, StructArray, new_null_array};
use arrow_buffer::i256;
use millrace_model::temporal::{self, DAY};
use millrace_model::{LogicalType, nearest};

use super::call_site::TOO_MANY_DIGITS;
use super::{CallSite, Family, Want};
use crate::decimal::{self, Rounding, rescale};
use crate::kernel::{Call, Exact, Kernel, Outcome, Refusal, kernel, spread};
use crate::mistake::Result;
use crate::moment::{parse_iso, read_clock};
use crate::node::Node;
use crate::types::{fields, list_field};
use crate::{Clock, Fraction, Moment, Type, Zone, render};

pub(super) const ALL: Family = &[
    ("CAST", |call_site| bind(call_site, Manner::Written)),
    ("TRY_CAST", |call_site| bind(call_site, Manner::Tried)),
];

const NO_NUMBER: &Refusal = &Refusal::new(
    "the text is not a number that fits here",
    "`CAST` it, which gives NULL for such text",
);
const NO_TIME: &Refusal = &Refusal::new(
    "the text is not a date or time such as `2024-12-31 23:59:59`",
    "`TRY_CAST` gives NULL for such text, and `TO_TIMESTAMP` takes a format",
);
const NO_UTF8: &Refusal = &Refusal::new(
    "the bytes are not UTF-8",
    "`TRY_CAST` gives NULL for such bytes, and `TO_BASE64` takes any",
);
pub(super) const NO_TIME_OF_DAY: &Refusal =
    &Refusal::new("the time lies outside one day", "test for it first, with `CASE`");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    Implied,
    Written,
    Tried,
}

impl Manner {
    /// For what makes Flink CDC's `CAST` give NULL.
    fn or_null<T>(self, value: Option<T>, refusal: &'static Refusal) -> Exact<Option<T>> {
        if value.is_none() && self == Manner::Implied { Err(refusal) } else { Ok(value) }
    }

    /// For what makes it fail.
    fn tried<T>(self, result: Exact<T>) -> Exact<Option<T>> {
        if self == Manner::Tried { Ok(result.ok()) } else { result.map(Some) }
    }
}

fn bind(mut call_site: CallSite, manner: Manner) -> Result<Node> {
    call_site.takes(&[Want::Any, Want::Text], &[Want::Integer; 2])?;
    let written = call_site.arguments.split_off(1);
    let (from, to) = (call_site.type_of(0).clone(), target(&call_site, &written)?);
    let kernel = kernel(&from, &to, manner, &call_site.settings.zone)
        .ok_or_else(|| call_site.at.mistake(format!("{from} cannot be cast to {to}")))?;
    call_site.gives(to, kernel)
}

/// `written` is a type's name and its numbers.
fn target(call_site: &CallSite, written: &[Node]) -> Result<Type> {
    const NAMES: [&str; 13] = [
        "BOOLEAN",
        "TINYINT",
        "SMALLINT",
        "INT",
        "BIGINT",
        "FLOAT",
        "DOUBLE",
        "DECIMAL",
        "VARCHAR",
        "VARBINARY",
        "DATE",
        "TIME",
        "TIMESTAMP",
    ];
    let number = |index: usize, range: std::ops::RangeInclusive<u8>| {
        let number = |node: &Node| {
            let value = node
                .as_integer()
                .and_then(|number| u8::try_from(number).ok())
                .filter(|number| range.contains(number));
            value.ok_or_else(|| {
                node.at.mistake(format!(
                    "expected a number from {} to {}",
                    range.start(),
                    range.end()
                ))
            })
        };
        written.get(index).map(number).transpose()
    };
    // Without a precision, every decimal place stays.
    let usual_precision =
        if call_site.type_of(0).is_temporal() { call_site.type_of(0).fraction().stored } else { 6 };
    let fraction = || {
        number(1, 0..=9).map(|digits| {
            digits.map_or(Fraction { declared: 0, stored: usual_precision }, Fraction::of)
        })
    };
    Ok(match written[0].as_text().unwrap_or_default() {
        "BOOLEAN" => Type::Boolean,
        "TINYINT" | "BYTE" => Type::Int(8),
        "SMALLINT" | "SHORT" => Type::Int(16),
        "INT" | "INTEGER" => Type::INT,
        "BIGINT" | "LONG" => Type::BIGINT,
        "FLOAT" | "REAL" => Type::Float,
        "DOUBLE" => Type::Double,
        "DECIMAL" | "DEC" | "NUMERIC" => {
            let precision = number(1, 1..=LogicalType::MAX_DECIMAL_PRECISION)?.unwrap_or(10);
            let (scale, most) =
                (number(2, 0..=precision)?.unwrap_or(0), call_site.settings.decimal_digits);
            // Only a column's precision is limited, when the value gets there.
            Type::Decimal { precision, scale: scale.min(most) }
        }
        "CHAR" | "CHARACTER" | "VARCHAR" | "STRING" => Type::Text,
        "BINARY" | "VARBINARY" | "BYTES" => Type::BYTES,
        "DATE" => Type::Date,
        "TIME" => Type::Time(fraction()?),
        "TIMESTAMP" => Type::Timestamp(Clock::Plain, fraction()?),
        "TIMESTAMP_LTZ" => Type::Timestamp(Clock::Instant, fraction()?),
        other => {
            return Err(written[0]
                .at
                .mistake(format!("there is no type `{other}`"))
                .help(format!("the nearest is `{}`", nearest(other, NAMES, 1).concat())));
        }
    })
}

/// `None` if there is no such cast.
pub(super) fn kernel(from: &Type, to: &Type, manner: Manner, zone: &Zone) -> Option<Kernel> {
    let same: Kernel = Box::new(|call| Ok(call.arguments[0].clone()));
    Some(match (from, to) {
        (Type::Null, _) => {
            let arrow = to.arrow();
            Box::new(move |call| Ok(new_null_array(&arrow, call.arguments[0].len())))
        }
        (Type::Int(from_bits), Type::Int(bits)) if from_bits <= bits => same,
        (Type::Decimal { scale: from_scale, .. }, Type::Decimal { scale, .. })
            if from_scale == scale && manner == Manner::Implied =>
        {
            same
        }
        (Type::Float, Type::Double)
        | (Type::Variant, Type::Text)
        | (Type::Bytes(_), Type::Bytes(_))
        | (Type::Time(_), Type::Time(_)) => same,
        _ if from == to && !matches!(to, Type::Decimal { .. }) => same,
        (Type::Bytes(_), Type::Text) => {
            kernel!(|bytes: &[u8]| manner.tried(str::from_utf8(bytes).map_err(|_| NO_UTF8)))
        }
        (Type::Text, Type::Bytes(_)) => kernel!(|text: &str| Ok(text.as_bytes())),
        (_, Type::Text) => {
            let from = from.clone();
            Box::new(move |call| {
                let (array, index) = (&call.arguments[0], spread(&call.arguments[0]));
                call.write(call.complete(), |row, out| {
                    render::write_text(out, array, &from, index(row));
                    Ok(())
                })
            })
        }
        (_, Type::Boolean) => to_boolean(from)?,
        (_, Type::Int(bits)) => to_integer(from, *bits, manner)?,
        (_, Type::Float | Type::Double) => to_float(from, *to == Type::Float, manner)?,
        (_, Type::Decimal { precision, scale }) => {
            to_decimal(from, *precision, (*scale).into(), manner)?
        }
        (_, Type::Date | Type::Time(_) | Type::Timestamp(..)) => {
            to_temporal(from, to, manner, zone.clone())?
        }
        _ => nested(from, to, zone)?,
    })
}

fn to_boolean(from: &Type) -> Option<Kernel> {
    Some(match from {
        Type::Int(_) => kernel!(|value: i64| Ok(value != 0)),
        Type::Float | Type::Double => kernel!(|value: f64| Ok(value != 0.0)),
        Type::Decimal { .. } => kernel!(|value: i256| Ok(value != i256::ZERO)),
        Type::Text | Type::Variant => kernel!(|text: &str| Ok(text.eq_ignore_ascii_case("true"))),
        _ => return None,
    })
}

/// As Java reads one.
fn parse_float<T: std::str::FromStr>(text: &str) -> Option<T> {
    let text = text.trim_matches(|character| character <= ' ');
    let is_word = matches!(text.trim_start_matches(['+', '-']), "NaN" | "Infinity");
    let digits = text.strip_suffix(['f', 'F', 'd', 'D']).unwrap_or(text);
    digits.parse().ok().filter(|_| is_word || digits.bytes().any(|byte| byte.is_ascii_digit()))
}

fn to_integer(from: &Type, bits: u8, manner: Manner) -> Option<Kernel> {
    let wrap = move |value: i64| value << (64 - bits) >> (64 - bits);
    // Java saturates at 32 or 64 bits, and wraps from there.
    let of_float =
        move |value: f64| if bits == 64 { value as i64 } else { wrap((value as i32).into()) };
    let of_integer =
        move |value: i64| if wrap(value) == value { value } else { of_float(value as f64) };
    Some(match *from {
        Type::Boolean => kernel!(|truth: bool| Ok(i64::from(truth))),
        Type::Int(_) => kernel!(|value: i64| Ok(of_integer(value))),
        Type::Float | Type::Double => kernel!(|value: f64| Ok(of_float(value))),
        Type::Decimal { .. } if manner == Manner::Implied => {
            kernel!(|value: i256| super::arithmetic::in_range(
                value.to_i128().and_then(|number| number.try_into().ok()),
                bits
            ))
        }
        Type::Decimal { scale, .. } => {
            kernel!(|value: i256| Ok(rescale(value, scale.into(), 0, Rounding::Down)
                .map(|whole| wrap(whole.as_i128() as i64))))
        }
        Type::Text | Type::Variant => kernel!(|text: &str| Ok(text
            .parse()
            .ok()
            .map(of_integer)
            .or_else(|| parse_float(text).map(of_float)))),
        _ => return None,
    })
}

fn to_float(from: &Type, is_single: bool, manner: Manner) -> Option<Kernel> {
    Some(match *from {
        Type::Boolean => kernel!(|truth: bool| Ok(f64::from(u8::from(truth)))),
        Type::Int(_) => {
            kernel!(|value: i64| Ok(if is_single { f64::from(value as f32) } else { value as f64 }))
        }
        Type::Double => kernel!(|value: f64| Ok(f64::from(value as f32))),
        Type::Decimal { scale, .. } if is_single => {
            kernel!(|value: i256| Ok(f64::from(decimal::to_float::<f32>(value, scale.into()))))
        }
        Type::Decimal { scale, .. } => kernel!(|value: i256| Ok(decimal::to_double(value, scale))),
        Type::Text | Type::Variant => {
            kernel!(|text: &str| manner.or_null(
                if is_single { parse_float::<f32>(text).map(f64::from) } else { parse_float(text) },
                NO_NUMBER
            ))
        }
        _ => return None,
    })
}

fn to_decimal(from: &Type, precision: u8, scale: i32, manner: Manner) -> Option<Kernel> {
    let fit = move |(value, from_scale): (i256, i32)| match manner {
        Manner::Implied => rescale(value, from_scale, scale, Rounding::Never),
        _ => rescale(value, from_scale, scale, Rounding::HalfUp)
            .filter(|value| decimal::fits(*value, precision)),
    };
    Some(match *from {
        Type::Boolean => kernel!(|truth: bool| Ok(fit((i64::from(truth).into(), 0)))),
        Type::Int(_) => {
            kernel!(|value: i64| manner.or_null(fit((value.into(), 0)), TOO_MANY_DIGITS))
        }
        Type::Decimal { scale: from_scale, .. } => {
            kernel!(|value: i256| manner.or_null(fit((value, from_scale.into())), TOO_MANY_DIGITS))
        }
        Type::Float => {
            kernel!(|value: f64| Ok(decimal::parse(&format!("{:e}", value as f32)).and_then(fit)))
        }
        Type::Double => {
            kernel!(|value: f64| Ok(decimal::parse(&format!("{value:e}")).and_then(fit)))
        }
        Type::Text | Type::Variant => {
            kernel!(|text: &str| manner.or_null(decimal::parse(text).and_then(fit), NO_NUMBER))
        }
        _ => return None,
    })
}

fn to_temporal(from: &Type, to: &Type, manner: Manner, zone: Zone) -> Option<Kernel> {
    let clock =
        if let Type::Timestamp(target_clock, _) = *to { target_clock } else { Clock::Plain };
    let timestamp: Kernel = match (from, to) {
        (Type::Text, Type::Time(_)) => {
            return Some(kernel!(|text: &str| manner.tried(
                read_clock(text)
                    .filter(|(_, rest)| rest.is_empty())
                    .map(|(nanos, _)| nanos / 1000)
                    .ok_or(NO_TIME)
            )));
        }
        (Type::Text | Type::Variant, _) => {
            kernel!(|text: &str| manner.tried(
                parse_iso(text.trim_matches('"'))
                    .ok_or(NO_TIME)
                    .and_then(|(moment, from)| moment.convert(from, clock, &zone))
            ))
        }
        (Type::Date, Type::Timestamp(..)) => kernel!(
            |date: i64| manner.tried(Moment::at(date * DAY).convert(Clock::Plain, clock, &zone))
        ),
        (Type::Time(_), Type::Timestamp(..)) => kernel!(|time: i64| {
            let reading = (0..DAY)
                .contains(&time)
                .then(|| Moment::at(temporal::datetime(temporal::date(1970, 1, 1), time)));
            manner.tried(
                reading
                    .ok_or(NO_TIME_OF_DAY)
                    .and_then(|moment| moment.convert(Clock::Plain, clock, &zone)),
            )
        }),
        (&Type::Timestamp(from_clock, _), _) => {
            kernel!(|moment: Moment| manner.tried(moment.convert(from_clock, clock, &zone)))
        }
        _ => return None,
    };
    let part = match to {
        Type::Date => kernel!(|moment: Moment| Ok(moment.micros / DAY)),
        Type::Time(_) => kernel!(|moment: Moment| Ok(moment.micros % DAY)),
        _ => return Some(timestamp),
    };
    Some(Box::new(move |call| part(&Call { arguments: &[timestamp(call)?], ..*call })))
}

/// Converts the members, which only ever widens them.
fn nested(from: &Type, to: &Type, zone: &Zone) -> Option<Kernel> {
    let pair = |key: &Type, value: &Type| {
        Type::Row(vec![(String::new(), key.clone()), (String::new(), value.clone())])
    };
    let items = match (from, to) {
        (Type::Array(from_item), Type::Array(item)) => {
            kernel(from_item, item, Manner::Implied, zone)?
        }
        (Type::Map(own_key, from_value), Type::Map(key, value)) => {
            nested(&pair(own_key, from_value), &pair(key, value), zone)?
        }
        (Type::Row(from_fields), Type::Row(wanted)) if from_fields.len() == wanted.len() => {
            let kernels = from_fields
                .iter()
                .zip(wanted)
                .map(|((_, from), (_, to))| kernel(from, to, Manner::Implied, zone))
                .collect::<Option<Vec<_>>>()?;
            return Some(Box::new(move |call| {
                let rows = call.arguments[0].as_struct();
                let columns = kernels
                    .iter()
                    .zip(rows.columns())
                    .map(|(kernel, column)| whole(kernel, column, call))
                    .collect::<Outcome<Vec<_>>>()?;
                Ok(Arc::new(StructArray::new(
                    fields(columns.iter().map(|column| column.data_type().clone())),
                    columns,
                    rows.nulls().cloned(),
                )))
            }));
        }
        _ => return None,
    };
    Some(Box::new(move |call| {
        let lists = call.arguments[0].as_list::<i32>();
        let row_of = |member: usize| {
            lists.offsets().partition_point(|start| *start as usize <= member).clamp(1, lists.len())
                - 1
        };
        let values = whole(&items, lists.values(), call)
            .map_err(|(member, refusal)| (row_of(member), refusal))?;
        Ok(Arc::new(ListArray::new(
            list_field(values.data_type().clone()),
            lists.offsets().clone(),
            values,
            lists.nulls().cloned(),
        )))
    }))
}

fn whole(kernel: &Kernel, array: &ArrayRef, call: &Call) -> Outcome {
    kernel(&Call {
        arguments: std::slice::from_ref(array),
        rows: array.len(),
        active: None,
        context: call.context,
    })
}
