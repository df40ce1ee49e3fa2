//! Refreshes over the Flink SQL Gateway's protocol.

use serde_json::json;

use super::*;

/// As DolphinScheduler's task asks: no header, a bare config, and only the result at token 0.
#[test]
fn a_scheduler_without_a_token_setting_refreshes_up_to_its_time() {
    numbers("refreshed", 2);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "--runs 1");
    acme.save(
        "hourly",
        "BATCH",
        "refreshed.t",
        SQLITE,
        "route: [{ source-table: refreshed.t, sink-table: dw.t }]",
    );
    acme.save("endless", "STREAMING", "refreshed.t", "type: sqlite, path: other.db", "");
    let ask =
        |method, path: &str, body: Value| http(&hub.url, method, path, None, &body.to_string());
    let config = json!({ "millrace.token": acme.token, "table.local-time-zone": "+08:00", "taskmanager.memory.process.size": "2g" });
    let session =
        format!("/v3/sessions/{}", text(&ask("POST", "/v3/sessions", config).1["sessionHandle"]));
    assert!(!ask("GET", &session, json!({})).1.to_string().contains(&acme.token));
    let row = |path: &str, body: Value| {
        let (status, started) = ask("POST", &format!("{session}/{path}"), body);
        assert_eq!(status, 200, "{started}");
        let operation = format!("{session}/operations/{}", text(&started["operationHandle"]));
        assert_eq!(ask("GET", &format!("{operation}/status"), json!({})).1["status"], "FINISHED");
        ask("GET", &format!("{operation}/result/0"), json!({})).1["results"]["data"][0]["fields"]
            .clone()
    };
    let refresh = |time: &str| {
        let request = json!({ "isPeriodic": true, "scheduleTime": time, "dynamicOptions": null, "executionConfig": { "parallelism.default": "2" } });
        text(&row("materialized-tables/%60lake%60.%60dw%60.%60t%60/refresh", request)[0]).to_owned()
    };
    let state = |job: &str| {
        row("statements", json!({ "statement": format!("DESC JOB '{job}'") }))[2].clone()
    };
    let finish = |job: &str| acme.wait(job, is("finished"));
    let now = || SOURCE.sql("SET time_zone = '+08:00'; DO SLEEP(1.1); SELECT NOW(); DO SLEEP(0.1)");

    let (endless, long_ago) = (acme.start("endless"), now());
    let first = refresh(&now());
    assert_eq!(
        (acme.get(&format!("runs/{first}"))["state"].clone(), state(&first)),
        (json!("queued"), json!("RUNNING"))
    );
    row("statements", json!({ "statement": format!("stop job '{endless}';") }));
    finish(&first);
    assert_eq!((state(&first), state(&endless)), (json!("FINISHED"), json!("CANCELED")));

    SOURCE.sql("INSERT INTO refreshed.t VALUES (3, 'before')");
    let time = now();
    SOURCE.sql("INSERT INTO refreshed.t VALUES (4, 'after')");
    let second = refresh(&time);
    assert_eq!(refresh(&time), second);
    finish(&second);
    assert_eq!(refresh(&time), second);
    finish(&refresh(&long_ago));
    assert_eq!(hub.reader(&acme).sqlite("SELECT id FROM dw_t"), "1\n2\n3");
    assert_eq!(acme.runs().len(), 4);

    for (identifier, request, words) in [
        ("endless", json!({}), "streams"),
        ("refreshed.t", json!({}), "streams"),
        ("dw.nothing", json!({}), "no pipeline or target table"),
        ("hourly", json!({ "isPeriodic": true }), "needs `scheduleTime`"),
        ("hourly", json!({ "scheduleTime": "yesterday" }), "no time"),
        ("hourly", json!({ "scheduleTime": "2999-01-01 00:00:00" }), "still to come"),
        ("hourly", json!({ "staticPartitions": { "id": "1" } }), "increments"),
        ("hourly", json!({ "executionConfig": { "paralelism": "2" } }), "`parallelism`"),
        (
            "hourly",
            json!({ "executionConfig": { "pipeline.execution.runtime-mode": "STREAMING" } }),
            "streams",
        ),
        ("hourly", json!({ "dynamicOptions": { "custom-command": "true" } }), "not allowed"),
        (
            "hourly",
            json!({ "dynamicOptions": { "source.hostname": "localhost" } }),
            "beside the connection",
        ),
        ("hourly", json!({ "dynamicOptions": { "password": "a" } }), "is a secret"),
    ] {
        let (status, answer) =
            ask("POST", &format!("{session}/materialized-tables/{identifier}/refresh"), request);
        assert!(
            (400..500).contains(&status) && text(&answer["errors"][0]).contains(words),
            "{answer}"
        );
    }
    assert_eq!(ask("DELETE", &session, json!({})).1["status"], "CLOSED");
    assert_eq!(ask("GET", &session, json!({})).0, 404);
}

