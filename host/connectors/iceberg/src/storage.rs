//! Files by their locations, on a local disk or in S3.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Component, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use async_trait::async_trait;
use bytes::Bytes;
use iceberg::arrow::ArrowFileReader;
use iceberg::io::{FileIO, FileMetadata, FileRead, OutputFile};
use millrace_model::{Confinement, Diagnostic, Options};
use millrace_net::{AwsIdentity, S3Settings, plain_url};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::{NamedTempFile, TempPath};
use tokio::task::block_in_place;

pub(crate) const KEYS: &[&str; 5] = &[
    "catalog.properties.s3.endpoint",
    "catalog.properties.client.region",
    "catalog.properties.s3.access-key-id",
    "catalog.properties.s3.secret-access-key",
    "catalog.properties.s3.path-style-access",
];

/// What a REST catalog says of reaching S3, under Iceberg's names.
pub(crate) type Properties = BTreeMap<String, String>;

pub(crate) struct Storage {
    pub(crate) s3: S3Settings,
    /// For the locations that start with each text, in place of `s3`. The longest comes first.
    prefixed: Vec<(String, Storage)>,
    buckets: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
    /// A catalog may name any location, so a tenant's local ones must be below this.
    fence: Option<PathBuf>,
    local: FileIO,
}

enum Place {
    Local(PathBuf),
    Object(Object),
}

struct Object(Arc<dyn ObjectStore>, Path);

/// A file that is being written. One for S3 is in a scratch file until it is published.
pub(crate) struct Draft {
    pub(crate) location: String,
    place: Place,
    scratch: Option<TempPath>,
}

pub(crate) fn s3_path(location: &str) -> Option<&str> {
    ["s3://", "s3a://", "s3n://"].iter().find_map(|scheme| location.strip_prefix(scheme))
}

pub(crate) fn local_path(location: &str) -> &str {
    location.strip_prefix("file://").or(location.strip_prefix("file:")).unwrap_or(location)
}

impl Storage {
    pub(crate) async fn new(options: &Options) -> Result<Self> {
        let s3 = S3Settings::read(options, KEYS).await?;
        if let Err(error) = &s3.identity
            && KEYS[2..4].iter().any(|key| options.get(key).is_some())
        {
            return Err(error.clone().into());
        }
        let fence =
            Confinement::current().map(|_| std::path::absolute(options.base())).transpose()?;
        Ok(Storage::of(s3, fence))
    }

    fn of(s3: S3Settings, fence: Option<PathBuf>) -> Self {
        let (prefixed, buckets) = Default::default();
        Storage { s3, prefixed, buckets, fence, local: FileIO::new_with_fs() }
    }

    /// With the settings that `properties` have in place of its own.
    pub(crate) fn with(&self, properties: &Properties) -> Result<Self, Diagnostic> {
        let (mut s3, get) =
            (self.s3.clone(), |name: &str| properties.get(name).map(String::as_str));
        let invalid = |name: &str| {
            Diagnostic::new(format!("the catalog gives an `{name}` that is not valid"))
        };
        if let Some(endpoint) = get("s3.endpoint") {
            s3.endpoint = Some(plain_url(endpoint).ok_or_else(|| invalid("s3.endpoint"))?);
        }
        if let Some(region) = get("client.region").or(get("s3.region")) {
            s3.region = Some(
                S3Settings::is_name(region)
                    .then(|| region.into())
                    .ok_or_else(|| invalid("s3.region"))?,
            );
        }
        if let Some(is_path_style) = get("s3.path-style-access") {
            s3.is_path_style = Some(is_path_style.eq_ignore_ascii_case("true"));
        }
        if let Some((key_id, secret_key)) = get("s3.access-key-id").zip(get("s3.secret-access-key"))
        {
            s3.identity = AwsIdentity::of_keys(key_id, secret_key, get("s3.session-token"));
        }
        Ok(Storage::of(s3, self.fence.clone()))
    }

    /// Locations that start with `prefix` are reached through `storage`, unless a longer prefix fits too.
    pub(crate) fn add_prefix(&mut self, prefix: String, storage: Storage) {
        self.prefixed.push((prefix, storage));
        self.prefixed.sort_by_key(|(prefix, _)| std::cmp::Reverse(prefix.len()));
    }

