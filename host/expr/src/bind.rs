//! Resolves an expression's names, and derives its types.

use std::sync::Arc;

use arrow_array::{BinaryArray, BooleanArray, Decimal256Array, Float64Array};
use millrace_model::{Column, LogicalType, nearest};

use crate::functions::{self, CallSite, Want, like};
use crate::mistake::{Mistake, Result};
use crate::node::{Kind, Node};
use crate::program::is_same_name;
use crate::syntax::{Form, Syntax};
use crate::{Output, Scope, Settings, Spot, TextOperators, Type, UserCall, Variance, decimal};

const METADATA: [&str; 4] =
    ["__namespace_name__", "__schema_name__", "__table_name__", "__data_event_type__"];
const WITHOUT_PARENTHESES: [&str; 5] =
    ["LOCALTIME", "LOCALTIMESTAMP", "CURRENT_TIME", "CURRENT_DATE", "CURRENT_TIMESTAMP"];

pub(crate) struct Binder<'a> {
    pub(crate) scope: Scope<'a>,
    /// For the filter, whose names are those of the projection first.
    pub(crate) outputs: Vec<Output>,
    pub(crate) calls: Vec<UserCall>,
    pub(crate) depends_on_text_operators: bool,
    /// What is being bound may never be evaluated, so a constant that fails is no mistake.
    is_guarded: bool,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(scope: Scope<'a>) -> Self {
        Binder {
            scope,
            outputs: Vec::new(),
            calls: Vec::new(),
            depends_on_text_operators: false,
            is_guarded: false,
        }
    }

    pub(crate) fn call_site<'b>(
        &self,
        name: &'b str,
        at: Spot,
        arguments: Vec<Node>,
    ) -> CallSite<'b>
    where
        'a: 'b,
    {
        CallSite { name, at, arguments, settings: self.scope.settings, is_guarded: self.is_guarded }
    }

    pub(crate) fn bind(&mut self, syntax: &Syntax) -> Result<Node> {
        let at = syntax.at;
        Ok(match &syntax.form {
            Form::Name { name, is_quoted } => self.name(name, *is_quoted, at)?,
            Form::Number(digits) => number(digits, at)?,
            Form::Text { value, .. } => Node::text(value, at),
            Form::Bytes(bytes) => {
                Node::constant(Arc::new(BinaryArray::from(vec![&bytes[..]])), Type::BYTES, at)
            }
            Form::Boolean(truth) => {
                Node::constant(Arc::new(BooleanArray::from(vec![*truth])), Type::Boolean, at)
            }
            Form::Null => Node::null(at),
            Form::Call(name, arguments) => self.call(name, arguments, at)?,
        })
    }

    /// `what` names the place that needs it.
    pub(crate) fn condition(&mut self, what: &str, syntax: &Syntax) -> Result<Node> {
        let node = self.bind(syntax)?;
        self.call_site(what, syntax.at, Vec::new()).coerce(node, Want::Boolean)
    }

    pub(crate) fn is_metadata(&self, name: &str) -> bool {
        METADATA.contains(&name) || self.scope.settings.metadata.iter().any(|key| key == name)
    }

    fn name(&self, name: &str, is_quoted: bool, at: Spot) -> Result<Node> {
        let fields = self.scope.fields;
        let output = self.outputs.iter().position(|output| is_same_name(&output.field.name, name));
        let column = match output.map(|index| (index, &self.outputs[index])) {
            Some((index, output)) => {
                Some((output.passes.map_or(Kind::Output(index), Kind::Input), &output.field))
            }
            None => fields
                .iter()
                .position(|field| is_same_name(&field.name, name))
                .map(|input| (Kind::Input(input), &fields[input])),
        };
        let event = |kind, data_type| Node {
            is_required: true,
            variance: Variance::Event,
            ..Node::new(kind, data_type, at, Vec::new())
        };
        let [namespace, schema, table] = self.scope.table;
        Ok(match (name, column) {
            _ if !is_quoted && is_function(name) => {
                functions::bind(self.call_site(&name.to_uppercase(), at, Vec::new()))?
            }
            (_, Some((kind, field))) => Node {
                is_required: !field.nullable,
                variance: field.variance,
                ..Node::new(kind, field.data_type.clone(), at, Vec::new())
            },
            _ if !self.is_metadata(name) => return Err(self.unknown_column(name, at)),
            ("__namespace_name__", _) => Node::text(namespace, at),
            ("__schema_name__" | "database_name", _) => Node::text(schema, at),
            ("__table_name__" | "table_name", _) => Node::text(table, at),
            ("__data_event_type__", _) => event(Kind::EventType, Type::Text),
            _ => event(Kind::EventTime, Type::BIGINT),
        })
    }

    fn unknown_column(&self, name: &str, at: Spot) -> Mistake {
        let [_, schema, table] = self.scope.table;
        let fields =
            self.scope.fields.iter().chain(self.outputs.iter().map(|output| &output.field));
        let help = match Settings::SOURCE_METADATA.contains(&name) {
            true => format!("for the metadata column, add `metadata.list: {name}` to the source"),
            false => format!(
                "the nearest is `{}`",
                nearest(name, fields.map(|field| field.name.as_str()).chain(METADATA), 1).concat()
            ),
        };
        at.mistake(format!("{schema}.{table} has no column `{name}`")).help(help)
    }

    fn call(&mut self, name: &str, arguments: &[Syntax], at: Spot) -> Result<Node> {
        let user_names = self.scope.functions.names();
        // As in Flink CDC, the user's function wins over a built-in one.
        let user = user_names.iter().position(|known| known.eq_ignore_ascii_case(name));
        let is_lazy = matches!(name, "AND" | "OR" | "CASE" | "IF" | "COALESCE" | "IFNULL");
        if user.is_none() && !is_lazy && !functions::names().any(|known| known == name) {
            let known = functions::names()
                .chain(["COALESCE", "IF", "IFNULL"])
                .chain(user_names.iter().map(String::as_str));
            let help = format!(
                "the nearest is `{}`; a function of your own goes under `pipeline.user-defined-function`",
                nearest(name, known, 1).concat()
            );
            return Err(at.mistake(format!("there is no function `{name}`")).help(help));
        }
        let was_guarded = self.is_guarded;
        let node = match (name, arguments) {
            ("CASE", [operand, arms @ ..]) if arms.len() % 2 == 1 => {
                self.simple_case(operand, arms, at)
            }
            ("+" | "-", [time, interval]) if is_interval(interval) => {
                self.shift(name, time, interval)
            }
            ("+", [interval, time]) if is_interval(interval) => self.shift(name, time, interval),
            _ => {
                let mut nodes = Vec::new();
                for argument in arguments {
                    nodes.push(self.bind(argument)?);
                    self.is_guarded |= is_lazy;
                }
                if user.is_none() {
                    self.check_text_operator(name, arguments, &nodes)?;
                }
                let call_site = self.call_site(name, at, nodes);
                match user {
                    Some(function) => self.user_call(function, call_site.arguments, at),
                    None if is_lazy => functions::choice::bind(call_site),
                    None => functions::bind(call_site),
                }
            }
        };
        self.is_guarded = was_guarded;
        node
    }

    /// Notes whether a built-in call depends on [`TextOperators`], and refuses a `LIKE` that could
    /// be meant either way.
    fn check_text_operator(
        &mut self,
        name: &str,
        arguments: &[Syntax],
        nodes: &[Node],
    ) -> Result<()> {
        let joins = |name: &str| matches!(name, "||" | "CONCAT");
        if joins(name) {
            // An inner join has been checked by itself.
            let is_join =
                |syntax: &Syntax| matches!(&syntax.form, Form::Call(name, _) if joins(name));
            let mut parts = arguments.iter().zip(nodes);
            self.depends_on_text_operators |=
                parts.any(|(syntax, node)| !node.is_required && !is_join(syntax));
        }
        let ("LIKE", [_, pattern]) = (name, arguments) else { return Ok(()) };
        let dialect = nodes[1].as_text().map(like::dialect);
        self.depends_on_text_operators |= dialect != Some(Some(TextOperators::FlinkCdc));
        match (&pattern.form, self.scope.settings.text_operators, dialect) {
            (Form::Text { written, .. }, TextOperators::Sql, Some(None)) => {
                Err(like::ambiguous(written, pattern.at))
            }
            _ => Ok(()),
        }
    }

    fn shift(&mut self, operator: &str, time: &Syntax, interval: &Syntax) -> Result<Node> {
        let mut arguments = vec![self.bind(time)?];
        if let Form::Call(_, parts) = &interval.form {
            parts.iter().try_for_each(|part| self.bind(part).map(|node| arguments.push(node)))?;
        }
        functions::interval::bind(self.call_site(operator, interval.at, arguments))
    }

    fn simple_case(&mut self, operand: &Syntax, arms: &[Syntax], at: Spot) -> Result<Node> {
        let (operand, mut nodes) = (self.bind(operand)?, Vec::new());
        self.is_guarded = true;
        for (index, arm) in arms.iter().enumerate() {
            nodes.push(match &arm.form {
                Form::Call(_, values) if index % 2 == 0 && index + 1 < arms.len() => {
                    let mut arguments = vec![Node::new(
                        Kind::Operand,
                        operand.data_type.clone(),
                        operand.at,
                        Vec::new(),
                    )];
                    values
                        .iter()
                        .try_for_each(|value| self.bind(value).map(|node| arguments.push(node)))?;
                    functions::compare::any_equal(self.call_site("CASE", arm.at, arguments), false)?
                }
                _ => self.bind(arm)?,
            });
        }
        let body = functions::choice::bind(self.call_site("CASE", at, nodes))?;
        Ok(Node::new(Kind::Let, body.data_type.clone(), at, vec![operand, body]))
    }

    fn user_call(&mut self, function: usize, nodes: Vec<Node>, at: Spot) -> Result<Node> {
        let nodes = nodes
            .into_iter()
            .map(|node| self.call_site("the argument", node.at, vec![node]).fitted())
            .collect::<Result<Vec<_>>>()?;
        let column = |(index, node): (usize, &Node)| {
            Column::new((index + 1).to_string(), node.data_type.stored(), !node.is_required)
        };
        let arguments: Vec<_> = nodes.iter().enumerate().map(column).collect();
        let result = self
            .scope
            .functions
            .result(function, &arguments)
            .map_err(|error| Mistake { at, error })?;
        let data_type = if result.data_type == LogicalType::Json {
            Type::Variant
        } else {
            Type::of(&result.data_type)
        };
        let node = Node {
            is_required: !result.nullable,
            ..Node::new(Kind::User(self.calls.len()), data_type, at, nodes)
        };
        self.calls.push(UserCall { function, arguments, result });
        Ok(node)
    }
}

