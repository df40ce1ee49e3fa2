//! One call in an expression: checks and converts its arguments, and makes its node.

use std::sync::{Arc, Mutex, PoisonError};

use arrow_buffer::i256;

use super::cast;
use crate::kernel::{Call, Context, Exact, Kernel, Refusal, kernel};
use crate::mistake::{Mistake, Result};
use crate::node::{Kind, Node};
use crate::{Clock, Fraction, Settings, Spot, Type, Variance, decimal};

pub(super) const TOO_MANY_DIGITS: &Refusal = &Refusal::null_in_flink(
    "the result has more digits than its DECIMAL type",
    "`CAST` it to a type that holds it; without `transform.decimal.precision.mode`, a decimal may have 65 digits",
);

pub(crate) struct CallSite<'a> {
    pub(crate) name: &'a str,
    pub(crate) at: Spot,
    pub(crate) arguments: Vec<Node>,
    pub(crate) settings: &'a Settings,
    pub(crate) is_guarded: bool,
}

/// What a function takes in one place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Want {
    Any,
    Boolean,
    Integer,
    Number,
    /// Numbers, booleans and times become their text.
    Text,
    Bytes,
    /// A date, a time or a timestamp. Text is read as a timestamp.
    Temporal,
}

type Compile<T> = Box<dyn Fn(&str) -> Result<T, String> + Send + Sync>;

/// A pattern, a format or a zone: compiled once if it is a constant, and otherwise whenever it changes.
pub(super) struct Prepared<T> {
    fixed: Option<T>,
    compile: Compile<T>,
    last: Mutex<Option<(String, Arc<T>)>>,
}

impl<T> Prepared<T> {
    #[inline]
    pub(super) fn with<R>(&self, text: &str, apply: impl FnOnce(&T) -> Exact<R>) -> Exact<R> {
        const INVALID: &Refusal = &Refusal::null_in_flink(
            "a pattern, format or zone that comes from the row is not valid",
            "mend the row, or test for it with `CASE`",
        );
        if let Some(fixed) = &self.fixed {
            return apply(fixed);
        }
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let compiled = match last.as_ref().filter(|(last_text, _)| last_text == text) {
            Some((_, compiled)) => compiled.clone(),
            None => last
                .insert((text.into(), Arc::new((self.compile)(text).map_err(|_| INVALID)?)))
                .1
                .clone(),
        };
        apply(&compiled)
    }
}

