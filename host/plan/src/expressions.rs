//! Plans a projection, a filter and `primary-keys` for one table.

use millrace_expr::{
    Field, Functions, Mistake, Output, Part, Program, Projection, Scope, Spot, Type, Variance,
};
use millrace_model::{
    Column, Diagnostic, Encoding, LogicalType, OutputColumn, Schema, Size, TableId, TransformPlan,
    nearest,
};

use crate::derive::output_schema;
use crate::transform_rule::ExpressionRule;
use crate::{Branch, Evaluation, Guests, Pipeline, Startup, Step, Work};

/// The length of computed text in a key. MySQL can index three such columns together.
const KEY_LENGTH: u32 = 255;

struct UserFunctions<'a> {
    pipeline: &'a Pipeline,
    table: &'a TableId,
    guests: &'a dyn Guests,
}

impl Functions for UserFunctions<'_> {
    fn names(&self) -> Vec<String> {
        self.pipeline.functions.iter().map(|(name, _)| name.clone()).collect()
    }

    fn result(&self, function: usize, arguments: &[Column]) -> Result<Column, Diagnostic> {
        self.guests.plan_function(self.pipeline.function_component(function), self.table, arguments)
    }
}

impl Pipeline {
    /// `rule` as in [`Evaluation`], for step `index` of a branch.
    pub fn compile(
        &self,
        rule: Option<usize>,
        (branch, index): (&Branch, usize),
        guests: &dyn Guests,
    ) -> Result<Program, Diagnostic> {
        let (table, fields) = (branch.id(), fields(branch, index));
        let functions = &UserFunctions { pipeline: self, table, guests };
        let scope = Scope {
            table: [&self.settings.namespace, &table.database, &table.table],
            fields: &fields,
            settings: &self.settings,
            functions,
        };
        let program = match rule.map(|rule| &self.expressions[rule]) {
            Some(written) => Program::compile(
                written.projection.as_ref().map(|parsed| &parsed.1),
                written.filter.as_ref().map(|parsed| &parsed.1),
                scope,
            ),
            None => Projection::parse(&self.conversions_of(branch.input_of(index)), &|text| {
                Ok(text.into())
            })
            .and_then(|projection| Program::compile(Some(&projection), None, scope)),
        };
        program.map_err(|Mistake { at, error }| self.point(rule, at, error))
    }

    /// Puts an error at its place in an expression.
    pub fn point(&self, rule: Option<usize>, spot: Spot, error: Diagnostic) -> Diagnostic {
        let written =
            rule.map(|rule| &self.expressions[rule]).and_then(|expressions| match spot.part {
                Part::Projection => expressions.projection.as_ref().map(|parsed| &parsed.0),
                Part::Filter => expressions.filter.as_ref().map(|parsed| &parsed.0),
            });
        match written {
            Some(written) => written.point(&self.text, spot, error),
            None => error,
        }
    }

    /// The index into [`Pipeline::components`] of a user-defined function.
    pub fn function_component(&self, function: usize) -> usize {
        self.functions[function].1
    }

    /// The same for all of them, called or not.
    pub fn function_components(&self) -> impl Iterator<Item = usize> {
        self.functions.iter().map(|(_, component)| *component)
    }

    fn conversions_of(&self, input: &Schema) -> String {
        let converted = input.columns.iter().filter_map(|column| {
            let name = format!("`{}`", column.name.replace('`', "``"));
            match column.declared.as_deref() {
                Some("TINYINT(1)") if self.conversions.booleans => {
                    Some(format!(", CAST({name} AS BOOLEAN) AS {name}"))
                }
                _ if column.data_type == LogicalType::Json && self.conversions.compact_json => {
                    Some(format!(", COMPACT_JSON({name}) AS {name}"))
                }
                _ => None,
            }
        });
        format!("*{}", String::from_iter(converted))
    }

    /// The branch's next step. With `is_keyed_later`, it may leave the key out.
    pub(crate) fn evaluation(
        &self,
        rule: Option<usize>,
        branch: &Branch,
        is_keyed_later: bool,
        guests: &dyn Guests,
    ) -> Result<Step, Diagnostic> {
        let program = self.compile(rule, (branch, branch.steps.len()), guests)?;
        let (input, expressions) = (branch.output(), rule.map(|rule| &self.expressions[rule]));
        if let Some(written) = expressions.filter(|_| program.outputs.is_empty()) {
            return Err(Diagnostic::new(format!(
                "the projection leaves {} no column",
                branch.id()
            ))
            .at(written.location));
        }
        let key = key(expressions, branch, &program.outputs, is_keyed_later)?;
        self.check_variance(rule, &program, &key)?;
        let columns = program.outputs.iter().enumerate().map(|(index, output)| {
            match (output.passes, input.column(&output.field.name)) {
                (Some(input), _) => OutputColumn::Passed { input, name: output.field.name.clone() },
                (None, Some(converted)) if rule.is_none() => OutputColumn::Computed(Column {
                    data_type: output.field.data_type.stored(),
                    declared: None,
                    native: None,
                    derived_from: Vec::new(),
                    ..converted.clone()
                }),
                (None, namesake) => {
                    OutputColumn::Computed(computed(output, namesake, key.contains(&index)))
                }
            }
        });
        let filter = expressions.and_then(|written| written.filter.as_ref());
        let plan = TransformPlan {
            reads: program.reads(),
            columns: columns.collect(),
            key: key.clone(),
            one_to_one: filter.is_none(),
        };
        let mut output = output_schema(input, &plan, false);
        key.iter().for_each(|&column| output.columns[column].nullable = false);
        if rule.is_none() && self.conversions.no_comments {
            output.comment.clear();
            output.columns.iter_mut().for_each(|column| column.comment.clear());
        }
        let origin = |column| {
            branch
                .source_column(column)
                .map(|source| (source, input.columns[column].data_type.clone()))
        };
        let mut functions =
            Vec::from_iter(program.calls.iter().map(|call| self.function_component(call.function)));
        functions.sort_unstable();
        functions.dedup();
        let evaluation = Evaluation {
            rule,
            functions,
            reads_events: program.reads_events(),
            column_reads: (0..program.outputs.len())
                .map(|output| program.reads_of(output))
                .collect(),
            filter_reads: program.filter_reads(),
            event_column: program.outputs.iter().position(Output::is_event_type),
            named_inputs: (program.outputs.iter().filter(|output| !output.is_implicit))
                .filter_map(|output| output.passes)
                .collect(),
            depends_on_text_operators: program.depends_on_text_operators,
            condition: filter.and_then(|(_, filter)| {
                filter.condition(&program, &fields(branch, branch.steps.len()), &origin)
            }),
        };
        Ok(Step {
            work: Work::Expressions(evaluation),
            plan,
            output,
            variances: program.outputs.iter().map(|output| output.field.variance).collect(),
            row_variance: program
                .filter_variance()
                .map_or(Variance::None, |(variance, _)| variance),
        })
    }

