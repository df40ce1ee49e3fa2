//! Reads the log into batches, and puts the statements that the catalog shows between its transactions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use millrace_model::{
    ChangeReader, Diagnostic, ErrorKind, Gap, GapCause, Image, KnownTable, LogBatch, Operation,
    Position, Subscription,
};
use pgwire_replication::Lsn;

use super::ddl::{Findings, Reported};
use super::pgoutput::{Message, Relation, RowChange};
use super::position::{Previous, WalPosition};
use super::publication;
use super::replication::{Event, GARBLED, Replication, Transaction};
use super::rows::Subscribed;
use super::server::Server;
use super::slots::START_OVER;
use super::version::Identified;
use super::watch::{View, Visibility};
use super::{checks, compare};

const BATCH_IMAGES: usize = 8192;
const BATCH_BYTES: usize = 2 << 20;
/// How long a batch gathers transactions that keep coming.
const BATCH_TIME: Duration = Duration::from_millis(50);
const IDLE_TIME: Duration = Duration::from_secs(1);

pub(super) struct LogReader {
    server: Arc<Server>,
    replication: Replication,
    /// It reads for a run, which may change the publication and start again.
    is_for_run: bool,
    position: WalPosition,
    /// The stream has brought nothing between `position` and here.
    quiet_until: u64,
    /// Where the last batch has ended.
    given: WalPosition,
    /// What the log must still bring before `position`, to be the one that the job has read.
    expected: Option<Previous>,
    /// Those that have yet to be taken up.
    subscriptions: Option<Vec<Subscription>>,
    tables: Vec<Subscribed>,
    /// By the oid of a relation, the indices of the tables that get its rows.
    receivers: HashMap<u32, Vec<usize>>,
    /// The log's latest description of each relation.
    relations: HashMap<u32, Arc<Relation>>,
    view: Arc<View>,
    seen: Visibility,
    known: Arc<Vec<KnownTable>>,
    reported: Reported,
    /// From this position on, the view may have something to report.
    next_finding: u64,
    /// A transaction that has arrived, and of which no row has been decoded.
    waiting: Option<Box<Transaction>>,
    decoding: Option<Decoding>,
    batch: OpenBatch,
    /// Scratch space.
    change: RowChange,
    message: Vec<u8>,
}

struct Decoding {
    transaction: Box<Transaction>,
    /// By the index of a table that it truncates: how many of its messages are void for that table.
    void: HashMap<usize, usize>,
    /// The open batch lists it.
    is_listed: bool,
}

#[derive(Default)]
struct OpenBatch {
    batch: LogBatch,
    bytes: usize,
    /// The indices of the tables that have images in it.
    tables: Vec<usize>,
    xids: Vec<u32>,
}

impl LogReader {
    /// `replication` has been started at [`LogReader::first_lsn`].
    pub(super) fn new(
        server: Arc<Server>,
        replication: Replication,
        start: &WalPosition,
        expected: Option<Previous>,
        is_for_run: bool,
    ) -> Self {
        let position = WalPosition {
            previous: start.previous.or(Some(Previous::NothingSince(start.lsn))),
            ..start.clone()
        };
        LogReader {
            server,
            replication,
            is_for_run,
            given: position.clone(),
            position,
            expected,
            subscriptions: None,
            tables: Vec::new(),
            receivers: HashMap::new(),
            relations: HashMap::new(),
            view: Arc::default(),
            seen: Visibility::default(),
            known: Arc::default(),
            reported: Reported::default(),
            next_finding: 0,
            quiet_until: 0,
            waiting: None,
            decoding: None,
            batch: OpenBatch::default(),
            change: RowChange::default(),
            message: Vec::new(),
        }
    }

    /// Where a stream must start to show whether the log before `start` is still the one that the job
    /// has read, and what it must then bring. The slot has been told of all before `confirmed`.
    pub(super) fn first_lsn(start: &WalPosition, confirmed: u64) -> (u64, Option<Previous>) {
        match start.previous {
            Some(previous @ Previous::Commit { lsn, .. }) if lsn >= confirmed => {
                (lsn, Some(previous))
            }
            Some(Previous::Commit { lsn, .. } | Previous::NothingSince(lsn))
                if confirmed < start.lsn =>
            {
                (lsn.max(confirmed), Some(Previous::NothingSince(lsn)))
            }
            _ => (start.lsn, None),
        }
    }

