//! Removes a dead letter once a later change or copy has brought its row, or has deleted it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Cells, Table, TableId};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::dead_letters::{DeadLetters, Letter, letter_value};

/// Rewriting the file may take one part in this many of the job's time.
const REWRITE_SHARE: u32 = 20;

/// The source keys of the rows that have letters, by sink.
#[derive(Default)]
pub(crate) struct RejectedKeys(Mutex<BTreeMap<String, SinkKeys>>);

#[derive(Default)]
struct SinkKeys {
    tables: HashMap<TableId, TableKeys>,
    has_arrivals: bool,
    next_rewrite: Option<Instant>,
}

struct TableKeys {
    key_names: Vec<String>,
    /// By the key's digest: whether the row has arrived since its last letter.
    has_arrived: HashMap<u128, bool>,
}

fn digest(key: impl Iterator<Item = Value>) -> u128 {
    xxh3_128(Value::from_iter(key).to_string().as_bytes())
}

fn digest_of(letter: &Letter, key_names: &[String]) -> u128 {
    digest(key_names.iter().map(|name| letter.values.get(name).cloned().unwrap_or_default()))
}

impl RejectedKeys {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, SinkKeys>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes up the letters that earlier runs have left for a sink.
    pub(crate) fn load<'a>(
        &self,
        letters: &DeadLetters,
        sink: &str,
        table_of: impl Fn(&TableId) -> Option<&'a Table>,
    ) -> Result<()> {
        if letters.length() == 0 {
            return Ok(());
        }
        letters.read(|_, letter| {
            if let Some(mut letter) = letter.filter(|letter| letter.sink == sink)
                && let Some(table) = table_of(&letter.source)
            {
                letter.key_names = table.schema.key_names();
                self.note_letter(&letter);
            }
            Ok(())
        })
    }

    /// Rows without a key cannot be told from their equals, so only a retry removes their letters.
    pub(super) fn note_letter(&self, letter: &Letter) {
        if letter.key_names.is_empty() {
            return;
        }
        let mut sinks = self.lock();
        let tables = &mut sinks.entry(letter.sink.clone()).or_default().tables;
        let new = || TableKeys { key_names: letter.key_names.clone(), has_arrived: HashMap::new() };
        let keys = tables.entry(letter.source.clone()).or_insert_with(new);
        if keys.key_names != letter.key_names {
            *keys = new();
        }
        keys.has_arrived.insert(digest_of(letter, &letter.key_names), false);
    }

    /// Notes what a sink has made of some of a table's rows, which are in the order of their changes.
    pub(crate) fn note_rows(
        &self,
        sink: &str,
        table: &Table,
        rows: &RecordBatch,
        is_rejected: impl Fn(usize) -> bool,
    ) {
        let mut sinks = self.lock();
        let Some(SinkKeys { tables, has_arrivals, .. }) = sinks.get_mut(sink) else { return };
        let keys = tables.get_mut(&table.id);
        let Some(keys) = keys.filter(|keys| keys.key_names == table.schema.key_names()) else {
            return;
        };
        let (cells, key) = (Cells::of(rows, &table.schema), table.schema.key_columns());
        for row in 0..rows.num_rows() {
            let values = key
                .iter()
                .map(|&part| letter_value(&table.schema.columns[part], cells[part].get(row)));
            if let Some(has_arrived) = keys.has_arrived.get_mut(&digest(values)) {
                *has_arrived = !is_rejected(row);
                *has_arrivals |= *has_arrived;
            }
        }
    }

    /// Comes after a commit of the sink. Unless that `is_last`, a long file may wait for a later one.
    pub(crate) fn settle(&self, letters: &DeadLetters, sink: &str, is_last: bool) -> Result<()> {
        let (mut sinks, started) = (self.lock(), Instant::now());
        let is_due = |keys: &&mut SinkKeys| {
            keys.has_arrivals && (is_last || keys.next_rewrite.is_none_or(|time| time <= started))
        };
        let Some(keys) = sinks.get_mut(sink).filter(is_due) else { return Ok(()) };
        letters.settle(letters.length(), |letter| {
            let table = keys.tables.get(&letter.source).filter(|_| letter.sink == sink);
            table.is_some_and(|table| {
                table.has_arrived.get(&digest_of(letter, &table.key_names)) == Some(&true)
            })
        })?;
        keys.tables.retain(|_, table| {
            table.has_arrived.retain(|_, has_arrived| !*has_arrived);
            !table.has_arrived.is_empty()
        });
        keys.has_arrivals = false;
        keys.next_rewrite = Some(started + started.elapsed() * REWRITE_SHARE);
        Ok(())
    }
}
