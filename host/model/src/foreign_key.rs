//! Foreign keys whose actions change a child table's rows without the source logging that.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Table, TableId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub child: TableId,
    pub columns: Vec<String>,
    pub parent: TableId,
    pub parent_columns: Vec<String>,
    /// `None` for a rule that changes no row, such as RESTRICT.
    pub on_delete: Option<Action>,
    pub on_update: Option<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Cascade,
    SetNull,
}

/// The foreign keys through which a change to another row may reach some tables, at any depth.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cascades {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<ForeignKey>,
    /// Those of the keys' parents that exist.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Table>,
    /// The source logs the children's changes for now. [`crate::Image::cascades`] says so for each change.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub are_logged: bool,
    /// The user has told the job not to apply them, so none is listed.
    #[serde(skip)]
    pub are_ignored: bool,
}

impl Cascades {
    /// The part that concerns one table.
    pub fn reaching(&self, table: &TableId) -> Cascades {
        let (mut family, mut waiting, mut keys) =
            (BTreeSet::from([table]), vec![table], Vec::new());
        while let Some(child) = waiting.pop() {
            for key in self.keys.iter().filter(|key| key.child == *child) {
                waiting.extend(family.insert(&key.parent).then_some(&key.parent));
                keys.push(key.clone());
            }
        }
        let is_parent = |table: &&Table| keys.iter().any(|key| key.parent == table.id);
        let parents = self.parents.iter().filter(is_parent).cloned().collect();
        Cascades { keys, parents, are_logged: self.are_logged, are_ignored: false }
    }
}
