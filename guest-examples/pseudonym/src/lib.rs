//! A function for expressions: `pseudonym(email)` is a number that stands for the text, under `key`.
//! Equal texts get equal numbers, so the results still join; NULL stays NULL.

use millrace_guest::{Batch, Bytes, DataType, Function, FunctionPlan, Input, Output, Result, Rows};
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher24;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    key: String,
}

pub struct Pseudonym {
    hasher: SipHasher24,
    text: Input<Bytes>,
    result: Output<i64>,
}

impl Function for Pseudonym {
    type Config = Config;

    fn plan(config: Config, plan: &mut FunctionPlan) -> Result<Self> {
        if config.key.is_empty() {
            return Err("`key` may not be empty".into());
        }
        plan.takes(1)?;
        let hasher = SipHasher24::new_with_key(&Sha256::digest(&config.key)[..16].try_into()?);
        Ok(Pseudonym { hasher, text: plan.argument(0)?, result: plan.returns(DataType::BIGINT)? })
    }

    fn apply(&self, arguments: &Batch, rows: &mut Rows) -> Result<()> {
        for text in arguments.values(self.text) {
            rows.push(self.result, text.map(|text| self.hasher.hash(text) as i64));
        }
        Ok(())
    }
}

millrace_guest::export_function!(Pseudonym);
