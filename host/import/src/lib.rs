//! Turns a SeaTunnel job into a pipeline file.

mod hocon;
mod jdbc;
mod sink;
mod source;
mod sql;
mod tables;
mod transform;
mod yaml;

use millrace_model::Diagnostic;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::hocon::{Block, Job};
pub use crate::yaml::pipeline_text;

type Keys = Map<String, Value>;

#[derive(Default, Serialize)]
pub struct Imported {
    pub pipeline: String,
    /// What would change rows if it were left out. The file lists these under a key that keeps it from running.
    pub unfinished: Vec<String>,
    /// What has been left out, or works differently here.
    pub notes: Vec<String>,
}

impl Imported {
    fn cannot(&mut self, block: &Block, what: impl AsRef<str>) {
        push_once(&mut self.unfinished, format!("{}: {}", block.label, what.as_ref()));
    }

    fn note(&mut self, block: &Block, what: impl AsRef<str>) {
        push_once(&mut self.notes, format!("{}: {}", block.label, what.as_ref()));
    }

    /// Names the keys that nothing has read, and never their values, which may be secrets.
    fn leave(&mut self, block: &Block) {
        let keys = block.unread();
        if !keys.is_empty() {
            self.note(block, format!("left out `{}`", keys.join("`, `")));
        }
    }
}

impl std::fmt::Display for Imported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.pipeline)
    }
}

fn push_once(list: &mut Vec<String>, text: String) {
    if !list.contains(&text) {
        list.push(text);
    }
}

pub fn import(text: &str) -> Result<Imported, Diagnostic> {
    let (mut job, mut out) = (Job::parse(text)?, Imported::default());
    let is_readable =
        |block: &&Block| ["mysql-cdc", "postgres-cdc", "jdbc"].contains(&block.plugin.as_str());
    let database = job.sources.iter().find(is_readable).and_then(source::postgres_database);
    database.iter().for_each(|database| job.drop_database(database));
    let Some(first) = job.sources.iter().find(is_readable) else {
        return Err(Diagnostic::new("the job has no `MySQL-CDC`, `Postgres-CDC` or `Jdbc` source").help("Millrace reads MySQL and PostgreSQL; give it a SeaTunnel job with `source { ... }` and `sink { ... }`"));
    };
    if job.sinks.is_empty() {
        return Err(Diagnostic::new("the job has no sink").help("add a `sink { ... }` block"));
    }
    if job.has_include {
        out.unfinished
            .push("an `include` is not read; paste that file in, and import again".into());
    }
    let mut pipeline = read_env(&job.env);
    let (mut source, mut readers) =
        (source::connection(first, &mut pipeline, &mut out)?, Vec::new());
    for block in &job.sources {
        if is_readable(&block)
            && block.plugin == first.plugin
            && source::is_same_server(first, block)
        {
            readers.push(source::Reader::new(block, &mut out));
        } else {
            out.cannot(
                block,
                "a pipeline reads one server in one way; give this source a job of its own",
            );
        }
    }
    source.insert(
        "tables".into(),
        yaml::one_or_list(readers.iter().flat_map(|reader| reader.patterns()).collect()),
    );

    let mut sinks = sink::Sinks::new(database);
    for block in &job.sinks {
        let paths = transform::paths_to(block, &job, &readers, &mut out);
        sinks.add(block, &paths, &readers, &mut out);
    }
    job.sources
        .iter()
        .chain(&job.transforms)
        .chain(&job.sinks)
        .chain([&job.env])
        .for_each(|block| out.leave(block));

    let (transforms, routes, sinks) = sinks.finish();
    let file = json!({ "unfinished": out.unfinished, "source": source, "transform": transforms, "route": routes, "sink": sinks, "pipeline": pipeline });
    out.pipeline = pipeline_text(&file)?;
    Ok(out)
}

fn read_env(env: &Block) -> Keys {
    let mut pipeline = Keys::new();
    env.carry(&mut pipeline, "name", &["job.name"]);
    env.carry(&mut pipeline, "parallelism", &["parallelism", "execution.parallelism"]);
    let is_streaming =
        env.text(&["job.mode"]).is_some_and(|mode| mode.eq_ignore_ascii_case("STREAMING"));
    pipeline.insert(
        "execution.runtime-mode".into(),
        if is_streaming { "STREAMING" } else { "BATCH" }.into(),
    );
    pipeline
}
