//! The source's secondary indexes. None is unique here, since a batch's rows come in any order.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Column, Index, IndexKind, LogicalType, Size, Table, TableId};
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use xxhash_rust::xxh3::xxh3_64;

use super::catalog::WANTED;
use super::layout::Layout;
use crate::connect::Plainly;
use crate::sql::QUOTE;

/// A B-tree refuses a row whose entry has over 2,704 bytes, with some for each column's header.
const LONGEST_ENTRY: u64 = 2600;

#[derive(Clone, PartialEq)]
struct Shape {
    is_hash: bool,
    /// Each with whether it descends.
    columns: Vec<(String, bool)>,
}

struct Existing {
    name: String,
    shape: Shape,
    /// Its name ends as those that the sink gives do.
    is_ours: bool,
}

/// What one table needs.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) drops: Vec<String>,
    pub(super) creations: Vec<String>,
}

impl Shape {
    fn covers(&self, wanted: &Shape) -> bool {
        let is_lookup = wanted.columns.len() == 1 && (wanted.is_hash || !self.is_hash);
        is_lookup && self.columns.first().map(|(name, _)| name) == Some(&wanted.columns[0].0)
            || self.is_hash == wanted.is_hash && self.columns.starts_with(&wanted.columns)
    }
}

/// The most that one of the column's values takes. `None` if no index can hold its type.
fn entry_bytes(column: &Column) -> Option<u64> {
    use LogicalType::*;
    let bytes = match &column.data_type {
        Json | Geometry { .. } | Vector { .. } => return None,
        Text { size: Size::Large(bytes), .. } => 3 * u64::from(*bytes),
        Text { size, .. } => 4 * u64::from(size.length()),
        Binary { size } => size.length().into(),
        Enum { members, .. } => members.iter().map(String::len).max().unwrap_or(0) as u64,
        Set { members, .. } => members.iter().map(|label| label.len() + 1).sum::<usize>() as u64,
        _ => 40,
    };
    Some(bytes + 8)
}

/// As many of the index's first columns as a B-tree takes whatever their values. If the very first
/// can be too long, a hash index still finds rows by it.
fn shape_of(index: &Index, table: &Table, layout: Layout) -> Option<Shape> {
    if matches!(index.kind, IndexKind::Fulltext | IndexKind::Spatial) {
        return None;
    }
    let mut total = 0;
    let parts = index.parts.iter().map_while(|part| {
        let column = table.schema.column(&part.column).filter(|_| !part.expression)?;
        total += entry_bytes(column)?;
        Some(((layout.stored_name(&column.name), part.descending), total <= LONGEST_ENTRY))
    });
    let parts = Vec::from_iter(parts);
    Some(match parts.first()?.clone() {
        ((name, _), false) => Shape { is_hash: true, columns: vec![(name, false)] },
        _ => Shape {
            is_hash: false,
            columns: parts.into_iter().map_while(|(part, fits)| fits.then_some(part)).collect(),
        },
    })
}

/// For those of the tables that exist. Comes inside a transaction. Indexes are matched by their
/// shapes, so a renamed one is not built again, and a user's own takes the place of its like.
pub(super) async fn changes(
    client: &Client,
    layout: Layout,
    tables: &[Table],
) -> Result<Vec<(TableId, Changes)>> {
    let ids = Vec::from_iter(tables.iter().map(|table| layout.stored_id(&table.id)));
    let (schemas, names): (Vec<_>, Vec<_>) = ids.iter().map(|id| (&id.database, &id.table)).unzip();
    let sql = format!(
        "SELECT wanted.space, wanted.name, c.oid, own.relname::text, own.relname ~ '_mr[0-9a-f]{{8}}$', method.amname = 'hash', \
         ARRAY(SELECT a.attname::text FROM generate_series(0, i.indnkeyatts - 1) place \
         JOIN pg_attribute a ON (a.attrelid, a.attnum) = (c.oid, i.indkey[place]) ORDER BY place), \
         ARRAY(SELECT i.indoption[place] & 1 = 1 FROM generate_series(0, i.indnkeyatts - 1) place ORDER BY place) \
         {WANTED} LEFT JOIN (pg_index i JOIN pg_class own ON own.oid = i.indexrelid \
         JOIN pg_am method ON method.oid = own.relam AND method.amname IN ('btree', 'hash')) \
         ON i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL"
    );
    let mut found = BTreeMap::<_, (u32, Vec<Existing>)>::new();
    for row in client
        .query_typed(&sql, &[(&schemas, Type::TEXT_ARRAY), (&names, Type::TEXT_ARRAY)])
        .await
        .plainly()?
    {
        let (oid, existing) =
            found.entry(TableId { database: row.try_get(0)?, table: row.try_get(1)? }).or_default();
        *oid = row.try_get(2)?;
        if let Some(name) = row.try_get(3)? {
            let columns = row
                .try_get::<_, Vec<String>>(6)?
                .into_iter()
                .zip(row.try_get::<_, Vec<bool>>(7)?)
                .collect();
            existing.push(Existing {
                name,
                is_ours: row.try_get(4)?,
                shape: Shape { is_hash: row.try_get(5)?, columns },
            });
        }
    }
    let all = tables.iter().zip(ids).filter_map(|(table, id)| {
        let (oid, existing) = found.remove(&id)?;
        let wanted = table
            .schema
            .indexes
            .iter()
            .filter_map(|index| Some((&*index.name, shape_of(index, table, layout)?)));
        Some((table.id.clone(), compare(&id, oid, wanted.collect(), existing)))
    });
    Ok(all.collect())
}

fn compare(
    id: &TableId,
    oid: u32,
    mut wanted: Vec<(&str, Shape)>,
    mut existing: Vec<Existing>,
) -> Changes {
    let obsolete = existing.extract_if(.., |index| {
        index.is_ours && wanted.iter().all(|(_, shape)| *shape != index.shape)
    });
    let drops = obsolete.map(|index| {
        format!("DROP INDEX {}", QUOTE.table(&TableId::new(&id.database, index.name)))
    });
    let mut changes = Changes { drops: drops.collect(), creations: Vec::new() };
    wanted.sort_by_key(|(_, shape)| std::cmp::Reverse(shape.columns.len()));
    for (label, shape) in wanted {
        if existing.iter().any(|index| index.shape.covers(&shape)) {
            continue;
        }
        let columns = shape
            .columns
            .iter()
            .map(|(name, descends)| QUOTE.name(name) + if *descends { " DESC" } else { "" });
        let definition = format!(
            "{}({})",
            if shape.is_hash { "USING hash " } else { "" },
            Vec::from_iter(columns).join(", ")
        );
        // An index keeps its name when its table or its columns are renamed, and a name holds for a whole schema.
        let taken = Vec::from_iter(existing.iter().map(|index| &index.name));
        let (stem, hash) = (
            format!("{}_{label}", id.table),
            xxh3_64(format!("{oid} {definition} {taken:?}").as_bytes()),
        );
        let name = format!("{}_mr{:08x}", &stem[..stem.floor_char_boundary(52)], hash as u32);
        changes.creations.push(format!(
            "CREATE INDEX {} ON {} {definition}",
            QUOTE.name(&name),
            QUOTE.table(id)
        ));
        existing.push(Existing { name, shape, is_ours: true });
    }
    changes
}
