//! Finds the pipeline, and perhaps the one target table, that an identifier names.

use serde::Deserialize;

use crate::Task;
use crate::access::Caller;
use crate::error::{ApiError, Result};
use crate::records::{Mode, Pipeline};

#[derive(Deserialize)]
struct Plan {
    tables: Vec<PlannedTable>,
}

#[derive(Deserialize)]
struct PlannedTable {
    table: String,
}

/// The parts between dots, each of which may stand in backticks.
fn parts(identifier: &str) -> Vec<String> {
    let (mut parts, mut part, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut characters = identifier.trim().chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '`' if is_quoted && characters.next_if_eq(&'`').is_some() => part.push('`'),
            '`' => is_quoted = !is_quoted,
            '.' if !is_quoted => parts.push(std::mem::take(&mut part)),
            _ => part.push(character),
        }
    }
    parts.push(part);
    parts
}

/// `PIPELINE`, `DB.TABLE`, `PIPELINE.DB.TABLE`, or either of the first two after a catalog of any name.
pub(super) async fn resolve(
    caller: &Caller,
    identifier: &str,
) -> Result<(Pipeline, Option<String>)> {
    let (parts, mut pipelines) = (parts(identifier), caller.all::<Pipeline>().await?);
    let named = |pipelines: &[Pipeline], name: &str| {
        pipelines.iter().find(|pipeline| pipeline.name == name).cloned()
    };
    if let Some(pipeline) = named(&pipelines, &parts.join(".")) {
        return Ok((pipeline, None));
    }
    let (table, namesake) = match &parts[..] {
        [database, table] | [_, database, table] => {
            (format!("{database}.{table}"), named(&pipelines, table))
        }
        _ => return Err(ApiError::missing("pipeline", identifier)),
    };
    if let Some(only) = named(&pipelines, &parts[0]).filter(|_| parts.len() == 3) {
        pipelines = vec![only];
    }
    let writes = |pipeline: &Pipeline| {
        pipeline.targets.as_ref().is_some_and(|targets| targets.contains(&table))
    };
    let (mut unplanned, were_known) =
        (Vec::new(), Vec::from_iter(pipelines.iter().map(|pipeline| pipeline.targets.is_some())));
    // The source may have gained the table since a pipeline was last planned.
    for round in [false, true] {
        for (pipeline, _) in
            pipelines.iter_mut().zip(&were_known).filter(|(_, was_known)| **was_known == round)
        {
            if let Err(error) = learn_targets(caller, pipeline).await {
                unplanned.push(format!(
                    "`{}` cannot be planned: {}",
                    pipeline.name,
                    error.problem.one_line()
                ));
            }
        }
        if pipelines.iter().any(writes) || namesake.is_some() {
            break;
        }
    }
    pipelines.retain(writes);
    if pipelines.iter().any(|pipeline| pipeline.traits.mode != Mode::Streaming) {
        pipelines.retain(|pipeline| pipeline.traits.mode != Mode::Streaming);
    }
    match (&pipelines[..], namesake) {
        ([only], _) => Ok((only.clone(), Some(table))),
        ([], Some(namesake)) => Ok((namesake, None)),
        ([], None) if unplanned.is_empty() => {
            Err(ApiError::missing("pipeline or target table", identifier))
        }
        ([], None) => {
            Err(ApiError::missing("pipeline or target table", identifier)
                .help(unplanned.join("; ")))
        }
        ([first, second, ..], _) => Err(ApiError::conflict(format!(
            "both `{}` and `{}` write {table}",
            first.name, second.name
        ))
        .help(format!("name one, as in `{}.{table}`", first.name))),
    }
}

async fn learn_targets(caller: &Caller, pipeline: &mut Pipeline) -> Result<()> {
    let task = Task::Command { arguments: vec!["plan".into()], is_text: false };
    let plan: Plan =
        caller.ask(&caller.worker_request(task, &pipeline.name, &pipeline.text).await?).await?;
    pipeline.targets = Some(plan.tables.into_iter().map(|planned| planned.table).collect());
    let _editing = caller.tenant.edit().await?;
    if caller
        .find::<Pipeline>(&pipeline.name)
        .await?
        .is_some_and(|saved| saved.saved_at == pipeline.saved_at)
    {
        caller.app.store.write(vec![caller.put(pipeline)?]).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn backticks_keep_dots_and_themselves() {
        assert_eq!(super::parts("c.`a.b`.`x``y`"), ["c", "a.b", "x`y"]);
    }
}
