//! Turns one table's change batches into entries. Does no I/O.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use millrace_messages::{Encoder, Image, Message, Pairing, Verb};
use millrace_model::{Cells, ChangeBatch, Diagnostic, Operation, Table, Unstorable};
use reqwest::header::HeaderName;
use serde::de::IgnoredAny;
use xxhash_rust::xxh3::Xxh3Default;

use crate::settings::{Deletes, Framing, Settings, TRUNCATE_URL};
use crate::template::Template;

/// Where an entry goes. Has no `Debug`, because it may hold secrets.
#[derive(PartialEq)]
pub(crate) struct Address {
    pub(crate) url: String,
    pub(crate) headers: Vec<(HeaderName, String)>,
}

/// What a body that is no message asks of the receiver. All of a request's entries have the same.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    Upsert,
    Delete,
}

/// One change, as the receiver gets it.
pub(crate) struct Entry {
    /// The same whenever this change is sent.
    pub(crate) id: u128,
    /// Its row in the batch.
    pub(crate) row: usize,
    pub(crate) address: Arc<Address>,
    pub(crate) intent: Option<Intent>,
    /// In [`Entries::bodies`].
    pub(crate) body: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Entries {
    pub(crate) list: Vec<Entry>,
    pub(crate) bodies: Vec<u8>,
}

pub(crate) struct TableEntries {
    pub(crate) encoder: Encoder,
    /// The position of the last entry, its number if it is a backfill's, and how many have had both.
    run: (String, Option<u64>, u64),
}

impl TableEntries {
    pub(crate) fn new(table: &Table, settings: &Settings) -> Self {
        TableEntries { encoder: Encoder::new(table, &settings.format), run: Default::default() }
    }

