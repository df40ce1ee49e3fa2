//! The partition specs of new tables.

use std::cell::Cell;

use iceberg::spec::{PartitionSpec, Schema, Transform};
use millrace_model::{Diagnostic, Options, Patterns, TableId};

use crate::layout;

/// Tables, each with columns and what is made of them.
pub(crate) struct Partitions(Vec<(Patterns, Vec<(String, Transform)>)>);

/// `day`, `month(day)` or `bucket[16](id)`.
fn term(text: &str) -> Option<(String, Transform)> {
    let Some((transform, column)) =
        text.trim().strip_suffix(')').and_then(|call| call.split_once('('))
    else {
        return Some((text.trim().into(), Transform::Identity));
    };
    let transform = transform.trim().to_lowercase().parse().ok()?;
    let is_useless = matches!(
        transform,
        Transform::Unknown | Transform::Void | Transform::Bucket(0) | Transform::Truncate(0)
    );
    (!is_useless).then(|| (column.trim().into(), transform))
}

impl Partitions {
    pub(crate) const KEYS: &[&str] = &["partition.key"];

    pub(crate) fn read(options: &Options) -> Result<Self, Diagnostic> {
        let (mut rules, bytes) = (Vec::new(), Cell::default());
        let Some(setting) = options.get(Self::KEYS[0]) else { return Ok(Partitions(rules)) };
        for rule in setting.value.split(';').filter(|rule| !rule.trim().is_empty()) {
            let parts = rule.rsplit_once(':').and_then(|(tables, terms)| {
                Some((tables, terms.split(',').map(term).collect::<Option<_>>()?))
            });
            let (tables, terms) = parts.ok_or_else(|| {
                setting.invalid("of the form `db.a:region,day(made);db.b:bucket[16](id)`")
            })?;
            let mut patterns = Patterns::default();
            patterns.add(tables, setting.location, &bytes)?;
            rules.push((patterns, terms));
        }
        Ok(Partitions(rules))
    }

    /// `keys` are the indices of the columns that `partition-keys` names. They come first.
    pub(crate) fn spec(
        &self,
        id: &TableId,
        schema: &Schema,
        keys: &[usize],
    ) -> Result<PartitionSpec, Diagnostic> {
        let refuse = |why: String| {
            Diagnostic::new(format!("cannot partition {id}: {why}"))
                .help("change `partition.key` or `partition-keys`")
        };
        let named = keys
            .iter()
            .map(|&index| (schema.as_struct().fields()[index].name.clone(), Transform::Identity));
        let ruled = self
            .0
            .iter()
            .find(|(tables, _)| tables.matches(id))
            .into_iter()
            .flat_map(|(_, terms)| terms.clone());
        let (mut builder, mut seen) = (PartitionSpec::builder(schema.clone()), Vec::new());
        for (column, transform) in named.chain(ruled) {
            let column =
                &layout::field(schema, &column).map_err(|error| refuse(error.message))?.name;
            let name = match transform {
                Transform::Identity => column.clone(),
                other => {
                    format!("{column}_{}", other.to_string().split('[').next().unwrap_or_default())
                }
            };
            // The name goes into the manifests' Avro schema.
            if name.starts_with(|first: char| first.is_ascii_digit())
                || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            {
                return Err(refuse(format!(
                    "the name `{column}` must be only letters, digits and `_`"
                )));
            }
            if !seen.contains(&name) {
                builder = builder
                    .add_partition_field(column, &name, transform)
                    .map_err(|error| refuse(error.message().into()))?;
                seen.push(name);
            }
        }
        builder.build().map_err(|error| refuse(error.message().into()))
    }
}
