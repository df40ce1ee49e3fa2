//! Random transactions, kills, replays and changes of parallelism. MySQL itself is the model: it
//! computes what each target must hold. `just soak` runs the same for longer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::*;

const TABLES: &str = "
    CREATE TABLE plain (id INT PRIMARY KEY, seat INT UNIQUE, v INT);
    CREATE TABLE words (k VARCHAR(9) PRIMARY KEY, v INT);
    CREATE TABLE bag (v INT);
    CREATE TABLE shifty (id INT PRIMARY KEY, v INT, a INT, b VARCHAR(9));
    CREATE TABLE side (id INT PRIMARY KEY, v INT);
    CREATE TABLE posts (id INT PRIMARY KEY, region CHAR(2), tags JSON);";

/// Each target with its columns, and the query that gives its rows from the source.
fn expectations() -> [(&'static str, &'static str, String); 5] {
    let posts = |condition: &str| {
        format!(
            "SELECT id, region, tag, n - 1 FROM posts, JSON_TABLE(tags, '$[*]' COLUMNS (n FOR ORDINALITY, tag INT PATH '$')) j WHERE {condition}"
        )
    };
    [
        ("plain", "id, seat, v", "TABLE plain".into()),
        ("words", "k, v", "TABLE words".into()),
        ("bag", "v", "TABLE bag".into()),
        ("eu", "id, region, tags, tags_index", posts("region = 'eu'")),
        ("rest", "id, region, tags, tags_index", posts("region <> 'eu'")),
    ]
}

fn transaction(random: &mut SmallRng) -> String {
    let statements = (0..random.random_range(1..6)).map(|_| {
        let [a, b, c] = [(); 3].map(|()| random.random_range(0..40));
        let (id, word) = (a * 500 + 1, format!("{}{}", ["e", "E", "é"][b % 3], a % 9));
        match random.random_range(0..14) {
            0 => format!("REPLACE INTO plain VALUES ({id}, -{b}, {c});"),
            1 => format!("UPDATE IGNORE plain SET id = {} WHERE id = {id};", b * 500 + 1),
            2 => format!("UPDATE plain SET seat = NULL WHERE seat = -{b}; UPDATE plain SET seat = -{b} WHERE id = {id};"),
            3 => format!("DELETE FROM plain WHERE id = {id} + {c};"),
            4 => format!("REPLACE INTO words VALUES ('{word}', {c});"),
            5 => format!("UPDATE words SET k = UPPER(k) WHERE v < {c}; DELETE FROM words WHERE k = '{word}';"),
            6 => format!("INSERT INTO bag VALUES ({}), ({});", a % 5, b % 5),
            7 => format!("UPDATE bag SET v = {} WHERE v = {} LIMIT 1; DELETE FROM bag WHERE v = {} LIMIT 2;", a % 5, b % 5, c % 5),
            8 => format!("REPLACE INTO posts VALUES ({a}, '{}', '{:?}');", ["eu", "us"][b % 2], &[a, b, c][..c % 4]),
            9 => format!("UPDATE posts SET region = IF(region = 'eu', 'us', 'eu'), tags = JSON_REMOVE(tags, '$[0]') WHERE id % 7 = {};", a % 7),
            10..13 => format!("REPLACE INTO shifty (id, v) VALUES ({a}, {b}); DELETE FROM shifty WHERE id = {c} + 20; REPLACE INTO side VALUES ({b}, {c});"),
            _ => format!("UPDATE IGNORE posts SET id = {b}, tags = JSON_ARRAY_APPEND(tags, '$', {c}) WHERE id = {a};"),
        }
    });
    format!(
        "BEGIN; {} {};",
        statements.collect::<String>(),
        if random.random_ratio(1, 10) { "ROLLBACK" } else { "COMMIT" }
    )
}

