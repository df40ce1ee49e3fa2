//! Projections, filters and functions. Expected values are what MySQL computes for the same thing.

use crate::evolution::copied;
use crate::harness::*;

const PEOPLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20) CHARSET latin1, city VARCHAR(20) CHARSET utf8mb4, n INT, price DECIMAL(8,2), born DATE, seen TIMESTAMP(3) NULL); \
    INSERT INTO t VALUES (1, 'Zoé', 'Oslo', 5, 10.25, '2000-02-29', '2024-03-01 01:02:03.456'), (2, ' al ', 'oslo', -7, -0.05, '1999-12-31', '2024-11-03 14:30:00'), \
    (3, NULL, NULL, NULL, NULL, NULL, NULL), (4, 'Bo', '東京😀', 0, 999999.99, '2024-01-31', '1999-01-01 00:00:00')";

fn transform(database: &str, keys: &[&str]) -> String {
    format!("transform:\n  - source-table: {database}.t\n    {}", keys.join("\n    "))
}

fn snapshot(database: &str, keys: &[&str], pipeline: &str) -> Job {
    Job::new(
        &format!("{database}.t"),
        &TARGET.keys(),
        &format!("{}\npipeline: {{ {pipeline} }}", transform(database, keys)),
    )
}

#[track_caller]
fn assert_rows(table: &str, query: &str) {
    assert_eq!(sorted(&TARGET.sql(&format!("SELECT * FROM {table}"))), sorted(&SOURCE.sql(query)));
}

#[test]
fn computed_columns_equal_those_of_mysql() {
    SOURCE.create("derived", PEOPLE);
    let pairs = [
        ("UPPER(TRIM(name))", "UPPER(TRIM(name))"),
        ("CHAR_LENGTH(city)", "CHAR_LENGTH(city)"),
        ("SUBSTRING(city FROM 2 FOR 2)", "SUBSTRING(city, 2, 2)"),
        ("LPAD(city, 6, '*')", "LPAD(city, 6, '*')"),
        ("REGEXP_REPLACE(city, '[Oo]', '0')", "REGEXP_REPLACE(city, '[Oo]', '0')"),
        ("n * 3 - id", "n * 3 - id"),
        ("n % 3", "n % 3"),
        ("price * n + 0.005", "price * n + 0.005"),
        ("ROUND(price, 1)", "ROUND(price, 1)"),
        (
            "CASE WHEN n > 0 THEN 'up' WHEN n < 0 THEN 'down' ELSE 'flat' END",
            "CASE WHEN n > 0 THEN 'up' WHEN n < 0 THEN 'down' ELSE 'flat' END",
        ),
        ("COALESCE(city, name, '?')", "COALESCE(city, name, '?')"),
        ("CAST(n AS VARCHAR)", "CAST(n AS CHAR)"),
        ("TIMESTAMPADD(MONTH, 13, born)", "TIMESTAMPADD(MONTH, 13, born)"),
        ("TIMESTAMPDIFF(DAY, born, DATE '2025-01-01')", "TIMESTAMPDIFF(DAY, born, '2025-01-01')"),
        ("QUARTER(born)", "QUARTER(born)"),
        (
            "DATE_FORMAT(seen, 'yyyy/MM/dd HH:mm:ss.SSS')",
            "LEFT(DATE_FORMAT(CONVERT_TZ(seen, '+00:00', '+05:30'), '%Y/%m/%d %H:%i:%s.%f'), 23)",
        ),
        ("__schema_name__ || '/' || __table_name__", "'derived/t'"),
    ];
    let ours = String::from_iter(
        pairs.iter().enumerate().map(|(index, pair)| format!(", {} AS c{index}", pair.0)),
    );
    let job =
        snapshot("derived", &[&format!("projection: id{ours}")], "local-time-zone: Asia/Kolkata");
    job.run().succeeds();
    assert_rows(
        "derived.t",
        &format!(
            "SELECT id{} FROM derived.t",
            String::from_iter(pairs.map(|pair| format!(", {}", pair.1)))
        ),
    );
    job.verify(&[]).found(0);
}

