//! A sink that prints what it gets in the words of Flink CDC's `values` sink, for debugging.
//!
//! It keeps nothing, not even a checkpoint, and so is the least that a sink can be.

use std::collections::BTreeMap;

use anyhow::Result;
use async_trait::async_trait;
use millrace_expr::{Type, from_stored, text};
use millrace_model::{
    ChangeBatch, Column, Connector, Diagnostic, FlushOnly, JobFacts, Key, LogicalType, Operation,
    OptionKind, Options, Placement, Session, Sink, Size, Spec, Table, TableId, Writer, Written,
};

const PRINTS: Key<bool> = Key::flag("print.enabled").or("true");
const NEEDLESS: [(&str, &str); 2] = [
    ("sink.api", "there is one way to print"),
    ("materialized.in.memory", "nothing could read the rows there"),
];

pub struct Values;

#[async_trait]
impl Connector<dyn Sink> for Values {
    fn spec(&self) -> Spec {
        Spec::new("values")
            .explained(include_str!("keys.txt"))
            .with_typed(&[&PRINTS])
            .with(OptionKind::Plain, &NEEDLESS.map(|(key, _)| key))
    }

    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<dyn Sink>> {
        options.needless(&NEEDLESS).iter().for_each(|note| tracing::warn!("{note}"));
        let print = if PRINTS.read(options)? { job.print } else { |_: &[String]| Ok(()) };
        let printer = Printer { print, before: Vec::new() };
        Ok(Box::new(Console { printer, creations: BTreeMap::new() }))
    }
}

struct Console {
    printer: Printer,
    /// The event that was last printed for each table's schema.
    creations: BTreeMap<TableId, String>,
}

#[async_trait]
impl Sink for Console {
    fn location(&self) -> String {
        "the console".into()
    }

    fn design(&self, planned: &Table) -> Result<Placement> {
        let (mut table, mut lines) = (planned.in_unicode(), Vec::new());
        for (column, planned) in table.schema.columns.iter_mut().zip(&planned.schema.columns) {
            lines.push(format!("{} {}", planned.name, planned.data_type));
            if let (LogicalType::Text { size, .. }, LogicalType::Text { size: declared, .. }) =
                (&mut column.data_type, &planned.data_type)
            {
                *size = *declared;
            }
        }
        Ok(Placement {
            single_writer: true,
            ..Placement::new(table, planned.id.to_string(), lines)
        })
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        for Placement { table, .. } in placements {
            let (id, key) = (&table.id, table.schema.key_names());
            let columns = table.schema.columns.iter().map(|column| describe(column, &key));
            let (columns, key) = (Vec::from_iter(columns).join(","), key.join(";"));
            let event = format!(
                "CreateTableEvent{{tableId={id}, schema=columns={{{columns}}}, primaryKeys={key}, options=()}}"
            );
            if self.creations.insert(id.clone(), event.clone()).as_ref() != Some(&event) {
                (self.printer.print)(&[event])?;
            }
        }
        Ok(())
    }

    async fn open(&mut self, _: Option<&str>) -> Result<Box<dyn Session>> {
        Ok(Box::new(FlushOnly(self.printer.clone())))
    }
}

fn describe(column: &Column, key: &[String]) -> String {
    let data_type = match &column.data_type {
        sized @ LogicalType::Text { size: Size::Fixed(_) | Size::Varying(_), .. } => {
            sized.to_string()
        }
        LogicalType::DateTime { precision } => format!("TIMESTAMP({precision})"),
        LogicalType::Timestamp { precision } => format!("TIMESTAMP_LTZ({precision})"),
        LogicalType::Time { precision } => format!("TIME({precision})"),
        other => Type::of(other).to_string(),
    };
    let is_optional = column.nullable && !key.iter().any(|name| column.is_named(name));
    let required = if is_optional { "" } else { " NOT NULL" };
    match column.comment.replace('\'', "''").as_str() {
        "" => format!("`{}` {data_type}{required}", column.name),
        comment => format!("`{}` {data_type}{required} '{comment}'", column.name),
    }
}

#[derive(Clone)]
struct Printer {
    print: fn(&[String]) -> std::io::Result<()>,
    /// The first half of an update, until its second comes, perhaps in a later batch.
    before: Vec<String>,
}

#[async_trait]
impl Writer for Printer {
    async fn write(&mut self, placement: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let (Table { id, schema }, mut events) = (&placement.table, Vec::new());
        let types = schema.columns.iter().map(|column| &column.data_type);
        let columns = batch.rows.columns().iter().zip(types);
        let columns =
            Vec::from_iter(columns.map(|(array, kind)| (from_stored(array, kind), Type::of(kind))));
        let event = |before: &str, after: &str, operation| {
            format!(
                "DataChangeEvent{{tableId={id}, before=[{before}], after=[{after}], op={operation}, meta=()}}"
            )
        };
        for (row, change) in batch.changes().enumerate() {
            let values = columns.iter().map(|(array, kind)| text(array, kind, row));
            let values = Vec::from_iter(values).join(", ");
            if change.operation == Operation::UpdateBefore {
                self.before.push(values);
                continue;
            }
            // A transform may give the two halves of an update different numbers of rows.
            let before = self.before.pop().filter(|_| change.operation == Operation::UpdateAfter);
            events.extend(self.before.drain(..).map(|values| event(&values, "", "DELETE")));
            events.push(match (change.operation, before) {
                (_, Some(before)) => event(&before, &values, "UPDATE"),
                (Operation::Delete, _) => event(&values, "", "DELETE"),
                (Operation::Truncate, _) => format!("TruncateTableEvent{{tableId={id}}}"),
                _ => event("", &values, "INSERT"),
            });
        }
        // A retry would print everything once more, to the same closed pipe.
        (self.print)(&events).map_err(|error| Diagnostic::new(format!("cannot print: {error}")))?;
        Ok(Written::default())
    }
}
