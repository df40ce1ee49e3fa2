//! A WASI 0.2 with nothing behind it, for the runtimes of other languages.
//!
//! There are no variables, arguments or input, and no files but those that the component carries.
//! The clocks stand at zero, random bytes are always the same, and what is printed goes to the log.
//! Any other call traps.

use wasmtime::component::types::ComponentItem;
use wasmtime::component::{
    Component, ComponentType, Linker, LinkerInstance, Lower, Resource, ResourceType,
};
use wasmtime::{Result, StoreContextMut, bail};

use crate::filesystem::{self, Handle};
use crate::instance::State;

const OTHER: u32 = 0;
const OUTPUT: u32 = 1;
const ERRORS: u32 = 2;
/// The most that a guest is given or asked for at once.
const MAX_BYTES: u64 = 64 << 10;
const RANDOM: u64 = 0x2545_F491_4F6C_DD1D;

type Context<'a> = StoreContextMut<'a, State>;
type Any = Resource<Handle>;

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[expect(dead_code, reason = "the type must have WASI's cases")]
    Failed(Any),
    #[component(name = "closed")]
    Closed,
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

/// Defines whatever `component` imports of WASI.
pub(crate) fn add_to_linker(linker: &mut Linker<State>, component: &Component) -> Result<()> {
    let engine = linker.engine().clone();
    for (import, item) in component.component_type().imports(&engine) {
        let named =
            import.split_once("@0.2.").filter(|(interface, _)| interface.starts_with("wasi:"));
        let (Some((interface, _)), ComponentItem::ComponentInstance(imported)) = (named, item.ty)
        else {
            continue;
        };
        let mut instance = linker.instance(import)?;
        for (name, item) in imported.exports(&engine) {
            match item.ty {
                ComponentItem::Resource(_) => instance.resource(
                    name,
                    ResourceType::host::<Handle>(),
                    |mut context, handle| {
                        context.data_mut().files.close(handle);
                        Ok(())
                    },
                )?,
                ComponentItem::ComponentFunc(_) => define(&mut instance, interface, name)?,
                _ => {}
            }
        }
    }
    Ok(())
}

fn define(instance: &mut LinkerInstance<State>, interface: &str, name: &str) -> Result<()> {
    macro_rules! answer {
        (($($parameter:ty),*) => $answer:expr) => {
            instance.func_wrap(name, |_: Context, _: ($($parameter,)*)| Ok($answer))
        };
    }
    let done = || (Ok::<(), StreamError>(()),);
    match (&interface["wasi:".len()..], name.trim_start_matches("[method]")) {
        ("cli/environment", "get-environment") => answer!(() => (Vec::<(String, String)>::new(),)),
        ("cli/environment", "get-arguments") => answer!(() => (Vec::<String>::new(),)),
        ("cli/environment", "initial-cwd") => answer!(() => (None::<String>,)),
        ("cli/stdin", _) => answer!(() => (Any::new_own(OTHER),)),
        ("cli/stdout", _) => answer!(() => (Any::new_own(OUTPUT),)),
        ("cli/stderr", _) => answer!(() => (Any::new_own(ERRORS),)),
        ("cli/terminal-stdin" | "cli/terminal-stdout" | "cli/terminal-stderr", _) => {
            answer!(() => (None::<Any>,))
        }
        ("filesystem/preopens", _) => instance.func_wrap(name, |mut context: Context, ()| {
            Ok((context.data_mut().files.preopen()?,))
        }),
        ("filesystem/types", method) if method.contains('.') => filesystem::define(instance, name),
        ("clocks/monotonic-clock", "now") => answer!(() => (0_u64,)),
        ("clocks/monotonic-clock", "resolution") => answer!(() => (1_u64,)),
        ("clocks/monotonic-clock", _) => answer!((u64) => (Any::new_own(OTHER),)),
        ("clocks/wall-clock", "now") => answer!(() => (Datetime { seconds: 0, nanoseconds: 0 },)),
        ("clocks/wall-clock", "resolution") => {
            answer!(() => (Datetime { seconds: 0, nanoseconds: 1 },))
        }
        (_, "get-random-u64" | "get-insecure-random-u64") => answer!(() => (RANDOM,)),
        (_, "insecure-seed") => answer!(() => ((RANDOM, RANDOM),)),
        (_, "get-random-bytes" | "get-insecure-random-bytes") => {
            instance.func_wrap(name, |_: Context, (length,): (u64,)| {
                wasmtime::ensure!(length <= MAX_BYTES, "it asked for {length} random bytes");
                Ok(
                    (Vec::from_iter(
                        RANDOM.to_le_bytes().into_iter().cycle().take(length as usize),
                    ),),
                )
            })
        }
        ("io/poll", "pollable.ready") => answer!((Any) => (true,)),
        ("io/poll", "pollable.block") => answer!((Any) => ()),
        ("io/poll", "poll") => instance.func_wrap(name, |_: Context, (all,): (Vec<Any>,)| {
            Ok((Vec::from_iter(0..all.len() as u32),))
        }),
        ("io/streams", "input-stream.subscribe" | "output-stream.subscribe") => {
            answer!((Any) => (Any::new_own(OTHER),))
        }
        ("io/streams", "input-stream.read" | "input-stream.blocking-read") => {
            instance.func_wrap(name, |mut context: Context, (stream, length): (Any, u64)| {
                let bytes = context.data_mut().files.read(stream.rep(), length.min(MAX_BYTES));
                Ok((bytes.ok_or(StreamError::Closed),))
            })
        }
        ("io/streams", "output-stream.check-write") => {
            answer!((Any) => (Ok::<_, StreamError>(MAX_BYTES),))
        }
        ("io/streams", "output-stream.flush" | "output-stream.blocking-flush") => {
            instance.func_wrap(name, move |_: Context, _: (Any,)| Ok(done()))
        }
        ("io/streams", "output-stream.write" | "output-stream.blocking-write-and-flush") => {
            instance.func_wrap(
                name,
                move |mut context: Context, (stream, bytes): (Any, Vec<u8>)| {
                    wasmtime::ensure!(
                        bytes.len() as u64 <= MAX_BYTES,
                        "it printed more at once than it was allowed"
                    );
                    context.data_mut().guest_log.print(stream.rep() == ERRORS, &bytes);
                    Ok(done())
                },
            )
        }
        (interface, function) => {
            let deed = match interface.split('/').next() {
                Some("sockets" | "http") => "use the network",
                _ if interface == "cli/exit" => "exit",
                _ => "reach outside",
            };
            let message = format!(
                "it tried to {deed} (`{function}` of wasi:{interface}), which no component may"
            );
            instance.func_new(name, move |_, _, _, _| bail!("{message}"))
        }
    }
}
