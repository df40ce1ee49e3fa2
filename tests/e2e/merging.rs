//! Shards that feed one target.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::harness::*;

fn merge(database: &str, sink: &str, route: &str) -> Job {
    TARGET.drop(database);
    let route = format!(
        r"route: [{{ source-table: '{database}.\.*', sink-table: {database}.merged {route} }}]"
    );
    Job::new(&format!(r"{database}.\.*"), sink, &route)
}

/// Makes a shard for each type, whose column `v` holds that type's values.
fn create_shards(database: &str, shards: &[(&str, &[&str])]) {
    let tables = shards.iter().enumerate().map(|(shard, (data_type, values))| {
        let rows: Vec<_> = values.iter().enumerate().map(|(row, value)| format!("({}, {value})", shard * 10 + row)).collect();
        format!("CREATE TABLE s{shard} (id INT PRIMARY KEY, v {data_type} NOT NULL); INSERT INTO s{shard} VALUES {};", rows.join(", "))
    });
    SOURCE.create(database, &tables.collect::<String>());
}

#[test]
fn the_merged_type_is_the_narrowest_that_holds_every_value() {
    type Shards<'a> = &'a [(&'a str, &'a [&'a str])];
    let cases: &[(Shards, &str, &str)] = &[
        (
            &[("INT", &["-2147483648"]), ("INT UNSIGNED", &["4294967295"])],
            "bigint",
            "-2147483648,4294967295",
        ),
        (&[("TINYINT", &["-1"]), ("SMALLINT UNSIGNED", &["65535"])], "mediumint", "-1,65535"),
        (
            &[("BIGINT", &["-1"]), ("BIGINT UNSIGNED", &["18446744073709551615"])],
            "decimal(20,0)",
            "-1,18446744073709551615",
        ),
        (
            &[("DECIMAL(10,2)", &["-99999999.99"]), ("DECIMAL(8,4)", &["0.0001"])],
            "decimal(12,4)",
            "-99999999.9900,0.0001",
        ),
        (
            &[("INT", &["-1"]), ("INT UNSIGNED", &["2"]), ("DECIMAL(5,2)", &["0.5"])],
            "decimal(12,2)",
            "-1.00,2.00,0.50",
        ),
        (
            &[("DECIMAL(38,0)", &["-7"]), ("DECIMAL(3,3)", &["0.125"])],
            "decimal(41,3)",
            "-7.000,0.125",
        ),
        (&[("SMALLINT", &["-32768"]), ("FLOAT", &["0.5"])], "float", "-32768,0.5"),
        (
            &[("INT", &["2147483647"]), ("FLOAT", &["0.1"])],
            "double",
            "2147483647,0.10000000149011612",
        ),
        (&[("CHAR(2)", &["'a'"]), ("VARCHAR(5)", &["'b '"])], "varchar(5)", "a,b "),
        (
            &[("VARCHAR(9) CHARSET latin1", &["'€'"]), ("VARCHAR(3) CHARSET gbk", &["'数'"])],
            "varchar(9)",
            "€,数",
        ),
        (&[("TEXT CHARSET latin1", &["'é'"]), ("VARCHAR(3)", &["'😀'"])], "mediumtext", "é,😀"),
        (&[("ENUM('a','b')", &["'b'"]), ("ENUM('c','a')", &["'c'"])], "enum('a','b','c')", "b,c"),
        (&[("ENUM('a')", &["'a'"]), ("ENUM('A')", &["'A'"])], "varchar(1)", "a,A"),
        (
            &[("ENUM('é') CHARSET latin1", &["'é'"]), ("VARCHAR(4) CHARSET latin1", &["'€'"])],
            "varchar(4)",
            "é,€",
        ),
        (&[("SET('a','b')", &["'a,b'"]), ("SET('b','a')", &["'b,a'"])], "varchar(3)", "a,b,b,a"),
        (&[("BINARY(1)", &["'a'"]), ("BINARY(2)", &["'bc'"])], "varbinary(2)", "a,bc"),
        (
            &[("DATE", &["'2025-01-00'"]), ("DATETIME(2)", &["'2025-01-02 03:04:05.06'"])],
            "datetime(2)",
            "2025-01-00 00:00:00.00,2025-01-02 03:04:05.06",
        ),
        (
            &[("TIME", &["'-100:00:00'"]), ("TIME(3)", &["'00:00:00.001'"])],
            "time(3)",
            "-100:00:00.000,00:00:00.001",
        ),
    ];
    for (shards, merged, values) in cases {
        create_shards("widen", shards);
        merge("widen", &TARGET.keys(), "").run().succeeds();
        assert_eq!(TARGET.columns("widen.merged"), format!("id int, v {merged}"));
        assert_eq!(
            TARGET.sql("SELECT v FROM widen.merged ORDER BY id").replace('\n', ","),
            *values
        );
    }
}

#[test]
fn random_sets_of_exact_numbers_merge_without_loss() {
    let types: &[(&str, &[&str])] = &[
        ("TINYINT", &["-128", "127"]),
        ("TINYINT UNSIGNED", &["255"]),
        ("MEDIUMINT", &["-8388608", "8388607"]),
        ("MEDIUMINT UNSIGNED", &["16777215"]),
        ("INT UNSIGNED", &["4294967295"]),
        ("BIGINT", &["-9223372036854775808", "9223372036854775807"]),
        ("BIGINT UNSIGNED", &["18446744073709551615"]),
        ("DECIMAL(2,2)", &["-0.99"]),
        ("DECIMAL(31,30)", &["9.999999999999999999999999999999"]),
        ("DECIMAL(35,0)", &["-99999999999999999999999999999999999"]),
    ];
    let mut random = SmallRng::seed_from_u64(2);
    for _ in 0..15 {
        let count = random.random_range(2..5);
        let shards: Vec<_> = types.choose_multiple(&mut random, count).copied().collect();
        create_shards("random", &shards);
        merge("random", &TARGET.keys(), "").run().succeeds();
        let select = |table: &str| {
            format!("SELECT id, CAST(v AS DECIMAL(65, 30)) FROM random.{table} ORDER BY id;")
        };
        let expected =
            SOURCE.sql(&(0..count).map(|shard| select(&format!("s{shard}"))).collect::<String>());
        assert_eq!(TARGET.sql(&select("merged")), expected, "{shards:?}");
    }
}

#[test]
fn shards_without_a_common_type_or_key_are_refused_by_name() {
    for (a, b) in [
        ("BIGINT", "DOUBLE"),
        ("DECIMAL(5,2)", "FLOAT"),
        ("INT", "VARCHAR(20)"),
        ("DATETIME", "TIMESTAMP"),
        ("DECIMAL(65,0)", "DECIMAL(2,1)"),
    ] {
        SOURCE.create("unmergeable", &format!("CREATE TABLE a (id INT PRIMARY KEY, v {a}); CREATE TABLE b (id INT PRIMARY KEY, v {b})"));
        merge("unmergeable", &TARGET.keys(), "")
            .run()
            .refuses(&["`v`", &format!("{a} in unmergeable.a and {b} in unmergeable.b")]);
    }
    SOURCE.create("unmergeable", "CREATE TABLE a (id INT PRIMARY KEY, v INT); CREATE TABLE b (id INT, v INT, PRIMARY KEY (id, v))");
    merge("unmergeable", &TARGET.keys(), "")
        .run()
        .refuses(&["unmergeable.a has key (id), but unmergeable.b has key (id, v)"]);
    assert!(!TARGET.has_database("unmergeable"));
}

#[test]
fn columns_are_united_and_unique_keys_become_plain() {
    SOURCE.create(
        "united",
        "CREATE TABLE a (id INT PRIMARY KEY, email VARCHAR(9) NOT NULL UNIQUE, old INT NOT NULL);
         CREATE TABLE b (EMAIL VARCHAR(9) NOT NULL UNIQUE, id INT PRIMARY KEY, new DATE NOT NULL);
         INSERT INTO a VALUES (1, 'same', 5); INSERT INTO b VALUES ('same', 2, '2025-01-01'); ANALYZE TABLE a, b",
    );
    let job = merge("united", &TARGET.keys(), "");
    insta::assert_snapshot!(job.plan().succeeds().stdout.replace(&TARGET.port(), "PORT"));
    assert!(!TARGET.has_database("united"));
    job.run().succeeds();
    assert_eq!(
        TARGET.sql("SELECT * FROM united.merged"),
        "1\tsame\t5\tNULL\n2\tsame\tNULL\t2025-01-01"
    );
}

#[test]
fn a_key_from_two_shards_stops_the_job_until_shard_column_is_set() {
    let tables = "CREATE TABLE a (id INT PRIMARY KEY, v INT); CREATE TABLE b (id BIGINT PRIMARY KEY, v INT);";
    SOURCE.create(
        "collide",
        &format!("{tables} {} {}", fill("a", 30_000, "i, 1"), fill("b", 30_000, "i + 29999, 2")),
    );
    let words =
        ["collide.a and collide.b both give collide.merged the key (id = 30000)", "shard-column"];
    for sink in [&TARGET.keys(), "type: sqlite, path: out.db", "type: parquet, path: lake"] {
        let job = merge("collide", sink, "");
        job.run().fails(&words);
        job.run().fails(&words);
    }
    let job = merge("collide", &TARGET.keys(), ", shard-column: origin");
    for _ in 0..2 {
        job.run().succeeds();
        assert_eq!(TARGET.sql("SELECT COUNT(*) FROM collide.merged"), "60000");
        assert_eq!(
            TARGET.sql("SELECT origin, v FROM collide.merged WHERE id = 30000 ORDER BY v"),
            "collide.a\t1\ncollide.b\t2"
        );
    }
    merge("collide", &TARGET.keys(), ", shard-column: V")
        .run()
        .refuses(&["has a column `V` already"]);
}

#[test]
fn keys_collide_exactly_when_the_target_takes_them_for_equal() {
    for (column, key, a, b, collide) in [
        ("VARCHAR(9) COLLATE utf8mb4_0900_ai_ci", "k", "straße", "STRASSE", true),
        ("VARCHAR(9) COLLATE utf8mb4_0900_ai_ci", "k", "a", "a ", false),
        ("VARCHAR(9) COLLATE utf8mb4_bin", "k", "a", "a ", true),
        ("VARCHAR(9) COLLATE utf8mb4_bin", "k", "a", "A", false),
        ("VARCHAR(9) COLLATE latin1_swedish_ci", "k", "é", "E", true),
        ("VARCHAR(9) COLLATE utf16_general_ci", "k", "", " ", true),
        ("VARBINARY(9)", "k(2)", "abc", "abd", true),
        ("VARCHAR(9)", "k(2)", "ééc", "éèd", true),
    ] {
        let shard = |name: &str, value: &str| {
            format!(
                "CREATE TABLE {name} (k {column}, PRIMARY KEY ({key})); INSERT INTO {name} VALUES ('{value}');"
            )
        };
        SOURCE.create("folded", &(shard("a", a) + &shard("b", b)));
        let outcome = merge("folded", &TARGET.keys(), "").run();
        if collide {
            outcome.fails(&["both give folded.merged the key"]);
        } else {
            outcome.succeeds();
            assert_eq!(TARGET.sql("SELECT COUNT(*) FROM folded.merged"), "2");
        }
    }
}
