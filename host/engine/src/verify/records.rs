//! Rows as texts in scratch files.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::Operation;
use xxhash_rust::xxh3::xxh3_64;

use crate::runtime::spill::{
    Cell, Spill, read_bytes, read_cell, scratch_error, scratch_file, write_cell,
};

/// One is in memory at a time, so a terabyte of rows takes 250 MB.
pub(super) const PARTS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// A source gives this row.
    Expected,
    /// The target has it.
    Actual,
    /// The log has changed it meanwhile.
    Touched,
    /// It is right, and is written only if its table's files are written anew.
    Right,
}

impl Role {
    pub(super) const ALL: [Role; 4] = [Role::Expected, Role::Actual, Role::Touched, Role::Right];
}

/// A row in its target's columns.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) role: Role,
    pub(super) subject: usize,
    pub(super) cells: Vec<Cell>,
    /// For a row of a change log: its operation and sequence number.
    pub(super) change: Option<(Operation, u64)>,
    /// In a retry: the source row as a dead letter's JSON, in case the sink refuses it again.
    pub(super) letter: Option<Vec<u8>>,
}

impl Record {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend([
            self.role as u8,
            self.change.map_or(u8::MAX, |(operation, _)| operation as u8),
        ]);
        out.extend(self.change.iter().flat_map(|(_, sequence)| sequence.to_le_bytes()));
        out.extend(
            [self.subject, self.cells.len()]
                .map(|number| (number as u32).to_le_bytes())
                .as_flattened(),
        );
        self.cells.iter().chain([&self.letter]).for_each(|cell| write_cell(out, cell.as_deref()));
    }

    /// `None` at the end.
    pub(super) fn read(input: &mut impl Read) -> io::Result<Option<Self>> {
        let [role, operation] = match read_bytes(input) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            result => result?.map(usize::from),
        };
        let role = Role::ALL[role % 4];
        let change = match Operation::ALL.get(operation) {
            Some(&operation) => Some((operation, u64::from_le_bytes(read_bytes(input)?))),
            None => None,
        };
        let (subject, count) = (
            u32::from_le_bytes(read_bytes(input)?) as usize,
            u32::from_le_bytes(read_bytes(input)?),
        );
        let cells = (0..count).map(|_| read_cell(input)).collect::<io::Result<_>>()?;
        Ok(Some(Record { role, subject, cells, change, letter: read_cell(input)? }))
    }

    /// About how much memory it takes.
    pub(super) fn size(&self) -> usize {
        let cells = self.cells.iter().chain([&self.letter]);
        cells.map(|cell| cell.as_ref().map_or(0, Vec::len) + size_of_val(cell)).sum()
    }

    /// Bytes that are equal for the rows of one subject with the same values in `columns`.
    pub(super) fn identity(&self, columns: &[usize]) -> Vec<u8> {
        let mut bytes = self.subject.to_le_bytes().to_vec();
        columns.iter().for_each(|&column| write_cell(&mut bytes, self.cells[column].as_deref()));
        bytes
    }
}

/// Brings the records with one identity together.
pub(super) struct Sorter {
    spill: Spill,
    bytes: Vec<u8>,
    failure: String,
}

impl Sorter {
    pub(super) fn new(folder: &Path) -> Self {
        Sorter { spill: Spill::new(folder), bytes: Vec::new(), failure: scratch_error(folder) }
    }

    pub(super) fn add(&mut self, record: &Record, identity: &[usize]) -> Result<()> {
        self.bytes.clear();
        record.write(&mut self.bytes);
        let part = xxh3_64(&record.identity(identity)) as usize % PARTS;
        self.spill.append(part, &[&self.bytes]).with_context(|| self.failure.clone())
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = impl Iterator<Item = io::Result<Record>>> {
        self.spill.numbers().map(|part| {
            self.spill.blocks(part).flat_map(|block| match block {
                Ok(block) => Vec::from_iter(records(&block[..])),
                Err(error) => vec![Err(error)],
            })
        })
    }
}

/// Records in the order in which they come.
pub(super) struct Spool(BufWriter<File>);

impl Spool {
    pub(super) fn new(folder: &Path) -> Result<Self> {
        Ok(Spool(BufWriter::new(scratch_file(folder).with_context(|| scratch_error(folder))?)))
    }

    pub(super) fn add(&mut self, record: &Record, copies: u64) -> io::Result<()> {
        let mut bytes = Vec::new();
        record.write(&mut bytes);
        (0..copies).try_for_each(|_| self.0.write_all(&bytes))
    }

    pub(super) fn into_records(self) -> io::Result<impl Iterator<Item = io::Result<Record>>> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        Ok(records(BufReader::new(file)))
    }
}

fn records(mut input: impl Read) -> impl Iterator<Item = io::Result<Record>> {
    std::iter::from_fn(move || Record::read(&mut input).transpose())
}
