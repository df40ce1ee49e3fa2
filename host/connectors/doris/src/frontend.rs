//! A frontend's MySQL port.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use millrace_model::{Diagnostic, TableId};
use millrace_sql::ALTER_BY_HAND;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error, OptsBuilder, Row, Value};
use tokio::sync::Mutex;

use crate::kind::{Kind, literal};
use crate::layout::{Field, Stored};
use crate::settings::Settings;
use crate::{Dialect, QUOTE};

/// A row's texts by their columns' names, without its NULLs.
type Record = BTreeMap<String, String>;

/// Long enough to read or rebuild a whole table.
const SESSION: &str = "SET query_timeout = 259200";
/// A follower may lag, and must not show an older checkpoint or lease than the leader has. Doris has the first of these
/// variables, and StarRocks the second. Older servers have neither.
const CONSISTENT_READS: [(&str, &str); 2] =
    [("enable_strong_consistency_read", "true"), ("follower_query_forward_mode", "'leader'")];
/// Doris takes names beyond ASCII only with this.
const UNICODE_NAMES: &str = "enable_unicode_name_support";

pub(crate) struct Frontend {
    pub(crate) location: String,
    dialect: Dialect,
    alter_timeout: Duration,
    /// The server's `lower_case_table_names`: 1 stores the names of tables in lower case, and 2 only compares them so.
    name_case: u8,
    has_unicode_switch: bool,
    conn: Mutex<Conn>,
}

fn reason(error: &Error) -> String {
    if let Error::Server(server_error) = error {
        server_error.message.clone()
    } else {
        error.to_string()
    }
}

fn cells(row: Row) -> Vec<Option<Vec<u8>>> {
    row.unwrap()
        .into_iter()
        .map(|value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None })
        .collect()
}

impl Frontend {
    /// To the first that answers.
    pub(crate) async fn connect(settings: &Settings) -> Result<Self> {
        let (product, mut failure) =
            (if settings.dialect == Dialect::Doris { "Doris" } else { "StarRocks" }, String::new());
        let names = Vec::from_iter(
            settings.query_servers.iter().map(|(host, port)| format!("{host}:{port}")),
        );
        let location = format!("{product} at {}", names.join(","));
        for (host, port) in &settings.query_servers {
            let admitted = millrace_net::admitted(host, *port)
                .await
                .map_err(|error| error.at(settings.location))?;
            // With the last three, the driver asks for none of MySQL's own variables.
            let options =
                OptsBuilder::default()
                    .ip_or_hostname(host)
                    .tcp_port(*port)
                    .resolved_ips(admitted.map(|addresses| {
                        Vec::from_iter(addresses.iter().map(|address| address.ip()))
                    }))
                    .user(Some(&settings.username))
                    .pass(settings.password.as_ref())
                    .tcp_keepalive(Some(Duration::from_secs(60)))
                    .init(vec![SESSION])
                    .prefer_socket(false)
                    .max_allowed_packet(Some(1 << 30))
                    .wait_timeout(Some(28800));
            match tokio::time::timeout(settings.connect_timeout, Conn::new(options)).await {
                Ok(Ok(conn)) => {
                    let frontend = Frontend {
                        name_case: 0,
                        has_unicode_switch: false,
                        location,
                        dialect: settings.dialect,
                        alter_timeout: settings.alter_timeout,
                        conn: conn.into(),
                    };
                    return frontend.adapted().await;
                }
                Ok(Err(error)) => failure = reason(&error),
                Err(_) => failure = format!("no answer in {:?}", settings.connect_timeout),
            }
        }
        Err(Diagnostic::new(format!("cannot connect to {location}: {failure}"))
            .help("check `jdbc-url`, `username` and `password`")
            .at(settings.location)
            .retryable()
            .into())
    }

