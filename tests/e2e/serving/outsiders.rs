//! Clients that are not ours: a browser, Schemathesis, and Flink's own.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use super::*;
use crate::harness::TARGET;

#[track_caller]
fn passes(command: &mut Command, hub: &Hub, token: &str) -> String {
    let outcome = Outcome::from(
        command
            .env("MILLRACE_SERVER", &hub.url)
            .env("MILLRACE_TOKEN", token)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    assert_eq!(outcome.status, Some(0), "{}{}", outcome.stdout, outcome.stderr);
    outcome.stdout
}

#[test]
#[ignore = "needs Chromium: ./dev browser"]
fn browser_sets_up_an_empty_server_and_runs_it() {
    let orders =
        fill("orders", 6000, "i, CONCAT('<b>user', i, '@example.com'), i / 4, 'EUR', '2027-01-31'");
    TARGET.drop("web");
    SOURCE.create("web", &format!("CREATE TABLE orders (id INT PRIMARY KEY, email TEXT, amount DECIMAL(9, 2), currency CHAR(3), day DATE); {orders} \
             CREATE TABLE `<img src=x onerror=alert(1)>` (id INT PRIMARY KEY, `<i>note</i>` TEXT, parts INT); {}",
 fill("`<img src=x onerror=alert(1)>`", 31, "i, IF(i = 31, '<u>fine</u>', '<script>alert(2)</script>'), i = 31")));
    SOURCE.user("browser", &["ALL ON *.*"]);
    SOURCE.sql("ALTER USER browser IDENTIFIED BY 'hunter2'");
    let mut hub = Hub::start(&[]);
    let mut node = Command::new("node")
        .arg("tests/browser/main.js")
        .current_dir(repository())
        .env("MILLRACE_SERVER", &hub.url)
        .env("MILLRACE_TOKEN", &hub.admin)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // Each line that it prints asks for a restart of the server.
    for _ in BufReader::new(node.stdout.take().unwrap()).lines() {
        hub.restart("-KILL", || ());
        writeln!(node.stdin.as_mut().unwrap()).unwrap();
    }
    assert!(node.wait().unwrap().success());
}

#[test]
fn schemathesis_finds_no_server_error() {
    numbers("fuzzed", 1);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "--requests-per-second 100000");
    acme.save("known", "snapshot", "fuzzed.t", SQLITE, "");
    let run = acme.start("known");
    let token = hub.token("acme", "admin");
    let session = http(&hub.url, "POST", "/v3/sessions", Some(&token), "").1;
    let session = text(&session["sessionHandle"]);
    // With names that exist, requests get past the first check. Removals come last.
    let known = format!(
        "[parameters]\n'path.tenant' = 'acme'\n'path.name' = 'known'\n'path.identifier' = 'known'\n'path.id' = '{run}'\n'path.session_handle' = '{session}'"
    );
    for (config, token, filter) in
        [(&*known, &token, "--exclude-method=DELETE"), ("", &hub.admin, "--exclude-path=/none")]
    {
        hub.home.write("schemathesis.toml", config);
        let mut command = Command::new(repository().join(".tools/python/bin/schemathesis"));
        command.args([
            "run",
            &format!("{}/openapi.json", hub.url),
            filter,
            "--seed=1",
            "--max-examples=20",
            "--phases=examples,coverage,fuzzing",
        ]);
        command.args([
            "--checks=not_a_server_error,response_schema_conformance,content_type_conformance",
            "--suppress-health-check=all",
        ]);
        passes(
            command
                .arg(format!("--header=Authorization: Bearer {token}"))
                .current_dir(hub.home.path("")),
            &hub,
            token,
        );
    }
}

#[test]
#[ignore = "needs Java and Maven: ./dev interop"]
fn flinks_own_client_drives_a_refresh_to_finished_and_a_broken_one_to_failed() {
    numbers("flinks", 3);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.save("sound", "snapshot", "flinks.t", SQLITE, "");
    acme.save("broken", "snapshot", "flinks.t", SQLITE, "transform: [{ source-table: flinks.t, projection: 'id, 1 / (id - 2) AS x' }]\nroute: [{ source-table: flinks.t, sink-table: a.b }]");
    let mut java = Command::new("java");
    java.args([
        "-cp",
        ".tools/flink-client/*",
        "tests/flink-client/Refresh.java",
        "`cat`.`flinks`.`t`",
        "broken",
        "absent",
    ]);
    let states = passes(java.current_dir(repository()), &hub, &acme.token);
    assert_eq!(states, "sound FINISHED\nbroken FAILED\nrefused: [there is no pipeline `absent`]\n");
    assert_eq!(hub.reader(&acme).sqlite("SELECT COUNT(*) FROM flinks_t"), "3");
}
