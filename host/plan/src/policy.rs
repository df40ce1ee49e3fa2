//! Which schema changes reach a sink: `schema.change.behavior`, and the sink's lists.

use millrace_model::{Diagnostic, Options, Setting, nearest};

pub(crate) const BEHAVIOR: &str = "schema.change.behavior";
pub(crate) const INCLUDE: &str = "include.schema.changes";
pub(crate) const EXCLUDE: &str = "exclude.schema.changes";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behavior {
    /// As `Evolve`, but what a change would destroy goes to the archive first.
    Preserve,
    Exception,
    Evolve,
    TryEvolve,
    Lenient,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    AddColumn,
    AlterColumnType,
    AlterTableComment,
    CreateTable,
    DropColumn,
    DropTable,
    RenameColumn,
    TruncateTable,
}

/// Flink CDC's names: each change's own, and those of the families that it belongs to.
const TAGS: [(Change, &str, &[&str]); 8] = [
    (Change::AddColumn, "add.column", &["add", "column"]),
    (Change::AlterColumnType, "alter.column.type", &["alter", "column"]),
    (Change::AlterTableComment, "alter.table.comment", &["alter", "table"]),
    (Change::CreateTable, "create.table", &["create", "table"]),
    (Change::DropColumn, "drop.column", &["drop", "column"]),
    (Change::DropTable, "drop.table", &["drop", "table"]),
    (Change::RenameColumn, "rename.column", &["rename", "column"]),
    (Change::TruncateTable, "truncate.table", &["truncate", "table"]),
];

#[derive(Clone, Debug)]
pub struct Policy {
    pub behavior: Behavior,
    /// The pipeline file names the behaviour.
    pub is_explicit: bool,
    passed: Vec<Change>,
}

impl Behavior {
    pub(crate) fn read(job: &Options) -> Result<Option<Self>, Diagnostic> {
        use Behavior::*;
        let words = [
            ("preserve", Preserve),
            ("exception", Exception),
            ("evolve", Evolve),
            ("try_evolve", TryEvolve),
            ("lenient", Lenient),
            ("ignore", Ignore),
        ];
        job.choice(BEHAVIOR, &words)
    }
}

impl Policy {
    pub(crate) fn new(
        given: Option<Behavior>,
        include: Option<Vec<Setting>>,
        exclude: Option<Vec<Setting>>,
    ) -> Result<Self, Diagnostic> {
        let behavior = given.unwrap_or(Behavior::Preserve);
        let mut passed = match include.filter(|tags| !tags.is_empty()) {
            // A list that only chooses among changes must not keep the tables from being made.
            Some(tags) => [changes(&tags)?, vec![Change::CreateTable]].concat(),
            None => TAGS.map(|(change, ..)| change).into(),
        };
        let excluded = match (exclude, behavior) {
            (Some(tags), _) => changes(&tags)?,
            (None, Behavior::Lenient) => vec![Change::DropTable, Change::TruncateTable],
            (None, _) => Vec::new(),
        };
        passed.retain(|change| !excluded.contains(change));
        Ok(Policy { behavior, is_explicit: given.is_some(), passed })
    }

    /// Whether such a change is made in the sink.
    pub fn allows(&self, change: Change) -> bool {
        let is_frozen = matches!(self.behavior, Behavior::Ignore | Behavior::Exception);
        self.passed.contains(&change) && (!is_frozen || change == Change::CreateTable)
    }

    /// Like [`Policy::allows`] for a change that is due, which fails under `exception` and is
    /// noted if it is skipped. `what` completes "the job would ...".
    pub fn admits(
        &self,
        change: Change,
        what: &str,
        skipped: &mut Vec<String>,
    ) -> Result<bool, Diagnostic> {
        if self.allows(change) {
            return Ok(true);
        }
        if self.behavior == Behavior::Exception && self.passed.contains(&change) {
            return Err(Diagnostic::new(format!(
                "the job would {what}, and `{BEHAVIOR}` is `exception`"
            ))
            .help("set it to `preserve`, `evolve`, `lenient` or `ignore` to go on"));
        }
        let tag = TAGS.iter().find(|(known, ..)| *known == change).map_or("", |(_, tag, _)| tag);
        skipped.push(match self.behavior {
            Behavior::Ignore => format!("the job does not {what}, since `{BEHAVIOR}` is `ignore`"),
            _ => format!(
                "the job does not {what}, since the sink's schema changes leave out `{tag}`"
            ),
        });
        Ok(false)
    }

    /// Whether a target with one source loses a column that is no longer filled.
    pub fn drops_columns(&self) -> bool {
        self.behavior != Behavior::Lenient && self.allows(Change::DropColumn)
    }

    /// Whether a target with one source takes that source's schema exactly.
    pub fn mirrors(&self) -> bool {
        !matches!(self.behavior, Behavior::Lenient | Behavior::Ignore)
    }
}

fn changes(tags: &[Setting]) -> Result<Vec<Change>, Diagnostic> {
    let mut changes = Vec::new();
    for setting in tags {
        let word = setting.value.trim().to_ascii_lowercase();
        // Flink CDC's own example has `create.table.event`.
        let word = word.trim_end_matches(".event");
        let named = TAGS
            .iter()
            .filter(|(_, tag, families)| *tag == word || families.contains(&word) || word == "all");
        let count = changes.len();
        changes.extend(named.map(|(change, ..)| *change));
        if changes.len() == count {
            let known = nearest(word, TAGS.map(|(_, tag, _)| tag), 1).concat();
            let error = setting.invalid("a list of kinds of schema change");
            return Err(error.help(format!("the nearest to `{word}` is `{known}`")));
        }
    }
    Ok(changes)
}
