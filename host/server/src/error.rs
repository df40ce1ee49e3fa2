//! How a request fails.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use millrace_model::Diagnostic;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Problem {
    pub(crate) message: String,
    pub(crate) help: Option<String>,
    /// In the pipeline, from 1.
    pub(crate) line: Option<u32>,
    pub(crate) column: Option<u32>,
    /// Trying again may help.
    #[serde(default)]
    pub(crate) may_pass: bool,
    /// It may quote rows or secrets, so the role `read` gets another message.
    #[serde(default = "unless_known")]
    pub(crate) restricted: bool,
}

/// An error that an earlier release has stored may quote anything.
fn unless_known() -> bool {
    true
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Failure {
    pub(crate) error: Problem,
}

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) problem: Problem,
}

impl Problem {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Problem { message: message.into(), ..Problem::default() }
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Problem { help: Some(help.into()), ..self }
    }

    pub(crate) fn one_line(&self) -> String {
        let line = self.line.map(|line| format!(" (line {line})")).unwrap_or_default();
        let help = self.help.as_ref().map(|help| format!("; {help}")).unwrap_or_default();
        format!("{}{line}{help}", self.message)
    }
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        ApiError { status, problem: Problem::new(message) }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub(crate) fn missing(what: &str, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("there is no {what} `{name:.100}`"))
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        ApiError { problem: self.problem.help(help), ..self }
    }
}

impl From<Problem> for ApiError {
    fn from(problem: Problem) -> Self {
        ApiError { status: StatusCode::UNPROCESSABLE_ENTITY, problem }
    }
}

impl From<Diagnostic> for ApiError {
    fn from(Diagnostic { message, help, .. }: Diagnostic) -> Self {
        Problem { message, help, ..Problem::default() }.into()
    }
}

/// The cause is about the server's own store and disk, and so is for its log alone.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("{error:#}");
        let problem = Problem { may_pass: true, ..Problem::new("the server has failed") };
        ApiError { status: StatusCode::INTERNAL_SERVER_ERROR, problem }
            .help("try again; the server's log has the cause")
    }
}

impl From<std::io::Error> for ApiError {
    fn from(error: std::io::Error) -> Self {
        anyhow::Error::from(error).context("cannot use the data folder").into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(Failure { error: self.problem })).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
