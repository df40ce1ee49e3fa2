//! A sink's section, as far as it is the same for every connector.

use millrace_model::{Diagnostic, Options};

use crate::pattern::Patterns;
use crate::policy::{self, Behavior, Policy};
use crate::section::Section;

pub struct SinkRule {
    /// Its type, unless the file gives one.
    pub name: String,
    /// Its connector must allow [`crate::Pipeline::SINK_KEYS`] too.
    pub options: Options,
    pub policy: Policy,
    /// Without patterns, it gets every table.
    pub(crate) tables: Option<Patterns>,
}

impl SinkRule {
    pub(crate) fn read(mut section: Section, behavior: Behavior) -> Result<Self, Diagnostic> {
        let tables = section.take_patterns("tables")?;
        let policy = Policy::new(
            behavior,
            section.take_list(policy::INCLUDE)?,
            section.take_list(policy::EXCLUDE)?,
        )?;
        let options = section.into_options()?;
        options.choice("save-mode", &[("keep-schema-and-data", ())])?;
        let kind = options.required("type")?.value.trim().to_lowercase();
        Ok(SinkRule {
            name: options.text("name").map_or(kind, String::from),
            options,
            policy,
            tables,
        })
    }
}
