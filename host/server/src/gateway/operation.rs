//! Operations, and their results in Flink's JSON.

use std::sync::Arc;

use axum::Json;
use axum::extract::{OriginalUri, Path, Query};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use super::session::{InSession, Session};
use crate::api::Routes;
use crate::app::lock;
use crate::error::{ApiError, Result};

/// A client that polls need not close its operations.
const MOST_KEPT: usize = 32;

pub(super) struct Operation {
    handle: String,
    job: String,
    /// The one row of its result.
    row: Vec<(&'static str, Field)>,
}

pub(super) enum Field {
    Text(String),
    Time(jiff::Timestamp),
    Map(Vec<(&'static str, String)>),
}

impl Field {
    fn logical_type(&self) -> Value {
        let text = json!({ "type": "VARCHAR", "nullable": true, "length": i32::MAX });
        match self {
            Field::Text(_) => text,
            Field::Time(_) => {
                json!({ "type": "TIMESTAMP_WITH_LOCAL_TIME_ZONE", "nullable": true, "precision": 6 })
            }
            Field::Map(_) => {
                json!({ "type": "MAP", "nullable": true, "keyType": text, "valueType": text })
            }
        }
    }

    fn value(&self, format: RowFormat) -> Value {
        match (self, format) {
            (Field::Text(text), _) => json!(text),
            (Field::Time(time), RowFormat::Json) => json!(format!("{time:.3}")),
            (Field::Time(time), RowFormat::PlainText) => {
                json!(time.strftime("%F %T%.6f").to_string())
            }
            (Field::Map(pairs), RowFormat::Json) => Value::from_iter(pairs.iter().cloned()),
            (Field::Map(pairs), RowFormat::PlainText) => {
                json!(format!(
                    "{{{}}}",
                    Vec::from_iter(pairs.iter().map(|(key, value)| format!("{key}={value}")))
                        .join(", ")
                ))
            }
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum RowFormat {
    #[default]
    #[serde(alias = "json")]
    Json,
    #[serde(alias = "plain_text")]
    PlainText,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Fetch {
    #[param(inline)]
    row_format: Option<RowFormat>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Started {
    operation_handle: String,
}

impl Session {
    pub(super) fn finish(&self, job: String, row: Vec<(&'static str, Field)>) -> Json<Started> {
        let (handle, mut operations) = (Uuid::new_v4().to_string(), lock(&self.operations));
        operations.push_front(Operation { handle: handle.clone(), job, row }.into());
        operations.truncate(MOST_KEPT);
        Json(Started { operation_handle: handle })
    }

    fn operation(&self, handle: &str) -> Result<Arc<Operation>> {
        let found =
            lock(&self.operations).iter().find(|operation| operation.handle == handle).cloned();
        found.ok_or_else(|| ApiError::missing("operation", handle))
    }
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_operation_status))
        .routes(routes!(cancel_operation))
        .routes(routes!(close_operation))
        .routes(routes!(fetch_results))
}

/// An operation's status, which is not that of its job
#[utoipa::path(get, path = "/sessions/{session_handle}/operations/{operation_handle}/status", tag = "gateway", responses((status = 200, body = Object)))]
async fn get_operation_status(
    in_session: InSession,
    Path((_, handle)): Path<(String, String)>,
) -> Result<Json<Value>> {
    in_session.session.operation(&handle).map(|_| Json(json!({ "status": "FINISHED" })))
}

/// Refused, as Flink refuses it for an operation that has finished
#[utoipa::path(
    post,
    path = "/sessions/{session_handle}/operations/{operation_handle}/cancel",
    tag = "gateway",
    responses()
)]
async fn cancel_operation(
    in_session: InSession,
    Path((_, handle)): Path<(String, String)>,
) -> Result<()> {
    let job = &in_session.session.operation(&handle)?.job;
    Err(ApiError::conflict("the operation has finished")
        .help(format!("the statement `STOP JOB '{job}'` stops its job")))
}

/// Forget an operation
#[utoipa::path(delete, path = "/sessions/{session_handle}/operations/{operation_handle}/close", tag = "gateway", responses((status = 200, body = Object)))]
async fn close_operation(
    in_session: InSession,
    Path((_, handle)): Path<(String, String)>,
) -> Result<Json<Value>> {
    in_session.session.operation(&handle)?;
    lock(&in_session.session.operations).retain(|operation| operation.handle != handle);
    Ok(Json(json!({ "status": "CLOSED" })))
}

/// An operation's one row at token 0, and the end at token 1
#[utoipa::path(get, path = "/sessions/{session_handle}/operations/{operation_handle}/result/{token}", tag = "gateway", params(Fetch), responses((status = 200, body = Object)))]
async fn fetch_results(
    in_session: InSession,
    Path((_, handle, token)): Path<(String, String, u64)>,
    Query(Fetch { row_format }): Query<Fetch>,
    OriginalUri(uri): OriginalUri,
) -> Result<Json<Value>> {
    let (operation, format) =
        (in_session.session.operation(&handle)?, row_format.unwrap_or_default());
    let columns = operation.row.iter().map(|(name, field)| json!({ "name": name, "logicalType": field.logical_type(), "comment": null }));
    let mut page = json!({
        "resultType": "EOS",
        "isQueryResult": false,
        "jobID": operation.job,
        "resultKind": "SUCCESS_WITH_CONTENT",
        "results": { "columns": Value::from_iter(columns), "rowFormat": format, "data": [] },
    });
    match token {
        0 => {
            let fields =
                Value::from_iter(operation.row.iter().map(|(_, field)| field.value(format)));
            let (base, query) =
                (uri.path().trim_end_matches('0'), uri.query().map(|query| format!("?{query}")));
            page["results"]["data"] = json!([{ "kind": "INSERT", "fields": fields }]);
            page["nextResultUri"] = format!("{base}1{}", query.unwrap_or_default()).into();
            page["resultType"] = "PAYLOAD".into();
        }
        1 => {}
        _ => return Err(ApiError::invalid("the result has the tokens 0 and 1")),
    }
    Ok(Json(page))
}
