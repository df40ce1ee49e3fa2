//! One run's loads, and how a later run makes sure that none of them lands after its own.
//!
//! A server goes on with a load whose sender has been killed. So a run first announces a load's label
//! in the progress table. It holds the load's last byte back until the server has begun its
//! transaction, and the lease has proved to be still its own. The next run takes the lease, and then
//! waits for every announced load that has begun. Any other can never be completed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use millrace_model::{Position, StoredCheckpoint};

use crate::stream_load::Batch;
use crate::{Cluster, checkpoint};

pub(crate) struct Run {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) job: Option<String>,
    id: String,
    loads: AtomicU64,
    state: Mutex<State>,
}

struct State {
    position: String,
    /// The labels of announced loads that have ended. The next announcement removes them.
    ended: Vec<String>,
}

impl Run {
    /// Takes the job over from any other run.
    pub(crate) async fn begin(cluster: Arc<Cluster>, job: Option<&str>) -> Result<Self> {
        let run = Run {
            cluster,
            job: job.map(String::from),
            id: format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1),
            loads: AtomicU64::new(0),
            state: Mutex::new(State { position: "start".into(), ended: Vec::new() }),
        };
        checkpoint::create_table(&run.cluster).await?;
        if let Some(job) = job {
            let lease =
                checkpoint::batch(&run.cluster, job, &checkpoint::lease(&run.id), run.label());
            run.cluster.load(&lease, None).await?;
        }
        for (label, database) in checkpoint::read(&run.cluster, &run.announcements()).await? {
            run.cluster.await_end(&database, &label).await?;
            run.state().ended.push(label);
        }
        Ok(run)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The name of the list. Runs without a lease, as of `snapshot` jobs, share one.
    fn announcements(&self) -> String {
        format!("{}@loads", self.job.as_deref().unwrap_or_default())
    }

    pub(crate) fn note_position(&self, position: &Position) {
        self.state().position =
            position.to_string().replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    }

    /// It names the run too. A later run cuts its batches differently, and must have none passed over.
    pub(crate) fn label(&self) -> String {
        let (prefix, number) =
            (&self.cluster.settings.label_prefix, self.loads.fetch_add(1, Ordering::Relaxed));
        format!("{prefix}_{:.50}_{}_{number}", self.state().position, self.id)
    }

    pub(crate) async fn check_lease(&self) -> Result<()> {
        match &self.job {
            Some(job) => checkpoint::check(&self.cluster, job, &self.id).await,
            None => Ok(()),
        }
    }

    /// Loads the batches one by one.
    pub(crate) async fn load(&self, batches: Vec<Batch>) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        let ended =
            std::mem::take(&mut self.state().ended).into_iter().map(|label| (label, String::new()));
        let coming =
            batches.iter().map(|batch| (batch.label.clone(), batch.table.database.clone()));
        let entries = StoredCheckpoint::from_iter(ended.chain(coming));
        let announcement =
            checkpoint::batch(&self.cluster, &self.announcements(), &entries, self.label());
        self.cluster.load(&announcement, None).await?;
        for batch in batches {
            self.cluster.load(&batch, Some(&|| Box::pin(self.check_lease()))).await?;
            self.state().ended.push(batch.label);
        }
        Ok(())
    }
}
