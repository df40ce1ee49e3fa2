//! What a component's file carries after its code, in custom sections.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use wasm_encoder::{ComponentSection, CustomSection};
use wasmparser::BinaryReader;
use zip::ZipArchive;

use crate::CallSite;

const HEADER_BYTES: usize = 8;
const CUSTOM_SECTION: u8 = 0;
const PREFIX: &str = "millrace-";

#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    /// A zip archive. Its top folders are the guest's read-only file system.
    Files,
    /// More such files, for an interpreter. The comment names the one in `0/` that it is to run.
    Script,
    /// [`CallSite`]s as JSON.
    CallSites,
}

impl Attachment {
    /// Each ends in the version of its format.
    fn section_name(self) -> &'static str {
        match self {
            Attachment::Files => "millrace-files-1",
            Attachment::Script => "millrace-script-1",
            Attachment::CallSites => "millrace-call-sites-1",
        }
    }

    pub fn append(self, component: &mut Vec<u8>, content: &[u8]) {
        CustomSection { name: Cow::Borrowed(self.section_name()), data: Cow::Borrowed(content) }
            .append_to_component(component);
    }
}

/// A component's file, taken apart.
pub(crate) struct Sections<'a> {
    /// All that comes before the attachments.
    pub(crate) code: &'a [u8],
    attachments: Vec<(&'a str, &'a [u8])>,
}

impl<'a> Sections<'a> {
    /// A damaged file is all code, of which the compiler says what is wrong.
    pub(crate) fn of(file: &'a [u8]) -> Self {
        Self::read(file).unwrap_or(Sections { code: file, attachments: Vec::new() })
    }

    fn read(file: &'a [u8]) -> wasmparser::Result<Self> {
        let (mut reader, mut attachments) = (BinaryReader::new(file, 0), Vec::new());
        let mut code_bytes = reader.read_bytes(HEADER_BYTES)?.len();
        while !reader.eof() {
            let (id, mut section) = (reader.read_u8()?, reader.read_reader()?);
            match (id == CUSTOM_SECTION).then(|| section.read_string()).transpose()? {
                Some(name) if name.starts_with(PREFIX) => {
                    attachments.push((name, section.read_bytes(section.bytes_remaining())?));
                }
                _ => code_bytes = reader.current_position(),
            }
        }
        Ok(Sections { code: &file[..code_bytes], attachments })
    }

    pub(crate) fn get(&self, wanted: Attachment) -> Option<&'a [u8]> {
        let found = self.attachments.iter().find(|(name, _)| *name == wanted.section_name());
        found.map(|(_, content)| *content)
    }
}

#[derive(Default)]
pub(crate) struct Bundle {
    archives: Vec<ZipArchive<Cursor<Arc<[u8]>>>>,
    /// By path, without a leading slash. Folders have no entries.
    files: BTreeMap<String, StoredFile>,
    /// The name of the file that an interpreter is to run.
    pub(crate) script: Option<String>,
    call_sites_json: Vec<u8>,
    call_sites: OnceLock<Vec<CallSite>>,
}

pub(crate) struct StoredFile {
    archive: usize,
    index: usize,
    pub(crate) size: u64,
}

impl Bundle {
    pub(crate) fn new(sections: &Sections) -> Result<Self> {
        use Attachment::*;
        for (name, _) in &sections.attachments {
            let is_known =
                [Files, Script, CallSites].iter().any(|kind| kind.section_name() == *name);
            ensure!(is_known, "its section {name:.50?} is for a newer Millrace");
        }
        let call_sites_json = sections.get(CallSites).unwrap_or_default().into();
        let mut bundle = Bundle { call_sites_json, ..Bundle::default() };
        for kind in [Files, Script] {
            let Some(content) = sections.get(kind) else { continue };
            let archive = ZipArchive::new(Cursor::new(Arc::from(content)))?;
            for index in 0..archive.len() {
                let entry = archive.by_index_data(index)?;
                let file = StoredFile { archive: bundle.archives.len(), index, size: entry.size() };
                bundle.files.insert(entry.name()?.into(), file);
            }
            if kind == Script {
                bundle.script = Some(str::from_utf8(archive.comment())?.into());
            }
            bundle.archives.push(archive);
        }
        Ok(bundle)
    }

