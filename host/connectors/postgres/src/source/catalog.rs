//! The database's tables, and the job's publication, as of one moment. Reading them takes no lock.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use millrace_model::TableId;
use serde::Deserialize;

use super::session::{Parameter, Session};

/// Leaves out the schemas of the server, and those in which a sink keeps its own tables.
pub(super) const IS_USERS_SCHEMA: &str =
    "nspname !~ '^(pg_|(information_schema|_millrace|_millrace_archive)$)'";

const RELATIONS: &str = "SELECT c.oid::int8, json_build_object('database', n.nspname, 'table', c.relname) AS id, c.relnamespace::int8 AS schema, \
      c.relkind AS kind, c.relpersistence = 'u' AS is_unlogged, c.relfilenode::int8 AS file, c.relreplident AS replica_identity, \
      c.relnatts AS last_number, c.reltoastrelid <> 0 AS has_large_values, i.inhparent::int8 AS parent, coalesce(i.xmin::text::int8, 0) AS attached_by \
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace LEFT JOIN pg_inherits i ON c.relispartition AND i.inhrelid = c.oid \
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') ";

/// The columns that later versions have added are read from a row's JSON.
const PUBLICATION: &str = "SELECT p.oid::int8, p.puballtables AS has_all_tables, p.pubviaroot AS is_via_root, \
      p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AS has_all_changes, \
      coalesce(to_json(p) ->> 'pubgencols' = 's', false) AS has_generated_columns, obj_description(p.oid, 'pg_publication') AS comment, \
      (SELECT coalesce(json_object_agg(prrelid, r.oid::int8), '{}') FROM pg_publication_rel r WHERE prpubid = p.oid) AS tables, \
      ARRAY(SELECT prrelid::int8 FROM pg_publication_rel r WHERE prpubid = p.oid \
            AND coalesce(to_json(r) ->> 'prqual', to_json(r) ->> 'prattrs') IS NOT NULL) AS filtered \
    FROM pg_publication p WHERE p.pubname = $1";

#[derive(Deserialize)]
pub(super) struct Relation {
    pub(super) oid: u32,
    pub(super) id: TableId,
    schema: u32,
    /// An o`r`dinary or `p`artitioned table, a `v`iew, a `m`aterialized view or a `f`oreign table.
    pub(super) kind: char,
    pub(super) is_unlogged: bool,
    pub(super) file: u32,
    /// `d`efault, `n`othing, `f`ull or `i`ndex.
    pub(super) replica_identity: char,
    pub(super) last_number: u16,
    /// It can keep values outside their rows.
    pub(super) has_large_values: bool,
    /// Of a partition.
    pub(super) parent: Option<u32>,
    pub(super) attached_by: u32,
}

#[derive(Deserialize)]
pub(super) struct Publication {
    oid: u32,
    has_all_tables: bool,
    pub(super) is_via_root: bool,
    pub(super) has_all_changes: bool,
    pub(super) has_generated_columns: bool,
    pub(super) comment: Option<String>,
    /// By the oids of the tables and schemas that it lists, those of the entries that list them.
    pub(super) tables: HashMap<u32, u32>,
    #[serde(default)]
    schemas: HashMap<u32, u32>,
    /// The tables of which it has only some rows or columns.
    pub(super) filtered: HashSet<u32>,
}

#[derive(Default)]
pub(super) struct Catalog {
    pub(super) relations: BTreeMap<u32, Relation>,
    /// All but partitions.
    pub(super) by_name: BTreeMap<TableId, u32>,
    /// By the oid of a table that is no partition, the relations that have its rows, in order.
    leaves: HashMap<u32, Vec<u32>>,
    pub(super) publication: Option<Publication>,
}

impl Relation {
    pub(super) fn is_table(&self) -> bool {
        matches!(self.kind, 'r' | 'p')
    }
}

impl Catalog {
    pub(super) async fn read(
        session: &Session,
        publication: &str,
        server_version: u32,
    ) -> Result<Self> {
        let relations = session
            .rows::<Relation>(&format!("{RELATIONS} AND {IS_USERS_SCHEMA}"), Parameter::None)
            .await?;
        let mut catalog = Catalog {
            relations: relations.into_iter().map(|relation| (relation.oid, relation)).collect(),
            ..Catalog::default()
        };
        for relation in catalog.relations.values() {
            catalog
                .by_name
                .extend(relation.parent.is_none().then(|| (relation.id.clone(), relation.oid)));
            if relation.kind != 'p' {
                catalog.leaves.entry(catalog.root_of(relation.oid)).or_default().push(relation.oid);
            }
        }
        catalog.publication = session.rows(PUBLICATION, Parameter::Text(publication)).await?.pop();
        if let Some(found) = catalog.publication.as_mut().filter(|_| server_version >= 15) {
            let schemas = "(SELECT coalesce(json_object_agg(pnnspid, oid::int8), '{}') FROM pg_publication_namespace WHERE pnpubid = ANY ($1))";
            found.schemas = session.value(schemas, Parameter::Oids(&[found.oid])).await?;
        }
        Ok(catalog)
    }

    /// The relation itself, and then each that it is a partition of.
    pub(super) fn lineage(&self, oid: u32) -> impl Iterator<Item = &Relation> {
        std::iter::successors(self.relations.get(&oid), |relation| {
            self.relations.get(&relation.parent?)
        })
    }

    pub(super) fn root_of(&self, oid: u32) -> u32 {
        self.lineage(oid).last().map_or(oid, |root| root.oid)
    }

    pub(super) fn leaves(&self, root: u32) -> impl Iterator<Item = &Relation> {
        self.leaves.get(&root).into_iter().flatten().map(|oid| &self.relations[oid])
    }

    /// One that is no partition.
    pub(super) fn table(&self, oid: u32) -> Option<&Relation> {
        self.relations.get(&oid).filter(|relation| relation.is_table() && relation.parent.is_none())
    }

    pub(super) fn named(&self, id: &TableId) -> Option<&Relation> {
        self.table(*self.by_name.get(id)?)
    }

    /// The oid of the entry that publishes a relation, and whether that lists tables by name.
    pub(super) fn published_by(&self, oid: u32) -> Option<(u32, bool)> {
        let publication = self.publication.as_ref()?;
        let listed = self.lineage(oid).find_map(|relation| publication.tables.get(&relation.oid));
        let in_schema =
            || self.lineage(oid).find_map(|relation| publication.schemas.get(&relation.schema));
        let unlisted =
            || in_schema().copied().or(publication.has_all_tables.then_some(publication.oid));
        listed.map(|entry| (*entry, true)).or_else(|| Some((unlisted()?, false)))
    }
}
