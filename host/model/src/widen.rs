//! The narrowest type that holds the values of several others exactly.

use crate::LogicalType::{self, *};
use crate::{Encoding, Size};

/// The most bytes that a VARCHAR column may take.
const MAX_VARYING_BYTES: u64 = 65_532;

/// The narrowest type that holds every value of each of `types` exactly, if there is one.
/// Takes all at once, because merging pair by pair can overshoot.
pub fn widest(types: &[&LogicalType]) -> Option<LogicalType> {
    let first = *types.first()?;
    if types.iter().all(|other| *other == first) {
        return Some(first.clone());
    }
    let largest = |measure: fn(&LogicalType) -> Option<u32>| {
        types.iter().try_fold(0, |largest, other| Some(largest.max(measure(other)?)))
    };
    match first {
        Boolean | Int { .. } | Decimal { .. } | Float | Double => widest_number(types),
        Text { .. } | Enum { .. } | Set { .. } => {
            widest_labels(types).or_else(|| widest_text(types))
        }
        Binary { .. } => {
            let length =
                largest(|t| if let Binary { size } = t { Some(size.length()) } else { None })?;
            let large = types.iter().any(|t| matches!(t, Binary { size: Size::Large(_) }));
            // A longer BINARY would pad the shorter values.
            let size = if large { Size::large(length.into()) } else { Size::Varying(length) };
            Some(Binary { size })
        }
        Bit { .. } => largest(|t| if let Bit { width } = *t { Some(width.into()) } else { None })
            .map(|width| Bit { width: width as u8 }),
        Date | DateTime { .. } => largest(|t| match *t {
            Date => Some(0),
            DateTime { precision } => Some(precision.into()),
            _ => None,
        })
        .map(|precision| DateTime { precision: precision as u8 }),
        Timestamp { .. } => {
            largest(
                |t| if let Timestamp { precision } = *t { Some(precision.into()) } else { None },
            )
            .map(|precision| Timestamp { precision: precision as u8 })
        }
        Time { .. } => {
            largest(|t| if let Time { precision } = *t { Some(precision.into()) } else { None })
                .map(|precision| Time { precision: precision as u8 })
        }
        Vector { .. } => {
            largest(|t| if let Vector { dimensions } = *t { Some(dimensions) } else { None })
                .map(|dimensions| Vector { dimensions })
        }
        Geometry { shape, srid } => {
            let (mut shape, mut srid) = (shape.clone(), *srid);
            for other in types {
                let Geometry { shape: other_shape, srid: other_srid } = other else { return None };
                if *other_shape != shape {
                    shape = "geometry".into();
                }
                srid = srid.filter(|_| *other_srid == srid);
            }
            Some(Geometry { shape, srid })
        }
        Year | Json => None,
    }
}

/// Whether a column of type `outer` stores every value of `inner` exactly.
pub fn holds(outer: &LogicalType, inner: &LogicalType) -> bool {
    let Text { size, encoding } = outer else {
        return widest(&[outer, inner]).as_ref() == Some(outer);
    };
    let Some(inner_encoding) = inner.encoding() else { return false };
    let (characters, bytes) = text_extent(inner, encoding);
    (encoding.charset == inner_encoding.charset || encoding.charset == "utf8mb4")
        && match *size {
            // CHAR drops trailing spaces, which only other CHAR values are sure to lack.
            Size::Fixed(length) => {
                matches!(inner, Text { size: Size::Fixed(_), .. }) && characters <= length.into()
            }
            Size::Varying(length) => characters <= length.into(),
            Size::Large(length) => bytes.min(u32::MAX.into()) <= length.into(),
        }
}

