//! How the source is read: one moment, few connections, even chunks.

use std::io::{BufRead, BufReader};

use crate::harness::*;

/// Two tables whose balances add up to zero after every transaction.
fn create_bank(database: &str) {
    let table = |name: &str| {
        format!(
            "CREATE TABLE {name} (id INT PRIMARY KEY, balance INT); {}",
            fill(name, 20_000, "i, 0")
        )
    };
    let transfers = "CREATE TABLE control (stop BOOL); INSERT INTO control VALUES (FALSE);
        DELIMITER //
        CREATE PROCEDURE transfers() BEGIN
          DECLARE n INT DEFAULT 0;
          WHILE n < 2000000 AND NOT (SELECT stop FROM control) DO
            SET n = n + 1;
            START TRANSACTION;
            UPDATE savings SET balance = balance - 1 WHERE id = 1 + n * 919 % 20000;
            UPDATE checking SET balance = balance + 1 WHERE id = 1 + n * 729 % 20000;
            COMMIT;
          END WHILE;
        END //";
    SOURCE.create(database, &format!("{} {} {transfers}", table("checking"), table("savings")));
}

#[test]
fn tables_are_read_as_of_one_moment_with_and_without_the_lock() {
    create_bank("bank");
    SOURCE.user("locker", &["SELECT ON bank.*", "RELOAD, REPLICATION CLIENT ON *.*"]);
    SOURCE.user("reader", &["SELECT ON bank.*"]);
    // The server refuses a connection beyond `parallelism` + 2.
    SOURCE.sql("ALTER USER locker WITH MAX_USER_CONNECTIONS 6");
    let writer = SOURCE.session("CALL bank.transfers();");
    wait_until("transfers begin", || {
        SOURCE.sql("SELECT SUM(balance) > 0 FROM bank.checking") == "1"
    });

    let mut moved = Vec::new();
    for user in ["locker", "reader", "locker", "locker"] {
        let source = format!(
            "{}, scan.incremental.snapshot.chunk.size: 200, scan.snapshot.lock-timeout: 60s",
            SOURCE.keys_for(user)
        );
        let job = Job::between(
            &source,
            "bank.checking, bank.savings",
            "type: sqlite, path: out.db",
            "pipeline: { parallelism: 4 }",
        );
        let outcome = job.run().succeeds();
        assert_eq!(
            outcome.stderr.contains("one connection instead of 4"),
            user == "reader",
            "{}",
            outcome.stderr
        );
        assert_eq!(outcome.json()["end_position"].is_string(), user == "locker");
        let sums = job.sqlite("SELECT SUM(balance) FROM bank_checking UNION ALL SELECT -SUM(balance) FROM bank_savings");
        let (gained, lost) = sums.split_once('\n').unwrap();
        assert_eq!(gained, lost);
        moved.push(gained.parse::<u64>().unwrap());
    }
    SOURCE.sql("UPDATE bank.control SET stop = TRUE");
    let writer = writer.wait_with_output().unwrap();
    assert!(
        writer.status.success() && moved.is_sorted() && moved[0] < moved[3],
        "{writer:?} {moved:?}"
    );
}

#[test]
fn a_lock_that_is_not_free_times_out_and_one_connection_reads() {
    MYSQL9.create(
        "busy",
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); CREATE TABLE held (id INT)",
    );
    let mut holder = MYSQL9.session("LOCK TABLES busy.held WRITE; SELECT 'held';");
    BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let job = Job::between(
        &format!("{}, scan.snapshot.lock-timeout: 1s", MYSQL9.keys()),
        "busy.t",
        "type: sqlite, path: out.db",
        "",
    );
    let outcome = job.run();
    holder.wait_with_output().unwrap();
    outcome.ends_with(0, &["one connection instead of 3", " 1 s"]);
    assert_eq!(job.sqlite("SELECT * FROM busy_t"), "1");
}

