//! Bundles JavaScript and TypeScript with esbuild, and makes components with ComponentizeJS.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use millrace_model::Diagnostic;
use millrace_sandbox::World;

use crate::Language;
use crate::embedded_files::{self, SDK_FOLDER, write};
use crate::tools::{Tools, output_of, run};

const INSTALL: &str = "install Node 20 or newer, then run `npm install` in a project, or else \
    `npm install --global esbuild@0.28.2 @bytecodealliance/componentize-js@0.23.0`";
const SOURCE_MAP: &str = "//# sourceMappingURL=data:application/json;base64,";

/// The project's `guest.ts` or `guest.js` runs now, and so costs an instance no time.
pub(crate) fn build(folder: &Path, world: World, tools: &Tools) -> Result<Vec<u8>> {
    let entry = format!(
        "import guest from '../guest';\nimport {{ declare }} from './exports';\ndeclare({:?}, guest);\n",
        world.name()
    );
    componentize(folder, Some(world), &entry, tools)
}

pub(crate) fn build_interpreter(tools: &Tools) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    embedded_files::write_sdk(scratch.path(), Language::Js)?;
    componentize(scratch.path(), None, "export { load } from './exports';\n", tools)
}

/// A script with all that it imports but the SDK, which the interpreter has.
pub(crate) fn bundle_script(folder: &Path, file: &OsStr, tools: &Tools) -> Result<String> {
    bundle(folder, &Path::new(".").join(file), &["--format=cjs", "--external:millrace"], tools)
}

/// A script by itself. Given on standard input, esbuild follows no import and reads no `tsconfig.json`.
pub(crate) fn translate_script(path: &Path, tools: &Tools) -> Result<String> {
    let (mut esbuild, name) = (
        tools.command("esbuild", INSTALL, Path::new("."))?,
        path.file_name().unwrap_or_default().display(),
    );
    let is_typed =
        path.extension().is_some_and(|end| end.to_string_lossy().to_lowercase().ends_with("ts"));
    esbuild.args([
        if is_typed { "--loader=ts" } else { "--loader=js" },
        "--format=cjs",
        &format!("--sourcefile={name}"),
    ]);
    with_source_map(esbuild.stdin(fs::File::open(path)?))
}

fn componentize(
    folder: &Path,
    world: Option<World>,
    entry: &str,
    tools: &Tools,
) -> Result<Vec<u8>> {
    let sdk = folder.join(SDK_FOLDER);
    let mut node = tools.command("node", INSTALL, &sdk)?;
    // Its command cannot be given the WIT as text, so `build.js` calls the library beside that.
    let library = fs::canonicalize(tools.find("componentize-js", INSTALL)?)?;
    let mut entry = format!(
        "import * as host from 'millrace:guest/host@0.1.0';\nimport {{ exported }} from './exports';\n{entry}"
    );
    for world in embedded_files::worlds(world) {
        let interface = embedded_files::exported(world).0;
        entry += &format!("export const {interface} = exported({:?}, host);\n", world.name());
    }
    write(&sdk, "entry.js", &entry)?;
    let alias = format!("--alias:millrace=./{SDK_FOLDER}/index.ts");
    let options = ["--format=esm", "--external:millrace:*", &alias];
    let source = bundle(folder, &Path::new(SDK_FOLDER).join("entry.js"), &options, tools)?;
    // The SDK takes the frames in `bundle.js` for the author's.
    let (file, world) =
        world.map_or(("interpreter.js", "interpreter"), |world| ("bundle.js", world.name()));
    write(&sdk, file, &source)?;
    let output = tempfile::NamedTempFile::new()?;
    node.arg("build.js").arg(library.with_file_name("componentize.js")).args([file, world]);
    run(node.arg(output.path()).stdout(io::stderr()))?;
    Ok(fs::read(output.path())?)
}

fn bundle(folder: &Path, entry: &Path, options: &[&str], tools: &Tools) -> Result<String> {
    let mut esbuild = tools.command("esbuild", INSTALL, folder)?;
    esbuild.arg(entry).args(options);
    with_source_map(esbuild.args(["--bundle", "--platform=neutral", "--main-fields=module,main"]))
}

/// esbuild's output. Its first line hands the source map to the SDK, for stacks.
fn with_source_map(esbuild: &mut Command) -> Result<String> {
    esbuild.args(["--sourcemap=inline", "--sources-content=false", "--log-level=error"]);
    let output = output_of(esbuild.arg("--color=false").stderr(Stdio::piped()))?;
    if !output.status.success() {
        bail!(first_error(&String::from_utf8_lossy(&output.stderr)));
    }
    let text = String::from_utf8(output.stdout)?;
    let (code, map) = text.rsplit_once(SOURCE_MAP).context("esbuild has made no source map")?;
    Ok(format!("globalThis.millraceSourceMap = {:?};\n{code}", map.trim_end()))
}

/// esbuild gives an error's message on one line, and its place on the next that is not empty.
fn first_error(log: &str) -> Diagnostic {
    let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let message = lines.find_map(|line| line.split_once("[ERROR] ")).map_or(log, |(_, text)| text);
    let place = lines.next().and_then(|line| line.strip_suffix(':'));
    Diagnostic::new(format!("esbuild has failed: {message:.1000}"))
        .with_stack(place.into_iter().map(String::from).collect())
}
