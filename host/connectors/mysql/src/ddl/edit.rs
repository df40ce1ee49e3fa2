//! Applies the body of CREATE TABLE or ALTER TABLE to a schema.

use millrace_model::{
    Automatic, Column, Edit, Edited, Encoding, Index, IndexKind, LogicalType, Origin, Schema, Size,
    holds,
};

use super::column::{ColumnDefinition, Place, comment, settle};
use super::index::{self, IndexDefinition, has_name};
use super::session::Session;
use super::tokens::{Cursor, Token};
use super::{Read, constant};
use crate::catalog::choose_key;

/// Options that take one value and change nothing that a job copies.
const IDLE_OPTIONS: &[&str] = &[
    "ALGORITHM",
    "AUTOEXTEND_SIZE",
    "AUTO_INCREMENT",
    "AVG_ROW_LENGTH",
    "CHECKSUM",
    "COMPRESSION",
    "CONNECTION",
    "DATA DIRECTORY",
    "DELAY_KEY_WRITE",
    "ENCRYPTED",
    "ENCRYPTION",
    "ENGINE",
    "ENGINE_ATTRIBUTE",
    "INDEX DIRECTORY",
    "INSERT_METHOD",
    "KEY_BLOCK_SIZE",
    "LOCK",
    "MAX_ROWS",
    "MIN_ROWS",
    "PACK_KEYS",
    "PAGE_CHECKSUM",
    "PAGE_COMPRESSED",
    "PASSWORD",
    "ROW_FORMAT",
    "SECONDARY_ENGINE",
    "SECONDARY_ENGINE_ATTRIBUTE",
    "STATS_AUTO_RECALC",
    "STATS_PERSISTENT",
    "STATS_SAMPLE_PAGES",
    "STORAGE",
    "TABLESPACE",
    "TABLE_CHECKSUM",
    "TRANSACTIONAL",
    "UNION",
];
const IDLE_CLAUSES: &[&str] = &[
    "FORCE",
    "ENABLE KEYS",
    "DISABLE KEYS",
    "WITH VALIDATION",
    "WITHOUT VALIDATION",
    "START TRANSACTION",
    "SECONDARY_LOAD",
    "SECONDARY_UNLOAD",
];
/// These end a statement, and may hold commas of their own.
const LAST_CLAUSES: &[&str] = &[
    "PARTITION BY",
    "REMOVE PARTITIONING",
    "UPGRADE PARTITIONING",
    "ORDER BY",
    "DISCARD",
    "IMPORT",
    "ADD PARTITION",
    "DROP PARTITION",
    "TRUNCATE PARTITION",
    "COALESCE PARTITION",
    "REORGANIZE PARTITION",
    "EXCHANGE PARTITION",
    "ANALYZE PARTITION",
    "CHECK PARTITION",
    "OPTIMIZE PARTITION",
    "REBUILD PARTITION",
    "REPAIR PARTITION",
];

/// What follows the table's name.
pub(super) struct Definition {
    pub(super) tokens: Vec<Token>,
    pub(super) creates: bool,
    pub(super) session: Session,
}

#[derive(Default)]
pub(super) struct TableOptions {
    charset: Option<String>,
    collation: Option<String>,
    comment: Option<String>,
    /// What CONVERT TO names.
    conversion: Option<Box<TableOptions>>,
}

/// A statement's clauses. All of them name columns as they were before it, but for AFTER and new indexes.
#[derive(Default)]
struct Clauses {
    /// Each with the index of the column that it replaces.
    columns: Vec<(Option<usize>, ColumnDefinition)>,
    dropped: Vec<usize>,
    renamed: Vec<(usize, String)>,
    invisible: Vec<(String, bool)>,
    /// Each column with the words of its new default that may name columns.
    new_defaults: Vec<(String, Vec<String>)>,
    indexes: Vec<IndexDefinition>,
    dropped_indexes: Vec<String>,
    renamed_indexes: Vec<(String, String)>,
    options: TableOptions,
    /// CREATE TABLE ... SELECT as it was typed, which a log of rows never holds.
    selects: bool,
}

