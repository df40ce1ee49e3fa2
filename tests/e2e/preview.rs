//! `millrace preview`.

use serde_json::json;

use crate::harness::*;

#[test]
fn shows_the_first_rows_of_every_target_and_writes_nothing() {
    let rows = fill("t", 9000, "i, IF(i > 8500, 'é', CONCAT('a', CHAR(27 USING utf8mb4))), i / 4");
    SOURCE.create("previewed", &format!("CREATE TABLE t (id INT PRIMARY KEY, region CHAR(2) CHARSET latin1, share DOUBLE); {rows}"));
    let route = rule(
        "route",
        "previewed.t",
        "route_by_column",
        "config: { column: region, tables: { é: dw.rare, z: dw.none }, default: dw.rest }",
    );
    let rules =
        format!("transform: [{{ source-table: previewed.t, filter: id % 2 = 0 }}]\n{route}");
    let job = Job::following(&SOURCE.keys(), "previewed.t", "type: sqlite, path: out.db", &rules)
        .with_variable("MILLRACE_CACHE_DIR", "cache");
    let report = job.command(&["preview", "--rows", "2", "--json"]).succeeds().json();
    assert_eq!(
        report["tables"][1]["rows"],
        json!([["8502", "é", "2125.5"], ["8504", "é", "2126.0"]])
    );
    insta::assert_snapshot!(job.command(&["preview", "--rows", "2"]).succeeds().stdout);
    assert_eq!(files_in(&job.path("")), [job.path("job.yaml")]);
}
