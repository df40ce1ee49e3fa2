//! What changes do in each sink, and a job that streams.

use crate::harness::*;

#[test]
fn xa_counts_from_its_commit_wherever_it_was_prepared() {
    MYSQL80.create("xa", "CREATE TABLE t (id INT PRIMARY KEY)");
    let prepare = |id: u32| {
        MYSQL80.sql(&format!(
            "XA START 'x{id}'; INSERT INTO xa.t VALUES ({id}); XA END 'x{id}'; XA PREPARE 'x{id}'; "
        ))
    };
    let job = Job::following(&MYSQL80.keys(), "xa.t", "type: sqlite, path: out.db", "");
    prepare(1);
    job.run().succeeds();
    prepare(2);
    prepare(3);
    MYSQL80.sql("FLUSH BINARY LOGS");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT COUNT(*) FROM xa_t"), "0");
    MYSQL80.sql("XA COMMIT 'x1'; XA ROLLBACK 'x2'; XA COMMIT 'x3'");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT id FROM xa_t"), "1\n3");
}

#[test]
fn a_key_may_pass_between_shards_but_not_be_in_two() {
    SOURCE.create("moving", "CREATE TABLE a (k VARCHAR(9) PRIMARY KEY, v INT); CREATE TABLE b LIKE a; INSERT INTO b VALUES ('x', 1), ('y', 1)");
    TARGET.drop("moving");
    let job = Job::following(
        &SOURCE.keys(),
        r"moving.\.*",
        &TARGET.keys(),
        r"route: [{ source-table: 'moving.\.*', sink-table: moving.merged }]",
    );
    job.run().succeeds();
    SOURCE.sql("USE moving; DELETE FROM b WHERE k = 'x'; INSERT INTO a VALUES ('X', 2), ('z', 2)");
    job.run().succeeds();
    SOURCE.sql("USE moving; INSERT INTO a VALUES ('p', 3), ('Y', 3), ('q', 3)");
    job.run().fails(&[
        "moving.a gives moving.merged a key that another row has (k = 'Y')",
        "shard-column",
    ]);
    assert_eq!(TARGET.sql("SELECT * FROM moving.merged"), "X\t2\ny\t1\nz\t2");
}

#[test]
fn files_get_a_change_log_with_each_change_once() {
    SOURCE.create(
        "history",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2)",
    );
    let job = Job::following(&SOURCE.keys(), "history.t", "type: parquet, path: lake", "");
    let (before, first, after) = (SOURCE.log_end(), job.run().succeeds().json(), SOURCE.log_end());
    // Other tests move the log's end between a run's start, its copy and its end.
    let [start, from] = ["start_position", "end_position"].map(|key| first[key].as_str().unwrap());
    let copied_at = job.duckdb("SELECT DISTINCT _position FROM 'history/t/*.parquet'");
    let places = [&before, start, &copied_at, from, &after].map(|position| {
        let (file, offset) = position.split_once(':').unwrap();
        (file, offset.parse::<u64>().unwrap())
    });
    assert!(places.is_sorted(), "{places:?}");
    SOURCE.sql("USE history; UPDATE t SET v = 5 WHERE id = 1; DELETE FROM t WHERE id = 2");
    job.run().succeeds();
    SOURCE.sql("INSERT INTO history.t VALUES (2, 6)");
    job.run_with(&["--from", from]).succeeds();
    let files = files_in(&job.path("lake/history")).len();
    assert!(
        !job.run().succeeds().stderr.contains("warning")
            && files_in(&job.path("lake/history")).len() == files
    );
    assert_eq!(
        job.duckdb(
            "SELECT id, v, _op, _sequence FROM 'history/t/*.parquet' ORDER BY _sequence, id"
        )
        .replace('\t', " "),
        "1 1 snapshot 0\n2 2 snapshot 0\n1 1 update_before 1\n1 5 update_after 2\n2 2 delete 3\n2 6 insert 4"
    );
    assert_eq!(
        job.duckdb("SELECT DISTINCT _position FROM 'history/t/*.parquet' WHERE _op = 'snapshot'"),
        copied_at
    );
}

#[test]
fn a_stream_outlives_lost_connections_and_commits_when_stopped() {
    SOURCE.create("live", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    SOURCE.user("streamer", &["SELECT ON live.*", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*"]);
    TARGET.user("streamer", &["ALL ON live.*", "ALL ON _millrace.*"]);
    TARGET.create("live", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = Job::following(
        &SOURCE.keys_for("streamer"),
        "live.t",
        &TARGET.keys_for("streamer"),
        "pipeline: { parallelism: 2 }",
    );
    let disconnect = |server: Server| {
        let ids =
            server.sql("SELECT ID FROM information_schema.PROCESSLIST WHERE USER = 'streamer'");
        ids.lines().for_each(|id| drop(server.session(&format!("KILL {id};")).wait_with_output()));
    };
    let arrives = |id: u32| {
        SOURCE.sql(&format!("INSERT INTO live.t VALUES ({id})"));
        wait_until("the row arrives", || {
            TARGET.sql("SELECT COUNT(*) FROM live.t") == id.to_string()
        });
    };
    let first = job.start(&["run", "--json"]);
    arrives(2);
    job.run().refuses(&["is running already"]);
    disconnect(SOURCE);
    arrives(3);
    disconnect(TARGET);
    arrives(4);

    // A paused run that the target has given up on must not commit when it wakes.
    signal(first.id(), "-STOP");
    TARGET.sql(&format!("KILL {}", TARGET.lock_holder(&job.name())));
    let second = job.start(&["run", "--json"]);
    arrives(5);
    SOURCE.sql("UPDATE live.t SET id = 50 WHERE id = 5");
    arrives(6);
    signal(second.id(), "-TERM");
    Outcome::from(second).succeeds();
    signal(first.id(), "-CONT");
    Outcome::from(first).fails(&["another run has taken this job over"]);
    TARGET.assert_equals(SOURCE, "live");
}