#[test]
fn chunks_have_even_row_counts_and_use_the_key() {
    let tables = [
        ("dense", "k INT PRIMARY KEY", "i"),
        ("skewed", "k BIGINT PRIMARY KEY", "IF(i < 1500, i, i * 1000000000000)"),
        ("composite", "a INT, k INT, PRIMARY KEY (a, k)", "i > 4400, i"),
        ("descending", "a INT, k INT, PRIMARY KEY (a, k DESC)", "i > 4400, i"),
        (
            "words",
            "k VARCHAR(60) PRIMARY KEY",
            "CONCAT(ELT(1 + i % 3, 'a', 'B', 'é'), SHA2(i, 224))",
        ),
        ("bytes", "k BINARY(28) PRIMARY KEY", "UNHEX(SHA2(i, 224))"),
    ];
    let sql = tables.map(|(name, columns, values)| {
        format!(
            "CREATE TABLE {name} ({columns}); {} ANALYZE TABLE {name};",
            fill(name, 4500, values)
        )
    });
    SOURCE.create("chunked", &sql.concat());
    SOURCE.user("chunker", &["SELECT ON chunked.*", "RELOAD ON *.*"]);
    SOURCE.sql("SET GLOBAL log_output = 'TABLE', slow_query_log = ON; TRUNCATE mysql.slow_log; SET GLOBAL long_query_time = 0");
    let source =
        format!("{}, scan.incremental.snapshot.chunk.size: 1000", SOURCE.keys_for("chunker"));
    let outcome = Job::between(&source, r"chunked.\.*", "type: sqlite, path: out.db", "").run();
    SOURCE.sql("SET GLOBAL slow_query_log = OFF, long_query_time = DEFAULT");
    assert_eq!(outcome.succeeds().json()["rows_read"], 27_000);
    for (name, ..) in tables {
        let chunks = SOURCE.sql(&format!(
            "SELECT GROUP_CONCAT(rows_sent ORDER BY rows_sent), MAX(rows_examined) FROM mysql.slow_log \
             WHERE user_host LIKE 'chunker%' AND rows_sent > 1 AND sql_text LIKE '%`chunked`.`{name}`%'"
        ));
        assert_eq!(chunks, "500,1000,1000,1000,1000\t1000", "{name}");
    }
}

#[test]
fn a_blocked_sink_stops_the_source_from_being_read() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, v LONGBLOB)";
    SOURCE.create("slow", &format!("{table}; {}", fill("t", 120, "i, REPEAT('x', 1000000)")));
    TARGET.create("slow", table);
    let mut holder = TARGET.session("BEGIN; INSERT INTO slow.t VALUES (1, ''); SELECT 'held';");
    BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let job = Job::new("slow.t", &TARGET.keys(), "pipeline: {}");
    let (mut child, mut log) = (job.start(&["run"]), String::new());
    let mut stderr = BufReader::new(child.stderr.as_mut().unwrap());
    while log.matches("info: read ").count() < 2 {
        assert_ne!(stderr.read_line(&mut log).unwrap(), 0, "{log}");
    }
    let read: usize =
        log.rsplit("info: read ").next().unwrap().split(' ').next().unwrap().parse().unwrap();
    holder.wait_with_output().unwrap();
    Outcome::from(child).succeeds();
    assert!((1..40).contains(&read), "{log}");
    assert_eq!(TARGET.sql("SELECT COUNT(*), SUM(LENGTH(v)) FROM slow.t"), "120\t120000000");
}

#[test]
fn missing_rights_and_tables_without_transactions_are_reported() {
    SOURCE.create(
        "rights",
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE old (id INT) ENGINE=MyISAM",
    );
    SOURCE.user("inserter", &["INSERT ON rights.t", "SELECT ON rights.old"]);
    let job = |tables| {
        Job::between(&SOURCE.keys_for("inserter"), tables, "type: sqlite, path: out.db", "")
    };
    job("rights.t").plan().refuses(&["may not read all of rights.t", "GRANT SELECT"]);
    job("rights.old").plan().ends_with(0, &["rights.old has no transactions"]);
}

/// `information_schema.PROCESSLIST` fails on such a statement.
#[test]
fn a_long_statement_keeps_it_from_locking_even_with_an_emoji() {
    MYSQL9.create("beside_emoji", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let mut session = MYSQL9.session("DO '😀', SLEEP(60);");
    let find = "SELECT ID FROM performance_schema.processlist WHERE TIME > 1 AND INFO LIKE 'DO %SLEEP(60)'";
    wait_until("the statement runs", || !MYSQL9.sql(find).is_empty());
    let source = format!("{}, scan.snapshot.lock-timeout: 1s", MYSQL9.keys());
    let job = Job::between(
        &source,
        "beside_emoji.t",
        "type: sqlite, path: out.db",
        "pipeline: { parallelism: 2 }",
    );
    let outcome = job.run();
    MYSQL9.sql(&format!("KILL {}", MYSQL9.sql(find)));
    session.wait().unwrap();
    assert_eq!(
        outcome.ends_with(0, &["a query has been running for over 1 s"]).json()["rows_written"],
        1
    );
}
