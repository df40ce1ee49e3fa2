//! An expression's text as a small tree, in which every operator is a call.

use millrace_model::Diagnostic;
use sqlparser::ast::{
    AccessExpr, BinaryOperator, Expr, InTarget, Spanned, Subscript, UnaryOperator, Value,
};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, Tokenizer};

use crate::dialect::Calcite;
use crate::mistake::{Mistake, Part, Result, Spot};

const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 64;

/// Expands `${NAME}` in a text.
pub type Variables<'a> = &'a dyn Fn(&str) -> Result<String, Diagnostic>;

pub struct Projection(pub(crate) Vec<Item>);

pub struct Filter(pub(crate) Syntax);

pub(crate) enum Item {
    /// `*`, without the columns of its `EXCEPT`.
    All(Spot, Vec<Syntax>),
    One {
        value: Syntax,
        alias: Option<(String, Spot)>,
    },
}

/// Has no `Debug`, because a literal may hold a secret.
pub(crate) struct Syntax {
    pub(crate) at: Spot,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    Name {
        name: String,
        is_quoted: bool,
    },
    Number(String),
    Text {
        value: String,
        /// With `${ENV}` unexpanded, as a message may show it.
        written: String,
    },
    Bytes(Vec<u8>),
    Boolean(bool),
    Null,
    /// The name is in upper case.
    Call(String, Vec<Syntax>),
}

struct Reader<'a> {
    part: Part,
    text: &'a str,
    variables: Variables<'a>,
}

impl Projection {
    pub fn parse(text: &str, variables: Variables) -> Result<Self> {
        // YAML would take a leading `*` for an alias.
        let text = if text.trim_start().starts_with(r"\*") {
            text.replacen('\\', " ", 1)
        } else {
            text.into()
        };
        let reader = Reader { part: Part::Projection, text: &text, variables };
        reader.read(|parser| {
            let mut items = vec![reader.item(parser)?];
            while parser.consume_token(&Token::Comma) {
                items.push(reader.item(parser)?);
            }
            Ok(Projection(items))
        })
    }

    /// The names of the functions that it calls, in upper case.
    pub fn calls(&self) -> Vec<&str> {
        let values = self
            .0
            .iter()
            .filter_map(|item| if let Item::One { value, .. } = item { Some(value) } else { None });
        values.flat_map(Syntax::calls).collect()
    }
}

impl Filter {
    pub fn parse(text: &str, variables: Variables) -> Result<Self> {
        let reader = Reader { part: Part::Filter, text, variables };
        reader.read(|parser| reader.expression(parser).map(Filter))
    }

    pub fn calls(&self) -> Vec<&str> {
        self.0.calls()
    }
}

impl Syntax {
    fn calls(&self) -> Vec<&str> {
        let Form::Call(name, arguments) = &self.form else { return Vec::new() };
        arguments.iter().flat_map(Syntax::calls).chain([name.as_str()]).collect()
    }
}

