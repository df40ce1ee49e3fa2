//! Decides, from stored progress and the user's wishes, what a run copies and where it reads.

use anyhow::Result;
use millrace_model::{Copied, Diagnostic, Entries, Place, Position, Source};
use millrace_plan::{Pipeline, Plan, Startup};

use crate::state::{FlowEntry, State, entry_name, fingerprint};

const START_OVER: &str =
    "drop its target tables to have it copied again, or drop them all and run with `--restart`";

/// What the command line asks of one run.
#[derive(Clone, Default)]
pub struct Request {
    pub from: Option<Place>,
    pub to: Option<Place>,
    /// Allows a gap before `from`, and a `to` before the committed position.
    pub force: bool,
    /// Forgets the stored progress.
    pub restart: bool,
}

pub(crate) struct Course {
    pub(crate) job: String,
    /// What the sink held when this was decided.
    pub(crate) stored: Entries,
    pub(crate) state: State,
    /// Each flow's entry in `state`.
    names: Vec<String>,
    pub(crate) to: Option<Position>,
    pub(crate) bounded: bool,
    pub(crate) appends: bool,
}

impl Course {
    pub(crate) async fn decide(
        (job, stored): (&str, Entries),
        pipeline: &Pipeline,
        plan: &Plan,
        request: &Request,
        source: &mut dyn Source,
        appends: bool,
    ) -> Result<Course> {
        let state = if request.restart { State::salvage(&stored) } else { State::read(&stored) }?;
        let names = plan.flows.iter().map(|flow| entry_name(plan, flow)).collect();
        let bounded = pipeline.bounded || request.to.is_some();
        let mut course =
            Course { job: job.into(), stored, state, names, to: None, bounded, appends };
        course.match_flows(plan, request.restart)?;
        course.resume(source).await?;

        let committed = course.start();
        let locate = async |source: &mut dyn Source, place: &Place| match (place, &committed) {
            (Place::Offset { file, offset }, Some(own))
                if (file, offset) == (&own.file, &own.offset) =>
            {
                Ok(own.clone())
            }
            _ => source.locate(place).await,
        };
        let first = if let (Startup::At(place), None) = (&pipeline.startup, &committed) {
            Some(place)
        } else {
            None
        };
        let mut from = None;
        if let Some(place) = request.from.as_ref().or(first) {
            course.begin_at(
                plan,
                from.insert(locate(source, place).await?).clone(),
                request.force,
            )?;
        }
        course.check_snapshots(plan)?;
        if let Some(place) = &request.to {
            if course.needs_snapshot() {
                return Err(Diagnostic::new(
                    "this run must copy tables as they are now, so it cannot end at `--to`",
                )
                .help("run it once without `--to`, or give `--from` to start without a copy")
                .into());
            }
            let to = locate(source, place).await?;
            if let Some(from) = from.filter(|from| !reaches(&to, from)) {
                return Err(
                    Diagnostic::new(format!("`--to` is {to}, before the start at {from}")).into()
                );
            }
            if let Some(committed) =
                committed.filter(|committed| !reaches(&to, committed) && !request.force)
            {
                return Err(Diagnostic::new(format!(
                    "`--to` is {to}, but the target has changes up to {committed}"
                ))
                .help("a target cannot go back in time; `--force` applies the range all the same")
                .into());
            }
            course.to = Some(to);
        }
        Ok(course)
    }

    pub(crate) fn flow(&self, index: usize) -> &FlowEntry {
        &self.state.flows[&self.names[index]]
    }

    pub(crate) fn update_flows(&mut self, mut update: impl FnMut(usize, &mut FlowEntry)) {
        for (index, name) in self.names.iter().enumerate() {
            self.state.flows.get_mut(name).into_iter().for_each(|entry| update(index, entry));
        }
    }

    pub(crate) fn flows(&self) -> impl Iterator<Item = &FlowEntry> {
        (0..self.names.len()).map(|index| self.flow(index))
    }

    pub(crate) fn needs_snapshot(&self) -> bool {
        self.flows().any(|flow| flow.copied != Copied::All)
    }

    /// The earliest position of any flow.
    pub(crate) fn start(&self) -> Option<Position> {
        let positions = self.flows().filter_map(|flow| flow.position.as_ref());
        positions
            .reduce(|earliest, other| if other.includes(earliest) { earliest } else { other })
            .cloned()
    }

