//! What each type of connection holds, by the connectors' specs.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use millrace_model::{
    Confinement, ConnectionKeys, OptionKind, OptionSpec, Options, Spec, ValueType,
};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::access::Token;
use crate::error::{ApiError, Result};
use crate::records::{S3, VARIABLES};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_connection_types))
}

#[derive(Serialize, ToSchema)]
struct ConnectionType {
    r#type: &'static str,
    /// None for `variables`, whose keys are the variables' names.
    keys: Vec<ConnectionKey>,
}

#[derive(Serialize, ToSchema)]
struct ConnectionKey {
    /// One that ends in `*` stands for all keys that start so.
    name: &'static str,
    description: Option<&'static str>,
    is_secret: bool,
    is_required: bool,
    /// A form should ask for it at once.
    is_common: bool,
    /// It takes a certificate or a key in PEM.
    is_multiline: bool,
    choices: Vec<&'static str>,
    default: Option<&'static str>,
}

/// The keys of one type of connection, with the spec that describes them.
struct Keys {
    spec: &'static Spec,
    known: Vec<&'static str>,
    required: &'static [&'static str],
}

/// A source and a sink of one name share their connections.
fn type_names() -> BTreeSet<&'static str> {
    let reaching =
        Spec::installed().iter().filter(|spec| !matches!(spec.connection, ConnectionKeys::None));
    reaching.map(|spec| spec.name).chain([S3, VARIABLES]).collect()
}

impl Keys {
    fn of(connection_type: &str) -> Option<Self> {
        let mut specs = Spec::installed().iter();
        if connection_type == S3 {
            let spec = specs.find(|spec| spec.option(Confinement::S3_KEYS[0]).is_some())?;
            return Some(Keys {
                spec,
                known: Confinement::S3_KEYS.into(),
                required: &["s3.access-key", "s3.secret-key"],
            });
        }
        let spec = specs.find(|spec| spec.name == connection_type)?;
        match &spec.connection {
            ConnectionKeys::None => None,
            ConnectionKeys::Only { known, required } => {
                Some(Keys { spec, known: known.clone(), required })
            }
            ConnectionKeys::Any => Some(Keys { spec, known: spec.keys(), required: &[] }),
        }
    }

    fn options(&self) -> impl Iterator<Item = &'static OptionSpec> {
        self.known.iter().filter_map(|key| self.spec.option(key))
    }

    fn describe(&self, option: &OptionSpec) -> ConnectionKey {
        let is_asked = self.spec.questions.iter().any(|(key, _)| *key == option.key);
        let is_required = self.required.contains(&option.key);
        ConnectionKey {
            name: option.key,
            description: self.spec.description(option.key),
            is_secret: matches!(option.kind, OptionKind::Secret | OptionKind::PemFile),
            is_required,
            is_common: is_required || is_asked || Confinement::S3_KEYS.contains(&option.key),
            is_multiline: option.kind == OptionKind::PemFile,
            choices: if option.value_type == ValueType::Flag {
                vec!["true", "false"]
            } else {
                option.words.clone()
            },
            default: option.default,
        }
    }
}

/// Refuses an unknown or missing key, and a value that is not of its key's type.
pub(super) fn check(connection_type: &str, settings: &BTreeMap<String, String>) -> Result<()> {
    if connection_type == VARIABLES {
        let is_name = |name: &String| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        return match settings.keys().all(is_name) {
            true => Ok(()),
            false => Err(ApiError::invalid("a variable's name has only letters, digits and `_`")),
        };
    }
    let keys = Keys::of(connection_type).ok_or_else(|| {
        ApiError::invalid(format!("`{connection_type:.100}` is no type of connection"))
            .help(format!("the types are {}", Vec::from_iter(type_names()).join(", ")))
    })?;
    let pairs = settings.iter().map(|(key, value)| (format!("{key:.100}"), value.clone()));
    let options = Options::of_pairs("the connection", ".".into(), pairs);
    options.allow(&[&keys.known])?;
    if let Some(key) = keys.required.iter().find(|key| options.required(key).is_err()) {
        return Err(ApiError::invalid(format!("the connection needs `{key}`")));
    }
    Ok(keys.options().try_for_each(|option| option.check(&options))?)
}

/// The types of connection, with their keys
#[utoipa::path(get, path = "/v1/connection-types", responses((status = 200, body = Vec<ConnectionType>)))]
async fn list_connection_types(_: Token) -> Json<Vec<ConnectionType>> {
    let types = type_names().into_iter().map(|name| {
        let keys =
            Keys::of(name).map(|keys| keys.options().map(|option| keys.describe(option)).collect());
        ConnectionType { r#type: name, keys: keys.unwrap_or_default() }
    });
    Json(types.collect())
}
