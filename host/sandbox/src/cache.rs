//! Compiled components, kept by content hash in a folder of the user's own.

use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use wasmtime::Engine;
use xxhash_rust::xxh3::Xxh3;

const MAGIC: &[u8] = b"millrace component cache 1\n";
const CHECKSUM_BYTES: usize = 16;

pub(crate) struct Cache {
    pub(crate) folder: PathBuf,
}

impl Cache {
    /// `None` if the entry is missing, damaged, made by another compiler, or may be somebody else's work.
    pub(crate) fn get(&self, engine: &Engine, sha256: &str) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(engine, sha256)).ok()?;
        if !is_private(&file.metadata().ok()?) || !is_private(&fs::metadata(&self.folder).ok()?) {
            return None;
        }
        let (mut header, mut code) = ([0; MAGIC.len() + CHECKSUM_BYTES], Vec::new());
        file.read_exact(&mut header).and_then(|()| file.read_to_end(&mut code)).ok()?;
        (header.strip_prefix(MAGIC)? == checksum(sha256, &code)).then_some(code)
    }

    pub(crate) fn put(&self, engine: &Engine, sha256: &str, code: &[u8]) -> io::Result<()> {
        fs::DirBuilder::new().mode(0o700).recursive(true).create(&self.folder)?;
        if !is_private(&fs::metadata(&self.folder)?) {
            return Err(io::Error::other(
                "other users can write to it; run `chmod go-w` on it, or set MILLRACE_CACHE_DIR",
            ));
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        [MAGIC, &checksum(sha256, code), code]
            .into_iter()
            .try_for_each(|part| file.write_all(part))?;
        file.persist(self.path(engine, sha256))?;
        Ok(())
    }

    fn path(&self, engine: &Engine, sha256: &str) -> PathBuf {
        let mut compiler = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut compiler);
        self.folder.join(format!("{sha256}-{:016x}", compiler.finish()))
    }
}

fn is_private(entry: &Metadata) -> bool {
    entry.uid() == rustix::process::geteuid().as_raw() && entry.mode() & 0o022 == 0
}

fn checksum(sha256: &str, code: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = Xxh3::new();
    hasher.update(sha256.as_bytes());
    hasher.update(code);
    hasher.digest128().to_le_bytes()
}
