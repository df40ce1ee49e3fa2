//! Checks revised targets against the sink, and then alters and creates them there.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_model::{Alteration, Diagnostic, Placement, Source, Table, TableId};
use millrace_plan::{Behavior, Change, Custom, Target};

use crate::branch::Branch;
use crate::course::Purpose;
use crate::reshape::Revised;
use crate::revise::Move;
use crate::state::Altering;
use crate::wiring::Stored;
use crate::{change_log, slice};

impl Branch {
    /// Plans, checks and makes a change of sources. The next commit records it.
    pub(crate) async fn change(
        &mut self,
        moves: &[Move],
        others: BTreeSet<TableId>,
        source: &mut dyn Source,
    ) -> Result<()> {
        let mut revision = self.revise(moves, others)?;
        self.preview(&mut revision, source).await?;
        self.carry_out(&revision, source).await
    }

    /// Once every table's rows are complete, gives the targets their exact schemas and their own names.
    pub(crate) async fn tighten(&mut self, source: &mut dyn Source) -> Result<()> {
        if self.loose.is_empty()
            || self.state.due().next().is_some()
            || self.state.replays(self.state.start())
        {
            return Ok(());
        }
        let loose = std::mem::take(&mut self.loose);
        let swapped = self.swap_shadows().await?;
        self.change(&[], &loose | &swapped, source).await?;
        self.commit().await
    }

    /// Precedes a statement's steps. After a crash in those, the next run must find nothing else to
    /// do to that table, and it would give each one whose own rows are complete its exact schema.
    pub(crate) async fn tighten_complete(&mut self, source: &mut dyn Source) -> Result<()> {
        let (state, targets) = (&self.state, &self.wiring.targets);
        let is_complete = |id: &TableId| {
            targets.get(id).is_some_and(|stored| {
                stored.target.sources.iter().all(|source| state.is_complete(source))
            })
        };
        if self.loose.is_empty() || state.replays(state.start()) {
            return Ok(());
        }
        let complete = BTreeSet::from_iter(self.loose.extract_if(.., is_complete));
        if complete.is_empty() {
            return Ok(());
        }
        self.change(&[], complete, source).await?;
        self.commit().await
    }

    /// Writes nothing. A table that is still to be altered is taken as it will be.
    pub(crate) async fn preview(
        &mut self,
        revision: &mut [Revised],
        source: &mut dyn Source,
    ) -> Result<()> {
        if self.purpose == Purpose::Run {
            let new = revision.iter().filter(|own| own.is_new && own.target.is_some());
            self.check_siblings(new.map(|own| own.id.clone()).collect()).await?;
            self.plan_saving(revision).await?;
        }
        let (mut unaltered, mut untouched) = (Vec::new(), Vec::new());
        for (revised, target) in revision.iter().filter_map(|own| Some((own, own.target.as_ref()?)))
        {
            let is_remade = revised.saving.iter().any(|step| matches!(step, Alteration::Drop(_)));
            let custom = self
                .settings(target)
                .custom
                .as_ref()
                .filter(|_| revised.is_new && self.purpose == Purpose::Run);
            if is_remade || !revised.steps.is_empty() && !self.appends() {
                let placement = Placement {
                    exists: !revised.is_new,
                    ..self.sink.design(&self.written(target)?)?
                };
                self.wire(target, placement, None)?;
            } else if self.is_in_doubt(revised) || custom.is_some_and(may_define_tables) {
                self.wire_in_doubt(target, source).await?;
            } else {
                untouched.extend(
                    (revised.is_new && revised.saving.is_empty() && custom.is_none())
                        .then_some(&revised.id),
                );
                unaltered.push(target);
            }
            self.loose
                .extend((self.stored_id(&revised.id) != revised.id).then(|| revised.id.clone()));
        }
        self.place(&unaltered, source).await?;
        self.check_names()?;
        self.check_new(&untouched).await
    }

