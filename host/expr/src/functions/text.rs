//! Functions of text and bytes. Positions count code points, from 1.

use std::iter::repeat_n;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use sha2::{Digest, Sha256};
use siphasher::sip128::SipHasher24;

use super::Want::{Bytes, Integer, Text};
use super::{CallSite, Family, Want};
use crate::kernel::{Call, Exact, Kernel, Refusal, TOO_LONG, kernel, text_kernel};
use crate::mistake::Result;
use crate::node::Node;
use crate::{TextOperators, Type};

pub(super) const ALL: Family = &[
    ("||", concat),
    ("CONCAT", concat),
    ("CONCAT_WS", concat_with_separator),
    ("CHAR_LENGTH", length),
    ("CHARACTER_LENGTH", length),
    ("UPPER", |call_site| case(call_site, str::make_ascii_uppercase, str::to_uppercase)),
    ("LOWER", |call_site| case(call_site, str::make_ascii_lowercase, str::to_lowercase)),
    ("TRIM", |call_site| {
        simple(
            call_site,
            &[Text],
            Type::Text,
            kernel!(|text: &str| Ok(text.trim_matches(|character| character <= ' '))),
        )
    }),
    ("LTRIM", |call_site| {
        trim(
            call_site,
            kernel!(|text: &str, cut: &str| Ok(
                text.trim_start_matches(|character| cut.contains(character))
            )),
        )
    }),
    ("RTRIM", |call_site| {
        trim(
            call_site,
            kernel!(|text: &str, cut: &str| Ok(
                text.trim_end_matches(|character| cut.contains(character))
            )),
        )
    }),
    ("BTRIM", |call_site| {
        trim(
            call_site,
            kernel!(|text: &str, cut: &str| Ok(
                text.trim_matches(|character| cut.contains(character))
            )),
        )
    }),
    ("SUBSTR", substring),
    ("SUBSTRING", substring),
    ("LEFT", |call_site| {
        simple(
            call_site,
            &[Text, Integer],
            Type::Text,
            kernel!(|text: &str, count: i64| Ok(&text[..offset(text, count)])),
        )
    }),
    ("RIGHT", |call_site| {
        simple(
            call_site,
            &[Text, Integer],
            Type::Text,
            kernel!(|text: &str, count: i64| Ok(&text[offset(text, chars(text) - count.max(0))..])),
        )
    }),
    ("OVERLAY", overlay),
    ("POSITION", position),
    ("LOCATE", position),
    ("INSTR", |call_site| {
        simple(
            call_site,
            &[Text, Text],
            Type::INT,
            kernel!(|text: &str, sought: &str| Ok(find(sought, text, 1))),
        )
    }),
    ("LPAD", |call_site| pad(call_site, true)),
    ("RPAD", |call_site| pad(call_site, false)),
    ("REPLACE", replace),
    ("REPEAT", repeat),
    ("STARTSWITH", |call_site| affix(call_site, <[u8]>::starts_with)),
    ("ENDSWITH", |call_site| affix(call_site, <[u8]>::ends_with)),
    ("KEYED_HASH", keyed_hash),
    ("TO_BASE64", to_base64),
    ("FROM_BASE64", |call_site| {
        simple(
            call_site,
            &[Text],
            Type::Text,
            kernel!(|text: &str| String::from_utf8(from_base64(text)?).map_err(|_| NO_UTF8)),
        )
    }),
    ("FROM_BASE64_BINARY", |call_site| {
        simple(call_site, &[Text], Type::BYTES, kernel!(|text: &str| from_base64(text)))
    }),
    ("UUID", |call_site| {
        call_site.gives_anew(
            Type::Text,
            Box::new(|call| call.each(|_| Ok(uuid::Uuid::new_v4().to_string()))),
        )
    }),
];

/// Of one value that a function makes longer.
const MAX_BYTES: usize = 64 << 20;
const NO_UTF8: &Refusal =
    &Refusal::new("the decoded bytes are not UTF-8", "use `FROM_BASE64_BINARY`");

pub(super) fn simple(
    mut call_site: CallSite,
    takes: &[Want],
    data_type: Type,
    kernel: Kernel,
) -> Result<Node> {
    call_site.takes(takes, &[])?;
    call_site.gives(data_type, kernel)
}

pub(super) fn chars(text: &str) -> i64 {
    text.chars().count() as i64
}

/// Where the first `count` characters end.
#[inline]
fn offset(text: &str, count: i64) -> usize {
    text.char_indices().nth(count.max(0) as usize).map_or(text.len(), |(index, _)| index)
}

pub(super) fn check_size(bytes: usize) -> Exact<()> {
    if bytes > MAX_BYTES { Err(TOO_LONG) } else { Ok(()) }
}

