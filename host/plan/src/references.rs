//! What a pipeline's text takes from a server's connections.

use std::collections::BTreeSet;

use crate::shipping::visit;
use crate::{env, yaml};

#[derive(Default)]
pub struct References {
    pub connections: BTreeSet<String>,
    /// That one of them which is the source's.
    pub source: Option<String>,
    pub variables: BTreeSet<String>,
}

impl References {
    /// A text that does not parse has none.
    pub fn of(text: &str) -> Self {
        let mut found = References::default();
        let mut note = |keys: &[String], value: &mut String| {
            if matches!(keys, [_, key] if key == "connection") {
                found.connections.insert(value.clone());
                if keys[0] == "source" {
                    found.source = Some(value.clone());
                }
            }
            // A stray `${` is for the pipeline's own check to report.
            let _ = env::substitute(value, |name| {
                found.variables.insert(name.into());
                Ok(String::new())
            });
            Ok(())
        };
        let _ =
            yaml::parse_cheaply(text).map(|mut root| visit(&mut root, &mut Vec::new(), &mut note));
        found
    }
}
