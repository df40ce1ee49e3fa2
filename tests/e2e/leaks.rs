//! What a rule hides does not arrive through another column or another table.

use crate::harness::*;

const PEOPLE: &str = "CREATE TABLE people (id INT PRIMARY KEY, name VARCHAR(20), email VARCHAR(80)); \
    INSERT INTO people VALUES (1, 'Ann', 'Ann@secret.example');";

/// One job that masks `email` and one that drops it, over all tables of a new database.
fn jobs(database: &str, more: &str) -> [Job; 2] {
    SOURCE.create(database, &format!("{PEOPLE} {more}"));
    let table = format!("{database}.people");
    let rules = [
        rule("transform", &table, "mask", "config: { columns: [email], key: k }"),
        format!("transform: [{{ source-table: {table}, projection: '* EXCEPT (email)' }}]"),
    ];
    rules.map(|rule| Sink::Jsonl.following(&format!(r"{database}.\.*"), "", &rule))
}

#[track_caller]
fn assert_nothing_leaked(job: &Job) {
    for file in files_in(&job.path("lake")) {
        let text = std::fs::read_to_string(&file).unwrap();
        assert!(!text.contains("secret.example"), "{}: {text}", file.display());
    }
}

#[test]
fn a_column_computed_from_a_hidden_one_needs_a_rule() {
    for change in [
        "ADD low VARCHAR(80) AS (LOWER(email))",
        "ADD low VARCHAR(80) DEFAULT (`EMAIL`)",
        "ADD low VARCHAR(90) AS (CONCAT('it''s `', email)) STORED",
        "ADD low VARCHAR(80); ALTER TABLE people ALTER low SET DEFAULT (email); INSERT INTO people (id, email) VALUES (2, 'b@secret.example')",
    ] {
        let [masking, dropping] = jobs("inferred", "");
        [&masking, &dropping].iter().for_each(|job| drop(job.run().succeeds()));
        SOURCE.sql(&format!("USE inferred; ALTER TABLE people {change}"));
        let reason = "`low` of inferred.people is computed from the hidden column `email`";
        for job in [&masking, &dropping] {
            job.run().fails(&[reason]);
            job.run_with(&["--restart"]).refuses(&[reason, "* EXCEPT (low)", "*, low"]);
        }
        masking.edit("[email]", "[email, low]");
        dropping.edit("(email)", "(email, low)");
        for job in [&masking, &dropping] {
            job.run_with(&["--resnapshot", "inferred.people", "--hidden-values", "keep"])
                .succeeds();
            assert_nothing_leaked(job);
        }
    }
}

#[test]
fn the_plan_opens_with_what_is_hidden() {
    let more = "ALTER TABLE people ADD `größe` INT, ADD doubled INT AS (`größe` * 2), ADD label VARCHAR(9) AS (CONCAT('`email`', id)); \
        CREATE VIEW names AS SELECT name FROM people";
    let [masking, dropping] = jobs("summed", more);
    let plan = masking.plan().ends_with(0, &["summed.names is a view, and is not copied"]).stdout;
    let summary = "Source tables: 1. Target tables: 1.\n  summed.people\nHidden columns:\n  email of summed.people, from the sink `jsonl`\n";
    assert!(plan.starts_with(summary), "{plan}");
    dropping.edit("(email)", "(email, `größe`)");
    dropping
        .plan()
        .refuses(&["`doubled` of summed.people is computed from the hidden column `größe`"]);
    dropping.edit("`größe`)", "`größe`), doubled");
    let plan = dropping.command(&["plan", "--json"]).succeeds().json();
    assert_eq!(plan["hidden"][0]["columns"], serde_json::json!(["email", "größe"]));
    masking.edit(r"summed.\.*", "summed.people, summed.names");
    masking
        .plan()
        .refuses(&["`summed.names` matches no table of the source: summed.names is a view"]);
}

