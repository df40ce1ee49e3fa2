//! Schema changes of a table that has a target to itself.

use crate::harness::*;

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, a VARCHAR(5) NOT NULL, b INT); INSERT INTO t VALUES (1, 'one', 1), (2, 'two', 2);";

/// A job that has copied `database`, into MySQL unless `sink` has a type.
pub fn copied(database: &str, tables: &str, behavior: &str, sink: &str, rules: &str) -> Job {
    SOURCE.create(database, tables);
    TARGET.drop(database);
    let sink =
        if sink.contains("type:") { sink.into() } else { format!("{}, {sink}", TARGET.keys()) };
    let rest = format!(
        "{rules}\npipeline: {{ execution.runtime-mode: BATCH, restart-attempts: 0, schema.change.behavior: {behavior} }}"
    );
    let job = Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), &sink, &rest);
    job.run().succeeds();
    job
}

/// Rows with `;` between them and spaces between their values.
pub fn rows(table: &str) -> String {
    TARGET
        .sql(&format!("SELECT * FROM {table} ORDER BY 1, 2"))
        .replace('\t', " ")
        .replace('\n', "; ")
}

fn tables(database: &str) -> String {
    TARGET.sql(&format!("SHOW TABLES IN {database}")).replace('\n', " ")
}

#[test]
fn lenient_loses_nothing() {
    let job = copied("lenient", TABLE, "lenient", "", "");
    SOURCE.sql(
        "USE lenient; ALTER TABLE t ADD c INT NOT NULL DEFAULT 7 FIRST, RENAME COLUMN a TO name, MODIFY b BIGINT; \
         INSERT INTO t VALUES (8, 3, 'three', 1e10); DELETE FROM t WHERE id = 3; ALTER TABLE t MODIFY b SMALLINT",
    );
    assert_eq!(job.run().succeeds().json()["rows_read"], 2);
    assert_eq!(
        TARGET.columns("lenient.t"),
        "id int, a varchar(5) NULL, b bigint NULL, c int NULL, name varchar(5) NULL"
    );
    assert_eq!(rows("lenient.t"), "1 one 1 7 one; 2 two 2 7 two");

    SOURCE.sql(
        "USE lenient; ALTER TABLE t DROP c, MODIFY b CHAR(3); UPDATE t SET b = 'x' WHERE id = 2",
    );
    job.run().ends_with(0, &["keeps the BIGINT values of `b` in `b_old_1`"]);
    SOURCE.sql("USE lenient; TRUNCATE t; INSERT INTO t VALUES (4, 'four', 'y'); DROP TABLE t");
    job.run()
        .ends_with(0, &["lenient.t was truncated", "`truncate.table`", "lenient.t was dropped"]);
    let kept = "1 one 1 7 one 1; 2 two 2 7 two x; 4 NULL NULL NULL four y";
    assert_eq!(rows("lenient.t"), kept);

    SOURCE.sql(
        "USE lenient; CREATE TABLE t (k CHAR(1) PRIMARY KEY, v INT); INSERT INTO t VALUES ('k', 1)",
    );
    job.run().ends_with(0, &["lenient.t starts anew"]);
    assert_eq!(rows("lenient.t"), "k 1");
    assert_eq!(rows(&format!("lenient.{}", &tables("lenient")[2..])), kept);
}

#[test]
fn lenient_follows_a_renamed_key_and_an_online_change_without_emptying_the_target() {
    let job = copied("lenient_swap", TABLE, "lenient", "", "");
    SOURCE.sql(
        "USE lenient_swap; ALTER TABLE t RENAME COLUMN id TO k; \
         CREATE TABLE _t_new (k INT PRIMARY KEY, a VARCHAR(5) NOT NULL, b INT); ALTER TABLE _t_new DROP b, ADD c INT; \
         INSERT INTO _t_new SELECT k, a, k * 10 FROM t; ALTER TABLE t RENAME _t_old; ALTER TABLE _t_new RENAME t; \
         DELETE FROM t WHERE k = 2",
    );
    job.run()
        .ends_with(0, &["lenient_swap._t_old is named like a table of an online schema change"]);
    assert_eq!(
        (tables("lenient_swap"), rows("lenient_swap.t")),
        ("t".into(), "1 one 1 1 10".into())
    );
}

