//! Hidden columns stay hidden, and lost values are archived, although the log has no DDL.

use super::*;

const PEOPLE: &str = "CREATE TABLE person (id int PRIMARY KEY, name text, city text, secret text); INSERT INTO person VALUES (1, 'a', 'b', 'hunter2');";
const HIDING: &str = "transform: [{ source-table: public.person, projection: 'id, name, city' }]";

fn assert_nothing_leaks(target: &Database) {
    let everything = "SELECT format('SELECT t::text FROM %s t', oid::regclass) FROM pg_class WHERE relkind = 'r' AND oid >= 16384 \\gexec";
    assert!(!target.sql(everything).contains("hunter2"));
}

#[test]
fn a_hidden_column_does_not_arrive_under_another_name_or_in_another_table() {
    let swap = "ALTER TABLE person RENAME name TO spare; ALTER TABLE person RENAME secret TO name; ALTER TABLE person RENAME spare TO secret;";
    let attempts = [
        format!("{swap} UPDATE person SET city = 'c'"),
        format!("{swap} UPDATE person SET city = 'c'; ALTER TABLE person ADD more float8 DEFAULT random()"),
        "ALTER TABLE person DROP name; ALTER TABLE person RENAME secret TO name; ALTER TABLE person ADD secret text; UPDATE person SET city = 'c'".into(),
        "ALTER TABLE person RENAME TO human".into(),
        "CREATE TABLE other (LIKE person INCLUDING ALL); INSERT INTO other TABLE person".into(),
        "CREATE TABLE extract AS SELECT id, secret FROM person; ALTER TABLE extract ADD PRIMARY KEY (id)".into(),
    ];
    for (index, attempt) in attempts.iter().enumerate() {
        for is_streaming in [false, true] {
            let rest = format!("{HIDING}\n{}", if is_streaming { STREAMING } else { "" });
            let (source, target, job) =
                copying(&format!("hidden_{index}_{is_streaming}"), PEOPLE, &rest);
            let mut first = job.stream();
            let outcome = if is_streaming {
                first.wait_until("the table is copied", || {
                    target.try_sql("SELECT count(*) FROM person").as_deref() == Ok("1")
                });
                source.sql(&format!("BEGIN; {attempt}; COMMIT"));
                first.end()
            } else {
                first.end().succeeds();
                source.sql(attempt);
                job.run()
            };
            assert!(matches!(outcome.status, Some(1 | 2)), "{attempt}: {}", outcome.stderr);
            assert_nothing_leaks(&target);
            job.command(&["drop-slot"]).succeeds();
        }
    }
}

#[test]
fn what_ddl_destroys_is_archived_and_harmless_ddl_copies_nothing() {
    let partitioned = "CREATE TABLE sale (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (0) TO (9); INSERT INTO sale VALUES (1);";
    let (source, target, job) = copying("archived", &format!("{NUMBERS} {partitioned}"), "");
    job.run().succeeds();
    source.sql(
        "VACUUM FULL sale; CREATE INDEX ON t (n); ALTER TABLE t ADD note text DEFAULT 'x'; CREATE TABLE sale_2 PARTITION OF sale FOR VALUES FROM (9) TO (99); \
         INSERT INTO sale VALUES (10)",
    );
    assert_eq!(job.run().succeeds().json()["rows_read"], 1);
    source.sql("ALTER TABLE t ALTER n TYPE int USING n * 100; DROP TABLE sale_1");
    job.run().succeeds();
    target.assert_equals(&source);
    let archived = "SELECT format('SELECT sum(%s) FROM %s', CASE WHEN relname LIKE '%sale%' THEN 'id' ELSE 'n' END, oid::regclass) \
        FROM pg_class WHERE relnamespace = '_millrace_archive'::regnamespace AND relkind = 'r' ORDER BY relname \\gexec";
    assert_eq!(target.sql(archived), "1\n1275");
}

#[test]
fn a_job_does_not_write_into_the_tables_that_it_reads() {
    let source = Cluster::newest().create("itself", &format!("{NUMBERS} CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1)"));
    source.following(&source.keys(), "").run().refuses(&["public.bag"]);
    let job = source.following(
        &source.keys(),
        r"route: [{ source-table: 'public.\.*', sink-table: 'copy.<>', replace-symbol: '<>' }]",
    );
    job.run().succeeds();
    source.sql("DELETE FROM t WHERE id > 2; INSERT INTO bag VALUES (2)");
    job.run().succeeds();
    assert_eq!(
        source.sql("SELECT (SELECT count(*) FROM copy.t), (SELECT sum(n) FROM copy.bag)"),
        "2 3"
    );
}

#[test]
fn a_run_that_is_killed_in_a_statement_is_not_misled_by_the_next() {
    let first = "ALTER TABLE t RENAME n TO m; ALTER TABLE t ADD extra int NOT NULL DEFAULT 7, ADD kept int NOT NULL DEFAULT 8";
    for has_altered in [false, true] {
        let (source, target, job) = copying(&format!("killed_{has_altered}"), NUMBERS, "");
        job.run().succeeds();
        source.sql(first);
        let unlock = target.begin("LOCK t IN ACCESS SHARE MODE");
        let mut run = job.stream();
        let waiting = "SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass AND NOT granted \
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        run.wait_until("the target is being altered", || target.sql(waiting) == "1");
        run.kill();
        unlock();
        if has_altered {
            target.sql(first);
        }
        source.sql("ALTER TABLE t RENAME m TO last; ALTER TABLE t DROP extra, ALTER kept DROP NOT NULL; INSERT INTO t (id, kept) VALUES (99, NULL)");
        job.run().succeeds();
        target.assert_equals(&source);
    }
}
