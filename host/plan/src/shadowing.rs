//! Finds transform rules that can never apply, since a table takes only the first rule that matches.

use std::collections::BTreeSet;

use millrace_model::{Diagnostic, TableId};

use crate::Pipeline;
use crate::transform_rule::TransformRule;

/// A rule that has applied once is added to `proven`, and may then outlive its tables.
pub(crate) fn check_shadowed_rules(
    pipeline: &Pipeline,
    selected: &[TableId],
    proven: &mut BTreeSet<String>,
    warnings: &mut Vec<String>,
) -> Result<(), Diagnostic> {
    // Planning a table refuses a component that an earlier rule keeps from it.
    for rule in pipeline.transforms.iter().skip(1).filter(|rule| !rule.has_component()) {
        let is_first = |(_, first): &(_, &TransformRule)| first.location == rule.location;
        let matched = Vec::from_iter(first_rules(pipeline, rule, selected));
        let proof = proof_of(pipeline, rule);
        if matched.iter().any(is_first) {
            proven.insert(proof);
            continue;
        }
        let Some((id, earlier)) = matched.first() else { continue };
        let (line, earlier) = (rule.location.line, earlier.location.line);
        let reason = format!(
            "the rule on line {earlier} takes {id} first, and earlier rules take all its other tables"
        );
        let possible = possible_tables(rule, matched.iter().map(|(id, _)| *id));
        if !proven.contains(&proof)
            && !first_rules(pipeline, rule, &possible).any(|pair| is_first(&pair))
        {
            return Err(Diagnostic::new(format!("this rule can never apply: {reason}"))
                .help("put it before that rule, or join both in one rule with `steps:`")
                .at(rule.location));
        }
        warnings.push(format!("the rule on line {line} applies to no table now: {reason}"));
    }
    Ok(())
}

/// Each of `tables` that `rule` matches on its way to some sink, with the rule that it gets there.
fn first_rules<'a>(
    pipeline: &'a Pipeline,
    rule: &'a TransformRule,
    tables: &'a [TableId],
) -> impl Iterator<Item = (&'a TableId, &'a TransformRule)> {
    let ways = tables.iter().flat_map(|id| (0..pipeline.sinks.len()).map(move |sink| (sink, id)));
    ways.filter(|(sink, id)| rule.scope.covers(*sink, id) && pipeline.feeds(*sink, id))
        .filter_map(|(sink, id)| Some((id, pipeline.transform_rules(sink, id).next()?)))
}

/// Has the earlier rules' patterns too, so that a new rule in front is checked anew.
fn proof_of(pipeline: &Pipeline, rule: &TransformRule) -> String {
    let earlier = pipeline.transforms.iter().take_while(|other| other.location != rule.location);
    let patterns = earlier.chain([rule]).flat_map(|rule| rule.scope.tables.iter());
    let text = Vec::from_iter(patterns.map(|pattern| pattern.text.as_str())).join(",");
    format!("rule {:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
}

/// Names that tables might get later: those near the `present` ones, and the words of the patterns.
fn possible_tables<'a>(
    rule: &TransformRule,
    present: impl Iterator<Item = &'a TableId>,
) -> Vec<TableId> {
    const MOST_TRIED: usize = 20;
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    let words = rule.scope.tables.iter().flat_map(|pattern| pattern.text.split(is_separator));
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()).take(MOST_TRIED));
    let near = |name: &str| {
        let stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
        let last = name.char_indices().last().map_or(0, |(index, _)| index);
        let mut names = vec![format!("x{name}"), "x".into()];
        for start in [name, stem, &name[..last]].into_iter().chain(words.iter().copied()) {
            names.extend(["", "x", "0", "7", "99"].map(|end| format!("{start}{end}")));
        }
        names
    };
    let variants = present.take(MOST_TRIED).flat_map(|id| {
        let tables = near(&id.table).into_iter().map(|table| TableId::new(&id.database, table));
        tables
            .chain(near(&id.database).into_iter().map(|database| TableId::new(database, &id.table)))
    });
    variants.filter(|id| !id.database.is_empty() && !id.table.is_empty()).collect()
}
