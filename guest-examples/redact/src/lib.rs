//! Replaces e-mail addresses, phone numbers and card numbers in free text by `[mail]`, `[phone]`
//! and `[card]`. None of these is longer than what it replaces, so each column keeps its type.

mod find;

use millrace_guest::{
    Batch, DataType, Input, Output, Result, Rows, Text, Transform, TransformPlan,
};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Text columns.
    columns: Vec<String>,
    /// What to hide; all three by default.
    kinds: Option<Vec<Kind>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Email,
    Phone,
    Card,
}

pub struct Redact {
    columns: Vec<(Input<Text>, Output<Text>)>,
    kinds: Vec<Kind>,
}

impl Transform for Redact {
    type Config = Config;

    fn plan(config: Config, plan: &mut TransformPlan) -> Result<Self> {
        let kinds = config.kinds.unwrap_or(vec![Kind::Email, Kind::Phone, Kind::Card]);
        if config.columns.is_empty() || kinds.is_empty() {
            return Err("neither `columns` nor `kinds` may be empty".into());
        }
        let columns = config.columns.iter().map(|name| {
            let column = plan.column(name)?.clone();
            match column.data_type {
                DataType::Text(_) => Ok((plan.read(name)?, plan.write(column)?)),
                other => Err(format!("`{name}` is {other}, not free text").into()),
            }
        });
        Ok(Redact { columns: columns.collect::<Result<_>>()?, kinds })
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        let mut redacted = String::new();
        for &(from, to) in &self.columns {
            for text in batch.values(from) {
                rows.push(to, text.map(|text| self.redact(text, &mut redacted)));
            }
        }
        Ok(())
    }
}

impl Redact {
    fn redact<'a>(&self, text: &'a str, redacted: &'a mut String) -> &'a str {
        redacted.clear();
        let (mut copied, mut searched) = (0, 0);
        while let Some((kind, found)) = find::next(text, searched) {
            searched = found.end;
            if self.kinds.contains(&kind) {
                let label = match kind {
                    Kind::Email => "[mail]",
                    Kind::Phone => "[phone]",
                    Kind::Card => "[card]",
                };
                redacted.extend([&text[copied..found.start], label]);
                copied = found.end;
            }
        }
        if copied == 0 {
            return text;
        }
        redacted.push_str(&text[copied..]);
        redacted
    }
}

millrace_guest::export_transform!(Redact);

#[cfg(test)]
mod tests {
    use millrace_guest::testing::Sample;

    #[test]
    fn hides_what_identifies_and_leaves_the_rest() {
        let changed = [
            ("write to Ann.Lee+shop@mail.example.co.uk.", "write to [mail]."),
            ("请联系a@b.cn谢谢, josé@müller.de", "请联系[mail]谢谢, [mail]"),
            ("5551234567@sms.example.com", "[mail]"),
            ("call +1 (555) 010-4477 or 555.010.4477!", "call [phone] or [phone]!"),
            ("(030) 901820, +4930901820, 13800138000", "[phone], [phone], [phone]"),
            ("555-010-4477 555-010-4478", "[phone] [phone]"),
            ("01 23 45 67 89 or 555-0104", "[phone] or [phone]"),
            // The card networks' published test numbers.
            ("4111 1111 1111 1111 12/30", "[card] 12/30"),
            ("order 7 3782-822463-10005, card5555555555554444", "order 7 [card], card[card]"),
        ];
        let kept = [
            "2024-12-25 10:30:00",
            "25.12.2024",
            "192.168.100.200",
            "12345678.90",
            "4111111111111112",
            "@home, a@b",
            "order 1234567",
            "",
        ];
        for (text, expected) in changed.into_iter().chain(kept.map(|text| (text, text))) {
            let output = Sample::new(["note TEXT"], &[[text]])
                .unwrap()
                .transform::<super::Redact>(r#"{"columns": ["note"]}"#);
            assert_eq!(output.unwrap(), [[expected]]);
        }
    }
}
