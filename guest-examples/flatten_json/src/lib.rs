//! Turns parts of the JSON in `column` into typed columns.
//!
//! A part that is missing or `null` gives NULL. One that its type cannot hold exactly rejects the row.

use std::borrow::Cow;
use std::fmt;

use millrace_guest::{
    Any, Batch, Column, DataType, Input, Output, Result, Rows, Text, Transform, TransformPlan,
    Value,
};
use schemars::JsonSchema;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    column: String,
    fields: Vec<FieldConfig>,
    /// Leaves `column` out of the output.
    #[serde(default)]
    remove: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FieldConfig {
    name: String,
    /// As in MySQL, such as `DECIMAL(10,2)`.
    r#type: String,
    /// Such as `$.items[0].price`; `$.NAME` by default.
    path: Option<String>,
}

pub struct FlattenJson {
    json: Input<Text>,
    fields: Vec<(Column, Output<Any>)>,
    root: Part,
}

/// A part of the document that some field needs.
#[derive(Default)]
struct Part {
    fields: Vec<usize>,
    members: Vec<(Step, Part)>,
}

#[derive(PartialEq)]
enum Step {
    Key(String),
    Index(usize),
}

impl Transform for FlattenJson {
    type Config = Config;

    fn plan(config: Config, plan: &mut TransformPlan) -> Result<Self> {
        let mut flatten = FlattenJson {
            json: plan.read(&config.column)?,
            fields: Vec::new(),
            root: Part::default(),
        };
        if config.remove {
            plan.remove(&config.column)?;
        }
        for FieldConfig { name, r#type, path } in config.fields {
            if plan.column(&name).is_ok() && !(config.remove && name == config.column) {
                return Err(format!("the table has a column `{name}` already").into());
            }
            let steps = path.map_or(Ok(vec![Step::Key(name.clone())]), |path| {
                steps(&path).ok_or(format!("`{path}` is no path like `$.items[0].price`"))
            })?;
            steps
                .into_iter()
                .fold(&mut flatten.root, Part::member)
                .fields
                .push(flatten.fields.len());
            let column = Column::new(name, r#type.parse()?).nullable();
            flatten.fields.push((column.clone(), plan.write(column)?));
        }
        Ok(flatten)
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        let mut found = vec![None; self.fields.len()];
        for (row, json) in batch.values(self.json).enumerate() {
            found.fill(None);
            if self.root.search(json.unwrap_or("null"), &mut found).is_err() {
                rows.reject(row, "the value is not JSON");
            }
            for ((column, output), json) in self.fields.iter().zip(&found) {
                let text = json
                    .filter(|json| *json != "null")
                    .map(|json| unquoted(json, &column.data_type));
                let value =
                    text.as_ref().and_then(|text| Value::parse(&column.data_type, text.as_ref()?));
                if let (Some(json), Some(_), None) = (json, &text, value) {
                    rows.reject(
                        row,
                        format!(
                            "`{}` is {json:.60}, which is no {}",
                            column.name, column.data_type
                        ),
                    );
                }
                rows.push(*output, value);
            }
        }
        Ok(())
    }
}

fn steps(path: &str) -> Option<Vec<Step>> {
    let (mut steps, mut rest) = (Vec::new(), path.strip_prefix('$')?);
    while !rest.is_empty() {
        let (step, after) = if let Some(index) = rest.strip_prefix('[') {
            let (index, after) = index.split_once(']')?;
            (Step::Index(index.parse().ok()?), after)
        } else {
            let key = rest.strip_prefix('.')?;
            let (key, after) = match key.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => Some(key.split_at(key.find(['.', '[']).unwrap_or(key.len())))
                    .filter(|(key, _)| !["", "*"].contains(key))?,
            };
            (Step::Key(key.into()), after)
        };
        steps.push(step);
        rest = after;
    }
    Some(steps)
}

/// Borrowed unless it has escapes.
#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

