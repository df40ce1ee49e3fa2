//! What is PostgreSQL's own: its types, names, existing tables and TLS.

use crate::harness::*;

fn job(stem: &str, tables: &str, options: &str) -> (Job, String) {
    let database = Sink::Postgres.database(stem);
    SOURCE.create(&database, tables);
    (Sink::Postgres.following(&format!(r"{database}.\.*"), options, ""), database)
}

fn columns(table: &str) -> String {
    psql(&format!(
        "SELECT string_agg(format_type(atttypid, atttypmod), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
    ))
}

#[test]
fn unsigned_and_wide_types_get_room() {
    let table = "CREATE TABLE t (a SMALLINT UNSIGNED, b INT UNSIGNED, c BIGINT UNSIGNED, d DECIMAL(65,30), e BIT(64), f TIMESTAMP(3), g CHAR(3), h DATE) COMMENT 'it''s \\\\'; \
        INSERT INTO t VALUES (65535, 4294967295, 18446744073709551615, -1e-30, ~0, '2038-01-19 03:14:07.999', 'é', '0000-03-01')";
    let (job, database) = job("roomy", table, "");
    job.run().succeeds();
    let table = format!("{database}.t");
    assert_eq!(
        columns(&table),
        "integer, bigint, numeric(20,0), numeric(65,30), numeric(20,0), timestamp(3) with time zone, character varying(3), date"
    );
    assert_eq!(
        psql(&format!("SELECT *, obj_description('{table}'::regclass) FROM {table}")),
        r"65535 4294967295 18446744073709551615 -0.000000000000000000000000000001 18446744073709551615 2038-01-19 03:14:07.999+00 é 0001-03-01 BC it's \"
    );
    job.verify(&[]).found(0);
}

#[test]
fn loss_is_chosen_and_counted_and_never_touches_a_key() {
    let table = "CREATE TABLE t (k VARCHAR(3) PRIMARY KEY, v TEXT, d DATE NOT NULL); INSERT INTO t VALUES ('k', 'a\\0b', '2024-00-00')";
    let (job, database) = job("lossy", table, "save-mode: drop-schema");
    job.run().fails(&[
        r"t.v holds 'a\0b' (k = 'k'), which PostgreSQL cannot store",
        "`nul-bytes: replace`",
    ]);
    job.edit("drop-schema", "drop-schema, nul-bytes: replace, zero-dates: null");
    assert_eq!(job.run_with(&["--restart"]).succeeds().json()["tables"][0]["altered_values"], 2);
    assert_eq!(psql(&format!("SELECT v, d IS NULL FROM {database}.t")), "a\u{FFFD}b t");
    job.verify(&[]).found(0);
    SOURCE.sql(&format!("INSERT INTO {database}.t VALUES ('\\0', '', '2024-01-01')"));
    job.run().fails(&["`nul-bytes: bytea`"]);
}

#[test]
fn names_that_the_server_would_cut_are_refused_or_kept_apart() {
    let long = "n".repeat(63);
    let (job, database) = job(
        "long",
        &format!(
            "CREATE TABLE {long}1 ({long}a INT, {long}b INT); CREATE TABLE {long}2 LIKE {long}1; INSERT INTO {long}2 VALUES (1, 2)"
        ),
        "name: pg",
    );
    job.run().refuses(&["it would cut", "`long-names: shorten`"]);
    job.edit("name: pg", "long-names: shorten");
    job.run().succeeds();
    SOURCE.sql(&format!("USE {database}; ALTER TABLE {long}2 RENAME COLUMN {long}a TO {long}c; UPDATE {long}2 SET {long}c = 3"));
    job.run().succeeds();
    let tables = psql(&format!("SELECT tablename FROM pg_tables WHERE schemaname = '{database}'"));
    assert_eq!(
        sorted(
            &tables
                .lines()
                .map(|table| psql(&format!("TABLE {database}.{table}")) + "\n")
                .collect::<String>()
        ),
        ["", "3 2"]
    );
}

