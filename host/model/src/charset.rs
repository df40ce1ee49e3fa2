//! Character sets. Text that is not UTF-8 travels as its own bytes, and is converted only
//! where it must be, because some bytes do not survive the way to Unicode and back.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// A character set and collation, by their MySQL names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoding {
    pub charset: String,
    pub collation: String,
}

impl Encoding {
    /// Full Unicode, compared byte by byte, so that distinct values stay distinct.
    pub fn utf8() -> Self {
        Encoding { charset: "utf8mb4".into(), collation: "utf8mb4_0900_bin".into() }
    }

    pub fn is_utf8(&self) -> bool {
        matches!(self.charset.as_str(), "utf8mb4" | "utf8mb3")
    }

    /// Whether values with different bytes can be equal.
    pub fn folds(&self) -> bool {
        *self != Self::utf8()
    }

    /// Whether `'a'` and `'a '` differ: under the collations of Unicode 9, and those that say so.
    pub fn counts_trailing_spaces(&self) -> bool {
        self.collation.contains("_0900_") || self.collation.contains("_nopad_")
    }

    pub fn max_char_bytes(&self) -> u32 {
        match self.charset.as_str() {
            "utf8mb4" | "utf16" | "utf16le" | "utf32" | "gb18030" => 4,
            "utf8mb3" | "ujis" | "eucjpms" => 3,
            "big5" | "sjis" | "cp932" | "euckr" | "gb2312" | "gbk" | "ucs2" => 2,
            _ => 1,
        }
    }
}

/// Converts between one character set and Unicode, as the server that described it does.
#[derive(Debug)]
pub struct Charset {
    name: String,
    single: [Option<char>; 256],
    multiple: HashMap<u32, char>,
    encoded: HashMap<char, u32>,
}

/// The four-byte code of U+10000 in GB 18030, as an index; later code points follow in order.
const GB18030_SUPPLEMENTARY: u32 = 189_000;

impl Charset {
    /// Builds a character set from pairs of a big-endian code and its character. Where two codes
    /// share a character, the first encodes it. Unicode's own forms need no pairs.
    pub fn new(name: &str, pairs: impl IntoIterator<Item = (u32, char)>) -> Self {
        let mut charset = Charset {
            name: name.into(),
            single: [None; 256],
            multiple: HashMap::new(),
            encoded: HashMap::new(),
        };
        for (code, character) in pairs {
            match charset.single.get_mut(code as usize) {
                Some(slot) => *slot = Some(character),
                None => drop(charset.multiple.insert(code, character)),
            }
            charset.encoded.entry(character).or_insert(code);
        }
        charset
    }

    pub fn is_unicode(name: &str) -> bool {
        matches!(name, "ucs2" | "utf16" | "utf16le" | "utf32")
    }

    /// Appends `bytes` as Unicode, with U+FFFD for each code that has no character.
    /// Returns whether every code had one.
    pub fn decode(&self, bytes: &[u8], out: &mut String) -> bool {
        let mut exact = true;
        let mut push = |character: Option<char>| {
            exact &= character.is_some();
            out.push(character.unwrap_or(char::REPLACEMENT_CHARACTER));
        };
        match self.name.as_str() {
            "ucs2" => bytes.chunks(2).for_each(|unit| push(char::from_u32(big_endian(unit)))),
            "utf32" => bytes.chunks(4).for_each(|unit| push(char::from_u32(big_endian(unit)))),
            name @ ("utf16" | "utf16le") => {
                let units = bytes.chunks(2).map(|unit| big_endian(unit) as u16);
                let units =
                    units.map(|unit| if name == "utf16" { unit } else { unit.swap_bytes() });
                char::decode_utf16(units).for_each(|character| push(character.ok()));
            }
            _ => {
                let mut rest = bytes;
                while !rest.is_empty() {
                    let (character, length) = self.first_character(rest);
                    push(character);
                    rest = &rest[length..];
                }
            }
        }
        exact
    }

    fn first_character(&self, bytes: &[u8]) -> (Option<char>, usize) {
        if let Some(character) = self.single[usize::from(bytes[0])] {
            return (Some(character), 1);
        }
        let length = match (self.name.as_str(), bytes) {
            _ if self.multiple.is_empty() => 1,
            ("ujis" | "eucjpms", [0x8F, ..]) => 3,
            ("gb18030", [_, b'0'..=b'9', ..]) => 4,
            _ => 2,
        };
        let code = &bytes[..length.min(bytes.len())];
        let character = match *code {
            [a @ 0x90..=0xE3, b @ b'0'..=b'9', c @ 0x81..=0xFE, d @ b'0'..=b'9'] => {
                let [a, b, c, d] = [a - 0x81, b - b'0', c - 0x81, d - b'0'].map(u32::from);
                char::from_u32(((a * 10 + b) * 126 + c) * 10 + d - GB18030_SUPPLEMENTARY + 0x10000)
            }
            _ => self.multiple.get(&big_endian(code)).copied(),
        };
        (character, code.len())
    }

    /// Appends `text` in this character set, or returns the first character that it lacks.
    pub fn encode(&self, text: &str, out: &mut Vec<u8>) -> Result<(), char> {
        for character in text.chars() {
            let point = u32::from(character);
            let mut units = [0; 2];
            let units = character.encode_utf16(&mut units).iter();
            match self.name.as_str() {
                "ucs2" if point > 0xFFFF => return Err(character),
                "ucs2" | "utf16" => out.extend(units.flat_map(|unit| unit.to_be_bytes())),
                "utf16le" => out.extend(units.flat_map(|unit| unit.to_le_bytes())),
                "utf32" => out.extend(point.to_be_bytes()),
                "gb18030" if point > 0xFFFF => {
                    let n = point - 0x10000 + GB18030_SUPPLEMENTARY;
                    let digits = [n / 12_600, n / 1260 % 10, n / 10 % 126, n % 10];
                    let bases = [0x81, b'0', 0x81, b'0'];
                    out.extend(digits.iter().zip(bases).map(|(&digit, base)| digit as u8 + base));
                }
                _ => {
                    let code = *self.encoded.get(&character).ok_or(character)?;
                    let padding = (code.leading_zeros() as usize / 8).min(3);
                    out.extend(&code.to_be_bytes()[padding..]);
                }
            }
        }
        Ok(())
    }
}

fn big_endian(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |code, &byte| code << 8 | u32::from(byte))
}
