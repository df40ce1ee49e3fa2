//! A connection in PostgreSQL's own protocol, for what the driver cannot do or does slowly: the
//! replication commands, and the rows of COPY.

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use millrace_sql::SslMode;
use pgwire_replication::protocol::framing::{self, MessageReader};
use pgwire_replication::protocol::messages::auth;
use pgwire_replication::protocol::{BackendMessage, ErrorFields, parse_auth_request};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::session::SETUP;
use crate::connect::{Endpoint, SETTINGS, advice};

const PROTOCOL_3: i32 = 3 << 16;
const READ_BUFFER_BYTES: usize = 256 << 10;

pub(super) const COPY_DATA: u8 = b'd';
pub(super) const READY: u8 = b'Z';
const AUTHENTICATION: u8 = b'R';
const DATA_ROW: u8 = b'D';
const COPY_OUT: u8 = b'H';
const COPY_BOTH: u8 = b'W';

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for S {}

pub(super) type Outgoing = WriteHalf<Box<dyn Socket>>;
pub(super) type Row = Vec<Option<String>>;

pub(super) struct Wire {
    pub(super) incoming: Incoming,
    pub(super) outgoing: Outgoing,
}

pub(super) struct Incoming {
    socket: BufReader<ReadHalf<Box<dyn Socket>>>,
    messages: MessageReader,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Queries,
    /// It takes queries too.
    Replication,
}

/// Without the detail, which may quote a row.
#[derive(Debug)]
pub(super) struct ServerError {
    pub(super) code: String,
    pub(super) message: String,
}

impl ServerError {
    /// Empty for any other error.
    pub(super) fn code_of(error: &anyhow::Error) -> &str {
        error.downcast_ref::<ServerError>().map_or("", |error| &error.code)
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (PostgreSQL error {})", self.message, self.code)
    }
}

impl std::error::Error for ServerError {}

impl Incoming {
    /// Loses nothing if it is cancelled.
    pub(super) async fn next(&mut self) -> Result<BackendMessage> {
        let message = self
            .messages
            .read(&mut self.socket)
            .await
            .context("the connection to the source is lost")?;
        if message.is_error() {
            let ErrorFields { code, message, .. } = ErrorFields::parse(&message.payload);
            bail!(ServerError {
                code: code.unwrap_or_default(),
                message: message.unwrap_or_default()
            });
        }
        Ok(message)
    }

    /// `None` if no whole message has arrived.
    pub(super) fn next_if_there(&mut self) -> Option<Result<BackendMessage>> {
        self.next().now_or_never()
    }
}

impl Wire {
    pub(super) async fn open(endpoint: &Endpoint, mode: Mode) -> Result<Self> {
        let mut wire = endpoint
            .reach(
                |admitted| Wire::log_in(endpoint, admitted, mode),
                |error| {
                    let reason = format!("{error:#}");
                    let help = advice(ServerError::code_of(error), &reason);
                    (reason, help)
                },
            )
            .await?;
        wire.query(&format!("SET {}; {SETUP}", SETTINGS.join("; SET "))).await?;
        Ok(wire)
    }

    async fn log_in(
        endpoint: &Endpoint,
        admitted: Option<Vec<std::net::IpAddr>>,
        mode: Mode,
    ) -> Result<Self> {
        let address = &endpoint.address;
        let plain = match admitted {
            Some(admitted) => {
                TcpStream::connect(
                    &Vec::from_iter(
                        admitted.into_iter().map(|ip| SocketAddr::new(ip, address.port)),
                    )[..],
                )
                .await?
            }
            None => TcpStream::connect((&*address.hostname, address.port)).await?,
        };
        plain.set_nodelay(true)?;
        let (incoming, outgoing) = tokio::io::split(encrypt(endpoint, plain).await?);
        let incoming = Incoming {
            socket: BufReader::with_capacity(READ_BUFFER_BYTES, incoming),
            messages: MessageReader::with_capacity(READ_BUFFER_BYTES),
        };
        let mut wire = Wire { incoming, outgoing };
        let mut parameters = vec![
            ("user", &*address.username),
            ("database", &endpoint.database),
            ("application_name", "millrace"),
            ("client_encoding", "UTF8"),
        ];
        parameters.extend((mode == Mode::Replication).then_some(("replication", "database")));
        framing::write_startup_message(&mut wire.outgoing, PROTOCOL_3, &parameters).await?;
        wire.authenticate(&address.username, address.password.as_deref()).await?;
        Ok(wire)
    }

