//! Runs a function of single values over whole columns.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use arrow_array::builder::{BinaryBuilder, BooleanBuilder, PrimitiveBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Decimal256Type, Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, StringArray};
use arrow_buffer::{BooleanBuffer, NullBuffer, NullBufferBuilder, OffsetBuffer, i256};

use crate::Moment;

/// Arrow's offsets end at twice this.
const MAX_BATCH_BYTES: usize = 1 << 30;
pub(crate) const TOO_LONG: &Refusal =
    &Refusal::new("the result is too long", "shorten it, or leave the row out with a filter");

pub(crate) type Kernel = Box<dyn Fn(&Call) -> Outcome + Send + Sync>;
/// Fails with a row.
pub(crate) type Outcome<T = ArrayRef> = Result<T, (usize, &'static Refusal)>;
pub(crate) type Exact<T> = Result<T, &'static Refusal>;

/// Why a value has no result.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) problem: &'static str,
    pub(crate) help: &'static str,
    is_null_in_flink: bool,
}

impl Refusal {
    pub(crate) const fn new(problem: &'static str, help: &'static str) -> Self {
        Refusal { problem, help, is_null_in_flink: false }
    }

    pub(crate) const fn null_in_flink(problem: &'static str, help: &'static str) -> Self {
        Refusal { problem, help, is_null_in_flink: true }
    }
}

/// The same for all calls on one batch.
#[derive(Default)]
pub(crate) struct Context {
    /// Microseconds since 1970.
    pub(crate) now: i64,
    pub(crate) is_lossy: bool,
    pub(crate) losses: Cell<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    /// Each has a value for each row, or one for all.
    pub(crate) arguments: &'a [ArrayRef],
    pub(crate) rows: usize,
    /// The rows whose results are of use; `None` for all.
    pub(crate) active: Option<&'a NullBuffer>,
    pub(crate) context: &'a Context,
}

/// A kernel from a function of values, none of them NULL. `call =>` before it names the [`Call`].
macro_rules! kernel {
    (|$($name:ident: $kind:ty),*| $body:expr) => { kernel!(call => |$($name: $kind),*| $body) };
    ($call:ident => |$($name:ident: $kind:ty),*| $body:expr) => {
        Box::new(move |$call: &$crate::kernel::Call| {
            let mut indices = 0..;
            $(let $name = $call.read::<$kind>(indices.next().unwrap_or(0));)*
            $call.each(|row| {
                $(let $name = $name(row);)*
                $body
            })
        }) as $crate::kernel::Kernel
    };
}

/// Like [`kernel`], for a function that appends its text to `out`.
macro_rules! text_kernel {
    ($out:ident => |$($name:ident: $kind:ty),*| $body:expr) => {
        Box::new(move |call: &$crate::kernel::Call| {
            let mut indices = 0..;
            $(let $name = call.read::<$kind>(indices.next().unwrap_or(0));)*
            call.write(call.complete(), |row, $out| {
                $(let $name = $name(row);)*
                $body
            })
        }) as $crate::kernel::Kernel
    };
}

pub(crate) use {kernel, text_kernel};

/// Turns a row into an index of an array that may have one value for all rows.
pub(crate) fn spread(array: &ArrayRef) -> impl Fn(usize) -> usize + Copy + use<> {
    let mask = if array.len() == 1 { 0 } else { usize::MAX };
    move |row| row & mask
}

/// Which of `rows` have a value; `None` for all.
pub(crate) fn validity(array: &ArrayRef, rows: usize) -> Option<NullBuffer> {
    let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0)?;
    Some(if array.len() == rows { nulls } else { NullBuffer::new_null(rows) })
}

pub(crate) fn bits(mask: Option<NullBuffer>, rows: usize) -> BooleanBuffer {
    mask.map_or_else(|| BooleanBuffer::new_set(rows), NullBuffer::into_inner)
}

impl<'a> Call<'a> {
    pub(crate) fn read<T: Argument<'a>>(&self, index: usize) -> impl Fn(usize) -> T + use<'a, T> {
        let array = &self.arguments[index];
        let (read, spread) = (T::reader(array), spread(array));
        move |row| read(spread(row))
    }

