//! What Kafka has beyond the conformance suite. The expected messages follow the manuals of
//! Flink CDC, Debezium and Canal.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, d DECIMAL(5,2), at DATE); INSERT INTO t VALUES (1, -1.5, '1970-01-03');";
const CHANGES: &str = "UPDATE t SET d = 2; UPDATE t SET id = 7; DELETE FROM t";

/// Each as its partition, headers, key and value.
fn messages(job: &Job, topic: &str) -> Vec<(String, String, String, Value)> {
    let message = |line: &str| {
        let [partition, headers, key, value] = *Vec::from_iter(line.split('\t')) else {
            panic!("{line}")
        };
        (
            partition.into(),
            headers.into(),
            key.into(),
            serde_json::from_str(value).unwrap_or_default(),
        )
    };
    job.read("messages", Sink::Kafka, &[topic]).lines().map(message).collect()
}

/// The values of a copy and of `CHANGES`.
fn values(stem: &str, options: &str) -> (String, Vec<Value>) {
    let database = Sink::Kafka.database(stem);
    SOURCE.create(&database, TABLE);
    let job = Sink::Kafka.following(&format!("{database}.t"), options, "");
    job.edit("hash-by-key", "all-to-zero");
    job.run().succeeds();
    SOURCE.sql(&format!("USE {database}; {CHANGES}"));
    job.run().succeeds();
    let all = messages(&job, &format!("{database}.t"));
    assert_eq!(all[0].2, format!(r#"{{"TableId":"{database}.t","id":1}}"#));
    assert!(all.iter().all(|message| message.0 == "0"));
    (database, all.into_iter().map(|message| message.3).collect())
}

#[test]
fn a_key_change_is_a_delete_and_an_insert() {
    let (database, values) = values("debezium", "tombstones.on.delete: true");
    let row = |id: u8, d: f64| json!({ "id": id, "d": d, "at": "1970-01-03" });
    assert_eq!(
        Value::from_iter(values.iter().map(|value| json!([
            value["op"],
            value["before"],
            value["after"]
        ]))),
        json!([
            ["r", null, row(1, -1.5)],
            ["u", row(1, -1.5), row(1, 2.)],
            ["d", row(1, 2.), null],
            [null, null, null],
            ["c", null, row(7, 2.)],
            ["d", row(7, 2.), null],
            [null, null, null]
        ])
    );
    assert_eq!([&values[1]["source"]["db"], &values[1]["source"]["table"]], [&*database, "t"]);
}

#[test]
fn beside_a_schema_values_are_kafka_connects() {
    let (_, values) = values("with_schema", "debezium-json.include-schema.enabled: true");
    // -150 is 0xFF6A.
    assert_eq!(values[0]["payload"]["after"], json!({ "id": 1, "d": "/2o=", "at": 2 }));
    let fields = &values[0]["schema"]["fields"][1]["fields"];
    assert_eq!(
        [&fields[1]["parameters"]["scale"], &fields[2]["name"]],
        ["2", "io.debezium.time.Date"]
    );
}

#[test]
fn canal_json() {
    let (database, values) = values("canal", "value.format: canal-json");
    assert_eq!(
        Vec::from_iter(values.iter().map(|value| &value["type"])),
        ["INSERT", "UPDATE", "DELETE", "INSERT", "DELETE"]
    );
    let rows = |d: f64| json!([{ "id": 1, "d": d, "at": "1970-01-03" }]);
    assert_eq!(
        values[1],
        json!({ "old": rows(-1.5), "data": rows(2.), "type": "UPDATE", "database": database, "table": "t", "pkNames": ["id"] })
    );
    assert_eq!([&values[2]["old"], &values[2]["data"]], [&Value::Null, &rows(2.)]);
}

#[test]
fn topics_by_mapping_with_headers_and_csv_keys() {
    let database = Sink::Kafka.database("mapped");
    SOURCE.create(&database, &format!("{TABLE} CREATE TABLE u (k CHAR(5) PRIMARY KEY); INSERT INTO u VALUES ('a,\"b'); CREATE TABLE v LIKE t; {}", fill("v", 50, "i, 0, NULL")));
    let options = format!(
        "key.format: csv, sink.tableId-to-topic.mapping: '{database}.[tu]:{database}', sink.add-tableId-to-header-enabled: true, sink.custom-header: 'a:b'"
    );
    let job = Sink::Kafka.snapshot(&format!(r"{database}.\.*"), &options, "");
    job.run().succeeds();
    let mut shared = Vec::from_iter(
        messages(&job, &database).into_iter().map(|message| format!("{} {}", message.1, message.2)),
    );
    shared.sort();
    let expected = |table: &str, key: &str| {
        format!("namespace=,schemaName={database},tableName={table},a=b {database}.{table},{key}")
    };
    assert_eq!(shared, [expected("t", "1"), expected("u", r#""a,""b""#)]);
    let separate = messages(&job, &format!("{database}.v"));
    assert_eq!((separate.len(), &*separate[0].0, &*separate[49].0), (50, "0", "1"));

    job.edit("key.format", "save-mode: drop-schema, key.format");
    job.run().refuses(&["other tables may share its topic"]);
}

#[test]
fn tls_and_sasl() {
    let (database, keys) = (Sink::Kafka.database("secured"), variable("KAFKA_DATA"));
    SOURCE.create(&database, TABLE);
    let options = format!(
        "type: kafka, properties.bootstrap.servers: '127.0.0.1:{}', properties.security.protocol: SASL_SSL, properties.sasl.mechanism: PLAIN, \
         properties.sasl.jaas.config: 'a.Module required username=\"millrace\" password=\"se\\\"cret\";', properties.request.timeout.ms: 9000, \
         properties.ssl.truststore.location: {keys}/ca.pem, properties.ssl.keystore.location: {keys}/store.pem",
        variable("KAFKA_SECURE_PORT")
    );
    let job = Job::new(&format!("{database}.t"), &options, "pipeline: { restart-attempts: 0 }");
    job.run().succeeds();
    job.edit("PLAIN", "SCRAM-SHA-512");
    job.run().succeeds();
    assert_eq!(messages(&job, &format!("{database}.t")).len(), 2);

    job.edit("cret", "cret-not");
    assert!(!job.plan().refuses(&["cannot connect to Kafka"]).stderr.contains("cret"));
    job.edit("cret-not", "cret");
    job.edit(&format!("properties.ssl.truststore.location: {keys}/ca.pem,"), "");
    job.plan().refuses(&["cannot connect to Kafka"]);

    // Neither a key store nor a login may pass for protection that the protocol does not give.
    job.edit("SASL_SSL", "SASL_PLAINTEXT");
    job.plan().refuses(&["`properties.ssl.keystore.location` has no effect"]);
    job.edit("SASL_PLAINTEXT, properties.sasl.mechanism: SCRAM-SHA-512", "SSL");
    job.plan().refuses(&["`properties.sasl.jaas.config` has no effect"]);
}

/// The port of an OAuth server that fails its first request, and knows the client `me` with the secret `s3cret`.
fn token_server() -> u16 {
    // Unsigned, of {"sub":"millrace","iat":1,"exp":4102444800}.
    const TOKEN: &str =
        "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtaWxscmFjZSIsImlhdCI6MSwiZXhwIjo0MTAyNDQ0ODAwfQ.";
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for (number, mut client) in listener.incoming().flatten().enumerate() {
            let (mut request, mut byte) = (Vec::new(), [0]);
            while !request.ends_with(b"scope=topics") && client.read_exact(&mut byte).is_ok() {
                request.extend(byte);
            }
            let reply = match String::from_utf8_lossy(&request).contains("Basic bWU6czNjcmV0\r") {
                _ if number == 0 => http_reply(503, ""),
                true => http_reply(
                    200,
                    &json!({ "access_token": TOKEN, "expires_in": 600 }).to_string(),
                ),
                false => http_reply(401, "{}"),
            };
            let _ = client.write_all(reply.as_bytes());
        }
    });
    port
}

#[test]
fn pkcs12_stores_and_oauth() {
    let (database, keys) = (Sink::Kafka.database("oauth"), variable("KAFKA_DATA"));
    SOURCE.create(&database, TABLE);
    let options = format!(
        "type: kafka, properties.bootstrap.servers: '127.0.0.1:{}', properties.security.protocol: SASL_SSL, \
         properties.sasl.mechanism: OAUTHBEARER, properties.sasl.oauthbearer.token.endpoint.url: 'http://127.0.0.1:{}/token', \
         properties.sasl.jaas.config: 'a.Module required clientId=me clientSecret=\"s3cret\" scope=topics extension_pool=\"p\";', \
         properties.ssl.truststore.type: PKCS12, properties.ssl.truststore.location: trust.p12, properties.ssl.truststore.password: trusty, \
         properties.ssl.keystore.type: PKCS12, properties.ssl.keystore.location: own.p12, properties.ssl.keystore.password: pässword",
        variable("KAFKA_SECURE_PORT"),
        token_server()
    );
    let job = Job::following(&SOURCE.keys(), &format!("{database}.t"), &options, "");
    // The second has the ciphers that Java used until 2021.
    let stores = format!(
        "keytool -importcert -noprompt -file {keys}/ca.pem -storetype PKCS12 -keystore trust.p12 -storepass trusty && \
         openssl pkcs12 -export -legacy -in {keys}/store.pem -out own.p12 -passout pass:pässword"
    );
    Outcome::of(Command::new("sh").args(["-c", &stores]).current_dir(job.path("")), "").succeeds();
    job.run().succeeds();
    job.run().succeeds();
    assert_eq!(messages(&job, &format!("{database}.t")).len(), 1);

    job.edit("s3cret", "s3cret-not");
    assert!(!job.plan().refuses(&["gives no token: 401"]).stderr.contains("s3cret"));
    job.edit("trusty", "rusty");
    job.plan().refuses(&["check `properties.ssl.truststore.password`"]);
}

#[test]
fn a_job_starts_where_small_segments_are_refused() {
    let database = Sink::Kafka.database("policed");
    SOURCE.create(&database, TABLE);
    let job = Sink::Kafka.following(&format!("{database}.t"), "", "");
    job.edit("pipeline: { name: ", "pipeline: { name: cloud");
    job.run().succeeds();
    assert_eq!(job.run().succeeds().json()["rows_read"], 0);
}

#[test]
fn a_row_too_large_for_its_topic_is_named_kept_and_retried() {
    for mode in ["initial", "snapshot"] {
        let database = Sink::Kafka.database(&format!("oversized_{mode}"));
        SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY, v LONGTEXT)");
        // The topic gets the brokers' limit of 1 MB, and the client then allows more.
        let job = Sink::Kafka.following(&format!("{database}.t"), "name: k", "");
        job.edit("mode: initial", &format!("mode: {mode}"));
        job.run().succeeds();
        job.edit("name: k", "properties.max.request.size: 9000000");
        SOURCE.sql(&format!(
            "INSERT INTO {database}.t VALUES (1, 'a'), (2, REPEAT('b', 2000000)), (3, 'c')"
        ));
        job.run().fails(&["(id = 2)", "max.message.bytes"]);
        job.edit("type: kafka", "type: kafka, on-error: dead-letter");
        job.run().ends_with(0, &["rejected"]);
        let ids = || Sink::Kafka.rows(&job, (&database, "t"), "id", "id");
        assert!(ids() == ["1", "3"] && job.letters().len() == 1);

        job.command(&["retry"]).ends_with(3, &[]);
        SOURCE.sql(&format!("SET sql_log_bin = 0; UPDATE {database}.t SET v = 'b' WHERE id = 2"));
        job.command(&["retry"]).succeeds();
        assert!(ids() == ["1", "2", "3"] && job.letters().is_empty());
    }
}

/// Flink's `debezium-json` reader stops at `"op": "t"`.
#[test]
fn a_truncate_is_a_delete_for_each_key_unless_a_marker_is_asked_for() {
    for (option, expected) in
        [("", ["r1", "r2", "d1", "d2"].as_slice()), ("truncations: marker", &["r1", "r2", "t"])]
    {
        let database = Sink::Kafka.database(&format!("truncated{}_", option.len()));
        SOURCE.create(
            &database,
            "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)",
        );
        let job = Sink::Kafka.following(&format!("{database}.t"), option, "");
        job.edit("hash-by-key, topic.partitions: 2", "all-to-zero, topic.partitions: 1");
        job.run().succeeds();
        SOURCE.sql(&format!("TRUNCATE {database}.t"));
        job.run().succeeds();
        let mut found = Vec::from_iter(messages(&job, &format!("{database}.t")).into_iter().map(
            |(.., value)| {
                let id = value["after"]["id"].as_u64().or(value["before"]["id"].as_u64());
                value["op"].as_str().unwrap().to_owned()
                    + &id.map(|id| id.to_string()).unwrap_or_default()
            },
        ));
        found[2..].sort();
        assert_eq!(found, expected);
    }
}

#[test]
fn a_first_copy_may_take_ten_times_as_long_as_a_transaction() {
    let database = Sink::Kafka.database("slow_copy");
    SOURCE.create(
        &database,
        &format!("CREATE TABLE t (id INT PRIMARY KEY); {}", fill("t", 4400, "i")),
    );
    let job = Sink::Kafka.following(
        &format!("{database}.t"),
        "properties.transaction.timeout.ms: 2000",
        "",
    );
    job.edit("tables:", "scan.rate-limit: 200, tables:");
    job.edit("restart-attempts: 0", "restart-attempts: 3");
    job.run().succeeds();
    assert_eq!(
        Sink::Kafka.rows(&job, (&database, "t"), "id", ""),
        sorted(&SOURCE.sql(&format!("TABLE {database}.t")))
    );
}