impl Reader<'_> {
    fn read<T>(&self, read: impl FnOnce(&mut Parser) -> Result<T>) -> Result<T> {
        if self.text.len() > MAX_BYTES {
            return Err(self
                .spot(Location::new(1, 1))
                .mistake(format!("the expression is longer than {} KB", MAX_BYTES >> 10)));
        }
        let dialect = Calcite::default();
        let tokens = Tokenizer::new(&dialect, self.text).tokenize_with_location();
        let tokens =
            tokens.map_err(|error| self.spot(error.location).mistake(lowered(&error.message)))?;
        for token in &tokens {
            let help = match token.token {
                Token::DoubleQuotedString(_) => {
                    "put text in single quotes, and a column's name in backticks"
                }
                Token::Char('‘' | '’' | '“' | '”') => "use straight quotes",
                Token::Char('，' | '（' | '）') => "type the narrow form of this character",
                Token::Backslash => r"`\*` may only begin a projection; elsewhere write `*`",
                Token::DoubleEq => "write `=`",
                Token::Overlap => "write `AND`",
                _ => continue,
            };
            return Err(self
                .spot(token.span.start)
                .mistake("this cannot stand in an expression")
                .help(help));
        }
        let mut parser = Parser::new(&dialect)
            .with_recursion_limit(MAX_DEPTH)
            .with_tokens_with_locations(tokens);
        let value = read(&mut parser)?;
        match parser.peek_token() {
            end if end.token == Token::EOF => Ok(value),
            extra => {
                let expected = if self.part == Part::Filter { "an operator" } else { "a comma" };
                Err(self.spot(extra.span.start).mistake(format!("expected {expected}, or the end")))
            }
        }
    }

    /// The parser gives the end of the text no place.
    fn spot(&self, Location { line, column }: Location) -> Spot {
        let lines = self.text.trim_end().lines();
        let (line, column) = match line {
            0 => (
                lines.clone().count().max(1) as u32,
                lines.last().map_or(0, |last| last.chars().count()) as u32 + 1,
            ),
            _ => (line as u32, column as u32),
        };
        Spot { part: self.part, line, column }
    }

    fn item(&self, parser: &mut Parser) -> Result<Item> {
        let start = parser.peek_token_ref().span.start;
        if parser.consume_token(&Token::Mul) {
            let excepted = parser
                .parse_keyword(Keyword::EXCEPT)
                .then(|| self.expression(parser))
                .transpose()?;
            let excepted = match excepted {
                Some(Syntax { form: Form::Call(name, columns), .. }) if name == "ROW" => columns,
                column => Vec::from_iter(column),
            };
            return Ok(Item::All(self.spot(start), excepted));
        }
        let (value, has_as) = (self.expression(parser)?, parser.parse_keyword(Keyword::AS));
        let next = parser.peek_token();
        let alias = match next.token {
            Token::Word(word) => {
                Some((word.value, self.spot(next.span.start))).inspect(|_| parser.advance_token())
            }
            _ if has_as => {
                return Err(self
                    .spot(next.span.start)
                    .mistake("expected a column's name")
                    .help("a name with odd characters goes in backticks"));
            }
            _ => None,
        };
        Ok(Item::One { value, alias })
    }

    fn expression(&self, parser: &mut Parser) -> Result<Syntax> {
        let start = self.spot(parser.peek_token_ref().span.start);
        let message = match parser.parse_expr() {
            Ok(expr) => return self.lower(expr, start, 0),
            Err(ParserError::RecursionLimitExceeded) => return Err(too_deep(start)),
            Err(ParserError::ParserError(message) | ParserError::TokenizerError(message)) => {
                message
            }
        };
        let (message, place) = message.rsplit_once(" at Line: ").unwrap_or((&message, ""));
        let place = place.split_once(", Column: ").and_then(|(line, column)| {
            Some(Location::new(line.parse().ok()?, column.parse().ok()?))
        });
        // The caret shows what was found.
        let message = message.split(", found").next().unwrap_or_default().replacen(
            "Expected:",
            "expected",
            1,
        );
        Err(self.spot(place.unwrap_or(Location::empty())).mistake(lowered(&message)))
    }

    /// `around` stands in for the place of a form that has none.
    fn lower(&self, expr: Expr, around: Spot, depth: usize) -> Result<Syntax> {
        if depth > MAX_DEPTH {
            return Err(too_deep(around));
        }
        let (name, operands, is_negated) = match expr {
            Expr::Nested(inner) => return self.lower(*inner, around, depth),
            Expr::Value(value) => return self.literal(value.value, self.spot(value.span.start)),
            Expr::Identifier(name) => {
                return self.name(
                    name.value,
                    name.quote_style.is_some(),
                    self.spot(name.span.start),
                );
            }
            Expr::Named { expr, name } => {
                let (at, arguments) = (
                    self.spot(name.span.start),
                    if let Expr::Tuple(items) = *expr { items } else { Vec::new() },
                );
                let arguments =
                    arguments.into_iter().map(|argument| self.lower(argument, at, depth + 1));
                return Ok(Syntax {
                    at,
                    form: Form::Call(name.value.to_uppercase(), arguments.collect::<Result<_>>()?),
                });
            }
            other => operation(other).map_err(|span| {
                let at =
                    span.filter(|start| start.line > 0).map_or(around, |start| self.spot(start));
                at.mistake("this form is not part of the expression language")
            })?,
        };
        let operands = operands
            .into_iter()
            .map(|operand| self.lower(operand, around, depth + 1))
            .collect::<Result<Vec<_>>>()?;
        let at = operands.first().map_or(around, |first| first.at);
        let form = match (name, &operands[..]) {
            ("-", [Syntax { form: Form::Number(digits), .. }]) if !digits.starts_with('-') => {
                Form::Number(format!("-{digits}"))
            }
            _ => Form::Call(name.into(), operands),
        };
        let call = Syntax { at, form };
        Ok(if is_negated {
            Syntax { at, form: Form::Call("NOT".into(), vec![call]) }
        } else {
            call
        })
    }

    fn literal(&self, value: Value, at: Spot) -> Result<Syntax> {
        let form = match value {
            Value::Number(digits, _) => Form::Number(digits),
            Value::SingleQuotedString(text) | Value::NationalStringLiteral(text) => {
                let value = (self.variables)(&text).map_err(|error| Mistake { at, error })?;
                Form::Text { value, written: text }
            }
            Value::HexStringLiteral(digits) => {
                let byte = |pair: &[u8]| {
                    u8::from_str_radix(str::from_utf8(pair).ok().filter(|_| pair.len() == 2)?, 16)
                        .ok()
                };
                Form::Bytes(
                    digits
                        .as_bytes()
                        .chunks(2)
                        .map(byte)
                        .collect::<Option<_>>()
                        .ok_or_else(|| at.mistake("expected pairs of hexadecimal digits"))?,
                )
            }
            Value::Boolean(truth) => Form::Boolean(truth),
            Value::Null => Form::Null,
            _ => return Err(at.mistake("this literal is not part of the expression language")),
        };
        Ok(Syntax { at, form })
    }

    /// A variable is a number here and text inside quotes, so that its value is never read as code.
    fn name(&self, name: String, is_quoted: bool, at: Spot) -> Result<Syntax> {
        if is_quoted || !name.contains("${") {
            return Ok(Syntax { at, form: Form::Name { name, is_quoted } });
        }
        let value = (self.variables)(&name).map_err(|error| Mistake { at, error })?;
        match crate::decimal::parse(value.trim()) {
            Some(_) => Ok(Syntax { at, form: Form::Number(value.trim().into()) }),
            None => Err(at
                .mistake(format!("`{name}` is not a number"))
                .help(format!("for text, write '{name}'"))),
        }
    }
}

