//! `apply-parallelism`: a table's changes go through several connections, ahead of the checkpoint.

use crate::crashes::survive_kills_of;
use crate::harness::*;

const PARALLEL: &str = "apply-parallelism: 4";
const SINKS: [Sink; 2] = [Sink::MySql, Sink::Postgres];

fn in_target(sink: Sink, sql: &str) -> String {
    if sink == Sink::MySql { TARGET.sql(sql) } else { psql(sql) }
}

/// A job that has copied `t`, with 2,000 rows, and the `others`.
fn copied(sink: Sink, stem: &str, others: &str, rules: &str) -> (String, Job) {
    let database = sink.database(stem);
    let rows = fill("t", 2000, "i, 0");
    SOURCE
        .create(&database, &format!("CREATE TABLE t (id INT PRIMARY KEY, v INT); {rows} {others}"));
    let job =
        sink.following(&format!(r"{database}.\.*"), PARALLEL, &rules.replace("DB", &database));
    job.run().succeeds();
    (database, job)
}

/// Kills the job once the changes to `t` have arrived, which is long before its checkpoint commits.
fn kill_ahead_of_checkpoint(sink: Sink, database: &str, job: &Job, changes: &str) {
    job.edit("BATCH", "STREAMING, commit-interval: 60min");
    let mut stream = job.stream();
    // An idle job commits its position now and then, but not once it has changes.
    SOURCE.sql(&format!("USE {database}; BEGIN; UPDATE t SET v = 1; {changes}; COMMIT"));
    let changed = format!("SELECT SUM(v) FROM {database}.t");
    stream.wait_until("`t` has its changes", || in_target(sink, &changed) == "2000");
    stream.kill();
    job.edit("STREAMING, commit-interval: 60min", "BATCH");
}

#[test]
fn a_kill_between_two_connections_commits_loses_nothing() {
    let (database, job) = copied(Sink::MySql, "torn", "", "");
    let mut holder = TARGET.session(&format!(
        "BEGIN; UPDATE {database}.t SET v = -1 WHERE id = 2000; DO GET_LOCK('torn', 0);"
    ));
    wait_until("the last row is locked", || TARGET.sql("SELECT IS_FREE_LOCK('torn')") == "0");
    SOURCE.sql(&format!("UPDATE {database}.t SET v = 1"));
    let mut run = job.stream();
    let changed = format!("SELECT SUM(v) FROM {database}.t");
    run.wait_until("three of four slices have committed", || TARGET.sql(&changed) == "1500");
    run.kill();
    drop(holder.stdin.take());
    holder.wait().unwrap();
    SOURCE.sql(&format!(
        "USE {database}; DELETE FROM t WHERE id % 3 = 0; UPDATE t SET id = -id WHERE id > 900"
    ));
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, &database);
}

#[test]
fn tables_that_need_order_commit_with_the_checkpoint() {
    for sink in SINKS {
        let others = format!(
            "CREATE TABLE bag (v INT); CREATE TABLE seats (id INT PRIMARY KEY, seat INT UNIQUE); {}",
            fill("seats", 1000, "i, i")
        );
        let (database, job) = copied(sink, "ordered", &others, "");
        if sink == Sink::Postgres {
            psql(&format!("CREATE UNIQUE INDEX ON {database}.seats (seat)"));
        }
        let warnings = job.plan().succeeds().stderr;
        for reason in [
            "bag is not applied in parallel, since it has no key",
            "seats is not applied in parallel, since it has a second unique key",
        ] {
            assert!(warnings.contains(reason), "{warnings}");
        }
        // Each row takes the seat that the one before it has just left.
        let changes = "INSERT INTO bag VALUES (1); UPDATE seats SET seat = seat - 1 ORDER BY id";
        kill_ahead_of_checkpoint(sink, &database, &job, changes);
        let unchanged = format!(
            "SELECT MIN(seat) + (SELECT COUNT(*) FROM {database}.bag) FROM {database}.seats"
        );
        assert_eq!(in_target(sink, &unchanged), "1");
        job.edit(PARALLEL, "apply-parallelism: 1");
        job.run().succeeds();
        sink.assert_equals(&job, SOURCE, &[database]);
    }
}

#[test]
fn keys_are_still_checked_after_a_kill() {
    let shards =
        "CREATE TABLE s1 (id INT PRIMARY KEY); CREATE TABLE s2 LIKE s1; INSERT INTO s1 VALUES (1)";
    let route = "route: [{ source-table: 'DB.s[12]', sink-table: DB.s }]";
    let (database, job) = copied(Sink::MySql, "rechecked", shards, route);
    kill_ahead_of_checkpoint(Sink::MySql, &database, &job, "INSERT INTO s2 VALUES (2)");
    SOURCE.sql(&format!("INSERT INTO {database}.s2 VALUES (1)"));
    job.run().fails(&["a key that another row has (id = 1)"]);
}

#[test]
fn a_refused_row_is_named_whichever_connection_has_it() {
    for sink in SINKS {
        let (database, job) = copied(sink, "refused_slice", "", "");
        in_target(sink, &format!("ALTER TABLE {database}.t ADD CHECK (v <> 1700)"));
        SOURCE.sql(&format!("UPDATE {database}.t SET v = id"));
        job.run().fails(&["id = 1700"]);
        job.edit(PARALLEL, &format!("{PARALLEL}, on-error: dead-letter"));
        job.run().succeeds();
        let letters =
            Vec::from_iter(job.letters().iter().map(|letter| letter["values"]["id"].clone()));
        assert_eq!(letters, ["1700"]);
        let others = SOURCE.sql(&format!("SELECT id, v FROM {database}.t WHERE id <> 1700"));
        assert_eq!(sink.rows(&job, (&database, "t"), "id, v", "id"), sorted(&others));
    }
}

#[test]
fn a_trigger_that_fires_keeps_its_table_on_one_connection() {
    let (database, job) = copied(Sink::Postgres, "watched", "", "");
    psql(&format!(
        "CREATE TRIGGER quiet BEFORE UPDATE ON {database}.t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    ));
    assert!(!job.plan().succeeds().stderr.contains("not applied in parallel"));
    psql(&format!("ALTER TABLE {database}.t ENABLE ALWAYS TRIGGER quiet"));
    assert!(
        job.plan()
            .succeeds()
            .stderr
            .contains("t is not applied in parallel, since it has a trigger")
    );
}

#[test]
fn other_sinks_and_other_numbers_are_refused() {
    SOURCE.create("unspread", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = Sink::Sqlite.following("unspread.t", PARALLEL, "");
    job.plan().refuses(&["does not support `apply-parallelism`", "MySQL and PostgreSQL"]);
    for number in ["0", "65", "many"] {
        let job = Sink::MySql.following("unspread.t", &format!("apply-parallelism: {number}"), "");
        job.plan().refuses(&["apply-parallelism", "64"]);
    }
}

#[test]
fn parallel_apply_survives_kills() {
    let (mut ordeal, job) = Ordeal::new("killed_in_parallel", &SINKS);
    ordeal.has_bulk_updates = true;
    for sink in SINKS {
        job.edit(&format!("{{ {} }}", sink.keys()), &format!("{{ {}, {PARALLEL} }}", sink.keys()));
    }
    survive_kills_of(&ordeal, job);
}
