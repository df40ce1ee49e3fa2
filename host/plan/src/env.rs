//! `${NAME}` in values. It is expanded after the YAML is parsed, so a variable is only ever text.

use millrace_model::{Confinement, Diagnostic};
use serde_json::Value;

/// A component's config as the guest gets it. Has no `Debug`, because it may hold secrets.
#[derive(Clone)]
pub struct ExpandedConfig {
    pub json: String,
    /// Each variable's name and value, to be hidden in whatever the guest says.
    pub variables: Vec<(String, String)>,
}

impl ExpandedConfig {
    pub fn new(config: &Value) -> Result<Self, Diagnostic> {
        let (mut config, mut variables) = (config.clone(), Vec::new());
        expand_json(&mut config, &mut variables)?;
        Ok(ExpandedConfig { json: config.to_string(), variables })
    }
}

fn expand_json(value: &mut Value, used: &mut Vec<(String, String)>) -> Result<(), Diagnostic> {
    match value {
        Value::String(text) => *text = expand_noting(text, used)?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| expand_json(item, used))?,
        Value::Object(map) => map.values_mut().try_for_each(|item| expand_json(item, used))?,
        _ => {}
    }
    Ok(())
}

pub(crate) fn expand(text: &str) -> Result<String, Diagnostic> {
    expand_noting(text, &mut Vec::new())
}

/// Adds the name and value of each variable in `text` to `used`.
pub(crate) fn expand_noting(
    text: &str,
    used: &mut Vec<(String, String)>,
) -> Result<String, Diagnostic> {
    substitute(text, |name| variable(name).inspect(|value| used.push((name.into(), value.clone()))))
}

pub(crate) fn substitute(
    text: &str,
    mut value_of: impl FnMut(&str) -> Result<String, Diagnostic>,
) -> Result<String, Diagnostic> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let Some((name, after)) = after.split_once('}').filter(|(name, _)| is_name(name)) else {
            return Err(Diagnostic::new("`${` must be followed by a variable's name and `}`")
                .help("write `$${` for the two characters themselves"));
        };
        expanded.extend([before, &value_of(name)?]);
        rest = after;
    }
    Ok(expanded + rest)
}

fn variable(name: &str) -> Result<String, Diagnostic> {
    if let Some(confinement) = Confinement::current() {
        return confinement.variables.get(name).cloned().ok_or_else(|| {
            Diagnostic::new(format!("the tenant has no variable {name}"))
                .help("save it in a connection of the type `variables`")
        });
    }
    std::env::var(name).map_err(|error| {
        let state = match error {
            std::env::VarError::NotPresent => "not set",
            std::env::VarError::NotUnicode(_) => "not valid UTF-8",
        };
        Diagnostic::new(format!("the environment variable {name} is {state}"))
            .help(format!("run `export {name}=...` first"))
    })
}
