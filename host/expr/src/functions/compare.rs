//! Comparisons and tests. As in Flink CDC, a comparison with NULL is false, and its negation true.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, UInt32Array};
use arrow_buffer::{BooleanBuffer, i256};
use arrow_schema::DataType;
use arrow_select::concat::concat;
use arrow_select::take::take;

use super::{CallSite, Family, Want};
use crate::kernel::{Argument, Call, Kernel, TOO_LONG, is_set, kernel, spread, validity};
use crate::mistake::Result;
use crate::node::{Kind, Node};
use crate::{Clock, Fraction, Moment, Type, decimal};

pub(super) const ALL: Family = &[
    ("=", |call_site| compare(call_site, Ordering::is_eq)),
    ("<", |call_site| compare(call_site, Ordering::is_lt)),
    ("<=", |call_site| compare(call_site, Ordering::is_le)),
    (">", |call_site| compare(call_site, Ordering::is_gt)),
    (">=", |call_site| compare(call_site, Ordering::is_ge)),
    ("BETWEEN", between),
    ("IN", |call_site| any_equal(call_site, true)),
    ("IS NOT DISTINCT FROM", |call_site| any_equal(call_site, true)),
    ("IS NULL", is_null),
    ("IS TRUE", |call_site| is(call_site, true)),
    ("IS FALSE", |call_site| is(call_site, false)),
    ("NOT", not),
    ("NULLIF", null_if),
];

/// Compares the values at two indices; `None` if one is NULL.
pub(super) type Comparator<'a> = Box<dyn Fn(usize, usize) -> Option<Ordering> + 'a>;

/// Both arrays are of one type.
pub(super) fn comparator<'a>(left: &'a ArrayRef, right: &'a ArrayRef) -> Comparator<'a> {
    fn by<'a, T: Argument<'a> + 'a>(
        left: &'a ArrayRef,
        right: &'a ArrayRef,
        order: impl Fn(&T, &T) -> Ordering + 'a,
    ) -> Comparator<'a> {
        let (a, b, a_nulls, b_nulls) =
            (T::reader(left), T::reader(right), left.nulls().cloned(), right.nulls().cloned());
        Box::new(move |i, j| {
            (is_set(&a_nulls, i) && is_set(&b_nulls, j)).then(|| order(&a(i), &b(j)))
        })
    }
    let inner = |order: Option<Ordering>, a: &ArrayRef, i, b: &ArrayRef, j| {
        order.unwrap_or_else(|| a.is_valid(i).cmp(&b.is_valid(j)))
    };
    let present = move |i, j| left.is_valid(i) && right.is_valid(j);
    match left.data_type() {
        DataType::Boolean => by(left, right, bool::cmp),
        DataType::Int64 => by(left, right, i64::cmp),
        DataType::Float64 => by(left, right, |a: &f64, b| {
            a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        }),
        DataType::Decimal256(..) => by(left, right, i256::cmp),
        DataType::Decimal128(..) => by(left, right, Moment::cmp),
        DataType::Utf8 => by::<&str>(left, right, Ord::cmp),
        DataType::Binary => by::<&[u8]>(left, right, Ord::cmp),
        DataType::List(_) => {
            let (a, b) = (left.as_list::<i32>(), right.as_list::<i32>());
            let items = comparator(a.values(), b.values());
            Box::new(move |i, j| {
                let (members, others) =
                    (super::nested::members(a, i), super::nested::members(b, j));
                let lengths = members.len().cmp(&others.len());
                let mut orders = members
                    .zip(others)
                    .map(|(i, j)| inner(items(i, j), a.values(), i, b.values(), j));
                present(i, j).then(|| orders.find(|order| order.is_ne()).unwrap_or(lengths))
            })
        }
        DataType::Struct(_) => {
            let pairs = left.as_struct().columns().iter().zip(right.as_struct().columns());
            let fields: Vec<_> = pairs.map(|(a, b)| (comparator(a, b), a, b)).collect();
            Box::new(move |i, j| {
                present(i, j).then(|| {
                    fields.iter().fold(Ordering::Equal, |order, (compare, a, b)| {
                        order.then_with(|| inner(compare(i, j), a, i, b, j))
                    })
                })
            })
        }
        _ => Box::new(|_, _| None),
    }
}

/// Compares two arguments, row by row.
fn by_row<'a>(
    call: &Call<'a>,
    left: usize,
    right: usize,
) -> impl Fn(usize) -> Option<Ordering> + use<'a> {
    let (left, right) = (&call.arguments[left], &call.arguments[right]);
    let (compare, a, b) = (comparator(left, right), spread(left), spread(right));
    move |row| compare(a(row), b(row))
}

pub(super) fn booleans(rows: usize, truth: impl FnMut(usize) -> bool) -> ArrayRef {
    Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(rows, truth), None))
}

