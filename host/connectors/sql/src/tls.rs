//! The TLS settings of a connection.

use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_model::Diagnostic;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::{Address, SslMode};

impl Address {
    pub fn tls(&self) -> Result<ClientConfig, Diagnostic> {
        config(self).map_err(|error| Diagnostic::new(format!("{error:#}")).at(self.location))
    }
}

fn config(address: &Address) -> Result<ClientConfig> {
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but is what the MySQL driver has too"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let certificates =
        |pem: &[u8]| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let roots = || -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        match &address.ssl_ca {
            Some(pem) => drop(
                roots.add_parsable_certificates(certificates(pem).context("`ssl-ca` is not PEM")?),
            ),
            None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        }
        Ok(roots)
    };
    let builder = if address.ssl_mode == SslMode::VerifyIdentity {
        builder.with_root_certificates(roots()?)
    } else {
        let roots = (address.ssl_mode == SslMode::VerifyCa).then(roots).transpose()?;
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyName { provider, roots }))
    };
    let Some((cert, key)) = &address.ssl_cert_and_key else {
        return Ok(builder.with_no_client_auth());
    };
    // The parser's own error may quote the key.
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("`ssl-key` is not a key in PEM")?;
    Ok(builder.with_client_auth_cert(certificates(cert).context("`ssl-cert` is not PEM")?, key)?)
}

/// Takes a certificate whatever name it has.
#[derive(Debug)]
struct AnyName {
    provider: Arc<CryptoProvider>,
    /// One of them must have signed it. `None` under `preferred` and `required`.
    roots: Option<RootCertStore>,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let algorithms = self.provider.signature_verification_algorithms.all;
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                algorithms,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            cert,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            cert,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
