//! PostgreSQL as a source, reached through `psql` so that no expectation comes from our code.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::{Job, Outcome, Sink, repository, signal, sorted, variable, wait_until};

const PRINTING: &str = "-c datestyle=ISO -c timezone=UTC -c intervalstyle=postgres -c bytea_output=hex -c extra_float_digits=3 \
    -c standard_conforming_strings=on -c client_min_messages=error";

pub struct Cluster {
    pub port: String,
    pub data: PathBuf,
    /// Runs a cluster of one test's own, until its input is closed.
    owner: Option<Child>,
}

#[derive(Clone)]
pub struct Database {
    pub port: String,
    pub name: String,
}

impl Cluster {
    fn shared(name: &str) -> Self {
        Cluster {
            port: variable(&format!("{name}_PORT")),
            data: variable(&format!("{name}_DATA")).into(),
            owner: None,
        }
    }

    pub fn newest() -> Self {
        Cluster::shared("NEWEST")
    }

    pub fn oldest() -> Self {
        Cluster::shared("OLDEST")
    }

    /// For a test that changes the server, or holds a transaction open, for which every new slot waits.
    pub fn own(settings: &[&str]) -> Self {
        let mut owner = Command::new("scripts/with-postgres")
            .args(["wal_level=logical", "wal_writer_delay=10ms", "fsync=off"])
            .args(settings)
            .args(["--", "sh", "-c", "echo $POSTGRES_PORT $POSTGRES_DATA; cat"])
            .current_dir(repository())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(owner.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (port, data) = line.split_once(' ').unwrap();
        Cluster { port: port.into(), data: data.into(), owner: Some(owner) }
    }

    /// Makes a database of a new name, and runs `sql` in it.
    #[track_caller]
    pub fn create(&self, stem: &str, sql: &str) -> Database {
        let name = format!("{stem}_{}_{}", self.port, std::process::id()).to_lowercase();
        self.admin().sql(&format!("CREATE DATABASE {name}"));
        let database = Database { port: self.port.clone(), name };
        database.sql(sql);
        database
    }

    pub fn admin(&self) -> Database {
        Database { port: self.port.clone(), name: "postgres".into() }
    }

    /// `-INT` is a fast shutdown, and `-QUIT` a crash. `meanwhile` gets the data folder.
    #[expect(clippy::zombie_processes, reason = "scripts/with-postgres ends it")]
    pub fn restart(&self, stopping: &str, meanwhile: impl FnOnce(&Path)) {
        let lock = self.data.join("postmaster.pid");
        signal(
            std::fs::read_to_string(&lock).unwrap().lines().next().unwrap().parse().unwrap(),
            stopping,
        );
        wait_until("the server is gone", || !lock.exists());
        meanwhile(&self.data);
        Command::new("bash")
            .arg(self.data.with_extension("start"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        wait_until("the server is back", || self.admin().try_sql("SELECT").is_ok());
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.owner.iter_mut().for_each(|owner| drop(owner.wait()));
    }
}

impl Database {
    /// An empty one of the same name, in the server of the PostgreSQL sink.
    pub fn new_target(&self) -> Database {
        let port = variable("POSTGRES_PORT");
        Database { port: port.clone(), name: "postgres".into() }
            .sql(&format!("CREATE DATABASE {}", self.name));
        Database { port, name: self.name.clone() }
    }

    /// For a source or a sink, in flow style.
    pub fn keys(&self) -> String {
        format!(
            "type: postgres, hostname: 127.0.0.1, port: {}, username: postgres, database: {}",
            self.port, self.name
        )
    }

    /// A job that follows the schema `public` in batch mode, unless `rest` has a `pipeline:`.
    pub fn following(&self, sink: &str, rest: &str) -> Job {
        let keys = format!(
            "type: postgres, hostname: 127.0.0.1, port: {}, username: postgres, slot.name: {}",
            self.port, self.name
        );
        let job = Job::following(&keys, &format!(r"{}.public.\.*", self.name), sink, rest);
        job.edit("scan.snapshot.lock-timeout: 2min, ", "");
        job
    }

    /// A job into a sink that all tests share, where its tables are in a database that is named like this one.
    pub fn following_into(&self, sink: Sink, rest: &str) -> Job {
        let route = format!(
            r"route: [{{ source-table: 'public.\.*', sink-table: '{}.<>', replace-symbol: '<>' }}]",
            self.name
        );
        self.following(&sink.keys(), &format!("{route}\n{rest}"))
    }

    pub fn client(&self, program: &str) -> Command {
        let mut client = Command::new(program);
        client.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGUSER", "postgres"),
            ("PGPORT", &self.port),
            ("PGDATABASE", &self.name),
            ("PGOPTIONS", PRINTING),
        ]);
        client
    }

    fn psql(&self) -> Command {
        let mut client = self.client("psql");
        client.args(["-XAtq", "-F", " ", "-P", "null=NULL", "-v", "ON_ERROR_STOP=1"]);
        client
    }

    /// Rows on lines, columns separated by spaces.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).unwrap_or_else(|error| panic!("{error}\nin {sql:.2000}"))
    }

