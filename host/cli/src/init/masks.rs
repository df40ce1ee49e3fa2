//! Finds the columns that look personal, by their names and types, and writes rules that mask them.

use millrace_model::{Column, LogicalType, Table};
use serde_json::{Value, json};

pub(super) const KEY_VARIABLE: &str = "MASK_KEY";

/// A name ends in one of these, without its marks and digits.
const ENDINGS: [&str; 33] = [
    "email",
    "emailaddress",
    "phone",
    "phonenumber",
    "phoneno",
    "mobile",
    "mobilenumber",
    "fax",
    "firstname",
    "lastname",
    "middlename",
    "fullname",
    "surname",
    "givenname",
    "familyname",
    "username",
    "address",
    "addressline",
    "street",
    "postalcode",
    "postcode",
    "zipcode",
    "passport",
    "passportnumber",
    "cardnumber",
    "accountnumber",
    "password",
    "passwordhash",
    "secret",
    "token",
    "birthday",
    "birthdate",
    "dateofbirth",
];
/// Short ones count only as a name's last word.
const LAST_WORDS: [&str; 7] = ["ssn", "iban", "ip", "zip", "dob", "tel", "mail"];

fn looks_personal(column: &Column) -> bool {
    let name = column.name.to_lowercase();
    let words = Vec::from_iter(
        name.split(|mark: char| !mark.is_alphabetic()).filter(|word| !word.is_empty()),
    );
    let is_named_so = ENDINGS.iter().any(|ending| words.concat().ends_with(ending))
        || words.last().is_some_and(|word| LAST_WORDS.contains(word));
    // A flag such as `has_email` holds no address.
    is_named_so
        && matches!(
            column.data_type,
            LogicalType::Text { .. } | LogicalType::Date | LogicalType::Int { bits: 32.., .. }
        )
}

/// With the columns that the source computes from them, through which their values would still arrive.
pub(super) fn personal_columns(table: &Table) -> Vec<&Column> {
    let mut personal = Vec::<&Column>::new();
    // Twice, since a default may read a later column.
    for column in table.schema.columns.iter().chain(&table.schema.columns) {
        let is_derived = column
            .derived_from
            .iter()
            .any(|input| personal.iter().any(|known| known.is_named(input)));
        if (looks_personal(column) || is_derived) && !personal.contains(&column) {
            personal.push(column);
        }
    }
    personal
}

/// A pattern for a name. Its marks become "any character", which needs no further escape.
pub(super) fn pattern(name: &str) -> String {
    name.chars()
        .map(
            |mark| {
                if mark.is_alphanumeric() || mark == '_' { mark.into() } else { r"\.".to_owned() }
            },
        )
        .collect()
}

pub(super) fn rule(table: &Table, columns: &[&Column]) -> Value {
    let masks = columns.iter().map(|column| {
        let name = format!("`{}`", column.name.replace('`', "``"));
        let text = if column.data_type.encoding().is_some() {
            name.clone()
        } else {
            format!("CAST({name} AS STRING)")
        };
        format!(", KEYED_HASH({text}, '${{{KEY_VARIABLE}}}') AS {name}")
    });
    let source = format!("{}.{}", pattern(&table.id.database), pattern(&table.id.table));
    json!({ "source-table": source, "projection": format!(r"\*{}", String::from_iter(masks)) })
}
