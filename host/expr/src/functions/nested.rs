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
use super::{Family, Site, variant};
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
    ("ARRAY_CONTAINS", |site| search(site, Type::Boolean)),
    ("ARRAY_POSITION", |site| search(site, Type::INT)),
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
    let indices: Vec<_> = pairs.map(|(row, own)| (own, spread(&arguments[own])(row))).collect();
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
        fields(columns.iter().map(|own| own.data_type().clone())),
        columns,
        None,
    ))
}

fn array(mut site: Site) -> Result<Node> {
    site.takes_many(1, Any)?;
    let (count, item) = (site.arguments.len(), site.unify(0..site.arguments.len())?);
    let kernel: Kernel = Box::new(move |call| {
        let values = gather(
            call.arguments,
            (0..call.rows).flat_map(|row| (0..count).map(move |own| (row, own))),
        )?;
        Ok(list_of(values, vec![count; call.rows]))
    });
    site.gives(Type::Array(Box::new(item)), kernel)
}

fn map(mut site: Site) -> Result<Node> {
    site.takes_many(2, Any)?;
    let count = site.arguments.len();
    if count % 2 == 1 {
        return Err(site.at.mistake("a map's keys and values must come in pairs"));
    }
    let (key, value) = (site.unify((0..count).step_by(2))?, site.unify((1..count).step_by(2))?);
    let kernel: Kernel = Box::new(move |call| {
        let [keys, values] =
            [0, 1].map(|first| Vec::from_iter(call.arguments[first..].iter().step_by(2).cloned()));
        let all = gather(
            &keys,
            (0..call.rows).flat_map(|row| (0..count / 2).map(move |own| (row, own))),
        )?;
        let (order, pairs) = (comparator(&all, &all), count / 2);
        // Of equal keys, the last counts.
        let is_last = |row: usize, own: usize| {
            (own + 1..pairs)
                .all(|later| order(row * pairs + own, row * pairs + later) != Some(Ordering::Equal))
        };
        let kept: Vec<_> = (0..call.rows)
            .flat_map(|row| (0..pairs).map(move |own| (row, own)))
            .filter(|&(row, own)| is_last(row, own))
            .collect();
        let columns =
            vec![gather(&keys, kept.iter().copied())?, gather(&values, kept.iter().copied())?];
        Ok(list_of(struct_of(columns), kept.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len)))
    });
    site.gives(Type::Map(Box::new(key), Box::new(value)), kernel)
}

fn row(mut site: Site) -> Result<Node> {
    site.takes_many(1, Any)?;
    let fields = site
        .arguments
        .iter()
        .enumerate()
        .map(|(index, own)| (format!("f{index}"), own.data_type.clone()))
        .collect();
    let kernel: Kernel = Box::new(|call| {
        let columns =
            call.arguments.chunks(1).map(|own| gather(own, (0..call.rows).map(|row| (row, 0))));
        Ok(struct_of(columns.collect::<Outcome<_>>()?))
    });
    site.gives(Type::Row(fields), kernel)
}

/// For each row in which no argument is NULL, the value at an index, if there is one.
fn pick(call: &Call, values: &ArrayRef, index: impl Fn(usize) -> Exact<Option<usize>>) -> Outcome {
    let mask = call.complete();
    let indices = (0..call.rows).map(|row| {
        if is_set(&mask, row) {
            index(row).map(|own| Some(own? as u32)).map_err(|refusal| (row, refusal))
        } else {
            Ok(None)
        }
    });
    take(values, &indices.collect::<Outcome<UInt32Array>>()?, None).map_err(|_| (0, TOO_LONG))
}

fn subscripts(mut site: Site) -> Result<Node> {
    const MAX_SUBSCRIPTS: usize = 16;
    let keys = site.arguments.split_off(1);
    if let Some(extra) = keys.get(MAX_SUBSCRIPTS) {
        return Err(extra.at.mistake(format!("a value takes at most {MAX_SUBSCRIPTS} subscripts")));
    }
    let root = site.arguments.remove(0);
    keys.into_iter().try_fold(root, |value, key| subscript(site.inner(site.at, vec![value, key])))
}

