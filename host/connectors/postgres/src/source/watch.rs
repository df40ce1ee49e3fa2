//! Watches the catalog, which is where DDL shows, and knows from which position on each finding holds.
//!
//! The source and the reader of its log share one watch. So no schema that the job has is newer
//! than the watch's latest view.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millrace_model::{KnownTable, TableId};
use tokio::sync::{Mutex, MutexGuard};

use super::catalog::Catalog;
use super::describe::{Described, describe, with_partitions};
use super::position::WalPosition;
use super::session::{Parameter, Session};
use super::settings::Settings;

const LABELS_DIGEST: &str =
    "(SELECT concat(count(*), ' ', sum(hashtext(xmin::text))) FROM pg_enum)";
/// Changes with any DDL on the relations `$1` or their types, and with the set of all tables. A row of
/// the catalog has the id of the transaction that has last written it.
const DIGEST: &str = "(SELECT concat(count(*), ' ', sum(hashtext(writer::text))) FROM ( \
    SELECT xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm', 'f', 'c') \
    UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid = ANY ($1 || ARRAY(SELECT oid FROM pg_class WHERE relkind = 'c')) AND attnum > 0 \
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid = ANY ($1) UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = ANY ($1) \
    UNION ALL SELECT xmin FROM pg_description WHERE objoid = ANY ($1) UNION ALL SELECT xmin FROM pg_inherits \
    UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typrelid = 0 AND typelem = 0 UNION ALL SELECT xmin FROM pg_enum \
    UNION ALL SELECT xmin FROM pg_namespace WHERE nspname !~ '^pg_' \
    UNION ALL SELECT xmin FROM pg_publication UNION ALL SELECT xmin FROM pg_publication_rel \
    UNION ALL SELECT xmin FROM pg_depend WHERE classid = to_regclass('pg_publication_namespace')) writers(writer))";
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// A large catalog is looked at more seldom, so that this takes at most a twentieth of the time.
const REST_FOR_EACH_LOOK: u32 = 20;
const VISIBILITY_POLL: Duration = Duration::from_millis(10);

pub(super) struct Watch(Mutex<Watcher>);

/// The catalog at the last look.
#[derive(Default)]
pub(super) struct View {
    pub(super) catalog: Catalog,
    /// The tables that the job has asked for, by their oids.
    pub(super) described: HashMap<u32, Described>,
    /// The end of the log after the first look.
    first_lsn: u64,
    /// The same after the look that first found each table as it is now, or found it gone.
    changed_at: HashMap<u32, u64>,
    /// The tables that have got their names since the first look, each with that end.
    pub(super) named_at: HashMap<u32, u64>,
}

pub(super) struct Watcher {
    session: Session,
    settings: Arc<Settings>,
    server_version: u32,
    /// A standby has no end of its own log, and serves only `snapshot` jobs.
    is_standby: bool,
    pub(super) view: Arc<View>,
    pub(super) known: Arc<Vec<KnownTable>>,
    /// How far the log has been read.
    pub(super) read_to: Option<WalPosition>,
    watched: BTreeSet<u32>,
    /// Those with their partitions.
    digested: Vec<u32>,
    /// Empty if the next look must read everything.
    digest: String,
    labels_digest: String,
    /// The transactions whose DDL the view has, and those whose new labels it has.
    seen: Visibility,
    labels_seen: Visibility,
    /// Transactions that the log has brought, and that queries may not see yet.
    unseen: Vec<u32>,
    next_look: Instant,
    /// A look has been cancelled in its transaction.
    is_in_transaction: bool,
}

/// Which transactions a snapshot sees. Their ids wrap round.
#[derive(Clone, Default)]
pub(super) struct Visibility {
    /// The first that had not begun.
    limit: Option<u32>,
    running: Vec<u32>,
}