#[test]
fn exception_stops_before_the_change_and_ignore_goes_past_it() {
    let job = copied("frozen", TABLE, "exception", "", "");
    SOURCE.sql("USE frozen; CREATE INDEX i ON t (b); INSERT INTO t VALUES (3, 'three', 3); ALTER TABLE t ADD c INT, MODIFY b BIGINT; UPDATE t SET b = 5, c = 5");
    job.run().fails(&["the job would change `b` in frozen.t to BIGINT", "`exception`"]);
    assert_eq!(rows("frozen.t"), "1 one 1; 2 two 2; 3 three 3");
    job.edit("exception", "ignore");
    job.run().ends_with(0, &["does not add `c` to frozen.t"]);
    assert_eq!(rows("frozen.t"), "1 one 5; 2 two 5; 3 three 5");
    SOURCE.sql("UPDATE frozen.t SET b = 1e10 WHERE id = 2");
    job.run().fails(&["frozen.t.b holds 10000000000 (id = 2), which the target's INT cannot hold"]);
    job.edit("behavior: ignore", "behavior: EVOLVE");
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "frozen");
}

#[test]
fn the_sink_chooses_among_changes() {
    let job = copied(
        "chosen",
        TABLE,
        "evolve",
        "include.schema.changes: [column, truncate.table], exclude.schema.changes: [drop.column]",
        "",
    );
    SOURCE.sql("USE chosen; ALTER TABLE t DROP a, RENAME COLUMN b TO c; INSERT INTO t VALUES (3, 3); CREATE TABLE u LIKE t; DROP TABLE u");
    job.run().ends_with(0, &["does not drop `a` from chosen.t", "`drop.table`"]);
    assert_eq!(
        (tables("chosen"), rows("chosen.t")),
        ("t u".into(), "1 one 1; 2 two 2; 3 NULL 3".into())
    );
    SOURCE.sql("TRUNCATE chosen.t");
    job.run().succeeds();
    assert_eq!(rows("chosen.t"), "");
    job.edit("[drop.column]", "[drop.colum]");
    job.plan().refuses(&["the nearest to `drop.colum` is `drop.column`"]);
}

#[test]
fn try_evolve_goes_on_where_evolve_fails() {
    TARGET.user("no_alter", &["CREATE, SELECT, INSERT, UPDATE, DELETE ON *.*"]);
    let job = copied("trying", TABLE, "evolve", &TARGET.keys_for("no_alter"), "");
    SOURCE.sql(
        "USE trying; ALTER TABLE t ADD c INT DEFAULT 4; INSERT INTO t VALUES (3, 'three', 3, 3)",
    );
    job.run().fails(&["ALTER command denied", "GRANT ALTER, DROP ON `trying`.*"]);
    job.edit("behavior: evolve", "behavior: try_evolve");
    job.run().ends_with(0, &["goes on without that change"]);
    assert_eq!(job.run().succeeds().json()["rows_read"], 0);
    assert_eq!(rows("trying.t"), "1 one 1; 2 two 2; 3 three 3");
    TARGET.sql("GRANT ALTER ON *.* TO no_alter");
    job.edit("try_evolve", "evolve");
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "trying");
}

#[test]
fn a_constant_default_and_a_rename_need_no_copy() {
    let job = copied("in_place", TABLE, "evolve", "", "");
    SOURCE.sql(
        "USE in_place; ALTER TABLE t ADD c DECIMAL(5,2) NOT NULL DEFAULT 1.5 AFTER id, ADD d TEXT NOT NULL, CHANGE a z VARCHAR(9) FIRST; \
         RENAME TABLE t TO u; SET NAMES latin1; ALTER TABLE u ADD `é` ENUM('ü') DEFAULT 'ü'",
    );
    assert_eq!(job.run().succeeds().json()["rows_read"], 0);
    TARGET.assert_equals(SOURCE, "in_place");
    SOURCE.sql("DROP DATABASE in_place; CREATE DATABASE in_place CHARSET gbk; CREATE TABLE in_place.v (s CHAR(2)); ALTER DATABASE in_place CHARSET latin1; INSERT INTO in_place.v VALUES ('中')");
    assert_eq!(job.run().succeeds().json()["rows_read"], 1);
    TARGET.assert_equals(SOURCE, "in_place");
}

