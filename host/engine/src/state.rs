//! What a job that reads the log keeps in each sink: its positions, and the schemas that hold there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{Copied, Diagnostic, Encoding, Entries, Position, Schema, Shard, TableId};
use millrace_plan::Flow;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use crate::recipe::Recipe;

/// Written only while a split job's tasks are at work, which a reader of version 1 would disturb.
const FORMAT_VERSION: u64 = 2;
const JOB: &str = "job";
const NOTES: &str = "notes";
const ALTERING: &str = "altering";
const TABLE: &str = "table ";
const TARGET: &str = "target ";

#[derive(Default)]
pub(crate) struct State {
    pub(crate) job: JobEntry,
    pub(crate) notes: Notes,
    pub(crate) tables: Ledger<TableEntry>,
    pub(crate) targets: Ledger<TargetEntry>,
    /// Targets that may be ahead of their entries.
    pub(crate) altering: BTreeMap<TableId, Altering>,
    /// What the sink has, for the entries outside the ledgers and those to remove.
    committed: Entries,
}

/// What a run after a crash must know to come to the same steps for a target.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Altering {
    /// The job has just created it.
    pub(crate) is_created: bool,
    /// It may have held changes that the job had yet to read.
    pub(crate) replays: bool,
}

/// The one entry that each commit of changes rewrites.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct JobEntry {
    format_version: u64,
    /// Every table that is not parked has come at least this far.
    pub(crate) position: Option<Position>,
    /// The furthest that the job has ever read. Which tables there are is known as of here.
    pub(crate) seen: Option<Position>,
    /// The replay boundary: the targets may hold the effect of changes up to here.
    pub(crate) boundary: Option<Position>,
    /// A run has not ended in order, and its sink may hold changes beyond `position`.
    #[serde(default)]
    pub(crate) is_unsettled: bool,
    /// How many row images a change log has numbered.
    pub(crate) sequence: u64,
    /// Higher than that of every worker whose tables this one has taken over.
    #[serde(default)]
    pub(crate) generation: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Notes {
    /// Each database's default for new tables.
    pub(crate) databases: BTreeMap<String, Encoding>,
    /// The patterns that have matched a table.
    pub(crate) patterns: BTreeSet<String>,
    /// The hashes of the `custom-sql` texts that have run.
    pub(crate) custom_sql: BTreeSet<String>,
    /// The name of the sink whose progress this is.
    pub(crate) sink: String,
    /// The last one.
    #[serde(default)]
    pub(crate) split: Option<SplitNote>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SplitNote {
    pub(crate) id: String,
    pub(crate) tasks: usize,
    pub(crate) is_committed: bool,
}

/// A source table.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TableEntry {
    /// `None` while the table's changes are not read, because it waits for its first copy.
    pub(crate) position: Option<Position>,
    /// As of the position. Only this version is kept: no change before it is ever decoded again.
    pub(crate) schema: Option<Schema>,
    pub(crate) copied: Copied,
    /// A copy has begun and not ended.
    pub(crate) copying: bool,
    /// DDL before this ran while the table was copied, and may have reached the copy.
    pub(crate) unsettled: Option<Position>,
    pub(crate) recipe: Recipe,
    /// [`Flow::passed_key`] under that recipe.
    pub(crate) passed_key: Option<Vec<String>>,
    /// Each with its `shard-column`.
    pub(crate) targets: Vec<(TableId, Option<String>)>,
    pub(crate) standing: Standing,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Standing {
    #[default]
    Followed,
    /// The pipeline no longer has it. If it returns, it goes on from its own position.
    Parked,
    /// It has been renamed to this ghost table, and another may take its place.
    Away(TableId),
    /// It is a ghost table, with the name that each of its columns has in the real one.
    Ghost(Vec<Option<String>>),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TargetEntry {
    /// As the job has made it.
    pub(crate) schema: Schema,
    pub(crate) is_merged: bool,
    /// Every table that has written to it.
    pub(crate) sources: BTreeSet<TableId>,
    /// Sources that have lost rows which it keeps.
    pub(crate) leftovers: BTreeSet<TableId>,
    /// This and the next as in [`millrace_plan::Evolution`].
    pub(crate) retired: BTreeSet<String>,
    pub(crate) refused: BTreeSet<String>,
    /// It is still being loaded beside the table that it will replace.
    pub(crate) shadow: Option<Shadow>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shadow {
    pub(crate) keeps_schema: bool,
}

/// Entries by table, which remember whether they have changed since the last commit.
#[derive(Default)]
pub(crate) struct Ledger<T> {
    entries: BTreeMap<TableId, T>,
    changed: BTreeSet<TableId>,
}

impl<T: Serialize + DeserializeOwned> Ledger<T> {
    pub(crate) fn get(&self, id: &TableId) -> Option<&T> {
        self.entries.get(id)
    }

    pub(crate) fn get_mut(&mut self, id: &TableId) -> Option<&mut T> {
        self.changed.insert(id.clone());
        self.entries.get_mut(id)
    }

    pub(crate) fn update(&mut self, id: &TableId, update: impl FnOnce(&mut T)) {
        self.get_mut(id).map(update);
    }

    pub(crate) fn insert(&mut self, id: TableId, entry: T) {
        self.changed.insert(id.clone());
        self.entries.insert(id, entry);
    }

    pub(crate) fn remove(&mut self, id: &TableId) -> Option<T> {
        self.changed.insert(id.clone());
        self.entries.remove(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&TableId, &T)> {
        self.entries.iter()
    }

    pub(crate) fn ids(&self) -> Vec<TableId> {
        self.entries.keys().cloned().collect()
    }

    fn read(entries: &Entries, prefix: &str) -> serde_json::Result<Self> {
        let own = entries.iter().filter(|(name, _)| name.starts_with(prefix));
        let entries = own.map(|(_, text)| serde_json::from_str::<(TableId, T)>(text));
        Ok(Ledger { entries: entries.collect::<Result<_, _>>()?, changed: BTreeSet::new() })
    }

    fn write(&mut self, entries: &mut Entries, prefix: &str) -> serde_json::Result<()> {
        for id in std::mem::take(&mut self.changed) {
            let text = self.entries.get(&id).map(|entry| serde_json::to_string(&(&id, entry)));
            let name = format!("{prefix}{}", hash(&json!([id.database, id.table])));
            entries.insert(name, text.transpose()?.unwrap_or_default());
        }
        Ok(())
    }
}

impl State {
    pub(crate) fn read(entries: &Entries) -> Result<State, Diagnostic> {
        check_format(entries)?;
        let read = || -> serde_json::Result<State> {
            let altering: Vec<(TableId, Altering)> = parse(entries, ALTERING)?;
            let loose =
                entries.iter().filter(|(name, _)| [NOTES, ALTERING].contains(&name.as_str()));
            Ok(State {
                job: parse(entries, JOB)?,
                notes: parse(entries, NOTES)?,
                tables: Ledger::read(entries, TABLE)?,
                targets: Ledger::read(entries, TARGET)?,
                altering: altering.into_iter().collect(),
                committed: loose.map(|(name, text)| (name.clone(), text.clone())).collect(),
            })
        };
        read().map_err(|error| {
            Diagnostic::new(format!("the job's stored progress is damaged: {error}"))
                .help("run with `--restart`")
        })
    }

    /// For a job that starts over. A change log's numbers go on, and a newer format is still refused.
    pub(crate) fn replacing(entries: &Entries) -> Result<State, Diagnostic> {
        check_format(entries)?;
        let JobEntry { sequence, generation, .. } = parse(entries, JOB).unwrap_or_default();
        let committed = entries.keys().map(|name| (name.clone(), "obsolete".into())).collect();
        Ok(State {
            job: JobEntry { sequence, generation, ..JobEntry::default() },
            committed,
            ..State::default()
        })
    }

    /// Those of the entries that a commit of mere rows leaves alone.
    pub(crate) fn about_tables(entries: &Entries) -> impl Iterator<Item = (&String, &String)> {
        entries.iter().filter(|(name, _)| *name != JOB)
    }

    /// Only the notes, if they can be read.
    pub(crate) fn notes(entries: &Entries) -> Option<Notes> {
        entries.get(NOTES).and_then(|_| parse(entries, NOTES).ok())
    }

    /// What the next commit must write.
    pub(crate) fn changes(&mut self) -> Result<Entries> {
        self.job.format_version = if self.pending_split().is_some() { FORMAT_VERSION } else { 1 };
        let loose = Entries::from([
            (NOTES.into(), serde_json::to_string(&self.notes)?),
            self.altering_entry()?,
        ]);
        let before = std::mem::replace(&mut self.committed, loose.clone());
        let mut entries: Entries =
            before.keys().map(|name| (name.clone(), String::new())).collect();
        for (name, text) in loose {
            if before.get(&name) == Some(&text) {
                entries.remove(&name)
            } else {
                entries.insert(name, text)
            };
        }
        entries.insert(JOB.into(), serde_json::to_string(&self.job)?);
        self.tables.write(&mut entries, TABLE)?;
        self.targets.write(&mut entries, TARGET)?;
        Ok(entries)
    }

    /// Only [`State::altering`], for a commit ahead of the rest.
    pub(crate) fn announce(&mut self) -> Result<Entries> {
        let entries = Entries::from([self.altering_entry()?]);
        self.committed.extend(entries.clone());
        Ok(entries)
    }

    /// Notes of a split that is nobody's, for a commit ahead of the rest. Its tasks then find that
    /// they are not wanted, and a run after a crash that it must still start over.
    pub(crate) fn disowning(&self, split: &SplitNote) -> Result<Entries> {
        let split = Some(SplitNote { id: String::new(), ..*split });
        let notes = Notes { sink: self.notes.sink.clone(), split, ..Notes::default() };
        Ok(Entries::from([(NOTES.into(), serde_json::to_string(&notes)?)]))
    }

    fn altering_entry(&self) -> Result<(String, String)> {
        Ok((ALTERING.into(), serde_json::to_string(&Vec::from_iter(&self.altering))?))
    }

    /// How far a table has come.
    pub(crate) fn position<'a>(&'a self, table: &'a TableEntry) -> Option<&'a Position> {
        let own = table.position.as_ref()?;
        let shared = self.job.position.as_ref().filter(|_| table.standing != Standing::Parked);
        Some(shared.filter(|shared| !own.includes(shared)).unwrap_or(own))
    }

    /// Where the reading of the log goes on.
    pub(crate) fn start(&self) -> Option<&Position> {
        let tables = self.tables.iter().filter(|(_, table)| table.standing != Standing::Parked);
        let positions = tables.filter_map(|(_, table)| self.position(table));
        earliest(positions.chain(self.job.position.as_ref().or(self.job.seen.as_ref())))
    }

    /// Gives each table its own position, so that the job's can start anew.
    pub(crate) fn separate_positions(&mut self) {
        for id in self.tables.ids() {
            let position = self.tables.get(&id).and_then(|table| self.position(table)).cloned();
            self.tables.update(&id, |table| table.position = position);
        }
        self.job.position = None;
    }

    pub(crate) fn advance(&mut self, reached: &Position) {
        self.job.position = Some(reached.clone().later(self.job.position.as_ref()));
        self.job.seen = Some(reached.clone().later(self.job.seen.as_ref()));
    }

    /// Notes that the targets may hold changes up to `position`, if not further.
    pub(crate) fn raise_boundary(&mut self, position: &Position) {
        self.job.boundary = Some(position.clone().later(self.job.boundary.as_ref()));
    }

    /// Whether the targets may hold changes that the job has yet to read.
    pub(crate) fn replays(&self, reached: Option<&Position>) -> bool {
        self.job
            .boundary
            .as_ref()
            .is_some_and(|boundary| !reached.is_some_and(|reached| reached.includes(boundary)))
    }

    pub(crate) fn has_just_created(&self, target: &TableId) -> bool {
        self.altering.get(target).is_some_and(|own| own.is_created)
    }

    /// The tables that wait for a copy.
    pub(crate) fn due(&self) -> impl Iterator<Item = (&TableId, &TableEntry)> {
        self.tables.iter().filter(|(_, table)| {
            table.standing == Standing::Followed && table.copied != Copied::All
        })
    }

    pub(crate) fn pending_split(&self) -> Option<&SplitNote> {
        self.notes.split.as_ref().filter(|split| !split.is_committed)
    }

    pub(crate) fn is_complete(&self, id: &TableId) -> bool {
        self.tables.get(id).is_some_and(|table| table.copied == Copied::All)
    }
}

impl TableEntry {
    /// A table that waits for its copy, and whose schema is taken only then.
    pub(crate) fn pending(self) -> Self {
        TableEntry { targets: self.targets, recipe: self.recipe, ..TableEntry::default() }
    }

    pub(crate) fn targets_of(flow: &Flow) -> Vec<(TableId, Option<String>)> {
        flow.targets().map(|id| (id.clone(), flow.shard(id).map(|shard| shard.column))).collect()
    }

    /// Its targets, each with what tells the rows of `id` there from those of others.
    pub(crate) fn shards(&self, id: &TableId) -> Vec<(TableId, Option<Shard>)> {
        let shard = |column: &String| Shard { column: column.clone(), source: id.to_string() };
        self.targets
            .iter()
            .map(|(target, column)| (target.clone(), column.as_ref().map(shard)))
            .collect()
    }
}

pub(crate) fn earliest<'a>(positions: impl Iterator<Item = &'a Position>) -> Option<&'a Position> {
    positions.reduce(|earliest, other| if other.includes(earliest) { earliest } else { other })
}

fn parse<T: DeserializeOwned + Default>(entries: &Entries, name: &str) -> serde_json::Result<T> {
    entries.get(name).map_or(Ok(T::default()), |text| serde_json::from_str(text))
}

fn check_format(entries: &Entries) -> Result<(), Diagnostic> {
    let job = parse::<serde_json::Value>(entries, JOB).unwrap_or_default();
    Diagnostic::check_format("the job's progress", job["format_version"].as_u64(), FORMAT_VERSION)
}

pub(crate) fn hash(value: &serde_json::Value) -> String {
    format!("{:032x}", xxh3_128(value.to_string().as_bytes()))
}
