//! Backfills that users ask for, or that a changed rule brings about.

use serde_json::Value;

use crate::harness::*;

/// Makes the targets differ from the source, as a restore or a mistake would.
fn behind_the_log(database: &str, sql: &str) {
    SOURCE.sql(&format!("USE {database}; SET sql_log_bin = 0; {sql}"));
}

fn status_of(job: &Job, table: &str) -> Value {
    let status = job.command(&["status", "--json"]).succeeds().json();
    status["tables"]
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["table"] == table)
        .unwrap()
        .clone()
}

pub fn a_backfill_makes_the_targets_equal_again(sink: Sink) {
    let database = sink.database("asked");
    let bag = "CREATE TABLE bag (v INT); INSERT INTO bag VALUES (1), (1), (2);";
    SOURCE.create(
        &database,
        &format!(
            "CREATE TABLE t (k VARCHAR(9), at DATETIME(3), v INT, PRIMARY KEY (k, at)); {} {}",
            fill("t", 300, "CONCAT('k', i % 100), '2024-01-01' + INTERVAL i SECOND, i"),
            if sink.needs_keys() { "" } else { bag }
        ),
    );
    let job = sink.following(&format!(r"{database}.\.*"), "", "");
    job.edit("tables:", "scan.incremental.snapshot.chunk.size: 40, tables:");
    job.run().succeeds();
    behind_the_log(
        &database,
        "DELETE FROM t WHERE v % 7 = 0; UPDATE t SET v = -v WHERE v < 20; \
         UPDATE t SET k = UPPER(k) WHERE v > 290; INSERT INTO t VALUES ('new', '2025-01-01', 0)",
    );
    if !sink.needs_keys() {
        behind_the_log(&database, "DELETE FROM bag LIMIT 1; INSERT INTO bag VALUES (3)");
    }
    job.step(&format!("backfill job.yaml {database}.tt"))
        .refuses(&["the job does not copy", "nearest"]);
    assert_eq!(job.step("backfill job.yaml --json").succeeds().json()["is_done"], true);
    sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));

    behind_the_log(&database, "DELETE FROM t WHERE v % 5 = 0");
    job.run_with(&["--restart"]).succeeds();
    sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
}

#[test]
fn the_log_goes_on_old_rows_stay_and_a_kill_costs_one_round() {
    SOURCE.create(
        "beside",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE other LIKE t; {}",
            fill("t", 20_000, "i, 0")
        ),
    );
    TARGET.drop("beside");
    let job = Sink::MySql.following(r"beside.\.*", "", "");
    job.run().succeeds();
    behind_the_log("beside", "UPDATE t SET v = 1; DELETE FROM t WHERE id = 5");
    job.edit("BATCH", "STREAMING");
    job.edit("tables:", "scan.rate-limit: 1000, tables:");
    let mut run = job.stream();
    SOURCE.sql("INSERT INTO beside.other VALUES (1, 1)");
    let count = |rows: &str| {
        TARGET.sql(&format!("SELECT COUNT(*) FROM beside.{rows}")).parse::<u32>().unwrap()
    };
    run.wait_until("the job runs", || count("other") == 1);
    assert!(
        job.step("backfill job.yaml beside.t").succeeds().stdout.contains("Asked the running job")
    );
    run.wait_until("a part is backfilled", || {
        assert_eq!(count("t"), 20_000);
        count("t WHERE v = 1") >= 3000
    });
    SOURCE.sql("USE beside; INSERT INTO other VALUES (2, 2); UPDATE t SET id = 30000 WHERE id = 1");
    run.wait_until("the changes have arrived", || {
        count("other") + count("t WHERE id = 30000") == 3
    });
    let backfill = &status_of(&job, "beside.t")["backfill"];
    assert!(backfill["stage"] == "copying" && backfill["rows"].as_u64() > Some(1000), "{backfill}");
    run.kill();

    job.edit("STREAMING", "BATCH");
    job.edit("scan.rate-limit: 1000,", "");
    let written = job.run().succeeds().json()["rows_written"].as_u64().unwrap();
    assert!((1..18_000).contains(&written), "{written}");
    TARGET.assert_equals(SOURCE, "beside");
    assert_eq!(status_of(&job, "beside.t")["backfill"], Value::Null);
}

