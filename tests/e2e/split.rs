//! `split`, `task` and `commit`.

use std::time::Duration;

use crate::harness::*;

fn task(job: &Job, index: usize) -> Stream {
    job.stream_with(&["task", "--json", "--index", &index.to_string()])
}

/// Under live writes, each task is killed once and then run twice at the same time.
pub fn tasks_run_twice_duplicate_nothing(sink: Sink) {
    let (mut ordeal, job) = Ordeal::new("split", &[sink]);
    (ordeal.may_repeat, ordeal.has_ddl) = (true, matches!(sink, Sink::MySql | Sink::Jsonl));
    job.edit("scan.startup.mode", "scan.incremental.snapshot.chunk.size: 3000, scan.startup.mode");
    ordeal.during(|_| {
        let split = job.step("split job.yaml --json --tasks 3").succeeds().json();
        let has_plain = |share: &&serde_json::Value| share.to_string().contains(".plain");
        assert_eq!(
            split["shares"].as_array().unwrap().iter().filter(has_plain).count(),
            3,
            "{split}"
        );
        for index in 0..3 {
            let first = task(&job, index);
            std::thread::sleep(Duration::from_millis(150 + 200 * index as u64));
            first.kill();
            for twin in [task(&job, index), task(&job, index)] {
                twin.end().succeeds();
            }
        }
    });
    job.step("commit").succeeds();
    assert_eq!(task(&job, 1).end().succeeds().json()["rows_read"], 0);
    ordeal.check(&job, || drop(job.run().succeeds()));
}

fn shop(database: &str) {
    SOURCE.create(
        database,
        &format!(
            "CREATE TABLE dense (id INT PRIMARY KEY, email VARCHAR(40)); {}
         CREATE TABLE skewed (a VARCHAR(20), b INT, PRIMARY KEY (a, b DESC)); {}
         CREATE TABLE bag (v INT); INSERT INTO bag VALUES (1), (1); ANALYZE TABLE dense, skewed",
            fill("dense", 9000, "i, CONCAT('p', i, '@example.com')"),
            fill("skewed", 9000, "IF(i % 9, 'é', CONCAT('K', i)), i")
        ),
    );
}

#[test]
fn files_appear_with_the_commit_and_the_plan_holds_no_secret() {
    shop("held");
    SOURCE.sql("DROP USER IF EXISTS held; CREATE USER held IDENTIFIED BY 'pa55-of-held'; GRANT ALL ON *.* TO held");
    let masking = "transform: [{ source-table: held.dense, component: own.wasm, config: { columns: [email], key: '${KEY}' } }]";
    let source = format!("{}, password: pa55-of-held", SOURCE.keys_for("held"));
    let job = Job::between(&source, r"held.\.*", &Sink::Parquet.keys(), masking)
        .with_variable("PASSWORD", "pa55-of-held")
        .with_variable("KEY", "key-of-held");
    std::fs::copy(guest("mask"), job.path("own.wasm")).unwrap();
    job.edit("scan.startup.mode", "scan.snapshot.lock-timeout: 2min, scan.startup.mode");
    let refusal =
        job.step("split job.yaml").refuses(&["`password` spells out a secret", "${NAME}"]);
    assert!(!refusal.stderr.contains("pa55"));
    job.edit("pa55-of-held", "'${PASSWORD}'");
    job.step("task --index 0").refuses(&["there is no plan", "millrace split"]);
    let early = job.stream_with(&["task", "--index", "0", "--wait", "2min"]);
    let split = job.step("split job.yaml --tasks 4 --json").succeeds().json();
    assert_eq!(
        job.step("split job.yaml --tasks 4 --json").succeeds().json()["shares"],
        split["shares"]
    );
    job.step("split job.yaml --tasks 5").refuses(&["waits for its tasks"]);
    let stored = Vec::from_iter(
        files_in(&job.path(".millrace")).iter().flat_map(|path| std::fs::read(path).unwrap()),
    );
    assert!(!String::from_utf8_lossy(&stored).contains("-of-held"));

    std::fs::rename(job.path("own.wasm"), job.path("away.wasm")).unwrap();
    early.end().succeeds();
    job.step("task --index 4").refuses(&["from 0 to 3"]);
    let job = job.with_variable("KEY", "another");
    job.step("task --index 1").refuses(&["own.wasm or its config is not what it was"]);
    let job = job.with_variable("KEY", "key-of-held");
    let read = [1, 2]
        .map(|index| task(&job, index).end().succeeds().json()["rows_read"].as_u64().unwrap());
    assert!(read.iter().all(|rows| (3000..6500).contains(rows)), "{read:?}");
    job.step("commit").refuses(&["1 of 4 tasks are not done: 3"]);
    task(&job, 3).end().succeeds();
    let count = "SELECT COUNT(*) FROM read_parquet('**/*.parquet', union_by_name = true)";
    assert_eq!(job.duckdb(count), "0");
    job.step("commit").succeeds();
    job.step("commit").succeeds();
    assert_eq!(job.duckdb(count), "18002");
    std::fs::rename(job.path("away.wasm"), job.path("own.wasm")).unwrap();
    job.verify(&[]).found(0);
}

