//! The keys that come from Flink CDC and concern no connector: what each does here, or why it need not.

use millrace_expr::{Settings, TextOperators, Zone};
use millrace_model::{Confinement, Diagnostic, LogicalType, Options};

use crate::rules::{COMPONENT_KEYS, ComponentRule, PythonCode, read_component, read_rule};
use crate::section::Section;
use crate::written::Written;

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) const METADATA: &str = "metadata.list";
pub(crate) const SCHEMA_CHANGES: &str = "schema-change.enabled";
pub(crate) const BOOLEANS: &str = "treat-tinyint1-as-boolean.enabled";
pub(crate) const LEGACY_JSON: &str = "use.legacy.json.format";
pub(crate) const COMMENTS: &str = "include-comments.enabled";
pub(crate) const NEW_AT_START: &str = "scan.newly-added-table.enabled";
pub(crate) const NEW_IN_LOG: &str = "scan.binlog.newly-added-table.enabled";

pub(crate) const FUNCTIONS: &str = "user-defined-function";
pub(crate) const FLINK_CONF: &str = "flink-conf";
const ZONE: &str = "local-time-zone";
const DECIMALS: &str = "transform.decimal.precision.mode";
const LOSS: &str = "transform.lossy-results";
pub(crate) const TEXT_OPERATORS: &str = "transform.text-operators";
pub(crate) const PIPELINE_KEYS: &[&str] =
    &[FUNCTIONS, FLINK_CONF, ZONE, DECIMALS, LOSS, TEXT_OPERATORS];

const PYTHON_CODE: &str = "python-code";
pub(crate) const PYTHON_FILES: &str = "python-files";
const PYTHON_EXECUTABLE: &str = "python-executable";

const NO_OPERATORS: &str = "there are no Flink operators";
const IN_BATCHES: &str = "expressions run on whole batches";
pub(crate) const NEEDLESS_IN_PIPELINE: &[(&str, &str)] = &[
    ("schema.operator.uid", NO_OPERATORS),
    ("operator.uid.prefix", NO_OPERATORS),
    (
        "schema-operator.rpc-timeout",
        "a schema change is made in the same process, however long it takes",
    ),
    ("sink.partitioning.strategy", "changes reach each sink in the order of the binlog"),
    ("transform.async-execution.enabled", IN_BATCHES),
    ("transform.async-execution.timeout", IN_BATCHES),
    ("transform.async-execution.capacity", IN_BATCHES),
    ("transform.async-execution.worker-threads", IN_BATCHES),
];

/// What Flink CDC does to every table by default, and Millrace only when told.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Conversions {
    pub(crate) booleans: bool,
    pub(crate) compact_json: bool,
    pub(crate) no_comments: bool,
}

/// Which tables a job takes up that it has not had before.
#[derive(Clone, Copy)]
pub struct Newcomers {
    /// Those that are there when a later run starts.
    pub at_start: bool,
    /// Those that the log creates.
    pub in_log: bool,
}

impl Conversions {
    pub(crate) fn read(source: &Options) -> Result<Self> {
        Ok(Conversions {
            booleans: source.flag(BOOLEANS)? == Some(true),
            compact_json: source.flag(LEGACY_JSON)? == Some(true),
            no_comments: source.flag(COMMENTS)? == Some(false),
        })
    }
}

impl Newcomers {
    pub(crate) fn read(source: &Options) -> Result<Self> {
        Ok(Newcomers {
            at_start: source.flag(NEW_AT_START)?.unwrap_or(true),
            in_log: source.flag(NEW_IN_LOG)?.unwrap_or(true),
        })
    }
}