impl Edit for Definition {
    fn apply(&self, old: &Schema, database: Option<&Encoding>) -> Read<Option<Edited>> {
        let clauses = self.read(old)?;
        let (options, session) = (&clauses.options, &self.session);
        let conversion =
            options.conversion.as_ref().map(|target| target.encoding(session, database));
        let encoding = match options.names_encoding() {
            true => options.encoding(session, database),
            false => {
                conversion.clone().unwrap_or_else(|| old.encoding.as_ref().or(database).cloned())
            }
        };
        let Some(encoding) = encoding.filter(|_| !clauses.selects && conversion != Some(None))
        else {
            return Ok(None);
        };
        let needs_check = clauses.indexes.iter().any(|index| index.cascades)
            || clauses.columns.iter().any(|(_, column)| column.cascades);
        let (mut columns, mut origins): (Vec<_>, Vec<_>) = clauses
            .arrange(old, &encoding, conversion.flatten().as_ref(), session)?
            .into_iter()
            .unzip();

        let mut indexes = clauses.surviving_indexes(old, &columns, &origins);
        index::add(&mut indexes, clauses.indexes, &columns)?;
        for part in indexes
            .iter()
            .filter(|index| index.kind == IndexKind::Primary)
            .flat_map(|key| &key.parts)
        {
            columns
                .iter_mut()
                .filter(|column| column.is_named(&part.column))
                .for_each(|column| column.nullable = false);
        }
        self.settle_origins(old, &columns, &mut origins);
        let comment = clauses.options.comment.unwrap_or_else(|| old.comment.clone());
        let mut schema = Schema { columns, key: None, indexes, comment, encoding: Some(encoding) };
        choose_key(&mut schema);
        schema.resolve_derivations();
        Ok(Some(Edited { schema, origins, needs_check }))
    }
}

impl Definition {
    fn read(&self, old: &Schema) -> Read<Clauses> {
        let (mut cursor, mut clauses) = (Cursor(&self.tokens), Clauses::default());
        if self.creates && !cursor.sees("( SELECT") {
            cursor.group().map(|list| clauses.add_all(list, old, &self.session)).transpose()?;
        }
        while !cursor.0.is_empty() && cursor.eat_any(LAST_CLAUSES).is_none() {
            if self.creates
                && ["AS", "SELECT", "IGNORE", "REPLACE", "WITH", "TABLE", "("]
                    .iter()
                    .any(|word| cursor.sees(word))
            {
                clauses.selects = true;
                break;
            }
            if !cursor.eat(",") && !clauses.options.read(&mut cursor)? {
                clauses.read_alteration(&mut cursor, old, &self.session)?;
            }
        }
        Ok(clauses)
    }

    /// Marks the columns whose values the server may have changed on the way.
    fn settle_origins(&self, old: &Schema, columns: &[Column], origins: &mut [Origin]) {
        let mut any_retyped = false;
        for (column, origin) in columns.iter().zip(origins.iter_mut()) {
            match origin {
                Origin::Kept(index) => {
                    let before = &old.columns[*index];
                    any_retyped |=
                        before.data_type != column.data_type || before.declared != column.declared;
                    if !self.keeps_values(before, column) {
                        (*origin, any_retyped) = (Origin::Converted(*index), true);
                    }
                }
                Origin::Converted(_) => any_retyped = true,
                Origin::Constant(value) if !column.nullable && value.is_null(0) => {
                    *origin = Origin::Unknown
                }
                Origin::Constant(_) | Origin::Unknown => {}
            }
        }
        for (column, origin) in columns.iter().zip(origins).filter(|_| any_retyped) {
            if let (Some(Automatic::Expression), Origin::Kept(index)) = (column.automatic, &origin)
            {
                *origin = Origin::Converted(*index);
            }
        }
    }

    fn keeps_values(&self, old: &Column, new: &Column) -> bool {
        use LogicalType::*;
        let is_strict = self.session.settings.is_strict();
        let is_numbered =
            new.automatic == Some(Automatic::Increment) && old.automatic != new.automatic;
        let fills_nulls = old.nullable
            && !new.nullable
            && (!is_strict || matches!(new.data_type, Timestamp { .. }));
        let rounds = old.declared != new.declared
            && new
                .declared
                .as_ref()
                .is_some_and(|declared| declared.contains("UNSIGNED") || declared.contains(','));
        let holds_all = match (&old.data_type, &new.data_type) {
            (Int { .. }, Int { .. }) => is_strict || holds(&new.data_type, &old.data_type),
            (_, Float | Double | Decimal { .. }) if rounds => false,
            (
                Text { size: Size::Fixed(_), .. },
                Text { size: Size::Varying(_) | Size::Large(_), .. },
            ) if self.session.settings.pads_chars() => false,
            // A code without a character becomes `?`, and CHAR keeps its bytes in some character sets.
            (Text { encoding: from, .. }, Text { encoding: to, .. })
                if from.charset != to.charset
                    && !matches!(&*from.charset, "latin1" | "utf8mb3") =>
            {
                false
            }
            (Enum { members: from, .. }, Enum { members: to, .. }) => {
                from.iter().all(|label| to.contains(label))
            }
            (from, to) => holds(to, from),
        };
        holds_all && !is_numbered && !fills_nulls
    }
}

