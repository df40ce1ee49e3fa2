//! The names of a table's folders and files.

use millrace_model::{Cells, Diagnostic, Placement, TableId, Unstorable, Value};

const MAX_NAME_BYTES: usize = 255;
/// Hive's name for NULL.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
const PLACEHOLDER: &str = "empty";

/// The table's folder below the sink's path.
pub(crate) fn folder(id: &TableId) -> Result<String, Diagnostic> {
    let names = [escape(&id.database), escape(&id.table)];
    if names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(Diagnostic::new(format!("{id} is too long for the name of a folder"))
            .help("give it another name with a route"));
    }
    Ok(names.join("/"))
}

/// Percent-encodes what would leave the folder, hide it, or read as a Hive partition.
pub(crate) fn escape(name: &str) -> String {
    encode(name.as_bytes(), |index, character| {
        matches!(character, '/' | '\\' | '%' | '=' | ':' | '\0'..='\x1F' | '\x7F')
            || character == '.' && index == 0
    })
}

pub(crate) fn unescape(name: &str) -> String {
    let mut parts = name.split('%');
    let head = parts.next().unwrap_or_default().to_owned();
    parts.fold(head, |name, part| {
        match part
            .split_at_checked(2)
            .and_then(|(code, rest)| Some((u8::from_str_radix(code, 16).ok()?, rest)))
        {
            Some((code, rest)) => format!("{name}{}{rest}", char::from(code)),
            None => format!("{name}%{part}"),
        }
    })
}

fn encode(bytes: &[u8], is_unsafe: impl Fn(usize, char) -> bool) -> String {
    let mut name = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match is_unsafe(name.len(), character) {
                true => name += &format!("%{:02X}", u32::from(character)),
                false => name.push(character),
            }
        }
        chunk.invalid().iter().for_each(|byte| name += &format!("%{byte:02X}"));
    }
    name
}

/// The folder of one row, as in `db/t/region=eu/year=2024`.
pub(crate) fn partition(
    table: &Placement,
    cells: &[Cells],
    row: usize,
) -> Result<String, Unstorable> {
    let mut path = table.name.clone();
    for &column in &table.partition_keys {
        let (name, value) =
            partition_level(&table.table.schema.columns[column].name, cells[column].get(row));
        if name.len() + value.len() >= MAX_NAME_BYTES {
            return Err(Unstorable::new(
                column,
                row,
                "is too long for the name of a folder",
                "choose other `partition-keys`",
            ));
        }
        path += &format!("/{name}={value}");
    }
    Ok(path)
}

/// What stands on each side of the `=` in a folder's name.
pub(crate) fn partition_level(column: &str, value: Value) -> (String, String) {
    let is_mark = |character: char| {
        character.is_ascii() && !character.is_ascii_alphanumeric() && !"-_.".contains(character)
    };
    let name = encode(column.as_bytes(), |index, character| {
        is_mark(character) || index == 0 && character == '.'
    });
    let value = value.cell().map_or(NULL_PARTITION.into(), |text| {
        // Readers take both of these for NULL.
        let reads_as_null = text == NULL_PARTITION.as_bytes() || text.eq_ignore_ascii_case(b"null");
        encode(&text, |index, character| is_mark(character) || index == 0 && reads_as_null)
    });
    (name, value)
}

/// Without a number, the name of a file that has no rows and only gives readers the columns.
pub(crate) fn data_file(run: &str, number: Option<usize>, extension: &str) -> String {
    format!(
        "part-{run}-{}.{extension}",
        number.map_or(PLACEHOLDER.into(), |number| format!("{number:05}"))
    )
}

/// The path of a file that a compaction has made, in this `run`. It sorts where the `last` of its files did.
pub(crate) fn merged(last: &str, run: &str) -> String {
    let (folder, name) = last.split_at(last.len() - file_name(last).len());
    let (stem, extension) =
        (name.split('.').next().unwrap_or_default(), name.rsplit('.').next().unwrap_or_default());
    format!("{folder}{}.{}.{extension}", stem.replace(PLACEHOLDER, "00000"), run.replace('-', ""))
}

/// Where the files of a split job wait. Sinks of different formats may share a path.
pub(crate) fn held_folder(hold: &str, extension: &str) -> String {
    format!(".millrace-held-{hold}-{extension}")
}

/// Without the format's extension, so that a reader's `**/*.parquet` does not find it.
pub(crate) fn held(folder: &str, path: &str) -> String {
    format!("{folder}/{path}.held")
}

pub(crate) fn released<'a>(folder: &str, held: &'a str) -> Option<&'a str> {
    held.strip_prefix(folder)?.strip_prefix('/')?.strip_suffix(".held")
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub(crate) fn is_data(path: &str, extension: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(_, ending)| ending == extension)
}

pub(crate) fn is_placeholder(path: &str) -> bool {
    number_of(path) == Some(PLACEHOLDER)
}

/// Whether Millrace has written the file, by its name.
pub(crate) fn is_ours(path: &str, extension: &str) -> bool {
    is_data(path, extension)
        && number_of(path)
            .is_some_and(|number| number == PLACEHOLDER || number.splitn(2, '.').all(is_number))
}

fn number_of(path: &str) -> Option<&str> {
    let (stem, _) = file_name(path).rsplit_once('.')?;
    let ["part", time, process, number] = stem.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    (time.len() >= 16 && is_number(time) && is_number(process)).then_some(number)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
