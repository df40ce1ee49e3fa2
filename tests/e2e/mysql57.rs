//! MySQL 5.7 as a source.

use crate::harness::*;

fn following(database: &str) -> Job {
    TARGET.drop(database);
    let pipeline = "pipeline: { execution.runtime-mode: BATCH, schema.change.behavior: evolve }";
    Job::following(&MYSQL57.keys(), &format!(r"{database}.\.*"), &TARGET.keys(), pipeline)
}

#[test]
fn the_cases_that_it_can_run() {
    let portable = ["01", "02", "03", "04", "06", "11", "13", "15", "16", "17"];
    let cases = Case::all().filter(|case| portable.contains(&&case.name[..2]));
    let cases = Vec::from_iter(cases.map(|case| (format!("old_{}", case.name), case)));
    for (database, case) in &cases {
        case.create(MYSQL57, database);
        let job = following(database);
        job.run().succeeds();
        TARGET.assert_prints_as(MYSQL57, database);
        case.change(MYSQL57, database);
        job.run().succeeds();
        TARGET.assert_prints_as(MYSQL57, database);
    }
}

/// Its first TIMESTAMP is NOT NULL and updates itself, `utf8mb4` has another collation, and `latin1` is the default.
#[test]
fn ddl_is_read_with_its_defaults() {
    MYSQL57.sql("DROP DATABASE IF EXISTS defaults57; CREATE DATABASE defaults57; CREATE TABLE defaults57.t (id INT(11) PRIMARY KEY); INSERT INTO defaults57.t VALUES (1)");
    let job = following("defaults57");
    job.run().succeeds();
    MYSQL57.sql(
        r#"USE defaults57; SET sql_mode = DEFAULT;
        CREATE TABLE u (id INT(5) UNSIGNED PRIMARY KEY, seen TIMESTAMP, a VARCHAR(9), b TEXT CHARSET utf8mb4, c CHAR(2) CHARSET utf8, d VARCHAR(5) CHARSET gbk, j JSON, y YEAR(4));
        INSERT INTO u VALUES (1, NULL, 'é€', '😀', 'ß', '中文', '{"a": 1.0, "b": [1e30, 0.5]}', 2020);
        ALTER TABLE t ADD seen TIMESTAMP, ADD word VARCHAR(9) DEFAULT 'é'; INSERT INTO t (id) VALUES (2);
        SET sql_mode = 'ANSI'; ALTER TABLE "t" ADD "r" REAL DEFAULT 1.5; INSERT INTO t (id) VALUES (3)"#,
    );
    let stderr = job.run().succeeds().stderr;
    assert!(!stderr.contains("described again"), "{stderr}");
    let rows = |server: Server| {
        server.sql("USE defaults57; SELECT * FROM t; SELECT id, seen, a, b, c, d, j = CAST('{\"a\": 1, \"b\": [1e30, 0.5]}' AS JSON), y FROM u")
    };
    assert_eq!(rows(TARGET), rows(MYSQL57));
    let columns = "SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE, IS_NULLABLE, REPLACE(COLLATION_NAME, 'mb3', '') FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = 'defaults57'";
    assert_eq!(sorted(&TARGET.sql(columns)), sorted(&MYSQL57.sql(columns)));
    assert_eq!(job.verify(&["--strict"]).found(0), [0, 0, 0]);
}

#[test]
fn it_is_named_as_a_sink_that_is_too_old() {
    SOURCE.create("too_old", "CREATE TABLE t (id INT PRIMARY KEY)");
    Job::new("too_old.t", &MYSQL57.keys(), "").run().refuses(&["5.7.", "8.0"]);
}
