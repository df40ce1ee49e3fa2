//! A Parquet file with flat columns.

use std::fs::File;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType, TimeUnit};
use millrace_model::temporal::{DAY, SECOND, TIMESTAMPS, timestamp_to_datetime};
use millrace_model::{Cells, Diagnostic, LogicalType, Size, Value};
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};

use super::{SheetColumn, Texts};

pub(super) fn read(file: File) -> Result<Vec<SheetColumn>> {
    // The writer's Arrow schema could ask for dictionaries and other forms of the same values.
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(
        file,
        ArrowReaderOptions::new().with_skip_arrow_metadata(true),
    )?;
    let mut types = Vec::new();
    for field in reader.schema().fields() {
        let refusal = || {
            Diagnostic::new(format!(
                "`{}` is {}, which MySQL has no type for",
                field.name(),
                field.data_type()
            ))
            .help("leave that column out")
        };
        types.push((
            field.name().clone(),
            logical(field.data_type()).ok_or_else(refusal)?,
            Texts::new(),
        ));
    }
    for batch in reader.build()? {
        for ((name, data_type, cells), array) in types.iter_mut().zip(batch?.columns()) {
            cells.extend(
                texts(array, data_type)
                    .with_context(|| format!("`{name}` has a time that MySQL cannot hold"))?,
            );
        }
    }
    Ok(types
        .into_iter()
        .map(|(name, data_type, cells)| SheetColumn {
            name,
            data_type: Some(data_type),
            is_quoted: false,
            cells,
        })
        .collect())
}

fn logical(arrow: &DataType) -> Option<LogicalType> {
    Some(match *arrow {
        DataType::Boolean => LogicalType::Boolean,
        _ if arrow.is_integer() => LogicalType::Int {
            bits: arrow.primitive_width()? as u8 * 8,
            signed: arrow.is_signed_integer(),
        },
        DataType::Float32 => LogicalType::Float,
        DataType::Float64 => LogicalType::Double,
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision @ ..=65, scale) => {
            LogicalType::Decimal { precision, scale: scale.try_into().ok()? }
        }
        DataType::Date32 => LogicalType::Date,
        DataType::Timestamp(_, None) => LogicalType::DateTime { precision: 6 },
        DataType::Timestamp(..) => LogicalType::Timestamp { precision: 6 },
        DataType::Time32(_) | DataType::Time64(_) => LogicalType::Time { precision: 6 },
        DataType::Utf8 => LogicalType::long_text(),
        DataType::Binary => LogicalType::Binary { size: Size::Large(u32::MAX) },
        _ => return None,
    })
}

fn texts(array: &ArrayRef, data_type: &LogicalType) -> Option<Texts> {
    let nanoseconds: i128 = match array.data_type() {
        DataType::Date32 => DAY * 1000,
        DataType::Timestamp(unit, _) | DataType::Time32(unit) | DataType::Time64(unit) => {
            match unit {
                TimeUnit::Second => SECOND * 1000,
                TimeUnit::Millisecond => SECOND,
                TimeUnit::Microsecond => 1000,
                TimeUnit::Nanosecond => 1,
            }
        }
        DataType::Binary => {
            let hexadecimal = |bytes: Vec<u8>| {
                format!("0x{}", String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))))
                    .into()
            };
            return Some(
                Cells::new(array, data_type)
                    .texts(array.len())
                    .into_iter()
                    .map(|cell| cell.map(hexadecimal))
                    .collect(),
            );
        }
        _ => return Some(Cells::new(array, data_type).texts(array.len())),
    }
    .into();
    let counts =
        LogicalType::Int { bits: array.data_type().primitive_width()? as u8 * 8, signed: true };
    let array = make_array(array.to_data().into_builder().data_type(counts.arrow()).build().ok()?);
    let cells = Cells::new(&array, &counts);
    let texts = (0..array.len()).map(|row| {
        let Some(count) = cells.get(row).integer() else { return Some(None) };
        let micros = i64::try_from(count * nanoseconds / 1000)
            .ok()
            .filter(|micros| count * nanoseconds % 1000 == 0 && TIMESTAMPS.contains(micros))?;
        let value = match data_type {
            LogicalType::Date => Value::Date((timestamp_to_datetime(micros) / DAY) as i32),
            LogicalType::Time { .. } => Value::Time { micros, precision: 6 },
            _ => Value::DateTime { packed: timestamp_to_datetime(micros), precision: 6 },
        };
        Some(value.cell())
    });
    texts.collect()
}
