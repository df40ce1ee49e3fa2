//! Broken connections, full disks and damaged state. Each ends in recovery or a clear error.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::*;

/// Waits until the job has copied every table, and has committed changes that came after the last harm.
fn await_recovery(job: &Job, stream: &mut Stream, database: &str) {
    let order = |position: &str| {
        position
            .split_once(':')
            .map(|(file, offset)| (file.to_owned(), offset.parse::<u64>().unwrap()))
    };
    let harmed = order(&SOURCE.log_end());
    stream.wait_until("the job has gone on by itself", || {
        SOURCE.sql(&format!("INSERT INTO {database}.bag (v) VALUES (9)"));
        let status = job.command(&["status", "--json"]).succeeds().json();
        status["tables"].as_array().unwrap().iter().all(|table| {
            table["phase"] != "snapshot" && table["position"].as_str().and_then(order) > harmed
        })
    });
}

/// One streaming process lives through it all, behind a proxy at each end.
fn survive_bad_connections(sink: Sink, port: String) {
    let (mut ordeal, job) = Ordeal::new("harmed", &[sink]);
    // A statement that alters a table may take any time, so a stall in one is not noticed.
    ordeal.has_ddl = false;
    let ends = [SOURCE.port(), port].map(|port| {
        let proxy = Proxy::to(&port);
        match job.text().contains(&format!("port: {port},")) {
            true => job.edit(
                &format!("port: {port},"),
                &format!("port: {}, ssl-mode: disabled,", proxy.port),
            ),
            false => job.edit(&format!(":{port}'"), &format!(":{}'", proxy.port)),
        }
        proxy
    });
    job.edit("commit-interval", "stall-timeout: 5s, restart-attempts: 100, commit-interval");
    let (job, commit) = (
        job.in_mode("STREAMING", 2),
        if sink == Sink::S3 { "\"format_version\"" } else { "COMMIT" },
    );
    let mut harms = vec![
        (0, Harm::Cut(8000)),
        (1, Harm::Stall(8000)),
        (0, Harm::Stall(8000)),
        (1, Harm::LoseReply(commit)),
    ];
    let later = [
        (0, Harm::Cut(300)),
        (1, Harm::LoseReply(commit)),
        (1, Harm::Cut(300)),
        (1, Harm::Stall(300)),
        (1, Harm::LoseReply(commit)),
    ];
    harms.extend(later.into_iter().cycle().take(rounds(20) as usize / 10));
    // A job that cannot even be planned is refused, and not started again.
    ends[0].arm_after("FORCE INDEX", harms[0].1);
    let mut stream = job.stream();
    ordeal.during(|random| {
        for (index, (end, harm)) in harms.into_iter().enumerate() {
            if index > 0 {
                ends[end].arm(harm);
            }
            stream.wait_until(&format!("{harm:?} has struck"), || {
                // A large transaction gives the proxy a large write, once the copy is over.
                SOURCE
                    .try_sql(&format!(
                        "UPDATE {}.plain SET v = v + 1 WHERE id BETWEEN 100 AND 450",
                        ordeal.database
                    ))
                    .ok();
                std::thread::sleep(Duration::from_millis(200));
                ends[end].has_struck()
            });
            let stall = if matches!(harm, Harm::Stall(_)) { 5000 } else { 0 };
            std::thread::sleep(Duration::from_millis(stall + random.random_range(0..1500)));
            // Otherwise the pauses between attempts would grow to half a minute each.
            if index >= 3 && index % 2 == 1 {
                await_recovery(&job, &mut stream, &ordeal.database);
            }
        }
    });
    await_recovery(&job, &mut stream, &ordeal.database);
    stream.stop().ends_with(0, &["starting again", "nothing has been read or written for 5s"]);
    job.edit("stall-timeout: 5s, ", "");
    let job = job.in_mode("BATCH", 2);
    ordeal.check(&job, || drop(job.run().succeeds()));
}

#[test]
#[ignore = "`just soak` runs it"]
fn mysql_survives_bad_connections() {
    survive_bad_connections(Sink::MySql, TARGET.port());
}

#[test]
#[ignore = "`just soak` runs it"]
fn postgres_survives_bad_connections() {
    survive_bad_connections(Sink::Postgres, variable("POSTGRES_PORT"));
}

#[test]
#[ignore = "`just soak` runs it"]
fn s3_survives_bad_connections() {
    survive_bad_connections(Sink::S3, variable("S3_PORT"));
}

#[test]
fn a_stalled_copy_says_so_and_a_lost_reply_repeats_nothing() {
    SOURCE.create("stalled", &format!("CREATE TABLE bag (v INT); {}", fill("bag", 9000, "i")));
    TARGET.drop("stalled");
    let [source, sink] = [SOURCE, TARGET].map(|server| Proxy::to(&server.port()));
    let settings =
        "pipeline: { execution.runtime-mode: BATCH, stall-timeout: 3s, restart-attempts: 0 }";
    let job = Job::following(&source.keys(), "stalled.bag", &sink.keys(), settings);
    // The size alone would also fit the list of writers, which grows with the other tests.
    sink.arm_after("LOAD DATA", Harm::Stall(30_000));
    job.run().fails(&["nothing has been read or written for 3s", "`stall-timeout`"]);
    // Whatever the stalled connection has locked, the next stall frees.
    job.edit("restart-attempts: 0", "restart-attempts: 9");
    job.run().succeeds();
    SOURCE.sql("INSERT INTO stalled.bag VALUES (7), (7)");
    job.edit("stall-timeout: 3s, ", "");
    sink.arm(Harm::LoseReply("COMMIT"));
    job.run().ends_with(0, &["starting again"]);
    TARGET.assert_equals(SOURCE, "stalled");
}

