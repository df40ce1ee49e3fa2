mod case;
mod hub;
mod job;
mod ordeal;
mod postgres;
mod proxy;
mod receiver;
mod server;
mod sink;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use case::{Case, KEYLESS};
pub use hub::{Hub, Tenant, http};
pub use job::{Job, Outcome, Stream};
pub use ordeal::{Ordeal, rounds};
pub use postgres::{Cluster, Database};
pub use proxy::{Delay, Harm, Proxy};
pub use receiver::{Received, Receiver};
pub use server::{
    MARIADB, MARIADB_REPLICA, MYSQL9, MYSQL57, MYSQL80, NO_GTIDS, PRIMARY, REPLICA, RESTORED,
    SOURCE, Server, TARGET,
};

pub use sink::{Sink, psql, sorted, variable};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn binary() -> PathBuf {
    repository().join("target/debug/millrace")
}

pub fn guest(name: &str) -> String {
    repository().join(format!("target/guests/{name}.wasm")).display().to_string()
}

/// An HTTP server's reply, after which it closes the connection.
pub fn http_reply(status: u16, body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
}

/// Every file below `folder`, in order.
/// Without the jobs' checkpoints.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries =
        std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let entries = entries.filter(|path| !path.ends_with(".millrace-jobs"));
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

pub fn signal(process: u32, name: &str) {
    assert!(
        std::process::Command::new("kill")
            .args([name, &process.to_string()])
            .status()
            .unwrap()
            .success()
    );
}

/// A rule for one table, with `settings` in flow style.
pub fn rule(section: &str, table: &str, component: &str, settings: &str) -> String {
    format!("{section}: [{{ source-table: {table}, component: {}, {settings} }}]", guest(component))
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(30));
    }
}

/// A statement that fills a table with one row for each `i` from 1 to `count`.
pub fn fill(table: &str, count: usize, values: &str) -> String {
    format!(
        "SET cte_max_recursion_depth = {count}; INSERT INTO {table} \
         WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < {count}) SELECT {values} FROM s;"
    )
}
