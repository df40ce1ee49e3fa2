//! A table's changes as messages in Debezium's or Canal's JSON, each with a key. Does no I/O.

mod pairing;
mod value;

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use bytes::Bytes;
use millrace_model::{
    AnyKey, Cells, Diagnostic, JobFacts, Key, Options, Table, Unstorable, Value, ZeroDates,
    extremes,
};
use serde_json::json;

pub use self::pairing::{Message, Pairing};
use self::value::Form;

const FORMAT: Key<Envelope> = Key::choice(
    "value.format",
    &[("debezium-json", Envelope::Debezium), ("canal-json", Envelope::Canal)],
)
.or("debezium-json");
const WITH_SCHEMA: [Key<bool>; 2] = [
    Key::flag("debezium-json.include-schema.enabled").or("false"),
    Key::flag("sink.debezium-json.include-schema.enabled").or("false"),
];
const CSV_KEYS: Key<bool> = Key::choice("key.format", &[("json", false), ("csv", true)]).or("json");

#[derive(Clone, Copy, PartialEq)]
enum Envelope {
    Debezium,
    DebeziumWithSchema,
    Canal,
}

#[derive(Clone)]
pub struct Format {
    envelope: Envelope,
    /// See [`JobFacts::database`].
    database: Option<Arc<str>>,
    has_csv_keys: bool,
    zero_dates: ZeroDates,
}

impl Format {
    /// The key that chooses between Debezium and Canal.
    pub const NAME_KEY: &dyn AnyKey = &FORMAT;
    pub const KEYS: &[&dyn AnyKey] =
        &[&FORMAT, &CSV_KEYS, &ZeroDates::KEY, &WITH_SCHEMA[0], &WITH_SCHEMA[1]];

    pub fn read(options: &Options, job: &JobFacts) -> Result<Self, Diagnostic> {
        let mut format = FORMAT.read(options)?;
        for key in WITH_SCHEMA {
            match (key.read(options)?, format) {
                (true, Envelope::Canal) => {
                    return Err(options.required(key.name)?.invalid("false for `canal-json`"));
                }
                (true, _) => format = Envelope::DebeziumWithSchema,
                _ => {}
            }
        }
        if let Some(idle) =
            options.get("zero-dates").filter(|_| format != Envelope::DebeziumWithSchema)
        {
            return Err(idle.invalid("left out without a schema, where every date is text"));
        }
        Ok(Format {
            envelope: format,
            database: job.database.as_deref().map(Arc::from),
            has_csv_keys: CSV_KEYS.read(options)?,
            zero_dates: ZeroDates::KEY.read(options)?,
        })
    }

