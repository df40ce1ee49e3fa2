//! Which source tables a pipeline copies, and which rules apply to each.

use std::collections::BTreeSet;

use millrace_expr::TextOperators;
use millrace_model::{Diagnostic, Pattern, Patterns, TableId, Uncopyable};
use serde_json::{Value, json};

use crate::route_rule::{Destination, RouteRule};
use crate::shadowing::check_shadowed_rules;
use crate::transform_rule::{StepRule, TransformRule};
use crate::{Pipeline, ghost};

impl Pipeline {
    /// Those of `all` that the pipeline copies, in order. A pattern that matches none of them is an
    /// error, unless it is among `proven`: those that have matched before, to which this adds. Or else it
    /// must be for one of the `empty_databases`, whose tables are still to come.
    pub fn select(
        &self,
        all: &[TableId],
        (uncopyable, empty_databases): (&[Uncopyable], &[String]),
        proven: &mut BTreeSet<String>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<TableId>, Diagnostic> {
        let is_first = proven.is_empty();
        warnings.extend(self.check_uncopyable(uncopyable)?);
        let mut awaited = Vec::new();
        let mut require = |patterns: &Patterns, tables: &[TableId], among: &str| {
            for pattern in patterns.iter() {
                if !pattern.matches_any(tables) && !proven.contains(&pattern.text) {
                    // It stays unproven, so that a mistyped one is refused once there are tables.
                    if let Some(database) =
                        empty_databases.iter().find(|name| pattern.matches_database(name))
                    {
                        awaited.push(format!(
                            "`{}` matches no table yet, since {database} has none",
                            pattern.text
                        ));
                        continue;
                    }
                    let is_match = |object: &&Uncopyable| pattern.matches(&object.id);
                    let among = match uncopyable.iter().find(is_match) {
                        Some(Uncopyable { id, kind, .. }) => format!("{among}: {id} is {kind}"),
                        None => among.into(),
                    };
                    return Err(pattern.unmatched(tables, &among));
                }
                proven.insert(pattern.text.clone());
            }
            Ok(())
        };
        require(&self.tables, all, "of the source")?;
        let mut selected: Vec<_> =
            all.iter().filter(|id| self.tables.matches(id)).cloned().collect();
        // Only a warning, since people exclude tables that come and go.
        let is_idle = |pattern: &&Pattern| {
            !pattern.matches_any(&selected)
                && !uncopyable.iter().any(|object| pattern.matches(&object.id))
        };
        if let Some(pattern) = self.excluded.iter().find(is_idle) {
            warnings
                .push(format!("`tables.exclude` has `{}`, which excludes no table", pattern.text));
        }
        selected.retain(|id| !self.excluded.matches(id));
        warnings.extend(selected.extract_if(.., |id| self.is_ghost(id)).map(|id| {
            format!("{id} is named like a table of an online schema change, and is left out; spell its name out in `tables` to copy it")
        }));
        selected.sort();
        if selected.is_empty() && is_first && all.iter().any(|id| self.tables.matches(id)) {
            return Err(Diagnostic::new("`tables.exclude` leaves no table to copy")
                .at(self.source.location()));
        }
        let transforms = self.transforms.iter().map(|rule| &rule.scope);
        for scope in transforms.chain(self.routes.iter().map(|rule| &rule.scope)) {
            require(&scope.tables, &selected, "that `tables` selects")?;
        }
        warnings.extend(awaited);
        check_shadowed_rules(self, &selected, proven, warnings)?;
        let is_unused = |id: &TableId| !(0..self.sinks.len()).any(|sink| self.feeds(sink, id));
        warnings.extend(
            selected
                .extract_if(.., |id| is_unused(id))
                .filter(|_| self.run_overrides.target.is_none())
                .map(|id| format!("no sink's `tables` takes {id}")),
        );
        Ok(selected)
    }

    /// Gives a warning for each of `objects` that the pipeline selects. Fails if one of those has
    /// rows that the targets would lack.
    pub fn check_uncopyable(&self, objects: &[Uncopyable]) -> Result<Vec<String>, Diagnostic> {
        let is_selected =
            |object: &&Uncopyable| (0..self.sinks.len()).any(|sink| self.feeds(sink, &object.id));
        let name = |Uncopyable { id, kind, stores_rows }: &Uncopyable| match stores_rows {
            true => Err(Diagnostic::new(format!("{id} is {kind}, which Millrace cannot copy"))
                .help("leave it out with `tables.exclude`")),
            false => Ok(format!("{id} is {kind}, and is not copied")),
        };
        objects.iter().filter(is_selected).map(name).collect()
    }

    /// Like [`Pipeline::select`] for the patterns of one sink. `names` are its sources and targets.
    pub fn check_sink_patterns(
        &self,
        sink: usize,
        names: &[TableId],
        proven: &mut BTreeSet<String>,
    ) -> Result<(), Diagnostic> {
        if self.run_overrides.target.is_some() || names.is_empty() {
            return Ok(());
        }
        let rule = &self.sinks[sink];
        for pattern in rule
            .tables
            .iter()
            .chain(rule.overrides.iter().map(|(tables, _)| tables))
            .flat_map(Patterns::iter)
        {
            let name = format!("sink {}", pattern.text);
            if !pattern.matches_any(names) && !proven.contains(&name) {
                return Err(pattern.unmatched(names, &format!("for the sink `{}`", rule.name)));
            }
            proven.insert(name);
        }
        Ok(())
    }

    /// Whether the rows of a source table may reach the sink of index `sink`.
    pub fn feeds(&self, sink: usize, id: &TableId) -> bool {
        let may_reach = |rule: &RouteRule| {
            rule.named_target(id).is_none_or(|target| self.takes(sink, id, &target))
        };
        self.tables.matches(id)
            && !self.excluded.matches(id)
            && !self.is_ghost(id)
            && (self.takes(sink, id, id) || self.route_rules(sink, id).any(may_reach))
    }

    /// The name that decides which worker has a source table: that of the target which it is likeliest
    /// to share. A router's targets are not known from names, so all routed tables stay together.
    /// Stored progress relies on it, so it must stay the same between versions.
    pub fn anchor(&self, sink: usize, id: &TableId) -> String {
        let targets = self.route_rules(sink, id).map(|rule| (rule.spread(), rule.named_target(id)));
        let target = targets.min().map_or_else(|| Some(id.clone()), |(_, target)| target);
        target.map(|target| target.to_string().to_lowercase()).unwrap_or_default()
    }

    /// The targets of a source table, but for those that a router chooses.
    pub fn named_targets(&self, sink: usize, id: &TableId) -> Vec<TableId> {
        let rules = Vec::from_iter(self.route_rules(sink, id));
        let named = rules.iter().filter_map(|rule| rule.named_target(id));
        let targets = named.chain(rules.is_empty().then(|| id.clone()));
        targets.filter(|target| self.takes(sink, id, target)).collect()
    }

    pub fn has_routes(&self) -> bool {
        !self.routes.is_empty()
    }

    pub fn may_select_in(&self, database: &str) -> bool {
        self.tables.matches_database(database)
    }

    /// The table for which `id` stands in during an online schema change, if the sink gets that one.
    pub fn ghost_base(
        &self,
        sink: usize,
        id: &TableId,
        is_known: impl Fn(&TableId) -> bool,
    ) -> Option<TableId> {
        let bases = self.is_ghost(id).then(|| ghost::bases(id))?;
        bases.into_iter().find(|base| self.feeds(sink, base) && is_known(base))
    }

    pub fn has_same_transform(&self, sink: usize, a: &TableId, b: &TableId) -> bool {
        let line = |id| self.transform_rules(sink, id).next().map(|rule| rule.location);
        let routes = |id| Vec::from_iter(self.stepped_routes(sink, id).map(|rule| rule.location));
        line(a) == line(b) && routes(a) == routes(b)
    }

    /// The `partition-keys` of the table's transform rule.
    pub fn partition_keys<'a>(&'a self, sink: usize, id: &'a TableId) -> &'a [String] {
        self.transform_rules(sink, id).next().map_or(&[], |rule| &rule.partition_keys)
    }

    /// What decides the target rows of one source row, apart from the names of plain targets and
    /// from which components stand in its steps. It is stored, so it must stay the same between versions.
    pub fn recipe(&self, sink: usize, id: &TableId) -> Value {
        let rule = self.transform_rules(sink, id).next();
        let recipe_of = |step: &StepRule| match step {
            StepRule::Component(_) => json!("component"),
            StepRule::Expressions(index) => self.expression_recipe(*index),
        };
        let mut steps = Vec::from_iter(rule.iter().flat_map(|rule| &rule.steps).map(recipe_of));
        steps.extend(self.stepped_routes(sink, id).map(|route| {
            let target = route.named_target(id).map(|target| target.to_string());
            json!({ "route": target, "steps": Vec::from_iter(route.steps.iter().map(recipe_of)) })
        }));
        let marks = [
            (self.conversions.booleans, "booleans"),
            (self.conversions.compact_json, "compact JSON"),
            (rule.is_some_and(|rule| rule.soft_deletes), "soft deletes"),
        ];
        steps.extend(marks.into_iter().filter(|(is_set, _)| *is_set).map(|(_, name)| json!(name)));
        let shards: BTreeSet<_> =
            self.route_rules(sink, id).filter_map(|rule| rule.shard_column.as_ref()).collect();
        json!([steps, shards])
    }

    /// The name and value of each `${ENV}` in a table's expressions.
    pub fn expression_variables(&self, sink: usize, id: &TableId) -> Vec<&(String, String)> {
        let steps = self.step_rules(sink, id);
        let rules = steps.filter_map(|step| match step {
            StepRule::Expressions(index) => Some(&self.expressions[*index]),
            StepRule::Component(_) => None,
        });
        rules.flat_map(|rule| &rule.variables).collect()
    }

    pub fn has_sql_text_operators(&self) -> bool {
        self.settings.text_operators == TextOperators::Sql
    }

    /// The components in a table's steps, and then its routers.
    pub fn components_of(&self, sink: usize, id: &TableId) -> [Vec<usize>; 2] {
        let steps = self.step_rules(sink, id);
        let steps = steps.flat_map(|step| match step {
            StepRule::Component(index) => vec![*index],
            StepRule::Expressions(index) => self.functions_of(*index),
        });
        let routers = self.route_rules(sink, id).filter_map(|rule| match rule.destination {
            Destination::Router(index) => Some(index),
            Destination::Named(_) => None,
        });
        [steps.collect(), routers.collect()]
    }

    /// Those of the table's transform rule, and then those of its routes.
    fn step_rules<'a>(&'a self, sink: usize, id: &TableId) -> impl Iterator<Item = &'a StepRule> {
        let transform = self.transforms.iter().find(|rule| rule.scope.covers(sink, id));
        let of_routes = self.stepped_routes(sink, id).flat_map(|route| &route.steps);
        transform.into_iter().flat_map(|rule| &rule.steps).chain(of_routes)
    }

    fn stepped_routes(&self, sink: usize, id: &TableId) -> impl Iterator<Item = &RouteRule> {
        self.route_rules(sink, id).filter(|rule| !rule.steps.is_empty())
    }

    fn functions_of(&self, index: usize) -> Vec<usize> {
        let rule = &self.expressions[index];
        let calls = [
            rule.projection.as_ref().map(|parsed| parsed.1.calls()),
            rule.filter.as_ref().map(|parsed| parsed.1.calls()),
        ];
        let is_called = |name: &str| {
            calls.iter().flatten().flatten().any(|called| called.eq_ignore_ascii_case(name))
        };
        self.functions
            .iter()
            .filter(|(name, _)| is_called(name))
            .map(|(_, component)| *component)
            .collect()
    }

    fn expression_recipe(&self, index: usize) -> Value {
        let (rule, settings) = (&self.expressions[index], &self.settings);
        json!({
            "projection": rule.projection.as_ref().map(|parsed| parsed.0.text.trim()),
            "filter": rule.filter.as_ref().map(|parsed| parsed.0.text.trim()),
            "key": Vec::from_iter(rule.primary_keys.iter().map(|setting| setting.value.to_lowercase())),
            "settings": [settings.zone.name(), settings.decimal_digits.to_string(), settings.is_lossy.to_string()],
        })
    }

    /// A sink's `tables` may name either end of a route.
    pub(crate) fn takes(&self, sink: usize, source: &TableId, target: &TableId) -> bool {
        let tables = self.sinks[sink].tables.as_ref();
        tables.is_none_or(|tables| tables.matches(source) || tables.matches(target))
            && self.run_overrides.target.as_ref().is_none_or(|only| *only == target.to_string())
    }

    pub(crate) fn transform_rules<'a>(
        &'a self,
        sink: usize,
        id: &'a TableId,
    ) -> impl Iterator<Item = &'a TransformRule> {
        self.transforms.iter().filter(move |rule| rule.scope.covers(sink, id))
    }

    pub(crate) fn route_rules(
        &self,
        sink: usize,
        id: &TableId,
    ) -> impl Iterator<Item = &RouteRule> {
        self.routes
            .iter()
            .filter(move |rule| rule.scope.covers(sink, id))
            .take(if self.routes_once { 1 } else { usize::MAX })
    }

    fn is_ghost(&self, id: &TableId) -> bool {
        ghost::is_ghost(id) && !self.tables.names(id)
    }

    /// Whether the user has written the table's own name, in `tables` or in a rule with its steps.
    pub fn spells_out(&self, sink: usize, id: &TableId) -> bool {
        self.tables.spells_out(id)
            || self
                .transform_rules(sink, id)
                .next()
                .is_some_and(|rule| rule.scope.tables.spells_out(id))
            || self.stepped_routes(sink, id).any(|rule| rule.scope.tables.spells_out(id))
    }

    pub fn has_transform(&self, sink: usize, id: &TableId) -> bool {
        self.transform_rules(sink, id).next().is_some()
            || self.stepped_routes(sink, id).next().is_some()
    }
}
