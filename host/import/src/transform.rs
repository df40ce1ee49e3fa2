//! What happens to rows between a source and a sink.

use serde_json::Value;

use crate::hocon::{Block, Job};
use crate::source::Reader;
use crate::sql::{self, name, string};
use crate::tables::Tables;
use crate::{Imported, Keys};

const INPUT: &[&str] = &["plugin_input", "source_table_name"];
const OUTPUT: &[&str] = &["plugin_output", "result_table_name"];

#[derive(Clone)]
pub(crate) enum Step {
    /// For some tables, or for all.
    Rows(Option<Tables>, Keys),
    /// One of its transform's `table_transform`, which those tables get in place of the step after it.
    Override(String, Keys),
    /// Text before and after each table's name.
    Rename(String, String),
}

impl Step {
    pub(crate) fn keyed(tables: Option<Tables>, columns: &[&str]) -> Option<Step> {
        (!columns.is_empty()).then(|| Step::Rows(tables, one("primary-keys", columns.join(", "))))
    }
}

/// One way by which rows reach a sink.
pub(crate) struct Path {
    pub(crate) tables: Vec<Tables>,
    pub(crate) steps: Vec<Step>,
}

/// Without a named input, a block reads the one before it.
pub(crate) fn paths_to(
    sink: &Block,
    job: &Job,
    readers: &[Reader],
    out: &mut Imported,
) -> Vec<Path> {
    job.sources.iter().chain(&job.transforms).for_each(|block| _ = block.text(OUTPUT));
    let inputs = sink.list(INPUT);
    let inputs =
        if inputs.is_empty() { vec![None] } else { inputs.into_iter().map(Some).collect() };
    let mut paths = Vec::new();
    for mut input in inputs {
        let (mut chain, mut end) = (Vec::<usize>::new(), job.transforms.len());
        while let Some(index) = input
            .map_or(end.checked_sub(1), |name| {
                (0..job.transforms.len()).rfind(|earlier| {
                    !chain.contains(earlier) && job.transforms[*earlier].text(OUTPUT) == Some(name)
                })
            })
            .filter(|earlier| !chain.contains(earlier))
        {
            chain.push(index);
            (input, end) = (job.transforms[index].list(INPUT).first().copied(), index);
        }
        let named =
            readers.iter().find(|reader| input.is_some() && reader.block.text(OUTPUT) == input);
        let by_table = || {
            readers.iter().find(|reader| {
                input.is_some_and(|name| reader.tables.iter().any(|selected| selected.has(name)))
            })
        };
        let (reader, tables) =
            match (named.or(readers.last().filter(|_| input.is_none())), by_table(), input) {
                (Some(reader), ..) => (reader, reader.tables.clone()),
                (_, Some(reader), Some(table)) => (reader, vec![Tables::One(table.into())]),
                _ => {
                    out.cannot(
                        sink,
                        format!(
                            "its rows come from `{}`, which has not been carried over",
                            input.unwrap_or_default()
                        ),
                    );
                    continue;
                }
            };
        let steps =
            reader.steps.iter().cloned().chain(
                chain.iter().rev().flat_map(|transform| read(&job.transforms[*transform], out)),
            );
        paths.push(Path { tables, steps: steps.collect() });
    }
    paths
}

fn read(block: &Block, out: &mut Imported) -> Vec<Step> {
    let tables = block
        .text(&["table_match_regex"])
        .filter(|regex| *regex != ".*")
        .map(|regex| Tables::Matching(regex.into()));
    let overrides = block.blocks("table_transform");
    let steps = || -> Option<Vec<Step>> {
        if block.plugin == "tablerename" {
            let [prefix, suffix] =
                ["prefix", "suffix"].map(|key| block.text(&[key]).unwrap_or_default().into());
            return (tables.is_none() && overrides.is_empty())
                .then(|| vec![Step::Rename(prefix, suffix)]);
        }
        let override_steps = overrides.iter().map(|entry| {
            Some(Step::Override(
                entry.text(&["table_path"])?.into(),
                expressions(&block.plugin, entry)?,
            ))
        });
        let common =
            expressions(&block.plugin, block).or_else(|| (!overrides.is_empty()).then(Keys::new));
        override_steps.chain([common.map(|keys| Step::Rows(tables.clone(), keys))]).collect()
    };
    if block.plugin == "sql" {
        out.note(block, "its functions are now Flink CDC's, which `plan` checks");
    }
    // A key of a transform that is not understood may change rows.
    steps().filter(|_| block.unread().is_empty()).unwrap_or_else(|| {
        out.cannot(block, "it has no equivalent as written; use a `projection`, a `filter`, a `route` or a component");
        overrides.iter().copied().chain([block]).for_each(Block::skip);
        Vec::new()
    })
}

fn one(key: &str, value: String) -> Keys {
    Keys::from_iter([(key.into(), value.into())])
}