    pub(crate) fn read_nullable<T: Argument<'a>>(
        &self,
        index: usize,
    ) -> impl Fn(usize) -> Option<T> + use<'a, T> {
        let (read, valid) = (self.read(index), validity(&self.arguments[index], self.rows));
        move |row| is_set(&valid, row).then(|| read(row))
    }

    /// The active rows in which no argument is NULL.
    pub(crate) fn complete(&self) -> Option<NullBuffer> {
        self.arguments.iter().fold(self.active.cloned(), |mask, argument| {
            NullBuffer::union(mask.as_ref(), validity(argument, self.rows).as_ref())
        })
    }

    /// Counts a value that is changed as Flink CDC changes it, if the job allows that.
    pub(crate) fn may_lose(&self) -> bool {
        self.context.losses.update(|losses| losses + u64::from(self.context.is_lossy));
        self.context.is_lossy
    }

    /// `None` where the refusal stands for NULL.
    pub(crate) fn excuse<T>(&self, row: usize, result: Exact<T>) -> Outcome<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(refusal) if refusal.is_null_in_flink && self.may_lose() => Ok(None),
            Err(refusal) => Err((row, refusal)),
        }
    }

    /// NULL wherever an argument is.
    #[inline]
    pub(crate) fn each<T: Answer>(&self, mut answer: impl FnMut(usize) -> Exact<T>) -> Outcome {
        let (mask, mut builder) = (self.complete(), T::builder(self.rows));
        for row in 0..self.rows {
            let value = if is_set(&mask, row) { self.excuse(row, answer(row))? } else { None };
            T::push(&mut builder, value).map_err(|refusal| (row, refusal))?;
        }
        Ok(T::finish(builder))
    }

    /// NULL outside `mask`.
    #[inline]
    pub(crate) fn write(
        &self,
        mask: Option<NullBuffer>,
        mut write: impl FnMut(usize, &mut String) -> Exact<()>,
    ) -> Outcome {
        let (mut text, mut offsets, mut nulls) =
            (String::new(), Vec::with_capacity(self.rows + 1), NullBufferBuilder::new(self.rows));
        offsets.push(0);
        for row in 0..self.rows {
            let start = text.len();
            let has_value =
                is_set(&mask, row) && self.excuse(row, write(row, &mut text))?.is_some();
            if !has_value {
                text.truncate(start);
            } else if text.len() > MAX_BATCH_BYTES {
                return Err((row, TOO_LONG));
            }
            nulls.append(has_value);
            offsets.push(text.len() as i32);
        }
        Ok(Arc::new(StringArray::new(
            OffsetBuffer::new(offsets.into()),
            text.into_bytes().into(),
            nulls.finish(),
        )))
    }
}

#[inline]
pub(crate) fn is_set(mask: &Option<NullBuffer>, row: usize) -> bool {
    mask.as_ref().is_none_or(|mask| mask.is_valid(row))
}

/// A value that a kernel can take.
pub(crate) trait Argument<'a>: Sized {
    fn reader(array: &'a ArrayRef) -> impl Fn(usize) -> Self;
}

/// A value that a kernel can give.
pub(crate) trait Answer: Sized {
    type Builder;

    fn builder(rows: usize) -> Self::Builder;
    fn push(builder: &mut Self::Builder, value: Option<Self>) -> Exact<()>;
    fn finish(builder: Self::Builder) -> ArrayRef;
}

macro_rules! fixed_width {
    ($($value:ty: $arrow:ty),*) => {$(
        impl<'a> Argument<'a> for $value {
            fn reader(array: &'a ArrayRef) -> impl Fn(usize) -> Self {
                let values: &[_] = array.as_primitive::<$arrow>().values();
                move |index| values[index].into()
            }
        }

        impl Answer for $value {
            type Builder = PrimitiveBuilder<$arrow>;

            fn builder(rows: usize) -> Self::Builder {
                PrimitiveBuilder::with_capacity(rows)
            }

            #[inline]
            fn push(builder: &mut Self::Builder, value: Option<Self>) -> Exact<()> {
                builder.append_option(value.map(Into::into));
                Ok(())
            }

            fn finish(mut builder: Self::Builder) -> ArrayRef {
                Arc::new(builder.finish())
            }
        }
    )*};
}

fixed_width!(i64: Int64Type, f64: Float64Type, i256: Decimal256Type, Moment: Decimal128Type);

macro_rules! any_width {
    ($($value:ty: $builder:ty),*) => {$(
        impl Answer for $value {
            type Builder = $builder;

            fn builder(rows: usize) -> Self::Builder {
                <$builder>::with_capacity(rows, 0)
            }

            #[inline]
            fn push(builder: &mut Self::Builder, value: Option<Self>) -> Exact<()> {
                if builder.values_slice().len() + value.as_ref().map_or(0, |text| text.len()) > MAX_BATCH_BYTES {
                    return Err(TOO_LONG);
                }
                builder.append_option(value);
                Ok(())
            }

            fn finish(mut builder: Self::Builder) -> ArrayRef {
                Arc::new(builder.finish())
            }
        }
    )*};
}

any_width!(&str: StringBuilder, String: StringBuilder, Cow<'_, str>: StringBuilder, &[u8]: BinaryBuilder, Vec<u8>: BinaryBuilder);

impl<'a> Argument<'a> for bool {
    fn reader(array: &'a ArrayRef) -> impl Fn(usize) -> Self {
        let values = array.as_boolean();
        move |index| values.value(index)
    }
}

impl<'a> Argument<'a> for &'a str {
    fn reader(array: &'a ArrayRef) -> impl Fn(usize) -> Self {
        let values = array.as_string::<i32>();
        move |index| values.value(index)
    }
}

impl<'a> Argument<'a> for &'a [u8] {
    fn reader(array: &'a ArrayRef) -> impl Fn(usize) -> Self {
        let values = array.as_binary::<i32>();
        move |index| values.value(index)
    }
}

impl Answer for bool {
    type Builder = BooleanBuilder;

    fn builder(rows: usize) -> BooleanBuilder {
        BooleanBuilder::with_capacity(rows)
    }

    #[inline]
    fn push(builder: &mut BooleanBuilder, value: Option<Self>) -> Exact<()> {
        builder.append_option(value);
        Ok(())
    }

    fn finish(mut builder: BooleanBuilder) -> ArrayRef {
        Arc::new(builder.finish())
    }
}

impl<T: Answer> Answer for Option<T> {
    type Builder = T::Builder;

    fn builder(rows: usize) -> T::Builder {
        T::builder(rows)
    }

    #[inline]
    fn push(builder: &mut T::Builder, value: Option<Self>) -> Exact<()> {
        T::push(builder, value.flatten())
    }

    fn finish(builder: T::Builder) -> ArrayRef {
        T::finish(builder)
    }
}
