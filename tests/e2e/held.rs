//! Transactions that are held back until their end, and are too large for memory.

use crate::harness::*;

#[test]
fn each_kind_is_spilled_and_comes_back_whole() {
    MYSQL80.create("held", "CREATE TABLE t (id INT PRIMARY KEY, v LONGTEXT)");
    let job = Job::following(&MYSQL80.keys(), "held.t", &Sink::Sqlite.keys(), "");
    job.run().succeeds();
    // 40 MB, of which one row has more than a packet holds.
    let rows = |first: u32| {
        fill("t", 200, &format!("{first} + i, REPEAT(MD5(i), IF(i = 7, 600000, 3000))"))
    };
    MYSQL80.sql(&format!(
        "USE held; BEGIN; INSERT INTO t VALUES (1, 'a'); SAVEPOINT a; {} SAVEPOINT b; DELETE FROM t WHERE id > 1100; \
         ROLLBACK TO b; INSERT INTO t VALUES (2, 'b'); COMMIT; \
         XA START 'held'; {} XA END 'held'; XA PREPARE 'held'; XA COMMIT 'held'; \
         SET binlog_transaction_compression = ON; BEGIN; SAVEPOINT a; {} DELETE FROM t WHERE id % 3 = 0; COMMIT",
        rows(1000),
        rows(2000),
        rows(3000)
    ));
    job.run().succeeds();
    let summary = "SELECT id, LENGTH(v), SUBSTR(v, 1, 9) FROM";
    assert_eq!(
        job.sqlite(&format!("{summary} held_t ORDER BY id")),
        MYSQL80.sql(&format!("{summary} held.t ORDER BY id"))
    );
}
