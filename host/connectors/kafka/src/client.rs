//! `properties.*`, under the names that Kafka's own client has.

use std::time::Duration;

use krafka::auth::{AuthConfig, TlsConfig};
use krafka::producer::ProducerBuilder;
use krafka::{Compression, Kafka, KafkaBuilder};
use millrace_model::{Diagnostic, Options};

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) const SERVERS: &str = "properties.bootstrap.servers";
pub(crate) const SECRETS: &[&str] = &[
    "properties.sasl.jaas.config",
    "properties.sasl.password",
    "properties.ssl.truststore.certificates",
    "properties.ssl.keystore.key",
    "properties.ssl.keystore.certificate.chain",
];
pub(crate) const PEM_FILES: &[&str] =
    &["properties.ssl.truststore.location", "properties.ssl.keystore.location"];
/// The client's other keys.
pub(crate) const KEYS: &[&str] = &[
    "properties.client.id",
    "properties.request.timeout.ms",
    "properties.security.protocol",
    "properties.sasl.mechanism",
    "properties.sasl.username",
    "properties.ssl.truststore.type",
    "properties.ssl.keystore.type",
    "properties.acks",
    "properties.enable.idempotence",
    "properties.batch.size",
    "properties.buffer.memory",
    "properties.compression.type",
    "properties.delivery.timeout.ms",
    "properties.linger.ms",
    "properties.max.request.size",
    "properties.transaction.timeout.ms",
];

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

fn millis(options: &Options, key: &str, least: u64) -> Result<Option<Duration>> {
    Ok(options.number(key, least..=i32::MAX as u64)?.map(Duration::from_millis))
}

pub(crate) fn connection(options: &Options, servers: &str) -> Result<KafkaBuilder> {
    let builder = Kafka::builder(servers)
        .client_id(options.text("properties.client.id").unwrap_or("millrace"));
    let timeout =
        millis(options, "properties.request.timeout.ms", 1000)?.unwrap_or(Duration::from_secs(30));
    let builder =
        builder.request_timeout(timeout).connect_timeout(timeout.min(Duration::from_secs(10)));
    let protocols = [
        ("PLAINTEXT", (false, false)),
        ("SSL", (false, true)),
        ("SASL_PLAINTEXT", (true, false)),
        ("SASL_SSL", (true, true)),
    ];
    let (has_sasl, has_tls) =
        options.choice("properties.security.protocol", &protocols)?.unwrap_or_default();
    let is_idle =
        |key: &&&str| key.contains(".sasl.") && !has_sasl || key.contains(".ssl.") && !has_tls;
    if let Some(idle) = KEYS.iter().filter(is_idle).find_map(|key| options.get(key)) {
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
    let mechanisms: [(&str, fn(_, _) -> _); 3] = [
        ("PLAIN", AuthConfig::sasl_plain),
        ("SCRAM-SHA-256", AuthConfig::sasl_scram_sha256),
        ("SCRAM-SHA-512", AuthConfig::sasl_scram_sha512),
    ];
    Ok(options.required_choice("properties.sasl.mechanism", &mechanisms)?(user, password))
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
    let pem = |store: &str, inline: &str| -> Result<Option<Vec<u8>>> {
        let key = |end: &str| format!("properties.ssl.{store}.{end}");
        let convert = |error: Diagnostic| error.help("convert a JKS or PKCS12 store to PEM");
        options.choice(&key("type"), &[("PEM", ())]).map_err(convert)?;
        let Some(setting) = options.get(&key("location")) else {
            return Ok(options.text(&key(inline)).map(Into::into));
        };
        let bytes = std::fs::read(options.path(&setting.key)?)
            .map_err(|error| setting.invalid(format!("a file: {error}")))?;
        let is_pem = bytes.windows(11).any(|window| window == b"-----BEGIN ");
        if is_pem { Ok(Some(bytes)) } else { Err(convert(setting.invalid("a PEM file"))) }
    };
    let mut config = TlsConfig::new();
    if let Some(authorities) = pem("truststore", "certificates")? {
        config = config.with_ca_cert_pem(authorities);
    }
    match (pem("keystore", "certificate.chain")?, pem("keystore", "key")?) {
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
        options.choice("properties.acks", &[("all", ()), ("-1", ())]).map_err(needed)?;
        options.choice("properties.enable.idempotence", &[("true", ())]).map_err(needed)?;
        use Compression::{Gzip, Lz4, Snappy, Zstd};
        let codecs = [
            ("none", Compression::None),
            ("gzip", Gzip),
            ("snappy", Snappy),
            ("lz4", Lz4),
            ("zstd", Zstd),
        ];
        let bytes = |key| options.number(key, 1024..=1 << 30);
        Ok(Tuning {
            message_bytes: bytes("properties.max.request.size")?,
            // The most that a broker allows by default.
            transaction_timeout: millis(options, "properties.transaction.timeout.ms", 1000)?
                .unwrap_or(Duration::from_secs(900)),
            batch_bytes: bytes("properties.batch.size")?.unwrap_or(512 << 10),
            buffer_bytes: bytes("properties.buffer.memory")?,
            compression: options
                .choice("properties.compression.type", &codecs)?
                .unwrap_or(Compression::None),
            delivery_timeout: millis(options, "properties.delivery.timeout.ms", 1000)?
                .unwrap_or(Duration::from_secs(120)),
            linger: millis(options, "properties.linger.ms", 0)?
                .unwrap_or(Duration::from_millis(10)),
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
