//! What Iceberg has beyond the conformance suite.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

fn facts(job: &Job, database: &str) -> Value {
    serde_json::from_str(&job.read("facts", Sink::Iceberg, &[database, "t"])).unwrap()
}

#[test]
fn a_row_moves_between_partitions_in_one_snapshot_that_names_its_position() {
    SOURCE.create("ice_parts", "CREATE TABLE t (id INT PRIMARY KEY, at DATE, region CHAR(3)); INSERT INTO t VALUES (1, '1970-03-09', 'a/b'), (2, NULL, 'eu')");
    let job = Sink::Iceberg
        .following("ice_parts.t", "partition.key: 'ice_parts.t:region,month(at)'", "")
        .with_one_commit();
    job.run().succeeds();
    let before = facts(&job, "ice_parts");
    assert_eq!(before["partitions"], json!(["['a/b', 2]", "['eu', None]"]));
    SOURCE.sql("UPDATE ice_parts.t SET at = '1971-01-01' WHERE id = 2");
    let end = job.run().end();
    Sink::Iceberg.assert_equals(&job, SOURCE, &["ice_parts".into()]);
    let after = facts(&job, "ice_parts");
    assert_eq!(
        [&after["format"], &after["partitions"]],
        [&json!(2), &json!(["['a/b', 2]", "['eu', 12]"])]
    );
    let [older, newer] = [&before, &after].map(|state| state["summaries"].as_array().unwrap());
    assert_eq!(newer.len(), older.len() + 1);
    assert!(newer.iter().any(|summary| summary["millrace.position"] == end), "{end} {after}");

    job.edit("month(at)", "month(nowhere)");
    job.plan().refuses(&["cannot partition ice_parts.t", "`nowhere`"]);
}

#[test]
fn many_increments_leave_few_files_and_snapshots() {
    SOURCE.create(
        "ice_year",
        &format!("CREATE TABLE t (id INT PRIMARY KEY, v INT); {}", fill("t", 500, "i, 0")),
    );
    let job = Sink::Iceberg.following("ice_year.t", "table.properties.millrace.max-snapshots: 3, table.properties.write.metadata.previous-versions-max: 2", "");
    for hour in 0..40 {
        job.run().succeeds();
        SOURCE.sql(&format!("USE ice_year; UPDATE t SET v = v + 1 WHERE id % 60 = {hour}; DELETE FROM t WHERE id = 499 - {hour}; INSERT INTO t VALUES (1000 + {hour}, 0)"));
    }
    job.run().succeeds();
    Sink::Iceberg.assert_equals(&job, SOURCE, &["ice_year".into()]);
    let facts = facts(&job, "ice_year");
    assert_eq!(facts["summaries"].as_array().unwrap().len(), 3);
    assert!(facts["files"].as_u64().unwrap() <= 9, "{facts}");
    let on_disk = files_in(&job.path("lake/ice_year"));
    assert!((5..45).contains(&on_disk.len()), "{on_disk:?}");
}

#[test]
fn jobs_that_commit_to_one_table_at_once_lose_nothing() {
    let database = Sink::Rest.database("rivals");
    let shards = (0..4)
        .map(|n| format!("CREATE TABLE s{n} (id INT PRIMARY KEY); INSERT INTO s{n} VALUES ({n});"));
    SOURCE.create(&database, &shards.collect::<String>());
    let job = |n| {
        Sink::Rest.snapshot(
            &format!("{database}.s{n}"),
            "name: lake",
            &format!("route: [{{ source-table: {database}.s{n}, sink-table: {database}.t }}]"),
        )
    };
    let jobs = [0, 1, 2, 3].map(job);
    jobs[0].run().succeeds();
    for running in jobs.each_ref().map(|job| job.start(&["run"])) {
        Outcome::from(running).succeeds();
    }
    assert_eq!(Sink::Rest.rows(&jobs[0], (&database, "t"), "id", ""), ["0", "1", "2", "3"]);
}

#[test]
fn a_tables_own_age_keeps_more_snapshots_than_the_usual_cap() {
    SOURCE.create("ice_aged", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = Sink::Iceberg.following(
        "ice_aged.t",
        "flush-interval: 0s, table.properties.history.expire.max-snapshot-age-ms: 2592000000",
        "",
    );
    job.edit("BATCH", "STREAMING, commit-interval: 1ms");
    let mut stream = job.stream();
    let mut id = 0;
    stream.wait_until("there are more than 120 snapshots", || {
        id += 1;
        SOURCE.sql(&format!("INSERT INTO ice_aged.t VALUES ({id})"));
        let files = files_in(&job.path("lake/ice_aged"));
        files.iter().filter(|file| file.to_string_lossy().contains("/snap-")).count() > 125
    });
    stream.stop().succeeds();
    assert!(facts(&job, "ice_aged")["summaries"].as_array().unwrap().len() > 120);
}

#[test]
fn a_rest_catalog_is_asked_to_expire_one_snapshot_at_a_time() {
    let database = Sink::Rest.database("expiring");
    SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY)");
    let options = format!(
        "table.properties.history.expire.max-snapshot-age-ms: 4000, partition.key: '{database}.t:bucket[2](id)'"
    );
    let job = Sink::Rest.following(&format!("{database}.t"), &options, "");
    for id in 1..=4 {
        // The last commit finds all others too old at once.
        std::thread::sleep(Duration::from_secs(if id == 4 { 4 } else { 0 }));
        SOURCE.sql(&format!("INSERT INTO {database}.t VALUES ({id})"));
        job.run().succeeds();
    }
    let facts: Value =
        serde_json::from_str(&job.read("facts", Sink::Rest, &[&database, "t"])).unwrap();
    assert_eq!(facts["summaries"].as_array().unwrap().len(), 1);
    Sink::Rest.assert_equals(&job, SOURCE, &[database]);
}

