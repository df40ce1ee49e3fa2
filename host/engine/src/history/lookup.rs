//! Finds open versions: by the sink's own index, or else in a mirror that is loaded once.

use std::iter::repeat_n;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use async_trait::async_trait;
use millrace_model::{Cells, Column, Operation, Placement, Scan, ScannedRow, Sieve, Visit, Writer};
use tokio::sync::Mutex;

use super::layout::{OPEN, VERSION_KEY, version_keys};
use crate::runtime::cpu::compute;
use crate::runtime::keys::keyed;
use crate::runtime::mirror::{Link, Loader, Mirror};
use crate::runtime::scanned::respell_row;
use crate::runtime::spill::{Cell, RowQueue, join_cells, scratch_error};

pub(super) struct Finder {
    way: Mutex<Way>,
    folder: PathBuf,
}

enum Way {
    /// Nothing has been looked up or written yet.
    Undecided(Box<dyn Scan>),
    Index,
    Mirror(Box<Mirror>),
}

impl Finder {
    pub(super) fn new(scanner: Box<dyn Scan>, folder: PathBuf) -> Self {
        Finder { way: Way::Undecided(scanner).into(), folder }
    }

    /// The rows of `stored` that have the keys of `sought`, which differ from each other.
    pub(super) async fn open_versions(
        &self,
        writer: &mut dyn Writer,
        stored: &Placement,
        sought: &RecordBatch,
    ) -> Result<Vec<Vec<Cell>>> {
        let (schema, mut found) = (&stored.table.schema, Vec::new());
        let (key, mut way) = (schema.key_columns(), self.way.lock().await);
        if let Way::Undecided(scanner) = &mut *way {
            let has_index = match writer.keyed() {
                Some(writer) => writer.index(stored, &key).await?,
                None => false,
            };
            *way = match has_index {
                true => Way::Index,
                false => Way::Mirror(Box::new(self.load(&mut **scanner, stored).await?)),
            };
        }
        if let Way::Mirror(mirror) = &mut *way {
            let (cells, mut queue) = (Cells::of(sought, schema), RowQueue::new(&self.folder));
            let key_of = |row| {
                join_cells(&Vec::from_iter(key.iter().map(|&part| cells[part].get(row).cell())))
            };
            compute(|| {
                mirror.find(0, &Vec::from_iter((0..sought.num_rows()).map(key_of)), &mut queue)
            })?;
            let mut rows = queue.finish(schema.columns.len())?;
            while let Some(page) = Some(rows.take()?).filter(|page| !page.is_empty()) {
                found.extend(page);
            }
            return Ok(found);
        }
        drop(way);
        let mut visit = |mut row: ScannedRow| {
            respell_row(&mut row.cells, schema);
            found.push(row.cells);
            Ok(())
        };
        keyed(writer)?.find(stored, &key, sought, &mut visit).await?;
        Ok(found)
    }

    async fn load(&self, scanner: &mut dyn Scan, stored: &Placement) -> Result<Mirror> {
        let schema = &stored.table.schema;
        let links = vec![Link { columns: schema.key_columns(), folds: false }];
        let mut mirror = Mirror::new(schema, None, links, &self.folder)
            .with_context(|| scratch_error(&self.folder))?;
        let mut loader = Loader::default();
        let mut visit = |row: ScannedRow| match is_open(row.cells.last()) {
            true => loader.add(row, &mut mirror),
            false => Ok(()),
        };
        scanner.scan(stored, &mut visit).await?;
        loader.finish(&mut mirror).map(|()| mirror)
    }

    /// The sink has been given these versions, and has then lost the `ended` open ones.
    pub(super) async fn note(&self, written: &RecordBatch, ended: &RecordBatch) -> Result<()> {
        let Way::Mirror(mirror) = &mut *self.way.lock().await else { return Ok(()) };
        let is_open =
            BooleanArray::from_iter(version_keys(written).iter().map(|key| Some(*key == OPEN)));
        let opened = filter_record_batch(written, &is_open)?;
        for (rows, operation) in [(&opened, Operation::Insert), (ended, Operation::Delete)] {
            let applied = compute(|| mirror.apply(rows, repeat_n(operation, rows.num_rows())));
            applied.with_context(|| scratch_error(&self.folder))?;
        }
        Ok(())
    }
}

fn is_open(version_key: Option<&Cell>) -> bool {
    version_key.is_some_and(|cell| cell.as_deref() == Some(b"0"))
}

/// Scans a history as a table of its present rows.
pub(super) struct OpenVersions {
    whole: Box<dyn Scan>,
    version_key: Vec<Column>,
}

impl OpenVersions {
    pub(super) fn new(whole: Box<dyn Scan>, stored: &Placement) -> Self {
        OpenVersions {
            whole,
            version_key: Vec::from_iter(stored.table.schema.column(VERSION_KEY).cloned()),
        }
    }

    async fn read(
        &mut self,
        present: &Placement,
        sieve: Option<&Arc<Sieve>>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let mut placement = present.clone();
        placement.table.schema.columns.extend(self.version_key.clone());
        let mut visit = |mut row: ScannedRow| {
            if is_open(row.cells.pop().as_ref()) { visit(row) } else { Ok(()) }
        };
        match sieve {
            Some(sieve) => self.whole.scan_sieved(&placement, sieve, &mut visit).await,
            None => self.whole.scan(&placement, &mut visit).await,
        }
    }
}

#[async_trait]
impl Scan for OpenVersions {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        self.read(placement, None, visit).await
    }

    fn sieves(&self) -> bool {
        self.whole.sieves()
    }

    async fn scan_sieved(
        &mut self,
        placement: &Placement,
        sieve: &Arc<Sieve>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        self.read(placement, Some(sieve), visit).await
    }
}
