//! The handshake, with TLS and the two ways of logging in that the driver has too.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use millrace_sql::{Address, SslMode};
use mysql_async::{DriverError, Result};
use mysql_common::constants::CapabilityFlags as Flags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{
    AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest,
};
use mysql_common::proto::MySerialize;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use super::packets::{Packets, malformed};
use crate::connect::MAX_PACKET_BYTES;

const NONCE_BYTES: usize = 20;
const UTF8MB4: u8 = 45;
const WANTED: Flags = Flags::CLIENT_PROTOCOL_41
    .union(Flags::CLIENT_SECURE_CONNECTION)
    .union(Flags::CLIENT_LONG_PASSWORD)
    .union(Flags::CLIENT_TRANSACTIONS)
    .union(Flags::CLIENT_PLUGIN_AUTH)
    .union(Flags::CLIENT_CONNECT_ATTRS);

/// With `admitted`, connects only to one of those.
pub(super) async fn log_in(
    address: &Address,
    admitted: Option<&[IpAddr]>,
    tls: &Arc<ClientConfig>,
) -> Result<Packets> {
    let socket = match admitted {
        Some(admitted) => {
            let admitted =
                Vec::from_iter(admitted.iter().map(|&ip| SocketAddr::new(ip, address.port)));
            TcpStream::connect(&admitted[..]).await?
        }
        None => {
            TcpStream::connect((address.hostname.trim_matches(['[', ']']), address.port)).await?
        }
    };
    socket.set_nodelay(true)?;
    SockRef::from(&socket)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    let mut packets = Packets::new(Box::new(socket));
    let hello = ParseBuf(packets.next().await?).parse::<HandshakePacket>(())?.into_owned();
    let is_encrypted = match (address.ssl_mode, hello.capabilities().contains(Flags::CLIENT_SSL)) {
        (SslMode::Disabled, _) | (SslMode::Preferred, false) => false,
        (_, false) => return Err(DriverError::NoClientSslFlagFromServer.into()),
        (_, true) => true,
    };
    let mut flags = hello.capabilities() & WANTED;
    if is_encrypted {
        flags |= Flags::CLIENT_SSL;
        packets.send(&bytes(&SslRequest::new(flags, MAX_PACKET_BYTES as u32, UTF8MB4))).await?;
        let name = address.ssl_server_name.as_ref().unwrap_or(&address.hostname);
        let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned())
            .map_err(io::Error::other)?;
        // A new buffer, so that nothing sent in the clear is taken for a part of the encrypted stream.
        let (socket, sequence) = (packets.socket, packets.sequence);
        packets =
            Packets::new(Box::new(TlsConnector::from(tls.clone()).connect(name, socket).await?));
        packets.sequence = sequence;
    }

    let plugin = hello.auth_plugin().filter(|plugin| *plugin == AuthPlugin::CachingSha2Password);
    let (plugin, mut nonce) = (plugin.unwrap_or(AuthPlugin::MysqlNativePassword), hello.nonce());
    let response = HandshakeResponse::new(
        Some(scramble(&plugin, address, &mut nonce)?),
        (8, 0, 0),
        Some(address.username.as_bytes()),
        None::<&[u8]>,
        Some(plugin),
        flags,
        flags
            .contains(Flags::CLIENT_CONNECT_ATTRS)
            .then(|| [("program_name".into(), "millrace".into())].into()),
        MAX_PACKET_BYTES as u32,
    );
    packets.send(&bytes(&response)).await?;
    let password = [address.password.as_deref().unwrap_or_default().as_bytes(), &[0]].concat();
    // Each turn is a switch of plugin, or a step of caching_sha2_password.
    loop {
        let answer = match packets.next().await? {
            [0, ..] => return Ok(packets),
            [1, 3] => continue,
            [1, 4] if is_encrypted => password.clone(),
            [1, 4] => vec![2],
            [1, key @ ..] if key.starts_with(b"-----BEGIN ") => {
                let masked =
                    password.iter().zip(nonce.iter().cycle()).map(|(byte, mask)| byte ^ mask);
                mysql_common::crypto::encrypt(&Vec::from_iter(masked), key)
            }
            switch @ [0xFE, ..] => {
                let switch = ParseBuf(switch).parse::<AuthSwitchRequest>(())?;
                nonce = switch.plugin_data().into();
                scramble(&switch.auth_plugin(), address, &mut nonce)?
            }
            _ => return Err(malformed()),
        };
        packets.send(&answer).await?;
    }
}

fn scramble(plugin: &AuthPlugin, address: &Address, nonce: &mut Vec<u8>) -> Result<Vec<u8>> {
    if !matches!(plugin, AuthPlugin::CachingSha2Password | AuthPlugin::MysqlNativePassword) {
        let name = String::from_utf8_lossy(plugin.as_bytes()).into();
        return Err(DriverError::UnknownAuthPlugin { name }.into());
    }
    nonce.resize(NONCE_BYTES, 0);
    Ok(plugin
        .gen_data(address.password.as_deref(), nonce)
        .map(|data| data.to_vec())
        .unwrap_or_default())
}

fn bytes(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}
