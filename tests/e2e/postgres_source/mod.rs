//! PostgreSQL as a source.

use std::path::Path;

use crate::harness::{
    Case, Cluster, Database, Job, Outcome, Sink, Stream, TARGET, guest, variable, wait_until,
};

mod cases;
mod commands;
mod guards;
mod images;
mod ordeal;
mod slots;

const NUMBERS: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT n, n FROM generate_series(1, 50) n;";
const STREAMING: &str = "pipeline: { parallelism: 2 }";

/// A new database in the newest server, an empty target for it, and a job between the two.
fn copying(stem: &str, sql: &str, rest: &str) -> (Database, Database, Job) {
    copying_from(&Cluster::newest(), stem, sql, rest)
}

fn copying_from(cluster: &Cluster, stem: &str, sql: &str, rest: &str) -> (Database, Database, Job) {
    let source = cluster.create(stem, sql);
    let target = source.new_target();
    let job = source.following(&target.keys(), rest);
    (source, target, job)
}

#[track_caller]
fn await_equal(stream: &mut Stream, target: &Database, source: &Database) {
    let expected = source.try_contents();
    stream.wait_until(&format!("{} is equal", source.name), || target.try_contents() == expected);
}

/// For a job from [`Database::following_into`].
#[track_caller]
fn assert_holds(sink: Sink, job: &Job, source: &Database) {
    let target_port = if sink == Sink::MySql { TARGET.port() } else { String::new() };
    job.read("compare-postgres", sink, &[&source.port, &source.name, &target_port]);
}