    pub(crate) async fn carry_out(
        &mut self,
        revision: &[Revised],
        source: &mut dyn Source,
    ) -> Result<()> {
        let is_created = |own: &Revised| {
            let is_missing = self
                .wiring
                .targets
                .get(&own.id)
                .is_some_and(|stored| !stored.placement.exists && stored.obstacle.is_none());
            own.is_new && own.target.is_some() && own.saving.is_empty() && is_missing
        };
        let touched = revision
            .iter()
            .filter(|own| is_created(own) || !own.steps.is_empty() || !own.saving.is_empty());
        let note = |own: &Revised| Altering { is_created: is_created(own), replays: own.replays };
        let touched = BTreeMap::from_iter(touched.map(|own| (own.id.clone(), note(own))));
        self.announce(touched.clone()).await?;
        let has_custom = revision
            .iter()
            .flat_map(|own| &own.saving)
            .any(|step| matches!(step, Alteration::Custom { .. }));
        let mut altered = Vec::new();
        for revised in revision {
            for step in &revised.saving {
                self.take_step(step).await?;
            }
            match self.appends() {
                true => self.mark_removals(revised).await?,
                false => self.alter(revised).await?,
            }
            // The user's own step may have changed any table.
            let has_changed = has_custom && revised.is_new
                || !revised.saving.is_empty()
                || !revised.steps.is_empty();
            altered.extend(revised.target.iter().filter(|_| has_changed));
        }
        self.place(&altered, source).await?;
        let mut placements = Vec::new();
        for revised @ Revised { id, target, .. } in revision {
            match self.wiring.targets.get(id).filter(|_| target.is_some()) {
                Some(stored) if stored.obstacle.is_some() => continue,
                Some(stored) => placements.push(stored.placement.clone()),
                None => drop(self.wiring.targets.remove(id)),
            }
            if target.is_none() || !self.is_in_doubt(revised) {
                self.state.altering.remove(id);
            }
        }
        touched.keys().for_each(|id| _ = self.state.altering.remove(id));
        self.applier.iter_mut().for_each(|applier| applier.open.clear());
        self.shared.progress.however_long(self.sink.create(&placements)).await
    }

