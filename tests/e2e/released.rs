//! Opens what a released binary has stored, and goes on from it.
//!
//! `tests/released/capture.py` has made the archive, and says what state each job is in.

use std::fs;
use std::process::Command;

use crate::harness::*;

const RELEASE: &str = "7129166";

/// Unpacks the archive, gives the source its binlog, and fills the other servers.
fn restore() -> Job {
    let job = Job::from_file("")
        .with_variable("JOB", "released")
        .with_variable("REGION", "eu")
        .with_variable("LABEL", "word");
    let archive = repository().join(format!("tests/released/{RELEASE}.tar.gz"));
    Outcome::of(Command::new("tar").arg("-xzf").arg(archive).current_dir(job.path("")), "")
        .succeeds();
    RESTORED.sql("RESET BINARY LOGS AND GTIDS");
    RESTORED.crash_and(|data| {
        for file in files_in(&job.path("binlog")) {
            fs::copy(&file, data.join(file.file_name().unwrap())).unwrap();
        }
    });
    let mut python = Command::new(repository().join(".tools/python/bin/python"));
    python.arg(repository().join("tests/released/servers.py")).arg(job.path(""));
    Outcome::of(&mut python, "").succeeds();
    job
}

/// The paths that the release has stored begin with this file's.
fn command(job: &Job, verb: &str, name: &str) -> Outcome {
    job.step(&format!("{verb} --json /proc/self/cwd/{name}.yaml"))
}

/// A job that reads the archive's files, which are not in `lake`.
fn file_reader(job: &Job) -> Job {
    let reader = Job::from_file("");
    std::os::unix::fs::symlink(job.path("files"), reader.path("lake")).unwrap();
    reader
}

#[test]
fn checkpoints_files_and_the_servers_store_open_and_go_on() {
    let _turn = Server::reserve();
    let job = restore();
    checkpoints_go_on_in_every_sink(&job);
    what_was_wrong_is_refused(&job);
    let job = rules_and_dead_letters_go_on(job);
    the_server_goes_on(job);
}

fn checkpoints_go_on_in_every_sink(job: &Job) {
    for table in ["streaming.t", "copying.t", "altering.t", "workers.a", "workers.d", "split.a"] {
        RESTORED.sql(&format!(
            "INSERT INTO released_{table} (id, name) VALUES (900, 'später'); \
             DELETE FROM released_{table} WHERE id = 3"
        ));
    }
    // Nothing is copied again.
    assert_eq!(command(job, "run", "streaming").succeeds().json()["rows_read"], 2);
    command(job, "run", "copying").succeeds();
    command(job, "run", "altering").succeeds();
    let read = ["0/3", "1/3", "2/3"].map(|worker| {
        // A local folder's lock needs the old workers gone, which they are.
        let report = command(job, &format!("run --worker {worker}"), "workers").succeeds().json();
        report["rows_read"].as_u64().unwrap()
    });
    assert_eq!(read.iter().sum::<u64>(), 4);
    assert_eq!(job.step("task --json --index 0").succeeds().json()["rows_read"], 0);
    assert_eq!(job.step("task --json --index 1").succeeds().json()["rows_read"], 3);
    job.step("commit").succeeds();

    let databases = ["streaming", "copying", "altering", "split", "workers"]
        .map(|state| format!("released_{state}"));
    Sink::Sqlite.assert_equals(job, RESTORED, &databases[..4]);
    for sink in [Sink::MySql, Sink::Postgres, Sink::S3, Sink::Kafka, Sink::Iceberg] {
        sink.assert_equals(job, RESTORED, &databases);
    }
    for sink in [Sink::Doris, Sink::StarRocks, Sink::Parquet, Sink::Csv, Sink::Jsonl] {
        sink.assert_equals(&file_reader(job), RESTORED, &databases);
    }
}

fn what_was_wrong_is_refused(job: &Job) {
    command(job, "run", "leaky")
        .refuses(&["`low` of released_leaky.t is computed from the hidden column"]);
    command(job, "run", "joined").refuses(&["`transform.text-operators: flink-cdc`", "backfilled"]);
    let text = fs::read_to_string(job.path("joined.yaml")).unwrap();
    job.write(
        "joined.yaml",
        text.replace("pipeline: {", "pipeline: { transform.text-operators: flink-cdc,"),
    );
    RESTORED.sql("INSERT INTO released_joined.t VALUES (2, NULL)");
    command(job, "run", "joined").succeeds();
    assert_eq!(job.sqlite("SELECT shout FROM released_joined_t"), "null!\nnull!");
}

fn rules_and_dead_letters_go_on(job: Job) -> Job {
    RESTORED.sql(
        "USE released_rules; UPDATE t SET day = '2024-03-03' WHERE id = 3; \
         INSERT INTO t VALUES (4, 'eu', NULL), (5, 'us', NULL)",
    );
    let report = command(&job, "run", "rules").succeeds().json();
    assert_eq!(report["warnings"], serde_json::json!([]));
    command(&job, "retry", "rules").succeeds();
    let letters = fs::read_to_string(job.path(".millrace/released_rules.rejected.jsonl"));
    assert_eq!(letters.unwrap_or_default(), "");
    let rows = Sink::Parquet.rows(&file_reader(&job), ("released_rules", "t"), "id, word", "id");
    assert_eq!(rows, ["1 one", "3 NULL", "4 four"]);
    let job = job.with_variable("REGION", "us");
    command(&job, "run", "rules").ends_with(0, &["the variables in the expressions"]);
    let rows = Sink::Parquet.rows(&file_reader(&job), ("released_rules", "t"), "id", "id");
    assert_eq!(rows, ["2", "5"]);
    job
}

fn the_server_goes_on(home: Job) {
    let admin = fs::read_to_string(home.path("admin-token")).unwrap();
    let hub = Hub::reopen(home, admin);
    let (tenant, reader) = (hub.member("acme", "write"), hub.member("acme", "read"));
    crate::serving::secrets::assert_none_is_shown_or_stored(&hub, &reader);
    assert!(tenant.get("pipelines/inline").to_string().contains("s3cret-of-a-client"));
    assert!(tenant.get("runs").to_string().contains("s3cret-of-a-row"));
    assert_eq!(tenant.get("schedules")[0]["timing"]["cron"], "30 2 29 2 *");
    tenant
        .cli(&format!("connection save ports --type variables PORT={}", RESTORED.port()))
        .succeeds();
    RESTORED.sql(
        "CREATE USER released IDENTIFIED BY 's3cret-of-mysql'; GRANT ALL ON *.* TO released; \
         INSERT INTO released_served.t VALUES (4)",
    );
    let overview = tenant.get("overview");
    let failed =
        overview.as_array().unwrap().iter().filter(|status| status["run"]["state"] == "failed");
    assert!(failed.count() > 0 && overview[0]["version"] == 1, "{overview}");
    for run in tenant.runs() {
        assert!(
            tenant.get(&format!("runs/{}", run["id"].as_str().unwrap()))["activity"].is_object()
        );
    }
    assert_eq!(tenant.get("pipelines/words/versions")[0], tenant.get("pipelines/words"));
    tenant.cli("runs start words --wait").succeeds();
    assert_eq!(hub.reader(&tenant).sqlite("SELECT * FROM released_served_t"), "1\tone\n4\tfour");
}
