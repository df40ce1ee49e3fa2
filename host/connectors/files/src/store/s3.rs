//! A prefix in an S3 bucket.
//!
//! A run uploads its files below `.millrace-staging/RUN/`. Its commit is one write of a manifest
//! that lists them; copying them into place follows. A job's manifest also holds its progress,
//! and is written only if it is still the version that the run has seen. So a new run takes the job
//! over, and the old one can commit nothing afterwards.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_model::{Confinement, Diagnostic, Options, StagingStore, StoredCheckpoint};
use millrace_net::S3Settings;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::{Mutex, OnceCell};

use super::journal::{self, Journal, SegmentStore};
use super::{
    FORMAT_VERSION, JOBS, MANIFEST, MARKER, Rename, STAGING, Store, Transaction, new_run,
    parse_manifest,
};
use crate::CONCURRENCY;

/// What AWS and other servers answer to such a copy.
const TOO_LARGE_TO_COPY: [&str; 2] = ["larger than the maximum allowable size", "EntityTooLarge"];
/// Nothing tells a dead run from a slow one but the age of its uploads.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone)]
pub(crate) struct S3 {
    pub(crate) bucket: Arc<dyn ObjectStore>,
    name: String,
    /// Empty, or ends in `/`.
    prefix: String,
    /// Where the files are that were committed and not in place when the store was first asked.
    unpublished: Arc<OnceCell<HashMap<String, String>>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    run: String,
    renames: Vec<Rename>,
    /// The files that those replace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    replaced: Vec<String>,
    #[serde(flatten)]
    journal: Journal,
}

struct S3Transaction {
    store: S3,
    run: String,
    scratch: TempDir,
    manifest_file: String,
    /// As this run has last written it; no version for a run without a job.
    manifest: Mutex<(Manifest, Option<UpdateVersion>)>,
}

impl S3 {
    /// `path` is the bucket and the prefix.
    pub(crate) async fn new(path: &str, options: &Options) -> Result<Self, Diagnostic> {
        let (setting, (name, prefix)) =
            (options.required("path")?, path.split_once('/').unwrap_or((path, "")));
        let prefix = Path::parse(prefix)
            .ok()
            .filter(|_| S3Settings::is_name(name))
            .ok_or_else(|| setting.invalid("of the form `s3://bucket/prefix`"))?;
        let settings = S3Settings::read(options, Confinement::S3_KEYS).await?;
        let bucket = settings.open(name).map_err(|error| Diagnostic {
            location: error.location.or(Some(options.location())),
            ..error
        })?;
        let prefix = prefix.parts().map(|part| format!("{}/", part.as_ref())).collect();
        Ok(S3 { bucket: Arc::new(bucket), name: name.into(), prefix, unpublished: Arc::default() })
    }

    pub(crate) fn path(&self, path: &str) -> Result<Path> {
        Ok(Path::parse(format!("{}{path}", self.prefix))?)
    }

    /// Every object below `folder`, each with what `detail` says of it.
    async fn listing<T>(
        &self,
        folder: &str,
        detail: impl Fn(&ObjectMeta) -> T,
    ) -> Result<Vec<(String, T)>> {
        let listed: Vec<_> = self.bucket.list(Some(&self.path(folder)?)).try_collect().await?;
        let objects = listed.iter().filter_map(|object| {
            Some((object.location.as_ref().strip_prefix(&self.prefix)?.to_owned(), detail(object)))
        });
        Ok(objects.collect())
    }

