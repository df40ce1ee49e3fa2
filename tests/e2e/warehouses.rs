//! Stream Load's answers, which the stand-ins for Doris and StarRocks give by a table's name.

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
