//! What one run changes in its pipeline.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunOverrides {
    /// By keys that start with `source.`, `sink.` (for every sink) or `pipeline.`.
    pub overrides: BTreeMap<String, String>,
    /// A snapshot job writes only this target, given as `database.table`.
    pub target: Option<String>,
    /// A snapshot job replaces only the rows that have these values in these target columns.
    pub partition: BTreeMap<String, String>,
    /// An increment ends at this many microseconds since 1970, or where it is if that is later.
    pub end_time: Option<i64>,
    pub dead_letter_path: Option<PathBuf>,
    /// Marks its rejected rows.
    pub run: Option<String>,
}
