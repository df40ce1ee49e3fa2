//! From an upload to the rows, and through the server's end.

use std::io::{BufRead, BufReader};

use serde_json::json;

use super::*;

fn holds(bytes: &[u8], secret: &str) -> bool {
    bytes.windows(secret.len()).any(|window| window == secret.as_bytes())
}

#[test]
fn a_tenant_uploads_plans_runs_and_verifies_and_no_secret_is_kept_or_shown() {
    numbers("served", 50);
    SOURCE.user(
        "served",
        &["SELECT ON served.*", "RELOAD, REPLICATION CLIENT, REPLICATION SLAVE ON *.*"],
    );
    SOURCE.sql("ALTER USER served IDENTIFIED BY 'hunter${2}'");
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.cli(&format!("connection save shop --type mysql hostname=127.0.0.1 port={} username=served password=hunter${{2}}", SOURCE.port())).succeeds();
    acme.cli("connection save keys --type variables KEY=opensesame").succeeds();
    acme.cli("connection save x --type mysql hostnme=db").refuses(&["`hostname`"]);
    acme.write("junk.wasm", "junk");
    acme.cli("component upload junk.wasm").refuses(&["junk is not a WebAssembly file"]);

    let reference = acme.upload("mask");
    let digest =
        std::process::Command::new("sha256sum").arg(guest("mask")).output().unwrap().stdout;
    assert_eq!(reference, format!("mask@{:.12}", String::from_utf8(digest).unwrap()));
    let rule = |name: &str| {
        format!(
            "transform: [{{ source-table: served.t, component: {name}, config: {{ columns: [email], key: '${{KEY}}' }} }}]"
        )
    };
    acme.save("people", "BATCH", "served.t", SQLITE, &rule(&reference));
    // A later version of the name leaves the pipeline alone.
    acme.cli(&format!("component upload {} --name mask", guest("passthrough"))).succeeds();
    acme.cli("component delete mask").refuses(&["`people` uses"]);
    assert_eq!(
        acme.cli("pipeline plan people").succeeds().json()["tables"][0]["table"],
        "served.t"
    );
    let preview = acme.cli("pipeline preview people --rows 1").succeeds().json();
    assert!(!hub.files(&acme).join("out.db").exists());

    assert_eq!(
        acme.cli("runs start people --wait").succeeds().json()["result"]["rows_written"],
        50
    );
    let local =
        Job::new("served.t", SQLITE, &rule(&guest("mask"))).with_variable("KEY", "opensesame");
    local.run().succeeds();
    let query = "SELECT id, email FROM served_t";
    assert_eq!(hub.reader(&acme).sqlite(query), local.sqlite(query));
    assert_eq!(
        preview["tables"][0]["rows"],
        json!([["1", local.sqlite("SELECT email FROM served_t WHERE id = 1")]])
    );
    acme.cli("runs start people --action verify --wait").succeeds();
    SOURCE.sql("SET sql_log_bin = 0; DELETE FROM served.t WHERE id = 7");
    assert_eq!(
        acme.cli("runs start people --action verify --wait").ends_with(3, &[]).json()["result"]["extra"],
        1
    );

    let audit = hub.cli("audit --tenant acme").succeeds().json();
    let actions =
        Vec::from_iter(audit.as_array().unwrap().iter().rev().map(|entry| text(&entry["action"])));
    let expected = "token.create connection.save connection.save connection.save component.upload pipeline.save component.upload run.start run.start run.start";
    assert_eq!(actions.join(" "), expected);
    let shown = acme.get("connections");
    assert_eq!(
        (&shown[0]["secrets"], &shown[1]["secrets"]),
        (&json!(["KEY"]), &json!(["password"]))
    );
    let kept = files_in(&hub.home.path("")).into_iter().map(|file| std::fs::read(file).unwrap());
    for bytes in kept.chain([shown.to_string().into()]) {
        assert!(
            !["hunter", "opensesame", &acme.token, &hub.admin]
                .iter()
                .any(|secret| holds(&bytes, secret))
        );
    }
    for line in std::fs::read_to_string(hub.home.path("log")).unwrap().lines() {
        assert!(serde_json::from_str::<Value>(line).unwrap()["level"].is_string());
    }
}