    /// Whether applying one of the flow's changes twice would show.
    pub(crate) fn is_once_only(&self, plan: &Plan, flow: usize) -> bool {
        self.appends || plan.has_keyless_target(flow)
    }

    fn match_flows(&mut self, plan: &Plan, restart: bool) -> Result<(), Diagnostic> {
        self.state.flows.values_mut().for_each(|entry| entry.parked = true);
        for (flow, name) in plan.flows.iter().zip(&self.names) {
            let (source, fingerprint) = (flow.source.table.id.to_string(), fingerprint(plan, flow));
            let exists = |target: usize| plan.sinks[0].placements[target].exists;
            let old = self
                .state
                .flows
                .remove(name)
                .filter(|old| old.position.is_some() && !restart && flow.targets().any(exists));
            if let Some(old) = &old {
                if old.fingerprint != fingerprint {
                    let message = format!(
                        "the columns, key or components of {source} have changed since the job copied it"
                    );
                    return Err(Diagnostic::new(message).help(START_OVER));
                }
                if !flow.targets().all(exists) {
                    return Err(Diagnostic::new(format!(
                        "only some of the targets of {source} still exist"
                    ))
                    .help(START_OVER));
                }
            }
            let (position, copied) =
                old.map_or((None, Copied::Nothing), |old| (old.position, old.copied));
            self.state.flows.insert(
                name.clone(),
                FlowEntry { source, fingerprint, position, copied, parked: false },
            );
        }
        if self.start().is_none() {
            self.state.job.boundary = None;
        }
        Ok(())
    }

    /// Translates the stored positions, which may be another server's.
    async fn resume(&mut self, source: &mut dyn Source) -> Result<()> {
        let mut resumed: Vec<(Position, Position)> = Vec::new();
        for stored in self.flows().filter_map(|flow| flow.position.clone()).collect::<Vec<_>>() {
            if !resumed.iter().any(|(known, _)| *known == stored) {
                let position = source.resume(&stored).await?;
                resumed.push((stored, position));
            }
        }
        self.update_flows(|_, flow| {
            flow.position = resumed
                .iter()
                .find(|(stored, _)| Some(stored) == flow.position.as_ref())
                .map(|(_, own)| own.clone());
        });
        Ok(())
    }

    fn begin_at(&mut self, plan: &Plan, from: Position, force: bool) -> Result<(), Diagnostic> {
        let Some(committed) = self.start() else {
            self.update_flows(|_, flow| {
                (flow.position, flow.copied) = (Some(from.clone()), Copied::All)
            });
            return Ok(());
        };
        if !reaches(&committed, &from) && !force {
            return Err(Diagnostic::new(format!(
                "`--from` is {from}, but the target has changes only up to {committed}"
            ))
            .help("leave `--from` out to go on from there; `--force` skips the changes between"));
        }
        let once_only: Vec<_> =
            (0..plan.flows.len()).map(|flow| self.is_once_only(plan, flow)).collect();
        let mut boundary = self.state.job.boundary.take();
        self.update_flows(|index, flow| {
            if let Some(own) = flow.position.take_if(|_| flow.copied == Copied::All) {
                boundary = Some(own.clone().later(boundary.as_ref()));
                flow.position =
                    Some(if once_only[index] { own.later(Some(&from)) } else { from.clone() });
            }
        });
        self.state.job.boundary = boundary;
        Ok(())
    }

    /// Rows that are copied now cannot be checked against those of shards that were copied before.
    fn check_snapshots(&self, plan: &Plan) -> Result<(), Diagnostic> {
        for (index, target) in
            plan.targets.iter().enumerate().filter(|(_, target)| target.keys_may_collide)
        {
            let feeding = (0..plan.flows.len())
                .filter(|&flow| plan.flows[flow].targets().any(|own| own == index));
            let (done, new): (Vec<_>, Vec<_>) =
                feeding.map(|flow| self.flow(flow)).partition(|flow| flow.copied == Copied::All);
            if let (Some(new), [_, ..]) = (new.first(), &done[..]) {
                let message = format!(
                    "{} is new, and its keys could collide with those that {} has",
                    new.source, target.table.id
                );
                return Err(Diagnostic::new(message).help("drop that table to have all its shards copied again; `shard-column` avoids this"));
            }
        }
        Ok(())
    }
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
