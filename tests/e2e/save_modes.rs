//! What the save modes refuse, before they destroy anything.

use std::fs;

use crate::harness::*;

const TABLES: &str =
    "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); CREATE TABLE u LIKE t;";

#[test]
fn every_sink_is_checked_before_any_is_emptied() {
    let database = Sink::Postgres.database("guarded");
    SOURCE.create(&database, TABLES);
    TARGET.drop(&database);
    let sinks = [Sink::Sqlite, Sink::MySql, Sink::Postgres, Sink::Csv]
        .map(|sink| format!("{{ {}, save-mode: drop-schema }}", sink.keys()));
    let job = Job::new(&format!(r"{database}.\.*"), "SINKS", "");
    job.edit("{ SINKS }", &format!("[{}]", sinks.join(", ")));
    job.run().succeeds();
    SOURCE.sql(&format!("DELETE FROM {database}.t"));
    let is_untouched = || job.sqlite(&format!("SELECT * FROM {database}_t")) == "1";

    let notes = job.path(&format!("lake/{database}/u/notes.txt"));
    fs::write(&notes, "mine").unwrap();
    job.run().refuses(&["u/notes.txt, which Millrace has not written"]);
    job.edit("<null>, save-mode: drop-schema", "<null>, save-mode: keep-schema-drop-data");

    psql(&format!("CREATE VIEW {database}.w AS TABLE {database}.u"));
    job.run().refuses(&["a view depends on it"]);
    psql(&format!("DROP VIEW {database}.w"));

    TARGET.sql(&format!(
        "CREATE TABLE {database}.child (id INT, FOREIGN KEY (id) REFERENCES {database}.u (id))"
    ));
    job.run().refuses(&["of child refers to it"]);
    TARGET.sql(&format!("DROP TABLE {database}.child"));

    TARGET.user("no_drop", &["CREATE, SELECT, INSERT, UPDATE, DELETE ON *.*"]);
    job.edit(&TARGET.keys(), &TARGET.keys_for("no_drop"));
    job.run().refuses(&["the user may not drop it"]);
    assert!(is_untouched());
    TARGET.sql("GRANT DROP ON *.* TO no_drop");
    job.run().succeeds();
    assert!(!is_untouched() && notes.exists());
}

#[test]
fn a_source_is_never_a_target() {
    SOURCE.create("itself", TABLES);
    let route = "route: [{ source-table: itself.t, sink-table: itself.u }, { source-table: itself.u, sink-table: elsewhere.u }]";
    Job::new(r"itself.\.*", &format!("{}, save-mode: drop-schema", SOURCE.keys()), route)
        .run()
        .refuses(&["both a source and a target"]);
    assert_eq!(SOURCE.sql("TABLE itself.t"), "1");
}

#[test]
fn a_name_reaches_a_command_as_text() {
    SOURCE.create("shelled", "CREATE TABLE `$(touch hacked); 'x` (id INT)");
    let job = Sink::Jsonl.snapshot(r"shelled.\.*", "save-mode: custom-processing, custom-command: 'printf %s \"$MILLRACE_TABLE\" > name; exit $STATUS'", "");
    let job = job.with_variable("STATUS", "7");
    job.run().fails(&["`custom-command` failed", "7"]);
    assert_eq!(fs::read_to_string(job.path("name")).unwrap(), "$(touch hacked); 'x");
    assert!(!job.path("hacked").exists() && !job.path("lake/shelled").exists());
}

#[test]
fn custom_sql_runs_once_and_may_reshape_a_table() {
    SOURCE.create("customised", TABLES);
    TARGET
        .create("customised", "CREATE TABLE t (other INT PRIMARY KEY); CREATE TABLE runs (n INT)");
    let sql = "save-mode: custom-processing, custom-sql: 'INSERT INTO customised.runs VALUES (1); ALTER TABLE customised.t RENAME COLUMN other TO id'";
    let job = Sink::MySql.following(r"customised.\.*", sql, "");
    job.run().succeeds();
    SOURCE.sql("CREATE TABLE customised.v (id INT)");
    job.run().succeeds();
    assert_eq!(TARGET.sql("SELECT * FROM customised.t, customised.runs"), "1\t1");
    job.run_with(&["--restart"]).fails(&["`custom-sql` failed", "Unknown column 'other'"]);
}

#[test]
fn options_that_would_do_nothing_are_refused() {
    SOURCE.create("idle", TABLES);
    for (options, words) in [
        ("atomic: true", "`atomic` has no effect"),
        ("custom-sql: x", "has no effect under `save-mode: keep-schema-and-data`"),
        ("save-mode: custom-processing", "has nothing to run"),
        ("save-mode: custom-processing, custom-command: x", "does not support `custom-command`"),
        ("partition-keys: id", "does not support `partition-keys`"),
        (
            "overrides: [{ tables: idle.tt, save-mode: drop-schema }]",
            "the nearest tables are idle.t",
        ),
        ("overrides: [{ tables: idle.t, path: x }]", "unknown key `path` in an override"),
    ] {
        Sink::Sqlite.snapshot("idle.t", options, "").run().refuses(&[words]);
    }
}
