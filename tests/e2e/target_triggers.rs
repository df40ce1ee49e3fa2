//! A target's own triggers and foreign keys do not change what arrives.

use crate::harness::*;

const SHOP: &str = "CREATE TABLE customers (id INT PRIMARY KEY); \
    CREATE TABLE orders (id INT PRIMARY KEY, cid INT); CREATE TABLE lines_ (id INT PRIMARY KEY, oid INT);";
const ROWS: &str = "INSERT INTO customers VALUES (1), (2); INSERT INTO orders VALUES (10, 1); INSERT INTO lines_ VALUES (100, 10)";
const CHANGES: &str = "BEGIN; UPDATE orders SET cid = 2 WHERE cid = 1; DELETE FROM customers WHERE id = 1; \
    INSERT INTO orders VALUES (11, 2); INSERT INTO lines_ VALUES (101, 11); COMMIT";

fn cascading(database: &str) -> String {
    format!(
        "{SHOP} ALTER TABLE orders ADD CONSTRAINT {database}_buyer FOREIGN KEY (cid) REFERENCES customers (id) ON DELETE CASCADE; \
         ALTER TABLE lines_ ADD FOREIGN KEY (oid) REFERENCES orders (id) ON DELETE CASCADE;"
    )
}

fn postgres_shop(stem: &str) -> String {
    let database = Sink::Postgres.database(stem);
    SOURCE.create(&database, &format!("{SHOP} {ROWS}"));
    psql(&format!(
        "CREATE SCHEMA {database}; SET search_path = {database}; {} \
         CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.oid = NEW.oid + 1; RETURN NEW; END'; \
         CREATE TRIGGER bump BEFORE INSERT ON lines_ FOR EACH ROW EXECUTE FUNCTION bump()",
        cascading(&database)
    ));
    database
}

#[test]
fn postgres_is_written_as_a_replica() {
    let database = postgres_shop("replica");
    let job = Sink::Postgres.following(&format!(r"{database}.\.*"), "", "");
    job.run().ends_with(0, &["the trigger `bump`, which does not fire", "`target-triggers: fire`"]);
    for changes in [CHANGES, "TRUNCATE customers"] {
        SOURCE.sql(&format!("USE {database}; {changes}"));
        job.run().succeeds();
        Sink::Postgres.assert_equals(&job, SOURCE, std::slice::from_ref(&database));
    }
}

#[test]
fn without_that_right_postgres_names_each_key_and_trigger() {
    let database = postgres_shop("origin");
    psql(&format!(
        "CREATE ROLE {database} LOGIN; GRANT ALL ON SCHEMA {database} TO {database}; \
         GRANT ALL ON ALL TABLES IN SCHEMA {database} TO {database}"
    ));
    let options = format!("progress-schema: {database}");
    let job =
        Sink::Postgres.snapshot(&format!(r"{database}.(customers|orders|lines_)"), &options, "");
    job.edit("username: postgres", &format!("username: {database}"));
    job.plan().refuses(&["_buyer`", "GRANT SET ON PARAMETER", "`target-foreign-keys: enforce`"]);
    job.edit("progress-schema", "target-foreign-keys: enforce, progress-schema");
    job.plan().refuses(&["the trigger `bump`", "`target-triggers: fire`"]);
    job.edit("progress-schema", "target-triggers: fire, progress-schema");
    job.run().fails(&["violates foreign key constraint"]);
    psql(&format!(
        "ALTER TABLE {database}.lines_ DROP CONSTRAINT lines__oid_fkey; ALTER TABLE {database}.orders DROP CONSTRAINT {database}_buyer"
    ));
    job.run().succeeds();
    assert_eq!(psql(&format!("SELECT * FROM {database}.lines_")), "100 11");
}

#[test]
fn mysql_refuses_a_trigger_and_cascades_nothing() {
    let audit = "CREATE TABLE audit (id INT); CREATE TRIGGER note AFTER INSERT ON orders FOR EACH ROW INSERT INTO audit VALUES (NEW.id);";
    SOURCE.create("audited", &format!("{SHOP} {audit} {ROWS}"));
    TARGET.create("audited", &format!("{} {audit}", cascading("audited")));
    let job = Sink::MySql.following(r"audited.\.*", "progress-database: audited_progress", "");
    job.run().refuses(&["audited.orders", "the trigger `note`", "`target-triggers: fire`"]);
    TARGET.user("audited", &["CREATE, SELECT, INSERT, UPDATE, DELETE ON `audited%`.*"]);
    job.edit(&TARGET.keys(), &TARGET.keys_for("audited"));
    job.run().refuses(&["audited.orders", "a trigger that the user has no right to see"]);
    job.edit("progress-database", "target-triggers: fire, progress-database");
    job.plan().succeeds();

    TARGET.sql("DROP TRIGGER audited.note");
    job.edit("target-triggers: fire, ", "");
    job.run().ends_with(0, &["without the TRIGGER right"]);
    SOURCE.sql(&format!("USE audited; {CHANGES}"));
    job.run().succeeds();
    let rows = "USE audited; TABLE customers; TABLE orders; TABLE lines_; TABLE audit";
    assert_eq!(TARGET.sql(rows), SOURCE.sql(rows));
}

#[test]
fn sqlite_fires_a_trigger_only_when_told() {
    SOURCE.create("noted", "CREATE TABLE t (id INT PRIMARY KEY)");
    let job = Sink::Sqlite.following("noted.t", "target-triggers: skip", "");
    job.run().succeeds();
    job.sqlite("CREATE TRIGGER twin AFTER INSERT ON noted_t BEGIN INSERT INTO noted_t VALUES (-NEW.id); END");
    SOURCE.sql("INSERT INTO noted.t VALUES (1)");
    job.run().ends_with(0, &["the trigger `twin`, which does not fire"]);
    job.edit("skip", "fire");
    SOURCE.sql("INSERT INTO noted.t VALUES (2)");
    job.run().succeeds();
    assert_eq!(job.sqlite("SELECT id FROM noted_t ORDER BY id"), "-2\n1\n2");
}
