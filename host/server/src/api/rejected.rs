//! The rows in a pipeline's dead-letter file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};

use axum::Json;
use axum::extract::{Path, Query};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::runs::After;
use crate::access::{Caller, Writer};
use crate::error::Result;
use crate::records::Pipeline;

/// A page of wide rows ends early.
const MOST_BYTES: usize = 8 << 20;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(read_rejected_rows)).routes(routes!(search_rejected_rows))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct RejectedFilter {
    /// The source's, as `database.table`.
    table: Option<String>,
    /// The id of the run that has rejected them.
    run: Option<String>,
    /// Text in the reason or in a value, in any case.
    search: Option<String>,
    /// How many of the matching rows to pass over.
    after: Option<u64>,
    /// 100 by default, and at most 1000.
    limit: Option<u16>,
}

#[derive(Default, Serialize, ToSchema)]
pub(super) struct RejectedRows {
    /// How many rows each source table has in the file, whatever the filter.
    pub(super) tables: BTreeMap<String, u64>,
    /// How many rows pass the filter.
    matching: u64,
    #[schema(value_type = Vec<Object>)]
    rows: Vec<Value>,
}

impl RejectedFilter {
    fn read(&self, path: &std::path::Path) -> std::io::Result<RejectedRows> {
        let (mut found, mut bytes) = (RejectedRows::default(), 0);
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(found),
            file => BufReader::new(file?),
        };
        let (limit, search) =
            (self.limit.unwrap_or(100).min(1000), self.search.as_deref().map(str::to_lowercase));
        for line in file.split(b'\n') {
            let line = line?;
            // A crash may have cut a line short.
            let Ok(letter) = serde_json::from_slice::<Value>(&line) else { continue };
            let table =
                ["database", "table"].map(|key| letter[key].as_str().unwrap_or_default()).join(".");
            let mentions = |search: &String| {
                let values =
                    letter["values"].as_object().into_iter().flat_map(|values| values.values());
                let mut texts = values.chain([&letter["reason"]]).filter_map(Value::as_str);
                texts.any(|text| text.to_lowercase().contains(search))
            };
            let is_match = self.table.as_ref().is_none_or(|wanted| *wanted == table)
                && self.run.as_ref().is_none_or(|run| letter["run"] == *run)
                && search.as_ref().is_none_or(mentions);
            *found.tables.entry(table).or_default() += 1;
            found.matching += u64::from(is_match);
            if is_match
                && Some(found.matching) > self.after
                && found.rows.len() < limit.into()
                && bytes <= MOST_BYTES
            {
                found.rows.push(letter);
                bytes += line.len();
            }
        }
        Ok(found)
    }
}

pub(super) async fn search(
    caller: &Caller,
    pipeline: &str,
    filter: RejectedFilter,
) -> Result<RejectedRows> {
    // The file may be long, so reading it takes one of the tenant's turns.
    let (path, _turn) =
        (caller.tenant.dead_letters(pipeline), caller.tenant.errands.acquire().await);
    Ok(tokio::task::spawn_blocking(move || filter.read(&path))
        .await
        .map_err(anyhow::Error::from)??)
}

/// Up to 100 of the rows that a run has rejected and that have not arrived since, as the source had them
#[utoipa::path(get, path = "/v1/tenants/{tenant}/runs/{id}/rejected", params(After), responses((status = 200, body = Vec<Object>)))]
async fn read_rejected_rows(
    caller: Writer,
    Path((_, id)): Path<(String, String)>,
    Query(After { after }): Query<After>,
) -> Result<Json<Vec<Value>>> {
    let pipeline = caller.run(&id).await?.pipeline;
    let filter = RejectedFilter { run: Some(id), after, ..RejectedFilter::default() };
    Ok(Json(search(&caller, &pipeline, filter).await?.rows))
}

/// The rows that a pipeline's runs have rejected and that have not arrived since, the oldest first
#[utoipa::path(get, path = "/v1/tenants/{tenant}/pipelines/{name}/rejected", params(RejectedFilter), responses((status = 200, body = RejectedRows)))]
async fn search_rejected_rows(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Query(filter): Query<RejectedFilter>,
) -> Result<Json<RejectedRows>> {
    search(&caller, &caller.get::<Pipeline>(&name).await?.name, filter).await.map(Json)
}
