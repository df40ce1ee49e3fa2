//! The example components, and components that fail.

use std::fs;

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";

#[test]
fn mask_is_a_keyed_hash_that_keeps_nulls_and_joins() {
    SOURCE.create(
        "masked",
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(9) CHARSET latin1 UNIQUE COMMENT 'c', other TEXT, phone INT);
         INSERT INTO t VALUES (1, 'é@x', 'é@x', 42), (2, NULL, '42', NULL)",
    );
    TARGET.drop("masked");
    let rule = rule(
        "transform",
        "masked.t",
        "mask",
        "config: { columns: [EMAIL, other, phone], key: '${MASK_KEY}' }",
    );
    let job = Job::new("masked.t", &TARGET.keys(), &rule).with_variable("MASK_KEY", "hunter2");
    let outcome = job.run().ends_with(0, &["does not keep the unique key `email`"]);
    // From `printf TEXT | openssl mac -macopt hexkey:KEY SIPHASH`, with half of sha256("hunter2") as KEY.
    let (email, number) = ("5c657eb6804edafce321c58cca2431de", "78d6c7401bddc54eca3829d40ddf8ee8");
    assert_eq!(
        TARGET.sql("SELECT * FROM masked.t"),
        format!("1\t{email}\t{email}\t{number}\n2\tNULL\t{number}\tNULL")
    );
    assert!(TARGET.sql("SHOW CREATE TABLE masked.t").contains("  KEY `email` (`email`)"));
    for output in [outcome, job.plan(), job.command(&["plan", "--json"])] {
        assert!(!(output.stdout + &output.stderr).contains("hunter2"));
    }
    job.edit("EMAIL", "emial");
    job.run().refuses(&["failed on masked.t: there is no column `emial`", "job.yaml:3:"]);
    job.edit("[emial, other, phone]", "'${MASK_KEY}'");
    job.run().refuses(&["invalid type: string \"${MASK_KEY}\""]);
}

#[test]
fn explode_json_agrees_with_json_table() {
    let arrays = "i, CONCAT('n', i), ELT(1 + i % 5, NULL, 'null', '[]', JSON_ARRAY(i), JSON_ARRAY(1.50, 'é', NULL, JSON_OBJECT('a', JSON_ARRAY(i))))";
    SOURCE.create(
        "explode",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9) UNIQUE, tags JSON); {}",
            fill("t", 20_000, arrays)
        ),
    );
    TARGET.drop("explode");
    let job = Job::new(
        "explode.t",
        &TARGET.keys(),
        &rule("transform", "explode.t", "explode_json", "config: { column: tags }"),
    );
    let result = job.run().succeeds().json();
    assert_eq!((&result["rows_read"], &result["rows_written"]), (&20_000.into(), &20_000.into()));
    let expected = "SELECT id, name, JSON_EXTRACT(tags, CONCAT('$[', n - 1, ']')), n - 1 FROM explode.t, \
        JSON_TABLE(tags, '$[*]' COLUMNS (n FOR ORDINALITY)) j ORDER BY id, n";
    assert!(TARGET.sql("SELECT * FROM explode.t ORDER BY id, tags_index") == SOURCE.sql(expected));
    assert!(TARGET.sql("SHOW CREATE TABLE explode.t").contains("PRIMARY KEY (`id`,`tags_index`)"));

    SOURCE.sql("UPDATE explode.t SET tags = '{}' WHERE id = 12345");
    job.run().fails(&["rejected a row of explode.t (id = 12345): the value is not a JSON array"]);
}

#[test]
fn steps_chain_and_a_router_sees_their_output() {
    let rows = fill("t", 9000, r#"i, ELT(1 + i % 3, 'eu', 'us', NULL), '["a", "b"]'"#);
    SOURCE.create(
        "routed",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, region CHAR(2) CHARSET utf16, tags JSON); {rows}"
        ),
    );
    let rules = format!(
        "transform: [{{ source-table: routed.t, steps: [{{ component: {}, config: {{ column: tags }} }}, {{ component: {} }}] }}]\n{}",
        guest("explode_json"),
        guest("passthrough"),
        rule(
            "route",
            "routed.t",
            "route_by_column",
            "config: { column: region, tables: { eu: dw.eu, cn: dw.cn }, default: dw.rest }"
        )
    );
    let job = Job::new("routed.t", SQLITE, &rules);
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT region, COUNT(*) FROM dw_eu GROUP BY 1"), "eu\t6000");
    assert_eq!(
        job.sqlite("SELECT region, COUNT(*) FROM dw_rest GROUP BY 1"),
        "NULL\t6000\nus\t6000"
    );
    assert_eq!(job.sqlite("SELECT COUNT(*) FROM dw_cn"), "0");
    job.edit(", default: dw.rest", "");
    job.run().fails(&["rejected a row of routed.t (id = ", "there is no `default`"]);
}

