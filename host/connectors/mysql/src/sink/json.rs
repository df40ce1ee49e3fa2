//! Keeps the numbers in JSON documents exact.
//!
//! MySQL's JSON parser reads every fraction as a double, and not always the nearest one. So
//! `1.10`, a DECIMAL in the source, would become `1.1`, and a 17-digit double may change its last
//! digit. Such numbers are put in place afterwards, as SQL literals.

use crate::{json_double, literal};

/// Up to here, the parser's fast path is exact.
const SAFE_DIGITS: usize = 15;
const SAFE_EXPONENT: i32 = 22;

enum Container<'a> {
    Array(usize),
    /// The current member's name, in its quotes.
    Object(Option<&'a str>),
}

/// The SQL for a valid JSON document, or `None` if its text alone is exact.
pub(super) fn exact_expression(json: &str) -> Option<String> {
    let mut replacements = String::new();
    visit_numbers(json, |path, text| {
        if let Some(number) = exact_number(text) {
            replacements += &format!(", {}, {number}", literal::string(&path_text(path)));
        }
    })?;
    (!replacements.is_empty())
        .then(|| format!("JSON_REPLACE({}{replacements})", literal::string(json)))
}

/// Whether a document has a number that is neither a DECIMAL nor a double as MySQL prints it.
pub(super) fn would_round(json: &str) -> bool {
    let mut rounds = false;
    visit_numbers(json, |_, text| {
        let (digits, is_long) = (
            text.bytes().filter(u8::is_ascii_digit).count(),
            text.split_once('.').is_some_and(|(_, fraction)| fraction.len() > 30),
        );
        rounds |= (digits > 65 || is_long)
            && text.parse().ok().and_then(json_double::print).is_none_or(|printed| printed != text);
    });
    rounds
}

fn visit_numbers(json: &str, mut visit: impl FnMut(&[Container], &str)) -> Option<()> {
    let (bytes, mut index) = (json.as_bytes(), 0);
    let mut path = Vec::new();
    while let Some(&byte) = bytes.get(index) {
        let start = index;
        index += 1;
        match (byte, path.last_mut()) {
            (b'[', _) => path.push(Container::Array(0)),
            (b'{', _) => path.push(Container::Object(None)),
            (b']' | b'}', _) => drop(path.pop()),
            (b',', Some(Container::Array(position))) => *position += 1,
            (b',', Some(Container::Object(name))) => *name = None,
            (b'"', container) => {
                while *bytes.get(index)? != b'"' {
                    index += if bytes[index] == b'\\' { 2 } else { 1 };
                }
                index += 1;
                if let Some(Container::Object(name @ None)) = container {
                    *name = Some(&json[start..index]);
                }
            }
            (b'-' | b'0'..=b'9', _) => {
                index += bytes[index..]
                    .iter()
                    .take_while(|byte| b"0123456789.eE+-".contains(byte))
                    .count();
                visit(&path, &json[start..index]);
            }
            _ => {}
        }
    }
    Some(())
}

fn path_text(path: &[Container]) -> String {
    let legs = path.iter().map(|container| match container {
        Container::Array(position) => format!("[{position}]"),
        Container::Object(name) => format!(".{}", name.unwrap_or_default()),
    });
    "$".to_owned() + &legs.collect::<String>()
}

/// The SQL literal for a JSON number that parsing would change.
fn exact_number(text: &str) -> Option<String> {
    if text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok() {
        return None;
    }
    let double = text.parse::<f64>().ok()?;
    let (digits, exponent) =
        text.split_once(['e', 'E']).map_or((text, None), |(digits, e)| (digits, Some(e)));
    let (whole, fraction) = digits.trim_start_matches('-').split_once('.').unwrap_or((digits, ""));
    let prints_as_double = json_double::print(double).is_some_and(|printed| printed == text);
    if exponent.is_none()
        && !prints_as_double
        && whole.len() + fraction.len() <= 65 + usize::from(whole.starts_with('-'))
        && fraction.len() <= 30
    {
        return Some(text.into());
    }
    let significant = [whole, fraction].concat().trim_start_matches(['-', '0']).len();
    let scale = exponent
        .map_or(Some(0), |e| e.parse::<i32>().ok())
        .map(|e| e.saturating_sub(fraction.len() as i32));
    let safe = significant <= SAFE_DIGITS
        && scale.is_some_and(|scale| (-SAFE_EXPONENT..=SAFE_EXPONENT).contains(&scale));
    (!safe && double.is_finite()).then(|| format!("{double:e}"))
}
