//! `properties.ssl.*`: trust stores and key stores, which librdkafka gets as PEM.

use millrace_model::{Diagnostic, Key, OptionKind, Options, Setting, Spec};
use openssl::error::ErrorStack;
use openssl::pkcs12::Pkcs12;
use openssl::provider::Provider;
use rdkafka::ClientConfig;

type Result<T> = std::result::Result<T, Diagnostic>;

/// Whether a store is a PKCS12 file.
const TYPES: &[(&str, bool)] = &[("PEM", false), ("PKCS12", true)];
const TRUSTSTORE: Store = Store {
    is_pkcs12: Key::choice("properties.ssl.truststore.type", TYPES).or("PEM"),
    location: "properties.ssl.truststore.location",
    password: "properties.ssl.truststore.password",
};
const KEYSTORE: Store = Store {
    is_pkcs12: Key::choice("properties.ssl.keystore.type", TYPES).or("PEM"),
    location: "properties.ssl.keystore.location",
    password: "properties.ssl.keystore.password",
};
const AUTHORITIES: &str = "properties.ssl.truststore.certificates";
const CHAIN: &str = "properties.ssl.keystore.certificate.chain";
const KEY: &str = "properties.ssl.keystore.key";
const KEY_PASSWORD: &str = "properties.ssl.key.password";
const CONVERT: &str = "convert a JKS store with `keytool -importkeystore -deststoretype PKCS12`, and set its `type` to `PKCS12`";

/// The keys of one store.
struct Store {
    is_pkcs12: Key<bool>,
    location: &'static str,
    password: &'static str,
}

pub(crate) fn with_keys(spec: Spec) -> Spec {
    spec.with(OptionKind::PemFile, &[TRUSTSTORE.location, KEYSTORE.location])
        .with(OptionKind::Secret, &[AUTHORITIES, CHAIN, KEY, KEY_PASSWORD])
        .with(OptionKind::Secret, &[TRUSTSTORE.password, KEYSTORE.password])
        .with_typed(&[&TRUSTSTORE.is_pkcs12, &KEYSTORE.is_pkcs12])
}

pub(crate) fn configure(options: &Options, config: &mut ClientConfig) -> Result<()> {
    match TRUSTSTORE.read(options)?.as_deref().or(options.text(AUTHORITIES)) {
        Some(authorities) => config.set("ssl.ca.pem", authorities),
        // An OpenSSL that is built in does not know where the system keeps its authorities.
        None => config.set("ssl.ca.location", "probe"),
    };
    let keystore = KEYSTORE.read(options)?;
    match [CHAIN, KEY].map(|inline| keystore.as_deref().or(options.text(inline))) {
        [Some(chain), Some(key)] => {
            config.set("ssl.certificate.pem", chain).set("ssl.key.pem", key);
            // Without any, OpenSSL would ask for one on the terminal.
            config.set("ssl.key.password", options.text(KEY_PASSWORD).unwrap_or("none"));
            Ok(())
        }
        [None, None] => Ok(()),
        _ => Err(Diagnostic::new(
            "a client certificate needs both its `key` and its `certificate.chain`",
        )
        .at(options.location())),
    }
}

impl Store {
    /// What its file holds, as PEM.
    fn read(&self, options: &Options) -> Result<Option<String>> {
        let is_pkcs12 = self.is_pkcs12.read(options).map_err(|error| error.help(CONVERT))?;
        if let Some(idle) = options.get(self.password).filter(|_| !is_pkcs12) {
            return Err(Diagnostic::new(format!("`{}` has no effect on PEM", idle.key))
                .help(format!("for a PKCS12 file, set `{}: PKCS12`", self.is_pkcs12.name))
                .at(idle.key_location));
        }
        if !is_pkcs12 && options.get(self.location).is_none() {
            return Ok(None);
        }
        let file = options.required(self.location)?;
        let bytes = std::fs::read(options.path(self.location)?)
            .map_err(|error| file.invalid(format!("a file: {error}")))?;
        if is_pkcs12 {
            return self
                .open(file, &bytes, options.text(self.password).unwrap_or_default())
                .map(Some);
        }
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let is_pem = text.contains("-----BEGIN ");
        is_pem
            .then_some(Some(text))
            .ok_or_else(|| file.invalid("a PEM file, unless its `type` is `PKCS12`").help(CONVERT))
    }

    fn open(&self, file: &Setting, bytes: &[u8], password: &str) -> Result<String> {
        let store =
            Pkcs12::from_der(bytes).map_err(|_| file.invalid("a PKCS12 file").help(CONVERT))?;
        // Java wrote its stores with RC2 until 2021.
        let _old_ciphers = Provider::try_load(None, "legacy", true);
        let as_pem = || -> std::result::Result<Vec<u8>, ErrorStack> {
            let (content, mut pem) = (store.parse2(password)?, Vec::new());
            for certificate in content.cert.into_iter().chain(content.ca.into_iter().flatten()) {
                pem.extend(certificate.to_pem()?);
            }
            pem.extend(
                content
                    .pkey
                    .map(|key| key.private_key_to_pem_pkcs8())
                    .transpose()?
                    .unwrap_or_default(),
            );
            Ok(pem)
        };
        let pem =
            Some(password).filter(|password| !password.contains('\0')).and_then(|_| as_pem().ok());
        pem.map(|pem| String::from_utf8_lossy(&pem).into()).ok_or_else(|| {
            Diagnostic::new(format!("cannot open the store that `{}` names", self.location))
                .help(format!("check `{}`", self.password))
                .at(file.location)
        })
    }
}
