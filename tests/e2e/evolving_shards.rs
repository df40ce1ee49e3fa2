//! Schema changes of tables that are merged into one target.

use crate::evolution::{copied, rows};
use crate::harness::*;

const SHARDS: &str = "CREATE TABLE s1 (id INT PRIMARY KEY, v INT NOT NULL); CREATE TABLE s2 LIKE s1; \
    INSERT INTO s1 VALUES (1, 1); INSERT INTO s2 VALUES (2, 2);";

fn route(database: &str, more: &str) -> String {
    format!(r"route: [{{ source-table: '{database}.\.*', sink-table: {database}.merged, {more} }}]")
}

#[test]
fn shards_change_at_different_times_and_the_target_only_widens() {
    for (database, shard_column) in [("uneven", ""), ("uneven_apart", "shard-column: shard")] {
        let job = copied(database, SHARDS, "evolve", "", &route(database, shard_column));
        let step = |statements: &str| {
            SOURCE.sql(&format!("USE {database}; {statements}"));
            let read = job.run().succeeds().json()["rows_read"].as_u64().unwrap();
            (
                TARGET
                    .sql(&format!("SELECT id, v, c FROM {database}.merged ORDER BY id"))
                    .replace(['\t', '\n'], " "),
                read,
            )
        };
        // Only the shard's name tells which rows get the default; without it they are copied.
        let copies = u64::from(shard_column.is_empty());
        assert_eq!(
            step("ALTER TABLE s1 ADD c INT NOT NULL DEFAULT 5, MODIFY v BIGINT"),
            ("1 1 5 2 2 NULL".into(), copies)
        );
        assert_eq!(
            step("ALTER TABLE s2 ADD c INT NOT NULL DEFAULT 6"),
            ("1 1 5 2 2 6".into(), copies)
        );
        let widened = step(
            "ALTER TABLE s1 DROP v; ALTER TABLE s2 MODIFY v TINYINT; CREATE TABLE s3 (id INT PRIMARY KEY, c DECIMAL(3,1)); INSERT INTO s3 VALUES (3, 0.5)",
        );
        assert_eq!(widened, ("1 1 5.0 2 2 6.0 3 NULL 0.5".into(), 1));
        assert!(TARGET.columns(&format!("{database}.merged")).contains("v bigint NULL"));
        SOURCE.sql(&format!("ALTER TABLE {database}.s2 MODIFY c CHAR(3)"));
        job.run().fails(&["no type holds every value of `c`"]);
    }
}

#[test]
fn a_shard_never_takes_the_rows_of_another_with_it() {
    let changes = "TRUNCATE s1; INSERT INTO s1 VALUES (1, 10), (3, 3); CREATE TABLE s4 LIKE s1; INSERT INTO s4 VALUES (4, 4); DROP TABLE s4";
    let job =
        copied("shard_gone", SHARDS, "evolve", "", &route("shard_gone", "shard-column: shard"));
    SOURCE.sql(&format!("USE shard_gone; {changes}; RENAME TABLE s2 TO s5"));
    job.run().succeeds();
    assert_eq!(
        rows("shard_gone.merged"),
        "1 10 shard_gone.s1; 2 2 shard_gone.s5; 3 3 shard_gone.s1"
    );

    let job = copied("shard_swept", SHARDS, "evolve", "", &route("shard_swept", ""));
    SOURCE.sql(&format!(
        "USE shard_swept; {changes}; RENAME TABLE s2 TO s5; UPDATE s5 SET v = 20; DROP TABLE s1"
    ));
    job.run().succeeds();
    assert_eq!(rows("shard_swept.merged"), "2 20");
    SOURCE.sql("TRUNCATE shard_swept.s5");
    job.run().succeeds();
    assert_eq!(rows("shard_swept.merged"), "");
}

#[test]
fn a_second_shard_takes_the_unique_key_away() {
    let table = "CREATE TABLE s1 (id INT PRIMARY KEY, v INT UNIQUE); INSERT INTO s1 VALUES (1, 1)";
    let job = copied("joined", table, "evolve", "", &route("joined", ""));
    SOURCE.sql("USE joined; CREATE TABLE s2 LIKE s1; INSERT INTO s2 VALUES (2, 1)");
    job.run().succeeds();
    assert_eq!(rows("joined.merged"), "1 1; 2 1");
}

#[test]
fn keyless_shards_are_copied_again_together() {
    let tables = "CREATE TABLE s1 (id INT, v INT); CREATE TABLE s2 LIKE s1; INSERT INTO s1 VALUES (1, 1), (1, 1); INSERT INTO s2 VALUES (2, 2)";
    let job = copied("bags", tables, "evolve", "", &route("bags", ""));
    SOURCE.sql("USE bags; ALTER TABLE s1 DROP v, ADD c INT DEFAULT 3; DELETE FROM s1 LIMIT 1; INSERT INTO s2 VALUES (4, 4)");
    job.run().succeeds();
    assert_eq!(rows("bags.merged"), "1 NULL 3; 2 2 NULL; 4 4 NULL");
}
