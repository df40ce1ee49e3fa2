//! What a target table does by itself when a row is written: its triggers and foreign keys.
//!
//! The source's log has the effects of the source's triggers already, and rows do not arrive in the
//! order that foreign keys need. So a sink writes as a replica does, with both turned off.

use millrace_model::{Diagnostic, Key};

pub const TARGET_TRIGGERS: &str = "target-triggers";
pub const TARGET_FOREIGN_KEYS: &str = "target-foreign-keys";

/// Whether the user has asked for the target's triggers to run.
pub const FIRES_TRIGGERS: Key<bool> =
    Key::choice(TARGET_TRIGGERS, &[("skip", false), ("fire", true)]).or("skip");
/// Whether the user has asked for the target's foreign keys to be checked, and to cascade.
pub const ENFORCES_FOREIGN_KEYS: Key<bool> =
    Key::choice(TARGET_FOREIGN_KEYS, &[("skip", false), ("enforce", true)]).or("skip");

/// `trigger` reads as in "the trigger `audit`". `remedy` says how it can be kept from firing.
pub fn trigger_would_fire(table: &str, trigger: &str, remedy: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "{table} has {trigger}, which would fire for the job's rows, and could change or repeat them"
    ))
    .help(format!("{remedy}; or accept that with `{TARGET_TRIGGERS}: fire` on the sink"))
}

/// The warning for a trigger that the sink turns off.
pub fn trigger_is_skipped(table: &str, trigger: &str) -> String {
    format!(
        "{table} has {trigger}, which does not fire for the job's rows unless the sink has `{TARGET_TRIGGERS}: fire`"
    )
}
