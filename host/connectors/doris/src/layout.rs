//! How a table is stored.

use millrace_model::temporal::is_zero_date;
use millrace_model::{
    Column, Diagnostic, LogicalType, Size, Table, TableId, Value, ZeroDates, extremes,
};
use millrace_sql::Differences;

use crate::kind::{self, Kind, LONGEST_TEXT, literal};
use crate::{Dialect, QUOTE};

const DORIS_VARCHAR_BYTES: u32 = 65533;

pub(crate) struct Layout {
    pub(crate) dialect: Dialect,
    pub(crate) zero_dates: ZeroDates,
    pub(crate) buckets: Option<u32>,
    /// StarRocks has a limit.
    pub(crate) most_key_bytes: Option<usize>,
    pub(crate) properties: Vec<(String, String)>,
}

/// A table as the server has it, or will.
#[derive(Clone)]
pub(crate) struct Stored {
    /// The key's come first.
    pub(crate) columns: Vec<Field>,
    /// It sums or otherwise merges rows of the same key.
    pub(crate) aggregates: bool,
}

#[derive(Clone)]
pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    pub(crate) declared: String,
    pub(crate) nullable: bool,
    pub(crate) is_key: bool,
    pub(crate) comment: String,
    /// The text of its default.
    pub(crate) default: Option<String>,
}

impl Stored {
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        self.columns.iter().find(|field| field.name.to_lowercase() == name.to_lowercase())
    }

    pub(crate) fn key(&self) -> Vec<String> {
        self.columns.iter().filter(|field| field.is_key).map(|field| field.name.clone()).collect()
    }

    pub(crate) fn has_key_of(&self, other: &Stored) -> bool {
        self.key().len() == other.key().len()
            && other.key().iter().all(|name| self.field(name).is_some_and(|field| field.is_key))
    }
}

impl Field {
    pub(crate) fn new(name: &str, kind: Kind, is_key: bool) -> Self {
        Field {
            name: name.into(),
            kind,
            declared: kind.to_string(),
            nullable: !is_key,
            is_key,
            comment: String::new(),
            default: None,
        }
    }

    /// A condition. A number in quotes could be compared as a double.
    pub(crate) fn equals(&self, text: Option<&str>) -> String {
        let is_number = matches!(self.kind, Kind::Boolean | Kind::Int(_) | Kind::Decimal(..));
        let bare = text.filter(|text| {
            is_number && text.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte))
        });
        format!("{} = {}", QUOTE.name(&self.name), bare.map_or_else(|| literal(text), String::from))
    }

    pub(crate) fn definition(&self, default: Option<&str>) -> String {
        let default =
            default.map(|text| format!(" DEFAULT {}", literal(Some(text)))).unwrap_or_default();
        let comment = if self.comment.is_empty() {
            String::new()
        } else {
            format!(" COMMENT {}", literal(Some(&self.comment)))
        };
        format!(
            "{} {} {}NULL{default}{comment}",
            QUOTE.name(&self.name),
            self.declared,
            if self.nullable { "" } else { "NOT " }
        )
    }
}

impl Layout {
    pub(crate) fn nulls_zero_dates(&self) -> bool {
        self.zero_dates == ZeroDates::Null
    }

    /// Lengths are in bytes, of which a character takes up to four.
    pub(crate) fn text_kind(&self, bytes: u64, is_key: bool) -> Kind {
        match self.dialect {
            Dialect::Doris if bytes > DORIS_VARCHAR_BYTES.into() && !is_key => Kind::String,
            Dialect::Doris => Kind::Text(bytes.clamp(1, DORIS_VARCHAR_BYTES.into()) as u32),
            Dialect::StarRocks => Kind::Text(bytes.clamp(1, LONGEST_TEXT.into()) as u32),
        }
    }

