//! The file formats.

mod appender;
mod csv;
mod encodings;
mod jsonl;
mod merge;
mod parquet;
mod row_groups;

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use arrow_schema::DataType;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_model::{
    AnyKey, Column, Diagnostic, LogicalType, Options, OutlineColumn, Schema, Sieve, Value,
};

use self::appender::Appender;
use self::csv::Csv;
use self::parquet::Parquet;
use self::row_groups::RowGroups;
pub(crate) use self::row_groups::Turn;

/// Takes one row's values, as texts.
pub(crate) type Visit<'a> = dyn FnMut(Vec<Option<Vec<u8>>>) -> Result<()> + 'a;

#[derive(Clone, Copy)]
pub enum FileType {
    Parquet,
    Csv,
    Jsonl,
}

#[derive(Clone)]
pub(crate) enum Format {
    Parquet(Parquet),
    Csv(Csv),
    Jsonl,
}

/// Rows that a file is sure to take.
pub(crate) enum Prepared {
    Columns(RecordBatch),
    Text(Vec<u8>),
}

/// A file that is being written.
pub(crate) enum Encoder {
    Parquet(Box<RowGroups>),
    Text { file: Appender, bytes: usize },
}

impl FileType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            FileType::Parquet => "parquet",
            FileType::Csv => "csv",
            FileType::Jsonl => "jsonl",
        }
    }

    pub(crate) fn keys(self) -> &'static [&'static dyn AnyKey] {
        match self {
            FileType::Parquet => Parquet::KEYS,
            FileType::Csv => Csv::KEYS,
            FileType::Jsonl => &[],
        }
    }
}

impl Format {
    pub(crate) fn read(file_type: FileType, options: &Options) -> Result<Self, Diagnostic> {
        Ok(match file_type {
            FileType::Parquet => Format::Parquet(Parquet::read(options)?),
            FileType::Csv => Format::Csv(Csv::read(options)?),
            FileType::Jsonl => Format::Jsonl,
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Format::Parquet(_) => "Parquet",
            Format::Csv(_) => "CSV",
            Format::Jsonl => "JSON Lines",
        }
    }

    pub(crate) fn extension(&self) -> &'static str {
        match self {
            Format::Parquet(_) => "parquet",
            Format::Csv(_) => "csv",
            Format::Jsonl => "jsonl",
        }
    }

