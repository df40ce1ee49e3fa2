//! The pipeline's components, loaded and bound to their settings.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use anyhow::{Context, Result};
use millrace_model::{Column, Diagnostic, RouterPlan, Schema, TableId, TransformPlan};
use millrace_plan::{ComponentRule, ExpandedConfig, Guests, Pipeline};
use millrace_sandbox::{Component, Function, Router, Sandbox, Settings, Transform};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::Metrics;
use super::fingerprint::Fingerprints;
use crate::checkpoint::{ComponentVersion, hash};

/// Makes a component of a rule's script. `None` if the rule names a component.
pub type ScriptLinker = fn(&ComponentRule) -> Option<Result<Vec<u8>>>;

/// Reads each pipeline's components once. A job that starts again after a fault must not take up
/// files that are being edited, and one whose reload is refused goes on with what it has.
#[derive(Default)]
pub struct ComponentStore {
    /// Where compiled components are kept between runs.
    cache: Option<PathBuf>,
    linker: Option<ScriptLinker>,
    pipelines: Mutex<Vec<(Weak<Pipeline>, Arc<LoadedPipeline>)>>,
}

struct LoadedPipeline {
    /// `None` for a pipeline without components.
    sandbox: Option<Mutex<Sandbox>>,
    /// In the order of [`Pipeline::components`].
    components: Vec<Loaded>,
}

struct Loaded {
    component: Component,
    settings: Arc<Settings>,
    /// Its config with `${ENV}` unexpanded.
    written_config: Value,
    version: OnceLock<ComponentVersion>,
}

/// A pipeline's components, for one attempt to run it.
pub(crate) struct Components {
    store: Arc<ComponentStore>,
    loaded: Arc<LoadedPipeline>,
    interrupted: Arc<AtomicBool>,
}

impl ComponentStore {
    pub fn new(cache: Option<PathBuf>, linker: ScriptLinker) -> Self {
        ComponentStore { cache, linker: Some(linker), pipelines: Mutex::default() }
    }

    /// The lock is not held while it compiles, which would hold up the job that runs meanwhile.
    fn get(&self, pipeline: &Arc<Pipeline>) -> Result<Arc<LoadedPipeline>> {
        let (key, lock) = (Arc::downgrade(pipeline), || {
            self.pipelines.lock().unwrap_or_else(PoisonError::into_inner)
        });
        lock().retain(|(known, _)| known.strong_count() > 0);
        if let Some((_, loaded)) = lock().iter().find(|(known, _)| known.ptr_eq(&key)) {
            return Ok(loaded.clone());
        }
        let loaded = Arc::new(self.load(pipeline)?);
        lock().push((key, loaded.clone()));
        Ok(loaded)
    }

    fn link(&self, rule: &ComponentRule) -> Option<Result<Vec<u8>>> {
        self.linker?(rule)
    }

    fn load(&self, pipeline: &Pipeline) -> Result<LoadedPipeline> {
        if pipeline.components.is_empty() {
            return Ok(LoadedPipeline { sandbox: None, components: Vec::new() });
        }
        let mut sandbox = Sandbox::new(self.cache.clone())?;
        let mut load = |rule: &ComponentRule| -> Result<_, Diagnostic> {
            let component =
                match self.link(rule).transpose().map_err(|error| unlinked(rule, error))? {
                    Some(file) => sandbox.load_bytes(&rule.name, &file, &rule.limits)?,
                    None => sandbox.load(&rule.name, &rule.path, &rule.limits)?,
                };
            let config = ExpandedConfig::new(&rule.config)?;
            let settings =
                Settings::new(&rule.name, config.json, config.variables, &rule.files, rule.limits)?;
            Ok(Loaded {
                component,
                settings,
                written_config: rule.config.clone(),
                version: OnceLock::new(),
            })
        };
        let located = |rule: &ComponentRule| load(rule).map_err(|error| error.at(rule.location));
        let components = pipeline.components.iter().map(located).collect::<Result<Vec<_>, _>>()?;
        // A function that no expression calls is checked too.
        for index in pipeline.function_components() {
            let Loaded { component, settings, .. } = &components[index];
            let checked =
                Function::new(component, settings.clone()).and_then(|_| component.world(settings));
            checked.map_err(|error| error.at(pipeline.components[index].location))?;
        }
        Ok(LoadedPipeline { sandbox: Some(sandbox.into()), components })
    }
}

