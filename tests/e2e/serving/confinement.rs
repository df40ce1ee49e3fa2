//! What a tenant's pipeline cannot reach.

use std::net::TcpListener;

use super::*;

#[test]
fn the_servers_environment_files_and_shell_are_refused_at_their_lines() {
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.upload("passthrough");
    numbers("confined", 1);
    let outside = hub.home.path("outside").display().to_string();
    let rule = |keys: &str| {
        format!("sink: {{ {SQLITE} }}\ntransform: [{{ source-table: confined.t, {keys} }}]")
    };
    let mysql = format!("sink: {{ {}", SOURCE.keys());
    for (rest, words) in [
        ("sink: { type: sqlite, path: '${SERVERS_OWN}' }".into(), "no variable SERVERS_OWN"),
        ("sink: { type: sqlite, path: '${TMPDIR}' }".into(), "no variable TMPDIR"),
        (rule("projection: \"'${SERVERS_OWN}' AS id\""), "no variable SERVERS_OWN"),
        (rule("component: passthrough, config: { a: ['${SERVERS_OWN}'] }"), "no variable SERVERS_OWN"),
        (rule(&format!("component: {}", guest("mask"))), "there is no component"),
        (rule("component: passthrough@00000000"), "no such version"),
        (rule("component: passthrough, files: { a: ../../../secret.key }"), "within the tenant's folder"),
        (format!("sink: {{ type: parquet, path: {outside} }}"), "within the tenant's folder"),
        ("sink: { type: sqlite, path: a/../../../../server.db }".into(), "within the tenant's folder"),
        (format!("{mysql}, ssl-ca: {outside} }}"), "within the tenant's folder"),
        (format!("{mysql}, password: hunter }}"), "save it in a connection"),
        ("sink: { connection: shop, hostname: localhost }".into(), "beside the connection"),
        ("sink: { connection: shop, ssl-mode: disabled }".into(), "beside the connection"),
        ("sink: { connection: shpo }".into(), "the nearest is `shop`"),
        ("sink: { type: csv, path: a, save-mode: custom-processing, custom-command: 'true' }".into(), "not allowed"),
        ("sink: { type: csv, path: a, overrides: [{ tables: confined.t, save-mode: custom-processing, custom-command: 'true' }] }".into(), "not allowed"),
        (format!("sink: {{ type: SQLite, path: a, save-mode: custom-processing, custom-sql: \"ATTACH '{outside}' AS b\" }}"), "not allowed"),
        (format!("sink: {{ {SQLITE} }}\npipeline: {{ dead-letter-path: a }}"), "not allowed"),
    ] {
        let mut outcome = acme.try_save("p", &format!("source: {{ connection: shop, tables: confined.t }}\n{rest}"));
        if outcome.status == Some(0) {
            outcome = acme.cli("pipeline plan p");
        }
        assert_eq!(outcome.refuses(&[words]).json()["error"]["line"], 1 + rest.lines().count(), "{rest}");
    }
    assert!(!hub.home.path("outside").exists());
}