fn texts<'a>(call: &Call<'a>) -> Vec<impl Fn(usize) -> Option<&'a str> + use<'a>> {
    (0..call.arguments.len()).map(|index| call.read_nullable(index)).collect()
}

fn concat(mut call_site: CallSite) -> Result<Node> {
    call_site.takes_many(1, Text)?;
    let joins_null = call_site.settings.text_operators == TextOperators::FlinkCdc;
    let kernel: Kernel = Box::new(move |call| {
        let (parts, rows) =
            (texts(call), if joins_null { call.active.cloned() } else { call.complete() });
        call.write(rows, |row, out| {
            out.extend(parts.iter().map(|part| part(row).unwrap_or("null")));
            Ok(())
        })
    });
    call_site.gives(Type::Text, kernel)
}

fn concat_with_separator(mut call_site: CallSite) -> Result<Node> {
    call_site.takes_many(2, Text)?;
    let kernel: Kernel = Box::new(|call| {
        let parts = texts(call);
        call.write(Call { arguments: &call.arguments[..1], ..*call }.complete(), |row, out| {
            for (index, part) in parts[1..].iter().filter_map(|part| part(row)).enumerate() {
                out.extend(parts[0](row).filter(|_| index > 0).into_iter().chain([part]));
            }
            Ok(())
        })
    });
    call_site.gives(Type::Text, kernel)
}

fn length(call_site: CallSite) -> Result<Node> {
    simple(call_site, &[Text], Type::INT, kernel!(|text: &str| Ok(chars(text))))
}

fn case(call_site: CallSite, ascii: fn(&mut str), unicode: fn(&str) -> String) -> Result<Node> {
    let kernel = text_kernel!(out => |text: &str| {
        let start = out.len();
        if text.is_ascii() {
            out.push_str(text);
            ascii(&mut out[start..]);
        } else {
            out.push_str(&unicode(text));
        }
        Ok(())
    });
    simple(call_site, &[Text], Type::Text, kernel)
}

fn trim(mut call_site: CallSite, kernel: Kernel) -> Result<Node> {
    call_site.takes(&[Text], &[Text])?;
    call_site.or_text(1, " ");
    call_site.gives(Type::Text, kernel)
}

fn substring(mut call_site: CallSite) -> Result<Node> {
    const NEGATIVE: &Refusal =
        &Refusal::new("the length of a substring is negative", "make it at least 0");
    call_site.takes(&[Text, Integer], &[Integer])?;
    call_site.or_integer(2, i64::MAX);
    let kernel = kernel!(|text: &str, start: i64, length: i64| {
        let skipped =
            if start < 0 { chars(text).saturating_add(start) } else { (start - 1).max(0) };
        let rest = if skipped < 0 { "" } else { &text[offset(text, skipped)..] };
        if length < 0 { Err(NEGATIVE) } else { Ok(&rest[..offset(rest, length)]) }
    });
    call_site.gives(Type::Text, kernel)
}

/// Text, unless the first argument is bytes.
fn text_or_bytes(call_site: &CallSite) -> Want {
    if matches!(call_site.type_of(0), Type::Bytes(_)) { Bytes } else { Text }
}

fn overlay(mut call_site: CallSite) -> Result<Node> {
    fn splice<T: Clone>(whole: &[T], new: &[T], start: i64, length: Option<i64>) -> Vec<T> {
        let (Some(kept), length) = (
            usize::try_from(start.saturating_sub(1)).ok().filter(|index| *index < whole.len()),
            length.unwrap_or(new.len() as i64),
        ) else {
            return whole.to_vec();
        };
        // Flink CDC drops the rest where the length is not positive.
        let rest = whole.get(kept.saturating_add(length as usize)..).filter(|_| length > 0);
        [&whole[..kept], new, rest.unwrap_or_default()].concat()
    }
    let kind = text_or_bytes(&call_site);
    call_site.takes(&[kind, kind, Integer], &[Integer])?;
    let has_length = call_site.arguments.len() == 4;
    call_site.or_integer(3, 0);
    if kind == Bytes {
        return call_site.gives(
            Type::BYTES,
            kernel!(|whole: &[u8], new: &[u8], start: i64, length: i64| Ok(splice(
                whole,
                new,
                start,
                has_length.then_some(length)
            ))),
        );
    }
    let kernel = text_kernel!(out => |whole: &str, new: &str, start: i64, length: i64| {
        out.extend(splice(&Vec::from_iter(whole.chars()), &Vec::from_iter(new.chars()), start, has_length.then_some(length)));
        Ok(())
    });
    call_site.gives(Type::Text, kernel)
}

