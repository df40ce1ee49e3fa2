//! Runs every file of Flink CDC's expression cases in a folder. Fails below 95%.

mod case;
mod table;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use saphyr_parser::{Event, Parser};

use crate::case::Case;

/// A list of flat mappings.
fn read(path: &Path) -> Result<Vec<Case>> {
    let (text, mut cases, mut key) = (fs::read_to_string(path)?, Vec::<Case>::new(), None);
    for event in Parser::new_from_str(&text) {
        match event?.0 {
            Event::MappingStart(..) => cases.push(Case::new()),
            Event::Scalar(text, ..) => match key.take() {
                None => key = Some(text.into_owned()),
                Some(key) => {
                    _ = cases
                        .last_mut()
                        .context("expected a list of cases")?
                        .insert(key, text.into_owned())
                }
            },
            _ => {}
        }
    }
    Ok(cases)
}

/// Why it does not pass.
fn fault(case: &Case, is_lossy: bool) -> Option<String> {
    match (case::run(case, is_lossy), case.contains_key("expect-error")) {
        (Err(_), true) => None,
        (Ok(_), true) => Some("it runs, and should fail".into()),
        (Err(error), false) => Some(format!("it fails: {error}")),
        (Ok(lines), false) => {
            let expected =
                Vec::from_iter(case.get("expect").into_iter().flat_map(|own| own.lines()));
            let index = (0..lines.len().max(expected.len())).find(|&index| {
                lines.get(index).map(|own| with_sorted_maps(own))
                    != expected.get(index).map(|own| with_sorted_maps(own))
            })?;
            Some(format!(
                "event {} differs\n    expected {}\n    got      {}",
                index + 1,
                expected.get(index).unwrap_or(&"none"),
                lines.get(index).map_or("none", String::as_str)
            ))
        }
    }
}

fn main() -> Result<ExitCode> {
    let folder = env::args().nth(1).context("usage: flink-specs DIR")?;
    let mut paths = fs::read_dir(&folder)
        .with_context(|| format!("cannot read {folder}"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|own| own == "yaml"));
    paths.sort();
    let (mut total, mut passed, mut lossy) = (0, 0, 0);
    for path in paths {
        let file = path.file_name().unwrap_or_default().display();
        for case in read(&path)
            .with_context(|| format!("cannot read {file}"))?
            .iter()
            .filter(|case| !case.contains_key("ignore"))
        {
            let name = case.get("do").map_or("", String::as_str);
            total += 1;
            match (fault(case, false), fault(case, true)) {
                (None, _) => passed += 1,
                (Some(reason), None) => {
                    println!(
                        "ok with `transform.lossy-results: allow` {file}: {name}; by default {}",
                        reason.lines().next().unwrap_or_default()
                    );
                    (passed, lossy) = (passed + 1, lossy + 1);
                }
                (_, Some(reason)) => println!("FAILED {file}: {name}: {reason}"),
            }
        }
    }
    ensure!(total > 0, "{folder} holds no case");
    println!(
        "Upstream runs {total} cases. {lossy} of those that pass need `transform.lossy-results: allow`.\npassed: {passed}"
    );
    Ok(if passed * 100 >= total * 95 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A map has no order: upstream prints `{key -> value, ...}` in that of its hash table.
fn with_sorted_maps(event: &str) -> String {
    // For each open bracket, its entries so far.
    let mut open = vec![vec![String::new()]];
    for c in event.chars() {
        let closed = if "}]".contains(c) && open.len() > 1 { open.pop() } else { None };
        let Some(entries) = open.last_mut() else { break };
        if c == ',' {
            entries.push(String::new());
            continue;
        }
        let Some(entry) = entries.last_mut() else { break };
        if let Some(mut inner) = closed {
            // A row's fields are `name: TYPE -> value`, and keep their order.
            if c == '}'
                && inner
                    .iter()
                    .all(|own| own.split_once(" -> ").is_some_and(|(key, _)| !key.contains(": ")))
            {
                inner.iter_mut().for_each(|own| *own = own.trim_start().into());
                inner.sort();
            }
            *entry += &inner.join(",");
        }
        entry.push(c);
        if "{[".contains(c) {
            open.push(vec![String::new()]);
        }
    }
    open.concat().join(",")
}
