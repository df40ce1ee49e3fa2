//! Decodes one stored value into its column's builder.

use arrow_buffer::i256;
use millrace_model::temporal::{self, SECOND, ZERO_TIMESTAMP};
use millrace_model::{LogicalType, Size, address_text, uuid_text};

use super::compressed;
use super::json::Json;
use super::table_map::Stored;
use crate::bytes::Bytes;
use crate::columns::ColumnBuilder;
use crate::wire::Cell;

/// The bytes of a group of up to nine decimal digits.
const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// Takes one value's bytes, without any length before them.
#[inline(always)]
pub(super) fn take<'a>(bytes: &mut Bytes<'a>, stored: Stored) -> Option<&'a [u8]> {
    let fraction = |precision: u8| usize::from(precision.div_ceil(2));
    let length = match stored {
        Stored::Prefixed { width } | Stored::Compressed { width } | Stored::Json { width, .. } => {
            return bytes.prefixed(width);
        }
        Stored::Uuid | Stored::Address { .. } => return bytes.prefixed(1),
        Stored::Integer { bytes }
        | Stored::Bit { bytes }
        | Stored::Enum { bytes }
        | Stored::Set { bytes } => bytes,
        Stored::Year => 1,
        Stored::Date | Stored::OldTime => 3,
        Stored::Float | Stored::OldTimestamp => 4,
        Stored::Double | Stored::OldDateTime => 8,
        Stored::Time { precision } => 3 + fraction(precision),
        Stored::Timestamp { precision } => 4 + fraction(precision),
        Stored::DateTime { precision } => 5 + fraction(precision),
        Stored::Decimal { precision, scale } => {
            let bytes =
                |digits: u8| usize::from(digits / 9) * 4 + GROUP_BYTES[usize::from(digits % 9)];
            bytes(precision.saturating_sub(scale)) + bytes(scale)
        }
    };
    bytes.take(length)
}

/// `value` is what [`take`] gave. `None` if it is no value of the type.
#[inline(always)]
pub(super) fn push(
    builder: &mut ColumnBuilder,
    value: &[u8],
    stored: Stored,
    data_type: &LogicalType,
) -> Option<()> {
    let mut bytes = Bytes(value);
    let mut little = || bytes.little(value.len());
    match (stored, data_type) {
        (Stored::Prefixed { .. }, LogicalType::Binary { size: Size::Fixed(length) }) => {
            // The log drops the zeros that pad a BINARY.
            let mut padded = value.to_vec();
            padded.resize(value.len().max(*length as usize), 0);
            builder.push_bytes(&padded)
        }
        (Stored::Prefixed { .. }, _) => builder.push_bytes(value),
        (Stored::Compressed { .. }, _) => builder.push_bytes(&compressed::value(value)?),
        (Stored::Uuid, _) => builder.push_bytes(uuid_text(padded(value)?).as_bytes()),
        (Stored::Address { bytes: 4 }, _) => {
            builder.push_bytes(address_text(padded::<4>(value)?.into()).as_bytes())
        }
        (Stored::Address { .. }, _) => {
            builder.push_bytes(address_text(padded::<16>(value)?.into()).as_bytes())
        }
        (Stored::OldTimestamp, _) => builder.push_word(match little()? {
            0 => ZERO_TIMESTAMP,
            seconds => seconds as i64 * SECOND,
        }),
        (Stored::OldDateTime, _) => {
            let (day, clock) = little().map(|digits| (digits / 1_000_000, digits % 1_000_000))?;
            let day =
                date(day / 10_000, day / 100 % 100, Some(day % 100).filter(|day| *day <= 31)?)?;
            builder.push_word(temporal::datetime(
                day,
                old_clock(clock).filter(|clock| *clock < temporal::DAY)?,
            ))
        }
        (Stored::OldTime, _) => {
            let digits = (little()? as i64) << 40 >> 40;
            builder.push_word(digits.signum() * old_clock(digits.unsigned_abs())?)
        }
        (Stored::Integer { .. }, LogicalType::Int { signed: true, .. }) => {
            let unused = 64 - 8 * value.len();
            builder.push_word((little()? as i64) << unused >> unused)
        }
        (Stored::Integer { .. }, _) => builder.push_word(little()? as i64),
        (Stored::Float, _) => builder.push(Cell::Float(f32::from_bits(little()? as u32))),
        (Stored::Double, _) => builder.push(Cell::Double(f64::from_bits(little()?))),
        (Stored::Year, _) => {
            builder.push_word(little().map(|year| if year == 0 { 0 } else { year as i64 + 1900 })?)
        }
        (Stored::Date, _) => {
            let packed = little()?;
            builder.push_word(date(packed >> 9, packed >> 5 & 15, packed & 31)?.into())
        }
        (Stored::Enum { .. }, LogicalType::Enum { members, .. }) => {
            match little()?.checked_sub(1) {
                Some(index) => builder.push_bytes(members.get(index as usize)?.as_bytes()),
                None => builder.push_bytes(if members.iter().any(String::is_empty) {
                    AMBIGUOUS
                } else {
                    b""
                }),
            }
        }
        (Stored::Set { .. }, LogicalType::Set { members, .. }) => {
            let bits =
                little().filter(|bits| bits.checked_shr(members.len() as u32).unwrap_or(0) == 0)?;
            let labels: Vec<&str> = members
                .iter()
                .zip(0..64)
                .filter(|(_, bit)| bits >> bit & 1 == 1)
                .map(|(label, _)| &**label)
                .collect();
            if labels.contains(&"") {
                builder.push_bytes(AMBIGUOUS)
            } else {
                builder.push_bytes(labels.join(",").as_bytes())
            }
        }
        (Stored::Enum { .. } | Stored::Set { .. }, _) => None,
        (Stored::Bit { .. }, _) => builder.push_word(bytes.big(value.len())? as i64),
        (Stored::Decimal { precision, scale }, _) => {
            builder.push_decimal(decimal(value, precision, scale)?)
        }
        (Stored::Json { has_bare_doubles, .. }, _) => {
            let mut json = Json::parse(value)?;
            if has_bare_doubles {
                json.drop_zero_fractions();
            }
            builder.push_bytes(json.to_string().as_bytes())
        }
        (Stored::Timestamp { .. }, _) => {
            let micros = bytes.big(4)? as i64 * SECOND + fraction(bytes)?;
            builder.push_word(if micros == 0 { ZERO_TIMESTAMP } else { micros })
        }
        (Stored::DateTime { .. }, _) => {
            let whole = bytes.big(5)?.checked_sub(1 << 39)?;
            builder.push_word(datetime(whole, fraction(bytes)?)?)
        }
        (Stored::Time { .. }, _) => {
            // Clock and fraction together are one number, offset so that it sorts as unsigned.
            let signed = bytes.big(value.len())? as i64 - (1 << (8 * value.len() - 1));
            let magnitude = signed.unsigned_abs().to_be_bytes();
            let mut magnitude = Bytes(&magnitude[8 - value.len()..]);
            builder.push_word(signed.signum() * time(magnitude.big(3)?, fraction(magnitude)?)?)
        }
    }
}

