//! Keeps only the rows of one partition, for a `snapshot` job that refreshes just that.

use anyhow::Result;
use arrow_array::BooleanArray;
use millrace_model::{Cells, Constant, Diagnostic, LogicalType, Schema, TableId, parse_column};
use millrace_plan::Pipeline;

use super::context::BranchContext;
use super::dataflow::Routed;

/// The partition's columns in a target, each with its value. None if the run is for whole tables.
pub(crate) fn values(
    pipeline: &Pipeline,
    id: &TableId,
    schema: &Schema,
) -> Result<Vec<(usize, Constant)>, Diagnostic> {
    use LogicalType::*;
    let value = |(name, text): (&String, &String)| {
        let index = schema.position(name).ok_or_else(|| {
            Diagnostic::new(format!("{id} has no column `{name}`, which the partition names"))
                .help("refresh one table that has it")
        })?;
        let data_type = schema.columns[index].data_type.decoded();
        if !matches!(
            data_type,
            Boolean
                | Int { .. }
                | Year
                | Decimal { .. }
                | Date
                | DateTime { .. }
                | Timestamp { .. }
                | Text { .. }
                | Enum { .. }
        ) {
            return Err(Diagnostic::new(format!(
                "{id}.{name} is of the type {data_type}, which cannot name a partition"
            )));
        }
        let array = parse_column(&data_type, &[Some(text.as_bytes())]).ok_or_else(|| {
            Diagnostic::new(format!(
                "the partition's `{text}` is no value of {id}.{name}, which is {data_type}"
            ))
        })?;
        Ok((index, Constant { array, data_type }))
    };
    pipeline.run_overrides.partition.iter().map(value).collect()
}

/// Those of the rows that are in the partition, if any are.
pub(crate) fn keep(context: &BranchContext, mut routed: Routed) -> Result<Option<Routed>> {
    for (index, constant) in &routed.placed.clone().partition {
        let data_type = &routed.placed.schema().columns[*index].data_type;
        let column =
            context.job.text.decode(&routed.columns[*index], data_type, *index, &context.read)?;
        let (cells, wanted) = (Cells::new(&column, &constant.data_type), constant.value());
        let kept =
            BooleanArray::from_iter((0..column.len()).map(|row| Some(cells.get(row) == wanted)));
        routed.retain(&kept)?;
    }
    Ok(Some(routed).filter(|routed| !routed.parents.is_empty()))
}
