//! Tries a job's new rules on real rows, before a running job switches to them.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::TableId;

use super::Job;
use crate::operators::{OperatorChain, SharedWork};

const REHEARSED_ROWS: usize = 1000;

impl Job {
    /// Takes the first rows of each table that a run would backfill through its operators, and gives
    /// those tables. Fails if a row would stop the job, or if all of a table's would be rejected.
    /// Writes only the cache of compiled components.
    pub async fn rehearse(&mut self) -> Result<BTreeSet<TableId>> {
        let (job, source, mut tables) = (&self.context, self.source.as_mut(), BTreeSet::new());
        for task in &self.tasks {
            for (id, _) in task.checkpoint.needing_backfill() {
                let Some(flow) = task.dataflow.flows.get(id) else { continue };
                tables.insert(id.clone());
                job.text.load(task.dataflow.charsets([id]), source).await?;
                let mut chain = OperatorChain::open(job, &task.dataflow, id)?;
                let mut reader = source.first_rows(&flow.source.table, REHEARSED_ROWS).await?;
                let (mut rows, mut refusals) = (0, Vec::new());
                while let Some(batch) = reader.next().await? {
                    rows += batch.rows.num_rows();
                    refusals
                        .extend(chain.pass_copied(&batch.rows, None, &mut SharedWork::new(1))?.1);
                }
                if refusals.len() == rows
                    && let Some((_, mut why)) = refusals.into_iter().next()
                {
                    why.message =
                        format!("all of the first {rows} rows of {id} would be rejected: {why}");
                    return Err(why
                        .help("mend the rule; if that is meant, stop the job and run it again")
                        .into());
                }
            }
        }
        job.components.save_cache();
        Ok(tables)
    }
}
