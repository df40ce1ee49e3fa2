//! Where a table's files lie.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use millrace_model::{Diagnostic, TableId};
use parquet::file::metadata::ParquetMetaDataReader;

pub(crate) const EXTENSION: &str = "parquet";
const MAX_NAME_BYTES: usize = 255;

/// The table's folder below the sink's path.
pub(crate) fn folder(id: &TableId) -> Result<String, Diagnostic> {
    let names = [escape(&id.database), escape(&id.table)];
    if names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(Diagnostic::new(format!("{id} is too long for the name of a folder"))
            .help("give it another name with a route"));
    }
    Ok(names.join("/"))
}

/// Percent-encodes what would leave the folder, hide it, or read as a Hive partition.
pub(crate) fn escape(name: &str) -> String {
    let escaped = name.char_indices().map(|(index, character)| match character {
        '/' | '\\' | '%' | '=' | ':' | '\0'..='\x1F' | '\x7F' => {
            format!("%{:02X}", u32::from(character))
        }
        '.' if index == 0 => "%2E".into(),
        _ => character.into(),
    });
    escaped.collect()
}

pub(crate) fn has_data_files(folder: &Path) -> io::Result<bool> {
    Ok(!data_files(folder)?.is_empty())
}

/// A file that cannot be read counts as having rows.
pub(crate) fn has_rows(folder: &Path) -> Result<bool> {
    let rows = |path| {
        Some(
            ParquetMetaDataReader::new()
                .parse_and_finish(&File::open(path).ok()?)
                .ok()?
                .file_metadata()
                .num_rows(),
        )
    };
    Ok(data_files(folder)?.into_iter().any(|path| rows(path) != Some(0)))
}

fn data_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = entries(folder)?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    Ok(paths)
}

/// What a folder holds; nothing if it does not exist.
pub(crate) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
