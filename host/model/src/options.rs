//! A section of the pipeline file, from which its owner takes typed settings.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::{Confinement, Diagnostic, Location, nearest};

type Result<T> = std::result::Result<T, Diagnostic>;

/// One `key: value`. Has no `Debug`, because the value may be a secret.
#[derive(Clone)]
pub struct Setting {
    pub key: String,
    /// With `${ENV}` expanded.
    pub value: String,
    pub key_location: Location,
    pub location: Location,
}

#[derive(Clone)]
pub struct Options {
    section: String,
    location: Location,
    /// The folder of the pipeline file.
    base: PathBuf,
    settings: Vec<Setting>,
}

impl Setting {
    /// Says what the value should be, without repeating it.
    pub fn invalid(&self, expected: impl Display) -> Diagnostic {
        Diagnostic::new(format!("`{}` must be {expected}", self.key)).at(self.location)
    }
}

impl Options {
    pub fn new(section: &str, location: Location, base: PathBuf, settings: Vec<Setting>) -> Self {
        Options { section: section.into(), location, base, settings }
    }

    /// For settings that come from no file.
    pub fn of_pairs(
        section: &str,
        base: PathBuf,
        pairs: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let location = Location::default();
        let settings = pairs.into_iter().map(|(key, value)| Setting {
            key,
            value,
            key_location: location,
            location,
        });
        Options::new(section, location, base, settings.collect())
    }

    pub fn location(&self) -> Location {
        self.location
    }

    /// The folder of the pipeline file.
    pub fn base(&self) -> PathBuf {
        self.base.join(".")
    }

    /// What keys start with, if a known key stands for many: it then ends in `*`.
    pub fn family(known: &str) -> Option<&str> {
        known.strip_suffix('*')
    }

    /// Refuses the first key that is in none of the lists, by itself or by its family.
    pub fn allow(&self, lists: &[&[&str]]) -> Result<()> {
        let known = lists.concat();
        let is_known = |key: &str| {
            known.iter().any(|pattern| {
                Self::family(pattern).map_or(key == *pattern, |start| key.starts_with(start))
            })
        };
        match self.settings.iter().find(|setting| !is_known(&setting.key)) {
            Some(setting) => {
                Err(Self::unknown_key(&setting.key, &self.section, &known).at(setting.key_location))
            }
            None => Ok(()),
        }
    }

    pub fn unknown_key(key: &str, section: &str, known: &[&str]) -> Diagnostic {
        // `password:secret` without its space is one key, and the secret must not be repeated.
        if let Some((key, _)) = key.split_once([':', '=', ' ']) {
            return Diagnostic::new(format!(
                "`{key}` in {section} must be followed by a colon and a space"
            ));
        }
        let nearest = nearest(key, known.iter().copied(), 1).concat();
        Diagnostic::new(format!("unknown key `{key}` in {section}"))
            .help(format!("the nearest known key is `{nearest}`"))
    }

    /// Reports each of `keys` that is given. Each comes with why it does nothing here.
    pub fn needless(&self, keys: &[(&str, &str)]) -> Vec<String> {
        let given = keys.iter().filter(|(key, _)| self.get(key).is_some());
        given.map(|(key, reason)| format!("`{key}` is not needed: {reason}")).collect()
    }

    /// Removes the settings whose keys start with `prefix`.
    pub fn take_prefixed(&mut self, prefix: &str) -> Vec<Setting> {
        self.settings.extract_if(.., |setting| setting.key.starts_with(prefix)).collect()
    }

