//! Compacts a target's changes to their net effect.

use std::collections::HashMap;

use millrace_model::{Cells, write_key};

/// Indices of rows, each list in log order. Deleting and then writing gives what the changes
/// would have given one by one.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Net {
    pub(crate) deletes: Vec<u32>,
    pub(crate) writes: Vec<u32>,
    /// Rows whose key the changes take for unused before them.
    pub(crate) fresh: Vec<u32>,
    /// A row that was added while another had its key.
    pub(crate) repeated: Option<u32>,
}

/// `changes` are rows in log order, each with whether it is added or removed.
///
/// The last change of a key decides. Keys that differ in bytes count as different here, which is
/// right under any collation: those left at the end are distinct, and all deletes come first.
pub(crate) fn by_key(key: &[Cells], changes: &[(u32, bool)]) -> Net {
    let (mut net, mut bytes) = (Net::default(), Vec::new());
    let mut last: HashMap<Vec<u8>, usize> = HashMap::with_capacity(changes.len());
    let mut decides = vec![true; changes.len()];
    for (index, &(row, adds)) in changes.iter().enumerate() {
        write_key(&mut bytes, key, row as usize);
        match last.get_mut(&bytes) {
            Some(previous) => {
                decides[*previous] = false;
                net.repeated = net.repeated.or((adds && changes[*previous].1).then_some(row));
                *previous = index;
            }
            None => {
                net.fresh.extend(adds.then_some(row));
                last.insert(bytes.clone(), index);
            }
        }
    }
    for (&(row, adds), _) in changes.iter().zip(decides).filter(|(_, decides)| *decides) {
        if adds { &mut net.writes } else { &mut net.deletes }.push(row);
    }
    net
}

/// Without a key, a removal cancels one addition of an equal row.
pub(crate) fn by_row(columns: &[Cells], changes: &[(u32, bool)]) -> Net {
    let (mut net, mut bytes) = (Net::default(), Vec::new());
    let mut added: HashMap<Vec<u8>, Vec<usize>> = HashMap::new();
    let mut kept = vec![false; changes.len()];
    for (index, &(row, adds)) in changes.iter().enumerate() {
        write_key(&mut bytes, columns, row as usize);
        kept[index] = adds;
        if adds {
            added.entry(bytes.clone()).or_default().push(index);
        } else if let Some(addition) = added.get_mut(&bytes).and_then(Vec::pop) {
            kept[addition] = false;
        } else {
            net.deletes.push(row);
        }
    }
    net.writes =
        changes.iter().zip(kept).filter(|(_, kept)| *kept).map(|((row, _), _)| *row).collect();
    net
}
