//! `properties.sasl.*`: a password, or a token from an OAuth server.

use std::collections::BTreeMap;

use millrace_model::{Diagnostic, Key, OptionKind, Options, Spec};
use millrace_net::{OAuthClient, plain_url};
use rdkafka::ClientConfig;

const OAUTH: &str = "OAUTHBEARER";
const MECHANISM: Key<&str> = Key::choice(
    "properties.sasl.mechanism",
    &[
        ("PLAIN", "PLAIN"),
        ("SCRAM-SHA-256", "SCRAM-SHA-256"),
        ("SCRAM-SHA-512", "SCRAM-SHA-512"),
        (OAUTH, OAUTH),
    ],
);
const JAAS: &str = "properties.sasl.jaas.config";
const USERNAME: &str = "properties.sasl.username";
const PASSWORD: &str = "properties.sasl.password";
const TOKEN_URL: &str = "properties.sasl.oauthbearer.token.endpoint.url";
const CLIENT_ID: &str = "properties.sasl.oauthbearer.client.credentials.client.id";
const CLIENT_SECRET: &str = "properties.sasl.oauthbearer.client.credentials.client.secret";
const SCOPE: &str = "properties.sasl.oauthbearer.scope";
/// Kafka's own client needs this class named. Any other would log in in some other way.
const HANDLER: Key<()> = Key::choice(
    "properties.sasl.login.callback.handler.class",
    &[
        ("org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler", ()),
        (
            "org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler",
            (),
        ),
    ],
);

/// What a login by OAUTHBEARER presents.
pub(crate) struct Bearer {
    pub(crate) tokens: OAuthClient,
    /// SASL's extensions (RFC 7628), such as Confluent Cloud's `logicalCluster`.
    pub(crate) extensions: BTreeMap<String, String>,
}

pub(crate) fn with_keys(spec: Spec) -> Spec {
    spec.with(OptionKind::Plain, &[USERNAME, CLIENT_ID, SCOPE])
        .with(OptionKind::Address, &[TOKEN_URL])
        .with(OptionKind::Secret, &[JAAS, PASSWORD, CLIENT_SECRET])
        .with_typed(&[&MECHANISM, &HANDLER])
}

pub(crate) fn configure(
    options: &Options,
    config: &mut ClientConfig,
) -> Result<Option<Bearer>, Diagnostic> {
    let (mechanism, line) = (MECHANISM.read(options)?, options.get(JAAS));
    let foreign: &[&str] = match mechanism {
        OAUTH => &[USERNAME, PASSWORD],
        _ => &[TOKEN_URL, CLIENT_ID, CLIENT_SECRET, SCOPE, HANDLER.name],
    };
    if let Some(idle) = foreign.iter().find_map(|key| options.get(key)) {
        let message = format!("`{}` has no effect under `{mechanism}`", idle.key);
        return Err(Diagnostic::new(message).help("remove it").at(idle.key_location));
    }
    let module = line.map(|line| jaas_options(&line.value)).unwrap_or_default();
    let either = |name: &str, key: &str| match (module.get(name), line) {
        (Some(value), _) => Ok(value.as_str()),
        (None, Some(line)) if options.get(key).is_none() => {
            Err(line.invalid(format!(r#"a login module with `{name}="..."`"#)))
        }
        (None, _) => options.required(key).map(|setting| setting.value.as_str()),
    };
    config.set("sasl.mechanism", mechanism);
    if mechanism != OAUTH {
        config.set("sasl.username", either("username", USERNAME)?);
        config.set("sasl.password", either("password", PASSWORD)?);
        return Ok(None);
    }
    HANDLER.given(options)?;
    let endpoint = options.required(TOKEN_URL)?;
    let endpoint = plain_url(endpoint.value.trim())
        .ok_or_else(|| endpoint.invalid("a URL such as `https://login.example.com/token`"))?;
    let client = [
        either("clientId", CLIENT_ID)?,
        either("clientSecret", CLIENT_SECRET)?,
        either("scope", SCOPE).unwrap_or_default(),
    ];
    let keys = format!("`{TOKEN_URL}`, and the client's id, secret and scope");
    let extensions = module.iter().filter_map(|(name, value)| {
        Some((name.strip_prefix("extension_")?.to_owned(), value.clone()))
    });
    Ok(Some(Bearer {
        tokens: OAuthClient::with_header(endpoint, client, keys),
        extensions: extensions.collect(),
    }))
}

/// The options of a line such as `Module required username="a" password='b';`.
fn jaas_options(line: &str) -> BTreeMap<String, String> {
    let (mut options, mut rest) = (BTreeMap::new(), line);
    while let Some((before, after)) = rest.split_once('=') {
        let (after, mut value) = (after.trim_start(), String::new());
        let quote = after.chars().next().filter(|first| ['"', '\''].contains(first));
        let mut characters = after[usize::from(quote.is_some())..].chars();
        let is_end = |character: char| {
            quote.map_or(character.is_whitespace() || character == ';', |quote| character == quote)
        };
        while let Some(character) = characters.next().filter(|next| !is_end(*next)) {
            value.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
        options.extend(before.split_whitespace().next_back().map(|name| (name.into(), value)));
        rest = characters.as_str();
    }
    options
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_jaas_value_may_hold_what_looks_like_another() {
        let line = r#"a.Module required username = "x password=\"no\"" password='y\\=;' z=w;"#;
        let expected = [("password", r"y\=;"), ("username", r#"x password="no""#), ("z", "w")];
        assert_eq!(
            super::jaas_options(line),
            expected.map(|(name, value)| (name.into(), value.into())).into()
        );
    }
}
