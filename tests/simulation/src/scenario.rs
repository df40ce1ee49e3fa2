//! The pipeline that a seed picks, and the model of what its targets must hold.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use millrace_model::{Delivery, TableId};
use millrace_plan::Pipeline;

use crate::database::Database;
use crate::foreign_keys::outsider;
use crate::network::Dice;
use crate::rows::{Contents, sorted};

/// By their text. Compiling a pipeline's patterns takes longer than a short run.
static PARSED: Mutex<BTreeMap<String, Arc<Pipeline>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub(crate) struct Scenario {
    pub(crate) sinks: Vec<Delivery>,
    /// Nothing happens that would have a row copied twice, so a change log must have no repeats.
    pub(crate) copies_once: bool,
    pub(crate) has_workers: bool,
    pub(crate) calls_per_fault: usize,
    /// `shard_0.t` and `shard_1.t` are merged into `dw.t`. Without the column, the job checks that
    /// their keys do not collide.
    pub(crate) has_shard_column: bool,
    /// Only the rows of `app.a` with an even `v` are copied.
    has_filter: bool,
    /// `app.a` goes to both `dw.a1` and `dw.a2`.
    has_fan_out: bool,
    /// Tables are dropped and made again under their names, or renamed and renamed back.
    pub(crate) reuses_names: bool,
    /// Some runs are started with `--resnapshot`.
    pub(crate) has_resnapshots: bool,
    /// Users ask for backfills, also while the job runs.
    pub(crate) has_requests: bool,
    /// From one phase to the next, the filter keeps the odd values of `v` or the even ones.
    changes_filter: bool,
    behavior: &'static str,
    /// A second sink commits seldom, so that it falls behind the first.
    has_slow_sink: bool,
    /// Foreign keys change rows that the log does not have.
    pub(crate) has_cascades: bool,
    /// Some row images lack columns, and some writes are logged as statements.
    pub(crate) has_sparse_log: bool,
    /// The sinks that hold tables have `write-mode: history`.
    pub(crate) keeps_history: bool,
    /// Transactional sinks have `apply-parallelism`, but not in every phase.
    applies_in_parallel: bool,
}

impl Scenario {
    pub(crate) fn new(dice: &Dice, seed: u64) -> Self {
        let (keeps_history, applies_in_parallel) = (seed % 4 == 3, seed % 3 == 1);
        let deliveries = [Delivery::Transactional, Delivery::AtLeastOnce, Delivery::Append];
        let count = if dice.one_in(4) { 2 } else { 1 };
        let copies_once = dice.one_in(5);
        let sinks = Vec::from_iter((0..count).map(|_| dice.pick(&deliveries)));

        // A backfill repeats rows in a change log, and adds nothing to a history.
        let may_backfill = !copies_once || keeps_history && !sinks.contains(&Delivery::Append);
        Scenario {
            copies_once,
            sinks,
            keeps_history,
            applies_in_parallel,
            has_workers: !copies_once && dice.one_in(3),
            calls_per_fault: dice.pick(&[15, 40, 200]),
            has_shard_column: dice.one_in(2),
            has_filter: dice.one_in(2),
            has_fan_out: dice.one_in(3),
            reuses_names: dice.one_in(4),
            has_resnapshots: !copies_once && dice.one_in(4),
            has_requests: may_backfill && dice.one_in(2),
            changes_filter: !copies_once && dice.one_in(2),
            behavior: dice.pick(&["preserve", "evolve"]),
            has_slow_sink: dice.one_in(3),
            has_cascades: !copies_once && dice.one_in(3),
            has_sparse_log: !copies_once && dice.one_in(4),
        }
    }

    /// The last phase is number 0.
    pub(crate) fn pipeline(&self, mode: &str, phases_left: usize) -> Result<Arc<Pipeline>> {
        let mut text =
            String::from("source:\n  type: memory\n  tables: app.\\.*, shard_\\.*.\\.*\nsink:\n");
        for index in 0..self.sinks.len() {
            let is_slow = index > 0 && self.has_slow_sink;
            let mode = if self.keeps_history && self.sinks[index] != Delivery::Append {
                ", write-mode: history"
            } else {
                ""
            };
            let interval = if is_slow { ", flush-interval: 2s" } else { "" };
            let is_parallel = self.applies_in_parallel
                && self.sinks[index] == Delivery::Transactional
                && phases_left != 1;
            let parallel = if is_parallel { ", apply-parallelism: 3" } else { "" };
            writeln!(text, "  - {{ type: memory, name: s{index}{interval}{mode}{parallel} }}")?;
        }
        if self.has_filter {
            let rest = if self.changes_filter { phases_left % 2 } else { 0 };
            writeln!(text, "transform:\n  - {{ source-table: app.a, filter: v % 2 = {rest} }}")?;
        }
        text += "route:\n  - source-table: shard_\\.*.t\n    sink-table: dw.t\n";
        if self.has_shard_column {
            text += "    shard-column: shard\n";
        }
        if self.has_fan_out {
            text += "  - { source-table: app.a, sink-table: dw.a1 }\n  - { source-table: app.a, sink-table: dw.a2 }\n";
        }
        writeln!(
            text,
            "pipeline:\n  parallelism: 2\n  schema.change.behavior: {}\n  execution.runtime-mode: {mode}",
            self.behavior
        )?;
        text += "  commit-interval: 100ms\n";
        let mut parsed = PARSED.lock().unwrap();
        if !parsed.contains_key(&text) {
            parsed.insert(
                text.clone(),
                Arc::new(Pipeline::parse(&text, Path::new(""), Default::default())?),
            );
        }
        Ok(parsed[&text].clone())
    }

    pub(crate) fn expected_targets(&self, database: &Database) -> Contents {
        let mut targets = Contents::new();
        for (id, table) in database.tables.iter().filter(|(id, _)| **id != outsider()) {
            let (is_a, is_shard) =
                (*id == TableId::new("app", "a"), id.database.starts_with("shard"));
            let mut rows = table.rows.clone();
            rows.retain(|row| {
                !(is_a && self.has_filter)
                    || row.get("v").is_some_and(|v| v.ends_with(['0', '2', '4', '6', '8']))
            });
            for row in rows.iter_mut().filter(|_| is_shard && self.has_shard_column) {
                row.insert("shard".into(), id.to_string());
            }
            let names = match () {
                () if is_shard => vec![TableId::new("dw", "t")],
                () if is_a && self.has_fan_out => {
                    vec![TableId::new("dw", "a1"), TableId::new("dw", "a2")]
                }
                () => vec![id.clone()],
            };
            names
                .into_iter()
                .for_each(|name| targets.entry(name).or_default().extend(rows.clone()));
        }
        sorted(targets)
    }
}
