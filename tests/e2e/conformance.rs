//! What every sink must do. The lists at the end say which cases apply to which sink.

use crate::archive::{
    a_second_snapshot_equals_the_source, a_second_split_equals_the_source,
    what_ddl_destroys_is_archived,
};
use crate::backfill::{
    a_backfill_makes_the_targets_equal_again, a_newly_masked_column_leaves_no_old_value,
};
use crate::harness::*;
use crate::history::{history_equals_the_transactions, history_outlasts_ddl};

const TABLE: &str =
    "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2);";

/// Doris and StarRocks hold no value of over 1 MB.
fn can_hold(sink: Sink, case: &str) -> bool {
    !sink.is_warehouse() || !case.contains("binary")
}

fn those_it_can_hold(sink: Sink, databases: &[String]) -> Vec<String> {
    Vec::from_iter(databases.iter().filter(|database| can_hold(sink, database)).cloned())
}

fn without_tables_it_cannot_take(job: Job, sink: Sink) -> Job {
    if !sink.needs_keys() {
        return job;
    }
    job.edit("tables:", &format!(r"tables.exclude: '\.*.({})', tables:", KEYLESS.join("|")));
    job.with_variable("EXCLUDED", &KEYLESS.join(" "))
}

/// All cases in one job: copied, changed through the binlog with their DDL, and replayed.
fn types_changes_evolution_and_replay(sink: Sink) {
    let cases: Vec<_> = Case::all()
        .filter(|case| can_hold(sink, &case.name))
        .map(|case| (sink.database(&format!("all_{}", case.name)), case))
        .collect();
    cases.iter().for_each(|(database, case)| case.create(SOURCE, database));
    let databases: Vec<_> = cases.iter().map(|(database, _)| database.clone()).collect();
    let job = sink.following(
        &format!(r"({}).\.*", databases.join("|")),
        &sink.exact_options().join(", "),
        "",
    );
    if sink.needs_keys() {
        job.run().refuses(&["has no key", "`primary-keys`"]);
    }
    let job = without_tables_it_cannot_take(job, sink);
    let from = job.run().end();
    sink.assert_equals(&job, SOURCE, &databases);
    cases.iter().for_each(|(database, case)| case.change(SOURCE, database));
    let to = job.run().end();
    sink.assert_equals(&job, SOURCE, &databases);
    job.run_with(&["--from", &from, "--to", &to]).succeeds();
    sink.assert_equals(&job, SOURCE, &databases);
    if sink != Sink::Kafka {
        job.verify(&[]).found(0);
    }
}

/// With its default options, a sink holds a case or names the option that settles it.
fn exact_or_refused(sink: Sink) {
    let databases = those_it_can_hold(sink, Case::shared_after_changes());
    // One folder serves all cases, because a reader takes seconds to start.
    let job = Job::from_file("");
    for database in &databases {
        let with_defaults =
            sink.snapshot(&format!(r"{database}.\.*"), "save-mode: drop-schema", "");
        job.write("job.yaml", with_defaults.text());
        let mut options = sink.exact_options().to_vec();
        while let Some(refusal) = Some(job.run()).filter(|outcome| outcome.status != Some(0)) {
            let is_named = |option: &&str| {
                [*option, option.trim_end_matches(": 90000000")]
                    .iter()
                    .any(|spelling| refusal.stderr.contains(&format!("`{spelling}`")))
            };
            let named = options.iter().position(is_named);
            let option =
                options.remove(named.unwrap_or_else(|| panic!("{database}: {}", refusal.stderr)));
            job.edit("save-mode:", &format!("{option}, save-mode:"));
        }
    }
    sink.assert_equals(&job, SOURCE, &databases);
}

/// Also tables whose columns could be taken for those of a change log.
fn a_split_snapshot_holds_every_case(sink: Sink) {
    let lookalikes = sink.database("parts");
    SOURCE.create(
        &lookalikes,
        "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20), city VARCHAR(20), n BIGINT); \
         INSERT INTO t VALUES (1, 'Ann', 'Oslo', 5), (2, 'delete', 'Rome', 6); \
         CREATE TABLE narrow (id INT PRIMARY KEY, v INT); INSERT INTO narrow VALUES (1, 1)",
    );
    let mut databases = those_it_can_hold(sink, Case::shared_before_changes());
    databases.push(lookalikes);
    let tables = format!(r"({}).\.*", databases.join("|"));
    let job = sink.snapshot(&tables, &sink.exact_options().join(", "), "").split_if(true);
    let job = without_tables_it_cannot_take(job, sink);
    job.run().succeeds();
    sink.assert_equals(&job, SOURCE, &databases);
    if sink != Sink::Kafka {
        job.verify(&["--strict"]).found(0);
    }
}

