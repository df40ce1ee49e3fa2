//! Where runs start and end, and what they refuse.

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";
const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, v INT);";

fn ids(job: &Job, database: &str) -> String {
    job.sqlite(&format!("SELECT id FROM {database}_t ORDER BY id")).replace('\n', " ")
}

/// The present, as an offset, a GTID set and a time in another zone.
fn now(server: Server) -> [String; 3] {
    let status = server.sql("SHOW BINARY LOG STATUS").replace("\\n", "");
    let status: Vec<_> = status.split('\t').collect();
    let time =
        server.sql("SELECT DATE_FORMAT(NOW(6) + INTERVAL 90 MINUTE, '%Y-%m-%dT%H:%i:%s.%f+01:30')");
    [format!("{}:{}", status[0], status[1]), status[4].into(), time]
}

#[test]
fn consecutive_ranges_neither_overlap_nor_leave_a_gap() {
    SOURCE.create("ranges", "CREATE TABLE t (id INT); INSERT INTO t VALUES (0)");
    let marks: Vec<_> = (1..=4)
        .map(|id| {
            let mark = now(SOURCE);
            let tag =
                if id == 2 { "SET gtid_next = 'AUTOMATIC:tagged';" } else { "FLUSH BINARY LOGS;" };
            SOURCE.sql(&format!("{tag} INSERT INTO ranges.t VALUES ({id})"));
            mark
        })
        .collect();
    for form in [0, 1, 2] {
        let job = Job::following(&SOURCE.keys(), "ranges.t", SQLITE, "");
        let range = |from: usize, to: usize, more: &[&str]| {
            job.run_with(
                &[&["--from", &marks[from][form], "--to", &marks[to][form]], more].concat(),
            )
        };
        range(0, 1, &[]).succeeds();
        assert_eq!(ids(&job, "ranges"), "1");
        range(2, 3, &[]).refuses(&["the target has changes only up to", "--force"]);
        range(1, 2, &[]).succeeds();
        range(0, 1, &[]).refuses(&["cannot go back in time"]);
        range(0, 2, &[]).succeeds();
        assert_eq!(ids(&job, "ranges"), "1 2");
        job.run_with(&["--from", &marks[3][form], "--force"]).succeeds();
        assert_eq!(ids(&job, "ranges"), "1 2 4");
    }
    let job = Job::following(&SOURCE.keys(), "ranges.t", SQLITE, "");
    job.run_with(&["--to", &marks[1][0]]).refuses(&["cannot end at `--to`"]);
    job.run_with(&["--from", "2999-01-01T00:00:00Z"]).refuses(&["still to come"]);
    job.run_with(&["--from", "yesterday"]).refuses(&["a position is"]);
    let (file, offset) = marks[2][0].split_once(':').unwrap();
    job.run_with(&["--from", &format!("{file}:{}", offset.parse::<u64>().unwrap() - 5)])
        .refuses(&["inside a transaction"]);
}

#[test]
fn each_startup_mode_begins_where_it_says() {
    SOURCE.create("modes", &format!("{TABLE} INSERT INTO t VALUES (1, 0); DO SLEEP(0.01)"));
    let (millis, [offset, gtids, _]) =
        (SOURCE.sql("SELECT FLOOR(UNIX_TIMESTAMP(NOW(3)) * 1000)"), now(SOURCE));
    let (file, offset) = offset.split_once(':').unwrap();
    SOURCE.sql("INSERT INTO modes.t VALUES (2, 0)");
    let jobs = [
        ("latest-offset".into(), "3"),
        (
            format!(
                "specific-offset, scan.startup.specific-offset.file: {file}, scan.startup.specific-offset.pos: {offset}"
            ),
            "2 3",
        ),
        (format!("specific-offset, scan.startup.specific-offset.gtid-set: '{gtids}'"), "2 3"),
        (format!("timestamp, scan.startup.timestamp-millis: {millis}"), "2 3"),
    ];
    let jobs = jobs.map(|(mode, expected): (String, _)| {
        let job = Job::following(&SOURCE.keys(), "modes.t", SQLITE, "");
        job.edit("mode: initial", &format!("mode: {mode}"));
        job.run().succeeds();
        (job, expected)
    });
    SOURCE.sql("INSERT INTO modes.t VALUES (3, 0)");
    for (job, expected) in jobs {
        assert_eq!(job.run().succeeds().json()["rows_read"], 1);
        assert_eq!(ids(&job, "modes"), expected);
    }

    let database = format!("earliest{}", std::process::id());
    MYSQL9.sql(&format!(
        "CREATE DATABASE {database}; USE {database}; {TABLE} INSERT INTO t VALUES (1, 0)"
    ));
    let job = Job::following(&MYSQL9.keys(), &format!("{database}.t"), SQLITE, "");
    job.edit("mode: initial", "mode: earliest-offset");
    job.run().succeeds();
    assert_eq!(ids(&job, &database), "1");
}

