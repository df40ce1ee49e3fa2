//! What components answer before they see a row, after the sandbox has checked it.

use serde::{Deserialize, Serialize};

use crate::{Column, TableId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransformPlan {
    /// The input columns that cross into the guest.
    pub reads: Vec<usize>,
    pub columns: Vec<OutputColumn>,
    /// Indices into `columns`; empty for no key.
    pub key: Vec<usize>,
    pub one_to_one: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputColumn {
    /// An input column that never leaves the host.
    Passed {
        input: usize,
        name: String,
    },
    Computed(Column),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouterPlan {
    pub reads: Vec<usize>,
    pub destinations: Vec<TableId>,
}
