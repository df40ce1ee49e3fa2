//! `millrace guest`, from an empty folder to rows in a sink.

use serde_json::json;

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";

/// With the name of a `source` file, the router and the function run as scripts.
fn from_new_to_sqlite(language: &str, source: Option<&str>) -> Job {
    let [router, function] = ["router", "function"]
        .map(|kind| format!("{kind}/{}", source.map_or(format!("{kind}.wasm"), String::from)));
    let database = format!("new_{language}");
    SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(30) CHARSET latin1); INSERT INTO t VALUES (1, 'Zoé@Example.com'), (2, 'bo@Müller.de'), (3, NULL)");
    let rules = format!(
        "transform: [{{ source-table: {database}.t, steps: [{{ component: transform/transform.wasm, config: {{ lowercase: false }} }}, {{ projection: '*, domain_of(email) AS small' }}] }}]
route: [{{ source-table: {database}.t, component: {router} }}]
pipeline: {{ user-defined-function: [{{ name: domain_of, component: {function} }}] }}"
    );
    let job = Job::new(&format!("{database}.t"), SQLITE, &rules).with_tools();
    for kind in ["transform", "router", "function"] {
        job.guest(&format!("new {kind} --lang {language} --kind {kind}")).succeeds();
        if kind == "transform" || source.is_none() {
            job.guest(&format!("build {kind}")).succeeds();
        }
        let tested = job.guest(&format!("test {kind}"));
        assert!(
            tested.stdout.contains("Passed") && tested.stdout.contains("expected.csv"),
            "{}{}",
            tested.stdout,
            tested.stderr
        );
    }
    let inspection = job.guest("inspect transform --json").succeeds().json();
    assert_eq!(
        (&inspection["world"], &inspection["version"]),
        (&json!("transform"), &json!("0.1.0"))
    );
    assert_eq!(inspection["size"], job.path("transform/transform.wasm").metadata().unwrap().len());
    assert!(
        inspection["config_schema"]["properties"]["lowercase"]["type"]
            .to_string()
            .contains("boolean")
    );

    job.run().succeeds();
    assert_eq!(
        job.sqlite("SELECT * FROM crm_staff"),
        "1\tZoé@Example.com\tExample.com\texample.com"
    );
    assert_eq!(
        job.sqlite("SELECT * FROM crm_customers"),
        "2\tbo@Müller.de\tMüller.de\tmüller.de\n3\tNULL\tNULL\tNULL"
    );
    SOURCE.sql(&format!("INSERT INTO {database}.t VALUES (4, 'none')"));
    job.run().fails(&["(id = 4): the address has no @"]);
    job.edit("lowercase", "lowercas");
    job.run().refuses(&["lowercas", "lowercase"]);
    job.edit("lowercas", "lowercase");
    job
}

#[test]
fn rust_goes_from_new_to_sqlite() {
    let job = from_new_to_sqlite("rust", None);
    let source = "transform/src/lib.rs";
    job.edit_file(
        source,
        "email.rsplit_once('@').ok_or(\"the address has no @\")?",
        "split(&email)",
    );
    job.edit_file(source, "pub struct AddDomain", "fn split(email: &str) -> (&str, &str) { email.rsplit_once('@').unwrap() }\npub struct AddDomain");
    let text = std::fs::read_to_string(job.path(source)).unwrap();
    let line_of = |code| text.lines().position(|line| line.contains(code)).unwrap() + 1;
    job.guest("build transform").succeeds();
    job.run().fails(&[
        "called `Option::unwrap()` on a `None` value (id = 4)",
        &format!(
            "\n    at src/lib.rs:{} in split\n    at src/lib.rs:{} in apply\n",
            line_of("fn split"),
            line_of("split(&email)")
        ),
    ]);
    job.edit("pipeline: {", "pipeline: { on-error: dead-letter,");
    let report = job.run().succeeds().json();
    assert_eq!([&report["rows_written"], &report["rows_rejected"]], [3, 1]);
}

#[test]
fn python_goes_from_new_to_sqlite() {
    from_new_to_sqlite("python", Some("guest.py"));
}

#[test]
fn javascript_goes_from_new_to_sqlite() {
    from_new_to_sqlite("js", Some("guest.ts"));
}

/// Runs `tests/guests/every_type`, and checks that each value comes through it unchanged.
fn every_type(language: &str, extension: &str) -> Job {
    let table = format!("every_{language}.t");
    SOURCE.create(
        &format!("every_{language}"),
        "CREATE TABLE t (id INT PRIMARY KEY, small MEDIUMINT, big BIGINT UNSIGNED, single FLOAT, wide DOUBLE, price DECIMAL(10,2), huge DECIMAL(65,30), \
            words VARCHAR(5), doc JSON, raw BLOB, day DATE, moment DATETIME(6), instant TIMESTAMP(3) NULL, span TIME(6));
         INSERT INTO t (id) VALUES (1);
         INSERT INTO t VALUES (2, -8388608, 18446744073709551615, 0.1, -1.7976931348623157e308, -0.05, CONCAT('-', REPEAT(9, 35), '.', REPEAT(9, 30)), \
            CONCAT(_utf8mb4 x'EFBBBF', '😀é\\0 '), '{\"a\": [1.5]}', x'00FF', '0001-01-01', '9999-12-31 23:59:59.999999', '2038-01-19 03:14:07.999', '-838:59:58.000001'), \
            (3, 0, 0, 0, 0, 99999999.99, 1e-30, '', 'null', '', '2024-02-29', '2024-02-29', '1970-01-01 00:00:01', '-00:00:00.5')",
    );
    TARGET.drop(&format!("every_{language}"));
    let rule = format!(
        "transform: [{{ source-table: {table}, component: c.{extension}, files: {{ notes: notes.txt }}, config: {{ act: none }} }}]"
    );
    let job = Job::new(&table, &TARGET.keys(), &rule).with_tools();
    job.write("notes.txt", "from the file");
    job.take(&format!("tests/guests/every_type.{extension}"), &format!("c.{extension}"));
    job.run().succeeds();
    let columns = "ABS(id), small, big, single + 0e0, wide, price, huge, HEX(words), doc, HEX(raw), day, moment, instant, span";
    for sign in ["<", ">"] {
        assert_eq!(
            TARGET.sql(&format!("SELECT {columns} FROM {table} WHERE id {sign} 0 ORDER BY 1")),
            SOURCE.sql(&format!("SELECT {columns} FROM {table}"))
        );
    }
    job.edit("act: none", "act: rounds");
    job.run().fails(&["`price` would be 0.001, which its type cannot hold"]);
    job.edit("act: rounds", "act: speaks");
    job.run().ends_with(
        0,
        &[
            &format!("info: c.{extension} on {table}: printed 0"),
            &format!("warning: c.{extension} on {table}: from the file"),
        ],
    );
    job
}

