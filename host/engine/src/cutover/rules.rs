//! The defaults, counters, generated columns, checks, indexes and foreign keys of tables.

use millrace_model::TableId;
use millrace_model::definitions::{
    Addition, DefaultValue, Definitions, Expression, Item, Omission, Reference, Rule,
};

use super::{Copied, Fate, Selection};
use crate::operators::Dataflow;

/// A rule in the target's names, with its doubt. The error says why it is left out.
type Carried = Result<(Rule, Option<String>), String>;

/// Foreign keys come last, since they need their parents' keys.
pub(super) fn select(dataflow: &Dataflow, definitions: &Definitions, selection: &mut Selection) {
    let mut foreign_keys = Vec::new();
    for (id, flow) in &dataflow.flows {
        let indexes = flow.source.table.schema.indexes.iter().cloned().map(Rule::Index);
        let rules =
            Vec::from_iter(definitions.rules.get(id).into_iter().flatten().cloned().chain(indexes));
        let copied = match Copied::of(dataflow, id) {
            Ok(copied) => copied,
            Err(why) => {
                selection.left_out.extend((!rules.is_empty()).then(|| Omission {
                    what: format!("the defaults and constraints of {id}"),
                    reason: why,
                }));
                continue;
            }
        };
        for rule in rules {
            let what = describe(id, &rule);
            match carry(dataflow, copied, rule) {
                Ok((rule, doubt)) => {
                    let list = if matches!(rule, Rule::ForeignKey(_)) {
                        &mut foreign_keys
                    } else {
                        &mut selection.additions
                    };
                    list.push(Addition {
                        what,
                        doubt,
                        item: Item::Rule(copied.placed.id().clone(), rule),
                    });
                }
                Err(why) => selection.leave_out(what, why),
            }
        }
    }
    selection.additions.extend(foreign_keys);
}

fn describe(id: &TableId, rule: &Rule) -> String {
    match rule {
        Rule::Default { column, .. } => format!("the default of {id}.{column}"),
        Rule::Increment { column, .. } => format!("the counter of {id}.{column}"),
        Rule::Generated { column, .. } => format!("the expression of {id}.{column}"),
        Rule::Check { name, .. } => format!("the check `{name}` of {id}"),
        Rule::Index(index) => format!("the index `{}` of {id}", index.name),
        Rule::ForeignKey(key) => format!("the foreign key `{}` of {id}", key.name),
    }
}

/// Gives a column its name in the target, and notes a doubt if it has other values there.
fn rename(copied: Copied, column: &mut String, doubt: &mut Option<String>) -> Result<(), String> {
    let whole_name = format!("{}.{column}", copied.branch.id());
    match copied.fate(column) {
        Fate::Passed(name) => *column = name.into(),
        Fate::Replaced => *doubt = Some(format!("a transform changes {whole_name}")),
        Fate::Gone => return Err(format!("{whole_name} is not copied")),
    }
    Ok(())
}

/// An expression's text cannot follow a rename.
fn check_inputs(
    copied: Copied,
    expression: &Expression,
    doubt: &mut Option<String>,
) -> Result<(), String> {
    expression.columns.iter().try_for_each(|column| {
        let mut name = column.clone();
        rename(copied, &mut name, doubt)?;
        if name.to_lowercase() == column.to_lowercase() {
            Ok(())
        } else {
            Err(format!("a transform renames `{column}`"))
        }
    })
}

fn carry(dataflow: &Dataflow, copied: Copied, mut rule: Rule) -> Carried {
    const UNMASKS: &str = "it would compute values that a transform hides";
    let mut doubt = None;
    match &mut rule {
        Rule::Default { column, value, .. } => {
            rename(copied, column, &mut doubt)?;
            if let Some(DefaultValue::Expression(expression)) = value {
                if doubt.is_some() && !expression.columns.is_empty() {
                    return Err(UNMASKS.into());
                }
                check_inputs(copied, expression, &mut doubt)?;
            }
        }
        Rule::Increment { column, .. } => {
            rename(copied, column, &mut doubt)?;
            doubt.take().map_or(Ok(()), Err)?;
        }
        Rule::Generated { column, expression, .. } => {
            rename(copied, column, &mut doubt)?;
            doubt.take().map_or(Ok(()), |_| Err(UNMASKS))?;
            check_inputs(copied, expression, &mut doubt)?;
            doubt.take().map_or(Ok(()), |why| {
                Err(format!("{why}, so it would give other values than the column has"))
            })?;
        }
        Rule::Check { expression, .. } => check_inputs(copied, expression, &mut doubt)?,
        Rule::Index(index) => {
            for part in &mut index.parts {
                match part.expression {
                    true if copied.branch.steps.is_empty() => {}
                    true => doubt = Some(format!("a transform changes {}", copied.branch.id())),
                    false => rename(copied, &mut part.column, &mut doubt)?,
                }
            }
        }
        Rule::ForeignKey(Reference { columns, parent, parent_columns, .. }) => {
            let copied_parent = Copied::of(dataflow, parent)?;
            if !copied_parent.branch.passes_each_row() {
                doubt = Some(format!("a transform may leave rows of {parent} out"));
            }
            columns.iter_mut().try_for_each(|column| rename(copied, column, &mut doubt))?;
            parent_columns
                .iter_mut()
                .try_for_each(|column| rename(copied_parent, column, &mut doubt))?;
            parent.clone_from(copied_parent.placed.id());
        }
    }
    // A transform may also give several rows for one, or another key.
    if matches!(rule, Rule::Index(_) | Rule::Increment { .. }) && !copied.branch.passes_each_row() {
        doubt.get_or_insert_with(|| {
            format!("a transform changes the rows of {}", copied.branch.id())
        });
    }
    Ok((rule, doubt))
}