fn unlinked(rule: &ComponentRule, error: anyhow::Error) -> Diagnostic {
    let message = format!("cannot load {}: {error:#}", rule.name);
    Diagnostic { message, ..error.downcast().unwrap_or_else(|_| Diagnostic::new("")) }
}

impl Components {
    pub(crate) fn load(
        pipeline: &Arc<Pipeline>,
        store: Arc<ComponentStore>,
        metrics: &Metrics,
    ) -> Result<Self> {
        let loaded = store.get(pipeline)?;
        let usages = loaded.components.iter().map(|loaded| &loaded.settings.usage);
        metrics.note_components(pipeline.components.iter().zip(usages));
        Ok(Components { store, loaded, interrupted: Arc::default() })
    }

    /// The rule's component as one file, which runs without its language's tools.
    pub(crate) fn file(&self, rule: &ComponentRule) -> Result<Vec<u8>> {
        self.store.link(rule).unwrap_or_else(|| {
            std::fs::read(&rule.path)
                .with_context(|| format!("cannot read {}", rule.path.display()))
        })
    }

    /// Keeps the compiled components for the next run, which only planning must not.
    pub(crate) fn save_cache(&self) {
        if let Some(sandbox) = &self.loaded.sandbox {
            sandbox.lock().unwrap_or_else(PoisonError::into_inner).save_cache();
        }
    }

    /// Ends every running and later call into a guest.
    pub(crate) fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
    }

    pub(crate) fn version(
        &self,
        index: usize,
        fingerprints: &Fingerprints,
    ) -> Result<ComponentVersion> {
        let Loaded { component, settings, version, .. } = &self.loaded.components[index];
        if let Some(version) = version.get() {
            return Ok(version.clone());
        }
        let mut config: Value = serde_json::from_str(&settings.config_json)?;
        config.sort_all_objects();
        let config = fingerprints.of(&json!([config, file_hashes(settings)]))?;
        let sha256 = component.sha256().into();
        Ok(version.get_or_init(|| ComponentVersion { sha256, config, variables: None }).clone())
    }

    /// Whether `stored`, which may be of an earlier format, is the component's present version.
    pub(crate) fn has_version(
        &self,
        index: usize,
        stored: &ComponentVersion,
        fingerprints: &Fingerprints,
    ) -> Result<bool> {
        if stored.variables.is_none() {
            return Ok(*stored == self.version(index, fingerprints)?);
        }
        let Loaded { component, settings, written_config, .. } = &self.loaded.components[index];
        let (mut config, mut variables) = (written_config.clone(), settings.secrets.clone());
        config.sort_all_objects();
        variables.sort();
        Ok(stored.sha256 == component.sha256()
            && stored.config == hash(&json!([config, file_hashes(settings)]))
            && stored.variables == Some(xxh3_64(json!(variables).to_string().as_bytes()) as u16))
    }

    pub(crate) fn name(&self, index: usize) -> &str {
        &self.loaded.components[index].settings.name
    }

    pub(crate) fn transform(&self, index: usize) -> Result<Transform, Diagnostic> {
        let Loaded { component, settings, .. } = &self.loaded.components[index];
        Transform::new(&component.interruptible(&self.interrupted), settings.clone())
    }

    pub(crate) fn function(&self, index: usize) -> Result<Function, Diagnostic> {
        let Loaded { component, settings, .. } = &self.loaded.components[index];
        Function::new(&component.interruptible(&self.interrupted), settings.clone())
    }

    pub(crate) fn router(&self, index: usize) -> Result<Router, Diagnostic> {
        let Loaded { component, settings, .. } = &self.loaded.components[index];
        Router::new(&component.interruptible(&self.interrupted), settings.clone())
    }
}

fn file_hashes(settings: &Settings) -> Value {
    let hashes = settings.files.iter().map(|(name, content)| (name, xxh3_128(content).to_string()));
    json!(Vec::from_iter(hashes))
}

impl Guests for Components {
    fn sha256(&self, component: usize) -> String {
        self.loaded.components[component].component.sha256().into()
    }

    fn plan_transform(
        &self,
        component: usize,
        table: &TableId,
        input: &Schema,
    ) -> Result<TransformPlan> {
        Ok(self.transform(component)?.plan(table, input)?)
    }

    fn plan_function(
        &self,
        component: usize,
        table: &TableId,
        arguments: &[Column],
    ) -> Result<Column, Diagnostic> {
        self.function(component)?.plan(table, arguments)
    }

    fn plan_router(&self, component: usize, table: &TableId, input: &Schema) -> Result<RouterPlan> {
        Ok(self.router(component)?.plan(table, input)?)
    }
}
