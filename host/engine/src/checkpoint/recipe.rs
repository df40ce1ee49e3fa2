//! Digests of the rules and components that have made a table's target rows.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// The hash of [`millrace_plan::Pipeline::recipe`].
    pub(crate) rules: String,
    /// The fingerprint of the variables in its expressions, which is empty if there are none.
    /// Checkpoints before format 3 lack it.
    #[serde(default)]
    pub(crate) variables: Option<String>,
    /// `transform.text-operators` is `sql`.
    #[serde(default)]
    pub(crate) has_sql_text_operators: bool,
    /// The transforms and functions.
    pub(crate) steps: Vec<ComponentVersion>,
    pub(crate) routers: Vec<ComponentVersion>,
}

/// A component as one rule uses it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ComponentVersion {
    pub(crate) sha256: String,
    /// The fingerprint of its config, with the variables' values, and of its files.
    pub(crate) config: String,
    /// Before format 3, `config` was a quick hash without the variables, and this was theirs. No
    /// migration can turn one digest into the other, so it stays until a run has compared it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) variables: Option<u16>,
}
