//! Decides, from a sink's stored progress and the user's wishes, where a run goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Cause, Copied, Diagnostic, Event, Place, Position, Source, TableId, Worker};
use millrace_plan::Startup;

use crate::branch::Branch;
use crate::state::{Standing, State, TableEntry};

/// What the command line asks of one run.
#[derive(Clone, Default)]
pub struct Request {
    pub from: Option<Place>,
    pub to: Option<Place>,
    /// Allows a gap before `from`, and a `to` before the committed position.
    pub force: bool,
    /// Forgets the stored progress.
    pub restart: bool,
    /// Goes on although components or expressions have changed.
    pub accept_changes: bool,
    /// Source tables, as `database.table`, whose target rows are removed and copied again.
    pub resnapshot: Vec<String>,
    pub purpose: Purpose,
    pub worker: Worker,
    pub role: Role,
    /// The sink may still have the connections that this process has given up on, with their locks.
    pub is_after_stall: bool,
}

/// A run's part in a job that is split into tasks.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    #[default]
    Whole,
    Split,
    /// A task, or the commit.
    Part,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Run,
    /// The targets are taken as they are, and no save mode applies.
    Inspect,
    /// The same, and a table's components may have changed.
    Retry,
}

/// Where one sink begins.
#[derive(Default)]
pub(crate) struct Course {
    /// The tables to plan with the schemas that they have now.
    pub(crate) new: Vec<TableId>,
    /// Where the changes of those begin, if they are not copied.
    pub(crate) new_from: Option<Position>,
    pub(crate) to: Option<Position>,
}

impl Branch {
    /// `twins` name the other sinks at the same location. One of them has the job's plain name for
    /// its progress, so that a sink keeps that when it is renamed or gets a twin.
    pub(crate) async fn read_state(
        &mut self,
        request: &Request,
        twins: &[(usize, String)],
    ) -> Result<()> {
        let Some(plain) = self.job.clone() else { return Ok(()) };
        let own = format!("{plain}/{}", self.name());
        self.found = self.sink.progress(&own).await?;
        let shared = if self.found.is_empty() {
            self.sink.progress(&plain).await?
        } else {
            Default::default()
        };
        let is_anothers = match State::notes(&shared).map(|notes| notes.sink) {
            Some(owner) if owner == self.name() => false,
            owner => twins
                .iter()
                .any(|(index, name)| *index < self.index || Some(name) == owner.as_ref()),
        };
        match self.found.is_empty() && !is_anothers {
            true => self.found = shared,
            false => self.job = Some(own),
        }
        self.read_crew(request.restart).await?;
        let split = State::notes(&self.found).and_then(|notes| notes.split);
        let pending = split.filter(|split| !split.is_committed);
        // Each split of a `snapshot` job starts over, as each of its runs does.
        let is_new = request.role == Role::Split
            && self.shared.pipeline.startup == Startup::Snapshot
            && pending.is_none();
        if request.restart || is_new {
            (self.state, self.abandoned) = (State::replacing(&self.found)?, pending);
        } else if pending.is_some()
            && (request.role, request.purpose) == (Role::Whole, Purpose::Run)
        {
            return Err(crate::split::unfinished().into());
        } else {
            self.state = State::read(&self.found)?;
        }
        self.crew.lead(&mut self.state, request.restart || self.found.is_empty());
        self.state.notes.sink = self.name().into();
        Ok(())
    }

