//! `properties.*`, under the names that Kafka's own client has.

use std::time::Duration;

use krafka::auth::{AuthConfig, TlsConfig};
use krafka::producer::ProducerBuilder;
use krafka::{Compression, Kafka, KafkaBuilder};
use millrace_model::{Diagnostic, Key, OptionKind, Options, Spec};

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) const SERVERS: &str = "properties.bootstrap.servers";
const SECRETS: &[&str] = &[
    "properties.sasl.jaas.config",
    "properties.sasl.password",
    "properties.ssl.truststore.certificates",
    "properties.ssl.keystore.key",
    "properties.ssl.keystore.certificate.chain",
];
const CLIENT_ID: Key<String> = Key::text("properties.client.id").or("millrace");
const REQUEST_TIMEOUT: Key<Duration> =
    Key::millis("properties.request.timeout.ms", 1000).or("30000");
/// Whether there is SASL, and whether there is TLS.
const PROTOCOL: Key<(bool, bool)> = Key::choice(
    "properties.security.protocol",
    &[
        ("PLAINTEXT", (false, false)),
        ("SSL", (false, true)),
        ("SASL_PLAINTEXT", (true, false)),
        ("SASL_SSL", (true, true)),
    ],
)
.or("PLAINTEXT");
const MECHANISM: Key<Login> = Key::<Login>::choice(
    "properties.sasl.mechanism",
    &[
        ("PLAIN", AuthConfig::sasl_plain),
        ("SCRAM-SHA-256", AuthConfig::sasl_scram_sha256),
        ("SCRAM-SHA-512", AuthConfig::sasl_scram_sha512),
    ],
);
const TRUSTSTORE_TYPE: Key<()> =
    Key::choice("properties.ssl.truststore.type", &[("PEM", ())]).or("PEM");
const KEYSTORE_TYPE: Key<()> =
    Key::choice("properties.ssl.keystore.type", &[("PEM", ())]).or("PEM");
const ACKS: Key<()> = Key::choice("properties.acks", &[("all", ()), ("-1", ())]).or("all");
const IDEMPOTENCE: Key<()> =
    Key::choice("properties.enable.idempotence", &[("true", ())]).or("true");
