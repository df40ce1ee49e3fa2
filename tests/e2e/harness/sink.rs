//! Each kind of sink, with a reader that is not ours.

use std::process::Command;

use super::{Job, SOURCE, Server, TARGET};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sink {
    MySql,
    Postgres,
    Sqlite,
    Parquet,
    Csv,
    Jsonl,
    /// Parquet in a bucket.
    S3,
    Kafka,
    Iceberg,
    /// Iceberg in a bucket, behind a REST catalog.
    Rest,
    Doris,
    StarRocks,
}

/// Rows on lines, columns separated by spaces.
#[track_caller]
pub fn psql(sql: &str) -> String {
    let mut client = Command::new("psql");
    client.args([
        "-XAtq",
        "-F",
        " ",
        "-h",
        "127.0.0.1",
        "-U",
        "postgres",
        "-v",
        "ON_ERROR_STOP=1",
        "-p",
        &variable("POSTGRES_PORT"),
        "-c",
        sql,
    ]);
    let output = client.env("PGOPTIONS", "-c datestyle=ISO -c timezone=UTC").output().unwrap();
    assert!(output.status.success(), "{}\nin {sql}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

pub fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run the tests with ./dev test"))
}

pub fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(|line| line.replace('\t', " ")).collect();
    lines.sort();
    lines
}

impl Sink {
    /// Its keys for a pipeline file, in flow style. The job's name stands for `${JOB}`.
    pub fn keys(self) -> String {
        match self {
            Sink::MySql => TARGET.keys(),
            Sink::Postgres => format!(
                "type: postgres, hostname: 127.0.0.1, port: {}, username: postgres, database: postgres",
                std::env::var("PGBOUNCER_PORT").unwrap_or_else(|_| variable("POSTGRES_PORT"))
            ),
            Sink::Sqlite => "type: sqlite, path: out.db".into(),
            Sink::Parquet => "type: parquet, path: lake".into(),
            Sink::Csv => "type: csv, path: lake, null-text: <null>".into(),
            Sink::Jsonl => "type: jsonl, path: lake".into(),
            Sink::S3 => format!(
                "type: parquet, path: 's3://lake/${{JOB}}', s3.endpoint: 'http://127.0.0.1:{}', s3.access-key: millrace, s3.secret-key: '${{S3_SECRET}}'",
                variable("S3_PORT")
            ),
            Sink::Kafka => format!(
                "type: kafka, properties.bootstrap.servers: '127.0.0.1:{}', partition.strategy: hash-by-key, topic.partitions: 2",
                variable("KAFKA_PORT")
            ),
            Sink::Iceberg => {
                "type: iceberg, catalog.properties.type: sql, catalog.properties.warehouse: lake"
                    .into()
            }
            Sink::Rest => format!(
                "type: iceberg, catalog.properties.type: rest, catalog.properties.uri: 'http://127.0.0.1:{}', \
                 catalog.properties.credential: 'me:s&cret', catalog.properties.s3.endpoint: 'http://127.0.0.1:{}', \
                 catalog.properties.s3.access-key-id: millrace, catalog.properties.s3.secret-access-key: '${{S3_SECRET}}'",
                variable("CATALOG_PORT"),
                variable("S3_PORT")
            ),
            Sink::Doris | Sink::StarRocks => {
                let (kind, key) = if self == Sink::Doris {
                    ("DORIS", "fenodes")
                } else {
                    ("STARROCKS", "load-url")
                };
                let [query, http] = ["QUERY", "HTTP"].map(|end| variable(&format!("{kind}_{end}")));
                format!(
                    "type: {kind}, {key}: '{http}', jdbc-url: 'jdbc:mysql://{query}', username: root, table.create.properties.replication_num: 1"
                )
            }
        }
    }

    /// The options under which it holds every value.
    pub fn exact_options(self) -> &'static [&'static str] {
        match self {
            Sink::Postgres => &["zero-dates: text", "times: interval", "nul-bytes: bytea"],
            Sink::Sqlite => &["big-unsigned: text"],
            Sink::Parquet | Sink::S3 => &["zero-dates: text", "times: text"],
            Sink::Kafka => &["properties.max.request.size: 90000000"],
            Sink::Iceberg | Sink::Rest | Sink::Doris | Sink::StarRocks => &["zero-dates: text"],
            Sink::MySql | Sink::Csv | Sink::Jsonl => &[],
        }
    }

    pub fn is_files(self) -> bool {
        matches!(self, Sink::Parquet | Sink::Csv | Sink::Jsonl | Sink::S3)
    }

    pub fn is_iceberg(self) -> bool {
        matches!(self, Sink::Iceberg | Sink::Rest)
    }

    pub fn is_warehouse(self) -> bool {
        matches!(self, Sink::Doris | Sink::StarRocks)
    }

    /// It refuses the changes of a table without a key.
    pub fn needs_keys(self) -> bool {
        self.is_iceberg() || self.is_warehouse()
    }

    /// A name for a database that no other sink's test uses, and that is gone from the target.
    pub fn database(self, stem: &str) -> String {
        let name = format!("{stem}_{self:?}").to_lowercase();
        match self {
            Sink::MySql => TARGET.drop(&name),
            Sink::Postgres => drop(psql(&format!("DROP SCHEMA IF EXISTS {name} CASCADE"))),
            // These keep what earlier tests have left, so the name is a new one.
            Sink::Kafka | Sink::Rest | Sink::Doris | Sink::StarRocks => {
                return format!("{name}{}", std::process::id());
            }
            _ => {}
        }
        name
    }

    #[track_caller]
    pub fn assert_equals(self, job: &Job, source: Server, databases: &[String]) {
        match self {
            Sink::MySql => {
                databases.iter().for_each(|database| TARGET.assert_equals(source, database))
            }
            _ => drop(
                job.read(
                    "compare",
                    self,
                    &[&source.port()]
                        .into_iter()
                        .chain(databases)
                        .map(String::as_str)
                        .collect::<Vec<_>>(),
                ),
            ),
        }
    }

    /// A table's present rows, sorted. `key` is needed for a change log.
    #[track_caller]
    pub fn rows(
        self,
        job: &Job,
        (database, table): (&str, &str),
        columns: &str,
        key: &str,
    ) -> Vec<String> {
        sorted(&match self {
            Sink::MySql => TARGET.sql(&format!("SELECT {columns} FROM {database}.{table}")),
            _ => job.read("rows", self, &[database, table, columns, key]),
        })
    }

    /// A job that reads the binlog from `SOURCE`, in batch mode under `evolve`.
    pub fn following(self, tables: &str, options: &str, rules: &str) -> Job {
        let pipeline = "pipeline: { parallelism: 2, execution.runtime-mode: BATCH, restart-attempts: 0, schema.change.behavior: evolve }";
        Job::following(
            &SOURCE.keys(),
            tables,
            &format!("{}, {options}", self.keys()),
            &format!("{rules}\n{pipeline}"),
        )
    }

    pub fn snapshot(self, tables: &str, options: &str, rules: &str) -> Job {
        Job::new(tables, &format!("{}, {options}", self.keys()), rules)
    }
}
