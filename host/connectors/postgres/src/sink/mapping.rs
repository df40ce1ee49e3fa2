//! The types that a user has chosen for some columns in place of the usual ones.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use millrace_model::{
    AnyKey, Column, Diagnostic, Key, LogicalType, Options, Schema, Table, TableId,
};

/// ICU compares letters alone at the first level, and accents too at the second.
const COLLATIONS: [(&str, &str); 2] =
    [(" COLLATE _millrace.ai_ci", "level1"), (" COLLATE _millrace.as_ci", "level2")];
pub(super) const BY_NAME: &str = "column-types.*";
pub(super) const KEYS: &[&dyn AnyKey] = &[&JSON, &FLAGS, &CASELESS];
const JSON: Key<Choice> =
    Key::choice("types.json", &[("json", Choice::Usual), ("jsonb", Choice::Jsonb)]).or("json");
const FLAGS: Key<Choice> =
    Key::choice("types.tinyint1", &[("smallint", Choice::Usual), ("boolean", Choice::Boolean)])
        .or("smallint");
const CASELESS: Key<Choice> = Key::choice(
    "types.case-insensitive",
    &[("text", Choice::Usual), ("collation", Choice::Collation), ("citext", Choice::Citext)],
)
.or("text");

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Usual,
    Jsonb,
    Boolean,
    Collation,
    Citext,
}

struct NamedColumn {
    key: String,
    /// Either part may be `*`.
    table: TableId,
    column: String,
    choice: Choice,
    has_matched: AtomicBool,
}

pub(super) struct Mapping {
    json: Choice,
    flags: Choice,
    caseless: Choice,
    named: Vec<NamedColumn>,
}

/// For `init`: each key with the value that it offers, and what that does.
pub(super) fn offers(schema: &Schema) -> Vec<(&'static str, &'static str, &'static str)> {
    let offers = [
        (is_json as fn(&Column) -> bool, (JSON.name, "jsonb", "store JSON as jsonb")),
        (
            is_flag,
            (
                FLAGS.name,
                "boolean",
                "store TINYINT(1) as boolean, and refuse other values than 0 and 1",
            ),
        ),
        (is_caseless, (CASELESS.name, "citext", "store case-insensitive text as citext")),
    ];
    offers
        .into_iter()
        .filter(|(suits, _)| schema.columns.iter().any(suits))
        .map(|(_, offer)| offer)
        .collect()
}

fn is_json(column: &Column) -> bool {
    column.data_type == LogicalType::Json
}

fn is_flag(column: &Column) -> bool {
    column.declared.as_ref().is_some_and(|declared| declared.starts_with("TINYINT(1)"))
}

fn is_caseless(column: &Column) -> bool {
    column.data_type.encoding().is_some_and(|encoding| encoding.collation.ends_with("_ci"))
}

/// What [`Mapping::apply`] has chosen: a type, or a clause that follows the usual one.
pub(super) fn chosen(column: &Column) -> Option<&str> {
    let is_chosen = |text: &&str| {
        ["jsonb", "boolean", "citext"].contains(text)
            || COLLATIONS.iter().any(|(clause, _)| clause == text)
    };
    column.declared.as_deref().filter(is_chosen)
}

/// The statements that must come before a column of one of these types.
pub(super) fn prerequisites<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    has_own_schema: bool,
) -> Vec<String> {
    let (used, mut statements) =
        (Vec::from_iter(columns.into_iter().filter_map(chosen)), Vec::new());
    statements
        .extend(used.contains(&"citext").then(|| "CREATE EXTENSION IF NOT EXISTS citext".into()));
    for (clause, level) in COLLATIONS.into_iter().filter(|(clause, _)| used.contains(clause)) {
        statements
            .extend((!has_own_schema).then(|| "CREATE SCHEMA IF NOT EXISTS _millrace".into()));
        let name = clause.trim_start_matches(" COLLATE ");
        statements.push(format!("CREATE COLLATION IF NOT EXISTS {name} (provider = icu, locale = 'und-u-ks-{level}', deterministic = false)"));
    }
    statements
}

