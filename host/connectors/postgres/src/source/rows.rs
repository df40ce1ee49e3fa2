//! Decodes one subscribed table's changes into Arrow.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_schema::SchemaRef;
use millrace_model::{Operation, Subscription, Table, TableImages, arrow_schema};

use super::compare::places_in;
use super::pgoutput::{Field, Relation, RowChange};
use super::position::WalPosition;
use super::values::{ColumnBuilder, finish_batch};
use super::version::{Identified, Version};

pub(super) struct Subscribed {
    pub(super) table: Arc<Table>,
    pub(super) oid: u32,
    pub(super) version: Version,
    pub(super) from: WalPosition,
    /// It has an enum or a composite, whose type can change without a new description in the log.
    pub(super) has_own_types: bool,
    /// By their oids, the descriptions that have been compared with the catalog.
    pub(super) reviewed: HashMap<u32, Arc<Relation>>,
    /// It cannot be told which of the log's columns is which.
    pub(super) is_in_doubt: bool,
    layouts: HashMap<u32, Layout>,
    arrow: SchemaRef,
    /// Its images in the open batch.
    open: Option<Images>,
    /// The open batch has had rows that do not fit.
    has_misfits: bool,
}

/// Where a relation has the table's columns. `None` if its rows do not fit the table.
struct Layout {
    relation: Arc<Relation>,
    places: Option<Vec<Place>>,
}

#[derive(Clone, Copy)]
struct Place {
    field: Option<usize>,
    /// An old row has its value.
    is_in_old: bool,
    is_nullable: bool,
}

struct Images {
    builders: Vec<ColumnBuilder>,
    images: Vec<u32>,
    missing: Vec<(usize, usize)>,
}

impl Subscribed {
    pub(super) fn new(subscription: Subscription) -> Result<Self> {
        let Identified { identity, version, .. } = Identified::of(&subscription.table.schema)?;
        Ok(Subscribed {
            oid: identity.table,
            has_own_types: version.columns.iter().any(|column| !column.meaning.is_empty()),
            version,
            from: subscription.from.get::<WalPosition>()?.clone(),
            arrow: arrow_schema(&subscription.table.schema),
            table: subscription.table,
            reviewed: HashMap::new(),
            is_in_doubt: false,
            layouts: HashMap::new(),
            open: None,
            has_misfits: false,
        })
    }

    /// Makes ready for a relation's changes. Unless it `trusts_old_rows`, only their keys count.
    pub(super) fn lay_out(
        &mut self,
        relation: &Arc<Relation>,
        trusts_old_rows: impl FnOnce() -> bool,
    ) {
        if self
            .layouts
            .get(&relation.oid)
            .is_some_and(|layout| Arc::ptr_eq(&layout.relation, relation))
        {
            return;
        }
        let (schema, trusts_old_rows) = (&self.table.schema, trusts_old_rows());
        let key = schema.key_columns();
        let places = places_in(relation, &schema.columns, &self.version.columns).map(|fields| {
            let place = |(index, field): (usize, Option<usize>)| Place {
                field,
                is_in_old: field.is_some_and(|field| relation.columns[field].is_identity)
                    && (trusts_old_rows || key.contains(&index)),
                is_nullable: schema.columns[index].nullable,
            };
            Vec::from_iter(fields.into_iter().enumerate().map(place))
        });
        // Rows that the log tells apart by another key, or by none, are from before or after a change of the key.
        let finds_rows = |places: &Vec<Place>| match key.is_empty() {
            true => places.iter().all(|place| place.is_in_old || place.field.is_none()),
            false => key.iter().all(|&column| places[column].is_in_old),
        };
        self.layouts.insert(
            relation.oid,
            Layout { relation: relation.clone(), places: places.filter(finds_rows) },
        );
    }

    /// Adds one of a change's images, as that of this index in the batch. Says whether it is the
    /// table's first there. The relation has been laid out.
    pub(super) fn push(
        &mut self,
        relation: u32,
        (change, message): (&RowChange, &[u8]),
        operation: Operation,
        image: u32,
    ) -> Result<bool> {
        let is_first = self.open.is_none() && !self.has_misfits;
        let places = self.layouts.get(&relation).and_then(|layout| layout.places.as_ref());
        let Some(places) = places.filter(|_| !self.has_misfits && !self.is_in_doubt) else {
            (self.has_misfits, self.open) = (true, None);
            return Ok(is_first);
        };
        let columns = &self.table.schema.columns;
        let open = self.open.get_or_insert_with(|| Images {
            builders: columns.iter().map(|column| ColumnBuilder::new(column, 0)).collect(),
            images: Vec::new(),
            missing: Vec::new(),
        });
        for (column, (place, builder)) in places.iter().zip(&mut open.builders).enumerate() {
            match field_of(change, place, operation.adds()) {
                Some(Field::Text(text)) => {
                    builder.push_text(&message[text.clone()]).with_context(|| {
                        format!(
                            "the log has a value of {}.{} that is no {}",
                            self.table.id, columns[column].name, columns[column].data_type
                        )
                    })?
                }
                Some(Field::Null) if place.is_nullable => builder.push_null(),
                Some(Field::Null) => {
                    (self.has_misfits, self.open) = (true, None);
                    return Ok(is_first);
                }
                Some(Field::Unchanged) | None => {
                    builder.push_null();
                    open.missing.push((open.images.len(), column));
                }
            }
        }
        open.images.push(image);
        Ok(is_first)
    }

    /// Its part of the open batch, as the subscription of this index. `None` if its rows do not fit.
    pub(super) fn finish(&mut self, table: usize) -> Result<Option<TableImages>> {
        self.has_misfits = false;
        let Some(Images { builders, images, missing }) = self.open.take() else { return Ok(None) };
        Ok(Some(TableImages {
            table,
            rows: finish_batch(&self.arrow, builders, images.len())?,
            images,
            missing,
        }))
    }
}

/// `None` if the log lacks it.
fn field_of<'a>(change: &'a RowChange, place: &Place, is_new: bool) -> Option<&'a Field> {
    let field = place.field?;
    let old = || match change.old.is_present {
        true => place.is_in_old.then(|| &change.old.fields[field]),
        // Without an old row, an update has left the identity as it was.
        false => place.is_in_old.then(|| &change.new.fields[field]),
    };
    match is_new.then(|| &change.new.fields[field]) {
        Some(Field::Unchanged) | None => old(),
        new => new,
    }
}
