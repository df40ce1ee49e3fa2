//! Runs that meet a table which something else changes, at the worst moment.

use crate::harness::*;

struct Scene {
    job: Job,
    database: &'static str,
    source: Proxy,
    sink: Proxy,
}

impl Scene {
    /// A job that has copied a table with a column `b`.
    fn new(database: &'static str) -> Self {
        SOURCE.create(
            database,
            "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT); INSERT INTO t VALUES (1, 2, 3)",
        );
        TARGET.drop(database);
        let [source, sink] = [SOURCE, TARGET].map(|server| Proxy::to(&server.port()));
        let settings = "pipeline: { execution.runtime-mode: BATCH, restart-attempts: 0, schema.change.behavior: evolve }";
        let job = Job::following(&source.keys(), &format!("{database}.t"), &sink.keys(), settings)
            .with_one_commit();
        job.run().succeeds();
        Scene { job, database, source, sink }
    }

    fn rename_column(&self) {
        SOURCE.sql(&format!(
            "USE {}; ALTER TABLE t RENAME COLUMN b TO d; INSERT INTO t (id, a) VALUES (4, 5)",
            self.database
        ));
    }

    /// Kills a run whose statement is on its way to the target.
    fn kill_while_it_renames_the_column(&self) -> Delay {
        self.rename_column();
        let (mut statement, run) = (self.sink.delay("RENAME COLUMN"), self.job.stream());
        statement.await_request();
        run.kill();
        statement
    }

    /// The connection that sends it holds the job's lock until it is done.
    fn let_arrive(&self, statement: Delay) {
        drop(statement);
        wait_until("the statement is done", || TARGET.lock_holder(&self.job.name()) == "NULL");
    }

    /// Gives the job more tables and two workers: the one that has `t`, and the other.
    fn divide(&self) -> [&'static str; 2] {
        let database = self.database;
        for index in 0..4 {
            SOURCE.sql(&format!("CREATE TABLE {database}.t{index} (id INT PRIMARY KEY)"));
        }
        self.job.edit(&format!("{database}.t"), &format!("{database}.t[0-9]?"));
        let mut workers = ["0/2", "1/2"];
        let shares = workers.map(|worker| self.job.share(worker));
        assert!(shares.iter().all(|share| !share.is_empty()), "{shares:?}");
        workers.rotate_left(usize::from(shares[1].contains(&format!("{database}.t"))));
        workers
    }

    fn kill_once_it_has_changed_a_column(&self, worker: &str) {
        let mut statement = self.sink.delay("CHANGE COLUMN");
        let run = self.job.stream_with(&["run", "--worker", worker, "job.yaml"]);
        statement.await_request();
        run.kill();
        drop(statement);
        let name = format!("{}@{}", self.job.name(), worker.replace('/', "-of-"));
        wait_until("the statement is done", || TARGET.lock_holder(&name) == "NULL");
    }

    /// `--resnapshot` empties a target only where its old rows cannot be found by the new key.
    fn change_the_key_behind_the_log(&self) {
        let change = "DROP PRIMARY KEY, ADD PRIMARY KEY (a)";
        SOURCE.sql(&format!("SET sql_log_bin = 0; ALTER TABLE {}.t {change}", self.database));
    }

    /// Has a run fail just after `statement`, which leaves the target without rows.
    #[track_caller]
    fn fail_once_it_has_emptied_the_target(&self, statement: &'static str, arguments: &[&str]) {
        self.sink.arm(Harm::LoseReply(statement));
        self.job.run_with(arguments).fails(&[]);
        assert_eq!(self.rows(), "");
    }

    fn rows(&self) -> String {
        TARGET.sql(&format!("TABLE {}.t", self.database)).replace('\t', " ")
    }
}

#[test]
fn a_killed_runs_statement_arrives_after_the_next_run_has_planned() {
    let scene = Scene::new("late_alter");
    let statement = scene.kill_while_it_renames_the_column();
    let (mut claim, second) = (scene.sink.delay("SELECT GET_LOCK"), scene.job.stream());
    claim.await_request();
    scene.let_arrive(statement);
    let mut log = scene.source.delay("@master_heartbeat_period");
    drop(claim);
    log.await_request();
    second.kill();

    scene.job.run().succeeds();
    assert_eq!(scene.rows(), "1 2 3\n4 5 NULL");
}