impl Mapping {
    pub(super) fn read(options: &Options) -> Result<Self, Diagnostic> {
        let prefix = BY_NAME.trim_end_matches('*');
        let named = options.clone().take_prefixed(prefix).into_iter().map(|setting| {
            let choices = [("jsonb", Choice::Jsonb), ("boolean", Choice::Boolean), ("collation", Choice::Collation), ("citext", Choice::Citext), ("default", Choice::Usual)];
            let choice = options.required_choice(&setting.key, &choices)?;
            let names = setting.key[prefix.len()..].split_once('.').and_then(|(database, rest)| Some((database, rest.rsplit_once('.')?)));
            let Some((database, (table, column))) = names else {
                let error = Diagnostic::new(format!("`{}` does not name a column", setting.key));
                return Err(error.help("write `column-types.DATABASE.TABLE.COLUMN`, with `*` for any database or table").at(setting.key_location));
            };
            let (table, column) = (TableId::new(database, table), column.into());
            Ok(NamedColumn { key: setting.key.clone(), table, column, choice, has_matched: false.into() })
        });
        let named = named.collect::<Result<_, _>>()?;
        Ok(Mapping {
            json: JSON.read(options)?,
            flags: FLAGS.read(options)?,
            caseless: CASELESS.read(options)?,
            named,
        })
    }

    /// Notes each choice in [`Column::declared`]. Gives a warning for each named column that cannot have its type.
    pub(super) fn apply(&self, id: &TableId, schema: &mut Schema) -> Vec<String> {
        let (key, mut warnings) = (schema.key_columns(), Vec::new());
        for (index, column) in schema.columns.iter_mut().enumerate() {
            let matching =
                Vec::from_iter(self.named.iter().filter(|named| named.matches(id, column)));
            matching.iter().for_each(|named| named.has_matched.store(true, Relaxed));
            let kinds = [
                (is_json(column), self.json),
                (is_flag(column), self.flags),
                (is_caseless(column), self.caseless),
            ];
            let by_kind =
                kinds.into_iter().find_map(|(is_of_kind, choice)| is_of_kind.then_some(choice));
            let Some(choice) = matching.first().map(|named| named.choice).or(by_kind) else {
                continue;
            };
            if choice == Choice::Usual && !matching.is_empty() {
                column.native = None;
            }
            match declaration(choice, column, key.contains(&index)) {
                Ok(declared) => {
                    column.declared = declared.map(String::from).or(column.declared.take())
                }
                Err(why) => warnings.extend(matching.first().map(|named| {
                    format!("`{}` does not apply to {id}.{}, {why}", named.key, column.name)
                })),
            }
        }
        warnings
    }

    pub(super) fn applied(&self, table: &Table) -> (Table, Vec<String>) {
        let mut table = table.clone();
        let warnings = self.apply(&table.id, &mut table.schema);
        (table, warnings)
    }

    /// A warning for each name that no table has had so far.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = String> {
        let unmatched = self.named.iter().filter(|named| !named.has_matched.load(Relaxed));
        unmatched.map(|named| {
            format!("`{}` names no column of a target that this run writes", named.key)
        })
    }
}

impl NamedColumn {
    fn matches(&self, id: &TableId, column: &Column) -> bool {
        let TableId { database, table } = &self.table;
        column.is_named(&self.column)
            && (database == "*" || *database == id.database)
            && (table == "*" || *table == id.table || self.table.shadow().table == id.table)
    }
}

/// The error says why the column cannot have it.
fn declaration(
    choice: Choice,
    column: &Column,
    is_key: bool,
) -> Result<Option<&'static str>, &'static str> {
    let collation = column
        .data_type
        .encoding()
        .filter(|_| column.textual_type().is_none())
        .map(|encoding| &encoding.collation);
    match (choice, collation) {
        (Choice::Usual, _) => Ok(None),
        (Choice::Jsonb, _) if is_json(column) => Ok(Some("jsonb")),
        (Choice::Jsonb, _) => Err("which is not JSON"),
        (Choice::Boolean, _)
            if matches!(
                column.data_type,
                LogicalType::Int { .. } | LogicalType::Bit { .. } | LogicalType::Boolean
            ) =>
        {
            Ok(Some("boolean"))
        }
        (Choice::Boolean, _) => Err("which is no integer"),
        (_, None) => Err("which is not text"),
        // PostgreSQL takes some texts for equal that MySQL keeps apart, so one row could replace another.
        _ if is_key => Err("which is part of the key"),
        (Choice::Citext, _) => Ok(Some("citext")),
        (Choice::Collation, Some(name)) => {
            Ok(Some(COLLATIONS[usize::from(name.contains("_as_"))].0))
        }
    }
}