#[test]
fn rows_enter_and_leave_a_filter_and_a_computed_key() {
    let rule = transform(
        "filtered",
        &[r"projection: \*, id * 10 + n AS code", "filter: n >= 0", "primary-keys: code"],
    );
    let job = copied("filtered", PEOPLE, "lenient", "", &rule);
    let query = "SELECT id, name, n, id * 10 + n FROM filtered.t WHERE n >= 0";
    SOURCE.sql("USE filtered; UPDATE t SET n = -n; UPDATE t SET n = 1 WHERE id = 3; UPDATE t SET n = 2, name = 'x' WHERE id = 4; INSERT INTO t (id, n) VALUES (8, -1), (9, 1); DELETE FROM t WHERE id = 9");
    job.run().succeeds();
    assert_eq!(
        TARGET.sql("SELECT id, name, n, code FROM filtered.t ORDER BY id"),
        SOURCE.sql(query)
    );
    job.verify(&[]).found(0);

    SOURCE.sql("USE filtered; ALTER TABLE t ADD extra INT FIRST; UPDATE t SET extra = id");
    job.run().succeeds();
    assert_eq!(
        TARGET.sql("SELECT SUM(extra) FROM filtered.t"),
        SOURCE.sql("SELECT SUM(extra) FROM filtered.t WHERE n >= 0")
    );
    SOURCE.sql("ALTER TABLE filtered.t DROP n");
    job.run().fails(&["`n`", "job.yaml:"]);
}

#[test]
fn soft_deletes_stay_and_verify_leaves_them() {
    let rule = transform(
        "soft",
        &[
            "projection: id, n, __data_event_type__ AS kind, op_ts, NOW() AS loaded",
            "converter-after-transform: SOFT_DELETE",
        ],
    );
    SOURCE.create("soft", PEOPLE);
    let job = Job::following(
        &format!("{}, metadata.list: op_ts", SOURCE.keys()),
        "soft.t",
        &TARGET.keys(),
        &rule,
    );
    job.run().succeeds();
    SOURCE.sql("USE soft; SET timestamp = 1700000000; DELETE FROM t WHERE id = 1; UPDATE t SET n = 1 WHERE id = 2; UPDATE t SET id = 5 WHERE id = 4");
    job.run().succeeds();
    let expected = "1\t5\t-D\t1700000000000\n2\t1\t+U\t1700000000000\n3\tNULL\t+I\t0\n4\t0\t-D\t1700000000000\n5\t0\t+I\t1700000000000";
    assert_eq!(job.verify(&["--repair"]).found(0), [0; 3]);
    assert_eq!(TARGET.sql("SELECT id, n, kind, op_ts FROM soft.t"), expected);
    TARGET.sql("UPDATE soft.t SET n = 9 WHERE id = 2");
    assert_eq!(job.verify(&[]).found(3), [0, 0, 1]);
}

#[test]
fn mistakes_are_shown_with_a_caret() {
    SOURCE.create("mistaken", PEOPLE);
    let refusal = snapshot("mistaken", &["projection: id, '東京' || UPPER(nmae) AS loud"], "")
        .plan()
        .refuses(&["`nmae`", "`name`", "job.yaml:5:"])
        .stderr;
    let lines = Vec::from_iter(refusal.lines().skip_while(|line| !line.contains('|')));
    // Each of the two wide characters takes two cells.
    assert_eq!(
        lines[1].find('^'),
        lines[0].split_once("nmae").map(|(before, _)| before.chars().count() + 2),
        "{refusal}"
    );
    for (keys, word) in [
        (&["projection: id, n +"][..], "job.yaml:5"),
        (&["projection: id, UPER(name) AS a"], "UPPER"),
        (&["projection: id, born * 2 AS a"], "DATE"),
        (&["projection: id, n + 1"], "AS name"),
        (&["projection: name"], "`id`, which is in the key"),
        (&["projection: id, op_ts"], "metadata.list"),
        (&["filter: n + 1"], "job.yaml:5"),
        (&["projection: id, UUID() AS u", "primary-keys: u"], "differs between runs"),
    ] {
        snapshot("mistaken", keys, "").plan().refuses(&[word]);
    }
    let recent = transform("mistaken", &["filter: seen < NOW()"]);
    Job::new("mistaken.t", &TARGET.keys(), &recent).plan().succeeds();
    Job::following(&SOURCE.keys(), "mistaken.t", &TARGET.keys(), &recent)
        .plan()
        .refuses(&["differs between runs"]);
    let by_chance = rule(
        "route",
        "mistaken.t",
        "route_by_column",
        "config: { column: u, tables: { a: mistaken.a } }",
    );
    Job::new(
        "mistaken.t",
        &TARGET.keys(),
        &format!("{}\n{by_chance}", transform("mistaken", &["projection: id, UUID() AS u"])),
    )
    .plan()
    .refuses(&["differs between runs"]);
    assert!(!TARGET.has_database("mistaken"));
}

