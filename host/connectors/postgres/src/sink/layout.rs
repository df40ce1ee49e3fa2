//! Which name and type each table and column gets, and whether an existing table will do.

use millrace_model::NativeType;
use millrace_model::{
    AnyKey, Column, Diagnostic, Index, IndexPart, Key, LogicalType, Options, Placement, Size,
    Table, TableId, holds, temporal,
};
use millrace_sql::Differences;
use xxhash_rust::xxh3::xxh3_64;

use super::catalog::Existing;
use super::mapping::chosen;
use crate::sql::QUOTE;
use crate::sql::string;

/// The server cuts a longer name short, with no more than a notice.
const MAX_NAME_BYTES: usize = 63;
const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) zero_dates: Misfit,
    pub(super) nul_bytes: Misfit,
    /// The type of TIME.
    times: &'static str,
    shortens_names: bool,
}

/// What to do about a kind of value that PostgreSQL's own type cannot hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Misfit {
    Error,
    /// Write another value, and count it.
    Replace,
    /// Give all such columns a type that holds it.
    Retype,
}

const ZERO_DATES: Key<Misfit> = Key::choice(
    "zero-dates",
    &[("error", Misfit::Error), ("null", Misfit::Replace), ("text", Misfit::Retype)],
)
.or("error");
const NUL_BYTES: Key<Misfit> = Key::choice(
    "nul-bytes",
    &[("error", Misfit::Error), ("replace", Misfit::Replace), ("bytea", Misfit::Retype)],
)
.or("error");
const TIMES: Key<&str> =
    Key::choice("times", &[("time", "time"), ("interval", "interval"), ("text", "text")])
        .or("time");
const SHORTENS_NAMES: Key<bool> =
    Key::choice("long-names", &[("error", false), ("shorten", true)]).or("error");

impl Layout {
    pub(super) const KEYS: &[&dyn AnyKey] = &[&ZERO_DATES, &NUL_BYTES, &TIMES, &SHORTENS_NAMES];

    pub(super) fn read(options: &Options) -> Result<Self, Diagnostic> {
        Ok(Layout {
            zero_dates: ZERO_DATES.read(options)?,
            nul_bytes: NUL_BYTES.read(options)?,
            times: TIMES.read(options)?,
            shortens_names: SHORTENS_NAMES.read(options)?,
        })
    }

    /// A name that is too long ends in a hash of the whole, so that it stays apart from others.
    pub(super) fn stored_name(self, name: &str) -> String {
        if name.len() <= MAX_NAME_BYTES {
            return name.into();
        }
        format!(
            "{}_{:08x}",
            &name[..name.floor_char_boundary(MAX_NAME_BYTES - 9)],
            xxh3_64(name.as_bytes()) as u32
        )
    }

    pub(super) fn stored_id(self, id: &TableId) -> TableId {
        TableId::new(self.stored_name(&id.database), self.stored_name(&id.table))
    }

    pub(super) fn quoted(self, name: &str) -> String {
        QUOTE.name(&self.stored_name(name))
    }

    pub(super) fn quoted_list(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        QUOTE.list(names.into_iter().map(|name| self.stored_name(name.as_ref())))
    }

    /// The type as the server's `format_type` spells it.
    pub(super) fn declared(self, column: &Column) -> String {
        match chosen(column) {
            Some(_)
                if column.data_type.encoding().is_some() && self.nul_bytes == Misfit::Retype =>
            {
                return "bytea".into();
            }
            Some(collation) if collation.starts_with(' ') => {
                return self.type_for(&column.data_type) + collation;
            }
            Some(name) => return name.into(),
            None => {}
        }
        if let Some(native) = column.native.as_ref().filter(|_| !self.retypes(&column.data_type)) {
            return native.name.clone();
        }
        match column.textual_type() {
            Some("UUID") => "uuid".into(),
            Some("INET4" | "INET6") => "inet".into(),
            _ => self.type_for(&column.data_type),
        }
    }

    /// Whether the user has chosen another type for such values than the usual one.
    fn retypes(self, data_type: &LogicalType) -> bool {
        data_type.has_date() && self.zero_dates == Misfit::Retype
            || data_type.encoding().is_some() && self.nul_bytes == Misfit::Retype
            || matches!(data_type, LogicalType::Time { .. }) && self.times != "time"
    }

