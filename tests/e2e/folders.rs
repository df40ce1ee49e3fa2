//! Reading a change log as a table, and merging its files.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::harness::*;

/// A job whose tables have been through all that a view must see through.
fn changed(sink: Sink, database: &str) -> Job {
    SOURCE.create(
        database,
        r#"CREATE TABLE `a "t*` (id INT PRIMARY KEY, region CHAR(2), v INT, `it's` TEXT, at TIMESTAMP(3) NULL, raw BLOB); CREATE TABLE bag (v INT, w INT);
           CREATE TABLE s1 (id INT PRIMARY KEY); CREATE TABLE s2 LIKE s1; INSERT INTO s1 VALUES (1), (2); INSERT INTO s2 VALUES (1), (3);
           INSERT INTO `a "t*` VALUES (1, 'eu', 1, '', '2020-01-01 10:00:00.5', 'x'), (2, 'us', 2, NULL, NULL, NULL), (3, 'eu', 3, 'a,"b', NULL, '');
           INSERT INTO bag VALUES (9, 9)"#,
    );
    let route = format!(
        "route: [{{ source-table: '{database}.s[12]', sink-table: {database}.s, shard-column: shard }}]"
    );
    let job = sink.following(
        &format!(r"{database}.\.*"),
        &format!(r"overrides: [{{ tables: '{database}.a\.*', partition-keys: region }}]"),
        &route,
    );
    job.run().succeeds();
    SOURCE.sql(&format!(
        r#"USE {database}; UPDATE `a "t*` SET region = 'us' WHERE id = 1; UPDATE `a "t*` SET id = 4 WHERE id = 3; DELETE FROM `a "t*` WHERE id = 2;
           ALTER TABLE `a "t*` MODIFY v BIGINT; INSERT INTO `a "t*` (id, region, v) VALUES (2, 'eu', 5000000000); ALTER TABLE `a "t*` ADD late INT;
           TRUNCATE bag; INSERT INTO bag VALUES (1, NULL), (1, NULL), (1, NULL), (2, 2); DELETE FROM bag WHERE v = 1 LIMIT 1; UPDATE bag SET v = 3 WHERE v = 2;
           TRUNCATE s1; INSERT INTO s1 VALUES (5)"#
    ));
    job.run().succeeds();
    job
}

/// `ask` runs a query on the engine's views. Its names are written as for MySQL.
fn assert_views_show_the_source(database: &str, ask: impl Fn(&str, &str) -> String) {
    let columns = "id, region, v, length(`it's`), late, hex(raw), extract(hour FROM `at`)";
    let expected = SOURCE.sql(&format!(r#"SELECT {columns} FROM {database}.`a "t*`"#));
    assert_eq!(sorted(&ask(columns, r#"a "t*"#)), sorted(&expected));
    assert_eq!(sorted(&ask("*", "bag")), sorted(&SOURCE.sql(&format!("TABLE {database}.bag"))));
    assert_eq!(sorted(&ask("id", "s")), ["1", "3", "5"]);
}

#[test]
fn duckdb_shows_the_present_rows_before_and_after_a_compaction() {
    for sink in [Sink::Parquet, Sink::Csv, Sink::Jsonl] {
        let database = sink.database("shown");
        let job = changed(sink, &database);
        let script = job.command(&["catalog", "--views", "duckdb"]).succeeds().stdout;
        let ask = |columns: &str, table: &str| {
            job.duckdb(&format!(
                "{script} SELECT {} FROM {database}.\"{}\"",
                columns.replace('`', "\""),
                table.replace('"', "\"\"")
            ))
        };
        if sink == Sink::Parquet {
            assert_views_show_the_source(&database, ask);
            let times = format!(
                "SELECT DISTINCT _op IN ('snapshot', 'truncate'), now() - _commit_time < INTERVAL 1 HOUR FROM '{database}/bag/*.parquet'"
            );
            assert_eq!(sorted(&job.duckdb(&times)), ["False True", "True NULL"]);
        }
        let before = files_in(&job.path("lake")).len();
        job.step("compact job.yaml").succeeds();
        assert!(files_in(&job.path("lake")).len() <= before - 3);
        assert_views_show_the_source(&database, ask);
        job.verify(&["--strict"]).found(0);
    }
}

#[test]
#[ignore = "needs Spark; `just interop` runs it"]
fn spark_shows_the_present_rows() {
    for sink in [Sink::Parquet, Sink::Jsonl] {
        let database = sink.database("sparked");
        let job = changed(sink, &database);
        let script = job.command(&["catalog", "--views", "spark"]).succeeds().stdout;
        assert_views_show_the_source(&database, |columns, table| {
            job.read(
                "spark",
                sink,
                &[&format!("{script} SELECT {columns} FROM `{database}_{table}`")],
            )
        });
    }
}

#[test]
fn a_compaction_beside_a_job_keeps_each_change_once() {
    SOURCE.create("merged_live", "CREATE TABLE t (v INT)");
    let job = Sink::Parquet.following("merged_live.t", "", "");
    job.edit("BATCH", "STREAMING, commit-interval: 20ms");
    let (mut stream, is_done, mut count) = (job.stream(), AtomicBool::new(false), 0);
    let files = || files_in(&job.path("lake/merged_live/t")).len();
    stream.wait_until("the table is there", || files() > 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                let inserts = (count..count + 5).map(|value| {
                    format!("INSERT INTO merged_live.t VALUES ({value}); DO SLEEP(0.03);")
                });
                SOURCE.sql(&String::from_iter(inserts));
                count += 5;
            }
        });
        for round in 0..rounds(4) {
            stream.wait_until("there are small files", || files() > 3);
            let compaction = job.stream_with(&["compact", "job.yaml"]);
            std::thread::sleep(Duration::from_millis(100 * u64::from(round % 6)));
            if round % 2 == 0 {
                compaction.kill()
            } else {
                compaction.end().succeeds()
            };
        }
        is_done.store(true, Relaxed);
    });
    stream.stop().succeeds();
    job.edit("STREAMING", "BATCH");
    job.run().succeeds();
    job.step("compact job.yaml merged_live.u").refuses(&["the nearest tables are merged_live.t"]);
    assert_eq!(
        job.step("compact job.yaml merged_live.t --json").succeeds().json()["tables"][0]["files_after"],
        1
    );
    assert_eq!(
        job.duckdb("SELECT count(*), count(DISTINCT v) FROM '**/*.parquet'"),
        format!("{count}\t{count}")
    );
    job.edit("path: lake", "path: lake, save-mode: drop-schema");
    job.run_with(&["--restart"]).succeeds();
}

#[test]
fn a_bucket_is_compacted_where_repeats_do_no_harm() {
    let job = changed(Sink::S3, "merged_s3");
    let report = job.step("compact job.yaml").succeeds().stdout;
    assert!(
        report.contains("merged_s3.bag in parquet: left as it is")
            && report.contains("merged_s3.s in parquet: files before 5, after 1"),
        "{report}"
    );
    assert_eq!(job.read("query", Sink::S3, &["SELECT count(DISTINCT filename), count(*) FROM read_parquet('merged_s3/s/*.parquet', filename = true)"]), "1\t6");
    job.verify(&["--strict"]).found(0);
}
