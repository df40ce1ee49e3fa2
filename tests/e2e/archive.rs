//! `preserve`, and a `snapshot` job's second run: the target follows, and what it loses is kept.

use serde_json::Value;

use crate::harness::*;

const TABLE: &str =
    "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2);";

fn with_default_behaviour(sink: Sink, tables: &str, options: &str) -> Job {
    let job = sink.following(tables, options, "");
    job.edit(", schema.change.behavior: evolve", "");
    job
}

fn listed(job: &Job) -> Vec<Value> {
    job.command(&["status", "--json"]).succeeds().json()["archive"].as_array().unwrap().clone()
}

/// The rows of all that the archive has from `target`.
fn archived(sink: Sink, job: &Job, target: &str, columns: &str) -> String {
    let entries = listed(job).into_iter().filter(|entry| entry["target"] == target);
    let rows = entries.flat_map(|entry| {
        assert!(entry["bytes"].is_u64(), "{entry}");
        sink.rows(job, entry["table"].as_str().unwrap().split_once('.').unwrap(), columns, "")
    });
    Vec::from_iter(rows).join("; ")
}

pub fn what_ddl_destroys_is_archived(sink: Sink) {
    let database = sink.database("preserved");
    let tables = ["emptied", "dropped", "narrowed", "retyped", "parted"];
    let create = tables.map(|table| TABLE.replace(" t ", &format!(" {table} ")));
    let partition = "ALTER TABLE parted PARTITION BY RANGE (id) \
        (PARTITION old VALUES LESS THAN (2), PARTITION new VALUES LESS THAN MAXVALUE)";
    SOURCE.create(&database, &(create.concat() + partition));
    let job = with_default_behaviour(sink, &format!(r"{database}.\.*"), "");
    job.run().succeeds();
    SOURCE.sql(&format!(
        "USE {database}; TRUNCATE emptied; INSERT INTO emptied VALUES (3, 3); DROP TABLE dropped; \
         ALTER TABLE narrowed DROP v; ALTER TABLE retyped MODIFY v DECIMAL(4,2); ALTER TABLE parted DROP PARTITION old"
    ));
    job.run().succeeds();
    sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
    let kept = tables.map(|table| archived(sink, &job, &format!("{database}.{table}"), "id, v"));
    assert_eq!(kept, ["1 1; 2 2", "1 1; 2 2", "1 1; 2 2", "1 1; 2 2", "1 1"]);
    assert!(job.command(&["status"]).succeeds().stdout.contains("The archive holds"));

    job.edit("sink: {", "sink: { archive-retention: 1s,");
    std::thread::sleep(std::time::Duration::from_secs(1));
    job.run().succeeds();
    assert_eq!(listed(&job), [] as [Value; 0]);
}

pub fn a_second_snapshot_equals_the_source(sink: Sink) {
    check_second_snapshot(sink, false);
}

pub fn a_second_split_equals_the_source(sink: Sink) {
    check_second_snapshot(sink, true);
}

fn check_second_snapshot(sink: Sink, is_split: bool) {
    let database = sink.database(if is_split { "split_again" } else { "refreshed" });
    let bag = "CREATE TABLE bag (v INT); INSERT INTO bag VALUES (1), (1), (2)";
    let has_bag = !is_split || !sink.needs_keys() && sink != Sink::Kafka;
    SOURCE.create(&database, &format!("{TABLE} {bag}"));
    let job = sink.snapshot(&format!(r"{database}.\.*"), "", "");
    job.edit("pipeline: {", &format!("pipeline: {{ name: {},", job.name()));
    job.edit(
        "tables:",
        &format!(
            "scan.snapshot.lock-timeout: 2min, {} tables:",
            if has_bag { "" } else { r"tables.exclude: '\.*.bag'," }
        ),
    );
    let job = job.split_if(is_split).with_variable("EXCLUDED", if has_bag { "" } else { "bag" });
    job.run().succeeds();
    SOURCE.sql(&format!(
        "USE {database}; DELETE FROM t WHERE id = 1; UPDATE t SET v = 9; INSERT INTO t VALUES (3, 3); \
         DELETE FROM bag WHERE v = 1 LIMIT 1"
    ));
    job.run().succeeds();
    sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
    if !sink.is_files() && sink != Sink::Kafka {
        assert_eq!(archived(sink, &job, &format!("{database}.t"), "id, v"), "1 1");
    }
}