    async fn authenticate(&mut self, user: &str, password: Option<&str>) -> Result<()> {
        let password = || password.map(str::as_bytes).context("the server asks for a password");
        let mut exchange = None;
        loop {
            let message = self.incoming.next().await?;
            let (request, data) = match message.tag {
                READY => break,
                AUTHENTICATION => parse_auth_request(&message.payload)?,
                _ => continue,
            };
            let answer = match (request, &mut exchange) {
                (auth::OK, None) => continue,
                (auth::CLEARTEXT_PASSWORD, None) => [password()?, b"\0"].concat(),
                (auth::MD5_PASSWORD, None) => {
                    format!("{}\0", md5_hash(user.as_bytes(), password()?, data.try_into()?)).into()
                }
                (auth::SASL, None) => {
                    let first = exchange
                        .insert(ScramSha256::new(password()?, ChannelBinding::unsupported()))
                        .message();
                    [SCRAM_SHA_256.as_bytes(), b"\0", &(first.len() as u32).to_be_bytes(), first]
                        .concat()
                }
                (auth::SASL_CONTINUE, Some(exchange)) => {
                    exchange.update(data).map(|()| exchange.message().into())?
                }
                (auth::SASL_FINAL, Some(scram)) => {
                    scram.finish(data)?;
                    exchange = None;
                    continue;
                }
                _ => bail!("the server asks for another login than by password or certificate"),
            };
            framing::write_password_message(&mut self.outgoing, &answer).await?;
        }
        ensure!(exchange.is_none(), "the server has not proved that it knows the password");
        Ok(())
    }

    /// The rows of all its statements. After an error of the server's, the connection can go on.
    pub(super) async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        framing::write_query(&mut self.outgoing, sql).await?;
        self.read_until(READY).await
    }

    /// Runs a statement up to its first [`COPY_DATA`].
    pub(super) async fn begin_copy(&mut self, sql: &str, mode: Mode) -> Result<()> {
        framing::write_query(&mut self.outgoing, sql).await?;
        self.read_until(if mode == Mode::Replication { COPY_BOTH } else { COPY_OUT })
            .await
            .map(drop)
    }

    async fn read_until(&mut self, end: u8) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        loop {
            match self.incoming.next().await {
                Ok(message) if message.tag == end => return Ok(rows),
                Ok(message) if message.tag == DATA_ROW => {
                    rows.push(row_of(message.payload).context("the server sends a garbled row")?)
                }
                Ok(message) => ensure!(message.tag != READY, "the server does not begin to copy"),
                Err(error) => {
                    while error.is::<ServerError>()
                        && self.incoming.next().await.is_ok_and(|message| message.tag != READY)
                    {
                    }
                    return Err(error);
                }
            }
        }
    }
}

async fn encrypt(endpoint: &Endpoint, mut plain: TcpStream) -> Result<Box<dyn Socket>> {
    let address = &endpoint.address;
    if address.ssl_mode == SslMode::Disabled {
        return Ok(Box::new(plain));
    }
    framing::write_ssl_request(&mut plain).await?;
    if plain.read_u8().await? != b'S' {
        ensure!(address.ssl_mode == SslMode::Preferred, "the server does not support TLS");
        return Ok(Box::new(plain));
    }
    let name = address.ssl_server_name.as_ref().unwrap_or(&address.hostname).clone().try_into()?;
    let encrypted = TlsConnector::from(endpoint.tls.clone()).connect(name, plain).await;
    Ok(Box::new(encrypted.context("the TLS handshake has failed")?))
}

fn row_of(mut payload: Bytes) -> Option<Row> {
    let cells = (0..payload.try_get_u16().ok()?).map(|_| {
        let Ok(length) = usize::try_from(payload.try_get_i32().ok()?) else { return Some(None) };
        let text = (length <= payload.len()).then(|| payload.split_to(length))?;
        String::from_utf8(text.into()).ok().map(Some)
    });
    cells.collect()
}
