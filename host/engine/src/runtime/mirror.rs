//! A scratch copy of one target's present rows, for finding them by other columns than their key
//! where the sink has no index to do that. It holds only what the target holds, and vanishes with the process.

use std::fs;
use std::path::Path;

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Cells, Operation, ScannedRow, Schema};
use rusqlite::{Connection, ToSql, params, params_from_iter};

use super::cpu::compute;
use super::scanned::{respell_row, to_batch};
use super::spill::{Cell, PAGE_BYTES, PAGE_ROWS, RowQueue, join_cells};

/// Columns by which rows are found.
#[derive(Clone, PartialEq)]
pub(crate) struct Link {
    pub(crate) columns: Vec<usize>,
    /// Different spellings of their values can be equal, and must each be given an identity.
    pub(crate) folds: bool,
}

pub(crate) struct Mirror {
    database: Connection,
    schema: Schema,
    shard_column: Option<usize>,
    pub(crate) links: Vec<Link>,
    /// It has been loaded with all of the target's rows.
    pub(crate) is_whole: bool,
    pub(crate) searches: usize,
    upsert: String,
    /// The truncations of a change log that is being loaded: each one's shard and sequence number.
    truncations: Vec<(Cell, i64)>,
}

impl Mirror {
    /// `schema` has a key.
    pub(crate) fn new(
        schema: &Schema,
        shard_column: Option<usize>,
        links: Vec<Link>,
        folder: &Path,
    ) -> Result<Self> {
        fs::create_dir_all(folder)?;
        // The file loses its name at the end of this function, and without a journal SQLite does not miss it.
        let file = tempfile::NamedTempFile::new_in(folder)?;
        let database = Connection::open(file.path())?;
        let columns = String::from_iter((0..links.len()).map(|link| format!(", link{link}")));
        database.execute_batch(&format!(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = -16384; BEGIN;
             CREATE TABLE rows (key UNIQUE, sequence, shard, cells{columns});
             CREATE TABLE spellings (link, spelling, identity, PRIMARY KEY (link, spelling)) WITHOUT ROWID;
             CREATE INDEX by_identity ON spellings (link, identity)"
        ))?;
        let values = ", ?".repeat(links.len());
        let upsert = format!(
            "REPLACE INTO rows SELECT ?1, ?2, ?3, ?4{values} WHERE NOT EXISTS (SELECT 1 FROM rows WHERE key = ?1 AND sequence > ?2)"
        );
        Ok(Mirror {
            database,
            schema: schema.clone(),
            shard_column,
            links,
            is_whole: false,
            searches: 0,
            upsert,
            truncations: Vec::new(),
        })
    }

    /// Takes rows of a table, or entries of a change log in any order, each with its operation and sequence number.
    fn load(
        &mut self,
        rows: &RecordBatch,
        changes: impl Iterator<Item = (Operation, u64)>,
    ) -> Result<()> {
        let (cells, key) = (Cells::of(rows, &self.schema), self.schema.key_columns());
        let mut upsert = self.database.prepare_cached(&self.upsert)?;
        let mut spell =
            self.database.prepare_cached("INSERT OR IGNORE INTO spellings VALUES (?, ?, NULL)")?;
        for (row, (operation, sequence)) in changes.enumerate() {
            let row = Vec::from_iter(cells.iter().map(|cells| cells.get(row).cell()));
            let (shard, sequence) =
                (self.shard_column.and_then(|column| row[column].clone()), sequence as i64);
            if operation == Operation::Truncate {
                self.truncations.push((shard, sequence));
                continue;
            }
            let pick = |columns: &[usize]| join_cells(columns.iter().map(|&column| &row[column]));
            let has_values = |link: &&Link| {
                operation.adds() && link.columns.iter().all(|&column| row[column].is_some())
            };
            let links = Vec::from_iter(
                self.links
                    .iter()
                    .map(|link| Some(link).filter(has_values).map(|link| pick(&link.columns))),
            );
            let (key, content) = (pick(&key), operation.adds().then(|| join_cells(&row)));
            let fixed: [&dyn ToSql; 4] = [&key, &sequence, &shard, &content];
            upsert.execute(params_from_iter(
                fixed.into_iter().chain(links.iter().map(|link| link as &dyn ToSql)),
            ))?;
            for (link, spelling) in links
                .iter()
                .enumerate()
                .filter(|(link, spelling)| self.links[*link].folds && spelling.is_some())
            {
                spell.execute(params![link as i64, spelling])?;
            }
        }
        Ok(())
    }

