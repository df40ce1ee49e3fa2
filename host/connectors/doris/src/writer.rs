//! One job's writing: rows gathered by key, and loaded in batches.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    Cells, ChangeBatch, KeyedWriter, Placement, Position, Session, StoredCheckpoint, TableId,
    Unstorable, Value, Writer, Written,
};

use crate::kind::Kind;
use crate::layout::Stored;
use crate::run::Run;
use crate::stream_load::Batch;
use crate::{Cluster, QUOTE, checkpoint};

/// How many keys one query looks for.
const KEYS_A_QUERY: usize = 200;

#[derive(Clone)]
pub(crate) struct DorisSession(Arc<Run>);

impl DorisSession {
    pub(crate) async fn open(cluster: Arc<Cluster>, job: Option<&str>) -> Result<Self> {
        Ok(DorisSession(Run::begin(cluster, job).await?.into()))
    }

    fn new_writer(&self) -> Box<dyn Writer> {
        Box::new(DorisWriter { run: self.0.clone(), tables: HashMap::new(), bytes: 0, rows: 0 })
    }
}

#[async_trait]
impl Session for DorisSession {
    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism).map(|_| self.new_writer()).collect())
    }

    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(self.new_writer())
    }

    fn note_position(&mut self, position: &Position) {
        self.0.note_position(position);
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let Some(job) = self.0.job.as_ref().filter(|_| !entries.is_empty()) else { return Ok(()) };
        self.0.load(vec![checkpoint::batch(&self.0.cluster, job, entries, self.0.label())]).await
    }

    async fn check_lease(&mut self) -> Result<()> {
        self.0.check_lease().await
    }
}

/// The texts of a key's columns.
type Key = Vec<Option<String>>;

/// A row's key, and its JSON object.
type Encoded = (Key, Vec<u8>);

/// One table's rows since the last flush.
struct Gathered {
    stored: Stored,
    /// As JSON objects, each with whether it deletes.
    rows: Vec<(Vec<u8>, bool)>,
    /// The servers promise no order within a load, so a key is there once.
    places: HashMap<Key, usize>,
}

impl Gathered {
    fn put(&mut self, key: Key, json: Vec<u8>, deletes: bool) {
        let end = self.rows.len();
        let place = if key.is_empty() { end } else { *self.places.entry(key).or_insert(end) };
        match self.rows.get_mut(place) {
            Some(earlier) => *earlier = (json, deletes),
            None => self.rows.push((json, deletes)),
        }
    }
}

struct DorisWriter {
    run: Arc<Run>,
    tables: HashMap<TableId, Gathered>,
    bytes: usize,
    rows: usize,
}

