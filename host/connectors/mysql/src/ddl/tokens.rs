//! Splits a statement into tokens, and steps through them.

use std::ops::Range;

use millrace_model::TableId;

use super::Read;
use super::session::Settings;
use crate::{QUOTE, literal};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token {
    /// A keyword, or a name without quotes.
    Word(String),
    Name(String),
    Text(String),
    Number(String),
    /// Digits in base 2 or 16.
    Bits {
        digits: String,
        radix: u32,
    },
    Mark(char),
}

/// Leaves out comments. A version comment is read like the rest: where the server has passed one
/// over, it logs it as a plain comment.
pub(crate) fn tokens(text: &str, settings: Settings, is_mariadb: bool) -> Vec<Token> {
    scan(text, settings, is_mariadb, drop)
}

/// A statement's tokens, each with its place in the text.
pub(super) struct Spanned<'a> {
    pub(super) text: &'a str,
    pub(super) tokens: Vec<Token>,
    pub(super) spans: Vec<Range<usize>>,
}

impl<'a> Spanned<'a> {
    pub(super) fn new(text: &'a str, settings: Settings, is_mariadb: bool) -> Self {
        let mut spans = Vec::new();
        let tokens = scan(text, settings, is_mariadb, |[before, after]| {
            spans.push(text.len() - before..text.len() - after)
        });
        Spanned { text, tokens, spans }
    }

    /// The text from the first to the last of `part`, which is a part of its tokens.
    pub(super) fn text_of(&self, part: &[Token]) -> &'a str {
        let span = |token| Some(&self.spans[self.tokens.element_offset(token)?]);
        let ends = part.first().and_then(span).zip(part.last().and_then(span));
        ends.map_or("", |(first, last)| &self.text[first.start..last.end])
    }
}

/// `note` gets the lengths of the text that is left before and after each token.
fn scan(
    mut text: &str,
    settings: Settings,
    is_mariadb: bool,
    mut note: impl FnMut([usize; 2]),
) -> Vec<Token> {
    let (mut tokens, mut in_version) = (Vec::new(), false);
    loop {
        text = text.trim_start_matches(|c: char| c.is_ascii_whitespace() || c == '\x0B');
        let Some(first) = text.chars().next() else { return tokens };
        let (count, length) = (tokens.len(), text.len());
        let after = |end: &str| text.split_once(end).map_or("", |(_, rest)| rest);
        let version = text.strip_prefix("/*!").or(text.strip_prefix("/*M!").filter(|_| is_mariadb));
        if let Some(rest) = version {
            (text, in_version) = (rest.trim_start_matches(|c: char| c.is_ascii_digit()), true);
        } else if let Some(rest) = text.strip_prefix("*/").filter(|_| in_version) {
            (text, in_version) = (rest, false);
        } else if let Some(rest) = text.strip_prefix("/*") {
            text = rest.split_once("*/").map_or("", |(_, rest)| rest);
        } else if first == '#'
            || text
                .strip_prefix("--")
                .is_some_and(|rest| rest.chars().next().is_none_or(|c| c <= ' '))
        {
            text = after("\n");
        } else if first == '`' || first == '"' && settings.double_quotes_names() {
            tokens.push(Token::Name(quoted(&mut text, false)));
        } else if first == '\'' || first == '"' {
            let part = quoted(&mut text, settings.has_backslash_escapes());
            tokens.push(Token::Text(part));
        } else {
            let follows_name = matches!(tokens.last(), Some(Token::Name(_) | Token::Mark('.')));
            tokens.extend(unquoted(&mut text, follows_name));
        }
        if tokens.len() > count {
            note([length, text.len()]);
        }
    }
}

fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
}

fn quoted(text: &mut &str, escapes: bool) -> String {
    let (mut content, mut characters) = (String::new(), text.chars());
    let quote = characters.next();
    while let Some(character) = characters.next() {
        if Some(character) == quote {
            if !characters.as_str().starts_with(character) {
                break;
            }
            content.extend(characters.next());
        } else if character == '\\' && escapes {
            match characters.next() {
                Some('0') => content.push('\0'),
                Some('b') => content.push('\x08'),
                Some('n') => content.push('\n'),
                Some('r') => content.push('\r'),
                Some('t') => content.push('\t'),
                Some('Z') => content.push('\x1A'),
                Some(wildcard @ ('%' | '_')) => content.extend(['\\', wildcard]),
                other => content.extend(other),
            }
        } else {
            content.push(character);
        }
    }
    *text = characters.as_str();
    content
}

