//! The job's publication. It lists each table by name, and never one whose UPDATE and DELETE the
//! server would then refuse.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, TableId};

use super::catalog::{Publication, Relation};
use super::session::{Parameter, Session};
use super::slots::POLL;
use super::watch::View;
use crate::sql::{QUOTE, string};

/// The comment on a publication that a job may alter and drop.
const MARK: &str = "Made by Millrace, which adds its tables to it";
const PATIENCE_BEFORE_WARNING: Duration = Duration::from_secs(5);

/// The transactions that are writing to this database, among the locks `own`.
const WRITERS: &str = "FROM pg_locks own WHERE own.locktype = 'transactionid' AND own.granted AND own.mode = 'ExclusiveLock' AND own.virtualtransaction IN \
    (SELECT virtualtransaction FROM pg_locks WHERE mode <> 'AccessShareLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))";

pub(super) struct Publisher<'a> {
    pub(super) session: &'a Session,
    pub(super) name: &'a str,
    pub(super) server_version: u32,
}

pub(super) fn is_ours(publication: &Publication) -> bool {
    publication.comment.as_deref() == Some(MARK)
}

/// Fails, with the statements that mend it, if the log could not tell the tables' changes.
pub(super) fn check_identities(view: &View, tables: &[TableId]) -> Result<(), Diagnostic> {
    let (mut names, mut statements) = (Vec::new(), Vec::new());
    for (id, table) in tables.iter().filter_map(|id| Some(id).zip(view.named(id))) {
        if let Some(&column) =
            table.unlogged.iter().find(|column| table.schema.key_columns().contains(column))
        {
            let message = format!(
                "the key of {id} has the generated column `{}`, which the log lacks",
                table.schema.columns[column].name
            );
            return Err(Diagnostic::new(message).help("leave the table out with `tables.exclude`; from PostgreSQL 18 on, the log has stored generated columns"));
        }
        let needs_full =
            table.is_full || table.unidentified.iter().any(|(_, index)| index.is_none());
        if needs_full && table.has_virtual_column {
            let message = format!(
                "PostgreSQL would refuse UPDATE and DELETE on {id} once it is published, since it has a virtual column and no key as its replica identity"
            );
            return Err(Diagnostic::new(message).help("give it a primary key and `REPLICA IDENTITY DEFAULT`, or leave it out with `tables.exclude`"));
        }
        for (part, index) in &table.unidentified {
            let identity = index
                .as_ref()
                .map_or("FULL".into(), |index| format!("USING INDEX {}", QUOTE.name(index)));
            names.push(part.to_string());
            statements
                .push(format!("ALTER TABLE {} REPLICA IDENTITY {identity};", QUOTE.table(part)));
        }
    }
    let (subject, object) = match &names[..] {
        [] => return Ok(()),
        [only] => (format!("{only} has"), "it"),
        [first, others @ ..] => (format!("{first} and {} more have", others.len()), "them"),
    };
    // A table that is being loaded often gets its key a little later.
    Err(Diagnostic::new(format!("{subject} no replica identity, so publishing {object} would make the application's UPDATE and DELETE fail"))
        .help(format!("add a primary key, leave {object} out with `tables.exclude`, or run: {}", statements.join(" ")))
        .retryable())
}

/// What the publication must list to have all of `tables`. A new partition does not inherit
/// REPLICA IDENTITY FULL, so without a primary key each partition is listed by itself.
pub(super) fn unpublished<'a>(view: &'a View, tables: &[TableId]) -> Vec<&'a Relation> {
    let catalog = &view.catalog;
    let units = tables.iter().filter_map(|id| catalog.named(id).zip(view.named(id))).flat_map(
        |(table, described)| match table.kind == 'p' && described.has_primary_key {
            true if catalog.leaves(table.oid).next().is_some()
                && catalog
                    .leaves(table.oid)
                    .all(|leaf| catalog.published_by(leaf.oid).is_some()) =>
            {
                Vec::new()
            }
            true => vec![table],
            false => catalog.leaves(table.oid).collect(),
        },
    );
    units.filter(|unit| catalog.published_by(unit.oid).is_none()).collect()
}