impl TableOptions {
    /// Says whether an option came next.
    fn read(&mut self, cursor: &mut Cursor) -> Read<bool> {
        if cursor.eat("CONVERT TO") {
            let conversion = self.conversion.insert(Box::default());
            while conversion.read_encoding(cursor)? {}
            (self.charset, self.collation) = (None, None);
        } else if cursor.eat("COMMENT") {
            self.comment = Some(comment(cursor)?);
        } else if cursor.eat_any(IDLE_OPTIONS).is_some() {
            cursor.eat("=");
            cursor.skip();
        } else {
            return Ok(cursor.eat_any(IDLE_CLAUSES).is_some() || self.read_encoding(cursor)?);
        }
        Ok(true)
    }

    pub(super) fn read_encoding(&mut self, cursor: &mut Cursor) -> Read<bool> {
        let mut ahead = *cursor;
        ahead.eat("DEFAULT");
        let Some(words) = ahead.eat_any(&["CHARACTER SET", "CHAR SET", "CHARSET", "COLLATE"])
        else {
            return Ok(false);
        };
        ahead.eat("=");
        *if words == "COLLATE" { &mut self.collation } else { &mut self.charset } =
            Some(ahead.name_or_text()?);
        *cursor = ahead;
        Ok(true)
    }

    pub(super) fn names_encoding(&self) -> bool {
        self.charset.is_some() || self.collation.is_some()
    }

    pub(super) fn encoding(
        &self,
        session: &Session,
        database: Option<&Encoding>,
    ) -> Option<Encoding> {
        match (self.charset.as_deref(), self.collation.as_deref()) {
            (Some(charset), None) if charset.eq_ignore_ascii_case("DEFAULT") => database.cloned(),
            (charset, collation) => session.encoding(charset, collation),
        }
    }
}

impl Clauses {
    fn add_all(&mut self, list: Cursor, old: &Schema, session: &Session) -> Read<()> {
        list.clauses().into_iter().try_for_each(|mut element| {
            self.add(&mut element, old, session)?;
            if element.0.is_empty() { Ok(()) } else { Err(element.unexpected()) }
        })
    }

    fn add(&mut self, cursor: &mut Cursor, old: &Schema, session: &Session) -> Read<()> {
        if index::comes_next(*cursor) {
            self.indexes.extend(IndexDefinition::read(cursor)?);
            return Ok(());
        }
        let if_absent = cursor.eat("IF NOT EXISTS");
        let column = ColumnDefinition::read(cursor, session)?;
        if !if_absent || old.position(&column.name).is_none() {
            self.define(None, column);
        }
        Ok(())
    }

    fn define(&mut self, replaces: Option<usize>, column: ColumnDefinition) {
        let kinds = [IndexKind::Primary, IndexKind::Unique]
            .into_iter()
            .filter(|kind| column.keys.contains(kind));
        self.indexes.extend(kinds.map(|kind| IndexDefinition::on(&column.name, kind)));
        self.columns.push((replaces, column));
    }

