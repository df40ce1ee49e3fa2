//! Spark and Kubernetes.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

/// A file for each mode, which needs variables, a component, a TLS file and a volume.
fn deployed(startup: &str, mode: &str) -> Job {
    let job = Job::from_file(format!(
        "source: {{ type: mysql, hostname: db, username: sync, password: '${{NO}}', ssl-ca: tls/ca.pem, tables: shop.orders, scan.startup.mode: {startup} }}
transform: [{{ source-table: shop.orders, component: own/mask.wasm, config: {{ columns: [email], key: '${{MASK_KEY}}' }} }}]
sink: {{ type: parquet, path: lake }}   # «on»: $(HOME)
pipeline: {{ name: 'Shop to lake: {startup} {mode}', parallelism: 2, execution.runtime-mode: {mode} }}
"
    ));
    std::fs::create_dir(job.path("own")).unwrap();
    std::fs::copy(guest("mask"), job.path("own/mask.wasm")).unwrap();
    job
}

#[test]
fn each_mode_gets_its_workload() {
    let kinds = |job: &Job, flags: &str| {
        let list =
            job.step(format!("deploy kubernetes job.yaml --json {flags}").trim()).succeeds().json();
        Vec::from_iter(
            list["items"].as_array().unwrap().iter().map(|item| item["kind"].as_str().unwrap()),
        )
        .join(" ")
    };
    let (batch, streaming) = (deployed("initial", "BATCH"), deployed("initial", "STREAMING"));
    assert_eq!(
        kinds(&deployed("snapshot", "BATCH"), ""),
        "ConfigMap PersistentVolumeClaim Job Job Job"
    );
    assert_eq!(kinds(&batch, "--volume data"), "ConfigMap CronJob");
    assert_eq!(kinds(&batch, "--volume data --tasks 3"), "ConfigMap Job Job Job");
    assert_eq!(
        kinds(&streaming, "--volume data --workers 3"),
        "ConfigMap ConfigMap Service StatefulSet"
    );
    batch.step("deploy kubernetes job.yaml --workers 2").refuses(&["is for a STREAMING job"]);
    batch.step("deploy kubernetes job.yaml --schedule often").refuses(&["five fields"]);
    batch.edit("path: lake", "path: ../lake");
    batch.step("deploy kubernetes job.yaml").refuses(&["would be lost"]);
    batch.edit("path: ../lake", "path: lake, compresion: zstd");
    batch.step("deploy kubernetes job.yaml").refuses(&["`compresion`", "`compression`"]);
    batch.edit("ssl-ca:", "sslca:");
    batch.step("deploy kubernetes job.yaml").refuses(&["`sslca`", "`ssl-ca`"]);
    streaming.edit("'${NO}'", "hunter2");
    assert!(
        !streaming
            .step("deploy kubernetes job.yaml")
            .refuses(&["spells out a secret"])
            .stderr
            .contains("hunter2")
    );
}

/// The containers' own arguments, run here as the kubelet would give them.
#[test]
fn the_jobs_arguments_copy_a_database() {
    SOURCE
        .create("podded", &format!("CREATE TABLE t (id INT PRIMARY KEY); {}", fill("t", 50, "i")));
    let job = Sink::Sqlite.following("podded.t", "", "");
    let list = job.step("deploy kubernetes job.yaml --json --tasks 2").succeeds().json();
    let jobs = list["items"].as_array().unwrap().iter().filter(|item| item["kind"] == "Job");
    let pods = jobs.rev().flat_map(|item| {
        (0..item["spec"]["completions"].as_u64().unwrap_or(1)).map(move |index| (item, index))
    });
    let start = |(item, index): (&Value, u64)| {
        let arguments =
            item["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap().iter();
        let arguments = Vec::from_iter(arguments.map(|argument| {
            let here = argument
                .as_str()
                .unwrap()
                .replace("/job/", "")
                .replace("0.0.0.0:9464", "127.0.0.1:0");
            here.replace("$(JOB_COMPLETION_INDEX)", &index.to_string())
        }));
        job.stream_with(&Vec::from_iter(arguments.iter().map(String::as_str)))
    };
    Vec::from_iter(pods.map(start)).into_iter().for_each(|pod| drop(pod.end().succeeds()));
    job.assert_output_equals("sqlite", SOURCE, "podded");
}

fn kubectl(arguments: &str, input: &str) -> Outcome {
    Outcome::of(Command::new("kubectl").args(arguments.split(' ')), input)
}

#[test]
#[ignore = "needs kube-apiserver; `just interop` runs it"]
fn kubernetes_accepts_the_manifests_and_their_pods() {
    kubectl("create namespace strict", "").succeeds();
    kubectl("label namespace strict pod-security.kubernetes.io/enforce=restricted", "").succeeds();
    let apply = |text: &str| {
        kubectl(
            "apply --server-side --validate=strict --warnings-as-errors --output=json --filename=-",
            text,
        )
    };
    for (startup, mode, flags) in [
        ("snapshot", "BATCH", "--tasks 20"),
        ("initial", "BATCH", "--memory 900"),
        ("initial", "STREAMING", "--workers 3"),
    ] {
        let job = deployed(startup, mode);
        let text = job
            .step(&format!("deploy kubernetes job.yaml --namespace strict {flags}"))
            .succeeds()
            .stdout;
        let stored = apply(&text).succeeds().json();
        assert_eq!(
            stored["items"][0]["data"]["pipeline"],
            std::fs::read_to_string(job.path("job.yaml")).unwrap()
        );
        let specs = stored["items"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|item| [&item["spec"], &item["spec"]["jobTemplate"]["spec"]]);
        let templates = Vec::from_iter(
            specs.map(|spec| &spec["template"]).filter(|template| template.is_object()),
        );
        assert!(!templates.is_empty());
        for template in templates {
            // Only a pod itself is checked in full, and against the namespace's policy.
            let mut pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "own", "namespace": "strict" }, "spec": template["spec"] });
            kubectl("create --dry-run=server --filename=-", &pod.to_string()).succeeds();
            pod["spec"]["securityContext"] = json!({});
            kubectl("create --dry-run=server --filename=-", &pod.to_string())
                .fails(&["runAsNonRoot"]);
        }
    }
}

