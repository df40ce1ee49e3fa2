//! The pipeline's components, loaded and bound to their settings.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Result;
use millrace_model::{Column, Diagnostic, RouterPlan, Schema, TableId, TransformPlan};
use millrace_plan::{ComponentRule, ExpandedConfig, Guests, Pipeline};
use millrace_sandbox::{Component, Function, Router, Sandbox, Settings, Transform};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::fingerprint::Fingerprints;
use crate::checkpoint::{ComponentVersion, hash};

pub(crate) struct Components {
    /// `None` for a pipeline without components.
    sandbox: Option<Mutex<Sandbox>>,
    /// In the order of [`Pipeline::components`].
    loaded: Vec<Loaded>,
}

struct Loaded {
    component: Component,
    settings: Arc<Settings>,
    /// Its config with `${ENV}` unexpanded.
    written_config: Value,
    version: OnceLock<ComponentVersion>,
}

impl Components {
    pub(crate) fn load(pipeline: &Pipeline, cache: Option<PathBuf>) -> Result<Self> {
        if pipeline.components.is_empty() {
            return Ok(Components { sandbox: None, loaded: Vec::new() });
        }
        let mut sandbox = Sandbox::new(cache)?;
        let mut load = |rule: &ComponentRule| -> Result<_, Diagnostic> {
            let component = sandbox.load(&rule.name, &rule.path, &rule.limits)?;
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
        let loaded = pipeline
            .components
            .iter()
            .map(|rule| load(rule).map_err(|error| error.at(rule.location)));
        let components =
            Components { loaded: loaded.collect::<Result<_, _>>()?, sandbox: Some(sandbox.into()) };
        // A function that no expression calls is checked too.
        for index in pipeline.function_components() {
            components
                .function(index)
                .map_err(|error| error.at(pipeline.components[index].location))?;
        }
        Ok(components)
    }

    /// Keeps the compiled components for the next run, which only planning must not.
    pub(crate) fn save_cache(&self) {
        if let Some(sandbox) = &self.sandbox {
            sandbox.lock().unwrap_or_else(PoisonError::into_inner).save_cache();
        }
    }

    /// Ends every call into a guest that is under way.
    pub(crate) fn interrupt(&self) {
        if let Some(sandbox) = &self.sandbox {
            sandbox.lock().unwrap_or_else(PoisonError::into_inner).interrupt();
        }
    }

    pub(crate) fn version(
        &self,
        index: usize,
        fingerprints: &Fingerprints,
    ) -> Result<ComponentVersion> {
        let Loaded { component, settings, version, .. } = &self.loaded[index];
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
        let Loaded { component, settings, written_config, .. } = &self.loaded[index];
        let (mut config, mut variables) = (written_config.clone(), settings.secrets.clone());
        config.sort_all_objects();
        variables.sort();
        Ok(stored.sha256 == component.sha256()
            && stored.config == hash(&json!([config, file_hashes(settings)]))
            && stored.variables == Some(xxh3_64(json!(variables).to_string().as_bytes()) as u16))
    }

    pub(crate) fn name(&self, index: usize) -> &str {
        &self.loaded[index].settings.name
    }

    pub(crate) fn transform(&self, index: usize) -> Result<Transform, Diagnostic> {
        let Loaded { component, settings, .. } = &self.loaded[index];
        Transform::new(component, settings.clone())
    }

    pub(crate) fn function(&self, index: usize) -> Result<Function, Diagnostic> {
        let Loaded { component, settings, .. } = &self.loaded[index];
        Function::new(component, settings.clone())
    }

    pub(crate) fn router(&self, index: usize) -> Result<Router, Diagnostic> {
        let Loaded { component, settings, .. } = &self.loaded[index];
        Router::new(component, settings.clone())
    }
}

fn file_hashes(settings: &Settings) -> Value {
    let hashes = settings.files.iter().map(|(name, content)| (name, xxh3_128(content).to_string()));
    json!(Vec::from_iter(hashes))
}

impl Guests for Components {
    fn sha256(&self, component: usize) -> String {
        self.loaded[component].component.sha256().into()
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
