//! Which Iceberg type stores each column, and the conversions to and from it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use arrow_array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, SchemaRef};
use iceberg::spec::{
    FormatVersion, NestedField, NestedFieldRef, PrimitiveType, Schema, TableMetadata, Type,
};
use millrace_columnar::{Mapping, Times};
use millrace_model::{
    Cells, Column, Diagnostic, Key, LogicalType, Options, Outline, OutlineColumn, Placement, Table,
    TableId, Unstorable, record_batch,
};
use millrace_sql::Differences;

pub(crate) const TIMES: Key<Times> = Mapping::TIMES.or("text");

/// Marks a table that Millrace has created.
pub(crate) const FORMAT_PROPERTY: &str = "millrace.format-version";
const FORMAT_VERSION: u64 = 1;
/// The property that names the job whose checkpoint a table holds, and the format of such a table.
pub(crate) const JOB_PROPERTY: &str = "millrace.job";
pub(crate) const CHECKPOINT_FORMAT_VERSION: u64 = 2;

pub(crate) struct Layout {
    pub(crate) mapping: Mapping,
    /// Of new tables.
    pub(crate) properties: HashMap<String, String>,
}

pub(crate) fn usual_properties() -> HashMap<String, String> {
    let usual = [
        (FORMAT_PROPERTY, &*FORMAT_VERSION.to_string()),
        ("write.parquet.compression-codec", "snappy"),
        ("write.metadata.delete-after-commit.enabled", "true"),
        ("write.metadata.previous-versions-max", "20"),
    ];
    usual.map(|(key, value)| (key.into(), value.into())).into()
}

pub(crate) fn check_format(id: &TableId, metadata: &TableMetadata) -> Result<(), Diagnostic> {
    let version = metadata.properties().get(FORMAT_PROPERTY).and_then(|text| text.parse().ok());
    let is_checkpoint = metadata.properties().contains_key(JOB_PROPERTY);
    let known = if is_checkpoint { CHECKPOINT_FORMAT_VERSION } else { FORMAT_VERSION };
    Diagnostic::check_format(&id.to_string(), version, known)?;
    match metadata.format_version() {
        FormatVersion::V2 => Ok(()),
        other => Err(Diagnostic::new(format!(
            "{id} has Iceberg's format {other}, and Millrace writes v2"
        ))
        .help("route the rows to another table")),
    }
}

/// Whether Iceberg can change a column from one to the other without touching its files.
pub(crate) fn widens(from: &Type, to: &Type) -> bool {
    use PrimitiveType::*;
    match (from.as_primitive_type(), to.as_primitive_type()) {
        (Some(Int), Some(Long)) | (Some(Float), Some(Double)) => true,
        (Some(Decimal { precision, scale }), Some(Decimal { precision: wider, scale: same })) => {
            precision <= wider && scale == same
        }
        _ => from == to,
    }
}

pub(crate) fn field<'a>(schema: &'a Schema, name: &str) -> Result<&'a NestedFieldRef, Diagnostic> {
    let mut fields = schema.as_struct().fields().iter();
    fields
        .find(|field| field.name.to_lowercase() == name.to_lowercase())
        .ok_or_else(|| Diagnostic::new(format!("the table has no column `{name}`")))
}

pub(crate) fn outline(schema: &Schema) -> Outline {
    let (fields, key) =
        (schema.as_struct().fields().iter(), Vec::from_iter(schema.identifier_field_ids()));
    let column = |field: &NestedFieldRef| OutlineColumn {
        name: field.name.clone(),
        r#type: field.field_type.to_string(),
        nullable: !field.required,
    };
    Outline {
        columns: fields.clone().map(column).collect(),
        key: fields
            .filter(|field| key.contains(&field.id))
            .map(|field| field.name.clone())
            .collect(),
    }
}

/// Fails where a value would change.
pub(crate) fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// A stored column's values as texts.
pub(crate) fn texts(array: &ArrayRef, wanted: &LogicalType) -> Result<Vec<Option<Vec<u8>>>> {
    let array = if *array.data_type() == DataType::LargeBinary {
        &cast(array, &DataType::Binary)?
    } else {
        array
    };
    let (restored, data_type) =
        millrace_columnar::restore(array, wanted).context("a column has a foreign type")?;
    Ok(Cells::new(&restored, &data_type).texts(restored.len()))
}

impl Layout {
    pub(crate) fn read(options: &mut Options) -> Result<Self, Diagnostic> {
        const PREFIX: &str = "table.properties.";
        let mut properties = usual_properties();
        for setting in options.take_prefixed(PREFIX) {
            match (&setting.key[PREFIX.len()..], setting.value.trim()) {
                ("format-version", "2") => {}
                ("format-version", _) => return Err(setting.invalid("2")),
                ("write.format.default", format) if !format.eq_ignore_ascii_case("parquet") => {
                    return Err(setting.invalid("`parquet`"));
                }
                (key, value) => drop(properties.insert(key.into(), value.into())),
            }
        }
        crate::rows::settings(&properties).map_err(|error| error.at(options.location()))?;
        // Spark cannot read Iceberg's `time`.
        Ok(Layout { mapping: Mapping::read(options, &TIMES)?, properties })
    }

