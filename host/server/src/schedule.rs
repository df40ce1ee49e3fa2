//! Starts a pipeline's runs by cron or by freshness.

use std::sync::Arc;
use std::time::Duration;

use croner::Cron;
use jiff::Timestamp;
use millrace_model::{RunOverrides, parse_duration};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::access::Caller;
use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::records::record;
use crate::run::{Run, RunRequest, State};

const TICK: Duration = Duration::from_millis(200);

/// Either `cron` or `freshness`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Timing {
    /// Five fields, or six with the seconds first.
    #[schema(example = "30 2 * * *")]
    cron: Option<String>,
    /// That of `cron`. UTC by default.
    #[schema(example = "Europe/Berlin")]
    time_zone: Option<String>,
    /// The time from one run's start to the next, as in `30s` or `5min`.
    freshness: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Schedule {
    pub(crate) pipeline: String,
    pub(crate) timing: Timing,
    /// None once `cron` matches no later time.
    #[schema(value_type = Option<String>)]
    pub(crate) next_at: Option<Timestamp>,
    /// In a row.
    pub(crate) failures: u32,
    /// The run that it has started, until that has ended.
    pub(crate) run: Option<String>,
    /// It starts no run, and has no `next_at`.
    #[serde(default)]
    pub(crate) is_paused: bool,
}
record!(Schedule, "schedule", pipeline);

impl Timing {
    /// Of a new schedule.
    pub(crate) fn first(&self, now: Timestamp) -> Result<Timestamp> {
        let next =
            self.after(now)?.ok_or_else(|| ApiError::invalid("`cron` matches no time to come"))?;
        Ok(if self.freshness.is_some() { now } else { next })
    }

    fn after(&self, time: Timestamp) -> Result<Option<Timestamp>> {
        match (&self.cron, &self.time_zone, &self.freshness) {
            (Some(cron), zone, None) => {
                let invalid = |why: String| {
                    ApiError::invalid(format!("`cron` is not valid: {why}"))
                        .help("`30 2 * * *` is 02:30 on every day")
                };
                if cron.len() > 200 || !cron.is_ascii() {
                    return Err(invalid("it must be at most 200 ASCII characters".into()));
                }
                let cron = cron.parse::<Cron>().map_err(|error| invalid(error.to_string()))?;
                let whole_second = Timestamp::from_second(time.as_second()).unwrap_or(time);
                let local =
                    whole_second.to_zoned_datetime(time_zone(zone.as_deref().unwrap_or("UTC"))?);
                Ok(cron.find_next_occurrence(&local, false).ok().map(|next| next.timestamp()))
            }
            (None, None, Some(freshness)) => {
                let interval = parse_duration(freshness).filter(|duration| duration.as_secs() > 0);
                let invalid = || {
                    ApiError::invalid(
                        "`freshness` must be a time such as `30s` or `5min`, from a second to a year",
                    )
                };
                Ok(Some(time + interval.ok_or_else(invalid)?))
            }
            _ => Err(ApiError::invalid(
                "a schedule takes either `cron`, perhaps with `time_zone`, or `freshness`",
            )),
        }
    }
}

pub(crate) fn time_zone(name: &str) -> Result<jiff::tz::TimeZone> {
    let offset = || {
        let text = name.trim_start_matches("GMT").trim_start_matches("UTC");
        jiff::fmt::strtime::parse("%:z", text).ok()?.offset().map(jiff::tz::TimeZone::fixed)
    };
    jiff::tz::TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).or_else(offset).ok_or_else(
        || {
            ApiError::invalid(format!("`{name:.100}` is no time zone"))
                .help("name one such as `Europe/Berlin`, or `+08:00`")
        },
    )
}

/// Never returns.
pub(crate) async fn keep(app: &Arc<App>) {
    loop {
        tokio::time::sleep(TICK).await;
        for tenant in app.all_tenants().into_iter().filter(|_| !app.stop.is_cancelled()) {
            let is_due = |schedule: &&Schedule| {
                schedule.run.is_some()
                    || schedule.next_at.is_some_and(|next| next <= Timestamp::now())
            };
            let due = Vec::from_iter(
                lock(&tenant.schedules)
                    .values()
                    .filter(is_due)
                    .map(|schedule| schedule.pipeline.clone()),
            );
            let caller = Caller::internal(app, &tenant, "schedule");
            for pipeline in due {
                // A fault of the store is logged, and a full queue empties. Either way it stays due.
                let _ = advance(&caller, &pipeline).await;
            }
        }
    }
}

/// While its pipeline has a run, a schedule waits. So all the times that it misses become one.
async fn advance(caller: &Caller, pipeline: &str) -> Result<()> {
    let Ok(_editing) = caller.tenant.editing.try_lock() else { return Ok(()) };
    let schedule = lock(&caller.tenant.schedules).get(pipeline).cloned();
    let Some(mut schedule) =
        schedule.filter(|_| !caller.app.queue.has_run_of(&caller.tenant, pipeline))
    else {
        return Ok(());
    };
    let now = Timestamp::now();
    if let Some(id) = schedule.run.take() {
        let has_failed =
            caller.find::<Run>(&id).await?.is_some_and(|run| run.state == State::Failed);
        schedule.failures = if has_failed { schedule.failures + 1 } else { 0 };
        if has_failed && !schedule.is_paused {
            schedule.next_at = Some(now + backoff(schedule.failures));
        }
        caller.app.store.write(vec![caller.put(&schedule)?]).await?;
    } else if schedule.next_at.is_some_and(|next| next <= now) {
        let request = RunRequest { pipeline: pipeline.into(), ..RunRequest::default() };
        let live =
            caller.prepare(&caller.get(pipeline).await?, request, RunOverrides::default()).await?;
        (schedule.run, schedule.next_at) = (Some(live.run.id.clone()), schedule.timing.after(now)?);
        caller.submit(live, vec![caller.put(&schedule)?]).await?;
    }
    lock(&caller.tenant.schedules).insert(pipeline.into(), schedule);
    Ok(())
}

/// From 2 seconds, doubling up to about a quarter of an hour.
fn backoff(failures: u32) -> Duration {
    Duration::from_secs(1 << failures.min(10))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Berlin's clocks skip 02:30 on 2027-03-28, and show it twice on 2027-10-31.
    #[test]
    fn a_daily_run_comes_once_on_the_days_when_clocks_change() {
        let timing = Timing {
            cron: Some("30 2 * * *".into()),
            time_zone: Some("Europe/Berlin".into()),
            freshness: None,
        };
        for (time, next) in [
            ("2027-01-10T01:29:59.5Z", "2027-01-10T01:30:00Z"),
            ("2027-01-10T01:30:00.2Z", "2027-01-11T01:30:00Z"),
            ("2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z"),
            ("2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"),
            ("2027-10-30T00:30:00Z", "2027-10-31T00:30:00Z"),
            ("2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"),
        ] {
            assert_eq!(timing.after(time.parse().unwrap()).unwrap().unwrap().to_string(), next);
        }
    }
}
