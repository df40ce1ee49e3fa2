//! The files of Flink CDC and SeaTunnel.

use crate::harness::*;

const SHOP: &str = "CREATE TABLE order_eu (id INT PRIMARY KEY, paid TINYINT(1) COMMENT 'yes or no', doc JSON); CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(9), secret TEXT, n INT); \
    INSERT INTO order_eu VALUES (1, 5, '{\"a\": [1, 2]}'); INSERT INTO users VALUES (1, 'a.b', 's', 1), (2, 'c', 's', 2), (3, 'd', 's', NULL)";

#[test]
fn the_first_transform_and_the_chosen_routes_apply() {
    SOURCE.create("picked", SHOP);
    let rules = r"
transform:
  - { source-table: picked.users, projection: 'id, name', table-options: comment=people }
  - { source-table: picked.\.*, projection: id }
route:
  - { source-table: (picked).order_(\.*), sink-table: $1.$2_orders }
  - { source-table: picked.\.*, sink-table: picked.ods_<>, replace-symbol: <> }";
    Job::new(r"picked.\.*", &TARGET.keys(), rules).run().succeeds();
    assert_eq!(TARGET.sql("SHOW TABLES IN picked"), "eu_orders\nods_order_eu\nods_users");
    assert_eq!(
        TARGET.sql("SELECT * FROM picked.eu_orders, picked.ods_users u WHERE u.id = 2"),
        "1\t2\tc"
    );
    assert!(TARGET.sql("SHOW CREATE TABLE picked.ods_users").contains("COMMENT='people'"));
    TARGET.drop("picked");
    Job::new(
        r"picked.\.*",
        &TARGET.keys(),
        &format!("{rules}\npipeline: {{ route-mode: FIRST_MATCH }}"),
    )
    .run()
    .succeeds();
    assert_eq!(TARGET.sql("SHOW TABLES IN picked"), "eu_orders\nods_users");
}

