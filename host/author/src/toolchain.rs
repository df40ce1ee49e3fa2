//! Builds a project with its language's tools.

use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use millrace_model::Diagnostic;
use millrace_sandbox::World;
use serde_json::Value;
use wit_component::ComponentEncoder;

use crate::{Language, Project};

const TARGET: &str = "wasm32-unknown-unknown";
const INSTALL_RUST: &str =
    "install Rust from https://rustup.rs, then run `rustup target add wasm32-unknown-unknown`";
const INSTALL_PYTHON: &str =
    "run `python3 -m venv .venv && .venv/bin/pip install componentize-py==0.25.1` in the project";
const INSTALL_JS: &str = "install Node 20 or newer, then run `npm install` in the project";

impl Project {
    /// The tools' own messages go to standard error.
    pub fn build(&self) -> Result<()> {
        self.renew_sdk()?;
        let output = path::absolute(self.component())?;
        match self.lang {
            Language::Rust => self.build_rust(&output),
            Language::Python => self.build_python(&output),
            Language::Js => self.build_js(&output),
        }
    }

    fn build_rust(&self, output: &Path) -> Result<()> {
        let library = run(self.tool("rustc", INSTALL_RUST)?.args([
            "--print",
            "target-libdir",
            "--target",
            TARGET,
        ]))?;
        let missing = Diagnostic::new(format!("Rust's {TARGET} target is missing")).help(format!(
            "run `rustup target add {TARGET}`, or install conda-forge's rust-std-{TARGET}"
        ));
        ensure!(Path::new(library.trim()).is_dir(), missing);
        let messages = run(self.tool("cargo", INSTALL_RUST)?.args([
            "build",
            "--release",
            "--lib",
            "--target",
            TARGET,
            "--message-format=json-render-diagnostics",
        ]))?;
        let module = messages.lines().rev().find_map(|line| {
            let message: Value = serde_json::from_str(line).ok()?;
            message["filenames"]
                .as_array()?
                .iter()
                .filter_map(Value::as_str)
                .find(|name| name.ends_with(".wasm"))
                .map(PathBuf::from)
        });
        let none = || {
            Diagnostic::new("cargo has made no .wasm file")
                .help("Cargo.toml needs `crate-type = [\"cdylib\"]` under `[lib]`")
        };
        wrap(&module.ok_or_else(none)?, output)
    }

    fn build_python(&self, output: &Path) -> Result<()> {
        let mut tool = self.tool("componentize-py", INSTALL_PYTHON)?;
        let (interface, resource) = self.exported();
        let entry = format!(
            "import guest\nfrom millrace._exports import export\n\n{}, {resource} = export({:?}, guest)\n",
            interface[..1].to_uppercase() + &interface[1..],
            self.kind.name()
        );
        self.write("millrace-sdk/millrace_entry.py", &entry)?;
        // It looks for a resource's class in a module named after the interface.
        self.write(
            &format!("millrace-sdk/{interface}.py"),
            &format!("from millrace_entry import {resource}\n"),
        )?;
        let environment = path::absolute(self.folder.join(".venv"))?;
        tool.envs(environment.is_dir().then_some(("VIRTUAL_ENV", environment)));
        tool.args([
            "--quiet",
            "-d",
            "millrace-sdk/wit",
            "-w",
            self.kind.name(),
            "componentize",
            "-p",
            ".",
            "-p",
            "millrace-sdk",
            "millrace_entry",
            "-o",
        ]);
        run(tool.arg(output).stdout(io::stderr())).map(drop)
    }

    fn build_js(&self, output: &Path) -> Result<()> {
        let (mut node, folder) = (self.tool("node", INSTALL_JS)?, path::absolute(&self.folder)?);
        for package in ["@bytecodealliance/componentize-js", "esbuild"] {
            let is_there =
                folder.ancestors().any(|parent| parent.join("node_modules").join(package).is_dir());
            ensure!(is_there, missing(package, INSTALL_JS));
        }
        let entry = format!(
            "import * as host from 'millrace:guest/host@0.1.0';\nimport guest from '../guest';\nimport {{ exported }} from './exports';\n\
             export const {} = exported({:?}, guest, host);\n",
            self.exported().0,
            self.kind.name()
        );
        self.write("millrace-sdk/entry.js", &entry)?;
        run(node.args(["millrace-sdk/build.js", self.kind.name()]).arg(output).stdout(io::stderr()))
            .map(drop)
    }

    /// The names of its interface and of that one's resource.
    fn exported(&self) -> (&'static str, &'static str) {
        match self.kind {
            World::Transform => ("transformer", "TableTransform"),
            World::Router => ("routing", "TableRouter"),
            World::Function => ("scalar", "Call"),
        }
    }

    /// The project's own copy of a program, or else the one on the PATH.
    fn tool(&self, name: &str, advice: &str) -> Result<Command> {
        let folder = path::absolute(&self.folder)?;
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = [folder.join(".venv/bin")].into_iter().chain(env::split_paths(&path));
        let program = folders.map(|folder| folder.join(name)).find(|program| program.is_file());
        let program = program.ok_or_else(|| missing(name, advice))?;
        let mut command = Command::new(path::absolute(program)?);
        command.current_dir(folder).stderr(Stdio::inherit());
        Ok(command)
    }
}

fn missing(name: &str, advice: &str) -> Diagnostic {
    Diagnostic::new(format!("building needs `{name}`, which is not installed")).help(advice)
}

/// Gives its standard output.
fn run(command: &mut Command) -> Result<String> {
    let name = Path::new(command.get_program())
        .file_name()
        .map(OsStr::display)
        .map(|name| name.to_string())
        .unwrap_or_default();
    let output = command.output().with_context(|| format!("cannot start {name}"))?;
    ensure!(
        output.status.success(),
        Diagnostic::new(format!("{name} has failed")).help("its messages are above")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Makes a component of a core module that was built against the WIT.
pub fn wrap(module: &Path, component: &Path) -> Result<()> {
    let bytes = fs::read(module).with_context(|| format!("cannot read {}", module.display()))?;
    let encoded = ComponentEncoder::default()
        .validate(true)
        .module(&bytes)
        .and_then(|encoder| encoder.encode());
    let encoded =
        encoded.with_context(|| format!("cannot make a component of {}", module.display()))?;
    fs::write(component, encoded).with_context(|| format!("cannot write {}", component.display()))
}
