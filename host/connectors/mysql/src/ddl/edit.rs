//! Applies the body of CREATE TABLE or ALTER TABLE to a schema.

use millrace_model::{
    Automatic, Column, Edit, Edited, Encoding, IndexKind, LogicalType, Origin, Schema, Size,
    Versioning, holds,
};

use super::arrangement::Clauses;
use super::column::ColumnDefinition;
use super::index::{self, IndexDefinition, has_name};
use super::session::Session;
use super::tokens::{Cursor, Token};
use super::{Read, foreign_key};
use crate::catalog::choose_key;

/// These end a statement, and may hold commas of their own.
const LAST_CLAUSES: &[&str] = &[
    "PARTITION BY",
    "REMOVE PARTITIONING",
    "UPGRADE PARTITIONING",
    "ORDER BY",
    "CONVERT PARTITION",
    "CONVERT TABLE",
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
        let (mut columns, mut origins): (Vec<_>, Vec<_>) = clauses
            .arrange(old, &encoding, conversion.flatten().as_ref(), session)?
            .into_iter()
            .unzip();

        let mut indexes = clauses.surviving_indexes(old, &columns, &origins);
        index::add(&mut indexes, clauses.indexes, &columns)?;
        for index in &mut indexes {
            index::settle_hashing(index, &columns, session.dialect.is_mariadb);
        }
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
        let versioning =
            old.versioning.clone().or(clauses.options.is_versioned.then_some(Versioning::Hidden));
        let mut schema = Schema {
            columns,
            key: None,
            indexes,
            comment,
            encoding: Some(encoding),
            versioning,
            identity: None,
        };
        choose_key(&mut schema);
        schema.resolve_derivations();
        Ok(Some(Edited { schema, origins }))
    }

    fn changes_cascades(&self) -> bool {
        foreign_key::changes_cascades(Cursor(&self.tokens))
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
                && !cursor.sees("WITH SYSTEM")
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
            _ if old.textual_type() != new.textual_type() => false,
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
        if cursor.eat_any(&["ADD SYSTEM VERSIONING", "DROP SYSTEM VERSIONING"]).is_some() {
            return Err("system versioning changes the rows that the binlog has".into());
        }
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
}