    fn read_alteration(
        &mut self,
        cursor: &mut Cursor,
        old: &Schema,
        session: &Session,
    ) -> Read<()> {
        const VERBS: &[&str] = &[
            "ADD",
            "MODIFY",
            "CHANGE",
            "DROP PRIMARY KEY",
            "DROP INDEX",
            "DROP KEY",
            "DROP CONSTRAINT",
            "DROP FOREIGN KEY",
            "DROP CHECK",
            "DROP",
            "RENAME COLUMN",
            "RENAME INDEX",
            "RENAME KEY",
            "RENAME",
            "ALTER INDEX",
            "ALTER CHECK",
            "ALTER CONSTRAINT",
            "ALTER",
        ];
        let verb = cursor.eat_any(VERBS).ok_or_else(|| cursor.unexpected())?;
        cursor.eat("COLUMN");
        let if_exists = cursor.eat("IF EXISTS");
        let find = |name: String| match old.position(&name) {
            None if !if_exists => Err(format!("the table has no column `{name}`")),
            position => Ok(position),
        };
        match verb {
            "ADD" => match cursor.group() {
                Some(list) => self.add_all(list, old, session)?,
                None => self.add(cursor, old, session)?,
            },
            "MODIFY" | "CHANGE" => {
                let name = if verb == "CHANGE" { cursor.name()? } else { cursor.clone().name()? };
                let column = ColumnDefinition::read(cursor, session)?;
                // The server lets a statement modify a column that it adds.
                let added = self
                    .columns
                    .iter()
                    .position(|(replaces, new)| replaces.is_none() && new.name == name);
                if let Some(added) = added.filter(|_| old.position(&name).is_none()) {
                    self.columns.remove(added);
                    self.define(None, column);
                } else if let Some(position) = find(name)? {
                    self.define(Some(position), column);
                }
            }
            "DROP PRIMARY KEY" => self.dropped_indexes.push("PRIMARY".into()),
            "DROP INDEX" | "DROP KEY" => self.dropped_indexes.push(cursor.name()?),
            "DROP CONSTRAINT" => {
                let name = cursor.name()?;
                let mut unique = old
                    .key
                    .iter()
                    .chain(&old.indexes)
                    .filter(|index| index.kind != IndexKind::Plain);
                self.dropped_indexes
                    .extend(unique.any(|index| has_name(index, &name)).then_some(name));
            }
            "DROP" => {
                self.dropped.extend(find(cursor.name()?)?);
                cursor.eat_any(&["RESTRICT", "CASCADE"]);
            }
            "RENAME COLUMN" | "RENAME INDEX" | "RENAME KEY" => {
                let from = cursor.name()?;
                cursor.expect("TO")?;
                match (verb, cursor.name()?) {
                    ("RENAME COLUMN", to) => {
                        self.renamed.extend(find(from)?.map(|position| (position, to)))
                    }
                    (_, to) => self.renamed_indexes.push((from, to)),
                }
            }
            "ALTER" => {
                let name = cursor.name()?;
                match cursor.eat_any(&["SET VISIBLE", "SET INVISIBLE"]) {
                    Some(words) => self.invisible.push((name, words == "SET INVISIBLE")),
                    None if cursor.eat("DROP DEFAULT") => {
                        self.new_defaults.push((name, Vec::new()))
                    }
                    None => {
                        cursor.eat("SET DEFAULT");
                        let default = cursor.clauses().first().map(|default| default.operands());
                        self.new_defaults.push((name, default.unwrap_or_default()));
                    }
                }
                cursor.skip_clause();
            }
            _ => cursor.skip_clause(),
        }
        Ok(())
    }

