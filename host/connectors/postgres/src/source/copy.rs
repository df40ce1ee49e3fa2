//! Reads a table's rows by COPY in the binary format.

use anyhow::{Context, Result, bail, ensure};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use millrace_model::{Diagnostic, ErrorKind, Table, arrow_schema};

use super::key::Key;
use super::values::{ColumnBuilder, finish_batch, is_printed};
use super::version::Identified;
use super::wire::{COPY_DATA, Mode, READY, ServerError, Wire};
use crate::sql::{QUOTE, printed, string};

const BATCH_ROWS: usize = 8192;
/// A batch ends with the row that takes it past this.
const BATCH_BYTES: usize = 2 << 20;
/// The signature, the flags and the length of an extension that there is not. The first row follows them.
const HEADER_BYTES: usize = 19;
const TRAILER: &[u8] = &[0xFF, 0xFF];
/// For a table, a schema and a column that do not exist.
const UNDEFINED: [&str; 3] = ["42P01", "3F000", "42703"];

/// A table with the SQL that reads it.
pub(super) struct Copier {
    pub(super) table: Table,
    pub(super) key: Key,
    arrow: SchemaRef,
    /// Up to and with WHERE, for rows named `source`.
    select: String,
    /// Gives whether the table is as planned, and how many pages its largest part has.
    check: String,
    pub(super) parts: u64,
}

/// One COPY whose rows are arriving.
pub(super) struct Copying {
    has_begun: bool,
    /// The rows of the last batch, which the next is likely to have too.
    expected_rows: usize,
}

impl Copier {
    /// The `unused` columns are NULL in every row.
    pub(super) fn new(table: &Table, unused: &[usize]) -> Result<Self> {
        let (key, Identified { identity, version, .. }) =
            (Key::of(table)?, Identified::of(&table.schema)?);
        let selected = table.schema.columns.iter().enumerate().map(|(index, column)| {
            match format!("source.{}", QUOTE.name(&column.name)) {
                _ if unused.contains(&index) => "NULL".into(),
                name if is_printed(column) => printed(&name),
                name => name,
            }
        });
        let list = |items: Vec<String>| format!("'{{{}}}'::oid[]", items.join(","));
        let parts = list(version.parts.iter().map(|part| part.oid.to_string()).collect());
        let files = list(version.parts.iter().map(|part| part.file.to_string()).collect());
        // The snapshot has the rows of a partition that has been attached since it was taken.
        let of_parts = if version.is_partitioned {
            format!("source.tableoid = ANY ({parts}) AND ")
        } else {
            String::new()
        };
        let (oid, numbers) =
            (identity.table, list(identity.columns.iter().map(u16::to_string).collect()));
        let names = Vec::from_iter(table.schema.columns.iter().map(|column| string(&column.name)))
            .join(", ");
        let leaves = if version.is_partitioned {
            format!("SELECT relid FROM pg_partition_tree({oid}) WHERE isleaf")
        } else {
            format!("SELECT {oid}::oid")
        };
        // These functions see the catalog as it is now, and not as the snapshot has it.
        let check = format!(
            "SELECT to_regclass({})::oid = {oid} AND ARRAY(SELECT pg_relation_filenode(part) FROM ({leaves}) parts(part)) @> {files} \
             AND ARRAY(SELECT (pg_identify_object_as_address('pg_class'::regclass, {oid}, number::int)).object_names[3] FROM unnest({numbers}) number) = ARRAY[{names}], \
             (SELECT max(pg_relation_size(part)) FROM unnest({parts}) part) / current_setting('block_size')::int",
            string(&QUOTE.table(&table.id))
        );
        let select = format!(
            "SELECT {} FROM {} source WHERE {of_parts}",
            Vec::from_iter(selected).join(", "),
            key.from
        );
        Ok(Copier {
            table: table.clone(),
            arrow: arrow_schema(&table.schema),
            key,
            select,
            check,
            parts: version.parts.len().max(1) as u64,
        })
    }