/// An operator's name and operands, and whether its result is negated. Fails with a place, if there is one.
fn operation(expr: Expr) -> Result<(&'static str, Vec<Expr>, bool), Option<Location>> {
    Ok(match expr {
        Expr::BinaryOp { mut left, op, right } => {
            let name = binary_name(&op).ok_or(None)?;
            let mut operands = vec![*right];
            // A long chain of one of these is one level deep.
            while matches!(name, "AND" | "OR" | "||")
                && matches!(&*left, Expr::BinaryOp { op: inner, .. } if *inner == op)
            {
                let Expr::BinaryOp { left: rest, right, .. } = *left else { return Err(None) };
                operands.push(*right);
                left = rest;
            }
            operands.push(*left);
            operands.reverse();
            (name, operands, op == BinaryOperator::NotEq)
        }
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => ("NOT", vec![*expr], false),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", vec![*expr], false),
        Expr::UnaryOp { op: UnaryOperator::Plus, expr } => ("+", vec![*expr], false),
        Expr::IsNull(value) | Expr::IsUnknown(value) => ("IS NULL", vec![*value], false),
        Expr::IsNotNull(value) | Expr::IsNotUnknown(value) => ("IS NULL", vec![*value], true),
        Expr::IsTrue(value) => ("IS TRUE", vec![*value], false),
        Expr::IsNotTrue(value) => ("IS TRUE", vec![*value], true),
        Expr::IsFalse(value) => ("IS FALSE", vec![*value], false),
        Expr::IsNotFalse(value) => ("IS FALSE", vec![*value], true),
        Expr::IsDistinctFrom(left, right) => ("IS NOT DISTINCT FROM", vec![*left, *right], true),
        Expr::IsNotDistinctFrom(left, right) => {
            ("IS NOT DISTINCT FROM", vec![*left, *right], false)
        }
        Expr::Between { expr, negated, low, high } => {
            ("BETWEEN", vec![*expr, *low, *high], negated)
        }
        Expr::In { expr, target: InTarget::List(list), negated, .. } => {
            ("IN", [*expr].into_iter().chain(list).collect(), negated)
        }
        Expr::Like { negated, any: false, expr, pattern, escape_char } => (
            "LIKE",
            [*expr, *pattern].into_iter().chain(escape_char.map(|escape| *escape)).collect(),
            negated,
        ),
        Expr::SimilarTo { negated, expr, pattern, escape_char } => (
            "SIMILAR TO",
            [*expr, *pattern].into_iter().chain(escape_char.map(|escape| *escape)).collect(),
            negated,
        ),
        Expr::Tuple(values) => ("ROW", values, false),
        Expr::CompoundFieldAccess { root, access_chain } => {
            let keys = access_chain.into_iter().map(|access| match access {
                AccessExpr::Subscript(Subscript::Index { index }) => Ok(index),
                _ => Err(None),
            });
            ("[]", [Ok(*root)].into_iter().chain(keys).collect::<Result<_, _>>()?, false)
        }
        Expr::CompoundIdentifier(_) => return Err(Some(expr.span().start)),
        _ => return Err(None),
    })
}

fn binary_name(operator: &BinaryOperator) -> Option<&'static str> {
    Some(match operator {
        BinaryOperator::Plus => "+",
        BinaryOperator::Minus => "-",
        BinaryOperator::Multiply => "*",
        BinaryOperator::Divide => "/",
        BinaryOperator::Modulo => "%",
        BinaryOperator::StringConcat => "||",
        BinaryOperator::Gt => ">",
        BinaryOperator::Lt => "<",
        BinaryOperator::GtEq => ">=",
        BinaryOperator::LtEq => "<=",
        BinaryOperator::Eq | BinaryOperator::NotEq => "=",
        BinaryOperator::And => "AND",
        BinaryOperator::Or => "OR",
        _ => return None,
    })
}

fn too_deep(at: Spot) -> Mistake {
    at.mistake(format!("the expression nests more than {MAX_DEPTH} levels deep"))
        .help("compute a part of it in an earlier one of `steps`")
}

fn lowered(message: &str) -> String {
    let mut characters = message.chars();
    characters.next().into_iter().flat_map(char::to_lowercase).chain(characters).collect()
}