    pub(super) fn type_for(self, data_type: &LogicalType) -> String {
        use LogicalType::*;
        match *data_type {
            _ if data_type.has_date() && self.zero_dates == Misfit::Retype => "text".into(),
            _ if data_type.encoding().is_some() && self.nul_bytes == Misfit::Retype => {
                "bytea".into()
            }
            Boolean => "boolean".into(),
            Year | Int { bits: 8, .. } | Int { bits: 16, signed: true } => "smallint".into(),
            Int { bits: 16 | 24, .. } | Int { bits: 32, signed: true } => "integer".into(),
            Int { bits: 64, signed: false } | Bit { width: 64 } => "numeric(20,0)".into(),
            Int { .. } | Bit { .. } => "bigint".into(),
            Float => "real".into(),
            Double => "double precision".into(),
            Decimal { precision, scale } => format!("numeric({precision},{scale})"),
            Date => "date".into(),
            DateTime { precision } => format!("timestamp({precision}) without time zone"),
            Timestamp { precision } => format!("timestamp({precision}) with time zone"),
            Time { precision } if self.times == "time" => {
                format!("time({precision}) without time zone")
            }
            Time { .. } => self.times.into(),
            Text { size: Size::Fixed(length) | Size::Varying(length), .. } => {
                format!("character varying({})", length.max(1))
            }
            Text { .. } | Enum { .. } | Set { .. } => "text".into(),
            // jsonb would respell numbers, and refuses \u0000, so a user must ask for it.
            Json => "json".into(),
            Binary { .. } | Geometry { .. } | Vector { .. } => "bytea".into(),
        }
    }

    pub(super) fn is_nullable(self, column: &Column, is_key: bool) -> bool {
        column.nullable
            || !is_key && column.data_type.has_date() && self.zero_dates == Misfit::Replace
    }

    pub(super) fn design(self, planned: &Table) -> Result<Placement, Diagnostic> {
        self.check_names(planned)?;
        let (name, schema, mut table) =
            (QUOTE.table(&self.stored_id(&planned.id)), &planned.schema, planned.in_unicode());
        let (mut definitions, mut comments, key) = (Vec::new(), Vec::new(), schema.key_columns());
        comments.extend(comment(&format!("TABLE {name}"), &schema.comment));
        for (index, (column, stored)) in
            schema.columns.iter().zip(&mut table.schema.columns).enumerate()
        {
            let (quoted, declared) =
                (self.quoted(&column.name), stored.declared.insert(self.declared(column)));
            let required =
                if self.is_nullable(column, key.contains(&index)) { "" } else { " NOT NULL" };
            definitions.push(format!("{quoted} {declared}{required}"));
            comments.extend(comment(&format!("COLUMN {name}.{quoted}"), &column.comment));
        }
        definitions.extend(
            schema
                .key
                .iter()
                .map(|_| format!("PRIMARY KEY ({})", self.quoted_list(schema.key_names()))),
        );
        let ddl = [millrace_sql::create_table(&name, &definitions, "")]
            .into_iter()
            .chain(comments)
            .collect();
        Ok(Placement::new(table, name, ddl))
    }

    fn check_names(self, table: &Table) -> Result<(), Diagnostic> {
        let refuse = |problem: String, help: &str| {
            Err(Diagnostic::new(format!("cannot create {} in PostgreSQL: {problem}", table.id))
                .help(help))
        };
        let columns = || table.schema.columns.iter().map(|column| &column.name);
        let mut names = columns().chain([&table.id.database, &table.id.table]);
        if let Some(name) =
            names.find(|name| name.len() > MAX_NAME_BYTES).filter(|_| !self.shortens_names)
        {
            let help = "set `long-names: shorten` on the sink to end such names in a hash, or rename it with a route or transform";
            return refuse(format!("it would cut `{name}` at {MAX_NAME_BYTES} bytes"), help);
        }
        if let Some(name) = columns().find(|name| SYSTEM_COLUMNS.contains(&name.as_str())) {
            return refuse(
                format!("every table has a system column `{name}`"),
                "rename the column with a transform",
            );
        }
        if table.id.database.starts_with("pg_") {
            return refuse(
                "it reserves schemas that start with `pg_`".into(),
                "give the table another name with a route",
            );
        }
        Ok(())
    }

