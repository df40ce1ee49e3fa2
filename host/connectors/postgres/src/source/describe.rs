//! Reads the columns and keys of tables, in a number of queries that does not grow with the tables.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use millrace_model::{Automatic, Column, Identity, Index, IndexKind, IndexPart, Schema, TableId};
use serde::Deserialize;

use super::catalog::{Catalog, Relation};
use super::session::{Parameter, Session};
use super::types::Types;
use super::version::{ColumnVersion, Part, Version};

/// Up to version 14, a generated column itself depends on its inputs. Later its expression does.
const ATTRIBUTES: &str = "SELECT a.attrelid::int8 AS table, a.attnum AS number, a.attname AS name, a.atttypid::int8 AS type_oid, a.atttypmod AS modifier, \
      format_type(a.atttypid, a.atttypmod) AS type_name, a.attnotnull AND NOT EXISTS (SELECT FROM pg_constraint \
        WHERE conrelid = a.attrelid AND contype = 'n' AND conkey = ARRAY[a.attnum] AND NOT convalidated) AS is_required, \
      a.xmin::text::int8 AS altered_by, a.attgenerated = 'v' AS is_virtual, a.attidentity <> '' AS is_identity, \
      CASE WHEN a.attgenerated <> '' THEN hashtext(d.adbin::text) END AS expression, \
      CASE WHEN a.attcollation <> t.typcollation THEN a.attcollation::regcollation::text END AS collation, \
      coalesce(col_description(a.attrelid, a.attnum), '') AS comment, \
      ARRAY(SELECT refobjsubid FROM pg_depend WHERE a.attgenerated <> '' AND (refclassid, refobjid) = ('pg_class'::regclass, a.attrelid) \
            AND ((classid, objid) = ('pg_attrdef'::regclass, d.oid) OR (classid, objid, objsubid) = ('pg_class'::regclass, a.attrelid, a.attnum))) AS inputs \
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum) \
    WHERE a.attrelid = ANY ($1) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

/// The B-trees of whole columns. No other database has the rest.
const INDEXES: &str = "SELECT i.indrelid::int8 AS table, c.relname AS name, i.indisprimary AS is_primary, i.indisunique AND i.indimmediate AS is_unique, \
      i.indisreplident AS is_replica_identity, (i.indkey::int2[])[0:i.indnkeyatts - 1] AS numbers, \
      coalesce((SELECT oid::int8 FROM pg_constraint WHERE conrelid = i.indrelid AND conindid = i.indexrelid AND contype IN ('p', 'u')), 0) AS constraint \
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid \
    WHERE i.indrelid = ANY ($1) AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL \
      AND c.relam = (SELECT oid FROM pg_am WHERE amname = 'btree') ORDER BY c.relname";

/// CREATE TABLE writes the entries of all columns in one command, and later statements update them. So
/// an entry from that command shows what the table was made with. ATTACH PARTITION updates every one,
/// and a query gives no column a default or NOT NULL.
const STORAGE: &str = "SELECT c.oid::int8, coalesce(obj_description(c.oid, 'pg_class'), '') AS comment, own.* FROM pg_class c, LATERAL ( \
      SELECT coalesce(json_object_agg(a.attname, array_to_string(a.attmissingval, '')) FILTER (WHERE a.atthasmissing), '{}') AS constants, \
        coalesce(bool_or(a.xmin = first.xmin AND a.cmin = first.cmin AND a.attinhcount > 0), false) AS was_created_attached, \
        coalesce(bool_or(a.xmin = first.xmin AND (a.cmin = first.cmin AND a.attnotnull OR a.atthasdef OR a.attidentity <> '')), false) AS has_written_columns \
      FROM pg_attribute a JOIN pg_attribute first ON (first.attrelid, first.attnum) = (c.oid, -1) \
      WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) own \
    WHERE c.oid = ANY ($1)";

#[derive(Deserialize)]
struct Attribute {
    table: u32,
    number: u16,
    name: String,
    type_oid: u32,
    modifier: i32,
    type_name: String,
    is_required: bool,
    altered_by: u32,
    is_virtual: bool,
    is_identity: bool,
    expression: Option<i32>,
    collation: Option<String>,
    comment: String,
    inputs: Vec<u16>,
}

#[derive(Deserialize)]
struct CatalogIndex {
    table: u32,
    name: String,
    is_primary: bool,
    /// After each row. A deferrable key may have duplicates for a while, and then tells no rows apart.
    is_unique: bool,
    is_replica_identity: bool,
    numbers: Vec<u16>,
    constraint: u32,
}

