//! Sources as hosting providers run them: no right to lock, and often no GTIDs.

use std::process::Child;

use crate::harness::*;

/// What Flink CDC's manual asks for.
const RIGHTS: &str = "SELECT, SHOW DATABASES, REPLICATION SLAVE, REPLICATION CLIENT ON *.*";

/// Has nothing set but its mode.
fn job_of(source: Server, user: &str, tables: &str) -> Job {
    source.user(user, &[RIGHTS]);
    let job = Job::following(&source.keys_for(user), tables, &TARGET.keys(), "");
    job.edit("scan.snapshot.lock-timeout: 2min, ", "");
    job
}

fn follows_every_case(source: Server, stem: &str) {
    let has_default = |case: &Case| case.header("rights").or(case.header("behaviour")).is_some();
    let cases = Case::all().chain(Case::all_in("tests/field").filter(has_default));
    let cases = Vec::from_iter(cases.map(|case| (format!("{stem}_{}", case.name), case)));
    for (database, case) in &cases {
        case.create(source, database);
        TARGET.drop(database);
    }
    let job = job_of(source, stem, &format!(r"{stem}_\.*.\.*"));
    job.run().refuses(&[
        "every_type.labels",
        "may stand for an emoji",
        "GRANT CREATE TEMPORARY TABLES",
    ]);
    source.sql(&format!("GRANT CREATE TEMPORARY TABLES ON {stem}_20_every_type.* TO {stem}"));
    job.run().succeeds();
    cases.iter().for_each(|(database, _)| TARGET.assert_equals(source, database));
    cases.iter().for_each(|(database, case)| case.change(source, database));
    job.run().succeeds();
    cases.iter().for_each(|(database, _)| TARGET.assert_equals(source, database));
}

#[test]
fn every_case_with_gtids() {
    follows_every_case(SOURCE, "hosted");
}

#[test]
fn every_case_without_gtids() {
    let _turn = Server::reserve();
    follows_every_case(NO_GTIDS, "anonymous");
}

/// While it lives, each transaction is in the binlog for this long before any query sees it.
struct CommitDelay(Server);

impl CommitDelay {
    fn new(server: Server, milliseconds: u32) -> Self {
        server.sql(&format!("SET GLOBAL binlog_group_commit_sync_delay = {milliseconds}000"));
        CommitDelay(server)
    }
}

impl Drop for CommitDelay {
    fn drop(&mut self) {
        self.0.sql("SET GLOBAL binlog_group_commit_sync_delay = 0");
    }
}

#[test]
fn a_copy_has_the_transaction_that_is_logged_and_not_yet_visible() {
    let _turn = Server::reserve();
    for source in [NO_GTIDS, RESTORED] {
        source
            .create("committing", "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE bag (v INT)");
        TARGET.drop("committing");
        let job = job_of(source, "committing", r"committing.\.*");
        let (_delay, before) = (CommitDelay::new(source, 1000), source.log_end());
        let mut writer = source.session(
            "USE committing; BEGIN; INSERT INTO t VALUES (1); INSERT INTO bag VALUES (1); COMMIT;",
        );
        wait_until("it is logged", || source.log_end() != before);
        job.run().succeeds();
        assert!(writer.wait().unwrap().success());
        job.run().succeeds();
        TARGET.assert_equals(source, "committing");
    }
}

/// Sessions that each insert into `busy.bag` without a pause, until this is dropped.
struct Writers(Vec<Child>);

impl Writers {
    fn start(count: usize) -> Self {
        NO_GTIDS.sql("INSERT INTO busy.go VALUES (1)");
        let before = NO_GTIDS.log_end();
        let sessions = (0..count).map(|_| NO_GTIDS.session("CALL busy.fill();")).collect();
        wait_until("they write", || NO_GTIDS.log_end() != before);
        Writers(sessions)
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        NO_GTIDS.sql("DELETE FROM busy.go");
        for session in &mut self.0 {
            assert!(session.wait().unwrap().success());
        }
    }
}

#[test]
fn a_table_without_a_key_that_is_never_quiet_is_locked_alone_or_refused() {
    let _turn = Server::reserve();
    NO_GTIDS.create(
        "busy",
        "CREATE TABLE bag (v INT); CREATE TABLE go (id INT PRIMARY KEY);\n\
         DELIMITER //\nCREATE PROCEDURE fill() WHILE EXISTS (TABLE go) DO INSERT INTO bag VALUES (1); END WHILE //",
    );
    TARGET.drop("busy");
    let job = job_of(NO_GTIDS, "busy", r"busy.\.*");
    let delay = CommitDelay::new(NO_GTIDS, 100);
    let writers = Writers::start(3);
    job.run().fails(&[
        "busy.bag has no key",
        "the user may not lock it",
        "GRANT LOCK TABLES ON `busy`.*",
    ]);

    // Writers go ahead of a waiting lock. A transaction that stays open is sure to keep it waiting.
    NO_GTIDS.sql("GRANT LOCK TABLES ON busy.* TO busy");
    let mut open = NO_GTIDS.session(
        "BEGIN; INSERT INTO busy.bag VALUES (2); DO GET_LOCK('busy', 0); DO SLEEP(600); ROLLBACK;",
    );
    let holder = || NO_GTIDS.sql("SELECT IFNULL(IS_USED_LOCK('busy'), '')").trim().to_owned();
    wait_until("it is open", || !holder().is_empty());
    let refusal = job.run();
    NO_GTIDS.sql(&format!("KILL {}", holder()));
    open.wait().unwrap();
    refusal.fails(&["its lock was not free within 5 s", "help: pause its writers"]);
    drop(writers);

    // The writes of one session do not overlap, so the lock is free after each of them.
    let writer = Writers::start(1);
    job.run().succeeds();
    drop((delay, writer));
    job.run().succeeds();
    TARGET.assert_equals(NO_GTIDS, "busy");
}

#[test]
fn a_job_may_start_on_a_database_without_tables() {
    SOURCE.create("unborn", "");
    TARGET.drop("unborn");
    let job = job_of(SOURCE, "unborn", r"unborn.\.*");
    job.run().ends_with(0, &["no table"]);
    SOURCE.sql("CREATE TABLE unborn.t (id INT PRIMARY KEY); INSERT INTO unborn.t VALUES (1)");
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "unborn");
    job_of(SOURCE, "unborn", r"unbron.\.*").run().refuses(&["unbron"]);
}

/// The table is the one in which RDS keeps its own settings.
#[test]
fn on_rds_the_advice_is_its_own() {
    let _turn = Server::reserve();
    NO_GTIDS.create("rds", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = job_of(NO_GTIDS, "rds", "rds.t");
    NO_GTIDS.sql(
        "CREATE TABLE mysql.rds_configuration (name VARCHAR(100), value VARCHAR(100)); \
         INSERT INTO mysql.rds_configuration VALUES ('binlog retention hours', NULL)",
    );
    let unset = job.plan();
    NO_GTIDS.sql("UPDATE mysql.rds_configuration SET value = 168");
    let set = job.plan();
    NO_GTIDS.sql("SET GLOBAL binlog_format = MIXED");
    let mixed = job.plan();
    NO_GTIDS.sql("SET GLOBAL binlog_format = ROW; DROP TABLE mysql.rds_configuration");
    unset.ends_with(0, &["rds_set_configuration('binlog retention hours', 168)"]);
    assert!(!set.succeeds().stderr.contains("retention"));
    mixed.refuses(&["`binlog_format` to `ROW` in the instance's DB parameter group"]);
}
