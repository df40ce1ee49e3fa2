//! The pipeline's components, loaded and bound to their settings.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Column, Diagnostic, RouterPlan, Schema, TableId, TransformPlan};
use millrace_plan::{ExpandedConfig, Guests, Pipeline};
use millrace_sandbox::{Component, Function, Router, Sandbox, Settings, Transform};

/// In the order of [`Pipeline::components`].
pub(crate) struct Components(Vec<(Component, Arc<Settings>)>);

impl Components {
    pub(crate) fn load(pipeline: &Pipeline, sandbox: &mut Sandbox) -> Result<Self, Diagnostic> {
        let components = pipeline.components.iter().map(|rule| {
            let bytes = fs::read(&rule.path).map_err(|error| {
                Diagnostic::new(format!(
                    "cannot read the component {}: {error}",
                    rule.path.display()
                ))
                .help("the path is relative to the pipeline file")
                .at(rule.location)
            })?;
            let component =
                sandbox.load(&rule.name, &bytes).map_err(|error| error.at(rule.location))?;
            let config = ExpandedConfig::new(&rule.config)?;
            let settings = Settings {
                name: rule.name.clone(),
                config_json: config.json,
                secrets: config.variables,
                memory_bytes: rule.limits.memory_bytes,
                call_time: rule.limits.call_time,
            };
            Ok((component, Arc::new(settings)))
        });
        components.collect::<Result<_, _>>().map(Components)
    }

    pub(crate) fn name(&self, index: usize) -> &str {
        &self.0[index].1.name
    }

    pub(crate) fn transform(&self, index: usize) -> Result<Transform, Diagnostic> {
        let (component, settings) = &self.0[index];
        Transform::new(component, settings.clone())
    }

    pub(crate) fn function(&self, index: usize) -> Result<Function, Diagnostic> {
        let (component, settings) = &self.0[index];
        Function::new(component, settings.clone())
    }

    pub(crate) fn router(&self, index: usize) -> Result<Router, Diagnostic> {
        let (component, settings) = &self.0[index];
        Router::new(component, settings.clone())
    }
}

impl Guests for Components {
    fn sha256(&self, component: usize) -> String {
        self.0[component].0.sha256().into()
    }

    fn plan_transform(
        &self,
        component: usize,
        table: &TableId,
        input: &Schema,
    ) -> Result<TransformPlan> {
        Ok(self.transform(component)?.plan(table, input)?)
    }

    fn plan_function(
        &self,
        component: usize,
        table: &TableId,
        arguments: &[Column],
    ) -> Result<Column, Diagnostic> {
        self.function(component)?.plan(table, arguments)
    }

    fn plan_router(&self, component: usize, table: &TableId, input: &Schema) -> Result<RouterPlan> {
        Ok(self.router(component)?.plan(table, input)?)
    }
}