/// Copies and changes a table through one of the stand-in's services.
fn follow_through(service: &str, keys: &str) -> Job {
    let database = Sink::Rest.database(service);
    SOURCE.create(
        &database,
        "CREATE TABLE `t +` (id INT PRIMARY KEY); INSERT INTO `t +` VALUES (1), (2)",
    );
    let sink = format!(
        "type: iceberg, catalog.properties.type: rest, catalog.properties.uri: 'http://127.0.0.1:{}/{service}', {keys}",
        variable("CATALOG_PORT")
    );
    let pipeline = "pipeline: { execution.runtime-mode: BATCH, restart-attempts: 0 }";
    let job = Job::following(&SOURCE.keys(), &format!(r"{database}.\.*"), &sink, pipeline);
    job.run().succeeds();
    SOURCE.sql(&format!("DELETE FROM {database}.`t +` WHERE id = 1"));
    job.run().succeeds();
    Sink::Rest.assert_equals(&job, SOURCE, &[database]);
    job
}

#[test]
fn a_rest_catalog_may_move_vend_keys_and_let_tokens_expire() {
    follow_through("vending", "catalog.properties.credential: 'me:s&cret'");
}

#[test]
fn requests_to_aws_are_signed() {
    let keys = format!(
        "catalog.properties.rest.sigv4-enabled: true, catalog.properties.rest.signing-name: glue, \
         catalog.properties.rest.signing-region: eu-west-1, catalog.properties.s3.endpoint: 'http://127.0.0.1:{}', \
         catalog.properties.s3.access-key-id: millrace, catalog.properties.s3.secret-access-key: '${{S3_SECRET}}'",
        variable("S3_PORT")
    );
    let job = follow_through("signed", &keys);
    job.edit("eu-west-1", "eu-west-2");
    job.plan().refuses(&["403", "`catalog.properties.rest.signing-region`"]);
}

#[test]
fn other_catalogs_are_refused_by_name() {
    SOURCE.create("ice_other", "CREATE TABLE t (id INT PRIMARY KEY)");
    for (kind, advice) in [
        ("hadoop", "use `sql`"),
        ("hive", "REST service"),
        ("glue", "Glue's own endpoint"),
        ("nessie", "`rest` or `sql`"),
    ] {
        let job =
            Job::new("ice_other.t", &format!("type: iceberg, catalog.properties.type: {kind}"), "");
        job.plan().refuses(&[&format!("`{kind}` is not supported"), advice]);
    }
}

#[test]
#[ignore = "needs Spark; `just interop` runs it"]
fn spark_reads_every_case() {
    let cases = Vec::from_iter(Case::all().map(|case| (format!("spark_{}", case.name), case)));
    cases.iter().for_each(|(database, case)| case.create(SOURCE, database));
    SOURCE.create("spark_parts", &format!("CREATE TABLE t (id INT PRIMARY KEY, at DATETIME, made TIMESTAMP(6) NULL, day DATE); {}", fill("t", 900, "i, '2020-01-01' + INTERVAL i DAY, NOW(6), '1000-01-01'")));
    let databases = Vec::from_iter(cases.iter().map(|(database, _)| database.clone()));
    let typed = Sink::Iceberg
        .following("spark_parts.t", "partition.key: 'spark_parts.t:year(at),bucket[2](id)'", "")
        .with_variable("READER", "spark");
    let all =
        Sink::Iceberg.following(&format!(r"({}).\.*", databases.join("|")), "zero-dates: text", "");
    all.edit("tables:", &format!(r"tables.exclude: '\.*.({})', tables:", KEYLESS.join("|")));
    let all = all.with_variable("EXCLUDED", &KEYLESS.join(" ")).with_variable("READER", "spark");
    for job in [&all, &typed] {
        job.run().succeeds();
    }
    cases.iter().for_each(|(database, case)| case.change(SOURCE, database));
    SOURCE.sql("USE spark_parts; DELETE FROM t WHERE id % 9 = 0; UPDATE t SET at = at + INTERVAL 1 YEAR WHERE id % 7 = 0");
    for job in [&all, &typed] {
        job.run().succeeds();
    }
    Sink::Iceberg.assert_equals(&all, SOURCE, &databases);
    Sink::Iceberg.assert_equals(&typed, SOURCE, &["spark_parts".into()]);
}