fn save_modes(sink: Sink) {
    check_save_modes(sink, false);
}

fn save_modes_of_a_split(sink: Sink) {
    check_save_modes(sink, true);
}

fn check_save_modes(sink: Sink, is_split: bool) {
    let database = sink.database(if is_split { "split_modes" } else { "modes" });
    SOURCE.create(&database, TABLE);
    let job = sink
        .snapshot(&format!("{database}.t"), "save-mode: ERROR_WHEN_EXISTS", "")
        .split_if(is_split);
    let rows = || sink.rows(&job, (&database, "t"), "id, v", "").join("; ");
    let change_source = |sql: &str| drop(SOURCE.sql(&format!("USE {database}; {sql}")));
    job.run().succeeds();
    job.run().refuses(&["exists in the sink", "error-when-exists"]);

    change_source("DELETE FROM t; INSERT INTO t VALUES (3, 3)");
    job.edit("ERROR_WHEN_EXISTS", "keep-schema-and-data");
    job.run().succeeds();
    assert_eq!(rows(), "1 1; 2 2; 3 3");

    job.edit("keep-schema-and-data", "keep-schema-drop-data");
    assert!(job.plan().succeeds().stdout.contains("a run first empties it"));
    assert_eq!(rows(), "1 1; 2 2; 3 3");
    job.run().succeeds();
    assert_eq!(rows(), "3 3");

    change_source("ALTER TABLE t MODIFY v CHAR(1); UPDATE t SET id = 4, v = 'x'");
    job.edit("keep-schema-drop-data", "DROP_SCHEMA");
    job.run().succeeds();
    assert_eq!(rows(), "4 x");

    let (custom, expected) = match sink {
        Sink::Kafka | Sink::Iceberg | Sink::Rest => {
            job.edit("DROP_SCHEMA", "custom-processing, custom-sql: a");
            return drop(job.run().refuses(&["does not support `save-mode: custom-processing`"]));
        }
        Sink::Doris | Sink::StarRocks => {
            (format!("custom-sql: 'DELETE FROM {database}.t WHERE id = 4'"), "4 x")
        }
        Sink::Sqlite => (
            format!(
                "custom-sql: 'UPDATE {database}_t SET id = 5; UPDATE {database}_t SET id = id + 1'"
            ),
            "4 x; 6 x",
        ),
        Sink::MySql | Sink::Postgres => (
            format!(
                "custom-sql: 'UPDATE {database}.t SET id = 5; UPDATE {database}.t SET id = id + 1'"
            ),
            "4 x; 6 x",
        ),
        _ => (
            "custom-command: 'echo \"${MILLRACE_TABLE} in $MILLRACE_DATABASE\" | tee -a said'"
                .into(),
            "4 x; 4 x",
        ),
    };
    job.edit("DROP_SCHEMA", &format!("custom-processing, {custom}"));
    job.run().succeeds().json();
    assert_eq!(rows(), expected);
    assert!(
        !sink.is_files()
            || std::fs::read_to_string(job.path("said")).unwrap() == format!("t in {database}\n")
    );
}

fn a_save_mode_runs_once(sink: Sink) {
    let database = sink.database("once");
    SOURCE
        .create(&database, &format!("{TABLE} CREATE TABLE u LIKE t; INSERT INTO u VALUES (9, 9)"));
    let route =
        format!(r"route: [{{ source-table: '{database}.\.*', sink-table: {database}.merged }}]");
    let job = sink.following(&format!(r"{database}.\.*"), "save-mode: drop-schema", &route);
    let rows = || sink.rows(&job, (&database, "merged"), "id, v", "id").join("; ");
    job.run().succeeds();
    SOURCE.sql(&format!("SET sql_log_bin = 0; DELETE FROM {database}.u; SET sql_log_bin = 1; DELETE FROM {database}.t WHERE id = 1"));
    assert!(job.plan().succeeds().stdout.contains("A run drops and empties nothing"));
    job.run().succeeds();
    assert_eq!(rows(), "2 2; 9 9");
    job.run_with(&["--restart"]).succeeds();
    assert_eq!(rows(), "2 2");
}

