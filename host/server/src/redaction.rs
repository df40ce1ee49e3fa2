//! What the role `read` is shown: no secret, and no value of a source's row.

use millrace_model::is_public;
use serde_json::Value;

use crate::records::{Connection, Pipeline};
use crate::run::{Course, LogLine, Run};

const RESTRICTED: &str = "this may quote rows or secrets, so only the role `write` can read it";

pub(crate) trait Redact {
    /// Removes what the role `read` may not see.
    fn redact(&mut self);
}

impl<T: Redact> Redact for Vec<T> {
    fn redact(&mut self) {
        self.iter_mut().for_each(T::redact);
    }
}

impl Redact for Pipeline {
    fn redact(&mut self) {
        self.text = millrace_plan::redact(&self.text);
    }
}

impl Redact for Run {
    fn redact(&mut self) {
        if let Some(problem) = self.error.as_mut().filter(|problem| problem.restricted) {
            (problem.message, problem.help) = (format!("the run has failed; {RESTRICTED}"), None);
        }
    }
}

impl Redact for LogLine {
    fn redact(&mut self) {
        if !self.is_public {
            self.message = RESTRICTED.into();
        }
    }
}

impl Redact for Course {
    /// The counts stay. Those warnings that are public are in the log too.
    fn redact(&mut self) {
        let Some(Value::Object(result)) = &mut self.result else { return };
        result.insert("warnings".into(), Value::Array(Vec::new()));
        let tables = result.get_mut("tables").and_then(Value::as_array_mut).into_iter().flatten();
        for differences in tables.filter_map(|table| table.get_mut("differences")) {
            *differences = Value::Array(Vec::new());
        }
    }
}

impl Connection {
    /// No role gets a connection's secrets back. An earlier release may have taken some for public.
    pub(crate) fn without_secrets(mut self) -> Self {
        let secrets = self.settings.extract_if(.., |key, value| !is_public(key, value));
        self.secrets.extend(secrets.map(|(key, _)| key));
        self.secrets.sort();
        self
    }
}
