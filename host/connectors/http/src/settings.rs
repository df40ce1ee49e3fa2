//! What the sink's requests look like, and where they go.

use millrace_messages::Format;
use millrace_model::{
    Capabilities, ConnectionKeys, Diagnostic, JobFacts, Key, LogicalType, OptionKind, Options,
    Setting, Spec, Table,
};
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Method, Url};
use xxhash_rust::xxh3::xxh3_64;

use crate::client;
use crate::template::Template;

const URL: &str = "url";
pub(crate) const TRUNCATE_URL: &str = "truncate.url";
const HEADERS: &str = "headers.";
const COLUMN: &str = "value.column";
const ID_FIELD: &str = "id.field";
const METHOD: Key<&str> =
    Key::choice("method", &[("POST", "POST"), ("PUT", "PUT"), ("PATCH", "PATCH")]).or("POST");
const FRAMING: Key<Framing> = Key::choice(
    "body.format",
    &[("json", Framing::Array), ("jsonl", Framing::Lines), ("single", Framing::Single)],
)
.or("json");
const MOST_ENTRIES: Key<usize> = Key::number("request.rows", 1..=1_000_000).or("1000");
const MOST_BYTES: Key<u64> = Key::bytes("request.size").or("1MB");
const DELETES: Key<Deletes> = Key::choice(
    "deletes",
    &[("send", Deletes::Send), ("delete", Deletes::Delete), ("ignore", Deletes::Ignore)],
);
/// The client sets these from the address and the body.
const OWN_HEADERS: [&str; 7] = [
    "content-length",
    "transfer-encoding",
    "host",
    "connection",
    "webhook-id",
    "webhook-timestamp",
    "webhook-signature",
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Framing {
    Array,
    Lines,
    /// One entry, as it is.
    Single,
}

/// What becomes of a delete whose body cannot say that it is one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Deletes {
    /// Only a header tells it from a write.
    Send,
    /// It has the method DELETE too.
    Delete,
    Ignore,
}

/// Has no `Debug`, because it holds secrets.
pub(crate) struct Settings {
    /// Without the path, which may be a secret.
    pub(crate) location: String,
    pub(crate) origin: Url,
    pub(crate) url: Template,
    pub(crate) truncate_url: Option<Template>,
    pub(crate) headers: Vec<(HeaderName, Template)>,
    pub(crate) method: Method,
    pub(crate) format: Format,
    /// The column that is sent in place of a message.
    pub(crate) column: Option<String>,
    pub(crate) deletes: Deletes,
    /// The start of an entry with an id, up to that id.
    pub(crate) id_head: Option<String>,
    pub(crate) framing: Framing,
    pub(crate) most_entries: usize,
    pub(crate) most_bytes: usize,
}

pub(crate) fn spec() -> Spec {
    Spec::new("http")
        .explained(include_str!("keys.txt"))
        .with(OptionKind::Address, &[URL, TRUNCATE_URL])
        .with(OptionKind::Plain, &[COLUMN, ID_FIELD, Capabilities::CHECKPOINT_SINK])
        .with(OptionKind::Secret, &["headers.*", client::SIGNING_KEY])
        .with_typed(&[&METHOD, &FRAMING, &MOST_ENTRIES, &MOST_BYTES, &DELETES, Format::NAME_KEY])
        .with_typed(client::KEYS)
        .asking(&[(URL, "")])
        .with_connection(ConnectionKeys::Any)
}

/// Gives the address's scheme, host and port too.
fn read_url(setting: &Setting) -> Result<(Template, Url), Diagnostic> {
    let template = Template::parse(setting.value.trim(), true);
    let literals = Vec::from_iter(template.literals());
    // A value must not choose the host, so the path begins before the first place.
    let has_path = literals[0].split_once("://").is_some_and(|(_, rest)| rest.contains(['/', '?']));
    let url = Url::parse(literals[0]).ok().filter(|url| {
        let is_plain =
            url.username().is_empty() && url.password().is_none() && !setting.value.contains('#');
        ["http", "https"].contains(&url.scheme()) && is_plain && (has_path || literals.len() == 1)
    });
    let origin = url.and_then(|url| url.join("/").ok()).ok_or_else(|| {
        setting
            .invalid("an `http` or `https` address without a user or a `#`")
            .help("places stand after the host, and credentials go into `headers.Authorization`")
    })?;
    if literals.iter().any(|text| text.contains(['{', '}'])) {
        return Err(setting
            .invalid("without other braces than `{database}`, `{table}` and `{column.NAME}`"));
    }
    Ok((template, origin))
}

