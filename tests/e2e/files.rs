//! The Parquet sink.

use std::fs;

use crate::harness::*;

const PARQUET: &str = "type: parquet, path: lake";

#[test]
fn a_value_that_parquet_cannot_hold_names_the_option_that_maps_it() {
    SOURCE.create(
        "zero",
        "CREATE TABLE t (id INT PRIMARY KEY, d DATE NOT NULL, ts TIMESTAMP NULL, t TIME);
         INSERT INTO t VALUES (1, '2024-02-29', '2025-01-01 12:00:00', '01:02:03'), (4812, '0000-00-00', 0, '-25:00:00')",
    );
    let job = Job::new("zero.t", PARQUET, "");
    job.run().fails(&[
        "error: zero.t.d holds '0000-00-00' (id = 4812), which Parquet cannot store",
        "`zero-dates: null`",
    ]);
    assert!(job.path("lake/zero/t").is_dir() && files_in(&job.path("lake")).is_empty());
    job.edit("lake", "lake, zero-dates: null");
    job.run().fails(&["zero.t.t holds '-25:00:00' (id = 4812)", "`times: micros`"]);
    job.edit("lake", "lake, times: micros");
    assert_eq!(job.run().succeeds().json()["tables"][0]["altered_values"], 2);
    let rows = "1\t2024-02-29\t2025-01-01 12:00:00\t3723000000\n4812\tNULL\tNULL\t-90000000000";
    assert_eq!(job.duckdb("FROM 'zero/t/*.parquet' ORDER BY id"), rows);
}

#[test]
fn files_are_compressed_rolled_by_size_and_added_beside_old_ones() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, v CHAR(64), at TIME(3));";
    SOURCE.create(
        "rolled",
        &format!("{table} {}", fill("t", 100_000, "i, SHA2(i, 256), SEC_TO_TIME(i / 8)")),
    );
    for (setting, codec) in [
        ("", "SNAPPY"),
        (", compression: snappy", "SNAPPY"),
        (", compression: zstd", "ZSTD"),
        (", compression: none", "UNCOMPRESSED"),
    ] {
        let job =
            Job::new("rolled.t", &format!("{PARQUET}, file-size: 1MB{setting}"), "pipeline: {}");
        job.run().succeeds();
        let sizes: Vec<_> =
            files_in(&job.path("lake")).iter().map(|file| file.metadata().unwrap().len()).collect();
        assert!(sizes.len() >= 3 && sizes.iter().all(|size| *size < 2 << 20), "{sizes:?}");
        // By default, the hashes may be left uncompressed.
        let columns = if setting.is_empty() { "WHERE path_in_schema <> 'v'" } else { "" };
        let codecs =
            format!("SELECT DISTINCT compression FROM parquet_metadata('rolled/t/*') {columns}");
        assert_eq!(job.duckdb(&codecs), codec);
        if setting.is_empty() {
            job.assert_output_equals("parquet", SOURCE, "rolled");
            job.edit("sink: {", "sink: { save-mode: keep-schema-and-data,");
            job.run().ends_with(0, &["has files already"]);
            assert_eq!(job.duckdb("SELECT COUNT(*) FROM 'rolled/t/*.parquet'"), "200000");
        }
    }
}

#[test]
fn a_stopped_or_killed_job_publishes_nothing_and_the_next_cleans_up() {
    SOURCE.create("stopped", &format!("CREATE TABLE log (n INT); CREATE TABLE t (id INT PRIMARY KEY); {} INSERT INTO t VALUES (1); ANALYZE TABLE log", fill("log", 50_000, "i")));
    let rule = format!(
        "transform: [{{ source-table: stopped.t, component: {}, config: spins, limits: {{ timeout: 1h }} }}]",
        guest("faulty_transform")
    );
    let job = Job::new(r"stopped.\.*", PARQUET, &rule);
    let is_staged = |file: &std::path::PathBuf| file.extension().unwrap() == "staged";
    for signal in ["-INT", "-TERM", "-KILL"] {
        let child = job.start(&["run"]);
        wait_until("a file is staged", || !files_in(&job.path("lake")).is_empty());
        crate::harness::signal(child.id(), signal);
        let outcome = Outcome::from(child);
        let left = files_in(&job.path("lake"));
        if signal == "-KILL" {
            assert!(!left.is_empty() && left.iter().all(is_staged));
        } else {
            outcome.fails(&["error: interrupted"]);
            assert!(left.is_empty());
        }
    }
    job.edit(&rule, "");
    job.run().succeeds();
    assert!(!files_in(&job.path("lake")).iter().any(is_staged));
    job.assert_output_equals("parquet", SOURCE, "stopped");
    job.edit("sink: {", "sink: { save-mode: keep-schema-and-data,");
    job.run().refuses(&["stopped.log has no key and has rows already"]);
}

