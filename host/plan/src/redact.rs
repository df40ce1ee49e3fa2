//! A pipeline's text for those who may not see secrets.

use millrace_model::is_public;
use serde_json::Value;

use crate::shipping::visit;
use crate::yaml::{self, Content, Node};
use crate::{env, section};

const HIDDEN: &str = "(hidden)";

/// The text without its secret values, and without comments, which may hold old ones.
pub fn redact(text: &str) -> String {
    let redacted = hide_secrets(text).and_then(|(root, secrets)| {
        match secrets.is_empty() && !text.contains('#') {
            true => Some(text.into()),
            false => serde_saphyr::to_string(&as_json(&root)).ok(),
        }
    });
    redacted.unwrap_or_else(|| format!("# {HIDDEN}\n"))
}

/// The values that [`redact`] hides.
pub fn secret_values(text: &str) -> Vec<String> {
    hide_secrets(text).map(|(_, secrets)| secrets).unwrap_or_default()
}

fn hide_secrets(text: &str) -> Option<(Node, Vec<String>)> {
    let (mut root, mut secrets) = (yaml::parse_cheaply(text).ok()?, Vec::new());
    let mut hide = |keys: &[String], value: &mut String| {
        if !is_shown(keys, value) {
            secrets.push(std::mem::replace(value, HIDDEN.into()));
        }
        Ok(())
    };
    visit(&mut root, &mut Vec::new(), &mut hide).ok()?;
    Some((root, secrets))
}

/// `keys` lead from the top of the file to `value`.
fn is_shown(keys: &[String], value: &str) -> bool {
    const LISTS: [&str; 3] = ["steps", "overrides", "user-defined-function"];
    let is_variable =
        env::substitute(value, |_| Ok(String::new())).is_ok_and(|rest| rest.is_empty());
    let within_section = keys.iter().skip(1).map(String::as_str);
    match Vec::from_iter(within_section.skip_while(|key| LISTS.contains(key)))[..] {
        _ if is_variable => true,
        _ if keys.first().is_some_and(|section| section == "flink-conf") => false,
        [key] => is_public(key, value),
        ["files" | "limits", _] => true,
        _ => false,
    }
}

fn as_json(node: &Node) -> Value {
    match &node.content {
        _ if node.is_null() => Value::Null,
        Content::Scalar { text, plain } => {
            plain.then(|| section::typed(text)).flatten().unwrap_or_else(|| text.as_str().into())
        }
        Content::List(items) => items.iter().map(as_json).collect(),
        Content::Map(entries) => {
            entries.iter().map(|entry| (&entry.key, as_json(&entry.value))).collect()
        }
    }
}
