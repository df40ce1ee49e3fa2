//! What each operator of a branch needs of the job, and the errors that name one of its rows.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use millrace_model::{
    Cells, Diagnostic, ErrorKind, Rejection, Schema, TableId, Unstorable, describe_key, extremes,
};
use millrace_plan::{Branch, Flow};

use crate::runtime::{Counter, JobContext};

pub(crate) const GUEST_ADVICE: &str = "change the component or its config to take the row, or set such rows aside with `on-error: dead-letter`";

/// Rows of a batch, each with why it was refused.
pub(crate) type Refusals = Vec<(usize, Diagnostic)>;

pub(crate) struct BranchContext {
    pub(crate) job: Arc<JobContext>,
    pub(crate) flow: Arc<Flow>,
    /// An index into the flow's.
    pub(crate) branch: usize,
    /// The counter of the flow's source table.
    pub(crate) read: Arc<Counter>,
}

impl BranchContext {
    pub(crate) fn branch(&self) -> &Branch {
        &self.flow.branches[self.branch]
    }

    /// A column of `rows` with its text in UTF-8.
    pub(crate) fn decoded(
        &self,
        schema: &Schema,
        rows: &RecordBatch,
        column: usize,
    ) -> Result<ArrayRef, Diagnostic> {
        let (values, data_type) = (rows.column(column), &schema.columns[column].data_type);
        let decoded =
            extremes::refuse(values, data_type, column, "no expression or component can read")
                .and_then(|()| self.job.text.decode(values, data_type, column, &self.read));
        decoded.map_err(|error| explain(self.flow.id(), error, schema, rows))
    }

    pub(crate) fn refusals(
        &self,
        component: usize,
        rejected: Vec<Rejection>,
        schema: &Schema,
        rows: &RecordBatch,
    ) -> Refusals {
        let (name, id) = (self.job.components.name(component), self.flow.id());
        let refusal = |Rejection { row, message, stack }| {
            let key = describe_key(schema, rows, row);
            let message = match stack.is_empty() {
                true => format!("component {name} rejected a row of {id} ({key}): {message}"),
                false => format!("component {name} failed on {id}: {message} ({key})"),
            };
            let why = Diagnostic::new(message).help(GUEST_ADVICE).with_stack(stack);
            (row, why.with_kind(ErrorKind::Row))
        };
        rejected.into_iter().map(refusal).collect()
    }
}

/// Names the table, column, value and key of a refused value. `rows` come from the source table `table`.
pub(crate) fn explain(
    table: &TableId,
    error: Unstorable,
    schema: &Schema,
    rows: &RecordBatch,
) -> Diagnostic {
    let row = error.row.unwrap_or(0);
    let key = describe_key(schema, rows, row);
    let subject = match error.column {
        Some(index) => {
            let column = &schema.columns[index];
            let value = Cells::new(rows.column(index), &column.data_type).get(row);
            format!("{table}.{} holds {value} ({key}), which", column.name)
        }
        None => format!("{table} has a row ({key}) which"),
    };
    Diagnostic::new(format!("{subject} {}", error.reason))
        .help(error.help)
        .with_kind(ErrorKind::Row)
}
