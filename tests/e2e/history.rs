//! `write-mode: history`, against a model of the source's own transactions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::*;

const HISTORY: &str = "write-mode: history";

/// What a row has become, or `None` if it was deleted; and the source's clock before and after that.
type Commit = (Option<String>, [String; 2]);

/// Runs transactions, and notes what each has made of each row by reading the table after it.
fn transact(database: &str, random: &mut SmallRng, model: &mut BTreeMap<String, Vec<Commit>>) {
    let transactions = (0..8).map(|_| {
        let statements = (0..random.random_range(1..5)).map(|_| {
            let [a, b, c] = [(); 3].map(|()| random.random_range(1..9));
            match random.random_range(0..6) {
                0 | 1 => format!("REPLACE INTO t VALUES ({a}, {b});"),
                2 => format!("UPDATE t SET v = v + 1 WHERE id BETWEEN {a} AND {};", (a + 2).min(8)),
                3 => format!("UPDATE t SET v = v + {c} WHERE id = {a}; UPDATE t SET v = v - {c} WHERE id = {a};"),
                4 => format!("UPDATE IGNORE t SET id = {b} WHERE id = {a};"),
                _ => format!("DELETE FROM t WHERE id = {a};"),
            }
        });
        let statements = String::from_iter(statements);
        let end = if random.random_ratio(1, 8) { "ROLLBACK" } else { "COMMIT" };
        format!("BEGIN; {statements} SET @before = SYSDATE(6); {end}; SELECT @before, SYSDATE(6), COALESCE(GROUP_CONCAT(id, '=', v), '') FROM t WHERE id < 9;")
    });
    for line in SOURCE.sql(&format!("USE {database}; {}", String::from_iter(transactions))).lines()
    {
        let [before, after, rows] = Vec::from_iter(line.split('\t'))[..] else { panic!("{line}") };
        let rows = BTreeMap::from_iter(rows.split(',').filter_map(|row| row.split_once('=')));
        for id in (1..9).map(|id| id.to_string()) {
            let (state, commits) =
                (rows.get(&*id).map(|v| v.to_string()), model.entry(id).or_default());
            if commits.last().and_then(|(last, _)| last.clone()) != state {
                commits.push((state, [before.into(), after.into()]));
            }
        }
    }
}

/// Each row's versions in order: the value, and the times from and to which it has held.
fn versions(
    sink: Sink,
    job: &Job,
    table: (&str, &str),
    column: &str,
) -> BTreeMap<String, Vec<(String, String, Option<String>)>> {
    let mut versions = BTreeMap::<_, Vec<_>>::new();
    for line in sink.rows(job, table, &format!("id, {column}, _valid_from, _valid_to"), "") {
        let words = Vec::from_iter(line.split(' '));
        let time = |at: usize| {
            let (seconds, fraction) = words[at + 1].split('+').next().unwrap().split_at(8);
            format!("{} {seconds}.{:0<6}", words[at], fraction.trim_start_matches('.'))
        };
        versions.entry(words[0].to_owned()).or_default().push((
            words[1].into(),
            time(2),
            (words[4] != "NULL").then(|| time(4)),
        ));
    }
    versions.values_mut().for_each(|list| list.sort_by(|a, b| a.1.cmp(&b.1)));
    versions
}

/// As in `1: a b*; 2: c`, where a star marks the open version.
fn told(sink: Sink, job: &Job, table: (&str, &str), column: &str) -> String {
    let rows = versions(sink, job, table, column).into_iter().map(|(id, versions)| {
        let values = versions
            .into_iter()
            .map(|(value, _, to)| format!(" {value}{}", if to.is_none() { "*" } else { "" }));
        format!("{id}:{}", String::from_iter(values))
    });
    Vec::from_iter(rows).join("; ")
}

