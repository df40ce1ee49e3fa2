//! Brings together the rows that have one key, in bounded memory. The rest waits in a scratch file.

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_select::interleave::interleave_record_batch;

/// What may wait in memory.
const HELD_BYTES: usize = 12 << 20;
/// A spool that has written this much is full, so that a large table needs no scratch file as large.
const STORED_BYTES: u64 = 4 << 30;

/// The offset and the length of a block in the file; no length for none.
type Place = [u64; 2];

pub struct Spool<K> {
    folder: PathBuf,
    lists: HashMap<K, List>,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    /// It has no name, and so vanishes with the process.
    file: Option<Arc<File>>,
    stored_bytes: u64,
}

/// One key's rows. On disk they are a chain of blocks, each of which follows the place of the one
/// before it, so that memory does not grow with the file.
#[derive(Default)]
struct List {
    newest: Place,
    /// The indices of held batches, each with the key's rows in it.
    held: Vec<(usize, Vec<u32>)>,
}

impl List {
    fn take_held(&mut self, batches: &[RecordBatch]) -> Result<Option<RecordBatch>> {
        let held = std::mem::take(&mut self.held);
        let used = Vec::from_iter(held.iter().map(|(batch, _)| &batches[*batch]));
        let places = held
            .iter()
            .enumerate()
            .flat_map(|(batch, (_, rows))| rows.iter().map(move |row| (batch, *row as usize)));
        let places = Vec::from_iter(places);
        Ok((!places.is_empty()).then(|| interleave_record_batch(&used, &places)).transpose()?)
    }
}

/// The numbers of the rows that have each key, in the order in which the keys first come.
pub fn rows_by_key<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Vec<(K, Vec<u32>)> {
    let mut groups = HashMap::<K, Vec<u32>>::new();
    (0..).zip(keys).for_each(|(row, key)| groups.entry(key).or_default().push(row));
    let mut groups = Vec::from_iter(groups);
    groups.sort_unstable_by_key(|(_, rows)| rows[0]);
    groups
}

impl<K: Hash + Eq> Spool<K> {
    /// Its scratch file will be in `folder`.
    pub fn new(folder: PathBuf) -> Self {
        let (lists, held) = Default::default();
        Spool { folder, lists, held, held_bytes: 0, file: None, stored_bytes: 0 }
    }

    pub fn contains(&self, key: &K) -> bool {
        self.lists.contains_key(key)
    }

    pub fn is_full(&self) -> bool {
        self.stored_bytes >= STORED_BYTES
    }

    /// `groups` name rows of `batch`. All the rows of one key must have the same columns.
    pub fn add(&mut self, batch: RecordBatch, groups: Vec<(K, Vec<u32>)>) -> Result<()> {
        if groups.is_empty() {
            return Ok(());
        }
        for (key, rows) in groups {
            self.held_bytes += size_of_val(&rows) + size_of::<u32>() * rows.capacity();
            self.lists.entry(key).or_default().held.push((self.held.len(), rows));
        }
        self.held_bytes += batch.get_array_memory_size();
        self.held.push(batch);
        if self.held_bytes < HELD_BYTES {
            return Ok(());
        }
        self.store()
            .with_context(|| format!("cannot keep scratch data in {}", self.folder.display()))
    }

    fn store(&mut self) -> Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile_in(&self.folder)?.into()),
        };
        let mut output = BufWriter::with_capacity(256 << 10, &**file);
        for list in self.lists.values_mut() {
            let Some(rows) = list.take_held(&self.held)? else { continue };
            let link = list.newest.map(u64::to_le_bytes).concat();
            let mut block = StreamWriter::try_new(link, &rows.schema())?;
            block.write(&rows)?;
            let block = block.into_inner()?;
            output.write_all(&block)?;
            list.newest = [self.stored_bytes, block.len() as u64];
            self.stored_bytes += block.len() as u64;
        }
        (self.held, self.held_bytes) = Default::default();
        Ok(output.flush()?)
    }

    /// Leaves the spool empty.
    pub fn drain(&mut self) -> Spooled<K> {
        let Spool { lists, held, file, .. } =
            std::mem::replace(self, Spool::new(self.folder.clone()));
        Spooled { lists, held, file }
    }
}

/// What a spool has been given.
pub struct Spooled<K> {
    lists: HashMap<K, List>,
    held: Vec<RecordBatch>,
    file: Option<Arc<File>>,
}

impl<K: Hash + Eq + Clone> Spooled<K> {
    /// In no particular order.
    pub fn keys(&self) -> Vec<K> {
        self.lists.keys().cloned().collect()
    }

    /// One key's rows, in the order in which they came.
    pub fn take(&mut self, key: &K) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<K>> {
        let (mut list, mut blocks) = (self.lists.remove(key).unwrap_or_default(), Vec::new());
        while let ([offset, length @ 1..=u64::MAX], Some(file)) = (list.newest, &self.file) {
            let mut link = [[0; 8]; 2];
            file.read_exact_at(link.as_flattened_mut(), offset)?;
            let link_bytes = size_of::<Place>() as u64;
            blocks.push((file.clone(), offset + link_bytes, length - link_bytes));
            list.newest = link.map(u64::from_le_bytes);
        }
        let stored = blocks.into_iter().rev().map(|(file, offset, length)| {
            let mut block = vec![0; length as usize];
            file.read_exact_at(&mut block, offset)?;
            Ok(StreamReader::try_new(&block[..], None)?
                .next()
                .context("a scratch file is damaged")??)
        });
        Ok(stored.chain(list.take_held(&self.held)?.map(Ok)))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::cast::AsArray;
    use arrow_array::types::UInt64Type;
    use arrow_array::{ArrayRef, UInt64Array};

    use super::*;

    #[test]
    fn each_key_gets_its_rows_in_order_from_disk_and_memory() {
        let mut spool = Spool::new(std::env::temp_dir());
        for start in (0..3000).step_by(500) {
            let numbers: ArrayRef = Arc::new(UInt64Array::from_iter_values(start..start + 500));
            let groups = rows_by_key((start..start + 500).map(|number| number % 7));
            spool.add(RecordBatch::try_from_iter([("n", numbers)]).unwrap(), groups).unwrap();
            if start % 1000 == 0 {
                spool.store().unwrap();
            }
        }
        let mut spooled = spool.drain();
        assert_eq!(spooled.keys().len(), 7);
        for key in 0..7 {
            let numbers = spooled.take(&key).unwrap().flat_map(|rows| {
                rows.unwrap().column(0).as_primitive::<UInt64Type>().values().to_vec()
            });
            assert!(numbers.eq((key..3000).step_by(7)));
        }
    }
}
