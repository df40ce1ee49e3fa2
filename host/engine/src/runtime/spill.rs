//! Scratch files: many lists of records, each of which can be read back on its own, or a queue of rows.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const BLOCK_BYTES: usize = 4096;
pub(crate) const PAGE_ROWS: usize = 2048;
pub(crate) const PAGE_BYTES: usize = 4 << 20;

/// The context for an error with any scratch file in `folder`.
pub(crate) fn scratch_error(folder: &Path) -> String {
    format!("cannot keep scratch data in {} (`--state` moves it)", folder.display())
}

/// The file has no name, and so vanishes with the process.
pub(crate) fn scratch_file(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)
}

/// The scratch file in `slot`, which is made at the first call.
pub(crate) fn scratch_file_once<'a>(
    slot: &'a mut Option<File>,
    folder: &Path,
) -> io::Result<&'a mut File> {
    Ok(match slot {
        Some(file) => file,
        none => none.insert(scratch_file(folder)?),
    })
}

/// A few records need no file.
pub(crate) struct Spill {
    folder: PathBuf,
    file: Option<File>,
    length: u64,
    lists: BTreeMap<usize, List>,
}

/// On disk a list is a chain of blocks. Each ends with the place of the one before it, so that
/// memory does not grow with the file.
#[derive(Default)]
struct List {
    unwritten: Vec<u8>,
    /// The offset and length of the newest block; no length if there is none.
    newest: [u64; 2],
}

impl Spill {
    pub(crate) fn new(folder: &Path) -> Self {
        Spill { folder: folder.into(), file: None, length: 0, lists: BTreeMap::new() }
    }

    pub(crate) fn append(&mut self, list: usize, record: &[&[u8]]) -> io::Result<()> {
        let list = self.lists.entry(list).or_default();
        record.iter().for_each(|part| list.unwritten.extend_from_slice(part));
        if list.unwritten.len() >= BLOCK_BYTES {
            let file = scratch_file_once(&mut self.file, &self.folder)?;
            list.unwritten.extend(list.newest.iter().flat_map(|number| number.to_le_bytes()));
            file.write_all(&list.unwritten)?;
            list.newest = [self.length, list.unwritten.len() as u64];
            self.length += list.unwritten.len() as u64;
            list.unwritten.clear();
        }
        Ok(())
    }

    /// The numbers of the lists that have records.
    pub(crate) fn numbers(&self) -> impl Iterator<Item = usize> {
        self.lists.keys().copied()
    }

    /// One list's records, in no particular order.
    pub(crate) fn read(&self, list: usize) -> io::Result<Vec<u8>> {
        self.blocks(list).collect::<io::Result<Vec<_>>>().map(|blocks| blocks.concat())
    }

    /// As [`Spill::read`], a few whole records at a time.
    pub(crate) fn blocks(&self, list: usize) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let list = self.lists.get(&list);
        let mut newest = list.map_or([0; 2], |list| list.newest);
        let written = std::iter::from_fn(move || {
            let ([offset, length], file) = (std::mem::take(&mut newest), self.file.as_ref()?);
            let mut block = Some(vec![0; length as usize]).filter(|block| !block.is_empty())?;
            Some(file.read_exact_at(&mut block, offset).map(|()| {
                let link = block.split_off(block.len() - size_of_val(&newest));
                newest = [0, 1].map(|index| u64::from_le_bytes(link.as_chunks().0[index]));
                block
            }))
        });
        list.map(|list| Ok(list.unwritten.clone())).into_iter().chain(written)
    }

    pub(crate) fn into_lists(self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        Vec::from_iter(self.numbers()).into_iter().map(move |list| self.read(list))
    }
}

/// A value's text, or `None` for NULL.
pub(crate) type Cell = Option<Vec<u8>>;

pub(crate) fn write_cell(out: &mut Vec<u8>, cell: Option<&[u8]>) {
    out.extend(cell.map_or(u32::MAX, |text| text.len() as u32).to_le_bytes());
    out.extend_from_slice(cell.unwrap_or_default());
}

pub(crate) fn join_cells<'a>(cells: impl IntoIterator<Item = &'a Cell>) -> Vec<u8> {
    let mut joined = Vec::new();
    cells.into_iter().for_each(|cell| write_cell(&mut joined, cell.as_deref()));
    joined
}

pub(crate) fn read_cell(input: &mut impl Read) -> io::Result<Cell> {
    match u32::from_le_bytes(read_bytes(input)?) {
        u32::MAX => Ok(None),
        length => {
            let mut text = vec![0; length as usize];
            input.read_exact(&mut text).map(|()| Some(text))
        }
    }
}

/// Rows that are all written first, and then read in the same order. A few need no file.
pub(crate) struct RowQueue {
    folder: PathBuf,
    file: Option<File>,
    unwritten: Vec<u8>,
    count: u64,
}

pub(crate) struct QueuedRows {
    input: Box<dyn Read + Send + Sync>,
    left: u64,
    width: usize,
}

impl RowQueue {
    pub(crate) fn new(folder: &Path) -> Self {
        RowQueue { folder: folder.into(), file: None, unwritten: Vec::new(), count: 0 }
    }

    /// `cells` are those of one row, as [`write_cell`] has put them together.
    pub(crate) fn push(&mut self, cells: &[u8]) -> io::Result<()> {
        self.unwritten.extend_from_slice(cells);
        self.count += 1;
        if self.unwritten.len() < PAGE_BYTES {
            return Ok(());
        }
        let file = scratch_file_once(&mut self.file, &self.folder)?;
        file.write_all(&self.unwritten).map(|()| self.unwritten.clear())
    }

    /// Each row has `width` cells.
    pub(crate) fn finish(self, width: usize) -> io::Result<QueuedRows> {
        let rest = io::Cursor::new(self.unwritten);
        let input: Box<dyn Read + Send + Sync> = match self.file {
            Some(mut file) => Box::new(file.rewind().map(|()| BufReader::new(file))?.chain(rest)),
            None => Box::new(rest),
        };
        Ok(QueuedRows { input, left: self.count, width })
    }
}

impl QueuedRows {
    /// The next few rows. None at the end.
    pub(crate) fn take(&mut self) -> io::Result<Vec<Vec<Cell>>> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while self.left > 0 && rows.len() < PAGE_ROWS && bytes < PAGE_BYTES {
            let cells: Vec<Cell> =
                (0..self.width).map(|_| read_cell(&mut self.input)).collect::<io::Result<_>>()?;
            bytes += cells.iter().flatten().map(Vec::len).sum::<usize>();
            rows.push(cells);
            self.left -= 1;
        }
        Ok(rows)
    }
}

pub(crate) fn read_bytes<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}