    fn kind(&self, data_type: &LogicalType, is_key: bool) -> Kind {
        use LogicalType::*;
        let (text, is_doris) =
            (|bytes: u64| self.text_kind(bytes, is_key), self.dialect == Dialect::Doris);
        match *data_type {
            _ if data_type.has_date() && self.zero_dates == ZeroDates::Text => text(26),
            Boolean => Kind::Boolean,
            Int { bits, signed } => Kind::Int((bits + u8::from(!signed)).next_power_of_two()),
            Bit { width } => Kind::Int((width + 1).next_power_of_two().max(8)),
            Year => Kind::Int(16),
            // No key can have these types.
            Float | Double if is_key => text(400),
            Decimal { precision, .. } if precision > 38 || is_key && !is_doris => {
                text(u64::from(precision) + 3)
            }
            Float => Kind::Float,
            Double => Kind::Double,
            Decimal { precision, scale } => Kind::Decimal(precision, scale),
            Date => Kind::Date,
            DateTime { precision } | Timestamp { precision } => {
                Kind::DateTime(if is_doris { precision } else { 6 })
            }
            Time { .. } => text(17),
            Text {
                size: Size::Fixed(length) | Size::Varying(length) | Size::Large(length),
                ..
            } => text(4 * u64::from(length)),
            Binary { size } => text(4 * u64::from(size.length()).div_ceil(3)),
            Enum { ref members, .. } => {
                text(members.iter().map(|member| member.len() as u64).max().unwrap_or(1))
            }
            Set { ref members, .. } => {
                text(members.iter().map(|member| member.len() as u64 + 1).sum())
            }
            Json | Geometry { .. } | Vector { .. } => text(u64::MAX),
        }
    }

    pub(crate) fn field(&self, column: &Column, is_key: bool) -> Field {
        let mut field = Field {
            comment: column.comment.clone(),
            ..Field::new(&column.name, self.kind(&column.data_type, is_key), is_key)
        };
        if self.dialect == Dialect::StarRocks && matches!(field.kind, Kind::DateTime(_)) {
            field.declared = "DATETIME".into();
        }
        field
    }

    pub(crate) fn design(&self, Table { id, schema }: &Table) -> Result<Stored, Diagnostic> {
        if let Some(column) = schema
            .columns
            .iter()
            .find(|column| column.name == "__op" || column.name.starts_with("__DORIS_"))
        {
            return Err(Diagnostic::new(format!(
                "{id} has a column `{}`, whose name the server keeps for itself",
                column.name
            ))
            .help("rename it with a transform"));
        }
        let key = schema.key_columns();
        let is_float = |column: &Column| self.kind(&column.data_type, false).is_float();
        // With only floats to sort by, the first becomes text, as in a key.
        let lacks_sort_key = self.dialect == Dialect::StarRocks
            && key.is_empty()
            && schema.columns.iter().all(is_float);
        let rest = (0..schema.columns.len()).filter(|index| !key.contains(index));
        let columns =
            key.iter().copied().chain(rest).map(|index| match lacks_sort_key && index == 0 {
                true => {
                    Field { is_key: false, nullable: true, ..self.field(&schema.columns[0], true) }
                }
                false => self.field(&schema.columns[index], key.contains(&index)),
            });
        Ok(Stored { columns: columns.collect(), aggregates: false })
    }

    pub(crate) fn create(&self, id: &TableId, table: &Stored) -> String {
        self.create_with(id, table, self.properties.iter())
    }