#[test]
fn an_existing_table_is_written_by_name_or_refused_with_its_differences() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, n TINYINT, j JSON, d DATE, v VARCHAR(5)); INSERT INTO t VALUES (1, -1, '{\"a\": [1]}', '2024-02-29', 'v')";
    let (job, database) = job("adopted", table, "");
    let table = format!("{database}.t");
    psql(&format!(
        "CREATE SCHEMA {database}; CREATE TABLE {table} (id smallint, n real, j jsonb, v varchar(4) NOT NULL, own int NOT NULL)"
    ));
    job.run().refuses(&[
        "`id` is smallint, but the rows need integer",
        "it has no column `d`",
        "`v` is character varying(4)",
        "`v` is NOT NULL",
        "`own` is NOT NULL with no default",
        "it has no key, but the rows have key (id)",
    ]);
    psql(&format!(
        "DROP TABLE {table}; CREATE TABLE {table} (own int DEFAULT 7, v text CHECK (v <> 'bad'), d timestamp, j jsonb, n numeric(5,1), id bigint PRIMARY KEY); \
         INSERT INTO {table} (own, id) VALUES (8, 1)"
    ));
    job.run().succeeds();
    SOURCE.sql(&format!("INSERT INTO {table} (id) VALUES (2)"));
    job.run().succeeds();
    assert_eq!(
        psql(&format!("SELECT * FROM {table} ORDER BY id")),
        "8 v 2024-02-29 00:00:00 {\"a\": [1]} -1.0 1\n7     2"
    );
    job.verify(&[]).found(0);
    SOURCE.sql(&format!("INSERT INTO {table} (id, v) VALUES (3, 'ok'), (4, 'bad'), (5, 'ok')"));
    job.run().fails(&["has a row (id = 4) which the target refuses", "t_v_check"]);
    assert_eq!(psql(&format!("SELECT count(*) FROM {table}")), "2");
}

#[test]
fn rights_are_checked_and_connections_are_encrypted() {
    let (job, database) = job("secured", "CREATE TABLE t (id INT PRIMARY KEY)", "name: pg");
    let folder = crate::tls::certificates(
        &std::path::Path::new(&variable("POSTGRES_DATA")).join("certificates"),
    );
    let rules = format!("{}/pg_hba.conf", variable("POSTGRES_DATA"));
    let added_rules = "hostssl all certified all cert map=names\nhostssl all encrypted all scram-sha-256\nhost all certified,encrypted all reject\n";
    std::fs::write(
        &rules,
        added_rules.to_owned() + &std::fs::read_to_string(&rules).unwrap().replace(added_rules, ""),
    )
    .unwrap();
    std::fs::write(rules.replace("hba", "ident"), "names client certified\n").unwrap();
    psql(
        "DROP ROLE IF EXISTS encrypted, certified; CREATE USER encrypted PASSWORD 'hunter2'; CREATE USER certified SUPERUSER",
    );
    for setting in [
        format!("ssl_ca_file = '{folder}/ca.pem'"),
        format!("ssl_cert_file = '{folder}/server.pem'"),
        format!("ssl_key_file = '{folder}/server.key'"),
        "ssl = on".into(),
    ] {
        psql(&format!("ALTER SYSTEM SET {setting}"));
    }
    psql("SELECT pg_reload_conf(), pg_sleep(0.5)");
    let mut previous = "username: postgres".to_owned();
    for (keys, status, words) in [
        ("encrypted, password: hunter2", 2, "the user may not keep the job's progress"),
        ("encrypted, password: hunter3", 2, "password authentication failed"),
        ("encrypted, password: hunter2, ssl-mode: disabled", 2, "set `ssl-mode: required`"),
        ("certified, ssl-mode: required", 2, "requires a valid client certificate"),
        ("certified, ssl-ca: CERTS/other.pem, ssl-server-name: db.example", 2, "UnknownIssuer"),
        ("certified, ssl-ca: CERTS/ca.pem", 2, "not valid for name"),
        (
            "certified, ssl-ca: CERTS/ca.pem, ssl-server-name: db.example, ssl-cert: CERTS/client.pem, ssl-key: CERTS/client.key",
            0,
            &database,
        ),
    ] {
        let keys = format!("username: {}", keys.replace("CERTS", &folder));
        job.edit(&std::mem::replace(&mut previous, keys.clone()), &keys);
        let outcome = job.plan().ends_with(status, &[]);
        assert!(
            (outcome.stdout + &outcome.stderr).contains(words)
                && !outcome.stderr.contains("hunter"),
            "{keys}: {}",
            outcome.stderr
        );
    }
}
