//! The sink's keys, under Flink CDC's names.

use std::ops::RangeInclusive;
use std::time::Duration;

use millrace_model::{
    AnyKey, ConnectionKeys, Diagnostic, Key, Location, OptionKind, Options, Setting, Spec,
    ZeroDates,
};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use crate::Dialect;
use crate::layout::Layout;

type Result<T> = std::result::Result<T, Diagnostic>;

const BUCKETS: Key<u32> = Key::number("table.create.num-buckets", 1..=100_000);
const ALTER_TIMEOUT: Key<Duration> = Key::duration("table.schema-change.timeout").or("30min");
const LABEL_PREFIX: Key<String> = Key::text("sink.label-prefix").or("millrace");
const RETRIES: Key<u32> = Key::number("sink.max-retries", 0..=100).or("3");
const CONNECT_TIMEOUT: Key<i64> = Key::number("sink.connect.timeout-ms", MILLIS).or("30000");
/// The default is a little over the servers' own limit for a load.
const LOAD_TIMEOUT: Key<i64> = Key::number("sink.socket.timeout-ms", MILLIS).or("660000");
const BATCH_BYTES: Key<u64> = Key::bytes("sink.buffer-flush.max-bytes").or("32MB");
const BATCH_ROWS: Key<usize> =
    Key::number("sink.buffer-flush.max-rows", 1..=u32::MAX as i64).or("500000");
const INTERVAL: Key<Duration> = Key::duration("sink.buffer-flush.interval");
const INTERVAL_MILLIS: Key<i64> = Key::number("sink.buffer-flush.interval-ms", MILLIS).or("10000");
/// StarRocks's own default, which a client cannot ask for.
const KEY_BYTES: Key<usize> = Key::number("primary-key-limit-size", 1..=1 << 20).or("128");
const DELETES: Key<()> = Key::choice("sink.enable-delete", &[("true", ())]).or("true");
/// 0 and -1 ask for the default.
const MILLIS: RangeInclusive<i64> = -1..=86_400_000;

const KEYS: &[&dyn AnyKey] = &[
    &ZeroDates::KEY,
    &BUCKETS,
    &ALTER_TIMEOUT,
    &LABEL_PREFIX,
    &RETRIES,
    &CONNECT_TIMEOUT,
    &LOAD_TIMEOUT,
    &BATCH_BYTES,
    &BATCH_ROWS,
    &INTERVAL,
    &INTERVAL_MILLIS,
];
const NEEDLESS: [(&str, &str); 9] = [
    ("auto-redirect", "a frontend's redirect is always followed"),
    ("charset-encoding", "text is sent in UTF-8"),
    ("sink.enable.batch-mode", "rows are always loaded in batches"),
    ("sink.ignore.update-before", "an update that changes a key deletes the old one"),
    ("sink.flush.queue-size", "`parallelism` sets how many loads run at once"),
    ("sink.io.thread-count", "`parallelism` sets how many loads run at once"),
    ("sink.scan-frequency.ms", "rows are loaded with each commit"),
    ("sink.wait-for-continue.timeout-ms", "a frontend gets no rows"),
    ("sink.at-least-once.use-transaction-stream-load", "each load is a transaction of its own"),
];

/// Has no `Debug`, because it holds the password.
pub(crate) struct Settings {
    pub(crate) dialect: Dialect,
    pub(crate) location: Location,
    pub(crate) query_servers: Vec<(String, u16)>,
    pub(crate) frontends: Vec<Url>,
    /// If there are any, loads go straight to them.
    pub(crate) backends: Vec<Url>,
    pub(crate) username: String,
    pub(crate) password: Option<String>,
    pub(crate) headers: HeaderMap,
    pub(crate) label_prefix: String,
    pub(crate) retries: u32,
    pub(crate) connect_timeout: Duration,
    pub(crate) load_timeout: Duration,
    pub(crate) alter_timeout: Duration,
    pub(crate) commit_interval: Duration,
    pub(crate) batch_bytes: usize,
    pub(crate) batch_rows: usize,
}

fn urls(setting: &Setting) -> Result<Vec<Url>> {
    let url = |text: &str| {
        millrace_net::plain_url(&if text.contains("://") {
            text.into()
        } else {
            format!("http://{text}")
        })
    };
    setting
        .value
        .split([',', ';'])
        .map(str::trim)
        .map(url)
        .collect::<Option<_>>()
        .ok_or_else(|| setting.invalid("of the form `host:8030,host:8030`"))
}

fn query_servers(setting: &Setting) -> Result<Vec<(String, u16)>> {
    let invalid = || setting.invalid("of the form `jdbc:mysql://host:9030,host:9030`");
    let (_, rest) = setting
        .value
        .trim()
        .split_once("://")
        .filter(|(_, rest)| !rest.contains('@'))
        .ok_or_else(invalid)?;
    if ["usessl=true", "sslmode=required", "sslmode=verify"]
        .iter()
        .any(|parameter| rest.to_lowercase().contains(parameter))
    {
        return Err(setting.invalid("without TLS, which this sink has only for loads"));
    }
    let server = |text: &str| match text.rsplit_once(':') {
        Some((host, port)) => Some((host.trim_matches(['[', ']']).into(), port.parse().ok()?)),
        None => Some((text.into(), 9030)).filter(|_| !text.is_empty()),
    };
    rest.split(['/', '?'])
        .next()
        .unwrap_or_default()
        .split(',')
        .map(server)
        .collect::<Option<_>>()
        .ok_or_else(invalid)
}

