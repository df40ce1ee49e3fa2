//! What a job that reads the log keeps in its sink.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Copied, Diagnostic, Entries, Position};
use millrace_plan::{Flow, Plan};
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

const FORMAT_VERSION: u64 = 1;
const JOB: &str = "job";

#[derive(Default)]
pub(crate) struct State {
    pub(crate) job: JobEntry,
    /// By [`entry_name`].
    pub(crate) flows: BTreeMap<String, FlowEntry>,
}

/// The one entry that each commit of changes rewrites.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct JobEntry {
    format_version: u64,
    /// Every flow that is not parked has come at least this far.
    pub(crate) position: Option<Position>,
    /// The replay boundary: the targets may hold the effect of changes up to here.
    pub(crate) boundary: Option<Position>,
    /// How many row images a change log has numbered.
    pub(crate) sequence: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FlowEntry {
    /// For people who read the entry.
    pub(crate) source: String,
    pub(crate) fingerprint: String,
    /// `None` until the flow has begun.
    pub(crate) position: Option<Position>,
    pub(crate) copied: Copied,
    /// The pipeline no longer has this flow. If it returns, it goes on from its own position.
    pub(crate) parked: bool,
}

impl State {
    /// Whatever can be read of `entries`, for a job that starts over. A newer format is still refused.
    pub(crate) fn salvage(entries: &Entries) -> Result<State, Diagnostic> {
        check_format(entries)?;
        Ok(State::read(entries).unwrap_or_default())
    }

    /// Gives each flow its own position, so that the job's can start anew.
    pub(crate) fn read(entries: &Entries) -> Result<State, Diagnostic> {
        let damaged = |error| {
            Diagnostic::new(format!("the job's stored progress is damaged: {error}"))
                .help("run with `--restart`")
        };
        let Some(job) = entries.get(JOB) else { return Ok(State::default()) };
        check_format(entries)?;
        let mut state =
            State { job: serde_json::from_str(job).map_err(damaged)?, flows: BTreeMap::new() };
        let reached = state.job.position.take();
        for (name, entry) in entries.iter().filter(|(name, _)| *name != JOB) {
            let mut flow: FlowEntry = serde_json::from_str(entry).map_err(damaged)?;
            if !flow.parked {
                flow.position = flow.position.map(|own| own.later(reached.as_ref()));
            }
            state.flows.insert(name.clone(), flow);
        }
        Ok(state)
    }

    pub(crate) fn job_entries(&mut self) -> Result<Entries> {
        self.job.format_version = FORMAT_VERSION;
        Ok(Entries::from([(JOB.into(), serde_json::to_string(&self.job)?)]))
    }

    pub(crate) fn all_entries(&mut self) -> Result<Entries> {
        let mut entries = self.job_entries()?;
        for (name, flow) in &self.flows {
            entries.insert(name.clone(), serde_json::to_string(flow)?);
        }
        Ok(entries)
    }
}

fn check_format(entries: &Entries) -> Result<(), Diagnostic> {
    let job = entries.get(JOB).and_then(|job| serde_json::from_str::<serde_json::Value>(job).ok());
    match job.and_then(|job| job["format_version"].as_u64()) {
        Some(version) if version > FORMAT_VERSION => Err(Diagnostic::new(format!(
            "the job's progress has format {version}, and this Millrace reads up to {FORMAT_VERSION}"
        ))
        .help("upgrade Millrace")),
        _ => Ok(()),
    }
}

/// A flow is a source table with its targets; routed elsewhere, it is a new one.
pub(crate) fn entry_name(plan: &Plan, flow: &Flow) -> String {
    let mut targets: Vec<_> = flow.targets().map(|target| &plan.targets[target].table.id).collect();
    targets.sort();
    let names: Vec<_> = [&flow.source.table.id]
        .into_iter()
        .chain(targets)
        .map(|id| [&id.database, &id.table])
        .collect();
    hash(&json!(names))
}

/// Changes when old rows may no longer map to the target rows that they once gave. It is stored,
/// so it is made of text that stays the same between versions.
pub(crate) fn fingerprint(plan: &Plan, flow: &Flow) -> String {
    let schema = &flow.source.table.schema;
    let columns = schema.columns.iter().map(|column| {
        let labels = match &column.data_type {
            millrace_model::LogicalType::Enum { members, .. }
            | millrace_model::LogicalType::Set { members, .. } => &members[..],
            _ => &[],
        };
        json!([
            column.name,
            column.data_type.to_string(),
            column.data_type.encoding().map(|e| &e.collation),
            labels
        ])
    });
    let components = flow
        .components()
        .map(|index| json!([plan.components[index].sha256, plan.components[index].config]));
    let mut keys: Vec<_> =
        flow.targets().map(|target| plan.targets[target].table.schema.key_names()).collect();
    keys.sort();
    hash(&json!([
        columns.collect::<Vec<_>>(),
        schema.key_names(),
        components.collect::<Vec<_>>(),
        keys
    ]))
}

fn hash(value: &serde_json::Value) -> String {
    format!("{:032x}", xxh3_128(value.to_string().as_bytes()))
}
