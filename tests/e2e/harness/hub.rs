//! `millrace serve` in a folder of its own, and its tenants.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Deserializer, Value};

use super::{Job, Outcome, SOURCE, binary, guest, repository, wait_until};

pub struct Hub {
    /// Its folder, in which commands run too.
    pub home: Job,
    pub url: String,
    pub admin: String,
    pub process: Child,
    flags: Vec<String>,
    authority: Option<String>,
}

pub struct Tenant {
    pub name: String,
    pub token: String,
    url: String,
    home: Job,
}

/// The status and the body, which is a string unless it is JSON.
pub fn http(url: &str, method: &str, path: &str, token: Option<&str>, body: &str) -> (u16, Value) {
    let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    let token = token.map(|token| format!("authorization: Bearer {token}\r\n")).unwrap_or_default();
    let head = format!(
        "{method} {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{token}content-length: {}",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| body.into()))
}

impl Hub {
    pub fn start(flags: &[&str]) -> Self {
        let (home, flags) =
            (Job::from_file(""), Vec::from_iter(flags.iter().map(ToString::to_string)));
        let (process, started) = Self::launch(&home, "127.0.0.1:0", &flags);
        let [url, admin] =
            ["url", "admin_token"].map(|key| started[key].as_str().unwrap().to_owned());
        Hub { home, url, admin, process, flags, authority: None }
    }

    /// On the folder `data` in `home`, which has an admin already.
    pub fn reopen(home: Job, admin: String) -> Self {
        let (process, started) = Self::launch(&home, "127.0.0.1:0", &[]);
        let url = started["url"].as_str().unwrap().into();
        Hub { home, url, admin, process, flags: Vec::new(), authority: None }
    }

