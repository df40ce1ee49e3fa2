//! What only MariaDB has. `./dev mariadb` runs these.

use crate::harness::*;

fn following(database: &str, sink: Sink, tables: &str) -> Job {
    MARIADB.create(database, tables);
    TARGET.drop(database);
    psql(&format!("DROP SCHEMA IF EXISTS {database} CASCADE"));
    let pipeline = "pipeline: { execution.runtime-mode: BATCH, schema.change.behavior: evolve }";
    Job::following(&MARIADB.keys(), &format!(r"{database}.\.*"), &sink.keys(), pipeline)
}

/// Runs each of `changes` and then the job, which must have read their DDL.
fn follows(job: &Job, database: &str, changes: &[&str]) {
    for changes in ["DO 0"].iter().chain(changes) {
        MARIADB.sql(&format!("USE {database}; {changes}"));
        let stderr = job.run().succeeds().stderr;
        assert!(
            !stderr.contains("described again") || changes.contains("DROP SYSTEM"),
            "{changes}: {stderr}"
        );
        TARGET.assert_prints_as(MARIADB, database);
    }
}

const LOGINS: &str = "CREATE TABLE login (id UUID PRIMARY KEY, v6 INET6, v4 INET4)";

fn logins(digit: char) -> String {
    format!(
        "INSERT INTO login VALUES ('{digit}23e4567-e89b-12d3-a456-426655440000', '2001:db8::1', '192.0.2.1'), \
         ('{digit}0000000-0000-4000-8000-000000000000', '::', '0.0.0.0'), ('{digit}1234567-89ab-7def-8123-456789abcdef', '::ffff:1.2.3.4', '10.0.0.0'), \
         ('{digit}0000000-0000-0000-0000-000000000000', '1:0:2:3:4:5:6:0', NULL), ('{digit}fffffff-ffff-ffff-ffff-ffffffffffff', '::1.2.3.4', '255.255.255.255');"
    )
}

#[test]
#[ignore = "needs MariaDB"]
fn uuids_and_addresses_are_text_or_native() {
    let _turn = Server::reserve();
    let many = "INSERT INTO login SELECT UUID(), NULL, NULL FROM seq_1_to_3000";
    let job = following("logins", Sink::MySql, &format!("{LOGINS}; {} {many}", logins('0')));
    job.edit("tables:", "scan.incremental.snapshot.chunk.size: 500, tables:");
    let native = Job::following(&MARIADB.keys(), "logins.login", &Sink::Postgres.keys(), "");
    native.run().succeeds();
    let changes = format!(
        "{} DELETE FROM login WHERE v4 = '0.0.0.0' LIMIT 1; UPDATE login SET v4 = '1.1.1.1' WHERE v6 = '2001:db8::1'",
        logins('a')
    );
    follows(&job, "logins", &[&changes]);
    native.run().succeeds();
    assert_eq!(
        psql("SELECT pg_typeof(id), pg_typeof(v6), pg_typeof(v4) FROM logins.login LIMIT 1"),
        "uuid inet inet"
    );
    assert_eq!(
        sorted(&psql("SELECT id, host(v4) FROM logins.login WHERE v4 IS NOT NULL")),
        sorted(&MARIADB.sql("SELECT id, v4 FROM logins.login WHERE v4 IS NOT NULL"))
    );
    for job in [job, native] {
        assert_eq!(job.verify(&["--strict"]).found(0), [0, 0, 0]);
    }
}

#[test]
#[ignore = "needs MariaDB"]
fn a_versioned_table_gives_its_current_rows() {
    let _turn = Server::reserve();
    let job = following(
        "versions",
        Sink::MySql,
        "CREATE TABLE price (id INT PRIMARY KEY, cents INT) WITH SYSTEM VERSIONING; CREATE SEQUENCE numbers; \
         CREATE TABLE dated (id INT PRIMARY KEY, v INT, s TIMESTAMP(6) AS ROW START, e TIMESTAMP(6) AS ROW END, PERIOD FOR SYSTEM_TIME (s, e)) WITH SYSTEM VERSIONING; \
         CREATE TABLE plain (id INT PRIMARY KEY DEFAULT NEXTVAL(numbers), v INT); INSERT INTO plain (v) VALUES (1), (2); \
         INSERT INTO price VALUES (1, 1), (2, 2), (3, 3); UPDATE price SET cents = 5; INSERT INTO dated (id, v) VALUES (1, 1), (2, 2); UPDATE dated SET v = 3",
    );
    job.plan().ends_with(0, &["versions.numbers is a sequence"]);
    follows(
        &job,
        "versions",
        &[
            "UPDATE price SET id = 9 WHERE id = 1; DELETE FROM price WHERE id = 2; REPLACE INTO price VALUES (3, 0); DELETE HISTORY FROM price; \
             UPDATE dated SET v = 4 WHERE id = 1; DELETE FROM dated WHERE id = 2; INSERT INTO plain (v) VALUES (3); ALTER SEQUENCE numbers RESTART 5000; INSERT INTO plain (v) VALUES (4)",
            "SET system_versioning_alter_history = KEEP; ALTER TABLE price ADD note VARCHAR(9) DEFAULT 'n'; UPDATE price SET note = 'm' WHERE id = 9",
            "ALTER TABLE plain ADD SYSTEM VERSIONING; UPDATE plain SET v = v + 1; DELETE FROM plain WHERE id = 1; ALTER TABLE price DROP SYSTEM VERSIONING; DELETE FROM price WHERE id = 3",
            "CREATE TABLE bag (v INT) WITH SYSTEM VERSIONING; INSERT INTO bag VALUES (1), (1), (2); DELETE FROM bag WHERE v = 1 LIMIT 1; UPDATE bag SET v = 7 WHERE v = 2; CREATE SEQUENCE more; DO NEXTVAL(more)",
        ],
    );
}

