//! Which Parquet type stores each column, and the conversion to it. Knows no sink's files.

mod spool;

use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Int32Type, Int64Type, Time64MicrosecondType, TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, BooleanArray, PrimitiveArray};
use arrow_schema::{DataType, Field, SchemaRef, TimeUnit};
use millrace_model::temporal::{self, DAY, ZERO_TIMESTAMP};
use millrace_model::{
    Cells, Column, Diagnostic, Key, LogicalType, Options, OutlineColumn, Schema, Sieve, Unstorable,
    Value, ZeroDates,
};

pub use self::spool::{Spool, Spooled, rows_by_key};

/// DuckDB reads wider decimals as doubles, and Spark not at all, so they are written as text.
const MAX_DECIMAL_PRECISION: u8 = 38;

#[derive(Clone, Copy)]
pub struct Mapping {
    zero_dates: ZeroDates,
    times: Times,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Times {
    OfDay,
    Micros,
    Text,
}

impl Mapping {
    /// Each sink gives it a default of its own.
    pub const TIMES: Key<Times> = Key::choice(
        "times",
        &[("time", Times::OfDay), ("micros", Times::Micros), ("text", Times::Text)],
    );

    pub fn read(options: &Options, times: &Key<Times>) -> Result<Self, Diagnostic> {
        Ok(Mapping { zero_dates: ZeroDates::KEY.read(options)?, times: times.read(options)? })
    }

    /// Changes a value's text as writing it would.
    pub fn as_stored(self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        self.zero_dates.as_stored(data_type, text);
    }

    pub fn schema(self, schema: &Schema) -> SchemaRef {
        Arc::new(arrow_schema::Schema::new(
            schema.columns.iter().map(|column| self.field(column)).collect::<Vec<_>>(),
        ))
    }

    pub fn field(self, column: &Column) -> Field {
        use LogicalType::*;
        let is_date = column.data_type.has_date();
        let data_type = match column.data_type {
            _ if is_date && self.zero_dates == ZeroDates::Text => DataType::Utf8,
            Date => DataType::Date32,
            DateTime { .. } => DataType::Timestamp(TimeUnit::Microsecond, None),
            Timestamp { .. } => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Time { .. } if self.times == Times::OfDay => DataType::Time64(TimeUnit::Microsecond),
            Time { .. } if self.times == Times::Text => DataType::Utf8,
            Decimal { precision, .. } if precision > MAX_DECIMAL_PRECISION => DataType::Utf8,
            ref other => other.arrow(),
        };
        Field::new(
            &column.name,
            data_type,
            column.nullable || is_date && self.zero_dates == ZeroDates::Null,
        )
    }

