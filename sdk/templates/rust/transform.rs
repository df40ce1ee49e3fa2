//! Adds the column `domain` to a table that has `email`.

use millrace_guest::{ByRow, DataType, Result, RowTransform};

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// True by default.
    lowercase: Option<bool>,
}

millrace_guest::row! {
    /// The columns to read.
    pub struct Person {
        email: Option<String>,
    }

    /// The columns to write. All others pass through.
    pub struct Added {
        domain: Option<String> = DataType::varchar(255),
    }
}

pub struct AddDomain {
    lowercase: bool,
}

impl RowTransform for AddDomain {
    type Config = Config;
    type Input = Person;
    type Output = Added;

    fn new(config: Config) -> Result<Self> {
        Ok(AddDomain { lowercase: config.lowercase.unwrap_or(true) })
    }

    fn apply(&self, person: Person) -> Result<Added> {
        let Some(email) = person.email else { return Ok(Added { domain: None }) };
        let (_, domain) = email.rsplit_once('@').ok_or("the address has no @")?;
        let domain = if self.lowercase { domain.to_lowercase() } else { domain.into() };
        Ok(Added { domain: Some(domain) })
    }
}

millrace_guest::export_transform!(ByRow<AddDomain>);

#[test]
fn adds_the_domain() -> Result<()> {
    let sample = millrace_guest::testing::Sample::new(["email TEXT"], &[["Ann@Example.com"]])?;
    assert_eq!(sample.transform::<ByRow<AddDomain>>("{}")?, [["Ann@Example.com", "example.com"]]);
    Ok(())
}