impl Visibility {
    /// From the text of a `pg_snapshot`.
    fn parse(text: &str) -> Result<Self> {
        let xid = |digits: &str| Ok(digits.parse::<u64>()? as u32);
        let [_, limit, running] = text.split(':').collect::<Vec<_>>()[..] else {
            anyhow::bail!("the server gives no snapshot")
        };
        Ok(Visibility {
            limit: Some(xid(limit)?),
            running: running.split_terminator(',').map(xid).collect::<Result<_>>()?,
        })
    }

    pub(super) fn sees(&self, xid: u32) -> bool {
        self.limit.is_some_and(|limit| (xid.wrapping_sub(limit) as i32) < 0)
            && !self.running.contains(&xid)
    }
}

impl View {
    /// From here on, the log is of the table as this view has it.
    pub(super) fn holds_from(&self, table: u32) -> u64 {
        self.changed_at.get(&table).copied().unwrap_or(self.first_lsn)
    }

    pub(super) fn named(&self, id: &TableId) -> Option<&Described> {
        self.described.get(&self.catalog.named(id)?.oid)
    }

    fn after(
        earlier: &View,
        catalog: Catalog,
        described: HashMap<u32, Described>,
        lsn: u64,
    ) -> Self {
        if earlier.first_lsn == 0 {
            return View { catalog, described, first_lsn: lsn.max(1), ..View::default() };
        }
        let (mut changed_at, mut named_at) = (earlier.changed_at.clone(), earlier.named_at.clone());
        for &oid in earlier.catalog.by_name.values().chain(catalog.by_name.values()) {
            let [old_name, name] = [&earlier.catalog, &catalog]
                .map(|catalog| catalog.table(oid).map(|table| &table.id));
            let [was, is] = [&earlier.described, &described]
                .map(|described| described.get(&oid).map(|table| &table.schema));
            named_at.extend((old_name != name).then_some((oid, lsn)));
            changed_at.extend((old_name != name || was != is).then_some((oid, lsn)));
        }
        named_at.retain(|oid, _| catalog.table(*oid).is_some());
        View { catalog, described, first_lsn: earlier.first_lsn, changed_at, named_at }
    }
}

impl Watch {
    pub(super) async fn open(
        settings: Arc<Settings>,
        server_version: u32,
        is_standby: bool,
    ) -> Result<Self> {
        let (view, known, watched, digested, digest, labels_digest, seen, labels_seen, unseen) =
            Default::default();
        let session = Session::open(&settings.endpoint).await?;
        Ok(Watch(Mutex::new(Watcher {
            session,
            settings,
            server_version,
            is_standby,
            read_to: None,
            view,
            known,
            watched,
            digested,
            digest,
            labels_digest,
            seen,
            labels_seen,
            unseen,
            next_look: Instant::now(),
            is_in_transaction: false,
        })))
    }

    pub(super) async fn lock(&self) -> MutexGuard<'_, Watcher> {
        self.0.lock().await
    }

    /// The catalog as it is now, with these tables described too from now on.
    pub(super) async fn look_at(&self, tables: &[TableId]) -> Result<Arc<View>> {
        self.lock().await.look(tables).await
    }
}

impl Watcher {
    pub(super) fn recall(&mut self, known: Vec<KnownTable>) {
        for table in &known {
            if self.watched.insert(table.number) {
                self.digest.clear();
            }
        }
        self.known = known.into();
    }

    pub(super) fn is_due(&self) -> bool {
        Instant::now() >= self.next_look
    }

    pub(super) fn seen(&self) -> &Visibility {
        &self.seen
    }

    /// For transactions that the log has brought.
    pub(super) fn note_committed(&mut self, xids: impl Iterator<Item = u32>) {
        self.unseen.extend(xids.filter(|xid| !self.seen.sees(*xid)));
    }

    /// Waits until queries see all transactions that the log has brought. One that waits for a
    /// synchronous standby is in the log before that.
    pub(super) async fn await_committed(&mut self) -> Result<()> {
        while !self.unseen.is_empty() {
            let (now, _) = self.snapshot_and("''", &[]).await?;
            self.unseen.retain(|xid| !now.sees(*xid));
            if !self.unseen.is_empty() {
                tokio::time::sleep(VISIBILITY_POLL).await;
            }
        }
        Ok(())
    }