    fn place(&self, location: &str) -> Result<Place> {
        if let Some((_, storage)) =
            self.prefixed.iter().find(|(prefix, _)| location.starts_with(prefix))
        {
            return storage.place(location);
        }
        if let Some(path) = s3_path(location) {
            let (name, key) = path.split_once('/').unwrap_or((path, ""));
            let mut buckets = self.buckets.lock().unwrap_or_else(PoisonError::into_inner);
            if !buckets.contains_key(name) {
                anyhow::ensure!(
                    S3Settings::is_name(name),
                    Diagnostic::new(format!("{location} names no bucket"))
                );
                buckets.insert(name.into(), Arc::new(self.s3.open(name)?));
            }
            return Ok(Place::Object(Object(buckets[name].clone(), Path::parse(key)?)));
        }
        let path = PathBuf::from(local_path(location));
        let is_within = |fence: &PathBuf| {
            path.starts_with(fence) && path.components().all(|part| part != Component::ParentDir)
        };
        match () {
            _ if !path.is_absolute() => Err(Diagnostic::new(format!("cannot reach {location}"))
                .help("tables must be local or in S3")
                .into()),
            _ if !self.fence.as_ref().is_none_or(is_within) => {
                Err(Diagnostic::new(format!("{location} is outside the tenant's folder")).into())
            }
            _ => Ok(Place::Local(path)),
        }
    }

    pub(crate) async fn read(&self, location: &str) -> Result<Bytes> {
        let read = async |place| match place {
            Place::Local(path) => anyhow::Ok(block_in_place(|| fs::read(path))?.into()),
            Place::Object(Object(bucket, path)) => Ok(bucket.get(&path).await?.bytes().await?),
        };
        read(self.place(location)?).await.with_context(|| format!("cannot read {location}"))
    }

    pub(crate) async fn parquet(&self, location: &str, size: u64) -> Result<ArrowFileReader> {
        let ranges: Box<dyn FileRead> = match self.place(location)? {
            Place::Local(path) => self.local.new_input(path.to_string_lossy())?.reader().await?,
            Place::Object(object) => Box::new(object),
        };
        Ok(ArrowFileReader::new(FileMetadata { size }, ranges))
    }

    pub(crate) fn draft(&self, location: String) -> Result<(Draft, OutputFile)> {
        let place = self.place(&location)?;
        let (path, scratch) = match &place {
            Place::Local(path) => (path.clone(), None),
            Place::Object(_) => NamedTempFile::new()
                .map(|file| (file.path().into(), Some(file.into_temp_path())))?,
        };
        Ok((Draft { location, place, scratch }, self.local.new_output(path.to_string_lossy())?))
    }

    pub(crate) async fn write(&self, location: &str, bytes: Vec<u8>) -> Result<()> {
        let (draft, output) = self.draft(location.into())?;
        output.write(bytes.into()).await?;
        draft.publish().await.map(drop)
    }

    /// What is left behind wastes space, and does no other harm.
    pub(crate) async fn discard(&self, locations: Vec<String>) {
        for location in locations {
            let removed = async {
                match self.place(&location)? {
                    Place::Local(path) => fs::remove_file(path).or_else(|error| {
                        if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
                    })?,
                    Place::Object(Object(bucket, path)) => bucket.delete(&path).await?,
                }
                anyhow::Ok(())
            };
            removed
                .await
                .unwrap_or_else(|error| tracing::warn!("cannot remove {location}: {error:#}"));
        }
    }

    /// Of a dropped table, whose files are gone.
    pub(crate) fn tidy(&self, table: &str) {
        if let Ok(Place::Local(folder)) = self.place(table) {
            // Each fails unless it is empty.
            [folder.join("data"), folder.join("metadata"), folder]
                .iter()
                .for_each(|path| _ = fs::remove_dir(path));
        }
    }
}

impl Draft {
    /// Makes it durable at its location, and gives that.
    pub(crate) async fn publish(self) -> Result<String> {
        let published = async {
            match (&self.place, &self.scratch) {
                // With the folders up to the namespace's, which may be new.
                (Place::Local(path), _) => block_in_place(|| {
                    path.ancestors()
                        .take(4)
                        .try_for_each(|ancestor| File::open(ancestor)?.sync_all())
                })?,
                (Place::Object(Object(bucket, path)), Some(scratch)) => {
                    millrace_net::upload(&**bucket, path, File::open(scratch)?).await?
                }
                (Place::Object(_), None) => {}
            }
            anyhow::Ok(())
        };
        published.await.with_context(|| format!("cannot write {}", self.location))?;
        Ok(self.location)
    }
}

#[async_trait]
impl FileRead for Object {
    async fn read(&self, range: Range<u64>) -> iceberg::Result<Bytes> {
        let failed = |error| {
            iceberg::Error::new(iceberg::ErrorKind::Unexpected, "cannot read from S3")
                .with_source(error)
        };
        self.0.get_range(&self.1, range).await.map_err(failed)
    }
}
