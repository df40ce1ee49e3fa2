//! The two statements that a scheduler needs.

use axum::Json;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::operation::{Field, Started};
use super::session::InSession;
use crate::access::Role;
use crate::api::{Input, Routes};
use crate::error::{ApiError, Result};
use crate::run::State;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(execute_statement))
}

/// Flink's other fields say where to find the job and how long to wait, neither of which is in doubt.
#[derive(Deserialize, ToSchema)]
struct StatementRequest {
    #[schema(example = "DESC JOB '0006471f0c3a25e8d1f49b7a60c2d913'")]
    statement: String,
}

/// Run `DESC JOB 'id'`, `DESCRIBE JOB 'id'` or `STOP JOB 'id'`
#[utoipa::path(post, path = "/sessions/{session_handle}/statements", tag = "gateway", request_body = StatementRequest, responses((status = 200, body = Started)))]
async fn execute_statement(
    in_session: InSession,
    Input(request): Input<StatementRequest>,
) -> Result<Json<Started>> {
    let statement = request.statement.trim().trim_end_matches(';').to_lowercase();
    let (id, row) = match Vec::from_iter(statement.split_whitespace())[..] {
        ["desc" | "describe", "job", id] => {
            let run = in_session.caller.view(in_session.caller.run(id.trim_matches('\'')).await?);
            let status = match run.state {
                // DolphinScheduler's task fails on any state but RUNNING and FINISHED.
                State::Queued | State::Running => "RUNNING",
                State::Paused => "SUSPENDED",
                State::Finished => "FINISHED",
                State::Failed => "FAILED",
                State::Canceled => "CANCELED",
            };
            let mut row = vec![
                ("job id", Field::Text(run.id.clone())),
                ("job name", Field::Text(run.pipeline)),
                ("status", Field::Text(status.into())),
                ("start time", Field::Time(run.created_at)),
            ];
            row.extend(run.error.map(|problem| ("error", Field::Text(problem.one_line()))));
            (run.id, row)
        }
        ["stop", "job", id] => {
            in_session.token.require(Role::Write as u8)?;
            (
                in_session.caller.cancel(id.trim_matches('\'')).await?.id,
                vec![("result", Field::Text("OK".into()))],
            )
        }
        _ => {
            return Err(ApiError::invalid("this gateway runs no SQL")
                .help("it takes `DESC JOB 'id'` and `STOP JOB 'id'`"));
        }
    };
    Ok(in_session.session.finish(id, row))
}
