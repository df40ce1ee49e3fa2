//! A connector's typed options, like Flink's `ConfigOption`. One constant says an option's name, type
//! and default. The connector reads its value through it, and its spec describes it from it.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Diagnostic, Options, Setting};

type Result<T> = std::result::Result<T, Diagnostic>;

pub struct Key<T: 'static> {
    pub name: &'static str,
    /// As a user would write it.
    default: Option<&'static str>,
    format: Format<T>,
}

enum Format<T: 'static> {
    Words(&'static [(&'static str, T)]),
    Number(RangeInclusive<i64>, fn(i64) -> Option<T>),
    Other(ValueType, fn(&Options, &str) -> Result<Option<T>>),
}

/// What an option's value looks like. Any of them may also be a variable.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueType {
    Text,
    Flag,
    Word,
    Number { least: i64, most: i64 },
    Duration,
    Bytes,
}

/// A [`Key`] of any type, for a spec's list.
pub trait AnyKey {
    fn name(&self) -> &'static str;
    fn value_type(&self) -> ValueType;
    /// The choices of a [`ValueType::Word`].
    fn words(&self) -> Vec<&'static str>;
    fn default(&self) -> Option<&'static str>;
}

impl<T> Key<T> {
    const fn new(name: &'static str, format: Format<T>) -> Self {
        Key { name, default: None, format }
    }

    /// One of several words, in any case and with `_` for `-`.
    pub const fn choice(name: &'static str, choices: &'static [(&'static str, T)]) -> Self {
        Key::new(name, Format::Words(choices))
    }

    pub const fn number(name: &'static str, range: RangeInclusive<i64>) -> Self
    where
        T: TryFrom<i64>,
    {
        Key::new(name, Format::Number(range, |number| T::try_from(number).ok()))
    }

    /// Sets the default.
    pub const fn or(self, default: &'static str) -> Self {
        Key { default: Some(default), ..self }
    }
}

impl Key<String> {
    pub const fn text(name: &'static str) -> Self {
        let read = |options: &Options, name: &str| Ok(options.text(name).map(String::from));
        Key::new(name, Format::Other(ValueType::Text, read))
    }
}

impl Key<bool> {
    pub const fn flag(name: &'static str) -> Self {
        Key::new(name, Format::Other(ValueType::Flag, Options::flag))
    }
}

impl Key<u64> {
    pub const fn bytes(name: &'static str) -> Self {
        Key::new(name, Format::Other(ValueType::Bytes, Options::bytes))
    }
}

impl Key<Duration> {
    pub const fn duration(name: &'static str) -> Self {
        Key::new(name, Format::Other(ValueType::Duration, Options::duration))
    }

    /// A bare number of milliseconds, as Kafka's client takes them.
    pub const fn millis(name: &'static str, least: i64) -> Self {
        let convert = |millis: i64| u64::try_from(millis).ok().map(Duration::from_millis);
        Key::new(name, Format::Number(least..=i32::MAX as i64, convert))
    }
}

impl<T: Clone> Key<T> {
    /// What the user has written, if anything.
    pub fn given(&self, options: &Options) -> Result<Option<T>> {
        match &self.format {
            Format::Words(choices) => options.choice(self.name, choices),
            Format::Number(range, convert) => {
                Ok(options.number(self.name, range.clone())?.and_then(convert))
            }
            Format::Other(_, read) => read(options, self.name),
        }
    }

    /// What the user has written, or else the default. A key without a default is required.
    pub fn read(&self, options: &Options) -> Result<T> {
        self.given(options)?.map_or_else(|| self.read_default(options), Ok)
    }

    /// The default, whatever the user has written.
    pub fn read_default(&self, options: &Options) -> Result<T> {
        let location = options.location();
        let settings = self.default.map(|default| Setting {
            key: self.name.into(),
            value: default.into(),
            key_location: location,
            location,
        });
        let defaults = Options::new("", location, options.base(), Vec::from_iter(settings));
        self.given(&defaults)?.ok_or_else(|| options.missing(self.name))
    }
}

impl<T> AnyKey for Key<T> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn value_type(&self) -> ValueType {
        match &self.format {
            Format::Words(_) => ValueType::Word,
            Format::Number(range, _) => {
                ValueType::Number { least: *range.start(), most: *range.end() }
            }
            Format::Other(value_type, _) => *value_type,
        }
    }

    fn words(&self) -> Vec<&'static str> {
        match self.format {
            Format::Words(choices) => choices.iter().map(|(word, _)| *word).collect(),
            _ => Vec::new(),
        }
    }

    fn default(&self) -> Option<&'static str> {
        self.default
    }
}
