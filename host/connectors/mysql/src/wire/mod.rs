//! A connection that only reads tables or the binlog. The driver allocates for every row and text
//! value, holds each event whole, and gives no access to its packets; this one decodes them where they lie.

mod login;
mod packets;
mod row;

use std::net::IpAddr;
use std::sync::Arc;

use millrace_sql::Address;
use mysql_async::Result;
use tokio_rustls::rustls::ClientConfig;

use self::packets::{Packets, malformed};
use self::row::Form;
pub(crate) use self::row::{Cell, Rows};
use crate::bytes::Bytes;

const QUIT: u8 = 0x01;
const QUERY: u8 = 0x03;
const BINLOG_DUMP: u8 = 0x12;
const REGISTER_REPLICA: u8 = 0x15;
const PREPARE: u8 = 0x16;
const EXECUTE: u8 = 0x17;
const CLOSE: u8 = 0x19;
const OK: u8 = 0x00;
const END: u8 = 0xFE;

/// After an error or a cancelled call, it is of no more use.
pub(crate) struct Wire {
    packets: Packets,
    /// Those of the last query.
    forms: Vec<Form>,
    statement: Option<[u8; 4]>,
    /// It has no rows waiting, so a farewell would be heard.
    is_idle: bool,
}

impl Wire {
    pub(crate) async fn connect(
        address: &Address,
        admitted: Option<&[IpAddr]>,
        tls: &Arc<ClientConfig>,
    ) -> Result<Wire> {
        let packets = login::log_in(address, admitted, tls).await?;
        Ok(Wire { packets, forms: Vec::new(), statement: None, is_idle: true })
    }

    /// For a statement that gives no rows.
    pub(crate) async fn execute(&mut self, statement: &str) -> Result<()> {
        self.packets.command(QUERY, statement.as_bytes()).await?;
        if self.packets.next().await?.first() == Some(&OK) { Ok(()) } else { Err(malformed()) }
    }

    /// Its rows must all be read before the next call.
    pub(crate) async fn query(&mut self, query: impl AsRef<[u8]>) -> Result<()> {
        self.is_idle = false;
        if let Some(statement) = self.statement.take() {
            self.packets.command(CLOSE, &statement).await?;
        }
        self.packets.command(PREPARE, query.as_ref()).await?;
        let &[OK, a, b, c, d, low, high, 0, 0, ..] = self.packets.next().await? else {
            return Err(malformed());
        };
        self.statement = Some([a, b, c, d]);
        self.read_forms(u16::from_le_bytes([low, high]).into()).await?;
        // No cursor, and one iteration.
        self.packets.command(EXECUTE, &[a, b, c, d, 0, 1, 0, 0, 0]).await?;
        let columns = Bytes(self.packets.next().await?).packed().ok_or_else(malformed)?;
        self.read_forms(columns).await
    }

    /// Asks for the binlog from a place on. Unless it `waits` for more, the server ends it at its end.
    pub(crate) async fn dump_binlog(
        &mut self,
        server_id: u32,
        (file, offset): (&str, u32),
        waits: bool,
    ) -> Result<()> {
        // No host, user or password, and zeros for the port, the rank and the source's id.
        let replica = [&server_id.to_le_bytes()[..], &[0; 13]].concat();
        self.packets.command(REGISTER_REPLICA, &replica).await?;
        self.packets.next().await?;
        self.is_idle = false;
        let flags = u16::from(!waits).to_le_bytes();
        let request =
            [&offset.to_le_bytes()[..], &flags, &server_id.to_le_bytes(), file.as_bytes()];
        self.packets.command(BINLOG_DUMP, &request.concat()).await
    }

    /// Up to 16 MB of an event, and whether it ends there. `None` once the server has ended the
    /// binlog. Safe to cancel.
    pub(crate) async fn event_part(&mut self, is_first: bool) -> Result<Option<(&[u8], bool)>> {
        match self.packets.next_part(is_first).await? {
            part if !is_first => Ok(Some(part)),
            ([OK, event @ ..], is_last) => Ok(Some((event, is_last))),
            ([END, ..], _) => Ok(None),
            _ => Err(malformed()),
        }
    }

