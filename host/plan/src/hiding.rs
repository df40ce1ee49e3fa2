//! Keeps the values of a hidden column from arriving by another way: through a column that the
//! source computes from it, or through a copy of its table.
//!
//! A column is hidden if its rule drops it or puts something else in its place, as a mask does.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use millrace_model::{Column, Diagnostic, OutputColumn, Schema, Table, TableId};

use crate::{Branch, Flow};

/// What a branch does with the values of one source column.
#[derive(Clone, Copy, PartialEq)]
enum Exposure {
    Hidden,
    /// They arrive, and a projection names the column.
    Named,
    /// They arrive, although no rule mentions the column.
    Implicit,
}

impl Branch {
    /// The source columns whose values do not arrive as they are.
    pub fn hidden_columns(&self) -> Vec<&Column> {
        self.columns_with(Exposure::Hidden)
    }

    fn columns_with(&self, wanted: Exposure) -> Vec<&Column> {
        let columns = &self.source.table.schema.columns;
        // For each column of a step's output, the source column that it is, and whether it was named.
        let mut origins = Vec::from_iter((0..columns.len()).map(|column| Some((column, false))));
        for step in &self.steps {
            // The source's options convert types, and hide nothing.
            if step.evaluation().is_some_and(|evaluation| evaluation.rule.is_none()) {
                continue;
            }
            let named = step.evaluation().map_or(&[][..], |evaluation| &evaluation.named_inputs);
            let passed = step.plan.columns.iter().map(|output| match output {
                OutputColumn::Passed { input, .. } => origins[*input]
                    .map(|(column, was_named)| (column, was_named || named.contains(input))),
                OutputColumn::Computed(_) => None,
            });
            origins = passed.collect();
        }
        let mut exposures = vec![Exposure::Hidden; columns.len()];
        for (column, is_named) in origins.into_iter().flatten() {
            exposures[column] = if is_named { Exposure::Named } else { Exposure::Implicit };
        }
        let columns = columns.iter().zip(exposures);
        columns.filter(|(_, exposure)| *exposure == wanted).map(|(column, _)| column).collect()
    }

    pub(crate) fn check_derived_columns(&self) -> Result<(), Diagnostic> {
        let hidden = self.hidden_columns();
        for column in self.columns_with(Exposure::Implicit) {
            let is_input =
                |hidden: &&&Column| column.derived_from.iter().any(|name| hidden.is_named(name));
            let Some(input) = hidden.iter().find(is_input) else { continue };
            let name = &column.name;
            return Err(Diagnostic::new(format!(
                "`{name}` of {} is computed from the hidden column `{}`, and no rule names or excludes it",
                self.id(),
                input.name
            ))
            .help(format!(
                "hide it too, as with the projection `* EXCEPT ({name})`; or let it through with `*, {name}`"
            )));
        }
        Ok(())
    }
}

impl Flow {
    /// The source columns whose values arrive in none of its targets as they are.
    pub fn hidden_columns(&self) -> Vec<&Column> {
        let mut each = self.branches.iter().map(Branch::hidden_columns);
        let mut hidden = each.next().unwrap_or_default();
        each.for_each(|others| hidden.retain(|column| others.contains(column)));
        hidden
    }

    /// Those that arrive in some target, although no rule mentions them.
    fn implicit_columns(&self) -> Vec<&Column> {
        self.branches.iter().flat_map(|branch| branch.columns_with(Exposure::Implicit)).collect()
    }

    /// Refuses to take rows of `donor`'s table if one of its hidden columns would then arrive.
    pub fn check_rows_from(&self, donor: &Flow) -> Result<(), Diagnostic> {
        let implicit = self.implicit_columns();
        let arrives =
            |hidden: &&Column| implicit.iter().any(|column| column.is_named(&hidden.name));
        let Some(Column { name, .. }) = donor.hidden_columns().into_iter().find(arrives) else {
            return Ok(());
        };
        let (donor, id) = (donor.id(), self.id());
        Err(Diagnostic::new(format!(
            "rows of {donor}, whose `{name}` is hidden, have moved into {id}, where it is not"
        ))
        .help(format!(
            "leave {id} out with `tables.exclude`; or give it a rule that hides or names `{name}`, then {}",
            Diagnostic::resnapshot(id)
        )))
    }
}

/// The flows that hide columns, by the lower-case names of those columns.
#[derive(Default)]
pub struct Hiders(HashMap<String, Vec<Arc<Flow>>>);

/// A table that would show a column which another table hides.
pub struct Resemblance {
    table: TableId,
    column: String,
    /// How the column may have come by hidden values.
    reason: String,
    /// Its name is made from the other table's, as the names of copies are.
    pub has_related_name: bool,
}

