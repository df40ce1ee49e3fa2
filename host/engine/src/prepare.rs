//! Checks revised targets against the sink, and then alters and creates them there.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_model::{Alteration, Diagnostic, Placement, Source, Table, TableId};
use millrace_plan::{Behavior, Change, Target};

use crate::branch::Branch;
use crate::change_log;
use crate::reshape::Revised;
use crate::revise::Move;
use crate::wiring::Stored;

impl Branch {
    /// Plans, checks and makes a change of sources. The next commit records it.
    pub(crate) async fn change(
        &mut self,
        moves: &[Move],
        others: BTreeSet<TableId>,
        source: &mut dyn Source,
    ) -> Result<()> {
        let revision = self.revise(moves, others)?;
        self.preview(&revision, source).await?;
        self.carry_out(&revision, source).await
    }

    /// Gives their exact schemas to the targets whose rows have become complete.
    pub(crate) async fn tighten(&mut self, source: &mut dyn Source) -> Result<()> {
        if self.loose.is_empty()
            || self.state.due().next().is_some()
            || self.state.replays(self.state.start())
        {
            return Ok(());
        }
        let loose = std::mem::take(&mut self.loose);
        self.change(&[], loose, source).await?;
        self.commit().await
    }

    /// Writes nothing. A table that is still to be altered is taken as it will be.
    pub(crate) async fn preview(
        &mut self,
        revision: &[Revised],
        source: &mut dyn Source,
    ) -> Result<()> {
        let mut unaltered = Vec::new();
        for (revised, target) in revision.iter().filter_map(|own| Some((own, own.target.as_ref()?)))
        {
            if !revised.steps.is_empty() && !self.appends() {
                let placement = Placement {
                    exists: !revised.is_new,
                    ..self.sink.design(&self.written(target)?)?
                };
                self.wire(target, placement, None);
            } else if self.state.altering.contains_key(&revised.id) && !revised.is_new {
                self.wire_in_doubt(target).await?;
            } else {
                unaltered.push(target);
            }
        }
        self.place(&unaltered, source).await?;
        self.check_names()?;
        let new = revision.iter().filter(|revised| revised.is_new && revised.target.is_some());
        new.filter_map(|revised| self.wiring.targets.get(&revised.id))
            .try_for_each(|stored| self.check_new(stored))
    }

    pub(crate) async fn carry_out(
        &mut self,
        revision: &[Revised],
        source: &mut dyn Source,
    ) -> Result<()> {
        let touched = self.announce(revision).await?;
        let mut altered = Vec::new();
        for revised in revision.iter().filter(|revised| !revised.steps.is_empty()) {
            if self.appends() {
                self.mark_removals(revised).await?;
            } else {
                self.alter(revised).await?;
                altered.extend(&revised.target);
            }
        }
        self.place(&altered, source).await?;
        let mut placements = Vec::new();
        for Revised { id, target, .. } in revision {
            match self.wiring.targets.get(id).filter(|_| target.is_some()) {
                Some(stored) if stored.obstacle.is_some() => continue,
                Some(stored) => placements.push(stored.placement.clone()),
                None => drop(self.wiring.targets.remove(id)),
            }
            self.state.altering.remove(id);
        }
        touched.iter().for_each(|id| _ = self.state.altering.remove(id));
        self.applier.iter_mut().for_each(|applier| applier.open.clear());
        self.sink.create(&placements).await
    }

    /// Commits which tables are about to change, so that a run after a crash does not take them
    /// for damaged. That run comes to the same steps, and takes them again.
    async fn announce(&mut self, revision: &[Revised]) -> Result<Vec<TableId>> {
        let mut touched = Vec::new();
        for revised in revision {
            let is_created = revised.is_new
                && self
                    .wiring
                    .targets
                    .get(&revised.id)
                    .is_some_and(|stored| !stored.placement.exists);
            if is_created || !revised.steps.is_empty() {
                self.state
                    .altering
                    .insert(revised.id.clone(), is_created && revised.target.is_some());
                touched.push(revised.id.clone());
            }
        }
        if self.job.is_some() && !touched.is_empty() {
            let entries = self.state.announce()?;
            self.load()?.commit(&entries).await?;
        }
        Ok(touched)
    }

    async fn alter(&mut self, revised: &Revised) -> Result<()> {
        for (index, step) in revised.steps.iter().enumerate() {
            let Err(error) = self.sink.alter(step).await else { continue };
            if self.policy().behavior != Behavior::TryEvolve
                || revised.is_forced
                || !error.is::<Diagnostic>()
            {
                return Err(error);
            }
            self.shared.progress.warn([format!("{error}; the job goes on without that change")]);
            let mut undone = revised.steps[index..].iter().filter_map(|step| {
                if let Alteration::Reshape(own) = step { Some(own) } else { None }
            });
            if let Some(reshape) = undone.next() {
                self.state.targets.update(&revised.id, |entry| {
                    let missing = entry
                        .schema
                        .columns
                        .iter()
                        .filter(|column| reshape.before.column(&column.name).is_none());
                    entry.refused.extend(
                        missing.map(|column| column.name.to_lowercase()).collect::<Vec<_>>(),
                    );
                    entry.schema = reshape.before.clone();
                });
            }
            break;
        }
        Ok(())
    }

