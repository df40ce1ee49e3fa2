//! What a database has beside its tables' columns and rows. A target gets it only at a cut-over,
//! since it would act on the rows that the job writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::{Encoding, Index, TableId};

/// A source's. Its SQL is in the source's own dialect.
#[derive(Default)]
pub struct Definitions {
    pub rules: BTreeMap<TableId, Vec<Rule>>,
    /// The triggers of one table and event are in the order in which they fire.
    pub programs: Vec<Program>,
    /// What the source's user may not read, each with the right that it takes.
    pub unreadable: Vec<Omission>,
    /// What the source has, and cannot hand over.
    pub omitted: Vec<Omission>,
}

/// Something that a table does to its rows, or asks of them.
#[derive(Clone)]
pub enum Rule {
    Default { column: String, value: Option<DefaultValue>, on_update: Option<String> },
    Increment { column: String, next: u64, sequence: Option<Sequence> },
    Generated { column: String, expression: Expression, is_stored: bool },
    Check { name: String, expression: Expression, is_enforced: bool },
    Index(Index),
    ForeignKey(Reference),
}

/// The object that counts for a column, in a source that has such.
#[derive(Clone)]
pub struct Sequence {
    pub id: TableId,
    /// In standard SQL, as in `INCREMENT BY 1 MINVALUE 1 MAXVALUE 100 NO CYCLE`.
    pub options: String,
    /// As [`Rule::Increment`] has it, unless it is negative.
    pub next: i64,
    /// For an identity column, `ALWAYS` or `BY DEFAULT`. Otherwise the column's default calls it.
    pub generation: Option<&'static str>,
}

#[derive(Clone)]
pub struct Expression {
    pub sql: String,
    /// It is in the dialect of [`crate::NativeType`], and not in MySQL's.
    pub is_native: bool,
    /// The columns that it reads.
    pub columns: Vec<String>,
}

#[derive(Clone)]
pub enum DefaultValue {
    /// With its text, as [`crate::parse_column`] reads it, unless that depends on the column's type.
    Literal {
        sql: String,
        text: Option<String>,
    },
    CurrentTime {
        sql: String,
    },
    Expression(Expression),
}

/// Any foreign key, whether or not it cascades.
#[derive(Clone)]
pub struct Reference {
    pub name: String,
    pub columns: Vec<String>,
    pub parent: TableId,
    pub parent_columns: Vec<String>,
    /// In standard SQL, as in ` ON DELETE CASCADE`.
    pub actions: String,
}

/// In the order in which they can be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProgramKind {
    Function,
    Procedure,
    View,
    Trigger,
    Event,
}

#[derive(Clone)]
pub struct Program {
    pub kind: ProgramKind,
    pub id: TableId,
    /// The statement that creates it in the current database, without a definer. An event is disabled.
    pub statement: Vec<Piece>,
    /// The user and the host.
    pub definer: Option<(String, String)>,
    /// The session's variables under which it was made, each with its value.
    pub settings: Vec<(&'static str, String)>,
    /// The tables and views that it names, a trigger's own among them.
    pub relations: BTreeSet<TableId>,
    pub routines: BTreeSet<(ProgramKind, TableId)>,
    /// Every other name in it, in lower case.
    pub words: BTreeSet<String>,
    /// Each name that it sets, with the names in the value. All are in lower case.
    pub assignments: Vec<(String, BTreeSet<String>)>,
    /// Its texts, if it runs statements that it builds from them.
    pub dynamic_sql: String,
}

#[derive(Clone)]
pub enum Piece {
    Sql(String),
    /// The name of a database, which a route may change.
    Database(String),
    /// Where the clause for the definer goes.
    Definer,
}

/// One thing for a target, in the target's names.
pub struct Addition {
    /// Names it for a user, as in "the trigger shop.audit".
    pub what: String,
    /// Why the target may refuse it through no fault of the cut-over. The sink must then have it
    /// checked against the rows.
    pub doubt: Option<String>,
    pub item: Item,
}

pub enum Item {
    /// A database's default for new tables and for its routines' variables.
    Encoding(String, Encoding),
    Rule(TableId, Rule),
    Program(Program),
}

#[derive(Clone, serde::Serialize)]
pub struct Omission {
    pub what: String,
    pub reason: String,
}

/// What a sink has made of its additions.
#[derive(Default, serde::Serialize)]
pub struct Additions {
    /// Those that it has run, or would run, as its own client takes them. None for what is there already.
    pub statements: Vec<String>,
    pub left_out: Vec<Omission>,
    /// What the target should have taken, and has refused.
    pub failed: Vec<Omission>,
}

impl Additions {
    pub fn leave_out(&mut self, addition: &Addition, reason: &str) {
        self.left_out.push(Omission { what: addition.what.clone(), reason: reason.into() });
    }

    pub fn note_refusal(&mut self, addition: &Addition, refusal: String) {
        match &addition.doubt {
            Some(doubt) => {
                self.leave_out(addition, &format!("{doubt}, and the target refuses it: {refusal}"))
            }
            None => self.failed.push(Omission { what: addition.what.clone(), reason: refusal }),
        }
    }
}

impl fmt::Display for ProgramKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
