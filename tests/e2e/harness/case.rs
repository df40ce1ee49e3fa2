//! The SQL cases in `tests/cases`.

use std::sync::{Mutex, OnceLock};

use super::{SOURCE, Server, files_in, repository};

/// The tables of the cases that have no key, at least at first.
pub const KEYLESS: [&str; 4] = ["log", "one_column", "keyless_twins", "bag"];

/// A file of `tests/cases`, `tests/field` or `tests/postgres-cases`.
pub struct Case {
    /// As in `01_integer_extremes`.
    pub name: String,
    snapshot: String,
    changes: String,
}

impl Case {
    pub fn all() -> impl Iterator<Item = Case> {
        Case::all_in("tests/cases")
    }

    pub fn all_in(folder: &str) -> impl Iterator<Item = Case> + use<> {
        files_in(&repository().join(folder)).into_iter().map(|path| {
            let text = std::fs::read_to_string(&path).unwrap();
            let (snapshot, changes) = text.split_once("-- @changes").unwrap();
            let name = path.file_stem().unwrap().to_str().unwrap().replace('-', "_");
            Case { name, snapshot: snapshot.into(), changes: changes.into() }
        })
    }

    /// The databases in `SOURCE` that hold each case before its changes. Tests share them, since
    /// loading them takes longer than most copies do, so no test may write to them.
    pub fn shared_before_changes() -> &'static [String] {
        static DATABASES: OnceLock<Vec<String>> = OnceLock::new();
        DATABASES.get_or_init(|| Vec::from_iter(Case::all().map(|case| case.share("before"))))
    }

    /// The same after each case's changes.
    pub fn shared_after_changes() -> &'static [String] {
        static DATABASES: OnceLock<Vec<String>> = OnceLock::new();
        let load = |case: Case| {
            let database = case.share("after");
            case.change(SOURCE, &database);
            database
        };
        DATABASES.get_or_init(|| Vec::from_iter(Case::all().map(load)))
    }

    /// Some sinks keep what an earlier run of the tests has left, so the name is a new one.
    fn share(&self, stem: &str) -> String {
        let database = format!("{stem}{}_{}", std::process::id(), self.name);
        self.create(SOURCE, &database);
        database
    }

    /// The rest of the line `-- @name`.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.snapshot
            .lines()
            .find_map(|line| Some(line.strip_prefix("-- @")?.strip_prefix(name)?.trim()))
    }

    /// What comes before the first `-- @changes`, and after each.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        [&*self.snapshot].into_iter().chain(self.changes.split("-- @changes"))
    }

    pub fn create(&self, server: Server, database: &str) {
        server.create(database, &self.snapshot);
    }

    pub fn change(&self, server: Server, database: &str) {
        // The ids of XA transactions are the whole server's.
        static XA: Mutex<()> = Mutex::new(());
        let _turn = self.changes.contains("XA START").then(|| XA.lock());
        server.sql(&format!("USE {database};{}", self.changes));
    }
}
