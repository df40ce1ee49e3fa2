//! Arrays, maps and rows.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, StructArray, UInt32Array};
use arrow_buffer::OffsetBuffer;
use arrow_select::interleave::interleave;
use arrow_select::take::take;

use super::Want::{Any, Integer};
use super::compare::{comparable, comparator};
use super::{CallSite, Family, variant};
use crate::Type;
use crate::kernel::{Call, Exact, Kernel, Outcome, Refusal, TOO_LONG, is_set, spread};
use crate::mistake::Result;
use crate::node::Node;
use crate::types::{fields, list_field};

pub(super) const ALL: Family = &[
    ("ARRAY", array),
    ("MAP", map),
    ("ROW", row),
    ("[]", subscripts),
    ("CARDINALITY", cardinality),
    ("ELEMENT", element),
    ("ARRAY_CONTAINS", |call_site| search(call_site, Type::Boolean)),
    ("ARRAY_POSITION", |call_site| search(call_site, Type::INT)),
];

/// The indices of one list's members.
pub(super) fn members(lists: &ListArray, index: usize) -> Range<usize> {
    lists.offsets()[index] as usize..lists.offsets()[index + 1] as usize
}

/// For each row, the members of the first argument.
fn lists<'a>(call: &Call<'a>) -> (&'a ArrayRef, impl Fn(usize) -> Range<usize> + use<'a>) {
    let (lists, index) = (call.arguments[0].as_list::<i32>(), spread(&call.arguments[0]));
    (lists.values(), move |row| members(lists, index(row)))
}

/// Each pair is a row and an index into `arguments`.
fn gather(arguments: &[ArrayRef], pairs: impl Iterator<Item = (usize, usize)>) -> Outcome {
    let indices: Vec<_> =
        pairs.map(|(row, argument)| (argument, spread(&arguments[argument])(row))).collect();
    interleave(&Vec::from_iter(arguments.iter().map(AsRef::as_ref)), &indices)
        .map_err(|_| (0, TOO_LONG))
}

fn list_of(values: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> ArrayRef {
    Arc::new(ListArray::new(
        list_field(values.data_type().clone()),
        OffsetBuffer::from_lengths(lengths),
        values,
        None,
    ))
}

fn struct_of(columns: Vec<ArrayRef>) -> ArrayRef {
    Arc::new(StructArray::new(
        fields(columns.iter().map(|column| column.data_type().clone())),
        columns,
        None,
    ))
}

fn array(mut call_site: CallSite) -> Result<Node> {
    call_site.takes_many(1, Any)?;
    let (count, item) = (call_site.arguments.len(), call_site.unify(0..call_site.arguments.len())?);
    let kernel: Kernel = Box::new(move |call| {
        let values = gather(
            call.arguments,
            (0..call.rows).flat_map(|row| (0..count).map(move |item| (row, item))),
        )?;
        Ok(list_of(values, vec![count; call.rows]))
    });
    call_site.gives(Type::Array(Box::new(item)), kernel)
}

fn map(mut call_site: CallSite) -> Result<Node> {
    call_site.takes_many(2, Any)?;
    let count = call_site.arguments.len();
    if count % 2 == 1 {
        return Err(call_site.at.mistake("a map's keys and values must come in pairs"));
    }
    let (key, value) =
        (call_site.unify((0..count).step_by(2))?, call_site.unify((1..count).step_by(2))?);
    let kernel: Kernel = Box::new(move |call| {
        let [keys, values] =
            [0, 1].map(|first| Vec::from_iter(call.arguments[first..].iter().step_by(2).cloned()));
        let all = gather(
            &keys,
            (0..call.rows).flat_map(|row| (0..count / 2).map(move |pair| (row, pair))),
        )?;
        let (order, pairs) = (comparator(&all, &all), count / 2);
        // Of equal keys, the last counts.
        let is_last = |row: usize, pair: usize| {
            (pair + 1..pairs).all(|later| {
                order(row * pairs + pair, row * pairs + later) != Some(Ordering::Equal)
            })
        };
        let kept: Vec<_> = (0..call.rows)
            .flat_map(|row| (0..pairs).map(move |pair| (row, pair)))
            .filter(|&(row, pair)| is_last(row, pair))
            .collect();
        let columns =
            vec![gather(&keys, kept.iter().copied())?, gather(&values, kept.iter().copied())?];
        Ok(list_of(struct_of(columns), kept.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len)))
    });
    call_site.gives(Type::Map(Box::new(key), Box::new(value)), kernel)
}

fn row(mut call_site: CallSite) -> Result<Node> {
    call_site.takes_many(1, Any)?;
    let fields = call_site
        .arguments
        .iter()
        .enumerate()
        .map(|(index, argument)| (format!("f{index}"), argument.data_type.clone()))
        .collect();
    let kernel: Kernel = Box::new(|call| {
        let columns = call
            .arguments
            .chunks(1)
            .map(|argument| gather(argument, (0..call.rows).map(|row| (row, 0))));
        Ok(struct_of(columns.collect::<Outcome<_>>()?))
    });
    call_site.gives(Type::Row(fields), kernel)
}

/// For each row in which no argument is NULL, the value at an index, if there is one.
fn pick(call: &Call, values: &ArrayRef, index: impl Fn(usize) -> Exact<Option<usize>>) -> Outcome {
    let mask = call.complete();
    let indices = (0..call.rows).map(|row| {
        if is_set(&mask, row) {
            index(row).map(|found| Some(found? as u32)).map_err(|refusal| (row, refusal))
        } else {
            Ok(None)
        }
    });
    take(values, &indices.collect::<Outcome<UInt32Array>>()?, None).map_err(|_| (0, TOO_LONG))
}

