//! The WebAssembly engine, and loading components into it.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Limits};
use sha2::{Digest, Sha256};
use wasmtime::component::{Component as Code, HasSelf, InstancePre, Linker};

use crate::bundle::{Bundle, Sections};
use crate::instance::State;
use crate::settings::read_limited;
use crate::{Attachment, Cache, Component, bindings, compiler, wasi};

/// How often running guests look at the clock.
const TICK: Duration = Duration::from_millis(20);

/// One job's components. Its process must have called [`crate::compile_if_asked`].
pub struct Sandbox {
    linker: Linker<State>,
    cache: Option<Cache>,
    /// By the name of their entry in the cache. Scripts share their interpreter's code.
    linked: HashMap<String, InstancePre<State>>,
    /// The names of those that the cache lacks.
    compiled: Vec<String>,
}

impl Sandbox {
    pub fn new(cache: Option<PathBuf>) -> Result<Self> {
        let engine = compiler::engine()?;
        let mut linker = Linker::new(&engine);
        bindings::Transform::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;

        let weak = engine.weak();
        thread::Builder::new().name("sandbox-clock".into()).spawn(move || {
            while weak.upgrade().map(|engine| engine.increment_epoch()).is_some() {
                thread::sleep(TICK);
            }
        })?;
        let cache = cache.map(|folder| Cache { folder });
        Ok(Sandbox { linker, cache, linked: HashMap::new(), compiled: Vec::new() })
    }

    /// Compiles a component, unless it is loaded or in the cache. Writes nothing.
    pub fn load(
        &mut self,
        name: &str,
        path: &Path,
        limits: &Limits,
    ) -> Result<Component, Diagnostic> {
        let file = read_limited(path, limits.size_bytes).map_err(|error| {
            Diagnostic::new(format!("cannot read the component {}: {error}", path.display()))
                .help("a path in a pipeline file is relative to that file")
        })?;
        self.load_bytes(name, &file.ok_or_else(|| too_large(name, limits))?, limits)
    }

    /// As [`Sandbox::load`], but an interpreter goes into the cache at once: each edit needs it.
    pub fn load_bytes(
        &mut self,
        name: &str,
        file: &[u8],
        limits: &Limits,
    ) -> Result<Component, Diagnostic> {
        if file.len() as u64 > limits.size_bytes {
            return Err(too_large(name, limits));
        }
        let sections = Sections::of(file);
        let bundle = Bundle::new(&sections).map_err(|error| {
            Diagnostic::new(format!("cannot load {name}: {error}"))
                .help("build it again, with this Millrace")
        })?;
        let code_digest = Sha256::new_with_prefix(sections.code);
        let entry = self.entry_name(&hexadecimal(code_digest.clone()));
        // A newer interpreter makes no other script, whose tables would be backfilled.
        let sha256 = hexadecimal(match sections.get(Attachment::Script) {
            Some(script) => Sha256::new_with_prefix(script),
            None => code_digest.chain_update(&file[sections.code.len()..]),
        });
        if !self.linked.contains_key(&entry) {
            let cache = self.cache.as_ref().filter(|_| bundle.script.is_some());
            let _turn = cache.map(|cache| cache.lock(&entry));
            let code = self.machine_code(name, &entry, sections.code, limits)?;
            self.linked.insert(entry.clone(), self.link(name, &code)?);
            if bundle.script.is_some() && self.compiled.pop_if(|last| *last == entry).is_some() {
                self.save(&entry);
            }
        }
        Ok(Component {
            linked: self.linked[&entry].clone(),
            bundle: Arc::new(bundle),
            interrupted: Arc::default(),
            sha256,
            size: file.len() as u64,
        })
    }

    /// Keeps what was compiled for later runs.
    pub fn save_cache(&mut self) {
        std::mem::take(&mut self.compiled).iter().for_each(|entry| self.save(entry));
    }

    fn save(&self, entry: &str) {
        if let Some(cache) = &self.cache
            && let Ok(code) = self.linked[entry].component().serialize()
        {
            cache.put(entry, &code);
        }
    }

    /// Differs for each compiler and processor.
    fn entry_name(&self, sha256: &str) -> String {
        let mut compiler = DefaultHasher::new();
        self.linker.engine().precompile_compatibility_hash().hash(&mut compiler);
        format!("{sha256}-{:016x}", compiler.finish())
    }

    #[allow(unsafe_code)]
    fn machine_code(
        &mut self,
        name: &str,
        entry: &str,
        code: &[u8],
        limits: &Limits,
    ) -> Result<Code, Diagnostic> {
        let engine = self.linker.engine();
        let bytes = match self.cache.as_ref().and_then(|cache| cache.find(entry)) {
            // SAFETY: the bytes must be the compiler's own, and stay as they are. Only this user can
            // have written the file, its checksum rules out damage, and an entry is only ever replaced
            // by a rename. Caching is a hundred times faster than compiling (`just bench guest`).
            Some(path) => match unsafe { Code::deserialize_file(engine, &path) } {
                Ok(code) => return Ok(code),
                // Code cannot be mapped from a file system that is mounted `noexec`.
                Err(_) => fs::read(path).map_err(|error| cannot_load(name, error))?,
            },
            None => {
                let bytes = compiler::compile(name, code, limits)?;
                self.compiled.push(entry.into());
                bytes
            }
        };
        // SAFETY: the bytes are from such a file, or from our child process. Compiling there is what
        // lets it be limited.
        unsafe { Code::deserialize(engine, bytes) }.map_err(|error| cannot_load(name, error))
    }

    fn link(&self, name: &str, code: &Code) -> Result<InstancePre<State>, Diagnostic> {
        let mut linker = self.linker.clone();
        let linked =
            wasi::add_to_linker(&mut linker, code).and_then(|()| linker.instantiate_pre(code));
        linked.map_err(|error| {
            Diagnostic::new(format!("{name} needs something that Millrace does not provide: {error:#}"))
                .help("a component may import only `millrace:guest` and WASI 0.2; one built for a newer Millrace needs an upgrade")
        })
    }
}

fn hexadecimal(digest: Sha256) -> String {
    digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn cannot_load(name: &str, error: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::new(format!("cannot load {name}: {error:#}"))
}

fn too_large(name: &str, limits: &Limits) -> Diagnostic {
    let limit = Limits::megabytes(limits.size_bytes);
    Diagnostic::new(format!("{name} is larger than its limit of {limit}"))
        .help(Limits::advice("size"))
}
