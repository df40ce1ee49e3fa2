//! Python and JavaScript files as components, without a build.

use std::io::{BufRead, BufReader};

use serde_json::json;

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";

fn with_script(database: &str, example: &str, name: &str) -> Job {
    let rule = format!("transform: [{{ source-table: {database}.t, component: {name} }}]");
    let job = Job::following(&SOURCE.keys(), &format!("{database}.t"), SQLITE, &rule).with_tools();
    job.take(&format!("examples/scripts/{example}"), name);
    job
}

/// The numbers are the examples of libphonenumber's metadata. `call` is where the script has it parse one.
fn phone_numbers(extension: &str, call: &str, [exception, library]: [&str; 2]) -> Job {
    let (database, script) = (format!("phones_{extension}"), format!("phone_numbers.{extension}"));
    SOURCE.create(
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY, phone VARCHAR(30));
         INSERT INTO t VALUES (1, '(201) 555-0123'), (2, '+49 30 123456'), (3, NULL), (4, '+44 121 234 5678')",
    );
    let job = with_script(&database, &script, &script);
    let rows = || job.sqlite(&format!("SELECT * FROM {database}_t"));
    job.run().succeeds();
    assert_eq!(
        rows(),
        "1\t+12015550123\tUS\n2\t+4930123456\tDE\n3\tNULL\tNULL\n4\t+441212345678\tGB"
    );

    // The log brings the bad row again, although the source is mended.
    SOURCE.sql(&format!("USE {database}; UPDATE t SET phone = IF(id = 1, 'none', NULL) WHERE id < 3; DELETE FROM t WHERE id = 1"));
    let text = std::fs::read_to_string(job.path(&script)).unwrap();
    let frame =
        format!("{script}:{} in ", text.lines().position(|line| line.contains(call)).unwrap() + 1);
    job.run().fails(&[
        exception,
        "(id = 1); the row is as of binlog.",
        &format!("\n    at {library}/"),
        &format!("\n    at {frame}"),
    ]);
    // Only the row that is still bad keeps its letter.
    SOURCE.sql(&format!("INSERT INTO {database}.t VALUES (5, 'none')"));
    job.edit("pipeline: {", "pipeline: { on-error: dead-letter,");
    job.run().succeeds();
    assert_eq!(rows(), "2\tNULL\tNULL\n3\tNULL\tNULL\n4\t+441212345678\tGB");
    let [letter] = &job.letters()[..] else { panic!("expected one letter") };
    assert!(letter["stack"].to_string().contains(&frame), "{letter}");
    assert_eq!(letter["values"], json!({ "id": "5", "phone": "none" }));
    job
}

#[test]
fn python_uses_a_published_library_and_shows_its_stack() {
    let job = phone_numbers("py", "phonenumbers.parse(", ["NumberParseException", "phonenumbers"]);
    // The library imports a region's module only when it meets a number from there.
    job.guest("new built --lang python").succeeds();
    job.take("examples/scripts/phone_numbers.py", "built/guest.py");
    job.guest("build built").succeeds();
    job.edit("phone_numbers.py", "built/built.wasm");
    job.run_with(&["--restart"]).succeeds();
    assert_eq!(job.sqlite("SELECT * FROM phones_py_t WHERE id = 4"), "4\t+441212345678\tGB");
}

#[test]
fn javascript_uses_a_published_library_and_shows_its_stack() {
    phone_numbers("ts", "= parsePhoneNumberWithError(", ["NOT_A_NUMBER", "libphonenumber-js"]);
}

#[test]
fn a_function_of_columns_rejects_single_rows_and_sees_each_once() {
    let email = "CASE i % 10 WHEN 0 THEN 'none' WHEN 1 THEN NULL ELSE CONCAT('a@b@É', i) END";
    SOURCE.create(
        "columnar",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(30)); {}",
            fill("t", 500, &format!("i, {email}"))
        ),
    );
    let expected = SOURCE.sql(
        "SELECT id, LOWER(SUBSTRING_INDEX(email, '@', -1)) FROM columnar.t WHERE NOT email <=> 'none' ORDER BY id",
    );
    for (extension, no_sign, fault) in
        [("py", "else NO_SIGN", "else [][0]"), ("ts", "? NO_SIGN", "? JSON.parse('')")]
    {
        let script = format!("domain_by_column.{extension}");
        let job = with_script("columnar", &script, &script);
        job.edit("pipeline: {", "pipeline: { on-error: dead-letter,");
        let report = job.run().succeeds().json();
        assert_eq!(job.sqlite("SELECT id, domain FROM columnar_t"), expected);
        let cost = &report["components"][0];
        assert_eq!([&report["rows_rejected"], &cost["rows"], &cost["line"]], [50, 500, 3]);
        assert!(
            cost["seconds"].as_f64() > Some(0.0)
                && cost["peak_memory_bytes"].as_u64() > Some(1 << 20)
        );

        // An exception does not say which row it is for.
        job.edit_file(&script, no_sign, fault);
        assert_eq!(job.run().succeeds().json()["rows_rejected"], 50);
        assert_eq!(job.sqlite("SELECT id, domain FROM columnar_t"), expected);
    }
}

