//! The commands that ask a server.

mod administration;
mod answer;
mod client;
pub(crate) mod refresh;
mod resources;
mod runs;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use millrace_model::Diagnostic;
use serde_json::Value;

use self::answer::Answer;
use self::client::Client;
use crate::commands::Invocation;
use crate::report;

#[derive(Clone, Subcommand)]
pub(crate) enum RemoteCommand {
    /// On a server: create tenants, and set their hosts and quotas
    #[command(alias = "tenants")]
    Tenant(At<administration::TenantCommand>),
    /// On a server: make and revoke tokens
    #[command(alias = "tokens")]
    Token(At<administration::TokenCommand>),
    /// On a server: upload components
    #[command(alias = "components")]
    Component(At<resources::ComponentCommand>),
    /// On a server: save connections with their secrets
    #[command(alias = "connections")]
    Connection(At<resources::ConnectionCommand>),
    /// On a server: upload files for components to read
    #[command(alias = "files")]
    File(At<resources::FileCommand>),
    /// On a server: save, plan and preview pipelines
    #[command(alias = "pipelines")]
    Pipeline(At<resources::PipelineCommand>),
    /// On a server: start, watch and cancel runs
    Runs(At<runs::RunsCommand>),
    /// On a server: run a pipeline by cron or by freshness
    #[command(alias = "schedules")]
    Schedule(At<resources::ScheduleCommand>),
    /// On a server: be told when a run fails or lags
    #[command(alias = "notifications")]
    Notification(At<resources::NotificationCommand>),
    /// On a server: show the audit log, the latest change first
    Audit {
        #[command(flatten)]
        access: Access,
        #[command(flatten)]
        page: Page,
    },
}

#[derive(Args, Clone)]
pub(crate) struct At<C: Subcommand> {
    #[command(flatten)]
    access: Access,
    #[command(subcommand)]
    command: C,
}

#[derive(Args, Clone)]
pub(crate) struct Access {
    /// The server's URL
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "MILLRACE_SERVER",
        default_value = "http://127.0.0.1:8083"
    )]
    server: String,
    #[command(flatten)]
    identity: Identity,
}

#[derive(Args, Clone)]
struct Identity {
    /// Better given in the environment, where other users cannot see it
    #[arg(long, global = true, env = "MILLRACE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The tenant to act in, for the server's admin
    #[arg(long, global = true, value_name = "NAME", env = "MILLRACE_TENANT")]
    tenant: Option<String>,
    /// Trust only the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_CA")]
    ca: Option<PathBuf>,
}

#[derive(Args, Clone)]
pub(crate) struct Page {
    /// Only those older than the one with this id
    #[arg(long, value_name = "ID")]
    before: Option<String>,
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
}

impl Page {
    async fn get(&self, list: Client) -> Result<Value> {
        list.with_query("before", self.before.as_ref())
            .with_query("limit", Some(self.limit))
            .get()
            .await
    }
}

impl Identity {
    fn client(&self, url: &str) -> Result<Client> {
        Client::new(url, self.token.as_deref(), self.ca.as_deref())
    }
}

impl Access {
    fn api(&self) -> Result<Client> {
        self.identity.client(&self.server)?.at(&["v1"])
    }

    async fn own_tenant(&self) -> Result<Option<String>> {
        match &self.identity.tenant {
            Some(tenant) => Ok(Some(tenant.clone())),
            None => {
                Ok(self.api()?.at(&["whoami"])?.get().await?["tenant"].as_str().map(String::from))
            }
        }
    }

    /// One kind of the tenant's resources.
    async fn to(&self, kind: &str) -> Result<Client> {
        let tenant = self.own_tenant().await?;
        let tenant = tenant.ok_or_else(|| {
            Diagnostic::new("the server's admin token has no tenant").help("add `--tenant NAME`")
        })?;
        self.api()?.at(&["tenants", &tenant, kind])
    }
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it must be of the form KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}

pub(crate) async fn execute(
    command: &RemoteCommand,
    invocation: &mut Invocation<'_>,
) -> Result<ExitCode> {
    use RemoteCommand::*;
    let answer = match command {
        Tenant(At { access, command }) => command.ask(access.api()?.at(&["tenants"])?).await?,
        Token(At { access, command }) => command.ask(access).await?,
        Component(At { access, command }) => {
            command.ask(access.to("components").await?, invocation).await?
        }
        Connection(At { access, command }) => command.ask(access.to("connections").await?).await?,
        File(At { access, command }) => command.ask(access.to("files").await?).await?,
        Pipeline(At { access, command }) => {
            command.ask(access.to("pipelines").await?, invocation).await?
        }
        Schedule(At { access, command }) => command.ask(access.to("schedules").await?).await?,
        Notification(At { access, command }) => {
            command.ask(access.to("notifications").await?).await?
        }
        Runs(At { access, command }) => {
            return command.execute(access.to("runs").await?, invocation).await;
        }
        Audit { access, page } => {
            let log = match access.own_tenant().await? {
                Some(tenant) => access.api()?.at(&["tenants", &tenant, "audit"]),
                None => access.api()?.at(&["audit"]),
            };
            Answer {
                value: page.get(log?).await?,
                fields: &["id", "time", "actor", "action", "subject"],
            }
        }
    };
    report::print(&answer, invocation.arguments.json)?;
    Ok(ExitCode::SUCCESS)
}