/// Readers see the old rows until the load ends, even if it is killed.
fn loads_atomically(sink: Sink) {
    let database = sink.database("atomic");
    for (mode, follows) in
        [("drop-schema", false), ("keep-schema-drop-data", false), ("drop-schema", true)]
    {
        SOURCE.create(&database, TABLE);
        let (tables, options) =
            (format!("{database}.t"), format!("save-mode: {mode}, atomic: true"));
        let job = if follows {
            sink.following(&tables, &options, "")
        } else {
            sink.snapshot(&tables, &options, "")
        };
        let rows = || sink.rows(&job, (&database, "t"), "id, v", "id");
        job.run().succeeds();
        SOURCE.sql(&format!("USE {database}; DELETE FROM t; {}", fill("t", 3000, "i + 2, i")));
        job.edit(
            "tables:",
            "scan.rate-limit: 100, scan.incremental.snapshot.chunk.size: 10, tables:",
        );
        let mut slow = job.start(&["run", "--restart"]);
        std::thread::sleep(std::time::Duration::from_secs(2));
        assert!(slow.try_wait().unwrap().is_none());
        slow.kill().unwrap();
        slow.wait().unwrap();
        assert_eq!(rows(), ["1 1", "2 2"]);
        job.edit("scan.rate-limit: 100, scan.incremental.snapshot.chunk.size: 10,", "");
        job.run().succeeds();
        SOURCE.sql(&format!("DELETE FROM {database}.t WHERE id = 3"));
        job.run().succeeds();
        assert_eq!(rows().len(), 2999);
        let listed = job.command(&["catalog", "--json"]).succeeds().json();
        assert!(
            !listed["ends"][1]["databases"][if sink == Sink::Sqlite { "main" } else { &database }]
                .to_string()
                .contains("_millrace")
        );
    }
}

/// Changes that bypass the log are differences like any other.
fn verify_finds_and_repairs(sink: Sink) {
    let database = sink.database("mended");
    let tables = "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, d DECIMAL(6,2), at DATETIME(3), b BLOB); CREATE TABLE bag (f FLOAT); \
        INSERT INTO t VALUES ('a', 1, '2024-01-02 03:04:05.6', x'00ff'), ('b', 2, NULL, ''), ('c', 3, NULL, NULL); INSERT INTO bag VALUES (0.1), (0.1), (2);";
    for follows in [false, true] {
        SOURCE.create(&database, tables);
        let (pattern, options) = (format!(r"{database}.\.*"), "save-mode: drop-schema");
        let job = if follows {
            sink.following(&pattern, options, "")
        } else {
            sink.snapshot(&pattern, options, "")
        };
        if follows && sink.needs_keys() {
            SOURCE
                .sql(&format!("ALTER TABLE {database}.bag ADD id INT AUTO_INCREMENT PRIMARY KEY"));
        }
        job.run().succeeds();
        assert_eq!(job.verify(&[]).found(0), [0, 0, 0]);
        SOURCE.sql(&format!(
            "USE {database}; SET sql_log_bin = 0; UPDATE t SET b = x'00fe' WHERE k = 'a'; UPDATE t SET k = 'B' WHERE k = 'b'; \
             DELETE FROM bag WHERE f < 1 LIMIT 1; INSERT INTO bag (f) VALUES (2), (2)"
        ));
        let report = job.command(&["verify"]).ends_with(3, &[]).stdout;
        assert!(
            report.contains(
                "differing  k = 'a'\n             b is x'00FE' at the source, and x'00FF' here"
            ),
            "{report}"
        );
        assert_eq!(job.verify(&["--repair"]).found(0), [3, 2, 1]);
        assert_eq!(job.verify(&[]).found(0), [0, 0, 0]);
        sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
    }
}

