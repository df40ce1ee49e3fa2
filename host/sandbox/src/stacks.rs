//! The source lines of a trap in compiled code.
//!
//! The build reads the debugging information and leaves a plain table, since a parser of DWARF
//! can be made to take any time, memory and stack.

use serde::{Deserialize, Serialize};
use wasmtime::WasmBacktrace;

/// An instruction that calls or traps, and the author's frames that are inlined there.
#[derive(Serialize, Deserialize)]
pub struct CallSite {
    pub function: u32,
    /// From the start of the function's body.
    pub offset: usize,
    /// Innermost first.
    pub frames: Vec<String>,
}

/// `sites` are in the order of their code.
pub(crate) fn frames<'a>(
    sites: &'a [CallSite],
    backtrace: &WasmBacktrace,
) -> impl Iterator<Item = &'a str> {
    let found = backtrace.frames().iter().filter_map(|frame| {
        let place = (frame.func_index(), frame.func_offset()?);
        sites.binary_search_by_key(&place, |site| (site.function, site.offset)).ok()
    });
    found.flat_map(|index| &sites[index].frames).map(String::as_str)
}