const COMPRESSION: Key<Compression> = Key::choice(
    "properties.compression.type",
    &[
        ("none", Compression::None),
        ("gzip", Compression::Gzip),
        ("snappy", Compression::Snappy),
        ("lz4", Compression::Lz4),
        ("zstd", Compression::Zstd),
    ],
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
const LINGER: Key<Duration> = Key::millis("properties.linger.ms", 0).or("10");

/// Takes the user and the password.
type Login = fn(String, String) -> AuthConfig;

/// The part of the connector's spec that is the client's.
pub(crate) fn spec() -> Spec {
    Spec::new("kafka")
        .with(OptionKind::Address, &[SERVERS])
        .with(OptionKind::Plain, &["properties.sasl.username"])
        .with(
            OptionKind::PemFile,
            &["properties.ssl.truststore.location", "properties.ssl.keystore.location"],
        )
        .with(OptionKind::Secret, SECRETS)
        .with_typed(&[
            &CLIENT_ID,
            &REQUEST_TIMEOUT,
            &PROTOCOL,
            &MECHANISM,
            &TRUSTSTORE_TYPE,
            &KEYSTORE_TYPE,
        ])
        .with_typed(&[
            &ACKS,
            &IDEMPOTENCE,
            &COMPRESSION,
            &MESSAGE_BYTES,
            &BATCH_BYTES,
            &BUFFER_BYTES,
        ])
        .with_typed(&[&TRANSACTION_TIMEOUT, &DELIVERY_TIMEOUT, &LINGER])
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

pub(crate) fn connection(options: &Options, servers: &str) -> Result<KafkaBuilder> {
    let timeout = REQUEST_TIMEOUT.read(options)?;
    let builder = Kafka::builder(servers)
        .client_id(CLIENT_ID.read(options)?)
        .request_timeout(timeout)
        .connect_timeout(timeout.min(Duration::from_secs(10)));
    let (has_sasl, has_tls) = PROTOCOL.read(options)?;
    let is_idle =
        |key: &&&str| key.contains(".sasl.") && !has_sasl || key.contains(".ssl.") && !has_tls;
    if let Some(idle) = spec().keys().iter().filter(is_idle).find_map(|key| options.get(key)) {
        return Err(Diagnostic::new(format!(
            "`{}` has no effect under this `properties.security.protocol`",
            idle.key
        ))
        .help("set that to `SSL`, `SASL_PLAINTEXT` or `SASL_SSL`")
        .at(idle.key_location));
    }
    let security = if has_sasl { sasl(options)? } else { AuthConfig::plaintext() };
    Ok(builder.security(if has_tls { security.with_tls(tls(options)?) } else { security }))
}

fn sasl(options: &Options) -> Result<AuthConfig> {
    let (user, password) = match options.get("properties.sasl.jaas.config") {
        Some(line) => jaas_value(&line.value, "username")
            .zip(jaas_value(&line.value, "password"))
            .ok_or_else(|| {
                line.invalid(r#"a login module with `username="..." password="..."`"#)
            })?,
        None => (
            options.required("properties.sasl.username")?.value.clone(),
            options.required("properties.sasl.password")?.value.clone(),
        ),
    };
    Ok(MECHANISM.read(options)?(user, password))
}

/// What stands after `key=` in a line such as `Module required username="a" password='b';`.
fn jaas_value(line: &str, key: &str) -> Option<String> {
    let mut rest = line;
    loop {
        let (before, after) = rest.split_once('=')?;
        let (after, mut value) = (after.trim_start(), String::new());
        let quote = after.chars().next().filter(|first| ['"', '\''].contains(first));
        let mut characters = after[usize::from(quote.is_some())..].chars();
        let is_end = |character: char| {
            quote.map_or(character.is_whitespace() || character == ';', |quote| character == quote)
        };
        while let Some(character) = characters.next().filter(|next| !is_end(*next)) {
            value.push(if character == '\\' { characters.next()? } else { character });
        }
        if before.split_whitespace().next_back() == Some(key) {
            return Some(value);
        }
        rest = characters.as_str();
    }
}

fn tls(options: &Options) -> Result<TlsConfig> {
    let pem = |store: &str, store_type: &Key<()>, inline: &str| -> Result<Option<Vec<u8>>> {
        let key = |end: &str| format!("properties.ssl.{store}.{end}");
        let convert = |error: Diagnostic| error.help("convert a JKS or PKCS12 store to PEM");
        store_type.read(options).map_err(convert)?;
        let Some(setting) = options.get(&key("location")) else {
            return Ok(options.text(&key(inline)).map(Into::into));
        };
        let bytes = std::fs::read(options.path(&setting.key)?)
            .map_err(|error| setting.invalid(format!("a file: {error}")))?;
        let is_pem = bytes.windows(11).any(|window| window == b"-----BEGIN ");
        if is_pem { Ok(Some(bytes)) } else { Err(convert(setting.invalid("a PEM file"))) }
    };
    let mut config = TlsConfig::new();
    if let Some(authorities) = pem("truststore", &TRUSTSTORE_TYPE, "certificates")? {
        config = config.with_ca_cert_pem(authorities);
    }
    let keystore = |inline| pem("keystore", &KEYSTORE_TYPE, inline);
    match (keystore("certificate.chain")?, keystore("key")?) {
        (Some(chain), Some(key)) => Ok(config.with_client_cert_pem(chain, key)),
        (None, None) => Ok(config),
        _ => Err(Diagnostic::new(
            "a client certificate needs both its `key` and its `certificate.chain`",
        )
        .at(options.location())),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub(crate) message_bytes: Option<usize>,
    pub(crate) transaction_timeout: Duration,
    batch_bytes: usize,
    buffer_bytes: Option<usize>,
    compression: Compression,
    delivery_timeout: Duration,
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
            transaction_timeout: TRANSACTION_TIMEOUT.read(options)?,
            batch_bytes: BATCH_BYTES.read(options)?,
            buffer_bytes: BUFFER_BYTES.given(options)?,
            compression: COMPRESSION.read(options)?,
            delivery_timeout: DELIVERY_TIMEOUT.read(options)?,
            linger: LINGER.read(options)?,
        })
    }

    pub(crate) fn largest_message(self) -> usize {
        self.message_bytes.unwrap_or(Self::USUAL_MESSAGE_BYTES)
    }

    pub(crate) fn producer(self, kafka: &Kafka) -> ProducerBuilder {
        kafka
            .producer()
            .metrics_push(false)
            .compression(self.compression)
            .batch_size(self.batch_bytes.min(self.largest_message()))
            .linger(self.linger)
            .delivery_timeout(self.delivery_timeout)
            .max_request_size(self.largest_message())
            .buffer_memory(self.buffer_bytes.unwrap_or(32 << 20).max(self.largest_message()))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_jaas_value_may_hold_what_looks_like_another() {
        let line = r#"a.Module required username = "x password=\"no\"" password='y\\=;' z=w;"#;
        let values = ["username", "password", "z", "none"].map(|key| super::jaas_value(line, key));
        assert_eq!(
            values.each_ref().map(Option::as_deref),
            [Some(r#"x password="no""#), Some(r"y\=;"), Some("w"), None]
        );
    }
}
