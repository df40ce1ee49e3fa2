//! A JSON Schema of the pipeline file, from the lists of keys that its readers check.
//!
//! It takes any text for a value, since that may be a variable, and words may be in any case. Editors
//! get each key's description, and each connector option's choices and default.

use millrace_model::{Limits, OptionSpec, Options, SaveMode, Spec, ValueType, look_up};
use serde_json::{Map, Value, json};

use crate::route_rule::RouteRule;
use crate::transform_rule::TransformRule;
use crate::{Pipeline, SinkRule, Startup, flink, policy};

/// In the form of [`look_up`]. A key that differs between sections is written `section/key`.
const GLOSSARY: &str = include_str!("keys.txt");

const ANY_VALUE: [&str; 4] = ["string", "number", "boolean", "null"];

pub fn json_schema(sources: &[Spec], sinks: &[Spec]) -> Value {
    // On a server, a saved connection gives the type and its keys.
    let end =
        |common: &[&str], keys: &[&str]| section(&[common, keys, &["connection"]].concat(), &[]);
    let by_type = sinks.iter().map(|spec| {
        let either_case = |letter: char| format!("[{letter}{}]", letter.to_ascii_uppercase());
        let pattern = format!("^{}$", String::from_iter(spec.name.chars().map(either_case)));
        let is_type =
            json!({ "properties": { "type": { "pattern": pattern } }, "required": ["type"] });
        let mut section = end(&[], &spec.keys());
        add_types(&mut section, spec);
        describe(&mut section, |key| spec.description(key).or_else(|| look_up(GLOSSARY, key)));
        Pipeline::SINK_KEYS.iter().for_each(|key| section["properties"][key] = json!(true));
        json!({ "if": is_type, "then": section })
    });
    let types = |specs: &[Spec]| word(&Vec::from_iter(specs.iter().map(|spec| spec.name)));
    let mut sink = Value::from_iter(Pipeline::SINK_KEYS.iter().map(|key| (*key, content(key))));
    sink["type"] = types(sinks);
    let mut source =
        end(Pipeline::SOURCE_KEYS, &Vec::from_iter(sources.iter().flat_map(Spec::keys)));
    sources.iter().for_each(|spec| add_types(&mut source, spec));
    // The sources share one section, which cannot give a default that depends on the type.
    for option in sources.iter().flat_map(|spec| &spec.options) {
        let differs =
            |other: &OptionSpec| other.key == option.key && other.default != option.default;
        if sources.iter().flat_map(|spec| &spec.options).any(differs)
            && let Some(property) = source["properties"][option.key].as_object_mut()
        {
            property.shift_remove("default");
        }
    }
    (source["required"], source["properties"]["type"]) = (json!(["tables"]), types(sources));
    describe(&mut source, |key| sources.iter().find_map(|spec| spec.description(key)));

    let mut schema = section(Pipeline::SECTIONS, &["source", "sink"]);
    describe(&mut schema, |key| look_up(GLOSSARY, key));
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("A Millrace pipeline file");
    schema["definitions"] = json!({
        "value": { "type": ANY_VALUE },
        "source": source,
        "transform": section(&TransformRule::keys(), &["source-table"]),
        "steps": section(&TransformRule::step_keys(), &[]),
        "route": section(&RouteRule::keys(), &["source-table"]),
        "sink": { "type": "object", "properties": sink, "allOf": Vec::from_iter(by_type) },
        "overrides": section(&SinkRule::override_keys(), &["tables"]),
        "pipeline": section(&Pipeline::job_keys(), &[]),
        "limits": section(Limits::KEYS, &[]),
        flink::FUNCTIONS: section(&flink::function_keys(), &["name"]),
    });
    for (name, section) in schema["definitions"].as_object_mut().into_iter().flatten() {
        describe(section, |key| {
            look_up(GLOSSARY, &format!("{name}/{key}")).or_else(|| look_up(GLOSSARY, key))
        });
    }
    schema
}

/// Gives each of a section's keys the description that `explain` has for it, if any.
fn describe(section: &mut Value, explain: impl Fn(&str) -> Option<&'static str>) {
    for list in ["properties", "patternProperties"] {
        for (key, property) in
            section.get_mut(list).and_then(Value::as_object_mut).into_iter().flatten()
        {
            if let Some(text) = explain(&key.replace(['^', '\\'], "")) {
                // Draft 7 ignores whatever stands beside a reference.
                if property.get("$ref").is_some() {
                    *property = json!({ "allOf": [property.take()] });
                }
                property["description"] = text.into();
            }
        }
    }
}

fn section(keys: &[&str], required: &[&str]) -> Value {
    let (mut named, mut prefixed) = (Map::new(), Map::new());
    for key in keys {
        match Options::family(key) {
            Some(prefix) => {
                prefixed.insert(format!("^{}", prefix.replace('.', r"\.")), definition("value"))
            }
            None => named.insert((*key).into(), content(key)),
        };
    }
    let mut section =
        json!({ "type": "object", "properties": named, "additionalProperties": false });
    if !prefixed.is_empty() {
        section["patternProperties"] = prefixed.into();
    }
    if !required.is_empty() {
        section["required"] = json!(required);
    }
    section
}

/// Gives the section's properties the types and defaults of a connector's options.
fn add_types(section: &mut Value, spec: &Spec) {
    for OptionSpec { key, value_type, words, default, .. } in &spec.options {
        let mut property = match value_type {
            ValueType::Text if default.is_none() => continue,
            ValueType::Text => json!({ "type": ANY_VALUE }),
            ValueType::Word => json!({ "type": ANY_VALUE, "examples": words }),
            ValueType::Flag => json!({ "type": ["boolean", "string", "null"] }),
            ValueType::Number { least, most } => {
                json!({ "type": ["integer", "string", "null"], "minimum": least, "maximum": most })
            }
            ValueType::Duration | ValueType::Bytes => {
                json!({ "type": ["integer", "string", "null"] })
            }
        };
        if let Some(default) = default {
            property["default"] = serde_json::from_str(default).unwrap_or_else(|_| json!(default));
        }
        section["properties"][key] = property;
    }
}

fn content(key: &str) -> Value {
    let or_list =
        |one: Value| json!({ "anyOf": [one, { "type": ["array", "null"], "items": one }] });
    match key {
        "source" => definition(key),
        "pipeline" | "limits" => json!({ "anyOf": [definition(key), { "type": "null" }] }),
        "transform" | "steps" | "route" | "sink" | "overrides" | flink::FUNCTIONS => {
            or_list(definition(key))
        }
        "tables"
        | "tables.exclude"
        | "source-table"
        | "sinks"
        | "primary-keys"
        | "partition-keys"
        | "converter-after-transform"
        | flink::PYTHON_FILES
        | policy::INCLUDE
        | policy::EXCLUDE => or_list(definition("value")),
        "config" | "options" | "files" | flink::FLINK_CONF => json!({}),
        "save-mode" => word(&SaveMode::ALL.map(SaveMode::name)),
        "write-mode" => word(&["current", "history"]),
        "on-error" => word(&["fail", "dead-letter"]),
        "route-mode" => word(&["ALL_MATCH", "FIRST_MATCH"]),
        "scan.startup.mode" => word(&Startup::MODES),
        "execution.runtime-mode" => word(&["BATCH", "STREAMING"]),
        _ => json!({ "type": ANY_VALUE }),
    }
}

fn definition(name: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{name}") })
}

/// Editors offer the examples.
fn word(examples: &[&str]) -> Value {
    json!({ "type": "string", "examples": examples })
}
