//! Rows to try a component on, from a file.

mod infer;
mod jsonl;
mod near_miss;
mod parquet;
mod spreadsheet;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use arrow_array::{ArrayRef, RecordBatch};
use encoding_rs::Encoding;
use millrace_model::{
    Cells, Column, Diagnostic, Index, IndexPart, LogicalType, Schema, Table, TableId, arrow_schema,
    record_batch,
};

use crate::text::decode;

/// One row's values as [`millrace_model::Value::cell`] gives them.
pub type Texts = Vec<Option<Vec<u8>>>;

pub struct Sample {
    pub table: Table,
    /// With its text in UTF-8.
    pub rows: RecordBatch,
}

/// A file's content, before it has types.
pub(crate) struct Sheet {
    pub(crate) columns: Vec<SheetColumn>,
    /// An empty cell cannot be told from NULL.
    pub(crate) is_csv: bool,
    /// The comma in a number is its decimal point.
    has_decimal_commas: bool,
}

#[derive(Default)]
pub(crate) struct SheetColumn {
    pub(crate) name: String,
    /// Where the file tells it.
    data_type: Option<LogicalType>,
    /// The file marks each value as a string, so none is a number.
    is_quoted: bool,
    cells: Texts,
}

impl Sample {
    /// `types` are those of some columns; the others get theirs from their values.
    pub fn read(
        path: &Path,
        encoding: &'static Encoding,
        id: TableId,
        types: &[(String, LogicalType)],
        key: &[String],
    ) -> Result<Sample> {
        let sheet = Sheet::read(path, encoding)?;
        let find = |name: &String| {
            let names = || {
                Vec::from_iter(sheet.columns.iter().map(|column| column.name.as_str())).join(", ")
            };
            let found = sheet
                .columns
                .iter()
                .position(|column| column.name.to_lowercase() == name.to_lowercase());
            found.ok_or_else(|| {
                Diagnostic::new(format!("{} has no column `{name}`", path.display()))
                    .help(format!("its columns are {}", names()))
            })
        };
        let mut chosen =
            Vec::from_iter(sheet.columns.iter().map(|column| column.data_type.clone()));
        for (name, data_type) in types {
            chosen[find(name)?] = Some(data_type.clone());
        }
        let (mut schema, mut arrays) = (Schema::default(), Vec::new());
        for (given, data_type) in sheet.columns.iter().zip(chosen) {
            let context = || format!("cannot read {}", path.display());
            let data_type =
                data_type.map_or_else(|| sheet.infer(given), Ok).with_context(context)?;
            let column = Column::new(&given.name, data_type, true);
            let array = sheet.parse(given, &column).with_context(context)?;
            schema.columns.push(Column { nullable: array.null_count() > 0, ..column });
            arrays.push(array);
        }
        let parts = key
            .iter()
            .map(|name| Ok(IndexPart::whole(&sheet.columns[find(name)?].name)))
            .collect::<Result<Vec<_>>>()?;
        schema.key = (!parts.is_empty()).then(|| Index::primary(parts));
        let rows = record_batch(&arrow_schema(&schema), arrays, sheet.rows())?;
        Ok(Sample { table: Table { id, schema }, rows })
    }

    pub fn texts(&self) -> Vec<Texts> {
        texts(self.rows.columns(), &self.table.schema.columns, self.rows.num_rows())
    }
}

pub(crate) fn texts(arrays: &[ArrayRef], columns: &[Column], rows: usize) -> Vec<Texts> {
    let cells = Vec::from_iter(
        arrays.iter().zip(columns).map(|(array, column)| Cells::new(array, &column.data_type)),
    );
    (0..rows).map(|row| cells.iter().map(|column| column.get(row).cell()).collect()).collect()
}

impl Sheet {
    pub(crate) fn read(path: &Path, encoding: &'static Encoding) -> Result<Sheet> {
        let read = || -> Result<Sheet> {
            let (bytes, extension) = (
                fs::read(path)?,
                path.extension().unwrap_or_default().to_string_lossy().to_lowercase(),
            );
            let plain = |columns| Sheet { columns, is_csv: false, has_decimal_commas: false };
            let sheet = match extension.as_str() {
                _ if bytes.starts_with(b"PK\x03\x04") => {
                    bail!(Diagnostic::new("it is a workbook or an archive").help("save it as CSV"))
                }
                "parquet" => plain(parquet::read(fs::File::open(path)?)?),
                "jsonl" | "ndjson" => plain(jsonl::read(&decode(&bytes, encoding)?)?),
                "csv" | "tsv" | "txt" => spreadsheet::read(&decode(&bytes, encoding)?)?,
                _ => bail!(
                    Diagnostic::new("its name does not tell its format")
                        .help("end it in .csv, .tsv, .jsonl or .parquet")
                ),
            };
            let names =
                Vec::from_iter(sheet.columns.iter().map(|column| column.name.to_lowercase()));
            match (1..names.len()).find(|&index| names[..index].contains(&names[index])) {
                _ if names.is_empty() => bail!("it has no columns"),
                Some(index) => bail!("it has two columns named `{}`", names[index]),
                None => Ok(sheet),
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(crate) fn rows(&self) -> usize {
        self.columns.first().map_or(0, |column| column.cells.len())
    }
}
