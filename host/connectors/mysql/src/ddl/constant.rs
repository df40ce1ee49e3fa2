//! What a new column holds in the rows that were there before it.
//!
//! Only plain cases are worked out. For any other, the job reads the values from the table.

use arrow_array::ArrayRef;
use millrace_model::{Column, LogicalType, Origin, Size, parse_column};

use super::Read;
use super::tokens::{Cursor, Token};

/// What follows DEFAULT.
pub(super) enum Literal {
    Null,
    Number(String),
    Text(String),
    Bits { digits: String, radix: u32 },
    Expression,
}

impl Literal {
    pub(super) fn read(cursor: &mut Cursor) -> Read<Self> {
        if let Some(mut inner) = cursor.group() {
            let is_plain = !inner.sees("(");
            let literal = is_plain.then(|| Literal::read(&mut inner).ok()).flatten();
            return Ok(literal.filter(|_| inner.0.is_empty()).unwrap_or(Literal::Expression));
        }
        let has_introducer = matches!(cursor.0.first(), Some(Token::Word(_)));
        if let Ok(text) = cursor.text() {
            // The bytes would be taken for those of another character set.
            let is_plain = !has_introducer || text.is_ascii();
            return Ok(if is_plain { Literal::Text(text) } else { Literal::Expression });
        }
        let sign = cursor.eat_any(&["-", "+"]).filter(|sign| *sign == "-").unwrap_or("");
        Ok(match cursor.next().ok_or("it ends too soon")? {
            Token::Number(digits) => Literal::Number(format!("{sign}{digits}")),
            Token::Bits { digits, radix } => {
                Literal::Bits { digits: digits.clone(), radix: *radix }
            }
            word if word.is("NULL") => Literal::Null,
            word if word.is("TRUE") => Literal::Number("1".into()),
            word if word.is("FALSE") => Literal::Number("0".into()),
            _ => {
                // A function's arguments, or what follows DATE or an introducer.
                if cursor.sees("(") || matches!(cursor.0, [Token::Text(_) | Token::Bits { .. }, ..])
                {
                    cursor.skip();
                }
                Literal::Expression
            }
        })
    }
}

pub(super) fn origin(column: &Column, default: Option<&Literal>) -> Origin {
    constant(column, default).map_or(Origin::Unknown, Origin::Constant)
}

fn constant(column: &Column, default: Option<&Literal>) -> Option<ArrayRef> {
    let bytes = match default {
        _ if column.automatic.is_some() => return None,
        None | Some(Literal::Null) if column.nullable => None,
        None | Some(Literal::Null) => Some(implicit(&column.data_type)?),
        Some(literal) => Some(explicit(column, literal)?),
    };
    parse_column(&column.data_type.decoded(), &[bytes.as_deref()])
}

fn implicit(data_type: &LogicalType) -> Option<Vec<u8>> {
    use LogicalType::*;
    Some(match data_type {
        Int { .. } | Bit { .. } | Year | Float | Double | Decimal { .. } => "0".into(),
        Date | DateTime { .. } => "0000-00-00".into(),
        Time { .. } => "00:00:00".into(),
        Binary { size: Size::Fixed(length) } => vec![0; *length as usize],
        Text { .. } | Binary { .. } | Set { .. } => Vec::new(),
        Enum { members, .. } => members.first()?.clone().into(),
        _ => return None,
    })
}

fn explicit(column: &Column, literal: &Literal) -> Option<Vec<u8>> {
    use LogicalType::*;
    let rounds = column.declared.as_ref().is_some_and(|declared| declared.contains('('));
    Some(match (&column.data_type, literal) {
        (Float | Double, _) if rounds => return None,
        (
            Int { .. } | Decimal { .. } | Float | Double,
            Literal::Number(text) | Literal::Text(text),
        )
        | (Bit { .. }, Literal::Number(text))
        | (Date | DateTime { .. } | Time { .. }, Literal::Text(text)) => text.clone().into(),
        (Year, Literal::Number(text) | Literal::Text(text)) if text.len() == 4 => {
            text.clone().into()
        }
        (Bit { .. }, Literal::Bits { digits, radix }) => {
            u64::from_str_radix(digits, *radix).ok()?.to_string().into()
        }
        (Text { size, encoding }, Literal::Text(text)) => {
            let is_held =
                text.is_ascii() && encoding.charset != "swe7" || encoding.charset == "utf8mb4";
            let text = if let Size::Fixed(_) = size { text.trim_end_matches(' ') } else { text };
            (is_held && text.chars().count() <= size.length() as usize).then_some(text)?.into()
        }
        (Binary { size: Size::Varying(length) }, Literal::Text(text))
            if text.is_ascii() && text.len() <= *length as usize =>
        {
            text.clone().into()
        }
        (Enum { members, .. } | Set { members, .. }, Literal::Text(text))
            if members.contains(text) =>
        {
            text.clone().into()
        }
        (Set { .. }, Literal::Text(text)) if text.is_empty() => Vec::new(),
        _ => return None,
    })
}
