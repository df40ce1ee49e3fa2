//! What a server and its tables must allow, found out before a job writes anything.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use millrace_model::{Diagnostic, Schema, TableId};
use serde::Deserialize;

use super::server::Server;
use super::session::Parameter;
use super::slots::MORE_SLOTS;
use super::watch::View;
use super::wire::{Mode, Wire};
use crate::sql::QUOTE;

const EXCLUDE: &str = "leave it out with `tables.exclude`";

#[derive(Deserialize)]
struct LogSettings {
    wal_level: String,
    free_slots: i64,
    standbys: String,
}

#[derive(Deserialize)]
struct Access {
    oid: u32,
    may_read: bool,
    hides_rows: bool,
    estimated_rows: u64,
}

/// Fails unless the log has every change of `tables`, or the job can make it so.
pub(super) async fn check_log(server: &Server, tables: &[TableId]) -> Result<()> {
    let endpoint = &server.settings.endpoint;
    ensure!(
        !server.facts.is_standby,
        Diagnostic::new(format!("{endpoint} is a standby, which serves only `snapshot` jobs"))
            .help("point the source at the primary")
    );
    let query = "json_build_object('wal_level', current_setting('wal_level'), 'standbys', current_setting('synchronous_standby_names'), \
                 'free_slots', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots))";
    let LogSettings { wal_level, free_slots, standbys } =
        server.session.value(query, Parameter::None).await?;
    if wal_level != "logical" {
        let help = "run `ALTER SYSTEM SET wal_level = logical` and restart the server; on RDS, set `rds.logical_replication`, and on Cloud SQL `cloudsql.logical_decoding`";
        bail!(
            Diagnostic::new(format!(
                "{endpoint} has `wal_level = {wal_level}`, and its log has no rows"
            ))
            .help(help)
        );
    }
    if standbys
        .split([',', '(', ')', ' ', '"'])
        .any(|name| name == "*" || name.eq_ignore_ascii_case("millrace"))
    {
        let message = format!(
            "{endpoint} would take the job for a synchronous standby, and have the application's commits wait for it"
        );
        bail!(
            Diagnostic::new(message)
                .help("list the standbys by name in `synchronous_standby_names`")
        );
    }
    if free_slots <= 0 && server.slots.all(&server.session).await?.is_empty() {
        bail!(Diagnostic::new(format!("{endpoint} has no free replication slot")).help(MORE_SLOTS));
    }
    Wire::open(endpoint, Mode::Replication).await?;
    let view = server.watch.look_at(tables).await?;
    check_logged(&view, tables)?;
    server.publisher().check(&view, tables).await
}

pub(super) fn check_logged(view: &View, tables: &[TableId]) -> Result<(), Diagnostic> {
    let mut parts = tables
        .iter()
        .filter_map(|id| view.catalog.named(id))
        .flat_map(|table| view.catalog.leaves(table.oid));
    let Some(part) = parts.find(|part| part.is_unlogged) else { return Ok(()) };
    let help = format!("run `ALTER TABLE {} SET LOGGED`, or {EXCLUDE}", QUOTE.table(&part.id));
    Err(Diagnostic::new(format!("{} is unlogged, so the log has none of its changes", part.id))
        .help(help))
}

pub(super) fn check_columns(id: &TableId, schema: &Schema) -> Result<(), Diagnostic> {
    let mut names = HashSet::new();
    match schema.columns.iter().find(|column| !names.insert(column.name.to_lowercase())) {
        Some(column) => Err(Diagnostic::new(format!("{id} has two columns named `{}` that differ only in case, which rules and most sinks cannot tell apart", column.name)).help(format!("rename one, or {EXCLUDE}"))),
        None if names.is_empty() => Err(Diagnostic::new(format!("{id} has no columns")).help(EXCLUDE).retryable()),
        None => Ok(()),
    }
}

/// Fails unless a copy would give all rows of these tables. Gives an estimate of each one's rows.
pub(super) async fn check_readable(
    server: &Server,
    view: &View,
    tables: &[u32],
) -> Result<HashMap<u32, u64>> {
    let relations = Vec::from_iter(
        tables.iter().flat_map(|&oid| view.catalog.leaves(oid).map(|leaf| leaf.oid).chain([oid])),
    );
    let query = "SELECT oid::int8, coalesce(has_table_privilege(oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE'), true) AS may_read, \
                 row_security_active(oid) AS hides_rows, greatest(CASE relkind WHEN 'r' THEN reltuples::int8 END, pg_stat_get_live_tuples(oid), 0) AS estimated_rows FROM pg_class WHERE oid = ANY ($1)";
    let mut estimates = HashMap::new();
    for Access { oid, may_read, hides_rows, estimated_rows } in
        server.session.rows(query, Parameter::Oids(&relations)).await?
    {
        *estimates.entry(view.catalog.root_of(oid)).or_default() += estimated_rows;
        let Some(id) = view.catalog.table(oid).map(|table| &table.id) else { continue };
        let grant = format!(
            "run `GRANT USAGE ON SCHEMA {} TO ...` and `GRANT SELECT ON {} TO ...`, or {EXCLUDE}",
            QUOTE.name(&id.database),
            QUOTE.table(id)
        );
        ensure!(
            may_read,
            Diagnostic::new(format!("the source's user may not read all of {id}")).help(grant)
        );
        let hidden = format!(
            "row-level security may hide rows of {id} from the copy, while the log has all of them"
        );
        ensure!(
            !hides_rows,
            Diagnostic::new(hidden).help(format!(
                "run `ALTER ROLE ... BYPASSRLS` for the source's user, or {EXCLUDE}"
            ))
        );
        if let Some(foreign) = view.catalog.leaves(oid).find(|leaf| leaf.kind == 'f') {
            bail!(
                Diagnostic::new(format!("{id} has a partition on another server, {}", foreign.id))
                    .help(EXCLUDE)
            );
        }
    }
    Ok(estimates)
}
