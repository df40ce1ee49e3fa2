//! Compiles components in a child process, since a small one can take any time and memory.

use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use millrace_model::{Diagnostic, Limits};
use wasmtime::{Config, Engine};

const ARGUMENT: &str = "--compile-component";
const POLL: Duration = Duration::from_millis(5);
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
    if env::args_os().nth(1).is_none_or(|argument| argument != ARGUMENT) {
        return;
    }
    let parent = parent_id();
    thread::spawn(move || {
        // An orphan has nobody to enforce its limits.
        while parent_id() == parent {
            thread::sleep(POLL * 10);
        }
        process::exit(1);
    });
    let compile = || -> wasmtime::Result<()> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        let mut out = io::stdout();
        out.write_all(&engine()?.precompile_component(&bytes)?)?;
        Ok(out.flush()?)
    };
    let result = compile().inspect_err(|error| drop(write!(io::stderr(), "{error:#}")));
    process::exit(result.is_err().into());
}

enum End {
    Exited(ExitStatus),
    OutOfTime,
    OutOfMemory,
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
    let (end, code, complaint) = supervise(bytes, limits).map_err(|error| {
        Diagnostic::new(format!("cannot start the compiler for {name}: {error}"))
    })?;
    let (message, help) = match end {
        End::Exited(status) if status.success() => return Ok(code),
        End::Exited(status) if status.code() == Some(1) => (
            format!(
                "{name} is not a valid component: {:.500}",
                String::from_utf8_lossy(&complaint)
            ),
            "build it again".into(),
        ),
        End::Exited(status) => (
            format!("the compiler of {name} ended with {status}"),
            "try again, and see if the machine is short of memory".into(),
        ),
        End::OutOfTime => (
            format!("compiling {name} took longer than its limit of {:?}", limits.compile_time),
            Limits::advice("compile-timeout"),
        ),
        End::OutOfMemory => (
            format!(
                "compiling {name} went over its memory limit of {}",
                Limits::megabytes(limits.compile_memory_bytes)
            ),
            Limits::advice("compile-memory"),
        ),
    };
    Err(Diagnostic::new(message).help(help))
}

/// How the child ended, and its two outputs.
fn supervise(bytes: &[u8], limits: &Limits) -> io::Result<(End, Vec<u8>, Vec<u8>)> {
    // This one stays the same program when its file is replaced.
    let running_program = Some(PathBuf::from("/proc/self/exe")).filter(|path| path.exists());
    let mut child = Command::new(running_program.map_or_else(env::current_exe, Ok)?)
        .arg(ARGUMENT)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (input, output, errors) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (mut code, mut complaint, started) = (Vec::new(), Vec::new(), Instant::now());
    let (end, read) = thread::scope(|scope| {
        scope.spawn(|| input.map(|mut input| input.write_all(bytes)));
        scope.spawn(|| errors.map(|mut errors| errors.read_to_end(&mut complaint)));
        let read = scope.spawn(|| output.map(|mut output| output.read_to_end(&mut code)));
        let end = loop {
            match child.try_wait().transpose() {
                Some(status) => break status.map(End::Exited),
                None if started.elapsed() > limits.compile_time => break Ok(End::OutOfTime),
                None if resident_bytes(child.id()) > Some(limits.compile_memory_bytes) => {
                    break Ok(End::OutOfMemory);
                }
                None => thread::sleep(POLL),
            }
        };
        let _ = child.kill().and_then(|()| child.wait());
        (end, read.join().ok().flatten())
    });
    read.unwrap_or(Err(io::ErrorKind::BrokenPipe.into()))?;
    Ok((end?, code, complaint))
}

/// Known on Linux only.
fn resident_bytes(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(kilobytes.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