/// With how many values became NULL. A delete needs only its key to be right.
fn encode(
    cluster: &Cluster,
    stored: &Stored,
    placement: &Placement,
    rows: &RecordBatch,
    deletes: bool,
) -> Result<(Vec<Encoded>, u64)> {
    let (schema, mut encoded, mut altered) = (&placement.table.schema, Vec::new(), 0);
    let cells = Cells::of(rows, schema);
    let fields = Vec::from_iter(stored.columns.iter().map(|field| {
        (field, serde_json::json!(field.name).to_string(), schema.position(&field.name))
    }));
    for row in 0..rows.num_rows() {
        let (mut key, mut json) = (Key::new(), b"{".to_vec());
        for (field, name, index) in &fields {
            let value = index.map_or(Value::Null, |index| cells[index].get(row));
            let text = match cluster.layout.cell(value, field) {
                Ok(text) => text,
                Err(_) if deletes && !field.is_key => None,
                Err((reason, help)) => {
                    return Err(Unstorable::new(index.unwrap_or(0), row, reason, help).into());
                }
            };
            altered += u64::from(text.is_none() && value != Value::Null);
            json.extend(name.bytes().chain([b':']));
            match (&text, field.kind) {
                // As a JSON number, a decimal or a large integer would pass through a double.
                (Some(text), Kind::Boolean | Kind::Int(..=32)) => json.extend(text.bytes()),
                _ => serde_json::to_writer(&mut json, &text)?,
            }
            json.push(b',');
            key.extend(field.is_key.then_some(text));
        }
        cluster.layout.check_key(stored, &key).map_err(|(reason, help)| Unstorable {
            column: None,
            row: Some(row),
            reason,
            help: help.into(),
        })?;
        match key.is_empty() {
            true => drop(json.pop()),
            false => json.extend(
                format!(r#""{}":{}"#, cluster.settings.dialect.sign(), u8::from(deletes)).bytes(),
            ),
        }
        json.push(b'}');
        encoded.push((key, json));
    }
    Ok((encoded, altered))
}

impl DorisWriter {
    async fn gathered(&mut self, id: &TableId) -> Result<&mut Gathered> {
        if !self.tables.contains_key(id) {
            let stored = self.run.cluster.frontend.describe(id).await?;
            self.tables
                .insert(id.clone(), Gathered { stored, rows: Vec::new(), places: HashMap::new() });
        }
        self.tables.get_mut(id).context("the table is not open")
    }

    async fn add(
        &mut self,
        placement: &Placement,
        rows: &RecordBatch,
        deletes: bool,
    ) -> Result<Written> {
        let (cluster, id) = (self.run.cluster.clone(), &placement.table.id);
        let (encoded, altered_values) =
            encode(&cluster, &self.gathered(id).await?.stored, placement, rows, deletes)?;
        for (key, json) in encoded {
            ensure!(!key.is_empty() || !deletes, "a row without a key cannot be deleted");
            (self.bytes, self.rows) = (self.bytes + json.len(), self.rows + 1);
            self.gathered(id).await?.put(key, json, deletes);
            if self.bytes >= cluster.settings.batch_bytes
                || self.rows >= cluster.settings.batch_rows
            {
                self.flush().await?;
            }
        }
        Ok(Written::altered(altered_values))
    }
}

#[async_trait]
impl Writer for DorisWriter {
    async fn write(&mut self, placement: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let rows = &batch.rows;
        self.add(placement, rows, false).await
    }

    async fn flush(&mut self) -> Result<()> {
        (self.bytes, self.rows) = (0, 0);
        let mut batches = Vec::new();
        for (table, Gathered { stored, rows, places }) in std::mem::take(&mut self.tables) {
            let (mut body, count) = (Vec::new(), rows.len());
            for (json, _) in rows {
                body.push(if body.is_empty() { b'[' } else { b',' });
                body.extend(json);
            }
            body.push(b']');
            batches.extend((count > 0).then(|| Batch {
                table,
                label: self.run.label(),
                body: body.into(),
                rows: count,
                columns: stored.columns.into_iter().map(|field| field.name).collect(),
                has_signs: !places.is_empty(),
            }));
        }
        self.run.load(batches).await
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        Some(self)
    }
}

#[async_trait]
impl KeyedWriter for DorisWriter {
    /// A load does not say which of them the table had, so all are counted.
    async fn delete(&mut self, placement: &Placement, rows: &RecordBatch) -> Result<u64> {
        self.add(placement, rows, true).await.map(|_| rows.num_rows() as u64)
    }

    async fn has_any(&mut self, placement: &Placement, rows: &RecordBatch) -> Result<bool> {
        let cluster = self.run.cluster.clone();
        let (gathered, mut conditions) = (self.gathered(&placement.table.id).await?, Vec::new());
        for (key, _) in encode(&cluster, &gathered.stored, placement, rows, true)?.0 {
            match gathered.places.get(&key).map(|&place| gathered.rows[place].1) {
                Some(false) => return Ok(true),
                Some(true) => {}
                None => {
                    let fields = gathered.stored.columns.iter().filter(|field| field.is_key);
                    conditions.push(format!(
                        "({})",
                        Vec::from_iter(
                            fields.zip(&key).map(|(field, text)| field.equals(text.as_deref()))
                        )
                        .join(" AND ")
                    ));
                }
            }
        }
        for some in conditions.chunks(KEYS_A_QUERY) {
            let query = format!(
                "SELECT 1 FROM {} WHERE {} LIMIT 1",
                QUOTE.table(&placement.table.id),
                some.join(" OR ")
            );
            if !cluster.frontend.query(&query).await?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
