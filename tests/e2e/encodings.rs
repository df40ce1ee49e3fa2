//! Parquet columns that are stored by differences, as other readers find them.

use crate::harness::*;

const COLUMNS: &str = "id, small, big, wide, price, day, token, label, kind";

/// The first rows choose the encodings. Later ones jump between the ends of each type.
fn copied(database: &str, options: &str) -> Job {
    let value = |rising: &str, low: &str, high: &str| {
        format!("IF(i < 9000, {rising}, IF(i % 2, {low}, {high}))")
    };
    let values = [
        "i".into(),
        value("i", "-2147483648", "2147483647"),
        value("i * 1000", "-9223372036854775808", "9223372036854775807"),
        value("i", "0", "18446744073709551615"),
        value("i / 100", "-9999999999999999.99", "9999999999999999.99"),
        value("DATE '2000-01-01' + INTERVAL i DAY", "'1600-01-01'", "'9999-12-31'"),
        value("MD5(i)", "NULL", "'x'"),
        value("CONCAT('the order of número ', i)", "NULL", "REPEAT('é', 90)"),
        "i % 3".into(),
    ];
    SOURCE.create(
        database,
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, small INT, big BIGINT, wide BIGINT UNSIGNED, price DECIMAL(18, 2), \
             day DATE, token CHAR(32), label VARCHAR(90), kind INT); {}",
            fill("t", 10_000, &values.join(", "))
        ),
    );
    let job =
        Sink::Parquet.snapshot(&format!("{database}.t"), options, "pipeline: { parallelism: 1 }");
    job.run().succeeds();
    job
}

#[test]
fn columns_are_stored_by_their_values_and_no_larger() {
    let storage = |job: &Job, database: &str, what: &str| {
        job.duckdb(&format!("SELECT {what} FROM parquet_metadata('{database}/t/*.parquet') WHERE path_in_schema <> 'label'"))
    };
    let (chosen, plain) = (copied("encoded", ""), copied("unencoded", "encodings: plain"));
    Sink::Parquet.assert_equals(&chosen, SOURCE, &["encoded".into()]);
    chosen.verify(&["--strict"]).found(0);
    let ways = "path_in_schema, regexp_extract(encodings, 'DELTA_[BL]|DICTIONARY'), compression";
    let by_differences =
        ["big", "day", "id", "price", "small", "wide"].map(|name| format!("{name} DELTA_B SNAPPY"));
    let others = "kind DICTIONARY SNAPPY\ntoken DELTA_L UNCOMPRESSED";
    assert_eq!(
        sorted(&storage(&chosen, "encoded", ways)),
        sorted(&format!("{}\n{others}", by_differences.join("\n")))
    );
    assert_eq!(
        storage(&plain, "unencoded", "DISTINCT encodings LIKE '%DELTA%', compression"),
        "False\tSNAPPY"
    );
    let bytes = |job, database| {
        storage(job, database, "sum(total_compressed_size)").parse::<u64>().unwrap()
    };
    assert!(bytes(&chosen, "encoded") < bytes(&plain, "unencoded"));
}

#[test]
#[ignore = "needs Spark; `just interop` runs it"]
fn spark_reads_each_encoding() {
    let job = copied("encoded_for_spark", "");
    let query = format!(
        "SELECT {COLUMNS} FROM parquet.`{}`",
        job.path("lake/encoded_for_spark/t").display()
    );
    let expected = SOURCE.sql(&format!("SELECT {COLUMNS} FROM encoded_for_spark.t"));
    assert_eq!(sorted(&job.read("spark", Sink::Parquet, &[&query])), sorted(&expected));
}

#[test]
fn wide_or_interleaved_tables_keep_whole_row_groups() {
    let columns = String::from_iter((0..40).map(|index| format!(", c{index} BIGINT")));
    let values = String::from_iter((0..40).map(|index| format!(", i * {}", index + 2)));
    let rows = fill("t", 18_000, &format!("i, i % 3{values}"));
    SOURCE.create(
        "encoded_wide",
        &format!("CREATE TABLE t (id INT PRIMARY KEY, part INT{columns}); {rows}"),
    );
    for (options, files) in [("", "*"), ("partition-keys: part", "*/*")] {
        let job = Sink::Parquet.snapshot("encoded_wide.t", options, "pipeline: { parallelism: 1 }");
        job.run().succeeds();
        let groups = format!(
            "SELECT max(num_row_groups) FROM parquet_file_metadata('encoded_wide/t/{files}.parquet')"
        );
        assert!(job.duckdb(&groups).parse::<u32>().unwrap() <= 2, "with `{options}`");
    }
}