/// Whether a bare name is a call.
pub(crate) fn is_function(name: &str) -> bool {
    WITHOUT_PARENTHESES.iter().any(|known| known.eq_ignore_ascii_case(name))
}

fn is_interval(syntax: &Syntax) -> bool {
    matches!(&syntax.form, Form::Call(name, _) if name == functions::interval::NAME)
}

fn number(digits: &str, at: Spot) -> Result<Node> {
    let too_big = || at.mistake("this number has too many digits");
    if let Ok(integer) = digits.parse() {
        return Ok(Node::integer(integer, at));
    }
    if digits.contains(['e', 'E']) {
        let value =
            digits.parse().ok().filter(|value: &f64| value.is_finite()).ok_or_else(too_big)?;
        return Ok(Node::constant(Arc::new(Float64Array::from(vec![value])), Type::Double, at));
    }
    let (unscaled, scale) = decimal::parse(digits).ok_or_else(too_big)?;
    // Calcite counts the zero of `0.5`.
    let precision = (decimal::digits(unscaled) as i32).max(scale + 1);
    if scale < 0 || precision > i32::from(LogicalType::MAX_DECIMAL_PRECISION) {
        return Err(too_big());
    }
    let data_type = Type::Decimal { precision: precision as u8, scale: scale as u8 };
    Ok(Node::constant(Arc::new(Decimal256Array::from(vec![unscaled])), data_type, at))
}
