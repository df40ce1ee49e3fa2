//! What a snapshot need not read for a flow.

use millrace_model::{Condition, OutputColumn, Reading};

use crate::{Branch, Flow};

impl Flow {
    pub fn reading(&self) -> Reading {
        self.branches.iter().map(Branch::reading).reduce(Reading::or).unwrap_or_default()
    }
}

impl Branch {
    fn reading(&self) -> Reading {
        let mut used: Vec<usize> = (0..self.output().columns.len()).collect();
        for (index, step) in self.steps.iter().enumerate().rev() {
            let passed = used.iter().filter_map(|&column| passed_input(&step.plan.columns[column]));
            // An error names its row by the key.
            used = passed
                .chain(step.plan.reads.iter().copied())
                .chain(self.input_of(index).key_columns())
                .collect();
        }
        let conditions = Vec::from_iter(
            self.steps.iter().filter_map(|step| step.evaluation()?.condition.clone()),
        );
        Reading {
            unused: (0..self.source.table.schema.columns.len())
                .filter(|column| !used.contains(column))
                .collect(),
            condition: (!conditions.is_empty()).then_some(Condition::All(conditions)),
            through: None,
        }
    }

    /// The source's column that a column of the output is, untouched.
    pub(crate) fn source_column(&self, column: usize) -> Option<usize> {
        self.steps
            .iter()
            .rev()
            .try_fold(column, |column, step| passed_input(&step.plan.columns[column]))
    }
}

fn passed_input(column: &OutputColumn) -> Option<usize> {
    if let OutputColumn::Passed { input, .. } = column { Some(*input) } else { None }
}