#[test]
fn a_second_snapshot_deletes_no_row_that_may_be_another_writers() {
    SOURCE.create("not_mine", TABLE);
    TARGET.create(
        "not_mine",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (9, 9)",
    );
    let job = Sink::MySql.snapshot("not_mine.t", "", "");
    job.run().succeeds();
    job.run().refuses(&["cannot make not_mine.t", "had rows before", "keep-schema-drop-data"]);
    job.edit("sink: {", "sink: { save-mode: keep-schema-and-data,");
    job.run().succeeds();
    assert_eq!(TARGET.sql("SELECT id FROM not_mine.t"), "1\n2\n9");
}

#[test]
fn a_job_that_has_kept_something_moves_to_preserve_only_when_told() {
    SOURCE.create(
        "was_lenient",
        &format!("{TABLE} CREATE TABLE u LIKE t; INSERT INTO u VALUES (5, 5)"),
    );
    TARGET.drop("was_lenient");
    let job = Sink::MySql.following(r"was_lenient.\.*", "", "");
    job.edit("behavior: evolve", "behavior: lenient");
    job.run().succeeds();
    SOURCE.sql("USE was_lenient; TRUNCATE t; INSERT INTO t VALUES (3, 3); ALTER TABLE u DROP v");
    job.run().succeeds();
    assert_eq!(TARGET.sql("SELECT id FROM was_lenient.t; TABLE was_lenient.u"), "1\n2\n3\n5\t5");

    job.edit("schema.change.behavior: lenient", "");
    job.run().refuses(&["was_lenient.t", "`schema.change.behavior: lenient`", "`preserve`"]);
    job.edit("pipeline: {", "pipeline: { schema.change.behavior: preserve,");
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "was_lenient");
    assert_eq!(archived(Sink::MySql, &job, "was_lenient.t", "id, v"), "1 1; 2 2");
    assert_eq!(archived(Sink::MySql, &job, "was_lenient.u", "id, v"), "5 5");
}

#[test]
fn a_newly_hidden_column_is_purged_from_the_archive() {
    SOURCE.create("hidden_later", TABLE);
    TARGET.drop("hidden_later");
    let job = with_default_behaviour(Sink::MySql, "hidden_later.t", "");
    job.run().succeeds();
    SOURCE.sql("USE hidden_later; TRUNCATE t; INSERT INTO t VALUES (3, 3)");
    job.run().succeeds();
    let table = listed(&job)[0]["table"].as_str().unwrap().to_owned();
    job.edit(
        "pipeline:",
        "transform: [{ source-table: hidden_later.t, projection: id }]\npipeline:",
    );
    job.run().refuses(&["`v`", &table, "--hidden-values purge"]);
    job.run_with(&["--hidden-values", "purge"]).succeeds();
    assert_eq!(TARGET.sql("TABLE hidden_later.t"), "3");
    assert!(listed(&job).is_empty() && TARGET.try_sql(&format!("TABLE {table}")).is_err());
}

#[test]
fn plan_warns_of_an_archive_that_the_user_may_not_write() {
    SOURCE.create("no_archive", TABLE);
    TARGET.user("no_archive", &["ALL ON no_archive.*", "ALL ON _millrace.*"]);
    let job = Job::following(&SOURCE.keys(), "no_archive.t", &TARGET.keys_for("no_archive"), "");
    job.plan().ends_with(0, &["cannot keep an archive", "ON `_millrace_archive`.* TO"]);
    TARGET.sql("GRANT ALL ON _millrace_archive.* TO no_archive");
    assert!(!job.plan().succeeds().stderr.contains("cannot keep an archive"));
}
