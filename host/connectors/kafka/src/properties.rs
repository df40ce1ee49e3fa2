//! `topic.*`, and `properties.*` under the names that Kafka's own client has, as librdkafka's settings.

use std::time::Duration;

use millrace_model::{Diagnostic, Key, OptionKind, Options, Spec};
use rdkafka::ClientConfig;

use crate::sasl::{self, Bearer};
use crate::tls;

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) const SERVERS: &str = "properties.bootstrap.servers";
const CLIENT_ID: Key<String> = Key::text("properties.client.id").or("millrace");
const REQUEST_TIMEOUT: Key<Duration> =
    Key::millis("properties.request.timeout.ms", 1000).or("30000");
const PROTOCOL: Key<&str> = Key::choice(
    "properties.security.protocol",
    &[
        ("PLAINTEXT", "plaintext"),
        ("SSL", "ssl"),
        ("SASL_PLAINTEXT", "sasl_plaintext"),
        ("SASL_SSL", "sasl_ssl"),
    ],
)
.or("PLAINTEXT");
const ACKS: Key<()> = Key::choice("properties.acks", &[("all", ()), ("-1", ())]).or("all");
const IDEMPOTENCE: Key<()> =
    Key::choice("properties.enable.idempotence", &[("true", ())]).or("true");
const COMPRESSION: Key<&str> = Key::choice(
    "properties.compression.type",
    &[("none", "none"), ("gzip", "gzip"), ("snappy", "snappy"), ("lz4", "lz4"), ("zstd", "zstd")],
)
.or("none");
const MESSAGE_BYTES: Key<usize> = Key::number("properties.max.request.size", 1024..=1 << 30);
const BATCH_BYTES: Key<usize> = Key::number("properties.batch.size", 1024..=1 << 30).or("524288");
const BUFFER_BYTES: Key<usize> = Key::number("properties.buffer.memory", 1024..=1 << 30);
/// The default is the most that a broker allows unless it is told otherwise.
const TRANSACTION_TIMEOUT: Key<Duration> =
    Key::millis("properties.transaction.timeout.ms", 1000).or("900000");
const DELIVERY_TIMEOUT: Key<Duration> =
    Key::millis("properties.delivery.timeout.ms", 1000).or("120000");
/// librdkafka's thread spins while a message that is older than this waits for a busy broker. A full
/// batch or a commit does not linger, so a long time delays nothing.
const LINGER: Key<Duration> = Key::millis("properties.linger.ms", 0).or("250");

const PARTITIONS: Key<i32> = Key::number("topic.partitions", 1..=100_000);
const REPLICATION: Key<i32> = Key::number("topic.replication-factor", 1..=i16::MAX as i64);

/// The part of the connector's spec that is the client's.
pub(crate) fn spec() -> Spec {
    let spec = Spec::new("kafka")
        .explained(include_str!("keys.txt"))
        .with(OptionKind::Address, &[SERVERS])
        .with_typed(&[&CLIENT_ID, &REQUEST_TIMEOUT, &PROTOCOL, &ACKS, &IDEMPOTENCE, &COMPRESSION])
        .with_typed(&[&MESSAGE_BYTES, &BATCH_BYTES, &BUFFER_BYTES])
        .with_typed(&[&TRANSACTION_TIMEOUT, &DELIVERY_TIMEOUT, &LINGER, &PARTITIONS, &REPLICATION]);
    tls::with_keys(sasl::with_keys(spec))
}

/// Each as its host and port.
pub(crate) fn bootstrap_servers(options: &Options) -> Result<Vec<(String, u16)>> {
    let setting = options.required(SERVERS)?;
    let server = |text: &str| {
        let (host, port) = text.trim().rsplit("://").next()?.rsplit_once(':')?;
        Some((host.to_owned(), port.parse().ok()?))
            .filter(|_| !host.is_empty() && !host.contains('@'))
    };
    setting
        .value
        .split(',')
        .map(server)
        .collect::<Option<_>>()
        .ok_or_else(|| setting.invalid("of the form `host:9092,host:9092`"))
}

