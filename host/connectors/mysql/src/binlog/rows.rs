//! Decodes row events straight into a table's column builders.

use millrace_model::{Operation, Schema};

use super::event_type::*;
use super::json::Json;
use super::table_map::Stored;
use super::values;
use crate::bytes::{Bytes, bit};
use crate::columns::ColumnBuilder;

/// The operation of each image of one row, if `kind` is a row event.
pub(super) fn operations(kind: u8) -> Option<&'static [Operation]> {
    match kind {
        WRITE_ROWS_EVENT_V1 | WRITE_ROWS_EVENT => Some(&[Operation::Insert]),
        UPDATE_ROWS_EVENT_V1 | UPDATE_ROWS_EVENT | PARTIAL_UPDATE_ROWS_EVENT => {
            Some(&[Operation::UpdateBefore, Operation::UpdateAfter])
        }
        DELETE_ROWS_EVENT_V1 | DELETE_ROWS_EVENT => Some(&[Operation::Delete]),
        _ => None,
    }
}

/// Appends the event's images to `builders`. `note` gets each one's operation, and the columns that
/// it lacks, as under `binlog_row_image = MINIMAL`. `stored` must match `schema`. `None` if the
/// event is malformed.
pub(super) fn decode(
    kind: u8,
    event: &[u8],
    stored: &[Stored],
    schema: &Schema,
    builders: &mut [ColumnBuilder],
    mut note: impl FnMut(Operation, &[usize]),
) -> Option<()> {
    let operations = operations(kind)?;
    let (mut bytes, present) = head(kind, event, operations.len(), stored.len())?;
    let count = |present: &&[u8]| (0..stored.len()).filter(|&column| bit(present, column)).count();
    let counts = Vec::from_iter(present.iter().map(count));
    // A row without any column takes no bytes, and the event would never end.
    counts.iter().find(|count| **count > 0)?;
    let json_before = vec![None; stored.len()];
    let mut image = Image { stored, schema, builders, json_before, missing: Vec::new() };
    while !bytes.0.is_empty() {
        for ((&operation, present), &count) in operations.iter().zip(&present).zip(&counts) {
            let may_be_partial =
                kind == PARTIAL_UPDATE_ROWS_EVENT && operation == Operation::UpdateAfter;
            image.decode(&mut bytes, (present, count), may_be_partial)?;
            note(operation, &image.missing);
        }
    }
    Some(())
}

/// The rows, and for each image of a row the columns that it has.
fn head(kind: u8, event: &[u8], images: usize, columns: usize) -> Option<(Bytes<'_>, Vec<&[u8]>)> {
    let mut bytes = Bytes(event.get(8..)?);
    if kind >= WRITE_ROWS_EVENT {
        let extra = bytes.little(2)?.checked_sub(2)?;
        bytes.take(extra as usize)?;
    }
    bytes.packed().filter(|count| *count == columns && columns > 0)?;
    let present = (0..images).map(|_| bytes.take(columns.div_ceil(8))).collect::<Option<_>>()?;
    Some((bytes, present))
}

struct Image<'a> {
    stored: &'a [Stored],
    schema: &'a Schema,
    builders: &'a mut [ColumnBuilder],
    /// Each JSON column's value in the image before this one.
    json_before: Vec<Option<&'a [u8]>>,
    /// The columns that the last image lacks.
    missing: Vec<usize>,
}