/// The type in which two values are compared, which holds both exactly.
pub(super) fn comparable(a: &Type, b: &Type) -> Option<Type> {
    let timestamp = |clock| Type::Timestamp(clock, Fraction::of(6));
    Some(match (a, b) {
        (Type::Null, other) | (other, Type::Null) => other.clone(),
        (Type::Boolean, Type::Int(8)) | (Type::Int(8), Type::Boolean) => Type::Boolean,
        _ if a.is_number() && b.is_number() && (a.is_float() || b.is_float()) => Type::Double,
        (Type::Timestamp(Clock::Zoned, _), Type::Timestamp(..)) => timestamp(Clock::Instant),
        (Type::Text, other) | (other, Type::Text) => match other {
            Type::Float | Type::Double => Type::Double,
            Type::Int(_) | Type::Decimal { .. } => {
                Type::Decimal { precision: decimal::MAX_DIGITS, scale: 30 }
            }
            Type::Date => timestamp(Clock::Plain),
            Type::Text | Type::Time(_) | Type::Timestamp(..) => other.clone(),
            _ => return None,
        },
        _ => a.unify(b, decimal::MAX_DIGITS)?,
    })
}

fn compare(mut call_site: CallSite, holds: fn(Ordering) -> bool) -> Result<Node> {
    call_site.unify_by(0..2, comparable)?;
    let kernel: Kernel = Box::new(move |call| {
        let order = by_row(call, 0, 1);
        Ok(booleans(call.rows, |row| order(row).is_some_and(holds)))
    });
    call_site.gives(Type::Boolean, kernel)
}

fn between(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Want::Any; 3], &[])?;
    call_site.unify_by(0..3, comparable)?;
    let kernel: Kernel = Box::new(|call| {
        let (low, high) = (by_row(call, 0, 1), by_row(call, 0, 2));
        Ok(booleans(call.rows, |row| {
            low(row).is_some_and(Ordering::is_ge) && high(row).is_some_and(Ordering::is_le)
        }))
    });
    call_site.gives(Type::Boolean, kernel)
}

/// Whether the first argument equals any other.
pub(crate) fn any_equal(mut call_site: CallSite, nulls_are_equal: bool) -> Result<Node> {
    call_site.takes_many(2, Want::Any)?;
    call_site.unify_by(0..call_site.arguments.len(), comparable)?;
    // The constants are sorted once, for a list may be long.
    let constants: Vec<_> = call_site
        .arguments
        .extract_if(1.., |argument| argument.as_constant().is_some() && argument.is_required)
        .collect();
    let constants: Vec<_> =
        constants.iter().filter_map(Node::as_constant).map(AsRef::as_ref).collect();
    let list = concat(&constants)
        .unwrap_or_else(|_| arrow_array::new_empty_array(&call_site.type_of(0).arrow()));
    let mut sorted: Vec<_> = (0..list.len()).collect();
    {
        let order = comparator(&list, &list);
        sorted.sort_by(|&a, &b| order(a, b).unwrap_or(Ordering::Equal));
    }
    let kernel: Kernel = Box::new(move |call| {
        let (value, valid) = (&call.arguments[0], validity(&call.arguments[0], call.rows));
        let (listed, index) = (comparator(&list, value), spread(value));
        let others: Vec<_> = (1..call.arguments.len())
            .map(|candidate| {
                (by_row(call, 0, candidate), validity(&call.arguments[candidate], call.rows))
            })
            .collect();
        Ok(booleans(call.rows, |row| match is_set(&valid, row) {
            true => {
                sorted
                    .binary_search_by(|&candidate| {
                        listed(candidate, index(row)).unwrap_or(Ordering::Less)
                    })
                    .is_ok()
                    || others.iter().any(|(order, _)| order(row) == Some(Ordering::Equal))
            }
            false => nulls_are_equal && others.iter().any(|(_, valid)| !is_set(valid, row)),
        }))
    });
    call_site.gives(Type::Boolean, kernel)
}

fn is_null(call_site: CallSite) -> Result<Node> {
    let kernel: Kernel = Box::new(|call| {
        let valid = validity(&call.arguments[0], call.rows);
        Ok(booleans(call.rows, |row| !is_set(&valid, row)))
    });
    call_site.gives(Type::Boolean, kernel)
}

fn is(mut call_site: CallSite, truth: bool) -> Result<Node> {
    call_site.takes(&[Want::Boolean], &[])?;
    let kernel: Kernel = Box::new(move |call| {
        let value = call.read_nullable(0);
        Ok(booleans(call.rows, |row| value(row) == Some(truth)))
    });
    call_site.gives(Type::Boolean, kernel)
}

fn not(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Want::Boolean], &[])?;
    call_site.gives(Type::Boolean, kernel!(|truth: bool| Ok(!truth)))
}

fn null_if(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Want::Any; 2], &[])?;
    let (other, value) = (call_site.arguments.remove(1), call_site.arguments.remove(0));
    let (data_type, at) = (value.data_type.clone(), value.at);
    let operand = || Node::new(Kind::Operand, data_type.clone(), at, Vec::new());
    let is_equal = compare(call_site.inner(call_site.at, vec![operand(), other]), Ordering::is_eq)?;
    let kernel: Kernel = Box::new(|call| {
        let (is_equal, index) = (call.read::<bool>(1), spread(&call.arguments[0]));
        let kept = UInt32Array::from_iter(
            (0..call.rows).map(|row| (!is_equal(row)).then(|| index(row) as u32)),
        );
        take(&call.arguments[0], &kept, None).map_err(|_| (0, TOO_LONG))
    });
    let body = call_site
        .inner(call_site.at, vec![operand(), is_equal])
        .gives(data_type.clone(), kernel)?;
    Ok(Node::new(Kind::Let, data_type, call_site.at, vec![value, body]))
}
