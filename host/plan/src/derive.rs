//! Follows each source table through the rules to its targets.

use std::sync::Arc;

use anyhow::Result;
use millrace_expr::Variance;
use millrace_model::{
    Column, Diagnostic, Index, IndexKind, IndexPart, Location, OutputColumn, RouterPlan, Schema,
    SourceTable, TableId, TransformPlan,
};

use crate::expressions::{varying_filter, varying_key};
use crate::route_rule::{Destination, RouteRule};
use crate::transform_rule::{StepRule, TransformRule};
use crate::{Branch, Flow, Pipeline, Route, Router, Startup, Step, Work};

/// Asks the pipeline's components, by their index, what they will do with a table.
pub trait Guests {
    fn sha256(&self, component: usize) -> String;
    fn plan_transform(
        &self,
        component: usize,
        table: &TableId,
        input: &Schema,
    ) -> Result<TransformPlan>;
    fn plan_router(&self, component: usize, table: &TableId, input: &Schema) -> Result<RouterPlan>;
    fn plan_function(
        &self,
        component: usize,
        table: &TableId,
        arguments: &[Column],
    ) -> Result<Column, Diagnostic>;
}

/// The way of one source table to the sink of index `sink`.
pub fn derive(
    pipeline: &Pipeline,
    sink: usize,
    source: SourceTable,
    guests: &dyn Guests,
) -> Result<Flow> {
    let (id, source) = (source.table.id.clone(), Arc::new(source));
    let rule = transform_rule(pipeline, sink, &id)?;
    let soft_deletes = rule.is_some_and(|rule| rule.soft_deletes);
    let mut table_options = rule.map(|rule| rule.table_options.clone()).unwrap_or_default();
    let comment = table_options.extract_if(.., |(key, _)| key == "comment").last();
    let (steps, routes) = Default::default();
    let mut trunk =
        Branch { source: source.clone(), steps, routes, stepped_route: None, soft_deletes };
    add_steps(pipeline, rule.map_or(&[], |rule| &rule.steps), comment, &mut trunk, guests)?;

    let mut branches = vec![trunk];
    let mut routes: Vec<_> = pipeline.route_rules(sink, &id).map(Some).collect();
    if routes.is_empty() {
        routes.push(None);
    }
    for route in routes {
        let Some(route) = route.filter(|route| !route.steps.is_empty()) else {
            add_route(pipeline, sink, route, &mut branches[0], guests)?;
            continue;
        };
        if route.named_target(&id).is_none_or(|target| pipeline.takes(sink, &id, &target)) {
            let stepped_route = Some(route.location);
            let mut branch = Branch { routes: Vec::new(), stepped_route, ..branches[0].clone() };
            add_steps(pipeline, &route.steps, None, &mut branch, guests)?;
            add_route(pipeline, sink, Some(route), &mut branch, guests)?;
            branches.push(branch);
        }
    }
    // A branch without targets would cost time and reject rows, and its columns would not count as hidden.
    if branches.iter().any(|branch| branch.targets().next().is_some()) {
        branches.retain(|branch| branch.targets().next().is_some());
    }
    for branch in &branches {
        if let Some(location) = branch.stepped_route.or(rule.map(|rule| rule.location)) {
            branch.check_derived_columns().map_err(|error| error.at(location))?;
        }
    }
    Ok(Flow { source, branches, table_options, soft_deletes })
}

fn transform_rule<'a>(
    pipeline: &'a Pipeline,
    sink: usize,
    id: &'a TableId,
) -> Result<Option<&'a TransformRule>, Diagnostic> {
    let mut rules = pipeline.transform_rules(sink, id);
    let Some(rule) = rules.next() else { return Ok(None) };
    // Passing over a later rule in silence could leave a table unmasked.
    let Some(shadowed) = rules.find(|other| other.has_component()) else { return Ok(Some(rule)) };
    let line = rule.location.line;
    Err(Diagnostic::new(format!(
        "this rule would never run for {id}, because the rule on line {line} matches it first"
    ))
    .help("narrow one of the patterns, or chain both components in one rule with `steps:`")
    .at(shadowed.location))
}

