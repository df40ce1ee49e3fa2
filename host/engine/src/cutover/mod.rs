//! Decides which of the source's definitions a sink's targets can have, and gives them the targets'
//! names. It touches no connector.
//!
//! Something is left out where a transform or a route has taken its meaning, or where it would undo a
//! mask. Where only the rows can tell whether it still holds, it is passed on with a *doubt*.

mod programs;
mod rules;

use std::collections::BTreeMap;

use millrace_model::definitions::{Addition, Definitions, Item, Omission};
use millrace_model::{Encoding, TableId};
use millrace_plan::Branch;

use crate::operators::{Dataflow, PlacedTarget};

#[derive(Default)]
pub(crate) struct Selection {
    /// Each comes after what it needs.
    pub(crate) additions: Vec<Addition>,
    pub(crate) left_out: Vec<Omission>,
}

/// A source table with the one target that is its copy.
#[derive(Clone, Copy)]
struct Copied<'a> {
    branch: &'a Branch,
    placed: &'a PlacedTarget,
}

/// What has become of a source column.
enum Fate<'a> {
    /// With its name in the target.
    Passed(&'a str),
    /// A column of its name has other values, as under a mask.
    Replaced,
    Gone,
}

impl<'a> Copied<'a> {
    /// The error says why the table has none.
    fn of(dataflow: &'a Dataflow, source: &TableId) -> Result<Self, String> {
        match Vec::from_iter(dataflow.targets_of(source))[..] {
            [] => Err(format!("{source} is not copied")),
            [placed] if placed.target.sources.len() > 1 => {
                Err(format!("{source} is merged with other tables"))
            }
            [placed] if placed.history.is_some() => Err(format!("{} keeps history", placed.id())),
            [placed] => dataflow
                .sources_of(placed)
                .next()
                .map(|branch| Copied { branch, placed })
                .ok_or_else(|| format!("{source} is not copied")),
            _ => Err(format!("{source} goes to several tables")),
        }
    }

    fn fate(self, column: &str) -> Fate<'a> {
        let has = |name: &str| self.placed.schema().column(name).is_some();
        match self.branch.passed_as(column) {
            Some(name) if has(name) => Fate::Passed(name),
            None if has(column) => Fate::Replaced,
            _ => Fate::Gone,
        }
    }
}

impl Selection {
    fn leave_out(&mut self, what: String, reason: String) {
        self.left_out.push(Omission { what, reason });
    }
}

/// `encodings` are those of the source's databases.
pub(crate) fn select(
    dataflow: &Dataflow,
    definitions: &Definitions,
    encodings: &BTreeMap<String, Encoding>,
) -> Selection {
    let (mut selection, databases) = (Selection::default(), databases(dataflow));
    for (source, target) in &databases {
        let is_only_source = databases.values().filter(|other| *other == target).count() == 1;
        if let Some(encoding) = encodings.get(*source).filter(|_| is_only_source) {
            let (what, item) = (
                format!("the collation of {target}"),
                Item::Encoding((*target).into(), encoding.clone()),
            );
            selection.additions.push(Addition { what, doubt: None, item });
        }
    }
    rules::select(dataflow, definitions, &mut selection);
    programs::select(dataflow, definitions, &databases, &mut selection);
    selection
}

/// The source's databases whose copied tables have all gone to one database, each with that one.
fn databases(dataflow: &Dataflow) -> BTreeMap<&str, &str> {
    let mut targets = BTreeMap::<&str, Option<&str>>::new();
    for (id, copied) in
        dataflow.flows.keys().filter_map(|id| Some((id, Copied::of(dataflow, id).ok()?)))
    {
        let target = &*copied.placed.id().database;
        targets.entry(&id.database).or_insert(Some(target)).take_if(|known| *known != target);
    }
    targets.into_iter().filter_map(|(source, target)| Some((source, target?))).collect()
}
