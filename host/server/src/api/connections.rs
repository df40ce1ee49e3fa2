//! A tenant's named connections.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use millrace_model::{Confinement, ConnectionKeys, OptionKind, Options, Spec, is_public};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Input, Routes};
use crate::access::{Reader, Token, Writer};
use crate::error::{ApiError, Result};
use crate::records::{Connection, S3, SealedConnection, VARIABLES, as_texts, check_name};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_connection_types))
        .routes(routes!(list_connections))
        .routes(routes!(get_connection, save_connection, delete_connection))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ConnectionRequest {
    /// That of a source or sink which reaches a server; or `s3`, or `variables`.
    #[schema(example = "mysql")]
    r#type: String,
    /// The keys as a pipeline has them, secrets too.
    #[schema(value_type = BTreeMap<String, String>, example = json!({ "hostname": "db.example.com", "username": "sync", "password": "secret" }))]
    settings: BTreeMap<String, Value>,
}

#[derive(Serialize, ToSchema)]
struct ConnectionType {
    r#type: String,
    /// The keys that a form should ask for. The type may take others too.
    keys: Vec<ConnectionKey>,
}

#[derive(Serialize, ToSchema)]
struct ConnectionKey {
    name: String,
    is_secret: bool,
    default: Option<String>,
}

/// The connectors that a connection can stand for.
fn connectors() -> impl Iterator<Item = &'static Spec> {
    Spec::installed().iter().filter(|spec| !matches!(spec.connection, ConnectionKeys::None))
}

fn check_keys(kind: &str, settings: &BTreeMap<String, String>) -> Result<()> {
    let connection = connectors().find(|spec| spec.name == kind).map(|spec| &spec.connection);
    let (known, required): (&[&str], &[&str]) = match (kind, connection) {
        (_, Some(ConnectionKeys::Only { known, required })) => (known, required),
        (_, Some(_)) => return Ok(()),
        (S3, None) => (Confinement::S3_KEYS, &["s3.access-key", "s3.secret-key"]),
        (VARIABLES, None) => {
            let is_name = |name: &String| {
                !name.is_empty()
                    && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            };
            return match settings.keys().all(is_name) {
                true => Ok(()),
                false => {
                    Err(ApiError::invalid("a variable's name has only letters, digits and `_`"))
                }
            };
        }
        (_, None) => {
            let types =
                BTreeSet::from_iter(connectors().map(|spec| spec.name).chain([S3, VARIABLES]));
            return Err(ApiError::invalid(format!("`{kind:.100}` is no type of connection"))
                .help(format!("the types are {}", Vec::from_iter(types).join(", "))));
        }
    };
    if let Some(key) = settings.keys().find(|key| !known.contains(&key.as_str())) {
        return Err(Options::unknown_key(&format!("{key:.100}"), "the connection", known).into());
    }
    match required.iter().find(|key| !settings.contains_key(**key)) {
        Some(key) => Err(ApiError::invalid(format!("the connection needs `{key}`"))),
        None => Ok(()),
    }
}

/// The types of connection that reach a server
#[utoipa::path(get, path = "/v1/connection-types", responses((status = 200, body = Vec<ConnectionType>)))]
async fn list_connection_types(_: Token) -> Json<Vec<ConnectionType>> {
    let of_connectors = connectors().map(|spec| match &spec.connection {
        ConnectionKeys::Only { known, .. } => (spec.name, known.clone()),
        _ => (spec.name, spec.questions.iter().map(|(key, _)| *key).collect()),
    });
    let mut types = Vec::<ConnectionType>::new();
    for (name, keys) in of_connectors.chain([(S3, Confinement::S3_KEYS.into())]) {
        // A source and a sink of one name share their connections.
        if types.iter().all(|known| known.r#type != name) {
            let keys = keys.iter().filter_map(|key| describe_key(name, key)).collect();
            types.push(ConnectionType { r#type: name.into(), keys });
        }
    }
    Json(types)
}

/// `None` for a certificate or a private key, whose lines do not fit a form's field.
fn describe_key(connection_type: &str, key: &str) -> Option<ConnectionKey> {
    let mut specs =
        Spec::installed().iter().filter(|spec| [spec.name, S3].contains(&connection_type));
    let option = specs.find_map(|spec| spec.option(key))?;
    (option.kind != OptionKind::PemFile).then(|| ConnectionKey {
        name: key.into(),
        is_secret: option.kind == OptionKind::Secret,
        default: option.default.map(String::from),
    })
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

/// Create a connection, or replace it whole
#[utoipa::path(put, path = "/v1/tenants/{tenant}/connections/{name}", request_body = ConnectionRequest, responses((status = 200, body = Connection)))]
async fn save_connection(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(ConnectionRequest { r#type, settings }): Input<ConnectionRequest>,
) -> Result<Json<Connection>> {
    check_name("connection", &name)?;
    let (mut all, _editing) = (as_texts(settings)?, caller.tenant.edit().await?);
    check_keys(&r#type, &all)?;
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
