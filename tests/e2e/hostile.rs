//! Components that try to hurt the host. Those that lie in their results are in `components`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";
const LIMITS: &str = "memory: 16MB, timeout: 2s, output: 4MB, rows: 100000";
/// Well above a job without components, and well below what any of these asks for.
const PEAK_MEGABYTES: u64 = 250;

/// Also checks the memory of the job's own process.
fn run_watched(job: &Job) -> Outcome {
    let (mut child, mut peak) = (job.start(&["run"]), 0);
    // The log must not fill the pipe.
    let stderr = child.stderr.take().unwrap();
    let stderr = std::thread::spawn(move || std::io::read_to_string(stderr).unwrap());
    wait_until("the job ends", || {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kilobytes = status.lines().find_map(|line| {
            line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok()
        });
        peak = peak.max(kilobytes.unwrap_or(0) >> 10);
        child.try_wait().unwrap().is_some()
    });
    assert!((1..PEAK_MEGABYTES).contains(&peak), "the job took {peak} MB");
    Outcome { stderr: stderr.join().unwrap(), ..child.into() }
}

fn unsigned(mut number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    [bytes, vec![number as u8]].concat()
}

/// A sound component that also holds a core module, which it instantiates `times` times.
fn grafted(module: &str, times: usize) -> Vec<u8> {
    const MODULE: u8 = 1;
    const INSTANCES: u8 = 2;
    let component = fs::read(guest("faulty_transform")).unwrap();
    let (mut rest, mut modules) = (&component[8..], 0);
    while let [id, sized @ ..] = rest {
        let digits = sized.iter().position(|byte| *byte < 0x80).unwrap() + 1;
        let length = sized[..digits]
            .iter()
            .rev()
            .fold(0, |length, byte| length << 7 | usize::from(byte & 0x7F));
        (rest, modules) = (&sized[digits + length..], modules + u8::from(*id == MODULE));
    }
    let section = |id, content: Vec<u8>| [vec![id], unsigned(content.len()), content].concat();
    let instances = [unsigned(times), [0, modules, 0].repeat(times)].concat();
    [
        component,
        section(MODULE, wat::parse_str(format!("(module {module})")).unwrap()),
        section(INSTANCES, instances),
    ]
    .concat()
}

#[test]
fn start_up_and_compiling_are_limited() {
    SOURCE.create("grafted", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    // Each local must be carried through each branch.
    let sums = String::from_iter((0..20_000).map(|local| format!("local.get {local} i32.add ")));
    let bomb = format!(
        "(func (export \"f\") (param i32) (result i32) (local {}) {} i32.const 0 {sums})",
        "i32 ".repeat(20_000),
        "(loop (br_if 0 (local.get 0)))".repeat(20_000)
    );
    let components = [
        (grafted("(func $f (loop (br 0))) (start $f)", 1), "", "time limit of 2s"),
        (grafted("(func $f (call $f)) (start $f)", 1), "", "call stack exhausted"),
        (grafted("(memory 65536)", 1), "", "memory limit of 16 MB"),
        (grafted("(memory i64 1000000)", 1), "", "memory limit of 16 MB"),
        (grafted(&"(memory 64)".repeat(5), 1), "", "memory limit of 16 MB"),
        (grafted(&"(memory 0)".repeat(50), 1), "", "memory count too high"),
        (grafted("(table 10000000 funcref)", 1), "", "memory limit of 16 MB"),
        (
            grafted(
                "(table 0 funcref) (func $f (loop (drop (table.grow (ref.null func) (i32.const 100000))) (br 0))) (start $f)",
                1,
            ),
            "",
            "memory limit of 16 MB",
        ),
        (grafted(&"(table 0 funcref)".repeat(60), 2), "", "table count too high"),
        (grafted("", 500), "", "instance count too high"),
        (grafted("(memory 1 1 shared)", 1), "", "not a valid component"),
        (grafted(&bomb, 1), ", compile-timeout: 1s", "took longer than its limit of 1s"),
        (grafted(&bomb, 1), ", compile-memory: 150MB", "went over its memory limit of 150 MB"),
        (grafted(&bomb, 1), ", size: 100KB", "larger than its limit of 0.098 MB"),
        (
            wat::parse_str(
                r#"(component (import "other:host/shell" (instance (export "run" (func)))))"#,
            )
            .unwrap(),
            "",
            "does not provide",
        ),
    ];
    for (component, more, words) in components {
        let rule = format!(
            "transform: [{{ source-table: grafted.t, component: c.wasm, limits: {{ {LIMITS}{more} }} }}]"
        );
        let job = Job::new("grafted.t", SQLITE, &rule);
        job.write("c.wasm", component);
        run_watched(&job).refuses(&["c.wasm", words]);
        assert!(!job.path("out.db").exists(), "{words}");
    }
}

fn faulty(database: &str, fault: &str) -> Job {
    let table = format!("{database}.t");
    Job::new(
        &table,
        SQLITE,
        &rule(
            "transform",
            &table,
            "faulty_transform",
            &format!("config: {fault}, limits: {{ {LIMITS} }}"),
        ),
    )
}

#[test]
fn floods_are_limited() {
    SOURCE.create(
        "flooded",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, big LONGBLOB); {}",
            fill("t", 1000, "i, IF(i = 1, REPEAT('x', 1000000), '')")
        ),
    );
    for (fault, words) in [
        ("floods", "output limit of 4 MB"),
        ("amplifies", "output limit of 4 MB"),
        ("piecemeal", "output limit of 4 MB"),
        ("many-rows", "200000 rows of one batch, over its limit of 100000"),
        ("hoards", "memory limit of 16 MB"),
        ("hoards-handles", "handle limit exceeded"),
        ("shouts", "time limit of 2s"),
    ] {
        let job = faulty("flooded", fault);
        let outcome =
            run_watched(&job).fails(&[words, "faulty_transform.wasm failed on flooded.t"]);
        assert!(
            outcome.stderr.len() < 150_000,
            "{fault} has logged {} bytes",
            outcome.stderr.len()
        );
        assert_eq!(job.sqlite("SELECT COUNT(*) FROM flooded_t"), "0", "{fault}");
    }
}

#[test]
fn a_batch_that_is_too_big_goes_in_halves_and_a_leak_gets_a_fresh_instance() {
    SOURCE
        .create("halved", &format!("CREATE TABLE t (id INT PRIMARY KEY); {}", fill("t", 300, "i")));
    for fault in ["greedy", "leaks"] {
        let job = faulty("halved", fault);
        job.edit("scan.startup", "scan.incremental.snapshot.chunk.size: 25, scan.startup");
        job.run().succeeds();
        assert_eq!(
            job.sqlite("SELECT COUNT(*), SUM(id) FROM halved_t WHERE out = 'a'"),
            "300\t45150"
        );
    }
}

#[test]
fn a_cache_that_others_can_write_to_is_not_used() {
    SOURCE.create("shared_cache", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = faulty("shared_cache", "logs").with_variable("MILLRACE_CACHE_DIR", "cache");
    job.run().succeeds();
    // Only the cache can meet this.
    job.edit("memory:", "compile-memory: 1KB, memory:");
    job.run().succeeds();
    fs::set_permissions(job.path("cache"), fs::Permissions::from_mode(0o777)).unwrap();
    job.run().refuses(&["compiling"]);
}
