//! Writing as a replica does, so that the target's triggers, rules and foreign keys do not act.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Diagnostic, Options, TableId};
use millrace_sql::reactions::{
    self, TARGET_FOREIGN_KEYS, TARGET_TRIGGERS, trigger_is_skipped, trigger_would_fire,
};
use tokio_postgres::error::SqlState;

use super::catalog::{self, WANTED};
use super::connection::Connection;
use crate::connect::Plainly;

pub(super) const SETTING: &str = "session_replication_role = replica";
pub(super) const FOR_TRANSACTION: &str = "SET LOCAL session_replication_role = replica";

/// The role in which the sink writes rows. One setting turns off triggers and foreign keys together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Replica,
    /// The user lacks the right to be a replica, or has asked for one of the two.
    Origin {
        fires_triggers: bool,
        enforces_foreign_keys: bool,
    },
}

/// Something that acts when a table's rows are written.
pub(super) struct Reaction {
    /// `trigger`, `rule` or `foreign key`.
    kind: String,
    name: String,
}

impl Role {
    pub(super) async fn choose(options: &Options, connection: &Connection) -> Result<Role> {
        let fires_triggers = reactions::FIRES_TRIGGERS.read(options)?;
        let enforces_foreign_keys = reactions::ENFORCES_FOREIGN_KEYS.read(options)?;
        let origin = Role::Origin { fires_triggers, enforces_foreign_keys };
        if fires_triggers || enforces_foreign_keys {
            return Ok(origin);
        }
        match connection.transact(FOR_TRANSACTION).await {
            Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(origin),
            result => result.plainly().map(|()| Role::Replica),
        }
    }

    /// Fails if `reaction` would act without the user's consent. Gives a warning if it is a trigger
    /// that does not fire.
    pub(super) fn check(self, table: &str, reaction: &Reaction) -> Result<Option<String>> {
        let named = format!("the {} `{}`", reaction.kind, reaction.name);
        let is_foreign_key = reaction.kind == "foreign key";
        let Role::Origin { fires_triggers, enforces_foreign_keys } = self else {
            return Ok((!is_foreign_key).then(|| trigger_is_skipped(table, &named)));
        };
        let remedy = match (fires_triggers, enforces_foreign_keys) {
            (true, _) => format!("drop it, or remove `{TARGET_TRIGGERS}: fire`, which keeps foreign keys on too"),
            (_, true) => format!("disable it, or remove `{TARGET_FOREIGN_KEYS}: enforce`, which keeps triggers on too"),
            _ => "run `GRANT SET ON PARAMETER session_replication_role TO ...` there, so that the job can write as a replica".into(),
        };
        match is_foreign_key {
            true if !enforces_foreign_keys => Err(Diagnostic::new(format!(
                "{table} is bound by {named}, which could refuse or remove rows, since they do not arrive in the source's order"
            ))
            .help(format!("{remedy}; or accept that with `{TARGET_FOREIGN_KEYS}: enforce` on the sink"))
            .into()),
            false if !fires_triggers => Err(trigger_would_fire(table, &named, &remedy).into()),
            _ => Ok(None),
        }
    }
}

/// Those of `tables` and of their partitions. A trigger or rule that is enabled `ALWAYS` or for
/// `REPLICA` is left out: whoever enabled it so meant it for replicated rows.
pub(super) async fn reactions_of(
    connection: &Connection,
    tables: &[TableId],
) -> Result<Vec<(TableId, Reaction)>> {
    let sql = format!(
        "SELECT DISTINCT wanted.space, wanted.name, reaction.kind, reaction.name::text {WANTED} \
         CROSS JOIN LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid)) part(id) \
         JOIN (SELECT tgrelid, 'trigger', tgname FROM pg_trigger WHERE NOT tgisinternal AND tgenabled = 'O' \
         UNION ALL SELECT ev_class, 'rule', rulename FROM pg_rewrite WHERE ev_type <> '1' AND ev_enabled = 'O' \
         UNION ALL SELECT unnest(ARRAY[conrelid, confrelid]), 'foreign key', conname FROM pg_constraint WHERE contype = 'f') \
         reaction(id, kind, name) ON reaction.id = part.id ORDER BY 1, 2, 3, 4"
    );
    let rows = catalog::query(connection, &sql, tables).await?.into_iter();
    rows.map(|(id, row)| Ok((id, Reaction { kind: row.try_get(2)?, name: row.try_get(3)? })))
        .collect()
}

/// See [`millrace_model::Placement::order_constraint`]. The first unique index is the key's own.
pub(super) async fn order_constraints(
    connection: &Connection,
    role: Role,
    tables: &[TableId],
) -> Result<BTreeMap<TableId, String>> {
    // A foreign key acts through triggers of its own.
    let acting = if role == Role::Replica { "('A', 'R')" } else { "('A', 'O')" };
    let sql = format!(
        "SELECT wanted.space, wanted.name, min(found.what) {WANTED} \
         CROSS JOIN LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid)) part(id) \
         CROSS JOIN LATERAL (SELECT CASE WHEN tgisinternal THEN 'a foreign key' ELSE 'a trigger' END \
         FROM pg_trigger WHERE tgrelid = part.id AND tgenabled IN {acting} \
         UNION ALL SELECT 'a rule' FROM pg_rewrite WHERE ev_class = part.id AND ev_enabled IN {acting} \
         UNION ALL SELECT 'a second unique key or an exclusion constraint' FROM pg_index \
         WHERE indrelid = part.id AND (indisunique OR indisexclusion) HAVING count(*) > 1) found(what) GROUP BY 1, 2"
    );
    let rows = catalog::query(connection, &sql, tables).await?.into_iter();
    rows.map(|(id, row)| Ok((id, row.try_get(2)?))).collect()
}