/// What every client needs to log in, and the source of its tokens if it logs in with one.
pub(crate) fn connection(options: &Options) -> Result<(ClientConfig, Option<Bearer>)> {
    let protocol = PROTOCOL.read(options)?;
    let (has_sasl, has_tls) = (protocol.starts_with("sasl"), protocol.ends_with("ssl"));
    let is_idle =
        |key: &&&str| key.contains(".sasl.") && !has_sasl || key.contains(".ssl.") && !has_tls;
    let keys = spec().keys();
    let mut idle = Vec::from_iter(keys.iter().filter(is_idle).filter_map(|key| options.get(key)));
    idle.sort_by_key(|setting| &setting.key);
    if let Some(idle) = idle.first() {
        return Err(Diagnostic::new(format!(
            "`{}` has no effect under this `properties.security.protocol`",
            idle.key
        ))
        .help("set that to `SSL`, `SASL_PLAINTEXT` or `SASL_SSL`")
        .at(idle.key_location));
    }
    let mut config = ClientConfig::new();
    config
        .set("client.id", CLIENT_ID.read(options)?)
        .set("security.protocol", protocol)
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("socket.keepalive.enable", "true")
        .set("socket.nagle.disable", "true");
    if has_tls {
        tls::configure(options, &mut config)?;
    }
    let bearer = if has_sasl { sasl::configure(options, &mut config)? } else { None };
    Ok((config, bearer))
}

#[derive(Clone, Copy)]
pub(crate) struct NewTopics {
    pub(crate) partitions: i32,
    pub(crate) replication: i32,
}

impl NewTopics {
    /// Leaves a number to the brokers.
    pub(crate) const USUAL: i32 = -1;

    pub(crate) fn read(options: &Options) -> Result<Self> {
        Ok(NewTopics {
            partitions: PARTITIONS.given(options)?.unwrap_or(Self::USUAL),
            replication: REPLICATION.given(options)?.unwrap_or(Self::USUAL),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub(crate) message_bytes: Option<usize>,
    pub(crate) batch_bytes: usize,
    pub(crate) request_timeout: Duration,
    pub(crate) transaction_timeout: Duration,
    pub(crate) delivery_timeout: Duration,
    buffer_bytes: Option<usize>,
    compression: &'static str,
    linger: Duration,
}

impl Tuning {
    /// That of Kafka's own client, a little under a broker's.
    const USUAL_MESSAGE_BYTES: usize = 1 << 20;

    pub(crate) fn read(options: &Options) -> Result<Self> {
        let needed = |error: Diagnostic| error.help("anything else could lose or repeat messages");
        ACKS.read(options).and(IDEMPOTENCE.read(options)).map_err(needed)?;
        Ok(Tuning {
            message_bytes: MESSAGE_BYTES.given(options)?,
            batch_bytes: BATCH_BYTES.read(options)?,
            request_timeout: REQUEST_TIMEOUT.read(options)?,
            transaction_timeout: TRANSACTION_TIMEOUT.read(options)?,
            delivery_timeout: DELIVERY_TIMEOUT.read(options)?,
            buffer_bytes: BUFFER_BYTES.given(options)?,
            compression: COMPRESSION.read(options)?,
            linger: LINGER.read(options)?,
        })
    }

    pub(crate) fn largest_message(self) -> usize {
        self.message_bytes.unwrap_or(Self::USUAL_MESSAGE_BYTES)
    }

    pub(crate) fn with_batch_bytes(self, batch_bytes: usize) -> Self {
        Tuning { batch_bytes, ..self }
    }

    /// librdkafka refuses what is above its own limits, and any wait that outlasts a transaction.
    pub(crate) fn producer(self, transactional_id: Option<&str>) -> Vec<(&'static str, String)> {
        let millis = |time: Duration, most: u128| time.as_millis().min(most);
        let transaction = millis(self.transaction_timeout, i32::MAX as u128);
        let longest = if transactional_id.is_some() { transaction } else { i32::MAX as u128 };
        let (request, delivery) = (
            millis(self.request_timeout, longest.min(300_000)),
            millis(self.delivery_timeout, longest),
        );
        // Rows are measured before they come here, and a checkpoint's entries need room too.
        let message_bytes = self.largest_message().clamp(Self::USUAL_MESSAGE_BYTES, 1_000_000_000);
        let buffer_bytes = self.buffer_bytes.unwrap_or(32 << 20).max(message_bytes);
        let mut settings = vec![
            ("enable.idempotence", "true".into()),
            ("delivery.report.only.error", "true".into()),
            ("compression.type", self.compression.into()),
            ("batch.size", self.batch_bytes.to_string()),
            ("message.max.bytes", message_bytes.to_string()),
            ("queue.buffering.max.kbytes", buffer_bytes.div_ceil(1024).to_string()),
            ("linger.ms", millis(self.linger, (delivery - 1).min(900_000)).to_string()),
            ("request.timeout.ms", request.to_string()),
            ("socket.timeout.ms", request.to_string()),
            ("delivery.timeout.ms", delivery.to_string()),
        ];
        if let Some(id) = transactional_id {
            settings.push(("transactional.id", id.into()));
            settings.push(("transaction.timeout.ms", transaction.to_string()));
        }
        settings
    }
}