impl<'a> Image<'a> {
    fn decode(
        &mut self,
        bytes: &mut Bytes<'a>,
        (present, present_count): (&[u8], usize),
        may_be_partial: bool,
    ) -> Option<()> {
        let is_json = |stored: &&Stored| matches!(stored, Stored::Json { .. });
        let partial = match may_be_partial && bytes.packed()? & 1 == 1 {
            true => bytes.take(self.stored.iter().filter(is_json).count().div_ceil(8))?,
            false => &[],
        };
        let nulls = bytes.take(present_count.div_ceil(8))?;
        let (mut json_columns, mut present_columns) = (0, 0);
        self.missing.clear();
        for (column, &stored) in self.stored.iter().enumerate() {
            json_columns += usize::from(is_json(&&stored));
            let is_present = bit(present, column);
            let has_value = is_present && !bit(nulls, present_columns);
            present_columns += usize::from(is_present);
            let mut value = if has_value { Some(values::take(bytes, stored)?) } else { None };
            // The server's hidden columns come last, and have no builder.
            let Some(builder) = self.builders.get_mut(column) else { continue };
            if !is_present {
                self.missing.push(column);
            }
            if is_json(&&stored) {
                let before = std::mem::replace(&mut self.json_before[column], value);
                if let Some(differences) = value.take_if(|_| bit(partial, json_columns - 1)) {
                    if let Some(before) = before {
                        let mut json = Json::parse(before)?;
                        json.patch(differences)?;
                        builder.push_bytes(json.to_string().as_bytes())?;
                        continue;
                    }
                    // The image before lacks the document that the differences apply to.
                    self.missing.push(column);
                }
            }
            match value {
                Some(value) => {
                    values::push(builder, value, stored, &self.schema.columns[column].data_type)?
                }
                None => builder.push_null(),
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_model::{Column, Encoding};
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::super::{statement, table_map};
    use super::*;
    use crate::column_type;

    /// Random bytes must never panic a decoder. `just fuzz` runs this for longer.
    #[test]
    fn fuzz() {
        let rounds = std::env::var("FUZZ_ROUNDS").map_or(30_000, |rounds| rounds.parse().unwrap());
        let types = [
            (Stored::Integer { bytes: 3 }, "mediumint"),
            (Stored::Decimal { precision: 65, scale: 30 }, "decimal(65,30)"),
            (Stored::Decimal { precision: 3, scale: 1 }, "decimal(3,1)"),
            (Stored::Date, "date"),
            (Stored::DateTime { precision: 3 }, "datetime(3)"),
            (Stored::Timestamp { precision: 6 }, "timestamp(6)"),
            (Stored::Time { precision: 1 }, "time(1)"),
            (Stored::Enum { bytes: 1 }, "enum('a','')"),
            (Stored::Set { bytes: 8 }, "set('a','b')"),
            (Stored::Prefixed { width: 1 }, "binary(4)"),
            (Stored::Json { width: 1 }, "json"),
        ];
        let (mut random, mut decoded) = (SmallRng::seed_from_u64(3), 0);
        for _ in 0..rounds {
            // Small bytes make lengths and offsets that are in range.
            let (length, most) =
                (random.random_range(0..48), [3, 16, 255][random.random_range(0..3)]);
            let noise: Vec<u8> = (0..length).map(|_| random.random_range(0..=most)).collect();
            let (stored, spelling) = types[random.random_range(0..types.len())];
            let data_type = column_type::parse(spelling, Some(Encoding::utf8()), None).unwrap();
            let mut builders = [ColumnBuilder::new(&data_type, 0, 0)];
            let schema =
                Schema { columns: vec![Column::new("c", data_type, true)], ..Schema::default() };
            let event = [&[0; 8][..], &[2, 0, 1, 1, 1], &noise].concat();
            let kind = [WRITE_ROWS_EVENT, UPDATE_ROWS_EVENT, PARTIAL_UPDATE_ROWS_EVENT]
                [random.random_range(0..3)];
            let _ = decode(kind, &event, &[stored], &schema, &mut builders, |_, _| decoded += 1);
            let _ = table_map::head(&noise).map(|(.., rest)| table_map::columns(rest, &schema));
            let _ = table_map::columns(Bytes(&noise), &schema);
            let _ = statement::parse(&noise, 0, false);
            if let Some(mut json) = Json::parse(&noise) {
                let path = ["$", "$[0]", "$[last-1][1]", "$.a", "$.\"\\u00e9\"[9]"]
                    [random.random_range(0..5)];
                let _ = json.patch(
                    &[&[random.random_range(0..4), path.len() as u8], path.as_bytes(), &noise]
                        .concat(),
                );
                assert!(
                    serde_json::from_str::<serde_json::Value>(&json.to_string()).is_ok(),
                    "{noise:?}"
                );
            }
        }
        assert!(decoded > rounds / 2, "the noise hardly reaches the values");
    }
}