fn unquoted<'a>(json: &'a str, data_type: &DataType) -> Option<Cow<'a, str>> {
    match json.starts_with('"') && *data_type != DataType::Json {
        true => serde_json::from_str(json).ok().map(|JsonString(text)| text),
        false => Some(json.into()),
    }
}

impl Part {
    fn member(&mut self, step: Step) -> &mut Part {
        let index =
            self.members.iter().position(|(known, _)| *known == step).unwrap_or_else(|| {
                self.members.push((step, Part::default()));
                self.members.len() - 1
            });
        &mut self.members[index].1
    }

    /// Raw values keep each number's digits as they are.
    fn search<'a>(&self, json: &'a str, found: &mut [Option<&'a str>]) -> serde_json::Result<()> {
        let json = json.trim();
        self.fields.iter().for_each(|&field| found[field] = Some(json));
        let mut parser = serde_json::Deserializer::from_str(json);
        match json.starts_with(['{', '[']) && !self.members.is_empty() {
            true => parser.deserialize_any(Search(self, found))?,
            false => drop(IgnoredAny::deserialize(&mut parser)?),
        }
        parser.end()
    }
}

struct Search<'s, 'a>(&'s Part, &'s mut [Option<&'a str>]);

impl<'a> Search<'_, 'a> {
    fn enter<E: serde::de::Error>(
        &mut self,
        is_step: impl Fn(&Step) -> bool,
        json: &'a RawValue,
    ) -> Result<(), E> {
        let member = self.0.members.iter().find(|(step, _)| is_step(step));
        member.map_or(Ok(()), |(_, part)| part.search(json.get(), self.1).map_err(E::custom))
    }
}

impl<'a> Visitor<'a> for Search<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<(), M::Error> {
        while let Some((JsonString(key), json)) = map.next_entry()? {
            self.enter(|step| matches!(step, Step::Key(name) if *name == key), json)?;
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'a>>(mut self, mut elements: S) -> Result<(), S::Error> {
        let mut index = 0;
        while let Some(json) = elements.next_element()? {
            self.enter(|step| *step == Step::Index(index), json)?;
            index += 1;
        }
        Ok(())
    }
}

millrace_guest::export_transform!(FlattenJson);

#[cfg(test)]
mod tests {
    use millrace_guest::testing::Sample;

    const CONFIG: &str = r#"{"column": "doc", "remove": true, "fields": [
        {"name": "price", "type": "DECIMAL(22,2)", "path": "$.items[1].price"},
        {"name": "city", "type": "VARCHAR(5)", "path": "$.\"a.b\".city"},
        {"name": "tags", "type": "JSON"}]}"#;

    fn flatten(json: &str) -> Result<Vec<Vec<String>>, String> {
        Sample::new(["doc TEXT"], &[[json]])
            .unwrap()
            .transform::<super::FlattenJson>(CONFIG)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn takes_each_part_exactly() {
        let json = r#"{"items": [0, {"price": 12345678901234567890.1}], "a.b": {"city": "K\u00f6ln"}, "tags": "x"}"#;
        assert_eq!(flatten(json).unwrap(), [["12345678901234567890.10", "Köln", "\"x\""]]);
        for empty in ["NULL", "7", r#"{"items": {}, "tags": null}"#] {
            assert_eq!(flatten(empty).unwrap(), [["NULL"; 3]]);
        }
    }

    #[test]
    fn rejects_what_would_be_rounded_or_cut() {
        assert_eq!(
            flatten(r#"{"items": [0, {"price": 0.001}]}"#).unwrap_err(),
            "row 0: `price` is 0.001, which is no DECIMAL(22,2)"
        );
        assert_eq!(
            flatten(r#"{"a.b": {"city": "Berlin"}}"#).unwrap_err(),
            "row 0: `city` is \"Berlin\", which is no VARCHAR(5)"
        );
        assert_eq!(flatten("{").unwrap_err(), "row 0: the value is not JSON");
    }
}