impl Publisher<'_> {
    /// None if it has all of `tables`.
    fn statements(&self, view: &View, tables: &[TableId]) -> Vec<String> {
        let (name, missing) = (QUOTE.name(self.name), unpublished(view, tables));
        let list =
            Vec::from_iter(missing.iter().map(|unit| format!("ONLY {}", QUOTE.table(&unit.id))));
        let options = if self.server_version >= 18 {
            " WITH (publish_generated_columns = stored)"
        } else {
            ""
        };
        let creation = view
            .catalog
            .publication
            .is_none()
            .then(|| format!("CREATE PUBLICATION {name}{options}"));
        // Each statement holds a lock on its tables, and the server has few.
        let additions = list
            .chunks(100)
            .map(|list| format!("ALTER PUBLICATION {name} ADD TABLE {}", list.join(", ")));
        creation.into_iter().chain(additions).collect()
    }

    /// Fails unless the publication has all changes of `tables`, or the job can make it so.
    pub(super) async fn check(&self, view: &View, tables: &[TableId]) -> Result<()> {
        check_identities(view, tables)?;
        let (catalog, name) = (&view.catalog, self.name);
        if let Some(publication) = &catalog.publication {
            let another = format!("or name another `publication.name` than {name}");
            if !publication.has_all_changes {
                let statement = format!(
                    "ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate')",
                    QUOTE.name(name)
                );
                return Err(Diagnostic::new(format!(
                    "the publication {name} leaves some kinds of change out"
                ))
                .help(format!("run `{statement}`, {another}"))
                .into());
            }
            let roots =
                BTreeSet::from_iter(publication.filtered.iter().map(|&oid| catalog.root_of(oid)));
            if let Some(id) = tables
                .iter()
                .find(|id| catalog.named(id).is_some_and(|table| roots.contains(&table.oid)))
            {
                return Err(Diagnostic::new(format!(
                    "the publication {name} has only some rows or columns of {id}"
                ))
                .help(format!("publish the whole table, {another}; a transform rule can filter it"))
                .into());
            }
        }
        let statements = self.statements(view, tables);
        if statements.is_empty() {
            return Ok(());
        }
        let missing = Vec::from_iter(unpublished(view, tables).iter().map(|unit| unit.oid));
        let unowned = "(SELECT min(oid::regclass::text) FROM pg_class WHERE oid = ANY ($1) AND NOT pg_has_role(relowner, 'USAGE'))";
        let may_create = "has_database_privilege(current_database(), 'CREATE')";
        let obstacle = match (
            &catalog.publication,
            self.session.value::<Option<String>>(unowned, Parameter::Oids(&missing)).await?,
        ) {
            (Some(publication), _) if !is_ours(publication) => {
                "it has not made that publication".into()
            }
            (_, Some(table)) => format!("its user does not own {table}"),
            (None, _) if !self.session.value::<bool>(may_create, Parameter::None).await? => {
                "its user lacks CREATE on the database".into()
            }
            _ => return Ok(()),
        };
        let message =
            format!("the job cannot add its tables to the publication {name}, since {obstacle}");
        Err(Diagnostic::new(message)
            .help(format!("have their owner run: {};", statements.join("; ")))
            .retryable()
            .into())
    }

    /// Says whether it has had to change anything.
    pub(super) async fn publish(&self, view: &View, tables: &[TableId]) -> Result<bool> {
        self.check(view, tables).await?;
        let mut statements = self.statements(view, tables);
        if let Some(creation) =
            statements.first_mut().filter(|_| view.catalog.publication.is_none())
        {
            *creation +=
                &format!("; COMMENT ON PUBLICATION {} IS {}", QUOTE.name(self.name), string(MARK));
        }
        for statement in &statements {
            self.session
                .execute(statement)
                .await
                .with_context(|| format!("cannot publish the job's tables in {}", self.name))?;
        }
        Ok(!statements.is_empty())
    }

    /// Takes tables that have lost their replica identity out, so that the application can write to them again.
    pub(super) async fn withdraw_unidentified(&self, view: &View) -> Result<()> {
        let Some(publication) =
            view.catalog.publication.as_ref().filter(|publication| is_ours(publication))
        else {
            return Ok(());
        };
        let is_harmed = |root: u32| {
            view.described.get(&root).is_some_and(|table| !table.unidentified.is_empty())
        };
        let listed = publication.tables.keys().filter(|&&oid| is_harmed(view.catalog.root_of(oid)));
        for table in listed.filter_map(|oid| view.catalog.relations.get(oid)) {
            self.session
                .execute(&format!(
                    "ALTER PUBLICATION {} DROP TABLE ONLY {}",
                    QUOTE.name(self.name),
                    QUOTE.table(&table.id)
                ))
                .await?;
            tracing::warn!(
                "{} has lost its replica identity, and is no longer published",
                table.id
            );
        }
        Ok(())
    }

    /// Waits for the transactions that were running when a table was last published. The log lacks
    /// what they had written by then, so a copy must see it.
    pub(super) async fn await_earlier_writers(&self) -> Result<()> {
        let newest = format!(
            "SELECT min(age(r.xmin)) FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid WHERE p.pubname = {}",
            string(self.name)
        );
        await_writers(self.session, &format!("age(own.transactionid) > ({newest})")).await
    }
}

/// Waits until those transactions have ended that are writing to the database now, and meet `condition`.
pub(super) async fn await_writers(session: &Session, condition: &str) -> Result<()> {
    let (mut condition, mut warn_at) =
        (condition.to_owned(), Some(Instant::now() + PATIENCE_BEFORE_WARNING));
    loop {
        let query = format!(
            "ARRAY(SELECT json_build_array(own.transactionid::text::int8, own.pid) {WRITERS} AND {condition})"
        );
        let writers: Vec<(u32, Option<u32>)> = session.value(&query, Parameter::None).await?;
        let Some((xid, process)) = writers.first() else { return Ok(()) };
        if warn_at.take_if(|time| Instant::now() >= *time).is_some() {
            let holder = process.map_or("which is prepared".into(), |process| {
                format!("of the source's process {process}")
            });
            tracing::warn!(
                "waiting for the end of transaction {xid}, {holder}, which has begun before the job reads the log"
            );
        }
        let xids = Vec::from_iter(writers.iter().map(|(xid, _)| format!("'{xid}'")));
        condition = format!("own.transactionid IN ({})", xids.join(", "));
        tokio::time::sleep(POLL).await;
    }
}