#[test]
fn options_are_honoured_reported_or_refused() {
    SOURCE.create("optioned", SHOP);
    let job = |keys: &str| {
        Job::between(&format!("{}, {keys}", SOURCE.keys()), "optioned.order_eu", &TARGET.keys(), "")
    };
    let restoring = "treat-tinyint1-as-boolean.enabled: true, use.legacy.json.format: true, include-comments.enabled: false";
    let outcome = job(&format!(
        "{restoring}, heartbeat.interval: 10s, server-id: 5400-5404, jdbc.properties.useSSL: false"
    ))
    .run()
    .succeeds();
    assert_eq!(
        outcome.stderr.matches("`heartbeat.interval` is not needed").count(),
        1,
        "{}",
        outcome.stderr
    );
    assert_eq!(TARGET.sql("SELECT paid FROM optioned.order_eu"), "1");
    assert!(!TARGET.sql("SHOW CREATE TABLE optioned.order_eu").contains("yes or no"));
    let compact = Job::between(
        &format!("{}, {restoring}", SOURCE.keys()),
        "optioned.order_eu",
        "type: sqlite, path: out.db",
        "",
    );
    compact.run().succeeds();
    assert_eq!(compact.sqlite("SELECT doc FROM optioned_order_eu"), r#"{"a":[1,2]}"#);
    job("debezium.column.exclude.list: a").plan().refuses(&["cannot be honoured", "projection"]);
    job("scan.startup.specific-offset.skip-rows: 2").plan().refuses(&["cannot be honoured"]);
}

#[test]
fn new_tables_can_be_left_out() {
    SOURCE.create("closed", SHOP);
    let keys = format!(
        "{}, scan.newly-added-table.enabled: false, scan.binlog.newly-added-table.enabled: false",
        SOURCE.keys()
    );
    let job = Job::following(&keys, r"closed.\.*", &TARGET.keys(), "");
    job.run().succeeds();
    SOURCE.sql("USE closed; CREATE TABLE late (id INT PRIMARY KEY); INSERT INTO late VALUES (1); DELETE FROM users");
    job.run().succeeds();
    assert_eq!(
        TARGET.sql("SHOW TABLES IN closed; SELECT COUNT(*) FROM closed.users"),
        "order_eu\nusers\n0"
    );
}

#[test]
fn the_values_sink_prints_events() {
    SOURCE.create("printed", "CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(5))");
    let job = Job::following(&SOURCE.keys(), "printed.t", "type: values", "");
    let start = job.run().end();
    SOURCE.sql("USE printed; INSERT INTO t VALUES (1, 'a'); UPDATE t SET v = NULL; DELETE FROM t");
    let printed = job.command(&["run", "--from", &start]).succeeds().stdout;
    let expected = [
        "CreateTableEvent{tableId=printed.t, schema=columns={`id` INT NOT NULL,`v` VARCHAR(5)}, primaryKeys=id, options=()}",
        "DataChangeEvent{tableId=printed.t, before=[], after=[1, a], op=INSERT, meta=()}",
        "DataChangeEvent{tableId=printed.t, before=[1, a], after=[1, null], op=UPDATE, meta=()}",
        "DataChangeEvent{tableId=printed.t, before=[1, null], after=[], op=DELETE, meta=()}",
    ];
    assert_eq!(Vec::from_iter(printed.lines().take(4)), expected);
}

#[test]
fn files_beyond_the_limits_are_refused() {
    let bomb = String::from_iter((1..30).map(|level| {
        format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9))
    }));
    Job::from_file(format!("a0: &a0 x\n{bomb}")).plan().refuses(&["16 MB"]);
    Job::from_file(format!("source: {}", "[".repeat(100_000))).plan().refuses(&["deep"]);
    for pattern in ["a.b".repeat(5000), r"a.((\w{100}){100}){100}".into()] {
        Job::new(&pattern, "type: values", "").plan().refuses(&["pattern"]);
    }
    for (filter, word) in [("(".repeat(50_000), "deep"), ("1 + ".repeat(50_000) + "1", "operators")]
    {
        Job::new(
            "a.b",
            "type: values",
            &format!("transform: [{{ source-table: a.b, filter: '{filter}' }}]"),
        )
        .plan()
        .refuses(&[word]);
    }
}

/// The job then holds the pipeline. Returns the notes.
fn import(hocon: &str) -> (Job, String) {
    let job = Job::from_file(hocon);
    let outcome = job.command(&["import"]).succeeds();
    std::fs::write(job.path("job.yaml"), outcome.stdout).unwrap();
    (job, outcome.stderr)
}

fn jdbc(server: Server) -> String {
    format!(
        "url = \"jdbc:mysql://127.0.0.1:{}/\"\n user = root\n driver = com.mysql.cj.jdbc.Driver\n",
        server.port()
    )
}

#[test]
fn a_seatunnel_job_with_patterns_is_imported_and_runs() {
    SOURCE.create("tunnel", SHOP);
    let (job, notes) = import(&format!(
        r#"env {{ parallelism = 2, job.mode = "BATCH", job.name = tunnel, checkpoint.interval = 5000 }}
        source {{ MySQL-CDC {{ {} database-pattern = "tunne.", table-pattern = "tunne.\\..*", plugin_output = a }} }}
        transform {{
          Filter {{ plugin_input = a, plugin_output = b, table_transform = [{{ table_path = "tunnel.users", exclude_fields = [secret] }}] }}
          Replace {{ plugin_input = b, plugin_output = c, table_match_regex = "tunnel.use.*", replace_field = name, pattern = ".", replacement = "$" }}
        }}
        sink {{ Jdbc {{ plugin_input = c, {} database = "${{database_name}}", table = "ods_${{table_name}}", generate_sink_sql = true, data_save_mode = DROP_DATA }} }}"#,
        jdbc(SOURCE),
        jdbc(TARGET)
    ));
    assert!(
        notes.contains("left out `checkpoint.interval`") && !notes.contains("unfinished"),
        "{notes}"
    );
    TARGET.create("tunnel", "CREATE TABLE ods_order_eu (id INT PRIMARY KEY, paid TINYINT, doc JSON); INSERT INTO ods_order_eu (id) VALUES (7)");
    job.run_with(&["--restart"]).succeeds();
    assert_eq!(
        TARGET.sql("SELECT * FROM tunnel.ods_users"),
        SOURCE.sql("SELECT id, REPLACE(name, '.', '$'), n FROM tunnel.users")
    );
    assert_eq!(
        TARGET.sql("SELECT * FROM tunnel.ods_order_eu"),
        SOURCE.sql("SELECT * FROM tunnel.order_eu")
    );
}

