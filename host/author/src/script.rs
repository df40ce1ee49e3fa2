//! Makes a component of a script without a build: its language's interpreter, which is built once,
//! with the script's files attached.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use millrace_sandbox::{Attachment, Cache};
use xxhash_rust::xxh3::Xxh3;

use crate::archive::Archive;
use crate::python_imports::{self, OWN_FILES, PACKAGES};
use crate::{Language, Tools, embedded_files, javascript, python};

/// The file name by which the Python SDK knows to look for `eval`.
pub(crate) const FLINK_FUNCTION: &str = "python-code";

pub enum Script<'a> {
    Python(&'a Path),
    Js(&'a Path),
    /// Flink CDC's `python-code` and `python-files`, of a pipeline in `folder`.
    FlinkFunction {
        code: &'a str,
        libraries: &'a [PathBuf],
        folder: &'a Path,
    },
}

impl<'a> Script<'a> {
    /// `None` if the file's name is not that of a script.
    pub fn at(path: &'a Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "py" => Some(Script::Python(path)),
            "js" | "mjs" | "ts" | "mts" => Some(Script::Js(path)),
            _ => None,
        }
    }

    /// Where it finds what it imports.
    pub fn folder(&self) -> &'a Path {
        let folder = match *self {
            Script::Python(path) | Script::Js(path) => path.parent(),
            Script::FlinkFunction { folder, .. } => Some(folder),
        };
        folder.filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// The component's bytes. The interpreter is kept in the folder `cache`.
    pub fn link(&self, tools: &Tools, cache: Option<PathBuf>) -> Result<Vec<u8>> {
        let (archive, file_name) = self.archive(tools)?;
        let mut component = self.interpreter(tools, cache)?;
        Attachment::Script.append(&mut component, &archive.script(&file_name)?);
        Ok(component)
    }

    /// The component that runs scripts of its language. It does not read the script.
    pub fn interpreter(&self, tools: &Tools, cache: Option<PathBuf>) -> Result<Vec<u8>> {
        let language = if let Script::Js(_) = self { Language::Js } else { Language::Python };
        interpreter(language, tools, cache.map(|folder| Cache { folder }))
    }

    /// Attaches the script to its `interpreter`, and reads no other file. So an upload cannot import
    /// one of the server's.
    pub fn link_alone(&self, tools: &Tools, interpreter: &mut Vec<u8>) -> Result<()> {
        let (name, text) = match *self {
            Script::Js(path) => {
                ("bundle.js".into(), javascript::translate_script(path, tools)?.into_bytes())
            }
            Script::Python(path) => {
                (path.file_name().unwrap_or_default().display().to_string(), std::fs::read(path)?)
            }
            Script::FlinkFunction { code, .. } => (FLINK_FUNCTION.into(), code.into()),
        };
        let mut archive = Archive::default();
        archive.add(format!("{OWN_FILES}/{name}"), &text[..])?;
        Attachment::Script.append(interpreter, &archive.script(&name)?);
        Ok(())
    }

    /// Its files, and the name of the one to run.
    fn archive(&self, tools: &Tools) -> Result<(Archive, String)> {
        let (mut archive, folder) = (Archive::default(), self.folder());
        let site = python_imports::environment(folder)
            .and_then(|environment| python_imports::site_packages(&environment));
        let open = |path: &Path| {
            File::open(path).with_context(|| format!("cannot read the script {}", path.display()))
        };
        let file_name = match *self {
            Script::Js(path) => {
                open(path)?;
                let file = path.file_name().unwrap_or_default();
                let bundle = javascript::bundle_script(folder, file, tools)?;
                archive.add(format!("{OWN_FILES}/bundle.js"), bundle.as_bytes())?;
                "bundle.js".into()
            }
            Script::Python(path) => {
                let name = path.file_name().unwrap_or_default().display().to_string();
                archive.add(format!("{OWN_FILES}/{name}"), open(path)?)?;
                python_imports::add_imported(&mut archive, Some(folder), site.as_deref())?;
                name
            }
            Script::FlinkFunction { code, libraries, .. } => {
                archive.add(format!("{OWN_FILES}/{FLINK_FUNCTION}"), code.as_bytes())?;
                for library in libraries {
                    let added = match library.is_dir() {
                        true => archive.add_tree(PACKAGES, library, python_imports::is_portable),
                        false => archive.add_zip(PACKAGES, library),
                    };
                    added.with_context(|| {
                        format!("cannot read {} as a folder or a zip file", library.display())
                    })?;
                }
                python_imports::add_imported(&mut archive, None, site.as_deref())?;
                FLINK_FUNCTION.into()
            }
        };
        Ok((archive, file_name))
    }
}

fn interpreter(language: Language, tools: &Tools, cache: Option<Cache>) -> Result<Vec<u8>> {
    let (title, build): (_, fn(&Tools) -> _) = match language {
        Language::Js => ("JavaScript", javascript::build_interpreter),
        _ => ("Python", python::build_interpreter),
    };
    let mut version = Xxh3::new();
    version.update(env!("CARGO_PKG_VERSION").as_bytes());
    embedded_files::sdk(language).iter().for_each(|(_, text)| version.update(text.as_bytes()));
    let name = format!("{}-{:032x}", title.to_lowercase(), version.digest128());
    let _turn = cache.as_ref().map(|cache| cache.lock(&name));
    if let Some(component) = cache.as_ref().and_then(|cache| cache.get(&name)) {
        return Ok(component);
    }
    tracing::info!("preparing the {title} interpreter, which is done once and takes a while");
    let component = build(tools)?;
    cache.inspect(|cache| cache.put(&name, &component));
    Ok(component)
}
