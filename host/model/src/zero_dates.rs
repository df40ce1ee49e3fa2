//! The key `zero-dates` of a sink whose dates must be on the calendar.

use crate::{Key, LogicalType, temporal};

#[derive(Clone, Copy, PartialEq)]
pub enum ZeroDates {
    Error,
    Null,
    Text,
}

impl ZeroDates {
    pub const KEY: Key<Self> = Key::choice(
        "zero-dates",
        &[("error", ZeroDates::Error), ("null", ZeroDates::Null), ("text", ZeroDates::Text)],
    )
    .or("error");

    /// Changes a value's text as writing it would.
    pub fn as_stored(self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        text.take_if(|text| {
            self == ZeroDates::Null && data_type.has_date() && temporal::is_zero_date(text)
        });
    }
}