pub fn history_equals_the_transactions(sink: Sink) {
    let database = sink.database("versions_kept");
    SOURCE.create(
        &database,
        &format!("CREATE TABLE t (id INT PRIMARY KEY, v INT); {}", fill("t", 300, "i + 100, i")),
    );
    let job = sink.following(&format!("{database}.t"), HISTORY, "");
    job.edit("BATCH", "'${MODE}', commit-interval: 50ms");
    job.edit("tables:", "scan.incremental.snapshot.chunk.size: 100, tables:");
    let job = job.in_mode("BATCH", 2);
    let start = job.run().end();
    let (job, mut model, is_done) =
        (job.in_mode("STREAMING", 2), BTreeMap::new(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = SmallRng::seed_from_u64(sink as u64);
            for _ in (0..60).take_while(|_| !is_done.load(Relaxed)) {
                transact(&database, &mut random, &mut model);
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        for round in 0..rounds(3) {
            let stream = job.stream();
            std::thread::sleep(Duration::from_millis(700 + u64::from(round % 5) * 130));
            if round == 1 {
                job.step("backfill job.yaml --wait").succeeds();
            }
            stream.kill();
        }
        is_done.store(true, Relaxed);
    });
    let job = job.in_mode("BATCH", 2);
    job.run().succeeds();
    let mut found = versions(sink, &job, (&database, "t"), "v");
    job.run_with(&["--from", &start]).succeeds();
    assert_eq!(versions(sink, &job, (&database, "t"), "v"), found, "a replay adds nothing");
    job.verify(&["--strict"]).found(0);
    assert!(model.values().map(Vec::len).sum::<usize>() > 40);
    for (id, commits) in model {
        let mut versions = found.remove(&id).unwrap_or_default().into_iter();
        for (index, (state, [before, after])) in commits.iter().enumerate() {
            let Some(state) = state else { continue };
            let (value, from, to) =
                versions.next().unwrap_or_else(|| panic!("{id} lacks {state} of {before}"));
            assert!(
                value == *state && (before..=after).contains(&&from),
                "{id} is {value} from {from}, and was {state} from {before}"
            );
            match (commits.get(index + 1), to) {
                (Some((_, [before, after])), Some(to)) => {
                    assert!((before..=after).contains(&&to), "{id} ends at {to}, not {before}")
                }
                (next, to) => assert_eq!((next, to), (None, None), "{id}"),
            }
        }
        assert_eq!(versions.next(), None, "{id}");
    }
    assert!(
        found.len() == 300
            && found.values().all(|versions| versions.len() == 1 && versions[0].2.is_none())
    );
}

pub fn history_outlasts_ddl(sink: Sink) {
    let database = sink.database("versions_ddl");
    SOURCE.create(
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(3) UNIQUE, old INT); INSERT INTO t VALUES (1, 'a', 7), (2, 'b', 8), (3, 'c', 9); \
         CREATE TABLE child (id INT PRIMARY KEY, v INT, FOREIGN KEY (v) REFERENCES t (id) ON DELETE CASCADE); INSERT INTO child VALUES (1, 1), (2, 2)",
    );
    let job = sink.following(&format!(r"{database}.\.*"), HISTORY, "");
    job.run().succeeds();
    SOURCE.sql(&format!(
        "USE {database}; DELETE FROM t WHERE id = 2; ALTER TABLE t DROP old, MODIFY v VARCHAR(9); UPDATE t SET v = 'longer' WHERE id = 1; \
         ALTER TABLE t RENAME COLUMN v TO w; SET sql_log_bin = 0; UPDATE t SET w = 'unseen' WHERE id = 3; INSERT INTO t VALUES (4, 'd')"
    ));
    job.step("backfill job.yaml").succeeds();
    assert_eq!(told(sink, &job, (&database, "t"), "w"), "1: a longer*; 2: b; 3: c unseen*; 4: d*");
    assert_eq!(told(sink, &job, (&database, "t"), "old"), "1: 7 NULL*; 2: 8; 3: 9 NULL*; 4: NULL*");
    assert_eq!(told(sink, &job, (&database, "child"), "v"), "1: 1*; 2: 2");
    SOURCE.sql(&format!(
        "USE {database}; DROP TABLE child; TRUNCATE t; INSERT INTO t VALUES (1, 'again'), (5, 'e'); \
         CREATE TABLE child (id INT PRIMARY KEY, v BIGINT); INSERT INTO child VALUES (1, 5000000000); \
         SET sql_log_bin = 0; DELETE FROM t WHERE id = 5"
    ));
    job.run().succeeds();
    assert_eq!(job.verify(&["--repair"]).found(0), [0, 1, 0]);
    assert_eq!(
        told(sink, &job, (&database, "t"), "w"),
        "1: a longer again*; 2: b; 3: c unseen; 4: d; 5: e"
    );
    assert_eq!(told(sink, &job, (&database, "child"), "v"), "1: 1 5000000000*; 2: 2");
}

