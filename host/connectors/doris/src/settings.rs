//! The sink's keys, under Flink CDC's names.

use std::time::Duration;

use millrace_model::{
    ConnectionKeys, Diagnostic, Location, OptionKind, Options, Setting, Spec, ZeroDates,
};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use crate::Dialect;
use crate::layout::Layout;

type Result<T> = std::result::Result<T, Diagnostic>;

const KEYS: &[&str] = &[
    "username",
    "zero-dates",
    "table.create.num-buckets",
    "table.schema-change.timeout",
    "sink.label-prefix",
    "sink.max-retries",
    "sink.connect.timeout-ms",
    "sink.socket.timeout-ms",
    "sink.buffer-flush.max-bytes",
    "sink.buffer-flush.max-rows",
    "sink.buffer-flush.interval",
    "sink.buffer-flush.interval-ms",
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
        Dialect::Doris => Spec::new("doris")
            .with(OptionKind::Address, &["benodes"])
            .with(OptionKind::Plain, &["sink.enable-delete"]),
        Dialect::StarRocks => Spec::new("starrocks"),
    };
    spec.with(OptionKind::Plain, KEYS)
        .with(OptionKind::Plain, &NEEDLESS.map(|(key, _)| key))
        .with(OptionKind::Plain, &["table.create.properties.replication_num"])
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
    options.choice("sink.enable-delete", &[("true", ())]).map_err(|error| {
        error.help("`converter-after-transform: SOFT_DELETE` keeps deleted rows")
    })?;

    let frontends = urls(options.required(dialect.frontends_key())?)?;
    let query_servers = match options.get("jdbc-url") {
        None if dialect == Dialect::Doris => {
            frontends.iter().filter_map(|url| Some((url.host_str()?.into(), 9030))).collect()
        }
        _ => query_servers(options.required("jdbc-url")?)?,
    };
    let millis = |key| {
        Ok::<_, Diagnostic>(
            options
                .number(key, -1..=86_400_000_i64)?
                .filter(|millis| *millis > 0)
                .map(|millis| Duration::from_millis(millis as u64)),
        )
    };
    let is_label = |text: &str| {
        (1..=40).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let interval = options
        .duration("sink.buffer-flush.interval")?
        .or(millis("sink.buffer-flush.interval-ms")?);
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
            .parse("sink.label-prefix", "up to 40 letters, digits, `-` and `_`", |text| {
                is_label(text).then(|| text.into())
            })?
            .unwrap_or("millrace".into()),
        retries: options.number("sink.max-retries", 0..=100)?.unwrap_or(3),
        connect_timeout: millis("sink.connect.timeout-ms")?.unwrap_or(Duration::from_secs(30)),
        // A little over the servers' own limit for a load.
        load_timeout: millis("sink.socket.timeout-ms")?.unwrap_or(Duration::from_secs(660)),
        alter_timeout: options
            .duration("table.schema-change.timeout")?
            .unwrap_or(Duration::from_secs(1800)),
        commit_interval: interval.unwrap_or(Duration::from_secs(10)),
        // Both servers take a JSON body of at most 100 MB by default.
        batch_bytes: options.bytes("sink.buffer-flush.max-bytes")?.unwrap_or(32 << 20).min(64 << 20)
            as usize,
        batch_rows: options
            .number("sink.buffer-flush.max-rows", 1..=u32::MAX as usize)?
            .unwrap_or(500_000),
    };
    let layout = Layout {
        dialect,
        zero_dates: ZeroDates::read(&options)?,
        buckets: options.number("table.create.num-buckets", 1..=100_000)?,
        properties: properties
            .into_iter()
            .map(|setting| (setting.key[PROPERTIES.len()..].into(), setting.value))
            .collect(),
    };
    Ok((settings, layout))
}
