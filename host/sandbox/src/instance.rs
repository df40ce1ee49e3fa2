//! One guest's store, and the limits on it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use millrace_model::{Diagnostic, ErrorKind, Limits, Rejection, TableId};
use wasmtime::component::Instance as Exports;
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline, WasmBacktrace, format_err};

use crate::bindings::{host, types};
use crate::filesystem::Files;
use crate::guest_log::GuestLog;
use crate::{Component, Settings, World, stacks};

const MAX_INSTANCES: usize = 100;
const MAX_MEMORIES: usize = 10;
const MAX_TABLES: usize = 100;
const MAX_HANDLES: usize = 10_000;

pub(crate) struct State {
    pub(crate) guest_log: GuestLog,
    pub(crate) files: Files,
    pub(crate) separates_texts: bool,
    deadline: Instant,
    memory_bytes: u64,
    out_of_memory: bool,
    /// It can take no further call.
    has_trapped: bool,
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
            files: Files::new(component.bundle.clone(), settings.limits.memory_bytes),
            separates_texts: false,
            deadline: Instant::now(),
            memory_bytes: 0,
            out_of_memory: false,
            has_trapped: false,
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

    /// Instantiates the component, and has an interpreter run its script. Gives that one's worlds.
    pub(crate) fn start(
        &mut self,
        component: &Component,
    ) -> Result<(Exports, Option<Vec<String>>), Diagnostic> {
        let exports = self.call(|store| component.linked.instantiate(store));
        let exports = exports.map_err(of_no_row)?;
        let Some(script) = &component.bundle.script else { return Ok((exports, None)) };
        let most_bytes = self.limits().memory_bytes;
        let worlds = self.try_call(|store| {
            let source = component.bundle.read(&format!("0/{script}"), most_bytes);
            let source = source.map_err(|error| format_err!("{error}"))?;
            let load = exports.get_typed_func(&mut *store, "load")?;
            load.call(store, (script.as_str(), source.as_slice())).map(|(worlds,)| worlds)
        });
        Ok((exports, Some(worlds.map_err(of_no_row)?)))
    }

    /// An instance that is ready for the calls of `world`, and what `bind` makes of its exports.
    pub(crate) fn open<E>(
        (component, settings): (&Component, &Arc<Settings>),
        world: World,
        table: Option<&TableId>,
        bind: impl FnOnce(&mut Store<State>, &Exports) -> wasmtime::Result<E>,
    ) -> Result<(Self, E), Diagnostic> {
        let mut instance = Instance::new(component, settings, table);
        let (exports, worlds) = instance.start(component)?;
        if worlds.is_some_and(|worlds| !worlds.iter().any(|name| name == world.name())) {
            let (name, kind) = (&settings.name, world.name());
            return Err(Diagnostic::new(format!("{name} is not a {kind}")).help(format!(
                "`millrace guest new NAME --kind {kind} --lang LANGUAGE` shows one"
            )));
        }
        let bound = instance.call(|store| bind(store, &exports))?;
        Ok((instance, bound))
    }

    pub(crate) fn has_trapped(&self) -> bool {
        self.store.data().has_trapped
    }

    pub(crate) fn separates_texts(&self) -> bool {
        self.store.data().separates_texts
    }

    pub(crate) fn count_rows(&self, rows: usize) {
        self.store.data().guest_log.settings.usage.add_rows(rows);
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
        let started = Instant::now();
        self.store.data_mut().deadline = started + self.limits().call_time;
        self.store.set_epoch_deadline(1);
        let _open = self.store.data().guest_log.settings.usage.open_calls.begin();
        let result = call(&mut self.store);
        let state = self.store.data_mut();
        [false, true].into_iter().for_each(|is_error| state.guest_log.end_line(is_error));
        let memory_bytes = state.memory_bytes.min(state.limits().memory_bytes);
        state.guest_log.settings.usage.add_call(started.elapsed(), memory_bytes);
        state.has_trapped |= result.is_err();
        result.map_err(|error| state.trapped(&error))
    }

    /// Like [`Instance::call`], for a function that can return the guest's own error.
    pub(crate) fn try_call<T>(
        &mut self,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Diagnostic> {
        let result = self.call(call)?;
        let guest_log = &self.store.data().guest_log;
        result.map_err(|message| {
            let (message, stack) = guest_log.clean_with_stack(&message);
            guest_log.failure(message).with_stack(stack).with_kind(ErrorKind::Guest)
        })
    }

    pub(crate) fn malformed(&self, problem: String) -> Diagnostic {
        let guest_log = &self.store.data().guest_log;
        guest_log
            .failure(format_args!("it returned a malformed result: {}", guest_log.clean(&problem)))
            .help("this is a fault in the component; `wit/millrace.wit` says what it must return")
    }

    /// A guest may give up on a batch at its first rejection, and answer well for fewer rows.
    pub(crate) fn malformed_beside(&self, rejected: &[Rejection], problem: String) -> Diagnostic {
        let kind = if rejected.is_empty() { ErrorKind::Fatal } else { ErrorKind::Guest };
        self.malformed(problem).with_kind(kind)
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

    /// In the order of the rows, each with its first message.
    pub(crate) fn rejections(
        &self,
        mut rejected: Vec<types::Rejection>,
        rows: usize,
    ) -> Result<Vec<Rejection>, Diagnostic> {
        if let Some(stray) = rejected.iter().find(|rejection| rejection.row as usize >= rows) {
            return Err(self.malformed(format!("it rejects row {} of {rows}", stray.row)));
        }
        rejected.sort_by_key(|rejection| rejection.row);
        rejected.dedup_by_key(|rejection| rejection.row);
        let cleaned = rejected.iter().map(|types::Rejection { row, message }| {
            let (message, stack) = self.store.data().guest_log.clean_with_stack(message);
            Rejection { row: *row as usize, message, stack }
        });
        Ok(cleaned.collect())
    }
}

/// For a call that has been given no rows.
pub(crate) fn of_no_row(error: Diagnostic) -> Diagnostic {
    if error.kind == ErrorKind::Guest { error.with_kind(ErrorKind::Fatal) } else { error }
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
        } else if self.panic.is_some() || error.is::<Trap>() {
            let sites = self.files.bundle.call_sites();
            let backtrace = error.downcast_ref::<WasmBacktrace>().into_iter();
            let frames = backtrace.flat_map(|backtrace| stacks::frames(sites, backtrace));
            guest_log
                .failure(self.panic.clone().unwrap_or_else(|| guest_log.clean(&cause)))
                .with_stack(guest_log.clean_stack(frames))
                .with_kind(ErrorKind::Guest)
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

    fn separate_texts(&mut self) {
        self.separates_texts = true;
    }

    fn read_file(&mut self, name: String) -> Result<Vec<u8>, String> {
        let content = self.guest_log.settings.files.get(&name).cloned();
        content.ok_or_else(|| {
            format!("its rule lists no file `{name:.100}`; add `files: {{ {name:.100}: PATH }}`")
        })
    }
}