    pub(crate) fn file(&self, path: &str) -> Option<&StoredFile> {
        self.files.get(path)
    }

    pub(crate) fn is_folder(&self, path: &str) -> bool {
        self.next_in(path, None).is_some()
    }

    /// The name in `folder` that follows `previous`. A folder's name ends in a slash, and the
    /// root is the empty path.
    pub(crate) fn next_in(&self, folder: &str, previous: Option<&str>) -> Option<&str> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        // `0` follows the slash, so this passes over all that is in a folder.
        let start = match previous.map(|name| (name, name.strip_suffix('/'))) {
            Some((_, Some(folder))) => Bound::Included(format!("{prefix}{folder}0")),
            Some((file, None)) => Bound::Excluded(format!("{prefix}{file}")),
            None => Bound::Excluded(prefix.clone()),
        };
        let (path, _) = self.files.range((start, Bound::Unbounded)).next()?;
        path.strip_prefix(&prefix)?.split_inclusive('/').next()
    }

    /// Reads no more than the file's stated size, which must be within `most_bytes`.
    pub(crate) fn read(&self, path: &str, most_bytes: u64) -> Result<Vec<u8>> {
        let file = self.file(path).with_context(|| format!("it lacks the file {path:.100?}"))?;
        ensure!(file.size <= most_bytes, "its open files are larger than its memory limit");
        let (mut archive, mut content) = (self.archives[file.archive].clone(), Vec::new());
        archive.by_index(file.index)?.take(file.size + 1).read_to_end(&mut content)?;
        ensure!(content.len() as u64 == file.size, "its file {path:.100?} is damaged");
        Ok(content)
    }

    /// Only a trap needs them.
    pub(crate) fn call_sites(&self) -> &[CallSite] {
        self.call_sites
            .get_or_init(|| serde_json::from_slice(&self.call_sites_json).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use zip::write::{SimpleFileOptions, ZipWriter};

    use super::*;

    const EMPTY_COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

    #[test]
    fn a_folder_lists_each_name_once_and_a_file_reads_within_its_limit() {
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        for path in ["0/a.py", "0/a/b", "0/a/c/d", "0/a0", "00/e"] {
            archive.start_file(path, SimpleFileOptions::default()).unwrap();
            archive.write_all(path.as_bytes()).unwrap();
        }
        let mut file = EMPTY_COMPONENT.to_vec();
        Attachment::Files.append(&mut file, archive.finish().unwrap().get_ref());
        let sections = Sections::of(&file);
        assert_eq!(sections.code, EMPTY_COMPONENT);
        let bundle = Bundle::new(&sections).unwrap();
        let list = |folder| {
            let next = |name: &&str| bundle.next_in(folder, Some(name));
            Vec::from_iter(std::iter::successors(bundle.next_in(folder, None), next))
        };
        assert_eq!(list(""), ["0/", "00/"]);
        assert_eq!(list("0"), ["a.py", "a/", "a0"]);
        assert!(bundle.is_folder("0/a/c") && !bundle.is_folder("0/a.py"));
        assert_eq!(bundle.read("0/a/b", 5).unwrap(), b"0/a/b");
        assert!(bundle.read("0/a/b", 4).is_err());
    }

    #[test]
    fn a_newer_section_is_refused() {
        let mut file = EMPTY_COMPONENT.to_vec();
        CustomSection { name: "millrace-files-2".into(), data: Cow::Borrowed(&[]) }
            .append_to_component(&mut file);
        let error = Bundle::new(&Sections::of(&file)).err().unwrap();
        assert!(error.to_string().contains("for a newer Millrace"));
    }
}