/// `sink.properties.*`, but for those that could lose or alter rows.
fn headers(settings: Vec<Setting>) -> Result<HeaderMap> {
    const OURS: [&str; 20] = [
        "format",
        "strict_mode",
        "max_filter_ratio",
        "label",
        "columns",
        "hidden_columns",
        "jsonpaths",
        "json_root",
        "where",
        "merge_type",
        "delete",
        "partial_columns",
        "partial_update",
        "two_phase_commit",
        "group_commit",
        "compress_type",
        "compression",
        "authorization",
        "host",
        "content-length",
    ];
    let mut headers = HeaderMap::new();
    for setting in settings {
        let name = setting.key["sink.properties.".len()..].to_lowercase();
        match (&*name, setting.value.trim()) {
            ("format", "json")
            | ("strict_mode", "true")
            | ("max_filter_ratio", "0")
            | ("read_json_by_line" | "strip_outer_array", _) => {}
            (name, _) if OURS.contains(&name) => {
                return Err(Diagnostic::new(format!("`{}` could lose or alter rows", setting.key))
                    .help("remove it")
                    .at(setting.key_location));
            }
            (name, value) => {
                let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
                headers.extend([header.ok_or_else(|| setting.invalid("fit for an HTTP header"))?]);
            }
        }
    }
    Ok(headers)
}

impl Dialect {
    fn frontends_key(self) -> &'static str {
        match self {
            Dialect::Doris => "fenodes",
            Dialect::StarRocks => "load-url",
        }
    }
}

pub(crate) fn spec(dialect: Dialect) -> Spec {
    let spec = match dialect {
        Dialect::Doris => {
            Spec::new("doris").with(OptionKind::Address, &["benodes"]).with_typed(&[&DELETES])
        }
        Dialect::StarRocks => Spec::new("starrocks").with_typed(&[&KEY_BYTES]),
    };
    spec.with_typed(KEYS)
        .explained(include_str!("keys.txt"))
        .with(OptionKind::Plain, &NEEDLESS.map(|(key, _)| key))
        .with(OptionKind::Plain, &["username", "table.create.properties.replication_num"])
        .with(OptionKind::Address, &[dialect.frontends_key(), "jdbc-url"])
        .with(OptionKind::Secret, &["password", "sink.properties.*", "table.create.properties.*"])
        .asking(&[
            (dialect.frontends_key(), "127.0.0.1:8030"),
            ("jdbc-url", "jdbc:mysql://127.0.0.1:9030"),
            ("username", "root"),
            ("password", ""),
        ])
        .with_connection(ConnectionKeys::Any)
}

pub(crate) fn read(dialect: Dialect, mut options: Options) -> Result<(Settings, Layout)> {
    const PROPERTIES: &str = "table.create.properties.";
    let (headers, properties) =
        (headers(options.take_prefixed("sink.properties."))?, options.take_prefixed(PROPERTIES));
    options.needless(&NEEDLESS).iter().for_each(|note| tracing::warn!("{note}"));
    DELETES.read(&options).map_err(|error| {
        error.help("`converter-after-transform: SOFT_DELETE` keeps deleted rows")
    })?;

    let frontends = urls(options.required(dialect.frontends_key())?)?;
    let query_servers = match options.get("jdbc-url") {
        None if dialect == Dialect::Doris => {
            frontends.iter().filter_map(|url| Some((url.host_str()?.into(), 9030))).collect()
        }
        _ => query_servers(options.required("jdbc-url")?)?,
    };
    let millis = |key: &Key<i64>| {
        let given = key.given(&options)?.filter(|millis| *millis > 0);
        let millis = given.map_or_else(|| key.read_default(&options), Ok)?;
        Ok::<_, Diagnostic>(Duration::from_millis(millis.unsigned_abs()))
    };
    let is_label = |text: &str| {
        (1..=40).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let settings = Settings {
        dialect,
        location: options.location(),
        query_servers,
        frontends,
        backends: options.get("benodes").map(urls).transpose()?.unwrap_or_default(),
        username: options.required("username")?.value.clone(),
        password: options.text("password").map(String::from),
        headers,
        label_prefix: options
            .parse(LABEL_PREFIX.name, "up to 40 letters, digits, `-` and `_`", |text| {
                is_label(text).then(|| text.into())
            })?
            .unwrap_or(LABEL_PREFIX.read_default(&options)?),
        retries: RETRIES.read(&options)?,
        connect_timeout: millis(&CONNECT_TIMEOUT)?,
        load_timeout: millis(&LOAD_TIMEOUT)?,
        alter_timeout: ALTER_TIMEOUT.read(&options)?,
        commit_interval: INTERVAL.given(&options)?.unwrap_or(millis(&INTERVAL_MILLIS)?),
        // Both servers take a JSON body of at most 100 MB by default.
        batch_bytes: BATCH_BYTES.read(&options)?.min(64 << 20) as usize,
        batch_rows: BATCH_ROWS.read(&options)?,
    };
    let layout = Layout {
        dialect,
        zero_dates: ZeroDates::KEY.read(&options)?,
        buckets: BUCKETS.given(&options)?,
        most_key_bytes: (dialect == Dialect::StarRocks)
            .then(|| KEY_BYTES.read(&options))
            .transpose()?,
        properties: properties
            .into_iter()
            .map(|setting| (setting.key[PROPERTIES.len()..].into(), setting.value))
            .collect(),
    };
    Ok((settings, layout))
}
