//! What a new user meets first: `init`, the schema, completions, and the examples in the docs.

use std::process::Command;

use crate::harness::*;

fn init(job: &Job, file: &str, answers: &str) -> Outcome {
    let mut command = Command::new(binary());
    Outcome::of(command.args(["init", file]).current_dir(job.path("")), answers)
}

#[test]
fn init_writes_a_file_that_runs() {
    SOURCE.create("begun", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    SOURCE.sql("DROP USER IF EXISTS `no`; CREATE USER `no` IDENTIFIED BY 'a: #b'; GRANT ALL ON *.* TO `no`");
    SOURCE.drop("begun_copy");
    let (job, port) = (Job::from_file("").with_variable("SOURCE_PASSWORD", "a: #b"), SOURCE.port());
    let source = format!("\n{port}\nno\n\nbegun.\\.*\n");
    init(&job, "job.yaml", "").refuses(&["exists already"]);
    init(&job, "a.yaml", &source).refuses(&["no valid answer to `type"]);
    init(&job, "a.yaml", "\n\n\n\nbegun.*\n").refuses(&[r"`begun.\.*`"]);
    assert!(
        init(&job, "a.yaml", &format!("{source}sq\nout.db\n\n"))
            .succeeds()
            .stdout
            .contains("export SOURCE_PASSWORD=")
    );
    job.step("run a.yaml").succeeds();
    job.assert_output_equals("sqlite", SOURCE, "begun");
    init(
        &job,
        "b.yaml",
        &format!("{source}mysql\r\n\r\n{port}\r\n\r\nno\r\nbegun_copy\r\nsnapshot\r\n"),
    )
    .succeeds();
    job.step("run b.yaml").succeeds();
    assert_eq!(SOURCE.sql("SELECT SUM(id) FROM begun_copy.t"), "3");
}

#[test]
fn init_looks_at_the_source_and_ends_with_a_plan() {
    SOURCE.create("looked_at", "CREATE TABLE `my people` (id INT PRIMARY KEY, eMail VARCHAR(30), has_email BOOL, address_id INT, birth_date DATE, \
low VARCHAR(30) AS (LOWER(eMail)), doc JSON); INSERT INTO `my people` VALUES (1, 'Ann@x', 1, 2, '1990-01-02', DEFAULT, '[]')");
    SOURCE.user("looker", &["SELECT ON looked_at.*"]);
    psql("DROP SCHEMA IF EXISTS looked_at CASCADE");
    let job = Job::from_file("").with_variable("MASK_KEY", "it's a key");
    let answers = format!(
        "\n{}\nlooker\nno\n\npostgres\n\n{}\n\nno\n\n\n\nno\n\n\nyes\nsqlite\n\n",
        SOURCE.port(),
        variable("POSTGRES_PORT")
    );
    let told = [
        "looked_at has my people",
        "must change on the source's server",
        "GRANT REPLICATION SLAVE",
        "looked_at.my people: eMail, birth_date, low\n",
    ];
    assert!(init(&job, "a.yaml", &answers).refuses(&told).stdout.contains("its plan fails"));
    SOURCE.sql("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO looker");
    let file = format!("{}.yaml", job.name());
    assert!(
        init(&job, &file, &answers)
            .succeeds()
            .stdout
            .contains("its plan passes. Next:\n  export MASK_KEY=")
    );
    job.step(&format!("run {file}")).succeeds();
    let masked = Job::new(
        "looked_at.my people",
        &Sink::Sqlite.keys(),
        &rule(
            "transform",
            r"'looked_at.\.*'",
            "mask",
            "config: { columns: [eMail, low], key: \"it's a key\" }",
        ),
    );
    masked.run().succeeds();
    let row = psql(
        r#"SELECT "eMail", has_email, jsonb_typeof(doc), length(birth_date) FROM looked_at."my people""#,
    );
    assert_eq!(
        row,
        format!("{} t array 32", masked.sqlite("SELECT eMail FROM `looked_at_my people`"))
    );
    assert!(job.path("copy.db").exists());
}

#[test]
fn bash_completes_commands_and_flags() {
    let job = Job::from_file("");
    job.write("script", job.step("completions bash").succeeds().stdout);
    let script = r#". ./script; COMP_WORDS=(millrace run --wo); COMP_CWORD=2; _millrace millrace --wo run; echo "${COMPREPLY[@]}""#;
    let output =
        Command::new("bash").args(["-c", script]).current_dir(job.path("")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "--worker");
}

#[test]
fn the_shipped_schema_is_the_binarys() {
    let shipped = std::fs::read_to_string(repository().join("docs/pipeline.schema.json")).unwrap();
    let printed = Job::from_file("").step("schema").succeeds().stdout;
    assert!(shipped == printed, "run `millrace schema > docs/pipeline.schema.json`");

    let schema: serde_json::Value = serde_json::from_str(&shipped).unwrap();
    let sections = schema["definitions"].as_object().unwrap().values();
    let sinks =
        schema["definitions"]["sink"]["allOf"].as_array().unwrap().iter().map(|sink| &sink["then"]);
    for section in sections.chain(sinks).chain([&schema]) {
        let keys = ["properties", "patternProperties"]
            .into_iter()
            .filter_map(|list| section[list].as_object());
        for (key, property) in keys.flatten().filter(|(_, property)| **property != true) {
            assert!(property["description"].is_string(), "no keys.txt explains `{key}`");
        }
    }
}

#[test]
fn the_docs_examples_fit_the_schema_and_run() {
    MYSQL9.sql(&std::fs::read_to_string(repository().join("tests/manual.sql")).unwrap());
    let orders = "CREATE TABLE orders (id int PRIMARY KEY, due date); INSERT INTO orders VALUES (1, '2030-01-01')";
    let output = Command::new(repository().join(".tools/python/bin/python"))
        .arg("tests/manual.py")
        .env("SHOP_DATABASE", crate::harness::Cluster::newest().create("manual", orders).name)
        .current_dir(repository())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Follows the page from top to bottom. Each command must print the lines that are shown below it.
#[test]
fn the_tutorial_works_as_written() {
    SOURCE.sql("DROP DATABASE IF EXISTS bookshop; DROP USER IF EXISTS copier");
    let page = std::fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
    let (job, mut exports, mut checked_lines) = (Job::from_file(""), String::new(), 0);
    let path = format!("{}:{}", repository().join("target/debug").display(), variable("PATH"));
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sql", statements) => drop(SOURCE.sql(statements)),
            ("yaml", file) => {
                job.write("books.yaml", file.replace("3306", &SOURCE.port().to_string()))
            }
            ("console", session) => {
                for step in session.split("$ ").skip(1) {
                    let (line, shown) = step.split_once('\n').unwrap();
                    if line.starts_with("export ") {
                        exports += &format!("{line}\n");
                    }
                    let mut command = Command::new("bash");
                    command
                        .args(["-c", &format!("{exports}{line}")])
                        .env("PATH", &path)
                        .current_dir(job.path(""));
                    let printed = Outcome::of(&mut command, "").succeeds().stdout;
                    if line.starts_with("sqlite3") {
                        assert_eq!(printed, shown);
                    }
                    for expected in shown.lines() {
                        assert!(
                            printed.lines().any(|actual| actual == expected),
                            "{line}: no `{expected}` in\n{printed}"
                        );
                        checked_lines += 1;
                    }
                }
            }
            (language, _) => panic!("a block of `{language}`"),
        }
    }
    assert!(checked_lines > 10);
}
