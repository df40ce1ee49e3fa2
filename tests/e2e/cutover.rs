//! `millrace cutover`: afterwards, an application finds the target as it knows the source.

use std::process::Command;

use crate::harness::*;

const SHOP: &str = r#"
SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
CREATE TABLE people (id INT AUTO_INCREMENT PRIMARY KEY, name VARCHAR(20) NOT NULL DEFAULT 'it''s é\\', email VARCHAR(40) UNIQUE, age INT DEFAULT -1,
  twice INT AS (age * 2) VIRTUAL, loud VARCHAR(30) AS (CONCAT(UPPER(name), 'é')) STORED, flags BIT(3) DEFAULT b'101', day DATE DEFAULT '0000-00-00',
  seen TIMESTAMP(3) NOT NULL DEFAULT CURRENT_TIMESTAMP(3) ON UPDATE CURRENT_TIMESTAMP(3), KEY (twice, age));
CREATE TABLE orders (id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, person INT, total DECIMAL(6,2) DEFAULT 0.5,
  CONSTRAINT owned FOREIGN KEY (person) REFERENCES people (id) ON DELETE CASCADE ON UPDATE SET NULL);
CREATE TABLE log (note VARCHAR(30));
CREATE TRIGGER second_one AFTER INSERT ON orders FOR EACH ROW INSERT INTO log VALUES ('second');
CREATE TRIGGER DATABASE.first_one AFTER INSERT ON DATABASE.orders FOR EACH ROW PRECEDES second_one INSERT INTO DATABASE.log VALUES (CONCAT('first;', NEW.id));
INSERT INTO people (id, email, age) VALUES (0, 'zero@x', 3), (1, 'ann@x', 30), (7, 'gone@x', 1); DELETE FROM people WHERE id = 7;
INSERT INTO orders (person) VALUES (1);
CREATE FUNCTION spent(who INT) RETURNS DECIMAL(8,2) READS SQL DATA RETURN (SELECT SUM(total) FROM orders WHERE person = who);
CREATE VIEW spenders AS SELECT name, spent(id) AS amount FROM people WHERE name <> 'é';
CREATE SQL SECURITY INVOKER VIEW a_big AS SELECT * FROM spenders WHERE amount > 0;
CREATE EVENT sweep ON SCHEDULE EVERY 1 DAY STARTS '2037-01-01' DO DELETE FROM log;
SET sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT';
DELIMITER //
CREATE PROCEDURE note(what TEXT) BEGIN INSERT INTO "log" VALUES (what || '!'); SELECT COUNT(*) FROM "log"; END//
DELIMITER ;
SET sql_mode = '';
"#;

/// What needs MySQL 8, or MariaDB.
const NEWER: &str = "ALTER TABLE orders ADD CONSTRAINT sane CHECK (total >= 0), ADD tag VARCHAR(9) DEFAULT (CONCAT('é', 1)), ADD memo TEXT DEFAULT ('x');";

fn create_shop(server: Server, database: &str, more: &str) {
    server.create(database, &format!("{}{more}", SHOP.replace("DATABASE", database)));
}