    async fn read_forms(&mut self, columns: usize) -> Result<()> {
        self.forms.clear();
        for _ in 0..columns {
            self.forms.push(Form::read(self.packets.next().await?).ok_or_else(malformed)?);
        }
        let is_whole = columns > 0 && self.packets.next().await?.first() == Some(&END);
        if is_whole { Ok(()) } else { Err(malformed()) }
    }

    pub(crate) async fn row(&mut self) -> Result<Option<Rows<'_>>> {
        self.rows(|_| false).await
    }

    /// At least one row, and then those that have come already, for as long as `wants_more` says so.
    /// That gets each row's size in bytes.
    pub(crate) async fn rows(
        &mut self,
        mut wants_more: impl FnMut(usize) -> bool,
    ) -> Result<Option<Rows<'_>>> {
        if self.packets.has_waiting(OK) {
            let payloads = self.packets.take_waiting(OK, |payload| wants_more(payload.len()));
            return Ok(Some(Rows { forms: &self.forms, payloads }));
        }
        match self.packets.next().await? {
            payload @ [OK, ..] => {
                wants_more(payload.len());
                Ok(Some(Rows { forms: &self.forms, payloads: vec![payload] }))
            }
            [END, ..] => {
                self.is_idle = true;
                Ok(None)
            }
            _ => Err(malformed()),
        }
    }
}

/// Without a farewell, the server logs an aborted connection.
impl Drop for Wire {
    fn drop(&mut self) {
        if self.is_idle {
            let _ = futures_util::FutureExt::now_or_never(tokio::task::unconstrained(
                self.packets.command(QUIT, &[]),
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_model::{Options, Setting};
    use mysql_async::prelude::Queryable;

    use super::*;
    use crate::connect::Endpoint;

    fn endpoint(user: &str, password: &str, ssl_mode: &str) -> Endpoint {
        let port = std::env::var("MYSQL80_PORT").expect("run the tests with ./dev test");
        let keys = [
            ("hostname", "127.0.0.1"),
            ("port", &port),
            ("username", user),
            ("password", password),
            ("ssl-mode", ssl_mode),
        ];
        let location = Default::default();
        let settings = keys.map(|(key, value)| Setting {
            key: key.into(),
            value: value.into(),
            key_location: location,
            location,
        });
        Endpoint::new(&Options::new("the source", location, Default::default(), settings.into()))
            .unwrap()
    }

    /// In a job the driver logs in first, after which the server asks for less.
    #[tokio::test]
    async fn logs_in_as_a_user_that_the_server_has_not_cached() {
        const PASSWORD: &str = "a password that is longer than the nonce";
        let mut root = endpoint("root", "", "disabled").connect().await.unwrap();
        for plugin in ["caching_sha2_password", "mysql_native_password"] {
            for ssl_mode in ["disabled", "required"] {
                let create = format!(
                    "DROP USER IF EXISTS wired; CREATE USER wired IDENTIFIED WITH {plugin} BY '{PASSWORD}'"
                );
                root.query_drop(create).await.unwrap();
                let refusal = endpoint("wired", "wrong", ssl_mode).wire().await.err().unwrap();
                assert!(refusal.to_string().contains("Access denied"), "{refusal}");
                for _ in 0..2 {
                    endpoint("wired", PASSWORD, ssl_mode).wire().await.unwrap();
                }
            }
        }
    }

    /// A payload of exactly one full packet is followed by an empty one.
    #[tokio::test]
    async fn joins_the_packets_of_a_large_row() {
        let mut wire = endpoint("root", "", "disabled").wire().await.unwrap();
        for length in (0xFF_FFF7..0xFF_FFFC).chain([0x200_0000]) {
            wire.query(&format!("SELECT REPEAT('x', {length})")).await.unwrap();
            let is_whole = |(): &mut (), cell| {
                matches!(cell, Cell::Bytes(bytes) if bytes.len() == length).then_some(())
            };
            wire.row().await.unwrap().unwrap().read([()].into_iter(), is_whole).unwrap();
            assert!(wire.row().await.unwrap().is_none());
        }
    }
}