fn subscript(mut site: Site) -> Result<Node> {
    match site.type_of(0).clone() {
        Type::Variant => variant::subscript(site),
        Type::Array(item) => {
            site.takes(&[Any, Integer], &[])?;
            let kernel: Kernel = Box::new(|call| {
                let ((values, members), number) = (lists(call), call.read::<i64>(1));
                pick(call, values, |row| {
                    Ok(usize::try_from(number(row).saturating_sub(1))
                        .ok()
                        .and_then(|own| members(row).nth(own)))
                })
            });
            site.gives(*item, kernel)
        }
        Type::Map(key, value) => {
            let common = sought_type(&site, &key)?;
            site.convert(0, &Type::Map(Box::new(common.clone()), value.clone()))?;
            site.convert(1, &common)?;
            let kernel: Kernel = Box::new(|call| {
                let ((pairs, members), sought) = (lists(call), &call.arguments[1]);
                let (order, index) =
                    (comparator(pairs.as_struct().column(0), sought), spread(sought));
                pick(call, pairs.as_struct().column(1), |row| {
                    Ok(members(row).find(|own| order(*own, index(row)) == Some(Ordering::Equal)))
                })
            });
            site.gives(*value, kernel)
        }
        Type::Row(fields) => {
            let key = site.arguments.remove(1);
            let numbered = key
                .as_integer()
                .and_then(|own| usize::try_from(own).ok()?.checked_sub(1))
                .filter(|own| *own < fields.len());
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
            site.gives(fields[field].1.clone(), kernel)
        }
        _ => Err(site
            .misfit(&site.arguments[0], "an array, a map, a row or a variant")
            .help("`PARSE_JSON` makes a variant of JSON")),
    }
}

/// The type in which the second argument is compared with members of the first.
fn sought_type(site: &Site, member: &Type) -> Result<Type> {
    comparable(member, site.type_of(1))
        .ok_or_else(|| site.misfit(&site.arguments[1], &member.to_string()))
}

fn item_type(site: &Site) -> Result<Type> {
    if let Type::Array(item) = site.type_of(0) {
        Ok((**item).clone())
    } else {
        Err(site.misfit(&site.arguments[0], "an array"))
    }
}

fn cardinality(mut site: Site) -> Result<Node> {
    site.takes(&[Any], &[])?;
    if !matches!(site.type_of(0), Type::Array(_) | Type::Map(..)) {
        return Err(site.misfit(&site.arguments[0], "an array or a map"));
    }
    let kernel: Kernel = Box::new(|call| {
        let (_, members) = lists(call);
        call.each(|row| Ok(members(row).len() as i64))
    });
    site.gives(Type::INT, kernel)
}

fn element(mut site: Site) -> Result<Node> {
    const SEVERAL: &Refusal =
        &Refusal::new("the array has more than one element", "take the first with `[1]`");
    site.takes(&[Any], &[])?;
    let kernel: Kernel = Box::new(|call| {
        let (values, members) = lists(call);
        pick(call, values, |row| {
            if members(row).len() > 1 { Err(SEVERAL) } else { Ok(members(row).next()) }
        })
    });
    let item = item_type(&site)?;
    site.gives(item, kernel)
}

/// A boolean result says whether the array has the value, which may be NULL; a number says where.
fn search(mut site: Site, data_type: Type) -> Result<Node> {
    site.takes(&[Any; 2], &[])?;
    let (common, is_test) = (sought_type(&site, &item_type(&site)?)?, data_type == Type::Boolean);
    site.convert(0, &Type::Array(Box::new(common.clone())))?;
    site.convert(1, &common)?;
    let kernel: Kernel = Box::new(move |call| {
        let ((values, members), sought) = (lists(call), &call.arguments[1]);
        let (order, index) = (comparator(values, sought), spread(sought));
        let is_equal = |own: usize, row| {
            order(own, index(row))
                .map_or(values.is_valid(own) == sought.is_valid(index(row)), Ordering::is_eq)
        };
        let position = |row| members(row).position(|own| is_equal(own, row));
        match is_test {
            true => Call { arguments: &call.arguments[..1], ..*call }
                .each(|row| Ok(position(row).is_some())),
            false => call.each(|row| Ok(position(row).map_or(0, |own| own as i64 + 1))),
        }
    });
    site.gives(data_type, kernel)
}
