//! What may be shown to somebody who is not to know secrets. A value is secret unless its option
//! is known not to be, so a connector's new option is safe before anyone has thought about it.

use crate::{OptionKind, Spec};

/// The `tracing` target of lines that quote no row and no secret.
pub const PUBLIC_LOG: &str = "millrace::public";

/// The harmless keys of the pipeline file that belong to no connector.
const PLAIN: &str = "type name connection description \
    tables tables.exclude metadata.list schema-change.enabled \
    treat-tinyint1-as-boolean.enabled use.legacy.json.format include-comments.enabled \
    scan.startup.mode scan.startup.timestamp-millis scan.startup.specific-offset.file \
    scan.startup.specific-offset.pos scan.startup.specific-offset.gtid-set scan.rate-limit \
    scan.newly-added-table.enabled scan.binlog.newly-added-table.enabled \
    save-mode atomic batch-rows flush-interval partition-keys on-error \
    include.schema.changes exclude.schema.changes \
    source-table sink-table sinks replace-symbol shard-column component projection filter \
    primary-keys converter-after-transform \
    parallelism execution.runtime-mode route-mode schema.change.behavior unmapped-text \
    commit-interval restart-attempts stall-timeout local-time-zone \
    transform.decimal.precision.mode transform.lossy-results transform.text-operators";

/// A key that several connectors have is public only if it is in all of them.
pub fn is_public(key: &str, value: &str) -> bool {
    let mut kinds = Spec::installed().iter().filter_map(|spec| spec.kind_of(key)).peekable();
    if kinds.peek().is_none() {
        return PLAIN.split_ascii_whitespace().any(|known| known == key);
    }
    kinds.all(|kind| match kind {
        OptionKind::Plain => true,
        OptionKind::Address => !value.contains(['@', '?', '#', '=', '&', ';']),
        OptionKind::PemFile | OptionKind::Secret => false,
    })
}

/// Whether a URL in `text` has a password before its host.
pub fn has_url_password(text: &str) -> bool {
    let authorities = text.split("://").skip(1).filter_map(|rest| rest.split('/').next());
    authorities
        .filter_map(|authority| authority.rsplit_once('@'))
        .any(|(user, _)| user.contains(':'))
}