/// A Spark daemon, which ends with all that it has started.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = Command::new("kill").args(["-KILL", "--", &format!("-{}", self.0.id())]).status();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs Spark; `just interop` runs it"]
fn spark_copies_a_live_database_although_a_worker_dies() {
    let (mut ordeal, job) = Ordeal::new("sparked", &[Sink::MySql, Sink::Parquet]);
    (ordeal.may_repeat, ordeal.has_ddl) = (true, false);
    job.edit("scan.startup.mode", "scan.rate-limit: 600, scan.startup.mode");
    let (tools, free) = (repository().join(".tools/python/bin"), || {
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
    });
    let spark = |program: &str| {
        let mut command = Command::new(tools.join(program));
        command
            .env("PYSPARK_PYTHON", tools.join("python"))
            .env("PYSPARK_DRIVER_PYTHON", tools.join("python"));
        command
            .env("SPARK_LOCAL_IP", "127.0.0.1")
            .env("SPARK_LOCAL_DIRS", job.path("spark"))
            .current_dir(job.path(""));
        command
    };
    let daemon = |class: &str, arguments: String| {
        let mut command = spark("spark-class");
        command.arg(format!("org.apache.spark.deploy.{class}")).args(arguments.split(' '));
        command.env("SPARK_MASTER_OPTS", "-Dspark.master.rest.enabled=false");
        Daemon(
            command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
        )
    };
    let (port, common) = (free(), "--host 127.0.0.1 --webui-port 0");
    let master = format!("spark://127.0.0.1:{port}");
    let _master = daemon("master.Master", format!("{common} --port {port}"));
    wait_until("the master listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let worker = |name| {
        daemon(
            "worker.Worker",
            format!(
                "{common} --cores 1 --memory 1g --work-dir {} {master}",
                job.path(name).display()
            ),
        )
    };
    let (doomed, _survivor) = (worker("doomed"), worker("survivor"));

    let outcome = ordeal.during(|_| {
        let mut submit = spark("spark-submit");
        submit.args(["--master", &master, "--conf", "spark.ui.enabled=false", "--conf", "spark.log.level=WARN"]);
        submit.args(["--conf", "spark.cores.max=2", "--conf", "spark.scheduler.minRegisteredResourcesRatio=1"]);
        submit.arg(repository().join("spark/millrace_spark.py")).args("job.yaml --plan plan --tasks 4 --env MODE --env LANES --binary".split(' '));
        submit.arg(binary()).env("MODE", "BATCH").env("LANES", "1");
        let mut submit = submit.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let busy = format!("SELECT COUNT(*) FROM _millrace._millrace_progress WHERE job LIKE '{}@task-%' AND name = 'epoch'", job.name());
        wait_until("both workers have a task", || submit.try_wait().unwrap().is_some() || TARGET.try_sql(&busy).is_ok_and(|count| count == "2"));
        std::thread::sleep(std::time::Duration::from_secs(2));
        drop(doomed);
        Outcome::from(submit)
    });
    assert_eq!(outcome.ends_with(0, &["Lost executor"]).json()["tasks"], 4);
    // Each attempt fences, and then claims.
    let retried = format!(
        "SELECT MAX(value + 0) > 2 FROM _millrace._millrace_progress WHERE job LIKE '{}@task-%' AND name = 'epoch'",
        job.name()
    );
    assert_eq!(TARGET.sql(&retried), "1");
    job.edit("scan.rate-limit: 600, ", "");
    ordeal.check(&job, || drop(job.run().succeeds()));
}