#[test]
fn a_run_alters_a_target_while_another_command_is_being_planned() {
    let scene = Scene::new("beside_ddl");
    for (command, from, to) in [("verify", "b", "d"), ("plan", "d", "e")] {
        // Tables are listed after the checkpoint has been read, and before the targets are.
        let mut listing = scene.source.delay("TABLE_TYPE NOT IN");
        let planning = scene.job.start(&[command]);
        listing.await_request();
        SOURCE.sql(&format!("ALTER TABLE beside_ddl.t RENAME COLUMN {from} TO {to}"));
        scene.job.run().succeeds();
        drop(listing);
        Outcome::from(planning).succeeds();
    }
}

#[test]
fn a_run_is_killed_in_a_change_of_a_table_that_has_yet_to_get_its_exact_schema() {
    let scene = Scene::new("still_loose");
    SOURCE.sql("ALTER TABLE still_loose.t ADD c INT AS (id + a) STORED NOT NULL");
    let end = SOURCE.log_end();
    SOURCE.sql("UPDATE still_loose.t SET a = 6");
    // Its copy is ahead of the run's end, so the new column must allow NULL for now.
    scene.job.run_with(&["--to", &end]).succeeds();
    assert!(TARGET.columns("still_loose.t").ends_with("c int NULL"));
    scene.let_arrive(scene.kill_while_it_renames_the_column());

    scene.job.run().succeeds();
    assert_eq!(TARGET.columns("still_loose.t"), "id int, a int NULL, d int NULL, c int");
    assert_eq!(scene.rows(), "1 6 3 7\n4 5 NULL 9");
}

#[test]
fn a_table_that_was_getting_its_exact_schema_moves_to_a_worker_that_replays() {
    let scene = Scene::new("tightened");
    let [owner, _] = scene.divide();
    SOURCE.sql("ALTER TABLE tightened.t ADD c INT AS (id + a) STORED NOT NULL");
    let end = SOURCE.log_end();
    SOURCE.sql("UPDATE tightened.t SET a = 6");
    scene.job.run_with(&["--worker", owner, "--to", &end]).succeeds();
    scene.kill_once_it_has_changed_a_column(owner);
    SOURCE.sql("INSERT INTO tightened.t (id, a) VALUES (4, 5)");

    scene.job.run().succeeds();
    assert_eq!(TARGET.columns("tightened.t"), "id int, a int NULL, b int NULL, c int");
    assert_eq!(scene.rows(), "1 6 3 7\n4 5 NULL 9");
}

#[test]
fn a_table_that_a_statement_was_making_stricter_moves_to_a_worker_that_replays() {
    let scene = Scene::new("stricter");
    let [owner, other] = scene.divide();
    SOURCE.sql("USE stricter; ALTER TABLE t MODIFY b INT NOT NULL; INSERT INTO t VALUES (4, 5, 6)");
    scene.kill_once_it_has_changed_a_column(owner);
    // This puts the other worker's replay boundary past the statement.
    let from = SOURCE.log_end();
    SOURCE.sql("INSERT INTO stricter.t VALUES (7, 8, 9)");
    scene.job.run_with(&["--worker", other]).succeeds();
    scene.job.run_with(&["--worker", other, "--from", &from]).succeeds();

    scene.job.run().succeeds();
    assert_eq!(TARGET.columns("stricter.t"), "id int, a int NULL, b int");
    assert_eq!(scene.rows(), "1 2 3\n4 5 6\n7 8 9");
}

#[test]
fn workers_start_and_alter_a_table_while_a_run_is_planned() {
    let scene = Scene::new("overtaken");
    let (mut description, slow) =
        (scene.sink.delay("information_schema.COLUMNS"), scene.job.stream());
    description.await_request();
    scene.rename_column();
    for worker in ["0/2", "1/2"] {
        scene.job.run_with(&["--worker", worker]).succeeds();
    }
    SOURCE.sql("INSERT INTO overtaken.t VALUES (6, 7, 8)");
    drop(description);

    slow.end().succeeds();
    assert_eq!(scene.rows(), "1 2 3\n4 5 NULL\n6 7 8");
}

#[test]
fn a_replay_leaves_out_a_table_that_a_killed_run_has_altered() {
    let (scene, from) = (Scene::new("replayed_ahead"), SOURCE.log_end());
    SOURCE.sql("UPDATE replayed_ahead.t SET b = 6");
    scene.let_arrive(scene.kill_while_it_renames_the_column());

    scene.job.run_with(&["--from", &from]).ends_with(0, &["replayed_ahead.t was being altered"]);
    assert_eq!(scene.rows(), "1 2 6\n4 5 NULL");
}

