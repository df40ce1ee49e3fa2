//! Merges the tables that feed one target into the widest schema.

use std::collections::HashSet;
use std::sync::Arc;

use millrace_model::{
    Column, Diagnostic, Encoding, Index, IndexKind, IndexPart, LogicalType, NativeType,
    OutputColumn, Schema, Size, Table, TableId, TypeDefinition, widest,
};

use crate::{Branch, Flow, Route, Step, Target};

/// Two names of 64 characters and the dot between them.
const SOURCE_NAME_LENGTH: u32 = 129;

/// One route of one branch.
#[derive(Clone, Copy)]
struct Feed<'a> {
    branch: &'a Branch,
    route: &'a Route,
}

struct Shard<'a> {
    id: &'a TableId,
    schema: Schema,
    feed: Feed<'a>,
}

impl Feed<'_> {
    fn refuse(&self, error: Diagnostic) -> Diagnostic {
        Diagnostic { location: self.route.location, ..error }
    }

    fn schema(&self) -> Result<Schema, Diagnostic> {
        let (branch, mut schema) = (self.branch, self.branch.output().clone());
        let Some(name) = &self.route.shard_column else { return Ok(schema) };
        if schema.position(name).is_some() {
            let message = format!("{} has a column `{name}` already", branch.source.table.id);
            return Err(
                self.refuse(Diagnostic::new(message).help("give `shard-column` another name"))
            );
        }
        let size = Size::Varying(SOURCE_NAME_LENGTH);
        schema.columns.push(Column::new(
            name,
            LogicalType::Text { size, encoding: Encoding::utf8() },
            false,
        ));
        if let Some(key) = &mut schema.key {
            key.parts.insert(0, IndexPart::whole(name));
        }
        Ok(schema)
    }
}

/// `flows` are those that feed the target `id`; there is at least one.
pub fn merge(
    id: TableId,
    flows: &[&Flow],
    warnings: &mut Vec<String>,
) -> Result<Target, Diagnostic> {
    let branches = flows.iter().flat_map(|flow| &flow.branches);
    let feeds =
        branches.flat_map(|branch| branch.routes_to(&id).map(|route| Feed { branch, route }));
    let feeds: Vec<_> = feeds.collect();
    let shards =
        feeds.iter().map(|&feed| Ok(Shard { id: feed.branch.id(), schema: feed.schema()?, feed }));
    let shards = shards.collect::<Result<Vec<_>, Diagnostic>>()?;
    check_each_feeds_once(&id, &shards)?;
    check_same_keys(&id, &shards)?;

    let mut schema = Schema { columns: merge_columns(&id, &shards)?, ..shards[0].schema.clone() };
    schema.indexes.iter_mut().for_each(|index| (index.implied, index.is_hashed) = (false, false));
    (schema.versioning, schema.identity) = (None, None);
    let flow = flows[0];
    if shards.len() > 1 {
        schema.indexes = merge_indexes(&shards, &schema);
    }
    for index in flow.source.table.schema.indexes.iter().filter(|i| i.kind == IndexKind::Unique) {
        // A route's own steps are there to take a part of the columns.
        let is_left_behind = feeds[0].branch.stepped_route.is_some()
            && index.parts.iter().any(|part| schema.column(&part.column).is_none());
        let is_kept =
            schema.indexes.iter().any(|kept| kept.name == index.name && kept.kind == index.kind);
        if !is_kept && !is_left_behind {
            warnings.push(format!(
                "{id} does not keep the unique key `{}`, since its rows are merged or transformed",
                index.name
            ));
        }
    }

    let names: HashSet<_> = shards.iter().map(|shard| shard.id.to_string()).collect();
    let kept_apart =
        names.len() == shards.len() && feeds.iter().all(|feed| feed.route.shard_column.is_some());
    let distinct =
        (shards.len() == 1 || kept_apart) && feeds.iter().all(|feed| keeps_key(feed.branch));
    Ok(Target {
        keys_may_collide: schema.key.is_some() && !distinct,
        sources: shards.iter().map(|shard| shard.id.clone()).collect(),
        table: Table { id, schema },
    })
}

/// Whether the source's key reaches the output's key untouched, at most once for each row.
fn keeps_key(branch: &Branch) -> bool {
    !branch.steps.iter().any(Step::may_repeat)
        && branch.steps.iter().enumerate().all(|(index, step)| {
            let old_key = branch.input_of(index).key_columns();
            let in_new_key = |old: &usize| {
                let mut key = step.plan.key.iter().map(|&column| &step.plan.columns[column]);
                key.any(
                    |column| matches!(column, OutputColumn::Passed { input, .. } if input == old),
                )
            };
            !old_key.is_empty() && old_key.iter().all(in_new_key)
        })
}

