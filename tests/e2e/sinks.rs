//! Several sinks in one job, and options for single tables.

use crate::harness::*;

const TABLES: &str = "CREATE TABLE people (id INT PRIMARY KEY, email VARCHAR(9)); CREATE TABLE log (id INT); \
    INSERT INTO people VALUES (1, 'a@b'); INSERT INTO log VALUES (1);";

fn with_sinks(database: &str, sinks: &str, rest: &str) -> Job {
    SOURCE.create(database, TABLES);
    let job = Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), "SINKS", rest);
    job.edit("{ SINKS }", &format!("[{sinks}]"));
    job
}

#[test]
fn one_read_feeds_each_sink_its_own_tables_through_its_own_rules() {
    TARGET.drop("fanned");
    TARGET.drop("fanned_dw");
    let sinks = format!(
        "{{ name: whole, {0} }}, {{ name: safe, {0}, tables: 'fanned_dw.\\.*' }}",
        TARGET.keys()
    );
    let mask = rule(
        "transform",
        "fanned.people",
        "mask",
        "config: { columns: [email], key: k }, sinks: [safe]",
    );
    let job = with_sinks(
        "fanned",
        &sinks,
        &format!(
            "{mask}\nroute: [{{ source-table: fanned.people, sink-table: fanned_dw.people, sinks: safe }}]"
        ),
    );
    let report = job.run().succeeds().json();
    assert_eq!([&report["rows_read"], &report["rows_written"]], [2, 3]);
    SOURCE.sql("USE fanned; ALTER TABLE people ADD n INT DEFAULT 3; INSERT INTO people VALUES (2, 'c@d', 4)");
    assert_eq!(job.run().succeeds().json()["rows_read"], 1);
    assert_eq!(TARGET.sql("SELECT email, n FROM fanned.people"), "a@b\t3\nc@d\t4");
    assert_eq!(
        TARGET.sql("SHOW TABLES IN fanned_dw; SELECT LENGTH(email), n FROM fanned_dw.people"),
        "people\n32\t3\n32\t4"
    );
    job.verify(&[]).found(0);

    job.edit("sinks: [safe]", "sinks: [saf]");
    job.plan().refuses(&["no sink is named `saf`", "the nearest is `safe`"]);
    let twice = with_sinks(
        "fanned",
        &format!("{{ name: a, {0} }}, {{ name: b, {0} }}", Sink::Csv.keys()),
        "",
    );
    twice.plan().refuses(&["the sinks `a` and `b` both write fanned.log"]);
}

#[test]
fn each_sink_goes_on_from_its_own_progress() {
    let (first, second) = ("{ type: sqlite, path: out.db }", "{ type: jsonl, path: lake }");
    let job = with_sinks(
        "apart",
        first,
        "pipeline: { execution.runtime-mode: BATCH, schema.change.behavior: evolve }",
    );
    let both = format!("[{first}, {second}]");
    let change = |sql: &str| {
        SOURCE.sql(&format!("USE apart; {sql}"));
        job.run().succeeds().json()["tables"]
            .as_array()
            .unwrap()
            .iter()
            .map(|table| table["rows_written"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    job.run().succeeds();
    job.edit(&format!("[{first}]"), &both);
    assert_eq!(change("INSERT INTO log VALUES (2)"), [1, 0, 2, 1]);
    job.edit(&both, &format!("[{second}]"));
    assert_eq!(
        change(
            "INSERT INTO log VALUES (3); ALTER TABLE log ADD v INT; INSERT INTO log VALUES (4, 4)"
        ),
        [2, 0]
    );
    job.edit(&format!("[{second}]"), &both);
    let status = job.command(&["status", "--json"]).succeeds().json();
    assert!(
        status["tables"][0]["lag_bytes"].as_u64() > status["tables"][2]["lag_bytes"].as_u64(),
        "{status}"
    );
    assert_eq!(change("DELETE FROM log WHERE id = 3"), [3, 0, 1, 0]);
    for sink in [Sink::Sqlite, Sink::Jsonl] {
        sink.assert_equals(&job, SOURCE, &["apart".into()]);
    }
}

#[test]
fn overrides_set_the_save_mode_and_batch_rows_of_some_tables() {
    let database = Sink::Postgres.database("overridden");
    SOURCE.create(
        &database,
        &format!(
            "CREATE TABLE small (id INT PRIMARY KEY); CREATE TABLE big LIKE small; {} {}",
            fill("small", 10, "i"),
            fill("big", 10, "i")
        ),
    );
    psql(&format!(
        "CREATE SCHEMA {database}; CREATE TABLE {database}.small (id int PRIMARY KEY); INSERT INTO {database}.small VALUES (0); CREATE TABLE {database}.big AS SELECT 'x' y"
    ));
    let options = format!(
        "save-mode: drop-schema, overrides: [{{ tables: {database}.small, save-mode: keep-schema-and-data, batch-rows: 3 }}]"
    );
    Sink::Postgres.snapshot(&format!(r"{database}.\.*"), &options, "").run().succeeds();
    // Each write of a copy is a transaction.
    let transactions = |table: &str| {
        psql(&format!("SELECT count(*), count(DISTINCT xmin::text) FROM {database}.{table}"))
    };
    assert_eq!([transactions("small"), transactions("big")], ["11 5", "10 1"]);
}

#[test]
fn a_table_with_a_short_flush_interval_does_not_wait_for_the_rest() {
    let job = with_sinks(
        "flushed",
        "{ type: jsonl, path: lake, flush-interval: 1h, overrides: [{ tables: flushed.people, flush-interval: 0s }] }",
        "pipeline: { parallelism: 1 }",
    );
    let rows = |table: &str| Sink::Jsonl.rows(&job, ("flushed", table), "id", "").len();
    let mut stream = job.stream();
    stream.wait_until("the copy is there", || rows("log") == 1);
    std::thread::sleep(std::time::Duration::from_secs(1));
    SOURCE.sql("INSERT INTO flushed.log VALUES (2)");
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(rows("log"), 1);
    SOURCE.sql("INSERT INTO flushed.people VALUES (2, '')");
    stream.wait_until("both are there", || rows("people") == 2 && rows("log") == 2);
    stream.stop().succeeds();
}