/// All that a cut-over adds, as the server lists it, without the database's name.
pub fn definitions(server: Server, database: &str) -> Vec<String> {
    let queries = [
        // A view's defaults depend on the `sql_mode` in which it was made, which no server records.
        (
            "TABLE_NAME, COLUMN_NAME, ORDINAL_POSITION, IF(TABLE_TYPE = 'VIEW', '', COLUMN_DEFAULT), EXTRA, GENERATION_EXPRESSION",
            "COLUMNS JOIN information_schema.TABLES USING (TABLE_SCHEMA, TABLE_NAME)",
            "TABLE_SCHEMA",
        ),
        (
            "TABLE_NAME, INDEX_NAME, SEQ_IN_INDEX, COLUMN_NAME, NON_UNIQUE",
            "STATISTICS",
            "TABLE_SCHEMA",
        ),
        ("TABLE_NAME, TABLE_TYPE, AUTO_INCREMENT", "TABLES", "TABLE_SCHEMA"),
        ("CONSTRAINT_NAME, CHECK_CLAUSE", "CHECK_CONSTRAINTS", "CONSTRAINT_SCHEMA"),
        (
            "CONSTRAINT_NAME, TABLE_NAME, UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME, UPDATE_RULE, DELETE_RULE",
            "REFERENTIAL_CONSTRAINTS",
            "CONSTRAINT_SCHEMA",
        ),
        ("TABLE_NAME, SECURITY_TYPE, DEFINER, VIEW_DEFINITION", "VIEWS", "TABLE_SCHEMA"),
        (
            "ROUTINE_NAME, ROUTINE_DEFINITION, SQL_MODE, DEFINER, DATABASE_COLLATION, COLLATION_CONNECTION",
            "ROUTINES",
            "ROUTINE_SCHEMA",
        ),
        (
            "TRIGGER_NAME, EVENT_OBJECT_TABLE, ACTION_ORDER, ACTION_STATEMENT, SQL_MODE",
            "TRIGGERS",
            "TRIGGER_SCHEMA",
        ),
        ("EVENT_NAME, EVENT_DEFINITION, STARTS, TIME_ZONE", "EVENTS", "EVENT_SCHEMA"),
    ];
    let sql = queries.map(|(columns, table, schema)| {
        format!("SELECT {columns} FROM information_schema.{table} WHERE {schema} = '{database}';")
    });
    let listed = server.sql(&format!("SET information_schema_stats_expiry = 0; {}", sql.concat()));
    sorted(&listed.replace(&format!("`{database}`"), database).replace(database, ""))
}

#[track_caller]
pub fn assert_same_lines(found: &[String], expected: &[String]) {
    let only_in = |these: &[String], those: &[String]| {
        Vec::from_iter(these.iter().filter(|line| !those.contains(line)).cloned())
    };
    assert!(
        found == expected,
        "the target lacks {:#?} and has {:#?}",
        only_in(expected, found),
        only_in(found, expected)
    );
}

fn cut_over(job: &Job, flags: &str) -> Outcome {
    job.step(format!("cutover job.yaml --quiet-for 200ms {flags}").trim_end())
}

#[test]
fn a_renamed_copy_gets_all_that_the_source_has() {
    create_shop(SOURCE, "cut_shop", NEWER);
    TARGET.drop("cut_copy");
    let job = Sink::MySql.following(
        r"cut_shop.\.*",
        "",
        r"route: [{ source-table: 'cut_shop.\.*', sink-table: cut_copy.<>, replace-symbol: <> }]",
    );
    job.run().succeeds();
    let (before, script) =
        (definitions(TARGET, "cut_copy"), cut_over(&job, "--dry-run").succeeds().stdout);
    assert_eq!(definitions(TARGET, "cut_copy"), before);

    TARGET.sql("UPDATE cut_copy.people SET email = 'wrong' WHERE id = 1");
    assert!(
        cut_over(&job, "").ends_with(3, &["nothing is cut over"]).stdout.contains("1 differing")
    );
    job.verify(&["--repair"]).found(0);
    // It catches up by itself.
    SOURCE.sql("INSERT INTO cut_shop.log VALUES ('late')");
    let report = cut_over(&job, "--json").succeeds().json();
    assert_eq!(report["sinks"][0]["left_out"], serde_json::json!([]));
    assert!(
        report["sinks"][0]["statements"]
            .as_array()
            .unwrap()
            .iter()
            .all(|sql| script.contains(sql.as_str().unwrap())),
        "{script}"
    );
    assert_same_lines(&definitions(TARGET, "cut_copy"), &definitions(SOURCE, "cut_shop"));
    assert_eq!(
        TARGET.sql("SELECT STATUS FROM information_schema.EVENTS WHERE EVENT_SCHEMA = 'cut_copy'"),
        "DISABLED"
    );
    job.verify(&["--strict"]).found(0);

    let application = "SET sql_mode = ''; INSERT INTO people (email) VALUES ('new'); INSERT INTO orders (person) VALUES (LAST_INSERT_ID()); CALL note('hi'); \
        SELECT id, name, twice, loud, flags + 0, day FROM people; TABLE orders; TABLE a_big; TABLE log; DELETE FROM people; TABLE orders";
    let expected = SOURCE.sql(&format!("USE cut_shop; {application}"));
    assert_eq!(TARGET.sql(&format!("USE cut_copy; {application}")), expected);
    assert!(cut_over(&job, "").succeeds().stdout.contains("needs nothing more"));
    for command in ["run", "run --restart", "backfill", "verify --repair", "retry"] {
        job.step(&format!("{command} job.yaml")).refuses(&["has been cut over", "drop them all"]);
    }

    // The dry run's text is a script that does the same.
    TARGET.drop("cut_copy");
    job.run().succeeds();
    TARGET.sql(&cut_over(&job, "--dry-run").succeeds().stdout);
    assert_same_lines(&definitions(TARGET, "cut_copy"), &definitions(SOURCE, "cut_shop"));
}