/// Old rows would fit this table, and could lose the new column's value.
#[test]
fn a_half_made_change_is_remembered_until_its_statement_is_read() {
    let (scene, from) = (Scene::new("remembered"), SOURCE.log_end());
    let Scene { job, source, sink, .. } = &scene;
    SOURCE.sql("USE remembered; UPDATE t SET b = 6; ALTER TABLE t ADD c INT DEFAULT 7");
    let (mut statement, first) = (sink.delay("MODIFY COLUMN `c`"), job.stream());
    statement.await_request();
    first.kill();
    scene.let_arrive(statement);
    let (mut claim, second) = (sink.delay("SELECT GET_LOCK"), job.stream());
    claim.await_request();
    let mut log = source.delay("@master_heartbeat_period");
    drop(claim);
    log.await_request();
    second.kill();

    job.run_with(&["--from", &from]).ends_with(0, &["remembered.t was being altered"]);
    assert_eq!(scene.rows(), "1 2 6 7");
}

#[test]
fn a_change_that_is_no_longer_wanted_is_forgotten() {
    let scene = Scene::new("unwanted");
    let Scene { job, sink, .. } = &scene;
    SOURCE.sql("ALTER TABLE unwanted.t ADD c INT");
    let (mut statement, first) = (sink.delay("ADD COLUMN"), job.stream());
    statement.await_request();
    first.kill();
    scene.let_arrive(statement);
    job.edit("behavior: evolve", "behavior: ignore");
    job.run().succeeds();

    // A target that is still in doubt would not be copied again.
    TARGET.sql("DROP TABLE unwanted.t");
    job.run().succeeds();
    assert_eq!(scene.rows(), "1 2 3 NULL");
}

