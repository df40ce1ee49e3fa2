//! A binlog that has been reset or restored is not taken for the one that the job has read.

use crate::harness::*;

fn job_on(server: Server, database: &str) -> Job {
    server.create(database, "CREATE TABLE t (id INT PRIMARY KEY)");
    Job::following(&server.keys(), &format!("{database}.t"), &Sink::Sqlite.keys(), "")
}

/// After `reset`, the same statements end at the same offsets as before.
fn refuses_a_log_with_the_same_boundaries(server: Server, database: &str, reset: &str) {
    let insert = |id| format!("INSERT INTO {database}.t VALUES ({id});");
    // The job stands after its copy, after a change, and at the start of a file.
    for (before, after) in [(2, 0), (1, 1), (0, 0)] {
        let job = job_on(server, database);
        server.sql(&format!("{reset}; {}", String::from_iter((0..before).map(insert))));
        job.run().succeeds();
        server.sql(&String::from_iter((10..10 + after).map(insert)));
        job.run().succeeds();
        server.sql(&format!("{reset}; {}", String::from_iter((20..23).map(insert))));
        job.run().refuses(&["has been reset or restored", "--resnapshot all"]);
        job.verify(&[]).refuses(&["has been reset or restored"]);
        job.run_with(&["--resnapshot", "all"]).succeeds();
        job.assert_output_equals("sqlite", server, database);
    }
}

fn set_gtid_mode(steps: [&str; 3]) {
    RESTORED.sql(&steps.map(|mode| format!("SET GLOBAL gtid_mode = {mode};")).concat());
}

#[test]
fn a_reset_is_noticed_with_and_without_gtids() {
    const RESET: &str = "RESET BINARY LOGS AND GTIDS";
    let _turn = Server::reserve();
    refuses_a_log_with_the_same_boundaries(RESTORED, "reset", RESET);

    // The job's file is gone, and the new log has given the job's GTIDs to other transactions.
    let job = job_on(RESTORED, "reset");
    RESTORED.sql(&format!("{RESET}; INSERT INTO reset.t VALUES (1)"));
    job.run().succeeds();
    RESTORED.sql(&format!(
        "{RESET} TO 5; INSERT INTO reset.t VALUES (2); INSERT INTO reset.t VALUES (3)"
    ));
    job.run().refuses(&["the same GTIDs", "has been reset or restored"]);

    set_gtid_mode(["ON_PERMISSIVE", "OFF_PERMISSIVE", "OFF"]);
    refuses_a_log_with_the_same_boundaries(RESTORED, "reset", RESET);
    set_gtid_mode(["OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"]);
}

/// A restored server closes the file as the backup has it, and begins the next.
#[test]
fn a_restore_from_before_the_jobs_position_is_noticed() {
    let _turn = Server::reserve();
    let job = job_on(RESTORED, "restored");
    job.run().succeeds();
    let end = RESTORED.log_end();
    let (file, size) = end.split_once(':').unwrap();
    RESTORED.sql("INSERT INTO restored.t VALUES (1)");
    job.run().succeeds();
    RESTORED.sql("FLUSH BINARY LOGS");
    RESTORED.crash_and(|data| {
        let log = std::fs::File::options().write(true).open(data.join(file)).unwrap();
        log.set_len(size.parse().unwrap()).unwrap();
    });
    job.run().refuses(&[&format!("has only {size} bytes"), "has been reset or restored"]);
}

#[test]
#[ignore = "needs MariaDB"]
fn mariadb_is_not_taken_for_what_it_was() {
    let _turn = Server::reserve();
    refuses_a_log_with_the_same_boundaries(MARIADB, "reset", "RESET MASTER");
}
