//! Notices edits for `guest test --watch`. It polls, which works on every file system.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::{DirEntry, WalkDir};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A script may lie in a folder with any amount of other things.
const MOST_ENTRIES: usize = 10_000;
const MADE_BY_TOOLS: [&str; 4] = ["target", "node_modules", "millrace-sdk", "__pycache__"];
const EXTENSIONS: &str = "py js mjs ts mts rs toml json jsonl ndjson csv tsv parquet";

pub(super) struct Watcher {
    folder: PathBuf,
    /// These count wherever they are, and whatever their names.
    named: Vec<PathBuf>,
    seen: Vec<(PathBuf, SystemTime, u64)>,
}

impl Watcher {
    /// `subject` is a project's folder, or a file whose neighbours count too.
    pub(super) fn new(subject: &Path, mut named: Vec<PathBuf>) -> Self {
        let mut folder = Path::new(".").join(subject);
        if subject.is_file() {
            named.push(subject.into());
            folder.pop();
        }
        let mut watcher = Watcher { folder, named, seen: Vec::new() };
        watcher.look();
        watcher
    }

    /// Returns once files have changed and then stood still, since an editor may save in steps.
    pub(super) async fn await_edit(&mut self) {
        for is_changing in [false, true] {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                if self.look() != is_changing {
                    break;
                }
            }
        }
    }

    /// Says whether anything has changed since the last look.
    fn look(&mut self) -> bool {
        let is_authors = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() == 0 || !name.starts_with('.') && !MADE_BY_TOOLS.contains(&&*name)
        };
        let is_source = |path: &PathBuf| {
            path.extension()
                .is_some_and(|extension| EXTENSIONS.split(' ').any(|known| extension == known))
        };
        let entries =
            WalkDir::new(&self.folder).sort_by_file_name().into_iter().filter_entry(is_authors);
        let sources =
            entries.flatten().take(MOST_ENTRIES).map(DirEntry::into_path).filter(is_source);
        let files = sources.chain(self.named.clone()).filter_map(|path| {
            let metadata = fs::metadata(&path).ok()?;
            Some((path, metadata.modified().ok()?, metadata.len()))
        });
        let before = std::mem::replace(&mut self.seen, files.collect());
        before != self.seen
    }
}
