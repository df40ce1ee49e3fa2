//! Values as Java prints them, which is what `CAST(x AS VARCHAR)` gives; and as JSON.

use std::fmt::Write;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_model::Value;
use millrace_model::temporal::{DAY, SECOND, timestamp_to_datetime};

use crate::kernel::Argument;
use crate::{Clock, Moment, Type};

/// One value of an array in the layout of [`Type::arrow`]. NULL is `null`, and bytes are in Base64.
pub fn text(array: &ArrayRef, data_type: &Type, index: usize) -> String {
    let mut out = String::new();
    write_text(&mut out, array, data_type, index);
    out
}

fn get<'a, T: Argument<'a>>(array: &'a ArrayRef, index: usize) -> T {
    T::reader(array)(index)
}

pub(crate) fn write_text(out: &mut String, array: &ArrayRef, data_type: &Type, index: usize) {
    match data_type {
        _ if array.is_null(index) => out.push_str("null"),
        Type::Null => out.push_str("null"),
        Type::Boolean => out.push_str(if get(array, index) { "true" } else { "false" }),
        Type::Int(_) => _ = write!(out, "{}", get::<i64>(array, index)),
        Type::Float => write_float(out, &format!("{:e}", get::<f64>(array, index) as f32)),
        Type::Double => write_float(out, &format!("{:e}", get::<f64>(array, index))),
        Type::Decimal { scale, .. } => {
            *out += &Value::Decimal { unscaled: get(array, index), scale: *scale }.to_text()
        }
        Type::Text | Type::Variant => out.push_str(get(array, index)),
        Type::Bytes(_) => BASE64.encode_string(get::<&[u8]>(array, index), out),
        Type::Date => *out += &Value::Date(get::<i64>(array, index) as i32).to_text(),
        Type::Time(_) => write_clock(out, get(array, index), 0, false),
        Type::Timestamp(clock, _) => write_timestamp(out, get(array, index), *clock),
        Type::Array(_) | Type::Map(..) | Type::Row(_) => {
            let is_map = matches!(data_type, Type::Map(..));
            let members = members(array, data_type, index, text).into_iter();
            let members: Vec<_> = members
                .map(|(key, value)| if is_map { format!("{key}={value}") } else { value })
                .collect();
            let [open, close] = if is_map { ['{', '}'] } else { ['[', ']'] };
            _ = write!(out, "{open}{}{close}", members.join(", "));
        }
    }
}

/// Maps and rows are objects. Whatever JSON has no type for is a string.
pub(crate) fn json(array: &ArrayRef, data_type: &Type, index: usize) -> String {
    let quoted = |text: String| serde_json::Value::String(text).to_string();
    match data_type {
        _ if array.is_null(index) => "null".into(),
        Type::Array(_) => format!(
            "[{}]",
            Vec::from_iter(
                members(array, data_type, index, json).into_iter().map(|(_, value)| value)
            )
            .join(",")
        ),
        Type::Map(..) | Type::Row(_) => {
            let members = members(array, data_type, index, json).into_iter();
            format!(
                "{{{}}}",
                Vec::from_iter(members.map(|(key, value)| format!("{}:{value}", quoted(key))))
                    .join(",")
            )
        }
        Type::Float | Type::Double if !get::<f64>(array, index).is_finite() => {
            quoted(text(array, data_type, index))
        }
        Type::Text | Type::Bytes(_) | Type::Date | Type::Time(_) | Type::Timestamp(..) => {
            quoted(text(array, data_type, index))
        }
        _ => text(array, data_type, index),
    }
}

/// A nested value's members, each with its key or name.
fn members(
    array: &ArrayRef,
    data_type: &Type,
    index: usize,
    show: fn(&ArrayRef, &Type, usize) -> String,
) -> Vec<(String, String)> {
    match data_type {
        Type::Array(item) => {
            let items = array.as_list::<i32>().value(index);
            (0..items.len()).map(|place| (String::new(), show(&items, item, place))).collect()
        }
        Type::Map(key, value) => {
            let pairs = array.as_list::<i32>().value(index);
            let pairs = pairs.as_struct();
            (0..pairs.len())
                .map(|place| {
                    (text(pairs.column(0), key, place), show(pairs.column(1), value, place))
                })
                .collect()
        }
        Type::Row(fields) => fields
            .iter()
            .zip(array.as_struct().columns())
            .map(|((name, data_type), column)| (name.clone(), show(column, data_type, index)))
            .collect(),
        _ => Vec::new(),
    }
}

/// `shortest` is as Rust prints with `{:e}`.
fn write_float(out: &mut String, shortest: &str) {
    let Some((mantissa, exponent)) = shortest.split_once('e') else {
        return out.push_str(&shortest.replace("inf", "Infinity"));
    };
    let (digits, exponent) =
        (mantissa.replace(['-', '.'], ""), exponent.parse::<i32>().unwrap_or(0));
    out.push_str(if mantissa.starts_with('-') { "-" } else { "" });
    _ = match exponent {
        -3..0 => write!(out, "0.{}{digits}", "0".repeat(exponent.unsigned_abs() as usize - 1)),
        0..7 => {
            let point = exponent as usize + 1;
            let digits = format!("{digits:0<width$}", width = point + 1);
            write!(out, "{}.{}", &digits[..point], &digits[point..])
        }
        _ => write!(out, "{}.{:0<1}E{exponent}", &digits[..1], &digits[1..]),
    };
}

fn write_timestamp(out: &mut String, moment: Moment, clock: Clock) {
    let packed =
        if clock == Clock::Instant { timestamp_to_datetime(moment.micros) } else { moment.micros };
    *out += &Value::Date((packed / DAY) as i32).to_text();
    out.push('T');
    write_clock(out, packed % DAY, moment.nanos, clock == Clock::Zoned);
    if clock == Clock::Zoned {
        write_offset(out, moment.offset, ":", true);
    }
}

/// Java leaves out zero seconds, except in its ISO formats, and gives decimal places in threes.
fn write_clock(out: &mut String, micros: i64, nanos: u16, is_iso: bool) {
    let (seconds, fraction) =
        (micros.abs() / SECOND, micros.abs() % SECOND * 1000 + i64::from(nanos));
    _ = write!(
        out,
        "{}{:02}:{:02}",
        if micros < 0 { "-" } else { "" },
        seconds / 3600,
        seconds / 60 % 60
    );
    if seconds % 60 != 0 || fraction != 0 || is_iso {
        _ = write!(out, ":{:02}", seconds % 60);
    }
    if fraction != 0 {
        let digits = format!("{fraction:09}");
        let needed = digits.trim_end_matches('0').len();
        _ = write!(out, ".{}", &digits[..if is_iso { needed } else { needed.next_multiple_of(3) }]);
    }
}

pub(crate) fn write_offset(out: &mut String, seconds: i32, separator: &str, has_z: bool) {
    let (sign, minutes) = (if seconds < 0 { '-' } else { '+' }, seconds.abs() / 60);
    _ = if seconds == 0 && has_z {
        write!(out, "Z")
    } else {
        write!(out, "{sign}{:02}{separator}{:02}", minutes / 60, minutes % 60)
    };
}
