//! Makes one file of several, with their values as they are stored.

use std::fs::File;
use std::io::{BufReader, Write};

use anyhow::{Context, Result};
use millrace_model::Diagnostic;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;

use super::Format;
use super::parquet::{FORMAT_VERSION, Parquet, VERSION_KEY};

const ROW_GROUP_BYTES: usize = 32 << 20;

/// A file that is being made of others with the same [`Format::layout`].
pub(crate) enum Merger<'a> {
    Parquet(Box<ParquetMerger>),
    Text { format: &'a Format, output: File, has_header: bool },
}

impl Format {
    /// Is equal for files whose rows can be in one.
    pub(crate) fn layout(&self, file: File) -> Result<String> {
        match self {
            Format::Parquet(_) => {
                let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
                let notes =
                    reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
                let version = notes
                    .filter(|note| note.key == VERSION_KEY)
                    .find_map(|note| note.value.as_ref()?.parse().ok());
                Diagnostic::check_format("it", version, FORMAT_VERSION)?;
                Ok(format!("{:?}", reader.parquet_schema().root_schema()))
            }
            Format::Csv(csv) => Ok(format!("{:?}", csv.names(&mut BufReader::new(file))?)),
            Format::Jsonl => Ok(String::new()),
        }
    }

    pub(crate) fn merger(&self, output: File) -> Merger<'_> {
        match self {
            Format::Parquet(parquet) => Merger::Parquet(Box::new(ParquetMerger {
                format: *parquet,
                output: Some(output),
                writer: None,
            })),
            format => Merger::Text { format, output, has_header: false },
        }
    }
}

impl Merger<'_> {
    pub(crate) fn append(&mut self, file: File) -> Result<()> {
        match self {
            Merger::Parquet(merger) => merger.append(file),
            Merger::Text { format, output, has_header } => {
                let mut input = BufReader::new(file);
                if let Format::Csv(csv) = format
                    && std::mem::replace(has_header, true)
                {
                    csv.names(&mut input)?;
                }
                Ok(std::io::copy(&mut input, output).map(drop)?)
            }
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        match self {
            Merger::Parquet(merger) => merger.finish(),
            Merger::Text { mut output, .. } => Ok(output.flush()?),
        }
    }
}

pub(crate) struct ParquetMerger {
    format: Parquet,
    /// Until the first file has given the columns.
    output: Option<File>,
    writer: Option<ArrowWriter<File>>,
}

impl ParquetMerger {
    fn append(&mut self, file: File) -> Result<()> {
        let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
        let (schema, stored_schema) = (reader.schema().clone(), reader.parquet_schema().clone());
        let mut batches = reader.build()?.peekable();
        if let Some(output) = self.output.take() {
            let first_rows = batches.peek().and_then(|rows| rows.as_ref().ok());
            let options = ArrowWriterOptions::new()
                .with_properties(self.format.properties(first_rows)?)
                .with_parquet_schema(stored_schema);
            self.writer = Some(ArrowWriter::try_new_with_options(output, schema, options)?);
        }
        let writer = self.writer.as_mut().context("the merged file is not open")?;
        for rows in batches {
            writer.write(&rows?)?;
            if writer.memory_size() > ROW_GROUP_BYTES {
                writer.flush()?;
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        Ok(self.writer.map(ArrowWriter::close).transpose().map(drop)?)
    }
}
