//! The Sakila sample database, with nothing set.

use std::path::Path;

use super::assert_is_row_by_row;
use crate::cutover::{assert_same_lines, definitions};
use crate::harness::*;

/// Its rows come as PostgreSQL's `COPY` blocks, whose text MySQL's `LOAD DATA` reads too.
fn load(folder: &Path) {
    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    SOURCE.sql(&read("mysql-sakila-schema.sql"));
    let file = Path::new(&SOURCE.variable("DATA")).with_file_name("sakila.tsv");
    for block in read("postgres-sakila-insert-data-using-copy.sql").split("\nCOPY public.").skip(1)
    {
        let (table, rest) = block.split_once(" (").unwrap();
        let (columns, rest) = rest.split_once(") FROM stdin;\n").unwrap();
        let rows = rest.split_once("\\.\n").unwrap().0.replace("\tt\t", "\t1\t");
        std::fs::write(&file, rows.replace(['{', '}', '"'], "")).unwrap();
        let columns = columns.replace("activebool", "@unused").replace("fulltext", "@unused");
        SOURCE.sql(&format!(
            "SET foreign_key_checks = 0; LOAD DATA INFILE '{}' INTO TABLE sakila.{table} ({columns})",
            file.display()
        ));
    }
    assert_eq!(SOURCE.sql("SELECT COUNT(*) FROM sakila.rental"), "16044");
}

#[test]
#[ignore = "needs Sakila's files"]
fn follows_parent_deletes_and_key_updates() {
    load(Path::new(&variable("SAKILA")));
    let jobs = [Sink::MySql, Sink::Postgres, Sink::Parquet, Sink::Iceberg]
        .map(|sink| (sink, Job::following(&SOURCE.keys(), r"sakila.\.*", &sink.keys(), "")));
    for (_, job) in &jobs {
        assert_is_row_by_row(job.run());
    }
    SOURCE.sql(
        "USE sakila; DELETE FROM rental WHERE rental_id % 50 = 0; \
         UPDATE rental SET rental_id = rental_id + 100000 WHERE rental_id % 70 = 1; \
         UPDATE film SET film_id = film_id + 5000 WHERE film_id <= 40; \
         UPDATE actor SET actor_id = actor_id + 500 WHERE actor_id <= 20; \
         UPDATE customer SET customer_id = customer_id + 1000 WHERE customer_id % 30 = 0; \
         UPDATE store SET store_id = 9 WHERE store_id = 1; UPDATE staff SET staff_id = 7 WHERE staff_id = 2; \
         UPDATE language SET language_id = 50 WHERE language_id = 1; \
         UPDATE country SET country_id = country_id + 500; DELETE FROM rental WHERE rental_id > 110000",
    );
    for (sink, job) in &jobs {
        assert_is_row_by_row(job.run());
        sink.assert_equals(job, SOURCE, &["sakila".into()]);
    }
    cuts_over_with_masks();
}

fn cuts_over_with_masks() {
    TARGET.drop("sakila");
    let masks = [("customer", "[first_name, last_name, email]"), ("staff", "[email, password]"), ("address", "[address, phone]")].map(|(table, columns)| {
format!("{{ source-table: sakila.{table}, component: {}, config: {{ columns: {columns}, key: k }} }}", guest("mask"))
});
    let job = Job::following(
        &SOURCE.keys(),
        r"sakila.\.*",
        &TARGET.keys(),
        &format!("transform: [{}]", masks.join(", ")),
    );
    let report = job.step("cutover job.yaml --quiet-for 200ms --json").succeeds().json();
    assert_eq!(report["sinks"][0]["left_out"], serde_json::json!([]));
    assert_same_lines(&definitions(TARGET, "sakila"), &definitions(SOURCE, "sakila"));
    let application = "USE sakila; INSERT INTO film (title, language_id) VALUES ('NEW', 50); \
SELECT film_id FROM film_text WHERE title = 'NEW'; CALL film_in_stock(100, 2, @count); TABLE sales_by_film_category";
    assert_eq!(TARGET.sql(application), SOURCE.sql(application));
    assert_eq!(
        TARGET.sql("SELECT COUNT(*) FROM sakila.customer_list WHERE name LIKE 'MARY%'"),
        "0"
    );
}
