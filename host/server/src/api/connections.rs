//! A tenant's named connections.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use millrace_model::{Confinement, Options};
use millrace_postgres::Endpoint;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Input, Routes};
use crate::access::{Reader, Writer};
use crate::error::{ApiError, Result};
use crate::records::{Connection, ConnectionType, SealedConnection, as_texts, check_name};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_connections)).routes(routes!(
        get_connection,
        save_connection,
        delete_connection
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ConnectionRequest {
    r#type: ConnectionType,
    /// The keys as a pipeline has them, secrets too.
    #[schema(value_type = BTreeMap<String, String>, example = json!({ "hostname": "db.example.com", "username": "sync", "password": "secret" }))]
    settings: BTreeMap<String, Value>,
}

fn check_keys(kind: ConnectionType, settings: &BTreeMap<String, String>) -> Result<()> {
    let (known, required): (Vec<&str>, &[&str]) = match kind {
        ConnectionType::Mysql => (Endpoint::KEYS.into(), &["hostname", "username"]),
        ConnectionType::Postgres => {
            ([Endpoint::KEYS, &["database"]].concat(), &["hostname", "username", "database"])
        }
        ConnectionType::S3 => (Confinement::S3_KEYS.to_vec(), &["s3.access-key", "s3.secret-key"]),
        // Their keys are many, and their connectors check them when a pipeline is planned.
        ConnectionType::Kafka
        | ConnectionType::Iceberg
        | ConnectionType::Doris
        | ConnectionType::Starrocks => return Ok(()),
        ConnectionType::Variables => {
            let is_name = |name: &&String| {
                !name.is_empty()
                    && name.bytes().all(|own| own.is_ascii_alphanumeric() || own == b'_')
            };
            return match settings.keys().all(|name| is_name(&name)) {
                true => Ok(()),
                false => {
                    Err(ApiError::invalid("a variable's name has only letters, digits and `_`"))
                }
            };
        }
    };
    if let Some(key) = settings.keys().find(|key| !known.contains(&key.as_str())) {
        return Err(Options::unknown_key(&format!("{key:.100}"), "the connection", &known).into());
    }
    match required.iter().find(|key| !settings.contains_key(**key)) {
        Some(key) => Err(ApiError::invalid(format!("the connection needs `{key}`"))),
        None => Ok(()),
    }
}

/// The connections, without their secrets
#[utoipa::path(get, path = "/v1/tenants/{tenant}/connections", responses((status = 200, body = Vec<Connection>)))]
async fn list_connections(caller: Reader) -> Result<Json<Vec<Connection>>> {
    Ok(Json(caller.all::<SealedConnection>().await?.into_iter().map(|own| own.public).collect()))
}

/// One connection, without its secrets
#[utoipa::path(get, path = "/v1/tenants/{tenant}/connections/{name}", responses((status = 200, body = Connection)))]
async fn get_connection(
    caller: Reader,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Connection>> {
    Ok(Json(caller.get::<SealedConnection>(&name).await?.public))
}

/// Create a connection, or replace it whole
#[utoipa::path(put, path = "/v1/tenants/{tenant}/connections/{name}", request_body = ConnectionRequest, responses((status = 200, body = Connection)))]
async fn save_connection(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(ConnectionRequest { r#type, settings }): Input<ConnectionRequest>,
) -> Result<Json<Connection>> {
    check_name("connection", &name)?;
    let (mut all, _editing) = (as_texts(settings)?, caller.tenant.edit().await?);
    check_keys(r#type, &all)?;
    let has_variables = r#type == ConnectionType::Variables;
    let (secrets, settings): (BTreeMap<_, _>, _) =
        all.clone().into_iter().partition(|(key, _)| has_variables || Confinement::is_secret(key));
    for SealedConnection { public: other, .. } in caller.all().await? {
        let is_rival = has_variables && other.r#type == r#type && other.name != name;
        if let Some(key) = other.secrets.iter().find(|key| is_rival && secrets.contains_key(*key)) {
            return Err(ApiError::conflict(format!(
                "the connection `{}` has the variable {key} already",
                other.name
            )));
        }
    }
    if !matches!(r#type, ConnectionType::S3 | ConnectionType::Variables) {
        all.extend(json!(r#type).as_str().map(|name| ("type".into(), name.into())));
    }
    let sealed =
        caller.app.vault.seal(&caller.secret_owner(&name), json!(all).to_string().into())?;
    let connection = SealedConnection {
        public: Connection { name, r#type, settings, secrets: secrets.into_keys().collect() },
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
