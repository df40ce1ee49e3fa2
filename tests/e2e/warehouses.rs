//! What Doris and StarRocks have beyond the conformance suite, against their stand-ins.

use crate::harness::*;

const BOTH: [Sink; 2] = [Sink::Doris, Sink::StarRocks];

#[test]
fn a_retry_loads_once() {
    for sink in BOTH {
        let database = sink.database("retried");
        // Without a key, a second load would show.
        let tables = ["lost_reply", "late_publish", "passing_failure"].map(|name| {
            format!("CREATE TABLE {name} (v INT); INSERT INTO {name} VALUES (1), (1);")
        });
        SOURCE.create(&database, &tables.concat());
        let job = sink.snapshot(&format!(r"{database}.\.*"), "sink.max-retries: 1", "");
        job.run().ends_with(0, &["too many versions", "again"]);
        sink.assert_equals(&job, SOURCE, &[database]);
    }
}

#[test]
fn filtered_rows_are_an_error() {
    for sink in BOTH {
        let database = sink.database("filtered");
        SOURCE.create(
            &database,
            "CREATE TABLE filtering (id INT PRIMARY KEY); INSERT INTO filtering VALUES (1), (2)",
        );
        let job = sink.snapshot(
            &format!("{database}.filtering"),
            "sink.properties.max_filter_ratio: 0",
            "",
        );
        job.run().fails(&["filtered out 1 of 2 rows", "http://backend/errors"]);
        job.edit("ratio: 0", "ratio: 0.1");
        job.plan().refuses(&["could lose or alter rows"]);
    }
}

#[test]
fn labels_name_the_position_and_a_cancelled_schema_change_stops_the_job() {
    for sink in BOTH {
        let database = sink.database("labelled");
        SOURCE.create(&database, "CREATE TABLE t (v VARCHAR(3), id INT PRIMARY KEY)");
        let job = sink
            .following(&format!("{database}.t"), "sink.label-prefix: ours", "")
            .with_one_commit();
        let plan = job.plan().succeeds().stdout;
        assert!(
            plan.contains("`v` VARCHAR(12)") && plan.contains("'replication_num' = '1'"),
            "{plan}"
        );
        job.run().succeeds();
        SOURCE.sql(&format!("INSERT INTO {database}.t VALUES ('😀😀😀', 1)"));
        let end = job.run().end().replace([':', '.'], "-");
        assert!(job.read("query", sink, &["SHOW LOAD"]).contains(&format!("ours_{end}_")));
        sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
        SOURCE.sql(&format!("ALTER TABLE {database}.t ADD cancelled INT"));
        job.run().fails(&["a tablet is short of replicas"]);
    }
}

#[test]
fn decimals_defaults_and_names_beyond_ascii_last_through_runs_and_changes() {
    for sink in BOTH {
        let database = sink.database("described");
        SOURCE.create(
            &database,
            "CREATE TABLE t (id INT PRIMARY KEY, whole DECIMAL(10,0), `größe` DECIMAL(9,2)); INSERT INTO t VALUES (1, 7, 0.5)",
        );
        let job = sink.following(&format!("{database}.t"), "", "");
        for change in [
            "ADD v VARCHAR(3) NOT NULL DEFAULT 'a''b'",
            "MODIFY v VARCHAR(9) NOT NULL DEFAULT 'a''b'",
        ] {
            job.run().succeeds();
            SOURCE.sql(&format!("ALTER TABLE {database}.t {change}"));
        }
        SOURCE.sql(&format!(
            "INSERT INTO {database}.t VALUES (2, 9999999999, 9999999.99, '😀😀😀😀')"
        ));
        job.run().succeeds();
        sink.assert_equals(&job, SOURCE, &[database]);
    }
}