fn a_repair_leaves_another_jobs_rows(sink: Sink) {
    let database = sink.database("shared");
    SOURCE
        .create(&database, &format!("{TABLE} CREATE TABLE u LIKE t; INSERT INTO u VALUES (9, 9)"));
    let route = |table| {
        format!("route: [{{ source-table: {database}.{table}, sink-table: {database}.merged }}]")
    };
    let job = sink.following(&format!("{database}.t"), "", &route("t"));
    job.run().succeeds();
    // Both jobs are in one folder, where the local sinks are.
    let other = job.text().replace(&format!("{database}.t"), &format!("{database}.u"));
    job.write("other.yaml", other.replace("{ name: ", "{ name: other"));
    job.step("run other.yaml").succeeds();
    job.run_with(&["--resnapshot", &format!("{database}.t")])
        .refuses(&["would have to empty", "the job `other"]);
    if sink != Sink::Kafka {
        assert_eq!(job.verify(&["--repair"]).succeeds().json()["kept"], 1);
    }
    SOURCE.sql(&format!("DROP TABLE {database}.t"));
    job.run().ends_with(0, &["those rows stay"]);
    assert_eq!(sink.rows(&job, (&database, "merged"), "id", "id"), ["1", "2", "9"]);
}

/// For sinks whose lease passes on without ending a connection. The old run finds the new one's rows
/// in the target, and must not take them for a collision of keys.
fn a_run_that_was_taken_over_says_so(sink: Sink) {
    let database = sink.database("ousted");
    SOURCE.create(&database, &format!("{TABLE} CREATE TABLE u LIKE t"));
    let route =
        format!(r"route: [{{ source-table: {database}.\.*, sink-table: {database}.both }}]");
    let job = sink.following(&format!(r"{database}.\.*"), "", &route);
    job.run().succeeds();
    let ids = || sink.rows(&job, (&database, "both"), "id", "id");
    job.edit("BATCH", "STREAMING, commit-interval: 100ms");
    let mut old = job.stream();
    SOURCE.sql(&format!("INSERT INTO {database}.u VALUES (8, 8)"));
    old.wait_until("the row has arrived", || ids() == ["1", "2", "8"]);
    old.signal("-STOP");
    SOURCE.sql(&format!("INSERT INTO {database}.u VALUES (9, 9)"));
    job.edit("STREAMING", "BATCH");
    job.run().succeeds();
    old.signal("-CONT");
    old.end().fails(&["another run has taken this job over"]);
    assert_eq!(ids(), ["1", "2", "8", "9"]);
}

fn the_catalog_lists_and_describes(sink: Sink) {
    let database = sink.database("browsed");
    SOURCE.create(&database, TABLE);
    let job = sink.snapshot(&format!("{database}.t"), "name: out", "");
    let catalog = |name: &str| {
        let child = job.start_with(&["catalog", "job.yaml", "--json", "--only", "out", name]);
        Outcome::from(child)
    };
    let table = format!("{database}.t");
    catalog(&table).refuses(&["there is no database or table"]);
    job.run().succeeds();
    let (listed_in, listed_as) = if sink == Sink::Sqlite {
        ("main", format!("{database}_t"))
    } else {
        (&*database, "t".into())
    };
    assert_eq!(
        catalog(listed_in).succeeds().json()["ends"][0]["databases"],
        serde_json::json!({ listed_in: [listed_as] })
    );
    let described = &catalog(&table).succeeds().json()["ends"][0]["table"];
    let names = described["columns"].as_array().unwrap().iter().map(|column| &column["name"]);
    // A topic has no schema, and files have no key.
    let (columns, key): (&[&str], _) = match sink {
        Sink::Kafka => (&[], 0),
        _ => (&["id", "v"], usize::from(!sink.is_files())),
    };
    assert_eq!(Vec::from_iter(names), columns);
    assert_eq!(described["key"].as_array().unwrap().len(), key);
}

fn refuses_atomic_loads(sink: Sink) {
    let database = sink.database("not_atomic");
    SOURCE.create(&database, TABLE);
    let job = sink.snapshot(&format!("{database}.t"), "save-mode: drop-schema, atomic: true", "");
    job.run().refuses(&["does not support `atomic`"]);
}

fn refuses_to_verify(sink: Sink) {
    let database = sink.database("unverified");
    SOURCE.create(&database, TABLE);
    let job = sink.snapshot(&format!("{database}.t"), "", "");
    job.run().succeeds();
    job.verify(&[]).ends_with(1, &[]);
}

fn survives_kills(sink: Sink) {
    crate::crashes::survive_kills("killed", &[sink]);
}

fn splits_into_tasks(sink: Sink) {
    crate::split::tasks_run_twice_duplicate_nothing(sink);
}

