//! Many lists of records in one scratch file, each of which can be read back on its own.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

const BLOCK_BYTES: usize = 4096;

/// The context for an error with any scratch file in `folder`.
pub(crate) fn scratch_error(folder: &Path) -> String {
    format!("cannot keep scratch data in {} (`--state` moves it)", folder.display())
}

pub(crate) struct Spill {
    file: File,
    length: u64,
    lists: Vec<List>,
}

/// On disk a list is a chain of blocks. Each ends with the place of the one before it, so that
/// memory does not grow with the file.
#[derive(Clone, Default)]
struct List {
    unwritten: Vec<u8>,
    /// The offset and length of the newest block; no length if there is none.
    newest: [u64; 2],
}

impl Spill {
    /// The file has no name, and so vanishes with the process.
    pub(crate) fn new(folder: &Path, lists: usize) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Ok(Spill {
            file: tempfile::tempfile_in(folder)?,
            length: 0,
            lists: vec![List::default(); lists],
        })
    }

    pub(crate) fn append(&mut self, list: usize, record: &[&[u8]]) -> io::Result<()> {
        let list = &mut self.lists[list];
        record.iter().for_each(|part| list.unwritten.extend_from_slice(part));
        if list.unwritten.len() >= BLOCK_BYTES {
            list.unwritten.extend(list.newest.iter().flat_map(|number| number.to_le_bytes()));
            self.file.write_all(&list.unwritten)?;
            list.newest = [self.length, list.unwritten.len() as u64];
            self.length += list.unwritten.len() as u64;
            list.unwritten.clear();
        }
        Ok(())
    }

    /// Each list's records, in no particular order.
    pub(crate) fn into_lists(self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let Spill { mut file, lists, .. } = self;
        lists.into_iter().map(move |List { unwritten: mut records, mut newest }| {
            while let [offset, length @ 1..=u64::MAX] = newest {
                let start = records.len();
                records.resize(start + length as usize, 0);
                file.seek(SeekFrom::Start(offset))?;
                file.read_exact(&mut records[start..])?;
                let link = records.split_off(records.len() - size_of_val(&newest));
                newest = [0, 1].map(|index| u64::from_le_bytes(link.as_chunks().0[index]));
            }
            Ok(records)
        })
    }
}