    /// Takes up new subscriptions, and the catalog as the watch has it.
    async fn refresh(&mut self, may_look: bool) -> Result<()> {
        if let Some(subscriptions) = self.subscriptions.take() {
            self.tables = subscriptions.into_iter().map(Subscribed::new).collect::<Result<_>>()?;
            (self.next_finding, self.receivers) = (0, HashMap::new());
        }
        let server = self.server.clone();
        let mut watch = server.watch.lock().await;
        if may_look && watch.is_due() {
            watch.look(&[]).await?;
        }
        self.seen.clone_from(watch.seen());
        if !Arc::ptr_eq(&self.view, &watch.view) || !Arc::ptr_eq(&self.known, &watch.known) {
            if !Arc::ptr_eq(&self.view, &watch.view) {
                self.reported.note_new_view();
            }
            (self.view, self.known) = (watch.view.clone(), watch.known.clone());
            (self.next_finding, self.receivers) = (0, HashMap::new());
            self.tables
                .iter_mut()
                .filter(|table| table.has_own_types)
                .for_each(|table| table.reviewed.clear());
            drop(watch);
            self.check_publication().await?;
        }
        Ok(())
    }

    /// The job is planned again if its publication no longer serves, which mends that or says how to.
    async fn check_publication(&self) -> Result<()> {
        let ids = Vec::from_iter(
            self.tables
                .iter()
                .filter_map(|table| Some(self.view.catalog.table(table.oid)?.id.clone())),
        );
        ensure!(self.view.catalog.publication.is_some(), self.server.dropped_publication());
        if !self.is_for_run {
            return Ok(());
        }
        let publisher = self.server.publisher();
        publisher.withdraw_unidentified(&self.view).await?;
        publisher.check(&self.view, &ids).await?;
        let stale = Diagnostic::new(format!(
            "the publication {} lacks some of the job's tables",
            publisher.name
        ));
        ensure!(
            publication::unpublished(&self.view, &ids).is_empty(),
            stale.with_kind(ErrorKind::StalePlan)
        );
        Ok(())
    }

    /// What the catalog has shown, and the log has come to by now.
    fn find_settled(&mut self) -> Result<Findings> {
        let (mut findings, lsn, mut next) = (Findings::default(), self.position.lsn, u64::MAX);
        if lsn < self.next_finding {
            return Ok(findings);
        }
        for (index, table) in self.tables.iter().enumerate() {
            let Some(current) = self
                .view
                .described
                .get(&table.oid)
                .filter(|current| current.schema != table.table.schema)
            else {
                continue;
            };
            match self.view.holds_from(table.oid).max(table.from.lsn) {
                from if from > lsn => next = next.min(from),
                _ => {
                    checks::check_columns(&table.table.id, &current.schema)?;
                    findings.alter(
                        (index, table),
                        &current.schema,
                        (&self.view, current),
                        &mut self.reported,
                    )?
                }
            }
        }
        self.next_finding =
            next.min(findings.follow_names(&self.view, &self.known, lsn, &mut self.reported)?);
        Ok(findings)
    }

    /// The indices of the tables that get a relation's rows.
    fn receivers_of(&mut self, relation: u32) -> &[usize] {
        self.receivers.entry(relation).or_insert_with(|| {
            let root = self.view.catalog.root_of(relation);
            let gets_rows = |table: &Subscribed| {
                table.oid == root || table.oid == relation || table.version.part(relation).is_some()
            };
            (0..self.tables.len()).filter(|&index| gets_rows(&self.tables[index])).collect()
        })
    }

