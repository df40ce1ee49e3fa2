//! An expression as it stands in the file, for pointing at one of its characters.

use millrace_expr::Spot;
use millrace_model::{Diagnostic, Excerpt, Location};

/// How many characters an error shows on each side of the caret.
const SHOWN: usize = 70;

pub(crate) struct Written {
    /// With `${ENV}` unexpanded.
    pub(crate) text: String,
    pub(crate) location: Location,
}

impl Written {
    /// `file` is the text of the pipeline file.
    pub(crate) fn point(&self, file: &str, spot: Spot, error: Diagnostic) -> Diagnostic {
        let mut lines = self.text.split('\n');
        let earlier: String = lines.by_ref().take(spot.line as usize - 1).collect();
        let line: Vec<char> = lines.next().unwrap_or_default().chars().collect();
        let (before, after) = line.split_at(line.len().min(spot.column as usize - 1));
        let location =
            self.find(file, earlier.chars().chain(before.iter().chain(after.first()).copied()));
        let more = |part: &[char]| if part.len() > SHOWN { "..." } else { "" };
        let excerpt = Excerpt {
            before: more(before).to_owned()
                + &String::from_iter(&before[before.len().saturating_sub(SHOWN)..]),
            after: String::from_iter(after.iter().take(SHOWN)) + more(after),
        };
        Diagnostic {
            excerpt: Some(Box::new(excerpt)),
            ..error.at(location.unwrap_or(self.location))
        }
    }

    /// Where the last of the expression's first characters stands. YAML has removed quotes, escapes
    /// and indentation from between them.
    fn find(&self, file: &str, characters: impl Iterator<Item = char>) -> Option<Location> {
        let lines = file.split('\n').zip(1..).skip(self.location.line.saturating_sub(1));
        let places = lines.flat_map(|(text, line)| {
            text.chars()
                .zip(1..)
                .map(move |(character, column)| (character, Location { line, column }))
        });
        let mut places = places.skip(self.location.column.saturating_sub(1));
        characters
            .filter(|character| !character.is_whitespace())
            .map(|wanted| Some(places.find(|(found, _)| *found == wanted)?.1))
            .last()?
    }
}
