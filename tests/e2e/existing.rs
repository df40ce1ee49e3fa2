//! Database sinks: what is there before, what they refuse, and what a failure leaves.

use crate::harness::*;

#[test]
fn an_existing_table_is_written_by_name_and_keeps_its_own_rows_and_columns() {
    SOURCE.create("kept", "CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(5) CHARSET latin1, n TINYINT); INSERT INTO t VALUES (1, 'é', 1), (2, 'b', -2)");
    TARGET.create("kept", "CREATE TABLE t (note INT DEFAULT 7, n DECIMAL(5, 1), v TEXT, id BIGINT PRIMARY KEY); INSERT INTO t VALUES (1, 0, 'old', 1), (9, 9, 'own', 9)");
    Job::new("kept.t", &TARGET.keys(), "").run().succeeds();
    assert_eq!(TARGET.sql("SELECT * FROM kept.t"), "1\t1.0\té\t1\n7\t-2.0\tb\t2\n9\t9.0\town\t9");
}

#[test]
fn an_existing_table_that_would_alter_rows_refuses() {
    SOURCE.create(
        "narrow",
        "CREATE TABLE t (id INT PRIMARY KEY, at DATETIME(3), d DOUBLE, v VARCHAR(5))",
    );
    let fitting = "id INT PRIMARY KEY, at DATETIME(3), d DOUBLE, v VARCHAR(5)";
    for (from, to, words) in [
        ("DATETIME(3)", "DATETIME", "`at` is DATETIME, but the rows need DATETIME(3)"),
        ("DOUBLE", "DOUBLE(9, 2)", "`d` is DOUBLE(9,2)"),
        ("VARCHAR(5)", "CHAR(5)", "`v` is CHAR(5)"),
        ("VARCHAR(5)", "VARCHAR(5) CHARSET latin1", "`v` is VARCHAR(5) CHARACTER SET latin1"),
        ("VARCHAR(5)", "VARCHAR(5) NOT NULL", "`v` is NOT NULL"),
        (
            "VARCHAR(5)",
            "VARCHAR(5) UNIQUE",
            "its unique key `v` could make one row replace another",
        ),
        ("v VARCHAR(5)", "w INT NOT NULL", "it has no column `v`; `w` is NOT NULL with no default"),
        (" PRIMARY KEY", "", "it has no key, but the rows have key (id)"),
    ] {
        TARGET.create("narrow", &format!("CREATE TABLE t ({})", fitting.replace(from, to)));
        Job::new("narrow.t", &TARGET.keys(), "").run().refuses(&[words]);
    }
    let job = Job::new("narrow.t", "type: sqlite, path: out.db", "");
    job.sqlite("CREATE TABLE narrow_t (id INTEGER PRIMARY KEY, at TEXT, d REAL, v NUMERIC)");
    job.run().refuses(&["`v` is NUMERIC, but the rows need TEXT"]);
}

#[test]
fn a_warning_from_the_target_fails_the_job_and_names_the_row() {
    SOURCE.create("warned", "CREATE TABLE t (id INT PRIMARY KEY, n DECIMAL(5, 2)); INSERT INTO t VALUES (1, 1), (2, -2), (3, 3)");
    for target in [TARGET, MYSQL80] {
        target.create("warned", "CREATE TABLE t (id INT PRIMARY KEY, n DECIMAL(5, 2) UNSIGNED)");
        Job::new("warned.t", &target.keys(), "")
            .run()
            .fails(&["warned.t.n holds -2.00 (id = 2)", "Out of range"]);
        target.create("warned", "CREATE TABLE t (id INT PRIMARY KEY, n DECIMAL(5, 2), CONSTRAINT positive CHECK (n > 0))");
        Job::new("warned.t", &target.keys(), "")
            .run()
            .fails(&["warned.t has a row (id = 2)", "positive"]);
        assert_eq!(target.sql("SELECT COUNT(*) FROM warned.t WHERE id = 2"), "0");
    }
}

#[test]
fn a_failed_job_has_created_every_table_and_leaves_no_keyless_rows() {
    let tables = "CREATE TABLE log (n INT); CREATE TABLE t (id INT PRIMARY KEY, tags JSON); CREATE TABLE z (id INT PRIMARY KEY);";
    SOURCE.create(
        "partial",
        &format!(
            "{tables} {} INSERT INTO t VALUES (1, '{{}}'); ANALYZE TABLE log",
            fill("log", 200_000, "i % 9")
        ),
    );
    TARGET.drop("partial");
    let rule = format!(
        "transform: [{{ source-table: partial.t, component: {}, config: {{ column: tags }} }}]\npipeline: {{}}",
        guest("explode_json")
    );
    let job = Job::new(r"partial.\.*", &TARGET.keys(), &rule);
    job.run().fails(&["rejected"]);
    assert_eq!(
        TARGET.sql("SHOW TABLES FROM partial; SELECT COUNT(*) FROM partial.log"),
        "log\nt\nz\n0"
    );

    SOURCE.sql("DELETE FROM partial.t");
    job.run().succeeds();
    job.edit("sink: {", "sink: { save-mode: keep-schema-and-data,");
    job.run().refuses(&["partial.log has no key and has rows already"]);
    assert_eq!(TARGET.sql("SELECT COUNT(*) FROM partial.log"), "200000");
}