fn check_each_feeds_once(target: &TableId, shards: &[Shard]) -> Result<(), Diagnostic> {
    let Some([shard, again]) = shards.array_windows().find(|[a, b]| a.id == b.id) else {
        return Ok(());
    };
    let line = shard.feed.route.location.map_or(0, |location| location.line);
    let message =
        format!("this route and the one on line {line} both send {} to {target}", shard.id);
    Err(again
        .feed
        .refuse(Diagnostic::new(message).help("narrow one pattern, or rows would arrive twice")))
}

fn check_same_keys(target: &TableId, shards: &[Shard]) -> Result<(), Diagnostic> {
    let first = &shards[0];
    let differs =
        |shard: &&Shard| !Index::same_key(first.schema.key.as_ref(), shard.schema.key.as_ref());
    let Some(other) = shards.iter().find(differs) else { return Ok(()) };
    let describe =
        |shard: &Shard| format!("{} has {}", shard.id, Index::describe(shard.schema.key.as_ref()));
    let message =
        format!("cannot merge into {target}: {}, but {}", describe(first), describe(other));
    let help = "route them to separate tables, or give them the same key with a transform";
    Err(other.feed.refuse(Diagnostic::new(message).help(help)))
}

fn merge_columns(target: &TableId, shards: &[Shard]) -> Result<Vec<Column>, Diagnostic> {
    let mut merged: Vec<Column> = Vec::new();
    let mut seen = HashSet::new();
    for column in shards.iter().flat_map(|shard| &shard.schema.columns) {
        if !seen.insert(column.name.to_lowercase()) {
            continue;
        }
        let (owners, versions): (Vec<&Shard>, Vec<&Column>) = shards
            .iter()
            .filter_map(|shard| Some((shard, shard.schema.column(&column.name)?)))
            .unzip();
        let types: Vec<_> = versions.iter().map(|version| &version.data_type).collect();
        let data_type =
            widest(&types).ok_or_else(|| no_common_type(target, &column.name, &owners, &types))?;
        let spelled_alike = versions.iter().all(|version| version.declared == column.declared);
        merged.push(Column {
            name: column.name.clone(),
            nullable: versions.len() < shards.len()
                || versions.iter().any(|version| version.nullable),
            comment: versions
                .iter()
                .map(|v| &v.comment)
                .find(|c| !c.is_empty())
                .cloned()
                .unwrap_or_default(),
            invisible: versions.iter().all(|version| version.invisible),
            declared: column.declared.clone().filter(|_| spelled_alike),
            native: common_native_type(&versions),
            data_type,
            automatic: None,
            derived_from: Vec::new(),
        });
    }
    Ok(merged)
}

/// The shards' tables learn of an enum's new label one after the other, so the fullest version counts.
fn common_native_type(versions: &[&Column]) -> Option<Arc<NativeType>> {
    let natives =
        versions.iter().map(|version| version.native.as_ref()).collect::<Option<Vec<_>>>()?;
    let labels = |definition: &TypeDefinition| match definition {
        TypeDefinition::Enum { labels, .. } => labels.len(),
        _ => 0,
    };
    let fullest =
        natives.iter().max_by_key(|native| native.definitions.iter().map(labels).sum::<usize>())?;
    natives.iter().all(|native| native.name == fullest.name).then(|| (*fullest).clone())
}

fn no_common_type(
    target: &TableId,
    column: &str,
    owners: &[&Shard],
    types: &[&LogicalType],
) -> Diagnostic {
    let firsts = (0..types.len()).filter(|&index| !types[..index].contains(&types[index]));
    let listed: Vec<_> =
        firsts.map(|index| format!("{} in {}", types[index], owners[index].id)).collect();
    let message = format!(
        "cannot merge into {target}: no type holds every value of `{column}` exactly, which is {}",
        listed.join(" and ")
    );
    let help = "convert the column with a transform, or route these tables to separate targets";
    owners[owners.len() - 1].feed.refuse(Diagnostic::new(message).help(help))
}

/// Every shard's indexes, once each and none unique: shards may well share values.
fn merge_indexes(shards: &[Shard], merged: &Schema) -> Vec<Index> {
    let mut indexes: Vec<Index> = Vec::new();
    for index in shards.iter().flat_map(|shard| &shard.schema.indexes) {
        let kind = if index.kind == IndexKind::Unique { IndexKind::Plain } else { index.kind };
        let usable = index.parts.iter().all(|part| {
            merged
                .column(&part.column)
                .is_some_and(|column| kind != IndexKind::Spatial || !column.nullable)
        });
        if usable && !indexes.iter().any(|known| known.kind == kind && known.covers_same(index)) {
            let taken =
                |name: &String| indexes.iter().any(|known| known.name.eq_ignore_ascii_case(name));
            let numbered = (2..).map(|number| format!("{:.58}_{number}", index.name));
            let name = [index.name.clone()].into_iter().chain(numbered).find(|name| !taken(name));
            indexes.push(Index { name: name.unwrap_or_default(), kind, ..index.clone() });
        }
    }
    indexes
}