    /// Every object below `folder`, with its age.
    async fn objects(&self, folder: &str) -> Result<Vec<(String, Duration)>> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
        let age = |object: &ObjectMeta| {
            now.saturating_sub(Duration::from_secs(object.last_modified.timestamp().max(0) as u64))
        };
        self.listing(folder, age).await
    }

    async fn read_manifest(&self, file: &str) -> Result<Option<(Manifest, UpdateVersion)>> {
        let object = match self.bucket.get(&self.path(file)?).await {
            Err(Error::NotFound { .. }) => return Ok(None),
            object => object?,
        };
        let version = UpdateVersion {
            e_tag: object.meta.e_tag.clone(),
            version: object.meta.version.clone(),
        };
        let name = format!("{}/{file}", self.root());
        Ok(Some((
            parse_manifest(&object.bytes().await?, &name, |manifest: &Manifest| &manifest.renames)?,
            version,
        )))
    }

    async fn write_manifest(
        &self,
        file: &str,
        manifest: &Manifest,
        mode: PutMode,
    ) -> Result<UpdateVersion> {
        match self
            .bucket
            .put_opts(&self.path(file)?, serde_json::to_vec(manifest)?.into(), mode.into())
            .await
        {
            // Also what a write gets that is sent again because its answer was lost.
            Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => {
                match self.read_manifest(file).await? {
                    Some((found, version))
                        if serde_json::to_vec(&found)? == serde_json::to_vec(manifest)? =>
                    {
                        Ok(version)
                    }
                    _ => Err(Diagnostic::taken_over().into()),
                }
            }
            written => Ok(written?.into()),
        }
    }

    /// Every manifest whose run has left files in staging.
    async fn unfinished(&self, staged: &[(String, Duration)]) -> Result<Vec<Manifest>> {
        let mut manifests = Vec::new();
        let mut jobs = if staged.is_empty() { Vec::new() } else { self.objects(JOBS).await? };
        jobs.retain(|(path, _)| path.ends_with(".json"));
        for (file, _) in staged.iter().filter(|(path, _)| path.ends_with(MANIFEST)).chain(&jobs) {
            manifests.extend(self.read_manifest(file).await?.map(|(manifest, _)| manifest));
        }
        Ok(manifests)
    }

    async fn unpublished(&self) -> Result<&HashMap<String, String>> {
        let find = || async {
            let staged = self.objects(STAGING).await?;
            let names: BTreeSet<_> = staged.iter().map(|(path, _)| path).collect();
            let manifests = self.unfinished(&staged).await?;
            let renames = manifests.iter().flat_map(|manifest| {
                manifest
                    .renames
                    .iter()
                    .map(|rename| (rename.to.clone(), staged_file(&manifest.run, &rename.from)))
            });
            anyhow::Ok(renames.filter(|(_, from)| names.contains(from)).collect())
        };
        self.unpublished.get_or_try_init(find).await
    }

    /// Safe to do twice, and by two runs at once.
    async fn publish(&self, manifest: &Manifest) -> Result<()> {
        let renames = manifest.renames.iter().map(|Rename { from, to }| Rename {
            from: staged_file(&manifest.run, from),
            to: to.clone(),
        });
        self.rename(renames.collect()).await?;
        self.delete(manifest.replaced.iter().cloned()).await
    }

    /// The file has no name.
    async fn download(&self, path: &Path) -> Result<File> {
        let (mut chunks, mut file) =
            (self.bucket.get(path).await?.into_stream(), tempfile::tempfile()?);
        while let Some(chunk) = chunks.try_next().await? {
            file.write_all(&chunk)?;
        }
        file.rewind()?;
        Ok(file)
    }

    /// S3 copies no object of more than 5 GB, so such a one goes through this machine.
    async fn move_object(&self, from: &Path, to: &Path) -> Result<()> {
        match self.bucket.rename(from, to).await {
            Err(error)
                if TOO_LARGE_TO_COPY.iter().any(|words| error.to_string().contains(words)) =>
            {
                millrace_net::upload(&*self.bucket, to, self.download(from).await?).await?;
                Ok(self.bucket.delete(from).await?)
            }
            moved => Ok(moved?),
        }
    }

    async fn delete(&self, files: impl Iterator<Item = String>) -> Result<()> {
        let paths = files.map(|file| self.path(&file)).collect::<Result<Vec<_>>>()?;
        let mut results = self.bucket.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(result) = results.next().await {
            result.map(drop).or_else(|error| {
                if let Error::NotFound { .. } = error { Ok(()) } else { Err(error) }
            })?;
        }
        Ok(())
    }
}

fn staged_file(run: &str, name: &str) -> String {
    format!("{STAGING}/{run}/{name}")
}

#[async_trait]
impl StagingStore for S3 {
    fn location(&self) -> String {
        self.root()
    }

