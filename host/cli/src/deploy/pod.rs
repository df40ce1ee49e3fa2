//! The pod that every workload runs, with its files, secrets and volume.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_model::Diagnostic;
use millrace_plan::{Pipeline, Shipment};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::Options;
use crate::commands::Invocation;
use crate::connectors::{local_output, tls_files};

/// Where the pipeline file is in the pod, and so what its paths are relative to.
pub(super) const FOLDER: &str = "/job";
pub(super) const PORT: u16 = 9464;
const USER: u32 = 65532;
/// A ConfigMap holds 1 MiB.
const MOST_BYTES: usize = 1_000_000;
const PIPELINE_KEY: &str = "pipeline";

pub(super) struct Pod<'a> {
    options: &'a Options,
    pipeline: &'a Pipeline,
    variables: &'a BTreeSet<String>,
    /// Short enough for a suffix, and for what controllers add to that.
    pub(super) name: String,
    /// The pipeline file's path in the pod.
    pub(super) file: String,
    /// The components and their files, by their paths in the pod.
    files: BTreeMap<PathBuf, Vec<u8>>,
    tls_files: BTreeSet<PathBuf>,
    claim: Option<String>,
}

impl<'a> Pod<'a> {
    pub(super) fn new(
        options: &'a Options,
        Shipment { pipeline, variables }: &'a Shipment,
        invocation: &Invocation,
        keeps_plan: bool,
    ) -> Result<Self> {
        let ends =
            [&pipeline.source].into_iter().chain(pipeline.sinks.iter().map(|sink| &sink.options));
        let tls_files = ends.flat_map(tls_files).map(|file| in_pod(Path::new(&file.value)));
        let outputs =
            Vec::from_iter(pipeline.sinks.iter().filter_map(|sink| local_output(&sink.options)));
        let is_kept = |path: &Path| in_pod(path).starts_with(FOLDER);
        let lost = outputs
            .iter()
            .find(|output| !is_kept(Path::new(output.value.trim_start_matches("file://"))));
        let letters = pipeline.dead_letter_path.as_deref().filter(|path| !is_kept(path));
        if let Some(key) =
            lost.map(|output| output.key.as_str()).or(letters.map(|_| "dead-letter-path"))
        {
            return Err(Diagnostic::new(format!(
                "`{key}` leads out of the pod's volume, so what is written would be lost"
            ))
            .help("write a path below the pipeline file's folder, or for a sink one in `s3://`")
            .into());
        }
        let name = dns_name(&invocation.job_name(pipeline));
        let has_letters = pipeline.sinks.iter().any(|sink| sink.dead_letters);
        let needs_volume = keeps_plan || has_letters || !outputs.is_empty();
        Ok(Pod {
            options,
            pipeline,
            variables,
            file: format!(
                "{FOLDER}/{}",
                options.file.file_name().unwrap_or_default().to_string_lossy()
            ),
            files: read_files(pipeline, invocation.base())?,
            tls_files: tls_files.collect(),
            claim: options.volume.clone().or_else(|| needs_volume.then(|| name.clone())),
            name,
        })
    }

    pub(super) fn object(&self, api: &str, kind: &str, suffix: &str, body: Value) -> Value {
        let mut metadata =
            json!({ "name": format!("{}{suffix}", self.name), "labels": self.labels(None) });
        if let Some(namespace) = &self.options.namespace {
            metadata["namespace"] = json!(namespace);
        }
        merged(json!({ "apiVersion": api, "kind": kind, "metadata": metadata }), body)
    }

    pub(super) fn labels(&self, component: Option<&str>) -> Value {
        let labels = json!({ "app.kubernetes.io/name": "millrace", "app.kubernetes.io/instance": self.name });
        merged(
            labels,
            component
                .map_or(json!({}), |component| json!({ "app.kubernetes.io/component": component })),
        )
    }

    /// The objects that the pod refers to, apart from the Secret, which is the user's to make.
    pub(super) fn needs(&self) -> Vec<Value> {
        let binary = self
            .files
            .values()
            .enumerate()
            .map(|(index, content)| (file_key(index), json!(STANDARD.encode(content))));
        let data = json!({ "data": { PIPELINE_KEY: self.pipeline.text }, "binaryData": Value::from_iter(binary) });
        let claim = json!({ "spec": { "accessModes": ["ReadWriteMany"], "resources": { "requests": { "storage": "10Gi" } } } });
        let is_new = self.claim.is_some() && self.options.volume.is_none();
        let claim = is_new.then(|| self.object("v1", "PersistentVolumeClaim", "", claim));
        let keys = Vec::from_iter(
            self.variables.iter().cloned().chain(self.tls_files.iter().map(|path| tls_key(path))),
        );
        if !keys.is_empty() {
            tracing::info!("the Secret `{}` must have the keys {}", self.secret(), keys.join(", "));
        }
        [self.object("v1", "ConfigMap", "", data)].into_iter().chain(claim).collect()
    }

    fn secret(&self) -> &str {
        self.options.secret.as_ref().unwrap_or(&self.name)
    }

