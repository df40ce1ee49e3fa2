//! The key of the store, and the encryption of its records.

use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::Diagnostic;
use serde::{Deserialize, Serialize};

use super::{Change, Database, GET, PUT, Record, SERVER, Store};
use crate::secrets::Vault;

const KEY: &str = "the key";
/// The next tenants' records that are still JSON. No kind, tenant or name has a space.
const NEXT_IN_CLEAR: &str = "SELECT kind || ' ' || tenant || ' ' || name || ' ' || body FROM millrace_records \
    WHERE (kind, tenant, name) > ($1, $2, $3) AND tenant <> '' AND body LIKE '{%' ORDER BY kind, tenant, name LIMIT 100";
const MARK_ENCRYPTED: &str = "INSERT INTO millrace_formats VALUES (2)";

/// Tells whether the key is the one that the store's records were encrypted with.
#[derive(Serialize, Deserialize)]
struct KeyProof {
    name: String,
    sealed: String,
}

impl Record for KeyProof {
    const KIND: &'static str = "proof";

    fn name(&self) -> &str {
        &self.name
    }
}

pub(super) async fn open_vault(
    database: &Database,
    given: Option<&str>,
    file: &Path,
) -> Result<Vault> {
    let proof =
        database.read(GET.into(), [KeyProof::KIND, SERVER, KEY].map(String::from)).await?.pop();
    let vault = Vault::open(given, file, proof.is_none())?;
    let Some(proof) = proof else {
        let proof = KeyProof { name: KEY.into(), sealed: vault.seal(KEY, Vec::new())? };
        database.write(vec![Change::put(SERVER, &proof)?]).await?;
        return Ok(vault);
    };
    let proof: KeyProof = serde_json::from_str(&proof).context("a stored proof is damaged")?;
    vault.unseal(KEY, &proof.sealed).map_err(|_| {
        Diagnostic::new("the secret key is not the one that this store was made with")
            .help("restore secret.key in the data folder, or MILLRACE_SECRET_KEY")
    })?;
    Ok(vault)
}

impl Store {
    /// The server's own records hold no secret, and are needed to find the key wrong.
    pub(super) fn encrypt(&self, kind: &str, tenant: &str, body: String) -> Result<String> {
        match tenant {
            SERVER => Ok(body),
            _ => self.vault.seal(&format!("{kind} of {tenant}"), body.into()),
        }
    }

    pub(super) fn decrypt(&self, kind: &str, tenant: &str, body: String) -> Result<Vec<u8>> {
        match tenant {
            SERVER => Ok(body.into()),
            _ => self.vault.unseal(&format!("{kind} of {tenant}"), &body),
        }
    }

    /// Takes the store to format 2. After a crash, it goes on with the records that are left.
    pub(super) async fn encrypt_format_1(&self) -> Result<()> {
        let mut last = <[String; 3]>::default();
        loop {
            let records = self.database.read(NEXT_IN_CLEAR.into(), last.clone()).await?;
            let records = Vec::from_iter(
                records
                    .iter()
                    .map(|record| Vec::from_iter(record.splitn(4, ' ').map(String::from))),
            );
            let Some(key) = records.last().and_then(|record| record.first_chunk()) else { break };
            last.clone_from(key);
            self.write(records.into_iter().map(|record| Change(PUT, record)).collect()).await?;
        }
        self.database.vacuum().await?;
        self.write(vec![Change(MARK_ENCRYPTED, Vec::new())]).await
    }
}
