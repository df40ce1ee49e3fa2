//! A binlog that does not spell a change out. The job reads the rows, or the table, again.

use crate::harness::*;

/// A session's settings would reach the other tests of a shared server through its binlog.
fn following(database: &str, tables: &str, rules: &str) -> Job {
    RESTORED.create(database, tables);
    TARGET.drop(database);
    let pipeline = "pipeline: { execution.runtime-mode: BATCH, schema.change.behavior: evolve }";
    Job::following(
        &RESTORED.keys(),
        &format!(r"{database}.\.*"),
        &TARGET.keys(),
        &format!("{rules}\n{pipeline}"),
    )
}

const DOCUMENTS: &str = "
    CREATE TABLE doc (id INT PRIMARY KEY, title VARCHAR(9) DEFAULT 'new', body TEXT, size INT AS (LENGTH(body)));
    INSERT INTO doc (id, title, body) VALUES (1, 'a', 'one'), (2, 'b', 'two'), (3, 'c', 'three'), (4, 'd', 'four');";
const EDITS: &str = "
    UPDATE doc SET title = 'x' WHERE id = 1; UPDATE doc SET id = 20 WHERE id = 2; DELETE FROM doc WHERE id = 3;
    INSERT INTO doc (id) VALUES (5), (6); UPDATE doc SET title = 'y' WHERE id = 6; DELETE FROM doc WHERE id = 6;
    UPDATE doc SET title = 'z' WHERE id = 4; UPDATE doc SET id = 40 WHERE id = 4;";

#[test]
fn images_without_all_columns_are_read_again() {
    let _turn = Server::reserve();
    for image in ["MINIMAL", "NOBLOB"] {
        for (rules, condition) in [
            ("", "TRUE"),
            ("transform: [{ source-table: sparse.doc, filter: title < 'x' }]", "title < 'x'"),
        ] {
            let job = following("sparse", DOCUMENTS, rules);
            job.run().succeeds();
            RESTORED.sql(&format!("USE sparse; SET binlog_row_image = {image}; {EDITS}"));
            job.run().succeeds();
            assert_eq!(
                TARGET.sql("TABLE sparse.doc"),
                RESTORED.sql(&format!("SELECT * FROM sparse.doc WHERE {condition}"))
            );
        }
    }
}

#[test]
fn a_server_with_minimal_images_is_refused_only_where_old_values_find_the_row() {
    let _turn = Server::reserve();
    let plain = following(
        "minimal",
        &format!("{DOCUMENTS} CREATE TABLE bag (v INT, w TEXT); INSERT INTO bag VALUES (1, 'a')"),
        "",
    );
    let rule = "transform: [{ source-table: minimal.doc, primary-keys: title }]";
    let rekeyed = Job::following(&RESTORED.keys(), "minimal.doc", &Sink::Sqlite.keys(), rule);
    RESTORED.sql("SET GLOBAL binlog_row_image = MINIMAL");
    let (first, refusal) = (plain.run(), rekeyed.plan());
    RESTORED
        .sql(&format!("USE minimal; {EDITS} UPDATE bag SET v = 2; INSERT INTO bag (v) VALUES (3)"));
    let second = plain.run();
    RESTORED.sql("SET GLOBAL binlog_row_image = FULL");
    first.succeeds();
    second.succeeds();
    TARGET.assert_prints_as(RESTORED, "minimal");
    refusal.refuses(&["the old value of `title`", "binlog_row_image"]);
}

#[test]
fn a_statement_has_the_tables_that_it_may_write_backfilled() {
    let _turn = Server::reserve();
    let job = following(
        "stated",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE other LIKE t; INSERT INTO other VALUES (1, 1)",
        "",
    );
    RESTORED.create(
        "aside",
        "CREATE TABLE inbox (id INT); CREATE TABLE sums (n INT); CREATE VIEW seen AS SELECT * FROM stated.t; \
         CREATE TRIGGER keep AFTER INSERT ON inbox FOR EACH ROW INSERT INTO stated.t VALUES (NEW.id, 0);\nDELIMITER //\n\
         CREATE FUNCTION bump() RETURNS INT DETERMINISTIC BEGIN UPDATE seen SET v = v + 1; RETURN 1; END //",
    );
    job.run().succeeds();
    for (statement, reaches) in [
        ("INSERT INTO stated.t VALUES (1, 1), (2, 2)", true),
        ("INSERT INTO sums SELECT COUNT(*) FROM stated.t", false),
        ("DELETE FROM seen WHERE id = 1", true),
        ("INSERT INTO inbox VALUES (3)", true),
        ("INSERT INTO sums VALUES (bump())", true),
        ("DO bump()", true),
        ("UPDATE stated.t a JOIN sums SET a.v = 9", true),
        // The job looks ahead from a later file than the one it has started in.
        ("DO SLEEP(1); FLUSH BINARY LOGS; INSERT INTO inbox VALUES (4); DROP TRIGGER keep", true),
    ] {
        RESTORED.sql(&format!("USE aside; SET binlog_format = STATEMENT; {statement}"));
        let stderr = job.run().succeeds().stderr;
        assert_eq!(stderr.contains("stated.t"), reaches, "{statement}: {stderr}");
        TARGET.assert_equals(RESTORED, "stated");
    }
}