#[derive(Deserialize)]
struct Storage {
    oid: u32,
    comment: String,
    constants: HashMap<String, String>,
    was_created_attached: bool,
    has_written_columns: bool,
}

/// A table that is no partition.
#[derive(PartialEq)]
pub(super) struct Described {
    /// Its secondary indexes are not unique here. The log cannot say from when to when they were.
    pub(super) schema: Schema,
    /// By their names: what the columns hold in rows that are older than they, unless that is NULL.
    pub(super) constants: HashMap<String, String>,
    /// The parts that have had no row before they were partitions.
    pub(super) created_parts: HashSet<u32>,
    /// Only a statement that the log or the catalog shows can give it new files with other rows.
    pub(super) shows_truncations: bool,
    /// The log has the old values of all its columns.
    pub(super) is_full: bool,
    pub(super) has_large_values: bool,
    /// One that is the replica identity of each new partition.
    pub(super) has_primary_key: bool,
    /// The indices of the generated columns that the log lacks.
    pub(super) unlogged: Vec<usize>,
    pub(super) has_virtual_column: bool,
    /// The parts whose updates and deletes the log could not tell, each with an index that would do.
    pub(super) unidentified: Vec<(TableId, Option<String>)>,
}

struct Details {
    attributes: HashMap<u32, Vec<Attribute>>,
    indexes: HashMap<u32, Vec<CatalogIndex>>,
    storage: HashMap<u32, Storage>,
    types: Types,
}

/// `tables` with their partitions.
pub(super) fn with_partitions(catalog: &Catalog, tables: &BTreeSet<u32>) -> Vec<u32> {
    catalog
        .relations
        .keys()
        .copied()
        .filter(|&oid| tables.contains(&catalog.root_of(oid)))
        .collect()
}

/// Comes in the transaction that has read `catalog`. `logs_generated` is about stored generated columns.
pub(super) async fn describe(
    session: &Session,
    catalog: &Catalog,
    tables: &BTreeSet<u32>,
    as_text: &[&str],
    logs_generated: bool,
) -> Result<HashMap<u32, Described>> {
    let (roots, all) = (Vec::from_iter(tables.iter().copied()), with_partitions(catalog, tables));
    let storage = session.rows::<Storage>(STORAGE, Parameter::Oids(&all)).await?;
    let mut details = Details {
        attributes: HashMap::new(),
        indexes: HashMap::new(),
        storage: storage.into_iter().map(|storage| (storage.oid, storage)).collect(),
        types: Types::of_tables(session, &roots).await?,
    };
    for attribute in session.rows::<Attribute>(ATTRIBUTES, Parameter::Oids(&roots)).await? {
        details.attributes.entry(attribute.table).or_default().push(attribute);
    }
    for index in session.rows::<CatalogIndex>(INDEXES, Parameter::Oids(&all)).await? {
        details.indexes.entry(index.table).or_default().push(index);
    }
    let tables = roots.iter().filter_map(|&oid| catalog.table(oid));
    tables
        .map(|table| Ok((table.oid, details.describe(catalog, table, as_text, logs_generated)?)))
        .collect()
}

impl Details {
    fn indexes(&self, table: &Relation) -> impl Iterator<Item = &CatalogIndex> + Clone {
        self.indexes.get(&table.oid).into_iter().flatten()
    }

    /// The one whose old values the log has, unless it has those of the whole row.
    fn replica_identity(&self, table: &Relation) -> Option<&CatalogIndex> {
        self.indexes(table).find(|index| match table.replica_identity {
            'i' => index.is_replica_identity,
            'd' => index.is_primary && index.is_unique,
            _ => false,
        })
    }