/// Any of these may fail, as when its column is missing.
fn schema_change(random: &mut SmallRng) -> String {
    let [x, y] = [(); 2].map(|()| ["a", "b", "c", "d"][random.random_range(0..4)]);
    let kind = ["INT", "BIGINT", "VARCHAR(30)", "DECIMAL(12,2)"][random.random_range(0..4)];
    match random.random_range(0..16) {
        0..3 => format!("ALTER TABLE shifty ADD {x} {kind} NOT NULL DEFAULT 4 AFTER id"),
        3 => format!("ALTER TABLE shifty ADD {x} INT AS (id * 3) STORED, ADD INDEX ({x})"),
        4..6 => format!("ALTER TABLE shifty DROP {x}"),
        6 => format!("ALTER TABLE shifty DROP {x}, ADD {x} {kind} DEFAULT 9 FIRST"),
        7 => format!("ALTER TABLE shifty MODIFY {x} {kind}"),
        8 => format!("ALTER TABLE shifty RENAME COLUMN {x} TO {y}"),
        9 => format!("ALTER TABLE shifty RENAME COLUMN {x} TO {y}, RENAME COLUMN {y} TO {x}"),
        10 => "TRUNCATE side".into(),
        11 => "RENAME TABLE side TO aside; INSERT IGNORE INTO aside VALUES (99, 0); RENAME TABLE aside TO side".into(),
        12 => "DROP TABLE IF EXISTS extra; CREATE TABLE extra AS SELECT * FROM side".into(),
        13 => format!("ALTER TABLE {} ADD {x} INT DEFAULT 1 INVISIBLE", ["bag", "posts", "words"][random.random_range(0..3)]),
        14 => format!("ALTER TABLE {} DROP {x}", ["bag", "posts", "words"][random.random_range(0..3)]),
        _ => "DROP TABLE IF EXISTS _shifty_gho, _shifty_del; CREATE TABLE _shifty_gho LIKE shifty; \
              INSERT INTO _shifty_gho (id, v) SELECT id, v FROM shifty WHERE id % 9 > 0; RENAME TABLE shifty TO _shifty_del, _shifty_gho TO shifty; \
              DROP TABLE _shifty_del"
            .into(),
    }
}

/// `read` gives a target's columns as lines.
fn survive_kills(database: &str, sink: &str, seed: u64, read: impl Fn(&Job, &str, &str) -> String) {
    let kills = std::env::var("SOAK_KILLS").map_or(10, |kills| kills.parse().unwrap());
    let crashes_servers = std::env::var_os("SOAK_CRASH_SERVERS").is_some();
    SOURCE.create(database, &format!("{TABLES} {}", fill("plain", 20_000, "i, i, 0")));
    TARGET.drop(database);
    let posts = format!("{database}.posts");
    let router = format!(
        "config: {{ column: region, tables: {{ eu: {database}.eu }}, default: {database}.rest }}"
    );
    let rules = [
        rule("transform", &posts, "explode_json", "config: { column: tags }"),
        rule("route", &posts, "route_by_column", &router),
        "pipeline: { parallelism: '${LANES}', execution.runtime-mode: '${MODE}', commit-interval: 50ms, schema.change.behavior: evolve }".into(),
    ];
    let mut job =
        Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), sink, &rules.join("\n"));
    let (mut random, done) = (SmallRng::seed_from_u64(seed), AtomicBool::new(false));
    let with = |job: Job, mode: &str, lanes: u32| {
        job.with_variable("MODE", mode).with_variable("LANES", &lanes.to_string())
    };

    job = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = SmallRng::seed_from_u64(!seed);
            // Bounded, in case the test fails.
            for _ in (0..kills * 60).take_while(|_| !done.load(Ordering::Relaxed)) {
                let transactions: String = (0..15).map(|_| transaction(&mut random)).collect();
                let client = SOURCE
                    .session(&format!("USE {database}; {transactions}"))
                    .wait_with_output()
                    .unwrap();
                assert!(client.status.success() || crashes_servers, "{client:?}");
                if random.random_ratio(1, 4) {
                    let _ =
                        SOURCE.try_sql(&format!("USE {database}; {}", schema_change(&mut random)));
                }
                // A crash may have cut a rename short.
                if crashes_servers {
                    let _ = SOURCE.try_sql(&format!("USE {database}; RENAME TABLE aside TO side"));
                }
            }
        });
        let mut earlier: Option<String> = None;
        for kill in 0..kills {
            job = with(job, "STREAMING", random.random_range(1..5));
            let from = earlier.iter().flat_map(|from| ["--from", from]).filter(|_| kill % 3 == 0);
            let mut child = job.start(&["run"].into_iter().chain(from).collect::<Vec<_>>());
            std::thread::sleep(Duration::from_millis(random.random_range(50..900)));
            if crashes_servers && kill % 25 == 12 {
                wait_until("the job has connected", || {
                    SOURCE.sql("SHOW PROCESSLIST").contains("Binlog Dump")
                });
                std::thread::sleep(Duration::from_secs(1));
                if kill % 2 == 0 { SOURCE } else { TARGET }.crash();
                std::thread::sleep(Duration::from_secs(2));
            }
            child.kill().unwrap();
            let outcome = Outcome::from(child);
            assert!(
                outcome.status.is_none() || outcome.stderr.contains("running already"),
                "{}",
                outcome.stderr
            );
            if kill % 10 == 4 {
                job = with(job, "BATCH", 2);
                earlier = Some(job.run().end());
            }
        }
        done.store(true, Ordering::Relaxed);
        job
    });
    let job = with(job, "BATCH", 3);
    job.run().succeeds();
    let names = format!(
        "SELECT GROUP_CONCAT(COLUMN_NAME) FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = '{database}' AND TABLE_NAME = 'shifty'"
    );
    let shifty = SOURCE.sql(&names);
    SOURCE.sql(&format!("INSERT IGNORE INTO {database}.side VALUES (100, 0)"));
    job.run().succeeds();
    let changing = [
        ("shifty", &*shifty, format!("SELECT {shifty} FROM shifty")),
        ("side", "id, v", "TABLE side".into()),
    ];
    for (table, columns, query) in expectations().into_iter().chain(changing) {
        let sorted = |text: String| {
            // Read together, files of different times give a number the most places that it has had.
            let mut lines: Vec<_> = text.lines().map(|line| line.replace(".00", "")).collect();
            lines.sort();
            lines
        };
        let expected = sorted(SOURCE.sql(&format!("USE {database}; {query}")));
        assert!(
            !expected.is_empty() && sorted(read(&job, table, columns)) == expected,
            "{table} differs"
        );
    }
}

