//! The text of a file that a user has saved.

use encoding_rs::{DecoderResult, Encoding, UTF_8};
use millrace_model::Diagnostic;

/// An encoding by one of its usual names, or UTF-8 without a name.
pub fn encoding(name: Option<&str>) -> Result<&'static Encoding, Diagnostic> {
    let Some(name) = name else { return Ok(UTF_8) };
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        Diagnostic::new(format!("there is no encoding `{name}`"))
            .help("name one such as `windows-1252`, `utf-16le`, `gbk` or `shift_jis`")
    })
}

/// A byte order mark overrides `encoding`.
pub(crate) fn decode(bytes: &[u8], encoding: &'static Encoding) -> Result<String, Diagnostic> {
    let mut decoder = encoding.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.unwrap_or_default());
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, true);
    let (before, problem) = match text.split_once('\0') {
        Some((before, _)) => (before, "a NUL byte, as text in UTF-16 has".into()),
        None if result == DecoderResult::InputEmpty => return Ok(text),
        None => (&text[..], format!("a byte that is not {}", decoder.encoding().name())),
    };
    let line = before.replace("\r\n", "\n").split(['\n', '\r']).count();
    Err(Diagnostic::new(format!("line {line} has {problem}"))
        .help("save it as UTF-8, or name its encoding, as in `--encoding windows-1252`"))
}
