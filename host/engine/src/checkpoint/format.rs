//! A checkpoint as the named JSON texts that a sink stores.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::ledger::Ledger;
use super::legacy::LegacyTable;
use super::{Checkpoint, LogState, Notes, PendingDdl, SplitNote, TableEntry};

const FORMAT_VERSION: u64 = 3;
const LOG: &str = "job";
const NOTES: &str = "notes";
const PENDING_DDL: &str = "altering";
/// These two are followed by a hash of the table's name.
const TABLE: &str = "table ";
const TARGET: &str = "target ";

impl Checkpoint {
    pub(crate) fn read(stored: &StoredCheckpoint) -> Result<Self, Diagnostic> {
        check_format(stored)?;
        Self::parse(stored).map_err(|error| Diagnostic::damaged_progress(Some(&error)))
    }

    fn parse(stored: &StoredCheckpoint) -> serde_json::Result<Self> {
        let log: LogState = parse(stored, LOG)?;
        let mut tables = Ledger::<TableEntry>::default();
        if log.format_version < FORMAT_VERSION {
            // Each counts as changed, so the commit that raises the version rewrites them all.
            for (id, table) in parse_all::<LegacyTable>(stored, TABLE)? {
                tables.insert(id, table.into());
            }
        } else {
            tables = Ledger::committed(parse_all(stored, TABLE)?);
        }
        let pending_ddl: Vec<(TableId, PendingDdl)> = parse(stored, PENDING_DDL)?;
        let singles =
            stored.iter().filter(|(name, _)| [NOTES, PENDING_DDL].contains(&name.as_str()));
        Ok(Checkpoint {
            log,
            notes: parse(stored, NOTES)?,
            tables,
            targets: Ledger::committed(parse_all(stored, TARGET)?),
            pending_ddl: pending_ddl.into_iter().collect(),
            committed: singles.map(|(name, text)| (name.clone(), text.clone())).collect(),
        })
    }

    /// An empty checkpoint whose first commit removes `stored`, for a job that starts over. A change
    /// log's numbers go on, and a newer format is still refused.
    pub(crate) fn replacing(stored: &StoredCheckpoint) -> Result<Self, Diagnostic> {
        check_format(stored)?;
        let LogState { sequence, generation, clock, .. } = parse(stored, LOG).unwrap_or_default();
        Ok(Checkpoint {
            log: LogState { sequence, generation, clock, ..LogState::default() },
            committed: stored.keys().map(|name| (name.clone(), "obsolete".into())).collect(),
            ..Checkpoint::default()
        })
    }

    /// Only [`LogState::alive_until`].
    pub(crate) fn alive_until(stored: &StoredCheckpoint) -> Option<u64> {
        parse::<LogState>(stored, LOG).ok()?.alive_until
    }

    /// The entries that the next commit must write.
    pub(crate) fn take_changes(&mut self) -> Result<StoredCheckpoint> {
        self.log.format_version = FORMAT_VERSION;
        let notes = (NOTES.into(), serde_json::to_string(&self.notes)?);
        let singles = StoredCheckpoint::from([notes, self.pending_ddl_entry()?]);
        let before = std::mem::replace(&mut self.committed, singles.clone());
        let obsolete = before.keys().filter(|name| !singles.contains_key(*name));
        let mut entries =
            StoredCheckpoint::from_iter(obsolete.map(|name| (name.clone(), String::new())));
        entries.extend(singles.into_iter().filter(|(name, text)| before.get(name) != Some(text)));
        entries.insert(LOG.into(), serde_json::to_string(&self.log)?);
        write_changes(&mut self.tables, TABLE, &mut entries)?;
        write_changes(&mut self.targets, TARGET, &mut entries)?;
        Ok(entries)
    }

    /// Only [`Checkpoint::pending_ddl`], for a commit ahead of the rest.
    pub(crate) fn take_pending_ddl(&mut self) -> Result<StoredCheckpoint> {
        let entries = StoredCheckpoint::from([self.pending_ddl_entry()?]);
        self.committed.extend(entries.clone());
        Ok(entries)
    }

    /// Notes in which `split` has lost its id, for a commit ahead of the rest. Its tasks then find
    /// that they are not wanted, and a run after a crash finds that it must still start over.
    pub(crate) fn notes_disowning(&self, split: &SplitNote) -> Result<StoredCheckpoint> {
        let split = Some(SplitNote { id: String::new(), ..*split });
        let notes = Notes { sink: self.notes.sink.clone(), split, ..Notes::default() };
        Ok(StoredCheckpoint::from([(NOTES.into(), serde_json::to_string(&notes)?)]))
    }

    fn pending_ddl_entry(&self) -> Result<(String, String)> {
        Ok((PENDING_DDL.into(), serde_json::to_string(&Vec::from_iter(&self.pending_ddl))?))
    }
}

/// The entries that a commit of mere rows leaves alone.
pub(crate) fn about_tables(stored: &StoredCheckpoint) -> impl Iterator<Item = (&String, &String)> {
    stored.iter().filter(|(name, _)| *name != LOG)
}

/// Only the notes, if they are there and can be read.
pub(crate) fn read_notes(stored: &StoredCheckpoint) -> Option<Notes> {
    serde_json::from_str(stored.get(NOTES)?).ok()
}

/// Stored names and digests rely on it, so it must not change.
pub(crate) fn hash(value: &serde_json::Value) -> String {
    format!("{:032x}", xxh3_128(value.to_string().as_bytes()))
}

fn check_format(stored: &StoredCheckpoint) -> Result<(), Diagnostic> {
    let log = parse::<serde_json::Value>(stored, LOG).unwrap_or_default();
    Diagnostic::check_format("the job's progress", log["format_version"].as_u64(), FORMAT_VERSION)
}

fn parse<T: DeserializeOwned + Default>(
    stored: &StoredCheckpoint,
    name: &str,
) -> serde_json::Result<T> {
    stored.get(name).map_or(Ok(T::default()), |text| serde_json::from_str(text))
}

fn parse_all<T: DeserializeOwned>(
    stored: &StoredCheckpoint,
    prefix: &str,
) -> serde_json::Result<BTreeMap<TableId, T>> {
    let entries = stored.iter().filter(|(name, _)| name.starts_with(prefix));
    entries.map(|(_, text)| serde_json::from_str::<(TableId, T)>(text)).collect()
}

fn write_changes<T: Serialize>(
    ledger: &mut Ledger<T>,
    prefix: &str,
    entries: &mut StoredCheckpoint,
) -> serde_json::Result<()> {
    for (id, entry) in ledger.take_changes() {
        let text = entry.map(|entry| serde_json::to_string(&(&id, entry))).transpose()?;
        let name = format!("{prefix}{}", hash(&json!([id.database, id.table])));
        entries.insert(name, text.unwrap_or_default());
    }
    Ok(())
}
