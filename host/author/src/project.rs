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

use crate::embedded_files::{self, write};
use crate::text::decode;
use crate::{Tools, javascript, python, rust};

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
    lang: Language,
    kind: World,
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
        write(folder, FILE, &(serde_json::to_string_pretty(&project)? + "\n"))?;
        for (path, text) in embedded_files::template(lang, kind) {
            write(folder, path, &text.replace("NAME", &project.name))?;
        }
        embedded_files::write_sdk(folder, lang)?;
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

    /// Its source file, if that can run without a build.
    pub fn script(&self) -> Option<PathBuf> {
        let names: &[&str] = match self.lang {
            Language::Rust => &[],
            Language::Python => &["guest.py"],
            Language::Js => &["guest.ts", "guest.js"],
        };
        names.iter().map(|name| self.folder.join(name)).find(|path| path.exists())
    }

    /// The tools' own messages go to standard error.
    pub fn build(&self) -> Result<()> {
        embedded_files::write_sdk(&self.folder, self.lang)?;
        let (folder, tools, output) =
            (&self.folder, &Tools::of_project(&self.folder)?, self.component());
        let component = match self.lang {
            Language::Rust => rust::build(folder, tools),
            Language::Python => python::build(folder, self.kind, tools),
            Language::Js => javascript::build(folder, self.kind, tools),
        }?;
        fs::write(&output, component).with_context(|| format!("cannot write {}", output.display()))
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
