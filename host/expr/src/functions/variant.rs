//! JSON. A variant is its text without spaces, with sorted keys and with every digit of its numbers.

use std::fmt;
use std::sync::Arc;

use arrow_array::BooleanArray;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Want::{Any, Boolean, Integer, Text};
use super::text::simple;
use super::{CallSite, Family};
use crate::Type;
use crate::kernel::{Exact, Refusal, kernel, text_kernel};
use crate::mistake::Result;
use crate::node::Node;

pub(super) const ALL: Family = &[
    ("PARSE_JSON", |call_site| parse(call_site, false)),
    ("TRY_PARSE_JSON", |call_site| parse(call_site, true)),
    ("COMPACT_JSON", |call_site| {
        simple(
            call_site,
            &[Text],
            Type::Variant,
            text_kernel!(out => |json: &str| compact(out, json)),
        )
    }),
];

const MAX_DEPTH: usize = 100;
const NO_JSON: &Refusal = &Refusal::new(
    "the text is not JSON, or nests more than 100 levels deep",
    "`TRY_PARSE_JSON` gives NULL for such text",
);
const DUPLICATE: &Refusal =
    &Refusal::new("the JSON has a key twice", "`PARSE_JSON(text, TRUE)` keeps the last");

/// An object's members in their order, with any key that stands twice.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

fn read<'a, T: Deserialize<'a>>(json: &'a str) -> Exact<T> {
    serde_json::from_str(json).map_err(|_| NO_JSON)
}

fn normalise(
    out: &mut String,
    json: &RawValue,
    allows_duplicates: bool,
    depth: usize,
) -> Exact<()> {
    let quoted = |text: String| serde_json::Value::String(text).to_string();
    let (json, mut separator) = (json.get(), "");
    let (members, [open, close]): (Vec<(String, &RawValue)>, _) = match json.as_bytes().first() {
        _ if depth > MAX_DEPTH => return Err(NO_JSON),
        Some(b'{') => {
            let Members(mut members) = read(json)?;
            let count = members.len();
            members.reverse();
            members.sort_by(|a, b| a.0.cmp(&b.0));
            members.dedup_by(|a, b| a.0 == b.0);
            if members.len() < count && !allows_duplicates {
                return Err(DUPLICATE);
            }
            (
                members.into_iter().map(|(key, value)| (quoted(key) + ":", value)).collect(),
                ['{', '}'],
            )
        }
        Some(b'[') => (
            read::<Vec<&RawValue>>(json)?.into_iter().map(|value| (String::new(), value)).collect(),
            ['[', ']'],
        ),
        first => {
            *out += &if first == Some(&b'"') { quoted(read(json)?) } else { json.into() };
            return Ok(());
        }
    };
    out.push(open);
    for (label, value) in members {
        out.extend([std::mem::replace(&mut separator, ","), &label]);
        normalise(out, value, allows_duplicates, depth + 1)?;
    }
    out.push(close);
    Ok(())
}

fn parse(mut call_site: CallSite, is_tried: bool) -> Result<Node> {
    call_site.takes(&[Text], &[Boolean])?;
    call_site
        .or(1, |at| Node::constant(Arc::new(BooleanArray::from(vec![false])), Type::Boolean, at));
    let kernel = kernel!(call => |json: &str, allows_duplicates: bool| {
        let mut out = String::new();
        match read(json).and_then(|raw| normalise(&mut out, raw, allows_duplicates, 0)) {
            Err(_) if is_tried || json.is_empty() && call.may_lose() => Ok(None),
            result => result.map(|()| Some(out)),
        }
    });
    call_site.gives(Type::Variant, kernel)
}

/// Removes the spaces between tokens, and changes nothing else.
fn compact(out: &mut String, json: &str) -> Exact<()> {
    let (mut in_string, mut is_escaped) = (false, false);
    out.extend(read::<&RawValue>(json)?.get().chars().filter(|&character| {
        in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        in_string || !character.is_ascii_whitespace()
    }));
    Ok(())
}

pub(super) fn subscript(mut call_site: CallSite) -> Result<Node> {
    if *call_site.type_of(1) == Type::Text {
        let kernel = kernel!(|json: &str, key: &str| Ok(read(json)
            .ok()
            .and_then(|Members(members)| members.into_iter().find(|(name, _)| name == key))
            .map(|(_, value)| value.get())));
        return call_site.gives(Type::Variant, kernel);
    }
    call_site.takes(&[Any, Integer], &[])?;
    let kernel = kernel!(|json: &str, number: i64| {
        let items: Vec<&RawValue> = read(json).unwrap_or_default();
        Ok(usize::try_from(number.saturating_sub(1))
            .ok()
            .and_then(|index| items.get(index))
            .map(|item| item.get()))
    });
    call_site.gives(Type::Variant, kernel)
}
