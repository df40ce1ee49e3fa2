//! A loaded component, and what it tells of itself.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use millrace_model::Diagnostic;
use serde::{Deserialize, Serialize};
use wasmtime::component::InstancePre;

use crate::bundle::Bundle;
use crate::instance::{Instance, State};
use crate::{Function, Router, Settings, Transform};

/// A compiled component whose imports the host provides.
#[derive(Clone)]
pub struct Component {
    pub(crate) linked: InstancePre<State>,
    pub(crate) bundle: Arc<Bundle>,
    pub(crate) interrupted: Arc<AtomicBool>,
    pub(crate) sha256: String,
    pub(crate) size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum World {
    Transform,
    Router,
    Function,
}

impl World {
    pub fn name(self) -> &'static str {
        match self {
            World::Transform => "transform",
            World::Router => "router",
            World::Function => "function",
        }
    }
}

impl Component {
    /// The same, whose running and later calls end once `interrupted` is set.
    pub fn interruptible(&self, interrupted: &Arc<AtomicBool>) -> Self {
        Component { interrupted: interrupted.clone(), ..self.clone() }
    }

    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    /// Of its file, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn imports(&self) -> Vec<String> {
        let component_type = self.linked.component().component_type();
        component_type.imports(self.linked.engine()).map(|(name, _)| name.into()).collect()
    }

    /// The world that it implements, and the version of the WIT package that it was built against.
    pub fn world(&self, settings: &Arc<Settings>) -> Result<(World, String), Diagnostic> {
        let script_worlds = match self.bundle.script {
            Some(_) => Instance::new(self, settings, None).start(self)?.1,
            None => None,
        };
        let component_type = self.linked.component().component_type();
        let found = component_type.exports(self.linked.engine()).find_map(|(name, _)| {
            let (interface, version) = name.strip_prefix("millrace:guest/")?.split_once('@')?;
            let world = match interface {
                "transformer" => World::Transform,
                "routing" => World::Router,
                "scalar" => World::Function,
                _ => return None,
            };
            let has = |worlds: &Vec<String>| worlds.iter().any(|name| name == world.name());
            script_worlds.as_ref().is_none_or(has).then(|| (world, version.into()))
        });
        found.ok_or_else(|| {
            Diagnostic::new(format!("{} is no transform, router or function", settings.name))
                .help("`millrace guest new` starts one")
        })
    }

    /// The JSON Schema of its config.
    pub fn config_schema(&self, settings: Arc<Settings>) -> Result<serde_json::Value, Diagnostic> {
        const MAX_BYTES: usize = 1 << 20;
        let name = settings.name.clone();
        let schema = match self.world(&settings)?.0 {
            World::Transform => Transform::new(self, settings)?.config_schema(),
            World::Router => Router::new(self, settings)?.config_schema(),
            World::Function => Function::new(self, settings)?.config_schema(),
        }?;
        let parsed = Some(schema)
            .filter(|schema| schema.len() <= MAX_BYTES)
            .and_then(|schema| serde_json::from_str(&schema).ok());
        parsed.ok_or_else(|| {
            Diagnostic::new(format!("the config schema of {name} is not JSON of at most 1 MB"))
        })
    }
}
