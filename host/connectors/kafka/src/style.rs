//! How a sink's messages look, and how they tell of rows that are gone.

use millrace_messages::Format;
use millrace_model::{AnyKey, Diagnostic, JobFacts, Key, Options};

const TOMBSTONES: Key<bool> = Key::flag("tombstones.on.delete").or("false");
const TRUNCATIONS: Key<Truncations> = Key::choice(
    "truncations",
    &[
        ("delete", Truncations::Delete),
        ("delete-retained", Truncations::DeleteRetained),
        ("marker", Truncations::Marker),
    ],
)
.or("delete");

/// How readers learn that a table has lost all its rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Truncations {
    Delete,
    /// Also if the topic no longer has a message for each row.
    DeleteRetained,
    Marker,
}

#[derive(Clone)]
pub(crate) struct Style {
    pub(crate) format: Format,
    pub(crate) has_tombstones: bool,
    pub(crate) truncations: Truncations,
}

impl Style {
    pub(crate) fn keys() -> Vec<&'static dyn AnyKey> {
        [Format::KEYS, &[&TOMBSTONES, &TRUNCATIONS]].concat()
    }

    pub(crate) fn read(options: &Options, job: &JobFacts) -> Result<Self, Diagnostic> {
        Ok(Style {
            format: Format::read(options, job)?,
            has_tombstones: TOMBSTONES.read(options)?,
            truncations: TRUNCATIONS.read(options)?,
        })
    }
}