    fn describe(
        &self,
        catalog: &Catalog,
        table: &Relation,
        as_text: &[&str],
        logs_generated: bool,
    ) -> Result<Described> {
        let attributes = self.attributes.get(&table.oid).map_or(&[][..], Vec::as_slice);
        let numbered =
            |number: &u16| attributes.iter().find(|attribute| attribute.number == *number);
        let (mut columns, mut versions) = (Vec::new(), Vec::new());
        for attribute in attributes {
            let Attribute { type_oid, modifier, altered_by, expression, .. } = *attribute;
            let column_type =
                self.types.of_column((type_oid, modifier), attribute.type_name.clone(), as_text)?;
            let inputs = attribute
                .inputs
                .iter()
                .filter(|number| **number != attribute.number)
                .filter_map(numbered);
            columns.push(Column {
                comment: attribute.comment.clone(),
                native: Some(column_type.native.into()),
                automatic: expression
                    .map(|_| Automatic::Expression)
                    .or(attribute.is_identity.then_some(Automatic::Increment)),
                derived_from: BTreeSet::from_iter(inputs.map(|input| input.name.clone()))
                    .into_iter()
                    .collect(),
                ..Column::new(&attribute.name, column_type.logical, !attribute.is_required)
            });
            versions.push(ColumnVersion {
                type_oid,
                modifier,
                altered_by,
                meaning: column_type.meaning,
                expression,
                collation: attribute.collation.clone(),
            });
        }
        let is_key = |index: &&CatalogIndex| {
            index.is_unique
                && index
                    .numbers
                    .iter()
                    .all(|number| numbered(number).is_some_and(|attribute| attribute.is_required))
        };
        let keys = self.indexes(table).filter(is_key);
        let key = self.replica_identity(table).or(keys.min_by_key(|index| !index.is_primary));
        let as_index = |index: &CatalogIndex| {
            Index::primary(
                index
                    .numbers
                    .iter()
                    .filter_map(numbered)
                    .map(|attribute| IndexPart::whole(&attribute.name))
                    .collect(),
            )
        };
        let others =
            self.indexes(table).filter(|index| key.is_none_or(|key| key.name != index.name));
        let leaves = Vec::from_iter(catalog.leaves(table.oid));
        let parts = leaves.iter().map(|leaf| Part {
            oid: leaf.oid,
            file: leaf.file,
            attached_by: leaf.attached_by,
            published_by: catalog.published_by(leaf.oid).map_or(0, |(entry, _)| entry),
        });
        let version = Version {
            columns: versions,
            last_number: table.last_number,
            key: key.map_or(0, |key| key.constraint),
            is_partitioned: table.kind == 'p',
            parts: parts.collect(),
        };
        let schema = Schema {
            columns,
            key: key.map(as_index),
            indexes: others
                .map(|index| Index {
                    name: index.name.clone(),
                    kind: IndexKind::Plain,
                    ..as_index(index)
                })
                .collect(),
            comment: self
                .storage
                .get(&table.oid)
                .map(|storage| storage.comment.clone())
                .unwrap_or_default(),
            identity: Some(Identity {
                table: table.oid,
                columns: attributes.iter().map(|attribute| attribute.number).collect(),
                may_be_from_query: table.kind == 'r'
                    && !self
                        .storage
                        .get(&table.oid)
                        .is_some_and(|storage| storage.has_written_columns),
                version: version.text()?,
            }),
            ..Schema::default()
        };
        let was_created_attached = |relation: &Relation| {
            relation.parent.is_none()
                || self
                    .storage
                    .get(&relation.oid)
                    .is_some_and(|storage| storage.was_created_attached)
        };
        let is_via_root = version.is_partitioned
            && catalog.publication.as_ref().is_some_and(|publication| publication.is_via_root);
        // A partition's own key says nothing of the other partitions' rows.
        let is_identified = |leaf: &Relation| {
            leaf.replica_identity == 'f'
                || key.is_some()
                    && self.replica_identity(leaf).is_some_and(|index| {
                        leaf.oid == table.oid
                            || index.is_primary == key.is_some_and(|key| key.is_primary)
                    })
        };
        let candidate =
            |leaf: &Relation| key.filter(|_| leaf.oid == table.oid).map(|key| key.name.clone());
        let is_unlogged = |attribute: &Attribute| {
            attribute.is_virtual || attribute.expression.is_some() && !logs_generated
        };
        Ok(Described {
            constants: leaves
                .iter()
                .filter_map(|leaf| self.storage.get(&leaf.oid))
                .flat_map(|storage| storage.constants.clone())
                .collect(),
            created_parts: leaves
                .iter()
                .map(|leaf| leaf.oid)
                .filter(|&oid| catalog.lineage(oid).all(was_created_attached))
                .collect(),
            shows_truncations: !is_via_root
                && leaves.iter().all(|leaf| {
                    catalog.published_by(leaf.oid).is_none_or(|(_, is_listed)| is_listed)
                }),
            is_full: leaves.iter().all(|leaf| leaf.replica_identity == 'f')
                && (!is_via_root || table.replica_identity == 'f'),
            has_primary_key: key.is_some_and(|key| key.is_primary),
            has_large_values: leaves.iter().any(|leaf| leaf.has_large_values),
            unlogged: (0..attributes.len())
                .filter(|&index| is_unlogged(&attributes[index]))
                .collect(),
            has_virtual_column: attributes.iter().any(|attribute| attribute.is_virtual),
            unidentified: leaves
                .iter()
                .filter(|leaf| !is_identified(leaf))
                .map(|leaf| (leaf.id.clone(), candidate(leaf)))
                .collect(),
            schema,
        })
    }
}
