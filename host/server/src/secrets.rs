//! Random names, hashes, and the encryption of tenants' records.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering};

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use millrace_model::Diagnostic;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use sha2::{Digest, Sha256};

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("the system gives no randomness"))?;
    Ok(bytes)
}

pub(crate) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hexadecimal(&Sha256::digest(bytes))
}

/// 32 hexadecimal digits, as Flink's job ids have. Later ones sort later.
pub(crate) fn new_id() -> Result<String> {
    static LAST: AtomicI64 = AtomicI64::new(0);
    let now = Timestamp::now().as_microsecond();
    let later = |last: i64| now.max(last + 1);
    let time = later(LAST.update(Ordering::Relaxed, Ordering::Relaxed, later));
    Ok(format!("{time:013x}{:.19}", hexadecimal(&random::<10>()?)))
}

/// Writes a file that only this user can read, whole or not at all.
pub(crate) fn write_private(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs::File::open(folder)?.sync_all()
}

pub(crate) struct Vault(LessSafeKey);

impl Vault {
    /// With the `given` key, or else with that in `file`, which is made for a store that `is_new`.
    pub(crate) fn open(given: Option<&str>, file: &Path, is_new: bool) -> Result<Self> {
        let text = match (given, fs::read_to_string(file)) {
            (Some(given), _) => given.into(),
            (None, Err(error)) if error.kind() == ErrorKind::NotFound && is_new => {
                let text = BASE64_STANDARD.encode(random::<32>()?);
                write_private(file, text.as_bytes())?;
                text
            }
            (None, text) => text.map_err(|error| {
                Diagnostic::new(format!("cannot read the key {}: {error}", file.display()))
                    .help("restore that file, or set MILLRACE_SECRET_KEY to what it held")
            })?,
        };
        let bytes = BASE64_STANDARD.decode(text.trim()).unwrap_or_default();
        let key = UnboundKey::new(&AES_256_GCM, &bytes).map_err(|_| {
            Diagnostic::new("the secret key must be 32 bytes in Base64")
                .help("`openssl rand -base64 32` makes one")
        })?;
        Ok(Vault(LessSafeKey::new(key)))
    }

    /// The result opens only for the same `owner`, so it is useless in another tenant's record.
    pub(crate) fn seal(&self, owner: &str, mut plain: Vec<u8>) -> Result<String> {
        let nonce = random::<NONCE_LEN>()?;
        self.0
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(owner),
                &mut plain,
            )
            .map_err(|_| anyhow!("cannot encrypt the secrets of {owner}"))?;
        Ok(BASE64_STANDARD.encode([&nonce[..], &plain].concat()))
    }

    pub(crate) fn unseal(&self, owner: &str, sealed: &str) -> Result<Vec<u8>> {
        let opened = || {
            let mut bytes = BASE64_STANDARD.decode(sealed).ok()?;
            let (nonce, rest) = bytes.split_first_chunk_mut()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            Some(self.0.open_in_place(nonce, Aad::from(owner), rest).ok()?.to_vec())
        };
        opened().with_context(|| format!("cannot decrypt the secrets of {owner}"))
    }
}
