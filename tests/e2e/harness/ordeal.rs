//! A job under random transactions and DDL. MySQL itself is the model: it computes what each target
//! must hold.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const TABLES: &str = "
    CREATE TABLE plain (id INT PRIMARY KEY, seat INT UNIQUE, v INT);
    CREATE TABLE hops (id INT PRIMARY KEY, v INT);
    CREATE TABLE words (k VARCHAR(9) PRIMARY KEY, v INT);
    CREATE TABLE bag (v INT);
    CREATE TABLE shifty (id INT PRIMARY KEY, v INT, a INT, b VARCHAR(9));
    CREATE TABLE side (id INT PRIMARY KEY, v INT);
    CREATE TABLE posts (id INT PRIMARY KEY, region CHAR(2), tags JSON);";

/// Each target with its columns and key, and the query that gives its rows from the source.
fn expectations(shifty: &str) -> [(&str, &str, &str, String); 8] {
    let posts = |condition: &str| {
        format!(
            "SELECT id, region, tag, n - 1 FROM posts, JSON_TABLE(tags, '$[*]' COLUMNS (n FOR ORDINALITY, tag INT PATH '$')) j WHERE {condition}"
        )
    };
    [
        // Read without their keys, change logs also show a change that is there twice.
        ("plain", "id, seat, v", "", "TABLE plain".into()),
        ("bag", "v", "", "TABLE bag".into()),
        ("hops", "id, v", "id", "TABLE hops".into()),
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
        match random.random_range(0..16) {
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
            13..15 => format!("UPDATE IGNORE hops SET id = id + {}, v = {c} WHERE id >= {} ORDER BY id LIMIT 3;", (b as i32 - a as i32) * 200 + c as i32, a * 200),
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

pub struct Ordeal {
    pub database: String,
    /// Of one job.
    sinks: Vec<Sink>,
    seed: u64,
    pub has_ddl: bool,
    /// Some statements change enough rows to be spread over connections.
    pub has_bulk_updates: bool,
    pub may_repeat: bool,
    pub crashes_servers: bool,
    /// From then on, the writer waits for a run that is catching up.
    pause_at: Mutex<Option<Instant>>,
}

/// Sets its flag also when the test fails.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// How often a test does its harm: `usual`, or as often as `just soak` says.
pub fn rounds(usual: u32) -> u32 {
    std::env::var("SOAK_KILLS").map_or(usual, |kills| kills.parse().unwrap())
}

impl Ordeal {
    /// The job is in batch mode, until [`Job::in_mode`] says otherwise.
    pub fn new(stem: &str, sinks: &[Sink]) -> (Ordeal, Job) {
        let database = Vec::from_iter(sinks.iter().map(|sink| sink.database(stem))).remove(0);
        let seed = sinks.iter().map(|sink| 1 << *sink as u64).sum::<u64>();
        psql(&format!("DROP SCHEMA IF EXISTS {database} CASCADE"));
        let keys: Vec<_> = sinks.iter().map(|sink| format!("{{ {} }}", sink.keys())).collect();
        SOURCE.create(
            &database,
            &format!(
                "{TABLES} {} {} ANALYZE TABLE plain",
                fill("plain", 20_000, "i, i, 0"),
                fill("hops", 2000, "i * 4, 0")
            ),
        );
        TARGET.drop(&database);
        let posts = format!("{database}.posts");
        let router = format!(
            "config: {{ column: region, tables: {{ eu: {database}.eu }}, default: {database}.rest }}"
        );
        let rules = [
            rule("transform", &posts, "explode_json", "config: { column: tags }"),
            rule("route", &posts, "route_by_column", &router),
            "pipeline: { parallelism: '${LANES}', execution.runtime-mode: '${MODE}', commit-interval: 50ms, schema.change.behavior: evolve }".into(),
        ];
        let job =
            Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), "SINKS", &rules.join("\n"));
        job.edit("{ SINKS }", &format!("[{}]", keys.join(", ")));
        let crashes_servers = std::env::var_os("SOAK_CRASH_SERVERS").is_some();
        let ordeal = Ordeal {
            database,
            sinks: sinks.into(),
            seed,
            has_ddl: true,
            has_bulk_updates: false,
            may_repeat: false,
            crashes_servers,
            pause_at: Mutex::new(None),
        };
        if ordeal.needs_keys() {
            job.edit(
                "tables: '",
                &format!("tables.exclude: {}.(bag|extra), tables: '", ordeal.database),
            );
        }
        (ordeal, job.in_mode("BATCH", 2))
    }

    /// Starts `millrace backfill` for a table other than `plain`, whose changes must not repeat.
    pub fn ask_for_backfill(&self, job: &Job, random: &mut SmallRng) -> Stream {
        let tables = ["bag", "hops", "hops", "hops", "words", "posts", "shifty"];
        let table = tables[random.random_range(usize::from(self.needs_keys())..tables.len())];
        job.stream_with(&["backfill", "job.yaml", &format!("{}.{table}", self.database)])
    }

    fn needs_keys(&self) -> bool {
        self.sinks.iter().any(|sink| sink.needs_keys())
    }

    /// Writes to the source for as long as `harm` takes.
    pub fn during<T>(&self, harm: impl FnOnce(&mut SmallRng) -> T) -> T {
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut random = SmallRng::seed_from_u64(!self.seed);
                // Bounded, so that a run that must catch up does so in the end.
                let mut writes = 0..rounds(10) * if self.needs_keys() { 4 } else { 60 };
                while !done.load(Ordering::Relaxed) {
                    if self.pause_at.lock().unwrap().is_some_and(|at| at <= Instant::now()) {
                        std::thread::sleep(Duration::from_millis(50));
                    } else if writes.next().is_some() {
                        self.write(&mut random);
                    } else {
                        break;
                    }
                }
            });
            let _done = Done(&done);
            harm(&mut SmallRng::seed_from_u64(self.seed))
        })
    }

    /// Runs a `BATCH` job under three seconds of writes at most. On a slow machine it would otherwise
    /// chase the writer's DDL until no writes were left for the harm that comes after it.
    pub fn catch_up(&self, job: &Job) -> Outcome {
        *self.pause_at.lock().unwrap() = Some(Instant::now() + Duration::from_secs(3));
        let outcome = job.run();
        *self.pause_at.lock().unwrap() = None;
        outcome
    }

    fn write(&self, random: &mut SmallRng) {
        let in_source = |sql: &str| SOURCE.try_sql(&format!("USE {}; {sql}", self.database));
        let written = in_source(&String::from_iter((0..15).map(|_| transaction(random))));
        assert!(written.is_ok() || self.crashes_servers, "{written:?}");
        if self.has_bulk_updates && random.random_ratio(1, 3) {
            let step = random.random_range(-3..4);
            let moved = in_source(&format!(
                "UPDATE IGNORE hops SET id = id + {step}, v = v + 1 WHERE id % 3 = 0"
            ));
            assert!(moved.is_ok() || self.crashes_servers, "{moved:?}");
        }
        // These sinks take a second for a schema change, and a run would never catch up.
        if self.needs_keys() {
            std::thread::sleep(Duration::from_millis(700));
        }
        if self.has_ddl && random.random_ratio(1, 4) {
            let _ = in_source(&schema_change(random));
        }
        // A crash may have cut a rename short.
        if self.crashes_servers {
            let _ = in_source("RENAME TABLE aside TO side");
        }
    }

    /// Lets `catch_up` bring the targets level, and compares them with the source.
    pub fn check(&self, job: &Job, catch_up: impl Fn()) {
        let database = &self.database;
        let shifty = SOURCE.sql(&format!(
            "SELECT GROUP_CONCAT(COLUMN_NAME) FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = '{database}' AND TABLE_NAME = 'shifty'"
        ));
        // No table may be empty, or its comparison could not fail.
        SOURCE.sql(&format!(
            "USE {database}; INSERT IGNORE INTO side VALUES (100, 0); INSERT INTO bag (v) VALUES (0); \
             INSERT IGNORE INTO shifty (id, v) VALUES (100, 0); INSERT IGNORE INTO words (k, v) VALUES ('z', 0); \
             INSERT IGNORE INTO posts (id, region, tags) VALUES (100, 'eu', '[1]'), (101, 'us', '[2]')"
        ));
        catch_up();
        for (table, columns, key, query) in expectations(&shifty) {
            // Files of different times give a number the places that it had then.
            let plain = |lines: Vec<String>| sorted(&lines.join("\n").replace(".00", ""));
            let expected = plain(sorted(&SOURCE.sql(&format!("USE {database}; {query}"))));
            for sink in self.sinks.iter().filter(|_| table != "bag" || !self.needs_keys()) {
                // After a split, a change log repeats the changes that its tasks have seen.
                let key = if table == "plain" && self.may_repeat { "id" } else { key };
                let found = plain(sink.rows(job, (database, table), columns, key));
                assert!(!expected.is_empty() && found == expected, "{table} differs in {sink:?}");
            }
        }
        if self.sinks != [Sink::Kafka] {
            job.verify(&[]).found(0);
        }
    }
}