    fn launch(home: &Job, address: &str, flags: &[String]) -> (Child, Value) {
        let folder = |name: &str| repository().join(name).display().to_string();
        let tools =
            [super::variable("PATH"), folder(".tools/python/bin"), folder("node_modules/.bin")];
        let mut process = Command::new(binary())
            .args(["serve", "--json", "--data=data", "--bind", address])
            .args(flags)
            .current_dir(home.path(""))
            .env("SERVERS_OWN", "classified")
            .env("PATH", tools.join(":"))
            .env("MILLRACE_CACHE_DIR", repository().join("target/component-cache"))
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(home.path("log")).unwrap())
            .spawn()
            .unwrap();
        let started: Value = Deserializer::from_reader(process.stdout.take().unwrap())
            .into_iter()
            .next()
            .unwrap()
            .unwrap();
        assert!(started["url"].is_string(), "{started}");
        (process, started)
    }

    /// Ends it with a signal, does something, and starts it again at the same address.
    pub fn restart(&mut self, signal: &str, meanwhile: impl FnOnce()) {
        super::signal(self.process.id(), signal);
        self.process.wait().unwrap();
        meanwhile();
        let (process, started) =
            Self::launch(&self.home, self.url.rsplit('/').next().unwrap(), &self.flags);
        self.process = process;
        assert_eq!(started["admin_token"], Value::Null);
    }

    /// As the server's admin, with the words of `line`.
    pub fn cli(&self, line: &str) -> Outcome {
        let access = ["--json", "--server", &self.url, "--token", &self.admin];
        let authority = self.authority.iter().flat_map(|file| ["--ca", file]);
        self.home.start_with(&Vec::from_iter(line.split(' ').chain(access).chain(authority))).into()
    }

    /// Has the commands check the server's certificate against this file.
    pub fn trust(&mut self, authority: &str) {
        self.authority = Some(authority.into());
    }

    pub fn token(&self, tenant: &str, role: &str) -> String {
        self.cli(&format!("token create {role} --role {role} --tenant {tenant}")).succeeds().json()
            ["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// It may reach `SOURCE`, which is its connection `shop`.
    pub fn tenant(&self, name: &str, flags: &str) -> Tenant {
        self.cli(
            format!("tenant create {name} --allow-host 127.0.0.1:{} {flags}", SOURCE.port()).trim(),
        )
        .succeeds();
        let tenant = self.member(name, "write");
        tenant
            .cli(&format!(
                "connection save shop --type mysql hostname=127.0.0.1 username=root port={}",
                SOURCE.port()
            ))
            .succeeds();
        tenant
    }

    /// Acts in a tenant with a new token of this role.
    pub fn member(&self, tenant: &str, role: &str) -> Tenant {
        let token = self.token(tenant, role);
        let home = Job::from_file("")
            .with_variable("MILLRACE_SERVER", &self.url)
            .with_variable("MILLRACE_TOKEN", &token);
        let home = match &self.authority {
            Some(file) => home.with_variable("MILLRACE_CA", file),
            None => home,
        };
        Tenant { name: tenant.into(), token, url: self.url.clone(), home }
    }

    pub fn files(&self, tenant: &Tenant) -> PathBuf {
        self.home.path(&format!("data/tenants/{}/files", tenant.name))
    }

    /// A job that reads `out.db` and `lake` in the tenant's folder.
    pub fn reader(&self, tenant: &Tenant) -> Job {
        let job = Job::from_file("");
        for name in ["out.db", "lake"] {
            std::os::unix::fs::symlink(self.files(tenant).join(name), job.path(name)).unwrap();
        }
        job
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Tenant {
    /// `~` in `line` is a space within a word.
    pub fn spawn(&self, line: &str) -> Child {
        let words = Vec::from_iter(line.split(' ').map(|word| word.replace('~', " ")));
        self.home.start_with(&Vec::from_iter(words.iter().map(String::as_str).chain(["--json"])))
    }

    pub fn cli(&self, line: &str) -> Outcome {
        self.spawn(line).into()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        self.home.write(name, content);
    }

    pub fn upload(&self, component: &str) -> String {
        self.cli(&format!("component upload {}", guest(component))).succeeds().json()["reference"]
            .as_str()
            .unwrap()
            .into()
    }

    pub fn try_save(&self, name: &str, text: &str) -> Outcome {
        self.write("job.yaml", text);
        self.cli(&format!("pipeline save job.yaml --name {name}"))
    }

    /// `mode` is `snapshot`, `BATCH` or `STREAMING`. `tables` and `sink` may go on in flow style.
    #[track_caller]
    pub fn save(&self, name: &str, mode: &str, tables: &str, sink: &str, rest: &str) {
        let (startup, mode) = if mode == "snapshot" { (mode, "BATCH") } else { ("initial", mode) };
        let source = format!(
            "connection: shop, scan.startup.mode: {startup}, scan.snapshot.lock-timeout: 2min, tables: {tables}"
        );
        self.try_save(name, &format!("source: {{ {source} }}\nsink: {{ {sink} }}\npipeline: {{ execution.runtime-mode: {mode} }}\n{rest}")).succeeds();
    }

    #[track_caller]
    pub fn start(&self, pipeline: &str) -> String {
        self.cli(&format!("runs start {pipeline}")).succeeds().json()["id"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let (status, body) = http(
            &self.url,
            "GET",
            &format!("/v1/tenants/{}/{path}", self.name),
            Some(&self.token),
            "",
        );
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The status and the answer of a request within the tenant.
    pub fn send(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let path = format!("/v1/tenants/{}/{path}", self.name);
        http(&self.url, method, &path, Some(&self.token), &body.to_string())
    }

    pub fn metrics(&self) -> String {
        http(&self.url, "GET", "/metrics", Some(&self.token), "").1.as_str().unwrap().into()
    }

    pub fn runs(&self) -> Vec<Value> {
        self.get("runs").as_array().unwrap().iter().rev().cloned().collect()
    }

    /// Fails at once if the run has ended otherwise.
    #[track_caller]
    pub fn wait(&self, id: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let mut run = Value::Null;
        wait_until("the run is as expected", || {
            run = self.get(&format!("runs/{id}"));
            assert!(condition(&run) || run["ended_at"].is_null(), "{run}");
            condition(&run)
        });
        run
    }
}