/// A sink runs the cases of every sink, and then those that it lists. A case under `soak` applies
/// too, but a sink with the same code for it runs it in CI, so this one leaves it to `./dev soak`.
macro_rules! conforms {
    ($module:ident, $sink:expr, [$($case:ident),*], soak: [$($repeated:ident),*]) => {
        mod $module {
            use super::Sink;
            conforms!(@tests $sink, save_modes, the_catalog_lists_and_describes,
                a_backfill_makes_the_targets_equal_again, a_second_snapshot_equals_the_source $(, $case)*);
            $(#[test]
            #[ignore = "runs in `./dev soak`"]
            fn $repeated() {
                super::$repeated($sink);
            })*
        }
    };
    ($module:ident, $sink:expr, all and [$($case:ident),*]) => {
        conforms!($module, $sink, [
            types_changes_evolution_and_replay, exact_or_refused, a_split_snapshot_holds_every_case,
            a_save_mode_runs_once, save_modes_of_a_split, survives_kills, splits_into_tasks,
            a_repair_leaves_another_jobs_rows, a_newly_masked_column_leaves_no_old_value,
            a_second_split_equals_the_source $(, $case)*
        ], soak: []);
    };
    (@tests $sink:expr, $($case:ident),*) => {
        $(#[test]
        fn $case() {
            super::$case($sink);
        })*
    };
}

conforms!(mysql, Sink::MySql, all and [
    history_equals_the_transactions, history_outlasts_ddl,
    loads_atomically, verify_finds_and_repairs, what_ddl_destroys_is_archived
]);
conforms!(postgres, Sink::Postgres, all and [
    history_equals_the_transactions, history_outlasts_ddl,
    loads_atomically, verify_finds_and_repairs, what_ddl_destroys_is_archived
]);
conforms!(sqlite, Sink::Sqlite, all and [
    history_equals_the_transactions, history_outlasts_ddl,
    loads_atomically, verify_finds_and_repairs, what_ddl_destroys_is_archived
]);
conforms!(parquet, Sink::Parquet, all and [loads_atomically, verify_finds_and_repairs]);
conforms!(doris, Sink::Doris, all and [
    history_equals_the_transactions, history_outlasts_ddl,
    loads_atomically, verify_finds_and_repairs, a_run_that_was_taken_over_says_so,
    what_ddl_destroys_is_archived
]);
conforms!(iceberg, Sink::Iceberg, all and [
    history_equals_the_transactions, history_outlasts_ddl,
    refuses_atomic_loads, verify_finds_and_repairs, a_run_that_was_taken_over_says_so,
    what_ddl_destroys_is_archived
]);
conforms!(kafka, Sink::Kafka, all and [refuses_atomic_loads, refuses_to_verify]);
// These two differ from `parquet` only in the format.
conforms!(csv, Sink::Csv, [
    types_changes_evolution_and_replay, exact_or_refused,
    verify_finds_and_repairs, a_repair_leaves_another_jobs_rows
], soak: [
    a_save_mode_runs_once, save_modes_of_a_split, loads_atomically, survives_kills, splits_into_tasks,
    a_split_snapshot_holds_every_case
]);
conforms!(jsonl, Sink::Jsonl, [
    types_changes_evolution_and_replay, exact_or_refused,
    verify_finds_and_repairs, a_repair_leaves_another_jobs_rows
], soak: [
    a_save_mode_runs_once, save_modes_of_a_split, loads_atomically, survives_kills, splits_into_tasks,
    a_split_snapshot_holds_every_case
]);
// It differs from `parquet` only in the store.
conforms!(s3, Sink::S3, [
    a_save_mode_runs_once, save_modes_of_a_split, refuses_atomic_loads,
    survives_kills, splits_into_tasks, verify_finds_and_repairs, a_repair_leaves_another_jobs_rows
], soak: [types_changes_evolution_and_replay, exact_or_refused, a_split_snapshot_holds_every_case]);
// It differs from `iceberg` only in the catalog and the storage.
conforms!(rest, Sink::Rest, [refuses_atomic_loads, survives_kills], soak: [types_changes_evolution_and_replay, what_ddl_destroys_is_archived]);
// It differs from `doris` in its types and its DDL.
conforms!(starrocks, Sink::StarRocks, [
    types_changes_evolution_and_replay, exact_or_refused,
    refuses_atomic_loads, verify_finds_and_repairs, a_repair_leaves_another_jobs_rows,
    what_ddl_destroys_is_archived
], soak: [
    a_save_mode_runs_once, save_modes_of_a_split, survives_kills, splits_into_tasks,
    history_equals_the_transactions, history_outlasts_ddl,
    a_split_snapshot_holds_every_case
]);