    async fn put(&self, name: &str, content: Vec<u8>) -> Result<()> {
        Ok(self.bucket.put(&self.path(name)?, content.into()).await.map(drop)?)
    }

    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self.bucket.get(&self.path(name)?).await {
            Err(Error::NotFound { .. }) => Ok(None),
            object => Ok(Some(object?.bytes().await?.into())),
        }
    }
}

#[async_trait]
impl SegmentStore for S3 {
    async fn read_segment(&self, path: &str) -> Result<Option<Vec<u8>>> {
        self.get(path).await
    }

    async fn write_segment(&self, path: &str, content: Vec<u8>) -> Result<()> {
        self.put(path, content).await
    }
}

#[async_trait]
impl Store for S3 {
    fn root(&self) -> String {
        format!("s3://{}/{}", self.name, self.prefix).trim_end_matches('/').into()
    }

    async fn check(&self) -> Result<()> {
        self.unpublished().await.map(drop).map_err(|error| match error.is::<Error>() {
            true => Diagnostic::new(format!("cannot read {}: {error}", self.root()))
                .help("check that the bucket exists, and `s3.endpoint`, `s3.region`, `s3.access-key` and `s3.secret-key`")
                .retryable()
                .into(),
            false => error,
        })
    }

    async fn folders(&self, parent: &str) -> Result<Vec<String>> {
        self.check().await?;
        let listed = self.bucket.list_with_delimiter(Some(&self.path(parent)?)).await?;
        Ok(listed.common_prefixes.iter().filter_map(|path| Some(path.filename()?.into())).collect())
    }

    async fn exists(&self, folder: &str) -> Result<bool> {
        self.check().await?;
        Ok(self.bucket.list(Some(&self.path(folder)?)).try_next().await?.is_some())
    }

    async fn create(&self, folder: &str) -> Result<()> {
        Ok(self
            .bucket
            .put(&self.path(&format!("{folder}/{MARKER}"))?, Vec::new().into())
            .await
            .map(drop)?)
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let prefix = format!("{folder}/");
        let mut paths: BTreeSet<_> =
            self.objects(folder).await?.into_iter().map(|(path, _)| path).collect();
        for (path, staged) in
            self.unpublished().await?.iter().filter(|(path, _)| path.starts_with(&prefix))
        {
            if self
                .bucket
                .head(&self.path(staged)?)
                .await
                .or(self.bucket.head(&self.path(path)?).await)
                .is_ok()
            {
                paths.insert(path.clone());
            }
        }
        Ok(paths.into_iter().collect())
    }

    async fn sizes(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        self.listing(folder, |object| object.size).await
    }

    async fn fetch(&self, path: &str) -> Result<File> {
        if let Some(staged) = self.unpublished().await?.get(path)
            && let Ok(file) = self.download(&self.path(staged)?).await
        {
            return Ok(file);
        }
        self.download(&self.path(path)?).await
    }

    async fn remove(&self, _: &str, files: Vec<String>, _: bool) -> Result<()> {
        self.delete(files.into_iter()).await
    }

    async fn rename(&self, renames: Vec<Rename>) -> Result<()> {
        let rename = |Rename { from, to }| async move {
            let from = self.path(&from)?;
            match self.move_object(&from, &self.path(&to)?).await {
                // Servers differ in how they refuse to copy what has been moved before.
                Err(_) if matches!(self.bucket.head(&from).await, Err(Error::NotFound { .. })) => {
                    Ok(())
                }
                renamed => renamed.with_context(|| format!("cannot publish {to}")),
            }
        };
        stream::iter(renames).map(Ok).try_for_each_concurrent(CONCURRENCY, rename).await
    }

    fn can_exchange(&self) -> bool {
        false
    }

    async fn exchange(&self, _: &str, _: &str) -> Result<()> {
        bail!("S3 cannot swap two folders")
    }

    async fn checkpoint(&self, job_file: &str) -> Result<StoredCheckpoint> {
        self.check().await?;
        let latest = || async {
            let stored = self.read_manifest(job_file).await?;
            Ok(stored.map(|(manifest, _)| manifest.journal).unwrap_or_default())
        };
        journal::checkpoint(self, job_file, &format!("{}/{job_file}", self.root()), latest).await
    }

