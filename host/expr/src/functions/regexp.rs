//! Java's regular expressions.

use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use fancy_regex::{Regex, RegexBuilder};

use super::Want::{Integer, Text};
use super::call_site::Prepared;
use super::text::{chars, check_size};
use super::{CallSite, Family};
use crate::Type;
use crate::kernel::{Exact, Kernel, Refusal, TOO_LONG, is_set, kernel, text_kernel};
use crate::mistake::Result;
use crate::node::Node;

pub(super) const ALL: Family = &[
    ("REGEXP_REPLACE", replace),
    ("REGEXP_EXTRACT", extract),
    ("REGEXP_SUBSTR", |mut call_site| {
        call_site.takes(&[Text; 2], &[]).and_then(|()| extract(call_site))
    }),
    ("REGEXP_EXTRACT_ALL", extract_all),
    ("REGEXP_COUNT", count),
    ("REGEXP_INSTR", position),
];

const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 2 << 20;
const NO_GROUP: &Refusal = &Refusal::null_in_flink(
    "the regular expression has no group of that number",
    "0 is the whole match",
);

pub(super) fn checked<T>(result: fancy_regex::Result<T>) -> Exact<T> {
    const TOO_SLOW: &Refusal = &Refusal::new(
        "the regular expression backtracks too much",
        "write it without look-around and back-references",
    );
    result.map_err(|_| TOO_SLOW)
}

pub(super) fn build(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it is longer than {} KB", MAX_PATTERN_BYTES >> 10));
    }
    RegexBuilder::new(pattern).delegate_size_limit(MAX_COMPILED_BYTES).build().map_err(|error| {
        match error {
            fancy_regex::Error::ParseError(_, reason) => reason.to_string().to_lowercase(),
            _ => format!("it is malformed, or takes more than {} MB", MAX_COMPILED_BYTES >> 20),
        }
    })
}

/// Java's classes are ASCII, and it has a few escapes of its own.
pub(super) fn java(pattern: &str) -> Result<Regex, String> {
    const POSIX: [&str; 13] = [
        "Lower", "Upper", "ASCII", "Alpha", "Digit", "Alnum", "Punct", "Graph", "Print", "Blank",
        "Cntrl", "XDigit", "Space",
    ];
    let (mut out, mut rest) = (String::new(), pattern);
    while let Some((plain, escaped)) = rest.split_once('\\') {
        let mut characters = escaped.chars();
        let letter = characters.next().ok_or("it ends in a backslash")?;
        let negation = if letter.is_uppercase() { "^" } else { "" };
        (out, rest) = (out + plain, characters.as_str());
        let class = rest
            .strip_prefix('{')
            .and_then(|braced| braced.split_once('}'))
            .filter(|(name, _)| POSIX.contains(name));
        out += &match (letter, class) {
            ('d' | 'D', _) => format!("[{negation}0-9]"),
            ('w' | 'W', _) => format!("[{negation}0-9A-Za-z_]"),
            ('s' | 'S', _) => format!(r"[{negation}\x09-\x0D\x20]"),
            ('h' | 'H', _) => format!(r"[{negation}\t\p{{Zs}}]"),
            ('p' | 'P', Some((name, after))) => {
                rest = after;
                format!("[{negation}[:{}:]]", name.to_lowercase())
            }
            ('Q', _) => {
                let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
                rest = after;
                fancy_regex::escape(quoted).into()
            }
            ('<' | '>', _) => letter.into(),
            _ => format!(r"\{letter}"),
        };
    }
    build(&(out + rest))
}

pub(super) fn regex(call_site: &CallSite) -> Result<Prepared<Regex>> {
    call_site.prepare(1, "regular expression", java)
}

/// As in Flink CDC, the replacement is plain text.
fn replace(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text; 3], &[])?;
    let regex = regex(&call_site)?;
    let kernel = text_kernel!(out => |text: &str, pattern: &str, new: &str| regex.with(pattern, |regex| {
        let (start, mut done) = (out.len(), 0);
        for found in regex.find_iter(text) {
            let found = checked(found)?;
            out.extend([&text[done..found.start()], new]);
            done = found.end();
            check_size((out.len() - start).saturating_sub(text.len()))?;
        }
        out.push_str(&text[done..]);
        Ok(())
    }));
    call_site.gives(Type::Text, kernel)
}

/// A group's text in each match.
fn groups<'a>(
    regex: &Regex,
    text: &'a str,
    group: i64,
    most: usize,
) -> Exact<Vec<Option<&'a str>>> {
    let group = usize::try_from(group)
        .ok()
        .filter(|index| *index < regex.captures_len())
        .ok_or(NO_GROUP)?;
    regex
        .captures_iter(text)
        .take(most)
        .map(|found| Ok(checked(found)?.get(group).map(|matched| matched.as_str())))
        .collect()
}

fn extract(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text; 2], &[Integer])?;
    call_site.or_integer(2, 0);
    let regex = regex(&call_site)?;
    call_site.gives(
        Type::Text,
        kernel!(|text: &str, pattern: &str, group: i64| regex.with(pattern, |regex| Ok(groups(
            regex, text, group, 1
        )?
        .pop()
        .flatten()))),
    )
}

fn extract_all(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text; 2], &[Integer])?;
    call_site.or_integer(2, 1);
    let regex = regex(&call_site)?;
    let kernel: Kernel = Box::new(move |call| {
        let (text, pattern, group) =
            (call.read::<&str>(0), call.read::<&str>(1), call.read::<i64>(2));
        let (mask, mut lists) = (call.complete(), ListBuilder::new(StringBuilder::new()));
        for row in 0..call.rows {
            let found = is_set(&mask, row).then(|| {
                call.excuse(
                    row,
                    regex.with(pattern(row), |regex| {
                        groups(regex, text(row), group(row), usize::MAX)
                    }),
                )
            });
            lists.append_option(found.transpose()?.flatten());
            if lists.values_ref().values_slice().len() > 1 << 29 {
                return Err((row, TOO_LONG));
            }
        }
        Ok(Arc::new(lists.finish()))
    });
    call_site.gives(Type::Array(Box::new(Type::Text)), kernel)
}

fn count(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text; 2], &[])?;
    let regex = regex(&call_site)?;
    let kernel = kernel!(|text: &str, pattern: &str| regex.with(pattern, |regex| regex
        .find_iter(text)
        .map(|found| checked(found).map(|_| 1))
        .sum::<Exact<i64>>()));
    call_site.gives(Type::INT, kernel)
}

fn position(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text; 2], &[])?;
    let regex = regex(&call_site)?;
    let kernel = kernel!(|text: &str, pattern: &str| regex
        .with(pattern, |regex| Ok(
            checked(regex.find(text))?.map_or(0, |found| chars(&text[..found.start()]) + 1)
        )));
    call_site.gives(Type::INT, kernel)
}
