//! Builds Python components, and the interpreter for scripts, with componentize-py.

use std::fs;
use std::io;
use std::path::Path;

use anyhow::Result;
use millrace_sandbox::{Attachment, World};

use crate::Language;
use crate::archive::Archive;
use crate::embedded_files::{self, SDK_FOLDER, write};
use crate::python_imports::{self, OWN_FILES};
use crate::tools::{Tools, run};

pub(crate) const INSTALL: &str = "run `pip install componentize-py==0.25.1`";
const INSTALL_IN_PROJECT: &str =
    "run `python3 -m venv .venv && .venv/bin/pip install componentize-py==0.25.1` in the project";

/// The project's `guest.py` is imported now, and so costs an instance no time.
pub(crate) fn build(folder: &Path, world: World, tools: &Tools) -> Result<Vec<u8>> {
    let environment = python_imports::environment(folder);
    let site = environment.as_deref().and_then(python_imports::site_packages);
    let mut archive = Archive::default();
    archive.add_tree(&format!("{OWN_FILES}/guest.py"), &folder.join("guest.py"), |_| true)?;
    python_imports::add_imported(&mut archive, Some(folder), site.as_deref())?;
    componentize((tools, INSTALL_IN_PROJECT), Some(world), [Some(folder), site.as_deref()], archive)
}

pub(crate) fn build_interpreter(tools: &Tools) -> Result<Vec<u8>> {
    componentize((tools, INSTALL), None, [None, None], Archive::default())
}

/// `archive` has the files of `own_folder` and `site` that may be imported later.
fn componentize(
    (tools, advice): (&Tools, &str),
    world: Option<World>,
    [own_folder, site]: [Option<&Path>; 2],
    mut archive: Archive,
) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let (sdk, output) = (scratch.path().join(SDK_FOLDER), scratch.path().join("component.wasm"));
    let mut tool = tools.command("componentize-py", advice, scratch.path())?;
    embedded_files::write_sdk(scratch.path(), Language::Python)?;
    let name = world.map_or("interpreter", World::name);
    let mut entry = String::from(
        "from millrace._entry import Loader as WitWorld, prepare\n\
         from millrace._exports import Interface, Resource\n",
    );
    for world in embedded_files::worlds(world) {
        let ((interface, resource), world) = (embedded_files::exported(world), world.name());
        let class = interface[..1].to_uppercase() + &interface[1..];
        entry += &format!("class {class}(Interface): world = {world:?}\n");
        entry += &format!("class {resource}(Resource): world = {world:?}\n");
        // It looks for a resource's class in a module named after the interface.
        write(
            &sdk,
            &format!("{interface}.py"),
            &format!("from millrace_entry import {resource}\n"),
        )?;
    }
    write(&sdk, "millrace_entry.py", &format!("{entry}prepare({name:?})\n"))?;
    tool.env_remove("VIRTUAL_ENV").arg("--quiet").arg("-d").arg(sdk.join("wit"));
    tool.args(["-w", name, "componentize"]);
    for (number, folder) in [own_folder, Some(&sdk), site].into_iter().enumerate() {
        let empty = scratch.path().join(number.to_string());
        fs::create_dir(&empty)?;
        tool.arg("-p").arg(std::path::absolute(folder.unwrap_or(&empty))?);
    }
    run(tool.args(["millrace_entry", "-o"]).arg(&output).stdout(io::stderr()))?;
    // `prepare` has left the standard library there.
    archive.add_tree("python", &sdk.join("python"), |_| true)?;
    let mut component = fs::read(output)?;
    Attachment::Files.append(&mut component, &archive.compressed()?);
    Ok(component)
}
