//! A pipeline file that will be stored, and run somewhere else.

use std::collections::BTreeSet;
use std::path::Path;

use millrace_model::{Diagnostic, RunOverrides, has_url_password};

use crate::yaml::{self, Content, Node};
use crate::{Pipeline, env};

/// What the place that runs a file must provide.
pub struct Shipment {
    /// Its connections' settings and its components' config may hold stand-ins for variables.
    pub pipeline: Pipeline,
    pub variables: BTreeSet<String>,
}

impl Shipment {
    /// Needs only those variables that decide what the job does, and not how it connects.
    pub fn read(text: &str, base: &Path) -> Result<Shipment, Diagnostic> {
        refuse_secrets(text)?;
        let (mut root, mut variables) = (yaml::parse(text)?, BTreeSet::new());
        visit(&mut root, &mut Vec::new(), &mut |keys, text| {
            let mut has_unset = false;
            let noted = env::substitute(text, |name| {
                variables.insert(name.to_owned());
                has_unset |= std::env::var_os(name).is_none();
                Ok(String::new())
            });
            let is_connection = matches!(keys, [end, key] if ["source", "sink"].contains(&end.as_str())
                && !Pipeline::SOURCE_KEYS.contains(&key.as_str())
                && !Pipeline::SINK_KEYS.contains(&key.as_str()));
            if noted.is_ok()
                && has_unset
                && (is_connection || keys.iter().any(|key| key == "config"))
            {
                *text = env::substitute(text, |_| Ok("unset".into()))?.replace("${", "$${");
            }
            Ok(())
        })?;
        Ok(Shipment {
            pipeline: Pipeline::read(root, text, base, RunOverrides::default())?,
            variables,
        })
    }
}

/// Fails if the file spells out what a key's name shows to be a secret.
pub fn refuse_secrets(text: &str) -> Result<(), Diagnostic> {
    const ENDINGS: [&str; 9] = [
        "password",
        "secret",
        "secret-key",
        "secret-access-key",
        "credential",
        "token",
        "jaas.config",
        "keystore.key",
        "authorization",
    ];
    visit(&mut yaml::parse(text)?, &mut Vec::new(), &mut |keys, text| {
        let (Some(key), value) = (keys.last(), text.to_lowercase()) else { return Ok(()) };
        let is_named =
            ENDINGS.iter().any(|word| key.to_lowercase().replace('_', "-").ends_with(word));
        let shows = value.contains("://") && value.contains("password=")
            || has_url_password(&value)
            || value.contains("private key-----");
        let is_setting = keys.len() == 2 || keys.len() == 3 && keys[1] == "config";
        if !(is_setting && (is_named || shows)) || value.is_empty() || value.contains("${") {
            return Ok(());
        }
        Err(Diagnostic::new(format!(
            "`{key}` spells out a secret, which would be stored with the file"
        ))
        .help("write `${NAME}` in its place, and set that variable wherever the job runs"))
    })
}

/// Calls `each` with every scalar and the keys that lead to it. An error gives the scalar's line
/// but no place, since the line would then be shown.
pub(crate) fn visit(
    node: &mut Node,
    keys: &mut Vec<String>,
    each: &mut impl FnMut(&[String], &mut String) -> Result<(), Diagnostic>,
) -> Result<(), Diagnostic> {
    if node.is_null() {
        return Ok(());
    }
    match &mut node.content {
        Content::Scalar { text, .. } => each(keys, text).map_err(|error| Diagnostic {
            message: format!("on line {}, {}", node.location.line, error.message),
            ..error
        }),
        Content::List(items) => items.iter_mut().try_for_each(|item| visit(item, keys, each)),
        Content::Map(entries) => entries.iter_mut().try_for_each(|entry| {
            keys.push(entry.key.clone());
            visit(&mut entry.value, keys, each)?;
            keys.pop();
            Ok(())
        }),
    }
}