    /// Fails, with nothing counted, if a row cannot be sent.
    pub(crate) fn of(
        &mut self,
        batch: &ChangeBatch,
        settings: &Settings,
        job: &str,
    ) -> Result<Entries> {
        let (table, mut entries) = (&self.encoder.table, Entries::default());
        let is_truncation = batch.changes().any(|change| change.operation == Operation::Truncate);
        if is_truncation && settings.deletes == Deletes::Ignore {
            return Ok(entries);
        }
        let cells = Cells::of(&batch.rows, &table.schema);
        let (mut images, _) = self.encoder.images(&batch.rows, usize::MAX)?;
        let addresses = match is_truncation {
            true => vec![Arc::new(truncation_address(table, settings)?)],
            false => addresses(table, &cells, &mut images, settings)?,
        };
        let column = settings
            .column
            .as_ref()
            .and_then(|name| table.schema.position(name))
            .filter(|_| !is_truncation);
        let shape =
            |column| (0..images.len()).map(|row| shaped(&cells, (column, row), settings)).collect();
        let shaped: Option<Vec<_>> = column.map::<Result<_, Unstorable>, _>(shape).transpose()?;

        let (now, name) = (
            SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64,
            format!("{job}\0{}\0", table.id),
        );
        let (encoder, run, mut message) = (&self.encoder, &mut self.run, Vec::new());
        let mut emit = |Message { verb, subject, rows, position }: Message| {
            let intent = shaped
                .as_ref()
                .map(|_| if verb == Verb::Delete { Intent::Delete } else { Intent::Upsert });
            if intent == Some(Intent::Delete) && settings.deletes == Deletes::Ignore {
                return;
            }
            // The log's changes come in the same order each time, under other numbers. A backfill's
            // rows keep their number, and come in any order unless they have no key.
            let sequence = matches!(verb, Verb::Read | Verb::Truncate)
                .then(|| batch.change(subject.index).sequence);
            if (&*run.0, run.1) != (position, sequence) {
                *run = (position.into(), sequence, 0);
            }
            run.2 += u64::from(sequence.is_none() || table.schema.key.is_none());
            let mut hasher = Xxh3Default::new();
            let numbers = [verb as u64, sequence.unwrap_or_default(), run.2].map(u64::to_le_bytes);
            [name.as_bytes(), position.as_bytes(), numbers.as_flattened(), &subject.row]
                .iter()
                .for_each(|part| hasher.update(part));
            let (id, start) = (hasher.digest128(), entries.bodies.len());
            let body = match &shaped {
                Some(shaped) => &shaped[subject.index],
                None => {
                    message.clear();
                    encoder.write_value(&mut message, verb, rows, position, now);
                    &message
                }
            };
            write_with_id(&mut entries.bodies, body, settings.id_head.as_deref(), id);
            let address = addresses[subject.index.min(addresses.len() - 1)].clone();
            entries.list.push(Entry {
                id,
                row: subject.index,
                address,
                intent,
                body: start..entries.bodies.len(),
            });
        };
        let mut pairing = Pairing::default();
        zip(batch.changes(), images)
            .for_each(|(change, image)| pairing.take(change, image, usize::MAX, &mut emit));
        pairing.settle(&mut emit);
        Ok(entries)
    }
}

fn address(
    url: &Template,
    table: &Table,
    row: Option<(&[Cells], usize)>,
    settings: &Settings,
) -> Result<Address, Unstorable> {
    let headers = settings
        .headers
        .iter()
        .filter(|(_, value)| row.is_some() || value.columns().next().is_none());
    let headers = headers.map(|(name, value)| Ok((name.clone(), value.fill(table, row)?)));
    Ok(Address { url: url.fill(table, row)?, headers: headers.collect::<Result<_, _>>()? })
}

/// One for each row, or one for all. A row that moves to another address counts as having another
/// key, so that it is deleted at the old one.
fn addresses(
    table: &Table,
    cells: &[Cells],
    images: &mut [Image],
    settings: &Settings,
) -> Result<Vec<Arc<Address>>, Unstorable> {
    if settings.address_columns().next().is_none() {
        return Ok(vec![Arc::new(address(&settings.url, table, None, settings)?)]);
    }
    let of_rows = images.iter_mut().map(|image| {
        let address = address(&settings.url, table, Some((cells, image.index)), settings)?;
        let values = address.headers.iter().map(|(_, value)| value.as_bytes());
        image.key =
            Vec::from_iter([&image.key[..], address.url.as_bytes()].into_iter().chain(values))
                .join(&0)
                .into();
        Ok(Arc::new(address))
    });
    of_rows.collect()
}

fn truncation_address(table: &Table, settings: &Settings) -> Result<Address> {
    let takes_messages = settings.column.is_none() && settings.url.columns().next().is_none();
    let Some(url) = settings.truncate_url.as_ref().or(takes_messages.then_some(&settings.url))
    else {
        return Err(Diagnostic::new(format!(
            "the receiver must forget its rows of {}, and the `http` sink has no address for that",
            table.id
        ))
        .help(format!("set `{TRUNCATE_URL}`, which then gets a message that says so"))
        .into());
    };
    Ok(address(url, table, None, settings)?)
}

/// A column's JSON on one line. In JSON Lines it may be several documents, each on a line of its own.
fn shaped(
    cells: &[Cells],
    (column, row): (usize, usize),
    settings: &Settings,
) -> Result<Vec<u8>, Unstorable> {
    let is_json = |text: &[u8]| serde_json::from_slice::<IgnoredAny>(text).is_ok();
    let text = cells[column].get(row).bytes().unwrap_or_default().trim_ascii();
    let refuse = |reason| {
        Err(Unstorable::new(
            column,
            row,
            reason,
            "have the transform write JSON there, or filter that row out",
        ))
    };
    match () {
        () if settings.id_head.is_some() && !text.starts_with(b"{") => {
            refuse("is no JSON object, and so cannot take `id.field`")
        }
        () if is_json(text) => {
            Ok(text.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte }).collect())
        }
        () if settings.framing == Framing::Lines
            && text.split(|byte| *byte == b'\n').all(is_json) =>
        {
            Ok(text.into())
        }
        () => refuse("is no JSON"),
    }
}

/// With a `head`, `body` is an object, and the id becomes its first member.
fn write_with_id(out: &mut Vec<u8>, body: &[u8], head: Option<&str>, id: u128) {
    let Some(head) = head else { return out.extend_from_slice(body) };
    let members = body[1..].trim_ascii_start();
    out.extend_from_slice(head.as_bytes());
    out.extend_from_slice(uuid::Uuid::from_u128(id).simple().encode_lower(&mut [0; 32]).as_bytes());
    out.extend_from_slice(if members.starts_with(b"}") { b"\"" } else { b"\"," });
    out.extend_from_slice(members);
}
