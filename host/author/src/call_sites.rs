//! Turns a core module's DWARF into the table from which the host makes a trap's stack.

use std::collections::HashMap;
use std::path::Path;

use addr2line::gimli::{self, Dwarf, EndianSlice, LittleEndian};
use anyhow::Result;
use millrace_sandbox::CallSite;
use wasm_encoder::{Module, RawSection};
use wasmparser::{Operator, Parser, Payload, TypeRef};

use crate::embedded_files::SDK_FOLDER;

type Lines<'a> = addr2line::Context<EndianSlice<'a, LittleEndian>>;

/// Gives the module without its DWARF, and the call sites that come from files in `sources`.
pub(crate) fn extract(module: &[u8], sources: &Path) -> Result<(Vec<u8>, Vec<CallSite>)> {
    let (mut stripped, mut dwarf, mut bodies) = (Module::new(), HashMap::new(), Vec::new());
    let (mut imported_functions, mut code_start) = (0, 0);
    for payload in Parser::new(0).parse_all(module) {
        let payload = payload?;
        match &payload {
            Payload::CustomSection(section) if section.name().starts_with(".debug_") => {
                dwarf.insert(section.name(), section.data());
                continue;
            }
            Payload::ImportSection(imports) => {
                for import in imports.clone().into_imports() {
                    imported_functions += u32::from(matches!(import?.ty, TypeRef::Func(_)));
                }
            }
            Payload::CodeSectionStart { range, .. } => code_start = range.start,
            Payload::CodeSectionEntry(body) => bodies.push(body.clone()),
            _ => {}
        }
        if let Some((id, range)) = payload.as_section() {
            stripped.section(&RawSection {
                id,
                data: &module[range.start as usize..range.end as usize],
            });
        }
    }
    if dwarf.is_empty() {
        return Ok((module.into(), Vec::new()));
    }
    let lines = Lines::from_dwarf(Dwarf::load(|section| {
        let content = dwarf.get(section.name()).copied().unwrap_or_default();
        gimli::Result::Ok(EndianSlice::new(content, LittleEndian))
    })?)?;
    let mut sites = Vec::new();
    for (function, body) in (imported_functions..).zip(bodies) {
        for operator in body.get_operators_reader()?.into_iter_with_offsets() {
            use Operator::{Call, CallIndirect, Unreachable};
            let (Call { .. } | CallIndirect { .. } | Unreachable, place) = operator? else {
                continue;
            };
            // An address in DWARF counts from the start of the code section.
            let frames = frames_at(&lines, place - code_start, sources)?;
            let offset = (place - body.range().start) as usize;
            sites.extend((!frames.is_empty()).then_some(CallSite { function, offset, frames }));
        }
    }
    Ok((stripped.finish(), sites))
}

fn frames_at(lines: &Lines, address: u64, sources: &Path) -> Result<Vec<String>> {
    let (mut found, mut frames) = (lines.find_frames(address).skip_all_loads()?, Vec::new());
    while let Some(frame) = found.next()? {
        let place = frame.location.and_then(|location| {
            Some((Path::new(location.file?).strip_prefix(sources).ok()?, location.line?))
        });
        let Some((file, line)) = place.filter(|(file, _)| !file.starts_with(SDK_FOLDER)) else {
            continue;
        };
        let name = frame.function.map(|name| name.demangle().map(|name| format!(" in {name}")));
        frames.push(format!("{}:{line}{}", file.display(), name.transpose()?.unwrap_or_default()));
    }
    Ok(frames)
}