#[test]
fn a_faulty_component_fails_the_job_and_writes_nothing() {
    SOURCE.create(
        "faulty",
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3)",
    );
    let transform_faults = [
        ("plan-spins", 2, "longer than its time limit of 1s"),
        ("plan-reads", 2, "`reads` has column 99 of 1"),
        ("plan-twice", 2, "two columns named `ID`"),
        ("plan-null-key", 2, "its key has the nullable column `out`"),
        ("plan-type", 2, "impossible type"),
        ("spins", 1, "longer than its time limit of 1s"),
        ("hoards", 1, "memory limit of 16 MB"),
        ("recurses", 1, "call stack exhausted"),
        ("panics", 1, "faulty_transform.wasm failed on faulty.t: out of cheese"),
        ("to-fail", 1, "failed on faulty.t: it was told to-fail"),
        ("stray-offsets", 1, "column `out` has bad buffers"),
        ("falling-offsets", 1, "column `out` has bad buffers"),
        ("few-rows", 1, "has 3 offsets for 3 rows, not 4"),
        ("bad-utf8", 1, "column `out` has bad buffers"),
        ("too-long", 1, "does not fit VARCHAR(3)"),
        ("null", 1, "has NULL, but was not declared nullable"),
        ("bad-json", 1, "does not fit JSON"),
        ("bad-date", 1, "does not fit DATE"),
        ("nan", 1, "faulty.t.out holds NaN (id = 1), which SQLite cannot store"),
        ("no-columns", 1, "gives 0 columns"),
        ("stray-parent", 1, "names row 3 of 3"),
        ("unordered-parents", 1, "out of order"),
        ("drops-rows", 1, "its plan is one to one"),
        ("rejects", 1, "rejected a row of faulty.t (id = 2): not this one"),
        ("stray-rejection", 1, "rejects row 3 of 3"),
        ("same-key", 1, "two rows of faulty.t give faulty.t the same key (out = 'a')"),
    ];
    let router_faults = [
        ("nowhere", 2, "no destinations"),
        ("undeclared", 1, "chooses destination 1"),
        ("short", 1, "routes 2 rows of 3"),
    ];
    let transforms = transform_faults.map(|fault| ("transform", "faulty_transform", fault));
    for (section, component, (fault, status, words)) in
        transforms.into_iter().chain(router_faults.map(|fault| ("route", "faulty_router", fault)))
    {
        let settings = format!("config: '{fault}', limits: {{ memory: 16MB, timeout: 1s }}");
        let job = Job::new("faulty.t", SQLITE, &rule(section, "faulty.t", component, &settings));
        job.run().ends_with(status, &[words, "faulty.t"]);
        if status == 2 {
            assert!(!job.path("out.db").exists(), "{fault}");
        } else {
            assert_eq!(job.sqlite("SELECT COUNT(*) FROM faulty_t"), "0", "{fault}");
        }
    }

    let logs = Job::new(
        "faulty.t",
        SQLITE,
        &rule("transform", "faulty.t", "faulty_transform", "config: logs"),
    )
    .run();
    assert_eq!(
        logs.succeeds().stderr.matches("faulty_transform.wasm on faulty.t: hello").count(),
        100
    );
}

#[test]
fn a_file_that_is_not_the_right_component_refuses() {
    SOURCE.create("wrong", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job =
        Job::new("wrong.t", SQLITE, "transform: [{ source-table: wrong.t, component: c.wasm }]");
    job.run().refuses(&["cannot read the component c.wasm"]);
    let router = fs::read(guest("route_by_column")).unwrap();
    for (bytes, words) in [
        (&b"fn main() {}"[..], "not a WebAssembly file"),
        (b"\0asm\x01\0\0\0", "core WebAssembly module"),
        (&router[..router.len() / 2], "not a valid component"),
        (&router, "is not a transform"),
    ] {
        fs::write(job.path("c.wasm"), bytes).unwrap();
        job.run().refuses(&[words]);
    }
}

#[test]
fn a_component_is_compiled_once_and_a_damaged_cache_is_replaced() {
    SOURCE.create("cached", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let rule = rule("transform", "cached.t", "faulty_transform", "config: logs");
    let job = Job::new("cached.t", SQLITE, &rule).with_variable("MILLRACE_CACHE_DIR", "cache");
    job.plan().succeeds();
    assert_eq!(files_in(&job.path("")), [job.path("job.yaml")]);

    job.run().succeeds();
    let [entry] = &files_in(&job.path("cache"))[..] else { panic!("expected one entry") };
    let (intact, written) =
        (fs::read(entry).unwrap(), entry.metadata().unwrap().modified().unwrap());
    job.run().succeeds();
    assert_eq!(entry.metadata().unwrap().modified().unwrap(), written);

    let mut damaged = intact.clone();
    damaged[intact.len() / 4] ^= 1;
    fs::write(entry, damaged).unwrap();
    job.run().succeeds();
    assert!(fs::read(entry).unwrap() == intact);
}
