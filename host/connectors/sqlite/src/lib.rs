//! SQLite as a sink. Table `db.t` is `db_t`, and all that a job writes between two commits is one
//! transaction.

mod alter;
mod checkpoint;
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
    Alteration, Browse, Capabilities, Catalog, CheckpointStore, Connector, Diagnostic, JobFacts,
    Key, OptionKind, Options, Outline, Placement, Scan, Session, Sink, Spec, StoredCheckpoint,
    Table, TableId, Visit,
};
use millrace_sql::reactions;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};
use tokio::task::block_in_place;

use self::checkpoint::Lease;
use self::schema::Layout;

const QUOTE: millrace_sql::Quote = millrace_sql::Quote('"');
/// SQLite's name for the one database in a file.
const DATABASE: &str = "main";
const UNSIGNED_AS_TEXT: Key<bool> =
    Key::choice("big-unsigned", &[("error", false), ("text", true)]).or("error");
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Sqlite;

#[async_trait]
impl Connector<dyn Sink> for Sqlite {
    fn spec(&self) -> Spec {
        Spec::new("sqlite")
            .explained(include_str!("keys.txt"))
            .with(OptionKind::Address, &["path"])
            .with_typed(&[&UNSIGNED_AS_TEXT, &reactions::FIRES_TRIGGERS])
            .asking(&[("path", "copy.db")])
            .with_output(|_| Some("path"))
    }

    async fn connect(&self, options: &Options, _: &JobFacts) -> Result<Box<dyn Sink>> {
        Ok(Box::new(SqliteSink::new(options)?))
    }
}

#[derive(Clone)]
struct SqliteSink {
    path: PathBuf,
    layout: Layout,
    fires_triggers: bool,
}

impl SqliteSink {
    fn new(options: &Options) -> Result<Self, Diagnostic> {
        let layout = Layout { unsigned_as_text: UNSIGNED_AS_TEXT.read(options)? };
        // Absolute, so that SQLite takes no name for a URI or for `:memory:`.
        let path = options.output_path("path")?;
        Ok(SqliteSink { path, layout, fires_triggers: reactions::FIRES_TRIGGERS.read(options)? })
    }

    fn connect(&self, flags: OpenFlags) -> Result<Connection> {
        let connection =
            Connection::open_with_flags(&self.path, flags | OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, self.fires_triggers)?;
        Ok(connection)
    }

    /// A warning for each trigger of a table, unless triggers fire.
    fn skipped_triggers(&self, database: &Connection, table: &str) -> Result<Vec<String>> {
        if self.fires_triggers {
            return Ok(Vec::new());
        }
        let query =
            "SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE";
        let table_name = format!("the SQLite table `{table}`");
        let warning = |row: &rusqlite::Row| {
            let trigger = format!("the trigger `{}`", row.get::<_, String>(0)?);
            Ok(reactions::trigger_is_skipped(&table_name, &trigger))
        };
        Ok(database
            .prepare_cached(query)?
            .query_map([table], warning)?
            .collect::<Result<_, _>>()?)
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
impl Sink for SqliteSink {
    fn location(&self) -> String {
        format!("SQLite at {}", self.path.display())
    }

    fn capabilities(&self) -> Capabilities {
        // A file has one writer at a time.
        Capabilities { shares_location: false, ..Capabilities::DATABASE }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        self.layout.place(table, None)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        block_in_place(|| self.create_all(placements))
            .with_context(|| format!("cannot create the tables in {}", self.location()))
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        let opened = block_in_place(|| {
            self.path.parent().map(fs::create_dir_all).transpose()?;
            let lease = job.map(|job| Lease::take(&self.path, job)).transpose()?;
            writer::open(self.connect(OpenFlags::SQLITE_OPEN_CREATE)?, self.layout, lease)
        });
        Ok(Box::new(opened.with_context(|| format!("cannot write to {}", self.location()))?))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }

    fn scanner(&self) -> Option<Box<dyn Scan>> {
        Some(Box::new(self.clone()))
    }
}

#[async_trait]
impl Browse for SqliteSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        self.inspect(|database| {
            database
                .iter()
                .map(|connection| Ok((DATABASE.into(), read::tables(connection)?)))
                .collect()
        })
    }