    /// Begins a transaction that holds DDL off the table, in an exported snapshot if one is named. Gives
    /// the pages of its largest part. Fails with [`ErrorKind::StalePlan`] if DDL has changed the table.
    pub(super) async fn begin(&self, wire: &mut Wire, snapshot: Option<&str>) -> Result<u64> {
        let import = snapshot
            .map(|name| format!("SET TRANSACTION SNAPSHOT {}; ", string(name)))
            .unwrap_or_default();
        let statements = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {import}LOCK {} IN ACCESS SHARE MODE; {}",
            self.key.from, self.check
        );
        match wire.query(&statements).await.map(|rows| rows.concat()).as_deref() {
            Ok([is_same, pages]) if is_same.as_deref() == Some("t") => {
                return Ok(pages.as_deref().unwrap_or("0").parse()?);
            }
            Err(error) if !UNDEFINED.contains(&ServerError::code_of(error)) => {
                bail!("cannot read {}: {error:#}", self.table.id)
            }
            _ => wire.query("ROLLBACK").await?,
        };
        Err(self.altered().into())
    }

    pub(super) fn altered(&self) -> Diagnostic {
        Diagnostic::new(format!("{} was altered while it was being read", self.table.id))
            .help("run the job again")
            .with_kind(ErrorKind::StalePlan)
    }

    /// Asks for the rows that meet `condition`. Their end ends the transaction.
    pub(super) async fn start(&self, wire: &mut Wire, condition: &str) -> Result<Copying> {
        let statements =
            format!("COPY ({}{condition}) TO STDOUT (FORMAT binary); COMMIT", self.select);
        wire.begin_copy(&statements, Mode::Queries)
            .await
            .with_context(|| format!("cannot read {}", self.table.id))?;
        Ok(Copying { has_begun: false, expected_rows: 0 })
    }

    /// One batch, and whether more may follow.
    pub(super) async fn read(
        &self,
        wire: &mut Wire,
        copying: &mut Copying,
    ) -> Result<(RecordBatch, bool)> {
        let columns = &self.table.schema.columns;
        let mut builders = Vec::from_iter(
            columns.iter().map(|column| ColumnBuilder::new(column, copying.expected_rows)),
        );
        let (mut rows, mut bytes) = (0, 0);
        while rows < BATCH_ROWS && bytes < BATCH_BYTES {
            let message = wire
                .incoming
                .next()
                .await
                .with_context(|| format!("cannot read {}", self.table.id))?;
            let skipped = match message.tag {
                READY => return Ok((finish_batch(&self.arrow, builders, rows)?, false)),
                COPY_DATA if std::mem::replace(&mut copying.has_begun, true) => 0,
                COPY_DATA => HEADER_BYTES,
                _ => continue,
            };
            let row = message.payload.get(skipped..).unwrap_or_default();
            if row != TRAILER {
                ensure!(
                    push_row(&mut builders, row).is_some(),
                    "the server sends a row of {} that does not fit its columns",
                    self.table.id
                );
                // A small number or a NULL takes more room in its column than in the message.
                (rows, bytes) = (rows + 1, bytes + row.len().max(8 * columns.len()));
            }
        }
        copying.expected_rows = rows;
        Ok((finish_batch(&self.arrow, builders, rows)?, true))
    }
}

/// The server sends each row as one message.
pub(super) fn push_row(builders: &mut [ColumnBuilder], row: &[u8]) -> Option<()> {
    let (count, mut rest) = row.split_first_chunk()?;
    (usize::from(u16::from_be_bytes(*count)) == builders.len()).then_some(())?;
    for builder in builders {
        let (length, after) = rest.split_first_chunk()?;
        rest = match usize::try_from(i32::from_be_bytes(*length)) {
            Ok(length) => {
                let (value, after) = after.split_at_checked(length)?;
                builder.push_binary(value)?;
                after
            }
            Err(_) => {
                builder.push_null();
                after
            }
        };
    }
    rest.is_empty().then_some(())
}