/// With `follows_name`, a point or digits go on with a qualified name, as in `` `db`.2024_t ``.
fn unquoted(text: &mut &str, follows_name: bool) -> Option<Token> {
    let word_length = text.find(|c| !is_word(c)).unwrap_or(text.len());
    let (word, rest) = text.split_at(word_length);
    let radix = |prefix: &str| match prefix {
        "x" | "X" => Some(16),
        "b" | "B" => Some(2),
        _ => None,
    };
    if let Some(radix) = radix(word).filter(|_| rest.starts_with('\'')) {
        *text = rest;
        return Some(Token::Bits { digits: quoted(text, false), radix });
    }
    if let Some((radix, digits)) =
        word.strip_prefix('0').and_then(|tail| Some((radix(tail.get(..1)?)?, tail.get(1..)?)))
        && !digits.is_empty()
        && digits.chars().all(|digit| digit.is_digit(radix))
    {
        *text = rest;
        return Some(Token::Bits { digits: digits.into(), radix });
    }
    let length = number_length(text);
    if length > 0 && !follows_name && !text[length..].starts_with(is_word) {
        let number = Token::Number(text[..length].into());
        *text = &text[length..];
        return Some(number);
    }
    if word.is_empty() {
        let mark = text.chars().next()?;
        *text = &text[1..];
        return (mark != ';').then_some(Token::Mark(mark));
    }
    *text = rest;
    Some(Token::Word(word.into()))
}

fn number_length(text: &str) -> usize {
    let digits = |from: usize| from + text[from..].bytes().take_while(u8::is_ascii_digit).count();
    let mut end = digits(0);
    if text[end..].starts_with('.') {
        end = digits(end + 1);
    }
    if !text[..end].contains(|c: char| c.is_ascii_digit()) {
        return 0;
    }
    if text[end..].starts_with(['e', 'E']) {
        let start = end + 1 + usize::from(text[end + 1..].starts_with(['+', '-']));
        end = Some(digits(start)).filter(|stop| *stop > start).unwrap_or(end);
    }
    end
}

/// The name that the tokens begin with, read as that of a table, view or routine, and how many it takes.
pub(crate) fn name_at(tokens: &[Token], database: &str) -> Option<(TableId, usize)> {
    match tokens {
        [database, Token::Mark('.'), name, ..] if name.name().is_some() => {
            Some((TableId::new(database.name()?, name.name()?), 3))
        }
        _ => Some((TableId::new(database, tokens.first()?.name()?), 1)),
    }
}

/// Every name among the tokens, read in that way.
pub(crate) fn names_in(tokens: &[Token], database: &str) -> Vec<TableId> {
    let starts = (0..tokens.len()).filter(|&index| index == 0 || !tokens[index - 1].is("."));
    starts.filter_map(|index| Some(name_at(&tokens[index..], database)?.0)).collect()
}

/// Tokens as SQL for one of our own sessions.
pub(super) fn render(tokens: &[Token]) -> String {
    let mut sql = String::new();
    for (index, token) in tokens.iter().enumerate() {
        // A function's name must touch its bracket, and an operator's marks each other.
        let touches = matches!(
            (index.checked_sub(1).map(|before| &tokens[before]), token),
            (None, _)
                | (_, Token::Mark('('))
                | (Some(Token::Mark('<' | '>' | '!' | '-')), Token::Mark('>' | '='))
                | (Some(Token::Mark('<')), Token::Mark('<'))
                | (Some(Token::Mark('|' | '&')), Token::Mark('|' | '&'))
        );
        sql.push_str(if touches { "" } else { " " });
        sql.push_str(&match token {
            Token::Word(text) | Token::Number(text) => text.clone(),
            Token::Name(name) => QUOTE.name(name),
            Token::Text(text) => literal::string(text),
            Token::Bits { digits, radix } => {
                format!("0{}{digits}", if *radix == 2 { 'b' } else { 'x' })
            }
            Token::Mark(mark) => mark.to_string(),
        });
    }
    sql
}

impl Token {
    /// `word` is a keyword in upper case, or a mark.
    pub(crate) fn is(&self, word: &str) -> bool {
        match self {
            Token::Word(text) | Token::Number(text) => text.eq_ignore_ascii_case(word),
            Token::Mark(mark) => word.len() == 1 && word.starts_with(*mark),
            _ => false,
        }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        if let Token::Word(name) | Token::Name(name) = self { Some(name) } else { None }
    }
}

