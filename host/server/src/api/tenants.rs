//! Tenants, and the audit logs.

use std::io::ErrorKind;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use millrace_model::HostRule;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::input::Page;
use super::{Input, Routes};
use crate::access::{Admin, HashedToken, Operator, Reader, Token};
use crate::app::{App, lock};
use crate::disk::DiskUsage;
use crate::error::{ApiError, Result};
use crate::records::{AuditEntry, check_name};
use crate::store::{Change, SERVER};
use crate::tenant::{Quotas, Terms};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_tenants))
        .routes(routes!(get_tenant, save_tenant, delete_tenant))
        .routes(routes!(get_usage))
        .routes(routes!(read_audit_log))
        .routes(routes!(read_server_audit_log))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct TenantRequest {
    #[schema(value_type = Vec<String>, example = json!(["10.1.0.0/16:3306", "dw.example.com"]))]
    allowed_hosts: Vec<HostRule>,
    quotas: Quotas,
}

/// The tenants that the token may use
#[utoipa::path(get, path = "/v1/tenants", responses((status = 200, body = Vec<Terms>)))]
async fn list_tenants(token: Token, State(app): State<Arc<App>>) -> Json<Vec<Terms>> {
    let visible = app
        .all_tenants()
        .into_iter()
        .filter(|tenant| token.tenant.as_ref().is_none_or(|allowed| *allowed == tenant.name));
    Json(visible.map(|tenant| lock(&tenant.terms).clone()).collect())
}

/// A tenant's hosts and quotas
#[utoipa::path(get, path = "/v1/tenants/{tenant}", responses((status = 200, body = Terms)))]
async fn get_tenant(caller: Reader) -> Json<Terms> {
    Json(lock(&caller.tenant.terms).clone())
}

#[derive(Serialize, ToSchema)]
struct TenantUsage {
    /// Of its processes now.
    memory_bytes: u64,
    disk: DiskUsage,
}

/// What a tenant uses of its quotas
#[utoipa::path(get, path = "/v1/tenants/{tenant}/usage", responses((status = 200, body = TenantUsage)))]
async fn get_usage(caller: Reader) -> Result<Json<TenantUsage>> {
    let _turn = caller.tenant.errands.acquire().await;
    let memory_bytes = caller.app.governor.usage(&caller.tenant.name).memory_bytes;
    Ok(Json(TenantUsage { memory_bytes, disk: caller.disk_usage().await? }))
}

/// Create a tenant, or replace its hosts and quotas
#[utoipa::path(put, path = "/v1/tenants/{tenant}", request_body = TenantRequest, responses((status = 200, body = Terms)))]
async fn save_tenant(
    Operator { app, token }: Operator,
    Path(name): Path<String>,
    Input(TenantRequest { allowed_hosts, quotas }): Input<TenantRequest>,
) -> Result<Json<Terms>> {
    check_name("tenant", &name)?;
    // Some file systems would give both spellings one folder.
    if name != name.to_lowercase() {
        return Err(ApiError::invalid("a tenant's name must be in lower case"));
    }
    if [quotas.runs, quotas.memory_mb, quotas.upload_mb, quotas.requests_per_second, quotas.disk_mb]
        .contains(&0)
        || quotas.cpu < 0.01
    {
        return Err(ApiError::invalid("each quota must be at least 1, and `cpu` at least 0.01"));
    }
    let (terms, _turn) = (Terms { name, allowed_hosts, quotas }, app.administering.lock().await);
    let known = app.tenant(&terms.name).ok();
    if known.is_none() {
        // A crash may have cut the removal of a namesake short.
        remove_folder(&app.settings.folder.join("tenants").join(&terms.name)).await?;
    }
    app.commit(
        SERVER,
        &token.actor(),
        "tenant.save",
        &serde_json::json!(terms).to_string(),
        vec![Change::put(SERVER, &terms)?],
    )
    .await?;
    match known {
        Some(tenant) => *lock(&tenant.terms) = terms.clone(),
        None => drop(app.add_tenant(terms.clone())),
    }
    Ok(Json(terms))
}

/// Remove a tenant with its tokens, records and folder
#[utoipa::path(delete, path = "/v1/tenants/{tenant}", responses((status = 204)))]
async fn delete_tenant(
    Operator { app, token }: Operator,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    let (_turn, tenant) = (app.administering.lock().await, app.tenant(&name)?);
    let mut exists = tenant.editing.lock().await;
    if !app.queue.of(&tenant).is_empty() {
        return Err(
            ApiError::conflict("the tenant has runs that have not ended").help("cancel them first")
        );
    }
    let is_its = |token: &Token| token.tenant.as_ref() == Some(&name);
    let mut changes = vec![Change::remove::<Terms>(SERVER, &name), Change::remove_all_of(&name)];
    changes.extend(
        lock(&app.tokens)
            .values()
            .filter(|token| is_its(token))
            .map(|token| Change::remove::<HashedToken>(SERVER, &token.id)),
    );
    app.commit(SERVER, &token.actor(), "tenant.delete", &name, changes).await?;
    *exists = false;
    lock(&tenant.schedules).clear();
    *lock(&tenant.notifications) = None;
    lock(&app.tokens).retain(|_, token| !is_its(token));
    lock(&app.tenants).remove(&name);
    app.cgroups.iter().for_each(|cgroups| cgroups.forget(&name));
    remove_folder(&tenant.folder).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn remove_folder(folder: &std::path::Path) -> Result<()> {
    match tokio::fs::remove_dir_all(folder).await {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The changes within a tenant, the latest first
#[utoipa::path(get, path = "/v1/tenants/{tenant}/audit", params(Page), responses((status = 200, body = Vec<AuditEntry>)))]
async fn read_audit_log(caller: Admin, Query(page): Query<Page>) -> Result<Json<Vec<AuditEntry>>> {
    Ok(Json(
        caller.app.store.page(&caller.tenant.name, page.before.as_deref(), page.limit()).await?,
    ))
}

/// The changes to tenants and to the server's admin tokens, the latest first
#[utoipa::path(get, path = "/v1/audit", params(Page), responses((status = 200, body = Vec<AuditEntry>)))]
async fn read_server_audit_log(
    operator: Operator,
    Query(page): Query<Page>,
) -> Result<Json<Vec<AuditEntry>>> {
    Ok(Json(operator.app.store.page(SERVER, page.before.as_deref(), page.limit()).await?))
}
