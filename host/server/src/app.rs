//! What all parts of the server share.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::Settings;
use crate::access::Token;
use crate::cgroups::Cgroups;
use crate::error::{ApiError, Result};
use crate::gateway::Sessions;
use crate::governor::Governor;
use crate::metrics::Requests;
use crate::queue::Queue;
use crate::records::AuditEntry;
use crate::secrets::new_id;
use crate::sign_ins::SignIn;
use crate::store::{Change, Store};
use crate::tenant::{Tenant, Terms};

pub(crate) struct App {
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) tenants: Mutex<BTreeMap<String, Arc<Tenant>>>,
    /// By the hashes of their secrets.
    pub(crate) tokens: Mutex<HashMap<String, Token>>,
    /// Held while tenants or tokens change.
    pub(crate) administering: tokio::sync::Mutex<()>,
    /// By the hashes of their secrets.
    pub(crate) sign_ins: Mutex<HashMap<String, SignIn>>,
    pub(crate) cgroups: Option<Cgroups>,
    pub(crate) queue: Queue,
    pub(crate) governor: Governor,
    pub(crate) sessions: Sessions,
    pub(crate) requests: Requests,
    pub(crate) stop: CancellationToken,
}

/// One request's panic must not end the others'.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl App {
    pub(crate) fn tenant(&self, name: &str) -> Result<Arc<Tenant>> {
        lock(&self.tenants).get(name).cloned().ok_or_else(|| ApiError::missing("tenant", name))
    }

    pub(crate) fn all_tenants(&self) -> Vec<Arc<Tenant>> {
        lock(&self.tenants).values().cloned().collect()
    }

    pub(crate) fn add_tenant(&self, terms: Terms) -> Arc<Tenant> {
        let folder = self.settings.folder.join("tenants").join(&terms.name);
        let tenant = Arc::new(Tenant::new(terms, folder));
        lock(&self.tenants).insert(tenant.name.clone(), tenant.clone());
        tenant
    }

    /// Commits `changes` together with their entry in the audit log of `tenant`.
    pub(crate) async fn commit(
        &self,
        tenant: &str,
        actor: &str,
        action: &str,
        subject: &str,
        mut changes: Vec<Change>,
    ) -> anyhow::Result<()> {
        let entry = AuditEntry {
            id: new_id()?,
            time: Timestamp::now(),
            actor: actor.into(),
            action: action.into(),
            subject: subject.into(),
        };
        changes.push(Change::put(tenant, &entry)?);
        self.store.write(changes).await?;
        tracing::info!(tenant, actor, subject, "{action}");
        Ok(())
    }
}
