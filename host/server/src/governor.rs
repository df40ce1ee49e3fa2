//! Holds each tenant's processes to its quotas of memory and CPU, and to its share of the machine.
//!
//! It needs no rights: it reads `/proc`, pauses a process
//! whose tenant has used up its CPU time, and kills the largest of a tenant that has too much memory.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::app::{App, lock};
use crate::error::Problem;
use crate::tenant::Tenant;

const TICK: Duration = Duration::from_millis(40);
/// How often workers' own children are looked for, which takes a walk over all processes.
const CENSUS: Duration = Duration::from_millis(400);
/// The CPU seconds that a tenant can save up.
const BURST: f64 = 0.25;
/// A process is paused only once it has itself used this many seconds of its tenant's debt. One
/// that merely waits may be holding a lock in its source.
const BUSY: f64 = 0.03;
/// A tenant is taken to want this many times what it uses. The kernel shares cores out by thread,
/// so beside a tenant with dozens of them, one gets a tenth of what it wants.
const HEADROOM: f64 = 15.0;

#[derive(Default)]
pub(crate) struct Governor(Mutex<Ledger>);

#[derive(Default)]
struct Ledger {
    /// By process group.
    workers: HashMap<Pid, Worker>,
    accounts: BTreeMap<String, Account>,
    /// How many cores have been idle, lately.
    idle_pace: f64,
}

struct Worker {
    tenant: Arc<Tenant>,
    children: Vec<i32>,
    usage: Usage,
    /// CPU seconds since its tenant was last in credit.
    owed: f64,
    is_paused: bool,
    verdict: Option<Problem>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) cpu_seconds: f64,
    pub(crate) memory_bytes: u64,
}

#[derive(Default)]
struct Account {
    total: Usage,
    /// In CPU seconds.
    credit: f64,
    /// In cores, lately.
    pace: f64,
}

/// A worker is governed, and alive, no longer than this.
pub(crate) struct Watch<'a>(&'a Governor, Pid);

impl Governor {
    pub(crate) fn watch(&self, group: Pid, tenant: Arc<Tenant>) -> Watch<'_> {
        let (children, usage, owed, is_paused, verdict) = Default::default();
        lock(&self.0)
            .workers
            .insert(group, Worker { tenant, children, usage, owed, is_paused, verdict });
        Watch(self, group)
    }

    /// The ids of the tenant's workers.
    pub(crate) fn processes(&self, tenant: &str) -> Vec<i32> {
        let ledger = lock(&self.0);
        let own = ledger.workers.iter().filter(|(_, worker)| worker.tenant.name == tenant);
        own.map(|(group, _)| group.as_raw_pid()).collect()
    }

    pub(crate) fn kill_all(&self, tenant: &str, verdict: &Problem) {
        for (group, worker) in
            lock(&self.0).workers.iter_mut().filter(|(_, worker)| worker.tenant.name == tenant)
        {
            worker.verdict = Some(verdict.clone());
            let _ = kill_process_group(*group, Signal::KILL);
        }
    }

    pub(crate) fn usage(&self, tenant: &str) -> Usage {
        lock(&self.0).accounts.get(tenant).map(|account| account.total).unwrap_or_default()
    }
}

impl Watch<'_> {
    pub(crate) fn signal(&self, signal: Signal) {
        // It fails only if the processes are gone.
        let _ = kill_process_group(self.1, signal);
    }

    /// Why the governor has killed it.
    pub(crate) fn verdict(&self) -> Option<Problem> {
        lock(&self.0.0).workers.get(&self.1)?.verdict.clone()
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).workers.remove(&self.1);
        self.signal(Signal::KILL);
    }
}

/// Runs on a thread of its own, and never returns.
pub(crate) fn govern(app: &App) {
    if usage_of(std::process::id() as i32).is_none() {
        return tracing::warn!(
            "quotas of memory and CPU are not enforced, since this system has no /proc"
        );
    }
    let cores = std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
    let (ledger, mut last_tick, mut last_census) =
        (&app.governor.0, Instant::now(), Instant::now());
    let mut idle_before = idle_seconds();
    loop {
        std::thread::sleep(TICK);
        if last_census.elapsed() > CENSUS && !lock(ledger).workers.is_empty() {
            let mut children = children_by_group();
            for (group, worker) in &mut lock(ledger).workers {
                worker.children = children.remove(&group.as_raw_pid()).unwrap_or_default();
            }
            last_census = Instant::now();
        }
        let groups = Vec::from_iter(
            lock(ledger).workers.iter().map(|(group, worker)| (*group, worker.children.clone())),
        );
        let measured = groups.into_iter().map(|(group, children)| {
            let each = [group.as_raw_pid()].into_iter().chain(children).filter_map(usage_of);
            let add = |sum: Usage, usage: Usage| Usage {
                cpu_seconds: sum.cpu_seconds + usage.cpu_seconds,
                memory_bytes: sum.memory_bytes + usage.memory_bytes,
            };
            (group, each.fold(Usage::default(), add))
        });
        let (measured, seconds) = (measured.collect(), last_tick.elapsed().as_secs_f64());
        last_tick = Instant::now();
        let (idle, mut ledger) = (idle_seconds(), lock(ledger));
        let idle_now = (idle - std::mem::replace(&mut idle_before, idle)) / seconds;
        ledger.idle_pace += (idle_now - ledger.idle_pace) * seconds.min(1.0);
        ledger.settle(&measured, seconds, cores);
    }
}

