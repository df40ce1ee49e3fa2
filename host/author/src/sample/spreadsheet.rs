//! CSV as spreadsheets save it.

use anyhow::{Result, bail};
use csv::StringRecord;
use millrace_model::Diagnostic;

use super::{Sheet, SheetColumn};

/// How many lines show which character separates the values.
const EXAMINED_LINES: usize = 20;

pub(super) fn read(text: &str) -> Result<Sheet> {
    let text = without_leading_blank_lines(text);
    let (delimiter, text) = match text.as_bytes() {
        [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => {
            (*delimiter, without_leading_blank_lines(&text["sep=;".len()..]))
        }
        _ => (delimiter(text), text),
    };
    let text = without_spaces_after(char::from(delimiter), text);
    let mut records = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
        .into_records();
    let header = records.next().transpose()?.unwrap_or_default();
    let mut records = records.collect::<Result<Vec<_>, _>>()?;
    records.retain(|record| !is_blank_line(record, &text));
    // Cells that were once used come out as empty columns and rows at the end.
    while records.pop_if(|last| last.len() > 1 && width(last) == 0).is_some() {}
    let names = Vec::from_iter(header.iter().take(width(&header)).map(str::trim));
    if let Some(row) = records.iter().position(|record| width(record) > names.len()) {
        let wider = records.iter().filter(|record| width(record) > names.len()).count();
        let quoting = format!("put quotes round a value that holds `{}`", char::from(delimiter));
        bail!(match wider > 1 && 2 * wider > records.len() {
            true => Diagnostic::new(format!(
                "its first line, `{:.60}`, has fewer values than the lines below, and seems to be a title",
                names.join(" ")
            ))
            .help(format!("remove the lines above the header; if that line is the header, {quoting}")),
            false => Diagnostic::new(format!("row {} has more values than the header has names", row + 1)).help(quoting),
        });
    }
    if let Some(index) = names.iter().position(|name| name.is_empty()) {
        bail!("column {} has no name in the first row", index + 1);
    }
    let columns = names.into_iter().enumerate().map(|(index, name)| {
        let cells = records.iter().map(|record| record.get(index).filter(|cell| !cell.is_empty()));
        SheetColumn {
            name: name.into(),
            cells: cells.map(|cell| cell.map(Into::into)).collect(),
            ..SheetColumn::default()
        }
    });
    Ok(Sheet { columns: columns.collect(), is_csv: true, has_decimal_commas: delimiter == b';' })
}

/// How many cells a record has, without the blank ones at its end.
fn width(record: &StringRecord) -> usize {
    record.len() - record.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// Spaces in quotes are a value.
fn is_blank_line(record: &StringRecord, text: &str) -> bool {
    let start = record.position().map_or(0, |position| position.byte() as usize);
    record.len() == 1
        && width(record) == 0
        && !text[start..].trim_start_matches(['\r', '\n']).starts_with('"')
}

fn without_leading_blank_lines(text: &str) -> &str {
    let blank = &text[..text.len() - text.trim_start().len()];
    &text[blank.rfind(['\r', '\n']).map_or(0, |end| end + 1)..]
}

/// The one that most lines have outside quotes, and then the one that the first line has most of.
fn delimiter(text: &str) -> u8 {
    let unquoted = String::from_iter(text.split('"').step_by(2));
    let lines = unquoted.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    let lines = Vec::from_iter(lines.take(EXAMINED_LINES));
    let score = |&delimiter: &u8| {
        let delimiter = char::from(delimiter);
        let in_first = lines.first().map_or(0, |line| line.matches(delimiter).count());
        let having = lines.iter().filter(|line| line.contains(delimiter)).count();
        (in_first > 0 || 2 * having > lines.len()).then_some((having, in_first))
    };
    b"|\t;,".iter().copied().max_by_key(score).unwrap_or(b',')
}

/// Removes the spaces after each delimiter if the header has them everywhere, or the rows do.
/// Elsewhere a space may be part of a value.
fn without_spaces_after(delimiter: char, text: &str) -> String {
    let (mut stripped, mut characters) = (String::new(), text.chars().peekable());
    // For the header and for the rows: whether a delimiter has a space after it, and whether one lacks it.
    let (mut seen, mut part) = ([[false; 2]; 2], 0);
    let (mut is_quoted, mut may_open) = (false, true);
    while let Some(character) = characters.next() {
        stripped.push(character);
        let ends_cell = !is_quoted && (character == delimiter || "\r\n".contains(character));
        let closes = is_quoted && character == '"';
        is_quoted = if character == '"' { !is_quoted && may_open } else { is_quoted };
        // Two quotes in a row stand for one, so the second opens again.
        may_open = ends_cell || closes;
        if ends_cell && character != delimiter {
            part = 1;
        } else if ends_cell
            && characters.peek().is_some_and(|next| *next != delimiter && !"\r\n".contains(*next))
        {
            seen[part][usize::from(characters.peek() != Some(&' '))] = true;
            while characters.next_if_eq(&' ').is_some() {}
        }
    }
    if seen.contains(&[true, false]) { stripped } else { text.into() }
}

#[cfg(test)]
mod tests {
    use millrace_model::TableId;

    use crate::Sample;

    fn read(bytes: &[u8]) -> Result<String, String> {
        read_in(None, bytes)
    }

    fn read_in(encoding: Option<&str>, bytes: &[u8]) -> Result<String, String> {
        let encoding = crate::encoding(encoding).unwrap();
        let file = tempfile::Builder::new().suffix(".CSV").tempfile().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let sample = Sample::read(file.path(), encoding, TableId::new("d", "t"), &[], &[])
            .map_err(|error| format!("{error:#}"))?;
        let columns = sample
            .table
            .schema
            .columns
            .iter()
            .map(|column| format!("{} {}", column.name, column.data_type));
        let cells = sample
            .texts()
            .concat()
            .into_iter()
            .map(|cell| cell.map_or("NULL".into(), |bytes| String::from_utf8(bytes).unwrap()));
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
            format!(" \n{}  \n", commas.replace("\n8", "\n \t\n8")).into(),
            commas.replace(", ", "\0").replace([',', '\0'], ", ").into(),
            commas.replace(",1.5,", ", 1.5 ,").into(),
            utf16(&format!("\u{FEFF}{tabs}")),
        ];
        let expected = "zip LONGTEXT|name LONGTEXT|price DECIMAL(18,2)|paid BOOLEAN|at DATETIME(6)|\
            01067|Zoë, \"Z\"|1.50|1|2024-02-29 10:30:00.000000|80331|NULL|-20.25|0|NULL";
        files.iter().for_each(|file| assert_eq!(read(file).as_deref(), Ok(expected)));
        let western = Vec::from_iter(german.chars().map(|c| c as u8));
        assert_eq!(read_in(Some("windows-1252"), &western).as_deref(), Ok(expected));
    }

    #[test]
    fn text_keeps_its_spaces_and_its_digits() {
        let file = b"a,b,c,d\n x,1.2.3,555 1234,007\n\" \", y,030 99,x1\nz,2.0.10,1 2,12\n";
        let rows = "a LONGTEXT|b LONGTEXT|c LONGTEXT|d LONGTEXT| x|1.2.3|555 1234|007| | y|030 99|x1|z|2.0.10|1 2|12";
        assert_eq!(read(file).as_deref(), Ok(rows));
        assert_eq!(read(b"a\n\" \"\n \nb;c\nd\n").as_deref(), Ok("a LONGTEXT| |b;c|d"));
    }

    #[test]
    fn what_would_garble_a_column_is_named() {
        for (file, message) in [
            (&b"a\r\n\xC3\xA9\r\n\xE9\r\n"[..], "line 3 has a byte that is not UTF-8"),
            (b"a\0,\0b\0", "line 1 has a NUL byte"),
            (
                b"Sales\nid,n\n1,2\n",
                "`Sales`, has fewer values than the lines below, and seems to be a title",
            ),
            (b"Sales, March\n\nid;n;m\n1;2;3\n", "seems to be a title"),
            (b"Sales,,\nid,n,m\n1,2,3\n", "seems to be a title"),
            (
                b"id,n\n1,5\n2,n/a\n3,7\n",
                "row 2 has `n/a` in `n`, which seems to be a column of numbers",
            ),
            (b"id,n\n1,5\n2,\"1,234.50\"\n", "row 2 has `1,234.50` in `n`"),
            (b"id,n\n1,5\n2,NaN\n3,7\n", "row 2 has `NaN` in `n`"),
            (b"id,n\n1,$5\n", "row 1 has `$5` in `n`"),
            (
                b"id,day\n1,12/31/2024\n",
                "row 1 has `12/31/2024` in `day`, which seems to be a column of dates",
            ),
            (b"id,day\n1,2024-12-30\n2,31.12.2024\n", "row 2 has `31.12.2024` in `day`"),
            (b"id,day\n1,3 Jan 2024\n", "row 1 has `3 Jan 2024` in `day`"),
        ] {
            let error = read(file).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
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
