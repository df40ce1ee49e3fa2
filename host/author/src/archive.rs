//! The files that a component carries, on their way into a zip archive.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Cursor, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use millrace_model::{Diagnostic, Limits};
use walkdir::{DirEntry, WalkDir};
use zip::write::{SimpleFileOptions, ZipWriter};
use zip::{CompressionMethod, DateTime, ZipArchive};

const MOST_BYTES: u64 = 512 << 20;

#[derive(Default)]
pub(crate) struct Archive {
    /// By their paths in the guest, without the leading slash.
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    bytes: u64,
}

impl Archive {
    /// Of two files with one name, the first stays.
    pub(crate) fn add(&mut self, name: String, content: impl Read) -> Result<()> {
        let mut bytes = Vec::new();
        self.bytes += content.take(MOST_BYTES + 1 - self.bytes).read_to_end(&mut bytes)? as u64;
        ensure!(
            self.bytes <= MOST_BYTES,
            Diagnostic::new(format!("its files take more than {}", Limits::megabytes(MOST_BYTES)))
                .help("import fewer packages, or keep large files out of its own")
        );
        self.files.entry(name).or_insert(bytes);
        Ok(())
    }

    /// Adds a file, or those in a folder that are `wanted`. Gives their names.
    pub(crate) fn add_tree(
        &mut self,
        name: &str,
        root: &Path,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result<Vec<String>> {
        let is_content = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() == 0 || !name.starts_with('.') && name != "__pycache__"
        };
        let mut names = Vec::new();
        for entry in WalkDir::new(root).follow_links(true).into_iter().filter_entry(is_content) {
            let entry = entry.with_context(|| format!("cannot read {}", root.display()))?;
            let path = entry.path();
            if entry.file_type().is_file() && wanted(path) {
                let name = format!("{name}/{}", path.strip_prefix(root)?.display());
                let name = name.trim_end_matches('/');
                let added = File::open(path)
                    .map_err(Into::into)
                    .and_then(|file| self.add(name.into(), file));
                added.with_context(|| format!("cannot take in {}", path.display()))?;
                names.push(name.into());
            }
        }
        Ok(names)
    }

    /// Adds the content of a zip file. Gives the names.
    pub(crate) fn add_zip(&mut self, name: &str, path: &Path) -> Result<Vec<String>> {
        let (mut zip, mut names) = (ZipArchive::new(Cursor::new(fs::read(path)?))?, Vec::new());
        for index in 0..zip.len() {
            let file = zip.by_index(index)?;
            if let Some(inner) = file.enclosed_name().filter(|_| file.is_file()) {
                names.push(format!("{name}/{}", inner.display()));
                self.add(names[names.len() - 1].clone(), file)?;
            }
        }
        Ok(names)
    }

    pub(crate) fn compressed(&self) -> Result<Vec<u8>> {
        self.pack(CompressionMethod::Deflated, "")
    }

    /// The same files always give the same bytes, whose hash is the script's version.
    pub(crate) fn script(&self, file_name: &str) -> Result<Vec<u8>> {
        self.pack(CompressionMethod::Stored, file_name)
    }

    fn pack(&self, method: CompressionMethod, comment: &str) -> Result<Vec<u8>> {
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default().compression_method(method);
        for (name, content) in &self.files {
            zip.start_file(name, options.last_modified_time(DateTime::default()))?;
            zip.write_all(content)?;
        }
        zip.set_comment(comment)?;
        Ok(zip.finish()?.into_inner())
    }
}
