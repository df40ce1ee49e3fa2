//! SQL that shows a folder's files as a table of its present rows.

use arrow_schema::DataType;
use millrace_model::{Column, LogicalType, Placement, Schema, Views};

use crate::change_log::{COLUMNS, file_schema};
use crate::format::Format;

#[derive(Clone, Copy, PartialEq)]
enum Engine {
    DuckDb,
    Spark,
}

struct Subject<'a> {
    placement: &'a Placement,
    /// The folder, as readers name it.
    path: String,
    format: &'a Format,
    is_change_log: bool,
    shard_column: Option<&'a str>,
}

pub(crate) fn views(
    placement: &Placement,
    (root, format): (String, &Format),
    is_change_log: bool,
    shard_column: Option<&str>,
) -> Views {
    let subject = Subject {
        placement,
        path: format!("{root}/{}", placement.name),
        format,
        is_change_log,
        shard_column,
    };
    Views { duckdb: subject.duckdb(), spark: subject.spark() }
}

impl Engine {
    fn name(self, name: &str) -> String {
        let quote = if self == Engine::DuckDb { "\"" } else { "`" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    fn string(self, text: &str) -> String {
        match self {
            Engine::DuckDb => format!("'{}'", text.replace('\'', "''")),
            Engine::Spark => format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'")),
        }
    }

    /// A column of a text file, in its type. A value that the type cannot hold is an error.
    fn typed(self, column: &Column) -> String {
        use LogicalType::*;
        let (name, is_duckdb) = (self.name(&column.name), self == Engine::DuckDb);
        let kind = match column.data_type {
            Boolean | Year | Int { bits: ..=32, .. } | Int { signed: true, .. } => "BIGINT".into(),
            Int { .. } | Bit { .. } => "DECIMAL(20,0)".into(),
            Float | Double => "DOUBLE".into(),
            Decimal { precision: precision @ ..=38, scale } => {
                format!("DECIMAL({precision},{scale})")
            }
            Date => "DATE".into(),
            DateTime { .. } => if is_duckdb { "TIMESTAMP" } else { "TIMESTAMP_NTZ" }.into(),
            Timestamp { .. } => {
                return format!(
                    "CAST({name} || '+00' AS {})",
                    if is_duckdb { "TIMESTAMPTZ" } else { "TIMESTAMP" }
                );
            }
            Binary { .. } | Geometry { .. } | Vector { .. } => {
                return format!("{}({name})", if is_duckdb { "from_base64" } else { "unbase64" });
            }
            _ => return name,
        };
        format!("CAST({name} AS {kind})")
    }
}

/// Spark has no unsigned numbers, and reads each as the next wider type.
fn spark_type(data_type: &DataType) -> Option<String> {
    use DataType::*;
    let name = match data_type {
        Boolean => "BOOLEAN",
        Int8 => "TINYINT",
        Int16 | UInt8 => "SMALLINT",
        Int32 | UInt16 => "INT",
        Int64 | UInt32 => "BIGINT",
        UInt64 => "DECIMAL(20,0)",
        Float32 => "FLOAT",
        Float64 => "DOUBLE",
        Decimal128(precision, scale) => return Some(format!("DECIMAL({precision},{scale})")),
        Date32 => "DATE",
        Timestamp(_, None) => "TIMESTAMP_NTZ",
        Timestamp(..) => "TIMESTAMP",
        Utf8 => "STRING",
        Time64(_) => return None,
        _ => "BINARY",
    };
    Some(name.into())
}

impl Subject<'_> {
    fn schema(&self) -> &Schema {
        &self.placement.table.schema
    }

    /// The columns that a view reads: the table's own, and a change's operation and number.
    fn read_schema(&self) -> Schema {
        let unread = [COLUMNS[1], COLUMNS[3]];
        file_schema(self.schema(), self.is_change_log)
            .restricted(|column| !self.is_change_log || !unread.contains(&&*column.name))
    }

    fn list(columns: &Schema, item: impl Fn(&Column) -> String) -> String {
        Vec::from_iter(columns.columns.iter().map(item)).join(", ")
    }

    fn duckdb(&self) -> String {
        let (engine, read, id) = (Engine::DuckDb, self.read_schema(), &self.placement.table.id);
        let escaped = self
            .path
            .chars()
            .map(|mark| if "*?[".contains(mark) { format!("[{mark}]") } else { mark.into() });
        let files = engine.string(&format!(
            "{}/**/*.{}",
            String::from_iter(escaped),
            self.format.extension()
        ));
        let reader = match self.format {
            Format::Parquet(_) => {
                format!("read_parquet({files}, union_by_name = true, hive_partitioning = false)")
            }
            Format::Csv(csv) => {
                let [delimiter, null] = csv.marks().map(|text| engine.string(&text));
                format!(
                    "read_csv({files}, union_by_name = true, hive_partitioning = false, header = true, all_varchar = true, \
                     delim = {delimiter}, quote = '\"', escape = '\"', nullstr = {null}, allow_quoted_nulls = false)"
                )
            }
            Format::Jsonl => {
                let columns = Self::list(&read, |column| {
                    format!("{}: 'VARCHAR'", engine.string(&column.name))
                });
                format!(
                    "read_json({files}, format = 'newline_delimited', hive_partitioning = false, columns = {{{columns}}})"
                )
            }
        };
        // A column that DDL has just added is in no file yet.
        let nulls = Self::list(&read, |column| format!("NULL AS {}", engine.name(&column.name)));
        let files = format!("(FROM {reader}\n    UNION ALL BY NAME SELECT {nulls} WHERE false)");
        let (database, table) = (engine.name(&id.database), engine.name(&id.table));
        format!(
            "CREATE SCHEMA IF NOT EXISTS {database};\nCREATE OR REPLACE VIEW {database}.{table} AS\n{};",
            self.query(engine, &files)
        )
    }

    fn spark(&self) -> String {
        let (engine, read, id) = (Engine::Spark, self.read_schema(), &self.placement.table.id);
        let (source, types) = match self.format {
            Format::Parquet(parquet) => ("parquet", parquet.mapping.schema(&read).fields().iter().map(|field| spark_type(field.data_type())).collect()),
            Format::Jsonl => ("json", Some(vec!["STRING".to_owned(); read.columns.len()])),
            Format::Csv(_) => return "-- Spark reads CSV by position, and takes empty text for NULL. Use Parquet or JSON Lines.".into(),
        };
        let Some(types) = types else {
            return "-- Spark cannot read Parquet's TIME. Set `times: text` or `times: micros` on the sink.".into();
        };
        let columns = Vec::from_iter(
            read.columns
                .iter()
                .zip(types)
                .map(|(column, kind)| format!("{} {kind}", engine.name(&column.name))),
        );
        let escaped = self
            .path
            .replacen("s3://", "s3a://", 1)
            .chars()
            .map(|mark| if r"*?[]{}\".contains(mark) { format!(r"\{mark}") } else { mark.into() })
            .collect::<String>();
        // A temporary view has no database.
        let [name, files] =
            ["", "_files"].map(|end| engine.name(&format!("{}_{}{end}", id.database, id.table)));
        format!(
            "CREATE OR REPLACE TEMPORARY VIEW {files} ({})\nUSING {source} OPTIONS (path {}, pathGlobFilter '*.{}', recursiveFileLookup 'true');\n\
             CREATE OR REPLACE TEMPORARY VIEW {name} AS\n{};",
            columns.join(", "),
            engine.string(&escaped),
            self.format.extension(),
            self.query(engine, &files)
        )
    }

    /// `files` has all rows of the folder.
    fn query(&self, engine: Engine, files: &str) -> String {
        let name = |column: &Column| engine.name(&column.name);
        let values = Self::list(&self.read_schema(), |column| match self.format {
            Format::Parquet(_) => name(column),
            _ => format!("{} AS {}", engine.typed(column), name(column)),
        });
        if !self.is_change_log {
            return format!("SELECT {values} FROM {files}");
        }
        let voids = |truncation: &str| {
            format!(
                "SELECT coalesce(max(cut._sequence), -1) FROM log cut WHERE cut._op = 'truncate'{truncation}"
            )
        };
        let live = match self.shard_column.map(|column| engine.name(column)) {
            Some(shard) => format!(
                "_sequence > ({})\n    AND _sequence > ({})",
                voids(&format!(" AND cut.{shard} IS NULL")),
                voids(&format!(" AND cut.{shard} = log.{shard}"))
            ),
            None => format!("_sequence > ({})", voids("")),
        };
        let (columns, adds) =
            (Self::list(self.schema(), name), "_op IN ('snapshot', 'insert', 'update_after')");
        // Without a key, a row is there as often as it has been added and not removed.
        let (window, is_present) = match Vec::from_iter(
            self.schema().key_names().iter().map(|part| engine.name(part)),
        )
        .join(", ")
        {
            key if key.is_empty() => (
                format!(
                    "row_number() OVER (PARTITION BY {columns} ORDER BY _sequence) - sum(CASE WHEN {adds} THEN 1 ELSE -1 END) OVER (PARTITION BY {columns})"
                ),
                "_millrace_rank <= 0".into(),
            ),
            key => (
                format!("row_number() OVER (PARTITION BY {key} ORDER BY _sequence DESC)"),
                format!("_millrace_rank = 1 AND {adds}"),
            ),
        };
        format!(
            "WITH log AS (\n  SELECT {values} FROM {files}),\nranked AS (\n  SELECT *, {window} AS _millrace_rank\n  FROM log WHERE {live})\n\
             SELECT {columns} FROM ranked WHERE {is_present}"
        )
    }
}
