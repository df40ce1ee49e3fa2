//! Percona Toolkit's own programs against a job that streams. `./dev percona` runs this.

use std::process::Command;

use crate::harness::*;

fn run_tool(program: &str, arguments: &[&str], table: &str) {
    let mut tool = Command::new(program);
    tool.args(["--no-version-check", "--recursion-method=none", "--chunk-size=500"])
        .args(arguments);
    Outcome::of(tool.arg(format!("h=127.0.0.1,P={},u=root{table}", SOURCE.port())), "").succeeds();
}

#[test]
#[ignore = "needs Percona Toolkit"]
fn checksums_change_nothing_and_an_online_schema_change_is_followed() {
    SOURCE.create(
        "toolkit",
        &format!(
            "CREATE TABLE item (id INT PRIMARY KEY, v INT); {} \
             CREATE TABLE part (id INT PRIMARY KEY, item INT, FOREIGN KEY (item) REFERENCES item (id) ON DELETE CASCADE); {}",
            fill("item", 3000, "i, i"),
            fill("part", 3000, "i, i")
        ),
    );
    TARGET.drop("toolkit");
    let pipeline = "pipeline: { schema.change.behavior: evolve }";
    let job = Job::following(&SOURCE.keys(), r"toolkit.\.*", &TARGET.keys(), pipeline);
    let mut stream = job.stream();
    stream.wait_until_equal(TARGET, SOURCE, "toolkit");
    run_tool("pt-table-checksum", &["--databases=toolkit", "--no-check-binlog-format"], "");
    assert_eq!(SOURCE.sql("SELECT SUM(this_cnt) FROM percona.checksums"), "6000");
    SOURCE.sql("DELETE FROM toolkit.item WHERE id = 1");
    stream.wait_until_equal(TARGET, SOURCE, "toolkit");
    let stderr = stream.stop().succeeds().stderr;
    assert!(!stderr.contains("warning"), "{stderr}");

    let mut stream = job.stream();
    for (id, table, method) in [
        (2, "item", "rebuild_constraints"),
        (3, "item", "rebuild_constraints"),
        (4, "part", "none"),
    ] {
        let (alter, method) = (
            format!("--alter=ADD c{id} INT DEFAULT {id}"),
            format!("--alter-foreign-keys-method={method}"),
        );
        run_tool(
            "pt-online-schema-change",
            &["--execute", "--force", &alter, &method],
            &format!(",D=toolkit,t={table}"),
        );
        SOURCE.sql(&format!("DELETE FROM toolkit.item WHERE id = {id}"));
        let rows = |server: Server| server.try_sql("TABLE toolkit.item; TABLE toolkit.part");
        stream.wait_until("the rows are equal", || rows(TARGET) == rows(SOURCE));
    }
    stream.stop().succeeds();
    assert_eq!(TARGET.sql("SELECT MIN(id), MAX(c4) FROM toolkit.part"), "5\t4");
}
