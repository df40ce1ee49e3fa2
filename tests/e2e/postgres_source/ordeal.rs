//! Jobs under `pgbench`, with DDL, kills and crashes of the server.

use std::process::Stdio;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::harness::rounds;

/// Beside `pgbench`'s own transaction: keys that move, large values, and rows that come and go.
const SCRIPT: &str = r"\set id random(1, 300)
INSERT INTO note VALUES (md5(:id::text), repeat(md5(random()::text), 300), 0) ON CONFLICT (name) DO UPDATE SET n = note.n + 1;
UPDATE note SET name = md5(random()::text) WHERE name = md5((:id + 1)::text) AND random() < 0.1;
DELETE FROM note WHERE name = md5((:id + 2)::text) AND random() < 0.3;";

fn ddl(round: usize) -> String {
    match round % 6 {
        0 => format!("ALTER TABLE pgbench_tellers ADD c{round} int NOT NULL DEFAULT {round}"),
        1 => format!(
            "ALTER TABLE pgbench_tellers ALTER c{0} TYPE bigint USING c{0} + tid",
            round - 1
        ),
        2 => format!("ALTER TABLE pgbench_tellers RENAME c{} TO c{round}", round - 2),
        3 => format!("ALTER TABLE pgbench_tellers DROP c{}", round - 1),
        4 => "TRUNCATE pgbench_history".into(),
        _ => format!(
            "CREATE TABLE t{round} (id int PRIMARY KEY); INSERT INTO t{round} VALUES (1); DROP TABLE IF EXISTS t{}",
            round.saturating_sub(6)
        ),
    }
}

fn survives(sink: Sink) {
    let cluster = Cluster::own(&[]);
    let source = cluster.create(&format!("ordeal_{sink:?}"), "CREATE TABLE note (name text PRIMARY KEY, body text, n int); ALTER TABLE note ALTER body SET STORAGE EXTERNAL");
    Outcome::of(source.client("pgbench").args(["--initialize", "--quiet", "--partitions=2"]), "")
        .succeeds();
    source.sql("DELETE FROM pgbench_accounts WHERE aid % 5 <> 0; ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    let target = source.new_target();
    let pipeline = "pipeline: { parallelism: 2, restart-attempts: 100, commit-interval: 200ms }";
    let job = if sink == Sink::Postgres {
        source.following(&target.keys(), pipeline)
    } else {
        source.following_into(sink, pipeline)
    };
    job.edit("slot.name", "scan.incremental.snapshot.chunk.size: 1000, slot.name");
    job.write("note.sql", SCRIPT);
    let start_load = || {
        let mut load = source.client("pgbench");
        load.args([
            "--no-vacuum",
            "--client=2",
            "--rate=150",
            "--time=100000",
            "--builtin=tpcb-like",
            "--file",
        ])
        .arg(job.path("note.sql"));
        load.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let (mut dice, mut load) = (SmallRng::seed_from_u64(22), start_load());
    for round in 0..rounds(6) {
        let stream = job.stream();
        std::thread::sleep(Duration::from_millis(dice.random_range(100..1500)));
        source.sql(&ddl(round as usize));
        if round % 4 == 2 {
            // The job may be connecting, which it tries only once.
            cluster.restart("-QUIT", |_| ());
            load.wait().unwrap();
            load = start_load();
        }
        std::thread::sleep(Duration::from_millis(dice.random_range(0..1500)));
        let outcome = stream.kill();
        let is_unreached = outcome.status == Some(2) && round % 4 == 2;
        assert!(outcome.status.is_none() || is_unreached, "round {round}: {}", outcome.stderr);
    }
    load.kill().and_then(|()| load.wait()).unwrap();
    wait_until("the load has ended", || {
        source.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'")
            == "0"
    });
    job.edit("pipeline: {", "pipeline: { execution.runtime-mode: BATCH,");
    job.run().succeeds();
    if sink == Sink::Postgres {
        target.assert_equals(&source)
    } else {
        assert_holds(sink, &job, &source)
    }
    job.verify(&["--strict"]).found(0);
    wait_until("the slot has no lag", || {
        job.run().succeeds();
        source.slot_lag() == 0
    });
}

#[test]
fn postgresql_survives_kills() {
    survives(Sink::Postgres);
}

#[test]
fn parquet_survives_kills() {
    survives(Sink::Parquet);
}

#[test]
#[ignore = "for the soak"]
fn mysql_survives_kills() {
    survives(Sink::MySql);
}
