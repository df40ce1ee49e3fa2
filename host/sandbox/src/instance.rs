//! One guest's store, and the limits on it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use millrace_model::{Diagnostic, ErrorKind, Limits, TableId};
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};

use crate::bindings::{host, types};
use crate::guest_log::GuestLog;
use crate::{Component, Settings};

const MAX_INSTANCES: usize = 100;
const MAX_MEMORIES: usize = 10;
const MAX_TABLES: usize = 100;
const MAX_HANDLES: usize = 10_000;

/// An input row that a guest would not take.
#[derive(Debug)]
pub struct Rejection {
    pub row: usize,
    pub message: String,
}

pub(crate) struct State {
    pub(crate) guest_log: GuestLog,
    deadline: Instant,
    memory_bytes: u64,
    out_of_memory: bool,
    panic: Option<String>,
}

pub(crate) struct Instance {
    store: Store<State>,
}

impl Instance {
    pub(crate) fn new(
        component: &Component,
        settings: &Arc<Settings>,
        table: Option<&TableId>,
    ) -> Self {
        let state = State {
            guest_log: GuestLog::new(settings, table),
            deadline: Instant::now(),
            memory_bytes: 0,
            out_of_memory: false,
            panic: None,
        };
        let mut store = Store::new(component.linked.engine(), state);
        store.limiter(|state| state);
        store.set_max_component_handles(MAX_HANDLES);
        // A result may point at the same guest memory many times; this bounds the host's copy.
        store.set_hostcall_fuel(settings.limits.output_bytes.try_into().unwrap_or(usize::MAX));
        let interrupted = component.interrupted.clone();
        store.epoch_deadline_callback(move |store| {
            let stop =
                interrupted.load(Ordering::Relaxed) || Instant::now() >= store.data().deadline;
            Ok(if stop { UpdateDeadline::Interrupt } else { UpdateDeadline::Continue(1) })
        });
        Instance { store }
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.store.data().limits()
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.store.data().out_of_memory
    }

    /// Runs guest code under the time limit.
    pub(crate) fn call<T>(
        &mut self,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T, Diagnostic> {
        self.store.data_mut().deadline = Instant::now() + self.limits().call_time;
        self.store.set_epoch_deadline(1);
        let result = call(&mut self.store);
        let state = self.store.data_mut();
        [false, true].into_iter().for_each(|is_error| state.guest_log.end_line(is_error));
        result.map_err(|error| state.trapped(&error))
    }

    /// Like [`Instance::call`], for a function that can return the guest's own error.
    pub(crate) fn try_call<T>(
        &mut self,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Diagnostic> {
        let result = self.call(call)?;
        let guest_log = &self.store.data().guest_log;
        result.map_err(|message| guest_log.failure(guest_log.clean(&message)))
    }

    pub(crate) fn malformed(&self, problem: String) -> Diagnostic {
        let guest_log = &self.store.data().guest_log;
        guest_log
            .failure(format_args!("it returned a malformed result: {}", guest_log.clean(&problem)))
            .help("this is a fault in the component; `wit/millrace.wit` says what it must return")
    }

    pub(crate) fn check_output(&self, rows: u64, bytes: u64) -> Result<(), Diagnostic> {
        let state = self.store.data();
        let Limits { output_rows, output_bytes, .. } = *state.limits();
        if rows > output_rows {
            let reason =
                format!("it made {rows} rows of one batch, over its limit of {output_rows}");
            return Err(state.guest_log.failure(reason).help(Limits::advice("rows")));
        }
        if bytes > output_bytes { Err(state.flooded()) } else { Ok(()) }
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
            message: self.store.data().guest_log.clean(&first.message),
        }))
    }
}

impl State {
    fn limits(&self) -> &Limits {
        &self.guest_log.settings.limits
    }

    fn trapped(&self, error: &wasmtime::Error) -> Diagnostic {
        let (Limits { memory_bytes, call_time, .. }, guest_log) = (*self.limits(), &self.guest_log);
        let cause = error.root_cause().to_string();
        if matches!(error.downcast_ref(), Some(Trap::Interrupt)) {
            guest_log
                .failure(format_args!("one call took longer than its time limit of {call_time:?}"))
                .help(Limits::advice("timeout"))
        } else if self.out_of_memory {
            let reason =
                format!("it went over its memory limit of {}", Limits::megabytes(memory_bytes));
            guest_log.failure(reason).help(Limits::advice("memory")).with_kind(ErrorKind::Memory)
        } else if let Some(message) = &self.panic {
            guest_log.failure(message)
        } else if cause.contains("fuel") {
            // Wasmtime has no public type for this error.
            self.flooded()
        } else {
            guest_log.failure(guest_log.clean(&cause))
        }
    }

    fn flooded(&self) -> Diagnostic {
        let limit = Limits::megabytes(self.limits().output_bytes);
        self.guest_log
            .failure(format_args!("it went over its output limit of {limit}"))
            .help(Limits::advice("output"))
    }

    /// Counts `bytes` more against the limit, which is on all memories and tables together.
    fn reserve(&mut self, bytes: u64) -> wasmtime::Result<bool> {
        self.memory_bytes = self.memory_bytes.saturating_add(bytes);
        self.out_of_memory = self.memory_bytes > self.limits().memory_bytes;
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
        MAX_INSTANCES
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }

    fn tables(&self) -> usize {
        MAX_TABLES
    }
}

impl types::Host for State {}

impl host::Host for State {
    fn log(&mut self, level: host::Level, message: String) {
        let level = match level {
            host::Level::Debug => tracing::Level::DEBUG,
            host::Level::Info => tracing::Level::INFO,
            host::Level::Warn => tracing::Level::WARN,
            host::Level::Error => tracing::Level::ERROR,
        };
        self.guest_log.log(level, &message);
    }

    fn panicking(&mut self, message: String) {
        self.panic = Some(self.guest_log.clean(&message));
    }

    fn read_file(&mut self, name: String) -> Result<Vec<u8>, String> {
        let content = self.guest_log.settings.files.get(&name).cloned();
        content.ok_or_else(|| {
            format!("its rule lists no file `{name:.100}`; add `files: {{ {name:.100}: PATH }}`")
        })
    }
}
