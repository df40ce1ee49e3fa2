//! SQLite as a sink. Table `db.t` is `db_t`, and all that a job writes between two commits is one
//! transaction.

mod alter;
mod progress;
mod read;
mod schema;
mod writer;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Abilities, Alteration, Browse, Catalog, Diagnostic, Entries, Load, Options, Outline, Placement,
    Sink, Table, TableId, Visit,
};
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};
use tokio::task::block_in_place;

use self::progress::Claim;
use self::schema::Layout;

const QUOTE: millrace_sql::Quote = millrace_sql::Quote('"');
/// SQLite's name for the one database in a file.
const DATABASE: &str = "main";
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct SqliteSink {
    path: PathBuf,
    layout: Layout,
}

impl SqliteSink {
    pub fn keys() -> Vec<&'static str> {
        vec!["path", "big-unsigned"]
    }

    /// `common` are the keys of `options` that are not the connector's.
    pub fn new(options: &Options, common: &[&str]) -> Result<Self, Diagnostic> {
        options.allow(&[common, &Self::keys()])?;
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

    /// Runs `read` on the database, if there is one.
    fn inspect<T>(&self, read: impl FnOnce(Option<&Connection>) -> Result<T>) -> Result<T> {
        let result = block_in_place(|| {
            // Not read-only: after a crash, SQLite must roll its journal back before anything can read.
            let existing =
                self.path.exists().then(|| self.connect(OpenFlags::empty())).transpose()?;
            read(existing.as_ref())
        });
        result.map_err(|error| match error.downcast::<rusqlite::Error>() {
            Ok(error) => Diagnostic::new(format!("cannot open {}: {error}", self.location()))
                .help("`path` must name a SQLite file, or one that does not exist yet")
                .into(),
            Err(error) => error,
        })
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
impl Browse for SqliteSink {
    fn location(&self) -> String {
        format!("SQLite at {}", self.path.display())
    }

    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        self.inspect(|database| {
            database.iter().map(|own| Ok((DATABASE.into(), read::tables(own)?))).collect()
        })
    }

    async fn outline(&mut self, id: &TableId) -> Result<Option<Outline>> {
        let name = if id.database == DATABASE { id.table.clone() } else { schema::table_name(id) };
        self.inspect(|database| database.map_or(Ok(None), |own| read::outline(own, &name)))
    }
}

#[async_trait]
impl Catalog for SqliteSink {
    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let any_row =
            |id| format!("SELECT EXISTS (SELECT 1 FROM {})", QUOTE.name(&schema::table_name(id)));
        let has_rows =
            |database: &Connection, id| Ok(database.query_row(&any_row(id), (), |row| row.get(0))?);
        self.inspect(|database| {
            tables.iter().map(|id| database.map_or(Ok(false), |own| has_rows(own, id))).collect()
        })
    }

    /// Whoever may write to the file may do anything in it.
    async fn check(&mut self, _: &[Alteration]) -> Result<()> {
        if self
            .inspect(|database| Ok(database.map(|own| own.is_readonly(DATABASE)).transpose()?))?
            == Some(true)
        {
            return Err(Diagnostic::new(format!("{} is read-only", self.location()))
                .help("check the file's permissions")
                .into());
        }
        Ok(())
    }

    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let exists = |database: &Connection, id| {
            database.table_exists(None::<&str>, &*schema::table_name(id))
        };
        self.inspect(|database| {
            Ok(tables
                .iter()
                .map(|id| database.map_or(Ok(false), |own| exists(own, id)))
                .collect::<Result<_, _>>()?)
        })
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        self.layout.place(table, None)
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        self.inspect(|database| {
            tables.iter().map(|table| self.layout.place(table, database)).collect()
        })
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        let altered = block_in_place(|| -> Result<()> {
            let mut connection = self.connect(OpenFlags::empty())?;
            connection.pragma_update(None, "foreign_keys", false)?;
            if let Alteration::Custom { text, .. } = alteration {
                // The error's own text would repeat the statement, which may hold a secret.
                let reason = |error| match error {
                    rusqlite::Error::SqlInputError { msg, .. } => msg,
                    other => other.to_string(),
                };
                let failure = |error| {
                    Diagnostic::new(format!(
                        "`custom-sql` failed in {}: {}",
                        self.location(),
                        reason(error)
                    ))
                };
                return Ok(connection.execute_batch(text).map_err(failure)?);
            }
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            self.layout.alter(&transaction, alteration)?;
            Ok(transaction.commit()?)
        });
        altered.map_err(|error| match error.downcast_ref::<rusqlite::Error>() {
            Some(own) if own.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) => {
                Diagnostic::new(format!(
                    "cannot alter {} in {}: {own}",
                    alteration.table(),
                    self.location()
                ))
                .help(millrace_sql::ALTER_BY_HAND)
                .into()
            }
            _ => error,
        })
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        block_in_place(|| self.create_all(placements))
            .with_context(|| format!("cannot create the tables in {}", self.location()))
    }
}

#[async_trait]
impl Sink for SqliteSink {
    fn abilities(&self) -> Abilities {
        // A file has one writer at a time.
        Abilities { shares_location: false, ..Abilities::DATABASE }
    }

    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        self.inspect(|database| {
            database.map_or(Ok(()), |own| read::scan(own, &placement.table, visit))
        })
    }

    async fn progress(&mut self, job: &str) -> Result<Entries> {
        if !self.path.exists() {
            return Ok(Entries::new());
        }
        block_in_place(|| progress::read(&self.connect(OpenFlags::empty())?, job))
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>> {
        let opened = block_in_place(|| {
            self.path.parent().map(fs::create_dir_all).transpose()?;
            let claim = job.map(|job| Claim::take(&self.path, job)).transpose()?;
            writer::open(self.connect(OpenFlags::SQLITE_OPEN_CREATE)?, self.layout, claim)
        });
        Ok(Box::new(opened.with_context(|| format!("cannot write to {}", self.location()))?))
    }
}