#[test]
fn a_table_that_is_renamed_into_the_patterns_is_copied() {
    SOURCE.create("outside", TABLE);
    let job = copied("inside", TABLE, "evolve", "", "");
    SOURCE.sql("ALTER TABLE outside.t ADD e ENUM(x'61'); RENAME TABLE outside.t TO inside.u, inside.t TO outside.t; ALTER TABLE inside.u DROP e");
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "inside");
}

#[test]
fn masked_values_never_flow_on_unmasked() {
    let mask = rule("transform", "hidden.t", "mask", "config: { columns: [a], key: k }");
    let is_masked =
        |column: &str| TARGET.sql(&format!("SELECT MIN(LENGTH({column})) FROM hidden.t")) == "32";
    for (statements, words) in [
        ("ALTER TABLE t RENAME COLUMN a TO z", "after the statement at"),
        (
            "ALTER TABLE t RENAME COLUMN a TO z, ADD a CHAR(1)",
            "hid the column `a`, and would now pass it on as `z`",
        ),
        (
            "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho CHANGE a z CHAR(5), ADD a CHAR(1); INSERT INTO _t_gho (id, z) SELECT id, a FROM t; \
             RENAME TABLE t TO _t_del, _t_gho TO t",
            "hid the column `a`",
        ),
    ] {
        let job = copied("hidden", TABLE, "evolve", "", &mask);
        SOURCE.sql(&format!("USE hidden; {statements}; INSERT INTO t (id, z) VALUES (3, 'three')"));
        for _ in 0..2 {
            job.run().fails(&[words, "--resnapshot hidden.t"]);
        }
        assert!(
            tables("hidden") == "t" && is_masked("a") && !TARGET.columns("hidden.t").contains('z')
        );
        job.edit("[a]", "[z]");
        job.run().refuses(&["--resnapshot hidden.t"]);
        job.run_with(&["--resnapshot", "hidden.t"]).succeeds();
        assert!(is_masked("z") && TARGET.sql("SELECT COUNT(*) FROM hidden.t") == "3");
    }

    let job = copied("hidden", TABLE, "evolve", "", &mask);
    SOURCE.sql("USE hidden; ALTER TABLE t ADD c INT DEFAULT 5; RENAME TABLE t TO u");
    job.run().fails(&["hidden.t was renamed to hidden.u", "changes the transform"]);
    assert!(
        tables("hidden") == "t"
            && is_masked("a")
            && TARGET.sql("SELECT SUM(c) FROM hidden.t") == "10"
    );
    job.edit("source-table: hidden.t", "source-table: 'hidden.(t|u)'");
    job.run().succeeds();
    assert_eq!(TARGET.sql("SELECT MIN(LENGTH(a)), COUNT(*) FROM hidden.u"), "32\t2");
}

#[test]
fn a_new_column_that_a_component_computes_is_copied() {
    let job = copied(
        "computed",
        TABLE,
        "evolve",
        "type: sqlite, path: out.db",
        &rule("transform", "computed.t", "passthrough", ""),
    );
    SOURCE.sql("ALTER TABLE computed.t ADD c INT NOT NULL DEFAULT 5");
    assert_eq!(job.run().succeeds().json()["rows_read"], 2);
    job.assert_output_equals("sqlite", SOURCE, "computed");
}