#[test]
#[ignore = "needs MariaDB"]
fn hash_columns_and_compression_are_seen_through() {
    let _turn = Server::reserve();
    let job = following(
        "packed",
        Sink::MySql,
        "CREATE TABLE t (id INT PRIMARY KEY, url TEXT UNIQUE, a TEXT COMPRESSED, b VARCHAR(300) COMPRESSED, c BLOB COMPRESSED); \
         INSERT INTO t VALUES (1, 'a', REPEAT('é', 900), 'short', '')",
    );
    let rows = |id: u32| {
        format!(
            "INSERT INTO t (id, url, a, b, c) VALUES ({id}, 'u{id}', REPEAT('é', 900), REPEAT('b', 300), REPEAT('c', 50000)), ({id} + 1, NULL, '', 'x', NULL); UPDATE t SET b = CONCAT('{id}', LEFT(b, 200)); DELETE FROM t WHERE id = {id} - 9"
        )
    };
    follows(
        &job,
        "packed",
        &[
            &rows(10),
            &format!(
                "ALTER TABLE t ADD d TEXT, ADD UNIQUE (d); {}; ALTER TABLE t DROP INDEX url; UPDATE t SET d = id",
                rows(20)
            ),
        ],
    );
    let compress = |value| {
        format!("SET GLOBAL log_bin_compress = {value}, GLOBAL log_bin_compress_min_len = 10;")
    };
    follows(
        &job,
        "packed",
        &[&format!(
            "{} ALTER TABLE t ADD e INT DEFAULT 4; {}; {}",
            compress("ON"),
            rows(30),
            compress("OFF")
        )],
    );
}

#[test]
#[ignore = "needs MariaDB"]
fn a_collation_that_the_target_lacks_keeps_keys_apart() {
    let _turn = Server::reserve();
    let job = following(
        "collated",
        Sink::MySql,
        "CREATE TABLE t (k VARCHAR(9) COLLATE utf8mb4_uca1400_as_ci PRIMARY KEY); INSERT INTO t VALUES ('e'), ('é'); \
         CREATE TABLE u (k VARCHAR(9) COLLATE latin1_swedish_nopad_ci PRIMARY KEY); INSERT INTO u VALUES ('e'), ('e ')",
    );
    job.plan()
        .ends_with(0, &["no collation utf8mb4_uca1400_as_ci", "keeps distinct keys distinct"]);
    follows(
        &job,
        "collated",
        &[
            "UPDATE t SET k = UPPER(k); DELETE FROM u WHERE k = 'e '; ALTER TABLE t ADD v TEXT COLLATE uca1400_ai_ci; CREATE TABLE w LIKE t; INSERT INTO w SELECT * FROM t",
        ],
    );
}

#[test]
#[ignore = "needs MariaDB"]
fn a_job_fails_over_by_gtids() {
    let _turn = Server::reserve();
    MARIADB_REPLICA.sql(&format!(
        "STOP SLAVE; RESET MASTER TO 50; SET GLOBAL gtid_slave_pos = '{}'; \
         CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = 'root', MASTER_USE_GTID = slave_pos; START SLAVE",
        MARIADB.sql("SELECT @@gtid_binlog_pos"),
        MARIADB.port()
    ));
    let job =
        following("failing", Sink::MySql, "CREATE TABLE bag (v INT); INSERT INTO bag VALUES (1)");
    follows(
        &job,
        "failing",
        &["INSERT INTO bag VALUES (2); SET gtid_domain_id = 7; INSERT INTO bag VALUES (3)"],
    );
    MARIADB.sql("INSERT INTO failing.bag VALUES (4)");
    wait_until("the replica has it", || {
        MARIADB_REPLICA.try_sql("SELECT COUNT(*) FROM failing.bag").is_ok_and(|count| count == "4")
    });
    MARIADB_REPLICA.sql("STOP SLAVE; INSERT INTO failing.bag VALUES (5)");
    job.edit(&MARIADB.port(), &MARIADB_REPLICA.port());
    assert!(!job.run().succeeds().stderr.contains("backfilled"));
    TARGET.assert_prints_as(MARIADB_REPLICA, "failing");

    // The old primary lacks a transaction that the job has.
    job.edit(&MARIADB_REPLICA.port(), &MARIADB.port());
    job.run().refuses(&[]);
}

#[test]
#[ignore = "needs MariaDB"]
fn an_application_runs_on_the_target_after_a_cutover() {
    crate::cutover::an_older_servers_application_runs_on_the_target(MARIADB, true);
}
