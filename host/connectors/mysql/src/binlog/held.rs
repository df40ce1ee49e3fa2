//! The events of a transaction that may yet be undone: all of an XA transaction, and those after a
//! savepoint. They wait in a spool, so a transaction of any size takes little memory.

use std::io::BufReader;

use anyhow::{Context, Result};

use super::event::{Event, HEADER_BYTES};
use super::event_type::IGNORABLE_LOG_EVENT;
use super::statement::Statement;
use millrace_sql::{Spool, SpoolReader};

/// A name has at most 64 characters.
const LONGEST_SAVEPOINT: usize = HEADER_BYTES + 8 + 64 * 4;
const NO_SAVEPOINT: u64 = u64::MAX;

pub(super) struct Held {
    pub(super) is_holding: bool,
    /// Empty unless it is an XA transaction that has come to its end.
    pub(super) xid: String,
    events: Spool,
    /// Where in the spool the newest savepoint is. Each is an event with the place of the one before
    /// it and its name, since a framework may set one for every row.
    last_savepoint: u64,
}

/// The events of a transaction that has committed.
pub(super) struct Released(BufReader<SpoolReader>);

impl Held {
    pub(super) fn new(events: Spool) -> Self {
        Held { is_holding: false, xid: String::new(), events, last_savepoint: NO_SAVEPOINT }
    }

    /// Begins the next transaction.
    pub(super) fn reset(&mut self, is_xa: bool) {
        self.events.truncate(0);
        (self.is_holding, self.last_savepoint) = (is_xa, NO_SAVEPOINT);
    }

    pub(super) fn keep(&mut self, event: &Event) -> Result<()> {
        Ok(self.events.append(event.bytes())?)
    }

    pub(super) fn follow(&mut self, statement: &Statement) -> Result<()> {
        match statement {
            Statement::XaStart => self.is_holding = true,
            Statement::XaEnd(xid) => self.xid.clone_from(xid),
            Statement::Savepoint(name) => {
                let data = [&self.last_savepoint.to_le_bytes(), name.as_bytes()].concat();
                (self.is_holding, self.last_savepoint) = (true, self.events.length());
                self.keep(
                    &Event::of(IGNORABLE_LOG_EVENT, &data).context("a savepoint is malformed")?,
                )?;
            }
            Statement::RollbackTo(name) => self.roll_back_to(name)?,
            _ => {}
        }
        Ok(())
    }

    /// A savepoint that is not in the log was set before the transaction's first change.
    fn roll_back_to(&mut self, name: &str) -> Result<()> {
        while self.last_savepoint != NO_SAVEPOINT {
            let mut buffer = [0; LONGEST_SAVEPOINT];
            self.events.read_at(&mut buffer, self.last_savepoint)?;
            let savepoint = Event::read(&mut &buffer[..])?.context("a savepoint is lost")?;
            let (earlier, saved_name) =
                savepoint.data().split_first_chunk().context("a savepoint is lost")?;
            if saved_name == name.as_bytes() {
                self.events.truncate(self.last_savepoint + savepoint.bytes().len() as u64);
                return Ok(());
            }
            self.last_savepoint = u64::from_le_bytes(*earlier);
        }
        self.events.truncate(0);
        Ok(())
    }

    /// `None` if nothing is held.
    pub(super) fn release(&mut self) -> Option<Released> {
        (self.events.length() > 0)
            .then(|| Released(BufReader::new(self.events.take().into_reader())))
    }
}

impl Released {
    pub(super) fn next(&mut self) -> Result<Option<Event>> {
        loop {
            match Event::read(&mut self.0).context("cannot read a large transaction back")? {
                Some(event) if event.kind() == IGNORABLE_LOG_EVENT => {}
                event => return Ok(event),
            }
        }
    }
}
