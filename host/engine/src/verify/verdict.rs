//! What a comparison reports.

use serde::Serialize;

/// What was found in one target.
#[derive(Clone, Default, Serialize)]
pub struct Verdict {
    pub table: String,
    pub sink: String,
    /// Why it was not compared.
    pub skipped: Option<String>,
    pub equal: u64,
    pub missing: u64,
    pub extra: u64,
    pub differing: u64,
    /// Source rows that a component refuses.
    pub rejected: u64,
    pub in_flight: u64,
    /// Rows that the source lacks, and that a policy has kept or another job may have written.
    pub kept: u64,
    /// Rows whose shard column names a table that is not this job's.
    pub others: u64,
    pub repaired: u64,
    /// The first few.
    pub differences: Vec<Difference>,
}

#[derive(Clone, Serialize)]
pub struct Difference {
    pub kind: &'static str,
    /// For a rejected row, the reason, which names it.
    pub key: String,
    pub columns: Vec<ColumnDifference>,
}

#[derive(Clone, Serialize)]
pub struct ColumnDifference {
    pub column: String,
    pub source: String,
    pub target: String,
}

impl Verdict {
    /// How many rows are still wrong.
    pub fn remaining(&self) -> u64 {
        (self.missing + self.extra + self.differing + self.rejected).saturating_sub(self.repaired)
    }
}
