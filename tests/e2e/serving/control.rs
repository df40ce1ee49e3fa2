//! Reloading, pausing and retrying on a server, and a pipeline's versions.

use serde_json::{Value, json};

use super::{SQLITE, follows_the_log, is, numbers, text};
use crate::harness::{Hub, SOURCE, files_in, http, repository, wait_until};

#[test]
fn a_saved_mask_is_said_not_to_run_until_the_run_is_reloaded() {
    numbers("remasked", 3);
    let mut hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    let save = |rules: &str| acme.save("p", "STREAMING", "remasked.t", SQLITE, rules);
    let state = || {
        let status = &acme.get("overview")[0];
        (status["run"]["version"].clone(), status["pending_changes"].clone())
    };
    save("");
    let (run, reader) = (acme.start("p"), hub.reader(&acme));
    acme.wait(&run, follows_the_log);
    save("transform: [{ source-table: remasked.t, projection: 'id, emial' }]");
    acme.cli(&format!("runs reload {run}")).refuses(&["`emial`"]);
    save(r#"transform: [{ source-table: remasked.t, projection: "id, 'hidden' AS email" }]"#);
    assert_eq!(state(), (json!(1), json!(["version 3 of the pipeline"])));
    // The targets are those of the version that runs.
    assert_eq!(
        acme.cli("runs start p --action verify --wait").succeeds().json()["result"]["equal"],
        3
    );

    acme.cli(&format!("runs reload {run}")).succeeds();
    wait_until("the old rows are masked", || {
        reader.sqlite("SELECT DISTINCT email FROM remasked_t") == "hidden"
    });
    assert_eq!(state(), (json!(3), json!([])));

    acme.cli(&format!("runs pause {run}")).succeeds();
    acme.wait(&run, is("paused"));
    hub.restart("-KILL", || drop(SOURCE.sql("INSERT INTO remasked.t VALUES (4, 'clear')")));
    let verified = acme.cli("runs start p --action verify --wait").succeeds().json();
    assert!(text(&verified["summary"]).contains("Not compared: 1 changed"), "{verified}");
    acme.cli("runs start p").refuses(&["has a paused run"]);
    assert_eq!(reader.sqlite("SELECT COUNT(*) FROM remasked_t"), "3");
    acme.cli(&format!("runs resume {run}")).succeeds();
    wait_until("the row has come", || {
        reader.sqlite("SELECT email FROM remasked_t WHERE id = 4") == "hidden"
    });
}

#[test]
fn a_rejected_row_is_listed_until_it_has_arrived() {
    numbers("settled", 250);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    let rule = "transform: [{ source-table: settled.t, projection: 'id, 6 / (CHAR_LENGTH(email) - 4) AS n' }]";
    acme.save("p", "BATCH", "settled.t", &format!("{SQLITE}, on-error: dead-letter"), rule);
    let listed = |query: &str| -> Vec<u32> {
        let found = acme.get(&format!("pipelines/p/rejected?{query}"));
        let ids = found["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| text(&row["values"]["id"]).parse().unwrap());
        ids.collect()
    };
    acme.cli("runs start p --wait").succeeds();
    assert_eq!([listed(""), listed("after=100")].concat(), Vec::from_iter(100..=250));
    assert_eq!((listed("search=U123"), listed("table=other.t")), (vec![123], vec![]));
    acme.cli("runs start p --action retry --wait").ends_with(3, &[]);
    assert_eq!(listed("limit=1000").len(), 151);

    SOURCE.sql("UPDATE settled.t SET email = 'mended' WHERE id < 248; DELETE FROM settled.t WHERE id = 248");
    acme.cli("runs start p --wait").succeeds();
    assert_eq!(listed(""), [249, 250]);
    assert_eq!(hub.reader(&acme).sqlite("SELECT COUNT(*), MAX(id) FROM settled_t"), "247\t247");
    assert!(acme.get("pipelines/p/deletion").to_string().contains("rejected rows (2)"));
    let actions = |query: &str| {
        Value::from_iter(
            acme.get(query).as_array().unwrap().iter().map(|run| run["action"].clone()),
        )
    };
    assert_eq!(actions("runs?state=failed&limit=1"), json!(["retry"]));
    assert_eq!(actions("runs?pipeline=other"), json!([]));
}

#[test]
fn a_save_over_somebody_elses_is_refused() {
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    let save = |tables: &str, base_version: u32| {
        let text =
            format!("source: {{ connection: shop, tables: {tables} }}\nsink: {{ type: values }}");
        acme.send("PUT", "pipelines/p", json!({ "text": text, "base_version": base_version })).0
    };
    assert_eq!(
        [save("a.a", 0), save("a.b", 0), save("a.c", 1), save("a.d", 1)],
        [200, 409, 200, 409]
    );
    let versions = acme.get("pipelines/p/versions");
    assert!(
        text(&versions[0]["text"]).contains("a.c") && text(&versions[1]["text"]).contains("a.a")
    );
    assert!(text(&versions[0]["saved_by"]).starts_with("write ("));
    assert_eq!(acme.get("connections/shop/dependents"), json!(["p"]));
    acme.cli("pipeline delete p").succeeds();
    assert_eq!([save("a.e", 2), save("a.f", 0)], [409, 200]);
    assert_eq!(acme.get("pipelines/p/versions").as_array().unwrap().len(), 1);
}

#[test]
fn a_sign_in_ends_with_its_token_and_cannot_prolong_itself() {
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    let ask = |method, path, secret: &str| http(&hub.url, method, path, Some(secret), "");
    let [first, second] =
        [(); 2].map(|()| text(&ask("POST", "/v1/sign-in", &acme.token).1["secret"]).to_owned());
    assert_eq!(ask("POST", "/v1/sign-in", &first).0, 403);
    assert_eq!(ask("DELETE", "/v1/sign-in", &first).0, 204);
    let [(ended, _), (_, token)] = [&first, &second].map(|secret| ask("GET", "/v1/whoami", secret));
    assert_eq!((ended, &token["role"]), (401, &json!("write")));
    hub.cli(&format!("token revoke {}", text(&token["id"]))).succeeds();
    assert_eq!(ask("GET", "/v1/whoami", &second).0, 401);
}

#[test]
fn a_script_is_uploaded_as_it_is_tried_on_a_sample_and_run() {
    SOURCE.create(
        "scripted_upload",
        "CREATE TABLE t (id INT PRIMARY KEY, email TEXT); INSERT INTO t VALUES (1, 'a@B.org')",
    );
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    // Compiling an interpreter takes long, so the tenant gets what other tests have compiled.
    let cache = hub.home.path("data/tenants/acme/cache");
    std::fs::create_dir_all(&cache).unwrap();
    for file in files_in(&repository().join("target/component-cache")) {
        let _ = std::fs::hard_link(&file, cache.join(file.file_name().unwrap()));
    }
    for script in ["domain_by_column.py", "domain_by_column.ts"] {
        let path = repository().join("examples/scripts").join(script);
        acme.cli(&format!("component upload {}", path.display())).succeeds();
        let sample = json!({ "sample": "email\nAda@Example.com\nnobody" });
        let (_, report) = acme.send("POST", &format!("components/{script}/test"), sample);
        assert_eq!(
            report["rows"][0]["output"],
            json!([["Ada@Example.com", "example.com"]]),
            "{report}"
        );
        assert!(text(&report["rows"][1]["rejected"]).contains("no @"));
    }
    acme.save(
        "p",
        "snapshot",
        "scripted_upload.t",
        SQLITE,
        "transform: [{ source-table: scripted_upload.t, component: domain_by_column.ts }]",
    );
    acme.cli("runs start p --wait").succeeds();
    assert_eq!(hub.reader(&acme).sqlite("SELECT domain FROM scripted_upload_t"), "b.org");
    // An upload brings no other file, and gets none of the server's.
    acme.write("needy.ts", "import key from '../../../../secret.key'; throw key;");
    acme.cli("component upload needy.ts").refuses(&["secret.key` is not part of this script"]);
}