impl Hiders {
    pub fn new<'a>(flows: impl IntoIterator<Item = &'a Arc<Flow>>) -> Self {
        let mut hiders = Hiders::default();
        for flow in flows {
            for column in flow.hidden_columns() {
                hiders.0.entry(column.name.to_lowercase()).or_default().push(flow.clone());
            }
        }
        hiders
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn flow_of(&self, id: &TableId) -> Option<&Arc<Flow>> {
        self.0.values().flatten().find(|flow| flow.id() == id)
    }

    /// How the flow's table looks like a copy of one with hidden columns, if it does.
    pub fn original_of(&self, flow: &Flow) -> Option<Resemblance> {
        let (id, names) = (flow.id(), lowercase_names(&flow.source.table.schema));
        let mut found = None;
        for column in flow.implicit_columns() {
            for hider in self.0.get(&column.name.to_lowercase()).into_iter().flatten() {
                let has_related_name = is_named_after(&id.table, &hider.id().table);
                if found.is_some() && !has_related_name || !shares_most(&names, hider) {
                    continue;
                }
                found = Some(Resemblance {
                    table: id.clone(),
                    column: column.name.clone(),
                    reason: format!(
                        "looks like a copy of {}, whose `{}` is hidden",
                        hider.id(),
                        column.name
                    ),
                    has_related_name,
                });
                if has_related_name {
                    return found;
                }
            }
        }
        found
    }

    /// For a table made by CREATE TABLE ... SELECT, whose query the log does not have. Only a column
    /// that is like one of `others`' visible columns, and like no hidden one, is known to be safe.
    pub fn query_behind<'a>(
        &self,
        flow: &Flow,
        others: impl Iterator<Item = &'a Table>,
    ) -> Option<Resemblance> {
        let hiders = Vec::from_iter(self.0.values().flatten());
        let hidden = Vec::from_iter(hiders.iter().flat_map(|hider| hider.hidden_columns()));
        let visible: HashSet<_> = others
            .filter(|other| other.id != *flow.id())
            .flat_map(|other| &other.schema.columns)
            .map(|column| (column.name.to_lowercase(), column.data_type.to_string()))
            .filter(|(name, _)| !self.0.contains_key(name))
            .collect();
        let is_suspect = |column: &&Column| {
            !visible.contains(&(column.name.to_lowercase(), column.data_type.to_string()))
                || hidden.iter().any(|hidden| hidden.data_type == column.data_type)
        };
        let column = flow.implicit_columns().into_iter().find(is_suspect)?;
        let hider = hiders.iter().map(|hider| hider.id()).min()?;
        Some(Resemblance {
            table: flow.id().clone(),
            column: column.name.clone(),
            reason: format!("is filled by a query, which may read the hidden columns of {hider}"),
            has_related_name: false,
        })
    }
}

impl Resemblance {
    pub fn refusal(&self) -> Diagnostic {
        let Resemblance { table, column, reason, .. } = self;
        Diagnostic::new(format!("{table} {reason}, and its `{column}` would arrive in clear")).help(
            format!("give it a transform rule, leave it out with `tables.exclude`, or add `{table}` to `tables` to copy it as it is"),
        )
    }

    pub fn warning(&self) -> String {
        let Resemblance { table, column, reason, .. } = self;
        format!(
            "{table} {reason}, and its `{column}` arrives in clear; add `{table}` to `tables` if that is meant"
        )
    }
}

fn lowercase_names(schema: &Schema) -> HashSet<String> {
    schema.columns.iter().map(|column| column.name.to_lowercase()).collect()
}

/// Whether two thirds of the narrower table's columns are in the other too.
fn shares_most(names: &HashSet<String>, hider: &Flow) -> bool {
    let columns = &hider.source.table.schema.columns;
    let shared = columns.iter().filter(|column| names.contains(&column.name.to_lowercase()));
    3 * shared.count() >= 2 * names.len().min(columns.len())
}

/// As `people_v2` and `lhmn_people` are after `people`, and `orders_2` is after `orders_1`.
fn is_named_after(name: &str, original: &str) -> bool {
    const SHORTEST_WITHIN_A_WORD: usize = 4;
    let (name, original) = (name.to_lowercase(), original.to_lowercase());
    let stem = original.trim_end_matches(|character: char| !character.is_alphabetic());
    match stem.chars().count() {
        0 => name.contains(&original),
        SHORTEST_WITHIN_A_WORD.. => name.contains(stem),
        _ => name.split(|character: char| !character.is_alphabetic()).any(|word| word == stem),
    }
}