#[test]
fn a_snapshot_is_of_one_moment_or_refused() {
    shop("moments");
    TARGET.drop("moments");
    let with_lock = |job: Job| {
        job.edit("scan.startup.mode", "scan.snapshot.lock-timeout: 2min, scan.startup.mode");
        job.edit("pipeline: {", &format!("pipeline: {{ name: {},", job.name()));
        job
    };
    let options = "save-mode: drop-schema, atomic: true";
    let jobs =
        [Sink::MySql, Sink::Csv].map(|sink| with_lock(sink.snapshot(r"moments.\.*", options, "")));
    for job in &jobs {
        job.step("split job.yaml --tasks 2").succeeds();
        task(job, 0).end().succeeds();
    }
    SOURCE.sql("USE moments; UPDATE dense SET id = 9001 - id + 20000 WHERE id % 50 = 0; INSERT INTO bag VALUES (2); ALTER TABLE skewed ADD c INT DEFAULT 3");
    jobs.iter().for_each(|job| drop(task(job, 1).end().succeeds()));
    jobs[0].step("commit").succeeds();
    TARGET.assert_equals(SOURCE, "moments");

    let files = &jobs[1];
    files.step("commit").refuses(&["moments."]);
    files.step("split job.yaml --tasks 2 --restart").succeeds();
    task(files, 0).end().succeeds();
    SOURCE.sql("UPDATE moments.dense SET email = NULL WHERE id = 1");
    task(files, 1).end().succeeds();
    files.step("commit").refuses(&["moments.dense has changed while the tasks ran", "`--force`"]);
    files.step("commit --force").succeeds();
    assert_eq!(files.verify(&[]).json()["missing"], 0);
    assert!(
        !files_in(&files.path("lake")).iter().any(|path| path.to_string_lossy().contains("held"))
    );
}

#[test]
fn a_plan_in_s3_brings_the_rejected_rows_to_the_commit() {
    SOURCE.create("lettered", "SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, day DATE); INSERT INTO t VALUES (1, '2020-01-01'), (2, '0000-00-00')");
    let job = Sink::S3.following("lettered.t", "on-error: dead-letter", "");
    let (plan, endpoint) = (
        format!("s3://lake/{}-plan", job.name()),
        format!("http://127.0.0.1:{}", variable("S3_PORT")),
    );
    let job = job
        .with_variable("MILLRACE_PLAN", &plan)
        .with_variable("AWS_ENDPOINT", &endpoint)
        .with_variable("AWS_ALLOW_HTTP", "true")
        .with_variable("AWS_ACCESS_KEY_ID", "millrace")
        .with_variable("AWS_SECRET_ACCESS_KEY", "millrace-secret");
    job.step("split job.yaml --tasks 1").succeeds();
    job.run().refuses(&["waits for its tasks", "millrace commit"]);
    assert_eq!(task(&job, 0).end().succeeds().json()["rows_rejected"], 1);
    job.step("commit").succeeds();
    let letters =
        std::fs::read_to_string(job.path(&format!(".millrace/{}.rejected.jsonl", job.name())))
            .unwrap();
    assert!(letters.lines().count() == 1 && letters.contains("0000-00-00"), "{letters}");
    assert_eq!(Sink::S3.rows(&job, ("lettered", "t"), "id", "id"), ["1"]);
}