/// `comment` is the table option.
fn add_steps(
    pipeline: &Pipeline,
    steps: &[StepRule],
    comment: Option<(String, String)>,
    branch: &mut Branch,
    guests: &dyn Guests,
) -> Result<()> {
    if branch.steps.is_empty() && pipeline.conversions != Default::default() {
        let step = pipeline.evaluation(None, branch, false, guests)?;
        branch.steps.push(step);
    }
    let sets_key = |step: &StepRule| matches!(step, StepRule::Expressions(expression) if !pipeline.expressions[*expression].primary_keys.is_empty());
    for (index, step) in steps.iter().enumerate() {
        let step = match *step {
            StepRule::Expressions(expression) => {
                let is_keyed_later = steps[index..].iter().any(sets_key);
                pipeline.evaluation(Some(expression), branch, is_keyed_later, guests)?
            }
            StepRule::Component(component) => {
                component_step(pipeline, component, branch, guests)
                    .map_err(|error| locate(error, pipeline.components[component].location))?
            }
        };
        branch.steps.push(step);
    }
    if branch.steps.is_empty() && (comment.is_some() || branch.keeps_rows()) {
        let step = pipeline.evaluation(None, branch, false, guests)?;
        branch.steps.push(step);
    }
    let keeps_rows = branch.keeps_rows();
    let Some(Step { output, .. }) = branch.steps.last_mut() else { return Ok(()) };
    output.comment = comment.map_or(output.comment.clone(), |(_, text)| text);
    // A row that is kept may hold a value that the source has given to another since.
    output
        .indexes
        .iter_mut()
        .filter(|index| keeps_rows && index.kind == IndexKind::Unique)
        .for_each(|index| index.kind = IndexKind::Plain);
    Ok(())
}

fn add_route(
    pipeline: &Pipeline,
    sink: usize,
    rule: Option<&RouteRule>,
    branch: &mut Branch,
    guests: &dyn Guests,
) -> Result<()> {
    let (router, destinations) = destinations(rule, branch, guests)?;
    let taken = |target| pipeline.takes(sink, branch.id(), &target).then_some(target);
    let route = Route {
        router,
        destinations: destinations.into_iter().map(taken).collect(),
        shard_column: rule.and_then(|rule| rule.shard_column.clone()),
        location: rule.map(|rule| rule.location),
    };
    branch.routes.push(route);
    Ok(())
}

fn component_step(
    pipeline: &Pipeline,
    component: usize,
    branch: &Branch,
    guests: &dyn Guests,
) -> Result<Step> {
    let plan = guests.plan_transform(component, branch.id(), branch.output())?;
    let (output, variance) = (output_schema(branch.output(), &plan, !plan.one_to_one), |input| {
        branch.variance_before(branch.steps.len(), input)
    });
    let read = plan.reads.iter().copied().map(variance).max().unwrap_or_default();
    let variances = Vec::from_iter(plan.columns.iter().map(|column| {
        if let OutputColumn::Passed { input, .. } = column { variance(*input) } else { read }
    }));
    if let Some(&column) = plan.key.iter().find(|&&column| variances[column] != Variance::None) {
        return Err(varying_key(&output.columns[column].name).into());
    }
    let row_variance = if plan.one_to_one { Variance::None } else { read };
    if row_variance == Variance::Run && pipeline.startup != Startup::Snapshot {
        return Err(varying_filter()
            .help("it reads a column that does; compute that in a later step")
            .into());
    }
    Ok(Step { work: Work::Component(component), plan, output, variances, row_variance })
}