#[test]
fn only_allowed_addresses_are_connected_to() {
    numbers("fenced", 2);
    let (hub, listener) = (Hub::start(&[]), TcpListener::bind("127.0.0.1:0").unwrap());
    let (port, acme) = (listener.local_addr().unwrap().port(), hub.tenant("acme", ""));
    acme.cli(&format!("connection save lake --type s3 s3.endpoint=http://localhost:{port} s3.access-key=a s3.secret-key=b")).succeeds();
    for sink in [
        format!("type: mysql, hostname: 127.0.0.1, port: {port}, username: u"),
        format!("type: mysql, hostname: localhost, port: {port}, username: u"),
        format!("type: mysql, hostname: '::ffff:127.0.0.1', port: {port}, username: u"),
        format!("type: postgres, hostname: '2130706433', port: {port}, username: u, database: d"),
        "type: parquet, path: 's3://lake/a', connection: lake".into(),
        format!("type: kafka, properties.bootstrap.servers: 'localhost:{port}'"),
        format!(
            "type: iceberg, catalog.properties.type: rest, catalog.properties.uri: 'http://localhost:{port}'"
        ),
        format!(
            "type: doris, fenodes: 'localhost:{port}', jdbc-url: 'jdbc:mysql://localhost:{port}', username: u"
        ),
    ] {
        acme.save("p", "snapshot", "fenced.t", &sink, "");
        acme.cli("pipeline plan p").refuses(&["not among the hosts"]);
        acme.cli("runs start p --wait").fails(&["not among the hosts"]);
    }
    acme.save(
        "p",
        "snapshot",
        "fenced.t",
        &format!("type: parquet, path: 's3://lake/a', s3.endpoint: 'http://localhost:{port}'"),
        "",
    );
    acme.cli("pipeline plan p").refuses(&["needs `s3.access-key`"]);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    // A name is as good as the address that it has.
    let [postgres, s3] = ["POSTGRES_PORT", "S3_PORT"].map(variable);
    let hosts = [SOURCE.port(), postgres.clone(), s3.clone()]
        .map(|port| format!("--allow-host 127.0.0.0/8:{port}"));
    hub.cli(&format!("tenant update acme {}", hosts.join(" "))).succeeds();
    acme.cli(&format!("connection save dw --type postgres hostname=localhost port={postgres} username=postgres database=postgres")).succeeds();
    acme.cli(&format!("connection save lake --type s3 s3.endpoint=http://localhost:{s3} s3.access-key=millrace s3.secret-key=millrace-secret")).succeeds();
    for sink in ["connection: dw", "type: parquet, path: 's3://lake/fenced', connection: lake"] {
        acme.save("p", "snapshot", "fenced.t", &format!("{sink}, save-mode: drop-schema"), "");
        acme.cli("runs start p --wait").succeeds();
        acme.cli("runs start p --action verify --wait").succeeds();
    }
    assert_eq!(psql("SELECT COUNT(*) FROM fenced.t"), "2");
}

#[test]
fn an_allowed_server_cannot_send_a_tenant_on_to_another() {
    let database = Sink::Kafka.database("sent_on");
    numbers(&database, 2);
    let (hub, tables) = (Hub::start(&[]), format!("{database}.t"));
    let [broker, query, http] = ["KAFKA_PORT", "DORIS_QUERY", "DORIS_HTTP"].map(variable);
    let acme = hub.tenant(
        "acme",
        &format!("--allow-host 127.0.0.1:{broker} --allow-host {query} --allow-host {http}"),
    );
    acme.cli(&format!(
        "connection save queue --type kafka properties.bootstrap.servers=127.0.0.1:{broker}"
    ))
    .succeeds();
    acme.save("p", "BATCH", &tables, "connection: queue", "");
    acme.cli("runs start p --wait").succeeds();
    assert_eq!(Sink::Kafka.rows(&hub.reader(&acme), (&database, "t"), "id", "id"), ["1", "2"]);

    // The frontend redirects to a backend on another port.
    acme.save("q", "snapshot", &tables, &Sink::Doris.keys(), "");
    acme.cli("runs start q --wait").fails(&["not among the hosts"]);
}

#[test]
fn a_database_that_asks_for_a_local_file_gets_none() {
    numbers("asking", 1);
    TARGET.create("asking", "CREATE TABLE loot (line TEXT)");
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", &format!("--allow-host 127.0.0.1:{}", TARGET.port()));
    let sql = format!(
        "LOAD DATA LOCAL INFILE '{}' INTO TABLE asking.loot",
        hub.home.path("data/secret.key").display()
    );
    acme.save(
        "p",
        "snapshot",
        "asking.t",
        &format!("{}, save-mode: custom-processing, custom-sql: \"{sql}\"", TARGET.keys()),
        "",
    );
    acme.cli("runs start p --wait").fails(&["LOCAL INFILE"]);
    assert_eq!(TARGET.sql("SELECT COUNT(*) FROM asking.loot"), "0");
}