pub(crate) fn read_settings(job: &Options, source: &Options) -> Result<Settings> {
    let zone =
        job.parse(ZONE, "a time zone such as `Asia/Shanghai`, `GMT+08:00` or `UTC`", |name| {
            if name == "systemDefault" { Zone::system() } else { Zone::parse(name) }
        })?;
    let known = Settings::SOURCE_METADATA;
    let metadata =
        source.parse(METADATA, format!("a list of `{}`", known.join("`, `")), |list| {
            let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
            names.map(|name| known.contains(&name).then(|| name.to_owned())).collect()
        })?;
    Ok(Settings {
        zone: zone.unwrap_or(Zone::UTC),
        decimal_digits: job
            .choice(DECIMALS, &[("UP_TO_19", 19), ("UP_TO_38", 38)])?
            .unwrap_or(LogicalType::MAX_DECIMAL_PRECISION),
        is_lossy: job.choice(LOSS, &[("error", false), ("allow", true)])?.unwrap_or(false),
        text_operators: job
            .choice(
                TEXT_OPERATORS,
                &[("sql", TextOperators::Sql), ("flink-cdc", TextOperators::FlinkCdc)],
            )?
            .unwrap_or(TextOperators::Sql),
        metadata: metadata.unwrap_or_default(),
        namespace: source
            .text("database")
            .filter(|_| {
                source.flag("table-id.include-database").is_ok_and(|flag| flag == Some(true))
            })
            .unwrap_or_default()
            .into(),
    })
}

pub(crate) fn function_keys() -> Vec<&'static str> {
    let own = ["name", "description", "options", PYTHON_CODE, PYTHON_FILES, PYTHON_EXECUTABLE];
    [&own[..], &COMPONENT_KEYS].concat()
}

/// Each function's name, with its index into `components`.
pub(crate) fn read_functions(
    job: &mut Section,
    components: &mut Vec<ComponentRule>,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, usize)>> {
    if let Some(location) = job.find(&["model"]) {
        return Err(Diagnostic::new("`model` cannot run here: a model's answer could differ when a row is replayed or verified")
            .help("remove `model`, and the expressions that call it")
            .at(location));
    }
    let mut functions = Vec::<(String, usize)>::new();
    for mut entry in Section::list("a function", job.take(FUNCTIONS), job.file)? {
        if let Some(location) = entry.find(&["classpath"]) {
            return Err(Diagnostic::new("a Java function cannot run here: user-defined functions are WebAssembly components")
                .help("write it in Python, JavaScript or Rust, and put `component: FILE` in place of `classpath`")
                .at(location));
        }
        entry.allow(&function_keys())?;
        if let Some(location) = entry.find(&["config"]).and(entry.find(&["options"])) {
            return Err(Diagnostic::new("`options` is another name for `config`")
                .help("keep one of the two")
                .at(location));
        }
        let name = entry.take_text("name")?.ok_or_else(|| entry.missing("name"))?;
        if !name
            .value
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || character == '_')
            || name.value.starts_with(|character: char| character.is_ascii_digit())
        {
            return Err(name.invalid("letters, digits and `_`"));
        }
        if functions.iter().any(|(known, _)| known.eq_ignore_ascii_case(&name.value)) {
            return Err(name.invalid("a name that no other function has"));
        }
        let Some(code) = entry.take_written(PYTHON_CODE)? else {
            if let Some(location) = entry.find(&[PYTHON_FILES, PYTHON_EXECUTABLE]) {
                return Err(Diagnostic::new("this goes with `python-code`")
                    .help("remove it; a .py component finds its packages in the nearest `.venv`")
                    .at(location));
            }
            functions.push((name.value, read_component(entry, components)?));
            continue;
        };
        if entry.take(PYTHON_EXECUTABLE).is_some() {
            notes.push(format!(
                "`{PYTHON_EXECUTABLE}` is not needed: the sandbox has its own Python"
            ));
        }
        components.push(read_python_code(entry, &name.value, code)?);
        functions.push((name.value, components.len() - 1));
    }
    Ok(functions)
}

fn read_python_code(mut entry: Section, name: &str, code: Written) -> Result<ComponentRule> {
    if Confinement::current().is_some() {
        return Err(Diagnostic::new("`python-code` cannot run on the server")
            .help("build it with `millrace guest build`, upload it, and name it as `component`")
            .at(code.location));
    }
    if let Some(location) = entry.find(&["component", "config", "options"]) {
        return Err(Diagnostic::new(
            "a function with `python-code` has no component and no config",
        )
        .help("remove one of the two")
        .at(location));
    }
    let (base, libraries) = (entry.file.base.clone(), entry.take_list(PYTHON_FILES)?);
    let libraries = libraries.into_iter().flatten().map(|path| base.join(path.value)).collect();
    let python_code = Some(PythonCode { source: code.text, libraries });
    Ok(ComponentRule { python_code, ..read_rule(entry, name.into(), base, code.location)? })
}
