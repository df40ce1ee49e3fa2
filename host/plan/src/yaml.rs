//! YAML as a tree that remembers where each node stood, and keeps scalars as they were typed.

use std::collections::HashMap;

use millrace_model::{Diagnostic, Location};
use saphyr_parser::{Event, Marker, Parser, ScalarStyle, ScanError, StrInput};

const MAX_DEPTH: usize = 32;
/// Counted with aliases expanded, each node as its text and 32 bytes.
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) location: Location,
    pub(crate) content: Content,
}

#[derive(Clone)]
pub(crate) enum Content {
    /// `plain` is false for quoted and block scalars, which are always text.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) location: Location,
    pub(crate) value: Node,
}

/// The text of a file in UTF-8 or UTF-16, without its byte order mark and with `\n` line ends.
pub fn decode_file(bytes: &[u8]) -> Result<String, Diagnostic> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        let text = String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>());
        text.ok().filter(|_| rest.is_empty()).ok_or("the pipeline file is not valid UTF-16".into())
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).map(String::from).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            format!("line {line} of the pipeline file is not valid UTF-8")
        }),
    };
    let text = text.map_err(|message| Diagnostic::new(message).help("save the file as UTF-8"))?;
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}

pub(crate) fn parse(text: &str) -> Result<Node, Diagnostic> {
    parse_within(text, MAX_BYTES)
}

/// Takes no more time or memory than the text's own size warrants, whatever its aliases repeat.
pub(crate) fn parse_cheaply(text: &str) -> Result<Node, Diagnostic> {
    parse_within(text, MAX_BYTES.min(64 * text.len()))
}

fn parse_within(text: &str, room: usize) -> Result<Node, Diagnostic> {
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        return Err(Diagnostic::new(format!(
            "line {} of the pipeline file has a NUL byte",
            line + 1
        ))
        .help("save the file as UTF-8"));
    }
    let parser = Parser::new_from_str(text);
    let mut reader = Reader { text, parser, anchors: HashMap::new(), bytes: MAX_BYTES - room };
    let mut root: Option<Node> = None;
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => break,
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, location) => {
                let node = reader.node(event, location, 0)?;
                if !node.is_null() && root.replace(node).is_some() {
                    return Err(Diagnostic::new("the file has more than one YAML document")
                        .help("keep one pipeline to a file")
                        .at(location));
                }
            }
        }
    }
    root.ok_or_else(|| {
        Diagnostic::new("the pipeline file is empty").help("it needs a `source:` and a `sink:`")
    })
}

