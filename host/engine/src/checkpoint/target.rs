//! What the job remembers of one target table.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{Schema, TableId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TargetEntry {
    /// As the job has made it.
    pub(crate) schema: Schema,
    /// Several tables or jobs have written it, so its columns only widen.
    pub(crate) is_merged: bool,
    /// It has `write-mode: history`. The schema is without the columns for that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) keeps_history: bool,
    /// Every table that has written to it.
    pub(crate) sources: BTreeSet<TableId>,
    /// The sources that have lost rows which it keeps.
    pub(crate) leftovers: BTreeSet<TableId>,
    /// Columns that it keeps although no source fills them, in lower case.
    pub(crate) retired: BTreeSet<String>,
    /// Columns that the sink has refused to add under `try_evolve`, in lower case.
    pub(crate) refused: BTreeSet<String>,
    /// The sources of which it may hold rows that they no longer give. Their backfill removes those.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) outdated: BTreeSet<TableId>,
    /// In a sink that retracts: where the backfill of each outdated source began, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) bookmarks: BTreeMap<String, String>,
    /// In a sink that retracts: [`millrace_model::Retracted::since`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) complete_since: Option<String>,
    /// Columns whose old values a rule now hides, in lower case. They go to no archive.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) exposed: BTreeSet<String>,
    /// Under `atomic`: it is still being loaded beside the table that it will replace.
    pub(crate) shadow: Option<Shadow>,
}

impl TargetEntry {
    pub(crate) fn mark_outdated(&mut self, source: &TableId) {
        self.outdated.insert(source.clone());
        self.bookmarks.remove(&source.to_string());
    }

    pub(crate) fn mark_current(&mut self, source: &TableId) {
        self.outdated.remove(source);
        self.bookmarks.remove(&source.to_string());
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shadow {
    /// Only the old table's rows will be replaced.
    pub(crate) keeps_schema: bool,
}

/// What a run after a crash must know to come to the same steps for a target.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PendingDdl {
    /// The step is the target's creation.
    pub(crate) is_created: bool,
    /// Another target is being renamed to this one. A next run with other workers, or with
    /// `--resnapshot`, copies the table in place of that, and must first drop what it finds here.
    #[serde(default)]
    pub(crate) is_renamed: bool,
    /// The target may have held changes that the job had yet to read.
    pub(crate) replays: bool,
    /// The schemas that the steps lead through, where the log cannot tell them again: the target's
    /// sources were planned as they stood then, and may have changed since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) schemas: Vec<Schema>,
    /// The sources that the run was starting over, as under `--resnapshot`. Their rows may be gone
    /// from the target already, so the next run starts them over too, with or without that flag.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) reset_sources: BTreeSet<TableId>,
}
