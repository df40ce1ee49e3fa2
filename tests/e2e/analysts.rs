//! PostgreSQL as analysts use it: with indexes, types of their choice, and their own views.

use crate::harness::*;

const SINK: Sink = Sink::Postgres;

/// Each index but the key, as its method and columns.
fn indexes(schema: &str) -> Vec<String> {
    sorted(&psql(&format!(
        "SELECT substring(indexdef FROM 'USING (.*)') FROM pg_indexes WHERE schemaname = '{schema}' AND indexname NOT IN (SELECT conname FROM pg_constraint WHERE contype = 'p')"
    )))
}

#[test]
fn indexes_follow_the_source_and_refuse_no_row() {
    let database = SINK.database("indexed");
    SOURCE.create(
        &database,
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, owner INT, seat INT UNIQUE, name VARCHAR(20), note TEXT, \
             KEY (owner, name DESC), KEY (note(9)), KEY (id), FULLTEXT (name), KEY ((seat + 1))); {}",
            fill("t", 2000, "i, i % 500, i, 'n', IF(i = 1, (WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 300) SELECT GROUP_CONCAT(MD5(n)) FROM r), i)")
                .replace("SET ", "SET group_concat_max_len = 99999, ")
        ),
    );
    let job = SINK.following(&format!(r"{database}.\.*"), "", "");
    job.run().succeeds();
    assert_eq!(indexes(&database), ["btree (owner, name DESC)", "btree (seat)", "hash (note)"]);
    assert!(
        psql(&format!("ANALYZE {database}.t; EXPLAIN SELECT * FROM {database}.t WHERE owner = 5"))
            .contains("Index Scan")
    );
    psql(&format!("CREATE INDEX own ON {database}.t (name, id)"));
    let built = || {
        psql(&format!(
            "SELECT indexname FROM pg_indexes WHERE schemaname = '{database}' AND indexdef LIKE '%(seat)' OR indexdef LIKE '%{database}%(chair)'"
        ))
    };
    let first = built();
    SOURCE.sql(&format!(
        "USE {database}; UPDATE t SET seat = -seat WHERE id < 3; UPDATE t SET seat = 3 + seat WHERE id < 3; \
         ALTER TABLE t DROP KEY functional_index, DROP KEY name; ALTER TABLE t DROP KEY note, RENAME COLUMN seat TO chair, ADD KEY (name); RENAME TABLE t TO u"
    ));
    job.run().succeeds();
    assert_eq!(
        (indexes(&database), built()),
        (
            ["btree (chair)", "btree (name, id)", "btree (owner, name DESC)"]
                .map(String::from)
                .into(),
            first
        )
    );
    psql(&format!("DROP INDEX {database}.own"));
    SOURCE.sql(&format!(
        "USE {database}; ALTER TABLE u DROP KEY owner, DROP KEY name; ALTER TABLE u MODIFY name TEXT, ADD KEY (owner, name(5)); UPDATE u SET name = note WHERE id = 1"
    ));
    job.run().succeeds();
    assert_eq!(indexes(&database), ["btree (chair)", "btree (owner)"]);
    job.verify(&["--strict"]).found(0);

    let route = format!("route: [{{ source-table: {database}.u, sink-table: {database}_b.u }}]");
    psql(&format!("DROP SCHEMA IF EXISTS {database}_b CASCADE"));
    let snapshot = SINK.snapshot(
        &format!("{database}.u"),
        "secondary-indexes: false, save-mode: drop-schema, atomic: true",
        &route,
    );
    snapshot.run().succeeds();
    assert!(indexes(&format!("{database}_b")).is_empty());
    snapshot.edit("secondary-indexes: false, ", "");
    snapshot.run().succeeds();
    assert_eq!(indexes(&format!("{database}_b")), indexes(&database));
}

