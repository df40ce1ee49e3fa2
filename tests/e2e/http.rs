//! The `http` sink, against receivers of the tests' own.

use std::collections::{BTreeMap, HashMap};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

fn job(receiver: &Receiver, tables: &str, path: &str, options: &str, rules: &str) -> Job {
    let pipeline =
        "pipeline: { parallelism: 2, execution.runtime-mode: BATCH, restart-attempts: 0 }";
    Job::following(
        &SOURCE.keys(),
        tables,
        &format!("type: http, url: 'http://{}{path}', {options}", receiver.address),
        &format!("{rules}\n{pipeline}"),
    )
}

/// Applies one table's messages as a receiver would that drops repeated ids. Fails at one that is out of order.
fn present_rows(messages: &[Value], table: &str, has_key: bool) -> Vec<String> {
    let (mut seen, mut rows) = (HashMap::new(), BTreeMap::<String, Vec<Value>>::new());
    for message in messages.iter().filter(|message| message["source"]["table"] == table) {
        let content = [&message["before"], &message["after"], &message["op"]];
        if let Some(earlier) = seen.insert(message["id"].as_str().unwrap(), content) {
            assert_eq!(earlier, content, "two changes have one id");
            continue;
        }
        let key = |row: &Value| if has_key { row["id"].to_string() } else { row.to_string() };
        match (message["op"].as_str().unwrap(), content[0], content[1]) {
            ("t", ..) => rows.clear(),
            (_, before, after) => {
                if !before.is_null()
                    && let Some(old) = rows.entry(key(before)).or_default().pop()
                {
                    assert_eq!(old, *before, "{message} is out of order");
                }
                if !after.is_null() {
                    let equal = rows.entry(key(after)).or_default();
                    equal.retain(|old| {
                        !has_key || (assert_eq!(old, after, "{message} is out of order"), false).1
                    });
                    equal.push(after.clone());
                }
            }
        }
    }
    sorted(
        &Vec::from_iter(rows.values().flatten().map(|row| format!("{} {}", row["id"], row["v"])))
            .join("\n"),
    )
}

#[test]
fn each_change_arrives_in_order_through_kills_failures_and_backfills() {
    SOURCE.create(
        "posted",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v INT); {} CREATE TABLE bag (id INT, v INT); {}",
            fill("t", 3000, "i, 0"),
            fill("bag", 300, "i % 3, 0")
        ),
    );
    let receiver = Receiver::start(|_, index| {
        std::thread::sleep(Duration::from_millis(10));
        (if index % 23 == 22 { 503 } else { 200 }, String::new())
    });
    let job = job(&receiver, r"posted.\.*", "/", "request.rows: 100, body.format: jsonl", "");
    job.edit("BATCH", "STREAMING");
    job.edit("tables:", "scan.incremental.snapshot.chunk.size: 500, tables:");
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for turn in (1..400).take_while(|_| !is_done.load(Relaxed)) {
                SOURCE.sql(&format!(
                    "USE posted; BEGIN; UPDATE t SET v = v + 1 WHERE id % 400 = 1; UPDATE t SET v = v - 1 WHERE id = 1; UPDATE t SET v = v + 1 WHERE id = 1; COMMIT; \
                     DELETE FROM t WHERE id = {turn} * 7; UPDATE t SET id = -id WHERE id = {turn} * 7 + 2; INSERT INTO bag VALUES (1, 1), (1, 1); DELETE FROM bag LIMIT 1; DO SLEEP(0.03)"
                ));
            }
        });
        for round in 0..rounds(5) as usize {
            let (mut stream, start) = (job.stream(), receiver.requests().len());
            stream.wait_until("it posts", || receiver.requests().len() > start + 4 + round % 5 * 9);
            if round == 3 {
                job.step("backfill job.yaml").succeeds();
            }
            stream.kill();
        }
        is_done.store(true, Relaxed);
    });
    job.edit("STREAMING", "BATCH");
    job.run().succeeds();
    let assert_equal = || {
        for (table, has_key) in [("t", true), ("bag", false)] {
            assert_eq!(
                present_rows(&receiver.messages(), table, has_key),
                sorted(&SOURCE.sql(&format!("SELECT id, v FROM posted.{table}"))),
                "{table}"
            );
        }
    };
    assert_equal();
    let count = receiver.requests().len();
    job.run().succeeds();
    assert_eq!(receiver.requests().len(), count, "the checkpoint is in the job's folder");
    SOURCE.sql("USE posted; TRUNCATE bag; INSERT INTO bag VALUES (5, 5); ALTER TABLE t ADD w INT; SET sql_log_bin = 0; DELETE FROM t WHERE id > 50");
    job.run_with(&["--restart"]).succeeds();
    assert_equal();
}

