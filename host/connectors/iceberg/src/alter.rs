//! The steps of save modes and schema changes. Each is one commit.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray, RecordBatch, StringArray, UInt32Array, new_null_array};
use arrow_schema::DataType;
use arrow_select::take::take;
use arrow_select::zip::zip;
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType};
use millrace_model::{
    Alteration, Cells, Column, Constant, Diagnostic, Filling, LogicalType, Reshape, Shard,
    parse_column, record_batch,
};
use millrace_sql::ALTER_BY_HAND;

use crate::archive::archive;
use crate::catalog::Loaded;
use crate::contents::Contents;
use crate::keys::Keys;
use crate::layout::{self, Layout, cast, widens};
use crate::snapshot::after_conflict;
use crate::{Lake, expiry, rows};

pub(crate) async fn take_step(lake: &Lake, step: &Alteration) -> Result<()> {
    let mut attempts = 0;
    loop {
        let table = match (step, lake.catalog.load(step.table()).await?) {
            (Alteration::Rename { from, to }, None) if lake.catalog.load(from).await?.is_some() => {
                return lake.catalog.rename(from, to).await;
            }
            (Alteration::Rename { .. }, _) | (_, None) => return Ok(()),
            (Alteration::Archive(archival), Some(table)) => {
                return archive(lake, archival, table).await;
            }
            (Alteration::Drop(_), Some(table)) => return remove(lake, table).await,
            (_, Some(table)) => table,
        };
        let mut contents = Contents::read(lake, table).await?;
        match step {
            Alteration::Clear { shard: None, .. } => {
                contents.removed = std::mem::take(&mut contents.files)
            }
            Alteration::Clear { shard: Some(Shard { column, source }), .. } => {
                let value = Constant {
                    array: Arc::new(StringArray::from(vec![&**source])),
                    data_type: LogicalType::long_text(),
                };
                clear(&mut contents, &[(column.clone(), value)]).await?
            }
            Alteration::ClearPartition { values, .. } => clear(&mut contents, values).await?,
            Alteration::Fill { column, with, shard, .. } => {
                fill(&mut contents, column, with, shard.as_ref()).await?
            }
            Alteration::Reshape(change) => reshape(&mut contents, change).await?,
            _ => bail!("Iceberg has no such step"),
        }
        if contents.commit(&[]).await? {
            return Ok(());
        }
        after_conflict(step.table(), &mut attempts).await?;
    }
}

/// The files of a table that Millrace has not created are left alone.
async fn remove(lake: &Lake, Loaded { id, metadata, file, storage }: Loaded) -> Result<()> {
    lake.catalog.remove(&id).await?;
    if metadata.properties().contains_key(layout::FORMAT_PROPERTY) {
        // Some catalogs remove them too.
        let files = expiry::all_files(&storage, &metadata).await.unwrap_or_default();
        let folder = format!("{}/", metadata.location());
        storage
            .discard(
                files.into_iter().chain(file).filter(|path| path.starts_with(&folder)).collect(),
            )
            .await;
        storage.tidy(metadata.location());
    }
    Ok(())
}

/// `rows` times the value, in the type `to`.
fn repeated(layout: &Layout, constant: &Constant, to: &DataType, rows: usize) -> Result<ArrayRef> {
    let column = Column::new("", constant.data_type.clone(), true);
    let value = layout.convert(&constant.array, &column, 0, to).map_err(|_| {
        Diagnostic::new(format!("Iceberg cannot store {}", constant.value()))
            .help("set `zero-dates: null` on the sink")
    })?;
    Ok(take(&value, &UInt32Array::from_value(0, rows), None)?)
}

async fn clear(contents: &mut Contents<'_>, values: &[(String, Constant)]) -> Result<()> {
    let (mut fields, mut columns, mut keys) =
        (Vec::<NestedFieldRef>::new(), Vec::new(), Keys::default());
    for (name, constant) in values {
        let field = fields.push_mut(layout::field(&contents.schema, name)?.clone());
        columns.push(repeated(
            &contents.lake.layout,
            constant,
            &type_to_arrow_type(&field.field_type)?,
            1,
        )?);
    }
    keys.add(&columns);
    contents.delete(&fields, &keys).await?;
    contents.compact().await
}

async fn fill(
    contents: &mut Contents<'_>,
    column: &str,
    with: &Filling,
    shard: Option<&Shard>,
) -> Result<()> {
    let (schema, layout) = (contents.schema.clone(), &contents.lake.layout);
    let place = |name: &str| -> Result<_> {
        let id = layout::field(&schema, name)?.id;
        schema
            .as_struct()
            .fields()
            .iter()
            .position(|field| field.id == id)
            .context("a column is gone")
    };
    let convert = |rows: RecordBatch| {
        let (index, mut columns) = (place(column)?, rows.columns().to_vec());
        let values = match with {
            Filling::Constant(constant) => {
                repeated(layout, constant, columns[index].data_type(), rows.num_rows())?
            }
            Filling::Column(other) => cast(&columns[place(other)?], columns[index].data_type())?,
        };
        columns[index] = match shard {
            None => values,
            Some(Shard { column, source }) => {
                let names = columns[place(column)?].as_string::<i32>().iter();
                zip(
                    &BooleanArray::from_iter(names.map(|name| Some(name == Some(source)))),
                    &values,
                    &columns[index],
                )?
            }
        };
        record_batch(rows.schema_ref(), columns, rows.num_rows())
    };
    contents.rewrite(|_| true, &convert).await
}

