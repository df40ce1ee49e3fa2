//! Finds and runs the programs that build components.

use std::path::{self, Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use millrace_model::Diagnostic;

/// The folders in which programs are looked for, in order.
pub struct Tools(Vec<PathBuf>);

impl Tools {
    /// For a pipeline's scripts. Their folder may be somebody else's, so no program of it is run.
    pub fn on_path() -> Self {
        Tools(env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect())
    }

    /// For an author's own folder, whose copies of the tools come first.
    pub fn of_project(folder: &Path) -> Result<Self> {
        let folder = path::absolute(folder)?;
        let of_node = folder.ancestors().map(|parent| parent.join("node_modules/.bin"));
        Ok(Tools(
            iter::once(folder.join(".venv/bin")).chain(of_node).chain(Self::on_path().0).collect(),
        ))
    }

    /// The program that [`crate::Script::link_alone`] may run, if it is installed.
    pub fn linker(&self) -> Option<PathBuf> {
        self.find("esbuild", "").ok()
    }

    /// `advice` says how to install it.
    pub(crate) fn find(&self, name: &str, advice: &str) -> Result<PathBuf> {
        let program = self.0.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        let missing = || Diagnostic::new(format!("this needs `{name}`, which is not installed"));
        Ok(path::absolute(program.ok_or_else(|| missing().help(advice))?)?)
    }

    /// The program's own messages go to standard error.
    pub(crate) fn command(&self, name: &str, advice: &str, folder: &Path) -> Result<Command> {
        let mut command = Command::new(self.find(name, advice)?);
        command.current_dir(folder).stderr(Stdio::inherit());
        Ok(command)
    }
}

fn name_of(command: &Command) -> String {
    Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string()
}

pub(crate) fn output_of(command: &mut Command) -> Result<Output> {
    command.output().with_context(|| format!("cannot start {}", name_of(command)))
}

/// Gives its standard output.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let output = output_of(command)?;
    ensure!(
        output.status.success(),
        Diagnostic::new(format!("{} has failed", name_of(command))).help("its messages are above")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
