//! The pipeline file, checked as far as it can be without a connector.

use std::path::{Path, PathBuf};
use std::time::Duration;

use millrace_expr::Settings;
use millrace_model::{
    Confinement, Diagnostic, Options, Patterns, RunOverrides, Setting, Spec, parse_duration,
};

use crate::flink::{self, Conversions, Newcomers};
use crate::policy::{self, Behavior};
use crate::route_rule::RouteRule;
use crate::rules::ComponentRule;
use crate::section::{File, Section};
use crate::startup::{self, Startup};
use crate::transform_rule::{ExpressionRule, TransformRule};
use crate::{SinkRule, amend, sink, yaml};

pub struct Pipeline {
    pub name: Option<String>,
    pub parallelism: usize,
    pub unmapped_text: UnmappedText,
    pub startup: Startup,
    /// A job that reads the log ends once it has caught up.
    pub bounded: bool,
    /// Source rows a second.
    pub rate_limit: Option<u64>,
    /// How long a job may go between commits, if not as long as suits its sink.
    pub commit_interval: Option<Duration>,
    /// How often in a row a job that reads the log starts again after a fault.
    pub restart_attempts: u32,
    /// How long a job may get nowhere before that counts as a fault.
    pub stall_timeout: Duration,
    /// The file for rejected rows, if not in the job's own folder.
    pub dead_letter_path: Option<PathBuf>,
    /// The source's settings; its connector must allow [`Pipeline::SOURCE_KEYS`] too.
    pub source: Options,
    /// The one that the source reads, if its tables are named `database.schema.table`.
    pub database: Option<String>,
    pub sinks: Vec<SinkRule>,
    pub components: Vec<ComponentRule>,
    pub newcomers: Newcomers,
    /// The file sets `transform.text-operators`.
    pub names_text_operators: bool,
    /// Of the keys that are not needed.
    pub notes: Vec<String>,
    pub run_overrides: RunOverrides,
    /// The file's own, with `${ENV}` unexpanded.
    pub text: String,
    pub(crate) expressions: Vec<ExpressionRule>,
    pub(crate) settings: Settings,
    /// Each with its index into `components`.
    pub(crate) functions: Vec<(String, usize)>,
    pub(crate) conversions: Conversions,
    /// Only the first route that matches a table applies.
    pub(crate) routes_once: bool,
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
    pub const SOURCE_KEYS: &[&str] = &[
        "type",
        "name",
        "tables",
        "tables.exclude",
        "scan.startup.mode",
        startup::FILE,
        startup::OFFSET,
        startup::GTIDS,
        startup::TIME,
        "scan.rate-limit",
        flink::METADATA,
        flink::SCHEMA_CHANGES,
        flink::BOOLEANS,
        flink::LEGACY_JSON,
        flink::COMMENTS,
        flink::NEW_AT_START,
        flink::NEW_IN_LOG,
    ];
    pub const SINK_KEYS: &[&str] = &[
        "type",
        "name",
        "tables",
        "overrides",
        "write-mode",
        "save-mode",
        "atomic",
        "custom-sql",
        "custom-command",
        "batch-rows",
        "flush-interval",
        "partition-keys",
        sink::APPLY_PARALLELISM,
        sink::ON_ERROR,
        sink::ARCHIVE_RETENTION,
        policy::INCLUDE,
        policy::EXCLUDE,
    ];

    pub(crate) const SECTIONS: &[&str] =
        &["source", "transform", "route", "sink", "pipeline", flink::FLINK_CONF];

