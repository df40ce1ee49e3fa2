//! Sends people to one of two tables, by their `email`.

use millrace_guest::{ByRow, Result, RowRouter};

const STAFF: &str = "crm.staff";
const CUSTOMERS: &str = "crm.customers";

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// That of the staff; example.com by default.
    domain: Option<String>,
}

millrace_guest::row! {
    /// The columns to read.
    pub struct Person {
        email: Option<String>,
    }
}

pub struct ByDomain {
    ending: String,
}

impl RowRouter for ByDomain {
    type Config = Config;
    type Input = Person;

    fn new(config: Config) -> Result<Self> {
        Ok(ByDomain { ending: format!("@{}", config.domain.as_deref().unwrap_or("example.com")) })
    }

    fn tables(&self) -> Vec<&str> {
        vec![STAFF, CUSTOMERS]
    }

    fn route(&self, person: Person) -> Result<&str> {
        let is_staff =
            person.email.is_some_and(|email| email.to_lowercase().ends_with(&self.ending));
        Ok(if is_staff { STAFF } else { CUSTOMERS })
    }
}

millrace_guest::export_router!(ByRow<ByDomain>);

#[test]
fn staff_have_their_own_table() -> Result<()> {
    let rows = [["Ann@Example.com"], ["NULL"]];
    let sample = millrace_guest::testing::Sample::new(["email TEXT"], &rows)?;
    assert_eq!(sample.route::<ByRow<ByDomain>>("{}")?, [STAFF, CUSTOMERS]);
    Ok(())
}
