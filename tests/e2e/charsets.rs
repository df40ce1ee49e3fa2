//! Text in every character set, and bytes that do not survive conversion.

use crate::harness::*;

#[test]
fn every_character_set_decodes_and_encodes_as_the_server_does() {
    let charsets = SOURCE.sql("SELECT CHARACTER_SET_NAME FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME <> 'binary'");
    let columns: Vec<_> =
        charsets.lines().map(|name| format!("c_{name} VARCHAR(20) CHARSET {name}")).collect();
    // A sample of code points from every script; what a character set lacks becomes `?`.
    let character = "CHAR(IF(i < 1500, i, IF(i < 2500, (i - 1500) * 55, 0xE000 + (i - 2500) * 2000)) USING utf32)";
    let values: Vec<_> = charsets
        .lines()
        .map(|name| format!("CONCAT('<', CONVERT({character} USING {name}), '>')"))
        .collect();
    let fill = fill("t", 3000, &format!("i, {}", values.join(", ")));
    SOURCE.create(
        "charsets",
        &format!(
            "SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, {}); {fill}",
            columns.join(", ")
        ),
    );

    let job = Job::new("charsets.t", "type: parquet, path: lake", "");
    job.run().succeeds();
    job.assert_output_equals("parquet", SOURCE, "charsets");

    let rule =
        format!("transform: [{{ source-table: charsets.t, component: {} }}]", guest("passthrough"));
    for (target, rule) in [(TARGET, ""), (MYSQL80, ""), (TARGET, &rule)] {
        target.drop("charsets");
        Job::new("charsets.t", &target.keys(), rule).run().succeeds();
        if rule.is_empty() {
            target.assert_equals(SOURCE, "charsets");
        } else {
            // Where two codes share a character, the way through Unicode keeps only the character.
            let texts: Vec<_> = charsets
                .lines()
                .map(|name| format!("HEX(CONVERT(c_{name} USING utf8mb4))"))
                .collect();
            let query = format!("SELECT {} FROM charsets.t ORDER BY id", texts.join(", "));
            assert!(target.sql(&query) == SOURCE.sql(&query));
        }
    }
}

#[test]
fn bytes_without_a_character_reach_mysql_and_stop_other_sinks() {
    SOURCE.create(
        "unmapped",
        "SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, twins VARCHAR(9) CHARSET cp932, gap VARCHAR(9) CHARSET cp1250);
         INSERT INTO t VALUES (1, x'ED40FA5C', 'a'), (2, 'b', x'618162')",
    );
    TARGET.drop("unmapped");
    Job::new("unmapped.t", &TARGET.keys(), "").run().succeeds();
    assert_eq!(
        TARGET.sql("SELECT HEX(twins), HEX(gap) FROM unmapped.t"),
        "ED40FA5C\t61\n62\t618162"
    );

    let job = Job::new("unmapped.t", "type: sqlite, path: out.db", "");
    job.run().fails(&["unmapped.t.gap holds x'618162' (id = 2)", "unmapped-text: replace"]);
    job.edit("parallelism: 3", "unmapped-text: replace");
    assert_eq!(job.run().succeeds().json()["sources"][0]["altered_values"], 1);
    assert_eq!(job.sqlite("SELECT twins, gap FROM unmapped_t"), "纊纊\ta\nb\ta\u{FFFD}b");
}

#[test]
fn a_label_that_stands_for_two_values_stops_the_job() {
    SOURCE.create("blank", "SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, e ENUM('', 'a')); INSERT INTO t VALUES (1, ''), (2, 'refused')");
    Job::new("blank.t", "type: sqlite, path: out.db", "")
        .run()
        .fails(&["blank.t.e holds", "(id = 2)"]);
}
