//! Files as a sink. Table `db.t` is the folder `PATH/db/t/`, and a job's files appear there only
//! once it has succeeded.

mod columns;
mod folders;
mod staging;
mod writer;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Catalog, Diagnostic, Load, Options, Placement, Sink, Table, Writer};
use parquet::basic::Compression;
use tokio::task::block_in_place;

use self::columns::{Mapping, Times, ZeroDates};
use self::staging::Staging;
use self::writer::{Format, Output};

pub struct ParquetSink {
    root: PathBuf,
    format: Format,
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
        Ok(ParquetSink { root, format })
    }
}

#[async_trait]
impl Catalog for ParquetSink {
    fn location(&self) -> String {
        format!("Parquet at {}", self.root.display())
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let unpublished = staging::committed_folders(&self.root)?;
        let place = |table: &Table| {
            let name = folders::folder(&table.id)?;
            let (folder, table) = (self.root.join(&name), table.in_unicode());
            let layout = self.format.mapping.describe(&table.schema);
            let has_files = unpublished.contains(&name)
                || folders::has_data_files(&folder)
                    .with_context(|| format!("cannot read {}", folder.display()))?;
            let mut placement = Placement::new(table, name, vec![layout]);
            placement.exists = folder.is_dir();
            if has_files && placement.table.schema.key.is_none() {
                placement.keyless_with_rows =
                    unpublished.contains(&placement.name) || folders::has_rows(&folder)?;
            } else if has_files {
                let warning = format!(
                    "{} has files already; the new ones go beside them, and readers see both",
                    folder.display()
                );
                placement.warnings.push(warning);
            }
            Ok(placement)
        };
        block_in_place(|| tables.iter().map(place).collect())
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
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
    async fn open(
        &mut self,
        placements: &[Placement],
        parallelism: usize,
    ) -> Result<(Box<dyn Load>, Vec<Box<dyn Writer>>)> {
        let staging = block_in_place(|| Staging::begin(&self.root))
            .with_context(|| format!("cannot write to {}", self.location()))?;
        Ok(Arc::new(Output::new(staging, self.format, placements)).open(parallelism))
    }
}