#[test]
fn a_target_that_is_a_source_or_that_may_not_be_written_refuses() {
    SOURCE.create("selfsame", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let by_another_name = SOURCE.keys().replace("127.0.0.1", "localhost");
    Job::new("selfsame.t", &by_another_name, "").run().refuses(&["both a source and a target"]);

    TARGET.drop("selfsame");
    for grant in ["SELECT, INSERT, DELETE ON selfsame.*", "SELECT, CREATE ON selfsame.*"] {
        TARGET.user("loader", &[grant]);
        Job::new("selfsame.t", &TARGET.keys_for("loader"), "")
            .run()
            .refuses(&["command denied", "GRANT CREATE"]);
    }
    TARGET.user("loader", &["CREATE, SELECT, INSERT, UPDATE, DELETE ON selfsame.*"]);
    Job::new("selfsame.t", &TARGET.keys_for("loader"), "").run().succeeds();
}

#[test]
fn a_table_that_mysql_cannot_create_refuses_in_the_plan() {
    SOURCE.create("toowide", "CREATE TABLE a (id INT PRIMARY KEY, x VARCHAR(10000)); CREATE TABLE b (id INT PRIMARY KEY, y VARCHAR(10000))");
    let route = |name: &str| {
        format!(r"route: [{{ source-table: 'toowide.\.*', sink-table: toowide.{name} }}]")
    };
    Job::new(r"toowide.\.*", &TARGET.keys(), &route("c"))
        .run()
        .refuses(&["cannot create toowide.c", "65535"]);
    Job::new("toowide.a", &TARGET.keys(), &route(&"c".repeat(65)))
        .run()
        .refuses(&["at most 64 characters"]);
}

#[test]
fn sqlite_upserts_and_refuses_what_it_cannot_hold() {
    SOURCE.create("lite", "CREATE TABLE a_b (id INT PRIMARY KEY, n BIGINT UNSIGNED); INSERT INTO a_b VALUES (1, 1), (2, 2)");
    let job = Job::new("lite.a_b", "type: sqlite, path: out.db", "");
    job.run().succeeds();
    SOURCE.sql("UPDATE lite.a_b SET n = 9223372036854775807 WHERE id = 1");
    job.run().succeeds();
    job.assert_output_equals("sqlite", SOURCE, "lite");
    SOURCE.sql("UPDATE lite.a_b SET n = n + 1");
    job.run().fails(&[
        "lite.a_b.n holds 9223372036854775808 (id = 1), which SQLite cannot store",
        "big-unsigned: text",
    ]);
    assert_eq!(job.sqlite("SELECT n FROM lite_a_b WHERE id = 2"), "2");

    SOURCE.create("lite_a", "CREATE TABLE B (id INT PRIMARY KEY)");
    Job::new("lite.a_b, lite_a.B", "type: sqlite, path: out.db", "")
        .run()
        .refuses(&["lite.a_b and lite_a.B would both be"]);
    Job::new("lite.a_b", "type: sqlite, path: job.yaml", "").run().refuses(&["not a database"]);
}

#[test]
fn names_stay_text_in_every_sink() {
    SOURCE.create("hostile", r#"CREATE TABLE `../a``; DROP "b'\` (`c``"'\` INT PRIMARY KEY COMMENT '\\'' --'); INSERT INTO `../a``; DROP "b'\` VALUES (7)"#);
    TARGET.drop("hostile");
    Job::new(r"hostile.\.*", &TARGET.keys(), "").run().succeeds();
    let inspect = r#"SHOW TABLES FROM hostile; SHOW FULL COLUMNS FROM hostile.`../a``; DROP "b'\`; SELECT * FROM hostile.`../a``; DROP "b'\`"#;
    assert_eq!(TARGET.sql(inspect), SOURCE.sql(inspect));

    let job = Job::new(r"hostile.\.*", "type: sqlite, path: out.db", "");
    job.run().succeeds();
    assert_eq!(job.sqlite(r#"SELECT "c`""'\" FROM "hostile_../a`; DROP ""b'\""#), "7");
    let job = Job::new(r"hostile.\.*", "type: parquet, path: lake", "");
    job.run().succeeds();
    assert_eq!(files_in(&job.path(r#"lake/hostile/%2E.%2Fa`; DROP "b'%5C"#)).len(), 1);
}
