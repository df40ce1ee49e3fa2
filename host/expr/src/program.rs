//! A projection and a filter, checked against one table.

use std::collections::BTreeSet;

use millrace_model::{Column, Diagnostic};
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::mistake::Result;
use crate::node::{Kind, Node};
use crate::syntax::{Form, Item, Syntax};
use crate::{Filter, Projection, Spot, Type, Zone};

/// What a pipeline sets for all its expressions.
#[derive(Clone)]
pub struct Settings {
    pub zone: Zone,
    /// The most digits of a computed decimal.
    pub decimal_digits: u8,
    /// Give NULL or lose precision where Flink CDC does, rather than refuse the row.
    pub is_lossy: bool,
    pub text_operators: TextOperators,
    /// Those of [`Settings::SOURCE_METADATA`] that expressions may name.
    pub metadata: Vec<String>,
    /// The database, under `table-id.include-database`; otherwise empty.
    pub namespace: String,
}

impl Settings {
    pub const SOURCE_METADATA: [&str; 3] = ["op_ts", "table_name", "database_name"];
}

/// Whose rules `LIKE`, `||` and `CONCAT` follow.
#[derive(Clone, Copy, PartialEq)]
pub enum TextOperators {
    /// `%` is a wildcard, and joining NULL gives NULL.
    Sql,
    /// A pattern is a regular expression, and NULL is joined as the word `null`.
    FlinkCdc,
}

/// What else than the row a value depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variance {
    #[default]
    None,
    /// The change that has brought the row.
    Event,
    /// The clock, or chance.
    Run,
}

#[derive(Clone)]
pub struct Field {
    pub name: String,
    pub data_type: Type,
    pub nullable: bool,
    pub variance: Variance,
}

/// The user-defined functions.
pub trait Functions {
    /// In the order of their indices.
    fn names(&self) -> Vec<String>;
    fn result(&self, function: usize, arguments: &[Column]) -> Result<Column, Diagnostic>;
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    /// Namespace, schema and table, as Flink CDC has them.
    pub table: [&'a str; 3],
    pub fields: &'a [Field],
    pub settings: &'a Settings,
    pub functions: &'a dyn Functions,
}

/// One place where a user-defined function is called.
pub struct UserCall {
    pub function: usize,
    pub arguments: Vec<Column>,
    pub result: Column,
}

pub struct Output {
    pub field: Field,
    pub at: Option<Spot>,
    /// The input that it is, untouched.
    pub passes: Option<usize>,
    /// It comes from `*`, and not from an item of its own.
    pub is_implicit: bool,
    /// The most characters, where its expression tells.
    pub length: Option<u32>,
    /// No value can be longer than `length`. A cast only says how long the user expects them to be.
    pub is_bounded: bool,
    pub(crate) node: Option<Node>,
}

pub struct Program {
    pub outputs: Vec<Output>,
    pub calls: Vec<UserCall>,
    /// Some row could give another result under the other [`TextOperators`].
    pub depends_on_text_operators: bool,
    pub(crate) filter: Option<Node>,
    pub(crate) is_lossy: bool,
}

impl Program {
    /// Without a projection, every input is passed.
    pub fn compile(
        projection: Option<&Projection>,
        filter: Option<&Filter>,
        scope: Scope,
    ) -> Result<Program> {
        let (mut binder, mut outputs) = (Binder::new(scope), Vec::<Output>::new());
        let all = |at| {
            (0..scope.fields.len())
                .map(move |input| Output::passed(scope.fields[input].clone(), input, at))
        };
        let Some(Projection(items)) = projection else {
            return binder.finish(all(None).collect(), filter);
        };
        for item in items {
            let new = match item {
                Item::All(at, excepted) => {
                    let input = |column: &Syntax| {
                        binder
                            .output(column, None)?
                            .passes
                            .ok_or_else(|| column.at.mistake("expected one of the table's columns"))
                    };
                    let excepted = excepted.iter().map(input).collect::<Result<Vec<_>>>()?;
                    all(Some(*at))
                        .filter(|output| {
                            !output.passes.is_some_and(|input| excepted.contains(&input))
                        })
                        .collect()
                }
                Item::One { value, alias } => vec![binder.output(value, alias.as_ref())?],
            };
            for output in new {
                // A later column takes the place of its namesake.
                match outputs
                    .iter_mut()
                    .find(|earlier| is_same_name(&earlier.field.name, &output.field.name))
                {
                    Some(namesake) => {
                        let is_named = !namesake.is_implicit && namesake.passes == output.passes;
                        *namesake =
                            Output { is_implicit: output.is_implicit && !is_named, ..output }
                    }
                    None => outputs.push(output),
                }
            }
        }
        binder.finish(outputs, filter)
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.outputs.iter().flat_map(|output| &output.node).chain(&self.filter)
    }

    /// The inputs that are evaluated, in order.
    pub fn reads(&self) -> Vec<usize> {
        self.inputs_of(self.nodes())
    }

