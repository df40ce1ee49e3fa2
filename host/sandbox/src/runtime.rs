//! The WebAssembly engine, and loading components into it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use millrace_model::Diagnostic;
use sha2::{Digest, Sha256};
use wasmtime::component::{HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine};

use crate::bindings;
use crate::cache::Cache;
use crate::instance::State;

/// How often running guests look at the clock.
const TICK: Duration = Duration::from_millis(20);

pub struct Sandbox {
    linker: Linker<State>,
    cache: Option<Cache>,
    loaded: HashMap<String, Component>,
    /// The hashes of those that the cache lacks.
    compiled: Vec<String>,
    interrupted: Arc<AtomicBool>,
}

/// A compiled component whose imports the host provides.
#[derive(Clone)]
pub struct Component {
    pub(crate) linked: InstancePre<State>,
    pub(crate) interrupted: Arc<AtomicBool>,
    sha256: String,
}

impl Component {
    pub fn sha256(&self) -> &str {
        &self.sha256
    }
}

impl Sandbox {
    /// `cache` must be a folder that only this user can write to: it holds machine code.
    pub fn new(cache: Option<PathBuf>) -> Result<Self> {
        let mut config = Config::new();
        config.epoch_interruption(true);
        // A row must give the same result on every machine.
        config.cranelift_nan_canonicalization(true).relaxed_simd_deterministic(true);
        let engine = Engine::new(&config)?;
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
    pub fn load(&mut self, name: &str, bytes: &[u8]) -> Result<Component, Diagnostic> {
        let sha256: String =
            Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        if let Some(component) = self.loaded.get(&sha256) {
            return Ok(component.clone());
        }
        let engine = self.linker.engine();
        let cached = self.cache.as_ref().and_then(|cache| cache.get(engine, &sha256));
        let is_new = cached.is_none();
        let code = cached.map_or_else(|| compile(engine, name, bytes), Ok)?;
        let linked = self.linker.instantiate_pre(&code).map_err(|error| {
            Diagnostic::new(format!("{name} needs something that Millrace does not provide: {error:#}"))
                .help("build it for wasm32-unknown-unknown against `wit/`: guests get no files, network or clock")
        })?;
        let component =
            Component { linked, interrupted: self.interrupted.clone(), sha256: sha256.clone() };
        self.compiled.extend(is_new.then(|| sha256.clone()));
        self.loaded.insert(sha256, component.clone());
        Ok(component)
    }

    /// Keeps what was compiled for later runs. A failure only costs those runs time.
    pub fn save_cache(&mut self) {
        let Some(cache) = &self.cache else { return };
        for sha256 in self.compiled.drain(..) {
            let code = self.loaded[&sha256].linked.component();
            if let Err(error) = cache.put(self.linker.engine(), &sha256, code) {
                log::warn!(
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

fn compile(
    engine: &Engine,
    name: &str,
    bytes: &[u8],
) -> Result<wasmtime::component::Component, Diagnostic> {
    match bytes {
        [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
            Err(Diagnostic::new(format!("{name} is a core WebAssembly module, not a component"))
                .help("wrap it with `millrace-componentize` or `wasm-tools component new`"))
        }
        [0, b'a', b's', b'm', ..] => {
            wasmtime::component::Component::new(engine, bytes).map_err(|error| {
                Diagnostic::new(format!("{name} is not a valid component: {error:#}"))
                    .help("build it again")
            })
        }
        _ => Err(Diagnostic::new(format!("{name} is not a WebAssembly file"))
            .help("`component` takes the path of a built .wasm component")),
    }
}