    /// `selected` are the tables that the source has now.
    pub(crate) async fn decide(
        &mut self,
        selected: &[TableId],
        request: &Request,
        source: &mut dyn Source,
    ) -> Result<Course> {
        self.check_shares(selected)?;
        let selected: Vec<_> = selected.iter().filter(|id| self.selects(id)).cloned().collect();
        if self.job.is_none() {
            return Ok(Course { new: selected, ..Course::default() });
        }
        let named = selected.iter().cloned().chain(self.state.tables.ids());
        self.resnapshot = named
            .filter(|id| request.resnapshot.contains(&id.to_string()) && self.selects(id))
            .collect();
        self.park_and_return();
        self.forget_what_is_void().await?;
        self.resume(source).await?;
        if self.state.job.is_unsettled {
            self.state.job.boundary = Some(source.log_end().await?);
        }

        let (committed, mut course) = (self.state.start().cloned(), Course::default());
        let locate = async |source: &mut dyn Source, place: &Place| match (place, &committed) {
            (Place::Offset { file, offset }, Some(own))
                if (file, offset) == (&own.file, &own.offset) =>
            {
                Ok(own.clone())
            }
            _ => source.locate(place).await,
        };
        let first = match (&self.shared.pipeline.startup, &committed) {
            (Startup::At(place), None) => Some(place),
            _ => None,
        };
        let mut from = None;
        if let Some(place) = request.from.as_ref().or(first) {
            let from = from.insert(locate(source, place).await?);
            match &committed {
                Some(committed) => self.go_to(from, committed, request.force, source).await?,
                None => {
                    (course.new_from, self.state.job.seen) =
                        (Some(from.clone()), Some(from.clone()))
                }
            }
        }
        if let Some(place) = &request.to {
            let to = locate(source, place).await?;
            self.check_end(&to, from.as_ref(), committed.as_ref().filter(|_| !request.force))?;
            course.to = Some(to);
        }
        if let Some((time, committed)) =
            self.shared.pipeline.amendments.end_time.zip(committed.as_ref())
        {
            course.to = Some(end_at(time, committed, source).await?);
        }
        let is_new =
            |id: &TableId| self.state.tables.get(id).is_none_or(|entry| entry.position.is_none());
        course.new = selected.into_iter().filter(is_new).collect();
        if !self.shared.pipeline.newcomers.at_start && !self.found.is_empty() && committed.is_some()
        {
            let strangers = course.new.extract_if(.., |id| {
                self.state.tables.get(id).is_none() && !self.resnapshot.contains(id)
            });
            self.shared.progress.warn(strangers.map(|id| {
                format!("{id} is not copied, since `scan.newly-added-table.enabled` is false")
            }));
        }
        self.leave_to_the_log(&mut course, source).await?;
        Ok(course)
    }

    fn park_and_return(&mut self) {
        let changed = self.state.tables.iter().filter(|(id, entry)| match entry.standing {
            Standing::Ghost(_) => self.ghost_base(id).is_none(),
            ref standing => (*standing == Standing::Parked) == self.selects(id),
        });
        let changed: Vec<_> = changed.map(|(id, _)| id.clone()).collect();
        if !changed.is_empty() {
            self.state.separate_positions();
        }
        for id in changed {
            match self.state.tables.get(&id).map(|entry| &entry.standing) {
                Some(Standing::Ghost(_)) => drop(self.state.tables.remove(&id)),
                Some(Standing::Parked) => {
                    self.state.tables.update(&id, |entry| entry.standing = Standing::Followed)
                }
                _ => self.state.tables.update(&id, |entry| entry.standing = Standing::Parked),
            }
        }
    }

    /// A table starts over if it is asked to, or if its targets have been dropped.
    async fn forget_what_is_void(&mut self) -> Result<()> {
        let targets = self.state.targets.ids();
        let exist =
            self.sink.exist(&Vec::from_iter(targets.iter().map(|id| self.stored_id(id)))).await?;
        for (id, _) in targets.iter().zip(exist).filter(|(_, exists)| !exists) {
            match self.state.altering.contains_key(id) {
                // A killed run may have swapped it in.
                true => self.state.targets.update(id, |entry| entry.shadow = None),
                false => drop(self.state.targets.remove(id)),
            }
        }
        let mut void = Vec::new();
        for (id, entry) in self.state.tables.iter().filter(|(_, entry)| entry.position.is_some()) {
            let missing = entry
                .targets
                .iter()
                .filter(|(target, _)| self.state.targets.get(target).is_none())
                .count();
            let problem = match entry.standing {
                _ if self.resnapshot.contains(id)
                    || missing > 0 && missing == entry.targets.len() =>
                {
                    void.push(id.clone());
                    continue;
                }
                Standing::Parked | Standing::Ghost(_) => continue,
                _ if missing > 0 => format!("only some of the targets of {id} still exist"),
                _ => continue,
            };
            return Err(Diagnostic::new(problem).help(Diagnostic::resnapshot(id)).into());
        }
        void.iter().for_each(|id| {
            self.state.tables.update(id, |entry| *entry = std::mem::take(entry).pending())
        });
        if !void.is_empty() && self.state.tables.iter().all(|(_, entry)| entry.position.is_none()) {
            // Nothing needs the log since, which may well be purged.
            (self.state.job.position, self.state.job.seen, self.state.job.boundary) =
                (None, None, None);
            self.state.notes.databases.clear();
        }
        Ok(())
    }