#[test]
fn each_worker_backfills_its_share() {
    let tables = (0..6).map(|n| {
        format!("CREATE TABLE t{n} (id INT PRIMARY KEY); INSERT INTO t{n} VALUES (1), (2);")
    });
    SOURCE.create("shares", &String::from_iter(tables));
    TARGET.drop("shares");
    let job = Sink::MySql.following(r"shares.\.*", "", "");
    assert!(!job.share("0/2").is_empty() && !job.share("1/2").is_empty());
    job.edit("BATCH", "STREAMING");
    let mut workers =
        ["0/2", "1/2"].map(|worker| job.stream_with(&["run", "--worker", worker, "job.yaml"]));
    SOURCE.sql(&String::from_iter((0..6).map(|n| format!("INSERT INTO shares.t{n} VALUES (4);"))));
    workers[0].wait_until_equal(TARGET, SOURCE, "shares");
    behind_the_log(
        "shares",
        &String::from_iter((0..6).map(|n| format!("UPDATE t{n} SET id = 3 WHERE id = 1;"))),
    );
    job.step("backfill job.yaml --wait").succeeds();
    TARGET.assert_equals(SOURCE, "shares");
    workers.into_iter().for_each(|worker| drop(worker.stop().succeeds()));
}

#[test]
fn retry_asks_the_running_job() {
    SOURCE.create(
        "retried",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, -2)",
    );
    TARGET.create(
        "retried",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT, CONSTRAINT positive CHECK (v > 0))",
    );
    let job = Sink::MySql.following("retried.t", "on-error: dead-letter", "");
    job.edit("BATCH", "STREAMING");
    let mut run = job.stream();
    run.wait_until("the copy has ended", || status_of(&job, "retried.t")["phase"] == "binlog");
    job.command(&["retry"]).ends_with(3, &[]);
    TARGET.sql("ALTER TABLE retried.t DROP CHECK positive");
    job.command(&["retry"]).succeeds();
    assert_eq!(TARGET.sql("TABLE retried.t"), "1\t1\n2\t-2");
    run.stop().succeeds();
}

#[test]
fn a_changed_filter_reaches_old_rows_and_spares_soft_deleted_ones() {
    SOURCE.create(
        "refiltered",
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3), (4); \
         CREATE TABLE soft LIKE t; INSERT INTO soft VALUES (1), (2)",
    );
    TARGET.drop("refiltered");
    let rules = "transform: [{ source-table: refiltered.t, filter: id < 3 }, { source-table: refiltered.soft, \
        projection: 'id, 1 AS n', converter-after-transform: SOFT_DELETE }]";
    let job = Sink::MySql.following(r"refiltered.\.*", "", rules);
    job.run().succeeds();
    SOURCE.sql("DELETE FROM refiltered.soft WHERE id = 1");
    job.run().succeeds();
    job.edit("id < 3", "id > 1");
    job.edit("1 AS n", "2 AS n");
    job.run().succeeds();
    assert_eq!(TARGET.sql("TABLE refiltered.t"), "2\n3\n4");
    assert_eq!(TARGET.sql("TABLE refiltered.soft"), "1\t1\n2\t2");
    job.edit("id > 1", "id > 3");
    job.run_with(&["--accept-changes"]).succeeds();
    assert_eq!(TARGET.sql("TABLE refiltered.t"), "2\n3\n4");
}

