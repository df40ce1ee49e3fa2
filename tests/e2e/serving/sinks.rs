//! A pipeline through the server, and so from a confined worker, into each kind of sink.

use super::{numbers, text};
use crate::harness::{Hub, Receiver, SOURCE, Sink, Tenant, variable};

/// Saves the secrets and the address among `keys` as a connection, and gives the sink that names it.
fn through_a_connection(tenant: &Tenant, keys: &str) -> String {
    let keys = keys.replace("${JOB}", "served").replace("${S3_SECRET}", "millrace-secret");
    let (kind, rest) = keys.trim_start_matches("type: ").split_once(", ").unwrap();
    let is_bucket = rest.contains("s3://");
    if !rest.contains("127.0.0.1") {
        return keys;
    }
    let stays =
        |pair: &&str| ["path", "partition", "topic"].iter().any(|start| pair.starts_with(start));
    let (own, saved): (Vec<_>, Vec<_>) = rest.split(", ").partition(stays);
    let settings = saved.join(" ").replace(": ", "=").replace('\'', "");
    let saved_kind = if is_bucket { "s3".into() } else { kind.to_lowercase() };
    tenant.cli(&format!("connection save target --type {saved_kind} {settings}")).succeeds();
    tenant.cli("connection test target --bucket lake").succeeds();
    format!("type: {kind}, connection: target, {}", own.join(", "))
}

fn copies_and_follows(sinks: &[Sink]) {
    let hub = Hub::start(&[]);
    for &sink in sinks {
        let database = sink.database("through_server");
        numbers(&database, 20);
        // Doris sends each load on to a port of its own choice.
        let tenant = hub.tenant(&format!("{sink:?}").to_lowercase(), "--allow-host 127.0.0.1");
        let keys = through_a_connection(&tenant, &sink.keys());
        tenant.save(&database, "BATCH", &format!("{database}.t"), &keys, "");
        tenant.cli(&format!("runs start {database} --wait")).succeeds();
        SOURCE.sql(&format!("USE {database}; DELETE FROM t WHERE id = 3; UPDATE t SET email = 'é' WHERE id < 6; ALTER TABLE t ADD n INT"));
        tenant.cli(&format!("runs start {database} --wait")).succeeds();
        sink.assert_equals(
            &hub.reader(&tenant).with_variable("JOB", "served"),
            SOURCE,
            &[database],
        );
    }
}

#[test]
fn databases_and_queues_get_the_rows() {
    copies_and_follows(&[
        Sink::MySql,
        Sink::Postgres,
        Sink::Sqlite,
        Sink::Kafka,
        Sink::Doris,
        Sink::StarRocks,
    ]);
}

#[test]
fn lakes_get_the_rows() {
    copies_and_follows(&[
        Sink::Parquet,
        Sink::Csv,
        Sink::Jsonl,
        Sink::S3,
        Sink::Iceberg,
        Sink::Rest,
    ]);
}

#[test]
fn an_http_address_gets_the_rows() {
    numbers("served_by_http", 2);
    let (hub, receiver) = (Hub::start(&[]), Receiver::accepting());
    let acme = hub.tenant("acme", &format!("--allow-host {}", receiver.address));
    let keys = through_a_connection(
        &acme,
        &format!("type: http, url: 'http://{}/rows', headers.X-Key: sesame", receiver.address),
    );
    acme.save("p", "BATCH", "served_by_http.t", &keys, "");
    acme.cli("runs start p --wait").succeeds();
    let messages = receiver.messages();
    assert_eq!(
        Vec::from_iter(messages.iter().map(|message| text(&message["after"]["email"]))),
        ["u1", "u2"]
    );
    assert_eq!(receiver.requests()[0].headers["x-key"], "sesame");
}

#[test]
fn a_test_says_why_a_connection_fails_and_a_saved_password_goes_nowhere_else() {
    SOURCE.user("tested", &["SELECT ON mysql.user"]);
    SOURCE.sql("ALTER USER tested IDENTIFIED BY 'right'");
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    let save =
        |rest: &str| acme.cli(&format!("connection save c --type mysql username=tested {rest}"));
    let address = format!("hostname=localhost port={}", SOURCE.port());
    save("hostname=localhost port=door").refuses(&["`port`"]);
    save(&format!("{address} password=wrong")).succeeds();
    acme.cli("connection test c").refuses(&["Access denied"]);
    save(&format!("{address} password=right")).succeeds();
    save(&format!("{address} connect.timeout=9s --keep password")).succeeds();
    acme.cli("connection test c").succeeds();
    save(&format!("hostname=localhost port={} --keep password", variable("TARGET_PORT")))
        .refuses(&["`port` has changed"]);
}