fn find(sought: &str, text: &str, from: i64) -> i64 {
    let start = if sought.is_empty() { 0 } else { offset(text, from.saturating_sub(1)) };
    text[start..].find(sought).map_or(0, |found| chars(&text[..start + found]) + 1)
}

fn position(mut call_site: CallSite) -> Result<Node> {
    let kind = text_or_bytes(&call_site);
    call_site.takes(&[kind, kind], &[Integer])?;
    call_site.or_integer(2, 1);
    let kernel = match kind {
        Bytes => kernel!(|sought: &[u8], bytes: &[u8], from: i64| {
            let mut starts =
                if sought.is_empty() { 0 } else { from.max(1) as usize - 1 }..=bytes.len();
            Ok(starts
                .find(|start| bytes[*start..].starts_with(sought))
                .map_or(0, |start| start as i64 + 1))
        }),
        _ => kernel!(|sought: &str, text: &str, from: i64| Ok(find(sought, text, from))),
    };
    call_site.gives(Type::INT, kernel)
}

fn pad(call_site: CallSite, is_left: bool) -> Result<Node> {
    const IMPOSSIBLE: &Refusal = &Refusal::null_in_flink(
        "the length is negative, or the padding empty",
        "test for that first, with `CASE`",
    );
    let kernel = text_kernel!(out => |text: &str, length: i64, padding: &str| {
        if length < 0 || padding.is_empty() {
            return Err(IMPOSSIBLE);
        }
        check_size(length as usize)?;
        let (text, padding) = (&text[..offset(text, length)], padding.chars().cycle().take((length - chars(text)).max(0) as usize));
        out.push_str(if is_left { "" } else { text });
        out.extend(padding);
        out.push_str(if is_left { text } else { "" });
        Ok(())
    });
    simple(call_site, &[Text, Integer, Text], Type::Text, kernel)
}

fn replace(call_site: CallSite) -> Result<Node> {
    let kernel = text_kernel!(out => |text: &str, old: &str, new: &str| {
        let start = out.len();
        for (index, part) in text.split(old).enumerate() {
            out.extend([if index > 0 { new } else { "" }, part]);
            check_size((out.len() - start).saturating_sub(text.len()))?;
        }
        Ok(())
    });
    simple(call_site, &[Text; 3], Type::Text, kernel)
}

fn repeat(call_site: CallSite) -> Result<Node> {
    let kernel = text_kernel!(out => |text: &str, count: i64| {
        let count = if text.is_empty() { 0 } else { count.max(0) as usize };
        check_size(text.len().saturating_mul(count)).map(|()| out.extend(repeat_n(text, count)))
    });
    simple(call_site, &[Text, Integer], Type::Text, kernel)
}

fn affix(call_site: CallSite, has: fn(&[u8], &[u8]) -> bool) -> Result<Node> {
    match text_or_bytes(&call_site) {
        Bytes => simple(
            call_site,
            &[Bytes; 2],
            Type::Boolean,
            kernel!(|whole: &[u8], part: &[u8]| Ok(has(whole, part))),
        ),
        _ => simple(
            call_site,
            &[Text; 2],
            Type::Boolean,
            kernel!(|whole: &str, part: &str| Ok(has(whole.as_bytes(), part.as_bytes()))),
        ),
    }
}

/// Gives what the `mask` component gives, so that either can take the other's place.
fn keyed_hash(call_site: CallSite) -> Result<Node> {
    const NO_KEY: &Refusal =
        &Refusal::new("the key of `KEYED_HASH` is empty", "give it a long random text");
    let kernel = kernel!(|text: &str, key: &str| {
        let digest = Sha256::digest(key);
        let key = digest.first_chunk().filter(|_| !key.is_empty()).ok_or(NO_KEY)?;
        Ok(format!(
            "{:032x}",
            u128::from_be_bytes(SipHasher24::new_with_key(key).hash(text.as_bytes()).as_bytes())
        ))
    });
    simple(call_site, &[Text; 2], Type::Text, kernel)
}

fn to_base64(call_site: CallSite) -> Result<Node> {
    match text_or_bytes(&call_site) {
        Bytes => simple(
            call_site,
            &[Bytes],
            Type::Text,
            kernel!(|bytes: &[u8]| Ok(STANDARD.encode(bytes))),
        ),
        _ => {
            simple(call_site, &[Text], Type::Text, kernel!(|text: &str| Ok(STANDARD.encode(text))))
        }
    }
}

fn from_base64(text: &str) -> Exact<Vec<u8>> {
    const NO_BASE64: &Refusal =
        &Refusal::new("the text is not Base64", "mend the row, or test for it with `CASE`");
    STANDARD.decode(text).or_else(|_| STANDARD_NO_PAD.decode(text)).map_err(|_| NO_BASE64)
}