#[test]
fn a_copy_of_the_table_needs_a_rule() {
    let fill = |table| format!("INSERT INTO {table} SELECT * FROM people");
    for (table, statements) in [
        ("people_v2", format!("CREATE TABLE people_v2 LIKE people; {}", fill("people_v2"))),
        (
            "lhmn_people",
            format!(
                "CREATE TABLE lhmn_people (id INT PRIMARY KEY, name VARCHAR(20), email VARCHAR(80)); {}",
                fill("lhmn_people")
            ),
        ),
        ("export", "CREATE TABLE export AS SELECT * FROM people".into()),
        ("export", "CREATE TABLE export AS SELECT UPPER(email) AS contact FROM people".into()),
        (
            "export",
            format!(
                "CREATE DATABASE IF NOT EXISTS copied_aside; CREATE TABLE copied_aside.x LIKE people; {}; RENAME TABLE copied_aside.x TO export",
                fill("copied_aside.x")
            ),
        ),
    ] {
        let [_, job] = jobs("copied", "");
        job.run().succeeds();
        SOURCE.sql(&format!("USE copied; CREATE TABLE ids AS SELECT id FROM people; {statements}"));
        let words = [
            &format!("copied.{table} "),
            "copied.people",
            "would arrive in clear",
            "`tables.exclude`",
        ];
        job.run().fails(&words);
        let again = job.run();
        assert!(again.status != Some(0) && again.stderr.contains(words[2]), "{}", again.stderr);
        job.edit("tables:", &format!("tables.exclude: copied.{table}, tables:"));
        job.run().succeeds();
        assert_nothing_leaked(&job);
        assert_eq!(Sink::Jsonl.rows(&job, ("copied", "ids"), "id", ""), ["1"]);
    }
}

#[test]
fn a_copy_from_before_the_job_is_withheld_until_it_is_named() {
    let [_, job] =
        jobs("backed_up", "CREATE TABLE people_old LIKE people; CREATE TABLE staff LIKE people");
    job.run().ends_with(0, &["backed_up.staff looks like a copy of backed_up.people"]);
    SOURCE.sql("USE backed_up; INSERT INTO people_old SELECT * FROM people");
    let reason =
        "backed_up.people_old looks like a copy of backed_up.people, whose `email` is hidden";
    job.plan().refuses(&[reason]);
    SOURCE.sql("DELETE FROM backed_up.people_old");
    job.run().fails(&[reason]);
    assert_nothing_leaked(&job);
    job.edit(r"backed_up.\.*", r"backed_up.\.*, backed_up.people_old");
    job.run().succeeds();
}

#[test]
fn a_partition_is_not_exchanged_into_an_unmasked_table() {
    let more =
        "CREATE TABLE spare LIKE people; ALTER TABLE people PARTITION BY HASH (id) PARTITIONS 1";
    let [job, _] = jobs("exchanged", more);
    job.run().succeeds();
    SOURCE.sql("USE exchanged; ALTER TABLE people EXCHANGE PARTITION p0 WITH TABLE spare");
    job.run().fails(&[
        "rows of exchanged.people, whose `email` is hidden, have moved into exchanged.spare",
    ]);
    job.edit("source-table: exchanged.people", r"source-table: 'exchanged.\.*'");
    job.run_with(&["--resnapshot", "exchanged.spare", "--hidden-values", "keep"]).succeeds();
    assert_nothing_leaked(&job);
    assert_eq!(Sink::Jsonl.rows(&job, ("exchanged", "spare"), "id", "id"), ["1"]);
}

#[test]
fn a_worker_knows_what_the_others_hide() {
    let [_, job] = jobs("crewed", "");
    let run_all = || ["0/2", "1/2"].map(|worker| job.run_with(&["--worker", worker]));
    run_all().into_iter().for_each(|outcome| drop(outcome.succeeds()));
    // Some of these are with the worker that has `people`, and some are not.
    for table in ["a", "b", "c", "d"] {
        SOURCE.sql(&format!(
            "USE crewed; CREATE TABLE {table} LIKE people; INSERT INTO {table} SELECT * FROM people"
        ));
    }
    for outcome in run_all() {
        outcome.fails(&["looks like a copy of crewed.people"]);
    }
    assert_nothing_leaked(&job);
}

#[test]
fn a_worker_knows_what_the_others_show() {
    let [_, job] =
        jobs("shown", "CREATE TABLE scores (points BIGINT); INSERT INTO scores VALUES (3)");
    let run_all = || ["0/2", "1/2"].map(|worker| job.run_with(&["--worker", worker]).succeeds());
    run_all();
    for table in ["a", "b", "c", "d"] {
        SOURCE.sql(&format!("USE shown; CREATE TABLE {table} AS SELECT * FROM scores"));
    }
    run_all();
    for table in ["a", "b", "c", "d"] {
        assert_eq!(Sink::Jsonl.rows(&job, ("shown", table), "points", ""), ["3"]);
    }
}
