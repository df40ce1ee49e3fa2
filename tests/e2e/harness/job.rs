//! A pipeline file in a folder of its own, and what the binary makes of it.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{SOURCE, Server, Sink, binary, repository};

pub struct Job {
    folder: TempDir,
    variables: Vec<(String, String)>,
    /// [`Job::run`] goes through `split`, `task` and `commit`.
    is_split: bool,
}

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Job {
    pub fn from_file(text: impl AsRef<[u8]>) -> Self {
        let job =
            Job { folder: tempfile::tempdir().unwrap(), variables: Vec::new(), is_split: false };
        std::fs::write(job.path("job.yaml"), text).unwrap();
        job
    }

    /// `source` and `sink` are keys in flow style; `rest` is more lines of the file.
    pub fn between(source: &str, tables: &str, sink: &str, rest: &str) -> Self {
        let pipeline = if rest.contains("pipeline:") { "" } else { "pipeline: { parallelism: 3 }" };
        Job::from_file(format!(
            "source: {{ {source}, tables: '{tables}', scan.startup.mode: snapshot }}\nsink: {{ {sink} }}\n{rest}\n{pipeline}\n"
        ))
    }

    pub fn new(tables: &str, sink: &str, rest: &str) -> Self {
        Job::between(&SOURCE.keys(), tables, sink, rest)
    }

    /// A job that reads the binlog, in batch mode unless `rest` has a `pipeline:`. It is named
    /// after its folder, so that tests do not share progress.
    pub fn following(source: &str, tables: &str, sink: &str, rest: &str) -> Self {
        let pipeline = if rest.contains("pipeline: {") {
            ""
        } else {
            "pipeline: { parallelism: 4, execution.runtime-mode: BATCH }"
        };
        let job = Job::between(source, tables, sink, &format!("{rest}\n{pipeline}"));
        // Another test may hold the shared server up for a while.
        job.edit(
            "scan.startup.mode: snapshot",
            "scan.snapshot.lock-timeout: 2min, scan.startup.mode: initial",
        );
        job.edit("pipeline: {", &format!("pipeline: {{ name: {},", job.name()));
        job
    }

    /// Commits changes only at a run's end, however much other tests have put into the log.
    pub fn with_one_commit(self) -> Self {
        self.edit("pipeline: {", "pipeline: { commit-interval: 60min,");
        self
    }

    /// Makes [`Job::run`] go through `split`, `task` and `commit`, which keep progress under the
    /// job's name and take the lock.
    pub fn split_if(self, is_split: bool) -> Self {
        if is_split && !self.text().contains(&self.name()) {
            self.edit("scan.startup.mode", "scan.snapshot.lock-timeout: 2min, scan.startup.mode");
            self.edit("pipeline: {", &format!("pipeline: {{ name: {},", self.name()));
        }
        Job { is_split, ..self }
    }

    pub fn name(&self) -> String {
        self.folder.path().file_name().unwrap().to_str().unwrap().replace('.', "")
    }

    /// Where in the bucket its files are: what `${JOB}` stands for.
    fn s3_prefix(&self) -> String {
        let given = self.variables.iter().rfind(|(name, _)| name == "JOB");
        given.map_or_else(|| self.name(), |(_, prefix)| prefix.clone())
    }

    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// With the languages' tools and libraries, as an author would have installed them.
    pub fn with_tools(self) -> Self {
        let folder = |name: &str| repository().join(name).display().to_string();
        std::os::unix::fs::symlink(folder("node_modules"), self.path("node_modules")).unwrap();
        let path =
            [super::variable("PATH"), folder(".tools/python/bin"), folder("node_modules/.bin")];
        self.with_variable("PATH", &path.join(":"))
            .with_variable("VIRTUAL_ENV", &folder(".tools/python"))
            .with_variable("CARGO_TARGET_DIR", &folder("target/authored"))
    }

    /// Copies a file of the repository into its folder.
    pub fn take(&self, path: &str, name: &str) {
        std::fs::copy(repository().join(path), self.path(name)).unwrap();
    }

    /// Replaces text in one of its files.
    pub fn edit_file(&self, name: &str, from: &str, to: &str) {
        let text = std::fs::read_to_string(self.path(name)).unwrap();
        assert!(text.contains(from), "{name} has no {from}");
        self.write(name, text.replace(from, to));
    }

    /// Its dead letters, in the order of their `id`.
    pub fn letters(&self) -> Vec<Value> {
        let path = self.path(&format!(".millrace/{}.rejected.jsonl", self.name()));
        let text = std::fs::read_to_string(path).unwrap();
        let mut letters =
            Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        letters.sort_by_key(|letter| letter["values"]["id"].to_string());
        letters
    }

    /// For a file that takes these from `${MODE}` and `${LANES}`.
    pub fn in_mode(self, mode: &str, lanes: u32) -> Self {
        self.with_variable("MODE", mode).with_variable("LANES", &lanes.to_string())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(self.path("job.yaml")).unwrap()
    }

    /// Replaces text in the pipeline file.
    pub fn edit(&self, from: &str, to: &str) {
        self.edit_file("job.yaml", from, to);
    }

    pub fn start(&self, arguments: &[&str]) -> Child {
        self.start_with(&[arguments, &["job.yaml"]].concat())
    }

    /// `arguments` name the file too.
    pub fn start_with(&self, arguments: &[&str]) -> Child {
        Command::new(binary())
            .args(arguments)
            .current_dir(self.folder.path())
            .env("MILLRACE_CACHE_DIR", repository().join("target/component-cache"))
            .env("JOB", self.name())
            .env("S3_SECRET", "millrace-secret")
            // A job that finds no keys must not ask the machine for those of its role.
            .env("AWS_METADATA_ENDPOINT", "http://127.0.0.1:0")
            .envs(self.variables.clone())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    /// `millrace guest`, with the words of `line`.
    pub fn guest(&self, line: &str) -> Outcome {
        self.step(&format!("guest {line}"))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// Starts a job that streams.
    pub fn stream(&self) -> Stream {
        self.stream_with(&["run", "--json", "job.yaml"])
    }

    pub fn stream_with(&self, arguments: &[&str]) -> Stream {
        Stream(Some(self.start_with(arguments)))
    }

    /// `millrace` with the words of `line`, which names the file if there is one.
    pub fn step(&self, line: &str) -> Outcome {
        self.start_with(&Vec::from_iter(line.split(' '))).into()
    }

    pub fn command(&self, arguments: &[&str]) -> Outcome {
        self.start(arguments).into()
    }

    pub fn plan(&self) -> Outcome {
        self.command(&["plan"])
    }

    pub fn run(&self) -> Outcome {
        if !self.is_split {
            return self.command(&["run", "--json"]);
        }
        let steps = ["split job.yaml --tasks 2", "task --index 0", "task --index 1"];
        let failure = steps.iter().map(|line| self.step(line)).find(|step| step.status != Some(0));
        failure.unwrap_or_else(|| self.step("commit --json"))
    }

    pub fn verify(&self, arguments: &[&str]) -> Outcome {
        self.command(&[&["verify", "--json"], arguments].concat())
    }

    /// The targets that a worker has, after a run of its own.
    pub fn share(&self, worker: &str) -> BTreeSet<String> {
        let report = self.run_with(&["--worker", worker]).succeeds().json();
        let tables = report["tables"].as_array().unwrap();
        tables.iter().map(|table| table["table"].as_str().unwrap().into()).collect()
    }

    pub fn run_with(&self, arguments: &[&str]) -> Outcome {
        self.command(&[&["run", "--json"], arguments].concat())
    }

    /// Asks DuckDB about the files below `lake`.
    #[track_caller]
    pub fn duckdb(&self, sql: &str) -> String {
        self.read("query", Sink::Parquet, &[sql])
    }

    /// Asks SQLite about `out.db`.
    #[track_caller]
    pub fn sqlite(&self, sql: &str) -> String {
        self.read("query", Sink::Sqlite, &[sql])
    }

    /// `kind` is `parquet` or `sqlite`.
    #[track_caller]
    pub fn assert_output_equals(&self, kind: &str, source: Server, database: &str) {
        if kind == "sqlite" { Sink::Sqlite } else { Sink::Parquet }.assert_equals(
            self,
            source,
            &[database.into()],
        );
    }

    #[track_caller]
    pub fn read(&self, verb: &str, sink: Sink, arguments: &[&str]) -> String {
        let kind = format!("{sink:?}").to_lowercase();
        let path = match sink {
            Sink::Sqlite => self.path("out.db"),
            Sink::S3 => self.s3_prefix().into(),
            _ => self.path("lake"),
        };
        let output = Command::new(repository().join(".tools/python/bin/python"))
            .arg(repository().join("tests/readers.py"))
            .args([verb].into_iter().chain(Some(&*kind).filter(|_| verb != "objects")))
            .arg(path)
            .args(arguments)
            .current_dir(self.folder.path())
            .envs(self.variables.clone())
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{kind} {arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }
}

/// A running job, which a failed test does not leave behind.
pub struct Stream(Option<Child>);

impl Stream {
    /// Fails at once if the job has ended.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut() -> bool) {
        super::wait_until(what, || {
            if let Some(child) = self.0.take_if(|child| child.try_wait().unwrap().is_some()) {
                panic!("the job has ended: {}", Outcome::from(child).stderr);
            }
            condition()
        });
    }

    #[track_caller]
    pub fn wait_until_equal(&mut self, target: Server, source: Server, database: &str) {
        let expected = source.contents(database);
        self.wait_until(&format!("{database} is equal"), || {
            target.try_contents(database).as_ref() == Ok(&expected)
        });
    }

    pub fn signal(&self, name: &str) {
        super::signal(self.0.as_ref().unwrap().id(), name);
    }

    pub fn stop(self) -> Outcome {
        self.signal("-TERM");
        self.end()
    }

    pub fn kill(self) -> Outcome {
        self.signal("-KILL");
        self.end()
    }

    /// Waits for it to end by itself.
    pub fn end(mut self) -> Outcome {
        self.0.take().unwrap().into()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill();
            // The test's output shows it only if the test fails.
            eprintln!("{}", Outcome::from(child).stderr);
        }
    }
}

impl From<Child> for Outcome {
    fn from(child: Child) -> Self {
        let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { status: status.code(), stdout: text(stdout), stderr: text(stderr) }
    }
}

impl Outcome {
    /// Runs `command` with `input` to read.
    pub fn of(command: &mut Command, input: &str) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        // It may have ended before it has read it all.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.into()
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.ends_with(0, &[])
    }

    /// Failed while running, saying each of `words`.
    #[track_caller]
    pub fn fails(self, words: &[&str]) -> Self {
        self.ends_with(1, words)
    }

    /// Refused the job before writing, saying each of `words`.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) -> Self {
        self.ends_with(2, words)
    }

    #[track_caller]
    pub fn ends_with(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "expected {words:?}\n{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "expected {word:?} in\n{}", self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn end(self) -> String {
        self.succeeds().json()["end_position"].as_str().unwrap().into()
    }

    /// What `verify` has found: missing, extra and differing rows.
    #[track_caller]
    pub fn found(self, status: i32) -> [u64; 3] {
        assert_eq!(self.status, Some(status), "{}{:.3000}", self.stderr, self.stdout);
        ["missing", "extra", "differing"].map(|kind| self.json()[kind].as_u64().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