#[test]
fn requests_are_signed_and_wait_as_they_are_asked() {
    SOURCE.create(
        "posted_late",
        "CREATE TABLE t (id INT PRIMARY KEY, v TEXT); INSERT INTO t VALUES (1, 'é')",
    );
    let receiver = Receiver::start(|_, index| match index {
        0 => (429, "retry-after: 2\r\n".into()),
        1 => (std::thread::sleep(Duration::from_secs(3)), (500, String::new())).1,
        _ => (200, String::new()),
    });
    let options = "value.format: canal-json, request.timeout: 1s, headers.Authorization: 'Bearer ${TOKEN}', signature.secret-key: '${KEY}', batch-rows: 1, checkpoint-sink: copy";
    let job = job(&receiver, "posted_late.t", "/hook/${TOKEN}", options, "")
        .with_variable("TOKEN", "hunter2")
        .with_variable("KEY", "whsec_aHVudGVyMw==");
    job.edit("sink: {", &format!("sink:\n- {{ {}, name: copy }}\n- {{", TARGET.keys()));
    TARGET.drop("posted_late");
    let outcome = job.run().ends_with(0, &["answers 429", "does not answer in time"]);
    assert!(!(outcome.stdout + &outcome.stderr + &job.plan().stdout).contains("hunter"));
    let requests = receiver.requests();
    assert!(requests[1].at - requests[0].at >= Duration::from_secs(2));
    assert!(
        requests.len() == 3
            && requests
                .iter()
                .all(|request| request.headers["webhook-id"] == requests[0].headers["webhook-id"])
    );
    let Received { headers, body, target, .. } = &requests[2];
    let check = "import base64, hmac, sys; print('v1,' + base64.b64encode(hmac.digest(b'hunter3', sys.stdin.buffer.read(), 'sha256')).decode(), end='')";
    let signed = Outcome::of(
        Command::new("python3").args(["-c", check]),
        &format!("{}.{}.{body}", headers["webhook-id"], headers["webhook-timestamp"]),
    );
    assert_eq!(
        [&headers["webhook-signature"], &headers["authorization"], target],
        [&signed.stdout, "Bearer hunter2", "/hook/hunter2"]
    );

    assert!(!job.path(".millrace/checkpoints").exists());
    SOURCE.sql("UPDATE posted_late.t SET v = 'b'");
    job.run().succeeds();
    let changes = Vec::from_iter(
        receiver
            .messages()
            .into_iter()
            .map(|message| json!([message["type"], message["old"], message["data"]])),
    );
    assert_eq!(
        changes,
        [
            json!(["INSERT", null, [{ "id": 1, "v": "é" }]]),
            json!(["UPDATE", [{ "id": 1, "v": "é" }], [{ "id": 1, "v": "b" }]])
        ]
    );
    job.edit("checkpoint-sink: copy", "checkpoint-sink: http");
    job.plan().refuses(&["`checkpoint-sink` must be a sink that keeps progress"]);
}

#[test]
fn only_a_rows_own_refusal_makes_a_dead_letter() {
    SOURCE.create(
        "posted_bad",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v TEXT); {}",
            fill("t", 200, "i, IF(i % 70 = 0, 'bad', 'fine')")
        ),
    );
    let receiver = Receiver::start(|request, _| match &*request.target {
        "/locked" => (401, String::new()),
        "/moved" => (301, "location: /\r\n".into()),
        _ if request.body.len() > 9000 => (413, String::new()),
        _ if request.body.contains("bad\"}") || request.body.contains(r#""op":"d""#) => {
            (422, String::new())
        }
        _ => (200, String::new()),
    });
    let job = job(&receiver, "posted_bad.t", "/locked", "on-error: dead-letter", "");
    job.run().fails(&["answers 401", "check the sink's `headers`"]);
    job.edit("/locked", "/moved");
    job.run().fails(&["answers 301"]);
    job.edit("/moved', on-error: dead-letter", "/', on-error: fail");
    job.run().fails(&["(id = 70) which the receiver refuses with 422"]);
    assert!(receiver.messages().iter().all(|message| message["after"]["id"].as_u64() < Some(70)));
    job.edit("on-error: fail", "on-error: dead-letter");
    job.run().succeeds();
    SOURCE.sql("DELETE FROM posted_bad.t WHERE id = 5");
    job.run().succeeds();
    assert_eq!(
        Vec::from_iter(
            job.letters().iter().map(|letter| letter["values"]["id"].to_string().replace('"', ""))
        ),
        ["140", "5", "70"]
    );
    assert_eq!(present_rows(&receiver.messages(), "t", true).len(), 198);
}

