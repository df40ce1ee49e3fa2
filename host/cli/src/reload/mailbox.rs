//! How `millrace reload` and a running job talk: through files in the job's own folder.
//!
//! A request stays until its sender has all answers, since each of the job's workers reads it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_model::Worker;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::commands::Invocation;
use crate::errors::Failure;
use crate::running::Choices;

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(200);
const REQUEST: &str = "request.json";

#[derive(Clone)]
pub(super) struct Mailbox(PathBuf);

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) id: String,
    pub(super) choices: Choices,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    /// How many workers the job has.
    pub(super) workers: u32,
    pub(super) progress: Progress,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Progress {
    /// It is written again and again, so that its time shows that the job lives.
    Planning,
    Switched(Switch),
    Refused(Failure),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Switch {
    /// The tables that are being backfilled.
    pub(super) backfills: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl Mailbox {
    /// It goes by the file's name, since `reload` may lack the variables that the file needs.
    pub(super) fn of(invocation: &Invocation) -> Self {
        let name = invocation.file.file_name().unwrap_or_default().display();
        Mailbox(invocation.folder().join(format!("{name}.reload")))
    }

    pub(super) fn post(&self, order: &Order) -> Result<()> {
        fs::create_dir_all(&self.0)
            .map_err(Into::into)
            .and_then(|()| self.write(REQUEST, order))
            .with_context(|| format!("cannot write to {}", self.0.display()))
    }

    pub(super) fn order(&self) -> Option<Order> {
        read(&self.0.join(REQUEST))
    }

    /// Does nothing if the sender has gone.
    pub(super) fn answer(&self, id: &str, worker: Worker, progress: Progress) {
        let _ =
            self.write(&reply_name(id, worker.index), &Reply { workers: worker.count, progress });
    }

    /// The workers' replies, each with how long ago it was written.
    pub(super) fn replies(&self, id: &str) -> Vec<(Reply, Duration)> {
        let replies = self.files_of(id).filter_map(|path| {
            let age = path.metadata().and_then(|file| file.modified()).ok()?.elapsed();
            Some((read(&path)?, age.unwrap_or_default()))
        });
        replies.collect()
    }

    pub(super) fn withdraw(&self, id: &str) {
        let request = self.order().filter(|order| order.id == id).map(|_| self.0.join(REQUEST));
        self.files_of(id).chain(request).for_each(|path| drop(fs::remove_file(path)));
        let _ = fs::remove_dir(&self.0);
    }

    fn files_of(&self, id: &str) -> impl Iterator<Item = PathBuf> {
        let (entries, prefix) =
            (fs::read_dir(&self.0).into_iter().flatten().flatten(), format!("{id}-"));
        entries
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix))
            .map(|entry| entry.path())
    }

    /// Only its owner may read the file, as a refusal may quote a row.
    fn write(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(&self.0)?;
        serde_json::to_writer(&file, content)?;
        Ok(file.persist(self.0.join(name)).map(drop)?)
    }
}

fn reply_name(id: &str, worker: u32) -> String {
    format!("{}-{worker}.json", id.replace(|c: char| !c.is_ascii_alphanumeric(), ""))
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
