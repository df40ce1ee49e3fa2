//! SQL as a projection and a filter.

use sqlparser::ast::{
    BinaryOperator as Operator, Expr, InTarget, SetExpr, Statement, TableFactor, UnaryOperator,
};
use sqlparser::dialect::MySqlDialect;
use sqlparser::parser::Parser;

use crate::Keys;

pub(crate) struct Query {
    pub(crate) table: String,
    pub(crate) step: Keys,
}

pub(crate) fn name(text: &str) -> String {
    format!("`{}`", text.replace('`', "``"))
}

pub(crate) fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A regular expression for just this text.
pub(crate) fn escaped(text: &str) -> String {
    String::from_iter(text.chars().flat_map(|character| {
        r"\.+*?()|[]{}^$".contains(character).then_some('\\').into_iter().chain([character])
    }))
}

/// Only `SELECT ... FROM table [WHERE ...]`.
pub(crate) fn query(text: &str) -> Option<Query> {
    // The tree of a long chain of operators is walked, and dropped, by recursion.
    let statements =
        Parser::parse_sql(&MySqlDialect {}, Some(text).filter(|query| query.len() <= 4096)?)
            .ok()?;
    let [Statement::Query(query)] = &statements[..] else { return None };
    let SetExpr::Select(select) = &*query.body else { return None };
    let TableFactor::Table { name, .. } = &select.from.first()?.relation else { return None };
    let projection = Vec::from_iter(select.projection.iter().map(ToString::to_string)).join(", ");
    let selection = select
        .selection
        .as_ref()
        .map(|condition| format!(" WHERE {condition}"))
        .unwrap_or_default();
    if query.to_string() != format!("SELECT {projection} FROM {name}{selection}") {
        return None;
    }
    let mut step =
        Keys::from_iter((projection != "*").then(|| ("projection".into(), projection.into())));
    if let Some(selection) = &select.selection {
        step.insert("filter".into(), condition(selection, true)?.into());
    }
    Some(Query { table: name.to_string().replace('`', ""), step })
}

/// Holds where SQL finds `sql` to be `truth`. In a filter a negation holds for NULL, so each gets a guard.
fn condition(sql: &Expr, truth: bool) -> Option<String> {
    let test = |holds: bool, text: String, operands: &[&Expr]| {
        let guards = operands.iter().filter(
            |operand| !matches!(operand, Expr::Value(literal) if literal.value != sqlparser::ast::Value::Null),
        );
        Some(if holds {
            text
        } else {
            format!(
                "(NOT ({text}){})",
                String::from_iter(guards.map(|operand| format!(" AND {operand} IS NOT NULL")))
            )
        })
    };
    match sql {
        Expr::Nested(inner) => Some(format!("({})", condition(inner, truth)?)),
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => condition(expr, !truth),
        Expr::BinaryOp { left, op, right } => match op {
            Operator::And | Operator::Or => {
                let (left, right) = (condition(left, truth)?, condition(right, truth)?);
                Some(if (*op == Operator::And) == truth {
                    format!("{left} AND {right}")
                } else {
                    format!("({left} OR {right})")
                })
            }
            Operator::NotEq => test(!truth, format!("{left} = {right}"), &[left, right]),
            Operator::Eq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq => {
                test(truth, sql.to_string(), &[left, right])
            }
            _ => None,
        },
        Expr::IsNull(_) | Expr::IsNotNull(_) => test(truth, sql.to_string(), &[]),
        Expr::Between { expr, negated, low, high } => {
            test(truth != *negated, format!("{expr} BETWEEN {low} AND {high}"), &[expr, low, high])
        }
        Expr::In { expr, target: InTarget::List(list), negated, .. } => {
            let text = format!(
                "{expr} IN ({})",
                Vec::from_iter(list.iter().map(ToString::to_string)).join(", ")
            );
            test(truth != *negated, text, &Vec::from_iter(list.iter().chain([&**expr])))
        }
        Expr::Like { negated, expr, pattern, escape_char: None, .. } => {
            let Expr::Value(pattern) = &**pattern else { return None };
            let pattern =
                pattern.value.clone().into_string().filter(|text| !text.contains('\\'))?;
            test(
                truth != *negated,
                format!(r"{expr} LIKE {} ESCAPE '\'", string(&pattern)),
                &[expr],
            )
        }
        _ => None,
    }
}
