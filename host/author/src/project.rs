//! A folder with a component's source, described by its `guest.json`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs::UTF_8;
use millrace_model::Diagnostic;
use millrace_sandbox::World;
use serde::{Deserialize, Serialize};

use crate::embedded_files;
use crate::text::decode;

const FILE: &str = "guest.json";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Rust,
    Python,
    Js,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Project {
    #[serde(skip)]
    pub folder: PathBuf,
    name: String,
    pub(crate) lang: Language,
    pub(crate) kind: World,
    /// This and the rest are the defaults of `guest test`.
    pub config: Option<serde_json::Value>,
    pub sample: Option<PathBuf>,
    pub expected: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    #[serde(default)]
    pub types: BTreeMap<String, String>,
    #[serde(default)]
    pub files: BTreeMap<String, PathBuf>,
}

impl Project {
    /// The last part of `folder` is its name.
    pub fn create(folder: &Path, lang: Language, kind: World) -> Result<Project> {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        check_name(&name)?;
        if folder.exists()
            && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
        {
            return Err(Diagnostic::new(format!("{} exists already", folder.display()))
                .help("choose another name")
                .into());
        }
        let (config, sample, expected) =
            (Some(serde_json::json!({})), Some("sample.csv".into()), Some("expected.csv".into()));
        let project = Project {
            folder: folder.into(),
            name,
            lang,
            kind,
            config,
            sample,
            expected,
            encoding: None,
            types: BTreeMap::new(),
            files: BTreeMap::new(),
        };
        project.write(FILE, &(serde_json::to_string_pretty(&project)? + "\n"))?;
        for (path, text) in embedded_files::template(lang, kind) {
            project.write(path, &text.replace("NAME", &project.name))?;
        }
        project.renew_sdk()?;
        Ok(project)
    }

    pub fn open(folder: &Path) -> Result<Project, Diagnostic> {
        let path = folder.join(FILE);
        let bytes = fs::read(&path).map_err(|error| {
            Diagnostic::new(format!("cannot read {}: {error}", path.display()))
                .help("name a .wasm file, or a folder that `millrace guest new` has made")
        })?;
        let wrong =
            |error: &dyn Display| Diagnostic::new(format!("{} is wrong: {error}", path.display()));
        let text = decode(&bytes, UTF_8).map_err(|error| wrong(&error).help("save it as UTF-8"))?;
        let project: Project = serde_json::from_str(&text).map_err(|error| wrong(&error))?;
        check_name(&project.name)?;
        Ok(Project { folder: folder.into(), ..project })
    }

    /// Where a build leaves it.
    pub fn component(&self) -> PathBuf {
        self.folder.join(format!("{}.wasm", self.name))
    }

    pub(crate) fn renew_sdk(&self) -> Result<()> {
        embedded_files::sdk(self.lang)
            .into_iter()
            .try_for_each(|(path, text)| self.write(path, text))
    }

    /// A file that is right already keeps its time, so that it is not compiled again.
    pub(crate) fn write(&self, path: &str, text: &str) -> Result<()> {
        let path = self.folder.join(path);
        if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        let written = fs::create_dir_all(path.parent().unwrap_or(&self.folder))
            .and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}

/// It names files and packages.
fn check_name(name: &str) -> Result<(), Diagnostic> {
    match name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c))
    {
        true => Ok(()),
        false => Err(Diagnostic::new(format!("`{name}` will not do as a component's name"))
            .help("begin with a small letter, and go on with small letters, digits, `-` and `_`")),
    }
}
