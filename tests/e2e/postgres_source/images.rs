//! What the default replica identity logs of a row, and what each sink and rule makes of that.

use serde_json::Value;

use super::*;

const DOCUMENTS: &str = "CREATE TABLE doc (id int PRIMARY KEY, title text, body text); ALTER TABLE doc ALTER body SET STORAGE EXTERNAL; \
    INSERT INTO doc SELECT n, 'a', repeat(md5(n::text), 400) FROM generate_series(1, 3) n";
const CHANGES: &str = "UPDATE doc SET title = 'b' WHERE id = 1; UPDATE doc SET id = 20 WHERE id = 2; DELETE FROM doc WHERE id = 3";

#[test]
fn an_unchanged_large_value_reaches_transforms_files_and_kafka() {
    let source = Cluster::oldest().create("large", DOCUMENTS);
    let rule = "transform: [{ source-table: public.doc, projection: '*, CHAR_LENGTH(body) AS size', filter: \"title <> 'c'\" }]";
    let job = source.following_into(Sink::Parquet, rule);
    job.edit(
        "sink: { type: parquet, path: lake }",
        &format!(
            "sink: [{{ type: parquet, path: lake }}, {{ {} }}]",
            Sink::Kafka.keys().replace("partitions: 2", "partitions: 1")
        ),
    );
    job.run().succeeds();
    source.sql(CHANGES);
    job.run().succeeds();
    let entries = format!(
        "SELECT _op, id, size, md5(body) FROM '{}/doc/*.parquet' WHERE _op <> 'snapshot' AND title IS NOT NULL ORDER BY _sequence",
        source.name
    );
    let expected =
        source.sql("SELECT 'update_after', id, length(body), md5(body) FROM doc ORDER BY id");
    assert_eq!(job.duckdb(&entries).replace('\t', " "), expected);
    let removals = format!(
        "SELECT _op, id FROM '{}/doc/*.parquet' WHERE body IS NULL ORDER BY _sequence",
        source.name
    );
    assert_eq!(job.duckdb(&removals), "update_before\t2\ndelete\t3");

    let messages = job.read("messages", Sink::Kafka, &[&format!("{}.doc", source.name)]);
    let values = Vec::from_iter(
        messages
            .lines()
            .skip(3)
            .map(|line| serde_json::from_str::<Value>(line.rsplit('\t').next().unwrap()).unwrap()),
    );
    let summary = |value: &Value| {
        format!(
            "{} {} {}",
            value["op"].as_str().unwrap(),
            value["before"]["id"],
            value["after"]["body"].as_str().map_or(0, str::len)
        )
    };
    assert_eq!(
        Vec::from_iter(values.iter().map(summary)),
        ["u null 12800", "d 2 0", "c null 12800", "d 3 0"]
    );
    assert_eq!(values[0]["source"]["db"], source.name.as_str());
    assert!(values[0]["source"]["lsn"].as_u64().unwrap() > 0);
}

#[test]
fn only_a_rule_that_needs_old_values_asks_for_the_whole_row() {
    let (source, target, job) = copying(
        "old_values",
        &format!("{DOCUMENTS}; {NUMBERS}"),
        "transform: [{ source-table: public.doc, primary-keys: 'id, title' }]",
    );
    source.sql("ALTER TABLE doc ALTER title SET NOT NULL");
    let statement = r#"ALTER TABLE "public"."doc" REPLICA IDENTITY FULL"#;
    job.plan().refuses(&["the old value of `title`", statement]);
    job.edit("primary-keys: 'id, title'", "filter: 'id > 0'");
    job.edit("sink: { ", "sink: { write-mode: history, ");
    job.plan().refuses(&["rows of public.doc", "its history needs every version whole", statement]);
    source.sql(statement);
    job.run().succeeds();
    source.sql(&format!("{CHANGES}; UPDATE t SET n = 0 WHERE id = 1; UPDATE t SET n = 7 WHERE id = 1; DELETE FROM t WHERE id = 2"));
    job.run().succeeds();
    assert_eq!(
        target.sql("SELECT id, n, _valid_to IS NULL FROM t WHERE id < 3 ORDER BY id, _valid_from"),
        "1 1 f\n1 0 f\n1 7 t\n2 2 f"
    );
    assert_eq!(
        target.sql("SELECT id, title, length(body) FROM doc WHERE id = 1 ORDER BY _valid_from"),
        "1 a 12800\n1 b 12800"
    );
}

#[test]
fn a_component_masks_and_an_extreme_is_set_aside_for_it() {
    let schema = "CREATE TABLE person (id int PRIMARY KEY, email text, until date); \
        INSERT INTO person VALUES (1, 'a@b.example', '2030-01-01'), (2, 'c@d.example', 'infinity')";
    let mask = format!(
        "transform: [{{ source-table: public.person, component: {}, config: {{ columns: [email], key: k }} }}]",
        guest("mask")
    );
    let (source, target, job) = copying("masked", schema, &mask);
    job.run().succeeds();
    source.sql("UPDATE person SET until = '-infinity' WHERE id = 1; DELETE FROM person WHERE id = 2; INSERT INTO person VALUES (3, 'e@f.example', NULL)");
    job.run().succeeds();
    assert_eq!(
        target.sql("SELECT id, email LIKE '%example', until FROM person ORDER BY id"),
        "1 f -infinity\n3 f NULL"
    );
    job.verify(&["--strict"]).found(0);

    let lake = source.following("type: parquet, path: lake, on-error: dead-letter", "");
    lake.edit("mode: initial", "mode: snapshot");
    lake.run().succeeds();
    assert_eq!(lake.letters()[0]["values"]["until"], "-infinity");
    lake.edit(
        "pipeline:",
        "transform: [{ source-table: public.person, filter: 'YEAR(until) > 2000' }]\npipeline:",
    );
    lake.edit("path: lake, on-error: dead-letter", "path: other");
    lake.run().fails(&["public.person.until holds '-infinity' (id = 1)", "types.as-text"]);
}
