//! Lays a commit's layers over a table: adds their files, and deletes the rows that they replace.
//!
//! Each file has a *level*: 0 if the table has it already, and otherwise its layer's number from 1. Each
//! key has a *reach*, and deletes its rows in the files whose level is below that. Files are read
//! once, however many layers there are. With many keys, both sides are spooled in parts by their hash.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::UInt64Type;
use arrow_array::{ArrayRef, RecordBatch, UInt64Array};
use iceberg::spec::NestedFieldRef;
use millrace_columnar::{Spool, Spooled, rows_by_key};

use crate::contents::{Contents, Member};
use crate::keys::{self, ByHash, Span};
use crate::layers::Layer;
use crate::rows::Reader;

/// Up to this many keys are looked up in memory, at about 36 bytes each.
const MOST_KEYS: usize = 400_000;

/// Each key's reach, by its hash.
type Reaches = HashMap<u128, u64, ByHash>;

/// Hashes, each with two numbers, in 256 parts.
struct Parts {
    spool: Spool<u8>,
    count: usize,
}

impl Parts {
    fn new() -> Self {
        Parts { spool: Spool::new(std::env::temp_dir()), count: 0 }
    }

    /// Each hash gets `label`, and its place in `hashes` counted from `first`.
    fn add(&mut self, hashes: &[u128], label: u64, first: u64) -> Result<()> {
        let column = |value: &dyn Fn(u128, u64) -> u64| -> ArrayRef {
            let values = hashes.iter().zip(first..).map(|(hash, place)| value(*hash, place));
            Arc::new(UInt64Array::from_iter_values(values))
        };
        let rows = RecordBatch::try_from_iter([
            ("high", column(&|hash, _| (hash >> 64) as u64)),
            ("low", column(&|hash, _| hash as u64)),
            ("label", column(&|_, _| label)),
            ("place", column(&|_, place| place)),
        ])?;
        self.count += hashes.len();
        // A map's own hasher takes the low bits.
        self.spool.add(rows, rows_by_key(hashes.iter().map(|hash| (hash >> 120) as u8)))
    }
}

/// Calls `visit` with each hash of one part, its label and its place.
fn read_part(
    parts: &mut Spooled<u8>,
    part: u8,
    mut visit: impl FnMut(u128, u64, u64),
) -> Result<()> {
    for rows in parts.take(&part)? {
        let rows = rows?;
        let [high, low, labels, places] =
            [0, 1, 2, 3].map(|index| rows.column(index).as_primitive::<UInt64Type>().values());
        for row in 0..rows.num_rows() {
            visit(u128::from(high[row]) << 64 | u128::from(low[row]), labels[row], places[row]);
        }
    }
    Ok(())
}

fn add_reaches(reaches: &mut Reaches, keys: &mut Spooled<u8>, part: u8) -> Result<()> {
    read_part(keys, part, |hash, reach, _| {
        reaches.entry(hash).and_modify(|known| *known = reach.max(*known)).or_insert(reach);
    })
}

impl Contents<'_> {
    /// All of the layers have the same key.
    pub(crate) async fn overlay(&mut self, layers: &[Arc<Layer>]) -> Result<()> {
        let mut levels = vec![0; self.files.len()];
        for (level, layer) in (1..).zip(layers) {
            self.files.extend(layer.files.iter().cloned());
            levels.resize(self.files.len(), level);
        }
        let key = layers.first().map_or(&[][..], |layer| &layer.key);
        if key.is_empty() {
            return Ok(());
        }
        let (mut keys, searched) = self.replacing_keys(layers, key, &levels).await?;
        let (is_few, mut keys) = (keys.count <= MOST_KEYS, keys.spool.drain());
        let (mut reaches, mut rows) = (Reaches::default(), Parts::new());
        for part in keys.keys().into_iter().filter(|_| is_few) {
            add_reaches(&mut reaches, &mut keys, part)?;
        }
        let judge = |files: &mut [Member], reaches: &Reaches, hash, index: usize, position| {
            if reaches.get(&hash).is_some_and(|reach| levels[index] < *reach) {
                files[index].has_lost_rows |= files[index].deleted.insert(position);
            }
        };
        for index in (0..self.files.len()).filter(|index| searched[*index]) {
            let mut reader =
                Reader::open(&self.table.storage, self.files[index].data(), key).await?;
            while let (start, Some(batch)) = (reader.position, reader.next().await?) {
                let hashes = keys::hashes(batch.columns());
                match is_few {
                    true => (start..).zip(hashes).for_each(|(position, hash)| {
                        judge(&mut self.files, &reaches, hash, index, position)
                    }),
                    false => rows.add(&hashes, index as u64, start)?,
                }
            }
        }
        let mut rows = rows.spool.drain();
        for part in rows.keys() {
            reaches.clear();
            add_reaches(&mut reaches, &mut keys, part)?;
            read_part(&mut rows, part, |hash, index, position| {
                judge(&mut self.files, &reaches, hash, index as usize, position)
            })?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// The keys that may replace a row, each labelled with its reach; and for each file, whether it may
    /// have such a row.
    async fn replacing_keys(
        &self,
        layers: &[Arc<Layer>],
        key: &[NestedFieldRef],
        levels: &[u64],
    ) -> Result<(Parts, Vec<bool>)> {
        let spans =
            Vec::from_iter(self.files.iter().map(|file| Span::of_file(file.data(), key[0].id)));
        let (mut keys, mut searched) = (Parts::new(), vec![false; spans.len()]);
        let mut meets_a_file = |span: Option<&Span>, reach: u64| {
            let below = (0..spans.len()).take_while(|index| levels[*index] < reach);
            let met = below.filter(|index| Span::may_meet(span, spans[*index].as_ref()));
            met.map(|index| searched[index] = true).count() > 0
        };
        for (level, layer) in (1..).zip(layers) {
            if let Some(doomed) = &layer.doomed {
                if meets_a_file(doomed.span.as_ref(), level) {
                    doomed
                        .hashes()?
                        .chunks(8192)
                        .try_for_each(|hashes| keys.add(hashes, level, 0))?;
                }
                continue;
            }
            // The rows of one copy have different keys, so they replace only rows from before it.
            for file in &layer.files {
                if meets_a_file(Span::of_file(file.data(), key[0].id).as_ref(), 1) {
                    let mut reader = Reader::open(&self.table.storage, file.data(), key).await?;
                    while let Some(rows) = reader.next().await? {
                        keys.add(&keys::hashes(rows.columns()), 1, 0)?;
                    }
                }
            }
        }
        Ok((keys, searched))
    }
}
