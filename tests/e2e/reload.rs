//! A running job that switches to a new version of its rules.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;

use crate::harness::*;

const SCRIPT: &str = "from millrace import function\n\n@function\ndef label(n: int) -> str:\n    return f'one {n}'\n";

/// Sets its flag when a test ends in any way.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_streaming_job_switches_refuses_a_broken_version_and_verifies() {
    let table = "(id INT AUTO_INCREMENT PRIMARY KEY, n INT NOT NULL)";
    SOURCE.create(
        "reloaded",
        &format!("CREATE TABLE t {table}; CREATE TABLE other {table}; {}", fill("t", 3000, "i, i")),
    );
    TARGET.drop("reloaded");
    let rules = "transform: [{ source-table: reloaded.t, projection: '*, label(n) AS label' }]
pipeline: { user-defined-function: [{ name: label, component: label.py }] }";
    let job = Job::following(&SOURCE.keys(), r"reloaded.\.*", &TARGET.keys(), rules).with_tools();
    job.write("label.py", SCRIPT);
    let (mut stream, is_done) = (job.stream(), AtomicBool::new(false));
    let ask = |sql: &str| TARGET.try_sql(&format!("USE reloaded; {sql}")).ok();
    let has_version = |word: &str| {
        let count = format!("SELECT COUNT(*) >= 3000 AND MIN(label = CONCAT('{word} ', n)) FROM t");
        ask(&count).as_deref() == Some("1")
    };
    let has_caught_up = || {
        let last = SOURCE.sql("INSERT INTO reloaded.other (n) VALUES (0); SELECT LAST_INSERT_ID()");
        move || {
            ask(&format!("SELECT COUNT(*) FROM other WHERE id = {last}")).as_deref() == Some("1")
        }
    };
    std::thread::scope(|scope| {
        let _done = Done(&is_done);
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                SOURCE.sql("USE reloaded; UPDATE t SET n = n + 1 WHERE id % 500 = 0; INSERT INTO t (n) VALUES (7); INSERT INTO other (n) VALUES (1); DO SLEEP(0.1)");
            }
        });
        stream.wait_until("the first version has run", || has_version("one"));

        job.edit_file("label.py", "one", "two");
        let report = job.command(&["reload", "--json"]).succeeds().json();
        assert_eq!(report["backfills"], json!(["reloaded.t"]));
        stream.wait_until("the second has replaced it", || has_version("two"));

        job.edit_file("label.py", "{n}", "{1 // (n - 9)}");
        job.command(&["reload"]).refuses(&[
            "ZeroDivisionError",
            "(id = 9)",
            "\n    at label.py:5 in label",
            "job.yaml:3",
        ]);
        job.edit_file("label.py", "def ", "fed ");
        job.command(&["reload"]).refuses(&["SyntaxError"]);
        // After a fault it must go on with what it has, and not with what the file has become.
        TARGET.sql(&format!("KILL {}", TARGET.lock_holder(&job.name())));
        stream.wait_until("it follows the other table", has_caught_up());
        assert!(has_version("two"));

        job.write("label.py", SCRIPT.replace("one", "four"));
        stream.signal("-HUP");
        stream.wait_until("the fourth has replaced it", || has_version("four"));
    });
    stream.wait_until("it has caught up", has_caught_up());
    let report = stream
        .stop()
        .ends_with(0, &["the new version is refused", "switched to the new version"])
        .json();
    let other = report["sources"]
        .as_array()
        .unwrap()
        .iter()
        .find(|source| source["table"] == "reloaded.other")
        .unwrap();
    let logged: u64 = SOURCE.sql("SELECT COUNT(*) FROM reloaded.other").parse().unwrap();
    assert!(other["rows_read"].as_u64().unwrap() < 2 * logged, "the other table was copied again");
    assert_eq!(job.verify(&[]).found(0), [0, 0, 0]);
    job.command(&["reload"]).refuses(&["no job runs from job.yaml"]);
}

