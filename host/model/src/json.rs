//! Tells whether two JSON texts hold the same value, without rounding a number.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Twice what MySQL allows.
const DEEPEST: usize = 200;

/// A text that is equal for documents that differ only in spaces, escapes, exponents and the order
/// of keys. `None` for one that a store of parsed JSON could not give back: it is no JSON, is nested
/// too deeply, or has a repeated key, a NUL or a negative zero.
pub fn normal_json(text: &[u8]) -> Option<String> {
    let mut normal = String::new();
    write_normal(&mut normal, serde_json::from_slice(text).ok()?, 0).map(|()| normal)
}

fn write_normal(out: &mut String, value: &RawValue, depth: usize) -> Option<()> {
    let text = Some(value.get()).filter(|_| depth <= DEEPEST)?;
    match text.as_bytes().first()? {
        b'{' => {
            out.push('{');
            for (key, member) in serde_json::from_str::<Members>(text).ok()?.0 {
                write_string(out, &key)?;
                write_normal(out, member, depth + 1)?;
            }
        }
        b'[' => {
            out.push('[');
            for item in serde_json::from_str::<Vec<&RawValue>>(text).ok()? {
                write_normal(out, item, depth + 1)?;
            }
        }
        b'"' => write_string(out, &serde_json::from_str::<String>(text).ok()?)?,
        b't' | b'f' | b'n' => out.push_str(text),
        _ => out.push_str(&normal_number(text)?),
    }
    out.push(';');
    Some(())
}

fn write_string(out: &mut String, text: &str) -> Option<()> {
    (!text.contains('\0')).then(|| out.extend(["\"", text, "\0"]))
}

/// The significant digits, their power of ten, and how many places follow the point.
fn normal_number(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (sign, mantissa) = mantissa.split_at(usize::from(mantissa.starts_with('-')));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let power = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64;
    let (digits, places) = (format!("{whole}{fraction}"), (-power).max(0));
    let zeros = (digits.len() - digits.trim_end_matches('0').len()) as i64;
    match digits.trim_matches('0') {
        "" => sign.is_empty().then(|| format!("0.{places}")),
        significant => Some(format!("{sign}{significant}e{}.{places}", power + zeros)),
    }
}

/// An object that has no key twice.
struct Members<'a>(BTreeMap<String, &'a RawValue>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(BTreeMap::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, member)) = map.next_entry()? {
            if self.0.insert(key, member).is_some() {
                return Err(A::Error::custom("a key is repeated"));
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::normal_json;

    /// In each pair, the second is what PostgreSQL's `jsonb` prints for the first.
    #[test]
    fn spelling_does_not_count() {
        for (given, printed) in [
            (r#"{"bb":1,"a":["\u00e9"]}"#, r#"{"a": ["é"], "bb": 1}"#),
            ("1e20", "100000000000000000000"),
            ("-1.50e-7", "-0.000000150"),
            ("0e5", "0"),
        ] {
            assert_eq!(
                normal_json(given.as_bytes()).unwrap(),
                normal_json(printed.as_bytes()).unwrap()
            );
        }
    }

    #[test]
    fn values_count() {
        for (a, b) in
            [("1.0", "1"), ("0.10000000000000001", "0.1"), ("[[1],2]", "[[1,2]]"), ("\"1\"", "1")]
        {
            assert_ne!(normal_json(a.as_bytes()).unwrap(), normal_json(b.as_bytes()).unwrap());
        }
    }

    #[test]
    fn what_parsing_loses_has_no_normal_form() {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        for text in [r#"[{"a":1,"a":2}]"#, r#""\u0000""#, r#"{"\ud800":1}"#, "-0.0", "", "{", &deep]
        {
            assert_eq!(normal_json(text.as_bytes()), None, "{text:.20}");
        }
    }
}
