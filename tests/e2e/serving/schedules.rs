//! Runs that start by themselves.

use super::*;

/// Seconds since the start of the month.
fn seconds(time: &Value) -> f64 {
    let parts = text(time)[8..]
        .trim_end_matches('Z')
        .split(['T', ':'])
        .map(|part| part.parse::<f64>().unwrap());
    parts.zip([86400.0, 3600.0, 60.0, 1.0]).map(|(count, unit)| count * unit).sum()
}

#[test]
fn runs_never_overlap_and_missed_ones_become_one() {
    numbers("scheduled", 300);
    let mut hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.save("p", "BATCH", "scheduled.t, scan.rate-limit: 100", SQLITE, "");
    acme.cli("schedule set p --cron 61~*~*~*~*").refuses(&["`cron` is not valid"]);
    acme.cli("schedule set p --cron 0~0~*~*~* --time-zone Mars/Base").refuses(&["no time zone"]);
    let next =
        acme.cli("schedule set p --cron 0~12~29~2~* --time-zone Asia/Kolkata").succeeds().json();
    assert!(text(&next["next_at"]).ends_with("-02-29T06:30:00Z"), "{next}");

    acme.cli("schedule set p --cron *~*~*~*~*~*").succeeds();
    wait_until("three have been started", || acme.runs().len() >= 3);
    hub.restart("-KILL", || drop(SOURCE.sql("DELETE FROM scheduled.t WHERE id < 5; DO SLEEP(4)")));
    wait_until("the deletes have come", || {
        acme.runs().iter().any(|run| run["rows_read"] == 4 && run["state"] == "finished")
    });
    acme.cli("schedule delete p").succeeds();
    let runs = acme.runs();
    for pair in runs.windows(2) {
        assert!(seconds(&pair[0]["ended_at"]) <= seconds(&pair[1]["created_at"]), "{pair:?}");
        // No two are for the same second, as runs that made up for missed ones would be.
        assert_ne!(
            seconds(&pair[0]["created_at"]).floor(),
            seconds(&pair[1]["created_at"]).floor()
        );
    }
    acme.wait(text(&runs.last().unwrap()["id"]), is("finished"));
    hub.reader(&acme).assert_output_equals("sqlite", SOURCE, "scheduled");
}

#[test]
fn a_failure_is_retried_with_growing_pauses_until_it_passes() {
    SOURCE.drop("belated");
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    acme.save("p", "STREAMING", "belated.t", SQLITE, "");
    acme.cli("schedule set p --freshness 1h").refuses(&["streams"]);
    acme.save("p", "BATCH", "belated.t", SQLITE, "");
    acme.cli("schedule set p --freshness 1h").succeeds();
    wait_until("it has failed twice", || acme.get("schedules")[0]["failures"] == 2);
    numbers("belated", 1);
    wait_until("it has passed", || acme.get("schedules")[0]["failures"] == 0);
    let runs = acme.runs();
    for (pair, pause) in runs.windows(2).zip([2.0, 4.0]) {
        assert!(
            seconds(&pair[1]["created_at"]) - seconds(&pair[0]["ended_at"]) >= pause,
            "{pair:?}"
        );
    }
    let wait = seconds(&acme.get("schedules")[0]["next_at"])
        - seconds(&runs.last().unwrap()["created_at"]);
    assert_eq!(wait.rem_euclid(86400.0).round(), 3600.0);
}
