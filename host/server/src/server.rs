//! Starting and stopping.

use std::fs::{DirBuilder, File};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use crate::access::{HashedToken, Role};
use crate::app::{App, lock};
use crate::cgroups::Cgroups;
use crate::listen::Listener;
use crate::metrics::Requests;
use crate::schedule::Schedule;
use crate::sign_ins::SignIn;
use crate::store::{Change, SERVER, Store, in_use};
use crate::tenant::Terms;
use crate::{api, disk, governor, lockdown, runs, schedule};

/// Has no `Debug`, because it holds secrets.
pub struct Settings {
    /// Absolute.
    pub folder: PathBuf,
    pub address: SocketAddr,
    /// The files of the certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// A PostgreSQL URL, in place of the embedded store.
    pub store: Option<String>,
    pub secret_key: Option<String>,
    /// Of all tenants together.
    pub most_runs: usize,
    /// How long a run that has ended is kept.
    pub history: Duration,
    pub new_admin_token: bool,
    /// The control group below which tenants get theirs.
    pub cgroup: Option<PathBuf>,
    /// The JSON Schema of a pipeline's text.
    pub pipeline_schema: serde_json::Value,
    /// The component that runs a script of this name, or `None` if the name is no script's. Building
    /// one takes a while, and nothing of a tenant.
    pub interpreter: fn(&Path) -> Option<Result<Vec<u8>>>,
}

pub struct Server {
    app: Arc<App>,
    listener: Listener,
    /// Made by this start. It cannot be shown again.
    pub admin_token: Option<String>,
    _folder_lock: File,
}

impl Server {
    /// Opens the store and the port. No job starts yet.
    pub async fn open(settings: Settings, stop: CancellationToken) -> Result<Self> {
        let folder = &settings.folder;
        let folder_lock = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .and_then(|()| File::create(folder.join("lock")))
            .with_context(|| format!("cannot use the data folder {}", folder.display()))?;
        folder_lock.try_lock().map_err(|_| in_use(&folder.display().to_string()))?;
        let listener = Listener::bind(settings.address, settings.tls.as_ref()).await?;
        let store =
            Store::open(settings.store.as_deref(), folder, settings.secret_key.as_deref()).await?;
        let cgroups = Cgroups::open(settings.cgroup.as_deref())?;
        lockdown::report(folder)?;
        let sign_ins = store.all::<SignIn>(SERVER).await?.into_iter();
        let sign_ins =
            Mutex::new(sign_ins.map(|sign_in| (sign_in.sha256.clone(), sign_in)).collect());
        let (tenants, tokens, administering, queue, governor, sessions) = Default::default();
        let app = Arc::new(App {
            settings,
            store,
            tenants,
            tokens,
            administering,
            queue,
            governor,
            sessions,
            requests: Requests::new()?,
            cgroups,
            sign_ins,
            stop,
        });

        for terms in app.store.all::<Terms>(SERVER).await? {
            let tenant = app.add_tenant(terms);
            let schedules = app.store.all::<Schedule>(&tenant.name).await?;
            lock(&tenant.schedules).extend(
                schedules.into_iter().map(|schedule| (schedule.pipeline.clone(), schedule)),
            );
            *lock(&tenant.notifications) = app.store.all(&tenant.name).await?.pop();
            runs::recover(&app, &tenant).await?;
        }
        let mut tokens = app.store.all::<HashedToken>(SERVER).await?;
        let mut admin_token = None;
        if app.settings.new_admin_token || tokens.iter().all(|hashed| hashed.token.tenant.is_some())
        {
            let (token, secret) = HashedToken::new("admin".into(), None, Role::Admin)?;
            let changes = vec![Change::put(SERVER, &token)?];
            app.commit(SERVER, "millrace serve", "token.create", &token.token.actor(), changes)
                .await?;
            admin_token = Some(secret);
            tokens.push(token);
        }
        lock(&app.tokens).extend(tokens.into_iter().map(|hashed| (hashed.sha256, hashed.token)));
        Ok(Server { app, listener, admin_token, _folder_lock: folder_lock })
    }

    pub fn url(&self) -> Result<String> {
        self.listener.url()
    }

    /// Once told to stop, it waits for the jobs to commit. The next start goes on with them.
    pub async fn run(self) -> Result<()> {
        let app = &self.app;
        let governed = app.clone();
        std::thread::Builder::new()
            .name("governor".into())
            .spawn(move || governor::govern(&governed))?;
        let measured = app.clone();
        std::thread::Builder::new().name("disk".into()).spawn(move || disk::watch(&measured))?;
        tokio::select! {
            () = self.listener.serve(api::router(app.clone())) => {}
            () = schedule::keep(app) => {}
            () = runs::prune(app) => {}
            () = runs::dispatch(app) => {}
        }
        Ok(())
    }
}
