//! Reading the file that users type, and what the commands print.

use crate::harness::*;

const CLEAN: &str = r#"source:
  type: mysql
  hostname: 127.0.0.1
  port: ${SOURCE_PORT}
  username: typist
  password: s3cr3t
  tables: typed.order_[0-9]{1,2}, typed.peo\.*
  scan.startup.mode: snapshot

route:
  - source-table: typed.order_\.*
    sink-table: dw.<>
    replace-symbol: <>

sink:
  type: sqlite
  path: out.db

pipeline:
  name: typed
  parallelism: 2
"#;

fn create_source() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let tables = ["order_1", "order_22", "order_333", "people", "xpeople"];
        SOURCE.create(
            "typed",
            &tables
                .map(|name| {
                    format!(
                        "CREATE TABLE {name} (id INT PRIMARY KEY); INSERT INTO {name} VALUES (1);"
                    )
                })
                .concat(),
        );
        SOURCE.user("typist", &["SELECT ON typed.*", "RELOAD, REPLICATION CLIENT ON *.*"]);
        SOURCE.sql("ALTER USER typist IDENTIFIED BY 's3cr3t'");
    });
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    create_source();
    let utf16: Vec<u8> =
        format!("\u{FEFF}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        CLEAN.into(),
        format!("\u{FEFF}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace("${SOURCE_PORT}", &format!("\"{}\"", SOURCE.port())),
        format!(
            "---\n{}...\n",
            CLEAN.replace("snapshot", "SNAPSHOT  # once").replace("s3cr3t", "${PASSWORD}")
        ),
        CLEAN.replace(
            "tables: typed.order_[0-9]{1,2}, typed.peo\\.*",
            "tables:\n    - TYPED.\\.*\n  tables.exclude: typed.order_333,typed.x\\.*,",
        ),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let job = Job::from_file(bytes).with_variable("PASSWORD", "s3cr3t");
        let result = job.run().succeeds().json();
        let tables: Vec<_> = result["tables"]
            .as_array()
            .unwrap()
            .iter()
            .map(|table| table["table"].as_str().unwrap())
            .collect();
        assert_eq!(tables, ["dw.order_1", "dw.order_22", "typed.people"]);
        assert_eq!((&result["rows_read"], &result["rows_written"]), (&3.into(), &3.into()));
    }
}

#[test]
fn a_mistake_is_shown_at_its_line_and_without_secrets() {
    create_source();
    let mask = |table: &str| {
        format!(
            "  - source-table: {table}\n    component: mask.wasm\n    config:\n      columns: [id]\n      key: s3cr3t\n"
        )
    };
    let bomb: String =
        (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let mistakes = [
        ("hostname", "hostnme".to_owned()),
        ("  tables", "  tabels".into()),
        ("password: s3cr3t", "pasword: s3cr3t".into()),
        ("password: s3cr3t", "password:s3cr3t".into()),
        ("password: s3cr3t", "password: \"s3cr3t\\q\"".into()),
        ("password: s3cr3t", "password: !s3cr3t".into()),
        ("password: s3cr3t", "password: wrong-s3cr3t".into()),
        ("password: s3cr3t", "password: ${UNSET_PASSWORD}".into()),
        ("${SOURCE_PORT}", "70000".into()),
        ("  username: typist\n", String::new()),
        ("  username", "\tusername".into()),
        ("  type: sqlite", "  type: sqlite\n  type: parquet".into()),
        ("type: sqlite", "type: paimon".into()),
        ("type: sqlite", "type: “sqlite”".into()),
        ("path: out.db", "path: s3://bucket/out.db".into()),
        ("path: out.db", "path: out.db\n  save-mode: drop".into()),
        ("mode: snapshot", "mode: timestamp".into()),
        ("typed.peo\\.*", "typed.peple".into()),
        ("typed.peo\\.*", "typed.*".into()),
        ("typed.peo\\.*", "people".into()),
        ("typed.order_\\.*", "typed.order_333".into()),
        ("dw.<>", "<>".into()),
        ("    replace-symbol: <>\n", String::new()),
        ("parallelism: 2", "parallelism: 0".into()),
        ("pipeline:", "pipline:".into()),
        (
            "route:",
            "transform:\n  - source-table: typed.people\n    filter: idd > 1\nroute:".into(),
        ),
        ("route:", format!("transform:\n{}{}route:", mask(r"typed.\.*"), mask("typed.people"))),
        ("route:", format!("transform:\n{}      key: s3cr3t\nroute:", mask("typed.people"))),
        ("route:", format!("a0: &a0 x\n{bomb}route:")),
        ("route:", format!("deep: {}\nroute:", "[".repeat(100) + &"]".repeat(100))),
    ];
    let transcript = mistakes.map(|(from, to)| {
        let job = Job::from_file(CLEAN);
        job.edit(from, &to);
        std::fs::copy(guest("mask"), job.path("mask.wasm")).unwrap();
        let outcome = job.run().refuses(&[]);
        assert!(
            outcome.json()["error"]["line"].is_u64() && !job.path("out.db").exists(),
            "{}",
            outcome.stdout
        );
        assert!(
            !outcome.stdout.contains("s3cr3t") && !outcome.stderr.contains("s3cr3t"),
            "{}",
            outcome.stderr
        );
        outcome.stderr.replace(&SOURCE.port(), "PORT")
    });
    insta::assert_snapshot!(transcript.join("\n"));
}

#[test]
fn plan_and_run_print_every_table() {
    create_source();
    let job = Job::from_file(CLEAN.replace(
        "  type: sqlite\n  path: out.db",
        "  - { type: sqlite, path: out.db }\n  - { type: parquet, path: lake, name: lake }",
    ));
    let plan = job.command(&["plan", "--json"]).succeeds().json();
    assert_eq!(files_in(&job.path("")), [job.path("job.yaml")]);
    assert_eq!(plan["tables"][0]["sources"][0], "typed.order_1");
    assert!(
        plan["tables"][0]["ddl"][0]
            .as_str()
            .unwrap()
            .starts_with("CREATE TABLE IF NOT EXISTS \"dw_order_1\"")
    );

    let summary = job.command(&["run"]).succeeds().stdout;
    let words: Vec<_> = summary.split_whitespace().collect();
    assert!(words.join(" ").contains("typed.people sqlite 1 dw.order_1 lake 1"), "{summary}");
    assert!(summary.contains("Read 3 rows and wrote 6 in"), "{summary}");
    assert_eq!(job.duckdb("SELECT COUNT(*) FROM '**/*.parquet'"), "3");
}

#[test]
fn traces_of_copying_from_a_page_are_named() {
    Job::from_file(format!("```yaml\n{CLEAN}```\n")).plan().refuses(&["lines of backticks"]);
    Job::from_file(CLEAN.replace("type: mysql", "type:\u{A0}mysql"))
        .plan()
        .refuses(&["no-break space"]);
}
