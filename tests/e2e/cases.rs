//! Each file in `tests/cases`, run whole and then copied into every kind of sink.

use crate::harness::*;

fn in_small_chunks(source: Server, database: &str, sink: &str, rest: &str) -> Job {
    let source = format!("{}, scan.incremental.snapshot.chunk.size: 999", source.keys());
    Job::between(&source, &format!(r"{database}.\.*"), sink, rest)
}

fn copy_cases(source: Server, target: Server, prefix: &str) {
    for case in Case::all() {
        let database = format!("{prefix}_{}", case.name);
        case.create(source, &database);
        case.change(source, &database);
        target.drop(&database);
        let job = in_small_chunks(source, &database, &target.keys(), "");
        job.run().succeeds();
        target.assert_equals(source, &database);
        // A second run changes nothing, also in a table without a key.
        job.run().succeeds();
        target.assert_equals(source, &database);
    }
}

/// Copies each case's first half, then takes its second half from the binlog, and replays that.
fn follow_cases(
    source: Server,
    sink: &str,
    prefix: &str,
    parallelism: usize,
    check: impl Fn(&Job, &str),
) {
    for case in Case::all() {
        let database = format!("{prefix}_{}", case.name);
        case.create(source, &database);
        let pipeline = format!(
            "pipeline: {{ parallelism: {parallelism}, execution.runtime-mode: BATCH, restart-attempts: 0, schema.change.behavior: evolve }}"
        );
        let job = Job::following(&source.keys(), &format!(r"{database}.\.*"), sink, &pipeline);
        let from = job.run().end();
        case.change(source, &database);
        let to = job.run().end();
        check(&job, &database);
        job.run_with(&["--from", &from, "--to", &to]).succeeds();
        check(&job, &database);
    }
}

#[test]
#[ignore = "runs in `./dev soak`, since the conformance suite has its like"]
fn through_the_binlog_by_bulk_load() {
    let prefix = format!("log{}", std::process::id());
    follow_cases(SOURCE, &TARGET.keys(), &prefix, 4, |_, database| {
        TARGET.assert_equals(SOURCE, database)
    });
}

#[test]
fn through_the_binlog_while_streaming() {
    for case in Case::all() {
        let database = format!("stream_{}", case.name);
        case.create(SOURCE, &database);
        TARGET.drop(&database);
        let pipeline = "pipeline: { parallelism: 2, schema.change.behavior: evolve }";
        let job =
            Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), &TARGET.keys(), pipeline);
        let mut stream = job.stream();
        stream.wait_until_equal(TARGET, SOURCE, &database);
        case.change(SOURCE, &database);
        stream.wait_until_equal(TARGET, SOURCE, &database);
        stream.stop().succeeds();
        TARGET.assert_equals(SOURCE, &database);
    }
}

#[test]
fn through_the_binlog_from_9_by_statements() {
    let prefix = format!("log9{}", std::process::id());
    follow_cases(MYSQL9, &MYSQL80.keys(), &prefix, 1, |_, database| {
        MYSQL80.assert_equals(MYSQL9, database)
    });
}

#[test]
fn through_the_binlog_from_8_0_into_sqlite() {
    let sink = "type: sqlite, path: out.db, big-unsigned: text";
    follow_cases(MYSQL80, sink, "log80", 2, |job, database| {
        job.assert_output_equals("sqlite", MYSQL80, database)
    });
}