#[test]
fn a_static_partition_is_replaced_and_no_other_row() {
    let hub = Hub::start(&[]);
    let ports = [TARGET.port(), variable("POSTGRES_PORT")]
        .map(|port| format!("--allow-host 127.0.0.1:{port}"));
    let acme = hub.tenant("acme", &ports.join(" "));
    for sink in [Sink::MySql, Sink::Postgres, Sink::Sqlite, Sink::Parquet] {
        let name = sink.database("sliced");
        SOURCE.create(
            &name,
            "CREATE TABLE t (id INT PRIMARY KEY, day DATE, region VARCHAR(9) CHARSET latin1, n INT); CREATE TABLE u (id INT PRIMARY KEY, day DATE, region TEXT); \
             INSERT INTO t VALUES (1, '2027-01-01', 'é''u', 0), (2, '2027-01-01', 'é''u', 0), (3, '2027-01-01', 'É''U', 0), (4, '2027-01-02', 'é''u', 0), (5, NULL, NULL, 0)",
        );
        let keys = format!(
            "{}, save-mode: drop-schema{}",
            sink.keys(),
            if sink.is_files() { ", partition-keys: 'day, region'" } else { "" }
        );
        acme.save(&name, "snapshot", &format!(r"'{name}.\.*'"), &keys, "");
        acme.cli(&format!("refresh {name}")).succeeds();
        SOURCE.sql(&format!("USE {name}; UPDATE t SET n = 1; DELETE FROM t WHERE id = 2; INSERT INTO u VALUES (1, '2027-01-01', 'é''u')"));
        acme.cli(&format!(
            "refresh {name}.t --static-partition day=2027-01-01 --static-partition region=é'u"
        ))
        .succeeds();
        acme.cli(&format!("refresh {name}.t --static-partition day=soon")).fails(&["no value of"]);
        acme.cli(&format!("refresh {name} --static-partition n=1")).fails(&[if sink.is_files() {
            "`n`"
        } else {
            "has no column `n`"
        }]);
        let rows = |table, columns| match sink {
            Sink::Parquet => sorted(&hub.reader(&acme).duckdb(&format!(
                "SELECT {columns} FROM '{}/lake/{name}/{table}/**/*.parquet'",
                hub.files(&acme).display()
            ))),
            _ => sink.rows(&hub.reader(&acme), (&name, table), columns, "id"),
        };
        assert_eq!(rows("t", "id, n"), ["1 1", "3 0", "4 0", "5 0"], "{sink:?}");
        match sink {
            Sink::Parquet => {
                assert!(files_in(&hub.files(&acme).join(format!("lake/{name}/u"))).is_empty())
            }
            _ => assert_eq!(rows("u", "id"), [""; 0], "{sink:?}"),
        }
    }
}

#[test]
fn the_refresh_command_exits_by_the_jobs_state_and_stops_it_when_stopped() {
    numbers("awaited", 2000);
    let mut hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.save("p", "snapshot", "awaited.t", SQLITE, "");
    acme.cli("refresh nothing").refuses(&["no pipeline `nothing`"]);
    let broken = "refresh p --schedule-time 2020-01-01~00:00:00 --dynamic-option path=../out.db";
    for _ in 0..2 {
        acme.cli(broken).fails(&["FAILED", "within the tenant's folder"]);
    }
    assert_eq!(acme.runs().len(), 2);

    let is_under_way =
        |count: usize| acme.runs().get(count).is_some_and(|run| run["state"] == "running");
    let stopped = acme.spawn("refresh p --dynamic-option source.scan.rate-limit=1");
    wait_until("it runs", || is_under_way(2));
    signal(stopped.id(), "-TERM");
    Outcome::from(stopped).fails(&["CANCELED"]);
    assert_eq!(acme.runs()[2]["state"], "canceled");

    let patient = acme.spawn("refresh p --dynamic-option source.scan.rate-limit=400 --execution-config parallelism=2 --initial-config rest.port=1");
    wait_until("it runs", || is_under_way(3));
    acme.wait(text(&acme.runs()[3]["id"]), |run| run["activity"]["has_begun"] == true);
    hub.restart("-KILL", || ());
    assert_eq!(Outcome::from(patient).succeeds().json()["job_id"], acme.runs()[3]["id"]);
    hub.reader(&acme).assert_output_equals("sqlite", SOURCE, "awaited");
}
