//! A sink that prints what it gets, for debugging. It keeps nothing, not even the job's progress.

mod events;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    Abilities, Alteration, Browse, Catalog, Diagnostic, Entries, Load, Options, Outline, Placement,
    SaveMode, Sink, Table, TableId, Visit, Writer, Written,
};

/// Shows lines to the user.
pub type Print = fn(&[String]) -> std::io::Result<()>;

pub struct ValuesSink {
    printer: Printer,
    /// Each table's event, as it was last printed.
    created: BTreeMap<TableId, String>,
    /// With their own types, which a placement's text has lost.
    planned: BTreeMap<TableId, Table>,
}

#[derive(Clone)]
struct Printer {
    print: Print,
    is_log: bool,
    before: Vec<String>,
}

const NEEDLESS: [(&str, &str); 2] = [
    ("sink.api", "there is one way to print"),
    ("materialized.in.memory", "nothing could read the rows there"),
];

impl ValuesSink {
    pub fn keys() -> Vec<&'static str> {
        [&["print.enabled"][..], &NEEDLESS.map(|(key, _)| key)].concat()
    }

    /// `common` are the keys of `options` that are not the connector's.
    pub fn new(options: &Options, common: &[&str], print: Print) -> Result<Self, Diagnostic> {
        options.allow(&[common, &Self::keys()])?;
        options.needless(&NEEDLESS).iter().for_each(|note| log::warn!("{note}"));
        let print: Print =
            if options.flag("print.enabled")? == Some(false) { |_| Ok(()) } else { print };
        Ok(ValuesSink {
            printer: Printer { print, is_log: false, before: Vec::new() },
            created: BTreeMap::new(),
            planned: BTreeMap::new(),
        })
    }
}

impl Printer {
    fn width(&self, table: &Table) -> usize {
        table.schema.columns.len() - if self.is_log { events::LOG_COLUMNS } else { 0 }
    }
}

#[async_trait]
impl Browse for ValuesSink {
    fn location(&self) -> String {
        "the console".into()
    }

    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        Ok(BTreeMap::new())
    }

    async fn outline(&mut self, _: &TableId) -> Result<Option<Outline>> {
        Ok(None)
    }
}

#[async_trait]
impl Catalog for ValuesSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        Ok(tables.iter().map(|id| self.created.contains_key(id)).collect())
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        Ok(vec![false; tables.len()])
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let columns = table
            .schema
            .columns
            .iter()
            .map(|column| format!("{} {}", column.name, column.data_type));
        let placement = Placement::new(table.in_unicode(), table.id.to_string(), columns.collect());
        Ok(Placement {
            exists: self.created.contains_key(&table.id),
            single_writer: true,
            ..placement
        })
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        self.planned.extend(tables.iter().map(|table| (table.id.clone(), table.clone())));
        tables.iter().map(|table| self.design(table)).collect()
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        for table in placements.iter().filter_map(|own| self.planned.get(&own.table.id)) {
            let event = events::creation(table, self.printer.width(table));
            if self.created.insert(table.id.clone(), event.clone()).as_ref() != Some(&event) {
                (self.printer.print)(&[event])?;
            }
        }
        Ok(())
    }

    async fn check(&mut self, _: &[Alteration]) -> Result<()> {
        Ok(())
    }

    async fn alter(&mut self, _: &Alteration) -> Result<()> {
        bail!("what is printed cannot be changed")
    }
}

#[async_trait]
impl Sink for ValuesSink {
    fn abilities(&self) -> Abilities {
        Abilities {
            appends: true,
            keeps_rows: false,
            keeps_progress: false,
            save_modes: &[SaveMode::KeepSchemaAndData],
            swaps: false,
            ..Abilities::DATABASE
        }
    }

    async fn scan(&mut self, _: &Placement, _: &mut Visit<'_>) -> Result<()> {
        bail!("what is printed cannot be read back")
    }

    async fn progress(&mut self, _: &str) -> Result<Entries> {
        Ok(Entries::new())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>> {
        self.printer.is_log = job.is_some();
        Ok(Box::new(self.printer.clone()))
    }
}

#[async_trait]
impl Load for Printer {
    async fn writers(&mut self, _: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok(vec![Box::new(self.clone())])
    }

    async fn atomic_writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.clone()))
    }

    async fn commit(&mut self, _: &Entries) -> Result<()> {
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Writer for Printer {
    async fn write(&mut self, placement: &Placement, rows: &RecordBatch) -> Result<Written> {
        let lines =
            events::changes(&placement.table, self.width(&placement.table), rows, &mut self.before);
        // Starting again would print everything once more, to the same closed pipe.
        (self.print)(&lines).map_err(|error| Diagnostic::new(format!("cannot print: {error}")))?;
        Ok(Written::default())
    }

    async fn delete(&mut self, _: &Placement, _: &RecordBatch) -> Result<u64> {
        bail!("what is printed cannot be deleted")
    }

    async fn has_any(&mut self, _: &Placement, _: &RecordBatch) -> Result<bool> {
        Ok(false)
    }
}
