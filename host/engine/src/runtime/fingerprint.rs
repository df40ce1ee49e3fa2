//! Digests that show whether a secret has changed, and from which it is slow to guess.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow};
use argon2::{Algorithm, Argon2, Params, Version};
use serde_json::Value;

/// OWASP's recommendation for passwords. Stored fingerprints rely on both numbers.
const MEMORY_KIB: u32 = 19 << 10;
const PASSES: u32 = 2;

pub(crate) struct Fingerprints {
    /// Made from the job's name, so that all of its workers and tasks come to the same digests.
    salt: String,
    /// Many tables share one rule, and a digest takes tens of milliseconds.
    known: Mutex<HashMap<String, String>>,
}

impl Fingerprints {
    pub(crate) fn new(job: &str) -> Self {
        Fingerprints { salt: format!("millrace job {job}"), known: Mutex::default() }
    }

    /// Argon2id of `content`, in hexadecimal.
    pub(crate) fn of(&self, content: &Value) -> Result<String> {
        let (text, mut known) =
            (content.to_string(), self.known.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(fingerprint) = known.get(&text) {
            return Ok(fingerprint.clone());
        }
        let mut digest = [0; 16];
        Params::new(MEMORY_KIB, PASSES, 1, Some(digest.len()))
            .map(|params| Argon2::new(Algorithm::Argon2id, Version::V0x13, params))
            .and_then(|argon2| {
                argon2.hash_password_into(text.as_bytes(), self.salt.as_bytes(), &mut digest)
            })
            .map_err(|error| anyhow!("cannot take the fingerprint of a rule: {error}"))?;
        let fingerprint = format!("{:032x}", u128::from_be_bytes(digest));
        known.insert(text, fingerprint.clone());
        Ok(fingerprint)
    }
}
