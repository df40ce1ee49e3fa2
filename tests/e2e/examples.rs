//! The ready-made components, beside what MySQL computes for the same thing.

use crate::harness::*;

fn create(database: &str) {
    let values = "i, ELT(1 + i % 3, 'de', 'fr', 'é'), '2023-12-25' + INTERVAL i HOUR, CONCAT('ask u', i, '@shop.example about ', i), JSON_OBJECT('n', i, 'in', JSON_ARRAY(CONCAT(i, '.5')))";
    SOURCE.create(database, &format!("CREATE TABLE t (id INT PRIMARY KEY, code CHAR(2), at DATETIME, note VARCHAR(50), doc JSON); {}", fill("t", 2000, values)));
    TARGET.drop(database);
}

#[test]
fn redact_flatten_and_lookup_chain() {
    create("enriched");
    let step = |name, settings| format!("{{ component: {}, {settings} }}", guest(name));
    let steps = [
        step("redact", "config: { columns: [note] }"),
        step(
            "flatten_json",
            "config: { column: doc, remove: true, fields: [{ name: n, type: INT }, { name: half, type: 'DECIMAL(6,2)', path: '$.in[0]' }] }",
        ),
        step(
            "lookup",
            "files: { table: codes.csv }, config: { column: code, add: [{ name: land, type: VARCHAR(9) }] }",
        ),
    ];
    let job = Job::new(
        "enriched.t",
        &TARGET.keys(),
        &format!("transform: [{{ source-table: enriched.t, steps: [{}] }}]", steps.join(", ")),
    );
    job.run().refuses(&["cannot read the file codes.csv"]);
    job.write("codes.csv", "\u{FEFF}code;land\r\nde;Germany\r\né;\"a;b\"\r\n");
    job.run().succeeds();
    let expected = "SELECT id, code, at, REGEXP_REPLACE(note, '[^ ]+@[^ ]+', '[mail]'), doc->>'$.n', CAST(doc->>'$.in[0]' AS DECIMAL(6,2)), \
        CASE code WHEN 'de' THEN 'Germany' WHEN 'é' THEN 'a;b' END FROM enriched.t";
    assert!(TARGET.sql("SELECT * FROM enriched.t") == SOURCE.sql(expected));
    job.write("codes.csv", "code,land\nde,Germany\nde,France\n");
    job.run().refuses(&["line 3 of the file repeats the key `de`"]);
}

#[test]
fn rows_are_routed_by_hash_and_by_month() {
    create("spread");
    let routes = format!(
        "route: [{{ source-table: spread.t, component: {}, config: {{ column: id, tables: [spread.h0, spread.h1, spread.h2] }} }},
  {{ source-table: spread.t, component: {}, config: {{ column: at, table: spread.m, from: 2024-01, to: 2024-02, default: spread.rest }} }}]",
        guest("route_by_hash"),
        guest("route_by_month")
    );
    Job::new("spread.t", &TARGET.keys(), &routes).run().succeeds();
    for (table, condition) in [
        ("h0", "CRC32(id) % 3 = 0"),
        ("h2", "CRC32(id) % 3 = 2"),
        ("m_202402", "MONTH(at) = 2"),
        ("rest", "MONTH(at) > 2"),
    ] {
        assert!(
            TARGET.sql(&format!("SELECT * FROM spread.{table}"))
                == SOURCE.sql(&format!("SELECT * FROM spread.t WHERE {condition}")),
            "{table}"
        );
    }
}
