//! The slot and the publication: they never harm the source, and their loss never goes unnoticed.

use super::*;

const PUBLISHED: &str = "SELECT count(*) FROM pg_publication_rel";

#[test]
fn a_table_without_a_replica_identity_is_never_published() {
    let schema = "CREATE TABLE bare (n int); CREATE TABLE indexed (id int NOT NULL UNIQUE); INSERT INTO bare VALUES (1);";
    let (source, target, job) = copying("bare", &format!("{NUMBERS} {schema}"), "");
    let statements = r#"ALTER TABLE "public"."bare" REPLICA IDENTITY FULL; ALTER TABLE "public"."indexed" REPLICA IDENTITY USING INDEX "indexed_id_key";"#;
    job.plan().refuses(&[statements]);
    job.run().refuses(&["would make the application's UPDATE and DELETE fail"]);
    source.sql(&format!("UPDATE bare SET n = 2; {statements}"));
    job.plan().succeeds();
    let made = "SELECT (SELECT count(*) FROM pg_publication), (SELECT string_agg(failover::text, ',') FROM pg_replication_slots WHERE database = current_database())";
    assert_eq!(source.sql(made), "0 NULL");
    job.run().succeeds();
    assert_eq!(source.sql(made), "1 true");

    job.edit(", execution.runtime-mode: BATCH", "");
    let mut stream = job.stream();
    source.sql("INSERT INTO t VALUES (51, 0)");
    await_equal(&mut stream, &target, &source);
    source.sql("ALTER TABLE t DROP CONSTRAINT t_pkey");
    stream.wait_until("the table is withdrawn", || {
        source.try_sql("UPDATE t SET n = -1 WHERE id < 5").is_ok()
    });
    source.sql("ALTER TABLE t ADD PRIMARY KEY (id); CREATE TABLE late (id int); INSERT INTO late VALUES (1); UPDATE late SET id = 2");
    source.sql("ALTER TABLE late ADD PRIMARY KEY (id)");
    await_equal(&mut stream, &target, &source);
    job.command(&["drop-slot"]).refuses(&["is being read", "stop the job first"]);
    stream.stop().succeeds();
    assert_eq!(
        job.command(&["drop-slot", "--json"]).succeeds().json()["dropped"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(source.sql(made), "0 NULL");
}

#[test]
fn a_lost_slot_or_publication_stops_the_job_until_it_is_told_to_backfill() {
    let (source, target, job) = copying_from(&Cluster::oldest(), "lost", NUMBERS, "");
    job.run().succeeds();
    let name = &source.name;
    let losses = [
        (format!("SELECT pg_drop_replication_slot('{name}')"), 2, "has no replication slot"),
        (format!("DROP PUBLICATION {name}"), 2, "is gone"),
        (
            format!("SELECT pg_replication_slot_advance('{name}', pg_current_wal_lsn())"),
            1,
            "has moved on",
        ),
    ];
    for (index, (loss, status, words)) in losses.iter().enumerate() {
        source.sql(&format!(
            "DELETE FROM t WHERE id = {}; {loss}; UPDATE t SET n = n + 1",
            index + 1
        ));
        job.run().ends_with(*status, &[words, "--resnapshot all"]);
        job.run_with(&["--resnapshot", "all"]).succeeds();
        target.assert_equals(&source);
    }
    source.sql(&format!("ALTER PUBLICATION {name} DROP TABLE t; DELETE FROM t WHERE id = 9; ALTER PUBLICATION {name} ADD TABLE t"));
    job.run().ends_with(0, &["has been out of the publication"]);
    target.assert_equals(&source);
}

#[test]
fn a_restored_server_and_a_slot_that_has_outgrown_its_limit_stop_the_job() {
    let cluster = Cluster::own(&["max_slot_wal_keep_size=32MB"]);
    let (source, target, job) = copying_from(&cluster, "restored", NUMBERS, "");
    job.run().succeeds();
    let copy = |from: &Path, to: &Path| {
        assert!(
            std::process::Command::new("cp").arg("-a").args([from, to]).status().unwrap().success()
        )
    };
    cluster.restart("-INT", |data| copy(data, &data.with_extension("old")));
    source.sql("UPDATE t SET n = 0");
    job.run().succeeds();
    cluster.restart("-INT", |data| {
        std::fs::remove_dir_all(data).unwrap();
        std::fs::rename(data.with_extension("old"), data).unwrap();
    });
    job.run().refuses(&["has less log than that"]);
    // The slot is as it was, and the log is as long as it has been.
    source.sql("INSERT INTO t SELECT n, n FROM generate_series(100, 9000) n");
    job.run().fails(&["is not the one that the job has read", "--resnapshot all"]);
    job.run_with(&["--resnapshot", "all"]).succeeds();
    target.assert_equals(&source);

    source.sql(
        &"DELETE FROM t WHERE id = (SELECT max(id) FROM t); SELECT pg_switch_wal(); CHECKPOINT;"
            .repeat(5),
    );
    job.run().refuses(&["is lost", "max_slot_wal_keep_size"]);
    job.run_with(&["--resnapshot", "all"]).succeeds();
    target.assert_equals(&source);
}

#[test]
fn the_slot_moves_on_while_the_tables_are_idle_and_the_server_can_shut_down() {
    let cluster = Cluster::own(&[]);
    let (source, target, job) = copying_from(&cluster, "idle", NUMBERS, STREAMING);
    let mut stream = job.stream();
    await_equal(&mut stream, &target, &source);
    cluster
        .admin()
        .sql("CREATE TABLE elsewhere AS SELECT repeat('x', 100) FROM generate_series(1, 50000)");
    let status = job.command(&["status", "--json"]).succeeds().json();
    assert!(status["retained_bytes"].as_u64().unwrap() > 5_000_000, "{status}");
    stream.wait_until("the slot has caught up", || source.slot_lag() < 10_000);
    // A shutdown waits for each reader of the log to acknowledge all of it.
    cluster.restart("-INT", |_| ());
    source.sql("DELETE FROM t WHERE id > 9");
    await_equal(&mut stream, &target, &source);
    stream.stop().succeeds();
}

#[test]
fn a_transaction_that_has_written_before_its_table_was_published_is_waited_for() {
    let cluster = Cluster::own(&[]);
    let (source, target, job) = copying_from(&cluster, "early", NUMBERS, "");
    job.run().succeeds();
    source.sql("CREATE TABLE late (id int PRIMARY KEY)");
    let commit = source.begin("INSERT INTO late VALUES (1)");
    let mut run = job.stream();
    run.wait_until("the table is published", || source.sql(PUBLISHED) == "2");
    std::thread::sleep(std::time::Duration::from_secs(1));
    commit();
    run.end().succeeds();
    target.assert_equals(&source);
}

#[test]
fn the_slot_and_the_publication_of_debezium_are_gone_on_with() {
    let (source, target, job) = copying("adopted", NUMBERS, "");
    job.edit("mode: initial", "mode: committed-offset");
    job.run().refuses(&["no committed offset"]);
    source.sql(&format!(
        "CREATE PUBLICATION dbz_publication FOR ALL TABLES; SELECT pg_create_logical_replication_slot('{}', 'pgoutput'); \
         INSERT INTO t VALUES (60, 6); UPDATE t SET n = 0 WHERE id = 1",
        source.name
    ));
    job.run().succeeds();
    assert_eq!(target.sql("TABLE t ORDER BY id"), "1 0\n60 6");
    job.command(&["drop-slot"]).succeeds();
    assert_eq!(source.sql("SELECT pubname FROM pg_publication"), "dbz_publication");

    job.edit("mode: committed-offset", "mode: initial, publication.name: theirs");
    for (publication, words) in [
        ("FOR TABLE t WHERE (id > 5)", "has only some rows or columns of public.t"),
        ("FOR TABLE t WITH (publish = 'insert')", "leaves some kinds of change out"),
        ("", r#"ALTER PUBLICATION "theirs" ADD TABLE ONLY "public"."t""#),
    ] {
        source.sql(&format!(
            "DROP PUBLICATION IF EXISTS theirs; CREATE PUBLICATION theirs {publication}"
        ));
        job.run_with(&["--restart"]).refuses(&[words]);
    }
}

#[test]
fn rights_settings_and_logins_are_checked_before_anything_is_written() {
    let cluster = Cluster::own(&[]);
    let (source, target, job) = copying_from(&cluster, "rights", NUMBERS, "");
    let folder = crate::tls::certificates(&cluster.data.with_file_name("certificates"));
    source.sql(&format!(
        "CREATE USER reader PASSWORD 'pä ss''word'; ALTER SYSTEM SET ssl = on; ALTER SYSTEM SET ssl_cert_file = '{folder}/server.pem'; \
         ALTER SYSTEM SET ssl_key_file = '{folder}/server.key'; ALTER SYSTEM SET synchronous_standby_names = '*'"
    ));
    cluster.restart("-INT", |data| {
        std::fs::write(
            data.join("pg_hba.conf"),
            "host all postgres all trust\nhostssl all reader all scram-sha-256",
        )
        .unwrap()
    });
    job.edit("username: postgres, slot", &format!("username: reader, password: \"pä ss'word\", ssl-ca: {folder}/ca.pem, ssl-server-name: db.example, slot"));
    let name = &source.name;
    for (words, mending) in [
        (
            "for a synchronous standby",
            "ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()".into(),
        ),
        ("ALTER ROLE ... REPLICATION", "ALTER ROLE reader REPLICATION".into()),
        (
            "its user does not own public.t",
            format!(
                "CREATE PUBLICATION {name} FOR TABLE t; ALTER TABLE t ENABLE ROW LEVEL SECURITY"
            ),
        ),
        ("GRANT SELECT ON", "GRANT SELECT ON t TO reader".into()),
        (
            "row-level security",
            "ALTER ROLE reader BYPASSRLS; CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)"
                .into(),
        ),
        ("public.scratch is unlogged", "DROP TABLE scratch".to_owned()),
    ] {
        let refusal = job.run().refuses(&[words]);
        assert!(!refusal.stderr.contains("ss'word"));
        source.sql(&mending);
    }
    job.run().succeeds();
    source.sql("DELETE FROM t WHERE id > 3");
    job.run().succeeds();
    target.assert_equals(&source);
    job.edit("db.example", "other.example");
    job.run().refuses(&["not valid for name"]);

    let unlogged = Database { port: variable("POSTGRES_PORT"), ..source };
    unlogged
        .following(&Sink::Sqlite.keys(), "")
        .plan()
        .refuses(&["wal_level = replica", "ALTER SYSTEM"]);
}