    /// The files' columns, a line each.
    pub(crate) fn describe(&self, schema: &Schema) -> String {
        let in_text = |column: &Column| {
            let kind = if is_bytes(column) {
                "BASE64".into()
            } else if column.data_type.encoding().is_some() {
                "TEXT".into()
            } else {
                column.data_type.to_string()
            };
            OutlineColumn { name: column.name.clone(), r#type: kind, nullable: column.nullable }
        };
        let columns = match self {
            Format::Parquet(parquet) => millrace_columnar::outline(&parquet.mapping.schema(schema)),
            Format::Csv(_) | Format::Jsonl => schema.columns.iter().map(in_text).collect(),
        };
        let lines = columns.iter().map(|column| {
            format!(
                "{} {}{}",
                column.name,
                column.r#type,
                if column.nullable { "" } else { " NOT NULL" }
            )
        });
        lines.collect::<Vec<_>>().join("\n")
    }

    pub(crate) fn start(&self, path: PathBuf, schema: &Schema) -> Result<Encoder> {
        let (mut file, mut header) = (Appender::create(path)?, Vec::new());
        match self {
            Format::Parquet(parquet) => {
                let groups = RowGroups::new(file, parquet.mapping.schema(schema), *parquet)?;
                return Ok(Encoder::Parquet(Box::new(groups)));
            }
            Format::Csv(csv) => header = csv.header(schema),
            Format::Jsonl => {}
        }
        file.write_all(&header)?;
        file.flush()?;
        Ok(Encoder::Text { file, bytes: header.len() })
    }

    /// Also gives the number of values that the options have changed.
    pub(crate) fn prepare(&self, schema: &Schema, rows: &RecordBatch) -> Result<(Prepared, u64)> {
        Ok(match self {
            Format::Parquet(parquet) => parquet
                .prepare(schema, rows)
                .map(|(rows, altered)| (Prepared::Columns(rows), altered))?,
            Format::Csv(csv) => (Prepared::Text(csv.lines(schema, rows)), 0),
            Format::Jsonl => (Prepared::Text(jsonl::lines(schema, rows)?), 0),
        })
    }

    /// Columns are found by name. One that the file lacks is NULL.
    pub(crate) fn scan(
        &self,
        file: File,
        schema: &Schema,
        sieve: Option<&Arc<Sieve>>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let mut decoded = |mut cells: Vec<Option<Vec<u8>>>| {
            for (cell, _) in
                cells.iter_mut().zip(&schema.columns).filter(|(_, column)| is_bytes(column))
            {
                *cell = cell.take().map(|text| BASE64.decode(&text).unwrap_or(text));
            }
            visit(cells)
        };
        match self {
            Format::Parquet(_) => parquet::scan(file, schema, sieve, visit),
            Format::Csv(csv) => csv.scan(BufReader::new(file), schema, &mut decoded),
            Format::Jsonl => jsonl::scan(BufReader::new(file), schema, &mut decoded),
        }
    }

    pub(crate) fn outline(&self, file: File) -> Result<Vec<OutlineColumn>> {
        let names = match self {
            Format::Parquet(_) => return parquet::outline(file),
            Format::Csv(csv) => csv.names(&mut BufReader::new(file))?,
            Format::Jsonl => jsonl::names(BufReader::new(file))?,
        };
        Ok(names
            .into_iter()
            .map(|name| OutlineColumn { name, r#type: "TEXT".into(), nullable: true })
            .collect())
    }

    pub(crate) fn as_stored(&self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        if let Format::Parquet(parquet) = self {
            parquet.mapping.as_stored(data_type, text);
        }
    }
}

impl Encoder {
    pub(crate) fn append(&mut self, rows: &Prepared, turn: Turn) -> Result<()> {
        match (&mut *self, rows) {
            (Encoder::Parquet(writer), Prepared::Columns(rows)) => writer.append(rows, turn)?,
            (Encoder::Text { file, bytes }, Prepared::Text(text)) => {
                *bytes += file.write_all(text).map(|()| text.len())?
            }
            _ => anyhow::bail!("the rows are in another format than their file"),
        }
        Ok(self.file().flush()?)
    }

    fn file(&mut self) -> &mut Appender {
        match self {
            Encoder::Parquet(writer) => writer.file(),
            Encoder::Text { file, .. } => file,
        }
    }

    /// About how large the file would be if it ended here.
    pub(crate) fn size(&self) -> u64 {
        match self {
            Encoder::Parquet(writer) => writer.size() as u64,
            Encoder::Text { bytes, .. } => *bytes as u64,
        }
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        if let Encoder::Parquet(writer) = self { writer.buffered_bytes() } else { 0 }
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        if let Encoder::Parquet(writer) = self {
            writer.end_group()?;
        }
        Ok(self.file().flush()?)
    }

    pub(crate) fn finish(self) -> Result<()> {
        let mut file = match self {
            Encoder::Parquet(writer) => writer.finish()?,
            Encoder::Text { file, .. } => file,
        };
        Ok(file.flush()?)
    }
}

fn is_bytes(column: &Column) -> bool {
    column.data_type.arrow() == DataType::Binary
}

/// A value in a text file: bytes in base64, a float in its shortest exact form, all else as MySQL prints it.
fn write_plain(out: &mut Vec<u8>, value: Value) {
    match value {
        Value::Bytes(bytes) => out.extend(BASE64.encode(bytes).bytes()),
        Value::Float(float) => out.extend(format!("{float:?}").bytes()),
        other => other.write_text(out),
    }
}
