//! `millrace serve`.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use millrace_author::{Script, Tools};
use millrace_server::{Server, Settings};
use serde::Serialize;

use crate::commands::{cache_folder, stop_on_signal};
use crate::{connectors, report};

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// The folder for the store, the key, and the tenants' components and files
    #[arg(long, value_name = "DIR", default_value = "millrace-data", alias = "data-dir")]
    data: PathBuf,
    /// Where to listen; port 0 takes a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8083", alias = "listen")]
    bind: SocketAddr,
    /// Keep the records in postgres://USER:PASSWORD@HOST:PORT/DATABASE, and not in SQLite
    #[arg(long, value_name = "URL", env = "MILLRACE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How many runs of all tenants may run at once
    #[arg(long, value_name = "COUNT", default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    max_runs: u16,
    /// How long a run that has ended is kept
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = duration)]
    history: Duration,
    /// Make and print another admin token, for when all are lost
    #[arg(long)]
    new_admin_token: bool,
    /// Give each tenant a cgroup below this one [default: the server's own, if systemd has delegated it]
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    millrace_model::parse_duration(text)
        .ok_or("it must be a time such as `12h` or `30d`, of at most a year")
}

#[derive(Serialize)]
struct Started {
    url: String,
    admin_token: Option<String>,
}

pub(crate) async fn execute(options: Options, json: bool) -> Result<ExitCode> {
    if !options.bind.ip().is_loopback() && options.tls_cert.is_none() {
        tracing::warn!(
            "tokens and secrets cross the network unencrypted; give `--tls-cert`, or put a proxy in front"
        );
    }
    let settings = Settings {
        folder: std::path::absolute(options.data)?,
        address: options.bind,
        tls: options.tls_cert.zip(options.tls_key),
        store: options.store,
        secret_key: std::env::var("MILLRACE_SECRET_KEY").ok(),
        most_runs: options.max_runs.into(),
        history: options.history,
        new_admin_token: options.new_admin_token,
        cgroup: options.cgroup,
        pipeline_schema: connectors::json_schema(),
        interpreter: |name| Some(Script::at(name)?.interpreter(&Tools::on_path(), cache_folder())),
    };
    let mut server = Server::open(settings, stop_on_signal()?).await?;
    report::print(&Started { url: server.url()?, admin_token: server.admin_token.take() }, json)?;
    server.run().await?;
    Ok(ExitCode::SUCCESS)
}

impl Display for Started {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.admin_token
            .iter()
            .try_for_each(|token| writeln!(f, "Admin token, shown only this once: {token}"))?;
        writeln!(f, "Listening on {}", self.url)
    }
}
