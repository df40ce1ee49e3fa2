//! A tenant's named connections.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use jiff::Timestamp;
use millrace_model::{Confinement, is_public};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Input, Routes, connection_types};
use crate::access::{Caller, Reader, Writer};
use crate::error::{ApiError, Result};
use crate::records::{Connection, S3, SealedConnection, VARIABLES, as_texts, check_name};
use crate::worker_protocol::Task;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(test_connection))
        .routes(routes!(list_connections))
        .routes(routes!(get_connection, save_connection, delete_connection))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ConnectionRequest {
    /// That of a source or sink which reaches a server; or `s3`, or `variables`.
    #[schema(example = "mysql")]
    r#type: String,
    /// The keys as a pipeline has them, secrets too.
    #[schema(value_type = BTreeMap<String, String>, example = json!({ "hostname": "db.example.com", "username": "sync", "password": "secret" }))]
    settings: BTreeMap<String, Value>,
    /// The keys of saved secrets that stay as they are.
    #[serde(default)]
    keep: Vec<String>,
    /// Refuses to replace a connection of this name.
    #[serde(default)]
    is_new: bool,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct TestRequest {
    /// In place of the saved connection.
    draft: Option<ConnectionRequest>,
    /// For the type `s3`: a bucket to look into.
    bucket: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct TestResult {
    /// What has answered.
    message: String,
}

/// A request's settings, checked, with the secrets that it keeps.
async fn complete(
    caller: &Caller,
    name: &str,
    request: ConnectionRequest,
) -> Result<BTreeMap<String, String>> {
    let (mut settings, saved) =
        (as_texts(request.settings)?, caller.find::<SealedConnection>(name).await?);
    if request.is_new && saved.is_some() {
        return Err(ApiError::conflict(format!("there is a connection `{name}` already"))
            .help("edit that one, or choose another name"));
    }
    let saved = saved.filter(|saved| saved.public.r#type == request.r#type);
    let old = saved.map(|saved| caller.unseal(&saved)).transpose()?.unwrap_or_default();
    for key in &request.keep {
        let value = old
            .get(key)
            .ok_or_else(|| ApiError::invalid(format!("there is no saved `{key:.100}` to keep")))?;
        settings.entry(key.clone()).or_insert_with(|| value.clone());
    }
    // Otherwise whoever may write could have a password sent to a server of their own.
    let is_moved = |key: &&String| {
        Confinement::is_destination(key)
            && !Confinement::is_credential(key)
            && old.get(*key) != settings.get(*key)
    };
    let moved =
        old.keys().chain(settings.keys()).find(is_moved).filter(|_| request.r#type != VARIABLES);
    if let Some((moved, kept)) = moved.zip(request.keep.first()) {
        return Err(ApiError::invalid(format!(
            "`{moved:.100}` has changed, so `{kept}` cannot be kept"
        ))
        .help(
            "enter the secrets again; a saved one goes only to the address that it was saved with",
        ));
    }
    connection_types::check(&request.r#type, &settings)?;
    Ok(settings)
}

/// Connect as a pipeline would, and write nothing
#[utoipa::path(post, path = "/v1/tenants/{tenant}/connections/{name}/test", request_body = TestRequest, responses((status = 200, body = TestResult)))]
async fn test_connection(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(TestRequest { draft, bucket }): Input<TestRequest>,
) -> Result<Json<TestResult>> {
    let (r#type, settings) = match draft {
        Some(draft) => (draft.r#type.clone(), complete(&caller, &name, draft).await?),
        None => {
            let saved = caller.get::<SealedConnection>(&name).await?;
            (saved.public.r#type.clone(), caller.unseal(&saved)?)
        }
    };
    if r#type == VARIABLES {
        return Err(ApiError::invalid("variables reach no server, so there is nothing to test"));
    }
    caller.run_task(Task::TestConnection { r#type, settings, bucket }).await.map(Json)
}

/// The connections, without their secrets
#[utoipa::path(get, path = "/v1/tenants/{tenant}/connections", responses((status = 200, body = Vec<Connection>)))]
async fn list_connections(caller: Reader) -> Result<Json<Vec<Connection>>> {
    let connections = caller.all::<SealedConnection>().await?.into_iter();
    Ok(Json(connections.map(|connection| connection.public.without_secrets()).collect()))
}

/// One connection, without its secrets
#[utoipa::path(get, path = "/v1/tenants/{tenant}/connections/{name}", responses((status = 200, body = Connection)))]
async fn get_connection(
    caller: Reader,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Connection>> {
    Ok(Json(caller.get::<SealedConnection>(&name).await?.public.without_secrets()))
}

/// Create a connection, or replace it but for the secrets in `keep`
#[utoipa::path(put, path = "/v1/tenants/{tenant}/connections/{name}", request_body = ConnectionRequest, responses((status = 200, body = Connection)))]
async fn save_connection(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(request): Input<ConnectionRequest>,
) -> Result<Json<Connection>> {
    check_name("connection", &name)?;
    let (r#type, _editing) = (request.r#type.clone(), caller.tenant.edit().await?);
    let mut all = complete(&caller, &name, request).await?;
    let has_variables = r#type == VARIABLES;
    let (secrets, settings): (BTreeMap<_, _>, _) =
        all.clone().into_iter().partition(|(key, value)| has_variables || !is_public(key, value));
    for SealedConnection { public: other, .. } in caller.all().await? {
        let is_rival = has_variables && other.r#type == r#type && other.name != name;
        if let Some(key) = other.secrets.iter().find(|key| is_rival && secrets.contains_key(*key)) {
            return Err(ApiError::conflict(format!(
                "the connection `{}` has the variable {key} already",
                other.name
            )));
        }
    }
    if ![S3, VARIABLES].contains(&r#type.as_str()) {
        all.insert("type".into(), r#type.clone());
    }
    let sealed =
        caller.app.store.vault.seal(&caller.secret_owner(&name), json!(all).to_string().into())?;
    let connection = SealedConnection {
        public: Connection {
            name,
            r#type,
            settings,
            secrets: secrets.into_keys().collect(),
            saved_at: Some(Timestamp::now()),
        },
        sealed,
    };
    caller
        .commit("connection.save", &connection.public.name, vec![caller.put(&connection)?])
        .await?;
    Ok(Json(connection.public))
}

/// Remove a connection
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/connections/{name}", responses((status = 204)))]
async fn delete_connection(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<StatusCode> {
    let _editing = caller.tenant.edit().await?;
    caller.get::<SealedConnection>(&name).await?;
    caller
        .commit("connection.delete", &name, vec![caller.remove::<SealedConnection>(&name)])
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
