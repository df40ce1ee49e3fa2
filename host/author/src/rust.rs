//! Builds a Rust project with cargo, and makes components of core modules.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use millrace_model::Diagnostic;
use millrace_sandbox::Attachment;
use serde_json::Value;
use wit_component::ComponentEncoder;

use crate::call_sites;
use crate::tools::{Tools, run};

const TARGET: &str = "wasm32-unknown-unknown";
const INSTALL: &str =
    "install Rust from https://rustup.rs, then run `rustup target add wasm32-unknown-unknown`";

pub(crate) fn build(folder: &Path, tools: &Tools) -> Result<Vec<u8>> {
    let mut rustc = tools.command("rustc", INSTALL, folder)?;
    let library = run(rustc.args(["--print", "target-libdir", "--target", TARGET]))?;
    let missing = Diagnostic::new(format!("Rust's {TARGET} target is missing")).help(format!(
        "run `rustup target add {TARGET}`, or install conda-forge's rust-std-{TARGET}"
    ));
    ensure!(Path::new(library.trim()).is_dir(), missing);
    let mut cargo = tools.command("cargo", INSTALL, folder)?;
    // A panic's stack is made of these lines, which `component_of` takes out again.
    cargo.env("CARGO_PROFILE_RELEASE_DEBUG", "line-tables-only");
    cargo.env("CARGO_PROFILE_RELEASE_STRIP", "none");
    cargo.args(["build", "--release", "--lib", "--target", TARGET]);
    let messages = run(cargo.arg("--message-format=json-render-diagnostics"))?;
    let module = messages.lines().rev().find_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        let mut names = message["filenames"].as_array()?.iter().filter_map(Value::as_str);
        names.find(|name| name.ends_with(".wasm")).map(PathBuf::from)
    });
    let none = || {
        Diagnostic::new("cargo has made no .wasm file")
            .help("Cargo.toml needs `crate-type = [\"cdylib\"]` under `[lib]`")
    };
    component_of(&module.ok_or_else(none)?, folder)
}

/// Makes a component of a core module that was built against the WIT.
pub fn wrap(module: &Path, component: &Path) -> Result<()> {
    fs::write(component, component_of(module, Path::new("."))?)
        .with_context(|| format!("cannot write {}", component.display()))
}

/// Its stacks show the files in `sources`.
fn component_of(module: &Path, sources: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(module).with_context(|| format!("cannot read {}", module.display()))?;
    let encode = || -> Result<Vec<u8>> {
        let (stripped, sites) = call_sites::extract(&bytes, &fs::canonicalize(sources)?)?;
        let mut component =
            ComponentEncoder::default().validate(true).module(&stripped)?.encode()?;
        if !sites.is_empty() {
            Attachment::CallSites.append(&mut component, &serde_json::to_vec(&sites)?);
        }
        Ok(component)
    };
    encode().with_context(|| format!("cannot make a component of {}", module.display()))
}