#[test]
fn a_value_that_would_be_lost_stops_its_row() {
    SOURCE.create("lossy", PEOPLE);
    snapshot("lossy", &["projection: id, n * 2147483647 AS a"], "")
        .run()
        .fails(&["id = 1", "job.yaml:5"]);
    TARGET.drop("lossy");
    let job = snapshot("lossy", &["projection: id, 100 / n AS a"], "on-error: dead-letter");
    assert_eq!(job.run().succeeds().json()["rows_rejected"], 1);
    TARGET.drop("lossy");
    snapshot("lossy", &["projection: id, IF(n = 0, 0, 100 % n) AS a, CAST(city AS INT) AS b"], "")
        .run()
        .succeeds();
    assert_rows("lossy.t", "SELECT id, IF(n = 0, 0, 100 % n), NULL FROM lossy.t");
}

#[test]
fn a_filter_is_pushed_down_only_where_mysql_agrees() {
    SOURCE.create("pushed", PEOPLE);
    for (filter, sql, rows_read) in [
        ("n > 0 OR price < 0", "n > 0 OR price < 0", 2),
        ("city = 'Oslo'", "BINARY city = 'Oslo'", 1),
        ("city <> 'Oslo'", "NOT BINARY city <=> 'Oslo'", 3),
        ("id NOT IN (1, 2) AND CHAR_LENGTH(name) = 2", "id = 4", 2),
        (r#"city = 'x\'' OR 1 = 1 -- '"#, "FALSE", 0),
        ("UPPER(city) = 'OSLO'", "city = 'OSLO'", 4),
    ] {
        TARGET.drop("pushed");
        let job = snapshot("pushed", &["projection: id", &format!("filter: {filter}")], "");
        assert_eq!(job.run().succeeds().json()["rows_read"], rows_read, "{filter}");
        assert_rows("pushed.t", &format!("SELECT id FROM pushed.t WHERE {sql}"));
        job.verify(&[]).found(0);
    }
}

#[test]
fn unused_columns_are_not_read() {
    SOURCE.create(
        "unused",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, big LONGBLOB); {}",
            fill("t", 20, "i, REPEAT('x', 1000000)")
        ),
    );
    SOURCE.user("thrifty", &["SELECT ON unused.*"]);
    Job::between(
        &SOURCE.keys_for("thrifty"),
        "unused.t",
        &TARGET.keys(),
        &transform("unused", &["projection: id"]),
    )
    .run()
    .succeeds();
    let sent = SOURCE.sql("SELECT SUM(VARIABLE_VALUE) FROM performance_schema.status_by_user WHERE USER = 'thrifty' AND VARIABLE_NAME = 'Bytes_sent'");
    assert!((1.0..1e6).contains(&sent.parse::<f64>().unwrap()), "{sent}");
}

