//! What runs the pod, for each kind of job.

use serde_json::{Value, json};

use super::pod::{FOLDER, PORT, Pod, literal};

/// How long a step waits for those before it.
const WAIT: &str = "7d";
const MOST_AT_ONCE: u16 = 16;

/// Three Jobs that are applied together, and wait for each other.
pub(super) fn split(pod: &Pod, tasks: u16, place: Option<&str>) -> Vec<Value> {
    // In the place of an earlier copy, the tasks would find its plan done.
    let run = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    let plan =
        literal(&format!("{}/{}-{run}", place.unwrap_or(&format!("{FOLDER}/.millrace")), pod.name));
    let step = |name: &str, arguments: &[&str]| {
        let spec = job(pod, name, &[&[name], arguments, &["--plan", &plan]].concat());
        pod.object("batch/v1", "Job", &format!("-{name}"), json!({ "spec": spec }))
    };
    let mut indexed = step("task", &["--index", "$(JOB_COMPLETION_INDEX)", "--wait", WAIT]);
    let spec = &mut indexed["spec"];
    (spec["completionMode"], spec["completions"]) = (json!("Indexed"), json!(tasks));
    (spec["parallelism"], spec["backoffLimit"]) =
        (json!(tasks.min(MOST_AT_ONCE)), json!(6 + tasks));
    let split = step("split", &[&literal(&pod.file), "--tasks", &tasks.to_string()]);
    vec![split, indexed, step("commit", &["--wait", WAIT])]
}

pub(super) fn increments(pod: &Pod, schedule: Option<&str>) -> Vec<Value> {
    let spec = json!({
        "schedule": schedule.unwrap_or("*/15 * * * *"),
        "concurrencyPolicy": "Forbid",
        "jobTemplate": { "spec": job(pod, "increment", &["run", &literal(&pod.file)]) },
    });
    vec![pod.object("batch/v1", "CronJob", "", json!({ "spec": spec }))]
}

/// The number of workers is read at each start of a container. So an old pod that a new one has
/// fenced comes back with the new number, and does not take its tables back.
pub(super) fn streaming(pod: &Pod, workers: u16) -> Vec<Value> {
    let index = "metadata.labels['apps.kubernetes.io/pod-index']";
    let count = json!({ "name": format!("{}-workers", pod.name), "key": "count" });
    let variables = [
        json!({ "name": "MILLRACE_WORKER", "valueFrom": { "fieldRef": { "fieldPath": index } } }),
        json!({ "name": "MILLRACE_WORKERS", "valueFrom": { "configMapKeyRef": count } }),
    ];
    let arguments =
        ["run", &literal(&pod.file), "--worker", "$(MILLRACE_WORKER)/$(MILLRACE_WORKERS)"];
    let (mut template, labels) =
        (pod.template("worker", &arguments, &variables), pod.labels(Some("worker")));
    template["metadata"]["annotations"]["millrace/workers"] = json!(workers.to_string());
    let service = json!({ "clusterIP": "None", "selector": labels, "ports": [{ "name": "metrics", "port": PORT }] });
    let set = json!({
        "serviceName": pod.name,
        "replicas": workers,
        "podManagementPolicy": "Parallel",
        "selector": { "matchLabels": labels },
        "template": template,
    });
    vec![
        pod.object(
            "v1",
            "ConfigMap",
            "-workers",
            json!({ "data": { "count": workers.to_string() } }),
        ),
        pod.object("v1", "Service", "", json!({ "spec": service })),
        pod.object("apps/v1", "StatefulSet", "", json!({ "spec": set })),
    ]
}

fn job(pod: &Pod, component: &str, arguments: &[&str]) -> Value {
    let mut template = pod.template(component, arguments, &[]);
    template["spec"]["restartPolicy"] = json!("Never");
    let disruption = json!({ "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] });
    json!({ "backoffLimit": 6, "podFailurePolicy": { "rules": [disruption] }, "template": template })
}
