//! What the source tells a job of its cascading foreign keys, as `foreign-key-cascades` says.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{Cascades, Diagnostic, ForeignKey, Key, Table, TableId};

use super::MySqlSource;
use crate::binlog::checks;
use crate::{catalog, foreign_keys};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnCascade {
    Apply,
    Error,
    Ignore,
}

pub(super) const CASCADES: Key<OnCascade> = Key::choice(
    "foreign-key-cascades",
    &[("apply", OnCascade::Apply), ("error", OnCascade::Error), ("ignore", OnCascade::Ignore)],
)
.or("apply");

impl MySqlSource {
    /// Since 9.6, MySQL takes the actions above InnoDB unless it is told not to.
    fn logs_cascades(&self) -> bool {
        self.log.variables.get("innodb_native_foreign_keys") == Some("OFF")
    }

    async fn keys_reaching(&self, tables: &[TableId]) -> Result<Vec<ForeignKey>> {
        foreign_keys::reaching(&mut *self.conn().await, &self.log.dialect.names, tables).await
    }

    /// Under `error` and `ignore`: fails or warns if a key cascades into one of `tables`.
    pub(super) async fn check_cascades(&self, tables: &[TableId]) -> Result<Option<String>> {
        if self.on_cascade == OnCascade::Apply || self.logs_cascades() {
            return Ok(None);
        }
        let keys = self.keys_reaching(tables).await?;
        let Some(ForeignKey { name, child, .. }) = keys.first() else { return Ok(None) };
        let message =
            format!("the foreign key `{name}` changes rows of {child} without logging them");
        match self.on_cascade {
            OnCascade::Ignore => Ok(Some(message)),
            _ => Err(Diagnostic::new(message)
                .help("remove `foreign-key-cascades: error`, and the job applies those changes")
                .into()),
        }
    }

    pub(super) async fn read_cascades(&mut self, tables: &[TableId]) -> Result<Cascades> {
        if self.on_cascade != OnCascade::Apply {
            return self
                .check_cascades(tables)
                .await
                .map(|_| Cascades { are_ignored: true, ..Cascades::default() });
        }
        let (keys, are_logged) = (self.keys_reaching(tables).await?, self.logs_cascades());
        let parents =
            Vec::from_iter(BTreeSet::from_iter(keys.iter().map(|key| key.parent.clone())));
        let mut conn = self.conn().await;
        let mut described = catalog::describe(&mut conn, &parents).await?;
        if !are_logged && !keys.is_empty() {
            checks::check_databases(&mut conn, &parents).await?;
            for key in keys.iter().filter(|key| !described.contains_key(&key.parent)) {
                foreign_keys::check_is_gone(&mut conn, key).await?;
            }
        }
        let parents = parents
            .into_iter()
            .filter_map(|id| Some(Table { schema: described.remove(&id)?.schema, id }));
        Ok(Cascades { keys, parents: parents.collect(), are_logged, are_ignored: false })
    }
}