    pub(crate) fn stored_type(&self, column: &Column) -> Type {
        use {DataType as Arrow, PrimitiveType::*};
        Type::Primitive(match *self.mapping.field(column).data_type() {
            Arrow::Boolean => Boolean,
            Arrow::Int8 | Arrow::Int16 | Arrow::Int32 | Arrow::UInt8 | Arrow::UInt16 => Int,
            Arrow::Int64 | Arrow::UInt32 => Long,
            Arrow::UInt64 if matches!(column.data_type, LogicalType::Bit { width: ..64 }) => Long,
            Arrow::UInt64 => Decimal { precision: 20, scale: 0 },
            Arrow::Float32 => Float,
            Arrow::Float64 => Double,
            Arrow::Decimal128(precision, scale) => {
                Decimal { precision: precision.into(), scale: scale as u32 }
            }
            Arrow::Date32 => Date,
            Arrow::Time64(_) => Time,
            Arrow::Timestamp(_, None) => Timestamp,
            Arrow::Timestamp(..) => Timestamptz,
            Arrow::Utf8 => String,
            _ => Binary,
        })
    }

    /// Only the key's columns are required. `fields` are the table's, and `schema` names its key.
    pub(crate) fn keyed(
        &self,
        mut fields: Vec<NestedField>,
        schema: &millrace_model::Schema,
    ) -> Result<Schema> {
        let names = Vec::from_iter(schema.key_names().iter().map(|name| name.to_lowercase()));
        fields
            .iter_mut()
            .for_each(|field| field.required = names.contains(&field.name.to_lowercase()));
        // The specification allows no floating-point identifier.
        let has_float = fields.iter().any(|field| {
            field.required
                && matches!(
                    *field.field_type,
                    Type::Primitive(PrimitiveType::Float | PrimitiveType::Double)
                )
        });
        let key = Vec::from_iter(
            fields.iter().filter(|field| field.required && !has_float).map(|field| field.id),
        );
        Ok(Schema::builder()
            .with_fields(fields.into_iter().map(Into::into))
            .with_identifier_field_ids(key)
            .build()?)
    }

    pub(crate) fn new_field(&self, id: i32, column: &Column) -> NestedField {
        let doc = Some(column.comment.clone()).filter(|comment| !comment.is_empty());
        NestedField { doc, ..NestedField::optional(id, &column.name, self.stored_type(column)) }
    }

    pub(crate) fn schema(&self, schema: &millrace_model::Schema) -> Result<Schema> {
        self.keyed(
            (1..).zip(&schema.columns).map(|(id, column)| self.new_field(id, column)).collect(),
            schema,
        )
    }

    /// Refuses a table that cannot hold the placement's rows.
    pub(crate) fn adopt(
        &self,
        placement: &mut Placement,
        metadata: &TableMetadata,
        location: &str,
    ) -> Result<(), Diagnostic> {
        let (Table { id, schema: planned }, actual, mut differences) =
            (&placement.table, metadata.current_schema(), Differences::default());
        check_format(id, metadata)?;
        for column in &planned.columns {
            let needed = self.stored_type(column);
            match field(actual, &column.name) {
                Err(_) => differences.missing_column(&column.name),
                Ok(field) if !widens(&needed, &field.field_type) => differences.wrong_type(
                    &field.name,
                    &field.field_type.to_string(),
                    &needed.to_string(),
                ),
                Ok(field) if field.required && column.nullable => {
                    differences.not_nullable(&field.name)
                }
                Ok(_) => {}
            }
        }
        for field in
            actual.as_struct().fields().iter().filter(|field| planned.column(&field.name).is_none())
        {
            match field.required {
                true => differences.unfilled_column(&field.name),
                false => placement.warnings.push(format!("{id} has a column `{}` of its own, which is NULL in each row that the job writes", field.name)),
            }
        }
        let sorted = |names: Vec<String>| {
            std::collections::BTreeSet::from_iter(names.iter().map(|name| name.to_lowercase()))
        };
        let key = outline(actual).key;
        if !key.is_empty() && sorted(key.clone()) != sorted(planned.key_names()) {
            differences.add(format!(
                "it has key ({}), but the rows have ({})",
                key.join(", "),
                planned.key_names().join(", ")
            ));
        }
        placement.exists = true;
        differences.refuse_if_any(&format!("{id} in {location}"))
    }

    /// Column `index` of some batch as the type `to`.
    pub(crate) fn convert(
        &self,
        array: &ArrayRef,
        column: &Column,
        index: usize,
        to: &DataType,
    ) -> Result<ArrayRef> {
        cast(
            &self.mapping.convert(
                array,
                &column.data_type,
                self.mapping.field(column).data_type(),
                index,
            )?,
            to,
        )
    }

    /// Rows in the columns of `arrow`, and how many values became NULL on the way.
    pub(crate) fn prepare(
        &self,
        placement: &Placement,
        rows: &RecordBatch,
        arrow: &SchemaRef,
    ) -> Result<(RecordBatch, u64)> {
        let (schema, mut columns, mut altered) = (&placement.table.schema, Vec::new(), 0);
        for field in arrow.fields() {
            let Some(index) = schema.position(field.name()) else {
                columns.push(new_null_array(field.data_type(), rows.num_rows()));
                continue;
            };
            let converted =
                self.convert(rows.column(index), &schema.columns[index], index, field.data_type())?;
            if !field.is_nullable() && converted.null_count() > 0 {
                let row = (0..converted.len()).find(|&row| converted.is_null(row)).unwrap_or(0);
                return Err(Unstorable::new(
                    index,
                    row,
                    "a required column cannot store",
                    "set `zero-dates: text` on the sink",
                )
                .into());
            }
            altered += (converted.null_count() - rows.column(index).null_count()) as u64;
            columns.push(converted);
        }
        Ok((record_batch(arrow, columns, rows.num_rows())?, altered))
    }
}
