//! The files that are embedded in the binary.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use millrace_sandbox::World;

use crate::Language;

pub(crate) const SDK_FOLDER: &str = "millrace-sdk";

/// A path within a project, and its text.
pub(crate) type File = (&'static str, &'static str);

macro_rules! embedded {
    ($($path:expr),+) => {
        include_str!(concat!("../embedded/", $($path),+))
    };
}

macro_rules! folder {
    ($from:literal as $to:literal: $($name:literal)+) => {
        [$((concat!("millrace-sdk/", $to, $name), embedded!($from, $name))),+].as_slice()
    };
}

macro_rules! by_world {
    ($world:expr, $before:literal, $after:literal) => {
        match $world {
            World::Transform => embedded!("templates/", $before, "transform", $after),
            World::Router => embedded!("templates/", $before, "router", $after),
            World::Function => embedded!("templates/", $before, "function", $after),
        }
    };
}

/// Millrace's part of a project, which each build renews.
pub(crate) fn sdk(language: Language) -> Vec<File> {
    let files = match language {
        Language::Rust => [
            folder!("rust/" as "src/": "batch.rs" "bindings.rs" "buffers.rs" "by_row.rs" "field.rs" "function.rs" "kinds.rs" "lib.rs"),
            folder!("rust/" as "src/": "parse.rs" "plan.rs" "router.rs" "row.rs" "temporal.rs" "testing.rs" "transform.rs" "type_name.rs" "value.rs"),
            &[("millrace-sdk/Cargo.toml", embedded!("templates/rust/sdk.toml"))],
        ].concat(),
        Language::Python => folder!("python/millrace/" as "millrace/": "__init__.py" "_arrays.py" "_declare.py" "_entry.py" "_errors.py" "_exports.py" "_loops.py" "_types.py" "py.typed").into(),
        Language::Js => folder!("js/" as "": "arrays.ts" "build.js" "errors.ts" "exports.ts" "index.ts" "loops.ts" "types.ts").into(),
    };
    [&files, folder!("wit/" as "wit/": "millrace.wit")].concat()
}

/// The author's part. `NAME` in it stands for the project's name.
pub(crate) fn template(language: Language, world: World) -> Vec<File> {
    let files = match language {
        Language::Rust => vec![
            ("Cargo.toml", embedded!("templates/rust/project.toml")),
            (".cargo/config.toml", embedded!("templates/rust/config.toml")),
            ("src/lib.rs", by_world!(world, "rust/", ".rs")),
        ],
        Language::Python => vec![("guest.py", by_world!(world, "python/", "_guest.py"))],
        Language::Js => vec![
            ("package.json", embedded!("templates/js/package.json")),
            ("tsconfig.json", embedded!("templates/js/project-tsconfig.json")),
            ("guest.ts", by_world!(world, "js/", ".ts")),
        ],
    };
    let sample = match world {
        World::Function => embedded!("templates/function-sample.csv"),
        _ => embedded!("templates/sample.csv"),
    };
    let common = vec![
        ("sample.csv", sample),
        ("expected.csv", by_world!(world, "", "-expected.csv")),
        (".gitignore", embedded!("templates/gitignore")),
    ];
    [files, common].concat()
}

pub(crate) fn write_sdk(folder: &Path, language: Language) -> Result<()> {
    sdk(language).into_iter().try_for_each(|(path, text)| write(folder, path, text))
}

/// A file that is right already keeps its time, so that it is not compiled again.
pub(crate) fn write(folder: &Path, path: &str, text: &str) -> Result<()> {
    let path = folder.join(path);
    if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let written =
        fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(&path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// A component's one world, or for an interpreter all of them.
pub(crate) fn worlds(only: Option<World>) -> impl Iterator<Item = World> {
    let all = [World::Transform, World::Router, World::Function];
    all.into_iter().filter(move |world| only.is_none_or(|only| only == *world))
}

/// The names in the WIT of a world's interface, and of that one's resource.
pub(crate) fn exported(world: World) -> (&'static str, &'static str) {
    match world {
        World::Transform => ("transformer", "TableTransform"),
        World::Router => ("routing", "TableRouter"),
        World::Function => ("scalar", "Call"),
    }
}
