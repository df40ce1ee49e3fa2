//! Decides which versions a batch of changes closes and opens. It touches no sink.

/// Whose values a version has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Content {
    /// An open version that the sink holds, by its index among those that were found.
    Found(usize),
    /// A row of the batch.
    Given(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Version {
    pub(super) content: Content,
    pub(super) from: i64,
    pub(super) to: Option<i64>,
}

/// What one transaction has done to one key. Only its result is ever a version.
#[derive(Clone, Copy)]
struct Net {
    time: i64,
    /// The row that it began by removing.
    before: Option<usize>,
    after: Option<usize>,
}

#[derive(Clone, Default)]
struct Timeline {
    found: Option<usize>,
    open: Option<Version>,
    last_closed: Option<Version>,
    pending: Option<Net>,
}

/// One for each key of a batch.
pub(super) struct Timelines<F> {
    keys: Vec<Timeline>,
    closed: Vec<Version>,
    replays: bool,
    /// Whether some content has the values of a given row.
    is_same: F,
}

impl Content {
    pub(super) fn found(self) -> Option<usize> {
        if let Content::Found(index) = self { Some(index) } else { None }
    }

    pub(super) fn given(self) -> Option<usize> {
        if let Content::Given(row) = self { Some(row) } else { None }
    }
}

impl Timeline {
    /// What replaces a found version that is about to be deleted. A crash may come before that delete,
    /// and if other rules then skip the change, the found version would span those closed after it.
    fn stand_in(&self) -> Option<Version> {
        let last =
            self.found.and(self.last_closed).filter(|last| last.content.given().is_some())?;
        Some(Version { from: last.to?, to: None, ..last })
    }
}

impl<F: Fn(Content, usize) -> bool> Timelines<F> {
    /// `replays` says that the sink may have the changes already.
    pub(super) fn new(keys: usize, replays: bool, is_same: F) -> Self {
        Timelines { keys: vec![Timeline::default(); keys], closed: Vec::new(), replays, is_same }
    }

    /// The sink has an open version of this key.
    pub(super) fn begin(&mut self, key: usize, found: usize, from: i64) {
        let open = Version { content: Content::Found(found), from, to: None };
        (self.keys[key].found, self.keys[key].open) = (Some(found), Some(open));
    }

    /// The rows of one transaction have the same time, and no others have it.
    pub(super) fn add(&mut self, key: usize, row: usize, adds: bool, time: i64) {
        if self.keys[key].pending.is_some_and(|net| net.time != time) {
            self.settle(key);
        }
        let first = Net { time, before: (!adds).then_some(row), after: None };
        self.keys[key].pending.get_or_insert(first).after = adds.then_some(row);
    }

    fn settle(&mut self, key: usize) {
        let timeline = &mut self.keys[key];
        let Some(Net { time, before, after }) = timeline.pending.take() else { return };
        let is_after = |content: Content| after.is_some_and(|row| (self.is_same)(content, row));
        let from = match timeline.open {
            Some(open) if is_after(open.content) => return,
            // The first time, this change was no version either. A later one has closed the row.
            None if self.replays && before.map(Content::Given).is_some_and(is_after) => return,
            None => time.max(timeline.last_closed.and_then(|last| last.to).unwrap_or_default()),
            // A transaction goes on from an earlier batch, or the log comes again. The version is
            // amended, and has its own values once the log has reached it.
            Some(open) if time == open.from || self.replays && time < open.from => open.from,
            Some(open) => {
                let end = time.max(open.from + 1);
                timeline.last_closed = Some(Version { to: Some(end), ..open });
                self.closed.extend(timeline.last_closed);
                end
            }
        };
        timeline.open = after.map(|row| Version { content: Content::Given(row), from, to: None });
    }

    /// The versions to write, and the found ones that no new open version replaces.
    pub(super) fn finish(mut self) -> (Vec<Version>, Vec<u32>) {
        (0..self.keys.len()).for_each(|key| self.settle(key));
        let open = self.keys.iter().filter_map(|timeline| timeline.open.or(timeline.stand_in()));
        self.closed.extend(open.filter(|version| version.content.given().is_some()));
        let ended = self.keys.iter().filter(|timeline| timeline.open.is_none());
        (self.closed, ended.filter_map(|timeline| Some(timeline.found? as u32)).collect())
    }
}
