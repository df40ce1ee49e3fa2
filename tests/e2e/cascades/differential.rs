//! Random graphs of foreign keys under random writes, while the job is killed again and again.

use std::process::Command;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::harness::*;

const TABLES: usize = 5;
const KEYS: usize = 12;

/// Each table has a number and a text for its key, which its children refer to together or alone.
fn random_graph(random: &mut SmallRng) -> String {
    let mut sql = String::from("SET foreign_key_checks = 0;");
    for table in 0..TABLES {
        let mut keys = String::new();
        for (columns, referred) in
            [("a", "id"), ("word", "name"), ("b, tag", "id, name"), ("id", "id")]
        {
            if random.random_ratio(if columns == "id" { 4 } else { 2 }, 5) {
                continue;
            }
            let parent =
                random.random_range(0..if columns == "id" { table.max(1) } else { TABLES });
            let actions = &["CASCADE", "CASCADE", "RESTRICT", "SET NULL"]
                [..if columns == "id" { 2 } else { 4 }];
            let [on_delete, on_update] = [(); 2].map(|()| actions.choose(random).unwrap());
            if (columns, table) != ("id", 0) {
                keys += &format!(
                    ", FOREIGN KEY ({columns}) REFERENCES t{parent} ({referred}) ON DELETE {on_delete} ON UPDATE {on_update}"
                );
            }
        }
        sql += &format!(
            "CREATE TABLE t{table} (id INT PRIMARY KEY, name VARCHAR(9) UNIQUE, a INT, word VARCHAR(9), b INT, tag VARCHAR(9), UNIQUE (id, name){keys});"
        );
    }
    sql
}

/// Inserts skip the checks, so that the tables stay full and have orphans too.
fn random_write(random: &mut SmallRng) -> String {
    let table = random.random_range(0..TABLES);
    let [id, a, b, c] = [(); 4].map(|()| random.random_range(0..KEYS));
    let [x, y] = [(); 2].map(|()| *["e", "E", "é"].choose(random).unwrap());
    match random.random_range(0..10) {
        0..4 => format!(
            "SET foreign_key_checks = 0; INSERT IGNORE INTO t{table} VALUES ({id}, '{x}{id}', {a}, '{y}{b}', {c}, '{y}{c}'); SET foreign_key_checks = 1;"
        ),
        4 => format!("DELETE FROM t{table} WHERE id = {id};"),
        5 => format!("UPDATE t{table} SET id = {a} WHERE id = {id};"),
        6 => format!("UPDATE t{table} SET name = '{x}{}' WHERE id = {id};", [id, a][b % 2]),
        7 => format!("UPDATE t{table} SET a = {a}, word = '{y}{b}' WHERE id = {id};"),
        8 => format!(
            "SET foreign_key_checks = {}; DELETE FROM t{table} WHERE id IN ({a}, {b}); SET foreign_key_checks = 1;",
            c % 2
        ),
        _ => format!("REPLACE INTO t{table} (id, name) VALUES ({id}, '{x}{id}');"),
    }
}

/// Goes on after each statement that the server refuses.
fn write(database: &str, random: &mut SmallRng, count: usize) {
    let statements = (0..count).map(|_| random_write(random) + "\n");
    let mut client = Command::new("mysql");
    client.args(["--no-defaults", "-h127.0.0.1", "-uroot", "--ssl-mode=DISABLED", "--force"]);
    client.args(["--default-character-set=utf8mb4", "-P", &SOURCE.port(), database]);
    Outcome::of(&mut client, &String::from_iter(statements)).succeeds();
}

#[test]
fn random_graphs_survive_kills() {
    for seed in 0..rounds(4) {
        let mut random = SmallRng::seed_from_u64(seed.into());
        let sink = [Sink::MySql, Sink::Postgres, Sink::Parquet, Sink::Sqlite][seed as usize % 4];
        let database = sink.database("graph");
        let graph = random_graph(&mut random);
        eprintln!("seed {seed}: {graph}");
        SOURCE.create(&database, &graph);
        write(&database, &mut random, 200);
        let job = sink.following(&format!(r"{database}.\.*"), "", "");
        job.edit("BATCH", "'${MODE}', commit-interval: 30ms");
        // Its children must follow it all the same.
        let unselected = format!("t{}", random.random_range(0..TABLES * 3));
        job.edit("tables:", &format!("tables.exclude: {database}.{unselected}, tables:"));
        let job = job.with_variable("MODE", "STREAMING");
        for _ in 0..4 {
            let stream = job.stream();
            for _ in 0..4 {
                write(&database, &mut random, 30);
                std::thread::sleep(Duration::from_millis(random.random_range(0..250)));
            }
            let killed = stream.kill();
            assert_eq!(killed.status, None, "{}", killed.stderr);
        }
        let job = job.with_variable("MODE", "BATCH");
        job.run().succeeds();
        for table in
            (0..TABLES).map(|table| format!("t{table}")).filter(|table| *table != unselected)
        {
            let columns = "id, name, a, word, b, tag";
            let expected =
                sorted(&SOURCE.sql(&format!("SELECT {columns} FROM {database}.{table}")));
            assert_eq!(
                sink.rows(&job, (&database, &table), columns, "id"),
                expected,
                "{table}, seed {seed}"
            );
        }
    }
}