#[test]
fn a_table_that_has_changed_unseen_is_described_again() {
    let _turn = Server::reserve();
    let job = following(
        "unseen",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)",
        "",
    );
    job.run().succeeds();
    for changes in [
        "SET sql_log_bin = 0; ALTER TABLE t ADD w INT DEFAULT 5 FIRST; SET sql_log_bin = 1; INSERT INTO t VALUES (6, 2, 2)",
        "ALTER TABLE t ADD d DECIMAL(12.2) DEFAULT 7; UPDATE t SET v = 3 WHERE id = 2",
        "SET sql_log_bin = 0; ALTER TABLE t MODIFY v VARCHAR(9), DROP w; SET sql_log_bin = 1; INSERT INTO t VALUES (3, 'c', 1)",
        // The row events look as before.
        "ALTER TABLE t ADD e ENUM('a', 'b') DEFAULT 'a', ADD x INT DEFAULT 1, ADD y INT DEFAULT 2",
        "DO SLEEP(1); FLUSH BINARY LOGS; SET sql_log_bin = 0; ALTER TABLE t MODIFY e ENUM('b', 'a') DEFAULT 'a'; SET sql_log_bin = 1; INSERT INTO t (id) VALUES (4)",
        "SET sql_log_bin = 0; ALTER TABLE t CHANGE x y INT, CHANGE y x INT; SET sql_log_bin = 1; INSERT INTO t (id, x) VALUES (5, 7)",
        "SET sql_log_bin = 0; CREATE TABLE u (id INT PRIMARY KEY); SET sql_log_bin = 1; INSERT INTO u VALUES (1)",
    ] {
        RESTORED.sql(&format!("USE unseen; {changes}"));
        job.run().succeeds();
        TARGET.assert_equals(RESTORED, "unseen");
    }
    job.edit("evolve", "exception");
    RESTORED.sql("USE unseen; SET sql_log_bin = 0; ALTER TABLE u ADD v INT; SET sql_log_bin = 1; INSERT INTO u VALUES (2, 2)");
    let stopped = job.run();
    assert!(
        stopped.status != Some(0) && stopped.stderr.contains("exception"),
        "{}",
        stopped.stderr
    );
}

#[test]
fn a_hidden_column_that_may_have_moved_unseen_stops_the_job() {
    let _turn = Server::reserve();
    let job = following(
        "unseen_leak",
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(20)); INSERT INTO t VALUES (1, 'ann@example.com')",
        &rule("transform", "unseen_leak.t", "mask", "config: { columns: [email], key: k }"),
    );
    job.run().succeeds();
    RESTORED.sql(
        "USE unseen_leak; SET sql_log_bin = 0; ALTER TABLE t CHANGE email old VARCHAR(20), ADD email VARCHAR(20); \
         SET sql_log_bin = 1; INSERT INTO t VALUES (2, 'bob@example.com', NULL)",
    );
    let stopped = job.run();
    assert!(
        stopped.status != Some(0) && stopped.stderr.contains("hidden column `email`"),
        "{}",
        stopped.stderr
    );
    job.run_with(&["--resnapshot", "all"])
        .refuses(&["hidden column `email`", "--resnapshot unseen_leak.t"]);
    assert!(!TARGET.sql("TABLE unseen_leak.t").contains("example"));
}

#[test]
fn after_a_purge_one_flag_backfills_the_targets_in_place() {
    let _turn = Server::reserve();
    let job = following(
        "purged",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE bag (v INT); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3); INSERT INTO bag VALUES (1), (2); CREATE TABLE gone LIKE t; INSERT INTO gone VALUES (1, 1)",
        "",
    );
    job.run().succeeds();
    RESTORED.sql("USE purged; DELETE FROM t WHERE id = 1; ALTER TABLE t ADD w INT DEFAULT 4; UPDATE t SET v = 9 WHERE id = 2; DELETE FROM bag WHERE v = 1; RENAME TABLE gone TO come; FLUSH BINARY LOGS");
    let end = RESTORED.log_end();
    RESTORED.sql(&format!("PURGE BINARY LOGS TO '{}'", end.split_once(':').unwrap().0));
    TARGET.sql(
        "USE purged; CREATE TABLE IF NOT EXISTS _millrace.purged (id INT); TRUNCATE _millrace.purged; \
         CREATE TRIGGER watch AFTER DELETE ON t FOR EACH ROW INSERT INTO _millrace.purged VALUES (OLD.id)",
    );
    job.edit("sink: {", "sink: { target-triggers: fire,");
    job.run().refuses(&["purged", "--resnapshot all"]);
    job.run_with(&["--resnapshot", "all"]).succeeds();
    TARGET.assert_prints_as(RESTORED, "purged");
    assert_eq!(TARGET.sql("TABLE purged.gone"), "");
    // The rows were replaced one by one, and the stale one went last.
    assert_eq!(TARGET.sql("TABLE _millrace.purged"), "2\n3\n1");
}
