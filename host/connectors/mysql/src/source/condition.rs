//! A [`Condition`] in SQL.

use millrace_model::{Column, Comparison, Condition, Literal, Value};

use crate::{QUOTE, literal};

/// It is true for the same rows. Where the condition is false, it may be NULL.
pub(super) fn sql(condition: &Condition, columns: &[Column]) -> String {
    let joined = |terms: &[Condition], word| {
        format!("({})", Vec::from_iter(terms.iter().map(|term| sql(term, columns))).join(word))
    };
    let operand = |column: usize, value: Option<&Literal>| match value {
        Some(Literal::Text(_)) if columns[column].textual_type().is_some() => {
            format!("CAST(CAST({} AS CHAR) AS BINARY)", QUOTE.name(&columns[column].name))
        }
        Some(Literal::Text(_)) => format!("CAST({} AS BINARY)", QUOTE.name(&columns[column].name)),
        _ => QUOTE.name(&columns[column].name),
    };
    match condition {
        Condition::Compare(column, comparison, value) => {
            let operator = match comparison {
                Comparison::Less => "<",
                Comparison::AtMost => "<=",
                Comparison::AtLeast => ">=",
                Comparison::Greater => ">",
            };
            format!("{} {operator} {}", operand(*column, Some(value)), constant(value))
        }
        Condition::OneOf(column, values) => format!(
            "{} IN ({})",
            operand(*column, values.first()),
            Vec::from_iter(values.iter().map(constant)).join(", ")
        ),
        Condition::IsNull(column) => format!("{} IS NULL", operand(*column, None)),
        Condition::Not(inner) => format!("({}) IS NOT TRUE", sql(inner, columns)),
        Condition::All(terms) => joined(terms, " AND "),
        Condition::Any(terms) => joined(terms, " OR "),
    }
}

fn constant(value: &Literal) -> String {
    match value {
        Literal::Number(unscaled, scale) => {
            Value::Decimal { unscaled: *unscaled, scale: *scale }.to_text()
        }
        Literal::Text(text) => format!("x'{}'", literal::hexadecimal(text.as_bytes())),
    }
}
