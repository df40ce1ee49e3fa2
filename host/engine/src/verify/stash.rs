//! Keeps rows in a scratch file in the form in which they have come, until some are asked for by number.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;

use super::records::{Record, Role};
use crate::runtime::spill::{read_bytes, scratch_file_once};

const CHUNK_BYTES: usize = 1 << 20;

/// The file is a row of chunks, each with a [`Header`].
pub(super) struct Stash {
    folder: PathBuf,
    file: Option<File>,
    /// The records of the next chunk, and their number.
    chunk: Vec<u8>,
    records: u64,
    count: u64,
}

struct Header {
    rows: u64,
    bytes: u64,
    /// For a batch, its role and subject. Otherwise the chunk has records.
    batch: Option<(Role, usize)>,
}

pub(super) enum Stashed<'a> {
    Record(Record),
    /// With the indices of the rows that are asked for.
    Batch {
        role: Role,
        subject: usize,
        rows: RecordBatch,
        wanted: &'a [usize],
    },
}

impl Header {
    const BYTES: usize = 32;

    fn to_bytes(&self) -> Vec<u8> {
        let (role, subject) =
            self.batch.map_or((u64::MAX, 0), |(role, subject)| (role as u64, subject as u64));
        [self.rows, self.bytes, role, subject].map(u64::to_le_bytes).concat()
    }

    fn read(input: &mut impl Read) -> std::io::Result<Self> {
        let words: [u8; Self::BYTES] = read_bytes(input)?;
        let [rows, bytes, role, subject] =
            [0, 1, 2, 3].map(|index| u64::from_le_bytes(words.as_chunks().0[index]));
        Ok(Header {
            rows,
            bytes,
            batch: Role::ALL.get(role as usize).map(|role| (*role, subject as usize)),
        })
    }
}

impl Stash {
    pub(super) fn new(folder: &Path) -> Self {
        Stash { folder: folder.into(), file: None, chunk: Vec::new(), records: 0, count: 0 }
    }

    /// The number that the next row will get.
    pub(super) fn next_number(&self) -> u64 {
        self.count
    }

    pub(super) fn add_record(&mut self, record: &Record) -> Result<()> {
        record.write(&mut self.chunk);
        (self.records, self.count) = (self.records + 1, self.count + 1);
        if self.chunk.len() < CHUNK_BYTES { Ok(()) } else { self.end_records() }
    }

    pub(super) fn add_batch(
        &mut self,
        role: Role,
        subject: usize,
        rows: &RecordBatch,
    ) -> Result<()> {
        self.end_records()?;
        self.count += rows.num_rows() as u64;
        let file = scratch_file_once(&mut self.file, &self.folder)?;
        // The header is filled in afterwards, which spares the batch a copy.
        let (start, content) =
            (file.stream_position()?, file.seek(SeekFrom::Current(Header::BYTES as i64))?);
        let mut writer = StreamWriter::try_new_buffered(&mut *file, rows.schema_ref())?;
        writer.write(rows)?;
        writer.into_inner()?.flush()?;
        let (rows, bytes) = (rows.num_rows() as u64, file.stream_position()? - content);
        let header = Header { rows, bytes, batch: Some((role, subject)) };
        Ok(file.write_all_at(&header.to_bytes(), start)?)
    }

    fn end_records(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.records);
        if rows > 0 {
            let file = scratch_file_once(&mut self.file, &self.folder)?;
            file.write_all(
                &Header { rows, bytes: self.chunk.len() as u64, batch: None }.to_bytes(),
            )?;
            file.write_all(&self.chunk)?;
            self.chunk.clear();
        }
        Ok(())
    }

    /// Visits the rows with these numbers, which rise. Chunks that have none of them are not read.
    pub(super) fn visit(
        mut self,
        mut numbers: impl Iterator<Item = std::io::Result<u64>>,
        mut visit: impl FnMut(Stashed) -> Result<()>,
    ) -> Result<()> {
        self.end_records()?;
        let Some(file) = self.file else { return Ok(()) };
        let mut file = BufReader::new(file);
        file.rewind()?;
        let (mut first, mut next, mut wanted) = (0, numbers.next().transpose()?, Vec::new());
        while next.is_some() {
            let header = Header::read(&mut file)?;
            wanted.clear();
            while let Some(number) = next.filter(|number| *number < first + header.rows) {
                wanted.push((number - first) as usize);
                next = numbers.next().transpose()?;
            }
            first += header.rows;
            if wanted.is_empty() {
                file.seek_relative(header.bytes as i64)?;
                continue;
            }
            self.chunk.resize(header.bytes as usize, 0);
            file.read_exact(&mut self.chunk)?;
            let mut content = &self.chunk[..];
            if let Some((role, subject)) = header.batch {
                let rows = StreamReader::try_new(content, None)?
                    .next()
                    .context("a batch is missing")??;
                visit(Stashed::Batch { role, subject, rows, wanted: &wanted })?;
                continue;
            }
            for index in 0..header.rows as usize {
                let record = Record::read(&mut content)?.context("a row is missing")?;
                if wanted.binary_search(&index).is_ok() {
                    visit(Stashed::Record(record))?;
                }
            }
        }
        Ok(())
    }
}
