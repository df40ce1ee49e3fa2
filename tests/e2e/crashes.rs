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

/// Each target with its columns and key, and the query that gives its rows from the source.
fn expectations(shifty: &str) -> [(&str, &str, &str, String); 7] {
    let posts = |condition: &str| {
        format!(
            "SELECT id, region, tag, n - 1 FROM posts, JSON_TABLE(tags, '$[*]' COLUMNS (n FOR ORDINALITY, tag INT PATH '$')) j WHERE {condition}"
        )
    };
    [
        // Read without their keys, change logs also show a change that is there twice.
        ("plain", "id, seat, v", "", "TABLE plain".into()),
        ("bag", "v", "", "TABLE bag".into()),
        ("words", "k, v", "k", "TABLE words".into()),
        ("eu", "id, region, tags, tags_index", "id, tags_index", posts("region = 'eu'")),
        ("rest", "id, region, tags, tags_index", "id, tags_index", posts("region <> 'eu'")),
        ("shifty", shifty, "id", format!("SELECT {shifty} FROM shifty")),
        ("side", "id, v", "id", "TABLE side".into()),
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

/// The sinks are those of one job.
pub fn survive_kills(stem: &str, sinks: &[Sink]) {
    let names: Vec<_> = sinks.iter().map(|sink| sink.database(stem)).collect();
    let (database, seed) = (&names[0], sinks.iter().map(|sink| 1 << *sink as u64).sum::<u64>());
    psql(&format!("DROP SCHEMA IF EXISTS {database} CASCADE"));
    let keys: Vec<_> = sinks.iter().map(|sink| format!("{{ {} }}", sink.keys())).collect();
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
        Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), "SINKS", &rules.join("\n"));
    job.edit("{ SINKS }", &format!("[{}]", keys.join(", ")));
    let needs_keys = sinks.iter().any(|sink| sink.needs_keys());
    if needs_keys {
        job.edit("tables: '", &format!("tables.exclude: {database}.(bag|extra), tables: '"));
    }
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
                // These sinks take a second for a schema change, and a run would never catch up.
                if needs_keys {
                    std::thread::sleep(Duration::from_millis(700));
                }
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
    SOURCE.sql(&format!(
        "USE {database}; INSERT IGNORE INTO side VALUES (100, 0); INSERT IGNORE INTO bag VALUES (0)"
    ));
    job.run().succeeds();
    for ((table, columns, key, query), sink) in expectations(&shifty)
        .iter()
        .filter(|own| own.0 != "bag" || !needs_keys)
        .flat_map(|own| sinks.iter().map(move |sink| (own, sink)))
    {
        // Files of different times give a number the places that it had then.
        let plain = |lines: Vec<String>| sorted(&lines.join("\n").replace(".00", ""));
        let expected = plain(sorted(&SOURCE.sql(&format!("USE {database}; {query}"))));
        assert!(
            !expected.is_empty()
                && plain(sink.rows(&job, (database, table), columns, key)) == expected,
            "{table} differs in {sink:?}"
        );
    }
    if sinks != [Sink::Kafka] {
        job.verify(&[]).found(0);
    }
}

#[test]
fn several_sinks_survive_kills() {
    survive_kills("killed_together", &[Sink::MySql, Sink::Jsonl, Sink::Postgres]);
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
