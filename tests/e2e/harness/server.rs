//! The MySQL servers, reached through the `mysql` client so that no expectation comes from our code.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Clone, Copy)]
pub struct Server(&'static str);

pub const SOURCE: Server = Server("SOURCE");
/// Allows LOAD DATA LOCAL.
pub const TARGET: Server = Server("TARGET");
/// Does not allow LOAD DATA LOCAL.
pub const MYSQL80: Server = Server("MYSQL80");
pub const MYSQL9: Server = Server("MYSQL9");
pub const MYSQL57: Server = Server("MYSQL57");
pub const MARIADB: Server = Server("MARIADB");
pub const MARIADB_REPLICA: Server = Server("MARIADB_REPLICA");
/// For the one test that fails over, purges, and changes global settings.
pub const PRIMARY: Server = Server("PRIMARY");
pub const REPLICA: Server = Server("REPLICA");
/// For the tests that reset or replace the binlog, which take turns through [`Server::reserve`].
pub const RESTORED: Server = Server("RESTORED");
/// Its tests change global settings, and take turns as well.
pub const NO_GTIDS: Server = Server("NO_GTIDS");

impl Server {
    /// Keeps other tests that reserve a server waiting.
    pub fn reserve() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        TURN.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn variable(self, suffix: &str) -> String {
        super::variable(&format!("{}_{suffix}", self.0))
    }

    pub fn port(self) -> String {
        self.variable("PORT")
    }

    /// Its keys for a pipeline file, in flow style.
    pub fn keys(self) -> String {
        self.keys_for("root")
    }

    pub fn keys_for(self, user: &str) -> String {
        format!("type: mysql, hostname: 127.0.0.1, port: {}, username: {user}", self.port())
    }

    /// A client that has been given `sql`, and stays connected until its input is closed.
    pub fn session(self, sql: &str) -> Child {
        let mut client = Command::new("mysql")
            .args([
                "--no-defaults",
                "-h127.0.0.1",
                "-uroot",
                "-NBn",
                // A handshake would take longer than most statements.
                "--ssl-mode=DISABLED",
                "--comments",
                "--default-character-set=utf8mb4",
            ])
            .args([
                "--max-allowed-packet=1G",
                "--init-command=SET NAMES utf8mb4, sql_mode = 'STRICT_ALL_TABLES', time_zone = '+00:00'",
            ])
            .arg(format!("-P{}", self.port()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        // A client that has failed says so through its exit status.
        let _ = writeln!(client.stdin.as_mut().unwrap(), "{sql}");
        client
    }

    /// Rows on lines, columns separated by tabs.
    #[track_caller]
    pub fn sql(self, sql: &str) -> String {
        self.try_sql(sql).unwrap_or_else(|error| panic!("{error}\nin {sql:.2000}"))
    }

    pub fn try_sql(self, sql: &str) -> Result<String, String> {
        let output = self.session(sql).wait_with_output().unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').into()),
            false => Err(String::from_utf8_lossy(&output.stderr).into()),
        }
    }

    /// As in `binlog.000003:157`. Other tests move it at any time.
    pub fn log_end(self) -> String {
        self.sql("SHOW BINARY LOG STATUS").split('\t').take(2).collect::<Vec<_>>().join(":")
    }

    /// The id of the connection that has claimed a job in this sink, or `NULL`.
    pub fn lock_holder(self, job: &str) -> String {
        self.sql(&format!(
            "SELECT IS_USED_LOCK(SHA2(CONCAT('`_millrace`.`_millrace_progress`', '{job}'), 224))"
        ))
    }

    /// Makes `database` anew, and runs `sql` in it.
    #[track_caller]
    pub fn create(self, database: &str, sql: &str) {
        self.claim(database);
        self.sql(&format!("DROP DATABASE IF EXISTS {database}; CREATE DATABASE {database} CHARSET utf8mb4; USE {database};\n{sql}"));
    }

    /// Two tests with one database would fail only when they happen to run together.
    #[track_caller]
    fn claim(self, database: &str) {
        static OWNERS: Mutex<BTreeMap<(&str, String), String>> = Mutex::new(BTreeMap::new());
        let Some(test) = std::thread::current().name().map(String::from) else { return };
        let owner =
            OWNERS.lock().unwrap().entry((self.0, database.into())).or_insert(test.clone()).clone();
        assert_eq!(owner, test, "both tests make the database {database}");
    }

    pub fn drop(self, database: &str) {
        self.sql(&format!("DROP DATABASE IF EXISTS {database}"));
    }

    pub fn has_database(self, database: &str) -> bool {
        !self
            .sql(&format!(
                "SELECT 1 FROM information_schema.SCHEMATA WHERE SCHEMA_NAME = '{database}'"
            ))
            .is_empty()
    }

    /// Kills the server, starts it again with the same options, and waits for it.
    pub fn crash(self) {
        self.crash_and(|_| ());
    }

    /// The same, and `meanwhile` gets the data folder while the server is down.
    #[expect(clippy::zombie_processes, reason = "scripts/with-mysql ends it")]
    pub fn crash_and(self, meanwhile: impl FnOnce(&Path)) {
        let process = std::fs::read_to_string(self.variable("DATA") + ".pid").unwrap();
        let read = || {
            std::fs::read_to_string(format!("/proc/{}/cmdline", process.trim())).unwrap_or_default()
        };
        let command = read();
        super::signal(process.trim().parse().unwrap(), "-KILL");
        super::wait_until("the server is gone", || read().is_empty());
        std::thread::sleep(std::time::Duration::from_secs(1));
        // A zombie would pass for a server that still has the socket.
        let _ = std::fs::remove_file(self.variable("DATA") + ".sock.lock");
        meanwhile(Path::new(&self.variable("DATA")));
        let mut words = command.split_terminator('\0');
        Command::new(words.next().unwrap())
            .args(words)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        super::wait_until("the server is back", || self.session("DO 1;").wait().unwrap().success());
    }

    /// Makes a user without a password.
    pub fn user(self, name: &str, grants: &[&str]) {
        let grants: String =
            grants.iter().map(|grant| format!("GRANT {grant} TO {name};")).collect();
        self.sql(&format!("DROP USER IF EXISTS {name}; CREATE USER {name}; {grants}"));
    }

    /// A table's columns as `name type [NULL]`, separated by commas.
    pub fn columns(self, table: &str) -> String {
        self.sql(&format!(
            "SELECT GROUP_CONCAT(CONCAT_WS(' ', COLUMN_NAME, COLUMN_TYPE, IF(IS_NULLABLE = 'YES', 'NULL', NULL)) \
             ORDER BY ORDINAL_POSITION SEPARATOR ', ') FROM information_schema.COLUMNS \
             WHERE CONCAT(TABLE_SCHEMA, '.', TABLE_NAME) = '{table}'"
        ))
    }

    /// The base tables' columns, keys, comments and rows, as sorted lines.
    pub fn contents(self, database: &str) -> Vec<String> {
        self.try_contents(database).unwrap()
    }

    /// Fails if a table changes meanwhile.
    pub fn try_contents(self, database: &str) -> Result<Vec<String>, String> {
        let joined = format!(
            "JOIN information_schema.TABLES USING (TABLE_SCHEMA, TABLE_NAME) \
             WHERE TABLE_SCHEMA = '{database}' AND TABLE_TYPE = 'BASE TABLE'"
        );
        let schema = self.sql(&format!(
            "SELECT TABLE_NAME, TABLE_COLLATION, TABLE_COMMENT, ORDINAL_POSITION, COLUMN_NAME, COLUMN_TYPE, IS_NULLABLE, \
             COLLATION_NAME, SRS_ID, COLUMN_COMMENT, EXTRA LIKE '%INVISIBLE%' FROM information_schema.COLUMNS {joined}; \
             SELECT TABLE_NAME, INDEX_NAME, SEQ_IN_INDEX, COLUMN_NAME, NON_UNIQUE, SUB_PART, COLLATION, INDEX_TYPE, \
             INDEX_COMMENT, EXPRESSION FROM information_schema.STATISTICS {joined}"
        ));
        let selects = self.sql(&format!(
            "SET group_concat_max_len = 1000000; \
             SELECT CONCAT('SELECT ', QUOTE(TABLE_NAME), ', ', GROUP_CONCAT(REPLACE('IF(LENGTH(#) > 200, SHA2(#, 256), HEX(#))', '#', \
             CONCAT('CAST(', IF(DATA_TYPE = 'float', '0e0 + ', ''), '`', REPLACE(COLUMN_NAME, '`', '``'), '` AS BINARY)')) \
             ORDER BY ORDINAL_POSITION), ' FROM `{database}`.`', REPLACE(TABLE_NAME, '`', '``'), '`;') \
             FROM information_schema.COLUMNS {joined} GROUP BY TABLE_NAME"
        ));
        let mut lines: Vec<String> =
            schema.lines().chain(self.try_sql(&selects)?.lines()).map(String::from).collect();
        lines.sort();
        Ok(lines)
    }

    /// What `SELECT *` prints for each of the tables that `source` has, as sorted lines.
    fn printed(self, source: Server, database: &str) -> Vec<String> {
        let tables = source.sql(&format!(
            "SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA = '{database}' AND TABLE_TYPE NOT IN ('VIEW', 'SEQUENCE')"
        ));
        assert!(!tables.is_empty(), "{database} has no tables");
        let select = |table| format!("SELECT '{table}', t.* FROM `{database}`.`{table}` t;");
        super::sorted(&self.sql(&String::from_iter(tables.lines().map(select))))
    }

    /// For servers of different kinds, whose catalogs differ.
    #[track_caller]
    pub fn assert_prints_as(self, source: Server, database: &str) {
        assert_eq!(self.printed(source, database), source.printed(source, database), "{database}");
    }

    #[track_caller]
    pub fn assert_equals(self, source: Server, database: &str) {
        let (expected, actual) = (source.contents(database), self.contents(database));
        assert!(!expected.is_empty(), "{database} has no tables");
        let only_in = |these: &[String], those: &[String]| -> Vec<String> {
            these
                .iter()
                .filter(|line| those.binary_search(line).is_err())
                .take(3)
                .cloned()
                .collect()
        };
        assert!(
            expected == actual,
            "{database}: {} lines for {}; the target lacks {:#?} and has {:#?}",
            actual.len(),
            expected.len(),
            only_in(&expected, &actual),
            only_in(&actual, &expected)
        );
    }
}