fn subscripts(mut call_site: CallSite) -> Result<Node> {
    const MAX_SUBSCRIPTS: usize = 16;
    let keys = call_site.arguments.split_off(1);
    if let Some(extra) = keys.get(MAX_SUBSCRIPTS) {
        return Err(extra.at.mistake(format!("a value takes at most {MAX_SUBSCRIPTS} subscripts")));
    }
    let root = call_site.arguments.remove(0);
    keys.into_iter()
        .try_fold(root, |value, key| subscript(call_site.inner(call_site.at, vec![value, key])))
}

fn subscript(mut call_site: CallSite) -> Result<Node> {
    match call_site.type_of(0).clone() {
        Type::Variant => variant::subscript(call_site),
        Type::Array(item) => {
            call_site.takes(&[Any, Integer], &[])?;
            let kernel: Kernel = Box::new(|call| {
                let ((values, members), number) = (lists(call), call.read::<i64>(1));
                pick(call, values, |row| {
                    Ok(usize::try_from(number(row).saturating_sub(1))
                        .ok()
                        .and_then(|place| members(row).nth(place)))
                })
            });
            call_site.gives(*item, kernel)
        }
        Type::Map(key, value) => {
            let common = sought_type(&call_site, &key)?;
            call_site.convert(0, &Type::Map(Box::new(common.clone()), value.clone()))?;
            call_site.convert(1, &common)?;
            let kernel: Kernel = Box::new(|call| {
                let ((pairs, members), sought) = (lists(call), &call.arguments[1]);
                let (order, index) =
                    (comparator(pairs.as_struct().column(0), sought), spread(sought));
                pick(call, pairs.as_struct().column(1), |row| {
                    Ok(members(row)
                        .find(|member| order(*member, index(row)) == Some(Ordering::Equal)))
                })
            });
            call_site.gives(*value, kernel)
        }
        Type::Row(fields) => {
            let key = call_site.arguments.remove(1);
            let numbered = key
                .as_integer()
                .and_then(|number| usize::try_from(number).ok()?.checked_sub(1))
                .filter(|place| *place < fields.len());
            let field = numbered
                .or_else(|| {
                    fields.iter().position(|(name, _)| Some(name.as_str()) == key.as_text())
                })
                .filter(|_| key.is_literal);
            let field = field.ok_or_else(|| {
                key.at.mistake(format!(
                    "expected the number of a field, from 1 to {}, written out",
                    fields.len()
                ))
            })?;
            let kernel: Kernel = Box::new(move |call| {
                let index = spread(&call.arguments[0]);
                pick(call, call.arguments[0].as_struct().column(field), |row| Ok(Some(index(row))))
            });
            call_site.gives(fields[field].1.clone(), kernel)
        }
        _ => Err(call_site
            .misfit(&call_site.arguments[0], "an array, a map, a row or a variant")
            .help("`PARSE_JSON` makes a variant of JSON")),
    }
}

/// The type in which the second argument is compared with members of the first.
fn sought_type(call_site: &CallSite, member: &Type) -> Result<Type> {
    comparable(member, call_site.type_of(1))
        .ok_or_else(|| call_site.misfit(&call_site.arguments[1], &member.to_string()))
}

fn item_type(call_site: &CallSite) -> Result<Type> {
    if let Type::Array(item) = call_site.type_of(0) {
        Ok((**item).clone())
    } else {
        Err(call_site.misfit(&call_site.arguments[0], "an array"))
    }
}

fn cardinality(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Any], &[])?;
    if !matches!(call_site.type_of(0), Type::Array(_) | Type::Map(..)) {
        return Err(call_site.misfit(&call_site.arguments[0], "an array or a map"));
    }
    let kernel: Kernel = Box::new(|call| {
        let (_, members) = lists(call);
        call.each(|row| Ok(members(row).len() as i64))
    });
    call_site.gives(Type::INT, kernel)
}

fn element(mut call_site: CallSite) -> Result<Node> {
    const SEVERAL: &Refusal =
        &Refusal::new("the array has more than one element", "take the first with `[1]`");
    call_site.takes(&[Any], &[])?;
    let kernel: Kernel = Box::new(|call| {
        let (values, members) = lists(call);
        pick(call, values, |row| {
            if members(row).len() > 1 { Err(SEVERAL) } else { Ok(members(row).next()) }
        })
    });
    let item = item_type(&call_site)?;
    call_site.gives(item, kernel)
}

/// A boolean result says whether the array has the value, which may be NULL; a number says where.
fn search(mut call_site: CallSite, data_type: Type) -> Result<Node> {
    call_site.takes(&[Any; 2], &[])?;
    let (common, is_test) =
        (sought_type(&call_site, &item_type(&call_site)?)?, data_type == Type::Boolean);
    call_site.convert(0, &Type::Array(Box::new(common.clone())))?;
    call_site.convert(1, &common)?;
    let kernel: Kernel = Box::new(move |call| {
        let ((values, members), sought) = (lists(call), &call.arguments[1]);
        let (order, index) = (comparator(values, sought), spread(sought));
        let is_equal = |member: usize, row| {
            order(member, index(row))
                .map_or(values.is_valid(member) == sought.is_valid(index(row)), Ordering::is_eq)
        };
        let position = |row| members(row).position(|member| is_equal(member, row));
        match is_test {
            true => Call { arguments: &call.arguments[..1], ..*call }
                .each(|row| Ok(position(row).is_some())),
            false => call.each(|row| Ok(position(row).map_or(0, |place| place as i64 + 1))),
        }
    });
    call_site.gives(data_type, kernel)
}