    /// Kubernetes reads `$(NAME)` in `arguments`, so other text there must be [`literal`].
    pub(super) fn template(
        &self,
        component: &str,
        arguments: &[&str],
        variables: &[Value],
    ) -> Value {
        let reference = |key: &String| json!({ "name": key, "valueFrom": { "secretKeyRef": { "name": self.secret(), "key": key } } });
        let cache = json!({ "name": "MILLRACE_CACHE_DIR", "value": "/tmp/cache" });
        let env = Vec::from_iter(
            self.variables.iter().map(reference).chain(variables.iter().cloned()).chain([cache]),
        );
        let folder = match &self.claim {
            Some(claim) => {
                json!({ "name": "job", "persistentVolumeClaim": { "claimName": claim } })
            }
            None => json!({ "name": "job", "emptyDir": {} }),
        };
        let mut volumes = vec![
            folder,
            json!({ "name": "tmp", "emptyDir": {} }),
            json!({ "name": "files", "configMap": { "name": self.name } }),
        ];
        volumes.extend(self.tls_files.first().map(|_| json!({ "name": "tls", "secret": { "secretName": self.secret(), "defaultMode": 0o440 } })));
        let mount = |volume: &str, path: &Path, key: &str| json!({ "name": volume, "mountPath": path, "subPath": key, "readOnly": true });
        let mut mounts = vec![
            json!({ "name": "job", "mountPath": FOLDER }),
            json!({ "name": "tmp", "mountPath": "/tmp" }),
            mount("files", Path::new(&self.file), PIPELINE_KEY),
        ];
        mounts.extend(
            self.files
                .keys()
                .enumerate()
                .map(|(index, path)| mount("files", path, &file_key(index))),
        );
        mounts.extend(self.tls_files.iter().map(|path| mount("tls", path, &tls_key(path))));

        let lanes = self.pipeline.parallelism as u32;
        let memory = format!("{}Mi", self.options.memory.unwrap_or(384 + 128 * lanes));
        let probe = |path: &str, failures: u32| json!({ "httpGet": { "path": path, "port": "metrics" }, "timeoutSeconds": 5, "failureThreshold": failures });
        let address = format!("0.0.0.0:{PORT}");
        let container = json!({
            "name": "millrace",
            "image": self.options.image,
            "args": ([arguments, &["--metrics-addr", &address, "--log-format", "json"]].concat()),
            "workingDir": FOLDER,
            "env": env,
            // For the `AWS_` variables, which the file does not name.
            "envFrom": [{ "secretRef": { "name": self.secret(), "optional": true } }],
            "ports": [{ "name": "metrics", "containerPort": PORT }],
            "livenessProbe": probe("/healthz", 12),
            "readinessProbe": probe("/readyz", 3),
            "resources": { "requests": { "cpu": lanes.to_string(), "memory": memory }, "limits": { "memory": memory } },
            "securityContext": { "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } },
            "volumeMounts": mounts,
        });
        // Files that are mounted one by one do not follow their ConfigMap, so a change must make new pods.
        let contents = self.files.values().map(|content| xxh3_64(content));
        let digest = json!([self.pipeline.text, Vec::from_iter(contents)]).to_string();
        json!({
            "metadata": {
                "labels": self.labels(Some(component)),
                "annotations": { "millrace/files": format!("x{:016x}", xxh3_64(digest.as_bytes())) },
            },
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 120,
                "securityContext": {
                    "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER,
                    "fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": { "type": "RuntimeDefault" },
                },
                "containers": [container],
                "volumes": volumes,
            },
        })
    }
}

pub(super) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn merged(mut object: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
    object
}

/// One that is too large for the ConfigMap must be in the image, which only an absolute path reaches.
fn read_files(pipeline: &Pipeline, base: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>, Diagnostic> {
    let (mut files, mut bytes) = (BTreeMap::new(), pipeline.text.len());
    for rule in &pipeline.components {
        if crate::commands::script_of(rule).is_some() {
            let message =
                format!("{} is a script, whose language's tools the image lacks", rule.name);
            let help =
                "make a component of it with `millrace guest build`, and put that into the image";
            return Err(Diagnostic::new(message).help(help).at(rule.location));
        }
        for path in rule.paths() {
            let relative = path.strip_prefix(FOLDER).ok();
            let local = base.join(relative.unwrap_or(path));
            let problem = match fs::read(&local) {
                _ if files.contains_key(&in_pod(path)) => continue,
                Ok(content) if bytes + content.len() <= MOST_BYTES => {
                    bytes += content.len();
                    files.insert(in_pod(path), content);
                    continue;
                }
                Ok(_) => format!("{} does not fit into a ConfigMap", local.display()),
                Err(error) => format!("cannot read {}: {error}", local.display()),
            };
            if relative.is_some() {
                let help = "a file that is in the image needs an absolute path";
                return Err(Diagnostic::new(problem).help(help).at(rule.location));
            }
            tracing::warn!("{problem}; the image must have it");
        }
    }
    Ok(files)
}

fn in_pod(path: &Path) -> PathBuf {
    Path::new(FOLDER).join(path).components().fold(PathBuf::new(), |mut path, part| {
        if part == Component::ParentDir {
            _ = path.pop()
        } else {
            path.push(part)
        }
        path
    })
}

fn file_key(index: usize) -> String {
    format!("file-{index}")
}

fn tls_key(path: &Path) -> String {
    let name = path.strip_prefix(FOLDER).unwrap_or(path).to_string_lossy();
    name.trim_start_matches(['/', '.'])
        .replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_")
}

/// A name that has to be changed gets a hash, so that two jobs do not come by the same.
fn dns_name(job: &str) -> String {
    let plain = job.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let plain = plain.trim_start_matches(|c: char| !c.is_ascii_alphabetic()).trim_end_matches('-');
    match plain {
        _ if plain == job && (1..=36).contains(&job.len()) => job.into(),
        _ => format!(
            "{:.29}-{:06x}",
            if plain.is_empty() { "job" } else { plain },
            xxh3_64(job.as_bytes()) >> 40
        ),
    }
}
