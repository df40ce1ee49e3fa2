//! A Parquet file whose columns are encoded on several cores at once.

use anyhow::{Result, ensure};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::file::writer::SerializedFileWriter;
use rayon::prelude::*;

use super::Appender;
use super::encodings::SAMPLE_ROWS;
use super::parquet::Parquet;

/// Readers share a file out by its row groups, so rows that compress to little must not all go in one.
const GROUP_ROWS: usize = 1 << 20;
/// Fewer rows are encoded in less time than it takes to wake another thread.
const SHARED_ROWS: usize = 1024;

/// Where an append stands among its writer's other work.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    /// The log's only writer may use every core. A copy has `parallelism` writers of one thread each.
    pub(crate) is_only_writer: bool,
    /// The writer's last append was to this file too, or it has no other.
    pub(crate) is_uninterrupted: bool,
}

pub(crate) struct RowGroups {
    file: SerializedFileWriter<Appender>,
    format: Parquet,
    /// Has the columns' encodings, once a row group has begun with enough rows to choose them.
    chosen: Option<ArrowRowGroupWriterFactory>,
    schema: SchemaRef,
    /// Those of the open row group. No column is nested, so each has one.
    columns: Vec<ArrowColumnWriter>,
    rows: usize,
}

impl RowGroups {
    pub(super) fn new(file: Appender, schema: SchemaRef, format: Parquet) -> Result<Self> {
        let (file, _) = ArrowWriter::try_new(file, schema.clone(), Some(format.properties(None)?))?
            .into_serialized_writer()?;
        Ok(RowGroups { file, format, chosen: None, schema, columns: Vec::new(), rows: 0 })
    }

    /// Delta encodings take memory from the start, so files that take turns would end each other's row groups.
    fn begin_group(&mut self, first_rows: &RecordBatch, is_uninterrupted: bool) -> Result<()> {
        let format =
            if is_uninterrupted { self.format } else { self.format.with_plain_encodings() };
        let factory = match self.chosen.take_if(|_| is_uninterrupted) {
            Some(factory) => factory,
            // A factory takes its properties from a file, but its columns fit any with their schema.
            None => {
                let properties = Some(format.properties(Some(first_rows))?);
                ArrowWriter::try_new(std::io::sink(), self.schema.clone(), properties)?
                    .into_serialized_writer()?
                    .1
            }
        };
        self.columns = factory.create_column_writers(self.file.flushed_row_groups().len())?;
        self.chosen =
            Some(factory).filter(|_| is_uninterrupted && first_rows.num_rows() >= SAMPLE_ROWS);
        Ok(())
    }

    pub(super) fn append(&mut self, rows: &RecordBatch, turn: Turn) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let is_fitting = rows.num_columns() == self.schema.fields().len();
        ensure!(is_fitting, "the rows have other columns than their file");
        if self.rows == 0 {
            self.begin_group(rows, turn.is_uninterrupted)?;
        }
        let fields = self.schema.fields();
        let encode = |(index, column): (usize, &mut ArrowColumnWriter)| {
            let leaves = compute_leaves(&fields[index], rows.column(index))?;
            leaves.iter().try_for_each(|leaf| column.write(leaf))
        };
        if turn.is_only_writer && rows.num_rows() >= SHARED_ROWS {
            self.columns.par_iter_mut().enumerate().with_max_len(1).try_for_each(encode)?;
        } else {
            self.columns.iter_mut().enumerate().try_for_each(encode)?;
        }
        self.rows += rows.num_rows();
        if self.rows >= GROUP_ROWS { self.end_group() } else { Ok(()) }
    }

    pub(super) fn end_group(&mut self) -> Result<()> {
        if std::mem::take(&mut self.rows) == 0 {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for column in self.columns.drain(..) {
            column.close()?.append_to_row_group(&mut group)?;
        }
        group.close()?;
        Ok(())
    }

    pub(super) fn file(&mut self) -> &mut Appender {
        self.file.inner_mut()
    }

    /// With an estimate for the open row group.
    pub(super) fn size(&self) -> usize {
        let open = self.columns.iter().map(ArrowColumnWriter::get_estimated_total_bytes);
        self.file.bytes_written() + open.sum::<usize>()
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.columns.iter().map(ArrowColumnWriter::memory_size).sum()
    }

    pub(super) fn finish(mut self) -> Result<Appender> {
        self.end_group()?;
        Ok(self.file.into_inner()?)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int32Array, StringArray};
    use arrow_select::concat::concat_batches;
    use millrace_model::Options;
    use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

    use super::*;

    #[test]
    fn rows_keep_their_order_across_threads_and_groups() {
        let count = GROUP_ROWS + 5000;
        let numbers = Int32Array::from_iter_values(0..count as i32);
        let texts = (0..count).map(|row| [Some("a"), None, Some("")][row % 3]);
        let columns: [(_, ArrayRef); 2] =
            [("number", Arc::new(numbers)), ("text", Arc::new(StringArray::from_iter(texts)))];
        let rows = RecordBatch::try_from_iter(columns).unwrap();

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let file = Appender::create(path.clone()).unwrap();
        let options = Options::new("the sink", Default::default(), Default::default(), Vec::new());
        let mut groups =
            RowGroups::new(file, rows.schema(), Parquet::read(&options).unwrap()).unwrap();
        let mut start = 0;
        for length in [0, 7, GROUP_ROWS - 7, 0, 3000, 2000] {
            groups
                .append(
                    &rows.slice(start, length),
                    Turn { is_only_writer: true, is_uninterrupted: true },
                )
                .unwrap();
            start += length;
        }
        groups.end_group().unwrap();
        std::io::Write::flush(&mut groups.finish().unwrap()).unwrap();

        let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
        let lengths = reader.metadata().row_groups().iter().map(|group| group.num_rows() as usize);
        assert_eq!(Vec::from_iter(lengths), [GROUP_ROWS, 5000]);
        let read = Vec::from_iter(reader.build().unwrap().map(Result::unwrap));
        assert!(concat_batches(rows.schema_ref(), &read).unwrap() == rows);
    }
}