#[test]
#[ignore = "needs MariaDB: run it with ./dev mariadb"]
fn through_the_binlog_from_mariadb() {
    let _turn = Server::reserve();
    let portable = ["01", "02", "03", "04", "06", "07", "11", "12", "13", "15", "16", "17", "24"];
    for case in Case::all().filter(|case| portable.contains(&&case.name[..2])) {
        let database = format!("case{}", case.name);
        case.create(MARIADB, &database);
        let job = Job::following(
            &MARIADB.keys(),
            &format!(r"{database}.\.*"),
            "type: sqlite, path: out.db, big-unsigned: text",
            "pipeline: { parallelism: 4, execution.runtime-mode: BATCH, schema.change.behavior: evolve }",
        );
        job.run().succeeds();
        MARIADB.sql("FLUSH BINARY LOGS");
        case.change(MARIADB, &database);
        job.run().succeeds();
        job.assert_output_equals("sqlite", MARIADB, &database);
    }
    MARIADB.create("xa", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = Job::following(&MARIADB.keys(), "xa.t", "type: sqlite, path: out.db", "");
    let prepare = |id: u32| {
        MARIADB.sql(&format!(
            "XA START 'x{id}'; INSERT INTO xa.t VALUES ({id}); XA END 'x{id}'; XA PREPARE 'x{id}';"
        ))
    };
    prepare(1);
    job.run().succeeds();
    prepare(2);
    prepare(3);
    MARIADB.sql("XA COMMIT 'x1'; XA ROLLBACK 'x2'; XA COMMIT 'x3'");
    job.run().succeeds();
    // With a table that has no transactions, rows that were rolled back stay in the log.
    MARIADB.sql(
        "USE xa; CREATE TABLE plain (id INT) ENGINE=MyISAM; BEGIN; INSERT INTO t VALUES (4); SAVEPOINT s; \
         INSERT INTO t VALUES (5); INSERT INTO plain VALUES (1); ROLLBACK TO s; INSERT INTO t VALUES (6); COMMIT",
    );
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT id FROM xa_t"), "1\n3\n4\n6");
}

#[test]
#[ignore = "runs in `./dev soak`, since the conformance suite has its like"]
fn by_bulk_load() {
    copy_cases(SOURCE, TARGET, "load");
}

#[test]
fn by_statements_from_9_to_8_0() {
    copy_cases(MYSQL9, MYSQL80, "down");
}

#[test]
fn from_8_0_to_9() {
    copy_cases(MYSQL80, MYSQL9, "up");
}

#[test]
fn through_a_guest_that_rewrites_every_column() {
    for database in Case::shared_after_changes() {
        let rule = format!(
            r"transform: [{{ source-table: '\.*.\.*', component: {} }}]",
            guest("passthrough")
        );
        let job = in_small_chunks(
            SOURCE,
            database,
            "type: sqlite, path: out.db, big-unsigned: text",
            &rule,
        );
        job.run().succeeds();
        job.assert_output_equals("sqlite", SOURCE, database);
    }
}

#[test]
#[ignore = "runs in `./dev soak`, since the conformance suite has its like"]
fn into_parquet() {
    for database in Case::shared_after_changes() {
        let job = in_small_chunks(SOURCE, database, "type: parquet, path: lake", "");
        if ["dates_and_times", "every_type", "keys_and_names"]
            .iter()
            .any(|case| database.contains(case))
        {
            job.run().fails(&["which Parquet cannot store"]);
            job.edit("path: lake", "path: lake, zero-dates: text, times: text");
        }
        job.run().succeeds();
        job.assert_output_equals("parquet", SOURCE, database);
    }
}

#[test]
fn vectors_of_mysql_9() {
    MYSQL9.create("vectors", "CREATE TABLE t (id INT PRIMARY KEY, v VECTOR(3)); INSERT INTO t VALUES (1, TO_VECTOR('[1.5, -2, 0.1]')), (2, NULL)");
    MYSQL9.drop("vectors_copy");
    let route = "route: [{ source-table: vectors.t, sink-table: vectors_copy.t }]";
    Job::between(&MYSQL9.keys(), "vectors.t", &MYSQL9.keys(), route).run().succeeds();
    assert_eq!(MYSQL9.columns("vectors_copy.t"), "id int, v vector(3) NULL");
    assert_eq!(
        MYSQL9.sql("SELECT HEX(v) FROM vectors_copy.t"),
        MYSQL9.sql("SELECT HEX(v) FROM vectors.t")
    );
    Job::between(&MYSQL9.keys(), "vectors.t", &TARGET.keys(), "")
        .run()
        .refuses(&["no type VECTOR(3)"]);
}