#[test]
fn mapped_types_hold_the_same_values_or_refuse_them() {
    let database = SINK.database("mapped");
    SOURCE.create(
        &database,
        r#"CREATE TABLE t (id VARCHAR(3) PRIMARY KEY, doc JSON, raw JSON, paid TINYINT(1), level TINYINT(1), active INT, name VARCHAR(9), tag TEXT, exact VARCHAR(9) COLLATE utf8mb4_bin);
           INSERT INTO t VALUES ('a', '{"n": 1e20, "f": 1.5e-7, "é": [true]}', '"\\u0000"', 1, 5, 0, 'José', 'Red', 'X')"#,
    );
    let options = format!(
        "on-error: dead-letter, types.json: jsonb, types.tinyint1: boolean, types.case-insensitive: collation, column-types.{database}.t.raw: default, \
         column-types.*.t.level: default, column-types.*.*.active: boolean, column-types.{database}.t.tag: citext, column-types.{database}.t.nmae: citext, \
         column-types.{database}.t.id: citext"
    );
    let job = SINK.following(&format!("{database}.t"), &options, "");
    job.run().ends_with(0, &["t.nmae` names no column", "t.id, which is part of the key"]);
    let found = |condition: &str| {
        psql(&format!("SELECT string_agg(id, ',' ORDER BY id) FROM {database}.t WHERE {condition}"))
    };
    assert_eq!(
        found(
            r#"doc @> '{"n": 1e20}' AND paid AND NOT active AND level = 5 AND name = 'JOSE' AND tag LIKE 'r%' AND exact <> 'x'"#
        ),
        "a"
    );
    SOURCE.sql(&format!(
        r#"USE {database}; INSERT INTO t (id, doc, paid) VALUES ('b', '"\\u0000"', 0), ('c', '-0.0', 0), ('d', NULL, 2), ('e', '[1.0]', 0);
           ALTER TABLE t ADD flag BOOL NOT NULL DEFAULT 1, MODIFY name VARCHAR(20); UPDATE t SET name = 'Ünï' WHERE id = 'e'"#
    ));
    job.run().succeeds();
    assert_eq!(found("flag AND name IN ('jose', 'uni')"), "a,e");
    let reasons = Vec::from_iter(job.letters().iter().map(|letter| {
        letter["reason"].as_str().unwrap().rsplit("which ").next().unwrap().to_owned()
    }));
    assert_eq!(
        reasons,
        ["`jsonb` would change", "`jsonb` would change", "a `boolean` cannot hold"]
    );
    SOURCE.sql(&format!("USE {database}; DELETE FROM t WHERE id IN ('b', 'c'); ALTER TABLE t MODIFY paid INT; UPDATE t SET paid = 7 WHERE id = 'd'"));
    job.run().succeeds();
    assert_eq!(found("paid IN (1, 7)"), "a,d");
    job.verify(&["--strict"]).found(0);
    job.edit("t.raw: default", "t.raw: jsonb");
    job.plan().refuses(&["`raw` is json, but the rows need jsonb"]);
}

#[test]
fn views_outlast_a_change_of_type() {
    let database = SINK.database("viewed");
    SOURCE.create(&database, "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(3), code INT, note INT); INSERT INTO t VALUES (1, 'ann', 5, 0)");
    psql(&format!(
        "DROP SCHEMA IF EXISTS reports CASCADE; DO $$ BEGIN CREATE ROLE loader LOGIN; CREATE ROLE analyst; CREATE ROLE intern; CREATE ROLE outsider; \
         EXCEPTION WHEN duplicate_object THEN END $$; REVOKE analyst FROM loader; CREATE SCHEMA {database} AUTHORIZATION loader; \
         CREATE SCHEMA reports AUTHORIZATION analyst; GRANT CREATE ON DATABASE postgres TO loader; \
         ALTER DEFAULT PRIVILEGES FOR ROLE loader IN SCHEMA reports GRANT SELECT ON TABLES TO outsider"
    ));
    let job = SINK.following(&format!("{database}.t"), &format!("progress-schema: {database}"), "");
    job.edit("username: postgres", "username: loader");
    job.run().succeeds();
    psql(&format!(
        "GRANT USAGE ON SCHEMA {database} TO analyst; GRANT SELECT ON {database}.t TO analyst; SET ROLE analyst; SET search_path = reports; \
         CREATE VIEW \"a 'v'\" WITH (security_barrier) AS SELECT * FROM {database}.t WHERE name <> '' WITH CHECK OPTION; \
         CREATE MATERIALIZED VIEW m AS SELECT upper(name) AS loud, code FROM \"a 'v'\"; CREATE UNIQUE INDEX ON m (loud); \
         CREATE VIEW top AS SELECT loud, name FROM m, \"a 'v'\"; COMMENT ON VIEW top IS 'it''s'; COMMENT ON COLUMN m.loud IS 'up'; \
         GRANT SELECT ON top TO intern WITH GRANT OPTION; GRANT SELECT (id) ON \"a 'v'\" TO PUBLIC"
    ));
    let fittings = || {
        psql(
            "SELECT relname, relkind, relowner::regrole, reloptions, obj_description(c.oid), col_description(c.oid, 1), \
             ARRAY(SELECT (grantee::regrole, privilege_type, is_grantable) FROM aclexplode(relacl) WHERE grantee <> relowner), \
             ARRAY(SELECT attacl::text FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL) FROM pg_class c WHERE relnamespace = 'reports'::regnamespace ORDER BY 1",
        )
    };
    let before = fittings();
    SOURCE.sql(&format!("USE {database}; ALTER TABLE t CHANGE name title VARCHAR(30); INSERT INTO t VALUES (2, 'a longer one', 6, 0); ALTER TABLE t MODIFY code VARCHAR(5)"));
    job.run().fails(&[
        "would stop the job at a change of type",
        "the view reports.top depends on it",
        "GRANT analyst TO",
    ]);
    psql("GRANT analyst TO loader");
    job.run().succeeds();
    assert_eq!(fittings(), before);
    assert_eq!(
        psql(
            "REFRESH MATERIALIZED VIEW reports.m; SELECT loud, code || '!' FROM reports.m ORDER BY code"
        ),
        "ANN 5!\nA LONGER ONE 6!"
    );
    assert_eq!(psql("SELECT count(*) FROM reports.top"), "4");
    SOURCE.sql(&format!("ALTER TABLE {database}.t DROP note"));
    job.run().fails(&[r#"view reports."a 'v'" depends on column note"#]);
    psql("DROP SCHEMA reports CASCADE");
    job.run().succeeds();
    job.verify(&["--strict"]).found(0);
}
