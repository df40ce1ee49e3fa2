//! Nothing but a save mode removes a row that cannot be shown to be the job's.

use std::io::{BufRead, BufReader};

use crate::harness::*;

const SHARDS: &str = "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b LIKE a; \
    INSERT INTO a VALUES (1), (2); INSERT INTO b VALUES (1), (3)";

fn route(database: &str, table: &str) -> String {
    format!(
        "route: [{{ source-table: {database}.{table}, sink-table: {database}.t, shard-column: origin }}]"
    )
}

#[test]
fn each_job_repairs_and_empties_only_its_shard() {
    for follows in [false, true] {
        let database = Sink::MySql.database("two_jobs");
        SOURCE.create(&database, SHARDS);
        let [first, second] = ["a", "b"].map(|table| {
            let (tables, rules) = (format!("{database}.{table}"), route(&database, table));
            if follows {
                Sink::MySql.following(&tables, "", &rules)
            } else {
                Sink::MySql.snapshot(&tables, "", &rules)
            }
        });
        let rows =
            || sorted(&TARGET.sql(&format!("SELECT RIGHT(origin, 1), id FROM {database}.t")));
        first.run().succeeds();
        second.run().succeeds();
        TARGET.sql(&format!("INSERT INTO {database}.t VALUES (7, '{database}.a')"));
        let repair = first.verify(&["--repair", "--strict"]);
        assert_eq!(repair.json()["others"], 2);
        assert_eq!(repair.found(0), [0, 1, 0]);
        assert_eq!(rows(), ["a 1", "a 2", "b 1", "b 3"]);
        if follows {
            SOURCE.sql(&format!("TRUNCATE {database}.a"));
            first.run().succeeds();
            assert_eq!(rows(), ["b 1", "b 3"]);
        }
    }
}

#[test]
fn the_rows_of_a_job_that_joins_during_a_copy_or_a_repair_stay() {
    let cases = [(Sink::MySql, "run"), (Sink::MySql, "verify --repair"), (Sink::Csv, "run")];
    for (index, (sink, command)) in cases.into_iter().enumerate() {
        let database = sink.database(&format!("joined{index}"));
        SOURCE.create(&database, &format!("{SHARDS}; DELETE FROM b WHERE id = 1"));
        let route = route(&database, "a").replace(", shard-column: origin", "");
        let job = sink.snapshot(&format!("{database}.a"), "", &route);
        let other = job.text().replace(&format!("{database}.a"), &format!("{database}.b"));
        job.write(
            "other.yaml",
            other.replace("sink: {", "sink: { save-mode: keep-schema-and-data,"),
        );
        job.run().succeeds();
        // It now takes some seconds after it has planned.
        SOURCE.sql(&format!("INSERT INTO {database}.a VALUES (4), (5), (6)"));
        job.edit("source: {", "source: { scan.rate-limit: 1,");
        let mut slow = job.start(&Vec::from_iter(command.split(' ')));
        let mut log = BufReader::new(slow.stderr.take().unwrap()).lines();
        log.find(|line| line.as_ref().unwrap().contains("started")).unwrap().unwrap();
        job.step("run other.yaml").succeeds();
        slow.wait().unwrap();
        assert_eq!(sink.rows(&job, (&database, "t"), "id", "")[..3], ["1", "2", "3"], "{command}");
    }
}

#[test]
fn files_with_another_jobs_rows_are_not_written_anew() {
    SOURCE.create("two_lakes", SHARDS);
    let job = Sink::Csv.snapshot(
        "two_lakes.a",
        "save-mode: keep-schema-and-data",
        &route("two_lakes", "a"),
    );
    job.write("other.yaml", job.text().replace("two_lakes.a", "two_lakes.b"));
    job.run().succeeds();
    job.step("run other.yaml").succeeds();
    SOURCE.sql("DELETE FROM two_lakes.a WHERE id = 2");
    job.verify(&["--repair"]).ends_with(3, &["they hold other jobs' rows"]);
    assert_eq!(Sink::Csv.rows(&job, ("two_lakes", "t"), "id", ""), ["1", "1", "2", "3"]);
}

#[test]
fn rows_from_before_the_job_stay_until_a_save_mode_gives_them_to_it() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY);";
    SOURCE.create("seeded", &format!("{table} INSERT INTO t VALUES (1)"));
    TARGET.create("seeded", &format!("{table} INSERT INTO t VALUES (50)"));
    let job = Sink::MySql.following("seeded.t", "save-mode: keep-schema-and-data", "");
    job.run().succeeds();
    let repair = job.verify(&["--repair"]).ends_with(3, &["no row is removed from seeded.t"]);
    assert_eq!(repair.found(3), [0, 1, 0]);
    SOURCE.sql("TRUNCATE seeded.t");
    job.run().fails(&["would have to empty seeded.t", "had rows before", "keep-schema-drop-data"]);
    assert_eq!(TARGET.sql("SELECT * FROM seeded.t"), "1\n50");
    job.edit("keep-schema-and-data", "keep-schema-drop-data");
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "seeded");
}

#[test]
fn a_renamed_target_stays_the_jobs() {
    let database = Sink::MySql.database("moved");
    SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let job = Sink::MySql.following(&format!(r"{database}.\.*"), "", "");
    job.run().succeeds();
    SOURCE.sql(&format!("RENAME TABLE {database}.t TO {database}.u"));
    job.run().succeeds();
    TARGET.sql(&format!("INSERT INTO {database}.u VALUES (2)"));
    job.verify(&["--repair"]).found(0);
    TARGET.assert_equals(SOURCE, &database);
}
