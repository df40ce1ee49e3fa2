//! The part of a filter that a source can apply itself, with certainly the same result.

use millrace_model::{Comparison, Condition, Literal, LogicalType};

use crate::program::is_same_name;
use crate::syntax::{Form, Syntax};
use crate::{Field, Filter, Program};

/// For an input, the source's column that it is, with its type.
type Origins<'a> = &'a dyn Fn(usize) -> Option<(usize, LogicalType)>;

struct Translator<'a> {
    program: &'a Program,
    fields: &'a [Field],
    origins: Origins<'a>,
}

impl Filter {
    /// Holds for every row that the filter keeps. `program` is its own, over `fields`.
    pub fn condition(
        &self,
        program: &Program,
        fields: &[Field],
        origins: Origins,
    ) -> Option<Condition> {
        let translator = Translator { program, fields, origins };
        let terms = match &self.0.form {
            Form::Call(name, terms) if name == "AND" => terms,
            _ => std::slice::from_ref(&self.0),
        };
        let terms: Vec<_> = terms.iter().filter_map(|term| translator.exact(term)).collect();
        (!terms.is_empty()).then_some(Condition::All(terms))
    }
}

impl Translator<'_> {
    /// Every form here is true or false, and never NULL.
    fn exact(&self, syntax: &Syntax) -> Option<Condition> {
        let Form::Call(name, arguments) = &syntax.form else { return None };
        let each =
            |terms: &[Syntax]| terms.iter().map(|term| self.exact(term)).collect::<Option<_>>();
        Some(match (name.as_str(), &arguments[..]) {
            ("AND", terms) => Condition::All(each(terms)?),
            ("OR", terms) => Condition::Any(each(terms)?),
            ("NOT", [term]) => Condition::Not(Box::new(self.exact(term)?)),
            // MySQL takes some zero dates for NULL.
            ("IS NULL", [column]) => Condition::IsNull(
                self.column(column).filter(|(_, data_type)| !data_type.has_date())?.0,
            ),
            ("BETWEEN", [column, low, high]) => Condition::All(vec![
                self.compare(column, Comparison::AtLeast, low)?,
                self.compare(column, Comparison::AtMost, high)?,
            ]),
            ("=" | "IN", [column, values @ ..]) => {
                let (index, data_type) = self.column(column)?;
                Condition::OneOf(
                    index,
                    values.iter().map(|value| literal(value, &data_type)).collect::<Option<_>>()?,
                )
            }
            ("<", [column, value]) => self.compare(column, Comparison::Less, value)?,
            ("<=", [column, value]) => self.compare(column, Comparison::AtMost, value)?,
            (">=", [column, value]) => self.compare(column, Comparison::AtLeast, value)?,
            (">", [column, value]) => self.compare(column, Comparison::Greater, value)?,
            _ => return None,
        })
    }

    fn compare(
        &self,
        column: &Syntax,
        comparison: Comparison,
        value: &Syntax,
    ) -> Option<Condition> {
        let (index, data_type) = self.column(column)?;
        Some(Condition::Compare(index, comparison, literal(value, &data_type)?))
    }

    fn column(&self, syntax: &Syntax) -> Option<(usize, LogicalType)> {
        let Form::Name { name, is_quoted } = &syntax.form else { return None };
        let input =
            match self.program.outputs.iter().find(|output| is_same_name(&output.field.name, name))
            {
                _ if !is_quoted && crate::bind::is_function(name) => None,
                Some(output) => output.passes,
                None => self.fields.iter().position(|field| is_same_name(&field.name, name)),
            };
        (self.origins)(input?)
    }
}

/// Floats are left out, since MySQL rounds some; and dates, which it reads in its own way.
fn literal(value: &Syntax, column: &LogicalType) -> Option<Literal> {
    match (&value.form, column) {
        (Form::Number(digits), LogicalType::Int { .. } | LogicalType::Decimal { .. })
            if digits.len() <= 30 && !digits.contains(['e', 'E']) =>
        {
            let (unscaled, scale) = crate::decimal::parse(digits)?;
            // MySQL rounds a finer constant to the column's scale in some of its plans.
            let column_scale =
                if let LogicalType::Decimal { scale, .. } = column { *scale } else { 0 };
            Some(Literal::Number(
                unscaled,
                scale.try_into().ok().filter(|scale| *scale <= column_scale)?,
            ))
        }
        (Form::Text { value: text, .. }, LogicalType::Text { encoding, .. })
            if encoding.is_utf8() =>
        {
            Some(Literal::Text(text.clone()))
        }
        _ => None,
    }
}