fn read_header(setting: &Setting) -> Result<(HeaderName, Template), Diagnostic> {
    let name = HeaderName::try_from(&setting.key[HEADERS.len()..])
        .ok()
        .filter(|name| !OWN_HEADERS.contains(&name.as_str()));
    let name = name.ok_or_else(|| {
        Diagnostic::new(format!("`{}` names no header that can be set", setting.key))
            .at(setting.key_location)
    })?;
    let value = setting.value.trim();
    HeaderValue::try_from(value).map_err(|_| setting.invalid("one line of text"))?;
    Ok((name, Template::parse(value, false)))
}

impl Settings {
    pub(crate) fn read(options: &Options, job: &JobFacts) -> Result<Self, Diagnostic> {
        let address = options.required(URL)?;
        let ((url, origin), column) = (read_url(address)?, options.text(COLUMN).map(String::from));
        let truncate_url = options.get(TRUNCATE_URL).map(|setting| match read_url(setting)? {
            (url, own) if own == origin && url.columns().next().is_none() => Ok(url),
            _ => Err(setting.invalid("on the host of `url`, and without `{column.NAME}`")),
        });
        let (idle, condition) = match column {
            Some(_) => (Format::NAME_KEY.name(), "left out with `value.column`"),
            None => (
                DELETES.name,
                "left out without `value.column`, since each message says what it is",
            ),
        };
        options.get(idle).map_or(Ok(()), |setting| Err(setting.invalid(condition)))?;
        let deletes = match DELETES.given(options)? {
            None if column.is_some() && job.reads_log => {
                return Err(Diagnostic::new("with `value.column`, a deleted row would look like a written one")
                    .help("set `deletes: delete` to use the method DELETE, `send` if the receiver reads the header `Millrace-Op`, or `ignore`")
                    .at(options.required(COLUMN)?.location));
            }
            given => given.unwrap_or(Deletes::Send),
        };
        let framing = FRAMING.read(options)?;
        if let Some(idle) = options.get(MOST_ENTRIES.name).filter(|_| framing == Framing::Single) {
            return Err(idle.invalid("left out with `body.format: single`"));
        }
        let id_field = options.text(ID_FIELD).or(column.is_none().then_some("id"));
        Ok(Settings {
            location: format!(
                "{origin} (address {:04x})",
                xxh3_64(address.value.as_bytes()) as u16
            ),
            origin: origin.clone(),
            url,
            truncate_url: truncate_url.transpose()?,
            headers: options
                .clone()
                .take_prefixed(HEADERS)
                .iter()
                .map(read_header)
                .collect::<Result<_, _>>()?,
            method: METHOD.read(options)?.parse().unwrap_or(Method::POST),
            format: Format::read(options, job)?,
            column,
            deletes,
            id_head: id_field.map(|name| format!("{{{}:\"", serde_json::json!(name))),
            framing,
            most_entries: if framing == Framing::Single {
                1
            } else {
                MOST_ENTRIES.read(options)?
            },
            most_bytes: MOST_BYTES.read(options)?.try_into().unwrap_or(usize::MAX),
        })
    }

    /// The columns whose values go into the address or a header.
    pub(crate) fn address_columns(&self) -> impl Iterator<Item = &str> {
        self.url.columns().chain(self.headers.iter().flat_map(|(_, value)| value.columns()))
    }

    pub(crate) fn check(&self, Table { id, schema }: &Table) -> Result<(), Diagnostic> {
        if let Some(name) = self
            .address_columns()
            .chain(self.column.as_deref())
            .find(|name| schema.column(name).is_none())
        {
            return Err(Diagnostic::new(format!(
                "{id} has no column `{name}`, which the `http` sink names"
            ))
            .help("add it with a transform, or choose the sink's `tables`"));
        }
        match self.column.as_ref().and_then(|name| schema.column(name)) {
            Some(column)
                if !matches!(column.data_type, LogicalType::Text { .. } | LogicalType::Json) =>
            {
                let message = format!(
                    "`value.column` must hold JSON, and `{}` of {id} is {}",
                    column.name, column.data_type
                );
                Err(Diagnostic::new(message).help("make that column with a transform"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn describe(&self) -> String {
        let body = self
            .column
            .as_ref()
            .map_or(self.format.name().into(), |name| format!("the column `{name}`"));
        format!("{} requests, with {body}", self.method)
    }
}
