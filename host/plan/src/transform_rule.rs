//! The `transform` rules of a pipeline file.

use std::cell::RefCell;

use millrace_expr::{Filter, Mistake, Projection, Variables};
use millrace_model::{Diagnostic, Location, Setting};

use crate::rules::{COMPONENT_KEYS, ComponentRule, Scope, read_component};
use crate::section::Section;
use crate::written::Written;
use crate::{SinkRule, env};

type Result<T> = std::result::Result<T, Diagnostic>;

const EXPRESSION_KEYS: [&str; 2] = ["projection", "filter"];
const PRIMARY_KEYS: &str = "primary-keys";
const CONVERTER: &str = "converter-after-transform";

pub(crate) struct TransformRule {
    pub(crate) scope: Scope,
    pub(crate) steps: Vec<StepRule>,
    pub(crate) partition_keys: Vec<String>,
    pub(crate) table_options: Vec<(String, String)>,
    pub(crate) soft_deletes: bool,
    pub(crate) location: Location,
}

/// An index into the pipeline's list of that kind.
#[derive(Clone, Copy)]
pub(crate) enum StepRule {
    Component(usize),
    Expressions(usize),
}

pub(crate) struct ExpressionRule {
    pub(crate) projection: Option<(Written, Projection)>,
    pub(crate) filter: Option<(Written, Filter)>,
    pub(crate) primary_keys: Vec<Setting>,
    /// The name and value of each `${ENV}` in the projection and the filter.
    pub(crate) variables: Vec<(String, String)>,
    pub(crate) location: Location,
}

impl TransformRule {
    pub(crate) fn step_keys() -> Vec<&'static str> {
        [&["description", PRIMARY_KEYS][..], &EXPRESSION_KEYS, &COMPONENT_KEYS].concat()
    }

    pub(crate) fn keys() -> Vec<&'static str> {
        let general = [
            "source-table",
            "sinks",
            "steps",
            "partition-keys",
            "table-options",
            "table-options.delimiter",
            CONVERTER,
        ];
        [&Self::step_keys()[..], &general].concat()
    }

    pub(crate) fn read(
        mut rule: Section,
        sinks: &[SinkRule],
        components: &mut Vec<ComponentRule>,
        expressions: &mut Vec<ExpressionRule>,
    ) -> Result<Self> {
        rule.allow(&Self::keys())?;
        let (scope, location) = (Scope::read(&mut rule, sinks)?, rule.location);
        let partition_keys = Vec::from_iter(
            rule.take_list("partition-keys")?.into_iter().flatten().map(|key| key.value),
        );
        let table_options = read_table_options(&mut rule)?;
        let converters = rule.take_list(CONVERTER)?.unwrap_or_default();
        if let Some(other) =
            converters.iter().find(|converter| !converter.value.eq_ignore_ascii_case("SOFT_DELETE"))
        {
            return Err(other
                .invalid("`SOFT_DELETE`")
                .help("a converter of your own can be a `component`"));
        }

        let listed = Section::list("a step", rule.take("steps"), rule.file)?;
        if let Some(location) = rule
            .find(&[&EXPRESSION_KEYS[..], &COMPONENT_KEYS].concat())
            .filter(|_| !listed.is_empty())
        {
            return Err(Diagnostic::new(
                "a rule with `steps` names its components and expressions in the steps",
            )
            .help("move this into one of the steps")
            .at(location));
        }
        let mut steps = read_steps(listed, components, expressions)?;
        steps.extend(read_step(rule, components, expressions)?);
        Ok(TransformRule {
            scope,
            steps,
            partition_keys,
            table_options,
            soft_deletes: !converters.is_empty(),
            location,
        })
    }

    pub(crate) fn has_component(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, StepRule::Component(_)))
    }
}

pub(crate) fn read_steps(
    listed: Vec<Section>,
    components: &mut Vec<ComponentRule>,
    expressions: &mut Vec<ExpressionRule>,
) -> Result<Vec<StepRule>> {
    let mut steps = Vec::new();
    for step in listed {
        step.allow(&TransformRule::step_keys())?;
        let (location, parsed) = (step.location, read_step(step, components, expressions)?);
        if parsed.is_empty() {
            return Err(Diagnostic::new("this step does nothing")
                .help("give it a `component`, a `projection` or a `filter`")
                .at(location));
        }
        steps.extend(parsed);
    }
    Ok(steps)
}

/// `primary-keys` beside a component make a step of their own, after it.
fn read_step(
    mut step: Section,
    components: &mut Vec<ComponentRule>,
    expressions: &mut Vec<ExpressionRule>,
) -> Result<Vec<StepRule>> {
    let has_component = step.find(&COMPONENT_KEYS).is_some();
    if let Some(location) = step.find(&EXPRESSION_KEYS).filter(|_| has_component) {
        return Err(Diagnostic::new(
            "it is not clear whether this comes before the component or after it",
        )
        .help("list both in `steps`, in their order")
        .at(location));
    }
    let variables = RefCell::new(Vec::new());
    let expand = |text: &str| env::expand_noting(text, &mut variables.borrow_mut());
    let rule = ExpressionRule {
        projection: parse(&mut step, "projection", Projection::parse, &expand)?,
        filter: parse(&mut step, "filter", Filter::parse, &expand)?,
        variables: variables.take(),
        primary_keys: step.take_list(PRIMARY_KEYS)?.unwrap_or_default(),
        location: step.location,
    };
    let mut steps = Vec::from_iter(
        has_component
            .then(|| read_component(step, components).map(StepRule::Component))
            .transpose()?,
    );
    if rule.projection.is_some() || rule.filter.is_some() || !rule.primary_keys.is_empty() {
        steps.push(StepRule::Expressions(expressions.len()));
        expressions.push(rule);
    }
    Ok(steps)
}

fn parse<T>(
    step: &mut Section,
    key: &str,
    parse: fn(&str, Variables) -> std::result::Result<T, Mistake>,
    variables: Variables,
) -> Result<Option<(Written, T)>> {
    let Some(written) = step.take_written(key)? else { return Ok(None) };
    step.file.count_expression(&written)?;
    let parsed = parse(&written.text, variables)
        .map_err(|Mistake { at, error }| written.point(&step.file.text, at, error))?;
    Ok(Some((written, parsed)))
}

fn read_table_options(rule: &mut Section) -> Result<Vec<(String, String)>> {
    let delimiter = rule.take_text("table-options.delimiter")?;
    let Some(options) = rule.take_text("table-options")? else {
        return delimiter
            .map_or(Ok(Vec::new()), |idle| Err(idle.invalid("given with `table-options`")));
    };
    let pair = |text: &str| {
        let (key, value) =
            text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or_else(|| {
                options
                    .invalid("of the form `key=value,key=value`")
                    .help("for a value with commas, set `table-options.delimiter`")
            })?;
        Ok((key.trim().into(), value.trim().into()))
    };
    options
        .value
        .split(delimiter.as_ref().map_or(",", |setting| &setting.value))
        .filter(|text| !text.trim().is_empty())
        .map(pair)
        .collect()
}