    /// Gives `placement` the types of `existing`, and lists what stands in the way.
    pub(super) fn adopt(
        self,
        placement: &mut Placement,
        planned: &Table,
        existing: &Existing,
    ) -> Differences {
        let (mut differences, key) = (Differences::default(), planned.schema.key_columns());
        placement.exists = true;
        if !existing.relation.is_table {
            differences.add("it is not a table".into());
            return differences;
        }
        for (index, (column, stored)) in
            planned.schema.columns.iter().zip(&mut placement.table.schema.columns).enumerate()
        {
            let Some(found) = existing.column(&self.stored_name(&column.name)) else {
                differences.missing_column(&column.name);
                continue;
            };
            match self
                .taken_as(&found.declared, &column.data_type)
                .filter(|_| chosen(column).is_none())
            {
                Some(data_type) if data_type.encoding().is_none() => stored.data_type = data_type,
                Some(_) => {}
                None if found.has_type(&self.declared(column)) => {}
                None => {
                    differences.wrong_type(&column.name, &found.declared, &self.declared(column))
                }
            }
            let is_native =
                column.native.as_ref().is_some_and(|native| found.has_type(&native.name));
            stored.declared =
                Some(if is_native { &found.qualified } else { &found.declared }.clone());
            if column.nullable && !found.nullable {
                differences.not_nullable(&column.name);
            }
            if found.is_generated || found.folds && key.contains(&index) {
                let problem = if found.is_generated {
                    "is generated"
                } else {
                    "has a collation that could make one row replace another"
                };
                differences.add(format!("`{}` {problem}", column.name));
            }
        }
        let names: Vec<_> =
            planned.schema.columns.iter().map(|column| self.stored_name(&column.name)).collect();
        let unfilled = existing.columns.iter().filter(|column| {
            !column.nullable && !column.has_default && !names.contains(&column.name)
        });
        unfilled.for_each(|column| differences.unfilled_column(&column.name));

        let index =
            |columns: &[String]| Index::primary(columns.iter().map(IndexPart::whole).collect());
        let needed = planned
            .schema
            .key
            .as_ref()
            .map(|_| index(&Vec::from_iter(key.iter().map(|&column| names[column].clone()))));
        if !existing
            .keys
            .iter()
            .any(|stored_key| Index::same_key(Some(&index(&stored_key.columns)), needed.as_ref()))
        {
            // A key that the table numbers by itself does no harm to keyless rows.
            let stored_key =
                existing.primary_key().filter(|key| key.iter().any(|name| names.contains(name)));
            differences.compare_keys(stored_key.map(index).as_ref(), needed.as_ref());
        }
        differences
    }

    /// The type in which a column that is `declared` takes values of `planned`, if it holds them all.
    pub(super) fn taken_as(self, declared: &str, planned: &LogicalType) -> Option<LogicalType> {
        use LogicalType::*;
        let natural = self.type_for(planned);
        let (name, arguments) = split_type(declared);
        let (natural_name, natural_arguments) = split_type(&natural);
        let precision = arguments.first().map_or(6, |precision| *precision as u8);
        let is_wide_enough = match (&*name, &*natural_name) {
            _ if declared == natural => true,
            ("text", "character varying")
            | ("text" | "jsonb", "json")
            | ("interval", "time without time zone") => arguments.is_empty(),
            ("character varying", "character varying" | "text") => {
                arguments.is_empty()
                    || !natural_arguments.is_empty() && arguments >= natural_arguments
            }
            ("numeric", "numeric" | "bigint" | "integer" | "smallint") => arguments.is_empty(),
            ("bigint", "integer" | "smallint") | ("integer", "smallint") => true,
            _ => false,
        };
        let stored_type = match (&*name, &arguments[..]) {
            _ if is_wide_enough => return Some(planned.clone()),
            ("numeric", &[precision @ ..=65, scale]) if scale <= precision => {
                Decimal { precision: precision as u8, scale: scale as u8 }
            }
            ("real", _) => Float,
            ("double precision", _) => Double,
            ("timestamp without time zone", _) => DateTime { precision },
            ("timestamp with time zone", _) => Timestamp { precision },
            ("time without time zone", _) => Time { precision },
            _ => return None,
        };
        holds(&stored_type, planned).then_some(stored_type)
    }

    pub(super) fn as_stored(self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        if data_type.has_date() && self.zero_dates == Misfit::Replace {
            text.take_if(|text| temporal::is_zero_date(text));
        } else if let Some(text) = text
            .as_mut()
            .filter(|_| data_type.encoding().is_some() && self.nul_bytes == Misfit::Replace)
        {
            *text = without_nul(text);
        }
    }
}

pub(super) fn without_nul(text: &[u8]) -> Vec<u8> {
    text.split(|byte| *byte == 0).collect::<Vec<_>>().join("\u{FFFD}".as_bytes())
}

/// `timestamp(3) with time zone` is `timestamp with time zone` and 3.
pub(super) fn split_type(declared: &str) -> (String, Vec<u32>) {
    let Some((head, (list, tail))) =
        declared.split_once('(').and_then(|(head, rest)| Some((head, rest.split_once(')')?)))
    else {
        return (declared.into(), Vec::new());
    };
    (
        format!("{head}{tail}"),
        list.split(',').map(|number| number.parse().unwrap_or(u32::MAX)).collect(),
    )
}

/// Of a column of a placement: its source's type, if it is stored in that.
pub(super) fn stored_native(column: &Column) -> Option<&NativeType> {
    column.native.as_deref().filter(|native| column.declared.as_ref() == Some(&native.name))
}

fn comment(object: &str, text: &str) -> Option<String> {
    (!text.is_empty())
        .then(|| format!("COMMENT ON {object} IS {}", string(&text.replace('\0', "\u{FFFD}"))))
}
