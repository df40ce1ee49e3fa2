//! Foreign keys whose actions the binlog does not show. The source's own tables are what is expected.

mod differential;
mod sakila;

use crate::harness::*;

const FAMILY: &str = "
    CREATE TABLE shop (code VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY);
    CREATE TABLE shelf (shop VARCHAR(9) COLLATE utf8mb4_general_ci, n INT, PRIMARY KEY (shop, n),
        FOREIGN KEY (shop) REFERENCES shop (code) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE box (id INT PRIMARY KEY, shop VARCHAR(9) COLLATE utf8mb4_general_ci, n INT, outer_box INT, price DECIMAL(6,2),
        FOREIGN KEY (shop, n) REFERENCES shelf (shop, n) ON DELETE CASCADE ON UPDATE CASCADE,
        FOREIGN KEY (outer_box) REFERENCES box (id) ON DELETE CASCADE);
    CREATE TABLE label (id INT PRIMARY KEY, box INT, seen TIMESTAMP(3) NULL,
        FOREIGN KEY (box) REFERENCES box (id) ON DELETE SET NULL ON UPDATE SET NULL);
    INSERT INTO shop VALUES ('north'), ('south'), ('east'), ('west');
    INSERT INTO shelf VALUES ('NORTH', 1), ('north', 2), ('Söuth', 1), ('east', 1), ('west', 1);
    INSERT INTO box VALUES (1, 'North', 1, NULL, 1.5), (2, 'east', 1, 1, 2.5), (3, 'east', 1, 2, 3.5),
        (4, 'south ', 1, NULL, 4.5), (5, 'west', 1, NULL, 5.5), (6, 'east', 1, NULL, 6.5), (7, NULL, 1, NULL, 7.5);
    INSERT INTO label SELECT id, id, '2020-01-02 03:04:05.678' FROM box;";

const CHANGES: &str = "
    INSERT INTO box VALUES (8, 'north', 2, NULL, 8.5); INSERT INTO label VALUES (8, 8, NULL);
    DELETE FROM shop WHERE code = 'north';
    INSERT INTO shop VALUES ('North'); INSERT INTO shelf VALUES ('north', 1); INSERT INTO box VALUES (1, 'north', 1, NULL, 0);
    UPDATE shop SET code = 'middle' WHERE code = 'south';
    UPDATE shop SET code = 'EAST' WHERE code = 'east';
    UPDATE box SET id = 60 WHERE id = 6;
    SET foreign_key_checks = 0; DELETE FROM shop WHERE code = 'west'; SET foreign_key_checks = 1;";

fn assert_is_row_by_row(outcome: Outcome) {
    let stderr = outcome.succeeds().stderr;
    assert!(!stderr.contains("row by row") && !stderr.contains("is backfilled"), "{stderr}");
}

fn follows_the_family(sink: Sink) {
    let database = sink.database("family");
    SOURCE.create(&database, FAMILY);
    let job = sink.following(&format!(r"{database}.\.*"), "", "");
    job.run().succeeds();
    SOURCE.sql(&format!("USE {database}; {CHANGES}"));
    match sink {
        Sink::Kafka => drop(job.run().ends_with(0, &["cannot be applied row by row"])),
        _ => assert_is_row_by_row(job.run()),
    }
    sink.assert_equals(&job, SOURCE, &[database]);
}

#[test]
fn in_databases() {
    [Sink::MySql, Sink::Postgres, Sink::Sqlite].into_iter().for_each(follows_the_family);
}

#[test]
fn in_lakes_and_warehouses() {
    [Sink::Parquet, Sink::Csv, Sink::Iceberg, Sink::Doris].into_iter().for_each(follows_the_family);
}

#[test]
fn in_kafka() {
    follows_the_family(Sink::Kafka);
}

/// With the rights that show a user least of the catalog.
fn follows_the_family_from(source: Server, database: &str) {
    source.create(database, FAMILY);
    source.user(
        database,
        &[&format!("SELECT ON {database}.*"), "REPLICATION SLAVE, REPLICATION CLIENT ON *.*"],
    );
    TARGET.drop(database);
    let job =
        Job::following(&source.keys_for(database), &format!(r"{database}.\.*"), &TARGET.keys(), "");
    job.run().succeeds();
    source.sql(&format!("USE {database}; {CHANGES}"));
    assert_is_row_by_row(job.run());
    TARGET.assert_prints_as(source, database);
}

/// MySQL 9.6 logs the children's changes itself.
#[test]
fn from_other_versions() {
    follows_the_family_from(MYSQL57, "family57");
    follows_the_family_from(MYSQL9, "family9");
}

#[test]
#[ignore = "needs MariaDB"]
fn from_mariadb() {
    let _turn = Server::reserve();
    follows_the_family_from(MARIADB, "family_maria");
}

const ORDERS: &str = "
    CREATE TABLE customer (id INT PRIMARY KEY);
    CREATE TABLE sale (id INT PRIMARY KEY, customer INT, email VARCHAR(20), region CHAR(2), tags JSON,
        CONSTRAINT buyer FOREIGN KEY (customer) REFERENCES customer (id) ON DELETE CASCADE ON UPDATE CASCADE);
    INSERT INTO customer VALUES (1), (2), (3);
    INSERT INTO sale VALUES (1, 1, 'a@b.cd', 'eu', '[1, 2]'), (2, 1, 'e@f.gh', 'us', '[3]'),
        (3, 2, 'i@j.kl', 'eu', '[4, 5]'), (4, 3, 'm@n.op', 'us', '[6]');";
const REORDER: &str = "DELETE FROM customer WHERE id = 1; UPDATE customer SET id = 20 WHERE id = 2";

#[test]
fn a_change_log_gets_each_change_of_a_child_once() {
    for (source, database) in [(SOURCE, "logged_children"), (MYSQL9, "logged_children9")] {
        source.create(database, ORDERS);
        let job =
            Job::following(&source.keys(), &format!("{database}.sale"), &Sink::Parquet.keys(), "");
        job.run().succeeds();
        source.sql(&format!("USE {database}; {REORDER}"));
        assert_is_row_by_row(job.run());
        let changes = format!(
            "SELECT _op, id, customer, email FROM '{database}/sale/*.parquet' WHERE _op <> 'snapshot' ORDER BY id, _sequence"
        );
        assert_eq!(
            job.duckdb(&changes).replace('\t', " "),
            "delete 1 1 a@b.cd\ndelete 2 1 e@f.gh\nupdate_before 3 2 i@j.kl\nupdate_after 3 20 i@j.kl"
        );
    }
}

/// The old entries of a change log name parents that their rows no longer have.
#[test]
fn in_a_lake_only_the_present_children_go() {
    for sink in [Sink::Parquet, Sink::Iceberg] {
        let database = sink.database("moved_children");
        SOURCE.create(&database, ORDERS);
        let job = sink.following(&format!(r"{database}.\.*"), "", "");
        for changes in [
            "INSERT INTO sale (id, customer) VALUES (9, 3)",
            "TRUNCATE sale; INSERT INTO sale (id, customer) VALUES (1, 1), (2, 1), (3, 2), (5, 3), (6, NULL)",
            "UPDATE sale SET customer = 2 WHERE id = 1; UPDATE sale SET customer = 1 WHERE id = 3",
            "INSERT INTO sale (id, customer) VALUES (7, 3); DELETE FROM customer WHERE id = 1; UPDATE customer SET id = 30 WHERE id = 3",
        ] {
            SOURCE.sql(&format!("USE {database}; {changes}"));
            assert_is_row_by_row(job.run());
        }
        assert_eq!(
            sink.rows(&job, (&database, "sale"), "id, customer", "id"),
            sorted(&SOURCE.sql(&format!("SELECT id, customer FROM {database}.sale")))
        );
    }
}

/// The parent is not selected.
#[test]
fn through_transforms_and_routes() {
    let table = "shaped_sales.sale";
    let router =
        "config: { column: region, tables: { eu: shaped_sales.eu }, default: shaped_sales.rest }";
    let transform =
        |settings: &str| format!("transform: [{{ source-table: {table}, {settings} }}]");
    for (rules, found, expected) in [
        (
            transform(
                "projection: 'id, customer AS buyer, UPPER(email) AS email', filter: region = 'eu'",
            ),
            "TABLE sale",
            "SELECT id, customer, UPPER(email) FROM sale WHERE region = 'eu'",
        ),
        (transform("projection: 'id, email'"), "TABLE sale", "SELECT id, email FROM sale"),
        (
            transform("projection: 'id, customer, customer * 2 AS twice', filter: customer < 10"),
            "TABLE sale",
            "SELECT id, customer, customer * 2 FROM sale WHERE customer < 10",
        ),
        (
            rule("transform", table, "explode_json", "config: { column: tags }")
                + "\n"
                + &rule("route", table, "route_by_column", router),
            "SELECT 'eu', id, customer, tags FROM eu UNION ALL SELECT 'us', id, customer, tags FROM rest",
            "SELECT region, id, customer, tag FROM sale, JSON_TABLE(tags, '$[*]' COLUMNS (tag INT PATH '$')) j",
        ),
    ] {
        SOURCE.create("shaped_sales", ORDERS);
        TARGET.drop("shaped_sales");
        let job = Sink::MySql.following(table, "", &rules);
        job.run().succeeds();
        SOURCE.sql(&format!("USE shaped_sales; {REORDER}"));
        job.run().succeeds();
        let rows =
            |server: Server, query| sorted(&server.sql(&format!("USE shaped_sales; {query}")));
        assert_eq!(rows(TARGET, found), rows(SOURCE, expected), "{rules}");
    }
}

#[test]
fn keys_come_and_go_with_ddl() {
    SOURCE.create("later_keys", &ORDERS.replace(" ON DELETE CASCADE ON UPDATE CASCADE", ""));
    TARGET.drop("later_keys");
    let job = Sink::MySql.following(r"later_keys.\.*", "", "");
    job.run().succeeds();
    let add =
        "ALTER TABLE sale ADD CONSTRAINT buyer FOREIGN KEY (customer) REFERENCES customer (id)";
    for changes in [
        format!("ALTER TABLE sale DROP FOREIGN KEY buyer; {add} ON DELETE SET NULL ON UPDATE CASCADE"),
        "DELETE FROM customer WHERE id = 3".into(),
        "ALTER TABLE customer RENAME COLUMN id TO number; ALTER TABLE customer ADD note TEXT FIRST, ALGORITHM COPY; UPDATE customer SET number = 20 WHERE number = 2; \
         ALTER TABLE sale RENAME COLUMN customer TO client; RENAME TABLE customer TO person; UPDATE person SET number = 21 WHERE number = 20".into(),
        "CREATE TABLE line (id INT PRIMARY KEY, sale INT, FOREIGN KEY (sale) REFERENCES sale (id) ON DELETE CASCADE); \
         INSERT INTO line VALUES (1, 1), (2, 2), (3, 3); DELETE FROM sale WHERE id = 1".into(),
        // A key that is gone before the job hears of it.
        "CREATE TABLE brief (id INT PRIMARY KEY, sale INT, CONSTRAINT gone FOREIGN KEY (sale) REFERENCES sale (id) ON DELETE CASCADE); \
         INSERT INTO brief VALUES (2, 2), (3, 3); DELETE FROM sale WHERE id = 2; ALTER TABLE brief DROP FOREIGN KEY gone; DELETE FROM sale WHERE id = 3".into(),
        "INSERT INTO person (number) VALUES (3); SET sql_log_bin = 0; ALTER TABLE brief ADD FOREIGN KEY (id) REFERENCES person (number) ON DELETE CASCADE; \
         SET sql_log_bin = 1; DELETE FROM person WHERE number = 3".into(),
        "INSERT INTO sale (id, client) VALUES (9, 1); ALTER TABLE sale DROP FOREIGN KEY buyer; DELETE FROM person".into(),
    ] {
        SOURCE.sql(&format!("USE later_keys; {changes}"));
        job.run().succeeds();
        TARGET.assert_prints_as(SOURCE, "later_keys");
    }
}

#[test]
fn where_it_cannot_work_only_a_change_that_cascades_stops_the_job() {
    SOURCE.create("kept_sales", ORDERS);
    TARGET.drop("kept_sales");
    let rule =
        "transform: [{ source-table: kept_sales.sale, filter: __data_event_type__ <> '-D' }]";
    let job = Sink::MySql.following("kept_sales.sale", "", rule);
    job.plan()
        .ends_with(0, &["`buyer` of kept_sales.sale", "the job stops at a change that cascades"]);
    job.run().succeeds();
    SOURCE.sql("USE kept_sales; INSERT INTO customer VALUES (4); UPDATE sale SET region = 'as'");
    job.run().succeeds();
    SOURCE.sql("DELETE FROM kept_sales.customer WHERE id = 1");
    job.run().fails(&["`buyer`", "kept_sales.sale"]);
    job.edit("tables:", "foreign-key-cascades: error, tables:");
    job.plan().refuses(&["`buyer` changes rows of kept_sales.sale"]);
    job.edit(": error", ": ignore");
    job.run().ends_with(0, &["without logging them"]);
    assert_eq!(TARGET.sql("SELECT COUNT(*) FROM kept_sales.sale"), "4");

    job.edit("foreign-key-cascades: ignore, ", "");
    job.edit(rule, "");
    job.run().succeeds();
    SOURCE.sql("DELETE FROM kept_sales.customer WHERE id = 2");
    job.run().succeeds();
    assert_eq!(TARGET.sql("SELECT COUNT(*) FROM kept_sales.sale WHERE customer = 2"), "0");
}