    /// Files are not altered. A change log gets a row that says which rows are void.
    async fn mark_removals(&mut self, revised: &Revised) -> Result<()> {
        let position = self.state.start().map(ToString::to_string).unwrap_or_default();
        for step in &revised.steps {
            let shard = match step {
                Alteration::Drop(_) => None,
                Alteration::Clear { shard, .. } => shard.as_ref(),
                _ => continue,
            };
            let Some(stored) = self.wiring.targets.get(&revised.id) else { continue };
            self.state.job.sequence += 1;
            let row = change_log::truncation(stored, shard, &position, self.state.job.sequence)?;
            self.applier
                .as_mut()
                .context("the sink is not open")?
                .writer
                .write(&stored.placement, &row)
                .await?;
        }
        Ok(())
    }

    /// The columns of a target that the job fills.
    fn written(&self, target: &Target) -> Result<Table, Diagnostic> {
        let held = self
            .state
            .targets
            .get(&target.table.id)
            .map_or(&target.table.schema, |entry| &entry.schema);
        let mut table = millrace_plan::written(held, &target.table)?;
        if self.appends() {
            change_log::add_columns(&mut table)?;
        }
        Ok(table)
    }

    async fn place(&mut self, targets: &[&Target], source: &mut dyn Source) -> Result<()> {
        let tables =
            targets.iter().map(|target| self.written(target)).collect::<Result<Vec<_>, _>>()?;
        for (target, placement) in targets.iter().zip(self.sink.place(&tables).await?) {
            self.wire(target, placement, None);
        }
        let sources: BTreeSet<_> = targets.iter().flat_map(|target| &target.sources).collect();
        let flows: Vec<_> =
            sources.into_iter().filter_map(|id| self.wiring.flows.get(id).cloned()).collect();
        self.shared.text.load(&flows, &self.wiring, source).await
    }

    /// A killed run may have altered it for the statement that comes next in the log.
    async fn wire_in_doubt(&mut self, target: &Target) -> Result<()> {
        let table = self.written(target)?;
        let obstacle = match self
            .sink
            .place(std::slice::from_ref(&table))
            .await
            .map(|mut placements| placements.pop())
        {
            Ok(Some(placement)) if placement.exists => {
                self.wire(target, placement, None);
                return Ok(());
            }
            Ok(_) => Diagnostic::new(format!("{} is gone from {}", table.id, self.sink.location()))
                .help("run with `--restart`"),
            Err(error) => error.downcast()?,
        };
        self.wire(target, self.sink.design(&table)?, Some(obstacle));
        Ok(())
    }

    fn wire(&mut self, target: &Target, placement: Placement, obstacle: Option<Diagnostic>) {
        let (id, progress) = (&target.table.id, &self.shared.progress);
        progress.warn(placement.warnings.clone());
        let written = progress.target(self.index, id, &target.sources);
        let stored = Stored {
            obstacle,
            ..Stored::new(target.clone(), placement, self.sink.location(), written)
        };
        self.wiring.targets.insert(id.clone(), Arc::new(stored));
    }

    fn check_names(&self) -> Result<(), Diagnostic> {
        // Without case, as some servers compare names.
        let folded = |id: &TableId| (id.database.to_lowercase(), id.table.to_lowercase());
        let sources = self.shared.progress.read().into_iter().filter(|_| self.is_at_source);
        let sources: HashMap<_, _> =
            sources.map(|source| (folded(&source.table), source.table)).collect();
        let mut names = HashMap::new();
        for (id, stored) in
            self.wiring.targets.iter().filter(|(id, _)| self.state.targets.get(id).is_some())
        {
            if let Some(source) = sources.get(&folded(id)) {
                return Err(Diagnostic::new(format!(
                    "{source} is both a source and a target on the same server"
                ))
                .help(
                    "route it elsewhere, as with `sink-table: copy.<>` and `replace-symbol: <>`",
                ));
            }
            if let Some(other) = names.insert(&stored.placement.name, id) {
                let message = format!(
                    "{other} and {id} would both be {} in the sink `{}`",
                    stored.placement.name,
                    self.name()
                );
                return Err(
                    Diagnostic::new(message).help("give one of them another name with a route")
                );
            }
        }
        Ok(())
    }

    fn check_new(&self, stored: &Stored) -> Result<()> {
        let (id, name) = (stored.id(), self.name());
        if !stored.placement.exists && !self.policy().allows(Change::CreateTable) {
            let message = format!(
                "{id} does not exist in the sink `{name}`, whose schema changes leave out `create.table`"
            );
            return Err(Diagnostic::new(message)
                .help("create it there, or let the job do so")
                .into());
        }
        if !stored.placement.has_rows
            || stored.target.sources.iter().any(|source| self.state.is_complete(source))
        {
            return Ok(());
        }
        if stored.is_keyless() {
            let message = format!(
                "{id} has no key and has rows already in the sink `{name}`, so copying it would repeat them"
            );
            return Err(Diagnostic::new(message)
                .help("empty it there first, or leave its source out with `tables.exclude`")
                .into());
        }
        self.shared.progress.warn([format!("{id} has files already in the sink `{name}`; the new ones go beside them, and readers see both")]);
        Ok(())
    }
}
