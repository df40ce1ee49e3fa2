//! The file of rows that a component or a sink has refused, one JSON object a line.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{Cells, Column, Diagnostic, Table, TableId, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

const FORMAT_VERSION: u64 = 1;

pub(crate) struct DeadLetters {
    path: PathBuf,
    /// Opened for the first letter, and with whether one has come since it was made durable.
    file: Mutex<Option<(File, bool)>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Letter {
    format_version: u64,
    pub(crate) sink: String,
    #[serde(flatten)]
    pub(crate) source: TableId,
    /// Where its transaction starts, or the moment of its copy.
    pub(crate) position: Option<String>,
    /// Its id on a server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) run: Option<String>,
    pub(crate) reason: String,
    /// That of a component's exception, innermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) stack: Vec<String>,
    /// The source's row, before any transform.
    pub(super) values: Map<String, serde_json::Value>,
    /// The columns of the source's key. A letter from the file has none.
    #[serde(skip)]
    pub(super) key_names: Vec<String>,
}

impl Letter {
    pub(crate) fn new(
        sink: &str,
        table: &Table,
        rows: &RecordBatch,
        row: usize,
        position: Option<&str>,
    ) -> Self {
        let values = table
            .schema
            .columns
            .iter()
            .zip(Cells::of(rows, &table.schema))
            .map(|(column, cells)| (column.name.clone(), letter_value(column, cells.get(row))));
        let (sink, source, position) = (sink.into(), table.id.clone(), position.map(String::from));
        Letter {
            format_version: FORMAT_VERSION,
            sink,
            source,
            position,
            run: None,
            reason: String::new(),
            stack: Vec::new(),
            values: values.collect(),
            key_names: table.schema.key_names(),
        }
    }
}

/// Every value is text, since readers would round numbers.
pub(super) fn letter_value(column: &Column, value: Value) -> serde_json::Value {
    let charset = column.data_type.raw_charset();
    match value {
        Value::Null => json!(null),
        Value::Bytes(bytes)
            if charset.is_none_or(|name| name.starts_with('u')) || !bytes.is_ascii() =>
        {
            let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            json!({ "hex": digits, "charset": charset.unwrap_or("binary") })
        }
        Value::Float(float) => json!(format!("{float:?}")),
        other => json!(other.to_text()),
    }
}

impl DeadLetters {
    pub(crate) fn new(path: PathBuf) -> Self {
        DeadLetters { path, file: Mutex::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn lock(&self) -> MutexGuard<'_, Option<(File, bool)>> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn failure(&self) -> Diagnostic {
        Diagnostic::new(format!("cannot keep rejected rows in {}", self.path.display()))
            .help("choose another `dead-letter-path`")
    }

    pub(crate) fn add_lines(&self, lines: &[u8]) -> Result<()> {
        let mut slot = self.lock();
        loop {
            let (file, is_fresh) = match &mut *slot {
                Some(open) => open,
                none => none.insert((open(&self.path).with_context(|| self.failure())?, true)),
            };
            *is_fresh = true;
            if append(file, lines).with_context(|| self.failure())? {
                return Ok(());
            }
            *slot = None;
        }
    }

    /// Comes before each commit, which would otherwise pass over rows that are kept nowhere.
    pub(crate) fn sync(&self) -> Result<()> {
        if let Some((file, is_fresh @ true)) = &mut *self.lock() {
            file.sync_data().with_context(|| self.failure())?;
            *is_fresh = false;
        }
        Ok(())
    }

    pub(crate) fn length(&self) -> u64 {
        self.path.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Calls `visit` with each line and its letter. A line that a crash has cut short has none.
    pub(super) fn read(
        &self,
        mut visit: impl FnMut(&[u8], Option<Letter>) -> Result<()>,
    ) -> Result<()> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file.with_context(|| self.failure())?,
        };
        for line in BufReader::new(file).split(b'\n') {
            let line = line?;
            let json: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
            Diagnostic::check_format(
                &self.path.display().to_string(),
                json["format_version"].as_u64(),
                FORMAT_VERSION,
            )?;
            visit(&line, serde_json::from_value(json).ok())?;
        }
        Ok(())
    }

    /// The tables that have letters for a sink.
    pub(crate) fn tables(&self, sink: &str) -> Result<BTreeSet<TableId>> {
        let mut tables = BTreeSet::new();
        self.read(|_, letter| {
            tables.extend(letter.filter(|letter| letter.sink == sink).map(|letter| letter.source));
            Ok(())
        })?;
        Ok(tables)
    }

    /// Removes the letters that `is_settled` among those in the first `length` bytes. Other workers
    /// may be adding to the file.
    pub(crate) fn settle(&self, length: u64, is_settled: impl Fn(&Letter) -> bool) -> Result<()> {
        let Some(folder) = self.path.parent().filter(|_| length > 0) else { return Ok(()) };
        let _turn = loop {
            let file = File::open(&self.path)?;
            file.lock()?;
            if file.metadata()?.nlink() > 0 {
                break file;
            }
        };
        let (mut kept, mut offset) = (tempfile::NamedTempFile::new_in(folder)?, 0);
        self.read(|line, letter| {
            if offset >= length || letter.is_some_and(|letter| !is_settled(&letter)) {
                kept.write_all(&[line, b"\n"].concat())?;
            }
            offset += line.len() as u64 + 1;
            Ok(())
        })?;
        kept.as_file().sync_data()?;
        *self.lock() = None;
        Ok(kept.persist(&self.path).map(drop)?)
    }
}

/// Says `false`, with nothing written, if [`DeadLetters::settle`] has put another file in its place.
fn append(file: &mut File, lines: &[u8]) -> std::io::Result<bool> {
    file.lock_shared()?;
    let is_current = file.metadata()?.nlink() > 0;
    let written = if is_current { file.write_all(lines) } else { Ok(()) };
    file.unlock().and(written).map(|()| is_current)
}

/// Only its owner may read it: it holds values that a transform may be there to hide.
fn open(path: &Path) -> std::io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let (mut file, mut last) =
        (OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)?, [b'\n']);
    if file.seek(SeekFrom::End(-1)).is_ok() {
        file.read_exact(&mut last)?;
    }
    if last != *b"\n" {
        file.write_all(b"\n")?;
    }
    path.parent().map(|folder| File::open(folder)?.sync_all()).transpose()?;
    Ok(file)
}
