//! Builds Arrow arrays from the values of the binary protocol, or of the log.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::types::*;
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, Float32Array, Float64Array, PrimitiveArray,
    StringArray,
};
use arrow_array::{RecordBatch, new_null_array};
use arrow_buffer::{ArrowNativeType, NullBuffer, NullBufferBuilder, OffsetBuffer, i256};
use arrow_schema::DataType;
use millrace_model::{
    Column, Diagnostic, LogicalType, Table, arrow_schema, decimal_array, describe_key,
    parse_decimal, record_batch, temporal,
};

use crate::QUOTE;
use crate::wire::Cell;

/// The expressions that select `columns` as [`ColumnBuilder`] takes them.
pub(crate) fn select_list(columns: &[Column], unused: &[usize]) -> String {
    let expressions = columns.iter().enumerate().map(|(index, column)| {
        if unused.contains(&index) {
            return "NULL".into();
        }
        let name = QUOTE.name(&column.name);
        let (LogicalType::Enum { members, encoding } | LogicalType::Set { members, encoding }) =
            &column.data_type
        else {
            return name;
        };
        let label = if encoding.is_utf8() {
            name.clone()
        } else {
            format!("CONVERT({name} USING utf8mb4)")
        };
        // With '' among the members, two values can print alike. The one that cannot be told from
        // its label is read as a byte that is not UTF-8, which stops the job.
        let ambiguous = match (members.iter().position(String::is_empty), &column.data_type) {
            (None, _) => return label,
            (Some(bit), LogicalType::Set { .. }) => format!("{name} & {}", 1_u64 << bit),
            (Some(_), _) => format!("{name} + 0 = 0"),
        };
        format!("IF({ambiguous}, x'FF', CAST({label} AS BINARY))")
    });
    expressions.collect::<Vec<_>>().join(", ")
}

pub(crate) struct ColumnBuilder {
    arrow: DataType,
    nulls: NullBufferBuilder,
    values: Values,
}

enum Values {
    /// Every integer and temporal type, narrowed when the batch ends. Unsigned ones keep their bits.
    Words(Word, Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(u8, Vec<i256>),
    Bytes {
        offsets: Vec<i32>,
        bytes: Vec<u8>,
    },
}

#[derive(Clone, Copy)]
enum Word {
    Integer { low: i64, high: u64 },
    Bits,
    Date,
    DateTime,
    Timestamp,
    Time,
}

/// Text that is not UTF-8, in a column that should be.
#[derive(Debug)]
pub(crate) struct InvalidText {
    pub(crate) row: usize,
}

impl std::fmt::Display for InvalidText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("text that is not UTF-8")
    }
}

impl std::error::Error for InvalidText {}

/// How large a batch was. The next will be much the same, so its builders need not grow.
#[derive(Default)]
pub(crate) struct Extent {
    rows: usize,
    /// For each column.
    bytes: Vec<usize>,
}

impl Extent {
    pub(crate) fn of(builders: &[ColumnBuilder], rows: usize) -> Self {
        // One large value says nothing of the next.
        const MOST_BYTES: usize = 4 << 20;
        Extent {
            rows,
            bytes: builders.iter().map(|builder| builder.value_bytes().min(MOST_BYTES)).collect(),
        }
    }

    pub(crate) fn builders(&self, columns: &[Column]) -> Vec<ColumnBuilder> {
        let sizes = self.bytes.iter().map(|bytes| bytes + bytes / 8).chain(std::iter::repeat(0));
        let columns = columns.iter().zip(sizes);
        columns
            .map(|(column, bytes)| ColumnBuilder::new(&column.data_type, self.rows, bytes))
            .collect()
    }
}

