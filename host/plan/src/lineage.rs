//! Follows a change of a source table through its transforms and routers.

use millrace_expr::Type;
use millrace_model::{Diagnostic, LogicalType, Origin, OutputColumn, Schema};

use crate::{Branch, Step};

/// What becomes of the rows that a branch gave before a change.
pub struct Trace {
    /// For each column of the new output, with indices into the old output.
    pub columns: Vec<Origin>,
    /// An old source row may now give other keys, other targets or another number of rows.
    pub regroups: bool,
}

/// `origins` are those of the source's columns. Both branches have the same components.
pub fn trace(before: &Branch, after: &Branch, origins: &[Origin]) -> Result<Trace, Diagnostic> {
    // A guest is told the table's name, and the names and types of its columns.
    let is_same_table = before.source.table.id == after.source.table.id;
    let reads_same = |old: (&Schema, &[usize]),
                      new: (&Schema, &[usize]),
                      origins: &[Origin],
                      is_alike: fn(&LogicalType, &LogicalType) -> bool| {
        let same = |(&from, &to): (&usize, &usize)| {
            let (was, is) = (&old.0.columns[from], &new.0.columns[to]);
            matches!(origins[to], Origin::Kept(kept) if kept == from)
                && was.name == is.name
                && is_alike(&was.data_type, &is.data_type)
        };
        is_same_table && old.1.len() == new.1.len() && old.1.iter().zip(new.1).all(same)
    };
    let (mut columns, mut regroups) = (origins.to_vec(), false);
    for (index, (old, new)) in before.steps.iter().zip(&after.steps).enumerate() {
        let (old_input, new_input) = (before.input_of(index), after.input_of(index));
        let guest_reads_same = reads_same(
            (old_input, &old.plan.reads),
            (new_input, &new.plan.reads),
            &columns,
            LogicalType::eq,
        );
        let evaluates_same = |was: &[usize], is: &[usize]| {
            reads_same((old_input, was), (new_input, is), &columns, evaluates_alike)
        };
        let evaluations = old.evaluation().zip(new.evaluation());
        let keeps_same_rows = evaluations.map_or(guest_reads_same, |(was, is)| {
            evaluates_same(&was.filter_reads, &is.filter_reads)
        });
        regroups |= !(keeps_same_rows || old.plan.one_to_one && new.plan.one_to_one);
        let outputs = new.plan.columns.iter().enumerate().map(|(position, column)| {
            let computes_same = |earlier: usize| evaluations.map_or(guest_reads_same, |(was, is)| evaluates_same(&was.column_reads[earlier], &is.column_reads[position]));
            through(old, column, &columns, computes_same).map_err(|(hidden, name)| {
                let id = &after.source.table.id;
                let message = format!(
                    "the transform of {id} hid the column `{}`, and would now pass it on as `{name}`",
                    old_input.columns[hidden].name
                );
                Diagnostic::new(message).help(format!("mend the rule, then {}", Diagnostic::resnapshot(id)))
            })
        });
        columns = outputs.collect::<Result<_, _>>()?;
    }
    for (old, new) in before.routes.iter().zip(&after.routes) {
        if let (Some(old_router), Some(router)) = (&old.router, &new.router) {
            let reads = reads_same(
                (before.output(), &old_router.reads),
                (after.output(), &router.reads),
                &columns,
                LogicalType::eq,
            );
            regroups |= !reads || old.destinations != new.destinations;
        }
    }
    regroups |= after
        .output()
        .key_columns()
        .iter()
        .any(|&key| matches!(columns[key], Origin::Converted(_) | Origin::Unknown));
    Ok(Trace { columns, regroups })
}

/// The origin of one of a step's new output columns. Fails, with the old input column and its new
/// name, where the step kept that column back.
fn through<'a>(
    old: &Step,
    column: &'a OutputColumn,
    inputs: &[Origin],
    computes_same: impl Fn(usize) -> bool,
) -> Result<Origin, (usize, &'a str)> {
    let OutputColumn::Passed { input, name } = column else {
        let same = old
            .plan
            .columns
            .iter()
            .position(|earlier| earlier == column)
            .filter(|index| computes_same(*index));
        return Ok(same.map_or(Origin::Unknown, Origin::Kept));
    };
    let Some(old_input) = inputs[*input].column() else { return Ok(inputs[*input].clone()) };
    let passes = |output: &OutputColumn| matches!(output, OutputColumn::Passed { input, .. } if *input == old_input);
    let passing = || (0..old.plan.columns.len()).filter(|&index| passes(&old.plan.columns[index]));
    let namesake = passing().find(|&index| old.output.columns[index].name == *name);
    let position = namesake.or_else(|| passing().next()).ok_or((old_input, name.as_str()))?;
    Ok(if let Origin::Kept(_) = inputs[*input] {
        Origin::Kept(position)
    } else {
        Origin::Converted(position)
    })
}

/// Whether an expression gives the same for a value in either type.
fn evaluates_alike(was: &LogicalType, is: &LogicalType) -> bool {
    matches!(
        (Type::of(was), Type::of(is)),
        (Type::Int(16..), Type::Int(_)) | (Type::Bytes(_), Type::Bytes(_))
    ) || Type::of(was) == Type::of(is)
}
