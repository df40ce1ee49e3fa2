//! Reads a table's rows back, as the server prints them.

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{Stream, StreamExt, TryStreamExt};
use millrace_model::{Placement, Scan, Visit, address_text};
use tokio::sync::mpsc;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, Row, RowStream};

use super::connection::Connection;
use super::encode::{Encoded, Kind};
use super::layout::Layout;
use super::layout::stored_native;
use crate::connect::{Endpoint, Plainly};
use crate::sql::printed;

/// A page ends with the row that takes it past this.
const PAGE_BYTES: usize = 256 << 10;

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
    let mut rows = in_pages(client.query_typed_raw(&query, parameters).await.plainly()?);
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

/// The driver hands over a few kilobytes at a time. A task on the driver's own thread takes those
/// without waking another, which would cost more than the rows do.
fn in_pages(rows: RowStream) -> impl Stream<Item = Result<Row, Error>> {
    let (sender, mut pages) = mpsc::channel(2);
    tokio::spawn(async move {
        let (mut rows, mut page, mut bytes) = (Box::pin(rows), Vec::new(), 0);
        while let Some(row) = rows.next().await {
            bytes += row.as_ref().map_or(PAGE_BYTES, |row| row.raw_size_bytes() + size_of::<Row>());
            page.push(row);
            if bytes >= PAGE_BYTES {
                sender.send(std::mem::take(&mut page)).await?;
                bytes = 0;
            }
        }
        sender.send(page).await
    });
    futures_util::stream::poll_fn(move |context| pages.poll_recv(context))
        .flat_map(futures_util::stream::iter)
}

fn as_in_source(address: &str) -> Vec<u8> {
    address.parse().map_or_else(|_| address.into(), address_text).into()
}

/// The server counts no year 0, and calls it 1 BC.
fn with_year_zero(date: &str) -> Vec<u8> {
    let rest = date.strip_suffix(" BC").and_then(|date| date.strip_prefix("0001"));
    rest.map_or_else(|| date.into(), |rest| format!("0000{rest}").into())
}