impl<'a> CallSite<'a> {
    /// A helper call that is part of this one.
    pub(super) fn inner(&self, at: Spot, arguments: Vec<Node>) -> CallSite<'a> {
        CallSite { at, arguments, ..*self }
    }

    pub(super) fn type_of(&self, index: usize) -> &Type {
        self.arguments.get(index).map_or(&Type::Null, |argument| &argument.data_type)
    }

    pub(super) fn takes(&mut self, required: &[Want], optional: &[Want]) -> Result<()> {
        let (least, most) = (required.len(), required.len() + optional.len());
        if !(least..=most).contains(&self.arguments.len()) {
            let count =
                if least == most { least.to_string() } else { format!("{least} to {most}") };
            let noun = if most == 1 { "argument" } else { "arguments" };
            return Err(self.at.mistake(format!(
                "{} takes {count} {noun}, not {}",
                self.title(),
                self.arguments.len()
            )));
        }
        let wanted =
            std::mem::take(&mut self.arguments).into_iter().zip(required.iter().chain(optional));
        self.arguments =
            wanted.map(|(node, want)| self.coerce(node, *want)).collect::<Result<_>>()?;
        Ok(())
    }

    /// At least `least` arguments, all of one kind.
    pub(super) fn takes_many(&mut self, least: usize, want: Want) -> Result<()> {
        if self.arguments.len() < least {
            return Err(self.at.mistake(format!("{} needs more arguments", self.title())));
        }
        self.takes(&vec![want; self.arguments.len()], &[])
    }

    /// Supplies argument `index` if it is left out.
    pub(super) fn or(&mut self, index: usize, default: impl FnOnce(Spot) -> Node) {
        self.arguments.extend((self.arguments.len() == index).then(|| default(self.at)));
    }

    pub(super) fn or_text(&mut self, index: usize, default: &str) {
        self.or(index, |at| Node::text(default, at));
    }

    pub(super) fn or_integer(&mut self, index: usize, default: i64) {
        self.or(index, |at| Node::integer(default, at));
    }

    fn title(&self) -> String {
        if self.name.starts_with("the ") { self.name.into() } else { format!("`{}`", self.name) }
    }

    pub(super) fn misfit(&self, node: &Node, wanted: &str) -> Mistake {
        node.at.mistake(format!(
            "{} needs {wanted} here, and this is {}",
            self.title(),
            node.data_type
        ))
    }

    pub(crate) fn coerce(&self, node: Node, want: Want) -> Result<Node> {
        let given = &node.data_type;
        let (to, wanted) = match want {
            Want::Any => return Ok(node),
            // Flink CDC reads TINYINT(1) as a boolean.
            Want::Boolean => (
                matches!(given, Type::Null | Type::Boolean | Type::Int(8)).then_some(Type::Boolean),
                "a condition",
            ),
            Want::Integer => (
                matches!(given, Type::Null | Type::Int(_) | Type::Decimal { scale: 0, .. })
                    .then_some(Type::BIGINT),
                "a whole number",
            ),
            Want::Number if given.is_number() => return Ok(node),
            Want::Number => ((*given == Type::Null).then_some(Type::INT), "a number"),
            Want::Text => (
                (!matches!(given, Type::Bytes(_)) && !given.is_nested()).then_some(Type::Text),
                "text",
            ),
            Want::Bytes => {
                (matches!(given, Type::Null | Type::Bytes(_)).then_some(Type::BYTES), "bytes")
            }
            Want::Temporal if given.is_temporal() => return Ok(node),
            Want::Temporal => (
                matches!(given, Type::Null | Type::Text)
                    .then_some(Type::Timestamp(Clock::Plain, Fraction::of(6))),
                "a date or time",
            ),
        };
        match to {
            Some(to) => self.converted(node, &to),
            None if want == Want::Boolean => {
                Err(self.misfit(&node, wanted).help("compare it with something"))
            }
            None => Err(self.misfit(&node, wanted).help("convert it with `CAST`")),
        }
    }

    /// By a cast that the user did not write, which never changes a value.
    pub(super) fn converted(&self, node: Node, to: &Type) -> Result<Node> {
        if node.data_type == *to {
            return Ok(node);
        }
        let kernel = cast::kernel(&node.data_type, to, cast::Manner::Implied, &self.settings.zone)
            .ok_or_else(|| self.misfit(&node, &to.to_string()))?;
        let is_required = node.is_required;
        Ok(Node { is_required, ..self.inner(node.at, vec![node]).gives(to.clone(), kernel)? })
    }

    pub(super) fn convert(&mut self, index: usize, to: &Type) -> Result<()> {
        let node = std::mem::replace(&mut self.arguments[index], Node::null(self.at));
        self.arguments[index] = self.converted(node, to)?;
        Ok(())
    }

    /// Converts some arguments to the type that holds them all.
    pub(super) fn unify(&mut self, indices: impl Iterator<Item = usize> + Clone) -> Result<Type> {
        let most = self.settings.decimal_digits;
        self.unify_by(indices, |common, next| common.unify(next, most))
    }

    pub(super) fn unify_by(
        &mut self,
        mut indices: impl Iterator<Item = usize> + Clone,
        unify: impl Fn(&Type, &Type) -> Option<Type>,
    ) -> Result<Type> {
        let common = indices.clone().map(|index| &self.arguments[index]).try_fold(
            Type::Null,
            |common, node| {
                unify(&common, &node.data_type).ok_or_else(|| {
                    self.misfit(node, &format!("something that goes with {common}"))
                        .help("convert one of them with `CAST`")
                })
            },
        )?;
        indices.try_for_each(|index| self.convert(index, &common))?;
        Ok(common)
    }

    /// `what` names argument `index`, which is text.
    pub(super) fn prepare<T>(
        &self,
        index: usize,
        what: &str,
        compile: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Result<Prepared<T>> {
        let node = &self.arguments[index];
        let fixed =
            node.as_text().map(&compile).transpose().map_err(|reason| {
                node.at.mistake(format!("this is not a valid {what}: {reason}"))
            })?;
        Ok(Prepared { fixed, compile: Box::new(compile), last: Mutex::default() })
    }

    /// Constant arguments give a constant.
    pub(super) fn gives(self, data_type: Type, kernel: Kernel) -> Result<Node> {
        if let Some(arguments) = self
            .arguments
            .iter()
            .map(|argument| argument.as_constant().cloned())
            .collect::<Option<Vec<_>>>()
        {
            // What only a lossy job can evaluate is left to the run, which counts it.
            match kernel(&Call {
                arguments: &arguments,
                rows: 1,
                active: None,
                context: &Context::default(),
            }) {
                Ok(value) => return Ok(Node::constant(value, data_type, self.at)),
                Err(_) if self.is_guarded || self.settings.is_lossy => {}
                Err((_, refusal)) => {
                    return Err(self.at.mistake(refusal.problem).help(refusal.help));
                }
            }
        }
        Ok(Node::new(Kind::Kernel(kernel), data_type, self.at, self.arguments))
    }

    /// For a function of the clock or of chance, which takes no arguments.
    pub(super) fn gives_anew(mut self, data_type: Type, kernel: Kernel) -> Result<Node> {
        self.takes(&[], &[])?;
        Ok(Node {
            variance: Variance::Run,
            is_required: true,
            ..Node::new(Kind::Kernel(kernel), data_type, self.at, Vec::new())
        })
    }

    /// The one argument, checked to fit a column of its type. On their way there, decimals may have more digits.
    pub(crate) fn fitted(mut self) -> Result<Node> {
        let Type::Decimal { precision, scale } = *self.type_of(0) else {
            return Ok(self.arguments.remove(0));
        };
        let precision = precision.min(self.settings.decimal_digits).max(scale);
        let is_required = self.arguments[0].is_required && !self.settings.is_lossy;
        let check = kernel!(|value: i256| decimal::fits(value, precision)
            .then_some(value)
            .ok_or(TOO_MANY_DIGITS));
        Ok(Node { is_required, ..self.gives(Type::Decimal { precision, scale }, check)? })
    }
}
