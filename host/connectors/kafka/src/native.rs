//! What librdkafka can do and the `rdkafka` crate has no safe call for: checking an address before a
//! connection is made, giving a token with extensions to any kind of client, and a flush that does not linger.

#![expect(unsafe_code, reason = "these are calls into librdkafka")]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use millrace_model::{Confinement, Diagnostic};
use millrace_net::AccessToken;
use rdkafka::client::Client;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, bindings};

/// Tells a client that was made without `bootstrap.servers` where the brokers are. They name further
/// addresses to connect to, so in a confined process each connection is checked from then on.
pub(crate) fn add_brokers(client: &Client<impl ClientContext>, servers: &str) -> Result<()> {
    let (client, servers) = (client.native_ptr(), CString::new(servers)?);
    if Confinement::current().is_some() {
        // SAFETY: The configuration is a field of the live client, and so may be written. Only a
        // thread that connects to a broker reads this callback, and the client knows no broker yet.
        unsafe {
            let config = bindings::rd_kafka_conf(client).cast_mut();
            bindings::rd_kafka_conf_set_connect_cb(config, Some(connect_if_admitted));
        }
    }
    // SAFETY: The client is alive, and copies the text.
    let added = unsafe { bindings::rd_kafka_brokers_add(client, servers.as_ptr()) };
    ensure!(added > 0, Diagnostic::new("`properties.bootstrap.servers` names no broker"));
    Ok(())
}

/// Gives 0 once the connection is under way, or else the number of the error.
unsafe extern "C" fn connect_if_admitted(
    socket: c_int,
    address: *const libc::sockaddr,
    length: c_int,
    broker: *const c_char,
    _: *mut c_void,
) -> c_int {
    // SAFETY: librdkafka passes the broker's `host:port` as a C string, and a whole address of the
    // family that it names.
    let (broker, resolved) = unsafe {
        let resolved = match c_int::from((*address).sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                (IpAddr::from(address.sin_addr.s_addr.to_ne_bytes()), address.sin_port)
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                (IpAddr::from(address.sin6_addr.s6_addr), address.sin6_port)
            }
            _ => return libc::EAFNOSUPPORT,
        };
        (
            CStr::from_ptr(broker).to_string_lossy(),
            SocketAddr::new(resolved.0, u16::from_be(resolved.1)),
        )
    };
    let host = broker.rsplit_once(':').map_or(&*broker, |(host, _)| host);
    let admit = |rules: &Confinement| rules.admit(host, resolved.port(), [resolved].into_iter());
    if let Some(Err(refusal)) = Confinement::current().map(admit) {
        tracing::warn!("the broker {refusal}");
        return libc::EACCES;
    }
    // SAFETY: These are the arguments with which librdkafka would have called it.
    if unsafe { libc::connect(socket, address, length as libc::socklen_t) } == 0 {
        return 0;
    }
    match std::io::Error::last_os_error().raw_os_error() {
        Some(libc::EINPROGRESS) => 0,
        code => code.unwrap_or(libc::EIO),
    }
}

/// Sends at once what a producer holds, and says whether all is acknowledged within `time`. The crate's
/// own flush only looks now and then, and so would wait out `linger.ms` at each commit.
pub(crate) fn flush(producer: &Client<impl ClientContext>, time: Duration) -> bool {
    // SAFETY: The client is alive.
    let code =
        unsafe { bindings::rd_kafka_flush(producer.native_ptr(), time.as_millis() as c_int) };
    code == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR
}

/// The client presents this token at each login from now on.
pub(crate) fn set_token(
    client: &Client<impl ClientContext>,
    token: &AccessToken,
    extensions: &BTreeMap<String, String>,
) -> Result<()> {
    let texts = extensions.iter().flat_map(|(name, value)| [name, value]);
    let texts = texts.map(|text| CString::new(text.as_str())).collect::<Result<Vec<_>, _>>()?;
    let mut pointers = Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
    let (text, mut complaint) = (CString::new(token.text.as_str())?, [0_u8; 256]);
    let expiry = token.expires_at.duration_since(UNIX_EPOCH)?.as_millis() as i64;
    // SAFETY: The client is alive, and copies the texts. Both lengths are those of their buffers.
    let code = unsafe {
        bindings::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            text.as_ptr(),
            expiry,
            c"millrace".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            complaint.as_mut_ptr().cast(),
            complaint.len(),
        )
    };
    let complaint = CStr::from_bytes_until_nul(&complaint)?.to_string_lossy();
    let refusal = Diagnostic::new(format!("cannot log in with the OAuth token: {complaint}")).help(
        "check the `extension_` options in `properties.sasl.jaas.config`, and this machine's clock",
    );
    ensure!(code == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR, refusal);
    Ok(())
}