pub fn an_older_servers_application_runs_on_the_target(source: Server, more: bool) {
    create_shop(source, "cut_older", if more { NEWER } else { "" });
    TARGET.drop("cut_older");
    let job = Job::following(&source.keys(), r"cut_older.\.*", &TARGET.keys(), "");
    cut_over(&job, "").succeeds();
    let application = "USE cut_older; SET sql_mode = ''; INSERT INTO people (email) VALUES ('new'); INSERT INTO orders (person) VALUES (LAST_INSERT_ID()); \
        CALL note('hi'); SELECT id, name, twice, loud, flags + 0, day FROM people; SELECT * FROM orders; SELECT * FROM a_big; SELECT * FROM log";
    assert_eq!(TARGET.sql(application), source.sql(application));
}

#[test]
fn from_mysql_57() {
    an_older_servers_application_runs_on_the_target(MYSQL57, false);
}

#[test]
fn a_masked_copy_gets_nothing_that_reads_or_recomputes_what_is_hidden() {
    SOURCE.create(
        "cut_real",
        "CREATE TABLE people (id INT AUTO_INCREMENT PRIMARY KEY, name VARCHAR(9), email VARCHAR(40) UNIQUE CHECK (email LIKE '%@%'), login VARCHAR(9), \
           code VARCHAR(20) AS (CONCAT(name, '#')) STORED, pin INT DEFAULT 1, age INT DEFAULT 2 CHECK (age > 0)); \
         CREATE TABLE cards (id INT PRIMARY KEY, number TEXT); CREATE TABLE posts (id INT PRIMARY KEY, card INT, email VARCHAR(40), \
           CONSTRAINT by_card FOREIGN KEY (card) REFERENCES cards (id), CONSTRAINT by_email FOREIGN KEY (email) REFERENCES people (email)); \
         CREATE TRIGGER fills BEFORE UPDATE ON people FOR EACH ROW SET NEW.login = LOWER(NEW.name); \
         CREATE TRIGGER trims BEFORE INSERT ON people FOR EACH ROW SET NEW.email = TRIM(NEW.email); \
         CREATE VIEW numbers AS SELECT number FROM posts, cards; CREATE VIEW on_numbers AS TABLE numbers; CREATE VIEW emails AS SELECT email FROM people; \
         CREATE VIEW pins AS SELECT pin FROM people; CREATE PROCEDURE reads_pin() SELECT pin FROM people; CREATE PROCEDURE joins() SELECT 1 FROM posts p, cut_real.cards; \
         CREATE PROCEDURE builds() PREPARE s FROM 'SELECT email FROM cut_real.people'; \
         INSERT INTO people (name, email, login) VALUES ('Ann', 'ann@x', 'ann'); INSERT INTO posts VALUES (1, NULL, 'ann@x')",
    );
    SOURCE.drop("cut_masked");
    SOURCE.user("cut_reader", &["SELECT, RELOAD ON *.*"]);
    let mask = |column: &str| format!("KEYED_HASH({column}, 'key') AS {column}");
    let rules = format!(
        "transform: [{{ source-table: cut_real.people, projection: \"id, name, {}, {}, {}, age AS years\" }}, {{ source-table: cut_real.posts, projection: \"*, {}\" }}]\n\
         route: [{{ source-table: 'cut_real.\\.*', sink-table: cut_masked.<>, replace-symbol: <> }}]",
        mask("email"),
        mask("login"),
        mask("code"),
        mask("email")
    );
    let job = Job::between(
        &SOURCE.keys_for("cut_reader"),
        "cut_real.(people|posts)",
        &SOURCE.keys(),
        &rules,
    );
    job.edit("pipeline: {", &format!("pipeline: {{ name: {},", job.name()));
    job.run().succeeds();
    cut_over(&job, "").refuses(&[
        "GRANT TRIGGER ON `cut_real`.*",
        "GRANT EVENT ON",
        "GRANT SHOW VIEW ON",
        "--skip-unreadable",
    ]);
    SOURCE.sql("GRANT TRIGGER, EVENT, SHOW VIEW ON cut_real.* TO cut_reader");
    insta::assert_snapshot!(cut_over(&job, "").succeeds().stdout);
    let has = definitions(SOURCE, "cut_masked").join("\n");
    assert!(
        ["by_email", "trims", "emails VIEW", "people email 1 email 0", "years 6 2"]
            .iter()
            .all(|kept| has.contains(kept))
            && !has.contains("cut_real"),
        "{has}"
    );
    job.run().refuses(&["has been cut over"]);
}

