//! A connector's description of its options. The check for unknown keys, the JSON Schema, `init`,
//! `deploy`, and the server's connections and secrets all follow from it.

use std::sync::OnceLock;

use crate::position::PositionFormat;
use crate::{AnyKey, Diagnostic, LogPosition, Options, Schema, ValueType};

static INSTALLED: OnceLock<Vec<Spec>> = OnceLock::new();

pub struct Spec {
    /// The value of `type`.
    pub name: &'static str,
    pub options: Vec<OptionSpec>,
    /// The keys that `init` asks for, each with a likely value.
    pub questions: Vec<(&'static str, &'static str)>,
    /// What `init` offers for a table of this schema: each a key, its value, and what that does.
    pub offers: Offers,
    pub connection: ConnectionKeys,
    /// For a source: its tables are named `database.schema.table`, and it reads the one in its key `database`.
    pub has_schemas: bool,
    /// The key, if any, that names a file or folder which the sink writes.
    pub output_key: fn(&Options) -> Option<&'static str>,
    pub(crate) position_format: Option<PositionFormat>,
    /// In the form of [`look_up`].
    glossaries: Vec<&'static str>,
}

type Offers = fn(&Schema) -> Vec<(&'static str, &'static str, &'static str)>;

pub struct OptionSpec {
    /// One that ends in `*` stands for all keys that start so.
    pub key: &'static str,
    pub kind: OptionKind,
    pub value_type: ValueType,
    /// The choices of a [`ValueType::Word`].
    pub words: Vec<&'static str>,
    pub default: Option<&'static str>,
}

/// What an option's value is, which decides who may see it.
#[derive(Clone, Copy, PartialEq)]
pub enum OptionKind {
    /// A number, a word or a name.
    Plain,
    /// A host, a path or a URL. It is secret if it has a user or a query.
    Address,
    /// The path of a file of certificates or keys, as PEM or PKCS12; or a PEM file's content.
    PemFile,
    Secret,
}

/// What a server's saved connection of this type may hold.
pub enum ConnectionKeys {
    /// The connector reaches no server.
    None,
    Only {
        known: Vec<&'static str>,
        required: &'static [&'static str],
    },
    /// Any key. The connector checks them when a pipeline is planned.
    Any,
}

impl OptionSpec {
    /// Refuses a value that is not of the option's type.
    pub fn check(&self, options: &Options) -> Result<(), Diagnostic> {
        match self.value_type {
            ValueType::Text => Ok(()),
            ValueType::Flag => options.flag(self.key).map(drop),
            ValueType::Word => {
                let choices = Vec::from_iter(self.words.iter().map(|word| (*word, ())));
                options.choice(self.key, &choices).map(drop)
            }
            ValueType::Number { least, most } => options.number(self.key, least..=most).map(drop),
            ValueType::Duration => options.duration(self.key).map(drop),
            ValueType::Bytes => options.bytes(self.key).map(drop),
        }
    }
}

/// What a glossary says of a key. Each of its lines has keys with spaces between, `: ` and a text.
/// A key that ends in `*` stands for all that start so, and the first line that fits counts.
pub fn look_up(glossary: &'static str, key: &str) -> Option<&'static str> {
    let is_meant =
        |known: &str| Options::family(known).map_or(known == key, |start| key.starts_with(start));
    let mut entries = glossary.lines().filter_map(|line| line.split_once(": "));
    entries.find(|(keys, _)| keys.split(' ').any(is_meant)).map(|(_, text)| text)
}

impl Spec {
    pub fn new(name: &'static str) -> Self {
        Spec {
            name,
            options: Vec::new(),
            questions: Vec::new(),
            offers: |_| Vec::new(),
            connection: ConnectionKeys::None,
            has_schemas: false,
            output_key: |_| None,
            position_format: None,
            glossaries: Vec::new(),
        }
    }

    /// Adds options whose values are text. For a key that is there already, this changes its kind.
    pub fn with(mut self, kind: OptionKind, keys: &[&'static str]) -> Self {
        self.options.retain(|option| !keys.contains(&option.key));
        self.options.extend(keys.iter().map(|key| OptionSpec {
            key,
            kind,
            value_type: ValueType::Text,
            words: Vec::new(),
            default: None,
        }));
        self
    }

    /// Adds options that have a type or a default. None of them is secret.
    pub fn with_typed(mut self, keys: &[&dyn AnyKey]) -> Self {
        self.options.retain(|option| keys.iter().all(|key| key.name() != option.key));
        self.options.extend(keys.iter().map(|key| OptionSpec {
            key: key.name(),
            kind: OptionKind::Plain,
            value_type: key.value_type(),
            words: key.words(),
            default: key.default(),
        }));
        self
    }

    pub fn asking(mut self, questions: &[(&'static str, &'static str)]) -> Self {
        self.questions.extend(questions);
        self
    }

    /// Adds a glossary of options, in the form of [`look_up`].
    pub fn explained(mut self, glossary: &'static str) -> Self {
        self.glossaries.push(glossary);
        self
    }

    /// What an option does, for editors and forms.
    pub fn description(&self, key: &str) -> Option<&'static str> {
        self.glossaries.iter().find_map(|glossary| look_up(glossary, key))
    }

    pub fn offering(self, offers: Offers) -> Self {
        Spec { offers, ..self }
    }

    pub fn with_connection(self, connection: ConnectionKeys) -> Self {
        Spec { connection, ..self }
    }

    pub fn with_schemas(self) -> Self {
        Spec { has_schemas: true, ..self }
    }

    pub fn with_output(self, output_key: fn(&Options) -> Option<&'static str>) -> Self {
        Spec { output_key, ..self }
    }

    /// For a source: the type of the positions in its log.
    pub fn with_positions<P: LogPosition>(self) -> Self {
        Spec { position_format: Some(PositionFormat::of::<P>()), ..self }
    }

    pub fn keys(&self) -> Vec<&'static str> {
        self.options.iter().map(|option| option.key).collect()
    }

    pub fn option(&self, key: &str) -> Option<&OptionSpec> {
        self.options.iter().find(|option| option.key == key)
    }

    /// Only a key that is spelled out has a kind, so one of a family counts as secret.
    pub fn kind_of(&self, key: &str) -> Option<OptionKind> {
        self.option(key).map(|option| option.kind)
    }

    /// Makes the program's connectors known to the whole process. Only the first call counts.
    pub fn install(specs: Vec<Spec>) {
        INSTALLED.get_or_init(|| specs);
    }

    pub fn installed() -> &'static [Spec] {
        INSTALLED.get().map_or(&[], Vec::as_slice)
    }
}
