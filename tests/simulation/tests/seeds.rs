//! `./dev simulate 17..18` runs one seed again; `./dev soak` runs many more.

use std::num::NonZero;
use std::{env, thread};

use millrace_simulation::simulate;

/// Each of these seeds has once found a fault, and stops meaning that when the scenarios' random choices change.
#[test]
fn a_key_that_one_table_learns_too_early_has_its_parent_backfilled() {
    simulate(5645).unwrap();
}

#[test]
fn a_child_that_gets_changes_before_its_first_copy_loses_deleted_rows_after_a_crash() {
    [21554, 17111].into_iter().try_for_each(simulate).unwrap();
}

#[test]
fn a_new_worker_keeps_the_versions_of_one_second_in_order() {
    simulate(2667).unwrap();
}

#[test]
fn a_target_that_a_killed_run_has_tightened_is_loosened_for_a_backfill() {
    simulate(24590).unwrap();
}

#[test]
fn versions_do_not_overlap_after_a_crash_before_a_delete_and_a_new_filter() {
    simulate(40187).unwrap();
}

#[test]
fn a_target_that_a_killed_run_has_renamed_does_not_outlast_a_resnapshot() {
    simulate(44534).unwrap();
}

#[test]
fn every_target_ends_equal_to_the_model() {
    let seeds = env::var("SIMULATION_SEEDS").unwrap_or("0..1500".into());
    let (first, end) = seeds.split_once("..").expect("a range such as 0..100");
    let (first, end) = (first.parse::<u64>().unwrap(), end.parse::<u64>().unwrap());
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let failures = thread::scope(|scope| {
        let run = |offset| {
            let seeds = (first + offset as u64..end).step_by(threads);
            scope.spawn(|| Vec::from_iter(seeds.filter_map(|seed| simulate(seed).err())))
        };
        let running = Vec::from_iter((0..threads).map(run));
        Vec::from_iter(running.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    failures.iter().take(25).for_each(|failure| eprintln!("{failure:#}\n"));
    assert!(failures.is_empty(), "{} of the seeds {seeds} fail", failures.len());
}