impl ColumnBuilder {
    /// Has room for `rows` values, and for `bytes` if they are text or binary.
    pub(crate) fn new(data_type: &LogicalType, rows: usize, bytes: usize) -> Self {
        let words = |word| Values::Words(word, Vec::with_capacity(rows));
        let values = match *data_type {
            LogicalType::Boolean | LogicalType::Int { .. } | LogicalType::Year => {
                let (low, high) = data_type.integer_range().unwrap_or((0, u16::MAX.into()));
                words(Word::Integer { low: low as i64, high: high as u64 })
            }
            LogicalType::Bit { .. } => words(Word::Bits),
            LogicalType::Date => words(Word::Date),
            LogicalType::DateTime { .. } => words(Word::DateTime),
            LogicalType::Timestamp { .. } => words(Word::Timestamp),
            LogicalType::Time { .. } => words(Word::Time),
            LogicalType::Float => Values::Float(Vec::with_capacity(rows)),
            LogicalType::Double => Values::Double(Vec::with_capacity(rows)),
            LogicalType::Decimal { scale, .. } => Values::Decimal(scale, Vec::with_capacity(rows)),
            _ => {
                let mut offsets = Vec::with_capacity(rows + 1);
                offsets.push(0);
                Values::Bytes { offsets, bytes: Vec::with_capacity(bytes) }
            }
        };
        ColumnBuilder { arrow: data_type.arrow(), nulls: NullBufferBuilder::new(rows), values }
    }

    /// `None` if the value is not of the column's type.
    #[inline(always)]
    pub(crate) fn push(&mut self, cell: Cell) -> Option<()> {
        match (&mut self.values, cell) {
            (_, Cell::Null) => {
                self.push_null();
                return Some(());
            }
            (Values::Bytes { .. }, Cell::Bytes(value)) => return self.push_bytes(value),
            (Values::Words(word, words), cell) => words.push(word.read(cell)?),
            (Values::Float(floats), Cell::Float(value)) => floats.push(value),
            (Values::Double(doubles), Cell::Double(value)) => doubles.push(value),
            (Values::Decimal(scale, decimals), Cell::Bytes(text)) => {
                decimals.push(parse_decimal(text, *scale)?)
            }
            _ => return None,
        }
        self.nulls.append_non_null();
        Some(())
    }

    #[inline(always)]
    pub(crate) fn push_null(&mut self) {
        match &mut self.values {
            Values::Bytes { offsets, bytes } => offsets.push(bytes.len() as i32),
            Values::Words(_, words) => words.push(0),
            Values::Float(floats) => floats.push(0.0),
            Values::Double(doubles) => doubles.push(0.0),
            Values::Decimal(_, decimals) => decimals.push(i256::ZERO),
        }
        self.nulls.append_null();
    }

    /// This and the next two take a value that is decoded already.
    #[inline(always)]
    pub(crate) fn push_word(&mut self, word: i64) -> Option<()> {
        let Values::Words(_, words) = &mut self.values else { return None };
        words.push(word);
        self.nulls.append_non_null();
        Some(())
    }

    pub(crate) fn push_decimal(&mut self, unscaled: i256) -> Option<()> {
        let Values::Decimal(_, decimals) = &mut self.values else { return None };
        decimals.push(unscaled);
        self.nulls.append_non_null();
        Some(())
    }

    #[inline(always)]
    pub(crate) fn push_bytes(&mut self, value: &[u8]) -> Option<()> {
        let Values::Bytes { offsets, bytes } = &mut self.values else { return None };
        bytes.extend_from_slice(value);
        offsets.push(bytes.len().try_into().ok()?);
        self.nulls.append_non_null();
        Some(())
    }

    fn value_bytes(&self) -> usize {
        if let Values::Bytes { bytes, .. } = &self.values { bytes.len() } else { 0 }
    }