/// Where a column's values come from, in the rows that are there.
enum Origin<'a> {
    Null,
    Kept(usize),
    Default(&'a Constant),
    /// From one column to the other, by way of their texts.
    Converted(usize, &'a Column, &'a Column),
}

async fn reshape(contents: &mut Contents<'_>, reshape: &Reshape) -> Result<()> {
    let (layout, metadata) = (&contents.lake.layout, &contents.table.metadata);
    let (before, after, mut next_id) =
        (reshape.renamed(), reshape.after.in_unicode().schema, metadata.last_column_id() + 1..);
    let mut old =
        Vec::from_iter(contents.schema.as_struct().fields().iter().map(|field| (**field).clone()));
    let find = |fields: &[NestedField], name: &str| {
        fields.iter().position(|field| field.name.to_lowercase() == name.to_lowercase())
    };
    for (from, to) in &reshape.renames {
        if let Some(index) =
            find(&old, from).filter(|index| find(&old, to).is_none_or(|other| other == *index))
        {
            old[index].name.clone_from(to);
        }
    }
    let mut planned = Vec::new();
    for column in &after.columns {
        let mut new = || layout.new_field(next_id.next().unwrap_or_default(), column);
        let Some(index) = find(&old, &column.name) else {
            planned.push((
                new(),
                reshape.default_of(&column.name).map_or(Origin::Null, Origin::Default),
            ));
            continue;
        };
        let (field, needed, earlier) = (
            &old[index],
            layout.stored_type(column),
            before.column(&column.name).unwrap_or(column),
        );
        // The text of a date, a time or a wide decimal shows its type's precision.
        let is_respelt = needed == PrimitiveType::String.into()
            && column.data_type.arrow() != DataType::Utf8
            && earlier.data_type != column.data_type;
        planned.push(match () {
            _ if widens(&needed, &field.field_type) && is_respelt => {
                (field.clone(), Origin::Converted(index, column, column))
            }
            _ if widens(&needed, &field.field_type) => (field.clone(), Origin::Kept(index)),
            _ if widens(&field.field_type, &needed) => {
                (NestedField { field_type: needed.into(), ..field.clone() }, Origin::Kept(index))
            }
            _ => (new(), Origin::Converted(index, earlier, column)),
        });
    }
    let is_foreign = |(_, field): &(usize, &NestedField)| {
        before.column(&field.name).or(after.column(&field.name)).is_none()
    };
    planned.extend(
        old.iter()
            .enumerate()
            .filter(is_foreign)
            .map(|(index, field)| (field.clone(), Origin::Kept(index))),
    );

    let sources =
        metadata.partition_specs_iter().flat_map(|spec| spec.fields()).map(|field| field.source_id);
    let stays = |field: &NestedField| {
        planned.iter().any(|(new, _)| (new.id, &new.field_type) == (field.id, &field.field_type))
    };
    if let Some(field) =
        sources.filter_map(|id| old.iter().find(|field| field.id == id)).find(|field| !stays(field))
    {
        let message = format!(
            "cannot drop or retype `{}` in {}, which is partitioned by it",
            field.name, contents.table.id
        );
        return Err(Diagnostic::new(message).help(ALTER_BY_HAND).into());
    }
    let (fields, origins): (Vec<_>, Vec<_>) = planned.into_iter().unzip();
    let schema = layout
        .keyed(fields, &after)?
        .into_builder()
        .with_schema_id(contents.schema.schema_id())
        .build()?;
    let arrow = rows::arrow_schema(schema.as_struct().fields())?;
    contents.schema = schema.into();
    if origins.iter().all(|origin| matches!(origin, Origin::Null | Origin::Kept(_))) {
        return Ok(());
    }
    let convert = |rows: RecordBatch| {
        let columns = origins.iter().zip(arrow.fields()).map(|(origin, field)| match *origin {
            Origin::Null => Ok(new_null_array(field.data_type(), rows.num_rows())),
            Origin::Kept(index) => cast(rows.column(index), field.data_type()),
            Origin::Default(constant) => {
                repeated(layout, constant, field.data_type(), rows.num_rows())
            }
            Origin::Converted(index, from, to) => {
                layout.convert(&retype(rows.column(index), from, to)?, to, index, field.data_type())
            }
        });
        record_batch(&arrow, columns.collect::<Result<_>>()?, rows.num_rows())
    };
    contents.rewrite(|_| true, &convert).await
}

/// A stored column of `from` as an array of `to`'s logical type.
fn retype(array: &ArrayRef, from: &Column, to: &Column) -> Result<ArrayRef> {
    let parse = |data_type: &LogicalType, texts: Vec<Option<Vec<u8>>>| {
        parse_column(data_type, &Vec::from_iter(texts.iter().map(Option::as_deref))).ok_or_else(
            || {
                Diagnostic::new(format!("`{}` holds a value that is no {data_type}", to.name))
                    .help(ALTER_BY_HAND)
            },
        )
    };
    let earlier = from.data_type.decoded();
    let values = parse(&earlier, layout::texts(array, &earlier)?)?;
    Ok(parse(&to.data_type, Cells::new(&values, &earlier).texts(values.len()))?)
}