    /// Translates the stored positions, which may be another server's.
    async fn resume(&mut self, source: &mut dyn Source) -> Result<()> {
        let followed =
            self.state.tables.iter().filter(|(_, entry)| entry.standing != Standing::Parked);
        let mut resumed: Vec<(Position, Position)> = Vec::new();
        for stored in
            followed.filter_map(|(_, entry)| self.state.position(entry)).chain(&self.state.job.seen)
        {
            if !resumed.iter().any(|(known, _)| known == stored) {
                resumed.push((stored.clone(), source.resume(stored).await?));
            }
        }
        if resumed.iter().all(|(stored, own)| stored == own) {
            return Ok(());
        }
        let translate = |position: &mut Option<Position>| {
            if let Some((_, own)) =
                resumed.iter().find(|(stored, _)| Some(stored) == position.as_ref())
            {
                *position = Some(own.clone());
            }
        };
        self.state.separate_positions();
        self.state
            .tables
            .ids()
            .iter()
            .for_each(|id| self.state.tables.update(id, |entry| translate(&mut entry.position)));
        translate(&mut self.state.job.seen);
        Ok(())
    }

    /// Moves a job that has progress to `--from`.
    async fn go_to(
        &mut self,
        from: &Position,
        committed: &Position,
        force: bool,
        source: &mut dyn Source,
    ) -> Result<()> {
        let has_gap = !reaches(committed, from);
        if has_gap && !force {
            let message =
                format!("`--from` is {from}, but the target has changes only up to {committed}");
            return Err(Diagnostic::new(message)
                .help("leave `--from` out to go on from there; `--force` skips the changes between")
                .into());
        }
        if from == committed {
            return Ok(());
        }
        let seen = committed.clone().later(self.state.job.seen.as_ref());
        let crossed = if has_gap {
            source.ddl_between(committed, from)
        } else {
            source.ddl_between(from, &seen)
        }
        .await?;
        self.state.separate_positions();
        self.state.job.seen = Some(seen.later(Some(from)));
        for id in self.state.tables.ids() {
            let Some(entry) =
                self.state.tables.get(&id).filter(|entry| entry.standing != Standing::Parked)
            else {
                continue;
            };
            let Some(own) = entry.position.clone() else { continue };
            let position = match crossed
                .iter()
                .filter(|ddl| ddl.changes(&id))
                .rfind(|ddl| ddl.is_before(&own) != has_gap)
            {
                Some(ddl) if has_gap => {
                    let message = format!(
                        "`--from` would skip a change to {id} at {}: {:.300}",
                        ddl.start, ddl.text
                    );
                    return Err(Diagnostic::new(message).help(Diagnostic::resnapshot(&id)).into());
                }
                _ if self.is_once_only(entry) || entry.copied != Copied::All => {
                    own.clone().later(Some(from))
                }
                _ if !has_gap && self.feeds_doubtful(entry) => {
                    self.shared.progress.warn([format!(
                        "the target of {id} was being altered at {own}, so its earlier changes are not applied again"
                    )]);
                    own.clone()
                }
                Some(ddl) => {
                    self.shared.progress.warn([format!(
                        "{id} was changed at {}, so only its later changes are applied again",
                        ddl.start
                    )]);
                    ddl.end.clone().unwrap_or_else(|| ddl.start.clone())
                }
                None => from.clone(),
            };
            self.state.raise_boundary(&own);
            self.state.tables.update(&id, |entry| entry.position = Some(position));
        }
        Ok(())
    }

