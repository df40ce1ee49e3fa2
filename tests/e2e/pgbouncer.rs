//! PostgreSQL behind PgBouncer in transaction mode, where a backend serves one client after another.

use crate::harness::*;

fn job(stem: &str) -> (Job, String) {
    assert!(Sink::Postgres.keys().contains(&variable("PGBOUNCER_PORT")));
    let database = Sink::Postgres.database(stem);
    SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL, v DOUBLE)");
    (Sink::Postgres.following(&format!("{database}.t"), "", ""), database)
}

#[test]
#[ignore = "needs PgBouncer; `just services` runs it"]
fn runs_follow_each_other_and_leave_nothing_in_the_backends() {
    let (job, database) = job("pooled");
    for id in 1..=5 {
        SOURCE.sql(&format!("USE {database}; ALTER TABLE t ADD c{id} INT; INSERT INTO t (id, at, v) VALUES ({id}, NOW(), {id} / 3e0)"));
        job.run().succeeds();
        assert_eq!(
            psql(
                "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND state = 'idle' AND state_change < now() - interval '0.1 s'"
            ),
            "0"
        );
    }
    Sink::Postgres.assert_equals(&job, SOURCE, &[database]);
    job.verify(&[]).found(0);
}

#[test]
#[ignore = "needs PgBouncer; `just services` runs it"]
fn a_second_run_is_refused_and_the_one_after_a_kill_ends_no_strangers_backend() {
    let (job, database) = job("pooled_rivals");
    job.run().succeeds();
    job.edit("BATCH", "STREAMING");
    let mut stream = job.stream();
    SOURCE.sql(&format!("INSERT INTO {database}.t (id) VALUES (1)"));
    stream.wait_until("the row is there", || psql(&format!("SELECT id FROM {database}.t")) == "1");
    job.edit("STREAMING", "BATCH");
    assert!(job.run().stderr.contains("running already"));
    stream.kill();

    // The pool gives these the backends that the job has used last.
    let strangers = [(); 4].map(|()| {
        let mut client = std::process::Command::new("psql");
        client.args(["-X", "-h127.0.0.1", "-Upostgres", "-p", &variable("PGBOUNCER_PORT")]);
        client
            .args(["-c", "SELECT pg_sleep(4)"])
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap()
    });
    SOURCE.sql(&format!("INSERT INTO {database}.t (id) VALUES (2)"));
    job.run().succeeds();
    for stranger in strangers {
        Outcome::from(stranger).succeeds();
    }
    Sink::Postgres.assert_equals(&job, SOURCE, &[database]);
}
