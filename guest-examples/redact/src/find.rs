//! Finds addresses and numbers by their look.

use std::ops::Range;

use crate::Kind;

/// No card or phone number has more groups of digits.
const MOST_GROUPS: usize = 8;

/// The first find that begins at `from` or later.
pub(crate) fn next(text: &str, from: usize) -> Option<(Kind, Range<usize>)> {
    let (bytes, mut at) = (text.as_bytes(), from);
    loop {
        at += first_digit_or_sign(&bytes[at..])?;
        if bytes[at] == b'@' {
            if let Some(found) = email(text, from, at) {
                return Some((Kind::Email, found));
            }
            at += 1;
        } else if let Some((kind, found)) = number(bytes, from, at) {
            let rest = text[found.end..].chars().take(64).take_while(|c| is_in_mailbox(*c));
            let sign = found.end + rest.map(char::len_utf8).sum::<usize>();
            let address =
                (bytes.get(sign) == Some(&b'@')).then(|| email(text, from, sign)).flatten();
            return Some(address.map_or((kind, found.clone()), |email| {
                (Kind::Email, email.start.min(found.start)..email.end)
            }));
        } else {
            at += digits(&bytes[at..]);
        }
    }
}

fn first_digit_or_sign(bytes: &[u8]) -> Option<usize> {
    let is_wanted = |byte: &u8| byte.is_ascii_digit() | (*byte == b'@');
    // Without an early exit, a whole chunk is tested by a few vector instructions.
    let is_plain = |chunk: &&[u8; 16]| !chunk.iter().fold(false, |has, byte| has | is_wanted(byte));
    let passed = 16 * bytes.as_chunks().0.iter().take_while(is_plain).count();
    Some(passed + bytes[passed..].iter().position(is_wanted)?)
}

/// Latin, Greek and Cyrillic. Scripts without spaces end an address.
fn is_letter(c: char) -> bool {
    c < '\u{530}' && c.is_alphanumeric()
}

fn is_in_mailbox(c: char) -> bool {
    is_letter(c) || matches!(c, '.' | '_' | '%' | '+' | '-' | '\'')
}

fn email(text: &str, from: usize, sign: usize) -> Option<Range<usize>> {
    let start = from + text[from..sign].trim_end_matches(is_in_mailbox).len();
    let mailbox = text[start..sign].trim_start_matches(['.', '\'']);
    let after = &text[sign + 1..];
    let length = after.find(|c| !is_letter(c) && c != '.' && c != '-').unwrap_or(after.len());
    let domain = after[..length].trim_end_matches(['.', '-']);
    let (name, top) = domain.rsplit_once('.')?;
    let is_address = !mailbox.is_empty()
        && !name.is_empty()
        && top.chars().take(2).filter(|c| c.is_alphabetic()).count() == 2;
    is_address.then(|| sign - mailbox.len()..sign + 1 + domain.len())
}

fn digits(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|byte| byte.is_ascii_digit()).count()
}

/// A card or phone number whose first digit is at `first`.
fn number(bytes: &[u8], from: usize, first: usize) -> Option<(Kind, Range<usize>)> {
    let mut groups = [const { 0..0 }; MOST_GROUPS];
    let (mut count, mut at) = (0, first);
    while count < MOST_GROUPS && digits(&bytes[at..]) > 0 {
        groups[count] = at..at + digits(&bytes[at..]);
        at = groups[count].end;
        count += 1;
        at += match bytes[at..] {
            [b' ', b'(', ..] | [b')', b' ' | b'-', ..] => 2,
            [b' ' | b'-' | b'.' | b'(' | b')', ..] => 1,
            _ => break,
        };
    }
    let groups = &groups[..count];
    // A card is surer than a phone number, which must not swallow its first group.
    let card_at =
        |start: usize| (start + 1..=count).rev().find(|&end| is_card(bytes, &groups[start..end]));
    if let Some(end) = card_at(0) {
        return Some((Kind::Card, first..groups[end - 1].end));
    }
    let before_card = (1..count).find(|&start| card_at(start).is_some()).unwrap_or(count);
    let is_marked = first > from && matches!(bytes[first - 1], b'+' | b'(');
    let end = (1..=before_card).rev().find(|&end| is_phone(bytes, &groups[..end], is_marked))?;
    Some((Kind::Phone, first - usize::from(is_marked)..groups[end - 1].end))
}

/// 13 to 19 digits in groups of three or more, with Luhn's check digit.
fn is_card(bytes: &[u8], groups: &[Range<usize>]) -> bool {
    let length: usize = groups.iter().map(Range::len).sum();
    let is_grouped = groups[0].len() >= 4 && groups.iter().all(|group| group.len() >= 3);
    let digits = groups
        .iter()
        .flat_map(|group| &bytes[group.clone()])
        .rev()
        .map(|digit| usize::from(digit - b'0'));
    let weighted = digits
        .enumerate()
        .map(|(place, digit)| if place % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit });
    (13..=19).contains(&length) && is_grouped && weighted.sum::<usize>().is_multiple_of(10)
}

/// `is_marked` if it follows `+` or `(`.
fn is_phone(bytes: &[u8], groups: &[Range<usize>], is_marked: bool) -> bool {
    let length: usize = groups.iter().map(Range::len).sum();
    let dots = groups[..groups.len() - 1].iter().filter(|group| bytes[group.end] == b'.').count();
    let size = |index: usize| groups.get(index).map_or(0, Range::len);
    let is_dotted_on = |at: usize| bytes.get(at) == Some(&b'.') && digits(&bytes[at + 1..]) > 0;
    match (size(0), size(1), size(2), size(3)) {
        // Dates, IP addresses and amounts.
        (4, 2, 2, _) | (2, 2, 4, _) if !is_marked => false,
        _ if dots == 1
            || dots == 3 && groups.len() == 4
            || is_dotted_on(groups[groups.len() - 1].end) =>
        {
            false
        }
        _ if is_marked => (7..=15).contains(&length),
        (3, 4, 0, _) => bytes[groups[0].end] == b'-',
        _ => (10..=11).contains(&length),
    }
}
