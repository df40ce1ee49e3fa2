//! Reads a table's rows back, as the server prints them.

use std::pin::pin;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::TryStreamExt;
use millrace_model::{Placement, Scan, Visit, address_text};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::connection::Connection;
use super::encode::{Encoded, Kind};
use super::layout::Layout;
use super::layout::stored_native;
use crate::connect::{Endpoint, Plainly};
use crate::sql::printed;

pub(super) struct Scanner {
    pub(super) endpoint: Endpoint,
    pub(super) layout: Layout,
}

#[async_trait]
impl Scan for Scanner {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        let connection = Connection::open(&self.endpoint).await?;
        connection.begin().await.plainly()?;
        select(&connection.client, self.layout, placement, ("TRUE", &[]), visit).await?;
        connection.client.batch_execute("COMMIT").await.plainly()
    }
}

/// Visits the rows that meet a condition with these parameters.
pub(super) async fn select(
    client: &Client,
    layout: Layout,
    table: &Placement,
    (condition, parameters): (&str, &[(Encoded, Type)]),
    visit: &mut Visit<'_>,
) -> Result<()> {
    let columns = &table.table.schema.columns;
    let kinds: Vec<_> = columns.iter().map(Kind::of).collect();
    let selected = columns.iter().zip(&kinds).map(|(column, kind)| {
        let name = layout.quoted(&column.name);
        match kind {
            Kind::Bytea => name,
            _ if stored_native(column).is_some() && column.data_type.encoding().is_some() => {
                printed(&name)
            }
            Kind::Boolean => format!("{name}::int::text"),
            Kind::Inet => format!("host({name})"),
            Kind::Real => format!("{name}::float8::text"),
            Kind::Timestamp { has_zone: true } => format!("({name} AT TIME ZONE 'UTC')::text"),
            _ => format!("{name}::text"),
        }
    });
    let query = format!(
        "SELECT {} FROM {} WHERE {condition}",
        selected.collect::<Vec<_>>().join(", "),
        table.name
    );
    let parameters =
        Vec::from_iter(parameters.iter().map(|(array, array_type)| (array, array_type.clone())));
    let mut rows = pin!(client.query_typed_raw(&query, parameters).await.plainly()?);
    while let Some(row) = rows.try_next().await.plainly()? {
        let cells = kinds.iter().enumerate().map(|(index, kind)| match kind {
            Kind::Bytea => row.try_get(index),
            Kind::Inet => Ok(row.try_get::<_, Option<&str>>(index)?.map(as_in_source)),
            Kind::Date | Kind::Timestamp { .. } => {
                Ok(row.try_get::<_, Option<&str>>(index)?.map(with_year_zero))
            }
            _ => Ok(row.try_get::<_, Option<&str>>(index)?.map(Vec::from)),
        });
        visit(cells.collect::<Result<Vec<_>, _>>()?.into())?;
    }
    Ok(())
}

fn as_in_source(address: &str) -> Vec<u8> {
    address.parse().map_or_else(|_| address.into(), address_text).into()
}

/// The server counts no year 0, and calls it 1 BC.
fn with_year_zero(date: &str) -> Vec<u8> {
    let rest = date.strip_suffix(" BC").and_then(|date| date.strip_prefix("0001"));
    rest.map_or_else(|| date.into(), |rest| format!("0000{rest}").into())
}