#[test]
fn postgres_gets_counters_defaults_and_keys() {
    create_shop(SOURCE, "cut_pg", NEWER);
    psql("DROP SCHEMA IF EXISTS cut_pg CASCADE");
    let job = Sink::Postgres.following(r"cut_pg.\.*", "zero-dates: null", "");
    insta::assert_snapshot!(cut_over(&job, "").succeeds().stdout);
    assert!(cut_over(&job, "").succeeds().stdout.contains("needs nothing more"));
    let inserted = "SET search_path = cut_pg; INSERT INTO people (email) VALUES ('new') RETURNING id, name, age, flags, seen > now() - interval '1 minute'; \
        INSERT INTO orders (person) VALUES (8) RETURNING id, total; INSERT INTO people (email) VALUES ('new') ON CONFLICT (email) DO NOTHING; \
        DELETE FROM people; SELECT count(*) FROM orders";
    assert_eq!(psql(inserted), "8 it's é\\ -1 5 t\n2 0.50\n0");
    Sink::Sqlite
        .following("cut_pg.log", "", "")
        .step("cutover job.yaml")
        .refuses(&["is for `mysql` and `postgres` sinks"]);
}

#[test]
fn django_migrates_beside_the_job_and_then_writes_to_the_target() {
    let manage = |server: Server, arguments: &[&str]| {
        let mut python = Command::new(repository().join(".tools/python/bin/python"));
        Outcome::of(
            python
                .arg(repository().join("tests/application.py"))
                .args([&server.port(), "cut_site"])
                .args(arguments),
            "",
        )
        .succeeds()
        .stdout
    };
    let sign_up = |server, name: &str| {
        let code = format!(
            "from django.contrib.auth.models import *; user = User.objects.create(username='{name}'); \
             user.user_permissions.add(Permission.objects.first()); print(user.id); user.delete() if user.id > 1 else None"
        );
        manage(server, &["shell", "-v", "0", "-c", &code])
    };
    SOURCE.create("cut_site", "");
    TARGET.drop("cut_site");
    let job = Job::following(
        &SOURCE.keys(),
        r"cut_site.\.*",
        &TARGET.keys(),
        "pipeline: { parallelism: 2 }",
    );
    let mut stream = job.stream();
    stream.wait_until("it has begun", || TARGET.lock_holder(&job.name()) != "NULL");
    manage(SOURCE, &["migrate"]);
    assert_eq!([sign_up(SOURCE, "ann"), sign_up(SOURCE, "bob")], ["1\n", "2\n"]);

    // It waits for as long as the application writes.
    let mut writer = SOURCE.session(
        &"UPDATE cut_site.auth_user SET first_name = RAND(); DO SLEEP(0.05);".repeat(1000),
    );
    job.step("cutover job.yaml --timeout 1s")
        .refuses(&["still has changes", "stop the application's writes"]);
    writer.kill().and_then(|()| writer.wait()).unwrap();
    job.step("cutover job.yaml --quiet-for 1s").succeeds();
    stream.end().ends_with(0, &["being cut over"]);
    assert_same_lines(&definitions(TARGET, "cut_site"), &definitions(SOURCE, "cut_site"));
    manage(TARGET, &["migrate", "--check"]);
    assert_eq!(sign_up(TARGET, "cy"), "3\n");
}