#[test]
fn functions_components_and_expressions_chain() {
    SOURCE.create("chained", PEOPLE);
    let functions = format!(
        "user-defined-function: [{{ name: alias, component: {}, config: {{ key: k }} }}]",
        guest("pseudonym")
    );
    let mask =
        format!("  - {{ component: {}, config: {{ columns: [place], key: k }} }}", guest("mask"));
    let steps = [
        "steps:",
        "  - projection: id, LOWER(city) AS place, alias(LOWER(city)) AS number",
        &mask,
        "  - { projection: 'id, CHAR_LENGTH(place) AS width, number', filter: id < 4 }",
    ];
    snapshot("chained", &steps, &functions).run().succeeds();
    assert_eq!(
        TARGET.sql(
            "SELECT COUNT(*), SUM(width), COUNT(number), COUNT(DISTINCT number) FROM chained.t"
        ),
        "3\t64\t2\t1"
    );
    assert!(TARGET.columns("chained.t").contains("bigint"));
    snapshot("chained", &["projection: id, alias(n) AS a"], &functions).plan().refuses(&[
        "pseudonym",
        "argument",
        "job.yaml:5",
    ]);
    snapshot(
        "chained",
        &["projection: id"],
        "user-defined-function: [{ name: f, classpath: a.B }]",
    )
    .plan()
    .refuses(&["put `component: FILE` in place"]);
    snapshot("chained", &["projection: id"], &functions.replace("pseudonym", "mask"))
        .plan()
        .refuses(&["function"]);
}

#[test]
fn like_and_concat_give_what_the_source_gives() {
    SOURCE.create(
        "liked",
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(40), nick VARCHAR(9)) COLLATE utf8mb4_bin; INSERT INTO t VALUES \
         (1, 'a@corp.example', 'x'), (2, 'b@test.example', NULL), (3, 'c@corpXexample', 'y'), (4, '100%', NULL)",
    );
    let rule = |filter: &str| {
        format!(
            "transform:\n  - source-table: liked.t\n    projection: id, email || nick AS a, CONCAT(nick, '!') AS b\n    filter: {filter}"
        )
    };
    for filter in
        ["email LIKE '%@corp.example'", "email NOT LIKE '%@test.example'", r"email LIKE '1_0\%'"]
    {
        let job = Sink::Sqlite.snapshot("liked.t", "", &rule(filter));
        job.run().succeeds();
        let expected = format!(
            "SELECT id, CONCAT(email, nick), CONCAT(nick, '!') FROM liked.t WHERE {filter}"
        );
        assert_eq!(job.sqlite("SELECT * FROM liked_t"), SOURCE.sql(&expected));
    }
    let job = Sink::Sqlite
        .snapshot("liked.t", "", &rule("email LIKE '${PART}'"))
        .with_variable("PART", "test");
    let spellings = [r"`LIKE '${PART}' ESCAPE '\'`", "`LIKE '.*${PART}.*'`"];
    assert!(!job.plan().refuses(&spellings).stderr.contains("test"));
    job.edit("pipeline: {", "pipeline: { transform.text-operators: flink-cdc,");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT * FROM liked_t"), "2\tb@test.examplenull\tnull!");
}

#[test]
fn a_rule_that_can_never_apply_is_refused() {
    SOURCE.create("shadowed", "CREATE TABLE t_1 (id INT PRIMARY KEY, email TEXT)");
    let plan = |first: &str, second: &str| {
        let rules = format!(
            "transform:\n  - {{ source-table: 'shadowed.{first}', filter: id > 0 }}\n  - {{ source-table: 'shadowed.{second}', projection: id }}"
        );
        Sink::Sqlite.snapshot(r"shadowed.\.*", "", &rules).plan()
    };
    for (first, second) in [(r"\.*", "t_1"), ("t_1", "t_1"), (r"\.*", "t_[0-9]+")] {
        plan(first, second).refuses(&[
            "can never apply: the rule on line 4 takes shadowed.t_1 first",
            "job.yaml:5",
        ]);
    }
    for second in [r"\.*", "t_[0-9]+", "(t_1|later)"] {
        plan("t_1", second).ends_with(0, &["the rule on line 5 applies to no table now"]);
    }
}