/// The tokens that are left to read.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub(super) &'a [Token]);

impl<'a> Cursor<'a> {
    pub(super) fn next(&mut self) -> Option<&'a Token> {
        self.0.split_off_first()
    }

    /// `words` are keywords and marks with spaces between them.
    pub(super) fn sees(mut self, words: &str) -> bool {
        words.split(' ').all(|word| self.next().is_some_and(|token| token.is(word)))
    }

    pub(super) fn eat(&mut self, words: &str) -> bool {
        let seen = self.sees(words);
        if seen {
            self.0 = &self.0[words.split(' ').count()..];
        }
        seen
    }

    /// The first of `choices` that comes next.
    pub(super) fn eat_any<'c>(&mut self, choices: &[&'c str]) -> Option<&'c str> {
        choices.iter().copied().find(|words| self.eat(words))
    }

    pub(super) fn expect(&mut self, words: &str) -> Read<()> {
        if self.eat(words) { Ok(()) } else { Err(self.unexpected()) }
    }

    pub(super) fn unexpected(self) -> String {
        match self.0 {
            [] => "it ends too soon".into(),
            rest => format!("`{:.40}` is not understood", render(&rest[..rest.len().min(4)])),
        }
    }

    /// Whether a clause of a list ends here.
    pub(super) fn is_at_end(self) -> bool {
        self.0.first().is_none_or(|token| token.is(","))
    }

    pub(super) fn name(&mut self) -> Read<String> {
        let name = self.0.first().and_then(Token::name).ok_or_else(|| self.unexpected())?;
        self.next();
        Ok(name.into())
    }

    /// A string, with its introducer and the strings that continue it.
    pub(super) fn text(&mut self) -> Read<String> {
        if let [Token::Word(word), Token::Text(_), ..] = self.0
            && (word.starts_with('_') || word.eq_ignore_ascii_case("N"))
        {
            self.next();
        }
        let mut whole = None;
        while let [Token::Text(part), ..] = self.0 {
            whole.get_or_insert_with(String::new).push_str(part);
            self.next();
        }
        whole.ok_or_else(|| self.unexpected())
    }

    pub(super) fn name_or_text(&mut self) -> Read<String> {
        self.name().or_else(|_| self.text())
    }

    pub(super) fn number(&mut self) -> Read<u32> {
        let [Token::Number(digits), ..] = self.0 else { return Err(self.unexpected()) };
        let number = digits.parse().map_err(|_| self.unexpected())?;
        self.next();
        Ok(number)
    }

    /// What stands in the brackets that open here.
    pub(super) fn group(&mut self) -> Option<Cursor<'a>> {
        let mut depth = 0;
        let end = self.0.iter().position(|token| {
            depth += i32::from(token.is("(")) - i32::from(token.is(")"));
            depth <= 0
        });
        let (group, rest) = self.0.split_at(end.filter(|end| *end > 0)? + 1);
        self.0 = rest;
        Some(Cursor(&group[1..group.len() - 1]))
    }

    pub(super) fn required_group(&mut self) -> Read<Cursor<'a>> {
        self.group().ok_or_else(|| self.unexpected())
    }

    /// One token, or a whole group.
    pub(super) fn skip(&mut self) {
        if self.group().is_none() {
            self.next();
        }
    }

    pub(super) fn skip_clause(&mut self) {
        while !self.is_at_end() {
            self.skip();
        }
    }

    /// The parts between the commas outside brackets.
    pub(super) fn clauses(mut self) -> Vec<Cursor<'a>> {
        let mut clauses = Vec::new();
        while !self.0.is_empty() {
            let start = self.0;
            self.skip_clause();
            clauses.push(Cursor(&start[..start.len() - self.0.len()]));
            self.next();
        }
        clauses
    }

    /// The words of an expression that may name columns: all but those of functions.
    pub(super) fn operands(self) -> Vec<String> {
        let is_call = |index: usize| self.0.get(index + 1).is_some_and(|next| next.is("("));
        let operands = self.0.iter().enumerate().filter(|(index, _)| !is_call(*index));
        operands.filter_map(|(_, token)| token.name()).map(String::from).collect()
    }

    /// Whether `words` come anywhere in what is left, at any depth.
    pub(super) fn has(self, words: &str) -> bool {
        (0..self.0.len()).any(|start| Cursor(&self.0[start..]).sees(words))
    }
}