    pub fn try_sql(&self, sql: &str) -> Result<String, String> {
        let outcome = Outcome::of(&mut self.psql(), sql);
        if outcome.status == Some(0) {
            Ok(outcome.stdout.trim_end_matches('\n').into())
        } else {
            Err(outcome.stderr)
        }
    }

    /// Runs `sql` in a transaction that stays open until the returned function commits it.
    pub fn begin(&self, sql: &str) -> impl FnOnce() + use<> {
        let mut client = self.psql().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(client.stdin.as_mut().unwrap(), "BEGIN; {sql}; SELECT 'begun';").unwrap();
        assert_eq!(
            BufReader::new(client.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
            "begun"
        );
        move || {
            writeln!(client.stdin.as_mut().unwrap(), "COMMIT;").unwrap();
            assert!(client.wait().unwrap().success());
        }
    }

    /// The columns and the rows of the tables in `public`, without partitions, as sorted lines.
    pub fn try_contents(&self) -> Result<Vec<String>, String> {
        let columns = "FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped JOIN pg_type t ON t.oid = atttypid \
            WHERE relnamespace = to_regnamespace('public') AND relkind IN ('r', 'p') AND NOT relispartition";
        // A composite, or an array of them, becomes text.
        let script = format!(
            "SELECT relname, attname, attnotnull, CASE WHEN EXISTS (SELECT FROM pg_type WHERE oid IN (t.oid, t.typelem) AND typtype = 'c') \
             THEN 'text' ELSE format_type(atttypid, atttypmod) END {columns}; \
             SELECT format('SELECT %L, %s FROM %s %s', relname, string_agg(quote_ident(attname), ', ' ORDER BY attname), \
             CASE relkind WHEN 'r' THEN 'ONLY' END, c.oid::regclass) {columns} GROUP BY c.oid \\gexec"
        );
        Ok(sorted(&self.try_sql(&script)?))
    }

    #[track_caller]
    pub fn assert_equals(&self, source: &Database) {
        let (expected, actual) = (source.try_contents().unwrap(), self.try_contents().unwrap());
        let only_in = |these: &[String], those: &[String]| {
            Vec::from_iter(
                these
                    .iter()
                    .filter(|line| those.binary_search(line).is_err())
                    .take(3)
                    .map(|line| format!("{line:.2500}")),
            )
        };
        assert!(
            !expected.is_empty() && expected == actual,
            "{}: the target lacks {:#?} and has {:#?}",
            self.name,
            only_in(&expected, &actual),
            only_in(&actual, &expected)
        );
    }

    /// How much log its slots have not acknowledged.
    pub fn slot_lag(&self) -> i64 {
        self.sql("SELECT max(pg_current_wal_lsn() - confirmed_flush_lsn) FROM pg_replication_slots WHERE database = current_database()").parse().unwrap()
    }
}