#[test]
fn rejected_rows_belong_to_their_run_and_components_read_uploaded_files() {
    numbers("turned_away", 3);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.upload("lookup");
    acme.write("words.csv", "id,word\n2,two\n");
    acme.cli("file upload words.csv").succeeds();
    let rule = "transform: [{ source-table: turned_away.t, steps: [\
        { component: lookup, files: { table: uploads/words.csv }, config: { column: id, add: [{ name: word, type: TEXT }] } }, \
        { projection: 'id, word, 6 / (id - 1) AS ratio' }] }]";
    acme.save("p", "snapshot", "turned_away.t", &format!("{SQLITE}, on-error: dead-letter"), rule);
    for _ in 0..2 {
        let run = acme.cli("runs start p --wait").succeeds().json();
        let rejected = acme.cli(&format!("runs rejected {}", text(&run["id"]))).succeeds().json();
        assert_eq!(
            Vec::from_iter(rejected.as_array().unwrap().iter().map(|row| &row["values"])),
            [&json!({ "id": "1", "email": "u1" })]
        );
        let log = acme.cli(&format!("runs logs {}", text(&run["id"]))).succeeds().stdout;
        assert!(log.contains("are rejected") && !log.contains(&hub.home.name()), "{log}");
    }
    assert_eq!(hub.reader(&acme).sqlite("SELECT id, word FROM turned_away_t"), "2\ttwo\n3\tNULL");
}

fn runs_outlast_the_server(database: &str, flags: &[&str]) {
    numbers(database, 3000);
    let mut hub = Hub::start(flags);
    let acme = hub.tenant("acme", "--runs 2");
    acme.save("stream", "STREAMING", &format!("{database}.t"), SQLITE, "");
    acme.save(
        "copy",
        "snapshot",
        &format!("{database}.t, scan.rate-limit: 600"),
        "type: parquet, path: lake",
        "",
    );
    acme.save("waiting", "snapshot", &format!("{database}.t"), "type: csv, path: other", "");
    let stream = acme.cli("runs start stream --restart").succeeds().json();
    let stream = text(&stream["id"]);
    acme.wait(stream, follows_the_log);
    acme.cli("runs start stream").refuses(&["streaming already"]);
    let (copy, waiting) = (acme.start("copy"), acme.start("waiting"));
    acme.wait(&copy, |run| run["activity"]["has_begun"] == true);
    assert_eq!(acme.get(&format!("runs/{waiting}"))["state"], "queued");

    let (_, sign_in) = http(&hub.url, "POST", "/v1/sign-in", Some(&acme.token), "");
    acme.wait(stream, |run| run["rows_read"] == 3000);
    acme.cli(&format!("runs pause {stream}")).succeeds();
    acme.cli(&format!("runs resume {stream}")).succeeds();
    acme.wait(stream, |run| run["attempts"] == 2 && follows_the_log(run));
    for (attempt, signal) in [(3, "-KILL"), (4, "-TERM")] {
        hub.restart(signal, || {
            drop(
                SOURCE.sql(&format!(
                    "UPDATE {database}.t SET email = '{signal}' WHERE id = {attempt}"
                )),
            )
        });
        // It reads the one change, and counts on from where it was.
        acme.wait(stream, |run| {
            run["attempts"].as_u64() >= Some(attempt)
                && run["rows_read"] == 2998 + attempt
                && follows_the_log(run)
        });
        acme.wait(&copy, is("finished"));
        acme.wait(&waiting, is("finished"));
        if attempt == 3 {
            hub.reader(&acme).assert_output_equals("parquet", SOURCE, database);
        }
    }
    let (status, metrics) = http(&hub.url, "GET", "/metrics", Some(text(&sign_in["secret"])), "");
    let line = format!(
        "millrace_rows_read_total{{pipeline=\"stream\",table=\"{database}.t\",tenant=\"acme\"}} 3002\n"
    );
    assert!(status == 200 && text(&metrics).contains(&line), "{metrics}");
    acme.cli(&format!("runs cancel {stream}")).succeeds();
    acme.wait(stream, is("canceled"));
    hub.reader(&acme).assert_output_equals("sqlite", SOURCE, database);
    hub.restart("-KILL", || ());
    assert_eq!(
        Vec::from_iter(acme.runs().iter().map(|run| text(&run["state"]).to_owned())),
        ["canceled", "finished", "finished"]
    );
}

#[test]
fn runs_outlast_the_server_with_sqlite() {
    runs_outlast_the_server("outlasting_a", &[]);
}

#[test]
fn runs_outlast_the_server_with_postgres() {
    psql("DROP DATABASE IF EXISTS server_store WITH (FORCE)");
    psql("CREATE DATABASE server_store");
    runs_outlast_the_server(
        "outlasting_b",
        &[
            "--store",
            &format!("postgres://postgres@127.0.0.1:{}/server_store", variable("POSTGRES_PORT")),
        ],
    );
}