    async fn adapted(mut self) -> Result<Self> {
        let variables = self.query("SHOW VARIABLES").await?;
        let variable = |name: &str| {
            variables
                .iter()
                .find(|row| row.get("Variable_name").is_some_and(|known| known == name))?
                .get("Value")
        };
        for (name, value) in CONSISTENT_READS.iter().filter(|(name, _)| variable(name).is_some()) {
            self.query(&format!("SET {name} = {value}")).await?;
        }
        // StarRocks shows the variable only for MySQL's drivers.
        let name_case =
            variable("lower_case_table_names").filter(|_| self.dialect == Dialect::Doris);
        self.name_case = name_case.and_then(|value| value.parse().ok()).unwrap_or(0);
        self.has_unicode_switch = variable(UNICODE_NAMES).is_some();
        Ok(self)
    }

    /// As the server spells it.
    pub(crate) fn stored_id(&self, id: &TableId) -> TableId {
        if self.name_case == 1 { self.compared(id) } else { id.clone() }
    }

    /// Equal for the names that the server takes for one table.
    pub(crate) fn compared(&self, id: &TableId) -> TableId {
        match self.name_case {
            0 => id.clone(),
            _ => TableId::new(&id.database, id.table.to_lowercase()),
        }
    }

    pub(crate) async fn query(&self, query: &str) -> Result<Vec<Record>> {
        let rows: Vec<Row> = self
            .conn
            .lock()
            .await
            .query(query)
            .await
            .map_err(|error| anyhow::Error::msg(reason(&error)))?;
        let record = |row: Row| {
            let names = Vec::from_iter(
                row.columns_ref().iter().map(|column| column.name_str().into_owned()),
            );
            names
                .into_iter()
                .zip(cells(row))
                .filter_map(|(name, cell)| Some((name, String::from_utf8_lossy(&cell?).into())))
                .collect()
        };
        Ok(rows.into_iter().map(record).collect())
    }

    pub(crate) async fn stream(
        &self,
        query: &str,
        mut visit: impl FnMut(Vec<Option<Vec<u8>>>) -> Result<()>,
    ) -> Result<()> {
        let mut conn = self.conn.lock().await;
        let mut rows = conn.query_iter(query).await?;
        while let Some(row) = rows.next().await? {
            visit(cells(row))?;
        }
        Ok(())
    }

    /// A statement that changes `table`. The server's refusal is a [`Diagnostic`].
    pub(crate) async fn change(&self, table: &TableId, statement: &str) -> Result<()> {
        let mut conn = self.conn.lock().await;
        // With it, some versions refuse a space in a column's name, so it is on only where a name needs it.
        if self.has_unicode_switch {
            let is_needed = statement.split('`').skip(1).step_by(2).any(|name| !name.is_ascii());
            conn.query_drop(format!("SET {UNICODE_NAMES} = {is_needed}")).await?;
        }
        match conn.query_drop(statement).await {
            Err(error @ Error::Server(_)) => {
                let help = if reason(&error).contains("replication") {
                    "set `table.create.properties.replication_num`"
                } else {
                    ALTER_BY_HAND
                };
                Err(Diagnostic::new(format!(
                    "cannot change {table} in {}: {}",
                    self.location,
                    reason(&error)
                ))
                .help(help)
                .into())
            }
            result => Ok(result?),
        }
    }

    /// The table's latest schema change that the server runs in the background.
    async fn last_job(&self, id: &TableId) -> Result<Record> {
        let (database, table) =
            (QUOTE.name(&id.database), literal(Some(&self.stored_id(id).table)));
        let jobs = self
            .query(&format!("SHOW ALTER TABLE COLUMN FROM {database} WHERE TableName = {table}"))
            .await?;
        Ok(jobs
            .into_iter()
            .max_by_key(|job| job.get("JobId").and_then(|id| id.parse::<u64>().ok()))
            .unwrap_or_default())
    }

