//! Bytes that wait for their turn: a few in memory, and the rest in a file without a name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use millrace_model::Diagnostic;

const MOST_IN_MEMORY: usize = 1 << 20;

pub struct Spool {
    folder: Arc<Path>,
    file: Option<File>,
    /// How many bytes are in the file. `tail` follows them.
    written: u64,
    tail: Vec<u8>,
}

pub struct SpoolReader {
    spool: Spool,
    offset: u64,
}

impl Spool {
    pub fn new(folder: Arc<Path>) -> Self {
        Spool { folder, file: None, written: 0, tail: Vec::new() }
    }

    /// Leaves an empty one in its place.
    pub fn take(&mut self) -> Spool {
        std::mem::replace(self, Spool::new(self.folder.clone()))
    }

    pub fn length(&self) -> u64 {
        self.written + self.tail.len() as u64
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Diagnostic> {
        self.tail.extend_from_slice(bytes);
        if self.tail.len() < MOST_IN_MEMORY {
            return Ok(());
        }
        self.write_tail().map_err(|error| {
            let folder = self.folder.display();
            Diagnostic::new(format!("cannot keep a large transaction in {folder}: {error}"))
                .help("make room there, or move that folder with `--state`")
                .retryable()
        })
    }

    fn write_tail(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                fs::create_dir_all(&self.folder)?;
                none.insert(tempfile::tempfile_in(&self.folder)?)
            }
        };
        file.write_all_at(&self.tail, self.written)?;
        self.written += self.tail.len() as u64;
        self.tail.clear();
        Ok(())
    }

    pub fn truncate(&mut self, length: u64) {
        self.written = self.written.min(length);
        self.tail.truncate((length - self.written) as usize);
    }

    /// Fills as much of `buffer` as there is from `offset` on, and says how much that was.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let in_file = self.written.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if let Some(file) = &self.file {
            file.read_exact_at(&mut buffer[..in_file], offset)?;
        }
        let mut tail =
            self.tail.get(offset.saturating_sub(self.written) as usize..).unwrap_or_default();
        Ok(in_file + tail.read(&mut buffer[in_file..])?)
    }

    pub fn into_reader(self) -> SpoolReader {
        SpoolReader { spool: self, offset: 0 }
    }
}

impl Read for SpoolReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.spool.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
