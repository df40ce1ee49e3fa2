//! Asks the server what each code of a character set stands for. Its tables differ from the
//! standards in places, and they are what the data was written against.

use std::ops::RangeInclusive;

use anyhow::Result;
use millrace_model::Charset;
use mysql_async::Conn;

use crate::QUOTE;
use crate::connect::select;

pub(crate) async fn load(conn: &mut Conn, name: &str) -> Result<Charset> {
    if Charset::is_unicode(name) {
        return Ok(Charset::new(name, []));
    }
    let charset = QUOTE.name(name);
    let mut pairs = Vec::new();
    for bytes in candidates(name) {
        let tables = bytes.iter().enumerate().map(|(index, values)| {
            let rows = Vec::from_iter(values.clone().map(|byte| format!("SELECT {byte} AS byte")));
            format!("({}) byte{index}", rows.join(" UNION ALL "))
        });
        let code = (0..bytes.len())
            .fold("0".into(), |code, index| format!("({code}) * 256 + byte{index}.byte"));
        // The code that the server itself would write for a character comes first.
        let query = format!(
            "SELECT code, text, CAST(CONVERT(text USING {charset}) AS BINARY) = CHAR(code) FROM (\
             SELECT {code} AS code, CONVERT(CHAR({code} USING {charset}) USING utf8mb4) AS text FROM {}) decoded",
            Vec::from_iter(tables).join(", ")
        );
        for (code, text, preferred) in
            select::<(u32, Option<Vec<u8>>, Option<bool>)>(conn, &query).await?
        {
            let text = String::from_utf8(text.unwrap_or_default()).unwrap_or_default();
            let mut characters = text.chars();
            // A code without a character comes back as `?`.
            if let (Some(character), None) = (characters.next(), characters.next())
                && (character != '?' || code == u32::from(b'?'))
            {
                pairs.push((code >= 0x80 && preferred != Some(true), code, character));
            }
        }
    }
    pairs.sort();
    Ok(Charset::new(name, pairs.into_iter().map(|(_, code, character)| (code, character))))
}

/// The byte sequences that could be one character: for each length, the values of each byte.
fn candidates(name: &str) -> Vec<Vec<RangeInclusive<u8>>> {
    let mut sequences = vec![vec![0..=0xFF]];
    if matches!(
        name,
        "big5" | "sjis" | "cp932" | "euckr" | "gb2312" | "gbk" | "gb18030" | "ujis" | "eucjpms"
    ) {
        sequences.push(vec![0x81..=0xFE, 0x40..=0xFE]);
    }
    match name {
        "ujis" | "eucjpms" => sequences.push(vec![0x8F..=0x8F, 0xA1..=0xFE, 0xA1..=0xFE]),
        // The four-byte codes of the basic plane; the rest follow a formula.
        "gb18030" => sequences.push(vec![0x81..=0x84, 0x30..=0x39, 0x81..=0xFE, 0x30..=0x39]),
        _ => {}
    }
    sequences
}