    /// The new columns in their order. Changed ones stay in place at first; then each that is new
    /// or moves finds its place, in the order of the statement.
    fn arrange(
        &self,
        old: &Schema,
        encoding: &Encoding,
        conversion: Option<&Encoding>,
        session: &Session,
    ) -> Read<Vec<(Column, Origin)>> {
        let define = |replaces: Option<usize>, definition: &ColumnDefinition| -> Read<_> {
            let column = definition.column(encoding, session)?;
            let origin = match replaces {
                Some(index) if column.automatic == Some(Automatic::Expression) => {
                    Origin::Converted(index)
                }
                Some(index) => Origin::Kept(index),
                None if self.new_defaults.iter().any(|(name, _)| column.is_named(name)) => {
                    Origin::Unknown
                }
                None => constant::origin(&column, definition.default.as_ref()),
            };
            Ok((column, origin))
        };
        let mut columns = Vec::new();
        for (index, column) in
            old.columns.iter().enumerate().filter(|(index, _)| !self.dropped.contains(index))
        {
            let new_name =
                self.renamed.iter().find(|(renamed, _)| *renamed == index).map(|(_, name)| name);
            columns.push(
                match self.columns.iter().find(|(replaces, _)| *replaces == Some(index)) {
                    Some((_, definition)) => define(Some(index), definition)?,
                    None => {
                        let name = new_name.unwrap_or(&column.name).clone();
                        let inputs =
                            column.derived_from.iter().filter_map(|name| old.position(name));
                        let derived_from =
                            inputs.map(|input| self.name_after(old, input)).collect();
                        (Column { name, derived_from, ..column.clone() }, Origin::Kept(index))
                    }
                },
            );
        }
        for (replaces, definition) in
            self.columns.iter().filter(|(replaces, new)| replaces.is_none() || new.place.is_some())
        {
            columns.retain(|(_, origin)| replaces.is_none() || origin.column() != *replaces);
            let position = match &definition.place {
                None => columns.len(),
                Some(Place::First) => 0,
                Some(Place::After(name)) => {
                    let before = columns.iter().position(|(column, _)| column.is_named(name));
                    before.ok_or_else(|| format!("the table has no column `{name}`"))? + 1
                }
            };
            columns.insert(position, define(*replaces, definition)?);
        }
        for (column, origin) in &mut columns {
            if let Some((_, operands)) =
                self.new_defaults.iter().find(|(name, _)| column.is_named(name))
            {
                column.derived_from.clone_from(operands);
            }
            if let Some((_, invisible)) =
                self.invisible.iter().find(|(name, _)| column.is_named(name))
            {
                column.invisible = *invisible;
            }
            if let Some(encoding) = conversion
                .filter(|to| column.data_type.encoding().is_some_and(|encoding| encoding != *to))
            {
                let is_redefined = self.columns.iter().any(|(_, new)| new.name == column.name);
                column.data_type = convert(&column.data_type, encoding, !is_redefined)?;
                *origin = origin.column().map_or(Origin::Unknown, Origin::Kept);
            }
        }
        Ok(columns)
    }

    /// What the statement calls the old column of this index.
    fn name_after(&self, old: &Schema, index: usize) -> String {
        let renamed = self.renamed.iter().find(|(renamed, _)| *renamed == index);
        let redefined = self.columns.iter().find(|(replaced, _)| *replaced == Some(index));
        let name = renamed.map(|(_, name)| name).or(redefined.map(|(_, column)| &column.name));
        name.unwrap_or(&old.columns[index].name).clone()
    }

    fn surviving_indexes(
        &self,
        old: &Schema,
        columns: &[Column],
        origins: &[Origin],
    ) -> Vec<Index> {
        let mut indexes: Vec<_> = old.key.iter().chain(&old.indexes).cloned().collect();
        indexes.retain_mut(|index| {
            let is_dropped = self.dropped_indexes.iter().any(|name| has_name(index, name));
            if let Some((_, to)) =
                self.renamed_indexes.iter().find(|(from, _)| has_name(index, from))
            {
                index.name.clone_from(to);
            }
            index.parts.retain_mut(|part| {
                if part.expression {
                    return true;
                }
                // A column that is dropped and added again under its name stays in its indexes, at its old length.
                let position = old.position(&part.column);
                let successor =
                    origins.iter().position(|origin| origin.column() == position).or_else(|| {
                        let is_new = |index: &usize| origins[*index].column().is_none();
                        columns
                            .iter()
                            .position(|column| column.is_named(&part.column))
                            .filter(is_new)
                    });
                let replaced =
                    position.filter(|_| !origins.iter().any(|origin| origin.column() == position));
                part.prefix =
                    part.prefix.or_else(|| index::whole_length(&old.columns[replaced?].data_type));
                successor.map(|position| &columns[position]).is_some_and(|column| {
                    part.column.clone_from(&column.name);
                    index::fit_prefix(part, column);
                    true
                })
            });
            !is_dropped && !index.parts.is_empty()
        });
        indexes
    }
}

/// With `grows`, a TEXT column becomes large enough for as many characters as before.
fn convert(data_type: &LogicalType, to: &Encoding, grows: bool) -> Read<LogicalType> {
    let encoding = to.clone();
    Ok(match data_type.clone() {
        LogicalType::Text { size: Size::Large(bytes), encoding: from } if grows => {
            let needed = u64::from(bytes / from.max_char_bytes()) * u64::from(to.max_char_bytes());
            settle(LogicalType::Text { size: Size::large(needed), encoding })
        }
        LogicalType::Text { size, .. } => settle(LogicalType::Text { size, encoding }),
        _ if to.charset == "binary" => return Err("a binary ENUM or SET is not supported".into()),
        LogicalType::Enum { members, .. } => LogicalType::Enum { members, encoding },
        LogicalType::Set { members, .. } => LogicalType::Set { members, encoding },
        other => other,
    })
}
