//! What a job says when something holds it up.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use super::{SQLITE, follows_the_log, is, numbers, text};
use crate::harness::{
    Cluster, Database, Hub, Job, Receiver, SOURCE, Sink, http, psql, repository, signal, variable,
    wait_until,
};

/// Locks a table of the PostgreSQL sink, until the returned function is called.
fn lock(table: &str) -> impl FnOnce() + use<> {
    let sink = Database { port: variable("POSTGRES_PORT"), name: "postgres".into() };
    sink.begin(&format!("LOCK TABLE {table}"))
}

#[test]
fn a_job_names_the_locked_table_in_its_log_status_metrics_and_readiness() {
    let database = Sink::Postgres.database("locked_out");
    numbers(&database, 2);
    let table = format!("{database}.t");
    let job = Job::following(
        &SOURCE.keys(),
        &table,
        &Sink::Postgres.keys(),
        "pipeline: { parallelism: 1 }",
    );
    let status = || job.command(&["status", "--json"]).succeeds().json();
    let mut child = job.start(&["run", "--metrics-addr=127.0.0.1:0", "--log-format=json"]);
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(|line| {
        text(&serde_json::from_str::<Value>(&line.unwrap()).unwrap()["message"]).to_owned()
    });
    let first = log.next().unwrap();
    let url = first.rsplit(' ').next().unwrap().trim_end_matches("/metrics");
    let metrics = || text(&http(url, "GET", "/metrics", None, "").1).to_owned();
    wait_until("it follows the log", || metrics().contains("millrace_lag_seconds{"));

    let unlock = lock(&table);
    SOURCE.sql(&format!("INSERT INTO {table} VALUES (3, 'held')"));
    let subject = format!("waiting for the table {table} in the sink `postgres`");
    assert!(log.any(|message| message.starts_with(&subject)));
    let (ready, reason) = http(url, "GET", "/readyz", None, "");
    assert!(ready == 503 && text(&reason).starts_with(&subject), "{reason}");
    let seconds = |name: &str, label: &str| -> f64 {
        let metrics = metrics();
        let line = metrics.lines().find(|line| line.starts_with(name) && line.contains(label));
        line.unwrap_or_else(|| panic!("{metrics}")).rsplit(' ').next().unwrap().parse().unwrap()
    };
    let waited = [
        seconds("millrace_waiting_seconds", &table),
        seconds("millrace_sink_lag_seconds", "postgres"),
    ];
    assert!(waited.iter().all(|seconds| *seconds > 2.0), "{waited:?}");
    let held = status();
    assert_eq!((&held["is_running"], &held["waiting"]["table"]), (&json!(true), &json!(table)));

    unlock();
    assert!(log.any(|message| message.starts_with("no longer waiting")));
    wait_until("the row has come", || psql(&format!("SELECT COUNT(*) FROM {table}")) == "3");
    assert_eq!(http(url, "GET", "/readyz", None, "").0, 200);
    signal(child.id(), "-KILL");
    child.wait().unwrap();
    assert_eq!(status()["is_running"], false);
}

#[test]
fn a_server_notifies_of_lag_and_failure_and_has_every_metric_that_is_charted() {
    let database = Sink::Postgres.database("notified");
    numbers(&database, 2);
    let (table, cluster) = (format!("{database}.t"), Cluster::own(&["max_slot_wal_keep_size=1GB"]));
    let source = cluster.create("notified", "CREATE TABLE t (id int PRIMARY KEY)");
    let (hub, receiver) = (Hub::start(&[]), Receiver::accepting());
    let acme = hub.tenant("acme", "");
    let address = format!("notification set http://{}/s3cret --lag 6s", receiver.address);
    acme.cli(&address).refuses(&["not among the hosts"]);
    hub.cli("tenant update acme --allow-host 127.0.0.1").succeeds();
    acme.cli(&address).succeeds();
    assert!(!acme.get("notifications").to_string().contains("s3cret"));
    let heard = |pipeline: &str, event: &str| {
        let find = || {
            receiver
                .messages()
                .into_iter()
                .rfind(|message| message["pipeline"] == pipeline && message["event"] == event)
        };
        wait_until(event, || find().is_some());
        text(&find().unwrap()["text"]).to_owned()
    };

    acme.upload("passthrough");
    acme.save(
        "p",
        "STREAMING",
        &table,
        &Sink::Postgres.keys(),
        &format!("transform: [{{ source-table: {table}, component: passthrough }}]"),
    );
    let route = format!("route: [{{ source-table: public.t, sink-table: {table}_too }}]");
    acme.try_save(
        "slot",
        &format!(
            "source: {{ {}, tables: public.t }}\nsink: {{ {} }}\n{route}",
            source.keys(),
            Sink::Postgres.keys()
        ),
    )
    .succeeds();
    acme.save("broken", "snapshot", "absent.t", SQLITE, "");
    acme.cli("schedule set broken --freshness 1s").succeeds();
    let [run, slot] = ["p", "slot"].map(|pipeline| acme.start(pipeline));
    acme.wait(&run, follows_the_log);
    acme.wait(&slot, follows_the_log);
    assert!(heard("broken", "run.failed").contains("a run of broken has failed"));
    assert_eq!(acme.cli("schedule pause broken").succeeds().json()["next_at"], Value::Null);

    let unlock = lock(&format!("{table}, {table}_too"));
    source.sql("INSERT INTO t VALUES (1)");
    SOURCE.sql(&format!("INSERT INTO {table} VALUES (3, 'held')"));
    let subject = format!("waiting for the table {table} in the sink `postgres`");
    acme.wait(&run, |run| {
        run["waiting"].as_str().is_some_and(|waiting| waiting.starts_with(&subject))
    });
    assert!(heard("p", "run.lagging").contains("behind its source"));
    // The slot is measured although its job commits nothing.
    acme.wait(&slot, |run| run["waiting"].is_string());
    source.sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 20000000))");
    acme.wait(&slot, |run| run["activity"]["retained_bytes"].as_u64() > Some(20_000_000));
    let metrics = acme.metrics();
    for file in ["alerts.yml", "dashboard.json"] {
        let queries = std::fs::read_to_string(repository().join("monitoring").join(file)).unwrap();
        let words = queries.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
        for name in words.filter(|word| word.starts_with("millrace_")) {
            assert!(metrics.contains(&format!("\n{name}{{")), "{name} is not in\n{metrics}");
        }
    }
    unlock();
    heard("p", "run.recovered");

    cluster.restart("-INT", |_| {
        acme.wait(&slot, |run| {
            run["activity"]["waiting"]["on"] == "source" && run["activity"]["restarts"] != 0
        });
    });
    acme.wait(&slot, |run| run["waiting"].is_null());
    acme.cli("runs start slot --action drop-slot").refuses(&["streaming already"]);
    acme.cli(&format!("runs cancel {slot}")).succeeds();
    acme.wait(&slot, is("canceled"));
    acme.cli("runs start slot --action drop-slot --wait").succeeds();
    assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
}
