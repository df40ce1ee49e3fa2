//! Compiles components in a child process, since a small one can take any time and memory.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::process::{self, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use millrace_model::{Diagnostic, Limits};
use nix::sys::resource::{UsageWho, getrusage};
use wasmtime::{Config, Engine};

const ARGUMENT: &str = "--compile-component";
const POLL: Duration = Duration::from_millis(5);
/// The child's exit statuses.
const INVALID: i32 = 1;
const OUT_OF_TIME: i32 = 2;
const OUT_OF_MEMORY: i32 = 3;
const STACK_BYTES: usize = 512 << 10;
/// A panic has a dozen of the standard library's above the author's.
const BACKTRACE_FRAMES: Option<NonZeroUsize> = NonZeroUsize::new(64);

pub(crate) fn engine() -> wasmtime::Result<Engine> {
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(STACK_BYTES);
    config.wasm_backtrace_max_frames(BACKTRACE_FRAMES);
    // A row must give the same result on every machine.
    config.cranelift_nan_canonicalization(true).relaxed_simd_deterministic(true);
    Engine::new(&config)
}

/// A program that loads components calls this first. In the child process, it does not return.
pub fn compile_if_asked() {
    let arguments = Vec::from_iter(env::args_os().skip(1));
    let [flag, milliseconds, bytes] = &arguments[..] else { return };
    let number = |text: &OsString| text.to_str()?.parse::<u64>().ok();
    let Some((milliseconds, bytes)) =
        number(milliseconds).zip(number(bytes)).filter(|_| flag == ARGUMENT)
    else {
        return;
    };
    thread::spawn(move || process::exit(await_limit(Duration::from_millis(milliseconds), bytes)));
    let compile = || -> wasmtime::Result<()> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        let mut out = io::stdout();
        out.write_all(&engine()?.precompile_component(&bytes)?)?;
        Ok(out.flush()?)
    };
    let result = compile().inspect_err(|error| drop(write!(io::stderr(), "{error:#}")));
    process::exit(if result.is_ok() { 0 } else { INVALID });
}

/// Gives the status to exit with. The child watches itself, since on a server its parent can neither
/// look at it nor kill it.
fn await_limit(time: Duration, most_bytes: u64) -> i32 {
    let (parent, started, (inherited_peak, _)) = (parent_id(), Instant::now(), memory_use());
    loop {
        // A process starts with its parent's peak on record. Below that, only its page faults tell.
        let (peak, faulted) = memory_use();
        if peak > most_bytes && (peak > inherited_peak || faulted > most_bytes) {
            return OUT_OF_MEMORY;
        }
        if started.elapsed() > time || parent_id() != parent {
            return OUT_OF_TIME;
        }
        thread::sleep(POLL);
    }
}

/// In bytes: the peak of its resident memory, and all the pages that it has ever touched.
fn memory_use() -> (u64, u64) {
    let (unit, page) =
        (if cfg!(target_os = "macos") { 1 } else { 1024 }, rustix::param::page_size() as u64);
    getrusage(UsageWho::RUSAGE_SELF).map_or((0, 0), |usage| {
        (usage.max_rss() as u64 * unit, usage.minor_page_faults() as u64 * page)
    })
}

/// The machine code of a component.
pub(crate) fn compile(name: &str, bytes: &[u8], limits: &Limits) -> Result<Vec<u8>, Diagnostic> {
    match bytes {
        [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
            return Err(Diagnostic::new(format!(
                "{name} is a core WebAssembly module, not a component"
            ))
            .help("wrap it with `millrace guest build FILE`"));
        }
        [0, b'a', b's', b'm', ..] => {}
        _ => {
            return Err(Diagnostic::new(format!("{name} is not a WebAssembly file")).help(
                "give the .wasm file that `millrace guest build` makes, or a .py, .js or .ts file",
            ));
        }
    }
    let Output { status, stdout: code, stderr: complaint } =
        run_child(bytes, limits).map_err(|error| {
            Diagnostic::new(format!("cannot start the compiler for {name}: {error}"))
        })?;
    let (message, help) = match status.code() {
        Some(0) => return Ok(code),
        Some(INVALID) => (
            format!(
                "{name} is not a valid component: {:.500}",
                String::from_utf8_lossy(&complaint)
            ),
            "build it again".into(),
        ),
        Some(OUT_OF_TIME) => (
            format!("compiling {name} took longer than its limit of {:?}", limits.compile_time),
            Limits::advice("compile-timeout"),
        ),
        Some(OUT_OF_MEMORY) => (
            format!(
                "compiling {name} went over its memory limit of {}",
                Limits::megabytes(limits.compile_memory_bytes)
            ),
            Limits::advice("compile-memory"),
        ),
        _ => (
            format!("the compiler of {name} ended with {status}"),
            "try again, and see if the machine is short of memory".into(),
        ),
    };
    Err(Diagnostic::new(message).help(help))
}

fn run_child(bytes: &[u8], limits: &Limits) -> io::Result<Output> {
    // This one stays the same program when its file is replaced.
    let running_program = Some(PathBuf::from("/proc/self/exe")).filter(|path| path.exists());
    let mut child = Command::new(running_program.map_or_else(env::current_exe, Ok)?)
        .arg(ARGUMENT)
        .args([
            limits.compile_time.as_millis().to_string(),
            limits.compile_memory_bytes.to_string(),
        ])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let input = child.stdin.take();
    thread::scope(|scope| {
        scope.spawn(|| input.map(|mut input| input.write_all(bytes)));
        child.wait_with_output()
    })
}