#[test]
fn an_old_offset_without_history_says_that_the_table_has_changed() {
    let first = copied("no_history", TABLE, "evolve", "", "");
    let from = first.run().end();
    SOURCE.sql("USE no_history; UPDATE t SET b = 5; CREATE TABLE u (id INT); INSERT INTO u VALUES (1); ALTER TABLE u RENAME COLUMN id TO k");
    let late =
        || Job::following(&SOURCE.keys(), r"no_history.\.*", "type: sqlite, path: out.db", "");
    let job = late();
    job.run_with(&["--from", &from]).succeeds();
    job.assert_output_equals("sqlite", SOURCE, "no_history");
    SOURCE.sql("ALTER TABLE no_history.t CHANGE b id INT NOT NULL, CHANGE id b INT NOT NULL");
    late()
        .run_with(&["--from", &from])
        .refuses(&["no_history.t has changed since the job's start", "CHANGE b id"]);
}

#[test]
fn ranges_end_with_the_schema_of_their_time() {
    let job = copied("ranged", TABLE, "evolve", "", "");
    SOURCE.sql("USE ranged; ALTER TABLE t DROP a; INSERT INTO t VALUES (3, 3)");
    let first = SOURCE.log_end();
    SOURCE.sql("USE ranged; CREATE TABLE u (id INT); ALTER TABLE t ADD c INT AS (id + b)");
    let second = SOURCE.log_end();
    SOURCE.sql("USE ranged; DELETE FROM t WHERE id = 1");
    job.run_with(&["--to", &first]).succeeds();
    assert_eq!((tables("ranged"), rows("ranged.t")), ("t".into(), "1 1; 2 2; 3 3".into()));
    job.run_with(&["--to", &second]).ends_with(0, &["ranged.t had to be copied"]);
    job.run().succeeds();
    TARGET.assert_equals(SOURCE, "ranged");
}

#[test]
fn files_start_anew_and_are_read_together_by_name() {
    let job = copied("lake_ddl", TABLE, "evolve", "type: parquet, path: lake", "");
    let current = || {
        let query = "WITH log AS (FROM read_parquet('lake_ddl/t/*.parquet', union_by_name = true)) SELECT id, b, c FROM log \
            WHERE _sequence > (SELECT coalesce(max(_sequence), -1) FROM log WHERE _op = 'truncate') \
            QUALIFY row_number() OVER (PARTITION BY id ORDER BY _sequence DESC) = 1 AND _op NOT IN ('delete', 'update_before') ORDER BY id";
        assert_eq!(job.duckdb(query), SOURCE.sql("SELECT id, b, c FROM lake_ddl.t"));
    };
    for statements in [
        "ALTER TABLE t ADD c INT, MODIFY b BIGINT, DROP a; INSERT INTO t VALUES (3, 1e10, 3)",
        "ALTER TABLE t DROP c; ALTER TABLE t ADD c INT DEFAULT 4; DELETE FROM t WHERE id = 1",
        "TRUNCATE t; INSERT INTO t VALUES (9, 9, 9)",
        "RENAME TABLE t TO aside; DELETE FROM aside; INSERT INTO aside VALUES (8, 8, 8); RENAME TABLE aside TO t",
        "DROP TABLE t; CREATE TABLE t (id INT PRIMARY KEY, b INT, c INT); INSERT INTO t VALUES (7, 7, 7)",
    ] {
        SOURCE.sql(&format!("USE lake_ddl; {statements}"));
        job.run().succeeds();
        current();
    }
}

/// The table is planned only at the statement, but its old rows are void from the start of the run.
#[test]
fn a_resnapshot_empties_a_change_log_although_ddl_lies_ahead() {
    let tables = format!("{TABLE} CREATE TABLE other (id INT PRIMARY KEY)");
    let job = copied("lake_anew", &tables, "evolve", "type: parquet, path: lake", "");
    SOURCE.sql("USE lake_anew; DELETE FROM t WHERE id = 1; ALTER TABLE t ADD c INT");
    job.run_with(&["--resnapshot", "lake_anew.t"]).succeeds();
    Sink::Parquet.assert_equals(&job, SOURCE, &["lake_anew".into()]);
}
