//! What has made a table's target rows, and whether the job can go on once that changes.

use anyhow::Result;
use millrace_model::{Diagnostic, TableId};
use millrace_plan::Flow;
use millrace_sandbox::{Component, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::Purpose;
use crate::branch::Branch;
use crate::state::{TableEntry, hash};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// The hash of [`millrace_plan::Pipeline::recipe`].
    rules: String,
    /// The transforms and functions.
    steps: Vec<Version>,
    routers: Vec<Version>,
}

/// A component as one rule uses it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    sha256: String,
    /// A hash, since a config may spell out a secret. It covers the content of the rule's files.
    config: String,
    /// Of the values of its variables: enough bits to notice a change, and too few to find them by.
    variables: u16,
}

impl Version {
    pub(crate) fn new(component: &Component, unexpanded: &Value, settings: &Settings) -> Self {
        let files = Vec::from_iter(
            settings.files.iter().map(|(name, content)| (name, xxh3_128(content).to_string())),
        );
        let (mut config, mut secrets) = (unexpanded.clone(), settings.secrets.clone());
        config.sort_all_objects();
        secrets.sort();
        Version {
            sha256: component.sha256().into(),
            config: hash(&json!([config, files])),
            variables: xxh3_64(json!(secrets).to_string().as_bytes()) as u16,
        }
    }
}

impl Branch {
    pub(crate) fn recipe(&self, id: &TableId) -> Recipe {
        let (pipeline, components) = (&self.shared.pipeline, &self.shared.components);
        let [steps, routers] = pipeline
            .components_of(self.index, id)
            .map(|own| own.into_iter().map(|index| components.version(index)).collect());
        Recipe { rules: hash(&pipeline.recipe(self.index, id)), steps, routers }
    }

    /// Whether `entry` is to take the recipe of `flow`, which is new. Fails where the table's old
    /// rows may now map to other keys, filters or routes, so that deletes would miss them.
    pub(crate) fn adopts(
        &self,
        flow: &Flow,
        entry: &TableEntry,
        is_accepted: bool,
    ) -> Result<bool, Diagnostic> {
        let id = flow.id();
        let (old, new) = (&entry.recipe, self.recipe(id));
        if *old == new || self.purpose == Purpose::Retry {
            return Ok(false);
        }
        let what = match () {
            _ if old.rules != new.rules => "the steps, expressions or shard columns",
            _ if old.routers != new.routers => "the routers",
            _ => "the components or their config",
        };
        let changed = format!("{what} of {id} have changed since the job copied it");
        let keeps_rows = old.rules == new.rules
            && old.routers == new.routers
            && entry.passed_key.is_some()
            && entry.passed_key == flow.passed_key();
        let consequence = match (keeps_rows, is_accepted) {
            (true, _) => {
                "the job goes on, since each row keeps its key; rows written before keep their old values"
            }
            (false, true) => "the job goes on as told; deletes may miss rows written before",
            (false, false) => {
                let help = format!(
                    "{}, or with `--accept-changes` to go on although deletes may miss old rows",
                    Diagnostic::resnapshot(id)
                );
                return Err(Diagnostic::new(changed).help(help));
            }
        };
        self.shared.progress.warn([format!(
            "{changed}: {consequence}, until `verify --repair` or `--resnapshot {id}`"
        )]);
        Ok(true)
    }
}
