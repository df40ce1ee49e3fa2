//! SQLite as a sink. Table `db.t` is `db_t`, and all that a job writes between two commits is one
//! transaction.

mod progress;
mod schema;
mod writer;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Catalog, Diagnostic, Entries, Load, Options, Placement, Sink, Table};
use rusqlite::{Connection, OpenFlags};
use tokio::task::block_in_place;

use self::progress::Claim;
use self::schema::Layout;

const QUOTE: millrace_sql::Quote = millrace_sql::Quote('"');
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct SqliteSink {
    path: PathBuf,
    layout: Layout,
}

impl SqliteSink {
    /// `common` are the keys of `options` that are not the connector's.
    pub fn new(options: &Options, common: &[&str]) -> Result<Self, Diagnostic> {
        options.allow(&[common, &["path", "big-unsigned"]])?;
        let as_text = options.choice("big-unsigned", &[("error", false), ("text", true)])?;
        // Absolute, so that SQLite takes no name for a URI or for `:memory:`.
        let path = options.output_path("path")?;
        Ok(SqliteSink { path, layout: Layout { unsigned_as_text: as_text.unwrap_or(false) } })
    }

    fn connect(&self, flags: OpenFlags) -> Result<Connection> {
        let connection =
            Connection::open_with_flags(&self.path, flags | OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        Ok(connection)
    }

    fn place_all(&self, tables: &[Table]) -> Result<Vec<Placement>> {
        // Not read-only: after a crash, SQLite must roll its journal back before anything can read.
        let existing = self.path.exists().then(|| self.connect(OpenFlags::empty())).transpose()?;
        tables.iter().map(|table| self.layout.place(table, existing.as_ref())).collect()
    }

    fn create_all(&self, placements: &[Placement]) -> Result<()> {
        let mut connection = self.connect(OpenFlags::empty())?;
        let transaction = connection.transaction()?;
        for statement in placements
            .iter()
            .filter(|placement| !placement.exists)
            .flat_map(|placement| &placement.ddl)
        {
            transaction.execute(statement, ())?;
        }
        Ok(transaction.commit()?)
    }
}

#[async_trait]
impl Catalog for SqliteSink {
    fn location(&self) -> String {
        format!("SQLite at {}", self.path.display())
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        block_in_place(|| self.place_all(tables)).map_err(|error| {
            match error.downcast::<rusqlite::Error>() {
                Ok(error) => Diagnostic::new(format!("cannot open {}: {error}", self.location()))
                    .help("`path` must name a SQLite file, or one that does not exist yet")
                    .into(),
                Err(error) => error,
            }
        })
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        block_in_place(|| self.create_all(placements))
            .with_context(|| format!("cannot create the tables in {}", self.location()))
    }
}

#[async_trait]
impl Sink for SqliteSink {
    async fn progress(&mut self, job: &str) -> Result<Entries> {
        if !self.path.exists() {
            return Ok(Entries::new());
        }
        block_in_place(|| progress::read(&self.connect(OpenFlags::empty())?, job))
    }

    async fn open(&mut self, placements: &[Placement], job: Option<&str>) -> Result<Box<dyn Load>> {
        let opened = block_in_place(|| {
            self.path.parent().map(fs::create_dir_all).transpose()?;
            let claim = job.map(|job| Claim::take(&self.path, job)).transpose()?;
            writer::open(
                self.connect(OpenFlags::SQLITE_OPEN_CREATE)?,
                self.layout,
                placements,
                claim,
            )
        });
        Ok(Box::new(opened.with_context(|| format!("cannot write to {}", self.location()))?))
    }
}
