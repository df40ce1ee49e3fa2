//! A function for expressions: the domain of an e-mail address.

use millrace_guest::{ByRow, DataType, NoConfig, Result, RowFunction};

millrace_guest::row! {
    pub struct Arguments {
        email: Option<String>,
    }
}

pub struct Domain;

impl RowFunction for Domain {
    type Config = NoConfig;
    type Arguments = Arguments;
    type Output = Option<String>;

    fn new(_: NoConfig) -> Result<Self> {
        Ok(Domain)
    }

    fn returns(&self) -> DataType {
        DataType::varchar(255)
    }

    fn call(&self, arguments: Arguments) -> Result<Option<String>> {
        let Some(email) = arguments.email else { return Ok(None) };
        let (_, domain) = email.rsplit_once('@').ok_or("the address has no @")?;
        Ok(Some(domain.to_lowercase()))
    }
}

millrace_guest::export_function!(ByRow<Domain>);

#[test]
fn gives_the_domain() -> Result<()> {
    let sample = millrace_guest::testing::Sample::new(["email TEXT"], &[["Ann@Example.com"]])?;
    assert_eq!(sample.call::<ByRow<Domain>>("{}")?, ["example.com"]);
    Ok(())
}