    fn finish_loading(&mut self) -> Result<()> {
        for (shard, sequence) in std::mem::take(&mut self.truncations) {
            self.database.execute(
                "DELETE FROM rows WHERE sequence <= ?2 AND (?1 IS NULL OR shard = ?1)",
                (shard, sequence),
            )?;
        }
        for link in 0..self.links.len() {
            self.database.execute_batch(&format!(
                "CREATE INDEX IF NOT EXISTS by_link{link} ON rows (link{link}) WHERE link{link} IS NOT NULL"
            ))?;
        }
        Ok(())
    }

    /// Follows what is written to the target, in that order. It goes before whatever is loaded, even later.
    pub(crate) fn apply(
        &mut self,
        rows: &RecordBatch,
        operations: impl Iterator<Item = Operation>,
    ) -> Result<()> {
        self.load(rows, operations.map(|operation| (operation, i64::MAX as u64)))
    }

    /// Some of a link's spellings that have no identity yet, each as its joined cells.
    pub(crate) fn unidentified(&self, link: usize) -> Result<Vec<Vec<u8>>> {
        let query = "SELECT spelling FROM spellings INDEXED BY by_identity WHERE link = ? AND identity IS NULL LIMIT 8192";
        Ok(self
            .database
            .prepare_cached(query)?
            .query_map([link as i64], |row| row.get(0))?
            .collect::<Result<_, _>>()?)
    }

    pub(crate) fn identify(
        &self,
        link: usize,
        spellings: &[Vec<u8>],
        identities: &[Vec<u8>],
    ) -> Result<()> {
        let mut update = self
            .database
            .prepare_cached("UPDATE spellings SET identity = ? WHERE link = ? AND spelling = ?")?;
        for (spelling, identity) in spellings.iter().zip(identities) {
            update.execute((identity, link as i64, spelling))?;
        }
        Ok(())
    }

    /// Each of `sought` is an identity if the link folds, and otherwise its joined cells.
    pub(crate) fn find(&self, link: usize, sought: &[Vec<u8>], found: &mut RowQueue) -> Result<()> {
        let mut query = self.database.prepare_cached(&match self.links[link].folds {
            true => format!(
                "SELECT cells FROM spellings INDEXED BY by_identity CROSS JOIN rows ON link{link} = spelling WHERE link = {link} AND identity = ?"
            ),
            false => format!("SELECT cells FROM rows WHERE link{link} = ?"),
        })?;
        for value in sought {
            let mut rows = query.query([value])?;
            while let Some(row) = rows.next()? {
                found.push(row.get_ref(0)?.as_blob()?)?;
            }
        }
        Ok(())
    }
}

/// Fills a mirror from a scan, a page at a time.
#[derive(Default)]
pub(crate) struct Loader {
    page: Vec<ScannedRow>,
    bytes: usize,
}

impl Loader {
    pub(crate) fn add(&mut self, mut row: ScannedRow, mirror: &mut Mirror) -> Result<()> {
        respell_row(&mut row.cells, &mirror.schema);
        self.bytes += row.cells.iter().flatten().map(Vec::len).sum::<usize>();
        self.page.push(row);
        if self.page.len() < PAGE_ROWS && self.bytes < PAGE_BYTES {
            Ok(())
        } else {
            self.load_page(mirror)
        }
    }

    pub(crate) fn finish(mut self, mirror: &mut Mirror) -> Result<()> {
        self.load_page(mirror)?;
        compute(|| mirror.finish_loading())
    }

    fn load_page(&mut self, mirror: &mut Mirror) -> Result<()> {
        self.bytes = 0;
        let rows =
            to_batch(&mirror.schema, &Vec::from_iter(self.page.iter().map(|row| &row.cells[..])))?;
        let changes = self.page.drain(..).map(|row| row.change.unwrap_or((Operation::Snapshot, 0)));
        compute(|| mirror.load(&rows, changes))
    }
}
