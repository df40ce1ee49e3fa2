//! What steps and routers have made of one batch, so that sinks and branches with the same rules
//! do that work once.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use millrace_plan::{Step, Work};

use super::context::{BranchContext, Refusals};

/// For one batch of one source table.
pub(crate) struct SharedWork {
    has_several_sinks: bool,
    steps: HashMap<Key, Stepped>,
    routers: HashMap<Key, (Vec<u32>, Refusals)>,
}

/// One step's result. The refusals name rows of its input.
#[derive(Clone)]
pub(super) struct Stepped {
    pub(super) rows: RecordBatch,
    /// The input row of each row, unless that is the same.
    pub(super) parents: Option<UInt32Array>,
    pub(super) refusals: Refusals,
}

/// Some of the batch's rows, and the rules that they have gone through.
type Key = (Range<usize>, Vec<Rule>);

#[derive(PartialEq, Eq, Hash)]
enum Rule {
    Component(usize),
    Expressions(Option<usize>),
}

/// The shared work for the rows in `range`.
pub(super) struct SharedPart<'a> {
    pub(super) work: &'a mut SharedWork,
    pub(super) range: Range<usize>,
}

impl SharedWork {
    pub(crate) fn new(sinks: usize) -> Self {
        SharedWork { has_several_sinks: sinks > 1, steps: HashMap::new(), routers: HashMap::new() }
    }
}

impl SharedPart<'_> {
    /// The result of the branch's step `index`.
    pub(super) fn step(
        &mut self,
        context: &BranchContext,
        index: usize,
        compute: impl FnOnce() -> Result<Stepped>,
    ) -> Result<Stepped> {
        let key = self.key(context, &context.branch().steps[..=index], None);
        once(&mut self.work.steps, key, compute)
    }

    /// What the router `component` chooses after all of the branch's steps.
    pub(super) fn route(
        &mut self,
        context: &BranchContext,
        component: usize,
        compute: impl FnOnce() -> Result<(Vec<u32>, Refusals)>,
    ) -> Result<(Vec<u32>, Refusals)> {
        let key = self.key(context, &context.branch().steps, Some(component));
        once(&mut self.work.routers, key, compute)
    }

    /// `None` if nobody else could use the result.
    fn key(&self, context: &BranchContext, steps: &[Step], router: Option<usize>) -> Option<Key> {
        let rules = steps.iter().map(|step| match &step.work {
            Work::Component(component) => Rule::Component(*component),
            Work::Expressions(evaluation) => Rule::Expressions(evaluation.rule),
        });
        (self.work.has_several_sinks || context.flow.branches.len() > 1)
            .then(|| (self.range.clone(), rules.chain(router.map(Rule::Component)).collect()))
    }
}

fn once<T: Clone>(
    known: &mut HashMap<Key, T>,
    key: Option<Key>,
    compute: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(key) = key else { return compute() };
    if let Some(result) = known.get(&key) {
        return Ok(result.clone());
    }
    let result = compute()?;
    known.insert(key, result.clone());
    Ok(result)
}
