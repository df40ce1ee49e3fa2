//! The role `read` and the store have no secret and no row's value. Each of those has `s3cret` in it.

use crate::harness::*;

pub fn assert_none_is_shown_or_stored(hub: &Hub, reader: &Tenant) {
    let runs = reader.runs();
    let ids = runs.iter().map(|run| run["id"].as_str().unwrap());
    let of_runs = ids.flat_map(|id| [format!("runs/{id}"), format!("runs/{id}/logs")]);
    for path in ["connections", "pipelines", "runs"].map(String::from).into_iter().chain(of_runs) {
        let shown = reader.get(&path).to_string();
        assert!(!shown.contains("s3cret"), "{path}: {shown}");
    }
    for file in ["server.db", "server.db-wal"] {
        let stored = std::fs::read(hub.home.path("data").join(file)).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains("s3cret"), "{file}");
    }
}

#[test]
fn a_reader_sees_no_secret_and_no_value() {
    SOURCE.create(
        "confided",
        "SET sql_mode = ''; CREATE TABLE cards (n VARCHAR(20) PRIMARY KEY, day DATE); INSERT INTO cards VALUES ('s3cret-1', '0000-00-00')",
    );
    let hub = Hub::start(&[]);
    let (writer, reader) = (hub.tenant("acme", ""), hub.member("acme", "read"));
    for connection in [
        "a --type doris fenodes=db:8030 password=s3cret jdbc-url=jdbc:mysql://db?password=s3cret",
        "b --type iceberg catalog.properties.uri=http://me:s3cret@host catalog.properties.credential=s3cret",
        "c --type kafka properties.sasl.oauthbearer.client.credentials.client.secret=s3cret",
    ] {
        assert!(
            !writer
                .cli(&format!("connection save {connection}"))
                .succeeds()
                .stdout
                .contains("s3cret")
        );
    }
    let doris = reader.get("connections/a");
    assert_eq!(doris["settings"], serde_json::json!({ "fenodes": "db:8030" }));
    assert_eq!(doris["secrets"], serde_json::json!(["jdbc-url", "password"]));

    writer.upload("mask");
    let inline = "type: iceberg, catalog.properties.type: rest, catalog.properties.uri: 'http://me:s3cret@127.0.0.1:1'";
    let masking = "transform: [{ source-table: confided.cards, component: mask, config: { columns: [n], key: s3cret-key } }] # s3cret";
    writer.save("inline", "snapshot", "confided.cards", inline, masking);
    writer.save("zero", "snapshot", "confided.cards", "type: parquet, path: lake", "");
    writer.save("kept", "snapshot", "confided.cards", "type: sqlite, path: out.db", "");
    writer.save("misspelt", "snapshot", "confided.card", "type: sqlite, path: out.db", "");
    let end = |line: &str| {
        let id = writer.cli(&format!("runs start {line}")).succeeds().json()["id"].clone();
        let id = id.as_str().unwrap();
        (
            writer.wait(id, |run| !run["ended_at"].is_null()).to_string(),
            reader.get(&format!("runs/{id}")),
        )
    };
    assert!(!end("inline").0.contains("s3cret"));
    assert!(end("zero").0.contains("s3cret-1"));
    assert!(end("misspelt").1["error"]["message"].as_str().unwrap().contains("matches no table"));
    end("kept");
    SOURCE.sql("UPDATE confided.cards SET n = 's3cret-2'");
    let (whole, redacted) = end("kept --action verify");
    assert!(whole.contains("s3cret-2") && redacted["result"]["missing"] == 1, "{whole}");

    assert_none_is_shown_or_stored(&hub, &reader);
    let text = reader.get("pipelines/inline")["text"].to_string();
    assert!(text.contains("confided.cards") && text.contains("(hidden)"), "{text}");
}
