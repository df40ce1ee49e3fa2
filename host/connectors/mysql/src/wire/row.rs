//! The rows of the binary protocol.

use crate::bytes::{Bytes, bit};

/// One value, which borrows from its packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cell<'a> {
    Null,
    Int(i64),
    UInt(u64),
    Float(f32),
    Double(f64),
    Bytes(&'a [u8]),
    /// Year, month and day; then hour, minute, second and microsecond.
    Date((u16, u8, u8), (u8, u8, u8, u32)),
    /// Whether it is negative, and days; then as in a date.
    Time((bool, u32), (u8, u8, u8, u32)),
}

/// How a column's values are sent.
#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    /// With its number of bytes.
    Signed(u8),
    Unsigned(u8),
    Float,
    Double,
    Date,
    Time,
    Bytes,
}

impl Form {
    /// From the column's definition packet.
    pub(super) fn read(definition: &[u8]) -> Option<Form> {
        const UNSIGNED: u8 = 0x20;
        let mut definition = Bytes(definition);
        // The catalog, the database, and two names each of the table and the column.
        (0..6).try_for_each(|_| definition.packed_prefixed().map(drop))?;
        let &[_, _, _, _, _, _, kind, flags, ..] = definition.packed_prefixed()? else {
            return None;
        };
        let integer = if flags & UNSIGNED == 0 { Form::Signed } else { Form::Unsigned };
        Some(match kind {
            1 => integer(1),
            2 | 13 => integer(2),
            3 | 9 => integer(4),
            8 => integer(8),
            4 => Form::Float,
            5 => Form::Double,
            7 | 10 | 12 => Form::Date,
            11 => Form::Time,
            _ => Form::Bytes,
        })
    }

    #[inline(always)]
    fn take<'a>(self, rest: &mut Bytes<'a>) -> Option<Cell<'a>> {
        Some(match self {
            Form::Signed(1) => Cell::Int(i8::from_le_bytes(rest.fixed()?).into()),
            Form::Signed(2) => Cell::Int(i16::from_le_bytes(rest.fixed()?).into()),
            Form::Signed(4) => Cell::Int(i32::from_le_bytes(rest.fixed()?).into()),
            Form::Signed(_) => Cell::Int(i64::from_le_bytes(rest.fixed()?)),
            Form::Unsigned(1) => Cell::UInt(u8::from_le_bytes(rest.fixed()?).into()),
            Form::Unsigned(2) => Cell::UInt(u16::from_le_bytes(rest.fixed()?).into()),
            Form::Unsigned(4) => Cell::UInt(u32::from_le_bytes(rest.fixed()?).into()),
            Form::Unsigned(_) => Cell::UInt(u64::from_le_bytes(rest.fixed()?)),
            Form::Float => Cell::Float(f32::from_le_bytes(rest.fixed()?)),
            Form::Double => Cell::Double(f64::from_le_bytes(rest.fixed()?)),
            Form::Bytes => Cell::Bytes(rest.packed_prefixed()?),
            // Parts that are zero are left off the end.
            Form::Date => match *rest.packed_prefixed()? {
                [] => Cell::Date((0, 0, 0), (0, 0, 0, 0)),
                [low, high, month, day, ref time @ ..] => {
                    Cell::Date((u16::from_le_bytes([low, high]), month, day), clock(time)?)
                }
                _ => return None,
            },
            Form::Time => match *rest.packed_prefixed()? {
                [] => Cell::Time((false, 0), (0, 0, 0, 0)),
                [sign, a, b, c, d, ref time @ ..] => {
                    Cell::Time((sign == 1, u32::from_le_bytes([a, b, c, d])), clock(time)?)
                }
                _ => return None,
            },
        })
    }
}

pub(crate) struct Rows<'a> {
    pub(super) forms: &'a [Form],
    pub(super) payloads: Vec<&'a [u8]>,
}

/// A row of which some columns have been read.
struct Cursor<'a> {
    /// After the first byte and two unused bits, a bit for each column says whether it is NULL.
    nulls: &'a [u8],
    rest: Bytes<'a>,
}

