//! Asks the server what each code of a character set stands for. Its tables differ from the
//! standards in places, and they are what the data was written against.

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
    for codes in candidates(name).chunks(8192) {
        let list = codes.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        // The code that the server itself would write for a character comes first.
        let query = format!(
            "SELECT code, text, CAST(CONVERT(text USING {charset}) AS BINARY) = CHAR(code) FROM (\
             SELECT code, CONVERT(CHAR(code USING {charset}) USING utf8mb4) AS text \
             FROM JSON_TABLE('[{list}]', '$[*]' COLUMNS (code BIGINT PATH '$')) codes) decoded"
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

/// Every byte sequence that could be one character, as a big-endian number.
fn candidates(name: &str) -> Vec<u32> {
    let extend = |codes: Vec<u32>, bytes: std::ops::RangeInclusive<u32>| -> Vec<u32> {
        codes.iter().flat_map(|code| bytes.clone().map(move |byte| code << 8 | byte)).collect()
    };
    let mut codes: Vec<u32> = (0..=0xFF).collect();
    if matches!(
        name,
        "big5" | "sjis" | "cp932" | "euckr" | "gb2312" | "gbk" | "gb18030" | "ujis" | "eucjpms"
    ) {
        codes.extend(extend((0x81..=0xFE).collect(), 0x40..=0xFE));
    }
    match name {
        "ujis" | "eucjpms" => codes.extend(extend(extend(vec![0x8F], 0xA1..=0xFE), 0xA1..=0xFE)),
        // The four-byte codes of the basic plane; the rest follow a formula.
        "gb18030" => {
            codes.extend(extend(
                extend(extend((0x81..=0x84).collect(), 0x30..=0x39), 0x81..=0xFE),
                0x30..=0x39,
            ));
        }
        _ => {}
    }
    codes
}
