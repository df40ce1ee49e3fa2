//! Files as a sink. Table `db.t` is the folder `PATH/db/t/`, and a job's files appear there only
//! when it commits.

mod columns;
mod folders;
mod progress;
mod staging;
mod writer;

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Alteration, Catalog, Diagnostic, Entries, Load, Options, Placement, Sink, Table, TableId,
};
use parquet::basic::Compression;
use tokio::task::block_in_place;

use self::columns::{Mapping, Times, ZeroDates};
use self::progress::Claim;
use self::staging::Staging;
use self::writer::{Format, ParquetLoad};

pub struct ParquetSink {
    root: PathBuf,
    format: Format,
    created: writer::Created,
}

impl ParquetSink {
    /// `common` are the keys of `options` that are not the connector's.
    pub fn new(options: &Options, common: &[&str]) -> Result<Self, Diagnostic> {
        options.allow(&[common, &["path", "compression", "file-size", "zero-dates", "times"]])?;
        let compressions = [
            ("snappy", Compression::SNAPPY),
            ("zstd", Compression::ZSTD(Default::default())),
            ("none", Compression::UNCOMPRESSED),
        ];
        let zero_dates =
            [("error", ZeroDates::Error), ("null", ZeroDates::Null), ("text", ZeroDates::Text)];
        let times = [("time", Times::OfDay), ("micros", Times::Micros), ("text", Times::Text)];
        let format = Format {
            compression: options
                .choice("compression", &compressions)?
                .unwrap_or(Compression::SNAPPY),
            file_bytes: options.bytes("file-size")?.unwrap_or(256 << 20),
            mapping: Mapping {
                zero_dates: options.choice("zero-dates", &zero_dates)?.unwrap_or(ZeroDates::Error),
                times: options.choice("times", &times)?.unwrap_or(Times::OfDay),
            },
        };
        let root = options.output_path("path")?;
        if root.is_file() {
            return Err(options.required("path")?.invalid("a folder, but it names a file"));
        }
        Ok(ParquetSink { root, format, created: Default::default() })
    }
}

#[async_trait]
impl Catalog for ParquetSink {
    fn location(&self) -> String {
        format!("Parquet at {}", self.root.display())
    }

    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        tables.iter().map(|id| Ok(self.root.join(folders::folder(id)?).is_dir())).collect()
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let (name, table) = (folders::folder(&table.id)?, table.in_unicode());
        let layout = self.format.mapping.describe(&table.schema);
        Ok(Placement::new(table, name, vec![layout]))
    }

    async fn alter(&mut self, _: &Alteration) -> Result<()> {
        anyhow::bail!("files are only appended to")
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let unpublished = staging::unpublished(&self.root)?;
        let unpublished: HashSet<_> =
            unpublished.keys().filter_map(|to| Some(to.rsplit_once('/')?.0.to_owned())).collect();
        let place = |table: &Table| {
            let mut placement = self.design(table)?;
            let folder = self.root.join(&placement.name);
            let has_files = unpublished.contains(&placement.name)
                || folders::has_data_files(&folder)
                    .with_context(|| format!("cannot read {}", folder.display()))?;
            placement.exists = folder.is_dir();
            placement.has_rows =
                has_files && (unpublished.contains(&placement.name) || folders::has_rows(&folder)?);
            Ok(placement)
        };
        block_in_place(|| tables.iter().map(place).collect())
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        self.created
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
            .extend_from_slice(placements);
        let mut folders = placements.iter().map(|placement| self.root.join(&placement.name));
        block_in_place(|| {
            folders.try_for_each(|folder| {
                fs::create_dir_all(&folder)
                    .with_context(|| format!("cannot create {}", folder.display()))
            })
        })
    }
}

#[async_trait]
impl Sink for ParquetSink {
    fn appends_changes(&self) -> bool {
        true
    }

    async fn progress(&mut self, job: &str) -> Result<Entries> {
        block_in_place(|| progress::read(&self.root, job))
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>> {
        let opened = block_in_place(|| -> Result<_> {
            fs::create_dir_all(&self.root)?;
            let claim = job.map(|job| Claim::take(&self.root, job)).transpose()?;
            Ok(ParquetLoad::new(
                Staging::begin(&self.root)?,
                self.format,
                self.created.clone(),
                claim,
            ))
        });
        Ok(Box::new(opened.with_context(|| format!("cannot write to {}", self.location()))?))
    }
}
