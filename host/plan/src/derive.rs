//! Follows each source table through the rules to its targets.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{
    Diagnostic, Index, IndexKind, IndexPart, Location, OutputColumn, RouterPlan, Schema,
    SourceTable, TableId, TransformPlan,
};

use crate::merge::{Feed, merge};
use crate::rules::{Destination, RouteRule};
use crate::{ComponentUse, Flow, Outlet, Pipeline, Plan, Route, Router, Step};

/// Asks the pipeline's components, by their index, what they will do with a table.
pub trait Guests {
    fn sha256(&self, component: usize) -> String;
    fn plan_transform(
        &mut self,
        component: usize,
        table: &TableId,
        input: &Schema,
    ) -> Result<TransformPlan>;
    fn plan_router(
        &mut self,
        component: usize,
        table: &TableId,
        input: &Schema,
    ) -> Result<RouterPlan>;
}

/// The tables of the source that the pipeline copies, in order.
pub fn select_tables(
    pipeline: &Pipeline,
    all: &[TableId],
    warnings: &mut Vec<String>,
) -> Result<Vec<TableId>, Diagnostic> {
    pipeline.tables.require_matches(all, "of the source")?;
    let mut selected: Vec<_> =
        all.iter().filter(|id| pipeline.tables.matches(id)).cloned().collect();
    // Only a warning, since people exclude tables that come and go.
    if let Some(pattern) = pipeline.excluded.first_unmatched(&selected) {
        warnings.push(format!("`tables.exclude` has `{}`, which excludes no table", pattern.text));
    }
    selected.retain(|id| !pipeline.excluded.matches(id));
    selected.sort();
    if selected.is_empty() {
        return Err(Diagnostic::new("`tables.exclude` leaves no table to copy")
            .at(pipeline.source.location()));
    }
    let transforms = pipeline.transforms.iter().map(|rule| &rule.tables);
    for patterns in transforms.chain(pipeline.routes.iter().map(|rule| &rule.tables)) {
        patterns.require_matches(&selected, "that `tables` selects")?;
    }
    Ok(selected)
}

/// The plan for `sources`, as yet without its sinks.
pub fn derive(
    pipeline: &Pipeline,
    sources: Vec<SourceTable>,
    guests: &mut dyn Guests,
) -> Result<Plan> {
    let mut flows = Vec::new();
    let mut feeds: BTreeMap<TableId, Vec<Feed>> = BTreeMap::new();
    for source in sources {
        let mut flow = Flow { source, steps: Vec::new(), routes: Vec::new() };
        add_steps(pipeline, &mut flow, guests)?;
        let id = &flow.source.table.id;
        let rules: Vec<_> = pipeline.routes.iter().filter(|rule| rule.tables.matches(id)).collect();
        let rules =
            if rules.is_empty() { vec![None] } else { rules.into_iter().map(Some).collect() };
        for rule in rules {
            let (router, destinations) = destinations(rule, &flow, guests)?;
            let outlets = vec![Outlet::default(); destinations.len()];
            for (outlet, destination) in destinations.into_iter().enumerate() {
                let feed = Feed { flow: flows.len(), route: flow.routes.len(), outlet, rule };
                feeds.entry(destination).or_default().push(feed);
            }
            flow.routes.push(Route { router, outlets });
        }
        flows.push(flow);
    }

    let (mut targets, mut warnings) = (Vec::new(), Vec::new());
    for (id, feeds) in feeds {
        let target = merge(id, &feeds, &flows, &mut warnings)?;
        for feed in &feeds {
            let columns = feed.columns(&flows[feed.flow], &target.table.schema);
            flows[feed.flow].routes[feed.route].outlets[feed.outlet] =
                Outlet { target: targets.len(), columns };
        }
        targets.push(target);
    }
    let components = pipeline.components.iter().enumerate().map(|(index, rule)| ComponentUse {
        name: rule.name.clone(),
        sha256: guests.sha256(index),
        config: rule.config.clone(),
        limits: rule.limits,
    });
    Ok(Plan { components: components.collect(), flows, targets, sinks: Vec::new(), warnings })
}

fn add_steps(pipeline: &Pipeline, flow: &mut Flow, guests: &mut dyn Guests) -> Result<()> {
    let id = flow.source.table.id.clone();
    let mut rules = pipeline.transforms.iter().filter(|rule| rule.tables.matches(&id));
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
    guests: &mut dyn Guests,
) -> Result<(Option<Router>, Vec<TableId>)> {
    let id = &flow.source.table.id;
    let Some(rule) = rule else { return Ok((None, vec![id.clone()])) };
    match rule.destination {
        Destination::Named { ref table, ref symbol } => {
            let fill = |name: &String| {
                symbol.as_ref().map_or(name.clone(), |s| name.replace(s, &id.table))
            };
            Ok((None, vec![TableId::new(fill(&table.database), fill(&table.table))]))
        }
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
