//! Runs that meet a target which another run has altered, at the worst moment.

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

    fn let_arrive(&self, statement: Delay) {
        drop(statement);
        let table = format!("{}.t", self.database);
        wait_until("the column is renamed", || !TARGET.columns(&table).contains(" b int"));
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
