//! Reads a table's defaults, generated columns, checks and foreign keys from SHOW CREATE TABLE.
//!
//! That is the one place where every server has them whole, with the present AUTO_INCREMENT counter.

use millrace_model::TableId;
use millrace_model::definitions::{DefaultValue, Expression, Reference, Rule};

use super::Read;
use super::tokens::{Cursor, Spanned, Token, name_at};

pub(crate) fn rules_of(id: &TableId, shown: &str, is_mariadb: bool) -> Read<Vec<Rule>> {
    let text = Spanned::new(shown, Default::default(), is_mariadb);
    let mut options = Cursor(&text.tokens);
    while !options.0.is_empty() && !options.sees("(") {
        options.next();
    }
    let (clauses, mut next) = (options.required_group()?.clauses(), 1);
    while !options.0.is_empty() {
        match (options.eat("AUTO_INCREMENT ="), options.next()) {
            (true, Some(Token::Number(digits))) => {
                next = digits.parse().map_err(|_| options.unexpected())?
            }
            _ => continue,
        }
    }
    let mut reader = Reader { id, text: &text, is_mariadb, next, rules: Vec::new() };
    for mut clause in clauses {
        if clause.eat("CONSTRAINT") {
            reader.constraint(clause.name()?, clause)?;
        } else if let Some(Token::Name(column)) = clause.next() {
            reader.column(column, clause)?;
        }
    }
    Ok(reader.rules)
}

struct Reader<'a> {
    id: &'a TableId,
    text: &'a Spanned<'a>,
    is_mariadb: bool,
    next: u64,
    rules: Vec<Rule>,
}

impl Reader<'_> {
    /// The server prints each column's name in backticks.
    fn expression(&self, tokens: &[Token]) -> Expression {
        let names = tokens.iter().filter_map(|token| {
            if let Token::Name(name) = token { Some(name.clone()) } else { None }
        });
        Expression {
            sql: self.text.text_of(tokens).into(),
            columns: names.collect(),
            is_native: false,
        }
    }

    fn column(&mut self, column: &str, mut clause: Cursor) -> Read<()> {
        let (mut value, mut on_update) = (None, None);
        while !clause.0.is_empty() {
            if clause.eat("DEFAULT") {
                value = self.default(operand(&mut clause));
            } else if clause.eat("ON UPDATE") {
                on_update = Some(self.text.text_of(operand(&mut clause)).into());
            } else if clause.eat("AUTO_INCREMENT") {
                self.rules.push(Rule::Increment {
                    column: column.into(),
                    next: self.next,
                    sequence: None,
                });
            } else if clause.eat("GENERATED ALWAYS AS") {
                // MariaDB's `AS ROW START` has no expression.
                let Some(group) = clause.group() else { continue };
                self.rules.push(Rule::Generated {
                    column: column.into(),
                    expression: self.expression(group.0),
                    is_stored: clause.sees("STORED"),
                });
            } else if clause.sees("CHECK") {
                return self
                    .constraint(column.into(), clause)
                    .map(|()| self.add_default(column, value, on_update));
            } else {
                clause.skip();
            }
        }
        self.add_default(column, value, on_update);
        Ok(())
    }

    fn add_default(
        &mut self,
        column: &str,
        value: Option<DefaultValue>,
        on_update: Option<String>,
    ) {
        if value.is_some() || on_update.is_some() {
            self.rules.push(Rule::Default { column: column.into(), value, on_update });
        }
    }

    fn default(&self, tokens: &[Token]) -> Option<DefaultValue> {
        let sql = self.text.text_of(tokens).to_owned();
        let text = match tokens {
            [word] if word.is("NULL") => return None,
            [word, ..] if word.is("CURRENT_TIMESTAMP") => {
                return Some(DefaultValue::CurrentTime { sql });
            }
            [Token::Text(text)] => Some(text.clone()),
            [.., Token::Number(_)] => Some(sql.clone()),
            [Token::Bits { digits, radix: 2 }] => {
                u64::from_str_radix(digits, 2).ok().map(|number| number.to_string())
            }
            [.., Token::Bits { .. } | Token::Text(_)] => None,
            _ => {
                return Some(DefaultValue::Expression(
                    self.expression(Cursor(tokens).group().map_or(tokens, |inner| inner.0)),
                ));
            }
        };
        Some(DefaultValue::Literal { sql, text })
    }

    fn constraint(&mut self, name: String, mut clause: Cursor) -> Read<()> {
        let names = |clause: &mut Cursor| {
            clause
                .required_group()?
                .clauses()
                .iter_mut()
                .map(Cursor::name)
                .collect::<Read<Vec<_>>>()
        };
        if clause.eat("CHECK") {
            // In MariaDB such a name holds for one table, and in MySQL for a whole database.
            let name =
                if self.is_mariadb { format!("{:.31}_{name:.32}", self.id.table) } else { name };
            let expression = self.expression(clause.required_group()?.0);
            self.rules.push(Rule::Check {
                name,
                expression,
                is_enforced: !clause.sees("NOT ENFORCED"),
            });
        } else if clause.eat("FOREIGN KEY") {
            let columns = names(&mut clause)?;
            clause.expect("REFERENCES")?;
            let (parent, length) =
                name_at(clause.0, &self.id.database).ok_or_else(|| clause.unexpected())?;
            clause.0 = &clause.0[length..];
            let parent_columns = names(&mut clause)?;
            let actions = String::from_iter(
                clause.0.iter().filter_map(Token::name).map(|word| format!(" {word}")),
            );
            self.rules.push(Rule::ForeignKey(Reference {
                name,
                columns,
                parent,
                parent_columns,
                actions,
            }));
        }
        Ok(())
    }
}

/// A literal with its sign or introducer, a call, or whatever stands in brackets.
fn operand<'a>(clause: &mut Cursor<'a>) -> &'a [Token] {
    let start = clause.0;
    clause.eat("-");
    if clause.group().is_none()
        && let Some(Token::Word(word)) = clause.next()
    {
        if word.starts_with('_') {
            clause.skip()
        } else {
            clause.group();
        }
    }
    &start[..start.len() - clause.0.len()]
}
