//! Which of a source table's columns each part of a branch depends on.

use std::collections::BTreeSet;

use millrace_model::OutputColumn;

use crate::Branch;

/// Numbers are indices of the source's columns.
pub struct Dependence {
    /// For each output column, the source column that it is, unchanged.
    pub passed: Vec<Option<usize>>,
    /// For each output column, those that decide its value.
    pub inputs: Vec<BTreeSet<usize>>,
    /// Those that decide how many rows a source row gives, and for which targets.
    pub selectors: BTreeSet<usize>,
    /// Those whose values reach a component in some form.
    pub guest_inputs: BTreeSet<usize>,
}

impl Dependence {
    pub fn inputs_of(&self, outputs: &[usize]) -> BTreeSet<usize> {
        outputs.iter().flat_map(|&output| &self.inputs[output]).copied().collect()
    }

    /// Whether anything is made of the column, other than copies.
    pub fn is_used(&self, column: usize) -> bool {
        let mut computed =
            self.inputs.iter().zip(&self.passed).filter(|(_, passed)| passed.is_none());
        self.selectors.contains(&column) || computed.any(|(inputs, _)| inputs.contains(&column))
    }
}

impl Branch {
    pub fn dependence(&self) -> Dependence {
        let columns = 0..self.source.table.schema.columns.len();
        let mut so_far = Dependence {
            passed: columns.clone().map(Some).collect(),
            inputs: columns.map(|column| [column].into()).collect(),
            selectors: BTreeSet::new(),
            guest_inputs: BTreeSet::new(),
        };
        for step in &self.steps {
            let (evaluation, reads) = (step.evaluation(), &step.plan.reads);
            if !step.plan.one_to_one {
                let deciding = so_far
                    .inputs_of(evaluation.map_or(reads, |evaluation| &evaluation.filter_reads));
                so_far.selectors.extend(deciding);
            }
            if evaluation.is_none_or(|evaluation| !evaluation.functions.is_empty()) {
                let read = so_far.inputs_of(reads);
                so_far.guest_inputs.extend(read);
            }
            let outputs =
                step.plan.columns.iter().enumerate().map(|(index, column)| match column {
                    OutputColumn::Passed { input, .. } => {
                        (so_far.passed[*input], so_far.inputs[*input].clone())
                    }
                    OutputColumn::Computed(_) => (
                        None,
                        so_far.inputs_of(
                            evaluation.map_or(reads, |evaluation| &evaluation.column_reads[index]),
                        ),
                    ),
                });
            (so_far.passed, so_far.inputs) = outputs.unzip();
        }
        for router in self.routes.iter().flat_map(|route| &route.router) {
            let read = so_far.inputs_of(&router.reads);
            so_far.selectors.extend(read);
        }
        so_far
    }

    /// Whether each source row gives a row in at least one target.
    pub fn keeps_every_row(&self) -> bool {
        self.steps.iter().all(|step| step.plan.one_to_one)
            && self.routes.iter().any(|route| route.destinations.iter().all(Option::is_some))
    }
}
