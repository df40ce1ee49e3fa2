//! Routes with steps of their own, which give each target other columns.

use crate::harness::*;

#[test]
fn one_row_goes_into_several_tables_through_changes_ddl_and_cascades() {
    SOURCE.create(
        "fanned_out",
        r#"CREATE TABLE shops (id INT PRIMARY KEY); INSERT INTO shops VALUES (1), (2);
         CREATE TABLE t (id INT PRIMARY KEY, shop INT, email VARCHAR(20) CHARSET latin1, total INT, tags JSON, FOREIGN KEY (shop) REFERENCES shops (id) ON DELETE CASCADE);
         INSERT INTO t VALUES (1, 1, 'Zoé@x', 5, '[1, 2]'), (2, 1, 'b@x', 50, '[]'), (3, 2, NULL, 70, '[3]'), (4, 1, 'd@x', 9, NULL)"#,
    );
    TARGET.drop("fanned_out");
    let rules = format!(
        "transform: [{{ source-table: fanned_out.t, projection: '*, total * 2 AS doubled' }}]
route:
  - {{ source-table: fanned_out.t, sink-table: fanned_out.whole }}
  - {{ source-table: fanned_out.t, sink-table: fanned_out.big, steps: [{{ projection: '* EXCEPT (email, tags)', filter: doubled > 20 }}] }}
  - {{ source-table: fanned_out.t, sink-table: fanned_out.people, steps: [{{ projection: 'id, shop, UPPER(email) AS email' }}] }}
  - {{ source-table: fanned_out.t, sink-table: fanned_out.tags, steps: [{{ projection: 'id, shop, tags' }}, {{ component: {}, config: {{ column: tags }} }}] }}
pipeline: {{ execution.runtime-mode: BATCH, on-error: dead-letter }}",
        guest("explode_json")
    );
    let job = Job::following(&SOURCE.keys(), "fanned_out.t", &TARGET.keys(), &rules);
    let check = |columns: &str, accepted: &str| {
        job.run().succeeds();
        for (target, query) in [
            ("whole", format!("id, shop, email, total, tags{columns}, total * 2 FROM t WHERE")),
            ("big", format!("id, shop, total{columns}, total * 2 FROM t WHERE total > 10 AND")),
            ("people", "id, shop, UPPER(email) FROM t WHERE".into()),
            ("tags", "id, shop, tag, n - 1 FROM t, JSON_TABLE(tags, '$[*]' COLUMNS (n FOR ORDINALITY, tag JSON PATH '$')) j WHERE".into()),
        ] {
            let expected = SOURCE.sql(&format!("USE fanned_out; SELECT {query} {accepted}"));
            assert_eq!(sorted(&TARGET.sql(&format!("SELECT * FROM fanned_out.{target}"))), sorted(&expected), "{target}");
        }
    };
    check("", "TRUE");
    SOURCE.sql("USE fanned_out; UPDATE t SET total = 75 - total, tags = '[7]' WHERE id IN (1, 3); UPDATE t SET id = 5 WHERE id = 2; DELETE FROM t WHERE id = 4");
    check("", "TRUE");
    SOURCE.sql("USE fanned_out; ALTER TABLE t ADD note INT DEFAULT 3; UPDATE t SET note = 4 WHERE id = 1; DELETE FROM shops WHERE id = 2");
    check(", note", "TRUE");
    assert_eq!(job.verify(&[]).found(0), [0, 0, 0]);

    // A row that one route rejects is in none of the tables.
    SOURCE.sql("UPDATE fanned_out.t SET tags = '7' WHERE id = 1");
    check(", note", "id <> 1");
    assert_eq!(job.letters().len(), 1);

    job.edit("UPPER(email) AS email", "LOWER(email) AS email");
    job.run().ends_with(0, &["have changed since the job copied it: it is backfilled"]);
    assert_eq!(TARGET.sql("SELECT email FROM fanned_out.people"), "b@x");
}

#[test]
fn a_column_that_one_route_newly_hides_is_asked_about() {
    SOURCE.create(
        "fan_hidden",
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT); INSERT INTO t VALUES (1, 2, 3)",
    );
    let rules = "route:
  - { source-table: fan_hidden.t, sink-table: fan_hidden.vault }
  - { source-table: fan_hidden.t, sink-table: fan_hidden.shown, steps: [{ projection: 'id, 0 AS a, b' }] }";
    let job = Sink::Parquet.following("fan_hidden.t", "", rules);
    job.run().succeeds();
    job.edit("0 AS a, b", "0 AS a, b, 1 AS c");
    job.run().succeeds();
    job.edit("0 AS a, b,", "0 AS a, 0 AS b,");
    job.run().refuses(&["hide more of `b` in fan_hidden.shown"]);
    job.edit("steps: [{ projection: 'id, 0 AS a, 0 AS b, 1 AS c' }]", "projection: id");
    job.run().refuses(&["a route has its expressions in its `steps`"]);
}

#[test]
fn work_that_sinks_share_is_done_once() {
    SOURCE.create(
        "shared_work",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9)); {}",
            fill("t", 100, "i, i")
        ),
    );
    let rules = [
        rule("transform", "shared_work.t", "mask", "config: { columns: [name], key: k }"),
        rule(
            "route",
            "shared_work.t",
            "route_by_hash",
            "config: { column: id, tables: [d.a, d.b] }",
        ),
    ];
    let job = Job::following(&SOURCE.keys(), "shared_work.t", "SINKS", &rules.join("\n"));
    job.edit(
        "{ SINKS }",
        "[{ type: sqlite, name: one, path: out.db }, { type: sqlite, name: two, path: two.db }]",
    );
    let rows_given = || {
        let report = job.run().succeeds().json();
        [0, 1].map(|rule| report["components"][rule]["rows"].as_u64().unwrap())
    };
    assert_eq!(rows_given(), [100, 100]);
    SOURCE.sql("UPDATE shared_work.t SET name = 'x' WHERE id <= 10");
    // Each update has an image before it and one after.
    assert_eq!(rows_given(), [20, 20]);
    assert_eq!(job.verify(&[]).found(0), [0, 0, 0]);
    assert!(job.command(&["run"]).succeeds().stdout.contains("mask.wasm on line 3 took 0 rows"));
}