    pub fn name(&self) -> &'static str {
        match self.envelope {
            Envelope::Debezium => "debezium-json",
            Envelope::DebeziumWithSchema => "debezium-json with its schema",
            Envelope::Canal => "canal-json",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Read,
    Insert,
    Update,
    Delete,
    Truncate,
}

/// A row as its key and as a JSON object.
#[derive(Clone)]
pub struct Image {
    pub key: Bytes,
    pub row: Bytes,
    /// Its place in its batch.
    pub index: usize,
}

pub struct Encoder {
    pub table: Table,
    format: Format,
    /// Each with its name and a colon.
    columns: Vec<(Vec<u8>, Form)>,
    key: Vec<usize>,
    /// What all its keys start with, and all its values; and what follows the operation.
    key_head: Vec<u8>,
    head: String,
    middle: String,
}

fn write_csv(out: &mut Vec<u8>, text: &[u8]) {
    if !text.iter().any(|byte| b",\"\r\n".contains(byte)) {
        return out.extend_from_slice(text);
    }
    out.extend(
        [b"\"", &Vec::from_iter(text.split(|byte| *byte == b'"')).join(&b"\"\""[..])[..], b"\""]
            .concat(),
    );
}

impl Encoder {
    pub fn new(table: &Table, format: &Format) -> Self {
        let (id, has_schema) = (&table.id, format.envelope == Envelope::DebeziumWithSchema);
        let (mut columns, mut fields) = (Vec::new(), Vec::new());
        for column in &table.schema.columns {
            let (form, mut field) = value::debezium_form(column, format.zero_dates);
            (field["optional"], field["field"]) = (true.into(), column.name.as_str().into());
            columns.push((
                format!("{}:", json!(column.name)).into(),
                if has_schema { form } else { value::plain_form(&column.data_type) },
            ));
            fields.push(field);
        }
        let mut key_head = Vec::new();
        match format.has_csv_keys {
            true => write_csv(&mut key_head, id.to_string().as_bytes()),
            false => key_head.extend(format!(r#"{{"TableId":{}"#, json!(id.to_string())).bytes()),
        }
        let (database, name) = (json!(id.database), json!(id.table));
        let middle = match format.envelope {
            Envelope::Canal => format!(
                r#"","database":{database},"table":{name},"pkNames":{}"#,
                json!(table.schema.key_names())
            ),
            _ if let Some(whole) = format.database.as_deref() => {
                format!(r#"","source":{{"db":{},"schema":{database},"table":{name}"#, json!(whole))
            }
            _ => format!(r#"","source":{{"db":{database},"table":{name}"#),
        };
        let head = if has_schema {
            format!(
                r#"{{"schema":{},"payload":"#,
                envelope(table, &fields, format.database.is_some())
            )
        } else {
            String::new()
        };
        Encoder {
            table: table.clone(),
            format: format.clone(),
            columns,
            key: table.schema.key_columns(),
            key_head,
            head,
            middle,
        }
    }

    /// About what a message has beside its key and its rows.
    pub fn envelope_bytes(&self) -> usize {
        self.head.len() + self.middle.len()
    }

    /// With how many values became NULL. None has more than `most_bytes`.
    pub fn images(
        &self,
        rows: &RecordBatch,
        most_bytes: usize,
    ) -> Result<(Vec<Image>, u64), Unstorable> {
        let (cells, mut altered) = (Cells::of(rows, &self.table.schema), 0);
        let mut out = Vec::with_capacity(self.estimate_bytes(rows));
        let mut spans: Vec<[Range<usize>; 2]> = Vec::with_capacity(rows.num_rows());
        for row in 0..rows.num_rows() {
            let start = out.len();
            out.push(b'{');
            for (index, ((name, form), cells)) in self.columns.iter().zip(&cells).enumerate() {
                out.extend_from_slice(name);
                let cell = cells.get(row);
                if value::write(&mut out, cell, *form).is_none() {
                    let is_date = matches!(cell, Value::Date(_) | Value::DateTime { .. });
                    if !is_date
                        || self.format.zero_dates != ZeroDates::Null
                        || self.key.contains(&index)
                    {
                        let help = if is_date {
                            "set `zero-dates: text` on the sink, or outside keys `zero-dates: null`"
                        } else {
                            extremes::ADVICE_FOR_FLOATS
                        };
                        return Err(Unstorable::new(index, row, "this format cannot store", help));
                    }
                    out.extend_from_slice(b"null");
                    altered += 1;
                }
                out.push(b',');
            }
            out.pop();
            out.push(b'}');
            let middle = out.len();
            self.write_key(&mut out, &cells, row);
            if out.len() - start > most_bytes {
                let help = "set `properties.max.request.size` higher, and `max.message.bytes` of a topic that exists".into();
                return Err(Unstorable {
                    column: None,
                    row: Some(row),
                    reason: "is too large for a message".into(),
                    help,
                });
            }
            spans.push([start..middle, middle..out.len()]);
        }
        let out = Bytes::from(out);
        Ok((
            spans
                .into_iter()
                .enumerate()
                .map(|(index, [row, key])| Image {
                    key: out.slice(key),
                    row: out.slice(row),
                    index,
                })
                .collect(),
            altered,
        ))
    }

    /// Enough for the images of most batches, whose buffer then need not be copied as it grows.
    fn estimate_bytes(&self, rows: &RecordBatch) -> usize {
        let names: usize = self.columns.iter().map(|(name, _)| name.len() + 16).sum();
        let values =
            rows.columns().iter().filter_map(|array| array.to_data().get_slice_memory_size().ok());
        rows.num_rows() * (names + self.key_head.len()) + values.sum::<usize>()
    }

    /// As Flink CDC's keys: the table's name, and then the key's columns.
    fn write_key(&self, out: &mut Vec<u8>, cells: &[Cells], row: usize) {
        out.extend_from_slice(&self.key_head);
        for &index in &self.key {
            let (cell, form) = (
                cells[index].get(row),
                value::plain_form(&self.table.schema.columns[index].data_type),
            );
            out.push(b',');
            match cell {
                _ if !self.format.has_csv_keys => out.extend_from_slice(&self.columns[index].0),
                Value::Text(text) => {
                    write_csv(out, text.as_bytes());
                    continue;
                }
                _ => {}
            }
            // The row's own value has been written, so this one can be.
            let _ = value::write(out, cell, form);
        }
        out.extend((!self.format.has_csv_keys).then_some(b'}'));
    }

    /// `position` is where the change's transaction starts, and `now` is in milliseconds.
    pub fn write_value(
        &self,
        out: &mut Vec<u8>,
        verb: Verb,
        [before, after]: [Option<&[u8]>; 2],
        position: &str,
        now: u64,
    ) {
        let mut put = |parts: &[&[u8]]| parts.iter().for_each(|part| out.extend_from_slice(part));
        if self.format.envelope == Envelope::Canal {
            let (old, data) = if after.is_some() { (before, after) } else { (None, before) };
            for (name, row) in [(&br#"{"old":"#[..], old), (br#","data":"#, data)] {
                put(&[name]);
                match row {
                    Some(row) => put(&[b"[", row, b"]"]),
                    None => put(&[b"null"]),
                }
            }
            let verb = ["INSERT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"][verb as usize];
            return put(&[br#","type":""#, verb.as_bytes(), self.middle.as_bytes(), b"}"]);
        }
        let [before, after] = [before, after].map(|row| row.unwrap_or(b"null"));
        let verb = &b"rcudt"[verb as usize..][..1];
        put(&[
            self.head.as_bytes(),
            br#"{"before":"#,
            before,
            br#","after":"#,
            after,
            br#","op":""#,
            verb,
            self.middle.as_bytes(),
        ]);
        if let Some((file, offset)) = position.rsplit_once(':') {
            out.extend_from_slice(br#","file":"#);
            value::write_string(out, file);
            out.extend_from_slice(br#","pos":"#);
            out.extend_from_slice(offset.as_bytes());
        } else if let Some(lsn) = lsn_of(position) {
            out.extend_from_slice(br#","lsn":"#);
            out.extend_from_slice(itoa::Buffer::new().format(lsn).as_bytes());
        }
        out.extend_from_slice(br#"},"ts_ms":"#);
        out.extend_from_slice(itoa::Buffer::new().format(now).as_bytes());
        out.extend_from_slice(if self.head.is_empty() { b"}" } else { b"}}" });
    }
}

/// PostgreSQL's `16/B374D848` as the number that Debezium writes.
fn lsn_of(position: &str) -> Option<u64> {
    let (high, low) = position.split_once('/')?;
    Some(u64::from_str_radix(high, 16).ok()? << 32 | u64::from_str_radix(low, 16).ok()?)
}

/// The schema of a table's messages, for Kafka Connect's JSON converter.
fn envelope(table: &Table, fields: &[serde_json::Value], has_schemas: bool) -> serde_json::Value {
    let field = |name: &str, kind: &str| json!({ "type": kind, "optional": true, "field": name });
    let record = |name: &str, kind: String, fields: &[serde_json::Value]| json!({ "type": "struct", "fields": fields, "optional": true, "name": kind, "field": name });
    let (connector, source) = match has_schemas {
        true => (
            "postgresql",
            [("db", "string"), ("schema", "string"), ("table", "string"), ("lsn", "int64")],
        ),
        false => {
            ("mysql", [("db", "string"), ("table", "string"), ("file", "string"), ("pos", "int64")])
        }
    };
    let source = source.map(|(name, kind)| field(name, kind));
    let parts = [
        record("before", format!("{}.Value", table.id), fields),
        record("after", format!("{}.Value", table.id), fields),
        field("op", "string"),
        record("source", format!("io.debezium.connector.{connector}.Source"), &source),
        field("ts_ms", "int64"),
    ];
    json!({ "type": "struct", "fields": parts, "optional": false, "name": format!("{}.Envelope", table.id) })
}
