//! Compiled components and interpreters, in a folder of the user's own.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use xxhash_rust::xxh3::Xxh3;

/// An entry is its content, then this, then its checksum. So the content can be mapped as it is.
const MAGIC: &[u8] = b"millrace component cache 2\n";
const TRAILER_BYTES: usize = MAGIC.len() + size_of::<u128>();
const BUFFER_BYTES: usize = 256 << 10;

pub struct Cache {
    pub folder: PathBuf,
}

impl Cache {
    /// The entry's path. `None` if it is missing, damaged, or may be somebody else's work.
    pub(crate) fn find(&self, name: &str) -> Option<PathBuf> {
        let path = self.folder.join(name);
        let file = File::open(&path).ok()?;
        let metadata = file.metadata().ok()?;
        if !is_private(&metadata) || !is_private(&fs::metadata(&self.folder).ok()?) {
            return None;
        }
        let content = (&file).take(metadata.len().checked_sub(TRAILER_BYTES as u64)?);
        let expected = trailer(name, BufReader::with_capacity(BUFFER_BYTES, content)).ok()?;
        let mut stored = [0; TRAILER_BYTES];
        (&file).read_exact(&mut stored).ok()?;
        (expected == stored).then_some(path)
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        let mut content = fs::read(self.find(name)?).ok()?;
        content.truncate(content.len().checked_sub(TRAILER_BYTES)?);
        Some(content)
    }

    /// A failure only costs later runs time, and so is a warning.
    pub fn put(&self, name: &str, content: &[u8]) {
        let write = || {
            self.create()?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(content)?;
            file.write_all(&trailer(name, content)?)?;
            file.persist(self.folder.join(name))?;
            io::Result::Ok(())
        };
        if let Err(error) = write() {
            tracing::warn!(
                "cannot cache compiled components in {}: {error}",
                self.folder.display()
            );
        }
    }

    /// Waits for any other process that is making the entry, and keeps others waiting until dropped.
    pub fn lock(&self, name: &str) -> io::Result<File> {
        self.create()?;
        let file = File::create(self.folder.join(format!("{name}.lock")))?;
        file.lock().map(|()| file)
    }

    fn create(&self) -> io::Result<()> {
        fs::DirBuilder::new().mode(0o700).recursive(true).create(&self.folder)?;
        match is_private(&fs::metadata(&self.folder)?) {
            true => Ok(()),
            false => Err(io::Error::other(
                "other users can write to it; run `chmod go-w` on it, or set MILLRACE_CACHE_DIR",
            )),
        }
    }
}

fn is_private(entry: &Metadata) -> bool {
    entry.uid() == rustix::process::geteuid().as_raw() && entry.mode() & 0o022 == 0
}

fn trailer(name: &str, mut content: impl BufRead) -> io::Result<Vec<u8>> {
    let mut hasher = Xxh3::new();
    hasher.update(name.as_bytes());
    while let part @ [_, ..] = content.fill_buf()? {
        hasher.update(part);
        let length = part.len();
        content.consume(length);
    }
    Ok([MAGIC, &hasher.digest128().to_le_bytes()].concat())
}