    /// The interim schemas that a transaction's rows need.
    async fn find_before(&mut self, transaction: &Transaction) -> Result<Findings> {
        let mut has_own_types = false;
        for &oid in &transaction.changed {
            for place in 0..self.receivers_of(oid).len() {
                has_own_types |= self.tables[self.receivers[&oid][place]].has_own_types;
            }
        }
        if !self.seen.sees(transaction.xid) && (has_own_types || !transaction.relations.is_empty())
        {
            let mut watch = self.server.watch.lock().await;
            match transaction.relations.is_empty() {
                true => watch.catch_up_labels_with(transaction.xid).await?,
                false => watch.catch_up_with(transaction.xid).await?,
            }
            drop(watch);
            self.refresh(false).await?;
        }
        let mut findings = Findings::default();
        for &oid in &transaction.changed {
            self.receivers_of(oid);
            let Some(relation) = transaction.relations.get(&oid).or(self.relations.get(&oid))
            else {
                continue;
            };
            for &index in &self.receivers[&oid] {
                let table = &mut self.tables[index];
                if table.from.lsn > transaction.commit_lsn
                    || table
                        .reviewed
                        .get(&oid)
                        .is_some_and(|reviewed| Arc::ptr_eq(reviewed, relation))
                {
                    continue;
                }
                table.reviewed.insert(oid, relation.clone());
                let Some(current) = self
                    .view
                    .described
                    .get(&table.oid)
                    .filter(|current| current.schema != table.table.schema)
                else {
                    continue;
                };
                match compare::interim(&Identified::of(&table.table.schema)?, current, relation)? {
                    Some(schema) => {
                        checks::check_columns(&table.table.id, &schema)?;
                        findings.alter(
                            (index, table),
                            &schema,
                            (&self.view, current),
                            &mut self.reported,
                        )?
                    }
                    None => table.is_in_doubt = true,
                }
            }
        }
        Ok(findings)
    }

    /// The transaction's TRUNCATEs that have yet to be reported, and see [`Decoding::void`].
    fn find_truncations(&mut self, transaction: &Transaction) -> (Findings, HashMap<usize, usize>) {
        let (mut findings, mut void, mut truncated) =
            (Findings::default(), HashMap::new(), Vec::new());
        for (messages_before, relations) in &transaction.truncations {
            for index in
                Vec::from_iter(relations.iter().flat_map(|&oid| self.receivers_of(oid).to_vec()))
            {
                let table = &self.tables[index];
                if relations.contains(&table.oid)
                    || table.version.parts.iter().all(|part| relations.contains(&part.oid))
                {
                    void.insert(index, *messages_before);
                }
                truncated.push(index);
            }
        }
        let after = (transaction.commit_lsn, true);
        for index in truncated.into_iter().filter(|&index| {
            self.tables[index].from.order() < after && self.position.order() < after
        }) {
            findings.truncate(&self.tables[index].table.id, void.contains_key(&index));
        }
        (findings, void)
    }

    /// Decodes until the batch is full, or the transaction has ended.
    fn decode(&mut self, mut decoding: Decoding) -> Result<()> {
        let mut message = std::mem::take(&mut self.message);
        while decoding.transaction.messages.next(&mut message)? {
            match Message::parse(&message).context(GARBLED)? {
                Message::Row(oid) => self.decode_row(&mut decoding, oid, &message)?,
                Message::Relation(relation) => {
                    drop(self.relations.insert(relation.oid, relation.into()))
                }
                _ => bail!(GARBLED),
            }
            if self.is_full() && decoding.transaction.messages.has_more() {
                (self.decoding, self.message) =
                    (Some(Decoding { is_listed: false, ..decoding }), message);
                return Ok(());
            }
        }
        let Transaction { commit_lsn, end_lsn, time, ref relations, .. } = *decoding.transaction;
        self.relations.extend(relations.iter().map(|(oid, relation)| (*oid, relation.clone())));
        let previous = Some(Previous::Commit { lsn: commit_lsn, time });
        self.position = WalPosition {
            time: Some(time),
            previous,
            ..WalPosition::new(self.position.system, end_lsn)
        };
        self.message = message;
        Ok(())
    }

