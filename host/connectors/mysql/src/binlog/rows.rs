//! Decodes row events straight into a table's column builders.

use millrace_model::{Operation, Schema};

use super::event_type::*;
use super::json::Json;
use super::table_map::{Layout, Stored};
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

/// Whether the source has left it to InnoDB to take the actions of foreign keys, which logs none.
pub(super) fn cascades(event: &[u8]) -> bool {
    const NO_FOREIGN_KEY_CHECKS: u8 = 0x02;
    const USE_SQL_FOREIGN_KEY: u8 = 0x10;
    event.get(6).is_some_and(|flags| flags & (NO_FOREIGN_KEY_CHECKS | USE_SQL_FOREIGN_KEY) == 0)
}

/// Where one table's rows go.
pub(super) struct Destination<'a> {
    pub(super) schema: &'a Schema,
    pub(super) builders: &'a mut [ColumnBuilder],
    /// Columns that get NULL in place of their values.
    pub(super) unused: &'a [usize],
}

/// What one image has of one column.
#[derive(Clone, Copy)]
enum Field<'a> {
    /// As under `binlog_row_image = MINIMAL`.
    Absent,
    Null,
    Value(&'a [u8]),
    /// The differences from the JSON document of the image before.
    Patch(&'a [u8]),
}

/// Appends the event's images to the builders. `note` gets each one's operation, and the columns that
/// it lacks. `layout` must match the schema. `None` if the event does not fit it.
pub(super) fn decode(
    kind: u8,
    event: &[u8],
    layout: &Layout,
    mut to: Destination,
    mut note: impl FnMut(Operation, &[usize]),
) -> Option<()> {
    let (operations, stored) = (operations(kind)?, &layout.columns[..]);
    let (mut bytes, present) = head(kind, event, operations.len(), stored.len())?;
    let count = |present: &&[u8]| (0..stored.len()).filter(|&column| bit(present, column)).count();
    let counts = Vec::from_iter(present.iter().map(count));
    let (mut before, mut after, mut missing) = (Vec::new(), Vec::new(), Vec::new());
    let unused =
        Vec::from_iter(to.unused.iter().copied().filter(|&column| Some(column) != layout.row_end));
    let mut push = |operation, image: &[Field], before: &[Field]| {
        missing.clear();
        to.push(image, before, stored, &mut missing).map(|()| note(operation, &missing))
    };
    let is_current =
        |image: &[Field]| layout.row_end.is_none_or(|column| has_no_end(image[column]));
    // A row that is given no column takes no bytes. Its event tells neither its key nor how many there are.
    counts.iter().find(|count| **count > 0)?;
    while !bytes.0.is_empty() {
        split(&mut bytes, stored, (present[0], counts[0]), false, &mut before)?;
        unused.iter().for_each(|&column| before[column] = Field::Null);
        if let &[operation] = operations {
            if is_current(&before) {
                push(operation, &before, &[])?;
            }
            continue;
        }
        split(
            &mut bytes,
            stored,
            (present[1], counts[1]),
            kind == PARTIAL_UPDATE_ROWS_EVENT,
            &mut after,
        )?;
        unused.iter().for_each(|&column| after[column] = Field::Null);
        // A versioned table deletes a row by giving it an end.
        match (is_current(&before), is_current(&after)) {
            (true, true) => {
                push(Operation::UpdateBefore, &before, &[])?;
                push(Operation::UpdateAfter, &after, &before)?;
            }
            (true, false) => push(Operation::Delete, &before, &[])?,
            (false, true) => push(Operation::Insert, &after, &before)?,
            (false, false) => {}
        }
    }
    Some(())
}

/// A current row ends at the last TIMESTAMP(6), in 2038 or 2106, or at the last transaction id.
fn has_no_end(row_end: Field) -> bool {
    match row_end {
        Field::Value([0x7F | 0xFF, 0xFF, 0xFF, 0xFF, 0x0F, 0x42, 0x3F]) => true,
        Field::Value(other) => other == [0xFF; 8],
        _ => true,
    }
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

/// Takes one image off `bytes`, with a field for each column.
#[inline(always)]
fn split<'a>(
    bytes: &mut Bytes<'a>,
    stored: &[Stored],
    (present, present_count): (&[u8], usize),
    may_have_patches: bool,
    image: &mut Vec<Field<'a>>,
) -> Option<()> {
    let is_json = |stored: &&Stored| matches!(stored, Stored::Json { .. });
    let patches = match may_have_patches && bytes.packed()? & 1 == 1 {
        true => bytes.take(stored.iter().filter(is_json).count().div_ceil(8))?,
        false => &[],
    };
    let nulls = bytes.take(present_count.div_ceil(8))?;
    let (mut json_columns, mut present_columns) = (0, 0);
    image.clear();
    for (column, stored) in stored.iter().enumerate() {
        let is_present = bit(present, column);
        image.push(match is_present && !bit(nulls, present_columns) {
            true if is_json(&stored) && bit(patches, json_columns) => {
                Field::Patch(values::take(bytes, *stored)?)
            }
            true => Field::Value(values::take(bytes, *stored)?),
            false if is_present => Field::Null,
            false => Field::Absent,
        });
        json_columns += usize::from(is_json(&stored));
        present_columns += usize::from(is_present);
    }
    Some(())
}

impl Destination<'_> {
    /// `before` is the other image of an update. The server's hidden columns have no builder.
    #[inline(always)]
    fn push(
        &mut self,
        image: &[Field],
        before: &[Field],
        stored: &[Stored],
        missing: &mut Vec<usize>,
    ) -> Option<()> {
        for (column, (builder, &field)) in self.builders.iter_mut().zip(image).enumerate() {
            match (field, before.get(column)) {
                (Field::Value(value), _) | (Field::Absent, Some(&Field::Value(value))) => {
                    values::push(
                        builder,
                        value,
                        stored[column],
                        &self.schema.columns[column].data_type,
                    )?
                }
                (Field::Null, _) | (Field::Absent, Some(Field::Null)) => builder.push_null(),
                (Field::Patch(differences), Some(Field::Value(document))) => {
                    let mut json = Json::parse(document)?;
                    json.patch(differences)?;
                    builder.push_bytes(json.to_string().as_bytes())?;
                }
                (Field::Absent | Field::Patch(_), _) => {
                    missing.push(column);
                    builder.push_null();
                }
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

    use super::super::event::Event;
    use super::super::{compressed, statement, table_map, written};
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
            (Stored::Json { width: 1, has_bare_doubles: true }, "json"),
            (Stored::Compressed { width: 1 }, "blob"),
            (Stored::Uuid, "uuid"),
            (Stored::Address { bytes: 16 }, "inet6"),
            (Stored::OldDateTime, "datetime"),
            (Stored::OldTime, "time"),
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
            let layout = Layout { columns: vec![stored], row_end: None };
            let to = Destination { schema: &schema, builders: &mut builders, unused: &[] };
            let _ = decode(kind, &event, &layout, to, |_, _| decoded += 1);
            let _ =
                table_map::head(&noise).map(|(.., rest)| table_map::layout(rest, &schema, false));
            let _ = table_map::layout(Bytes(&noise), &schema, false);
            let _ = statement::parse(&Event::of(QUERY_EVENT, &noise).unwrap(), false);
            let _ = compressed::event(&Event::of(random.random_range(165..=171), &noise).unwrap());
            let words = [
                "UPDATE", "DELETE", "INSERT", "LOAD", "FROM", "SET", "USING", "t", ".", ",", "(",
                ")", "=",
            ];
            let sql =
                Vec::from_iter(noise.iter().map(|byte| words[usize::from(*byte) % words.len()]))
                    .join(" ");
            written::written_tables(
                &crate::ddl::tokens::tokens(&sql, Default::default(), false),
                "d",
            );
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
