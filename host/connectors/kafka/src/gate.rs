//! Brokers name further addresses to connect to, and the client has no hook for checking them. So in
//! a confined process it connects through this SOCKS5 proxy (RFC 1928 and 1929), which does.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use krafka::ProxyConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// It lasts as long as the process, and serves only who has its password.
pub(crate) async fn open() -> Result<ProxyConfig> {
    let (listener, password) =
        (TcpListener::bind("127.0.0.1:0").await?, uuid::Uuid::new_v4().to_string());
    let config =
        ProxyConfig::with_credentials(listener.local_addr()?.to_string(), "millrace", &password);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, password.clone()));
        }
    });
    Ok(config)
}

async fn read<const N: usize>(client: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_counted(client: &mut TcpStream) -> Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn relay(mut client: TcpStream, password: String) -> Result<()> {
    let (_version, _methods) = (client.read_u8().await?, read_counted(&mut client).await?);
    client.write_all(&[5, 2]).await?;
    let (_version, _user) = (client.read_u8().await?, read_counted(&mut client).await?);
    ensure!(read_counted(&mut client).await? == password.as_bytes());
    client.write_all(&[1, 0]).await?;
    let host = match read(&mut client).await? {
        [5, 1, 0, 1] => IpAddr::from(read::<4>(&mut client).await?).to_string(),
        [5, 1, 0, 3] => String::from_utf8(read_counted(&mut client).await?)?,
        [5, 1, 0, 4] => IpAddr::from(read::<16>(&mut client).await?).to_string(),
        _ => bail!("no request to connect"),
    };
    let admitted = millrace_net::admitted(&host, client.read_u16().await?).await;
    let addresses = admitted
        .inspect_err(|error| tracing::warn!("the broker {error}"))?
        .context("not confined")?;
    let mut broker = TcpStream::connect(&addresses[..]).await?;
    client.set_nodelay(true).and(broker.set_nodelay(true))?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut broker, 256 << 10, 64 << 10).await?;
    Ok(())
}
