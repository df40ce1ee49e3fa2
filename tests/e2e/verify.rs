//! `verify` beside writers, through components, and on targets that keep more than their sources.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::evolution::copied;
use crate::harness::*;

#[test]
fn under_a_live_writer_only_true_differences_show() {
    let tables = format!(
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE bag (v INT); {}",
        fill("t", 20_000, "i, 0")
    );
    let job = copied("churning", &tables, "evolve", "", "");
    job.edit("BATCH", "STREAMING");
    let (stream, done) = (job.stream(), AtomicBool::new(false));
    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0..2000).take_while(|_| !done.load(Ordering::Relaxed)) {
                SOURCE.sql(&format!(
                    "USE churning; UPDATE t SET v = v + 1 WHERE id > 9 AND id % 500 = {}; REPLACE INTO t VALUES (-{round}, 1); DELETE FROM t WHERE id = {round} + 10; \
                     INSERT INTO bag VALUES ({round} % 9); DELETE FROM bag WHERE v = {round} % 7 LIMIT 1",
                    round % 500
                ));
            }
        });
        let clean = [job.verify(&[]), job.verify(&[])];
        TARGET.sql("USE churning; UPDATE t SET v = -1 WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (99999, 0)");
        let damaged = [job.verify(&[]), job.verify(&["--repair"]), job.verify(&[])];
        done.store(true, Ordering::Relaxed);
        (clean, damaged)
    });
    let ([first, second], [damaged, repaired, after]) = outcomes;
    assert!(first.json()["tables"][1]["in_flight"].as_u64() > Some(0));
    let found =
        [first.found(0), second.found(0), damaged.found(3), repaired.found(0), after.found(0)];
    assert_eq!(found, [[0; 3], [0; 3], [1; 3], [1; 3], [0; 3]]);
    let mut stream = stream;
    stream.wait_until_equal(TARGET, SOURCE, "churning");
}

#[test]
fn targets_are_compared_after_transforms_routes_and_merges() {
    let tables = "CREATE TABLE s1 (id INT PRIMARY KEY, email VARCHAR(9) CHARSET latin1, n TINYINT); CREATE TABLE s2 (id INT PRIMARY KEY, email TEXT, n DECIMAL(5,1)); \
        INSERT INTO s1 VALUES (1, 'é', 1); INSERT INTO s2 VALUES (1, 'b', 2.5)";
    let mask = rule("transform", r"'shaped.\.*'", "mask", "config: { columns: [email], key: k }");
    let job = copied(
        "shaped",
        tables,
        "lenient",
        "",
        &format!(
            "{mask}\nroute: [{{ source-table: 'shaped.s[12]', sink-table: shaped.merged, shard-column: shard }}]"
        ),
    );
    job.verify(&[]).found(0);
    TARGET.sql("UPDATE shaped.merged SET n = 9 WHERE shard = 'shaped.s1'");
    let difference = job.verify(&[]).json()["tables"][0]["differences"].clone();
    let expected = serde_json::json!([{ "kind": "differing", "key": "shard = 'shaped.s1', id = 1", "columns": [{ "column": "n", "source": "1.0", "target": "9.0" }] }]);
    assert_eq!(difference, expected);

    // What `lenient` has kept is no difference, and a repair leaves it.
    SOURCE.sql("USE shaped; TRUNCATE s2; ALTER TABLE s1 DROP n");
    let report = job.command(&["verify"]).ends_with(1, &[]).stdout;
    assert!(report.contains("not compared, since DDL has changed shaped.s1"), "{report}");
    job.run().succeeds();
    TARGET.sql("INSERT INTO shaped.merged (id, shard) VALUES (5, 'shaped.s1')");
    assert_eq!(job.verify(&["--repair"]).found(0), [0, 1, 0]);
    assert_eq!(TARGET.sql("SELECT shard, n FROM shaped.merged"), "shaped.s1\t9.0\nshaped.s2\t2.5");
}

#[test]
fn verify_runs_no_save_mode_and_starts_no_job() {
    SOURCE.create("unbegun", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let job = Sink::Sqlite.following("unbegun.t", "save-mode: drop-schema", "");
    assert_eq!(job.verify(&[]).found(3), [1, 0, 0]);
    assert!(!job.path("out.db").exists());
    job.sqlite("CREATE TABLE unbegun_t (id INTEGER PRIMARY KEY)");
    job.sqlite("INSERT INTO unbegun_t VALUES (7)");
    job.verify(&["--repair"]).ends_with(3, &["the next run copies it"]);
    assert_eq!(job.sqlite("SELECT * FROM unbegun_t"), "7");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT * FROM unbegun_t"), "1");
}

/// A table keeps its wider types while it is copied again, and files are never altered.
#[test]
fn values_that_files_hold_in_an_earlier_wider_type_are_equal() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, a DECIMAL(12,2), b DOUBLE, c DOUBLE, d DATETIME(3), e TIME(3), f DECIMAL(9,4), g BIT(20)); \
        INSERT INTO t VALUES (10, -40, 2e9, 0.5, '2020-10-20', '10:00:00', 1.5, 3), (0, 0, 0, 0, NULL, NULL, 0, 0)";
    for sink in [Sink::Parquet, Sink::Csv, Sink::Jsonl] {
        let job = copied("narrowed", table, "evolve", &sink.keys(), "");
        SOURCE.sql(
            "ALTER TABLE narrowed.t MODIFY a INT, MODIFY b INT, MODIFY c FLOAT, MODIFY d DATE, \
             MODIFY e TIME, MODIFY f DECIMAL(4,1), MODIFY g BIT(2)",
        );
        job.run().succeeds();
        job.verify(&[]).found(0);
        SOURCE.sql(
            "SET sql_log_bin = 0; UPDATE narrowed.t SET a = -4, b = 2, d = '2020-10-02' WHERE id = 10",
        );
        let columns = &job.verify(&[]).json()["tables"][0]["differences"][0]["columns"];
        assert_eq!([0, 1, 2].map(|index| &columns[index]["column"]), ["a", "b", "d"]);
    }
}

#[test]
fn the_last_line_says_what_was_not_compared() {
    SOURCE.create(
        "lagging",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2)",
    );
    let job = Job::following(&SOURCE.keys(), "lagging.t", &Sink::Sqlite.keys(), "");
    job.edit("pipeline: {", "pipeline: { schema.change.behavior: lenient,");
    let last_line = |strict_status| {
        job.verify(&["--strict"]).ends_with(strict_status, &[]);
        job.command(&["verify"]).succeeds().stdout.lines().last().unwrap().to_owned()
    };
    job.run().succeeds();
    assert_eq!(last_line(0), "Rows compared: 2, of which 2 equal. No row differs.");
    SOURCE.sql("UPDATE lagging.t SET v = 0");
    assert_eq!(
        last_line(3),
        "Rows compared: 0, of which 0 equal. Not compared: 2 changed since the job's position."
    );
    SOURCE.sql("USE lagging; TRUNCATE t; INSERT INTO t VALUES (1, 1)");
    job.run().succeeds();
    assert_eq!(last_line(3), "Rows compared: 1, of which 1 equal. Not compared: 1 kept.");
}
