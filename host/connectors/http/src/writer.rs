//! Packs entries into requests, sends one at a time, and finds the entries that are refused.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::{ChangeBatch, Placement, TableId, Unstorable, Writer, Written};
use reqwest::{Method, StatusCode};
use xxhash_rust::xxh3::xxh3_128;

use crate::client::{Client, Request};
use crate::entries::{Entries, Entry, Intent, TableEntries};
use crate::settings::{Deletes, Framing, Settings};

pub(crate) struct HttpWriter {
    settings: Arc<Settings>,
    client: Arc<Client>,
    job: String,
    tables: HashMap<TableId, TableEntries>,
    /// How many entries the next request may have. A refusal halves it, and a success doubles it.
    window: usize,
}

impl HttpWriter {
    pub(crate) fn new(settings: Arc<Settings>, client: Arc<Client>, job: String) -> Self {
        HttpWriter { window: settings.most_entries, settings, client, job, tables: HashMap::new() }
    }

    /// The first of the entries, as many as fit into one request.
    fn next_request<'a>(&self, waiting: &'a [Entry]) -> &'a [Entry] {
        let (first, mut bytes) = (&waiting[0], 1);
        let fitting = waiting.iter().take(self.window).take_while(|entry| {
            bytes += entry.body.len() + 1;
            let is_alike =
                Arc::ptr_eq(&entry.address, &first.address) || entry.address == first.address;
            bytes <= self.settings.most_bytes && is_alike && entry.intent == first.intent
        });
        &waiting[..fitting.count().max(1)]
    }

    fn request<'a>(&self, entries: &'a [Entry], bodies: &[u8]) -> Request<'a> {
        let (parts, intent) = (
            Vec::from_iter(entries.iter().map(|entry| &bodies[entry.body.clone()])),
            entries[0].intent,
        );
        let (body, content_type) = match self.settings.framing {
            Framing::Array => ([b"[", &parts.join(&b',')[..], b"]"].concat(), "application/json"),
            Framing::Lines => ([&parts.join(&b'\n')[..], b"\n"].concat(), "application/x-ndjson"),
            Framing::Single => (parts.concat(), "application/json"),
        };
        let id = match entries {
            [only] => only.id,
            _ => xxh3_128(&Vec::from_iter(entries.iter().flat_map(|entry| entry.id.to_le_bytes()))),
        };
        let deletes = intent == Some(Intent::Delete) && self.settings.deletes == Deletes::Delete;
        let method = if deletes { Method::DELETE } else { self.settings.method.clone() };
        let operation =
            intent.map(|intent| if intent == Intent::Delete { "delete" } else { "upsert" });
        Request {
            method,
            address: &entries[0].address,
            id,
            operation,
            content_type,
            body: body.into(),
        }
    }
}

#[async_trait]
impl Writer for HttpWriter {
    async fn write(
        &mut self,
        Placement { table, .. }: &Placement,
        batch: &ChangeBatch<'_>,
    ) -> Result<Written> {
        let new = || TableEntries::new(table, &self.settings);
        let of_table = self.tables.entry(table.id.clone()).or_insert_with(new);
        if of_table.encoder.table != *table {
            *of_table = new();
        }
        let Entries { list, bodies } = of_table.of(batch, &self.settings, &self.job)?;
        let is_row_address = self.settings.url.columns().next().is_some();
        let (mut waiting, mut written) = (&list[..], Written::default());
        while !waiting.is_empty() && (batch.skips_refused || written.refused.is_empty()) {
            let entries = self.next_request(waiting);
            let request = self.request(entries, &bodies);
            let status = self.client.send(&request).await?;
            // Where each row has an address, one that does not exist is that row's affair.
            let is_missing =
                [StatusCode::NOT_FOUND, StatusCode::GONE].contains(&status) && is_row_address;
            if status.is_success() || is_missing && request.method == Method::DELETE {
                self.window = (self.window * 2).min(self.settings.most_entries);
            } else if !is_missing && let Some(error) = self.client.misconfiguration(status) {
                return Err(error.into());
            } else if entries.len() > 1 {
                self.window = entries.len() / 2;
                continue;
            } else {
                // The answer's body may quote the request's headers, so only its status is told.
                let reason = format!("the receiver refuses with {status}");
                let help = "change the row with a transform, or set `on-error: dead-letter`".into();
                written.refused.push(Unstorable {
                    column: None,
                    row: Some(entries[0].row),
                    reason,
                    help,
                });
            }
            waiting = &waiting[entries.len()..];
        }
        written.refused.sort_by_key(|refusal| refusal.row);
        Ok(written)
    }
}
