//! `LIKE` and `SIMILAR TO`.
//!
//! Flink CDC takes the pattern of `LIKE` for a regular expression, and every database for SQL's.
//! Users come with both, so the pattern's own characters decide.

use fancy_regex::Regex;

use super::Want::Text;
use super::call_site::Prepared;
use super::regexp::{build, checked, java, regex};
use super::{CallSite, Family};
use crate::kernel::{Refusal, kernel};
use crate::mistake::{Mistake, Result};
use crate::node::Node;
use crate::{Spot, TextOperators, Type};

pub(super) const ALL: Family =
    &[("LIKE", like), ("SIMILAR TO", |call_site| sql_pattern(call_site, true))];

const REGEX_OPERATORS: &str = r".*+?()|[]{}^$\";
const AMBIGUOUS: &str = "this pattern has neither `%` nor a regular-expression operator, and SQL and Flink CDC read it differently";

/// Whose pattern this is; `None` if nothing in it tells.
pub(crate) fn dialect(pattern: &str) -> Option<TextOperators> {
    if pattern.contains('%') {
        return Some(TextOperators::Sql);
    }
    pattern
        .contains(|character| REGEX_OPERATORS.contains(character))
        .then_some(TextOperators::FlinkCdc)
}

/// `written` is the pattern's literal without its quotes.
pub(crate) fn ambiguous(written: &str, at: Spot) -> Mistake {
    let pattern = written.replace('\'', "''");
    at.mistake(AMBIGUOUS).help(format!(
        r"write `LIKE '{pattern}' ESCAPE '\'` to match the whole text as SQL does, or `LIKE '.*{pattern}.*'` to find it anywhere as Flink CDC does"
    ))
}

fn like(mut call_site: CallSite) -> Result<Node> {
    const AMBIGUOUS_IN_ROW: &Refusal = &Refusal::new(
        AMBIGUOUS,
        r"add `ESCAPE '\'` for SQL's reading, or use `REGEXP_INSTR` for Flink CDC's",
    );
    if call_site.arguments.len() > 2 {
        return sql_pattern(call_site, false);
    }
    call_site.takes(&[Text; 2], &[])?;
    if call_site.settings.text_operators == TextOperators::FlinkCdc {
        let regex = regex(&call_site)?;
        return matches(call_site, regex);
    }
    let regex = call_site.prepare(1, "pattern", |pattern| match dialect(pattern) {
        Some(TextOperators::Sql) => translate(pattern, Some('\\'), false).map(Some),
        Some(TextOperators::FlinkCdc) => java(pattern).map(Some),
        None => Ok(None),
    })?;
    let kernel = kernel!(|text: &str, pattern: &str| regex
        .with(pattern, |regex| checked(regex.as_ref().ok_or(AMBIGUOUS_IN_ROW)?.is_match(text))));
    call_site.gives(Type::Boolean, kernel)
}

fn matches(call_site: CallSite, regex: Prepared<Regex>) -> Result<Node> {
    let kernel = kernel!(
        |text: &str, pattern: &str| regex.with(pattern, |regex| checked(regex.is_match(text)))
    );
    call_site.gives(Type::Boolean, kernel)
}

fn sql_pattern(mut call_site: CallSite, is_similar: bool) -> Result<Node> {
    call_site.takes(&[Text; 2], &[Text])?;
    let escape = call_site.arguments.drain(2..).next().map(|node| {
        match Vec::from_iter(node.as_text().unwrap_or_default().chars())[..] {
            [escape] => Ok(Some(escape)),
            [] if node.as_constant().is_some() && !node.is_required => Ok(None),
            _ => Err(node.at.mistake("`ESCAPE` takes one character, in quotes")),
        }
    });
    let escape = match escape.transpose()? {
        Some(None) => return call_site.converted(Node::null(call_site.at), &Type::Boolean),
        converted => converted.flatten(),
    };
    let regex =
        call_site.prepare(1, "pattern", move |pattern| translate(pattern, escape, is_similar))?;
    matches(call_site, regex)
}

/// SQL's pattern as a regular expression for the whole text.
fn translate(pattern: &str, escape: Option<char>, is_similar: bool) -> Result<Regex, String> {
    let (mut out, mut characters, mut in_class) = (String::new(), pattern.chars(), false);
    while let Some(character) = characters.next() {
        let literal = match character {
            _ if Some(character) == escape => {
                characters.next().ok_or("it ends in its escape character")?
            }
            '%' | '_' if !in_class => {
                out += if character == '%' { ".*" } else { "." };
                continue;
            }
            _ if is_similar
                && ("[]()|*+?{}".contains(character) || in_class && character == '^') =>
            {
                in_class = character == '[' || in_class && character != ']';
                out.push(character);
                continue;
            }
            _ => character,
        };
        out += &fancy_regex::escape(literal.encode_utf8(&mut [0; 4]));
    }
    for class in ["ALPHA", "UPPER", "LOWER", "DIGIT", "SPACE", "ALNUM"] {
        out = out.replace(&format!("[:{class}:]"), &format!("[:{}:]", class.to_lowercase()));
    }
    build(&format!(r"(?s)\A(?:{out})\z"))
}
