//! Wraps a core module, built with the guest SDK for `wasm32-unknown-unknown`, as a component.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use wit_component::ComponentEncoder;

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [input, output] = arguments.as_slice() else {
        bail!("usage: millrace-componentize MODULE.wasm COMPONENT.wasm");
    };
    let module = fs::read(input).with_context(|| format!("cannot read {}", input.display()))?;
    let component = ComponentEncoder::default()
        .validate(true)
        .module(&module)
        .and_then(|encoder| encoder.encode())
        .with_context(|| format!("cannot make a component of {}", input.display()))?;
    fs::write(output, component).with_context(|| format!("cannot write {}", output.display()))
}