#[test]
fn the_renames_of_a_committed_manifest_are_finished() {
    SOURCE.create("recover", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let job = Job::new("recover.t", PARQUET, "");
    let staging = job.path("lake/.millrace-staging/1-1");
    fs::create_dir_all(&staging).unwrap();
    fs::write(staging.join("1.staged"), "rows").unwrap();
    let manifest = |version: u32, to: &str| {
        let renames = format!(
            r#"[{{"from": "0.staged", "to": "old/t/done.parquet"}}, {{"from": "1.staged", "to": "{to}"}}]"#
        );
        fs::write(
            staging.join("manifest.json"),
            format!(r#"{{"format_version": {version}, "renames": {renames}}}"#),
        )
        .unwrap();
    };
    manifest(3, "old/t/left.parquet");
    job.run().refuses(&["has format 3", "upgrade"]);
    manifest(1, "../left.parquet");
    job.run().refuses(&["damaged"]);
    manifest(1, "old/t/left.parquet");
    job.run().succeeds();
    assert_eq!(fs::read_to_string(job.path("lake/old/t/left.parquet")).unwrap(), "rows");
    assert!(!staging.exists());
}

#[test]
fn partitions_are_hive_folders_with_escaped_names_and_values() {
    SOURCE.create(
        "parted",
        "CREATE TABLE t (id INT PRIMARY KEY, `a/b` VARCHAR(300), d DATE); CREATE TABLE plain (id INT); \
         INSERT INTO t VALUES (1, '../x=y %', '2024-02-29'), (2, NULL, '2024-02-29'), (3, 'NULL', NULL), (4, 'é', NULL)",
    );
    let job = Job::new(
        r"parted.\.*",
        PARQUET,
        "transform: [{ source-table: parted.t, partition-keys: 'a/b, D' }]",
    );
    job.run().succeeds();
    let folders = files_in(&job.path("lake/parted/t")).into_iter().map(|file| {
        file.parent()
            .unwrap()
            .strip_prefix(job.path("lake/parted/t"))
            .unwrap()
            .display()
            .to_string()
    });
    assert_eq!(
        folders.collect::<Vec<_>>(),
        [
            "a%2Fb=%4EULL/d=__HIVE_DEFAULT_PARTITION__",
            "a%2Fb=..%2Fx%3Dy%20%25/d=2024-02-29",
            "a%2Fb=__HIVE_DEFAULT_PARTITION__/d=2024-02-29",
            "a%2Fb=é/d=__HIVE_DEFAULT_PARTITION__"
        ]
    );
    assert_eq!(job.duckdb("SELECT id, \"a/b\" FROM read_parquet('parted/t/**/*.parquet', hive_partitioning = true) WHERE d = '2024-02-29' ORDER BY id"), "1\t../x=y %\n2\tNULL");
    job.verify(&[]).found(0);

    SOURCE.sql("UPDATE parted.t SET `a/b` = REPEAT('x', 300) WHERE id = 4");
    job.edit("path: lake", "path: lake, save-mode: drop-schema");
    job.run().fails(&["(id = 4), which is too long for the name of a folder"]);
    job.edit("drop-schema", "drop-schema, partition-keys: d");
    job.run().refuses(&["parted.plain has no column `d`", "`overrides`"]);
}

#[test]
fn csv_tells_null_from_empty_text_and_jsonl_keeps_every_digit() {
    SOURCE.create(
        "textual",
        "CREATE TABLE t (id BIGINT UNSIGNED, `s;` TEXT, d DECIMAL(30,2), b BLOB, j JSON); \
         INSERT INTO t VALUES (~0, 'a;\"b\"\\n', 1.5, x'00ff', 'null'), (1, '', NULL, '', NULL)",
    );
    let written = |sink: &str| {
        let job = Job::new("textual.t", sink, "");
        job.run().succeeds();
        job.verify(&[]).found(0);
        fs::read_to_string(&files_in(&job.path("lake"))[0]).unwrap()
    };
    assert_eq!(
        written("type: csv, path: lake, delimiter: ';'"),
        "id;\"s;\";d;b;j\n18446744073709551615;\"a;\"\"b\"\"\n\";1.50;AP8=;null\n1;\"\";;\"\";\n"
    );
    assert_eq!(
        written("type: jsonl, path: lake"),
        concat!(
            r#"{"id":18446744073709551615,"s;":"a;\"b\"\n","d":"1.50","b":"AP8=","j":"null"}"#,
            "\n",
            r#"{"id":1,"s;":"","d":null,"b":"","j":null}"#,
            "\n"
        )
    );
}

#[test]
fn s3_takes_large_files_says_what_is_wrong_and_fences_an_old_run() {
    SOURCE.create(
        "bucketed",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, p CHAR(3), b BLOB); {}",
            fill("t", 20_000, "i, 'a/%', RANDOM_BYTES(1000)")
        ),
    );
    let job = Sink::S3.following("bucketed.t", "partition-keys: p, flush-interval: 0s", "");
    for (from, to, words) in [
        ("${S3_SECRET}", "wrong-secret", "SignatureDoesNotMatch"),
        ("s3://lake", "s3://no-lake", "the bucket exists"),
    ] {
        job.edit(from, to);
        assert!(!job.run().ends_with(2, &[words]).stderr.contains("wrong-secret"));
        job.edit(to, from);
    }
    let objects = || job.read("objects", Sink::S3, &[]);
    job.edit("BATCH", "STREAMING");
    let old = job.start(&["run"]);
    wait_until("the copy is there", || {
        objects().contains("bucketed/t/p=a%2F%25/part-") && !objects().contains("staging")
    });
    job.edit("STREAMING", "BATCH");
    signal(old.id(), "-STOP");
    SOURCE.sql("DELETE FROM bucketed.t WHERE id < 5");
    job.run().succeeds();
    signal(old.id(), "-CONT");
    Outcome::from(old).fails(&["another run has taken this job over"]);
    job.run().succeeds();
    assert_eq!(
        job.read("query", Sink::S3, &["SELECT count(*) FROM 'bucketed/t/**/*.parquet'"]),
        "20004"
    );
    Sink::S3.assert_equals(&job, SOURCE, &["bucketed".into()]);
}
