//! CSV as in RFC 4180, with a header. Quotes tell a text from NULL, which is why the `csv` crate,
//! whose reader drops them, does not serve.

use std::io::BufRead;

use anyhow::{Result, ensure};
use arrow_array::RecordBatch;
use millrace_model::{AnyKey, Cells, Diagnostic, Key, Options, Schema, Value};

use super::Visit;

#[derive(Clone)]
pub(crate) struct Csv {
    delimiter: u8,
    null: Vec<u8>,
}

const DELIMITER: Key<String> = Key::text("delimiter").or(",");
const NULL_TEXT: Key<String> = Key::text("null-text");

impl Csv {
    pub(super) const KEYS: &[&dyn AnyKey] = &[&DELIMITER, &NULL_TEXT];

    pub(super) fn read(options: &Options) -> Result<Self, Diagnostic> {
        let delimiter = match DELIMITER.read(options)?.as_bytes() {
            b"\t" | b"\\t" | b"tab" => b'\t',
            &[mark] if mark.is_ascii_punctuation() && mark != b'"' => mark,
            _ => {
                let expected = "one punctuation mark other than `\"`, or `tab`";
                return Err(options.required(DELIMITER.name)?.invalid(expected));
            }
        };
        let mut csv = Csv { delimiter, null: Vec::new() };
        let null = options.parse(
            NULL_TEXT.name,
            "text without quotes, line ends and the delimiter",
            |text| (!csv.needs_quotes(text.as_bytes())).then(|| text.into()),
        );
        csv.null = null?.unwrap_or_default();
        Ok(csv)
    }

    /// The delimiter, and the text for NULL.
    pub(crate) fn marks(&self) -> [String; 2] {
        [char::from(self.delimiter).into(), String::from_utf8_lossy(&self.null).into()]
    }

    fn needs_quotes(&self, text: &[u8]) -> bool {
        text.iter().any(|byte| [self.delimiter, b'"', b'\n', b'\r'].contains(byte))
    }

    fn write_field(&self, out: &mut Vec<u8>, value: Value) {
        let start = out.len();
        if value == Value::Null {
            return out.extend_from_slice(&self.null);
        }
        super::write_plain(out, value);
        if out.len() == start || out[start..] == self.null || self.needs_quotes(&out[start..]) {
            let text = out.split_off(start);
            out.push(b'"');
            out.extend(text.split(|byte| *byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]));
            out.push(b'"');
        }
    }

    fn write_line<'a>(&self, out: &mut Vec<u8>, values: impl Iterator<Item = Value<'a>>) {
        for value in values {
            self.write_field(out, value);
            out.push(self.delimiter);
        }
        out.pop();
        out.push(b'\n');
    }

    pub(super) fn header(&self, schema: &Schema) -> Vec<u8> {
        let mut out = Vec::new();
        self.write_line(&mut out, schema.columns.iter().map(|column| Value::Text(&column.name)));
        out
    }

    pub(super) fn lines(&self, schema: &Schema, rows: &RecordBatch) -> Vec<u8> {
        let (cells, mut out) = (Cells::of(rows, schema), Vec::new());
        (0..rows.num_rows())
            .for_each(|row| self.write_line(&mut out, cells.iter().map(|cells| cells.get(row))));
        out
    }

    /// `None` at the end of the file.
    fn read_line(&self, file: &mut impl BufRead) -> Result<Option<Vec<Option<Vec<u8>>>>> {
        let (mut line, mut quotes) = (Vec::new(), 0);
        while line.is_empty() || quotes % 2 == 1 {
            let start = line.len();
            if file.read_until(b'\n', &mut line)? == 0 {
                ensure!(line.is_empty(), "it ends inside quotes");
                return Ok(None);
            }
            quotes += line[start..].iter().filter(|byte| **byte == b'"').count();
        }
        let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line);
        let mut is_quoted = false;
        let fields = line.split(|byte| {
            is_quoted ^= *byte == b'"';
            *byte == self.delimiter && !is_quoted
        });
        let values = fields.map(|field| match field {
            [b'"', inner @ .., b'"'] => {
                let mut skips = false;
                let undoubled = inner.iter().copied().filter(|byte| {
                    skips = *byte == b'"' && !skips;
                    !skips
                });
                Some(undoubled.collect())
            }
            plain => (plain != self.null).then(|| plain.into()),
        });
        Ok(Some(values.collect()))
    }

    pub(super) fn names(&self, file: &mut impl BufRead) -> Result<Vec<String>> {
        let header = self.read_line(file)?.unwrap_or_default();
        Ok(header
            .iter()
            .map(|name| String::from_utf8_lossy(name.as_deref().unwrap_or_default()).into())
            .collect())
    }

    pub(super) fn scan(
        &self,
        mut file: impl BufRead,
        schema: &Schema,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let names = self.names(&mut file)?;
        let places: Vec<_> = schema
            .columns
            .iter()
            .map(|column| names.iter().position(|name| column.is_named(name)))
            .collect();
        while let Some(mut values) = self.read_line(&mut file)? {
            ensure!(
                values.len() == names.len(),
                "a line has {} fields, and the header {}",
                values.len(),
                names.len()
            );
            visit(places.iter().map(|place| values[(*place)?].take()).collect())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Any line reads back as it was written, and no noise panics the reader.
    #[test]
    fn fuzz() {
        let rounds =
            std::env::var("FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse::<u64>().unwrap() / 10);
        let mut random = SmallRng::seed_from_u64(5);
        for round in 0..rounds {
            let csv = Csv { delimiter: b',', null: ["", "N"][round as usize % 2].into() };
            let mut text = || {
                let length = random.random_range(0..5);
                (length < 4).then(|| {
                    (0..length)
                        .map(|_| *[",", "\"", "\n", "\r", "N", "é"].choose(&mut random).unwrap())
                        .collect::<String>()
                })
            };
            let (values, mut line) = ([text(), text(), text()], Vec::new());
            csv.write_line(
                &mut line,
                values.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text)),
            );
            let _ = csv.read_line(&mut &line[1..]);
            assert_eq!(
                csv.read_line(&mut &line[..]).unwrap().unwrap(),
                values.map(|value| value.map(Vec::from))
            );
        }
    }
}