    fn check_end(
        &self,
        to: &Position,
        from: Option<&Position>,
        committed: Option<&Position>,
    ) -> Result<(), Diagnostic> {
        if self.state.start().is_none() {
            return Err(Diagnostic::new(
                "this run must copy tables as they are now, so it cannot end at `--to`",
            )
            .help("run it once without `--to`, or give `--from` to start without a copy"));
        }
        if let Some(from) = from.filter(|from| !reaches(to, from)) {
            return Err(Diagnostic::new(format!("`--to` is {to}, before the start at {from}")));
        }
        match committed.filter(|committed| !reaches(to, committed)) {
            Some(committed) => Err(Diagnostic::new(format!(
                "`--to` is {to}, but the target has changes up to {committed}"
            ))
            .help("a target cannot go back in time; `--force` applies the range all the same")),
            None => Ok(()),
        }
    }

    /// Today's schema will not do for a table that DDL ahead of the job creates or changes.
    async fn leave_to_the_log(
        &mut self,
        course: &mut Course,
        source: &mut dyn Source,
    ) -> Result<()> {
        let mut databases = source.database_encodings().await?;
        databases.retain(|name, _| {
            self.shared.pipeline.may_select_in(name)
                && !self.state.notes.databases.contains_key(name)
        });
        let mut ahead = Vec::new();
        if let Some(seen) = self.state.job.seen.as_ref().filter(|_| !course.new.is_empty()) {
            let end = source.log_end().await?;
            ahead = source.ddl_between(seen, &end).await?;
        } else if self.state.job.seen.is_some() {
            // These have been created since, and the log will tell how.
            databases.clear();
        }
        let mut first = BTreeMap::new();
        for (ddl, event) in
            ahead.iter().flat_map(|ddl| ddl.events.iter().map(move |event| (ddl, event)))
        {
            match event {
                Event::Database { name, if_absent: false, .. } => drop(databases.remove(name)),
                Event::Create { if_absent: true, .. }
                | Event::Truncate(_)
                | Event::RemoveRows { .. } => {}
                _ => course
                    .new
                    .iter()
                    .filter(|id| event.touches(id))
                    .for_each(|id| _ = first.entry(id.clone()).or_insert((ddl, event))),
            }
        }
        self.state.notes.databases.extend(databases);
        for (id, (ddl, event)) in first.iter().filter(|_| course.new_from.is_some()) {
            match event {
                Event::Create { .. } => {}
                Event::Rename { to, .. } if to == id => {}
                Event::Drop(_) | Event::DropDatabase(_) => {
                    self.shared.progress.warn([format!("the job has no schema for {id} before it was dropped at {}, and begins there", ddl.start)]);
                }
                _ => {
                    let message = format!(
                        "{id} has changed since the job's start, and the job has no schema for it from before {}: {:.300}",
                        ddl.start, ddl.text
                    );
                    return Err(Diagnostic::new(message)
                        .help(
                            "start after that, or copy the table with `scan.startup.mode: initial`",
                        )
                        .into());
                }
            }
        }
        let deferred: BTreeSet<_> = first.into_keys().collect();
        course.new.retain(|id| !deferred.contains(id));
        for id in deferred {
            log::info!("{id} is created or changed further on in the binlog, and is planned there");
            if self.state.tables.get(&id).is_none() {
                self.state.tables.insert(id, TableEntry::default());
            }
        }
        Ok(())
    }
}

/// A scheduler's clock may be a little ahead of the source's, and its time may be behind the target.
async fn end_at(time: i64, committed: &Position, source: &mut dyn Source) -> Result<Position> {
    let mut patience = 0..120;
    while committed.time < Some(time) {
        match source.locate(&Place::Time(time)).await {
            Err(error)
                if Diagnostic::cause_of(&error) == Some(Cause::Early)
                    && patience.next().is_some() =>
            {
                tokio::time::sleep(Duration::from_millis(500)).await
            }
            located => return Ok(located?.later(Some(committed))),
        }
    }
    Ok(committed.clone())
}

/// Like [`Position::includes`], but places with no transaction between them are the same.
fn reaches(position: &Position, other: &Position) -> bool {
    position.includes(other)
        || position
            .gtids
            .as_ref()
            .zip(other.gtids.as_ref())
            .is_some_and(|(own, others)| own.includes(others))
}