#[test]
fn schema_changes_reach_a_doris_that_stores_names_in_lower_case() {
    let database = Sink::Doris.database("folded");
    SOURCE.create(
        &database,
        "CREATE TABLE Orders (id INT PRIMARY KEY); INSERT INTO Orders VALUES (1)",
    );
    let job = Sink::Doris.following(&format!(r"{database}.\.*"), "", "");
    for name in ["DORIS_QUERY", "DORIS_HTTP"] {
        job.edit(&variable(name), &variable(&format!("LOWER_CASE_{name}")));
    }
    let job = job.with_variable("DORIS_QUERY", &variable("LOWER_CASE_DORIS_QUERY"));
    job.run().succeeds();
    SOURCE.sql(&format!(
        "USE {database}; ALTER TABLE Orders ADD v INT; INSERT INTO Orders VALUES (2, 2)"
    ));
    job.run().succeeds();
    Sink::Doris.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
    SOURCE.sql(&format!("CREATE TABLE {database}.ORDERS (id INT PRIMARY KEY, v INT)"));
    assert!(job.run().stderr.contains("ORDERS"));
}

#[test]
fn starrocks_keeps_our_numbers_sorts_by_no_float_and_gets_no_long_key() {
    let (sink, database) = (Sink::StarRocks, Sink::StarRocks.database("limits"));
    SOURCE.create(
        &database,
        "CREATE TABLE numbered (id BIGINT PRIMARY KEY); INSERT INTO numbered VALUES (70), (90); \
         CREATE TABLE mixed (f FLOAT, n INT); INSERT INTO mixed VALUES (0.5, 1); \
         CREATE TABLE floats (d DOUBLE, f FLOAT); INSERT INTO floats VALUES (0.1, 0.5), (NULL, NULL); \
         CREATE TABLE keyed (a VARCHAR(200), n INT, PRIMARY KEY (a, n)); INSERT INTO keyed VALUES (REPEAT('k', 122), 1)",
    );
    let job = sink.snapshot(&format!(r"{database}.\.*"), "name: s", "");
    job.read("query", sink, &[&format!("CREATE DATABASE IF NOT EXISTS `{database}`")]);
    let numbered = format!(
        "CREATE TABLE IF NOT EXISTS `{database}`.`numbered` (\n  `id` BIGINT NOT NULL AUTO_INCREMENT\n)\n\
         PRIMARY KEY(`id`)\nDISTRIBUTED BY HASH(`id`)\nPROPERTIES ('replication_num' = '1')"
    );
    job.read("query", sink, &[&numbered]);
    job.run().succeeds();
    sink.assert_equals(&job, SOURCE, std::slice::from_ref(&database));

    SOURCE.sql(&format!("INSERT INTO {database}.keyed VALUES (REPEAT('k', 123), 2)"));
    job.edit(r".\.*", ".keyed");
    job.run().fails(&["n = 2", "a key of 129 bytes", "`primary-key-limit-size`"]);
}

#[test]
fn a_killed_runs_load_does_not_land_after_the_next_runs() {
    let (sink, database) = (Sink::Doris, Sink::Doris.database("overtaken"));
    SOURCE.create(
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY, v TEXT); INSERT INTO t VALUES (1, 'first')",
    );
    let job = sink
        .following(&format!("{database}.t"), &format!("sink.label-prefix: {database}"), "")
        .with_one_commit();
    job.run().succeeds();
    let is_loading = || {
        job.read("query", sink, &["SHOW LOAD"])
            .lines()
            .any(|load| load.starts_with(&database) && load.ends_with("PREPARE"))
    };
    SOURCE.sql(&format!("UPDATE {database}.t SET v = 'slow_load'"));
    let mut killed = job.stream();
    killed.wait_until("the server has all of the load", || is_loading() && is_loading());
    killed.kill();
    SOURCE.sql(&format!("UPDATE {database}.t SET v = 'last'"));
    job.run().succeeds();
    wait_until("every load has ended", || !is_loading());
    assert_eq!(sink.rows(&job, (&database, "t"), "v", ""), ["last"]);
}