fn expressions(plugin: &str, block: &Block) -> Option<Keys> {
    let join = |items: Vec<String>| (!items.is_empty()).then(|| items.join(", "));
    let names = |keys| join(block.list(keys).into_iter().map(name).collect());
    let alias = |(from, to)| {
        if from == to { name(from) } else { format!("{} AS {}", name(from), name(to)) }
    };
    let projection = match plugin {
        "filter" => names(&["include_fields", "fields"])
            .or_else(|| Some(format!("* EXCEPT ({})", names(&["exclude_fields"])?)))?,
        "fieldmapper" => join(block.pairs("field_mapper").into_iter().map(alias).collect())?,
        "copy" => {
            let copies = block.pairs("fields").into_iter().map(|(to, from)| (from, to));
            format!(
                "*, {}",
                join(
                    copies
                        .chain(block.text(&["src_field"]).zip(block.text(&["dest_field"])))
                        .map(alias)
                        .collect()
                )?
            )
        }
        "replace" => {
            let (field, pattern, replacement) = (
                name(block.text(&["replace_field"])?),
                block.text(&["pattern"])?,
                block.text(&["replacement"])?,
            );
            let pattern = match (block.flag("is_regex"), block.flag("replace_first")) {
                // `REGEXP_REPLACE` takes its replacement literally, and so knows no groups.
                (Some(true), first) if first == Some(true) || replacement.contains(['$', '\\']) => {
                    return None;
                }
                (Some(true), _) => pattern.into(),
                _ => sql::escaped(pattern),
            };
            format!(
                "*, REGEXP_REPLACE({field}, {}, {}) AS {field}",
                string(&pattern),
                string(replacement)
            )
        }
        "sql" => return Some(sql::query(block.text(&["query"])?)?.step),
        "filterrowkind" => {
            const KINDS: [(&str, &str); 4] = [
                ("INSERT", "+I"),
                ("UPDATE_BEFORE", "-U"),
                ("UPDATE_AFTER", "+U"),
                ("DELETE", "-D"),
            ];
            let (included, excluded) =
                (block.list(&["include_kinds"]), block.list(&["exclude_kinds"]));
            let kept = KINDS.iter().filter(|(kind, _)| {
                !excluded.contains(kind) && (included.is_empty() || included.contains(kind))
            });
            return Some(one(
                "filter",
                format!(
                    "__data_event_type__ IN ({})",
                    join(kept.map(|(_, event)| string(event)).collect())?
                ),
            ));
        }
        _ => return None,
    };
    Some(one("projection", projection))
}

impl Path {
    /// Each rule's patterns and steps, the narrowest first.
    pub(crate) fn rules(&self, sink: &Block, out: &mut Imported) -> Vec<(Vec<String>, Vec<Value>)> {
        let scopes = self.steps.iter().filter_map(|step| match step {
            Step::Rows(tables, _) => tables.clone(),
            Step::Override(table, _) => Some(Tables::One(table.clone())),
            Step::Rename(..) => None,
        });
        let has_patterns =
            self.tables.iter().any(|selected| matches!(selected, Tables::Matching(_)));
        let mut classes = Vec::new();
        for class in scopes.chain(self.tables.clone()) {
            let applies = if let Tables::One(table) = &class {
                self.tables.iter().any(|selected| selected.has(table))
            } else {
                has_patterns
            };
            if applies && !classes.contains(&class) {
                classes.push(class);
            }
        }
        classes.sort_by_key(|class| matches!(class, Tables::Matching(_)));
        if classes
            .iter()
            .filter(|class| matches!(class, Tables::Matching(_)) && !self.tables.contains(class))
            .count()
            > 1
        {
            out.cannot(sink, "a table takes only the first rule that matches it; join the rules of any table that several `table_match_regex` match");
        }
        let mut rules = Vec::<(Vec<String>, Vec<Value>)>::new();
        for class in &classes {
            let steps = self.steps_of(class);
            match rules.last_mut().filter(|(_, last_steps)| *last_steps == steps) {
                Some((patterns, _)) => patterns.push(class.pattern()),
                None => rules.push((vec![class.pattern()], steps)),
            }
        }
        rules
    }

    fn steps_of(&self, class: &Tables) -> Vec<Value> {
        let covers = |scope: &Tables| {
            scope == class || matches!(class, Tables::One(table) if scope.has(table))
        };
        let (mut steps, mut chosen) = (Vec::new(), None);
        for step in &self.steps {
            match step {
                Step::Override(table, keys) if covers(&Tables::One(table.clone())) => {
                    chosen = Some(keys)
                }
                Step::Rows(scope, keys) => steps.extend(
                    chosen
                        .take()
                        .or(scope.as_ref().is_none_or(covers).then_some(keys))
                        .filter(|keys| !keys.is_empty())
                        .cloned()
                        .map(Value::Object),
                ),
                _ => {}
            }
        }
        steps
    }
}
