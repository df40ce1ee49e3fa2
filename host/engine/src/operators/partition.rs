//! Chooses each row's writer from its table and key, so that one key always meets one writer.

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use millrace_model::{Cells, LogicalType, Placement};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Neighbouring integer keys stay together in blocks of this many bits. Writers that alternate
/// row by row would fight over every B-tree page, and each batch would have to be copied apart.
const BLOCK_BITS: u32 = 14;

pub(crate) struct Partitioner {
    /// Differs between tables, so that small ones spread over the writers.
    seed: u64,
    columns: Vec<(usize, LogicalType)>,
}

impl Partitioner {
    /// With `equal_keys`, rows may have keys that differ in bytes and are equal to the sink.
    pub(crate) fn new(placement: &Placement, equal_keys: bool) -> Self {
        let schema = &placement.table.schema;
        let parts = schema.key_columns().into_iter().enumerate();
        let hashed = parts.filter(|&(part, _)| {
            !(placement.single_writer || equal_keys && schema.key_part_folds(part))
        });
        Partitioner {
            seed: xxh3_64_with_seed(placement.name.as_bytes(), 0),
            columns: hashed
                .map(|(_, index)| (index, schema.columns[index].data_type.clone()))
                .collect(),
        }
    }

    pub(crate) fn split(
        &self,
        rows: &RecordBatch,

        writers: usize,
    ) -> Result<Vec<(usize, RecordBatch)>> {
        if writers == 1 || self.columns.is_empty() {
            return Ok(vec![(self.seed as usize % writers, rows.clone())]);
        }
        let mut hashes = vec![self.seed; rows.num_rows()];
        let mut text = Vec::new();
        for (index, data_type) in &self.columns {
            let cells = Cells::new(rows.column(*index), data_type);
            for (row, hash) in hashes.iter_mut().enumerate() {
                let value = cells.get(row);
                *hash = if let Some(integer) = value.integer() {
                    // Dense keys take the writers in turn; the mixed part spreads sparse ones.
                    let block = (integer >> BLOCK_BITS) as u64;
                    hash.wrapping_add(block)
                        .wrapping_add((block >> 6).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32)
                } else {
                    text.clear();
                    value.write_text(&mut text);
                    xxh3_64_with_seed(&text, *hash)
                };
            }
        }
        let chosen: Vec<u32> = hashes.iter().map(|&hash| hash as u32 % writers as u32).collect();
        scatter(rows, &chosen, writers)
    }
}

/// Splits rows among `count` places by each row's choice, keeping their order.
pub(crate) fn scatter(
    rows: &RecordBatch,
    chosen: &[u32],
    count: usize,
) -> Result<Vec<(usize, RecordBatch)>> {
    const MOST_SLICES: usize = 3;
    let runs = || chosen.chunk_by(u32::eq);
    if runs().nth(MOST_SLICES).is_none() {
        let mut start = 0;
        let slices = runs().map(|run| {
            start += run.len();
            (run[0] as usize, rows.slice(start - run.len(), run.len()))
        });
        return Ok(slices.collect());
    }
    let mut indices = vec![Vec::new(); count];
    for (row, &place) in chosen.iter().enumerate() {
        indices[place as usize].push(row as u32);
    }
    let parts = indices.into_iter().enumerate().filter(|(_, indices)| !indices.is_empty());
    parts
        .map(|(place, indices)| Ok((place, take_record_batch(rows, &UInt32Array::from(indices))?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Arc;

    use arrow_array::cast::AsArray;
    use arrow_array::types::Int64Type;
    use arrow_array::{ArrayRef, Int64Array};

    use super::*;

    fn writers_of(keys: &[i64], batch_rows: usize) -> HashMap<i64, usize> {
        let partitioner = Partitioner {
            seed: 0,
            columns: vec![(0, LogicalType::Int { bits: 64, signed: true })],
        };
        let mut writers = HashMap::new();
        for keys in keys.chunks(batch_rows) {
            let keys: ArrayRef = Arc::new(Int64Array::from(keys.to_vec()));
            for (writer, rows) in
                partitioner.split(&RecordBatch::try_from_iter([("id", keys)]).unwrap(), 4).unwrap()
            {
                writers.extend(
                    rows.column(0)
                        .as_primitive::<Int64Type>()
                        .values()
                        .iter()
                        .map(|key| (*key, writer)),
                );
            }
        }
        writers
    }

    #[test]
    fn keys_spread_evenly_and_keep_their_writer_in_any_batch() {
        for step in [7, 1 << 14, 1 << 22, -(1 << 40)] {
            let keys: Vec<i64> = (0..40_000).map(|n| n * step).collect();
            let writers = writers_of(&keys, 8192);
            assert_eq!(writers.len(), keys.len());
            assert_eq!(writers, writers_of(&keys, 33));
            for writer in 0..4 {
                let share = writers.values().filter(|chosen| **chosen == writer).count();
                assert!(
                    (8000..12_000).contains(&share),
                    "step {step}: {share} keys on writer {writer}"
                );
            }
        }
    }
}