impl<'a> Rows<'a> {
    /// Hands each column's values to `take`, with the next of `takers`. Fails with the index of a column
    /// that is malformed, or that `take` refuses.
    #[inline(always)]
    pub(crate) fn read<T>(
        &self,
        takers: impl ExactSizeIterator<Item = T>,
        mut take: impl FnMut(&mut T, Cell<'a>) -> Option<()>,
    ) -> Result<(), usize> {
        let mut cursors = Vec::with_capacity(self.payloads.len());
        for payload in &self.payloads {
            let split = payload.split_at_checked(1 + (self.forms.len() + 2).div_ceil(8));
            let (nulls, rest) =
                split.filter(|_| takers.len() == self.forms.len()).ok_or(0_usize)?;
            cursors.push(Cursor { nulls, rest: Bytes(rest) });
        }
        for (index, (&form, mut taker)) in self.forms.iter().zip(takers).enumerate() {
            // With a constant form, each loop is compiled without the choice among the others.
            macro_rules! read_column {
                ($form:expr) => {
                    for Cursor { nulls, rest } in &mut cursors {
                        let taken = match bit(nulls, 8 + 2 + index) {
                            true => take(&mut taker, Cell::Null),
                            false => take(&mut taker, $form.take(rest).ok_or(index)?),
                        };
                        taken.ok_or(index)?;
                    }
                };
            }
            match form {
                Form::Bytes => read_column!(Form::Bytes),
                Form::Date => read_column!(Form::Date),
                Form::Signed(bytes) => read_column!(Form::Signed(bytes)),
                Form::Unsigned(bytes) => read_column!(Form::Unsigned(bytes)),
                other => read_column!(other),
            }
        }
        let is_whole = cursors.iter().all(|cursor| cursor.rest.0.is_empty());
        if is_whole { Ok(()) } else { Err(self.forms.len().saturating_sub(1)) }
    }
}

#[inline(always)]
fn clock(bytes: &[u8]) -> Option<(u8, u8, u8, u32)> {
    match *bytes {
        [] => Some((0, 0, 0, 0)),
        [hour, minute, second] => Some((hour, minute, second, 0)),
        [hour, minute, second, a, b, c, d] => {
            Some((hour, minute, second, u32::from_le_bytes([a, b, c, d])))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use millrace_model::LogicalType;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::columns::ColumnBuilder;

    #[test]
    fn fuzz_rows() {
        let mut random = SmallRng::seed_from_u64(7);
        let columns = [
            (Form::Signed(2), LogicalType::Int { bits: 8, signed: true }),
            (Form::Unsigned(8), LogicalType::Year),
            (Form::Date, LogicalType::Date),
            (Form::Date, LogicalType::Timestamp { precision: 6 }),
            (Form::Time, LogicalType::Time { precision: 6 }),
            (Form::Bytes, LogicalType::Decimal { precision: 9, scale: 2 }),
            (Form::Bytes, LogicalType::Json),
        ];
        let (rounds, mut accepted) =
            (std::env::var("FUZZ_ROUNDS").map_or(50_000, |text| text.parse().unwrap()), 0);
        for _ in 0..rounds {
            let (form, data_type) = &columns[random.random_range(0..columns.len())];
            let mut payload = Vec::from_iter(
                (0..random.random_range(0..16))
                    .map(|_| random.random::<u8>() >> random.random_range(0..8)),
            );
            let length = payload.len();
            if length > 2 && random.random() {
                payload[2] = length as u8 - 3;
            }
            Form::read(&payload);
            let mut builder = ColumnBuilder::new(data_type, 0, 0);
            let row = Rows { forms: &[*form], payloads: vec![&payload] };
            if row.read([&mut builder].into_iter(), |builder, cell| builder.push(cell)).is_ok() {
                accepted += builder.finish().map_or(0, |array| array.len());
            }
        }
        assert!(accepted > rounds / 100 && accepted < rounds / 2, "{accepted}");
    }
}