/// A table is overwritten. Where a sink keeps history, the user must choose.
pub fn a_newly_masked_column_leaves_no_old_value(sink: Sink) {
    let database = sink.database("masked_later");
    SOURCE.create(
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(99), phone VARCHAR(99)); \
         INSERT INTO t VALUES (1, 'in-clear', 'p'), (2, 'in-clear', 'q')",
    );
    let mask =
        rule("transform", &format!("{database}.t"), "mask", "config: { columns: [phone], key: k }");
    let job = sink.following(&format!("{database}.t"), "", &mask);
    job.run().succeeds();
    job.edit("[phone]", "[phone, email]");
    if sink.is_files() || sink.is_iceberg() || sink == Sink::Kafka {
        job.run().refuses(&["`email`", "--hidden-values purge", "--hidden-values keep"]);
        job.run_with(&["--hidden-values", "purge"]).succeeds();
    }
    job.run().succeeds();
    // Without their key, change logs show every row that they have ever been given.
    let rows = sink.rows(&job, (&database, "t"), "email", "");
    assert!(rows.len() == 2 && !rows.concat().contains("in-clear"), "{rows:?}");
}

#[test]
fn hidden_values_may_be_kept_in_a_change_log() {
    SOURCE.create(
        "kept_clear",
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(99)); INSERT INTO t VALUES (1, 'e')",
    );
    let mask =
        rule("transform", "kept_clear.t", "mask", "config: { columns: [email], key: first }");
    let job = Sink::Jsonl.following("kept_clear.t", "", &mask);
    let emails = |key| Sink::Jsonl.rows(&job, ("kept_clear", "t"), "email", key);
    job.run().succeeds();
    let before = emails("id");
    job.edit("key: first", "key: second");
    job.run().refuses(&["--hidden-values keep"]);
    job.run_with(&["--hidden-values", "keep"]).succeeds();
    assert!(emails("id").len() == 1 && emails("id") != before && emails("").contains(&before[0]));
}

/// The job is killed in the middle of each table, and rows then move across the cursor both ways.
#[test]
fn a_first_copy_into_a_change_log_has_each_row_once_under_any_key() {
    let keys = [
        ("VARCHAR(9) COLLATE utf8mb4_0900_ai_ci", "CONCAT(ELT(i % 3 + 1, 'a', 'B', 'é'), i)"),
        (
            "VARCHAR(9) CHARSET latin1 COLLATE latin1_swedish_ci",
            "CONCAT(ELT(i % 3 + 1, 'a', 'B', 'ü'), i)",
        ),
        ("VARBINARY(9)", "UNHEX(LPAD(HEX(i * 16), 4, '0'))"),
        ("TIME(1)", "SEC_TO_TIME((i - 2000) * 300.5)"),
        ("DECIMAL(9,2)", "(i - 2000) / 4"),
        ("DATETIME(3)", "'2024-01-01' + INTERVAL i * 1500000 MICROSECOND"),
    ];
    for (data_type, value) in keys {
        SOURCE.create(
            "first_copy",
            &format!(
                "CREATE TABLE t (part INT, k {data_type}, v INT, PRIMARY KEY (part DESC, k)); {}",
                fill("t", 4000, &format!("0, {value}, i"))
            ),
        );
        let job = Sink::Jsonl.following("first_copy.t", "", "");
        job.edit("pipeline: {", "pipeline: { commit-interval: 100ms,");
        job.edit("tables:", "scan.rate-limit: 2000, tables:");
        let mut run = job.stream();
        let copied = || status_of(&job, "first_copy.t")["backfill"]["rows"].as_u64();
        run.wait_until("a part is copied", || copied() > Some(600));
        run.kill();
        assert!(copied().is_some_and(|rows| rows < 4000));
        SOURCE.sql(
            "USE first_copy; UPDATE t SET v = -v WHERE v % 2 = 0; DELETE FROM t WHERE v % 7 = 0; \
             UPDATE t SET part = IF(v % 2 = 0, 1, -1) WHERE v % 5 = 0",
        );
        job.edit("scan.rate-limit: 2000,", "");
        job.run().succeeds();
        let expected = sorted(&SOURCE.sql("SELECT part, v FROM first_copy.t"));
        assert!(
            Sink::Jsonl.rows(&job, ("first_copy", "t"), "part, v", "") == expected,
            "{data_type}"
        );
    }
}
