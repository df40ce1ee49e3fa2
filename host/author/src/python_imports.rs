//! Finds the modules and packages that Python source imports, and takes each in whole.

use std::collections::BTreeSet;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::archive::Archive;

/// The folders in the guest. componentize-py numbers those on its path.
pub(crate) const OWN_FILES: &str = "0";
pub(crate) const PACKAGES: &str = "2";

/// The nearest `.venv`, or else the environment that is active.
pub(crate) fn environment(folder: &Path) -> Option<PathBuf> {
    let folder = path::absolute(folder).ok()?;
    let own = folder.ancestors().map(|parent| parent.join(".venv")).find(|path| path.is_dir());
    own.or_else(|| path::absolute(env::var_os("VIRTUAL_ENV")?).ok())
}

pub(crate) fn site_packages(environment: &Path) -> Option<PathBuf> {
    let versions = fs::read_dir(environment.join("lib")).ok()?.flatten();
    versions.map(|version| version.path().join("site-packages")).filter(|path| path.is_dir()).max()
}

/// Adds what the archive's Python files import, and so on: from `own_folder`, or else from `site`.
pub(crate) fn add_imported(
    archive: &mut Archive,
    own_folder: Option<&Path>,
    site: Option<&Path>,
) -> Result<()> {
    let mut unread = Vec::from_iter(archive.files.keys().cloned());
    let mut seen = BTreeSet::from(["millrace".to_owned()]);
    while let Some(file) = unread.pop() {
        // Flink CDC's `python-code` has no extension.
        if !file.ends_with(".py")
            && file != format!("{OWN_FILES}/{}", crate::script::FLINK_FUNCTION)
        {
            continue;
        }
        let source = String::from_utf8_lossy(&archive.files[&file]);
        let mut names = Vec::from_iter(imported_names(&source).map(String::from));
        // The guest has no zones of a system, so the standard library turns to this package.
        if names.iter().any(|name| name == "zoneinfo") {
            names.push("tzdata".into());
        }
        for name in names.into_iter().filter(|name| seen.insert(name.clone())) {
            if let Some(folder) = own_folder {
                unread.extend(add_module(archive, OWN_FILES, folder, &name)?);
            }
            if let Some(site) = site {
                let added = add_module(archive, PACKAGES, site, &name)?;
                if !added.is_empty() {
                    add_metadata(archive, site, &name)?;
                }
                unread.extend(added);
            }
        }
    }
    Ok(())
}

/// The first part of each absolute name that an `import` or `import_module` spells out.
fn imported_names(source: &str) -> impl Iterator<Item = &str> {
    fn first_word(text: &str) -> &str {
        let text = text.trim_start_matches([' ', '\t', '"', '\'']);
        text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
    }
    let lines =
        source.trim_start_matches('\u{feff}').lines().filter(|line| line.contains("import"));
    let statements = lines.flat_map(|line| line.split([';', ':', '\r'])).map(str::trim_start);
    let names = statements.flat_map(|statement| match statement.split_once(char::is_whitespace) {
        Some(("import", names)) => names.split(',').collect(),
        Some(("from", name)) => vec![name],
        _ => statement.split("import_module(").skip(1).collect(),
    });
    names.map(first_word).filter(|name| !name.is_empty())
}

/// Gives the names of the files that it has added.
fn add_module(archive: &mut Archive, top: &str, folder: &Path, name: &str) -> Result<Vec<String>> {
    let (package, module) = (folder.join(name), folder.join(format!("{name}.py")));
    let is_package = package.join("__init__.py").is_file();
    if module.is_file() && !is_package {
        return archive.add_tree(&format!("{top}/{name}.py"), &module, |_| true);
    }
    if !package.is_dir() {
        return Ok(Vec::new());
    }
    // An author's folder may just happen to have the name, and hold anything.
    let has_data = is_package || top == PACKAGES;
    archive.add_tree(&format!("{top}/{name}"), &package, |path| {
        has_data && is_portable(path) || path.extension().is_some_and(|extension| extension == "py")
    })
}

/// Machine code cannot run in a guest.
pub(crate) fn is_portable(path: &Path) -> bool {
    path.extension()
        .is_none_or(|extension| !["so", "dylib", "pyd"].iter().any(|native| extension == *native))
}

/// Many packages ask `importlib.metadata` for their own version.
fn add_metadata(archive: &mut Archive, site: &Path, module: &str) -> Result<()> {
    for entry in fs::read_dir(site).with_context(|| format!("cannot read {}", site.display()))? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let installed = fs::read_to_string(path.join("RECORD")).unwrap_or_default();
        let is_of_module =
            |line: &str| line.strip_prefix(module).is_some_and(|rest| rest.starts_with(['/', '.']));
        if installed.lines().any(is_of_module) {
            let name = format!("{PACKAGES}/{}", name.display());
            archive.add_tree(&name, &path, |file| file.ends_with("METADATA"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_each_way_to_spell_an_import() {
        let source = "\u{feff}import a.b as x, c\r\nfrom d.e import f\nfrom . import g\n\
                      try: import h; import i\nj = importlib.import_module('k.l')\n# import m\nimportant = 1";
        assert_eq!(Vec::from_iter(super::imported_names(source)), ["a", "c", "d", "h", "i", "k"]);
    }
}
