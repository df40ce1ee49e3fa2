//! What each operator of a flow needs of the job, and the errors that name one of its rows.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use millrace_model::{Cells, Diagnostic, ErrorKind, Schema, TableId, Unstorable, describe_key};
use millrace_plan::Flow;
use millrace_sandbox::Rejection;

use crate::runtime::{Counter, JobContext};

pub(crate) struct FlowContext {
    pub(crate) job: Arc<JobContext>,
    pub(crate) flow: Arc<Flow>,
    /// The counter of the flow's source table.
    pub(crate) read: Arc<Counter>,
}

impl FlowContext {
    /// A column of `rows` with its text in UTF-8.
    pub(crate) fn decoded(
        &self,
        schema: &Schema,
        rows: &RecordBatch,
        column: usize,
    ) -> Result<ArrayRef, Diagnostic> {
        let decoded = self.job.text.decode(
            rows.column(column),
            &schema.columns[column].data_type,
            column,
            &self.read,
        );
        decoded.map_err(|error| explain(self.flow.id(), error, schema, rows))
    }

    pub(crate) fn rejected(
        &self,
        component: usize,
        rejection: Rejection,
        schema: &Schema,
        rows: &RecordBatch,
    ) -> Diagnostic {
        let (name, key) =
            (self.job.components.name(component), describe_key(schema, rows, rejection.row));
        let message = format!(
            "component {name} rejected a row of {} ({key}): {}",
            self.flow.id(),
            rejection.message
        );
        Diagnostic::new(message)
            .help("mend the row, or change the component's config to take it")
            .with_kind(ErrorKind::Row)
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
