//! CSV as spreadsheets save it.

use anyhow::{Result, bail};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use millrace_model::Diagnostic;

use super::{Sheet, SheetColumn};

/// By its byte order mark; else UTF-16 or UTF-8 if it looks so; else Windows-1252.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let encoding: &Encoding = match bytes {
        [1..=0x7F, 0, ..] => UTF_16LE,
        [0, 1..=0x7F, ..] => UTF_16BE,
        _ if str::from_utf8(bytes).is_ok() => UTF_8,
        _ => WINDOWS_1252,
    };
    encoding.decode(bytes).0.into()
}

pub(super) fn read(text: &str) -> Result<Sheet> {
    let text = text.trim_start_matches(['\r', '\n']);
    let (delimiter, text) = match text.as_bytes() {
        [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => {
            (*delimiter, text["sep=;".len()..].trim_start_matches(['\r', '\n']))
        }
        _ => (delimiter(text), text),
    };
    let mut records = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
        .into_records();
    let header = records.next().transpose()?.unwrap_or_default();
    let mut columns = Vec::from_iter(
        header
            .iter()
            .map(|name| SheetColumn { name: name.trim().into(), ..SheetColumn::default() }),
    );
    // Cells that were once used come out as empty columns and rows at the end.
    while columns.pop_if(|last| last.name.is_empty()).is_some() {}
    if let Some(index) = columns.iter().position(|own| own.name.is_empty()) {
        bail!("column {} has no name in the first row", index + 1);
    }
    let mut records = records.collect::<Result<Vec<_>, _>>()?;
    while records.pop_if(|last| last.len() > 1 && last.iter().all(str::is_empty)).is_some() {}
    for (row, record) in records.iter().enumerate() {
        if record.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
            let message = format!("row {} has more values than the header has names", row + 1);
            bail!(
                Diagnostic::new(message).help(format!(
                    "put quotes round a value that holds `{}`",
                    char::from(delimiter)
                ))
            );
        }
        for (index, column) in columns.iter_mut().enumerate() {
            column.cells.push(record.get(index).filter(|cell| !cell.is_empty()).map(Into::into));
        }
    }
    Ok(Sheet { columns, is_csv: true, has_decimal_commas: delimiter == b';' })
}

/// The one that the header has most of, outside quotes.
fn delimiter(text: &str) -> u8 {
    let unquoted = text.split('"').step_by(2).flat_map(str::bytes);
    let header = Vec::from_iter(unquoted.take_while(|byte| !b"\r\n".contains(byte)));
    let count = |own: &u8| header.iter().filter(|byte| *byte == own).count();
    b"|\t;,".iter().copied().max_by_key(count).unwrap_or(b',')
}

#[cfg(test)]
mod tests {
    use millrace_model::TableId;

    use crate::Sample;

    fn read(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::Builder::new().suffix(".CSV").tempfile().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let sample = Sample::read(file.path(), TableId::new("d", "t"), &[], &[])
            .map_err(|error| format!("{error:#}"))?;
        let columns =
            sample.table.schema.columns.iter().map(|own| format!("{} {}", own.name, own.data_type));
        let cells = sample
            .texts()
            .concat()
            .into_iter()
            .map(|own| own.map_or("NULL".into(), |own| String::from_utf8(own).unwrap()));
        Ok(Vec::from_iter(columns.chain(cells)).join("|"))
    }

    #[test]
    fn every_dialect_gives_the_same_rows() {
        let commas = "zip,name,price,paid,at\n01067,\"Zoë, \"\"Z\"\"\",1.5,true,2024-02-29T10:30:00\n80331,,-20.25,false,\n";
        let german = "zip;name;price;paid;at;;\r\n01067;\"Zoë, \"\"Z\"\"\";1,5;TRUE;2024-02-29 10:30;;\r\n80331;;-20,25;FALSE\r\n;;;;;;\r\n";
        let tabs = commas.replace(", ", "\0").replace(',', "\t").replace('\0', ", ");
        let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        let files = [
            commas.into(),
            format!("\u{FEFF}{commas}").into(),
            commas.replace('\n', "\r").into(),
            format!("sep=;\r\n{german}").into(),
            german.chars().map(|c| c as u8).collect(),
            utf16(&format!("\u{FEFF}{tabs}")),
        ];
        let expected = "zip LONGTEXT|name LONGTEXT|price DECIMAL(18,2)|paid BOOLEAN|at DATETIME(6)|\
            01067|Zoë, \"Z\"|1.50|1|2024-02-29 10:30:00.000000|80331|NULL|-20.25|0|NULL";
        files.iter().for_each(|file| assert_eq!(read(file).as_deref(), Ok(expected)));
    }

    #[test]
    fn a_damaged_file_is_refused_with_its_place() {
        assert!(
            read(b"a,b\n1,2\n1,2,3\n")
                .unwrap_err()
                .ends_with("row 2 has more values than the header has names")
        );
        assert!(read(b"a,A\n1,2\n").unwrap_err().ends_with("two columns named `a`"));
        assert!(read(b"").unwrap_err().ends_with("it has no columns"));
    }
}
