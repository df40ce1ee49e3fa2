//! What InnoDB does to the children of a changed row, and leaves out of its log.

use std::collections::BTreeMap;

use millrace_model::{Action, ForeignKey, TableId};

use crate::database::StoredTable;
use crate::network::Dice;
use crate::rows::Row;

/// A parent that the pipeline does not select.
pub(crate) fn outsider() -> TableId {
    TableId::new("outside", "p")
}

/// One of a few keys, which together give chains, a tree, and a child that shares its parent's key.
pub(crate) fn random_key(dice: &Dice) -> ForeignKey {
    let [a, c, d] = ["a", "c", "d"].map(|name| TableId::new("app", name));
    let (child, column, parent) = dice.pick(
        &[
            (&c, "v", &outsider()),
            (&c, "id", &outsider()),
            (&d, "v", &c),
            (&d, "v", &d),
            (&d, "id", &a),
            (&a, "v", &c),
            (&TableId::new("shard_0", "t"), "v", &d),
        ]
        .map(|(child, column, parent)| (child.clone(), column, parent.clone())),
    );
    let action = || match column {
        "id" => Action::Cascade,
        _ => dice.pick(&[Action::Cascade, Action::Cascade, Action::SetNull]),
    };
    ForeignKey {
        name: format!("{child}.{column}"),
        columns: vec![column.into()],
        parent_columns: vec!["id".into()],
        on_delete: Some(action()),
        on_update: (child != parent).then(action),
        child,
        parent,
    }
}

/// Takes the keys' actions for a row that was `old` and is `new`. `None` if the server would refuse
/// the change, which may leave `tables` half changed.
pub(crate) fn cascade(
    tables: &mut BTreeMap<TableId, StoredTable>,
    keys: &[ForeignKey],
    (table, old, new): (&TableId, &Row, Option<&Row>),
) -> Option<()> {
    if new.is_some_and(|new| new["id"] == old["id"]) {
        return Some(());
    }
    for key in keys.iter().filter(|key| key.parent == *table) {
        let column = &key.columns[0];
        let is_child = |row: &Row| row.get(column) == Some(&old["id"]);
        while let Some(index) = tables[&key.child].rows.iter().position(is_child) {
            let action = if new.is_some() { key.on_update } else { key.on_delete }?;
            let rows = &mut tables.get_mut(&key.child)?.rows;
            let before = rows.remove(index);
            let mut after = before.clone();
            after.remove(column);
            let after = match (action, new) {
                (Action::Cascade, None) => None,
                (Action::Cascade, Some(new)) => {
                    after.insert(column.clone(), new["id"].clone());
                    Some(after)
                }
                (Action::SetNull, _) => Some(after),
            };
            if after.iter().any(|after| rows.iter().any(|other| other["id"] == after["id"])) {
                return None;
            }
            rows.extend(after.clone());
            cascade(tables, keys, (&key.child, &before, after.as_ref()))?;
        }
    }
    Some(())
}
