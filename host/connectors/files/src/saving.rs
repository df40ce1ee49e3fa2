//! The steps of the save modes. No file is removed that Millrace has not written.

use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use millrace_model::{Alteration, Diagnostic, Sink, TableId};
use tokio::task::block_in_place;

use crate::FileSink;
use crate::folders::{file_name, folder, is_data, is_ours, is_placeholder, partition_level};
use crate::store::{MARKER, Rename};

impl FileSink {
    /// The files that a step removes. Fails if it would remove others' too, or leave their rows.
    pub(crate) async fn doomed_files(&self, step: &Alteration) -> Result<Vec<String>> {
        if let Alteration::Custom { .. } = step {
            return Ok(Vec::new());
        }
        let (id, extension) = (step.table(), self.format.extension());
        let mut files = self.store.list(&folder(id)?).await?;
        files.retain(|path| !step.clears() || is_data(path, extension));
        if let Alteration::ClearPartition { values, .. } = step {
            for (column, constant) in values {
                let (name, value) = partition_level(column, constant.value());
                let is_mixed =
                    |path: &&String| !path.contains(&format!("/{name}=")) && !is_placeholder(path);
                if let Some(path) = files.iter().find(is_mixed) {
                    return Err(Diagnostic::new(format!("cannot replace one partition of {id}: {path} is not partitioned by `{column}`"))
                        .help("replace the whole table once, with `save-mode: drop-schema`")
                        .into());
                }
                files.retain(|path| path.contains(&format!("/{name}={value}/")));
            }
        }
        let (ours, others): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|path| is_ours(path, extension) || file_name(path) == MARKER);
        match others.first() {
            Some(path) => Err(Diagnostic::new(format!(
                "cannot replace {id} in {}: it holds {path}, which Millrace has not written",
                self.location()
            ))
            .help("move such files away, or choose another `path` or `save-mode`")
            .into()),
            None => Ok(ours),
        }
    }

    pub(crate) async fn take_step(&self, step: &Alteration) -> Result<()> {
        let name = folder(step.table())?;
        let (_hold, doomed) = (self.store.hold(&name).await?, self.doomed_files(step).await?);
        match step {
            Alteration::Clear { shard: None, .. } | Alteration::ClearPartition { .. } => {
                self.store.remove(&name, doomed, false).await
            }
            Alteration::Drop(_) => self.store.remove(&name, doomed, true).await,
            Alteration::Swap { shadow, .. } => {
                match self.store.can_exchange() {
                    true => self.store.exchange(&folder(shadow)?, &name).await?,
                    false => self.move_over(shadow, &name, doomed).await?,
                }
                let old = self.doomed_files(&Alteration::Drop(shadow.clone())).await?;
                self.store.remove(&folder(shadow)?, old, true).await
            }
            Alteration::Custom { table, text } => {
                block_in_place(|| self.run_command(table, &name, text))
            }
            _ => bail!("files are only appended to"),
        }
    }

    /// Moves the files of `shadow` into the folder `to`, and removes the `old` ones there. The earliest
    /// new file goes last, so that after a crash its name still tells the old files from the moved ones.
    async fn move_over(&self, shadow: &TableId, to: &str, mut old: Vec<String>) -> Result<()> {
        let from = folder(shadow)?;
        if !self.store.exists(&from).await? {
            return Ok(());
        }
        let new = self.data_files(&from).await?;
        old.retain(|path| {
            is_data(path, self.format.extension())
                && new.first().is_none_or(|earliest| file_name(path) < file_name(earliest))
        });
        let rename = |path: &String| Rename { to: path.replacen(&from, to, 1), from: path.clone() };
        self.store.rename(new.iter().skip(1).map(rename).collect()).await?;
        self.store.remove(to, old, false).await?;
        self.store.rename(new.iter().take(1).map(rename).collect()).await
    }

    /// Names reach the command in its environment, so that the shell never reads them as code.
    fn run_command(&self, table: &TableId, folder: &str, command: &str) -> Result<()> {
        let path = format!("{}/{folder}", self.store.root());
        let variables = [
            ("MILLRACE_DATABASE", &table.database),
            ("MILLRACE_TABLE", &table.table),
            ("MILLRACE_PATH", &path),
        ];
        let mut shell = Command::new("sh");
        // Standard output is the job's own, for its result.
        shell
            .args(["-c", command])
            .current_dir(&self.base)
            .envs(variables)
            .stdin(Stdio::null())
            .stdout(std::io::stderr());
        let failure = match shell.status() {
            Ok(status) if status.success() => return Ok(()),
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        Err(Diagnostic::new(format!("`custom-command` failed for {table}: {failure}"))
            .help("its own output stands above")
            .into())
    }
}
