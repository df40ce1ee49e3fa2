//! The commands for what a tenant stores.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Subcommand};
use millrace_author::Script;
use millrace_model::Diagnostic;
use serde_json::{Map, Value, json};

use super::{Answer, Client, key_and_value};
use crate::commands::Invocation;

#[derive(Args, Clone)]
pub(crate) struct Named {
    file: PathBuf,
    /// Its name on the server, if not the file's
    #[arg(long)]
    name: Option<String>,
}

impl Named {
    fn at(&self, all: &Client, part: fn(&Path) -> Option<&std::ffi::OsStr>) -> Result<Client> {
        all.at(&[self
            .name
            .as_deref()
            .unwrap_or(&part(&self.file).unwrap_or_default().to_string_lossy())])
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum ComponentCommand {
    /// Validate a component or a script, and keep it as the latest version of its name
    Upload(Named),
    /// List every version, the latest of each name last
    List,
    /// Remove all versions of a component that nothing uses
    Delete { name: String },
}

impl ComponentCommand {
    pub(super) async fn ask(&self, all: Client, invocation: &Invocation<'_>) -> Result<Answer> {
        let value = match self {
            ComponentCommand::Upload(upload) => {
                // A script keeps its ending, by which the server knows it.
                let is_script = Script::at(&upload.file).is_some();
                upload
                    .at(&all, if is_script { Path::file_name } else { Path::file_stem })?
                    .upload(&upload.file)
                    .await?
            }
            ComponentCommand::List if invocation.arguments.json => all.get().await?,
            ComponentCommand::List => {
                let components = all.get().await?;
                let versions = components
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|component| component["versions"].as_array());
                versions.flatten().cloned().collect()
            }
            ComponentCommand::Delete { name } => all.at(&[name])?.delete().await?,
        };
        Ok(Answer { value, fields: &["reference", "world", "size", "uploaded_at"] })
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum ConnectionCommand {
    /// Create a connection, or replace it but for the secrets that --keep names
    Save {
        name: String,
        #[arg(long, value_parser = ["mysql", "postgres", "kafka", "iceberg", "doris", "starrocks", "http", "s3", "variables"])]
        r#type: String,
        /// With the keys of a pipeline file, as in hostname=db.example.com
        #[arg(value_name = "KEY=VALUE", value_parser = key_and_value)]
        settings: Vec<(String, String)>,
        /// A setting from the environment, as in password=MYSQL_PASSWORD
        #[arg(long, value_name = "KEY=VARIABLE", value_parser = key_and_value)]
        from_env: Vec<(String, String)>,
        /// A setting from a file, as in ssl-ca=ca.pem
        #[arg(long, value_name = "KEY=FILE", value_parser = key_and_value)]
        from_file: Vec<(String, String)>,
        /// A saved secret that stays as it is, as in --keep password
        #[arg(long, value_name = "KEY")]
        keep: Vec<String>,
    },
    /// Connect as a pipeline would, and write nothing
    Test {
        name: String,
        /// For the type s3: a bucket to look into
        #[arg(long, value_name = "NAME")]
        bucket: Option<String>,
    },
    /// List the connections, without their secrets
    List,
    /// Remove a connection
    Delete { name: String },
}

impl ConnectionCommand {
    pub(super) async fn ask(&self, all: Client) -> Result<Answer> {
        let value = match self {
            ConnectionCommand::Save { name, r#type, settings, from_env, from_file, keep } => {
                let mut settings =
                    Map::from_iter(settings.iter().map(|(key, value)| (key.clone(), json!(value))));
                for (key, variable) in from_env {
                    let unset = |_| {
                        Diagnostic::new(format!(
                            "the environment variable for `{key}` is not set, or not UTF-8"
                        ))
                    };
                    settings.insert(key.clone(), std::env::var(variable).map_err(unset)?.into());
                }
                for (key, file) in from_file {
                    let unreadable = |error| {
                        Diagnostic::new(format!("cannot read the file for `{key}`: {error}"))
                    };
                    let text = std::fs::read_to_string(file).map_err(unreadable)?;
                    settings.insert(key.clone(), text.trim_end_matches(['\r', '\n']).into());
                }
                all.at(&[name])?
                    .put(&json!({ "type": r#type, "settings": settings, "keep": keep }))
                    .await?
            }
            ConnectionCommand::List => all.get().await?,
            ConnectionCommand::Test { name, bucket } => {
                let value = all.at(&[name, "test"])?.post(&json!({ "bucket": bucket })).await?;
                return Ok(Answer { value, fields: &["message"] });
            }
            ConnectionCommand::Delete { name } => {
                let dependents = all.at(&[name, "dependents"])?.get().await?;
                let deleted = all.at(&[name])?.delete().await?;
                for pipeline in
                    dependents.as_array().into_iter().flatten().filter_map(Value::as_str)
                {
                    tracing::warn!("the pipeline `{pipeline}` cannot start without it");
                }
                deleted
            }
        };
        Ok(Answer { value, fields: &["name", "type", "secrets", "settings"] })
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum FileCommand {
    /// Upload a file, which pipelines then name as uploads/NAME
    Upload(Named),
    /// List the uploaded files
    List,
    /// Remove an uploaded file
    Delete { name: String },
}

impl FileCommand {
    pub(super) async fn ask(&self, all: Client) -> Result<Answer> {
        let value = match self {
            FileCommand::Upload(upload) => {
                upload.at(&all, Path::file_name)?.upload(&upload.file).await?
            }
            FileCommand::List => all.get().await?,
            FileCommand::Delete { name } => all.at(&[name])?.delete().await?,
        };
        Ok(Answer { value, fields: &["path", "size"] })
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum PipelineCommand {
    /// Check a pipeline file and save it
    Save(Named),
    /// List the pipelines
    List,
    /// Print a saved pipeline
    Show { name: String },
    /// List a pipeline's last 20 versions, with who has saved each
    Versions { name: String },
    /// Print every target table, without writing anything
    Plan { name: String },
    /// Show the first rows of every target table, without writing anything
    Preview {
        name: String,
        /// Show at most this many rows of each table
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
        rows: u16,
    },
    /// Remove a pipeline with its schedule and its rejected rows; its targets stay
    Delete { name: String },
}

impl PipelineCommand {
    pub(super) async fn ask(&self, all: Client, invocation: &mut Invocation<'_>) -> Result<Answer> {
        let as_text = !invocation.arguments.json;
        if let PipelineCommand::Plan { name } | PipelineCommand::Preview { name, .. } = self {
            invocation.quote(name, &all.at(&[name])?.get().await?["text"]);
        }
        let value = match self {
            PipelineCommand::Save(upload) => {
                invocation.read(&upload.file)?;
                upload.at(&all, Path::file_stem)?.put(&json!({ "text": invocation.text })).await?
            }
            PipelineCommand::List => all.get().await?,
            PipelineCommand::Versions { name } => all.at(&[name, "versions"])?.get().await?,
            PipelineCommand::Show { name } => {
                let mut pipeline = all.at(&[name])?.get().await?;
                pipeline
                    .as_object_mut()
                    .filter(|_| as_text)
                    .and_then(|fields| fields.remove("text"))
                    .unwrap_or(pipeline)
            }
            PipelineCommand::Plan { name } => {
                all.at(&[name, "plan"])?.post(&json!({ "as_text": as_text })).await?
            }
            PipelineCommand::Preview { name, rows } => {
                all.at(&[name, "preview"])?
                    .post(&json!({ "as_text": as_text, "rows": rows }))
                    .await?
            }
            PipelineCommand::Delete { name } => all.at(&[name])?.delete().await?,
        };
        Ok(Answer {
            value,
            fields: &["name", "version", "mode", "components", "saved_at", "saved_by"],
        })
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum ScheduleCommand {
    /// Set a pipeline's schedule
    Set {
        pipeline: String,
        /// Five fields, or six with the seconds first, as in "30 2 * * *"
        #[arg(long, required_unless_present = "freshness")]
        cron: Option<String>,
        /// That of --cron, as in Europe/Berlin [default: UTC]
        #[arg(long, value_name = "ZONE", requires = "cron")]
        time_zone: Option<String>,
        /// The time from one run's start to the next, as in 30s or 5min
        #[arg(long, value_name = "TIME", conflicts_with = "cron")]
        freshness: Option<String>,
    },
    /// List the schedules with their next times
    List,
    /// Have a schedule start no runs
    Pause { pipeline: String },
    /// Have a paused schedule go on
    Resume { pipeline: String },
    /// Remove a pipeline's schedule
    Delete { pipeline: String },
}

impl ScheduleCommand {
    pub(super) async fn ask(&self, all: Client) -> Result<Answer> {
        let value: Value = match self {
            ScheduleCommand::Set { pipeline, cron, time_zone, freshness } => {
                all.at(&[pipeline])?
                    .put(&json!({ "cron": cron, "time_zone": time_zone, "freshness": freshness }))
                    .await?
            }
            ScheduleCommand::List => all.get().await?,
            ScheduleCommand::Pause { pipeline } => {
                all.at(&[pipeline, "pause"])?.post(&json!({})).await?
            }
            ScheduleCommand::Resume { pipeline } => {
                all.at(&[pipeline, "resume"])?.post(&json!({})).await?
            }
            ScheduleCommand::Delete { pipeline } => all.at(&[pipeline])?.delete().await?,
        };
        Ok(Answer {
            value,
            fields: &[
                "pipeline",
                "timing/cron",
                "timing/time_zone",
                "timing/freshness",
                "next_at",
                "failures",
                "is_paused",
            ],
        })
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum NotificationCommand {
    /// Set the address that is told when a run fails or lags
    Set {
        /// On one of the tenant's hosts; better given in the environment if it is a secret
        #[arg(env = "MILLRACE_NOTIFY_URL", hide_env_values = true)]
        url: Option<String>,
        /// How far behind a run may be [default: 5min]
        #[arg(long, value_name = "TIME")]
        lag: Option<String>,
    },
    /// Show the address's host, and how the last message has fared
    Show,
    /// Send a message now
    Test,
    /// Send no more messages
    Delete,
}

impl NotificationCommand {
    pub(super) async fn ask(&self, settings: Client) -> Result<Answer> {
        let value = match self {
            NotificationCommand::Set { url, lag } => {
                settings.put(&json!({ "url": url, "lag": lag })).await?
            }
            NotificationCommand::Show => settings.get().await?,
            NotificationCommand::Test => settings.at(&["test"])?.post(&json!({})).await?,
            NotificationCommand::Delete => settings.delete().await?,
        };
        Ok(Answer { value, fields: &["origin", "lag_seconds", "last_delivery"] })
    }
}