    /// Makes the view have what a transaction of the log, and all before it, have done.
    pub(super) async fn catch_up_with(&mut self, xid: u32) -> Result<()> {
        while !self.seen.sees(xid) {
            self.look(&[]).await?;
            if !self.seen.sees(xid) {
                tokio::time::sleep(VISIBILITY_POLL).await;
            }
        }
        Ok(())
    }

    /// The same for the labels of enums alone. The log does not describe a table again when it can
    /// have a new one, so this comes before any row that has an enum.
    pub(super) async fn catch_up_labels_with(&mut self, xid: u32) -> Result<()> {
        while !self.labels_seen.sees(xid) {
            // Each look then serves the transactions of that time too.
            tokio::time::sleep(VISIBILITY_POLL).await;
            match self.snapshot_and(LABELS_DIGEST, &[]).await? {
                (seen, digest) if digest == self.labels_digest => self.labels_seen = seen,
                _ => drop(self.look(&[]).await?),
            }
        }
        Ok(())
    }

    async fn snapshot_and(
        &mut self,
        digest: &str,
        relations: &[u32],
    ) -> Result<(Visibility, String)> {
        if std::mem::take(&mut self.is_in_transaction) {
            self.session.execute("ROLLBACK").await?;
        }
        self.query_digest(digest, relations).await
    }

    async fn query_digest(&self, digest: &str, relations: &[u32]) -> Result<(Visibility, String)> {
        let expression = format!("json_build_array(pg_current_snapshot()::text, {digest})");
        let (snapshot, digest): (String, String) =
            self.session.value(&expression, Parameter::Oids(relations)).await?;
        Ok((Visibility::parse(&snapshot)?, digest))
    }

    pub(super) async fn look(&mut self, tables: &[TableId]) -> Result<Arc<View>> {
        let started = Instant::now();
        let (mut seen, digest) = self.snapshot_and(DIGEST, &self.digested.clone()).await?;
        let is_new = |id: &TableId| {
            self.view.catalog.named(id).is_some_and(|table| !self.watched.contains(&table.oid))
        };
        if digest != self.digest || tables.iter().any(is_new) {
            seen = self.read(tables).await.with_context(|| {
                format!("cannot read the catalog of {}", self.settings.endpoint)
            })?;
        }
        self.unseen.retain(|xid| !seen.sees(*xid));
        (self.labels_seen, self.seen) = (seen.clone(), seen);
        self.next_look =
            Instant::now() + SHORTEST_INTERVAL.max(started.elapsed() * REST_FOR_EACH_LOOK);
        Ok(self.view.clone())
    }

    async fn read(&mut self, tables: &[TableId]) -> Result<Visibility> {
        self.is_in_transaction = true;
        self.digest.clear();
        self.session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let catalog =
            Catalog::read(&self.session, &self.settings.publication, self.server_version).await?;
        self.watched.extend(tables.iter().filter_map(|id| Some(catalog.named(id)?.oid)));
        self.watched.retain(|oid| catalog.relations.contains_key(oid));
        let logs_generated = catalog
            .publication
            .as_ref()
            .map_or(self.server_version >= 18, |publication| publication.has_generated_columns);
        let described = describe(
            &self.session,
            &catalog,
            &self.watched,
            &self.settings.as_text,
            logs_generated,
        )
        .await?;
        self.digested = with_partitions(&catalog, &self.watched);
        let (seen, digest) = self.query_digest(DIGEST, &self.digested).await?;
        let (_, labels_digest) = self.query_digest(LABELS_DIGEST, &[]).await?;
        self.session.execute("COMMIT").await?;
        self.is_in_transaction = false;
        let lsn = if self.is_standby { 0 } else { self.session.log_ends().await?.0 };
        self.view = View::after(&self.view, catalog, described, lsn).into();
        (self.digest, self.labels_digest) = (digest, labels_digest);
        Ok(seen)
    }
}