#[test]
fn mysql_survives_kills() {
    survive_kills("killed", &TARGET.keys(), 1, |_, table, columns| {
        TARGET.sql(&format!("SELECT {columns} FROM killed.{table}"))
    });
}

#[test]
fn sqlite_survives_kills() {
    survive_kills("killed_lite", "type: sqlite, path: out.db", 2, |job, table, columns| {
        job.sqlite(&format!("SELECT {columns} FROM killed_lite_{table}"))
    });
}

/// Counting a row's additions against its removals also finds a change that is logged twice. The
/// table whose rows are copied over their old versions is read by key instead.
#[test]
fn parquet_survives_kills() {
    survive_kills("killed_lake", "type: parquet, path: lake", 3, |job, table, columns| {
        let log = format!(
            "WITH log AS (FROM read_parquet('killed_lake/{table}/*.parquet', union_by_name = true)), \
             live AS (FROM log WHERE _sequence > (SELECT coalesce(max(_sequence), -1) FROM log WHERE _op = 'truncate'))"
        );
        let removes = "_op IN ('delete', 'update_before')";
        job.duckdb(&match table {
            "plain" | "bag" => format!(
                "{log} SELECT {columns} FROM (SELECT {columns}, SUM(IF({removes}, -1, 1))::INT AS n FROM live GROUP BY ALL), range(abs(n))"
            ),
            _ => {
                let key = match table {
                    "words" => "k",
                    "eu" | "rest" => "id, tags_index",
                    _ => "id",
                };
                format!("{log} SELECT {columns} FROM live QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY _sequence DESC) = 1 AND NOT {removes}")
            }
        })
    });
}

#[test]
fn a_killed_snapshot_resumes_without_the_lock_and_catches_up() {
    SOURCE.create(
        "resumed",
        &format!(
            "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, v INT); {}",
            fill("t", 12_000, "LPAD(i, 5, '0'), i")
        ),
    );
    SOURCE
        .user("resumer", &["SELECT ON resumed.*", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*"]);
    TARGET.create("resumed", "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, v INT)");
    let source = format!(
        "{}, scan.incremental.snapshot.chunk.size: 200, scan.rate-limit: 2000",
        SOURCE.keys_for("resumer")
    );
    let job = Job::following(
        &source,
        "resumed.t",
        &TARGET.keys(),
        "pipeline: { parallelism: 3, execution.runtime-mode: BATCH, commit-interval: 200ms }",
    );
    let mut child = job.start(&["run"]);
    wait_until("a third is copied", || TARGET.sql("SELECT COUNT(*) >= 4000 FROM resumed.t") == "1");
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(
        job.command(&["status", "--json"]).succeeds().json()["tables"][0]["phase"],
        "snapshot"
    );

    SOURCE.sql("USE resumed; DELETE FROM t WHERE v % 100 = 0; UPDATE t SET k = CONCAT('x', v) WHERE v = 1; UPDATE t SET k = '0' WHERE v = 11999");
    job.edit(", scan.rate-limit: 2000", "");
    let read = job.run().succeeds().json()["rows_read"].as_u64().unwrap();
    assert!((1000..10_500).contains(&read), "{read}");
    TARGET.assert_equals(SOURCE, "resumed");
}