#[test]
fn python_keeps_every_type_and_reaches_nothing_outside() {
    let job = every_type("python", "py");
    let mut previous = "speaks";
    for (act, words) in [
        ("file", "FileNotFoundError"),
        ("socket", "it tried to use the network"),
        ("write", "Read-only file system"),
        ("environment", "KeyError: 'JOB' (id = 1)"),
    ] {
        job.edit(&format!("act: {previous}"), &format!("act: {act}"));
        job.run().fails(&[words]);
        previous = act;
    }
    job.edit("act: environment", "act: none");
    SOURCE.sql("SET sql_mode = ''; UPDATE every_python.t SET day = '2024-00-00' WHERE id = 3");
    job.run().fails(&["(id = 3): `day` is not in the calendar"]);
}

#[test]
fn javascript_keeps_every_type() {
    let job = every_type("js", "ts");
    job.edit("act: speaks", "act: throws");
    job.run().fails(&["failed on every_js.t: RangeError: out of cheese"]);
}

#[test]
fn a_missing_tool_or_a_bad_name_comes_with_advice() {
    let job = Job::from_file("").with_variable("PATH", "/nowhere");
    for (language, advice) in [
        ("rust", "rustup target add"),
        ("python", "pip install componentize-py"),
        ("js", "npm install"),
    ] {
        job.guest(&format!("new {language} --lang {language}")).succeeds();
        job.guest(&format!("build {language}")).refuses(&["not installed", advice]);
    }
    job.guest("new rust").refuses(&["exists already"]);
    job.guest("new a\"b").refuses(&["will not do"]);
    job.guest("test rust").refuses(&["millrace guest build"]);
}

#[test]
fn test_finds_wrong_output_and_state() {
    let job = Job::from_file("");
    job.write(
        "in.jsonl",
        "{\"id\": 1, \"tags\": [1.50, \"é\"]}\n{\"id\": 2, \"tags\": {}}\n{\"id\": 3}\n",
    );
    job.write("out.csv", "id;tags;tags_index\r\n1;1.50;0\r\n1;\"\"\"é\"\"\";1\r\n");
    let line = format!(
        "test {} --sample in.jsonl --expected out.csv --config {{\"column\":\"tags\"}}",
        guest("explode_json")
    );
    insta::assert_snapshot!(job.guest(&line).succeeds().stdout);
    job.write("out.csv", "id,tags,tags_index\n1,1.50,0\n1,7,1\n");
    assert!(
        job.guest(&line)
            .ends_with(3, &[])
            .stdout
            .contains("output row 2 has '\\\"é\\\"' in `tags`, and out.csv has '7'")
    );
    job.guest(&format!("{line} --type id=DATE"))
        .refuses(&["row 1 has `1` in `id`, which is no DATE"]);

    let faulty = |fault: &str| {
        job.guest(&format!(
            "test {} --sample in.jsonl --config \"{fault}\"",
            guest("faulty_transform")
        ))
        .ends_with(3, &[])
        .stdout
    };
    assert!(faulty("counts-calls").contains("it is not deterministic"));
    let by_batch = faulty("counts-rows");
    assert!(
        by_batch.contains("depends on batch boundaries") && !by_batch.contains("not deterministic")
    );
}

#[test]
fn test_reads_the_live_source_and_parquet_alike() {
    SOURCE.create(
        "sampled",
        "CREATE TABLE t (id INT PRIMARY KEY, name CHAR(3) CHARSET latin1, price DECIMAL(4,2), day DATE, at DATETIME(6), raw BLOB);
         INSERT INTO t VALUES (1, 'Zoé', -1.5, '2024-02-29', '1969-12-31 23:59:59.000001', x'00FF'), (2, NULL, NULL, NULL, NULL, NULL)",
    );
    let job = Job::new("sampled.t", "type: parquet, path: lake", "");
    job.run().succeeds();
    let file = files_in(&job.path("lake"))
        .into_iter()
        .find(|file| file.extension().is_some_and(|extension| extension == "parquet"))
        .unwrap();
    for rows in
        ["--source job.yaml --table sampled.t".into(), format!("--sample {}", file.display())]
    {
        let report =
            job.guest(&format!("test {} --json {rows}", guest("passthrough"))).succeeds().json();
        assert_eq!(
            report["rows"][0]["output"],
            json!([["1", "Zoé", "-1.50", "2024-02-29", "1969-12-31 23:59:59.000001", "0x00FF"]])
        );
        assert_eq!(report["rows"][1]["output"], json!([["2", null, null, null, null, null]]));
    }
}
