//! Tables that move between workers.

use std::time::Duration;

use rand::Rng;

use crate::harness::*;

const FAMILIES: std::ops::Range<u32> = 0..5;

fn start(job: &Job, worker: &str) -> Stream {
    job.stream_with(&["run", "--json", "--worker", worker, "job.yaml"])
}

fn for_each_family(database: &str, sql: &str) {
    let all = String::from_iter(FAMILIES.map(|family| sql.replace('#', &family.to_string())));
    SOURCE.sql(&format!("USE {database}; {all}"));
}

fn rows(server: Server, database: &str) -> Vec<String> {
    let is_source = server.port() == SOURCE.port();
    let merged = if is_source { "(TABLE s_all#_a UNION ALL TABLE s_all#_b) own" } else { "all#" };
    let queries = format!(
        "SELECT 'all#', id, v FROM {merged}; SELECT 'seats#', id, seat FROM seats#; SELECT 'bag#', v FROM bag#;"
    );
    let queries =
        String::from_iter(FAMILIES.map(|family| queries.replace('#', &family.to_string())));
    sorted(&server.sql(&format!("USE {database}; {queries}")))
}

/// B starts before A and falls behind. Keys change between the two starts, and A applies that and
/// more. Gives the job with A still running, and B gone.
fn before_the_move(database: &str) -> (Job, Stream) {
    SOURCE.create(database, "");
    TARGET.drop(database);
    for_each_family(database, "
        CREATE TABLE s_all#_a (id INT PRIMARY KEY, v INT); INSERT INTO s_all#_a VALUES (1, 1), (2, 2);
        CREATE TABLE s_all#_b (id INT PRIMARY KEY, v INT); INSERT INTO s_all#_b VALUES (50, 1);
        CREATE TABLE seats# (id INT PRIMARY KEY, seat INT UNIQUE); INSERT INTO seats# VALUES (1, 1), (2, 2);
        CREATE TABLE bag# (v INT); INSERT INTO bag# VALUES (1), (1);");
    let rules = format!(
        "route: [{{ source-table: '{database}.s_(all[0-9])_[ab]', sink-table: {database}.$1 }}]
pipeline: {{ execution.runtime-mode: '${{MODE}}', schema.change.behavior: evolve }}"
    );
    let job = Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), &TARGET.keys(), &rules)
        .in_mode("BATCH", 1);
    let (of_b, of_a) = (job.share("0/2"), job.share("1/2"));
    assert!(
        of_a.is_disjoint(&of_b) && of_a.len() + of_b.len() == 3 * FAMILIES.len(),
        "{of_a:?} {of_b:?}"
    );
    for kind in [".all", ".seats", ".bag"] {
        assert!(of_a.iter().any(|table| table.contains(kind)) && !of_b.is_empty(), "{of_a:?}");
    }

    let job = job.in_mode("STREAMING", 1);
    let epoch = format!(
        "SELECT value FROM _millrace._millrace_progress WHERE job = '{}@0-of-2' AND name = 'epoch'",
        job.name()
    );
    let mut b = start(&job, "0/2");
    b.wait_until("B has started", || TARGET.sql(&epoch) == "2");
    b.signal("-STOP");
    for_each_family(
        database,
        "
        UPDATE s_all#_a SET id = 3 WHERE id = 1; UPDATE seats# SET id = 3 WHERE id = 1;
        UPDATE seats# SET seat = 7 WHERE id = 2; UPDATE bag# SET v = 2 LIMIT 1;",
    );
    let mut a = start(&job, "1/2");
    for_each_family(database, "
        INSERT INTO s_all#_b VALUES (1, 9); UPDATE s_all#_a SET v = 8 WHERE id = 3; INSERT INTO seats# VALUES (1, 2);
        ALTER TABLE seats# ADD note INT DEFAULT 4; UPDATE seats# SET seat = 1 + seat * 10; INSERT INTO bag# VALUES (5);");
    let is_of_a =
        |row: &String| of_a.contains(&format!("{database}.{}", row.split(' ').next().unwrap()));
    let expected = Vec::from_iter(rows(SOURCE, database).into_iter().filter(is_of_a));
    a.wait_until("A has applied it all", || {
        rows(TARGET, database).into_iter().filter(is_of_a).eq(expected.clone())
    });
    assert_ne!(rows(TARGET, database), rows(SOURCE, database));
    b.kill();
    (job, a)
}

#[test]
fn a_table_moves_to_a_worker_that_is_behind_it() {
    let (job, a) = before_the_move("moved");
    a.signal("-STOP");
    let mut b = start(&job, "0/1");
    for_each_family("moved", "UPDATE seats# SET note = 5; INSERT INTO bag# VALUES (6);");
    b.wait_until("B has applied it all", || rows(TARGET, "moved") == rows(SOURCE, "moved"));
    a.signal("-CONT");
    a.end().fails(&["another run has taken this job over", "number of workers"]);
    b.stop().succeeds();
    assert_eq!(rows(TARGET, "moved"), rows(SOURCE, "moved"));
    job.verify(&[]).found(0);
}