    /// Fails with [`InvalidText`].
    pub(crate) fn finish(mut self) -> Result<ArrayRef, InvalidText> {
        let nulls = self.nulls.finish();
        Ok(match self.values {
            Values::Words(_, words) => match self.arrow {
                DataType::Int8 => narrow::<Int8Type>(&words, nulls, |word| word as i8),
                DataType::Int16 => narrow::<Int16Type>(&words, nulls, |word| word as i16),
                DataType::Int32 => narrow::<Int32Type>(&words, nulls, |word| word as i32),
                DataType::UInt8 => narrow::<UInt8Type>(&words, nulls, |word| word as u8),
                DataType::UInt16 => narrow::<UInt16Type>(&words, nulls, |word| word as u16),
                DataType::UInt32 => narrow::<UInt32Type>(&words, nulls, |word| word as u32),
                DataType::UInt64 => narrow::<UInt64Type>(&words, nulls, |word| word as u64),
                _ => Arc::new(PrimitiveArray::<Int64Type>::new(words.into(), nulls)),
            },
            Values::Float(floats) => Arc::new(Float32Array::new(floats.into(), nulls)),
            Values::Double(doubles) => Arc::new(Float64Array::new(doubles.into(), nulls)),
            Values::Decimal(_, decimals) => decimal_array(decimals, nulls, self.arrow),
            Values::Bytes { offsets, bytes } => {
                let binary =
                    BinaryArray::new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls);
                if self.arrow == DataType::Binary {
                    return Ok(Arc::new(binary));
                }
                Arc::new(StringArray::try_from_binary(binary.clone()).map_err(|_| {
                    let invalid =
                        |bytes: Option<&[u8]>| str::from_utf8(bytes.unwrap_or_default()).is_err();
                    InvalidText { row: binary.iter().position(invalid).unwrap_or(0) }
                })?)
            }
        })
    }
}

impl Word {
    #[inline(always)]
    fn read(self, cell: Cell) -> Option<i64> {
        Some(match (self, cell) {
            (Word::Integer { low, high }, Cell::Int(value))
                if value >= low && (value < 0 || value as u64 <= high) =>
            {
                value
            }
            (Word::Integer { high, .. }, Cell::UInt(value)) if value <= high => value as i64,
            (Word::Bits, Cell::Bytes(bytes)) if bytes.len() <= 8 => {
                bytes.iter().fold(0, |bits, &byte| bits << 8 | i64::from(byte))
            }
            (Word::Date, Cell::Date((year, month, day), (0, 0, 0, 0))) => {
                temporal::date(year, month, day).into()
            }
            (Word::Timestamp, Cell::Date((0, 0, 0), (0, 0, 0, 0))) => temporal::ZERO_TIMESTAMP,
            (
                Word::DateTime | Word::Timestamp,
                Cell::Date((year @ ..=9999, month, day), (hour, minute, second, micros)),
            ) => {
                let (date, clock) = (
                    temporal::date(year, month, day),
                    temporal::clock(hour.into(), minute, second, micros),
                );
                match self {
                    Word::Timestamp => {
                        i64::from(temporal::epoch_days(date)?) * temporal::DAY + clock
                    }
                    _ => temporal::datetime(date, clock),
                }
            }
            (
                Word::Time,
                Cell::Time((negative, days @ ..=35), (hours, minutes, seconds, micros)),
            ) => {
                let time = temporal::clock(days * 24 + u32::from(hours), minutes, seconds, micros);
                if negative { -time } else { time }
            }
            _ => return None,
        })
    }
}

fn narrow<T: ArrowPrimitiveType>(
    words: &[i64],
    nulls: Option<NullBuffer>,
    cast: impl Fn(i64) -> T::Native,
) -> ArrayRef
where
    T::Native: ArrowNativeType,
{
    Arc::new(PrimitiveArray::<T>::new(words.iter().copied().map(cast).collect(), nulls))
}

/// Fails, naming the row, on text that is not UTF-8.
pub(crate) fn finish_batch(
    table: &Table,
    builders: Vec<ColumnBuilder>,
    rows: usize,
) -> Result<RecordBatch> {
    let mut invalid = None;
    let arrays =
        builders.into_iter().zip(&table.schema.columns).map(|(builder, column)| -> ArrayRef {
            builder.finish().unwrap_or_else(|InvalidText { row }| {
                invalid = Some((column, row));
                new_null_array(&column.data_type.arrow(), rows)
            })
        });
    let batch = record_batch(&arrow_schema(&table.schema), arrays.collect(), rows)?;
    let Some((column, row)) = invalid else { return Ok(batch) };
    let problem = match column.data_type {
        LogicalType::Enum { .. } | LogicalType::Set { .. } => {
            "a value that its label does not tell from another"
        }
        _ => "bytes that are not UTF-8",
    };
    let key = describe_key(&table.schema, &batch, row);
    let message = format!("{}.{} holds {problem} ({key})", table.id, column.name);
    Err(Diagnostic::new(message).help("mend that value in the source").into())
}