/// Each statement finds no such table, and waits for the other to let go of the name.
#[test]
fn two_jobs_create_the_same_table_at_once() {
    SOURCE.create("together", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    for statement in ["EXISTS `together`.`_millrace_progress`", "EXISTS `together`.`t`"] {
        TARGET.create("together", "");
        let start = |_| {
            let sink = Proxy::to(&TARGET.port());
            let keys = format!("{}, progress-database: together", sink.keys());
            let settings = "pipeline: { execution.runtime-mode: BATCH, restart-attempts: 0 }";
            let job = Job::following(&SOURCE.keys(), "together.t", &keys, settings);
            let (mut creation, run) = (sink.delay(statement), job.stream());
            creation.await_request();
            (creation, (run, job))
        };
        let (creations, runs): (Vec<_>, Vec<_>) = (0..2).map(start).unzip();
        let creators = |state: &str| {
            let all = "SELECT id FROM performance_schema.processlist WHERE info LIKE 'CREATE%`together`%'";
            TARGET.sql(&format!("{all} AND state = '{state}'"))
        };
        // A third holds the name until both wait for it, so that they get it together.
        let doomed = "(a INT CHECK (a < 0)) SELECT SLEEP(600) AS a";
        let mut third = TARGET.session(&format!("CREATE TABLE IF NOT {statement} {doomed};"));
        wait_until("the third has the name", || !creators("User sleep").is_empty());
        drop(creations);
        wait_until("both wait", || {
            creators("Waiting for table metadata lock").lines().count() == 2
        });
        TARGET.sql(&format!("KILL {}", creators("User sleep")));
        third.wait().unwrap();

        runs.into_iter().for_each(|(run, _job)| drop(run.end().succeeds()));
        assert_eq!(TARGET.sql("TABLE together.t"), "1");
    }
}

/// It seems to have no columns, or no key, depending on which query misses it.
#[test]
fn a_table_is_away_for_a_moment_while_it_is_described() {
    let queries = ["information_schema.COLUMNS", "information_schema.STATISTICS"];
    for (index, query) in queries.into_iter().enumerate() {
        let database = format!("fleeting{index}");
        SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
        TARGET.drop(&database);
        let source = Proxy::to(&SOURCE.port());
        let job = Job::between(&source.keys(), &format!("{database}.t"), &TARGET.keys(), "");
        let (mut missing, run) = (source.delay(query), job.stream());
        missing.await_request();
        SOURCE.sql(&format!("USE {database}; RENAME TABLE t TO away"));
        let mut next = source.delay("SELECT");
        drop(missing);
        next.await_request();
        SOURCE.sql(&format!("USE {database}; RENAME TABLE away TO t"));
        drop(next);

        run.end().succeeds();
        TARGET.assert_equals(SOURCE, &database);
    }
}

/// Runs a job over the tables `a` and `b`, and alters `b` once the snapshot is open and before `b` is read.
fn overtake_copy(database: &str, change: &str, job: impl FnOnce(&str, &str) -> Job) -> Outcome {
    let tables = "CREATE TABLE a (id INT PRIMARY KEY, marker INT); INSERT INTO a VALUES (1, 1), (2, 2); \
        CREATE TABLE b (id INT PRIMARY KEY, page INT NOT NULL, pin INT, mood ENUM('good')); \
        INSERT INTO b VALUES (1, 2, NULL, 'good'); ANALYZE TABLE a, b";
    SOURCE.create(database, tables);
    TARGET.drop(database);
    let source = Proxy::to(&SOURCE.port());
    let job = job(&source.keys(), &format!(r"{database}.\.*"));
    let (mut reading, run) = (source.delay("`marker` FROM"), job.stream());
    reading.await_request();
    SOURCE.sql(&format!("SET lock_wait_timeout = 20; ALTER TABLE {database}.b {change}"));
    drop(reading);
    run.end()
}

/// MySQL does this in place, and an older read view then gives each column for the other, with no error.
const SWAP_NAMES: &str = "RENAME COLUMN page TO pin, RENAME COLUMN pin TO page";

#[test]
fn ddl_that_overtakes_a_backfill_is_no_fault() {
    let rest = "pipeline: { parallelism: 1, execution.runtime-mode: BATCH, schema.change.behavior: evolve }";
    for change in ["RENAME COLUMN page TO folio", SWAP_NAMES, "DROP page, ADD page INT AFTER id"] {
        let outcome = overtake_copy("outrun", change, |source, tables| {
            Job::following(source, tables, &TARGET.keys(), rest)
        });
        let log = outcome.succeeds().stderr;
        assert!(!log.contains("starting again") && !log.contains("Unknown column"), "{log}");
        TARGET.assert_equals(SOURCE, "outrun");
    }
}

#[test]
fn ddl_that_overtakes_a_snapshot_job_cannot_show_a_hidden_column() {
    let rest = "transform: [{ source-table: unmasked.b, projection: 'id, pin, mood' }]\n\
        pipeline: { parallelism: 1 }";
    let job = |source: &str, tables: &str| Job::between(source, tables, &TARGET.keys(), rest);
    for change in [SWAP_NAMES, "DROP pin, RENAME COLUMN page TO pin"] {
        overtake_copy("unmasked", change, job).fails(&["unmasked.b", "run the job again"]);
        assert_eq!(TARGET.sql("SELECT COUNT(*) FROM unmasked.b"), "0");
    }
    // These leave each column that the job reads as it was.
    for change in ["ADD note INT AS (id) VIRTUAL", "MODIFY mood ENUM('good', 'bad')"] {
        overtake_copy("unmasked", change, job).succeeds();
        assert_eq!(TARGET.sql("SELECT * FROM unmasked.b"), "1\tNULL\tgood");
    }
}

/// The checkpoint from before that run still says that the table is copied.
#[test]
fn a_target_that_a_failed_run_has_emptied_is_copied_by_the_next() {
    let scene = Scene::new("emptied");
    let fails_after = |statement, arguments: &[&str]| {
        scene.fail_once_it_has_emptied_the_target(statement, arguments);
        scene.job.run().succeeds();
        assert_eq!(scene.rows(), "1 2 3");
    };
    scene.change_the_key_behind_the_log();
    fails_after("TRUNCATE TABLE", &["--resnapshot", "emptied.t"]);
    TARGET.sql("DROP TABLE emptied.t");
    fails_after("`emptied`.`t` (", &[]);
    scene.job.edit("sink: {", "sink: { save-mode: keep-schema-drop-data,");
    fails_after("TRUNCATE TABLE", &["--restart"]);
}

/// The user takes the new route back, so no run fills the target that it led to.
#[test]
fn a_target_that_was_emptied_for_another_route_is_copied_when_the_old_one_returns() {
    let scene = Scene::new("detour");
    TARGET.sql("CREATE TABLE detour.u LIKE detour.t");
    let route = "route: [{ source-table: detour.t, sink-table: detour.u }]\npipeline: {";
    scene.job.edit("pipeline: {", route);
    scene.fail_once_it_has_emptied_the_target("TRUNCATE TABLE", &["--resnapshot", "detour.t"]);
    scene.job.edit(route, "pipeline: {");
    scene.job.run().succeeds();
    assert_eq!(scene.rows(), "1 2 3");
}

#[test]
fn a_target_that_was_emptied_is_copied_when_its_table_is_selected_again() {
    let scene = Scene::new("benched");
    SOURCE.sql("CREATE TABLE benched.other (id INT PRIMARY KEY)");
    scene.change_the_key_behind_the_log();
    scene.fail_once_it_has_emptied_the_target("TRUNCATE TABLE", &["--resnapshot", "benched.t"]);
    scene.job.edit("benched.t", "benched.other");
    scene.job.run().succeeds();
    scene.job.edit("benched.other", "benched.t");
    scene.job.run().succeeds();
    assert_eq!(scene.rows(), "1 2 3");
}