fn widest_number(types: &[&LogicalType]) -> Option<LogicalType> {
    let (mut low, mut high, mut whole_digits, mut scale) = (0, 0, 0, 0);
    let (mut decimal, mut float, mut double) = (false, false, false);
    for data_type in types {
        match **data_type {
            Float => float = true,
            Double => double = true,
            Decimal { precision, scale: places } => {
                decimal = true;
                whole_digits = whole_digits.max(precision - places);
                scale = scale.max(places);
            }
            _ => {
                let (own_low, own_high) = data_type.integer_range()?;
                (low, high) = (low.min(own_low), high.max(own_high));
                whole_digits = whole_digits.max(own_high.ilog10() as u8 + 1);
            }
        }
    }
    if float || double {
        return match (decimal, high) {
            (false, ..=0x100_0000) if !double => Some(Float),
            (false, ..=0x20_0000_0000_0000) => Some(Double),
            _ => None,
        };
    }
    let mut integers = [8, 16, 24, 32, 64].into_iter().map(|bits| Int { bits, signed: low < 0 });
    let fits = |int: &LogicalType| int.integer_range().is_some_and(|(a, b)| a <= low && high <= b);
    let precision = whole_digits + scale;
    integers.find(fits).filter(|_| !decimal).or_else(|| {
        (precision <= LogicalType::MAX_DECIMAL_PRECISION).then_some(Decimal { precision, scale })
    })
}

/// Merges ENUMs or SETs of one collation, where no label can be taken for another.
fn widest_labels(types: &[&LogicalType]) -> Option<LogicalType> {
    let encoding = types[0].encoding()?.clone();
    let is_set = matches!(types[0], Set { .. });
    let lists = types.iter().map(|data_type| match data_type {
        Enum { members, encoding: collation } if !is_set && *collation == encoding => Some(members),
        Set { members, encoding: collation } if is_set && *collation == encoding => Some(members),
        _ => None,
    });
    let lists = lists.collect::<Option<Vec<_>>>()?;
    let mut members = (*lists.iter().rev().max_by_key(|list| list.len())?).clone();
    if is_set {
        // A SET prints its members in the order of the column, so that order must hold.
        let in_order = |list: &&Vec<String>| {
            let mut longest = members.iter();
            list.iter().all(|label| longest.any(|member| member == label))
        };
        return lists.iter().all(in_order).then(|| Set { members: members.clone(), encoding });
    }
    for label in lists.into_iter().flatten() {
        if !members.contains(label) {
            // Only the server knows which labels outside ASCII its collation equates.
            let alike =
                |m: &String| !m.is_ascii() || !label.is_ascii() || m.eq_ignore_ascii_case(label);
            if members.iter().any(alike) {
                return None;
            }
            members.push(label.clone());
        }
    }
    Some(Enum { members, encoding })
}

fn widest_text(types: &[&LogicalType]) -> Option<LogicalType> {
    let encodings = types.iter().map(|t| t.encoding()).collect::<Option<Vec<_>>>()?;
    let same = encodings.iter().all(|encoding| *encoding == encodings[0]);
    let encoding = if same { encodings[0].clone() } else { Encoding::utf8() };
    let extents = types.iter().map(|data_type| text_extent(data_type, &encoding));
    let (characters, bytes) = extents.fold((0, 0), |(a, b), (c, d)| (c.max(a), d.max(b)));
    let large = types.iter().any(|t| matches!(t, Text { size: Size::Large(_), .. }));
    let size = if large || bytes > MAX_VARYING_BYTES {
        Size::large(bytes)
    } else if types.iter().all(|t| matches!(t, Text { size: Size::Fixed(_), .. })) {
        Size::Fixed(characters as u32)
    } else {
        Size::Varying(characters as u32)
    };
    Some(Text { size, encoding })
}

/// The most characters that a value has, and the most bytes that it takes in `target`.
fn text_extent(data_type: &LogicalType, target: &Encoding) -> (u64, u64) {
    let count = |label: &String| label.chars().count() as u64;
    let characters = match data_type {
        Text { size: Size::Large(bytes), encoding } => {
            let bytes = u64::from(*bytes);
            // One byte of a legacy character set becomes at most three of UTF-8.
            let same = encoding.charset == target.charset || encoding.is_utf8();
            return (bytes, if same { bytes } else { bytes * 3 });
        }
        Text { size, .. } => size.length().into(),
        Enum { members, .. } => members.iter().map(count).max().unwrap_or(0),
        Set { members, .. } => members.iter().map(|label| count(label) + 1).sum::<u64>().max(1) - 1,
        _ => 0,
    };
    (characters, characters * u64::from(target.max_char_bytes()))
}
