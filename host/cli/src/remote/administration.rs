//! `millrace tenant` and `millrace token`.

use anyhow::Result;
use clap::{Args, Subcommand};
use millrace_model::Diagnostic;
use serde_json::{Value, json};

use super::{Access, Answer, Client};

#[derive(Clone, Subcommand)]
pub(crate) enum TenantCommand {
    /// Create a tenant, which may connect to no host but those given
    Create(Terms),
    /// Change the quotas that are given, and the whole list of hosts if any is given
    Update(Terms),
    /// List the tenants
    List,
    /// Remove a tenant with its tokens, records and files
    Delete { name: String },
}

#[derive(Args, Clone)]
pub(crate) struct Terms {
    name: String,
    /// An address, a network or a name, with or without :PORT; `none` for no host
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Runs at once [default: 4]
    #[arg(long, value_name = "COUNT")]
    runs: Option<u32>,
    /// Of all its processes together [default: 2048]
    #[arg(long, value_name = "MB")]
    memory_mb: Option<u32>,
    /// Of all its processes together [default: 2]
    #[arg(long, value_name = "CORES")]
    cpu: Option<f64>,
    /// Of one component or file [default: 64]
    #[arg(long, value_name = "MB")]
    upload_mb: Option<u32>,
    /// Of all its tokens together [default: 100]
    #[arg(long, value_name = "COUNT")]
    requests_per_second: Option<u32>,
    /// Of its files, rejected rows, components and spills [default: 102400]
    #[arg(long, value_name = "MB")]
    disk_mb: Option<u32>,
}

impl Terms {
    fn applied_to(&self, old: &Value) -> Value {
        let mut quotas = old["quotas"].as_object().cloned().unwrap_or_default();
        let given = [
            ("runs", self.runs.map(Value::from)),
            ("memory_mb", self.memory_mb.map(Value::from)),
            ("cpu", self.cpu.map(Value::from)),
            ("disk_mb", self.disk_mb.map(Value::from)),
            ("upload_mb", self.upload_mb.map(Value::from)),
            ("requests_per_second", self.requests_per_second.map(Value::from)),
        ];
        quotas.extend(given.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        let hosts = match old["allowed_hosts"].as_array() {
            Some(hosts) if self.allow_host.is_empty() => json!(hosts),
            _ => self.allow_host.iter().filter(|host| *host != "none").cloned().collect(),
        };
        json!({ "allowed_hosts": hosts, "quotas": quotas })
    }
}

impl TenantCommand {
    pub(super) async fn ask(&self, tenants: Client) -> Result<Answer> {
        let value = match self {
            TenantCommand::Create(terms) => {
                if tenants
                    .get()
                    .await?
                    .as_array()
                    .into_iter()
                    .flatten()
                    .any(|tenant| tenant["name"] == terms.name)
                {
                    let message = format!("the tenant `{}` exists already", terms.name);
                    return Err(Diagnostic::new(message)
                        .help("`millrace tenant update` changes it")
                        .into());
                }
                tenants.at(&[&terms.name])?.put(&terms.applied_to(&Value::Null)).await?
            }
            TenantCommand::Update(terms) => {
                let tenant = tenants.at(&[&terms.name])?;
                tenant.put(&terms.applied_to(&tenant.get().await?)).await?
            }
            TenantCommand::List => tenants.get().await?,
            TenantCommand::Delete { name } => tenants.at(&[name])?.delete().await?,
        };
        Ok(Answer { value, fields: &["name", "quotas", "allowed_hosts"] })
    }
}

#[derive(Clone, Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a token and print it, which cannot be done again
    Create {
        /// Who it is for, as the audit log will say
        name: String,
        /// An admin without --tenant, made by the server's admin, is another admin of the server
        #[arg(long, value_parser = ["read", "write", "admin"], default_value = "write")]
        role: String,
    },
    /// List the tokens, without their secrets
    List,
    /// Make a token worthless, at once
    Revoke { id: String },
}

impl TokenCommand {
    pub(super) async fn ask(&self, access: &Access) -> Result<Answer> {
        let (tokens, tenant) = (access.api()?.at(&["tokens"])?, &access.identity.tenant);
        Ok(match self {
            TokenCommand::Create { name, role } => Answer {
                value: tokens
                    .post(&json!({ "name": name, "role": role, "tenant": tenant }))
                    .await?,
                fields: &["id", "tenant", "role", "token"],
            },
            TokenCommand::List => {
                let mut value = tokens.get().await?;
                let is_meant =
                    |token: &Value| tenant.as_ref().is_none_or(|name| token["tenant"] == *name);
                value.as_array_mut().into_iter().for_each(|all| all.retain(is_meant));
                Answer { value, fields: &["id", "name", "tenant", "role", "created_at"] }
            }
            TokenCommand::Revoke { id } => {
                Answer { value: tokens.at(&[id])?.delete().await?, fields: &[] }
            }
        })
    }
}
