//! One guest's store: its limits, its log, and the words for its failures.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use millrace_model::{Diagnostic, TableId};
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};

use crate::Component;
use crate::bindings::{host, types};

const MAX_MESSAGE_CHARS: usize = 1000;
const MAX_LOG_LINES: u32 = 100;

/// How one rule uses a component. Has no `Debug`, because the config may hold secrets.
pub struct Settings {
    /// The component's name in messages.
    pub name: String,
    pub config_json: String,
    /// Names and values of variables; a guest's messages show the name in place of the value.
    pub secrets: Vec<(String, String)>,
    pub memory_bytes: u64,
    pub call_time: Duration,
}

/// An input row that a guest would not take.
#[derive(Debug)]
pub struct Rejection {
    pub row: usize,
    pub message: String,
}

pub(crate) struct State {
    settings: Arc<Settings>,
    table: TableId,
    deadline: Instant,
    memory_bytes: u64,
    out_of_memory: bool,
    panic: Option<String>,
    log_lines: u32,
}

pub(crate) struct Instance {
    store: Store<State>,
}

impl Instance {
    pub(crate) fn new(component: &Component, settings: &Arc<Settings>, table: &TableId) -> Self {
        let state = State {
            settings: settings.clone(),
            table: table.clone(),
            deadline: Instant::now(),
            memory_bytes: 0,
            out_of_memory: false,
            panic: None,
            log_lines: 0,
        };
        let mut store = Store::new(component.linked.engine(), state);
        store.limiter(|state| state);
        // A result may point at the same guest memory many times; this bounds the host's copy.
        store.set_hostcall_fuel(settings.memory_bytes.try_into().unwrap_or(usize::MAX));
        let interrupted = component.interrupted.clone();
        store.epoch_deadline_callback(move |store| {
            let stop =
                interrupted.load(Ordering::Relaxed) || Instant::now() >= store.data().deadline;
            Ok(if stop { UpdateDeadline::Interrupt } else { UpdateDeadline::Continue(1) })
        });
        Instance { store }
    }

    /// Runs guest code under the time limit.
    pub(crate) fn call<T>(
        &mut self,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T, Diagnostic> {
        let state = self.store.data_mut();
        state.deadline = Instant::now() + state.settings.call_time;
        self.store.set_epoch_deadline(1);
        call(&mut self.store).map_err(|error| self.store.data().trapped(&error))
    }

    /// Like [`Instance::call`], for a function that can return the guest's own error.
    pub(crate) fn try_call<T>(
        &mut self,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Diagnostic> {
        let result = self.call(call)?;
        let state = self.store.data();
        result.map_err(|message| state.failure(state.clean(&message)))
    }

    pub(crate) fn malformed(&self, problem: String) -> Diagnostic {
        let state = self.store.data();
        state
            .failure(format_args!("it returned a malformed result: {}", state.clean(&problem)))
            .help("this is a fault in the component; `wit/millrace.wit` says what it must return")
    }

    /// The first of the rows that the guest rejected.
    pub(crate) fn rejection(
        &self,
        rejected: &[types::Rejection],
        rows: usize,
    ) -> Result<Option<Rejection>, Diagnostic> {
        if let Some(stray) = rejected.iter().find(|rejection| rejection.row as usize >= rows) {
            return Err(self.malformed(format!("it rejects row {} of {rows}", stray.row)));
        }
        Ok(rejected.iter().min_by_key(|rejection| rejection.row).map(|first| Rejection {
            row: first.row as usize,
            message: self.store.data().clean(&first.message),
        }))
    }
}

impl State {
    fn failure(&self, reason: impl Display) -> Diagnostic {
        Diagnostic::new(format!(
            "component {} failed on {}: {reason}",
            self.settings.name, self.table
        ))
    }

    fn trapped(&self, error: &wasmtime::Error) -> Diagnostic {
        let Settings { memory_bytes, call_time, .. } = *self.settings;
        if matches!(error.downcast_ref(), Some(Trap::Interrupt)) {
            self.failure(format_args!("one call took longer than its time limit of {call_time:?}"))
                .help("if it needs that long, raise the limit on its rule: `limits: { timeout: 60s }`")
        } else if self.out_of_memory {
            let megabytes = memory_bytes as f64 / f64::from(1 << 20);
            self.failure(format_args!("it went over its memory limit of {megabytes} MB")).help(
                "if it needs that much, raise the limit on its rule: `limits: { memory: 1GB }`",
            )
        } else if let Some(message) = &self.panic {
            self.failure(message)
        } else {
            self.failure(self.clean(&error.root_cause().to_string()))
        }
    }

    /// A guest's words as one line of bounded length, without secrets.
    fn clean(&self, message: &str) -> String {
        let mut secrets: Vec<_> =
            self.settings.secrets.iter().filter(|(_, value)| !value.is_empty()).collect();
        secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        let mut message = message.to_owned();
        for (name, value) in secrets {
            let quoted = format!("{value:?}");
            let forms = [value.as_str(), &quoted[1..quoted.len() - 1]];
            for form in &forms[..if forms[0] == forms[1] { 1 } else { 2 }] {
                message = message.replace(form, &format!("${{{name}}}"));
            }
        }
        message
            .chars()
            .take(MAX_MESSAGE_CHARS)
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect()
    }

    /// Counts `bytes` more against the limit, which is on all memories and tables together.
    fn reserve(&mut self, bytes: u64) -> wasmtime::Result<bool> {
        self.memory_bytes = self.memory_bytes.saturating_add(bytes);
        self.out_of_memory = self.memory_bytes > self.settings.memory_bytes;
        if self.out_of_memory {
            // A trap, since a guest that saw a failed allocation could go on with a wrong result.
            wasmtime::bail!("out of memory");
        }
        Ok(true)
    }
}

impl ResourceLimiter for State {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.reserve(desired.saturating_sub(current) as u64)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.reserve(
            (desired.saturating_sub(current) as u64).saturating_mul(size_of::<usize>() as u64),
        )
    }

    fn instances(&self) -> usize {
        100
    }

    fn memories(&self) -> usize {
        10
    }
}

impl types::Host for State {}

impl host::Host for State {
    fn log(&mut self, level: host::Level, message: String) {
        let level = match level {
            host::Level::Debug => log::Level::Debug,
            host::Level::Info => log::Level::Info,
            host::Level::Warn => log::Level::Warn,
            host::Level::Error => log::Level::Error,
        };
        if self.log_lines >= MAX_LOG_LINES || !log::log_enabled!(level) {
            return;
        }
        self.log_lines += 1;
        let last =
            if self.log_lines == MAX_LOG_LINES { " (further lines are left out)" } else { "" };
        log::log!(
            level,
            "{} on {}: {}{last}",
            self.settings.name,
            self.table,
            self.clean(&message)
        );
    }

    fn panicking(&mut self, message: String) {
        self.panic = Some(self.clean(&message));
    }
}
