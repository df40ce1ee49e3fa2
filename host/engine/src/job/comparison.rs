//! How the targets of two versions of a pipeline differ, on the first rows of their sources.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Column, Table, TableId, describe_key};
use millrace_plan::UnmappedText;

use super::Job;
use super::preview::{ShownRow, shown_rows};
use crate::operators::{OperatorChain, SharedWork};
use crate::runtime::Text;
use crate::sink::recipes;

/// Of each source table.
const COMPARED_ROWS: usize = 1000;

/// One target. In each pair, the old version comes first.
#[derive(Default)]
pub struct Comparison {
    /// Empty in a version that lacks the target.
    pub columns: [Vec<Column>; 2],
    pub keys: [Vec<String>; 2],
    /// How many source rows were compared, and for how many it gets something else.
    pub compared_rows: usize,
    pub differing_rows: usize,
    /// The first of those.
    pub examples: Vec<DifferingRow>,
    /// In lower case, the columns that differ between runs anyway.
    varying: BTreeSet<String>,
}

/// What one source row gives a target in each version: its rows, or why it is rejected.
pub struct DifferingRow {
    pub source: TableId,
    pub key: String,
    pub outcomes: [Outcome; 2],
}

type Outcome = Result<Vec<ShownRow>, String>;

/// A sink's name, and one of its targets.
type Place = (String, TableId);

impl Comparison {
    /// The targets that differ, each with up to `most_examples` rows. Both jobs must have one name,
    /// and have been planned with today's schemas.
    pub async fn of(
        old: &Job,
        new: &mut Job,
        most_examples: usize,
    ) -> Result<BTreeMap<Place, Self>> {
        let (text, mut comparisons) =
            (Text::new(UnmappedText::Replace), BTreeMap::<Place, Self>::new());
        let mut sources = BTreeMap::<TableId, Table>::new();
        for (version, tasks) in [&old.tasks, &new.tasks].into_iter().enumerate() {
            for task in tasks {
                let (dataflow, source) = (&task.dataflow, new.source.as_mut());
                task.scope.job.text.load(dataflow.charsets(dataflow.flows.keys()), source).await?;
                sources.extend(
                    dataflow.flows.iter().map(|(id, flow)| (id.clone(), flow.source.table.clone())),
                );
                for (id, placed) in &dataflow.targets {
                    let (schema, place) = (placed.schema(), (task.scope.name().into(), id.clone()));
                    text.load_for(&schema.columns, source).await?;
                    let comparison = comparisons.entry(place).or_default();
                    comparison.columns[version] = placed.shown_columns();
                    comparison.keys[version] = schema.key_names();
                    let names = schema.columns.iter().map(|column| column.name.to_lowercase());
                    let varies = |name: &String| {
                        dataflow.sources_of(placed).any(|branch| branch.varies(name))
                    };
                    comparison.varying.extend(names.filter(varies));
                }
            }
        }
        for (id, table) in &sources {
            if rules_of(old, id)? == rules_of(new, id)? {
                continue;
            }
            let mut reader = new.source.first_rows(table, COMPARED_ROWS).await?;
            while let Some(batch) = reader.next().await? {
                let mut before = outcomes_of(old, table, &batch.rows, &text)?;
                let mut after = outcomes_of(new, table, &batch.rows, &text)?;
                for place in BTreeSet::from_iter(before.keys().chain(after.keys()).cloned()) {
                    let comparison = comparisons.entry(place.clone()).or_default();
                    let [mut before, mut after] = [&mut before, &mut after]
                        .map(|by_place| by_place.remove(&place).into_iter().flatten());
                    for row in 0..batch.rows.num_rows() {
                        let outcomes = [before.next(), after.next()]
                            .map(|outcome| outcome.unwrap_or(Ok(Vec::new())));
                        comparison.compared_rows += 1;
                        if comparison.differs(&outcomes) {
                            comparison.differing_rows += 1;
                            let key = describe_key(&table.schema, &batch.rows, row);
                            comparison.examples.push(DifferingRow {
                                source: id.clone(),
                                key,
                                outcomes,
                            });
                            comparison.examples.truncate(most_examples);
                        }
                    }
                }
            }
        }
        comparisons
            .retain(|_, comparison| comparison.differing_rows > 0 || comparison.has_other_shape());
        Ok(comparisons)
    }

    fn has_other_shape(&self) -> bool {
        let [old, new] = self.columns.each_ref().map(|columns| {
            Vec::from_iter(
                columns.iter().map(|column| (&column.name, &column.data_type, column.nullable)),
            )
        });
        old != new || self.keys[0] != self.keys[1]
    }

    /// A column that one version lacks counts as NULL there.
    fn differs(&self, outcomes: &[Outcome; 2]) -> bool {
        let [old, new] = [0, 1].map(|version| {
            let by_name = |row: &ShownRow| {
                let names = self.columns[version].iter().map(|column| column.name.to_lowercase());
                let cells = names.zip(row).filter(|(name, _)| !self.varying.contains(name));
                BTreeMap::from_iter(cells.filter_map(|(name, cell)| Some((name, cell.clone()?))))
            };
            outcomes[version].as_ref().ok().map(|rows| Vec::from_iter(rows.iter().map(by_name)))
        });
        old != new
    }
}

/// All that decides what the job makes of a table's rows.
fn rules_of(job: &Job, id: &TableId) -> Result<impl PartialEq + use<>> {
    let of_sinks = job.tasks.iter().filter_map(|task| {
        let targets = task.dataflow.targets_of(id).map(|placed| placed.target.table.clone());
        let place = (task.scope.name().to_owned(), Vec::from_iter(targets));
        task.dataflow
            .flows
            .contains_key(id)
            .then(|| Ok((place, recipes::of_rules(&task.scope, id)?)))
    });
    of_sinks.collect::<Result<Vec<_>>>()
}

/// For each target of the table, what each of the rows gives it.
fn outcomes_of(
    job: &Job,
    table: &Table,
    rows: &RecordBatch,
    text: &Text,
) -> Result<BTreeMap<Place, Vec<Outcome>>> {
    let (mut outcomes, mut shared) = (BTreeMap::new(), SharedWork::new(job.tasks.len()));
    for task in &job.tasks {
        let Some(flow) = task.dataflow.flows.get(&table.id) else { continue };
        anyhow::ensure!(
            flow.source.table == *table,
            "{} is not the same table in both versions, or has just been altered",
            table.id
        );
        let mut chain = OperatorChain::open(&job.context, &task.dataflow, &table.id)?.tolerant();
        let (routed, refusals) = chain.pass_copied(rows, None, &mut shared)?;
        let mut blank = vec![Ok(Vec::new()); rows.num_rows()];
        refusals.into_iter().for_each(|(row, why)| blank[row] = Err(why.message));
        for id in flow.targets() {
            let mut of_target = blank.clone();
            for part in routed.iter().filter(|part| part.placed.id() == id) {
                for (row, &parent) in
                    shown_rows(part, usize::MAX, task, text)?.into_iter().zip(part.parents.values())
                {
                    of_target[parent as usize].iter_mut().for_each(|given| given.push(row.clone()));
                }
            }
            outcomes.insert((task.scope.name().into(), id.clone()), of_target);
        }
    }
    Ok(outcomes)
}
