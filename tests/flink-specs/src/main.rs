//! Runs every file of Flink CDC's expression cases in a folder. Fails unless all pass.

mod case;
mod table;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use millrace_expr::TextOperators::{FlinkCdc, Sql};
use saphyr_parser::{Event, Parser};

use crate::case::{Case, Keys};

/// The defaults, and then the lines that the migration page offers.
const ATTEMPTS: [(&str, Keys); 4] = [
    ("the defaults", Keys { is_lossy: false, text_operators: Sql }),
    ("`transform.text-operators: flink-cdc`", Keys { is_lossy: false, text_operators: FlinkCdc }),
    ("`transform.lossy-results: allow`", Keys { is_lossy: true, text_operators: Sql }),
    ("both keys", Keys { is_lossy: true, text_operators: FlinkCdc }),
];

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
fn fault(case: &Case, keys: Keys) -> Option<String> {
    match (case::run(case, keys), case.contains_key("expect-error")) {
        (Err(_), true) => None,
        (Ok(_), true) => Some("it runs, and should fail".into()),
        (Err(error), false) => Some(format!("it fails: {error}")),
        (Ok(lines), false) => {
            let expected =
                Vec::from_iter(case.get("expect").into_iter().flat_map(|text| text.lines()));
            let index = (0..lines.len().max(expected.len())).find(|&index| {
                lines.get(index).map(|line| with_sorted_maps(line))
                    != expected.get(index).map(|line| with_sorted_maps(line))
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
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "yaml"));
    paths.sort();
    let (mut total, mut passed) = (0, [0; ATTEMPTS.len()]);
    for path in paths {
        let file = path.file_name().unwrap_or_default().display();
        for case in read(&path)
            .with_context(|| format!("cannot read {file}"))?
            .iter()
            .filter(|case| !case.contains_key("ignore"))
        {
            let name = case.get("do").map_or("", String::as_str);
            total += 1;
            let Some(attempt) = ATTEMPTS.iter().position(|(_, keys)| fault(case, *keys).is_none())
            else {
                let reason = fault(case, ATTEMPTS[ATTEMPTS.len() - 1].1).unwrap_or_default();
                println!("FAILED {file}: {name}: {reason}");
                continue;
            };
            passed[attempt] += 1;
            if attempt > 0 {
                println!("ok with {} {file}: {name}", ATTEMPTS[attempt].0);
            }
        }
    }
    ensure!(total > 0, "{folder} holds no case");
    println!("Upstream runs {total} cases.");
    for ((keys, _), count) in ATTEMPTS.iter().zip(passed) {
        println!("{count} pass with {keys}.");
    }
    let passed: usize = passed.iter().sum();
    println!("passed: {passed}");
    Ok(if passed == total { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
                && inner.iter().all(|entry| {
                    entry.split_once(" -> ").is_some_and(|(key, _)| !key.contains(": "))
                })
            {
                inner.iter_mut().for_each(|entry| *entry = entry.trim_start().into());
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
