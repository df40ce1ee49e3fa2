//! The save modes. A target's mode runs once, when the job first comes to it.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{Abilities, Alteration, Diagnostic, SaveMode, TableId};
use millrace_plan::{TableSettings, Target};
use serde_json::json;

use crate::branch::Branch;
use crate::reshape::Revised;
use crate::slice;
use crate::state::{Altering, Shadow, hash};

/// The table that is loaded beside `id`. It is named like a ghost table, so that no job copies it.
pub(crate) fn shadow_of(id: &TableId) -> TableId {
    TableId::new(&id.database, format!("_millrace_{:.16}_new", hash(&json!(id.table))))
}

impl Branch {
    pub(crate) fn settings(&self, target: &Target) -> &TableSettings {
        self.shared.pipeline.sinks[self.index].settings(&target.table.id, &target.sources)
    }

    /// The name under which a target is written for now.
    pub(crate) fn stored_id(&self, id: &TableId) -> TableId {
        self.state
            .targets
            .get(id)
            .and_then(|entry| entry.shadow)
            .map_or_else(|| id.clone(), |_| shadow_of(id))
    }

    /// Gives the new targets their modes' steps, and checks that the sink could take them.
    pub(crate) async fn plan_saving(&mut self, revision: &mut [Revised]) -> Result<()> {
        // A table with steps is one that the job itself is replacing.
        let is_due = |own: &&mut Revised| own.is_new && own.steps.is_empty();
        let due = revision
            .iter_mut()
            .filter(is_due)
            .filter_map(|own| Some((own.target.as_ref()?, &mut own.saving)));
        let is_sliced = !self.shared.pipeline.amendments.partition.is_empty();
        let due: Vec<_> = due
            .filter(|(target, _)| {
                is_sliced || self.settings(target).save_mode != SaveMode::KeepSchemaAndData
            })
            .collect();
        let exist = self
            .sink
            .exist(&Vec::from_iter(due.iter().map(|(target, _)| target.table.id.clone())))
            .await?;
        let (mut checks, mut kept) = (Vec::new(), Vec::new());
        for ((target, saving), exists) in due.into_iter().zip(exist) {
            let (id, settings) = (&target.table.id, self.settings(target).clone());
            let keeps_schema = settings.save_mode == SaveMode::KeepSchemaDropData;
            match (settings.save_mode, settings.custom) {
                _ if is_sliced && settings.is_atomic => {
                    return Err(Diagnostic::new(format!(
                        "one partition of {id} cannot be replaced atomically"
                    ))
                    .help("set `atomic: false`, or refresh the whole table")
                    .at(settings.location)
                    .into());
                }
                _ if is_sliced => {
                    let schema = &target.table.schema;
                    let values = slice::values(&self.shared.pipeline, id, schema)?.into_iter();
                    let values = values
                        .map(|(index, value)| (schema.columns[index].name.clone(), value))
                        .collect();
                    saving.extend(
                        exists.then(|| Alteration::ClearPartition { table: id.clone(), values }),
                    );
                }
                (SaveMode::ErrorWhenExists, _) if exists && !self.state.has_just_created(id) => {
                    let message = format!(
                        "{id} exists in the sink `{}`, and the save mode is `error-when-exists`",
                        self.name()
                    );
                    return Err(Diagnostic::new(message)
                        .help("drop it there, or choose another `save-mode`")
                        .at(settings.location)
                        .into());
                }
                _ if settings.is_atomic => {
                    let table = self.written(target)?;
                    checks.push(Alteration::Swap {
                        shadow: shadow_of(id),
                        table: table.clone(),
                        keeps_schema,
                    });
                    kept.extend((keeps_schema && exists).then_some(table));
                    saving.push(Alteration::Drop(shadow_of(id)));
                    self.state
                        .targets
                        .update(id, |entry| entry.shadow = Some(Shadow { keeps_schema }));
                    continue;
                }
                (SaveMode::DropSchema, _) if exists => saving.push(Alteration::Drop(id.clone())),
                (SaveMode::KeepSchemaDropData, _) if exists => {
                    saving.push(Alteration::Clear { table: id.clone(), shard: None })
                }
                // SQL does not know for which table it runs, so each text runs once.
                (_, Some(custom))
                    if custom.key == Abilities::CUSTOM_COMMAND
                        || self.state.notes.custom_sql.insert(hash(&json!(custom.raw))) =>
                {
                    if custom.key == Abilities::CUSTOM_SQL && self.crew.worker.count > 1 {
                        return Err(Diagnostic::new(
                            "`custom-sql` must run once, and each worker would run it",
                        )
                        .help("make the first run without `--worker`, or with `millrace split`")
                        .at(settings.location)
                        .into());
                    }
                    saving.push(Alteration::Custom { table: id.clone(), text: custom.text });
                }
                _ => {}
            }
            checks.extend(saving.clone());
        }
        if checks.is_empty() {
            return Ok(());
        }
        self.sink.place(&kept).await?;
        self.sink.check(&checks).await
    }

    /// Puts the tables that were loaded beside their targets in their places.
    pub(crate) async fn swap_shadows(&mut self) -> Result<BTreeSet<TableId>> {
        let shadowed =
            self.wiring.targets.iter().filter_map(|(id, stored)| {
                Some((stored.clone(), self.state.targets.get(id)?.shadow?))
            });
        let shadowed: Vec<_> = shadowed.collect();
        let ids: BTreeSet<_> = shadowed.iter().map(|(stored, _)| stored.id().clone()).collect();
        let note = Altering { is_created: false, replays: false };
        self.announce(ids.iter().map(|id| (id.clone(), note)).collect()).await?;
        for (stored, Shadow { keeps_schema }) in shadowed {
            self.state.targets.update(stored.id(), |entry| entry.shadow = None);
            let (shadow, table) = (shadow_of(stored.id()), self.written(&stored.target)?);
            self.take_step(&Alteration::Swap { shadow, table, keeps_schema }).await?;
            self.state.altering.remove(stored.id());
        }
        Ok(ids)
    }

    /// After a run that keeps no progress has failed, nothing will go on with these.
    pub(crate) async fn drop_shadows(&mut self) -> Result<()> {
        let shadowed = self.state.targets.iter().filter(|(_, entry)| entry.shadow.is_some());
        for shadow in Vec::from_iter(shadowed.map(|(id, _)| shadow_of(id))) {
            self.take_step(&Alteration::Drop(shadow)).await?;
        }
        Ok(())
    }
}
