//! Where a tenant is told of runs that fail or lag.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Input, Routes};
use crate::access::{Reader, Writer};
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::notifications::{Delivery, Notifications, message};
use crate::store::Record;
use crate::worker_protocol::Task;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_notifications, save_notifications, delete_notifications))
        .routes(routes!(test_notifications))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NotificationRequest {
    /// On one of the tenant's hosts. Without it, the saved one stays.
    url: Option<String>,
    /// How far behind a run may be; `5min` by default.
    lag: Option<String>,
}

/// All are null for a tenant without an address.
#[derive(Default, Serialize, ToSchema)]
struct NotificationStatus {
    /// The address without its path, which may be a secret.
    origin: Option<String>,
    lag_seconds: Option<u64>,
    /// Since the server has started.
    last_delivery: Option<Delivery>,
}

impl From<Notifications> for NotificationStatus {
    fn from(Notifications { origin, lag_seconds, last_delivery, .. }: Notifications) -> Self {
        NotificationStatus { origin: Some(origin), lag_seconds: Some(lag_seconds), last_delivery }
    }
}

fn no_address() -> ApiError {
    ApiError::invalid("the tenant has no address for notifications").help("give a `url`")
}

/// Where failed and lagging runs are reported
#[utoipa::path(get, path = "/v1/tenants/{tenant}/notifications", responses((status = 200, body = NotificationStatus)))]
async fn get_notifications(caller: Reader) -> Json<NotificationStatus> {
    Json(lock(&caller.tenant.notifications).clone().map(Into::into).unwrap_or_default())
}

/// Set the address, and the lag from which a run is reported
#[utoipa::path(put, path = "/v1/tenants/{tenant}/notifications", request_body = NotificationRequest, responses((status = 200, body = NotificationStatus)))]
async fn save_notifications(
    caller: Writer,
    Input(NotificationRequest { url, lag }): Input<NotificationRequest>,
) -> Result<Json<NotificationStatus>> {
    let lag = millrace_model::parse_duration(lag.as_deref().unwrap_or("5min").trim())
        .filter(|lag| lag.as_secs() > 0);
    let lag = lag.ok_or_else(|| {
        ApiError::invalid("`lag` must be a time such as `30s` or `5min`, from a second to a year")
    })?;
    let saved = lock(&caller.tenant.notifications).as_ref().map(|settings| settings.url.clone());
    let url: String = url.or(saved).ok_or_else(no_address)?.trim().into();
    let origin = caller.run_task(Task::Notify { url: url.clone(), body: None }).await?;
    let (settings, _editing) = (
        Notifications { url, origin, lag_seconds: lag.as_secs(), last_delivery: None },
        caller.tenant.edit().await?,
    );
    caller.commit("notifications.save", &settings.origin, vec![caller.put(&settings)?]).await?;
    *lock(&caller.tenant.notifications) = Some(settings.clone());
    Ok(Json(settings.into()))
}

/// Send no more notifications
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/notifications", responses((status = 204)))]
async fn delete_notifications(caller: Writer) -> Result<StatusCode> {
    let _editing = caller.tenant.edit().await?;
    caller
        .commit(
            "notifications.delete",
            "",
            vec![caller.remove::<Notifications>(Notifications::KIND)],
        )
        .await?;
    *lock(&caller.tenant.notifications) = None;
    Ok(StatusCode::NO_CONTENT)
}

/// Send a message to the address now
#[utoipa::path(post, path = "/v1/tenants/{tenant}/notifications/test", responses((status = 204)))]
async fn test_notifications(caller: Writer) -> Result<StatusCode> {
    lock(&caller.tenant.notifications).as_ref().ok_or_else(no_address)?;
    caller.deliver(&message(&caller, "test", None, "notifications arrive here")).await?;
    Ok(StatusCode::NO_CONTENT)
}
