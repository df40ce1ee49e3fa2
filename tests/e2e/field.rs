//! Each file in `tests/field`: servers and sessions as people have them.
//!
//! | Header line | Means |
//! |---|---|
//! | `-- @server KIND OPTION...` | The source is `8.4`, `5.7` or `mariadb`, with these options |
//! | `-- @rights LIST` | The job's user has only these |
//! | `-- @behaviour default` | `schema.change.behavior` is left out, and not `evolve` |
//! | `-- @refusal allowed` | The second run may stop |

use crate::harness::*;

fn follow(case: &Case, source: Server) {
    let database = format!("field_{}", case.name);
    source.drop("tools");
    source.drop("elsewhere");
    case.create(source, &database);
    TARGET.drop(&database);
    source.user("field", &[&format!("{} ON *.*", case.header("rights").unwrap_or("ALL"))]);
    let job =
        Job::following(&source.keys_for("field"), &format!(r"{database}.\.*"), &TARGET.keys(), "");
    if case.header("behaviour").is_none() {
        job.edit("BATCH", "BATCH, schema.change.behavior: evolve");
    }
    job.run().succeeds();
    TARGET.assert_prints_as(source, &database);
    case.change(source, &database);
    if case.header("refusal").is_some() {
        job.run().refuses(&["--resnapshot all"]);
        job.run_with(&["--resnapshot", "all"]).succeeds();
    }
    job.run().succeeds();
    TARGET.assert_prints_as(source, &database);
}

fn cases_for(kind: &str) -> Vec<Case> {
    let is_for = |case: &Case| case.header("server").unwrap_or("8.4").starts_with(kind);
    let cases = Vec::from_iter(Case::all_in("tests/field").filter(is_for));
    assert!(!cases.is_empty());
    cases
}

#[test]
fn on_mysql_84() {
    let _turn = Server::reserve();
    for case in cases_for("8.4") {
        let options = case.header("server").unwrap_or_default();
        if options.contains("--gtid-mode=OFF") {
            follow(&case, NO_GTIDS);
            continue;
        }
        let settings = options.split(" --").skip(1).map(|option| option.replace('-', "_"));
        let settings = Vec::from_iter(settings);
        for setting in &settings {
            RESTORED.sql(&format!("SET GLOBAL {setting}"));
        }
        follow(&case, RESTORED);
        for (name, _) in settings.iter().filter_map(|setting| setting.split_once('=')) {
            RESTORED.sql(&format!("SET GLOBAL {name} = DEFAULT"));
        }
    }
}

#[test]
fn on_mysql_57() {
    cases_for("5.7").iter().for_each(|case| follow(case, MYSQL57));
}

#[test]
#[ignore = "needs MariaDB"]
fn on_mariadb() {
    let _turn = Server::reserve();
    cases_for("mariadb").iter().for_each(|case| follow(case, MARIADB));
}