#[test]
fn a_shaped_column_goes_to_an_address_in_which_values_stay_text() {
    SOURCE.create("posted_docs", r#"CREATE TABLE t (id VARCHAR(30) PRIMARY KEY, shelf TEXT, doc TEXT); INSERT INTO t VALUES ('../a b?c#é', 'x\r\nHost: y', '{\n"n": 1}')"#);
    let receiver = Receiver::start(|request, _| {
        (if request.method == "DELETE" { 404 } else { 200 }, String::new())
    });
    let options = "value.column: doc, body.format: single, method: put, headers.X-Shelf: '{column.shelf}', on-error: dead-letter";
    let job = job(&receiver, "posted_docs.t", "/{table}/{column.id}", options, "");
    job.plan().refuses(&["a deleted row would look like a written one", "deletes: delete"]);
    job.edit("method: put", "method: put, deletes: delete");
    job.run().succeeds();
    SOURCE.sql("USE posted_docs; UPDATE t SET doc = '[2]'; UPDATE t SET id = 'b', shelf = 's'; INSERT INTO t VALUES ('..', '', '1'), ('c', NULL, '1'), ('d', '', '{'); TRUNCATE t");
    job.run().fails(&["the receiver must forget its rows of posted_docs.t", "`truncate.url`"]);
    let sent = |request: Received| {
        format!(
            "{} {} {} {}",
            request.method, request.target, request.headers["x-shelf"], request.body
        )
    };
    let odd = "/t/..%2Fa%20b%3Fc%23%C3%A9 x%0D%0AHost:%20y";
    let expected = [
        format!(r#"PUT {odd} {{ "n": 1}}"#),
        format!("PUT {odd} [2]"),
        format!("DELETE {odd} [2]"),
        "PUT /t/b s [2]".into(),
    ];
    assert_eq!(Vec::from_iter(receiver.requests().into_iter().map(sent)), expected);
    assert_eq!(job.letters().len(), 3);
    job.edit(
        "method: put",
        &format!("method: put, truncate.url: 'http://{}/{{table}}/clear'", receiver.address),
    );
    job.run().succeeds();
    assert_eq!(
        (&*receiver.requests()[4].target, &receiver.messages().pop().unwrap()["op"]),
        ("/t/clear", &json!("t"))
    );
    job.edit("/{table}/{column.id}", "{column.id}/");
    job.plan().refuses(&["`url` must be an `http` or `https` address"]);
}

#[test]
fn a_redirect_gets_no_secret_and_keeps_to_a_tenants_hosts() {
    SOURCE.create("posted_away", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let elsewhere = Receiver::accepting();
    let location = format!("location: http://{}/there\r\n", elsewhere.address);
    let receiver = Receiver::start(move |_, _| (307, location.clone()));
    let keys = format!("type: http, url: 'http://{}/'", receiver.address);
    Job::new(
        "posted_away.t",
        &format!("{keys}, headers.X-Key: secret, signature.secret-key: secret"),
        "",
    )
    .run()
    .succeeds();
    let [forwarded] = &elsewhere.requests()[..] else { panic!() };
    assert!(
        forwarded.body == receiver.requests()[0].body
            && !forwarded.headers.contains_key("x-key")
            && !forwarded.headers.contains_key("webhook-signature")
    );

    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", &format!("--allow-host {}", receiver.address));
    acme.save("p", "BATCH", "posted_away.t", &keys, "");
    let ended = acme.wait(&acme.start("p"), |run| run["state"] == "failed");
    assert!(
        ended.to_string().contains(&format!("{} is not among the hosts", elsewhere.address)),
        "{ended}"
    );
    assert_eq!([receiver.requests().len(), elsewhere.requests().len()], [2, 1]);
}