    pub(crate) fn create_with<'a>(
        &self,
        id: &TableId,
        table: &Stored,
        properties: impl Iterator<Item = &'a (String, String)>,
    ) -> String {
        let (key, is_doris) = (QUOTE.list(table.key()), self.dialect == Dialect::Doris);
        let mut columns = table.columns.clone();
        // StarRocks sorts a table without a key by its first column, which cannot be a float.
        if !is_doris && let Some(sortable) = columns.iter().position(|field| !field.kind.is_float())
        {
            columns[..=sortable].rotate_right(1);
        }
        let mut properties = Vec::from_iter(properties.map(|(key, value)| (&**key, &**value)));
        let mut clauses = match (key.is_empty(), is_doris) {
            (true, _) => "\nDISTRIBUTED BY RANDOM".into(),
            (false, true) => format!("\nUNIQUE KEY({key})\nDISTRIBUTED BY HASH({key})"),
            (false, false) => format!("\nPRIMARY KEY({key})\nDISTRIBUTED BY HASH({key})"),
        };
        clauses.extend(
            self.buckets
                .map(|count| format!(" BUCKETS {count}"))
                .or(is_doris.then(|| " BUCKETS AUTO".into())),
        );
        let model = if key.is_empty() {
            "enable_duplicate_without_keys_by_default"
        } else {
            "enable_unique_key_merge_on_write"
        };
        for usual in [model, "light_schema_change"].into_iter().filter(|_| is_doris) {
            properties
                .extend(properties.iter().all(|(key, _)| *key != usual).then_some((usual, "true")));
        }
        let properties = Vec::from_iter(
            properties
                .iter()
                .map(|(key, value)| format!("{} = {}", literal(Some(key)), literal(Some(value)))),
        );
        clauses.extend(
            (!properties.is_empty()).then(|| format!("\nPROPERTIES ({})", properties.join(", "))),
        );
        millrace_sql::create_table(
            &QUOTE.table(id),
            &Vec::from_iter(columns.iter().map(|field| field.definition(None))),
            &clauses,
        )
    }

    /// Refuses a table that cannot hold the rows, and otherwise gives warnings. Text is measured as it comes.
    pub(crate) fn adopt(
        &self,
        planned: &Table,
        actual: &Stored,
        location: &str,
    ) -> Result<Vec<String>, Diagnostic> {
        let (needed, mut differences) = (self.design(planned)?, Differences::default());
        for field in &needed.columns {
            let may_be_null =
                planned.schema.column(&field.name).is_some_and(|column| column.nullable);
            match actual.field(&field.name) {
                None => differences.missing_column(&field.name),
                Some(stored)
                    if !stored.kind.holds(field.kind)
                        && stored.kind.most_bytes().and(field.kind.most_bytes()).is_none() =>
                {
                    differences.wrong_type(&stored.name, &stored.declared, &field.declared)
                }
                Some(stored) if may_be_null && !stored.nullable => {
                    differences.not_nullable(&stored.name)
                }
                Some(_) => {}
            }
        }
        if actual.aggregates {
            differences.add("it aggregates rows".into());
        } else if !actual.has_key_of(&needed) {
            differences.add(format!(
                "it has key ({}), but the rows have ({})",
                actual.key().join(", "),
                needed.key().join(", ")
            ));
        }
        let mut warnings = Vec::new();
        for stored in actual.columns.iter().filter(|stored| needed.field(&stored.name).is_none()) {
            match stored.nullable {
                true => warnings.push(format!("{} has a column `{}` of its own, which is NULL in each row that the job writes", planned.id, stored.name)),
                false => differences.unfilled_column(&stored.name),
            }
        }
        differences.refuse_if_any(&format!("{} in {location}", planned.id)).map(|()| warnings)
    }

    /// Measures a key's texts as StarRocks encodes them. If they are too long, says why, with advice.
    pub(crate) fn check_key(
        &self,
        table: &Stored,
        key: &[Option<String>],
    ) -> Result<(), (String, &'static str)> {
        let Some(most) = self.most_key_bytes else { return Ok(()) };
        let fields = table.columns.iter().filter(|field| field.is_key);
        let parts = fields.zip(key).enumerate().map(|(index, (field, text))| {
            let text = text.as_deref().unwrap_or_default();
            match field.kind {
                Kind::Boolean => 1,
                Kind::Int(bits) => usize::from(bits / 8),
                Kind::Date => 4,
                Kind::DateTime(_) => 8,
                _ if index + 1 == key.len() => text.len(),
                // A text before another part has its zeros escaped, and two at its end.
                _ => text.len() + text.matches('\0').count() + 2,
            }
        });
        match parts.sum::<usize>() {
            bytes if bytes > most => Err((
                format!("has a key of {bytes} bytes, where StarRocks takes {most}"),
                "raise the backends' `primary_key_limit_size`, and set the sink's `primary-key-limit-size` to the same",
            )),
            _ => Ok(()),
        }
    }

    /// A value's text for `field`, or why there is none with advice.
    pub(crate) fn cell(
        &self,
        value: Value,
        field: &Field,
    ) -> Result<Option<String>, (String, &'static str)> {
        let Some(text) = kind::text(value) else { return Ok(None) };
        match (field.kind, value) {
            (Kind::Date | Kind::DateTime(_), _) if is_zero_date(text.as_bytes()) => {
                match self.nulls_zero_dates() && field.nullable {
                    true => Ok(None),
                    false => Err((
                        "the server cannot store".into(),
                        "set `zero-dates: text` on the sink, or outside keys `zero-dates: null`",
                    )),
                }
            }
            (_, Value::Float(float)) if !float.is_finite() => {
                Err(("the server cannot store".into(), extremes::ADVICE_FOR_FLOATS))
            }
            (kind, _) if kind.most_bytes().is_some_and(|most| text.len() > most as usize) => Err((
                format!(
                    "takes {} bytes, more than the target's {} holds",
                    text.len(),
                    field.declared
                ),
                millrace_sql::MAKE_ROOM,
            )),
            _ => Ok(Some(text)),
        }
    }
}