    /// Waits until the table has no schema change under way, and gives its last.
    pub(crate) async fn settle(&self, id: &TableId) -> Result<Record> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(20));
        loop {
            let job = self.last_job(id).await?;
            if job.get("State").is_none_or(|state| state == "FINISHED" || state == "CANCELLED") {
                return Ok(job);
            }
            if started.elapsed() > self.alter_timeout {
                bail!(
                    "the schema change of {id} has not ended within `table.schema-change.timeout`"
                );
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(2));
        }
    }

    pub(crate) async fn alter(&self, id: &TableId, clause: &str) -> Result<()> {
        let before = self.settle(id).await?;
        self.change(id, &format!("ALTER TABLE {} {clause}", QUOTE.table(id))).await?;
        let job = self.settle(id).await?;
        if job.get("State").is_some_and(|state| state == "CANCELLED")
            && job.get("JobId") != before.get("JobId")
        {
            let why = job.get("Msg").map_or("", String::as_str);
            return Err(Diagnostic::new(format!(
                "{} has cancelled the schema change of {id}: {why}",
                self.location
            ))
            .help(ALTER_BY_HAND)
            .into());
        }
        Ok(())
    }

    async fn names(&self, query: &str) -> Result<Vec<String>> {
        Ok(self
            .query(query)
            .await?
            .into_iter()
            .filter_map(|record| record.into_values().next())
            .collect())
    }

    pub(crate) async fn databases(&self) -> Result<Vec<String>> {
        self.names("SHOW DATABASES").await
    }

    pub(crate) async fn has_database(&self, name: &str) -> Result<bool> {
        Ok(self.databases().await?.iter().any(|database| database == name))
    }

    pub(crate) async fn tables(&self, database: &str) -> Result<Vec<String>> {
        self.names(&format!("SHOW TABLES FROM {}", QUOTE.name(database))).await
    }

    pub(crate) async fn exist(&self, ids: &[TableId]) -> Result<Vec<bool>> {
        let mut found = std::collections::HashSet::new();
        for database in self
            .databases()
            .await?
            .iter()
            .filter(|database| ids.iter().any(|id| id.database == **database))
        {
            found.extend(
                self.tables(database)
                    .await?
                    .into_iter()
                    .map(|table| self.compared(&TableId::new(database, table))),
            );
        }
        Ok(ids.iter().map(|id| found.contains(&self.compared(id))).collect())
    }

    pub(crate) async fn find(&self, id: &TableId) -> Result<Option<Stored>> {
        match self.exist(std::slice::from_ref(id)).await?[..] {
            [true] => self.describe(id).await.map(Some),
            _ => Ok(None),
        }
    }

    pub(crate) async fn describe(&self, id: &TableId) -> Result<Stored> {
        let records = self
            .query(&format!("DESC {} ALL", QUOTE.table(id)))
            .await
            .with_context(|| format!("cannot describe {id}"))?;
        let get = |record: &Record, name: &str| record.get(name).cloned().unwrap_or_default();
        let is_yes = |text: String| ["yes", "true"].contains(&&*text.to_lowercase());
        let model = records.first().map(|first| get(first, "IndexKeysType")).unwrap_or_default();
        // An empty line comes before the columns of each rollup.
        let columns =
            records.iter().take_while(|record| !get(record, "Field").is_empty()).map(|record| {
                // Doris's `Type` leaves out the digits of some decimals.
                let shown =
                    record.get("InternalType").cloned().unwrap_or_else(|| get(record, "Type"));
                // `DESC` has spellings that `CREATE` need not take.
                let (kind, declared) = match Kind::parse(&shown) {
                    Kind::DateTime(_) if self.dialect == Dialect::StarRocks => {
                        (Kind::DateTime(6), "DATETIME".into())
                    }
                    Kind::Other => (Kind::Other, shown),
                    kind => (kind, kind.to_string()),
                };
                Field {
                    name: get(record, "Field"),
                    kind,
                    declared,
                    nullable: is_yes(get(record, "Null")),
                    is_key: is_yes(get(record, "Key")) && model != "DUP_KEYS",
                    comment: String::new(),
                    default: record.get("Default").cloned(),
                }
            });
        Ok(Stored { columns: columns.collect(), aggregates: model == "AGG_KEYS" })
    }
}
