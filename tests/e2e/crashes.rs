//! Kills, replays, backfills and changes of parallelism under live writes. `just soak` runs the same for longer.

use std::time::Duration;

use rand::Rng;

use crate::harness::*;

/// The sinks are those of one job.
pub fn survive_kills(stem: &str, sinks: &[Sink]) {
    let (ordeal, job) = Ordeal::new(stem, sinks);
    survive_kills_of(&ordeal, job);
}

pub fn survive_kills_of(ordeal: &Ordeal, mut job: Job) {
    job.edit("scan.startup.mode", "scan.incremental.snapshot.chunk.size: 250, scan.startup.mode");
    job = ordeal.during(|random| {
        let mut earlier: Option<String> = None;
        for kill in 0..rounds(10) {
            job = job.in_mode("STREAMING", random.random_range(1..5));
            let from = earlier.iter().flat_map(|from| ["--from", from]).filter(|_| kill % 3 == 0);
            let mut child = job.start(&["run"].into_iter().chain(from).collect::<Vec<_>>());
            let asking = random.random_ratio(1, 2).then(|| ordeal.ask_for_backfill(&job, random));
            std::thread::sleep(Duration::from_millis(random.random_range(50..900)));
            if ordeal.crashes_servers && kill % 25 == 12 {
                wait_until("the job has connected", || {
                    SOURCE.sql("SHOW PROCESSLIST").contains("Binlog Dump")
                });
                std::thread::sleep(Duration::from_secs(1));
                if kill % 2 == 0 { SOURCE } else { TARGET }.crash();
                std::thread::sleep(Duration::from_secs(2));
            }
            child.kill().unwrap();
            // Where it finds no run, the request runs the job itself.
            let has_rival = asking.map(Stream::kill).is_some();
            let Outcome { status, stderr, .. } = child.into();
            let is_ousted = has_rival && stderr.contains("has taken this job over");
            assert!(
                status.is_none() || stderr.contains("running already") || is_ousted,
                "{stderr}"
            );
            if kill % 10 == 4 {
                job = job.in_mode("BATCH", 2);
                earlier = Some(ordeal.catch_up(&job).end());
            }
        }
        job.in_mode("BATCH", 3)
    });
    job.run().succeeds();
    ordeal.check(&job, || drop(job.run().succeeds()));
}

#[test]
fn several_sinks_survive_kills() {
    survive_kills("killed_together", &[Sink::MySql, Sink::Jsonl, Sink::Postgres]);
}

#[test]
fn a_killed_snapshot_resumes_without_the_lock_and_catches_up() {
    SOURCE.create(
        "resumed",
        &format!(
            "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, v INT); {}",
            fill("t", 12_000, "LPAD(i, 5, '0'), i")
        ),
    );
    SOURCE
        .user("resumer", &["SELECT ON resumed.*", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*"]);
    TARGET.create("resumed", "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, v INT)");
    let source = format!(
        "{}, scan.incremental.snapshot.chunk.size: 200, scan.rate-limit: 2000",
        SOURCE.keys_for("resumer")
    );
    let job = Job::following(
        &source,
        "resumed.t",
        &TARGET.keys(),
        "pipeline: { parallelism: 3, execution.runtime-mode: BATCH, commit-interval: 200ms }",
    );
    let mut child = job.start(&["run"]);
    wait_until("a third is copied", || TARGET.sql("SELECT COUNT(*) >= 4000 FROM resumed.t") == "1");
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(
        job.command(&["status", "--json"]).succeeds().json()["tables"][0]["phase"],
        "snapshot"
    );

    SOURCE.sql("USE resumed; DELETE FROM t WHERE v % 100 = 0; UPDATE t SET k = CONCAT('x', v) WHERE v = 1; UPDATE t SET k = '0' WHERE v = 11999");
    job.edit(", scan.rate-limit: 2000", "");
    let read = job.run().succeeds().json()["rows_read"].as_u64().unwrap();
    assert!((1000..10_500).contains(&read), "{read}");
    TARGET.assert_equals(SOURCE, "resumed");
}
