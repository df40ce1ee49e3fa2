//! The working tables of gh-ost and pt-online-schema-change, known by their names.

use millrace_model::TableId;

const SUFFIXES: [&str; 6] = ["_gho", "_ghc", "_ghk", "_del", "_new", "_old"];
const MAX_NAME_CHARS: usize = 64;

/// Whether `id` is named like such a table. pt-online-schema-change cuts a long name short.
pub(crate) fn is_ghost(id: &TableId) -> bool {
    let name = &id.table;
    name.starts_with('_') && (stem(name).is_some() || name.chars().count() == MAX_NAME_CHARS)
}

/// The tables for which `ghost` may stand in, the likeliest first.
pub(crate) fn bases(ghost: &TableId) -> Vec<TableId> {
    let Some(stem) = stem(&ghost.table) else { return Vec::new() };
    let is_time =
        |digits: &str| digits.len() == 14 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let stem =
        stem.rsplit_once('_').filter(|(_, last)| is_time(last)).map_or(stem, |(rest, _)| rest);
    // While a name is taken, the tool adds underscores.
    let names = std::iter::successors(Some(stem), |name| name.strip_prefix('_'));
    names.map(|name| TableId::new(&ghost.database, name)).collect()
}

fn stem(name: &str) -> Option<&str> {
    let name = name.strip_prefix('_')?;
    SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).filter(|stem| !stem.is_empty())
}
