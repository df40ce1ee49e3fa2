//! Teaches sqlparser the forms of Calcite's grammar. Whatever has a name and arguments becomes
//! [`Expr::Named`] around a tuple, so that it keeps the place of that name.

use std::cell::Cell;

use sqlparser::ast::{Expr, Ident, Value};
use sqlparser::dialect::{Dialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Span, Token};

/// A chain of operators is as deep as it is long, and dropping it takes that much stack.
const MAX_OPERATORS: usize = 2000;

type Result<T> = std::result::Result<T, ParserError>;

#[derive(Debug, Default)]
pub(crate) struct Calcite {
    operators: Cell<usize>,
}

impl Dialect for Calcite {
    fn is_identifier_start(&self, character: char) -> bool {
        character.is_alphabetic() || "_$".contains(character)
    }

    /// With braces, so that `${NAME}` is one word.
    fn is_identifier_part(&self, character: char) -> bool {
        character.is_alphanumeric() || "_${}".contains(character)
    }

    fn is_delimited_identifier_start(&self, character: char) -> bool {
        character == '`'
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr>> {
        let [first, second] = parser.peek_tokens_with_location();
        let Token::Word(word) = first.token else { return None };
        let name = Ident { value: word.value, quote_style: word.quote_style, span: first.span };
        let read: fn(&mut Parser, Ident) -> Result<Expr> = match (word.keyword, second.token) {
            (Keyword::TRUE | Keyword::FALSE | Keyword::NULL | Keyword::NOT, _) => return None,
            (Keyword::INTERVAL, Token::SingleQuotedString(_) | Token::Minus | Token::Plus) => {
                interval
            }
            (
                Keyword::AND
                | Keyword::OR
                | Keyword::AS
                | Keyword::FROM
                | Keyword::WHEN
                | Keyword::THEN
                | Keyword::ELSE
                | Keyword::SELECT,
                _,
            ) => {
                return Some(parser.expected("an expression", parser.peek_token()));
            }
            (Keyword::CASE, _) => case,
            (Keyword::DATE | Keyword::TIME | Keyword::TIMESTAMP, Token::SingleQuotedString(_)) => {
                typed_literal
            }
            (Keyword::ARRAY | Keyword::MAP, Token::LBracket) => collection,
            (_, Token::LParen) => function,
            _ => |_, name| Ok(Expr::Identifier(name)),
        };
        parser.advance_token();
        Some(read(parser, name))
    }

    fn parse_infix(&self, parser: &mut Parser, _: &Expr, _: u8) -> Option<Result<Expr>> {
        self.operators.set(self.operators.get() + 1);
        (self.operators.get() > MAX_OPERATORS).then(|| {
            parser.expected(&format!("at most {MAX_OPERATORS} operators"), parser.peek_token())
        })
    }
}

fn call(name: &str, span: Span, arguments: Vec<Expr>) -> Expr {
    Expr::Named { expr: Box::new(Expr::Tuple(arguments)), name: Ident::with_span(span, name) }
}

fn text(text: impl Into<String>, span: Span) -> Expr {
    Expr::Value(Value::SingleQuotedString(text.into()).with_span(span))
}

/// A unit or a type's name, as text.
fn word(parser: &mut Parser, what: &str) -> Result<Expr> {
    let next = parser.next_token();
    match &next.token {
        Token::Word(word) => Ok(text(word.value.to_uppercase(), next.span)),
        Token::SingleQuotedString(word) => Ok(text(word.to_uppercase(), next.span)),
        _ => parser.expected(what, next),
    }
}

fn list(parser: &mut Parser) -> Result<Vec<Expr>> {
    let mut items = vec![parser.parse_expr()?];
    while parser.consume_token(&Token::Comma) {
        items.push(parser.parse_expr()?);
    }
    Ok(items)
}

fn typed_literal(parser: &mut Parser, name: Ident) -> Result<Expr> {
    let value = Expr::Value(parser.parse_value()?);
    Ok(call("CAST", name.span, vec![value, text(name.value.to_uppercase(), name.span)]))
}

/// The arguments are the sign, the value, and the first and last unit.
fn interval(parser: &mut Parser, name: Ident) -> Result<Expr> {
    let is_negative = !parser.consume_token(&Token::Plus) && parser.consume_token(&Token::Minus);
    let value = Expr::Value(parser.parse_value()?);
    let unit = |parser: &mut Parser| {
        let unit = word(parser, "a unit such as DAY")?;
        // Its precision only limits the digits of the literal.
        if parser.consume_token(&Token::LParen) {
            list(parser)?;
            parser.expect_token(&Token::RParen)?;
        }
        Ok::<_, ParserError>(unit)
    };
    let first = unit(parser)?;
    let last = if parser.parse_keyword(Keyword::TO) { unit(parser)? } else { first.clone() };
    Ok(call(
        "INTERVAL ",
        name.span,
        vec![text(if is_negative { "-" } else { "" }, name.span), value, first, last],
    ))
}

fn collection(parser: &mut Parser, name: Ident) -> Result<Expr> {
    parser.expect_token(&Token::LBracket)?;
    let items = list(parser)?;
    parser.expect_token(&Token::RBracket)?;
    Ok(call(&name.value, name.span, items))
}

/// The arguments are the operand if there is one, each condition with its result, and the last result.
/// With an operand, a condition is the `ARRAY` of the values to match.
fn case(parser: &mut Parser, name: Ident) -> Result<Expr> {
    let operand = (!parser.peek_keyword(Keyword::WHEN)).then(|| parser.parse_expr()).transpose()?;
    let (has_operand, mut arguments) = (operand.is_some(), Vec::from_iter(operand));
    parser.expect_keyword_is(Keyword::WHEN)?;
    loop {
        let span = parser.peek_token_ref().span;
        arguments.push(if has_operand {
            call("ARRAY", span, list(parser)?)
        } else {
            parser.parse_expr()?
        });
        parser.expect_keyword_is(Keyword::THEN)?;
        arguments.push(parser.parse_expr()?);
        if !parser.parse_keyword(Keyword::WHEN) {
            break;
        }
    }
    let null = || Expr::Value(Value::Null.with_span(name.span));
    arguments.push(if parser.parse_keyword(Keyword::ELSE) { parser.parse_expr()? } else { null() });
    parser.expect_keyword_is(Keyword::END)?;
    Ok(call("CASE", name.span, arguments))
}

fn function(parser: &mut Parser, ident: Ident) -> Result<Expr> {
    parser.expect_token(&Token::LParen)?;
    let (mut name, mut arguments) = (ident.value.to_uppercase(), Vec::new());
    let separators: &[Keyword] = match name.as_str() {
        "POSITION" => &[Keyword::IN, Keyword::FROM],
        "SUBSTRING" => &[Keyword::FROM, Keyword::FOR],
        "OVERLAY" => &[Keyword::PLACING, Keyword::FROM, Keyword::FOR],
        "EXTRACT" => &[Keyword::FROM],
        _ => &[],
    };
    match name.as_str() {
        _ if parser.peek_token_ref().token == Token::RParen => {}
        "CAST" | "TRY_CAST" => arguments = cast(parser)?,
        "TRIM" => (name, arguments) = trim(parser, ident.span)?,
        "POSITION" => arguments
            .push(parser.parse_subexpr(Calcite::default().prec_value(Precedence::Between))?),
        "EXTRACT" | "TIMESTAMPADD" | "TIMESTAMPDIFF" | "TIMESTAMP_DIFF" => {
            arguments.push(word(parser, "a unit such as DAY")?)
        }
        _ => arguments.push(parser.parse_expr()?),
    }
    let mut separators = separators.iter();
    while separators.next().is_some_and(|keyword| parser.parse_keyword(*keyword))
        || parser.consume_token(&Token::Comma)
    {
        arguments.push(parser.parse_expr()?);
    }
    parser.expect_token(&Token::RParen)?;
    Ok(call(&name, ident.span, arguments))
}

/// The arguments are the value, the type's name, and its numbers.
fn cast(parser: &mut Parser) -> Result<Vec<Expr>> {
    let value = parser.parse_expr()?;
    parser.expect_keyword_is(Keyword::AS)?;
    let span = parser.peek_token_ref().span;
    let mut arguments = vec![value, word(parser, "a type")?];
    let _ = parser.parse_one_of_keywords(&[Keyword::PRECISION, Keyword::VARYING]);
    if parser.consume_token(&Token::LParen) {
        arguments.extend(list(parser)?);
        parser.expect_token(&Token::RParen)?;
    }
    let _ = parser.parse_keywords(&[Keyword::WITHOUT, Keyword::TIME, Keyword::ZONE]);
    if parser.parse_keywords(&[Keyword::WITH, Keyword::LOCAL, Keyword::TIME, Keyword::ZONE]) {
        arguments[1] = text("TIMESTAMP_LTZ", span);
    }
    Ok(arguments)
}

fn trim(parser: &mut Parser, span: Span) -> Result<(String, Vec<Expr>)> {
    let side = parser.parse_one_of_keywords(&[Keyword::BOTH, Keyword::LEADING, Keyword::TRAILING]);
    let first =
        if parser.peek_keyword(Keyword::FROM) { text(" ", span) } else { parser.parse_expr()? };
    if side.is_none() && !parser.peek_keyword(Keyword::FROM) {
        return Ok(("TRIM".into(), vec![first]));
    }
    parser.expect_keyword_is(Keyword::FROM)?;
    let name = match side {
        Some(Keyword::LEADING) => "LTRIM",
        Some(Keyword::TRAILING) => "RTRIM",
        _ => "BTRIM",
    };
    Ok((name.into(), vec![parser.parse_expr()?, first]))
}
