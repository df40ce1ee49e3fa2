//! What a tenant stores, apart from runs and schedules.

use std::collections::BTreeMap;

use jiff::Timestamp;
use millrace_model::Confinement;
use millrace_plan::References;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{ApiError, Result};

/// Implements [`crate::store::Record`] for a type, with its kind and the field that names it.
macro_rules! record {
    ($type:ty, $kind:literal, $($name:ident).+) => {
        impl crate::store::Record for $type {
            const KIND: &'static str = $kind;

            #[allow(clippy::misnamed_getters)]
            fn name(&self) -> &str {
                &self.$($name).+
            }
        }
    };
}
pub(crate) use record;

/// A name is safe in a path and in a URL.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && name.len() <= 64 && name.starts_with(|first: char| first.is_ascii_alphanumeric())
    {
        return Ok(());
    }
    Err(ApiError::invalid(format!("`{name:.100}` cannot be the name of a {what}"))
        .help("use up to 64 letters, digits, `-`, `_` and `.`, and start with a letter or digit"))
}

/// Settings as people write them, with numbers and booleans too.
pub(crate) fn as_texts(
    settings: impl IntoIterator<Item = (String, Value)>,
) -> Result<BTreeMap<String, String>> {
    let text = |(key, value)| match value {
        Value::String(text) => Ok((key, text)),
        Value::Number(_) | Value::Bool(_) => Ok((key, value.to_string())),
        _ => Err(ApiError::invalid(format!("`{key:.100}` must be text, a number or a boolean"))),
    };
    settings.into_iter().map(text).collect()
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Component {
    pub(crate) name: String,
    /// The latest upload is last.
    pub(crate) versions: Vec<ComponentVersion>,
}
record!(Component, "component", name);

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct ComponentVersion {
    /// `name@version`, where the version is the start of the hash.
    pub(crate) reference: String,
    pub(crate) sha256: String,
    pub(crate) size: u64,
    /// `transform`, `router` or `function`.
    pub(crate) world: String,
    pub(crate) config_schema: Value,
    #[schema(value_type = String)]
    pub(crate) uploaded_at: Timestamp,
}

/// The type of connection that holds the `s3.*` keys of files.
pub(crate) const S3: &str = "s3";
/// The type of connection that says what `${NAME}` stands for in the tenant's pipelines.
pub(crate) const VARIABLES: &str = "variables";

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Connection {
    pub(crate) name: String,
    /// That of a source or sink which reaches a server; or `s3`, or `variables`.
    pub(crate) r#type: String,
    /// Those that are not secret.
    pub(crate) settings: BTreeMap<String, String>,
    /// The keys of the others.
    pub(crate) secrets: Vec<String>,
    /// None for one that an earlier release has saved.
    #[schema(value_type = Option<String>)]
    pub(crate) saved_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SealedConnection {
    pub(crate) public: Connection,
    /// Every setting, so that no change to the store can send a password to another host.
    pub(crate) sealed: String,
}
record!(SealedConnection, "connection", public.name);

impl Connection {
    /// Whether a pipeline with these references takes anything from it.
    pub(crate) fn is_among(&self, references: &References) -> bool {
        match self.r#type.as_str() {
            VARIABLES => self.secrets.iter().any(|name| references.variables.contains(name)),
            _ => references.connections.contains(&self.name),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// Copies the tables, and ends.
    Snapshot,
    /// Applies what has changed since the last run, and ends.
    Increment,
    Streaming,
}

/// What a worker has found in a pipeline's text.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Traits {
    pub(crate) mode: Mode,
    /// As the text refers to them.
    pub(crate) components: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Pipeline {
    pub(crate) name: String,
    pub(crate) text: String,
    #[serde(flatten)]
    pub(crate) traits: Traits,
    /// The target tables, once this text has been planned.
    pub(crate) targets: Option<Vec<String>>,
    #[schema(value_type = String)]
    pub(crate) saved_at: Timestamp,
    /// A token's name and id.
    pub(crate) saved_by: Option<String>,
    /// Each save of another text counts it up.
    #[serde(default = "first_version")]
    pub(crate) version: u32,
}
record!(Pipeline, "pipeline", name);

/// Each component's hashes, the latest last.
pub(crate) type Hashes = BTreeMap<String, Vec<String>>;

fn first_version() -> u32 {
    1
}

impl Pipeline {
    pub(crate) fn uses_component(&self, name: &str) -> bool {
        self.traits.components.iter().any(|reference| Confinement::reference(reference).0 == name)
    }

    /// Those of a tenant's components that it names.
    pub(crate) fn own_components(&self, mut components: Hashes) -> Hashes {
        components.retain(|name, _| self.uses_component(name));
        components
    }
}

/// A pipeline as it was before a save.
#[derive(Serialize, Deserialize)]
pub(crate) struct EarlierVersion {
    key: String,
    pub(crate) pipeline: Pipeline,
}

record!(EarlierVersion, "version", key);

impl EarlierVersion {
    pub(crate) fn of(pipeline: Pipeline) -> Self {
        EarlierVersion { key: Self::key(&pipeline.name, pipeline.version), pipeline }
    }

    /// One pipeline's keys follow each other, in the order of their versions.
    pub(crate) fn key(name: &str, version: u32) -> String {
        format!("{name}/{version:010}")
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct AuditEntry {
    pub(crate) id: String,
    #[schema(value_type = String)]
    pub(crate) time: Timestamp,
    /// A token's name and id, or `schedule`.
    pub(crate) actor: String,
    /// As in `pipeline.save`.
    pub(crate) action: String,
    pub(crate) subject: String,
}
record!(AuditEntry, "audit", id);