    /// Those under `pipeline`.
    pub(crate) fn job_keys() -> Vec<&'static str> {
        let general = [
            "route-mode",
            "name",
            "parallelism",
            "execution.runtime-mode",
            "unmapped-text",
            "commit-interval",
            "restart-attempts",
            "stall-timeout",
            "dead-letter-path",
            sink::ON_ERROR,
            policy::BEHAVIOR,
        ];
        let needless = flink::NEEDLESS_IN_PIPELINE.iter().map(|(key, _)| *key);
        flink::PIPELINE_KEYS.iter().copied().chain(needless).chain(general).collect()
    }

    /// `base` is the folder that the file's paths are relative to.
    pub fn parse(text: &str, base: &Path, run_overrides: RunOverrides) -> Result<Self, Diagnostic> {
        let mut root = yaml::parse(text)?;
        amend::amend(&mut root, &run_overrides.overrides)?;
        Pipeline::read(root, text, base, run_overrides)
    }

    pub(crate) fn read(
        root: yaml::Node,
        text: &str,
        base: &Path,
        run_overrides: RunOverrides,
    ) -> Result<Self, Diagnostic> {
        let base = &File::new(base.into(), text.into());
        let mut file = Section::new("the pipeline file", root, base)?;
        if let Some(location) = file.find(&["unfinished"]) {
            return Err(Diagnostic::new("the import of this job is unfinished")
                .help("deal with each point that is listed here, then remove the key")
                .at(location));
        }
        file.allow(Self::SECTIONS)?;
        let (source, mut components) =
            (file.take("source").ok_or_else(|| file.missing("source"))?, Vec::new());
        let mut job = Section::new(
            "`pipeline`",
            file.take("pipeline").unwrap_or_else(|| yaml::Node::empty(file.location)),
            base,
        )?;
        let mut notes = Vec::new();
        let functions = flink::read_functions(&mut job, &mut components, &mut notes)?;
        let has_flink_conf = job.take(flink::FLINK_CONF).or(file.take(flink::FLINK_CONF)).is_some();

        let mut source = Section::new("the source", source, base)?;
        let source_type = source.peek("type")?.unwrap_or_default();
        let specs =
            || Spec::installed().iter().filter(|spec| spec.name.eq_ignore_ascii_case(&source_type));
        if specs().any(|spec| spec.has_schemas) {
            let named = source.peek("database")?;
            base.database.get_or_init(|| named.into());
        }
        // The form of a pattern depends on the type, so a misspelt type would show as a wrong pattern.
        let misspelt = source
            .find(&["type"])
            .filter(|_| specs().next().is_none() && !Spec::installed().is_empty());
        let tables = source.take_patterns("tables").map_err(|error| match misspelt {
            Some(location) => {
                let names =
                    Spec::installed().iter().filter(|spec| spec.has_schemas).map(|spec| spec.name);
                Diagnostic::new("there is no source of this `type`")
                    .help(format!(
                        "check its spelling; `{}` takes patterns of three names",
                        Vec::from_iter(names).join("`, `")
                    ))
                    .at(location)
            }
            None => error,
        })?;
        let excluded = source.take_patterns("tables.exclude")?.unwrap_or_default();
        let tables = tables.ok_or_else(|| source.missing("tables"))?;
        let (mut source, job) = (source.into_options()?, job.into_options()?);
        let database = base.database.get().and_then(|database| database.borrow().clone());
        if let Some(value) = database.clone().filter(|_| source.get("database").is_none()) {
            let location = source.location();
            source.add(Setting { key: "database".into(), value, key_location: location, location });
        }

        job.allow(&[&Self::job_keys()])?;
        notes.extend(job.needless(flink::NEEDLESS_IN_PIPELINE));
        notes.extend(has_flink_conf.then(|| "`flink-conf` is not needed: there is no cluster, and progress is committed with the rows".into()));

        let (behavior, dead_letters) =
            (Behavior::read(&job)?, sink::read_on_error(&job)?.unwrap_or(false));
        let behavior = if source.flag(flink::SCHEMA_CHANGES)? == Some(false) {
            Some(Behavior::Ignore)
        } else {
            behavior
        };
        let sinks = Section::list("the sink", file.take("sink"), base)?.into_iter();
        let sinks = sinks
            .map(|sink| SinkRule::read(sink, behavior, dead_letters))
            .collect::<Result<Vec<_>, _>>()?;
        if sinks.is_empty() {
            return Err(file.missing("sink"));
        }

        let mut expressions = Vec::new();
        let transforms =
            Section::list("a transform rule", file.take("transform"), base)?.into_iter();
        let transforms = transforms
            .map(|rule| TransformRule::read(rule, &sinks, &mut components, &mut expressions));
        let transforms = transforms.collect::<Result<_, _>>()?;
        let routes = Section::list("a route", file.take("route"), base)?.into_iter();
        let routes =
            routes.map(|rule| RouteRule::read(rule, &sinks, &mut components, &mut expressions));
        let routes = routes.collect::<Result<_, _>>()?;

        if let Some(setting) = job.get("dead-letter-path") {
            Confinement::forbid("`dead-letter-path`", setting.key_location)?;
        }
        let bounded =
            job.choice("execution.runtime-mode", &[("BATCH", true), ("STREAMING", false)])?;
        let startup = Startup::read(&source)?;
        let unmapped = [("error", UnmappedText::Error), ("replace", UnmappedText::Replace)];
        Ok(Pipeline {
            name: job.text("name").map(String::from),
            parallelism: job.number("parallelism", 1..=256)?.unwrap_or(1),
            unmapped_text: job.choice("unmapped-text", &unmapped)?.unwrap_or(UnmappedText::Error),
            startup,
            bounded: bounded.unwrap_or(false),
            rate_limit: source.number("scan.rate-limit", 1..=u64::from(u32::MAX))?,
            commit_interval: job.duration("commit-interval")?,
            dead_letter_path: job
                .get("dead-letter-path")
                .map(|_| job.output_path("dead-letter-path"))
                .transpose()?
                .or(run_overrides.dead_letter_path.clone()),
            run_overrides,
            restart_attempts: job.number("restart-attempts", 0..=u32::MAX)?.unwrap_or(10),
            stall_timeout: job
                .parse("stall-timeout", "a time from `3s` to a year, such as `30min`", |text| {
                    parse_duration(text).filter(|time| *time >= Duration::from_secs(3))
                })?
                .unwrap_or(Duration::from_secs(900)),
            newcomers: Newcomers::read(&source)?,
            names_text_operators: job.get(flink::TEXT_OPERATORS).is_some(),
            settings: flink::read_settings(&job, &source)?,
            conversions: Conversions::read(&source)?,
            routes_once: job
                .choice("route-mode", &[("ALL_MATCH", false), ("FIRST_MATCH", true)])?
                .unwrap_or(false),
            text: text.into(),
            notes,
            expressions,
            functions,
            source,
            database,
            sinks,
            components,
            tables,
            excluded,
            transforms,
            routes,
        })
    }
}