#[test]
fn a_new_table_is_copied_while_the_others_go_on() {
    SOURCE.create("grows", "CREATE TABLE t (id INT); INSERT INTO t VALUES (1)");
    let job = Job::following(&SOURCE.keys(), r"grows.\.*", SQLITE, "");
    assert_eq!(job.command(&["status", "--json"]).succeeds().json()["tables"][0]["phase"], "new");
    let end = job.run().end();
    SOURCE.sql("USE grows; INSERT INTO t VALUES (2); CREATE TABLE u (id INT); INSERT INTO u VALUES (7); ALTER TABLE u ADD v INT");
    let status = job.command(&["status", "--json"]).succeeds().json();
    assert!(
        status["tables"][0]["position"] == *end
            && status["tables"][0]["lag_bytes"].as_u64() > Some(0),
        "{status}"
    );
    assert_eq!(job.run().succeeds().json()["rows_read"], 2);

    // A table that leaves the file for a while misses nothing.
    job.edit(r"grows.\.*", "grows.u");
    SOURCE.sql("INSERT INTO grows.t VALUES (3); INSERT INTO grows.u VALUES (8, 8)");
    job.run().succeeds();
    job.edit("grows.u", r"grows.\.*");
    job.run().succeeds();
    job.assert_output_equals("sqlite", SOURCE, "grows");

    SOURCE.sql("ALTER TABLE grows.u ADD PRIMARY KEY (id); DELETE FROM grows.u WHERE id = 7");
    job.run().succeeds();
    job.assert_output_equals("sqlite", SOURCE, "grows");
}

#[test]
fn a_write_that_the_log_does_not_hold_in_full_is_read_from_the_source() {
    for (statements, words) in [
        ("SET binlog_format = STATEMENT; UPDATE other, t SET t.v = 1", "logged as a statement"),
        ("SET binlog_format = STATEMENT; UPDATE w SET v = 1", "through the view unlogged.w"),
        (
            "CREATE TRIGGER counts AFTER UPDATE ON other FOR EACH ROW UPDATE t SET v = v + 1;
             SET binlog_format = STATEMENT; UPDATE other SET v = 6",
            "through a trigger of unlogged.other",
        ),
        (
            "\nDELIMITER //\nCREATE FUNCTION bump() RETURNS INT DETERMINISTIC BEGIN UPDATE t SET v = v + 1; RETURN 1; END//
             SET binlog_format = STATEMENT; DO bump()",
            "through the routine unlogged.bump",
        ),
        ("SET binlog_row_image = MINIMAL; UPDATE t SET v = 2", ""),
        (
            "SET sql_log_bin = 0; ALTER TABLE t MODIFY v INT UNSIGNED; SET sql_log_bin = 1; UPDATE t SET v = 4e9",
            "described again",
        ),
        ("ALTER TABLE t ADD e ENUM(x'61')", "cannot read the statement"),
    ] {
        SOURCE.create("unlogged", &format!("{TABLE} INSERT INTO t VALUES (1, 0); CREATE TABLE other LIKE t; INSERT INTO other VALUES (5, 5)"));
        let job = Job::following(&SOURCE.keys(), "unlogged.t", SQLITE, "");
        job.run().succeeds();
        SOURCE.sql("USE unlogged; SET binlog_format = STATEMENT; UPDATE other SET v = LENGTH('t'); ALTER TABLE other COMMENT 't'; CREATE VIEW w AS SELECT * FROM t");
        job.run().succeeds();
        SOURCE.sql(&format!("USE unlogged; {statements}"));
        job.run_with(&["--resnapshot", "unloged.t"])
            .refuses(&["the nearest tables are unlogged.t"]);
        job.run().ends_with(0, &[words]);
        assert_eq!(job.sqlite("SELECT * FROM unlogged_t"), SOURCE.sql("TABLE unlogged.t"));
    }
}

