//! The WebAssembly engine, and loading components into it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Limits};
use sha2::{Digest, Sha256};
use wasmtime::component::{HasSelf, Linker};

use crate::cache::Cache;
use crate::instance::State;
use crate::settings::read_limited;
use crate::{Component, bindings, compiler, wasi};

/// How often running guests look at the clock.
const TICK: Duration = Duration::from_millis(20);

/// One job's components. Its process must have called [`crate::compile_if_asked`].
pub struct Sandbox {
    linker: Linker<State>,
    cache: Option<Cache>,
    loaded: HashMap<String, Component>,
    /// The hashes of those that the cache lacks.
    compiled: Vec<String>,
    interrupted: Arc<AtomicBool>,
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
        let (loaded, compiled, interrupted) = Default::default();
        Ok(Sandbox {
            linker,
            cache: cache.map(|folder| Cache { folder }),
            loaded,
            compiled,
            interrupted,
        })
    }

    /// Compiles a component, unless it is loaded or in the cache. Writes nothing.
    pub fn load(
        &mut self,
        name: &str,
        path: &Path,
        limits: &Limits,
    ) -> Result<Component, Diagnostic> {
        let bytes = read_limited(path, limits.size_bytes).map_err(|error| {
            Diagnostic::new(format!("cannot read the component {}: {error}", path.display()))
                .help("a path in a pipeline file is relative to that file")
        })?;
        let bytes = bytes.ok_or_else(|| {
            Diagnostic::new(format!(
                "{name} is larger than its limit of {}",
                Limits::megabytes(limits.size_bytes)
            ))
            .help(Limits::advice("size"))
        })?;
        let sha256: String =
            Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        if let Some(component) = self.loaded.get(&sha256) {
            return Ok(component.clone());
        }
        let engine = self.linker.engine();
        let cached = self.cache.as_ref().and_then(|cache| cache.get(engine, &sha256));
        let is_new = cached.is_none();
        let code = cached.map_or_else(|| compiler::compile(name, &bytes, limits), Ok)?;
        // SAFETY: the bytes must be the compiler's own. They come from our child process, or from a
        // file that only this user can have written and whose checksum rules out damage. Compiling
        // elsewhere is what lets it be limited, and caching is a hundred times faster (`just bench guest`).
        #[allow(unsafe_code)]
        let code = unsafe { wasmtime::component::Component::deserialize(engine, code) };
        let code =
            code.map_err(|error| Diagnostic::new(format!("cannot load {name}: {error:#}")))?;
        let mut linker = self.linker.clone();
        let linked =
            wasi::add_to_linker(&mut linker, &code).and_then(|()| linker.instantiate_pre(&code));
        let linked = linked.map_err(|error| {
            Diagnostic::new(format!("{name} needs something that Millrace does not provide: {error:#}"))
                .help("a component may import only `millrace:guest` and WASI 0.2; one built for a newer Millrace needs an upgrade")
        })?;
        let component = Component {
            linked,
            interrupted: self.interrupted.clone(),
            sha256: sha256.clone(),
            size: bytes.len() as u64,
        };
        self.compiled.extend(is_new.then(|| sha256.clone()));
        self.loaded.insert(sha256, component.clone());
        Ok(component)
    }

    /// Keeps what was compiled for later runs. A failure only costs those runs time.
    pub fn save_cache(&mut self) {
        let Some(cache) = &self.cache else { return };
        for sha256 in self.compiled.drain(..) {
            let code =
                self.loaded[&sha256].linked.component().serialize().map_err(std::io::Error::other);
            if let Err(error) =
                code.and_then(|code| cache.put(self.linker.engine(), &sha256, &code))
            {
                tracing::warn!(
                    "cannot cache compiled components in {}: {error}",
                    cache.folder.display()
                );
            }
        }
    }

    /// Ends every running and later call.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
    }
}
