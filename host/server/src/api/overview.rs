//! Each pipeline's state at a glance, and what depends on what.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::Path;
use jiff::Timestamp;
use millrace_plan::References;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Routes, rejected};
use crate::access::{Caller, Reader, Writer};
use crate::app::lock;
use crate::error::Result;
use crate::records::{Connection, Mode, Pipeline, SealedConnection};
use crate::run::{Action, Run};
use crate::schedule::Schedule;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_overview))
        .routes(routes!(list_dependents))
        .routes(routes!(describe_deletion))
}

#[derive(Serialize, ToSchema)]
struct PipelineStatus {
    name: String,
    mode: Mode,
    version: u32,
    #[schema(value_type = String)]
    saved_at: Timestamp,
    saved_by: Option<String>,
    components: Vec<String>,
    schedule: Option<Schedule>,
    /// Its present run with the action `run`, or else its last.
    run: Option<Run>,
    lag_seconds: Option<f64>,
    /// What has been saved that its streaming run lacks until it is reloaded.
    pending_changes: Vec<String>,
}

async fn connections(caller: &Caller) -> Result<Vec<Connection>> {
    Ok(caller.all::<SealedConnection>().await?.into_iter().map(|sealed| sealed.public).collect())
}

/// Each pipeline with its schedule and its present or last run
#[utoipa::path(get, path = "/v1/tenants/{tenant}/overview", responses((status = 200, body = Vec<PipelineStatus>)))]
async fn get_overview(caller: Reader) -> Result<Json<Vec<PipelineStatus>>> {
    let (components, connections) = (caller.component_hashes().await?, connections(&caller).await?);
    let (pipelines, entries) =
        (caller.all::<Pipeline>().await?, caller.app.queue.of(&caller.tenant));
    let statuses = pipelines.into_iter().map(|pipeline| {
        let own = entries.iter().filter(|entry| entry.pipeline == pipeline.name);
        let present =
            own.map(|entry| lock(&entry.live)).find(|live| live.run.action == Action::Run);
        let stream = present
            .as_ref()
            .filter(|live| live.assignment.is_stream() && !live.assignment.is_canceled);
        let pending_changes = stream
            .map(|live| live.changes_since(&pipeline, &components, &connections))
            .unwrap_or_default();
        let lag_seconds = present.as_ref().and_then(|live| live.trace.course.activity.lag_seconds);
        let run = present.map(|live| live.run.clone());
        let run = run.or_else(|| lock(&caller.tenant.last_runs).get(&pipeline.name).cloned());
        let Pipeline { name, traits, version, saved_at, saved_by, .. } = pipeline;
        let schedule = lock(&caller.tenant.schedules).get(&name).cloned();
        PipelineStatus {
            name,
            mode: traits.mode,
            version,
            saved_at,
            saved_by,
            components: traits.components,
            schedule,
            run: run.map(|run| caller.view(run)),
            lag_seconds,
            pending_changes,
        }
    });
    Ok(Json(statuses.collect()))
}

/// The pipelines that could not start without a connection, as they are saved or as they run
#[utoipa::path(get, path = "/v1/tenants/{tenant}/connections/{name}/dependents", responses((status = 200, body = Vec<String>)))]
async fn list_dependents(
    caller: Reader,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<BTreeSet<String>>> {
    let connection = caller.get::<SealedConnection>(&name).await?.public;
    let saved =
        caller.all::<Pipeline>().await?.into_iter().map(|pipeline| (pipeline.name, pipeline.text));
    let entries = caller.app.queue.of(&caller.tenant).into_iter();
    let running =
        entries.map(|entry| (entry.pipeline.clone(), lock(&entry.live).assignment.text.clone()));
    let using = saved.chain(running).filter(|(_, text)| connection.is_among(&References::of(text)));
    Ok(Json(using.map(|(name, _)| name).collect()))
}

/// What deleting a pipeline would discard, and what it would leave, each as a sentence
#[utoipa::path(get, path = "/v1/tenants/{tenant}/pipelines/{name}/deletion", responses((status = 200, body = Vec<String>)))]
async fn describe_deletion(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Vec<String>>> {
    let pipeline = caller.get::<Pipeline>(&name).await?;
    let rejected: u64 =
        rejected::search(&caller, &name, Default::default()).await?.tables.values().sum();
    let references = References::of(&pipeline.text);
    let has_slots = |connection: &Connection| {
        connection.r#type == "postgres" && references.source.as_ref() == Some(&connection.name)
    };
    let keeps_log =
        pipeline.traits.mode != Mode::Snapshot && connections(&caller).await?.iter().any(has_slots);
    let consequences = [
        (true, format!("Its text is discarded, with every version ({}).", pipeline.version)),
        (lock(&caller.tenant.schedules).contains_key(&name), "Its schedule is discarded.".into()),
        (rejected > 0, format!("Its rejected rows ({rejected}) are discarded. They have reached no target.")),
        (caller.tenant.state(&name).join("checkpoints").exists(), "The progress of its `http` sink is discarded, so a new run would send every row again.".into()),
        (keeps_log, "Its replication slot stays, and fills the source's disk, unless you drop the slot first.".into()),
        (true, "Its target tables and its past runs stay.".into()),
    ];
    Ok(Json(
        consequences
            .into_iter()
            .filter_map(|(applies, sentence)| applies.then_some(sentence))
            .collect(),
    ))
}
