//! What writers leave for the next commit: new files, and the keys of the rows that they replace.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use iceberg::spec::{DataFile, NestedFieldRef};
use millrace_model::TableId;
use uuid::Uuid;

use crate::catalog::Loaded;
use crate::contents::Member;
use crate::keys::{Keys, Span};
use crate::storage::Storage;

/// How many keys all layers together hold in memory, at 16 bytes each.
const MOST_HELD_KEYS: usize = 250_000;

/// New rows, and the older ones that they replace.
pub(crate) struct Layer {
    /// The table and its schema, as they were when the files were written.
    pub(crate) version: (Uuid, i32),
    pub(crate) storage: Arc<Storage>,
    pub(crate) files: Vec<Member>,
    /// Empty for a table without a key.
    pub(crate) key: Vec<NestedFieldRef>,
    /// `None` for a copy, which replaces the keys that its files have.
    pub(crate) doomed: Option<Doomed>,
}

/// The keys that changes have written or deleted.
pub(crate) struct Doomed {
    pub(crate) span: Option<Span>,
    hashes: Hashes,
}

enum Hashes {
    Held(Vec<u128>),
    Stored { file: Arc<File>, offset: u64, count: usize },
}

impl Doomed {
    pub(crate) fn hashes(&self) -> Result<Vec<u128>> {
        match &self.hashes {
            Hashes::Held(hashes) => Ok(hashes.clone()),
            Hashes::Stored { file, offset, count } => {
                let mut words = vec![[0; 16]; *count];
                file.read_exact_at(words.as_flattened_mut(), *offset)?;
                Ok(words.into_iter().map(u128::from_ne_bytes).collect())
            }
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Layers(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    /// Each table's, the oldest first.
    layers: BTreeMap<TableId, Vec<Arc<Layer>>>,
    held_keys: usize,
    /// Takes the keys that are not held. It has no name, and so vanishes with the process.
    scratch: Option<Arc<File>>,
}

impl Pending {
    fn keep(&mut self, Keys { hashes, span }: Keys) -> std::io::Result<Doomed> {
        let count = hashes.len();
        if self.held_keys + count <= MOST_HELD_KEYS {
            self.held_keys += count;
            return Ok(Doomed { span, hashes: Hashes::Held(hashes.into_iter().collect()) });
        }
        let file = match &self.scratch {
            Some(file) => file.clone(),
            None => self.scratch.insert(tempfile::tempfile()?.into()).clone(),
        };
        let offset = file.metadata()?.len();
        (&*file)
            .write_all(Vec::from_iter(hashes.into_iter().map(u128::to_ne_bytes)).as_flattened())?;
        Ok(Doomed { span, hashes: Hashes::Stored { file, offset, count } })
    }
}

impl Layers {
    fn lock(&self) -> MutexGuard<'_, Pending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `doomed` is `None` for a copy.
    pub(crate) fn add(
        &self,
        Loaded { id, metadata, storage, .. }: &Loaded,
        key: Vec<NestedFieldRef>,
        files: Vec<DataFile>,
        doomed: Option<Keys>,
    ) -> Result<()> {
        let (mut pending, spec) = (self.lock(), metadata.default_partition_spec_id());
        let doomed = doomed.map(|keys| pending.keep(keys)).transpose();
        let layer = Layer {
            version: (metadata.uuid(), metadata.current_schema_id()),
            files: files.into_iter().map(|file| Member::added(file, spec)).collect(),
            storage: storage.clone(),
            key,
            doomed: doomed.context("cannot keep scratch data in the temporary folder")?,
        };
        pending.layers.entry(id.clone()).or_default().push(layer.into());
        Ok(())
    }

    pub(crate) fn of(&self, id: &TableId) -> Vec<Arc<Layer>> {
        self.lock().layers.get(id).cloned().unwrap_or_default()
    }

    pub(crate) fn take(&self) -> BTreeMap<TableId, Vec<Arc<Layer>>> {
        std::mem::take(&mut *self.lock()).layers
    }
}