/// The same sequence, with the sink made to say that A's tables are where B is.
#[test]
fn the_move_fails_with_the_boundary_of_the_workers_start() {
    let (job, a) = before_the_move("misled");
    a.stop().succeeds();
    let name = job.name();
    TARGET.sql(&format!(
        "USE _millrace; UPDATE _millrace_progress a, _millrace_progress b \
         SET a.value = JSON_SET(a.value, '$.position', b.value -> '$.position') \
         WHERE (a.job, a.name, b.job, b.name) = ('{name}@1-of-2', 'job', '{name}@0-of-2', 'job')"
    ));
    job.in_mode("BATCH", 1)
        .run_with(&["--worker", "0/1"])
        .fails(&["a key that another row has (id = "]);
}

#[test]
fn routes_and_flags_that_workers_cannot_share_are_refused() {
    let tables =
        String::from_iter((0..8).map(|n| format!("CREATE TABLE t{n} (id INT PRIMARY KEY);")));
    SOURCE.create("unshared", &tables);
    TARGET.drop("unshared");
    let routes = "route: [{ source-table: 'unshared.t[0-3]', sink-table: unshared.a }, { source-table: 'unshared.t[4-7]', sink-table: unshared.b }, \
        { source-table: 'unshared.t[0-7]', sink-table: unshared.z }]";
    let job = Sink::MySql.following(r"unshared.\.*", "", routes);
    job.run_with(&["--worker", "0/64"])
        .refuses(&["the sources of unshared.z are with different workers"]);
    job.run_with(&["--worker", "2/2"]).refuses(&["I from 0 to N - 1"]);
    job.edit("scan.startup.mode: initial", "server-id: 5400-5401, scan.startup.mode: initial");
    job.run_with(&["--worker", "0/3"]).refuses(&["a number for each of the 3 workers"]);
    let sql = "save-mode: custom-processing, custom-sql: 'DO 1'";
    let outcomes = ["0/2", "1/2"].map(|worker| {
        Sink::MySql.following("unshared.t0", sql, "").run_with(&["--worker", worker])
    });
    assert!(
        outcomes
            .iter()
            .any(|outcome| outcome.status == Some(2) && outcome.stderr.contains("must run once"))
    );
    Sink::Sqlite
        .following("unshared.t0", "", "")
        .run_with(&["--worker", "0/2"])
        .refuses(&["one writer at a time"]);
    Sink::MySql
        .snapshot("unshared.t0", "", "")
        .run_with(&["--worker", "0/2"])
        .refuses(&["millrace split"]);
    assert!(!TARGET.has_database("unshared"));
}

/// N goes 1, 3, 2, 4. Workers are killed and paused, and paused ones wake up among those of the next N.
fn survive_rescaling(sink: Sink) {
    let (ordeal, job) = Ordeal::new("rescaled", &[sink]);
    let job = job.in_mode("STREAMING", 2);
    let check = |outcome: Outcome| {
        let is_expected = ["taken this job over", "running already"]
            .iter()
            .any(|words| outcome.stderr.contains(words));
        assert!(outcome.status.is_none() || is_expected, "{}", outcome.stderr);
    };
    ordeal.during(|random| {
        let mut old: Vec<Stream> = Vec::new();
        for count in [1, 3, 2, 4] {
            let start = |index: usize| start(&job, &format!("{index}/{count}"));
            let mut workers = Vec::from_iter((0..count).map(start));
            for round in 0..rounds(12) / 4 {
                std::thread::sleep(Duration::from_millis(random.random_range(300..1200)));
                let victim = random.random_range(0..count);
                match random.random_range(0..3) {
                    0 => workers[victim].signal("-STOP"),
                    1 => workers.iter().for_each(|worker| worker.signal("-CONT")),
                    _ => {
                        check(workers.remove(victim).kill());
                        workers.insert(victim, start(victim));
                    }
                }
                if round == 1 {
                    old.iter().for_each(|worker| worker.signal("-CONT"));
                }
            }
            old.drain(..).for_each(|worker| check(worker.kill()));
            workers[0].signal("-STOP");
            old = workers;
            // A live run cannot be put out of a local folder.
            if sink.is_files() && sink != Sink::S3 {
                old.drain(..).for_each(|worker| check(worker.kill()));
            }
        }
        old.into_iter().for_each(|worker| check(worker.kill()));
    });
    let job = job.in_mode("BATCH", 2);
    ordeal.check(&job, || (0..4).for_each(|index| drop(job.share(&format!("{index}/4")))));
    ordeal.check(&job, || drop(job.run().succeeds()));
}

#[test]
fn mysql_survives_rescaling() {
    survive_rescaling(Sink::MySql);
}

macro_rules! in_the_soak {
    ($($name:ident: $sink:expr),+) => {
        $(#[test]
        #[ignore = "`just soak` runs it"]
        fn $name() {
            survive_rescaling($sink);
        })+
    };
}

in_the_soak!(
    postgres_survives_rescaling: Sink::Postgres,
    jsonl_survives_rescaling: Sink::Jsonl,
    s3_survives_rescaling: Sink::S3,
    kafka_survives_rescaling: Sink::Kafka,
    iceberg_survives_rescaling: Sink::Iceberg,
    doris_survives_rescaling: Sink::Doris
);
