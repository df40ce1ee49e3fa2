//! Reads and rewrites every column. It changes nothing, and so shows what the boundary costs.

use millrace_guest::{Any, Batch, Input, NoConfig, Output, Result, Rows, Transform, TransformPlan};

pub struct Passthrough(Vec<(Input<Any>, Output<Any>)>);

impl Transform for Passthrough {
    type Config = NoConfig;

    fn plan(_: NoConfig, plan: &mut TransformPlan) -> Result<Self> {
        let columns = plan.input().columns.clone().into_iter();
        let columns = columns.map(|column| Ok((plan.read(&column.name)?, plan.write(column)?)));
        columns.collect::<Result<_>>().map(Passthrough)
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        for &(from, to) in &self.0 {
            rows.copy(to, batch, from);
        }
        Ok(())
    }
}

millrace_guest::export_transform!(Passthrough);
