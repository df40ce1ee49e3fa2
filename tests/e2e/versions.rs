//! Jobs whose components change between runs, and components that are older than the host.

use std::fs;

use crate::harness::*;

const SQLITE: &str = "type: sqlite, path: out.db";

fn following(database: &str, rules: &str) -> Job {
    SOURCE.create(database, r#"CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(20), doc JSON); INSERT INTO t VALUES (1, 'a@b.cd', '{"a": 1, "b": 2}'), (2, 'x', '[7]')"#);
    Job::following(&SOURCE.keys(), &format!("{database}.t"), SQLITE, rules)
}

#[test]
fn a_changed_mask_reaches_the_old_rows() {
    let job = following(
        "rekeyed",
        &rule("transform", "rekeyed.t", "mask", "config: { columns: [email], key: '${KEY}' }"),
    )
    .with_variable("KEY", "first-secret");
    job.run().succeeds();
    let job = job.with_variable("KEY", "second-secret");
    SOURCE.sql("INSERT INTO rekeyed.t VALUES (3, 'x', NULL); DELETE FROM rekeyed.t WHERE id = 1");
    job.run().ends_with(0, &["of rekeyed.t have changed", "it is backfilled"]);
    assert_eq!(job.sqlite("SELECT COUNT(*), COUNT(DISTINCT email) FROM rekeyed_t"), "2\t1");
    assert!(!job.run().succeeds().stderr.contains("have changed"));
    assert!(!String::from_utf8_lossy(&fs::read(job.path("out.db")).unwrap()).contains("-secret"));

    job.edit("[email]", "[email, id]");
    job.run().succeeds();
    assert_eq!(job.verify(&["--strict"]).found(0), [0, 0, 0]);
}

#[test]
fn a_changed_router_moves_the_old_rows_unless_the_change_is_accepted() {
    let job = following(
        "rerouted",
        &rule(
            "route",
            "rerouted.t",
            "route_by_column",
            "config: { column: id, tables: { 1: d.a }, default: d.b }",
        ),
    );
    job.run().succeeds();
    job.edit("{ 1: d.a }", "{ 2: d.a }");
    job.run().ends_with(0, &["the routers of rerouted.t have changed"]);
    assert_eq!(job.sqlite("SELECT a.id, b.id FROM d_a a, d_b b"), "2\t1");
    job.edit("{ 2: d.a }", "{ 3: d.a }");
    job.run_with(&["--accept-changes"]).ends_with(0, &["deletes may miss"]);
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT id FROM d_a"), "2");
}

#[test]
fn another_build_of_a_component_is_noticed() {
    let job = following(
        "swapped",
        "transform: [{ source-table: swapped.t, component: c.wasm, config: { column: doc } }]",
    );
    SOURCE.sql("DELETE FROM swapped.t WHERE id = 1");
    let component = fs::read(guest("explode_json")).unwrap();
    job.write("c.wasm", &component);
    job.run().succeeds();
    // An empty custom section gives it another hash.
    job.write("c.wasm", [&component[..], &[0, 1, 0]].concat());
    job.run().ends_with(0, &["the components or their config of swapped.t have changed"]);
}

#[test]
fn another_output_schema_follows_the_schema_change_behaviour() {
    let rule = rule(
        "transform",
        "widened.t",
        "flatten_json",
        "config: { column: doc, fields: [{ name: a, type: INT }] }",
    );
    let job = following(
        "widened",
        &format!(
            "{rule}\npipeline: {{ execution.runtime-mode: BATCH, schema.change.behavior: exception }}"
        ),
    );
    job.run().succeeds();
    job.edit("INT }]", "INT }, { name: b, type: INT }]");
    SOURCE.sql(r#"INSERT INTO widened.t VALUES (3, NULL, '{"b": 5}')"#);
    job.run().refuses(&["exception"]);
    job.edit("exception", "evolve");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT id, a, b FROM widened_t"), "1\t1\t2\n2\tNULL\tNULL\n3\tNULL\t5");
}

/// The file is never built again.
#[test]
fn a_component_of_the_first_wit_package_still_runs() {
    let frozen = repository().join("tests/guests/lookup-0.1.0.wasm");
    let settings =
        "files: { table: t.csv }, config: { column: id, add: [{ name: word, type: TEXT }] }";
    let job = following(
        "first_wit",
        &format!(
            "transform: [{{ source-table: first_wit.t, component: {}, {settings} }}]",
            frozen.display()
        ),
    );
    job.write("t.csv", "id,word\n2,two\n");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT id, word FROM first_wit_t"), "1\tNULL\n2\ttwo");
    job.write("t.csv", "id,word\n2,zwei\n");
    job.run().ends_with(0, &["have changed"]);
    assert_eq!(job.sqlite("SELECT word FROM first_wit_t WHERE id = 2"), "zwei");
}

#[test]
fn another_value_of_a_variable_in_an_expression_is_noticed() {
    let rule = "transform: [{ source-table: regional.t, filter: \"'${REGION}' = IF(id = 1, 'eu-west', 'us-east')\" }]";
    let job = following("regional", rule).with_variable("REGION", "eu-west");
    job.run().succeeds();
    assert!(!job.sqlite("SELECT value FROM _millrace_progress").contains("eu-west"));
    let job = job.with_variable("REGION", "us-east");
    job.run().ends_with(0, &["the variables in the expressions of regional.t have changed"]);
    assert_eq!(job.sqlite("SELECT id FROM regional_t"), "2");
    job.step("split job.yaml --tasks 1 --restart").succeeds();
    let job = job.with_variable("REGION", "eu-west");
    job.step("task --index 0")
        .refuses(&["a variable in the rule of regional.t is not what it was"]);
}

/// These two keys have the same 16 bits that checkpoints before format 3 stored.
#[test]
fn every_other_value_of_a_variable_in_a_config_is_noticed() {
    let rule =
        rule("transform", "rotated.t", "mask", "config: { columns: [email], key: '${KEY}' }");
    let job = following("rotated", &rule).with_variable("KEY", "key-95");
    job.run().succeeds();
    assert!(!job.run().succeeds().stderr.contains("have changed"));
    job.with_variable("KEY", "key-397")
        .run()
        .ends_with(0, &["their config of rotated.t have changed"]);
}