/// The log drops the zeros at the end.
fn padded<const N: usize>(value: &[u8]) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    bytes.get_mut(..value.len())?.copy_from_slice(value);
    Some(bytes)
}

/// From hours, minutes and seconds in decimal digits.
fn old_clock(digits: u64) -> Option<i64> {
    let (minutes, seconds) = (digits / 100 % 100, digits % 100);
    time((digits / 10_000) << 12 | minutes.min(63) << 6 | seconds.min(63), 0)
}

/// Stands for a label that two values share. It is not UTF-8, which stops the job, as in a snapshot.
const AMBIGUOUS: &[u8] = &[0xFF];

/// Microseconds, from up to three bytes of two digits each.
fn fraction(mut bytes: Bytes) -> Option<i64> {
    let length = bytes.0.len();
    Some(bytes.big(length)? as i64 * [0, 10_000, 100, 1].get(length)?)
        .filter(|micros| *micros < SECOND)
}

fn date(year: u64, month: u64, day: u64) -> Option<i32> {
    (year <= 9999 && month <= 12).then(|| temporal::date(year as u16, month as u8, day as u8))
}

/// From hours, minutes and seconds in 10, 6 and 6 bits.
pub(super) fn time(clock: u64, micros: i64) -> Option<i64> {
    let (hours, minutes, seconds) = (clock >> 12, (clock >> 6 & 63) as u8, (clock & 63) as u8);
    (hours <= 838 && minutes < 60 && seconds < 60 && micros < SECOND)
        .then(|| temporal::clock(hours as u32, minutes, seconds, 0) + micros)
}

/// From year * 13 + month, day and clock in 17, 5 and 17 bits.
pub(super) fn datetime(whole: u64, micros: i64) -> Option<i64> {
    let months = whole >> 22;
    let clock = time(whole & 0x1_FFFF, micros).filter(|clock| *clock < temporal::DAY)?;
    Some(temporal::datetime(date(months / 13, months % 13, whole >> 17 & 31)?, clock))
}

/// The unscaled value. Its digits come in groups of nine, with the remainders at both ends.
/// The first bit is set for a positive number; a negative one is inverted.
pub(super) fn decimal(value: &[u8], precision: u8, scale: u8) -> Option<i256> {
    const POWERS: [u32; 10] =
        [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];
    let negative = value.first()? & 0x80 == 0;
    let (whole, scale) = (usize::from(precision.saturating_sub(scale)), usize::from(scale));
    let (nines, mut bytes) = (whole / 9 + scale / 9, Bytes(value));
    // Only one of them is used; most decimals fit the faster one.
    let (mut short, mut long) = (0_i64, i256::ZERO);
    for group in 0..nines + 2 {
        let digits = if group == 0 {
            whole % 9
        } else if group <= nines {
            9
        } else {
            scale % 9
        };
        if digits == 0 {
            continue;
        }
        let (bits, base) = (8 * GROUP_BYTES[digits], i64::from(POWERS[digits]));
        let sign = u64::from(bytes.0.len() == value.len()) << (bits - 1);
        let group = bytes.big(bits / 8)? ^ sign ^ if negative { (1 << bits) - 1 } else { 0 };
        let group = Some(group as i64).filter(|group| *group < base)?;
        match whole + scale {
            ..=18 => short = short * base + group,
            _ => long = long.wrapping_mul(base.into()).wrapping_add(group.into()),
        }
    }
    let unscaled = long.wrapping_add(short.into());
    Some(if negative { unscaled.wrapping_neg() } else { unscaled })
}
