//! The ways that a sink takes only when there is much of something. `just bench shapes` times them.

use serde_json::Value;

use crate::harness::*;

/// Many partition values, with the rows of each far apart.
fn interleaved(database: &str) {
    let rows = fill("t", 40_000, "i, i % 300");
    SOURCE.create(database, &format!("CREATE TABLE t (id INT PRIMARY KEY, p INT); {rows}"));
}

#[test]
fn each_writer_makes_one_file_for_a_partition() {
    interleaved("many_parts");
    let files = Sink::Parquet.snapshot("many_parts.t", "partition-keys: p", "");
    files.run().succeeds();
    assert!((300..=3 * 300).contains(&files_in(&files.path("lake")).len()));
    let totals = "SELECT count(*), count(DISTINCT id), sum(id * p) FROM";
    assert_eq!(
        files.duckdb(&format!(
            "{totals} read_parquet('many_parts/t/*/*.parquet', hive_partitioning = true)"
        )),
        SOURCE.sql(&format!("{totals} many_parts.t"))
    );

    let job =
        Sink::Iceberg.snapshot("many_parts.t", "partition.key: 'many_parts.t:bucket[64](id)'", "");
    job.run().succeeds();
    let facts: Value =
        serde_json::from_str(&job.read("facts", Sink::Iceberg, &["many_parts", "t"])).unwrap();
    assert!((64..=3 * 64).contains(&facts["files"].as_u64().unwrap()), "{}", facts["files"]);
    Sink::Iceberg.assert_equals(&job, SOURCE, &["many_parts".into()]);
}

#[test]
fn many_deletes_from_a_table_without_a_key_leave_the_right_copies() {
    for sink in [Sink::MySql, Sink::Sqlite, Sink::Postgres] {
        let database = sink.database("many_deletes");
        // Each row is there four times. Some differ only in case, in a space, in NULL or in a float's last digit.
        let values = "i DIV 24, ELT(1 + i % 6, 'a', 'A', 'a ', '', NULL, 'a'), IF(i % 6 = 5, 1.0000001, 1), \
            CAST(i DIV 24 AS JSON), b'101', '2024-01-01 00:00:00.5', 1.5, x'00'";
        let columns = "n INT, v VARCHAR(5), f FLOAT, j JSON, b BIT(3), at TIMESTAMP(1) NULL, d DECIMAL(4,2), y BLOB";
        SOURCE.create(
            &database,
            &format!("CREATE TABLE t ({columns}); {}", fill("t", 12_000, values)),
        );
        let job = sink.following(&format!("{database}.t"), "", "");
        job.run().succeeds();
        SOURCE.sql(&format!(
            "USE {database}; BEGIN; DELETE FROM t WHERE v = BINARY 'a' AND n % 3 = 0; DELETE FROM t WHERE n % 3 = 1 ORDER BY RAND(1) LIMIT 900; \
             INSERT INTO t SELECT * FROM t WHERE n = 2; UPDATE t SET n = n + 3 WHERE n % 3 = 2 AND f = 1 LIMIT 500; COMMIT"
        ));
        job.run().succeeds();
        sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
        job.verify(&[]).found(0);
    }
}

#[test]
fn verify_counts_the_copies_of_a_row() {
    SOURCE.create("many_equal", &format!("CREATE TABLE t (v INT); {}", fill("t", 30_000, "i = 1")));
    let job = Sink::Sqlite.snapshot("many_equal.t", "name: out", "");
    job.run().succeeds();
    job.verify(&[]).found(0);
    job.sqlite("UPDATE many_equal_t SET v = 1 WHERE rowid IN (SELECT rowid FROM many_equal_t WHERE v = 0 LIMIT 7)");
    assert_eq!(job.verify(&[]).found(3), [7, 7, 0]);
    job.verify(&["--repair"]);
    job.assert_output_equals("sqlite", SOURCE, "many_equal");
}

#[test]
fn iceberg_replaces_more_keys_than_it_holds_in_memory() {
    let rows = fill("t", 420_000, "i, 0");
    SOURCE.create("many_keys", &format!("CREATE TABLE t (id INT PRIMARY KEY, v INT); {rows}"));
    let job = Sink::Iceberg.snapshot("many_keys.t", "name: lake", "");
    job.run().succeeds();
    SOURCE.sql("SET sql_log_bin = 0; UPDATE many_keys.t SET v = 1 WHERE id % 1000 = 0");
    job.edit("name: lake", "save-mode: keep-schema-and-data");
    job.run().succeeds();
    assert_eq!(job.verify(&[]).found(0), [0, 0, 0]);
}

#[test]
fn a_checkpoint_of_many_tables_is_kept_in_parts_and_goes_on() {
    let columns =
        Vec::from_iter((0..30).map(|n| format!("a_column_with_a_long_name_{n} INT"))).join(", ");
    for sink in [Sink::Parquet, Sink::S3, Sink::Iceberg] {
        let database = sink.database("many_tables");
        let tables = (0..12).map(|n| format!("CREATE TABLE t{n} (id INT PRIMARY KEY, {columns});"));
        SOURCE.create(&database, &String::from_iter(tables));
        let job = sink.following(&format!(r"{database}.\.*"), "", "");
        for round in 0..3 {
            job.run().succeeds();
            let changes = (round * 4..12).map(|n| format!("ALTER TABLE t{n} ADD c{round} INT; INSERT INTO t{n} (id, c{round}) VALUES ({round}, 1);"));
            SOURCE.sql(&format!("USE {database}; {}", String::from_iter(changes)));
        }
        SOURCE.sql(&format!("DROP TABLE {database}.t0"));
        assert_eq!(job.run().succeeds().json()["rows_read"], 4);
        assert_eq!(job.run().succeeds().json()["rows_read"], 0);
        job.verify(&[]).found(0);
        if sink == Sink::Parquet {
            let file = job.path(&format!("lake/.millrace-jobs/{}.parquet.json", job.name()));
            assert!(file.metadata().unwrap().len() < 24_000);
            assert!(!files_in(&file.with_extension("old")).is_empty());
        }
    }
}