#[test]
fn a_second_server_a_wrong_key_and_a_newer_store_are_refused() {
    let mut hub = Hub::start(&[]);
    let serve = |home: &Job| {
        Outcome::from(home.start_with(&["serve", "--data=data", "--bind=127.0.0.1:0"]))
    };
    serve(&hub.home).refuses(&["another server is using"]);
    assert_eq!(http(&hub.url, "GET", "/readyz", None, "").0, 200);
    hub.process.kill().and_then(|()| hub.process.wait()).unwrap();
    hub.home.write("data/secret.key", "A".repeat(43) + "=");
    serve(&hub.home).refuses(&["not the one that this store was made with"]);
    std::fs::remove_file(hub.home.path("data/secret.key")).unwrap();
    serve(&hub.home).refuses(&["cannot read the key"]);
    let newer = "import sqlite3; sqlite3.connect('data/server.db').executescript('INSERT INTO millrace_formats VALUES (99)')";
    assert!(
        std::process::Command::new("python3")
            .args(["-c", newer])
            .current_dir(hub.home.path(""))
            .status()
            .unwrap()
            .success()
    );
    serve(&hub.home).refuses(&["format 99", "upgrade"]);
}

#[test]
fn https_serves_a_tenant_from_the_postgres_store() {
    numbers("secured", 20);
    psql("DROP DATABASE IF EXISTS secured_store WITH (FORCE)");
    psql("CREATE DATABASE secured_store");
    let folder = Job::from_file("");
    let files = crate::tls::certificates(&folder.path("tls"));
    let mut hub = Hub::start(&[
        &format!("--tls-cert={files}/local.pem"),
        &format!("--tls-key={files}/local.key"),
        &format!(
            "--store=postgres://postgres@127.0.0.1:{}/secured_store",
            variable("POSTGRES_PORT")
        ),
    ]);
    hub.cli(&format!("tenant list --ca {files}/other.pem")).refuses(&["certificate"]);
    hub.trust(&format!("{files}/ca.pem"));
    let acme = hub.tenant("acme", "");
    for sink in ["type: values", SQLITE] {
        acme.save("p", "BATCH", "secured.t", sink, "");
    }
    hub.restart("-KILL", || ());
    assert_eq!(acme.cli("runs start p --wait").succeeds().json()["version"], 2);
    hub.reader(&acme).assert_output_equals("sqlite", SOURCE, "secured");
    let versions = acme.cli("pipeline versions p").succeeds().json();
    assert!(
        text(&versions[1]["text"]).contains("type: values")
            && !hub.home.path("data/server.db").exists()
    );
}

#[test]
fn a_job_by_itself_serves_its_metrics() {
    numbers("measured", 5);
    let rules =
        rule("transform", "measured.t", "passthrough", "") + "\npipeline: { parallelism: 1 }";
    let job = Job::following(&SOURCE.keys(), "measured.t", SQLITE, &rules);
    let mut child = job.start(&["run", "--metrics-addr=127.0.0.1:0", "--log-format=json"]);
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let first: Value = serde_json::from_str(&log.next().unwrap().unwrap()).unwrap();
    let url = text(&first["message"]).rsplit(' ').next().unwrap().trim_end_matches("/metrics");
    wait_until("the rows and the lag show", || {
        let metrics = http(url, "GET", "/metrics", None, "").1;
        text(&metrics).contains("sink=\"sqlite\",table=\"measured.t\"} 5\n")
            && text(&metrics).contains("millrace_lag_seconds{")
    });
    let metrics = http(url, "GET", "/metrics", None, "").1;
    let [rows, seconds, memory] =
        ["rows_total", "seconds_total", "peak_memory_bytes"].map(|name| {
            let name = format!("millrace_component_{name}{{");
            let line = text(&metrics).lines().find(|line| line.starts_with(&name)).unwrap();
            assert!(line.contains("passthrough.wasm\",line=\"3\""), "{line}");
            line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
        });
    assert!(rows == 5.0 && seconds > 0.0 && memory >= 65_536.0, "{metrics}");
    assert_eq!(http(url, "GET", "/readyz", None, "").0, 200);
    signal(child.id(), "-TERM");
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_backfill_is_asked_of_the_streaming_run() {
    numbers("served_again", 3);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.save("p", "STREAMING", "served_again.t", SQLITE, "");
    let (streaming, reader) = (acme.start("p"), hub.reader(&acme));
    acme.wait(&streaming, follows_the_log);
    SOURCE.sql("SET sql_log_bin = 0; DELETE FROM served_again.t WHERE id = 2");
    acme.cli("runs start p --action backfill --table served_again.t --wait").succeeds();
    assert_eq!(reader.sqlite("SELECT id FROM served_again_t"), "1\n3");
    assert_eq!(acme.get(&format!("runs/{streaming}"))["state"], "running");
}