#[test]
fn closing_a_terminal_stops_a_job_but_for_nohup_and_never_reloads_it() {
    const IN_TERMINAL: &str = "import os, pty, sys, time
pid, terminal = pty.fork()
if not pid: os.execvp(sys.argv[1], sys.argv[1:])
while not os.path.exists('close'): time.sleep(0.05)
os.close(terminal)
print(pid, flush=True)
print(os.WIFEXITED(os.waitpid(pid, 0)[1]))";
    for (database, launcher) in [("hung_up", "env"), ("not_hung_up", "nohup")] {
        SOURCE.create(database, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
        TARGET.drop(database);
        let table = format!("{database}.t");
        let rules = "pipeline: { parallelism: 1 }";
        let job = Job::following(&SOURCE.keys(), &table, &TARGET.keys(), rules);
        let mut terminal = Command::new("python3")
            .args(["-c", IN_TERMINAL, launcher])
            .arg(binary())
            .args(["run", "job.yaml"])
            .env("JOB", job.name())
            .current_dir(job.path(""))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let has = |id: &str| {
            TARGET.try_sql(&format!("SELECT MAX(id) FROM {table}")).is_ok_and(|last| last == id)
        };
        wait_until("it has copied the table", || has("1"));
        job.write("close", "");
        let mut lines = BufReader::new(terminal.stdout.take().unwrap()).lines().map(Result::unwrap);
        let pid = lines.next().unwrap().parse().unwrap();
        if launcher == "nohup" {
            SOURCE.sql(&format!("INSERT INTO {table} VALUES (2)"));
            wait_until("it goes on", || has("2"));
            signal(pid, "-TERM");
        }
        assert_eq!(lines.next().unwrap(), "True", "a signal has ended it");
        terminal.wait().unwrap();
        let log = std::fs::read_to_string(job.path("nohup.out")).unwrap_or_default();
        assert!(log.contains("started") == (launcher == "nohup") && !log.contains("anew"), "{log}");
    }
}

#[test]
fn preview_shows_what_differs_from_an_earlier_file() {
    SOURCE.create(
        "compared",
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(20), age INT); CREATE TABLE same (id INT PRIMARY KEY);
         INSERT INTO t VALUES (1, 'a@x', 10), (2, 'B@X', 20), (3, 'c@x', 30), (4, 'd@x', NULL)",
    );
    let rule =
        "transform: [{ source-table: compared.t, projection: 'id, email, age, UUID() AS token' }]";
    let job = Job::following(&SOURCE.keys(), r"compared.\.*", "type: sqlite, path: out.db", rule);
    job.run().succeeds();
    job.write("old.yaml", job.text());
    let preview = || job.command(&["preview", "--against", "old.yaml", "--json"]).succeeds().json();
    assert_eq!(preview(), json!({ "tables": [] }));

    job.edit(
        "email, age, UUID() AS token'",
        "LOWER(email) AS email, age, UUID() AS token', filter: id <> 3",
    );
    let [table] = &preview()["tables"].as_array().unwrap().clone()[..] else {
        panic!("expected one table")
    };
    assert_eq!([&table["compared_rows"], &table["differing_rows"]], [4, 2]);
    let (changed, dropped) = (&table["rows"][0], &table["rows"][1]);
    assert_eq!(
        [&changed["key"], &changed["old"]["rows"][0][1], &changed["new"]["rows"][0][1]],
        ["id = 2", "B@X", "b@x"]
    );
    assert_eq!((&dropped["key"], &dropped["new"]["rows"]), (&json!("id = 3"), &json!([])));

    job.edit("age, UUID() AS token", "age > 15 AS is_adult");
    let text = job.command(&["preview", "--against", "old.yaml"]).succeeds().stdout;
    for line in [
        "The column `is_adult` is added, as BOOLEAN.",
        "The column `age` is removed.",
        "4 of 4 source rows",
    ] {
        assert!(text.contains(line), "{text}");
    }
    job.edit_file("old.yaml", "id, email", "id, emial");
    job.command(&["preview", "--against", "old.yaml"]).refuses(&["emial", "old.yaml:3"]);
}
