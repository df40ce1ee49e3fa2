//! `millrace init`: asks for a source and sinks, looks at the source, writes a pipeline file and plans it.

mod masks;
mod questions;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use millrace_model::{
    Diagnostic, Location, OptionKind, Options, Patterns, Setting, Source, Spec, Table, TableId,
    ValueType,
};
use questions::{agrees, ask, ask_secret, choose, has_answers, is_terminal};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::commands::REFUSED;
use crate::connectors;
use crate::logger::printable;
use crate::report;

/// Of databases, and of each one's tables.
const MOST_LISTED: usize = 20;

/// The keys of a source or a sink.
type End = Map<String, Value>;

#[derive(Serialize)]
struct InitReport {
    file: PathBuf,
    /// Those that hold the passwords, and the key of the masks.
    variables: Vec<String>,
    /// `None` if a password was not to be had, so that no plan was tried.
    plan_passes: Option<bool>,
}

impl Display for InitReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.display();
        match self.plan_passes {
            Some(true) => writeln!(f, "Wrote {file}, and its plan passes. Next:")?,
            Some(false) => writeln!(
                f,
                "Wrote {file}, but its plan fails as shown above. Mend that, and then:"
            )?,
            None => writeln!(f, "Wrote {file}. Next:")?,
        }
        for name in &self.variables {
            let hint = if name == masks::KEY_VARIABLE {
                "  # long, random, and the same for every run"
            } else {
                ""
            };
            writeln!(f, "  export {name}=...{hint}")?;
        }
        writeln!(f, "  millrace plan {file}\n  millrace run {file}")
    }
}

/// The file's variables, each with its value if that is known. No value is written anywhere.
#[derive(Default)]
struct Variables(Vec<(String, Option<String>)>);

impl Variables {
    /// The text with its variable's value. `None` if that is unknown.
    fn expand(&self, text: &str) -> Option<String> {
        let variable = self.0.iter().find(|(name, _)| text == format!("${{{name}}}"));
        variable.map_or(Some(text.into()), |(_, value)| value.clone())
    }
}