#[test]
fn without_the_right_to_see_triggers_a_statement_reaches_the_databases_that_it_opens() {
    SOURCE.create("reached", TABLE);
    SOURCE.create("reaching", "CREATE TABLE beat (id INT PRIMARY KEY)");
    SOURCE.user("reacher", &["SELECT, RELOAD, REPLICATION SLAVE, REPLICATION CLIENT ON *.*"]);
    let job = Job::following(&SOURCE.keys_for("reacher"), "reached.t", SQLITE, "");
    job.run().succeeds();
    SOURCE.sql("SET binlog_format = STATEMENT; INSERT INTO reaching.beat VALUES (1)");
    assert!(!job.run().succeeds().stderr.contains("backfilled"));
    SOURCE.sql(
        "CREATE TRIGGER reaching.copies AFTER INSERT ON reaching.beat FOR EACH ROW INSERT INTO reached.t VALUES (NEW.id, 0);
         SET binlog_format = STATEMENT; INSERT INTO reaching.beat VALUES (2)",
    );
    job.run().ends_with(0, &["a trigger of reaching.beat"]);
    assert_eq!(ids(&job, "reached"), "2");
}

#[test]
fn the_plan_checks_rights_and_the_server() {
    let tables = "CREATE TABLE child (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE)";
    SOURCE.create("checked", &format!("{TABLE} {tables}"));
    for grant in ["REPLICATION CLIENT", "REPLICATION SLAVE"] {
        SOURCE.user("halfway", &["SELECT ON checked.*", &format!("{grant} ON *.*")]);
        Job::following(&SOURCE.keys_for("halfway"), "checked.t", SQLITE, "")
            .plan()
            .refuses(&["GRANT REPLICATION SLAVE, REPLICATION CLIENT"]);
    }
    let job = Job::following(&SOURCE.keys(), r"checked.\.*", SQLITE, "");
    job.run().succeeds();

    MYSQL9.create(
        "checked",
        &format!("{TABLE} {tables}; INSERT INTO t VALUES (1, 1); INSERT INTO child VALUES (1, 1)"),
    );
    job.edit(&SOURCE.port(), &MYSQL9.port());
    job.run().refuses(&["another source server", "--resnapshot all"]);
    job.run_with(&["--resnapshot", "all"]).succeeds();
    MYSQL9.sql("DELETE FROM checked.t");
    job.run().succeeds();
    job.assert_output_equals("sqlite", MYSQL9, "checked");
}

#[test]
fn a_job_fails_over_to_a_replica_and_stops_at_a_purged_or_damaged_log() {
    PRIMARY.create("failover", &format!("{TABLE} INSERT INTO t VALUES (1, 0)"));
    let job = Job::following(&PRIMARY.keys(), "failover.t", SQLITE, "");
    job.run().succeeds();
    PRIMARY.sql("INSERT INTO failover.t VALUES (2, 0)");
    REPLICA.sql(&format!(
        "FLUSH BINARY LOGS; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, SOURCE_USER = 'root', \
         SOURCE_AUTO_POSITION = 1, SOURCE_SSL = 1; START REPLICA; DO WAIT_FOR_EXECUTED_GTID_SET('{}', 60); STOP REPLICA; \
         INSERT INTO failover.t VALUES (3, 0)",
        PRIMARY.port(),
        now(PRIMARY)[1]
    ));
    job.edit(&PRIMARY.port(), &REPLICA.port());
    assert_eq!(job.run().succeeds().json()["rows_read"], 2);

    let purge = "FLUSH BINARY LOGS; DO SLEEP(2.5); PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY";
    REPLICA.sql(&format!("{purge}; INSERT INTO failover.t VALUES (4, 0)"));
    job.run().succeeds();
    assert_eq!(ids(&job, "failover"), "1 2 3 4");
    REPLICA.sql(&format!("INSERT INTO failover.t VALUES (5, 0); {purge}"));
    job.run().refuses(&["has been purged", "--resnapshot all"]);

    let job = Job::following(&PRIMARY.keys(), "failover.t", SQLITE, "");
    job.edit("BATCH", "BATCH, restart-attempts: 0");
    job.run().succeeds();
    PRIMARY.sql("INSERT INTO failover.t VALUES (6, 0x41424344); FLUSH BINARY LOGS");
    let file = PRIMARY.variable("DATA") + "/binlog.000001";
    let mut log = std::fs::read(&file).unwrap();
    let value = log.windows(4).rposition(|bytes| bytes == b"DCBA").unwrap();
    log[value] ^= 1;
    std::fs::write(file, log).unwrap();
    job.run().fails(&["checksum is wrong"]);
    assert_eq!(ids(&job, "failover"), "1 2");

    PRIMARY.sql("SET GLOBAL binlog_format = MIXED");
    Job::following(&PRIMARY.keys(), "failover.t", SQLITE, "")
        .plan()
        .refuses(&["binlog_format = 'ROW'"]);
}
