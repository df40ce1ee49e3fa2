//! Every route, tried by those who have no right to it.

use serde_json::json;

use super::*;

const PUBLIC: [&str; 4] = ["/healthz", "/readyz", "/v3/info", "/v3/api_versions"];

#[test]
fn no_route_shows_or_changes_anything_without_the_tenants_own_token() {
    numbers("private", 1);
    let hub = Hub::start(&[]);
    let (victim, _) = (hub.tenant("victim", ""), hub.tenant("other", ""));
    let (stranger, reader) = (hub.token("other", "admin"), hub.token("victim", "read"));
    let revoked = hub.cli("token create gone --role admin --tenant victim").succeeds().json();
    hub.cli(&format!("token revoke {}", text(&revoked["id"]))).succeeds();
    victim.cli(&format!("component upload {} --name jewel", guest("passthrough"))).succeeds();
    victim.cli("connection save jewel --type mysql hostname=gemstone username=u").succeeds();
    victim.cli("file upload job.yaml --name jewel").succeeds();
    victim.save("jewel", "snapshot", "private.t", SQLITE, "# gemstone");
    victim.cli("schedule set jewel --cron 0~0~29~2~*").succeeds();
    victim.save("gemstone", "STREAMING", "private.t", "type: sqlite, path: other.db", "");
    let run = victim.start("gemstone");
    victim.wait(&run, follows_the_log);
    let request =
        |method, path: &str, body: &str| http(&hub.url, method, path, Some(&victim.token), body).1;
    let session = request("POST", "/v3/sessions", r#"{"properties": {"name": "gemstone"}}"#);
    let session = text(&session["sessionHandle"]);
    let operation = request(
        "POST",
        &format!("/v3/sessions/{session}/statements"),
        &format!(r#"{{"statement": "DESC JOB '{run}'"}}"#),
    );
    let token_id = request("GET", "/v1/whoami", "");
    let everything = || {
        let kinds = [
            "",
            "/components",
            "/connections",
            "/files",
            "/pipelines",
            "/schedules",
            "/notifications",
            "/audit",
        ];
        let paths = kinds
            .iter()
            .map(|kind| format!("/v1/tenants/victim{kind}"))
            .chain(["/v1/tokens".into(), "/v1/audit".into()]);
        let stored =
            Vec::from_iter(paths.map(|path| http(&hub.url, "GET", &path, Some(&hub.admin), "")));
        let operation = request(
            "GET",
            &format!(
                "/v3/sessions/{session}/operations/{}/status",
                text(&operation["operationHandle"])
            ),
            "",
        );
        (stored, Vec::from_iter(victim.runs().iter().map(|run| run["state"].clone())), operation)
    };
    let (before, document, mut tried) =
        (everything(), http(&hub.url, "GET", "/openapi.json", None, "").1, 0);

    for (route, methods) in document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(route, _)| !PUBLIC.contains(&route.as_str()))
    {
        let path = route
            .replace("{tenant}", "victim")
            .replace("{name}", "jewel")
            .replace("{identifier}", "jewel")
            .replace("{id}", if route.contains("tokens") { text(&token_id["id"]) } else { &run })
            .replace("{session_handle}", session)
            .replace("{operation_handle}", text(&operation["operationHandle"]))
            .replace("{token}", "0");
        assert!(!path.contains('{'), "{path}");
        let body = match route.rsplit('/').find(|part| !part.starts_with('{')).unwrap() {
            "pipelines" | "check" => {
                json!({ "text": "source: { connection: shop, tables: a.b }\nsink: { type: values }" })
            }
            "connections" => json!({ "type": "variables", "settings": {} }),
            "runs" => json!({ "pipeline": "jewel" }),
            "schedules" => json!({ "freshness": "1s" }),
            "notifications" => json!({ "url": format!("http://127.0.0.1:{}/", SOURCE.port()) }),
            "tokens" => json!({ "name": "mine", "role": "admin", "tenant": "victim" }),
            "sessions" => json!({ "millrace.tenant": "victim" }),
            "statements" => json!({ "statement": format!("STOP JOB '{run}'") }),
            _ => json!({}),
        };
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let ask = |path: &str, token| http(&hub.url, &method, path, token, &body.to_string());
            for token in [None, Some("mr_0"), Some(text(&revoked["token"]))] {
                let (status, answer) = ask(&path, token);
                assert!(
                    status == 401 && !answer.to_string().contains("gemstone"),
                    "{method} {path}: {status} {answer}"
                );
            }
            let (status, answer) = ask(&path, Some(&stranger));
            let is_about_the_caller = path == "/v1/sign-in"
                || method == "GET"
                    && [
                        "/v1/tenants",
                        "/v1/tokens",
                        "/v1/whoami",
                        "/v1/connection-types",
                        "/v1/pipeline-schema",
                        "/metrics",
                    ]
                    .contains(&&*path);
            assert!(
                if is_about_the_caller {
                    !answer.to_string().contains("victim")
                } else {
                    [403, 404].contains(&status)
                },
                "{method} {path}: {status} {answer}"
            );
            if path.starts_with("/v1/tenants/") {
                let (absent_status, absent) =
                    ask(&path.replace("victim", "nobody"), Some(&stranger));
                assert_eq!(
                    (status, answer.to_string()),
                    (absent_status, absent.to_string().replace("nobody", "victim"))
                );
            }
            // Its own tenant has no such run either.
            if path.contains(&run) {
                assert_eq!(
                    ask(&path.replace("victim", "other"), Some(&stranger)).0,
                    404,
                    "{method} {path}"
                );
            }
            let is_of_a_session = path.starts_with("/v3")
                && !path.ends_with("refresh")
                && !path.ends_with("statements");
            if method != "GET" && !is_of_a_session && path != "/v1/sign-in"
                || ["audit", "rejected", "deletion", "tokens"].iter().any(|end| path.ends_with(end))
            {
                assert_eq!(ask(&path, Some(&reader)).0, 403, "{method} {path}");
            } else if method == "GET" && path.starts_with("/v1/tenants/") {
                let (status, answer) = ask(&path, Some(&reader));
                assert!(
                    status == 200 && !answer.to_string().contains("# gemstone"),
                    "{path}: {answer}"
                );
            }
            tried += 1;
        }
    }
    assert!(tried > 65, "{tried}");
    assert_eq!(everything(), before);
}

#[test]
fn a_removed_tenant_leaves_nothing_to_its_namesake() {
    let hub = Hub::start(&[]);
    let first = hub.tenant("acme", "");
    first.cli("file upload job.yaml").succeeds();
    hub.cli("tenant create acme").refuses(&["exists already"]);
    hub.cli("tenant create ..%2f").refuses(&["cannot be the name"]);
    hub.cli("tenant delete acme").succeeds();
    hub.cli("tenant create acme").succeeds();
    first.cli("connection list").refuses(&["revoked"]);
    for kind in ["connection", "file", "token"] {
        assert_eq!(hub.cli(&format!("{kind} list --tenant acme")).succeeds().json(), json!([]));
    }
    let admin = hub.cli("token list").succeeds().json();
    hub.cli(&format!("token revoke {}", text(&admin[0]["id"]))).refuses(&["last admin token"]);
}