#[test]
fn flinks_python_code_runs_also_in_a_split_job() {
    SOURCE.create("flink_python", "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9)); INSERT INTO t VALUES (1, 'a'), (2, NULL), (3, 'bad'), (4, 'b')");
    let rules = r#"transform: [{ source-table: flink_python.t, projection: 'id, UPPER(repeated(repeated(name, 2), id)) AS long_name' }]
pipeline: { on-error: dead-letter, user-defined-function: [{ name: repeated, python-executable: /usr/bin/python3, python-files: shared,
  python-code: "from words import check\ndef eval(text, times) -> str:\n  return text and check(text) * times\n" }] }"#;
    let job = Job::new("flink_python.t", SQLITE, rules).with_tools().split_if(true);
    job.run().refuses(&["cannot read shared as a folder or a zip file"]);
    std::fs::create_dir(job.path("shared")).unwrap();
    job.write("shared/words.py", "def check(text):\n  assert text != 'bad'\n  return text\n");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT * FROM flink_python_t"), "1\tAA\n2\tNULL\n4\tBBBBBBBB");
    assert_eq!(job.letters()[0]["stack"], json!(["words.py:2 in check", "python-code:3 in eval"]));
}

#[test]
fn a_script_that_cannot_load_is_refused_with_its_line_or_with_what_to_install() {
    SOURCE.create("unloadable", "CREATE TABLE t (id INT PRIMARY KEY, email TEXT)");
    for (extension, advice) in
        [("py", "pip install componentize-py"), ("ts", "npm install --global")]
    {
        let (script, example) = (format!("s.{extension}"), format!("domain_by_column.{extension}"));
        let job = with_script("unloadable", &example, &script);
        job.write(&script, "\n\nthis is ) wrong\n");
        job.plan().refuses(&[&format!("\n    at {script}:3"), "job.yaml:3"]);
        job.write(&script, "");
        job.plan().refuses(&[&format!("{script} is not a transform")]);
        let bare =
            job.with_variable("PATH", "/nowhere").with_variable("MILLRACE_CACHE_DIR", "cache");
        bare.plan().refuses(&["not installed", advice]);
    }
}

#[test]
fn a_script_may_be_commonjs_or_use_time_zones() {
    let job = Job::from_file("").with_tools();
    job.write("in.csv", "name\nAsia/Tokyo\n");
    let zoned = "from datetime import datetime\nfrom zoneinfo import ZoneInfo\nfrom millrace import function\n\
        @function\ndef short(name: str) -> str:\n    return str(datetime(2024, 1, 1, tzinfo=ZoneInfo(name)).tzname())";
    let common = "const { scalar, sql } = require('millrace');\n\
        module.exports = scalar({ reads: { name: sql.text }, returns: sql.text, call: ({ name }) => name.slice(5) });";
    for (script, source, result) in [("s.py", zoned, "JST"), ("s.js", common, "Tokyo")] {
        job.write(script, source);
        job.write("out.csv", format!("result\n{result}\n"));
        job.guest(&format!("test {script} --sample in.csv --expected out.csv")).succeeds();
    }
}

#[test]
fn watch_tests_each_edit() {
    let job = Job::from_file("").with_tools();
    job.guest("new c --lang python").succeeds();
    let mut child = job.start_with(&["guest", "test", "c", "--watch"]);
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut round = || {
        Vec::from_iter(log.by_ref().take_while(|line| !line.contains("waiting for an edit")))
            .join("\n")
    };
    round();
    job.edit_file("c/guest.py", "domain.lower()", "domain.lowr()");
    let broken = round();
    job.edit_file("c/guest.py", "domain.lowr()", "domain.upper()");
    round();
    child.kill().unwrap();
    let printed = Outcome::from(child).stdout;
    assert!(broken.contains("(row 1 of the sample)\n    at guest.py:35 in add_domain"), "{broken}");
    assert!(
        printed.contains("Passed") && printed.contains("FAILED: output row 1 has 'EXAMPLE.COM'"),
        "{printed}"
    );
}
