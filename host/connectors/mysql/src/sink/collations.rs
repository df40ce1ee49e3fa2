//! Stands in for the collations that the target lacks, such as MariaDB's own.
//!
//! No two collations agree on which texts are equal. Under a binary one, at least, no two keys that the
//! source keeps apart become one.

use std::collections::BTreeSet;

use millrace_model::{Alteration, Encoding, LogicalType, Schema, Size, TableId};

use super::Server;

impl Server {
    /// Gives a warning for each collation that it has replaced in a column.
    pub(super) fn replace_collations(&self, id: &TableId, schema: &mut Schema) -> BTreeSet<String> {
        let mut warnings = BTreeSet::new();
        for column in &mut schema.columns {
            let Some((old, new)) = column
                .data_type
                .encoding()
                .and_then(|old| Some((old.clone(), self.substitute(old)?)))
            else {
                continue;
            };
            warnings.insert(format!(
                "the target has no collation {}, so {id} gets {}, which keeps distinct keys distinct but compares case and accents",
                old.collation, new.collation
            ));
            if let LogicalType::Text { size: size @ Size::Large(_), .. } = &mut column.data_type
                && new.charset != old.charset
            {
                *size = Size::large(u64::from(size.length()) * u64::from(new.max_char_bytes()));
            }
            if let LogicalType::Text { encoding, .. }
            | LogicalType::Enum { encoding, .. }
            | LogicalType::Set { encoding, .. } = &mut column.data_type
            {
                *encoding = new;
            }
        }
        schema.encoding = schema.encoding.take().map(|old| self.substitute(&old).unwrap_or(old));
        warnings
    }

    /// `None` if the target has the collation.
    fn substitute(&self, encoding: &Encoding) -> Option<Encoding> {
        if self.collations.contains(&encoding.collation) {
            return None;
        }
        let binary =
            Encoding { collation: format!("{}_bin", encoding.charset), ..encoding.clone() };
        let will_do =
            self.collations.contains(&binary.collation) && !encoding.counts_trailing_spaces();
        Some(if will_do { binary } else { Encoding::utf8() })
    }

    pub(super) fn with_own_collations(&self, alteration: &Alteration) -> Alteration {
        let mut alteration = alteration.clone();
        if let Alteration::Reshape(reshape) = &mut alteration {
            self.replace_collations(&reshape.after.id, &mut reshape.before);
            self.replace_collations(&reshape.after.id, &mut reshape.after.schema);
        }
        alteration
    }
}
