//! The pipeline's components, loaded and bound to their settings.

use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Column, Diagnostic, RouterPlan, Schema, TableId, TransformPlan};
use millrace_plan::{ComponentRule, ExpandedConfig, Guests, Pipeline};
use millrace_sandbox::{Component, Function, Router, Sandbox, Settings, Transform};

use crate::recipe::Version;

/// In the order of [`Pipeline::components`].
pub(crate) struct Components(Vec<(Component, Arc<Settings>, Version)>);

impl Components {
    pub(crate) fn load(pipeline: &Pipeline, sandbox: &mut Sandbox) -> Result<Self, Diagnostic> {
        let mut load = |rule: &ComponentRule| -> Result<_, Diagnostic> {
            let component = sandbox.load(&rule.name, &rule.path, &rule.limits)?;
            let config = ExpandedConfig::new(&rule.config)?;
            let settings =
                Settings::new(&rule.name, config.json, config.variables, &rule.files, rule.limits)?;
            let version = Version::new(&component, &rule.config, &settings);
            Ok((component, settings, version))
        };
        let components = pipeline
            .components
            .iter()
            .map(|rule| load(rule).map_err(|error| error.at(rule.location)));
        components.collect::<Result<_, _>>().map(Components)
    }

    pub(crate) fn version(&self, index: usize) -> Version {
        self.0[index].2.clone()
    }

    pub(crate) fn versions(&self) -> Vec<Version> {
        self.0.iter().map(|(.., version)| version.clone()).collect()
    }

    /// The first component that is not as in `versions`.
    pub(crate) fn first_change(&self, versions: &[Version]) -> Option<usize> {
        (0..self.0.len()).find(|&index| versions.get(index) != Some(&self.0[index].2))
    }

    pub(crate) fn name(&self, index: usize) -> &str {
        &self.0[index].1.name
    }

    pub(crate) fn transform(&self, index: usize) -> Result<Transform, Diagnostic> {
        let (component, settings, _) = &self.0[index];
        Transform::new(component, settings.clone())
    }

    pub(crate) fn function(&self, index: usize) -> Result<Function, Diagnostic> {
        let (component, settings, _) = &self.0[index];
        Function::new(component, settings.clone())
    }

    pub(crate) fn router(&self, index: usize) -> Result<Router, Diagnostic> {
        let (component, settings, _) = &self.0[index];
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