    async fn begin(&self, job: Option<(&str, String)>) -> Result<Box<dyn Transaction>> {
        let (run, staged) = (new_run()?, self.objects(STAGING).await?);
        for manifest in self.unfinished(&staged).await? {
            self.publish(&manifest).await?;
        }
        let mut manifest =
            Manifest { format_version: FORMAT_VERSION, run: run.clone(), ..Manifest::default() };
        let (mut manifest_file, mut version, mut fenced) =
            (staged_file(&run, MANIFEST), None, None);
        if let Some((_, job_file)) = job {
            // Listed before the lease is taken, so that none of a later run is among them.
            let segments = self.objects(&journal::folder(&job_file)).await?;
            let mut mode = PutMode::Create;
            if let Some((old, version)) = self.read_manifest(&job_file).await? {
                self.publish(&old).await?;
                (manifest.journal, mode, fenced) =
                    (old.journal, PutMode::Update(version), Some(staged_file(&old.run, "")));
            }
            version = Some(self.write_manifest(&job_file, &manifest, mode).await?);
            let (named, segments) = (manifest.journal.paths(&job_file), segments.into_iter());
            self.delete(segments.map(|(path, _)| path).filter(|path| !named.contains(path)))
                .await?;
            manifest_file = job_file;
        }
        let is_dead = |(path, age): &(String, Duration)| {
            *age > ABANDONED_AFTER || fenced.as_ref().is_some_and(|run| path.starts_with(run))
        };
        self.delete(staged.into_iter().filter(is_dead).map(|(path, _)| path)).await?;
        Ok(Box::new(S3Transaction {
            store: self.clone(),
            run,
            scratch: tempfile::tempdir()?,
            manifest_file,
            manifest: Mutex::new((manifest, version)),
        }))
    }
}

impl S3Transaction {
    async fn is_taken_over(&self) -> Result<bool> {
        let stored = self.store.read_manifest(&self.manifest_file).await?;
        Ok(stored.is_some_and(|(manifest, _)| manifest.run != self.run))
    }
}

#[async_trait]
impl Transaction for S3Transaction {
    fn run(&self) -> &str {
        &self.run
    }

    fn scratch(&self) -> &std::path::Path {
        self.scratch.path()
    }

    async fn stage(&self, name: &str) -> Result<()> {
        let (local, path) =
            (self.scratch.path().join(name), self.store.path(&staged_file(&self.run, name))?);
        millrace_net::upload(&*self.store.bucket, &path, File::open(&local)?).await?;
        Ok(fs::remove_file(local)?)
    }

    async fn commit(&self, renames: Vec<Rename>, entries: &StoredCheckpoint) -> Result<()> {
        let (manifest, version) = &mut *self.manifest.lock().await;
        let obsolete = match manifest.journal.apply(entries, &self.store, &self.manifest_file).await
        {
            // A run that has taken over may have removed this one's segments.
            Err(_) if self.is_taken_over().await? => return Err(Diagnostic::taken_over().into()),
            obsolete => obsolete?,
        };
        manifest.renames = renames;
        let mode = version.clone().map_or(PutMode::Overwrite, PutMode::Update);
        let written = self.store.write_manifest(&self.manifest_file, manifest, mode).await?;
        version.iter_mut().for_each(|version| *version = written.clone());
        self.store.publish(manifest).await?;
        manifest.renames.clear();
        manifest.replaced.clear();
        self.store.delete(obsolete.into_iter()).await
    }

    async fn replace(&self, _: &str, renames: Vec<Rename>, replaced: Vec<String>) -> Result<()> {
        self.manifest.lock().await.0.replaced = replaced;
        self.commit(renames, &StoredCheckpoint::new()).await
    }

    /// Keeps the files of a commit that may have got through, for the next run to publish.
    async fn close(&self) -> Result<()> {
        if !self.manifest.lock().await.0.renames.is_empty() {
            return Ok(());
        }
        self.store
            .delete(
                self.store
                    .objects(&staged_file(&self.run, ""))
                    .await?
                    .into_iter()
                    .map(|(path, _)| path),
            )
            .await
    }
}
