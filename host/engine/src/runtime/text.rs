//! Converts text between a column's own character set and UTF-8, where a plan needs that.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::Result;
use arrow_array::builder::{BinaryBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use millrace_model::{Charset, Column, LogicalType, Size, Source, Unstorable};
use millrace_plan::UnmappedText;

use super::metrics::Counter;

pub(crate) struct Text {
    charsets: RwLock<HashMap<String, Arc<Charset>>>,
    unmapped: UnmappedText,
}

impl Text {
    pub(crate) fn new(unmapped: UnmappedText) -> Self {
        Text { charsets: RwLock::default(), unmapped }
    }

    pub(crate) async fn load_for(&self, columns: &[Column], source: &mut dyn Source) -> Result<()> {
        self.load(
            columns.iter().filter_map(|column| column.data_type.raw_charset()).collect(),
            source,
        )
        .await
    }

    /// Fetches the character sets of these names from the source, once.
    pub(crate) async fn load(&self, names: BTreeSet<&str>, source: &mut dyn Source) -> Result<()> {
        for name in names {
            if !self.charsets.read().unwrap_or_else(PoisonError::into_inner).contains_key(name) {
                let charset = Arc::new(source.charset(name).await?);
                self.charsets
                    .write()
                    .unwrap_or_else(PoisonError::into_inner)
                    .insert(name.into(), charset);
            }
        }
        Ok(())
    }

    fn charset(&self, name: &str) -> Arc<Charset> {
        self.charsets.read().unwrap_or_else(PoisonError::into_inner)[name].clone()
    }

    /// `array`, which is column `column` of some batch, with its text in UTF-8.
    pub(crate) fn decode(
        &self,
        array: &ArrayRef,
        data_type: &LogicalType,
        column: usize,
        read: &Counter,
    ) -> Result<ArrayRef, Unstorable> {
        let Some(name) = data_type.raw_charset() else { return Ok(array.clone()) };
        let (charset, values) = (self.charset(name), array.as_binary::<i32>());
        let mut decoded = StringBuilder::with_capacity(values.len(), values.value_data().len());
        let mut text = String::new();
        for (row, value) in values.iter().enumerate() {
            text.clear();
            if value.is_some_and(|bytes| !charset.decode(bytes, &mut text)) {
                if self.unmapped == UnmappedText::Error {
                    let reason = format!("has bytes that stand for no character in {name}");
                    let help =
                        "set `unmapped-text: replace` under `pipeline:` to write U+FFFD for them";
                    return Err(Unstorable::new(column, row, reason, help));
                }
                read.add(0, 1);
            }
            decoded.append_option(value.map(|_| &text));
        }
        Ok(Arc::new(decoded.finish()))
    }

    /// UTF-8 text in the character set of `data_type`.
    pub(crate) fn encode(
        &self,
        array: ArrayRef,
        data_type: &LogicalType,
        column: usize,
    ) -> Result<ArrayRef, Unstorable> {
        let (Some(name), LogicalType::Text { size, .. }) = (data_type.raw_charset(), data_type)
        else {
            return Ok(array);
        };
        let (charset, values) = (self.charset(name), array.as_string::<i32>());
        let mut encoded = BinaryBuilder::with_capacity(values.len(), values.value_data().len());
        let mut bytes = Vec::new();
        for (row, value) in values.iter().enumerate() {
            let refuse = |reason: String| {
                Unstorable::new(
                    column,
                    row,
                    reason,
                    "have the component declare the column as utf8mb4 text",
                )
            };
            bytes.clear();
            charset.encode(value.unwrap_or_default(), &mut bytes).map_err(|character| {
                refuse(format!("has the character {character:?} that {name} lacks"))
            })?;
            if matches!(*size, Size::Large(limit) if bytes.len() > limit as usize) {
                return Err(refuse(format!("is too long for {data_type} in {name}")));
            }
            encoded.append_option(value.map(|_| &bytes));
        }
        Ok(Arc::new(encoded.finish()))
    }
}
