//! One batch of orders, as the host holds it and as a guest gets it.

use anyhow::{Context, Result};
use arrow_array::{Array, ArrayRef};
use millrace_guest::DataType;
use millrace_guest::bindings::types as guest;
use millrace_model::{Column, LogicalType, parse_column};

pub(crate) const ROWS: usize = 8192;

pub(crate) struct Generated {
    pub(crate) column: Column,
    pub(crate) array: ArrayRef,
    pub(crate) guest_column: guest::Column,
    pub(crate) guest_array: guest::Array,
}

fn email(n: usize) -> String {
    format!("user{}@Shop{}.example", n * 7919 % 200_000, n % 50)
}

pub(crate) fn generate(name: &str) -> Result<Generated> {
    let phone = |n: usize| format!("+1-555-{:07}", n * 104_729 % 10_000_000);
    let texts = Vec::from_iter((0..ROWS).map(|n| match name {
        "id" => (1_000_000 + n).to_string(),
        "day" => format!("2024-{:02}-{:02}", 1 + n % 12, 1 + n % 28),
        "email" => email(n),
        "phone" => phone(n),
        "city" => format!("city{}", n % 200),
        "tags" => format!(r#"["new", "gift", {n}]"#),
        "doc" => format!(
            r#"{{"id": {n}, "total": {}.25, "to": {{"city": "city{}"}}, "paid": true}}"#,
            n % 900,
            n % 200
        ),
        _ if n % 4 == 0 => format!("Write to {} or call {} after lunch.", email(n), phone(n)),
        _ => format!("Leave parcel {n} with the neighbour if nobody opens the door."),
    }));
    column_of(name, &texts)
}

/// Each tenth address lacks its @.
pub(crate) fn generate_with_rejects() -> Result<Generated> {
    let text = |n: usize| if n.is_multiple_of(10) { email(n).replace('@', ".") } else { email(n) };
    column_of("email", &Vec::from_iter((0..ROWS).map(text)))
}

fn column_of(name: &str, texts: &[String]) -> Result<Generated> {
    let (data_type, guest_type) = match name {
        "id" => (LogicalType::Int { bits: 64, signed: true }, DataType::BIGINT),
        "day" => (LogicalType::Date, DataType::Date),
        _ => (LogicalType::long_text(), DataType::LONGTEXT),
    };
    let array =
        parse_column(&data_type, &Vec::from_iter(texts.iter().map(|text| Some(text.as_bytes()))))
            .context("bad rows")?;
    Ok(Generated {
        column: Column::new(name, data_type, false),
        guest_column: guest::Column::new(name, guest_type),
        guest_array: buffers(&array),
        array,
    })
}

/// Of an array that is not a slice, without its NULLs.
pub(crate) fn buffers(array: &ArrayRef) -> guest::Array {
    let data = array.to_data();
    let (offsets, values) = match data.buffers() {
        [offsets, values] => (offsets.typed_data().to_vec(), values.to_vec()),
        others => (Vec::new(), others[0].to_vec()),
    };
    guest::Array { validity: Vec::new(), offsets, values }
}