#[test]
fn versions_of_one_second_keep_their_order() {
    MYSQL57.create("versions_57", "CREATE TABLE t (id VARCHAR(3) PRIMARY KEY, v INT)");
    TARGET.drop("versions_57");
    let job = Job::following(
        &MYSQL57.keys(),
        "versions_57.t",
        &format!("{}, {HISTORY}", TARGET.keys()),
        "",
    );
    job.run().succeeds();
    // Each of these is in the same second, and each run ends within it.
    for statements in [
        "INSERT INTO t VALUES ('a', 1); UPDATE t SET v = 2; DELETE FROM t",
        "INSERT INTO t VALUES ('a', 3); UPDATE t SET id = 'A', v = 4",
    ] {
        MYSQL57.sql(&format!("USE versions_57; SET timestamp = 1700000000; {statements}"));
        job.run().succeeds();
    }
    let query = "SELECT GROUP_CONCAT(id, v, ' ', RIGHT(_valid_from, 9), '-', COALESCE(RIGHT(_valid_to, 9), '') ORDER BY _valid_from) FROM versions_57.t";
    assert_eq!(
        TARGET.sql(query),
        "a1 20.000000-20.000001,a2 20.000001-20.000002,a3 20.000003-20.000004,A4 20.000004-"
    );
}

#[test]
fn each_snapshot_adds_what_differs_and_overrides_choose_the_tables() {
    SOURCE.create("versions_runs", "CREATE TABLE t (id INT PRIMARY KEY, v JSON); INSERT INTO t VALUES (1, '1.5'), (2, '2'), (3, '3'); CREATE TABLE bag (v INT)");
    let job = Sink::Sqlite.snapshot(r"versions_runs.\.*", HISTORY, "");
    job.plan().refuses(&["versions_runs.bag has no key", "`write-mode: current` in `overrides`"]);
    job.edit(HISTORY, &format!("overrides: [{{ tables: versions_runs.t, {HISTORY} }}]"));
    job.run().succeeds();
    SOURCE.sql("USE versions_runs; UPDATE t SET v = '4' WHERE id = 2; DELETE FROM t WHERE id = 3");
    job.run().succeeds();
    assert_eq!(told(Sink::Sqlite, &job, ("versions_runs", "t"), "v"), "1: 1.5*; 2: 2 4*; 3: 3");
    assert_eq!(
        job.sqlite("SELECT group_concat(name) FROM pragma_table_info('versions_runs_bag')"),
        "v"
    );
    Sink::Parquet
        .snapshot("versions_runs.t", HISTORY, "")
        .plan()
        .refuses(&["does not support `write-mode: history`"]);
}

#[test]
fn a_new_mask_a_new_key_and_a_refused_row() {
    SOURCE.create("versions_hid", "CREATE TABLE t (id INT PRIMARY KEY, v BIGINT UNSIGNED, email TEXT); INSERT INTO t VALUES (1, 1, 'ann'), (2, 2, 'bob')");
    let job = Sink::Sqlite.following(
        "versions_hid.t",
        &format!("{HISTORY}, on-error: dead-letter"),
        "# rules",
    );
    job.run().succeeds();
    SOURCE.sql("UPDATE versions_hid.t SET v = IF(id = 1, ~0, 3)");
    job.run().succeeds();
    assert_eq!(
        (told(Sink::Sqlite, &job, ("versions_hid", "t"), "v"), job.letters().len()),
        ("1: 1; 2: 2 3*".into(), 1)
    );
    job.edit(HISTORY, "write-mode: current");
    job.plan().refuses(&["has been written with another `write-mode`"]);
    job.edit("write-mode: current", HISTORY);
    job.edit(
        "# rules",
        "transform: [{ source-table: versions_hid.t, projection: '* EXCEPT (email)' }]",
    );
    job.run().refuses(&["stay readable in the earlier versions of its rows"]);
    job.run_with(&["--hidden-values", "purge"]).succeeds();
    assert_eq!(
        job.sqlite("SELECT COUNT(*) FROM pragma_table_info('versions_hid_t') WHERE name = 'email'"),
        "0"
    );
    SOURCE.sql("USE versions_hid; DELETE FROM t WHERE id = 1; DROP TABLE t; CREATE TABLE t (v INT, id INT, email TEXT, PRIMARY KEY (v, id)); INSERT INTO t VALUES (5, 2, '')");
    job.run().ends_with(0, &["starts anew, and what it held is kept in versions_hid.t_until_"]);
    assert_eq!(told(Sink::Sqlite, &job, ("versions_hid", "t"), "v"), "2: 5*");
}