    /// Adds a setting, which one that is there already overrides.
    pub fn add(&mut self, setting: Setting) {
        self.settings.push(setting);
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.key == key)
    }

    pub fn required(&self, key: &str) -> Result<&Setting> {
        match self.get(key) {
            Some(setting) if setting.value.trim().is_empty() => {
                Err(setting.invalid("given a value"))
            }
            Some(setting) => Ok(setting),
            None => Err(self.missing(key)),
        }
    }

    pub(crate) fn missing(&self, key: &str) -> Diagnostic {
        let present =
            self.settings.iter().map(|setting| (setting.key.as_str(), setting.key_location));
        Self::missing_key(key, &self.section, self.location, present)
    }

    /// Points at a misspelling of `key` if one of the keys that are `present` is one.
    pub fn missing_key<'a>(
        key: &str,
        section: &str,
        location: Location,
        mut present: impl Iterator<Item = (&'a str, Location)>,
    ) -> Diagnostic {
        match present
            .find(|(other, _)| strsim::damerau_levenshtein(&other.to_lowercase(), key) <= 1)
        {
            Some((typo, location)) => Self::unknown_key(typo, section, &[key]).at(location),
            None => Diagnostic::new(format!("{section} needs `{key}`"))
                .help(format!("add a line `{key}: ...`"))
                .at(location),
        }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key).map(|setting| setting.value.as_str())
    }

    /// A path, relative to the pipeline file.
    pub fn path(&self, key: &str) -> Result<PathBuf> {
        Confinement::join(&self.base, self.required(key)?)
    }

    /// The absolute path of a local file or folder that a sink writes.
    pub fn output_path(&self, key: &str) -> Result<PathBuf> {
        let setting = self.required(key)?;
        if setting.value.contains("://") || setting.value.starts_with('~') {
            return Err(setting.invalid(
                "a local path without `~` (write `${HOME}`), or for files one in `s3://`",
            ));
        }
        std::path::absolute(self.path(key)?)
            .map_err(|error| setting.invalid(format!("a path: {error}")))
    }

    pub fn number<T>(&self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + Display,
    {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(key, expected, |text| text.parse().ok().filter(|n| range.contains(n)))
    }

    /// One of several words, in any case and with `_` for `-`.
    pub fn choice<T: Clone>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let words: Vec<_> = choices.iter().map(|(word, _)| format!("`{word}`")).collect();
        let expected = match words.as_slice() {
            [only] => only.clone(),
            _ => format!("one of {}", words.join(", ")),
        };
        let plain = |word: &str| word.to_ascii_lowercase().replace('_', "-");
        self.parse(key, expected, |text| {
            choices
                .iter()
                .find(|(word, _)| plain(word) == plain(text))
                .map(|(_, value)| value.clone())
        })
    }

    pub fn required_choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        self.choice(key, choices)?.ok_or_else(|| self.missing(key))
    }

    pub fn duration(&self, key: &str) -> Result<Option<Duration>> {
        self.parse(
            key,
            "a time such as `500ms`, `30s` or `5min`, of at most a year",
            parse_duration,
        )
    }

    /// A size in Flink's notation, where a kilobyte has 1024 bytes.
    pub fn bytes(&self, key: &str) -> Result<Option<u64>> {
        self.parse(key, "a size such as `512KB`, `128MB` or `1GB`", |text| {
            let bytes = quantity(text, |unit| match unit {
                "" | "b" | "bytes" => Some(1),
                "k" | "kb" | "kib" => Some(1 << 10),
                "m" | "mb" | "mib" => Some(1 << 20),
                "g" | "gb" | "gib" => Some(1 << 30),
                _ => None,
            });
            bytes.filter(|bytes| *bytes > 0)
        })
    }

    pub fn parse<T>(
        &self,
        key: &str,
        expected: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(setting) = self.get(key) else { return Ok(None) };
        parse(setting.value.trim()).map(Some).ok_or_else(|| setting.invalid(expected))
    }
}

/// A time in Flink's notation of at most a year, where a bare number is milliseconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let millis = quantity(text, |unit| match unit {
        "" | "ms" | "milli" | "millis" | "millisecond" | "milliseconds" => Some(1),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1000),
        "m" | "min" | "minute" | "minutes" => Some(60_000),
        "h" | "hour" | "hours" => Some(3_600_000),
        "d" | "day" | "days" => Some(86_400_000),
        _ => None,
    })?;
    (millis <= 366 * 86_400_000).then(|| Duration::from_millis(millis))
}

fn quantity(text: &str, factor: fn(&str) -> Option<u64>) -> Option<u64> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    digits.parse::<u64>().ok()?.checked_mul(factor(&unit.trim().to_ascii_lowercase())?)
}
