//! The source's connection for queries, and the settings of all its sessions.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::position::parse_lsn;
use crate::connect::{Endpoint, Plainly};

/// With an empty search path, names are printed with their schemas, and no user's function can stand
/// in for the server's. Without row security, a query fails that a policy would filter.
pub(super) const SETUP: &str = "SET search_path = ''; SET row_security = off; SET jit = off; SET wal_sender_timeout = '60s'; \
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('idle_session_timeout', 'transaction_timeout')";
/// The headers of the log's pages, and of the first page of each of its files.
const PAGE_HEADER: u64 = 24;
pub(super) const SEGMENT_HEADER: u64 = 40;

pub(super) struct Session(pub(super) Client);

/// The one parameter of a query, as `$1`.
pub(super) enum Parameter<'a> {
    None,
    Text(&'a str),
    Oids(&'a [u32]),
}

impl Session {
    pub(super) async fn open(endpoint: &Endpoint) -> Result<Self> {
        let session = Session(endpoint.connect().await?);
        session.execute(SETUP).await.map(|()| session)
    }

    pub(super) async fn execute(&self, sql: &str) -> Result<()> {
        self.0.batch_execute(sql).await.plainly()
    }

    /// Each row's columns fill the fields of their names. An oid must be selected as `int8`.
    pub(super) async fn rows<T: DeserializeOwned>(
        &self,
        query: &str,
        parameter: Parameter<'_>,
    ) -> Result<Vec<T>> {
        let parameter: Option<(&(dyn ToSql + Sync), Type)> = match &parameter {
            Parameter::None => None,
            Parameter::Text(text) => Some((text, Type::TEXT)),
            Parameter::Oids(oids) => Some((oids, Type::OID_ARRAY)),
        };
        let query = format!("SELECT to_json(found)::text FROM ({query}) found");
        let rows = self.0.query_typed(&query, parameter.as_slice()).await.plainly()?;
        rows.iter().map(|row| Ok(serde_json::from_str(row.try_get(0)?)?)).collect()
    }

    /// Of one expression.
    pub(super) async fn value<T: DeserializeOwned>(
        &self,
        expression: &str,
        parameter: Parameter<'_>,
    ) -> Result<T> {
        #[derive(serde::Deserialize)]
        struct Row<T> {
            value: T,
        }
        let row: Option<Row<T>> =
            self.rows(&format!("SELECT {expression} AS value"), parameter).await?.pop();
        Ok(row.context("the server gives no row")?.value)
    }

    /// Where the last record of the log ends, and how much of the log is on disk.
    pub(super) async fn log_ends(&self) -> Result<(u64, u64)> {
        let expression = "json_build_array(pg_current_wal_insert_lsn(), pg_current_wal_flush_lsn(), \
            current_setting('wal_block_size')::int8, pg_size_bytes(current_setting('wal_segment_size')))";
        let (next, flushed, page, segment): (String, String, u64, u64) =
            self.value(expression, Parameter::None).await?;
        let (next, flushed) =
            parse_lsn(&next).zip(parse_lsn(&flushed)).context("the server gives no LSN")?;
        // The server names the place of the next record, which may be after a header.
        let header = match (next % segment, next % page) {
            (SEGMENT_HEADER, _) => SEGMENT_HEADER,
            (_, PAGE_HEADER) => PAGE_HEADER,
            _ => 0,
        };
        Ok((next - header, flushed))
    }
}
