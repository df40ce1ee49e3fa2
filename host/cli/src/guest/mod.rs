//! `millrace guest`: the component author's commands.

mod test;
mod watch;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::{Subcommand, ValueEnum};
use millrace_author::{Language, Project, Script, Tools};
use millrace_model::{Diagnostic, Limits};
use millrace_sandbox::{Component, Sandbox, Settings, World};
use serde::Serialize;

use crate::commands::{Invocation, cache_folder};
use crate::logger::printable;
use crate::report;

#[derive(Clone, Subcommand)]
pub(crate) enum GuestCommand {
    /// Start a project that builds and passes its test as it is
    New {
        /// The folder to make, whose name is the component's
        name: PathBuf,
        #[arg(long, default_value = "rust")]
        lang: Lang,
        #[arg(long, default_value = "transform")]
        kind: Kind,
    },
    /// Make the component
    Build {
        /// A project's folder, or a core module that was built against the WIT
        #[arg(default_value = ".")]
        path: PathBuf,
        /// Where a core module's component goes
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Show a component's world, version, imports, hash, size and config schema
    Inspect {
        /// A component, a script, or a project's folder
        #[arg(default_value = ".")]
        path: PathBuf,
    },
    /// Run a component on sample rows, and check that it is a function of the row
    Test(Box<test::Options>),
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Lang {
    Rust,
    Python,
    /// JavaScript or TypeScript
    #[value(alias = "ts")]
    Js,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Kind {
    Transform,
    Router,
    Function,
}

#[derive(Serialize)]
struct Created {
    folder: PathBuf,
}

#[derive(Serialize)]
struct Built {
    component: PathBuf,
}

#[derive(Serialize)]
pub(crate) struct Inspection {
    world: World,
    version: String,
    imports: Vec<String>,
    sha256: String,
    size: u64,
    config_schema: serde_json::Value,
}

pub(crate) async fn execute(
    command: &GuestCommand,
    invocation: &mut Invocation<'_>,
) -> Result<ExitCode> {
    let json = invocation.arguments.json;
    match command {
        GuestCommand::New { name, lang, kind } => {
            let language = match lang {
                Lang::Rust => Language::Rust,
                Lang::Python => Language::Python,
                Lang::Js => Language::Js,
            };
            let world = match kind {
                Kind::Transform => World::Transform,
                Kind::Router => World::Router,
                Kind::Function => World::Function,
            };
            report::print(&Created { folder: Project::create(name, language, world)?.folder }, json)
        }
        GuestCommand::Build { path, output } => {
            report::print(&Built { component: build(path, output.as_deref())? }, json)
        }
        GuestCommand::Inspect { path } => {
            let path = if path.is_dir() { &Project::open(path)?.component() } else { path };
            report::print(
                &inspect(&path.file_name().unwrap_or_default().to_string_lossy(), path)?,
                json,
            )
        }
        GuestCommand::Test(options) => return test::execute(options, invocation).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

fn build(path: &Path, output: Option<&Path>) -> Result<PathBuf> {
    match (path.is_file(), output) {
        (true, Some(output)) => millrace_author::wrap(path, output).map(|()| output.into()),
        (true, None) => {
            Err(Diagnostic::new("a core module needs `--output FILE` for its component").into())
        }
        (false, Some(_)) => Err(Diagnostic::new(
            "`--output` is for a core module; a project's component goes into its folder",
        )
        .into()),
        (false, None) => {
            let project = Project::open(path)?;
            project.build().map(|()| project.component())
        }
    }
}

pub(crate) fn inspect(name: &str, path: &Path) -> Result<Inspection> {
    let (component, settings) = load(name, path, "{}".into(), Vec::new(), &[], Limits::default())?;
    let (world, version) = component.world(&settings)?;
    let config_schema = component.config_schema(settings)?;
    Ok(Inspection {
        world,
        version,
        imports: component.imports(),
        sha256: component.sha256().into(),
        size: component.size(),
        config_schema,
    })
}

fn load(
    name: &str,
    path: &Path,
    config: String,
    secrets: Vec<(String, String)>,
    files: &[(String, PathBuf)],
    limits: Limits,
) -> Result<(Component, Arc<Settings>)> {
    if !path.exists() {
        return Err(Diagnostic::new(format!("there is no {}", path.display()))
            .help("`millrace guest build` makes a project's component")
            .into());
    }
    let mut sandbox = Sandbox::new(cache_folder())?;
    let component = match Script::at(path) {
        Some(script) => {
            let file = script.link(&Tools::of_project(script.folder())?, cache_folder())?;
            sandbox.load_bytes(name, &file, &limits)?
        }
        None => sandbox.load(name, path, &limits)?,
    };
    sandbox.save_cache();
    Ok((component, Settings::new(name, config, secrets, files, limits)?))
}

impl Display for Created {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Made {}. In that folder, `millrace guest test --watch` tries each edit, and `millrace guest build` makes the component.",
            self.folder.display()
        )
    }
}

impl Display for Built {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Built {}", self.component.display())
    }
}

impl Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inspection { world, version, imports, sha256, size, config_schema } = self;
        writeln!(
            f,
            "world    {}\nversion  {}\nsha256   {sha256}\nsize     {size} bytes",
            world.name(),
            printable(version)
        )?;
        writeln!(
            f,
            "imports  {}",
            Vec::from_iter(imports.iter().map(|import| printable(import))).join("\n         ")
        )?;
        let schema = Vec::from_iter(format!("{config_schema:#}").lines().map(printable));
        writeln!(f, "config   {}", schema.join("\n         "))
    }
}