    /// Those that decide one output.
    pub fn reads_of(&self, output: usize) -> Vec<usize> {
        self.inputs_of(self.outputs[output].node.iter())
    }

    /// Those that decide the filter.
    pub fn filter_reads(&self) -> Vec<usize> {
        self.inputs_of(self.filter.iter())
    }

    fn inputs_of<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Vec<usize> {
        let mut inputs = BTreeSet::new();
        nodes.for_each(|node| {
            node.visit(&mut |kind| match kind {
                Kind::Input(input) => _ = inputs.insert(*input),
                Kind::Output(output) => inputs.extend(self.reads_of(*output)),
                _ => {}
            })
        });
        inputs.into_iter().collect()
    }

    /// Whether it needs [`crate::Events`].
    pub fn reads_events(&self) -> bool {
        let mut found = false;
        self.nodes().for_each(|node| {
            node.visit(&mut |kind| found |= matches!(kind, Kind::EventType | Kind::EventTime))
        });
        found
    }

    /// That of the filter, with the place of the part that has it.
    pub fn filter_variance(&self) -> Option<(Variance, Spot)> {
        let mut node = self.filter.as_ref()?;
        while let Some(inner) =
            node.arguments.iter().find(|argument| argument.variance == node.variance)
        {
            node = inner;
        }
        Some((node.variance, node.at))
    }
}

impl Output {
    fn passed(field: Field, input: usize, at: Option<Spot>) -> Self {
        Output {
            field,
            at,
            passes: Some(input),
            is_implicit: true,
            length: None,
            is_bounded: false,
            node: None,
        }
    }

    /// Whether it is `__data_event_type__` itself.
    pub fn is_event_type(&self) -> bool {
        self.node.as_ref().is_some_and(|node| matches!(node.kind, Kind::EventType))
    }
}

/// As MySQL compares the names of columns.
pub(crate) fn is_same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || !a.is_ascii() && a.to_lowercase() == b.to_lowercase()
}

/// The longest name of a database or table.
const NAME_LENGTH: u32 = 64;
/// The hexadecimal digits of `KEYED_HASH`.
const HASH_LENGTH: u32 = 32;

impl Binder<'_> {
    fn output(&mut self, value: &Syntax, alias: Option<&(String, Spot)>) -> Result<Output> {
        let (node, at) = (self.bind(value)?, Some(value.at));
        let name = match (alias, &node.kind, &value.form) {
            (Some((name, at)), ..) if name.is_empty() || name.contains('\0') => {
                return Err(at.mistake("this cannot be a column's name"));
            }
            (Some((name, at)), ..) if self.is_metadata(name) => {
                return Err(at
                    .mistake(format!("`{name}` is the name of a metadata column"))
                    .help("choose another name"));
            }
            (Some((name, _)), ..) => name.clone(),
            (None, Kind::Input(input), Form::Name { .. }) => self.scope.fields[*input].name.clone(),
            (None, _, Form::Name { name, .. }) => name.clone(),
            _ => {
                return Err(value
                    .at
                    .mistake("a computed column needs a name")
                    .help("add `AS name` after it"));
            }
        };
        let is_bounded = matches!(&value.form, Form::Call(function, _) if function == "KEYED_HASH");
        let length = match &value.form {
            _ if is_bounded => Some(HASH_LENGTH),
            Form::Name { .. } => match node.kind {
                Kind::Input(input) => {
                    let field = Field { name, ..self.scope.fields[input].clone() };
                    return Ok(Output { is_implicit: false, ..Output::passed(field, input, at) });
                }
                _ => Some(NAME_LENGTH),
            },
            Form::Call(function, arguments) if function == "CAST" => {
                match arguments.get(2).map(|argument| &argument.form) {
                    Some(Form::Number(digits)) => digits.parse().ok(),
                    _ => None,
                }
            }
            _ => None,
        };
        if node.data_type == Type::Null {
            return Err(value
                .at
                .mistake("this NULL has no type")
                .help("write it as `CAST(NULL AS INT)`, or with another type"));
        }
        // Flink CDC declares only these as never NULL.
        let may_be_required = match &value.form {
            Form::Name { name, .. } => self.is_metadata(name),
            Form::Call(function, _) => function == "IFNULL",
            _ => false,
        };
        let nullable = !(may_be_required && node.is_required);
        let node = self.call_site("the result", value.at, vec![node]).fitted()?;
        let field =
            Field { name, data_type: node.data_type.clone(), nullable, variance: node.variance };
        Ok(Output {
            field,
            at,
            passes: None,
            is_implicit: false,
            length,
            is_bounded,
            node: Some(node),
        })
    }

    fn finish(mut self, outputs: Vec<Output>, filter: Option<&Filter>) -> Result<Program> {
        self.outputs = outputs;
        let filter =
            filter.map(|Filter(syntax)| self.condition("the filter", syntax)).transpose()?;
        Ok(Program {
            outputs: self.outputs,
            calls: self.calls,
            depends_on_text_operators: self.depends_on_text_operators,
            filter,
            is_lossy: self.scope.settings.is_lossy,
        })
    }
}