pub(crate) async fn execute(
    file: &Path,
    source_type: Option<&str>,
    json: bool,
) -> Result<ExitCode> {
    if file.exists() {
        let message = format!("{} exists already", file.display());
        return Err(Diagnostic::new(message).help("name another file").into());
    }
    eprintln!("The source. Enter takes the answer in brackets.");
    let specs = connectors::source_specs();
    let types = Vec::from_iter(specs.iter().map(|spec| spec.name));
    let spec = match source_type {
        None if is_terminal() => &specs[choose("type", &types, types[0])?],
        named => &specs[types.iter().position(|name| Some(*name) == named).unwrap_or(0)],
    };
    let (mut source, mut variables, mut server) = ask_source(spec).await?;
    let (patterns, selected) = ask_tables(server.as_mut()).await?;
    source.insert("tables".into(), patterns.into());
    eprintln!("The sink.");
    let (mut sinks, mut routes) = (Vec::new(), Vec::new());
    ask_sink(&source, &mut variables, &mut sinks, &mut routes)?;

    eprintln!("The job: `batch` brings the copy up to date on each run, `streaming` keeps it so,");
    eprintln!("and `snapshot` copies once and needs no log.");
    let modes = ["batch", "streaming", "snapshot"];
    let (mode, mut job) = (modes[choose("mode", &modes, "batch")?], json!({ "parallelism": 2 }));
    match mode {
        "snapshot" => source.extend([("scan.startup.mode".into(), json!("snapshot"))]),
        mode => job["execution.runtime-mode"] = json!(mode.to_uppercase()),
    }
    let tables = match &mut server {
        Some(server) => look_at(server.as_mut(), &selected, mode != "snapshot").await?,
        None => Vec::new(),
    };
    let transforms = ask_masks(&tables, &mut variables)?;
    loop {
        sinks.last_mut().into_iter().try_for_each(|sink| offer_options(sink, &tables))?;
        if !agrees("is there another sink", "no")? {
            break;
        }
        ask_sink(&source, &mut variables, &mut sinks, &mut routes)?;
    }
    if sinks.len() == 1 {
        routes.iter_mut().for_each(|route| drop(route.shift_remove("sinks")));
    }

    let sinks = if let [only] = &sinks[..] { json!(only) } else { json!(sinks) };
    let sections = json!({ "source": source, "transform": transforms, "route": routes, "sink": sinks, "pipeline": job });
    let text = millrace_import::pipeline_text(&sections)?;
    let written = File::create_new(file).and_then(|mut opened| opened.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    let plan_passes = plan(file, &variables)?;
    let variables = variables.0.into_iter().map(|(name, _)| name).collect();
    report::print(&InitReport { file: file.into(), variables, plan_passes }, json)?;
    Ok(if plan_passes == Some(false) { REFUSED.into() } else { ExitCode::SUCCESS })
}

fn show(error: &anyhow::Error) {
    eprintln!("  {}", printable(&format!("{error:#}")));
    if let Some(help) = error.downcast_ref::<Diagnostic>().and_then(|error| error.help.as_ref()) {
        eprintln!("  help: {}", printable(help));
    }
}

/// With a connection, if one can be made.
async fn ask_source(spec: &Spec) -> Result<(End, Variables, Option<Box<dyn Source>>)> {
    loop {
        let mut variables = Variables::default();
        let source = ask_keys(spec, "SOURCE", &mut variables)?;
        let settings = source.iter().map(|(key, value)| {
            let value = variables
                .expand(&value.as_str().map_or_else(|| value.to_string(), String::from))?;
            Some(Setting {
                key: key.clone(),
                value,
                key_location: Location::default(),
                location: Location::default(),
            })
        });
        let Some(settings) = settings.collect() else {
            eprintln!(
                "  Without its password the source is not looked at. Set the variable first to have that done."
            );
            return Ok((source, variables, None));
        };
        let options = Options::new("the source", Location::default(), PathBuf::new(), settings);
        match connectors::source(&options, &connectors::facts_without_pipeline()).await {
            Ok(server) => return Ok((source, variables, Some(server))),
            Err(error) => show(&error),
        }
        if !is_terminal() || !agrees("give other answers", "yes")? {
            return Ok((source, variables, None));
        }
    }
}

/// The patterns, and the tables that they select.
async fn ask_tables(server: Option<&mut Box<dyn Source>>) -> Result<(String, Vec<TableId>)> {
    let listed = match server {
        Some(server) => Some(server.list_tables().await?),
        None => None,
    };
    let mut databases = BTreeMap::<_, BTreeSet<_>>::new();
    listed
        .iter()
        .flatten()
        .for_each(|id| _ = databases.entry(&id.database).or_default().insert(&*id.table));
    let more = |count: usize| {
        if count > MOST_LISTED {
            format!(" and {} more", count - MOST_LISTED)
        } else {
            String::new()
        }
    };
    for (database, tables) in databases.iter().take(MOST_LISTED) {
        let names = Vec::from_iter(tables.iter().take(MOST_LISTED).copied()).join(", ");
        eprintln!("  {} has {}{}", printable(database), printable(&names), more(tables.len()));
    }
    if databases.len() > MOST_LISTED {
        eprintln!("  Those are {MOST_LISTED} of its {} databases.", databases.len());
    }
    let only = databases.first_key_value().filter(|_| databases.len() == 1);
    let usual =
        only.map(|(database, _)| format!(r"{}.\.*", masks::pattern(database))).unwrap_or_default();
    ask(r"tables, as in shop.orders, crm.\.*", &usual, |text| {
        let (mut patterns, explain) = (Patterns::default(), |error: Diagnostic| {
            Vec::from_iter([error.message].into_iter().chain(error.help)).join("; ")
        });
        patterns.add(text, Location::default(), &Cell::default()).map_err(explain)?;
        let Some(listed) = &listed else { return Ok((text.into(), Vec::new())) };
        match patterns.iter().find(|pattern| !pattern.matches_any(listed)).filter(|_| is_terminal())
        {
            Some(pattern) => Err(explain(pattern.unmatched(listed, "table"))),
            None => Ok((
                text.into(),
                listed.iter().filter(|id| patterns.matches(id)).cloned().collect(),
            )),
        }
    })
}

/// Says what must change on the server, and gives the tables' schemas.
async fn look_at(
    server: &mut dyn Source,
    selected: &[TableId],
    reads_log: bool,
) -> Result<Vec<Table>> {
    if reads_log {
        match server.check_log(selected).await {
            Ok(warnings) => {
                warnings.iter().for_each(|warning| eprintln!("  warning: {}", printable(warning)))
            }
            Err(error) => {
                eprintln!("This must change on the source's server:");
                show(&error);
                if is_terminal() {
                    ask("press Enter once that is done, or to go on without", "", |_| Ok(()))?;
                }
            }
        }
    }
    // The plan will tell of a table that cannot be read.
    let described =
        server.describe(selected).await.map(|description| description.tables).unwrap_or_default();
    Ok(described.into_iter().map(|source| source.table).collect())
}

/// Gives the transform rules.
fn ask_masks(tables: &[Table], variables: &mut Variables) -> Result<Vec<Value>> {
    let mut personal =
        Vec::from_iter(tables.iter().map(|table| (table, masks::personal_columns(table))));
    personal.retain(|(_, columns)| !columns.is_empty());
    if personal.is_empty() {
        return Ok(Vec::new());
    }
    eprintln!(
        "These columns look personal, by their names. A mask replaces each value by a keyed hash of it."
    );
    for (table, columns) in &personal {
        let names = Vec::from_iter(columns.iter().map(|column| &*column.name)).join(", ");
        eprintln!("  {}", printable(&format!("{}: {names}", table.id)));
    }
    let choices = ["all", "some", "none"];
    let choice = if has_answers()? { choices[choose("mask", &choices, "all")?] } else { "none" };
    let mut rules = Vec::new();
    for (table, columns) in personal.into_iter().filter(|_| choice != "none") {
        let mut chosen = Vec::new();
        for column in columns {
            if choice == "all"
                || choose(
                    &printable(&format!("mask {}.{}", table.id, column.name)),
                    &["yes", "no"],
                    "yes",
                )? == 0
            {
                chosen.push(column);
            }
        }
        rules.extend((!chosen.is_empty()).then(|| masks::rule(table, &chosen)));
    }
    match rules.is_empty() {
        true => eprintln!("  They are copied as they are."),
        // A plan reads no row, so any key will do for it.
        false => variables.0.push((masks::KEY_VARIABLE.into(), Some("unused".into()))),
    }
    Ok(rules)
}

fn ask_sink(
    source: &End,
    variables: &mut Variables,
    sinks: &mut Vec<End>,
    routes: &mut Vec<End>,
) -> Result<()> {
    let specs = connectors::sink_specs();
    let spec =
        &specs[choose("type", &Vec::from_iter(specs.iter().map(|spec| spec.name)), "parquet")?];
    let number = if sinks.is_empty() { String::new() } else { format!("_{}", sinks.len() + 1) };
    let mut sink = ask_keys(spec, &format!("SINK{number}"), variables)?;
    if sinks.iter().any(|other| other["type"] == spec.name) {
        sink.insert("name".into(), format!("{}{number}", spec.name).into());
    }
    if ["type", "hostname", "port", "database"].iter().all(|key| source.get(*key) == sink.get(*key))
    {
        eprintln!("That is the source's server, so the copies need a database of their own.");
        let database = ask("database", "copy", |text| {
            let is_plain = !text.is_empty()
                && text.chars().all(|character| character.is_alphanumeric() || character == '_');
            is_plain.then(|| text.to_owned()).ok_or("use letters, digits and `_`".into())
        })?;
        let route = json!({ "source-table": source["tables"], "sink-table": format!("{database}.<>"), "replace-symbol": "<>", "sinks": [sink.get("name").unwrap_or(&sink["type"])] });
        routes.extend(route.as_object().cloned());
    }
    sinks.push(sink);
    Ok(())
}

/// Offers what the sink's connector has for columns like these.
fn offer_options(sink: &mut End, tables: &[Table]) -> Result<()> {
    let specs = connectors::sink_specs().into_iter().filter(|spec| sink["type"] == spec.name);
    let offers = BTreeSet::from_iter(
        specs.flat_map(|spec| tables.iter().flat_map(move |table| (spec.offers)(&table.schema))),
    );
    for (key, value, effect) in offers {
        if agrees(effect, "yes")? {
            sink.insert(key.into(), value.into());
        }
    }
    Ok(())
}

/// The file gets a variable for each secret.
fn ask_keys(spec: &Spec, end: &str, variables: &mut Variables) -> Result<End> {
    let mut answers = Map::from_iter([("type".into(), spec.name.into())]);
    for &(key, usual) in &spec.questions {
        let value = match spec.option(key).map(|option| (option.kind, option.value_type)) {
            Some((OptionKind::Secret, _)) => {
                if choose(&format!("is there a {key}"), &["yes", "no"], "yes")? == 1 {
                    continue;
                }
                let name = format!("{end}_{}", key.to_uppercase());
                let secret = std::env::var(&name).map_or_else(
                    |_| ask_secret(&format!("the {key}, which is used now and not stored")),
                    |secret| Ok(Some(secret)),
                )?;
                let reference = json!(format!("${{{name}}}"));
                variables.0.push((name, secret));
                reference
            }
            Some((_, ValueType::Number { least, most })) => json!(ask(key, usual, |text| {
                let number = text.parse().ok().filter(|number| (least..=most).contains(number));
                number.ok_or_else(|| format!("write a number up to {most}"))
            })?),
            _ => json!(ask(key, usual, |text| Ok(text.to_owned()))?),
        };
        answers.insert(key.into(), value);
    }
    Ok(answers)
}

/// Runs `millrace plan` as the user will, with the secrets in its environment.
fn plan(file: &Path, variables: &Variables) -> Result<Option<bool>> {
    let values: Option<Vec<_>> =
        variables.0.iter().map(|(name, value)| Some((name, value.as_ref()?))).collect();
    let Some(values) = values else { return Ok(None) };
    eprintln!("The plan:");
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["plan", "--"])
        .arg(file)
        .envs(values)
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    Ok(Some(command.status().context("cannot run `millrace plan`")?.success()))
}