    fn decode_row(&mut self, decoding: &mut Decoding, oid: u32, message: &[u8]) -> Result<()> {
        if self.receivers_of(oid).is_empty() {
            return Ok(());
        }
        let (relation, open, transaction) =
            (self.relations.get(&oid).context(GARBLED)?, &mut self.batch, &decoding.transaction);
        self.change.read(message, relation.columns.len()).context(GARBLED)?;
        let operations: &[Operation] = match self.change.new.is_present {
            _ if RowChange::is_update(message) => {
                &[Operation::UpdateBefore, Operation::UpdateAfter]
            }
            true => &[Operation::Insert],
            false => &[Operation::Delete],
        };
        let (first_image, mut is_wanted) = (open.batch.images.len() as u32, false);
        for &index in &self.receivers[&oid] {
            let table = &mut self.tables[index];
            let is_void = !decoding.void.is_empty()
                && decoding.void.get(&index).is_some_and(|void| transaction.messages.read <= *void);
            if table.from.lsn > transaction.commit_lsn || is_void {
                continue;
            }
            // Under its root's name, a partition's old rows claim the root's identity, and have only their own.
            let (root, is_direct) = (table.oid, oid != table.oid || !table.version.is_partitioned);
            table.lay_out(relation, || {
                is_direct || self.view.described.get(&root).is_some_and(|current| current.is_full)
            });
            for (image, &operation) in (first_image..).zip(operations) {
                open.tables.extend(
                    table.push(oid, (&self.change, message), operation, image)?.then_some(index),
                );
            }
            is_wanted = true;
        }
        if !is_wanted {
            return Ok(());
        }
        if !std::mem::replace(&mut decoding.is_listed, true) {
            open.batch.transactions.push(millrace_model::Transaction {
                start: Lsn(transaction.commit_lsn).to_string(),
                commit_time: transaction.time,
            });
        }
        let (listed, time) =
            (open.batch.transactions.len() as u32 - 1, (transaction.time / 1_000_000) as u32);
        open.batch.images.extend(operations.iter().map(|&operation| Image {
            operation,
            transaction: listed,
            time,
            cascades: false,
        }));
        open.bytes += message.len().max(8 * relation.columns.len() * operations.len());
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.batch.batch.images.len() >= BATCH_IMAGES || self.batch.bytes >= BATCH_BYTES
    }

    /// Ends the open batch, with `findings` as the statement that follows it and ends at `after`.
    async fn give(
        &mut self,
        findings: Findings,
        after: Option<WalPosition>,
    ) -> Result<Option<LogBatch>> {
        let OpenBatch { mut batch, tables, xids, .. } = std::mem::take(&mut self.batch);
        for table in tables {
            match self.tables[table].finish(table)? {
                Some(images) => batch.tables.push(images),
                None => batch.gaps.push(Gap {
                    table,
                    cause: GapCause::OtherSchema,
                    position: self.given.to_string(),
                }),
            }
        }
        batch.end = self.decoding.is_none().then(|| self.position.clone().into());
        if !findings.is_empty() {
            let after = after.unwrap_or_else(|| self.position.clone());
            let (ddl, gaps) = findings.into_ddl(&self.position, &after);
            (batch.ddl, self.position) = (Some(ddl), after);
            batch.gaps.extend(gaps);
        }
        self.given = self.position.clone();
        let mut watch = self.server.watch.lock().await;
        watch.note_committed(xids.into_iter());
        watch.read_to = Some(self.position.clone());
        Ok(Some(batch))
    }

    /// Takes in what the stream brings next. Says `false` if that is nothing.
    async fn receive(&mut self, patience: Duration, limit: u64) -> Result<bool> {
        let Some(event) = self.replication.next(patience).await? else { return Ok(false) };
        let (reached, commit) = match &event {
            Event::Reached(lsn) => (*lsn, None),
            Event::Transaction(transaction) => (
                transaction.commit_lsn,
                Some(Previous::Commit { lsn: transaction.commit_lsn, time: transaction.time }),
            ),
        };
        // Before version 15, the server also sends the transactions of other tables, without changes.
        let is_empty =
            matches!(&event, Event::Transaction(transaction) if transaction.changed.is_empty());
        if reached < self.position.lsn {
            let Event::Transaction(transaction) = event else { return Ok(true) };
            ensure!(is_empty || self.expected == commit, self.other_history());
            self.expected = if is_empty {
                self.expected
            } else {
                Some(Previous::NothingSince(transaction.end_lsn))
            };
            self.relations.extend(transaction.relations);
            return Ok(true);
        }
        ensure!(
            !matches!(self.expected.take(), Some(Previous::Commit { .. })),
            self.other_history()
        );
        match event {
            Event::Transaction(transaction) if !is_empty => self.waiting = Some(transaction),
            Event::Transaction(transaction) => self.pass(transaction.end_lsn, limit),
            Event::Reached(lsn) => self.pass(lsn, limit),
        }
        Ok(true)
    }