fn destinations(
    rule: Option<&RouteRule>,
    branch: &Branch,
    guests: &dyn Guests,
) -> Result<(Option<Router>, Vec<TableId>)> {
    let id = &branch.source.table.id;
    let Some(rule) = rule else { return Ok((None, vec![id.clone()])) };
    match rule.destination {
        Destination::Named(_) => match rule.named_target(id) {
            Some(target) if target.database.is_empty() || target.table.is_empty() => {
                Err(Diagnostic::new(format!("this route gives {id} the name `{target}`"))
                    .help("a group that `sink-table` names has matched nothing")
                    .at(rule.location)
                    .into())
            }
            target => Ok((None, Vec::from_iter(target))),
        },
        Destination::Router(component) => {
            let plan = guests.plan_router(component, id, branch.output());
            let RouterPlan { reads, destinations } = plan.map_err(|e| locate(e, rule.location))?;
            if let Some(column) = reads
                .iter()
                .map(|&position| &branch.output().columns[position])
                .find(|read| branch.varies(&read.name))
            {
                let message = format!(
                    "`{}` differs between runs, so it cannot choose a row's table: a later change would miss the row",
                    column.name
                );
                return Err(Diagnostic::new(message)
                    .help("route by values that come from the row alone")
                    .at(rule.location)
                    .into());
            }
            Ok((Some(Router { component, reads }), destinations))
        }
    }
}

fn locate(error: anyhow::Error, location: Location) -> Diagnostic {
    error.downcast().unwrap_or_else(|error| Diagnostic::new(format!("{error:#}"))).at(location)
}

/// The schema after a transform. Indexes follow their columns; one stays unique only where the
/// transform cannot repeat its values.
pub(crate) fn output_schema(input: &Schema, plan: &TransformPlan, may_repeat: bool) -> Schema {
    let columns = plan.columns.iter().map(|column| match column {
        OutputColumn::Passed { input: index, name } => {
            Column { name: name.clone(), ..input.columns[*index].clone() }
        }
        OutputColumn::Computed(column) => column.clone(),
    });
    let mut output =
        Schema { columns: columns.collect(), key: None, indexes: Vec::new(), ..input.clone() };

    let passed = |part: &IndexPart| {
        let position = input.position(&part.column).filter(|_| !part.expression)?;
        plan.columns.iter().find_map(|column| match column {
            OutputColumn::Passed { input, name } if *input == position => {
                Some(IndexPart { column: name.clone(), ..part.clone() })
            }
            _ => None,
        })
    };
    let follow = |index: &Index| {
        if let Some(parts) = index.parts.iter().map(passed).collect::<Option<Vec<_>>>() {
            let unique = matches!(index.kind, IndexKind::Primary | IndexKind::Unique);
            let kind = if unique && may_repeat { IndexKind::Plain } else { index.kind };
            return Some(Index { kind, parts, ..index.clone() });
        }
        let namesake =
            |part: &IndexPart| Some(IndexPart::whole(&output.column(&part.column)?.name));
        let parts = index.parts.iter().map(|part| passed(part).or_else(|| namesake(part)));
        let ordinary = !matches!(index.kind, IndexKind::Fulltext | IndexKind::Spatial);
        ordinary.then_some(Index {
            kind: IndexKind::Plain,
            parts: parts.collect::<Option<_>>()?,
            ..index.clone()
        })
    };

    let old_parts: Vec<_> = input.key_parts().iter().filter_map(passed).collect();
    let parts = plan.key.iter().map(|&index| {
        let name = &output.columns[index].name;
        old_parts
            .iter()
            .find(|part| part.column == *name)
            .cloned()
            .unwrap_or_else(|| IndexPart::whole(name))
    });
    let key = Index::primary(parts.collect());
    let same_key = input
        .key
        .as_ref()
        .and_then(follow)
        .filter(|old| old.kind != IndexKind::Plain && old.parts == key.parts);
    let indexes = input.indexes.iter().filter_map(follow).collect();
    output.key = (!plan.key.is_empty()).then(|| same_key.unwrap_or(key));
    output.indexes = indexes;
    output
}
