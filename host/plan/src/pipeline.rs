//! The pipeline file, checked as far as it can be without a connector.

use std::path::Path;

use millrace_model::{Diagnostic, Options};

use crate::pattern::Patterns;
use crate::rules::{ComponentRule, RouteRule, TransformRule};
use crate::section::Section;
use crate::yaml;

pub struct Pipeline {
    pub name: Option<String>,
    pub parallelism: usize,
    pub unmapped_text: UnmappedText,
    /// The source's settings; its connector must allow [`Pipeline::SOURCE_KEYS`] too.
    pub source: Options,
    /// Each sink's settings; its connector must allow [`Pipeline::SINK_KEYS`] too.
    pub sinks: Vec<Options>,
    pub components: Vec<ComponentRule>,
    pub(crate) tables: Patterns,
    pub(crate) excluded: Patterns,
    pub(crate) transforms: Vec<TransformRule>,
    pub(crate) routes: Vec<RouteRule>,
}

/// What becomes of bytes that stand for no character, when text must be converted to Unicode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnmappedText {
    Error,
    Replace,
}

impl Pipeline {
    pub const SOURCE_KEYS: &[&str] =
        &["type", "name", "tables", "tables.exclude", "scan.startup.mode"];
    pub const SINK_KEYS: &[&str] = &["type", "name", "save-mode"];

    /// `base` is the folder that the file's paths are relative to.
    pub fn parse(text: &str, base: &Path) -> Result<Self, Diagnostic> {
        let mut file = Section::new("the pipeline file", yaml::parse(text)?, base)?;
        file.allow(&["source", "transform", "route", "sink", "pipeline"])?;

        let source = file.take("source").ok_or_else(|| file.missing("source"))?;
        let mut source = Section::new("the source", source, base)?;
        let tables = source.take_patterns("tables")?;
        let excluded = source.take_patterns("tables.exclude")?.unwrap_or_default();
        let tables = tables.ok_or_else(|| source.missing("tables"))?;
        let source = source.into_options()?;

        let sinks = Section::list("the sink", file.take("sink"), base)?.into_iter();
        let sinks = sinks.map(Section::into_options).collect::<Result<Vec<_>, _>>()?;
        if sinks.is_empty() {
            return Err(file.missing("sink"));
        }
        for sink in &sinks {
            sink.choice("save-mode", &[("keep-schema-and-data", ())])?;
        }

        let mut components = Vec::new();
        let transforms =
            Section::list("a transform rule", file.take("transform"), base)?.into_iter();
        let transforms = transforms.map(|rule| TransformRule::read(rule, &mut components));
        let transforms = transforms.collect::<Result<_, _>>()?;
        let routes = Section::list("a route", file.take("route"), base)?.into_iter();
        let routes = routes.map(|rule| RouteRule::read(rule, &mut components));
        let routes = routes.collect::<Result<_, _>>()?;

        let job = match file.take("pipeline") {
            Some(node) => Section::new("`pipeline`", node, base)?.into_options()?,
            None => Options::new("`pipeline`", file.location, base.into(), Vec::new()),
        };
        job.allow(&[&["name", "parallelism", "execution.runtime-mode", "unmapped-text"]])?;
        // A snapshot runs the same way in both modes.
        job.choice("execution.runtime-mode", &[("BATCH", ()), ("STREAMING", ())])?;
        let unmapped = [("error", UnmappedText::Error), ("replace", UnmappedText::Replace)];
        Ok(Pipeline {
            name: job.text("name").map(String::from),
            parallelism: job.number("parallelism", 1..=256)?.unwrap_or(1),
            unmapped_text: job.choice("unmapped-text", &unmapped)?.unwrap_or(UnmappedText::Error),
            source,
            sinks,
            components,
            tables,
            excluded,
            transforms,
            routes,
        })
    }

    /// Refuses a job that would read the log.
    pub fn require_snapshot_mode(&self) -> Result<(), Diagnostic> {
        let mode = self.source.get("scan.startup.mode");
        if mode.is_some_and(|mode| mode.value.trim().eq_ignore_ascii_case("snapshot")) {
            return Ok(());
        }
        Err(Diagnostic::new(
            "this version of Millrace copies snapshots and does not read the binlog",
        )
        .help("set `scan.startup.mode: snapshot` on the source")
        .at(mode.map_or(self.source.location(), |mode| mode.location)))
    }
}
