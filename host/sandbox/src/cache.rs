//! Compiled components, kept by content hash in a folder of the user's own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::{fs, io};

use sha2::{Digest, Sha256};
use wasmtime::Engine;
use wasmtime::component::Component;

const MAGIC: &[u8] = b"millrace component cache 1\n";

pub(crate) struct Cache {
    pub(crate) folder: PathBuf,
}

impl Cache {
    /// `None` if the entry is missing, damaged, or made by another compiler.
    pub(crate) fn get(&self, engine: &Engine, sha256: &str) -> Option<Component> {
        let entry = fs::read(self.path(engine, sha256)).ok()?;
        let (checksum, code) = entry.strip_prefix(MAGIC)?.split_at_checked(32)?;
        if checksum != Self::checksum(sha256, code) {
            return None;
        }
        // SAFETY: the bytes must be what `Component::serialize` wrote. Only `put` writes to this
        // folder, which is the user's own, and the checksum rules out damage. Loading takes about
        // a hundredth of the time of compiling (`just bench snapshot` shows both).
        #[allow(unsafe_code)]
        unsafe {
            Component::deserialize(engine, code).ok()
        }
    }

    pub(crate) fn put(
        &self,
        engine: &Engine,
        sha256: &str,
        component: &Component,
    ) -> io::Result<()> {
        let code = component.serialize().map_err(io::Error::other)?;
        let mut folder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&[MAGIC, &Self::checksum(sha256, &code), &code].concat())?;
        file.persist(self.path(engine, sha256))?;
        Ok(())
    }

    fn checksum(sha256: &str, code: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(sha256).chain_update(code).finalize().into()
    }

    fn path(&self, engine: &Engine, sha256: &str) -> PathBuf {
        let mut compiler = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut compiler);
        self.folder.join(format!("{sha256}-{:016x}", compiler.finish()))
    }
}
