//! The migration from formats 1 and 2, in which a table's phase was spread over several fields.

use millrace_model::{KeyCursor, Position, Schema, TableId};
use serde::Deserialize;

use super::recipe::Recipe;
use super::table::{TableEntry, TablePhase, Tracked};

#[derive(Deserialize)]
pub(super) struct LegacyTable {
    position: Option<Position>,
    schema: Option<Schema>,
    copied: Copied,
    copying: bool,
    unsettled: Option<Position>,
    standing: Standing,
    recipe: Recipe,
    passed_key: Option<Vec<String>>,
    targets: Vec<(TableId, Option<String>)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Copied {
    Nothing,
    Through(Vec<String>),
    All,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
    Followed,
    Parked,
    Away(TableId),
    Ghost(Vec<Option<String>>),
}

impl From<LegacyTable> for TableEntry {
    fn from(table: LegacyTable) -> Self {
        let tracked = table.position.zip(table.schema).map(|(position, schema)| Tracked {
            backfill_end: table.unsettled,
            lacks_derivations: true,
            ..Tracked::new(position, schema)
        });
        let backfilling = |tracked, cursor| TablePhase::Backfilling {
            tracked,
            cursor,
            has_begun: table.copying,
            rows: 0,
            is_first_copy: false,
        };
        let mut phase = match (tracked, table.copied, &table.standing) {
            (None, ..) => TablePhase::Pending,
            (Some(tracked), _, Standing::Ghost(ancestors)) => {
                TablePhase::Ghost { tracked, ancestors: ancestors.clone() }
            }
            (Some(tracked), Copied::Nothing, _) => backfilling(tracked, KeyCursor::Start),
            (Some(tracked), Copied::Through(key), _) => backfilling(tracked, KeyCursor::After(key)),
            (Some(tracked), Copied::All, _) => TablePhase::Streaming(tracked),
        };
        match table.standing {
            Standing::Parked => phase.park(),
            Standing::Away(ghost) => phase.swap_out(ghost),
            Standing::Followed | Standing::Ghost(_) => {}
        }
        TableEntry {
            phase,
            recipe: table.recipe,
            passed_key: table.passed_key,
            hidden: None,
            hidden_by_target: Vec::new(),
            targets: table.targets,
        }
    }
}