#[test]
fn queries_and_sink_blocks_for_each_table_are_imported() {
    SOURCE.create("blocks", SHOP);
    let query = "SELECT id, name AS who FROM blocks.users WHERE n <> 1 OR name LIKE 'a._'";
    let (job, _) = import(&format!(
        r#"to {{ {} }}
        source {{ Jdbc {{ {} table_list = [{{ query = "{query}" }}, {{ table_path = "blocks.order_eu" }}] }} }}
        sink {{
          Jdbc = ${{to}} {{ source_table_name = "blocks.users", database = blocks, table = people, save_mode = DROP_SCHEMA }}
          Jdbc = ${{to}} {{ source_table_name = "blocks.order_eu", database = blocks, table = orders }}
        }}"#,
        jdbc(TARGET),
        jdbc(SOURCE)
    ));
    TARGET.create("blocks", "CREATE TABLE people (other INT)");
    job.run().succeeds();
    assert_eq!(TARGET.sql("SELECT * FROM blocks.people"), SOURCE.sql(query));
    assert_eq!(
        TARGET.sql("SELECT * FROM blocks.orders"),
        SOURCE.sql("SELECT * FROM blocks.order_eu")
    );
}

#[test]
fn an_import_that_lacks_a_transform_does_not_run() {
    let source =
        format!("source {{ Jdbc {{ {} password = hunter2, table_path = a.b }} }}", jdbc(SOURCE));
    let (job, notes) = import(&format!(
        "{source}\ntransform {{ FieldEncrypt {{ key = hunter2 }} }}\nsink {{ Console {{}} }}"
    ));
    assert!(
        notes.contains("unfinished: transform 1 (FieldEncrypt)") && !notes.contains("hunter2"),
        "{notes}"
    );
    job.plan().refuses(&["unfinished", "job.yaml:1"]);
    Job::from_file("env {}\nsource {\n Jdbc { url = [ }\n}\n")
        .command(&["import"])
        .refuses(&["not HOCON", "job.yaml:3"]);
    let bomb = String::from_iter(
        (1..30).map(|level| format!("a{level} = {}\n", format!("${{a{}}}", level - 1).repeat(9))),
    );
    Job::from_file(format!("a0 = x\n{bomb}env {{ x = ${{a9}} }}"))
        .command(&["import"])
        .refuses(&["16 MB"]);
}

#[test]
#[ignore = "reads Flink CDC's files; `just flink-definitions DIR` runs it"]
fn each_of_flink_cdcs_definitions_names_the_thing_to_change() {
    let files = files_in(variable("FLINK_DEFINITIONS").as_ref());
    assert!(!files.is_empty());
    for file in files {
        let error = Job::from_file(std::fs::read(&file).unwrap())
            .command(&["plan", "--json"])
            .refuses(&[])
            .json()["error"]
            .clone();
        println!("{}: {error}", file.display());
        assert!(
            error["line"].is_u64()
                && error["help"].is_string()
                && !error["message"].to_string().contains("unknown key"),
            "{error}"
        );
    }
}