    /// Column `index` of a batch as the type `to`. Dates that became NULL are the new NULLs in it.
    pub fn convert(
        self,
        array: &ArrayRef,
        from: &LogicalType,
        to: &DataType,
        index: usize,
    ) -> Result<ArrayRef, Unstorable> {
        let converted: ArrayRef = match (from, to) {
            _ if array.data_type() == to => return Ok(array.clone()),
            (_, DataType::Utf8) => return Ok(to_text(array, from)),
            (LogicalType::Date, _) => {
                checked::<Int32Type, Date32Type>(array, to, temporal::epoch_days)
            }
            (LogicalType::DateTime { .. }, _) => {
                checked::<Int64Type, TimestampMicrosecondType>(array, to, temporal::epoch_micros)
            }
            (LogicalType::Timestamp { .. }, _) => {
                checked::<Int64Type, TimestampMicrosecondType>(array, to, |t| {
                    (t != ZERO_TIMESTAMP).then_some(t)
                })
            }
            _ => checked::<Int64Type, Time64MicrosecondType>(array, to, |t| {
                (0..DAY).contains(&t).then_some(t)
            }),
        };
        let is_time = matches!(from, LogicalType::Time { .. });
        if converted.null_count() == array.null_count()
            || !is_time && self.zero_dates == ZeroDates::Null
        {
            return Ok(converted);
        }
        let row =
            (0..array.len()).find(|&row| converted.is_null(row) != array.is_null(row)).unwrap_or(0);
        let help = if is_time {
            "set `times: text` or `times: micros` on the sink to keep times beyond one day"
        } else {
            "set `zero-dates: null` on the sink to write NULL instead, or `zero-dates: text` to write dates as text"
        };
        Err(Unstorable::new(index, row, "Parquet cannot store", help))
    }
}

pub fn outline(schema: &SchemaRef) -> Vec<OutlineColumn> {
    let columns = schema.fields().iter().map(|field| {
        let name = match field.data_type() {
            DataType::Utf8 => "STRING".into(),
            DataType::Date32 => "DATE".into(),
            DataType::Time64(_) => "TIME".into(),
            DataType::Timestamp(_, None) => "TIMESTAMP".into(),
            DataType::Timestamp(..) => "TIMESTAMP (UTC)".into(),
            DataType::Decimal128(precision, scale) => format!("DECIMAL({precision},{scale})"),
            other => other.to_string().to_uppercase(),
        };
        OutlineColumn { name: field.name().clone(), r#type: name, nullable: field.is_nullable() }
    });
    columns.collect()
}

/// A file's column as an array of some logical type: the reverse of [`Mapping::convert`].
/// `wanted` is the column's type today. `None` for a type that Millrace does not write.
pub fn restore(array: &ArrayRef, wanted: &LogicalType) -> Option<(ArrayRef, LogicalType)> {
    use DataType::*;
    let (long, precision) = (&Int64, 6);
    Some(match array.data_type() {
        Date32 => {
            let date =
                |days| Some((temporal::timestamp_to_datetime(i64::from(days) * DAY) / DAY) as i32);
            (checked::<Date32Type, Int32Type>(array, &Int32, date), LogicalType::Date)
        }
        Timestamp(TimeUnit::Microsecond, _) => (
            checked::<TimestampMicrosecondType, Int64Type>(array, long, Some),
            LogicalType::Timestamp { precision },
        ),
        Time64(TimeUnit::Microsecond) => (
            checked::<Time64MicrosecondType, Int64Type>(array, long, Some),
            LogicalType::Time { precision },
        ),
        Int64 if matches!(wanted, LogicalType::Time { .. }) => {
            (array.clone(), LogicalType::Time { precision })
        }
        // For these, the Arrow type says all.
        arrow
            if arrow.is_integer()
                || matches!(
                    arrow,
                    Boolean | Float32 | Float64 | Decimal128(..) | Utf8 | Binary
                ) =>
        {
            (array.clone(), LogicalType::Double)
        }
        _ => return None,
    })
}

/// Which values of a file's column pass the sieve.
pub fn sieved(array: &ArrayRef, sieve: &Sieve) -> BooleanArray {
    let restored = restore(array, &LogicalType::Double);
    let cells = restored.as_ref().map(|(array, data_type)| Cells::new(array, data_type));
    let passes = |row| cells.as_ref().is_none_or(|cells| sieve.passes(cells.get(row)));
    BooleanArray::from(Vec::from_iter((0..array.len()).map(passes)))
}

/// NULL where `convert` gives nothing.
fn checked<I: ArrowPrimitiveType, O: ArrowPrimitiveType>(
    array: &ArrayRef,
    to: &DataType,
    convert: impl Fn(I::Native) -> Option<O::Native>,
) -> ArrayRef {
    let converted: PrimitiveArray<O> = array.as_primitive::<I>().unary_opt(convert);
    Arc::new(converted.with_data_type(to.clone()))
}

fn to_text(array: &ArrayRef, from: &LogicalType) -> ArrayRef {
    let (cells, mut builder) = (Cells::new(array, from), StringBuilder::new());
    for value in (0..array.len()).map(|row| cells.get(row)) {
        builder.append_option((value != Value::Null).then(|| value.to_text()));
    }
    Arc::new(builder.finish())
}
