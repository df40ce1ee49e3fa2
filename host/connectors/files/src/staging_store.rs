//! The place that the processes of a split job share: a folder, or a prefix in S3.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::{Diagnostic, Location, Options, Setting, StagingStore};

use crate::store::in_s3;
use crate::store::s3::S3;

struct Folder(PathBuf);

/// S3's endpoint and keys come from the `AWS_` variables, since a task has no pipeline file yet.
pub async fn open_staging_store(place: &str) -> Result<Box<dyn StagingStore>> {
    let location = Location::default();
    let path =
        Setting { key: "path".into(), value: place.into(), key_location: location, location };
    let options = Options::new("`--plan`", location, PathBuf::new(), vec![path]);
    let refusal = |_| {
        Diagnostic::new("`--plan` must be a folder, or of the form `s3://bucket/prefix`")
            .help("S3's endpoint and keys come from the `AWS_` variables")
    };
    Ok(match in_s3(place) {
        Some(path) => Box::new(S3::new(path, &options).await.map_err(|error| {
            error.help("S3's endpoint and keys come from the `AWS_` variables")
        })?),
        None => Box::new(Folder(options.output_path("path").map_err(refusal)?)),
    })
}

#[async_trait]
impl StagingStore for Folder {
    fn location(&self) -> String {
        self.0.display().to_string()
    }

    async fn put(&self, name: &str, content: Vec<u8>) -> Result<()> {
        let folder = &self.0;
        fs::create_dir_all(folder)?;
        // A cluster's tasks may run as another user of the group.
        let mode = fs::Permissions::from_mode(0o640);
        let mut file = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
        file.write_all(&content)?;
        file.as_file().sync_all()?;
        file.persist(folder.join(name))?;
        Ok(File::open(folder)?.sync_all()?)
    }

    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match fs::read(self.0.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            content => Ok(Some(content?)),
        }
    }
}
