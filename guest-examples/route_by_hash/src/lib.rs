//! Spreads rows over `tables` by the CRC-32 of the text of `column`. For integers and UTF-8 text,
//! MySQL's `CRC32(column) % N` is the index of a row's table. NULL goes to the first.

use millrace_guest::{Any, Batch, Destination, Input, Result, Router, RouterPlan, Value};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    column: String,
    /// Each as `database.table`.
    tables: Vec<String>,
}

pub struct RouteByHash {
    column: Input<Any>,
    tables: Vec<Destination>,
}

impl Router for RouteByHash {
    type Config = Config;

    fn plan(config: Config, plan: &mut RouterPlan) -> Result<Self> {
        if config.tables.is_empty() {
            return Err("`tables` may not be empty".into());
        }
        let tables = config.tables.iter().map(|table| plan.destination(table));
        Ok(RouteByHash {
            tables: tables.collect::<Result<_>>()?,
            column: plan.read(&config.column)?,
        })
    }

    fn route(&self, batch: &Batch, row: usize) -> Result<Destination> {
        let hash = match batch.get(self.column, row) {
            None => 0,
            Some(Value::Text(text)) => crc32fast::hash(text.as_bytes()),
            Some(Value::Bytes(bytes)) => crc32fast::hash(bytes),
            Some(Value::Integer(number)) if let Ok(number) = i64::try_from(number) => {
                crc32fast::hash(itoa::Buffer::new().format(number).as_bytes())
            }
            Some(other) => crc32fast::hash(other.to_string().as_bytes()),
        };
        Ok(self.tables[hash as usize % self.tables.len()])
    }
}

millrace_guest::export_router!(RouteByHash);

#[cfg(test)]
mod tests {
    use millrace_guest::testing::Sample;

    /// The CRC-32 of `123456789` is the standard's check value, 0xCBF43926.
    #[test]
    fn a_number_goes_where_its_text_goes() {
        let config = r#"{"column": "k", "tables": ["d.t0", "d.t1", "d.t2", "d.t3"]}"#;
        for column in ["k INT", "k TEXT"] {
            let sample = Sample::new([column], &[["123456789"], ["NULL"]]).unwrap();
            assert_eq!(sample.route::<super::RouteByHash>(config).unwrap(), ["d.t2", "d.t0"]);
        }
    }
}