    /// Notes that the log has nothing more before `lsn`.
    fn pass(&mut self, lsn: u64, limit: u64) {
        self.quiet_until = self.quiet_until.max(lsn);
        if self.quiet_until.min(limit) > self.position.lsn {
            self.position = WalPosition {
                previous: self.position.previous,
                ..WalPosition::new(self.position.system, self.quiet_until.min(limit))
            };
        }
    }

    fn other_history(&self) -> Diagnostic {
        let message = format!(
            "the source's log before {} is not the one that the job has read: the server has been restored, or has failed over to one that was behind",
            self.position
        );
        Diagnostic::new(message).help(START_OVER)
    }
}

#[async_trait]
impl ChangeReader for LogReader {
    fn subscribe(&mut self, subscriptions: Vec<Subscription>) {
        self.subscriptions = Some(subscriptions);
    }

    async fn next(&mut self, until: Option<&Position>) -> Result<Option<LogBatch>> {
        let limit = until
            .map(|until| until.get::<WalPosition>().map(|until| until.lsn))
            .transpose()?
            .unwrap_or(u64::MAX);
        let (started, mut first_row) = (Instant::now(), None);
        if self.decoding.is_none() {
            self.refresh(true).await?;
            self.pass(0, limit);
        }
        loop {
            if let Some(decoding) = self.decoding.take() {
                self.decode(decoding)?;
            }
            if self.decoding.is_some() || self.is_full() {
                return self.give(Findings::default(), None).await;
            }
            // Nothing counts as read before the log has shown that it is the job's.
            let is_proven = self.expected.is_none();
            let findings = if is_proven { self.find_settled()? } else { Findings::default() };
            if !findings.is_empty() {
                return self.give(findings, None).await;
            }
            if is_proven && self.position.lsn >= limit {
                return if self.position == self.given {
                    Ok(None)
                } else {
                    self.give(findings, None).await
                };
            }
            match self.waiting.take() {
                Some(transaction) if transaction.commit_lsn >= limit => {
                    self.pass(transaction.commit_lsn, limit);
                    self.waiting = Some(transaction);
                }
                Some(transaction) => {
                    let (interim, commit_lsn, time) = (
                        self.find_before(&transaction).await?,
                        transaction.commit_lsn,
                        Some(transaction.time),
                    );
                    if !interim.is_empty() {
                        self.waiting = Some(transaction);
                        self.pass(commit_lsn, limit);
                        return self.give(interim, None).await;
                    }
                    let (truncations, void) = self.find_truncations(&transaction);
                    if !truncations.is_empty() {
                        self.waiting = Some(transaction);
                        let after = WalPosition {
                            lsn: commit_lsn,
                            has_truncations: true,
                            time,
                            ..self.position.clone()
                        };
                        return self.give(truncations, Some(after)).await;
                    }
                    self.batch.xids.push(transaction.xid);
                    self.decoding = Some(Decoding { transaction, void, is_listed: false });
                }
                None => {
                    let gathering_since = (!self.batch.batch.images.is_empty())
                        .then(|| *first_row.get_or_insert_with(Instant::now));
                    let patience = match gathering_since {
                        Some(since) => (since.elapsed() < BATCH_TIME).then_some(Duration::ZERO),
                        None => IDLE_TIME.checked_sub(started.elapsed()),
                    };
                    let has_more = match patience {
                        Some(patience) => self.receive(patience, limit).await?,
                        None => false,
                    };
                    if !has_more {
                        return self.give(findings, None).await;
                    }
                }
            }
        }
    }
}
