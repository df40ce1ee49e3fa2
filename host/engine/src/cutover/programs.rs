//! Views, routines, triggers and events. One is carried over only with all that it names, so that
//! none reads the source's own tables from a copy on the same server.

use std::collections::BTreeMap;

use millrace_model::TableId;
use millrace_model::definitions::{Addition, Definitions, Item, Piece, Program, ProgramKind};

use super::{Copied, Fate, Selection};
use crate::operators::Dataflow;

type Name = (ProgramKind, TableId);

/// A program's doubt, or why it is left out.
type Verdict = Result<Option<String>, String>;

pub(super) fn select(
    dataflow: &Dataflow,
    definitions: &Definitions,
    databases: &BTreeMap<&str, &str>,
    selection: &mut Selection,
) {
    let name_of = |program: &Program| (program.kind, program.id.clone());
    let mut verdicts = BTreeMap::from_iter(
        definitions.programs.iter().map(|program| (name_of(program), Ok(None))),
    );
    // A verdict can only get worse, and passes from a program to those that use it.
    loop {
        let next = BTreeMap::from_iter(definitions.programs.iter().map(|program| {
            let known: &Verdict = &verdicts[&name_of(program)];
            let verdict = known
                .clone()
                .and_then(|doubt| Ok(doubt.or(judge(dataflow, program, databases, &verdicts)?)));
            (name_of(program), verdict)
        }));
        if std::mem::replace(&mut verdicts, next) == verdicts {
            break;
        }
    }
    let mut waiting = Vec::from_iter(&definitions.programs);
    waiting.sort_by_key(|program| program.kind);
    while !waiting.is_empty() {
        // The server looks at a view's relations when it is made, and at a routine's when it runs.
        let reads = |program: &Program, other: &Program| {
            program.kind == ProgramKind::View
                && other.kind == ProgramKind::View
                && program.relations.contains(&other.id)
        };
        let next = waiting.iter().position(|program| {
            !waiting.iter().any(|other| other.id != program.id && reads(program, other))
        });
        let mut program = waiting.remove(next.unwrap_or_default()).clone();
        let what = format!("the {} {}", program.kind, program.id);
        match verdicts[&name_of(&program)].clone() {
            Ok(doubt) => {
                let qualifiers = program.statement.iter_mut().filter_map(|piece| {
                    if let Piece::Database(name) = piece { Some(name) } else { None }
                });
                for name in qualifiers.chain([&mut program.id.database]) {
                    databases.get(&**name).into_iter().for_each(|target| *name = (*target).into());
                }
                selection.additions.push(Addition { what, doubt, item: Item::Program(program) });
            }
            Err(why) => selection.leave_out(what, why),
        }
    }
}

fn judge(
    dataflow: &Dataflow,
    program: &Program,
    databases: &BTreeMap<&str, &str>,
    verdicts: &BTreeMap<Name, Verdict>,
) -> Verdict {
    let database_of = |id: &TableId| {
        databases
            .get(&*id.database)
            .ok_or_else(|| format!("the tables of {} do not go to one database", id.database))
    };
    database_of(&program.id)?;
    let is_renamed_in_text = |(source, target): &(&&str, &&str)| {
        source != target && program.dynamic_sql.contains(&source.to_lowercase())
    };
    if let Some((source, _)) = databases.iter().find(is_renamed_in_text) {
        return Err(format!("it builds statements that may name the database {source}"));
    }
    let (views, tables): (Vec<_>, Vec<_>) = program
        .relations
        .iter()
        .map(|id| (ProgramKind::View, id.clone()))
        .partition(|name| verdicts.contains_key(name));
    let mut doubt = None;
    for name @ (kind, id) in views.iter().chain(&program.routines) {
        match verdicts.get(name) {
            Some(Ok(own)) => doubt = doubt.or(own.clone()),
            _ => return Err(format!("it needs the {kind} {id}, which is left out")),
        }
    }
    let mut copies = Vec::new();
    for (_, id) in &tables {
        let copied = Copied::of(dataflow, id)?;
        if *copied.placed.id() != TableId::new(*database_of(id)?, &id.table) {
            return Err(format!("a route renames {id}"));
        }
        copies.push(copied);
    }
    let columns = copies.iter().flat_map(|copied| {
        copied.branch.source.table.schema.columns.iter().map(move |column| (*copied, column))
    });
    let named = Vec::from_iter(
        columns.filter(|(_, column)| program.words.contains(&column.name.to_lowercase())),
    );
    for (copied, column) in &named {
        let (name, whole_name) =
            (column.name.to_lowercase(), format!("{}.{}", copied.branch.id(), column.name));
        match copied.fate(&column.name) {
            Fate::Passed(own) if column.is_named(own) => {}
            // A routine runs when the application calls it, as any statement of the application does.
            Fate::Replaced if matches!(program.kind, ProgramKind::Trigger | ProgramKind::Event) => {
                let is_in_clear = |word: &String| {
                    named.iter().any(|(copied, other)| {
                        other.is_named(word) && matches!(copied.fate(word), Fate::Passed(_))
                    })
                };
                let is_variable = |word: &String| {
                    *word != name
                        && program
                            .assignments
                            .iter()
                            .any(|(set, read)| set == word && read.iter().any(is_in_clear))
                };
                if program.assignments.iter().any(|(set, read)| {
                    *set == name && read.iter().any(|word| is_in_clear(word) || is_variable(word))
                }) {
                    return Err(format!("it would compute {whole_name}, which a transform hides"));
                }
            }
            Fate::Replaced => {}
            // The name may be that of another table's column, which the server knows when it makes a view.
            _ if program.kind == ProgramKind::View => {
                doubt = Some(format!("{whole_name} is not copied under that name"))
            }
            _ => return Err(format!("{whole_name} is not copied under that name")),
        }
    }
    Ok(doubt)
}