    async fn alter(&mut self, revised: &Revised) -> Result<()> {
        for (index, step) in revised.steps.iter().enumerate() {
            let Err(error) = self.take_step(step).await else { continue };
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
        for step in &revised.steps {
            let shard = match step {
                Alteration::Drop(_) => None,
                Alteration::Clear { shard, .. } => shard.as_ref(),
                _ => continue,
            };
            let Some(stored) = self.wiring.targets.get(&revised.id) else { continue };
            let position = self.state.start().map(ToString::to_string).unwrap_or_default();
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
    pub(crate) fn written(&self, target: &Target) -> Result<Table, Diagnostic> {
        let held = self
            .state
            .targets
            .get(&target.table.id)
            .map_or(&target.table.schema, |entry| &entry.schema);
        let mut table = millrace_plan::written(held, &target.table)?;
        table.id = self.stored_id(&table.id);
        if self.appends() {
            change_log::add_columns(&mut table)?;
        }
        Ok(table)
    }

    pub(crate) async fn place(
        &mut self,
        targets: &[&Target],
        source: &mut dyn Source,
    ) -> Result<()> {
        let tables =
            targets.iter().map(|target| self.written(target)).collect::<Result<Vec<_>, _>>()?;
        for (target, placement) in targets.iter().zip(self.sink.place(&tables).await?) {
            let names = self.shared.pipeline.amendments.partition.keys();
            let sliced = Vec::from_iter(
                names.filter_map(|name| placement.table.schema.column(name).cloned()),
            );
            self.shared.text.load_for(&sliced, source).await?;
            self.wire(target, placement, None)?;
        }
        let sources: BTreeSet<_> = targets.iter().flat_map(|target| &target.sources).collect();
        let flows: Vec<_> =
            sources.into_iter().filter_map(|id| self.wiring.flows.get(id).cloned()).collect();
        self.shared.text.load(&flows, &self.wiring, source).await
    }

    /// For a table that something is about to change: the statement that comes next in the log, for
    /// which a killed run has altered it already, or the user's own SQL.
    pub(crate) async fn wire_in_doubt(
        &mut self,
        target: &Target,
        source: &mut dyn Source,
    ) -> Result<()> {
        let id = &target.table.id;
        let obstacle = match self.place(&[target], source).await {
            Ok(()) if self.wiring.targets.get(id).is_some_and(|stored| stored.placement.exists) => {
                return Ok(());
            }
            Ok(()) if !self.state.altering.contains_key(id) => return Ok(()),
            Ok(()) => Diagnostic::new(format!("{id} is gone from {}", self.sink.location()))
                .help("run with `--restart`"),
            Err(error) => error.downcast()?,
        };
        let placement = Placement { exists: true, ..self.sink.design(&self.written(target)?)? };
        Ok(self.wire(target, placement, Some(obstacle))?)
    }

    fn wire(
        &mut self,
        target: &Target,
        mut placement: Placement,
        obstacle: Option<Diagnostic>,
    ) -> Result<(), Diagnostic> {
        let (id, progress, settings) =
            (&target.table.id, &self.shared.progress, self.settings(target));
        placement.partition_keys = self.partition_keys(target, &placement)?;
        let partition = slice::values(&self.shared.pipeline, id, &placement.table.schema)?;
        let has_no_folder = |column: &usize| {
            self.sink.abilities().partitions && !placement.partition_keys.contains(column)
        };
        if let Some(column) = partition.iter().map(|(column, _)| *column).find(has_no_folder) {
            let name = &placement.table.schema.columns[column].name;
            return Err(Diagnostic::new(format!(
                "the files of {id} are not partitioned by `{name}`"
            ))
            .help("add it to `partition-keys`"));
        }
        progress.warn(placement.warnings.clone());
        let written = progress.target(self.index, id, &target.sources);
        let stored = Stored {
            partition,
            obstacle,
            ..Stored::new(
                target.clone(),
                placement,
                self.sink.location(),
                settings.clone(),
                written,
            )
        };
        self.wiring.targets.insert(id.clone(), Arc::new(stored));
        Ok(())
    }

    /// Those of a source's transform rule, or else those that the sink has for the table.
    fn partition_keys(
        &self,
        target: &Target,
        placement: &Placement,
    ) -> Result<Vec<usize>, Diagnostic> {
        let (id, settings) = (&target.table.id, self.settings(target));
        let ruled = target
            .sources
            .iter()
            .filter_map(|source| self.wiring.flows.get(source))
            .map(|flow| &flow.partition_keys);
        let mut ruled =
            Vec::from_iter(ruled.filter(|keys| !keys.is_empty()).collect::<BTreeSet<_>>());
        if ruled.len() > 1 {
            return Err(Diagnostic::new(format!(
                "the sources of {id} have different `partition-keys`"
            ))
            .help("give them the same"));
        }
        if !self.sink.abilities().partitions && ruled.pop().is_some() {
            self.shared.progress.warn([format!(
                "`partition-keys` do not apply to {id} in the sink `{}`, which has no folders",
                self.name()
            )]);
        }
        let find = |name: &String| {
            placement.table.schema.position(name).ok_or_else(|| {
                Diagnostic::new(format!(
                    "{id} has no column `{name}`, which `partition-keys` names"
                ))
                .help("name one of its columns; `overrides` gives single tables keys of their own")
            })
        };
        ruled.pop().unwrap_or(&settings.partition_keys).iter().map(find).collect()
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

    /// `tables` are new to the job, and no save mode touches them.
    async fn check_new(&mut self, tables: &[&TableId]) -> Result<()> {
        let (name, mut at_risk) = (self.name().to_owned(), Vec::new());
        for stored in tables
            .iter()
            .filter_map(|id| self.wiring.targets.get(id))
            .filter(|_| self.purpose == Purpose::Run)
        {
            if !stored.placement.exists && !self.policy().allows(Change::CreateTable) {
                let message = format!(
                    "{} does not exist in the sink `{name}`, whose schema changes leave out `create.table`",
                    stored.id()
                );
                return Err(Diagnostic::new(message)
                    .help("create it there, or let the job do so")
                    .into());
            }
            let is_copied =
                !stored.target.sources.iter().any(|source| self.state.is_complete(source));
            let would_repeat = stored.placement.exists
                && is_copied
                && (stored.is_keyless() || self.sink.abilities().appends);
            at_risk.extend(would_repeat.then(|| stored.id().clone()));
        }
        let have_rows =
            if at_risk.is_empty() { Vec::new() } else { self.sink.have_rows(&at_risk).await? };
        for (id, _) in at_risk.iter().zip(have_rows).filter(|(_, has_rows)| *has_rows) {
            if self.wiring.targets[id].is_keyless() {
                let message = format!(
                    "{id} has no key and has rows already in the sink `{name}`, so copying it would repeat them"
                );
                let help = "set `save-mode: keep-schema-drop-data`, or leave its source out with `tables.exclude`";
                return Err(Diagnostic::new(message).help(help).into());
            }
            self.shared.progress.warn([format!("{id} has files already in the sink `{name}`; the new ones go beside them, and readers see both")]);
        }
        Ok(())
    }
}

/// Whether the tables that are there now may not be those that the job will find.
fn may_define_tables(custom: &Custom) -> bool {
    let mut words =
        custom.text.split(|character: char| !character.is_alphanumeric() && character != '_');
    words.any(|word| {
        ["ALTER", "CREATE", "DROP", "RENAME", "CALL"]
            .iter()
            .any(|verb| word.eq_ignore_ascii_case(verb))
    })
}