/// A small file system of its own, in a namespace that needs no privilege.
struct Disk(Child, PathBuf);

impl Disk {
    /// Makes it appear as `name` in the job's folder.
    fn new(job: &Job, name: &str) -> Disk {
        let mut holder = Command::new("unshare");
        let point = job.path("mount");
        std::fs::create_dir_all(&point).unwrap();
        holder.args([
            "--user",
            "--map-root-user",
            "--mount",
            "sh",
            "-ec",
            r#"mount -t tmpfs -o size=64m none "$0"; echo; cat"#,
        ]);
        let mut holder =
            holder.arg(&point).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(
            BufReader::new(holder.stdout.take().unwrap()).read_line(&mut String::new()).unwrap(),
            1
        );
        let root = PathBuf::from(format!("/proc/{}/root{}", holder.id(), point.display()));
        std::fs::create_dir(root.join(name)).unwrap();
        std::os::unix::fs::symlink(root.join(name), job.path(name)).unwrap();
        Disk(holder, root.join("ballast"))
    }

    fn fill(&self, free_bytes: u64) {
        let mut ballast = std::fs::File::create(&self.1).unwrap();
        while ballast.write_all(&[1; 1 << 16]).is_ok() {}
        ballast.set_len(ballast.metadata().unwrap().len() - free_bytes).unwrap();
    }

    fn free(&self) {
        std::fs::remove_file(&self.1).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "`just soak` runs it"]
fn files_survive_a_full_disk() {
    for sink in [Sink::Parquet, Sink::Jsonl] {
        let (mut ordeal, job) = Ordeal::new("full", &[sink]);
        // DDL during a copy takes a second attempt.
        ordeal.has_ddl = false;
        job.edit("commit-interval", "restart-attempts: 0, commit-interval");
        let (disk, mut failures) = (Disk::new(&job, "lake"), 0);
        ordeal.during(|random| {
            // Enough for some to fail, however short the soak.
            for round in 0..(rounds(50) / 5).max(10) {
                disk.fill(4096 * random.random_range(0..16));
                let outcome = job.run();
                failures += u32::from(outcome.status != Some(0));
                assert!(
                    outcome.status == Some(0) || outcome.stderr.contains("No space left on device"),
                    "{}",
                    outcome.stderr
                );
                disk.free();
                if round % 4 == 3 {
                    job.run().succeeds();
                }
            }
        });
        assert!(failures > 2);
        ordeal.check(&job, || drop(job.run().succeeds()));
    }
}

#[test]
#[ignore = "`just soak` runs it"]
fn rejected_rows_survive_a_full_disk() {
    SOURCE.create(
        "crowded",
        &format!(
            "SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, day DATE); {}",
            fill("t", 900, "i, IF(i % 3, '2020-01-01', '0000-00-00')")
        ),
    );
    let job = Sink::Parquet.following("crowded.t", "on-error: dead-letter", "");
    let disk = Disk::new(&job, ".millrace");
    disk.fill(8192);
    job.run().fails(&["cannot keep rejected rows", "No space left on device", "dead-letter-path"]);
    disk.free();
    job.run().succeeds();
    let letters =
        std::fs::read_to_string(job.path(&format!(".millrace/{}.rejected.jsonl", job.name())))
            .unwrap();
    assert!(
        (3..=900).step_by(3).all(
            |id| letters.contains(&format!(r#""values":{{"id":"{id}","day":"0000-00-00"}}}}"#))
        )
    );
    SOURCE.sql("SET sql_mode = ''; UPDATE crowded.t SET day = '2021-01-01' WHERE id % 3 = 0");
    job.run().succeeds();
    job.command(&["retry"]).succeeds();
    job.verify(&[]).found(0);
}

#[test]
fn damaged_state_is_refused_and_the_advice_works() {
    SOURCE.create(
        "damaged",
        &format!("CREATE TABLE t (id INT PRIMARY KEY); {} ANALYZE TABLE t", fill("t", 4000, "i")),
    );
    let (job, mut random) =
        (Sink::Jsonl.following("damaged.t", "", ""), SmallRng::seed_from_u64(3));
    let mut damage = |name: &str, step: &str| {
        let whole = std::fs::read(job.path(name)).unwrap();
        let digits = Vec::from_iter((1..whole.len()).filter(|&at| {
            whole[at].is_ascii_digit()
                && !whole[..at].ends_with(b"crc")
                && !whole[..at].ends_with(b"crc3")
        }));
        for round in 0..rounds(6) {
            let mut bytes = whole.clone();
            match round % 2 {
                0 => bytes.truncate(random.random_range(0..whole.len())),
                _ => bytes[digits[random.random_range(2..digits.len())]] ^= 1,
            }
            job.write(name, bytes);
            job.step(step).refuses(&["is damaged", "help:"]);
        }
        whole
    };
    job.step("split job.yaml --tasks 2").succeeds();
    damage(".millrace/plan/plan.json", "task --index 0");
    job.step("split job.yaml --tasks 1 --restart").succeeds();
    job.step("task --index 0").succeeds();
    job.step("commit").succeeds();
    let progress = format!("lake/.millrace-jobs/{}.jsonl.json", job.name());
    damage(&progress, "run job.yaml");
    std::fs::remove_file(job.path(&progress)).unwrap();
    std::fs::remove_dir_all(job.path("lake/damaged")).unwrap();
    job.run().succeeds();
    assert_eq!(job.verify(&[]).succeeds().json()["tables"][0]["equal"], 4000);
}