impl Node {
    pub(crate) fn empty(location: Location) -> Self {
        Node { location, content: Content::Map(Vec::new()) }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(&self.content, Content::Scalar { text, plain: true }
            if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
    }

    fn depth(&self) -> usize {
        match &self.content {
            Content::Scalar { .. } => 0,
            Content::List(items) => 1 + items.iter().map(Node::depth).max().unwrap_or(0),
            Content::Map(entries) => 1 + entries.iter().map(|e| e.value.depth()).max().unwrap_or(0),
        }
    }
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    /// Each anchor's node, and how many bytes it counts for.
    anchors: HashMap<usize, (Node, usize)>,
    bytes: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Location), Diagnostic> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, location(&span.start))),
            Some(Err(error)) => Err(syntax_error(self.text, &error)),
            None => Ok((Event::StreamEnd, Location::default())),
        }
    }

    fn node(
        &mut self,
        event: Event<'a>,
        location: Location,
        depth: usize,
    ) -> Result<Node, Diagnostic> {
        let refuse = |message: &str| Diagnostic::new(message).at(location);
        let too_deep = || refuse(&format!("the file nests more than {MAX_DEPTH} levels deep"));
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let bytes_before = self.bytes;
        self.count(32, location)?;
        let (content, anchor) = match event {
            Event::Alias(id) => {
                let unknown = || refuse("this alias stands inside its own anchor");
                let (node, bytes) = self.anchors.get(&id).ok_or_else(unknown)?.clone();
                self.count(bytes, location)?;
                return if depth + node.depth() > MAX_DEPTH { Err(too_deep()) } else { Ok(node) };
            }
            Event::Scalar(_, _, _, Some(tag)) if !tag.is_yaml_core_schema() => {
                return Err(refuse("YAML reads a value that starts with `!` as a tag")
                    .help("put the value in single quotes"));
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.count(text.len(), location)?;
                let plain =
                    style == ScalarStyle::Plain && tag.is_none_or(|tag| tag.suffix != "str");
                (Content::Scalar { text: text.into_owned(), plain }, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                let mut items = Vec::new();
                loop {
                    match self.next()? {
                        (Event::SequenceEnd, _) => break (Content::List(items), anchor),
                        (event, location) => items.push(self.node(event, location, depth + 1)?),
                    }
                }
            }
            Event::MappingStart(anchor, _) => (Content::Map(self.entries(depth + 1)?), anchor),
            _ => return Err(refuse("the file ends where a value should stand")),
        };
        let node = Node { location, content };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.bytes - bytes_before));
        }
        Ok(node)
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Diagnostic> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut lines = HashMap::new();
        loop {
            let (event, location) = self.next()?;
            if matches!(event, Event::MappingEnd) {
                break;
            }
            let Content::Scalar { text: key, plain } = self.node(event, location, depth)?.content
            else {
                return Err(Diagnostic::new("a key must be a single word or text")
                    .help("put quotes around a value that starts with `{` or `[`")
                    .at(location));
            };
            let (event, value_location) = self.next()?;
            let mut value = self.node(event, value_location, depth)?;
            if value.is_null() {
                // The parser places a missing value at the next token, which may be lines away.
                value.location = location;
            }
            if let Some(line) = lines.insert(key.clone(), location.line) {
                return Err(Diagnostic::new(format!(
                    "`{key}` is given twice, first on line {line}"
                ))
                .help("remove one of the two")
                .at(location));
            }
            match value.content {
                Content::Map(inherited) if plain && key == "<<" => merged = inherited,
                _ => entries.push(Entry { key, location, value }),
            }
        }
        entries.extend(merged.into_iter().filter(|entry: &Entry| !lines.contains_key(&entry.key)));
        Ok(entries)
    }

    fn count(&mut self, bytes: usize, location: Location) -> Result<(), Diagnostic> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            let message =
                format!("with its aliases expanded, the file exceeds {} MB", MAX_BYTES >> 20);
            return Err(Diagnostic::new(message).at(location));
        }
        Ok(())
    }
}

fn location(marker: &Marker) -> Location {
    Location { line: marker.line(), column: marker.col() + 1 }
}

fn syntax_error(text: &str, error: &ScanError) -> Diagnostic {
    let location = location(error.marker());
    let line = text.lines().nth(location.line.saturating_sub(1)).unwrap_or_default();
    let line_above = location.line.checked_sub(2).and_then(|index| text.lines().nth(index));
    let help = if line.contains('\t') || error.info().contains("tab") {
        "indent with spaces, not tabs"
    } else if line.contains('\u{A0}') {
        "this line has no-break spaces, as text copied from a web page does; type plain ones"
    } else if line_above.is_some_and(|line| line.contains(":\u{A0}")) {
        "the line above has a no-break space after its colon; type a plain one"
    } else if line.starts_with("```") {
        "remove the lines of backticks, which mark a code block in Markdown"
    } else if line.contains("projection: *") {
        r"YAML takes a leading `*` for an alias; write `\*`, or put the value in quotes"
    } else if line.contains("projection: `")
        || line.contains("filter: `")
        || line.contains("filter: '")
        || line.contains("projection: '")
    {
        "put double quotes around an expression that starts with a quote or a backtick"
    } else if error.info().contains("escape") {
        "use single quotes around a value with backslashes"
    } else if line.contains("${") && line.contains(['[', ',']) | (line.matches('{').count() > 1) {
        "inside `{ }` or `[ ]`, put quotes around a value with `${NAME}`"
    } else {
        "check the indentation, the quotes and the space after each colon, here and a line above"
    };
    if error.info().contains("recursion limit") {
        return Diagnostic::new(format!("the file nests more than {MAX_DEPTH} levels deep"))
            .at(location);
    }
    Diagnostic::new(format!("the file is not valid YAML: {}", error.info())).help(help).at(location)
}