    async fn outline(&mut self, id: &TableId) -> Result<Option<Outline>> {
        let name = if id.database == DATABASE { id.table.clone() } else { schema::table_name(id) };
        self.inspect(|database| {
            database.map_or(Ok(None), |connection| read::outline(connection, &name))
        })
    }
}

#[async_trait]
impl Catalog for SqliteSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let exists = |database: &Connection, id| {
            database.table_exists(None::<&str>, &*schema::table_name(id))
        };
        self.inspect(|database| {
            Ok(tables
                .iter()
                .map(|id| database.map_or(Ok(false), |connection| exists(connection, id)))
                .collect::<Result<_, _>>()?)
        })
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let any_row =
            |id| format!("SELECT EXISTS (SELECT 1 FROM {})", QUOTE.name(&schema::table_name(id)));
        let has_rows =
            |database: &Connection, id| Ok(database.query_row(&any_row(id), (), |row| row.get(0))?);
        self.inspect(|database| {
            tables
                .iter()
                .map(|id| database.map_or(Ok(false), |connection| has_rows(connection, id)))
                .collect()
        })
    }

    async fn size(&mut self, table: &TableId) -> Result<Option<u64>> {
        let query = "SELECT pgsize FROM dbstat WHERE name = ? AND aggregate = TRUE";
        let size = |database: &Connection| {
            database.query_row(query, [schema::table_name(table)], |row| row.get::<_, i64>(0))
        };
        self.inspect(|database| Ok(database.map(size).transpose()?.map(i64::unsigned_abs)))
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        self.inspect(|database| {
            let place = |table| {
                let mut placement = self.layout.place(table, database)?;
                if let Some(database) = database {
                    placement.warnings = self.skipped_triggers(database, &placement.name)?;
                }
                Ok(placement)
            };
            tables.iter().map(place).collect()
        })
    }

    /// Whoever may write to the file may do anything in it.
    async fn check(&mut self, _: &[Alteration]) -> Result<()> {
        if self.inspect(|database| {
            Ok(database.map(|connection| connection.is_readonly(DATABASE)).transpose()?)
        })? == Some(true)
        {
            return Err(Diagnostic::new(format!("{} is read-only", self.location()))
                .help("check the file's permissions")
                .into());
        }
        Ok(())
    }

    /// The archive is in the same file, which must not be read-only.
    async fn check_archive(&mut self, _: &TableId) -> Result<()> {
        self.check(&[]).await
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        let altered = block_in_place(|| -> Result<()> {
            let mut connection = self.connect(OpenFlags::empty())?;
            connection.pragma_update(None, "foreign_keys", false)?;
            if let Alteration::Custom { text, .. } = alteration {
                connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, true)?;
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
            Some(sqlite_error)
                if sqlite_error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) =>
            {
                Diagnostic::new(format!(
                    "cannot alter {} in {}: {sqlite_error}",
                    alteration.table(),
                    self.location()
                ))
                .help(millrace_sql::ALTER_BY_HAND)
                .into()
            }
            _ => error,
        })
    }
}

#[async_trait]
impl CheckpointStore for SqliteSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        self.inspect(|database| {
            database.map_or(Ok(StoredCheckpoint::new()), |file| checkpoint::read(file, job))
        })
    }

    /// SQLite lets one connection write at a time, so this needs no lease.
    async fn post(&mut self, job: &str, entries: &StoredCheckpoint) -> Result<()> {
        block_in_place(|| {
            let mut connection = self.connect(OpenFlags::SQLITE_OPEN_CREATE)?;
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            checkpoint::write(&transaction, job, entries)?;
            Ok(transaction.commit()?)
        })
    }
}

#[async_trait]
impl Scan for SqliteSink {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        self.inspect(|database| {
            database.map_or(Ok(()), |connection| read::scan(connection, &placement.table, visit))
        })
    }
}
