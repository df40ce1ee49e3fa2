//! Accepts connections, with TLS or without.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use millrace_model::Diagnostic;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// For a handshake, and for a request's head.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub(crate) async fn bind(
        address: SocketAddr,
        tls: Option<&(PathBuf, PathBuf)>,
    ) -> Result<Self> {
        let tls = tls.map(acceptor).transpose()?;
        let socket = TcpListener::bind(address).await.map_err(|error| {
            Diagnostic::new(format!("cannot listen on {address}: {error}"))
                .help("choose another address or port")
        })?;
        Ok(Listener { socket, tls })
    }

    pub(crate) fn url(&self) -> Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.socket.local_addr()?))
    }

    /// Never returns.
    pub(crate) async fn serve(&self, router: Router) {
        loop {
            let stream = match self.socket.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    continue;
                }
            };
            let (router, tls) = (router.clone(), self.tls.clone());
            let _ = stream.set_nodelay(true);
            tokio::spawn(async move {
                let Some(tls) = tls else { return converse(stream, router).await };
                if let Ok(Ok(stream)) =
                    tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await
                {
                    converse(stream, router).await;
                }
            });
        }
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    // Flink's client leaves an identifier's backticks unescaped, which hyper refuses. It sends one
    // request on each connection, so only the first line needs mending.
    let ((reader, writer), mut line) = (tokio::io::split(stream), Vec::new());
    let mut reader = BufReader::new(reader);
    let mut head = (&mut reader).take(8192);
    let Ok(Ok(_)) =
        tokio::time::timeout(HANDSHAKE_TIMEOUT, head.read_until(b'\n', &mut line)).await
    else {
        return;
    };
    let line = Vec::from_iter(line.split(|byte| *byte == b'`')).join(&b"%60"[..]);
    let stream = tokio::io::join(std::io::Cursor::new(line).chain(reader), writer);

    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT);
    // A client that breaks off is its own affair.
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}

fn acceptor((chain, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor> {
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read certificates in PEM from {}", chain.display()))?;
    // The parser's own error may quote the key.
    let key = PrivateKeyDer::from_pem_file(key)
        .ok()
        .with_context(|| format!("cannot read a key in PEM from {}", key.display()))?;
    let provider =
        CryptoProvider::get_default().context("the program has chosen no TLS provider")?;
    let config = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, key)
        .context("`--tls-cert` and `--tls-key` do not go together")?;
    Ok(Arc::new(config).into())
}
