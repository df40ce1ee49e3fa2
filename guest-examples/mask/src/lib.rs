//! Replaces each value of `columns` by 32 hexadecimal digits of a hash keyed with `key`.
//! Equal values stay equal, so masked columns still join; NULL stays NULL.
//!
//! The hash is SipHash-2-4 with 128 bits of output, over the value's bytes or text. Its key is
//! the first half of the SHA-256 of `key`.

use millrace_guest::{
    Any, Batch, Bytes, Column, DataType, Input, Output, Result, Rows, Transform, TransformPlan,
};
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use siphasher::sip128::{Hash128, SipHasher24};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    columns: Vec<String>,
    key: String,
}

pub struct Mask {
    hasher: SipHasher24,
    columns: Vec<(Source, Output<Bytes>)>,
}

enum Source {
    Bytes(Input<Bytes>),
    /// A number or date, which is hashed as text.
    Other(Input<Any>),
}

impl Transform for Mask {
    type Config = Config;

    fn plan(config: Config, plan: &mut TransformPlan) -> Result<Self> {
        if config.key.is_empty() || config.columns.is_empty() {
            return Err("neither `key` nor `columns` may be empty".into());
        }
        let mut columns = Vec::new();
        for name in &config.columns {
            let source = plan
                .read(name)
                .map(Source::Bytes)
                .or_else(|_| plan.read(name).map(Source::Other))?;
            let masked = Column { data_type: DataType::varchar(32), ..plan.column(name)?.clone() };
            columns.push((source, plan.write(masked)?));
        }
        let key = Sha256::digest(&config.key)[..16].try_into()?;
        Ok(Mask { hasher: SipHasher24::new_with_key(&key), columns })
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        for (source, output) in &self.columns {
            let mut push = |value: Option<&[u8]>| {
                let digits = value.map(|value| hexadecimal(self.hasher.hash(value)));
                rows.push(*output, digits.as_ref().map(|digits| digits.as_flattened()));
            };
            match *source {
                Source::Bytes(input) => batch.values(input).for_each(push),
                Source::Other(input) => {
                    let texts =
                        batch.values(input).map(|value| value.map(|value| value.to_string()));
                    texts.for_each(|text| push(text.as_deref().map(str::as_bytes)));
                }
            }
        }
        Ok(())
    }
}

/// Eight digits at a time, each in one byte of a word.
#[inline]
fn hexadecimal(hash: Hash128) -> [[u8; 8]; 4] {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let digits = |bytes: u32| {
        let spread = (u64::from(bytes) | u64::from(bytes) << 16) & 0x0000_FFFF_0000_FFFF;
        let spread = (spread | spread << 8) & 0x00FF_00FF_00FF_00FF;
        let nibbles = (spread >> 4 | spread << 8) & (15 * ONES);
        let letters = (nibbles + 6 * ONES) >> 4 & ONES;
        (nibbles + u64::from(b'0') * ONES + u64::from(b'a' - b'9' - 1) * letters).to_le_bytes()
    };
    let Hash128 { h1, h2 } = hash;
    [digits(h1 as u32), digits((h1 >> 32) as u32), digits(h2 as u32), digits((h2 >> 32) as u32)]
}

millrace_guest::export_transform!(Mask);