    fn check_variance(
        &self,
        rule: Option<usize>,
        program: &Program,
        key: &[usize],
    ) -> Result<(), Diagnostic> {
        if let Some(output) = key
            .iter()
            .map(|&column| &program.outputs[column])
            .find(|output| output.field.variance != Variance::None)
        {
            let error = varying_key(&output.field.name)
                .at(rule.map(|rule| self.expressions[rule].location).unwrap_or_default());
            return Err(output
                .at
                .into_iter()
                .fold(error, |error, spot| self.point(rule, spot, error)));
        }
        match program.filter_variance() {
            Some((Variance::Run, spot)) if self.startup != Startup::Snapshot => {
                Err(self.point(rule, spot, varying_filter()))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn varying_key(name: &str) -> Diagnostic {
    Diagnostic::new(format!("`{name}` differs between runs, so it cannot be part of a key: a later change would miss its row")).help("make the key of values that come from the row alone")
}

pub(crate) fn varying_filter() -> Diagnostic {
    Diagnostic::new("this differs between runs, so it cannot choose rows in a job that reads the binlog: a delete could miss its row")
        .help("compare with a fixed value, or set `scan.startup.mode: snapshot`")
}

fn fields(branch: &Branch, index: usize) -> Vec<Field> {
    let columns = branch.input_of(index).columns.iter().enumerate();
    let field = |(column, definition): (usize, &Column)| Field {
        name: definition.name.clone(),
        data_type: Type::of(&definition.data_type),
        nullable: definition.nullable,
        variance: branch.variance_before(index, column),
    };
    columns.map(field).collect()
}

/// Without `primary-keys`, each part of the old key goes on in its namesake, or else in a column that passes it.
fn key(
    rule: Option<&ExpressionRule>,
    branch: &Branch,
    outputs: &[Output],
    is_keyed_later: bool,
) -> Result<Vec<usize>, Diagnostic> {
    let named = |name: &str| {
        outputs.iter().position(|output| output.field.name.to_lowercase() == name.to_lowercase())
    };
    let mut key = Vec::new();
    for setting in rule.into_iter().flat_map(|written| &written.primary_keys) {
        let name = setting.value.trim_matches('`');
        let column = named(name).ok_or_else(|| {
            let nearest =
                nearest(name, outputs.iter().map(|output| output.field.name.as_str()), 1).concat();
            Diagnostic::new(format!(
                "`primary-keys` names `{name}`, which {} does not have after its projection",
                branch.id()
            ))
            .help(format!("the nearest is `{nearest}`"))
            .at(setting.location)
        })?;
        if key.contains(&column) || outputs[column].field.data_type.stored() == LogicalType::Json {
            return Err(setting.invalid("a list of different columns, none of them nested"));
        }
        key.push(column);
    }
    if !key.is_empty() {
        return Ok(key);
    }
    for input in branch.output().key_columns() {
        let name = &branch.output().columns[input].name;
        match named(name).or_else(|| outputs.iter().position(|output| output.passes == Some(input)))
        {
            Some(column) if !key.contains(&column) => key.push(column),
            _ if is_keyed_later => return Ok(Vec::new()),
            _ => {
                let error = Diagnostic::new(format!(
                    "the projection leaves out `{name}`, which is in the key of {}",
                    branch.id()
                ))
                .help("add it, or name another key with `primary-keys`");
                return Err(error.at(rule
                    .map(|written| {
                        written
                            .projection
                            .as_ref()
                            .map_or(written.location, |projection| projection.0.location)
                    })
                    .unwrap_or_default()));
            }
        }
    }
    Ok(key)
}

fn computed(output: &Output, namesake: Option<&Column>, is_key: bool) -> Column {
    let inherited = namesake.and_then(|original| match original.data_type {
        LogicalType::Text { size: Size::Varying(length), .. }
        | LogicalType::Binary { size: Size::Varying(length) } => {
            Some(length.clamp(KEY_LENGTH, 768))
        }
        _ => None,
    });
    let size = Size::Varying(output.length.or(inherited).unwrap_or(KEY_LENGTH));
    let data_type = match &output.field.data_type {
        Type::Text if is_key || output.is_bounded => {
            LogicalType::Text { size, encoding: Encoding::utf8() }
        }
        Type::Bytes(_) if is_key => LogicalType::Binary { size },
        other => other.stored(),
    };
    Column::new(&output.field.name, data_type, output.field.nullable && !is_key)
}