impl Ledger {
    fn settle(&mut self, measured: &HashMap<Pid, Usage>, seconds: f64, cores: f64) {
        let mut tenants = BTreeMap::<_, Vec<_>>::new();
        for (group, worker) in &mut self.workers {
            tenants.entry(worker.tenant.name.clone()).or_default().push((*group, worker));
        }
        self.accounts.values_mut().for_each(|account| account.total.memory_bytes = 0);
        let (mut demands, mut available) = (Vec::new(), self.idle_pace);
        for (name, workers) in &mut tenants {
            let account = self
                .accounts
                .entry(name.clone())
                .or_insert(Account { credit: BURST, ..Account::default() });
            let mut used = 0.0;
            for (group, worker) in workers.iter_mut() {
                let Some(now) = measured.get(group) else { continue };
                let more = (now.cpu_seconds - worker.usage.cpu_seconds).max(0.0);
                worker.usage = Usage { cpu_seconds: worker.usage.cpu_seconds + more, ..*now };
                worker.owed += more;
                used += more;
                account.total.memory_bytes += now.memory_bytes;
            }
            account.total.cpu_seconds += used;
            account.credit -= used;
            account.pace += (used / seconds - account.pace) * seconds.min(1.0);
            available += account.pace;
            let demand = if account.credit < 0.0 { f64::MAX } else { HEADROOM * account.pace };
            demands.push(demand.min(workers[0].1.tenant.quotas().cpu));
        }
        let share = contested_share(demands, cores, available);
        for (name, mut workers) in tenants {
            let (Some(account), quotas) =
                (self.accounts.get_mut(&name), workers[0].1.tenant.quotas())
            else {
                continue;
            };
            account.credit = (account.credit + share.min(quotas.cpu) * seconds).min(BURST);
            for (group, worker) in &mut workers {
                if account.credit >= 0.0 {
                    worker.owed = 0.0;
                }
                if worker.is_paused != (worker.owed >= BUSY) {
                    worker.is_paused = !worker.is_paused;
                    let _ = kill_process_group(
                        *group,
                        if worker.is_paused { Signal::STOP } else { Signal::CONT },
                    );
                }
            }
            let is_over = account.total.memory_bytes > u64::from(quotas.memory_mb) << 20
                && workers.iter().all(|(_, worker)| worker.verdict.is_none());
            if let Some((group, worker)) = workers
                .iter_mut()
                .filter(|_| is_over)
                .max_by_key(|(_, worker)| worker.usage.memory_bytes)
            {
                let message =
                    format!("the tenant has gone over its memory quota of {} MB", quotas.memory_mb);
                worker.verdict = Some(Problem::new(message).help(
                    "lower `parallelism` or the components' `limits`, or ask for a higher quota",
                ));
                let _ = kill_process_group(*group, Signal::KILL);
            }
        }
    }
}

/// Tenants that compete share what other programs leave `available`, such as a source on this machine.
/// Otherwise the greediest would take its half of the machine, and its neighbour would bear the rest.
fn contested_share(demands: Vec<f64>, cores: f64, available: f64) -> f64 {
    let share = fair_share(demands.clone(), cores);
    match demands.iter().filter(|demand| **demand > share).count() {
        0 | 1 => share,
        _ => fair_share(demands, available.clamp(cores / 2.0, cores)),
    }
}

/// The most that any tenant gets, when each gets what it wants or an equal part of what is left.
fn fair_share(mut demands: Vec<f64>, mut cores: f64) -> f64 {
    demands.sort_by(f64::total_cmp);
    for (index, demand) in demands.iter().enumerate() {
        let others = demands.len() - index - 1;
        if others == 0 || *demand > cores / (others + 1) as f64 {
            return cores / (others + 1) as f64;
        }
        cores -= demand;
    }
    cores
}

/// Of all cores since the machine has started, with the time that they have waited for disks.
fn idle_seconds() -> f64 {
    let text = fs::read_to_string("/proc/stat").unwrap_or_default();
    let ticks =
        text.split_ascii_whitespace().skip(4).take(2).filter_map(|field| field.parse::<f64>().ok());
    ticks.sum::<f64>() / rustix::param::clock_ticks_per_second() as f64
}

/// The fields of `/proc/PID/stat` from the third on. The second is a name, which may hold anything.
fn stat(process: i32) -> Option<Vec<u64>> {
    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    Some(
        text.rsplit_once(") ")?
            .1
            .split(' ')
            .take(15)
            .map(|field| field.parse().unwrap_or(0))
            .collect(),
    )
}

/// With the time of its ended children, and without the memory that files back.
fn usage_of(process: i32) -> Option<Usage> {
    let ticks: u64 = stat(process)?.get(11..15)?.iter().sum();
    let pages = fs::read_to_string(format!("/proc/{process}/statm")).ok()?;
    let mut pages = pages.split(' ').skip(1).map(|field| field.parse::<u64>().ok());
    let (resident, shared) = (pages.next()??, pages.next()??);
    Some(Usage {
        cpu_seconds: ticks as f64 / rustix::param::clock_ticks_per_second() as f64,
        memory_bytes: resident.saturating_sub(shared) * rustix::param::page_size() as u64,
    })
}

fn children_by_group() -> HashMap<i32, Vec<i32>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for process in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Some(group) = stat(process)
            .and_then(|fields| Some(*fields.get(2)? as i32))
            .filter(|leader| *leader != process)
        {
            groups.entry(group).or_default().push(process);
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::fair_share;

    #[test]
    fn what_one_tenant_leaves_goes_to_the_others() {
        assert_eq!(fair_share(vec![9.0, 9.0], 8.0), 4.0);
        assert_eq!(fair_share(vec![9.0, 1.0, 9.0], 8.0), 3.5);
        assert_eq!(fair_share(vec![1.0, 2.0], 8.0), 7.0);
        assert_eq!(fair_share(vec![0.1], 8.0), 8.0);
    }
}
