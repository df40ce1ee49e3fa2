//! Rows that a component or a sink refuses, under `on-error: dead-letter`.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_row_that_a_sink_refuses_is_kept_counted_and_retried() {
    for sink in [Sink::MySql, Sink::Postgres, Sink::Sqlite] {
        let database = sink.database("refused");
        SOURCE.create(
            &database,
            &format!(
                "CREATE TABLE t (id INT PRIMARY KEY, v INT, b BLOB); {}",
                fill("t", 5000, "i, IF(i IN (7, 4812), -1, i), x'ff'")
            ),
        );
        let job = sink.following(&format!("{database}.t"), "on-error: dead-letter", "");
        match sink {
            Sink::MySql => TARGET.create(&database, "CREATE TABLE t (id INT PRIMARY KEY, v INT CHECK (v > 0), b BLOB)"),
            Sink::Postgres => drop(psql(&format!("CREATE SCHEMA {database}; CREATE TABLE {database}.t (id int PRIMARY KEY, v int CHECK (v > 0), b bytea)"))),
            _ => drop(job.sqlite(&format!("CREATE TABLE {database}_t (id INTEGER PRIMARY KEY, v INTEGER CHECK (v > 0), b BLOB)"))),
        }
        let report = job.run().ends_with(0, &["are rejected, and kept in"]).json();
        assert_eq!([&report["rows_rejected"], &report["rows_written"]], [2, 4998]);
        SOURCE.sql(&format!(
            "USE {database}; UPDATE t SET v = -2 WHERE id = 1; UPDATE t SET v = 9 WHERE id = 2"
        ));
        job.run().succeeds();
        let kept = job.letters();
        assert_eq!(
            (kept.len(), &kept[0]["values"]),
            (3, &json!({ "id": "1", "v": "-2", "b": { "hex": "ff", "charset": "binary" } }))
        );
        assert!(
            kept[0]["position"].as_str().unwrap().starts_with("binlog.")
                && kept[0]["reason"].to_string().contains("(id = 1)"),
            "{}",
            kept[0]
        );
        assert_eq!(job.verify(&[]).found(3), [3, 0, 0]);

        SOURCE
            .sql(&format!("SET sql_log_bin = 0; UPDATE {database}.t SET v = 1 WHERE id IN (1, 7)"));
        job.command(&["retry"]).ends_with(3, &[]);
        assert_eq!(
            Vec::from_iter(job.letters().iter().map(|letter| letter["values"]["id"].clone())),
            ["4812"]
        );
        SOURCE.sql(&format!("DELETE FROM {database}.t WHERE id = 4812"));
        job.run().succeeds();
        job.command(&["retry"]).succeeds();
        assert!(
            job.letters().is_empty() && sink.rows(&job, (&database, "t"), "id", "").len() == 4999
        );
    }
}

#[test]
fn a_row_that_a_component_refuses_is_retried_with_its_new_config() {
    SOURCE.create("unrouted", "CREATE TABLE t (id INT PRIMARY KEY, region CHAR(2)); INSERT INTO t VALUES (1, 'eu'), (2, 'us'), (3, 'eu')");
    let router = rule(
        "route",
        "unrouted.t",
        "route_by_column",
        "config: { column: region, tables: { eu: unrouted.known } }",
    );
    let job = Sink::Parquet.following("unrouted.t", "", &router);
    let rows = || Sink::Parquet.rows(&job, ("unrouted", "known"), "id", "id");
    job.run().fails(&["rejected a row of unrouted.t (id = 2)"]);
    job.edit("restart-attempts: 0", "restart-attempts: 0, on-error: dead-letter");
    job.run().succeeds();
    SOURCE.sql("UPDATE unrouted.t SET region = 'us' WHERE id = 3");
    assert!(
        job.command(&["run"])
            .succeeds()
            .stdout
            .contains("Rows of unrouted.t in the dead-letter file: 1.")
    );
    assert!(rows() == ["1"] && job.letters().len() == 2);

    job.edit("eu: unrouted.known", "eu: unrouted.known, us: unrouted.known");
    job.command(&["retry"]).succeeds();
    SOURCE.sql("DELETE FROM unrouted.t WHERE id = 2");
    job.run().succeeds();
    assert!(rows() == ["1", "3"] && job.letters().is_empty());
}

#[test]
fn postgres_refuses_the_same_rows_however_many_there_are() {
    let database = Sink::Postgres.database("screened");
    let values =
        "i, IF(i % 10 = 0, -i, IF(i % 77 = 0, NULL, i)), IF(i = 501, 0, IF(i % 99 = 0, NULL, 1))";
    SOURCE.create(
        &database,
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v INT, d INT); {}",
            fill("t", 20_000, values)
        ),
    );
    // A NULL passes a CHECK, and one row makes a condition fail.
    psql(&format!(
        "CREATE SCHEMA {database}; CREATE TABLE {database}.t (id int PRIMARY KEY, v int CONSTRAINT positive CHECK (v > 0), \
         d int CHECK (d IS NOT NULL AND 1 / d > 0))"
    ));
    let job = Sink::Postgres.following(&format!("{database}.t"), "on-error: dead-letter", "");
    job.run().succeeds();
    let accepted = sorted(
        &SOURCE.sql(&format!("SELECT id FROM {database}.t WHERE IFNULL(v > 0, TRUE) AND d = 1")),
    );
    assert_eq!(Sink::Postgres.rows(&job, (&database, "t"), "id", ""), accepted);
    let letters = job.letters();
    assert_eq!(letters.len(), 20_000 - accepted.len());
    let reason = letters[0]["reason"].to_string();
    assert!(reason.contains("(id = 10)") && reason.contains("positive"), "{reason}");
}
