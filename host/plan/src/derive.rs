//! Follows each source table through the rules to its targets.

use anyhow::Result;
use millrace_model::{
    Diagnostic, Index, IndexKind, IndexPart, Location, OutputColumn, RouterPlan, Schema,
    SourceTable, TableId, TransformPlan,
};

use crate::rules::{Destination, RouteRule};
use crate::{Flow, Pipeline, Route, Router, Step};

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
}

/// The way of one source table to the sink of index `sink`.
pub fn derive(
    pipeline: &Pipeline,
    sink: usize,
    source: SourceTable,
    guests: &dyn Guests,
) -> Result<Flow> {
    let id = source.table.id.clone();
    let mut flow =
        Flow { source, steps: Vec::new(), routes: Vec::new(), partition_keys: Vec::new() };
    add_steps(pipeline, sink, &mut flow, guests)?;
    let mut rules: Vec<_> = pipeline.route_rules(sink, &id).map(Some).collect();
    if rules.is_empty() {
        rules.push(None);
    }
    for rule in rules {
        let (router, destinations) = destinations(rule, &flow, guests)?;
        let taken = destinations
            .into_iter()
            .map(|target| pipeline.takes(sink, &id, &target).then_some(target));
        flow.routes.push(Route {
            router,
            destinations: taken.collect(),
            shard_column: rule.and_then(|rule| rule.shard_column.clone()),
            location: rule.map(|rule| rule.location),
        });
    }
    Ok(flow)
}

fn add_steps(pipeline: &Pipeline, sink: usize, flow: &mut Flow, guests: &dyn Guests) -> Result<()> {
    let id = flow.source.table.id.clone();
    let mut rules = pipeline.transform_rules(sink, &id);
    let Some(rule) = rules.next() else { return Ok(()) };
    // Passing over a later rule in silence could leave a table unmasked.
    if let Some(shadowed) = rules.next() {
        let line = rule.location.line;
        return Err(Diagnostic::new(format!(
            "this rule would never run for {id}, because the rule on line {line} matches it first"
        ))
        .help("narrow one of the patterns, or chain both components in one rule with `steps:`")
        .at(shadowed.location)
        .into());
    }
    flow.partition_keys.clone_from(&rule.partition_keys);
    for &component in &rule.steps {
        let location = pipeline.components[component].location;
        let plan = guests
            .plan_transform(component, &id, flow.output())
            .map_err(|e| locate(e, location))?;
        let output = output_schema(flow.output(), &plan);
        flow.steps.push(Step { component, plan, output });
    }
    Ok(())
}

fn destinations(
    rule: Option<&RouteRule>,
    flow: &Flow,
    guests: &dyn Guests,
) -> Result<(Option<Router>, Vec<TableId>)> {
    let id = &flow.source.table.id;
    let Some(rule) = rule else { return Ok((None, vec![id.clone()])) };
    match rule.destination {
        Destination::Named { .. } => Ok((None, Vec::from_iter(rule.named_target(id)))),
        Destination::Router(component) => {
            let plan = guests.plan_router(component, id, flow.output());
            let RouterPlan { reads, destinations } = plan.map_err(|e| locate(e, rule.location))?;
            Ok((Some(Router { component, reads }), destinations))
        }
    }
}

fn locate(error: anyhow::Error, location: Location) -> Diagnostic {
    error.downcast().unwrap_or_else(|error| Diagnostic::new(format!("{error:#}"))).at(location)
}

/// The schema after a transform. Indexes follow their columns; one stays unique only where the
/// transform cannot repeat its values.
fn output_schema(input: &Schema, plan: &TransformPlan) -> Schema {
    let columns = plan.columns.iter().map(|column| match column {
        OutputColumn::Passed { input: index, name } => {
            millrace_model::Column { name: name.clone(), ..input.columns[*index].clone() }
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
            let kind = if unique && !plan.one_to_one { IndexKind::Plain } else { index.kind };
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
