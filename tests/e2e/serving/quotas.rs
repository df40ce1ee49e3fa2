//! Quotas, and whose run comes next.

use std::time::Instant;

use super::*;

fn faulty(tenant: &Tenant, table: &str, fault: &str) {
    tenant.upload("faulty_transform");
    let rule = format!(
        "transform: [{{ source-table: {table}, component: faulty_transform, config: {fault}, limits: {{ memory: 3GB, timeout: 10min }} }}]"
    );
    tenant.save(fault, "snapshot", table, SQLITE, &rule);
}

#[test]
fn waiting_runs_are_taken_in_turns_among_tenants() {
    numbers("turns", 1);
    let hub = Hub::start(&["--max-runs=1"]);
    let (eager, modest) = (hub.tenant("eager", ""), hub.tenant("modest", ""));
    eager.save("block", "STREAMING", "turns.t", SQLITE, "");
    let block = eager.start("block");
    let mut queued = Vec::new();
    for (tenant, names) in [(&eager, &["e1", "e2", "e3", "e4"][..]), (&modest, &["m1", "m2"])] {
        for name in names {
            tenant.save(name, "snapshot", "turns.t", "type: values", "");
            queued.push((tenant, tenant.start(name)));
        }
    }
    eager.cli(&format!("runs cancel {}", queued.remove(1).1)).succeeds();
    eager.cli(&format!("runs cancel {block}")).succeeds();
    let mut ended =
        Vec::from_iter(queued.iter().map(|(tenant, id)| tenant.wait(id, is("finished"))));
    ended.sort_by_key(|run| text(&run["started_at"]).to_owned());
    assert_eq!(
        Vec::from_iter(ended.iter().map(|run| text(&run["pipeline"]))),
        ["m1", "e1", "m2", "e3", "e4"]
    );
    assert_eq!(eager.runs()[2]["attempts"], 0);
}

#[test]
fn a_tenant_that_hoards_memory_loses_its_run() {
    numbers("hoarded", 1);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "--memory-mb 400");
    faulty(&acme, "hoarded.t", "hoards");
    acme.cli("runs start hoards --wait").fails(&["memory quota of 400 MB"]);
}

/// A slow machine can only lower the figure.
#[test]
fn a_tenant_that_spins_gets_no_more_than_its_cpu_and_can_be_canceled() {
    numbers("spun", 1);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", "");
    faulty(&acme, "spun.t", "spins");
    let run = acme.start("spins");
    acme.wait(&run, |run| run["rows_read"] == 1);
    hub.cli("tenant update acme --cpu 0.1").succeeds();
    let used = || -> f64 {
        let metrics = http(&hub.url, "GET", "/metrics", Some(&acme.token), "").1;
        let line =
            text(&metrics).lines().find(|line| line.starts_with("millrace_tenant_cpu")).unwrap();
        line.rsplit(' ').next().unwrap().parse().unwrap()
    };
    let (started, before) = (Instant::now(), used());
    wait_until("it has used a second", || used() > before + 1.0);
    assert!(started.elapsed().as_secs_f64() > 4.0);
    let waiting = &acme.wait(&run, |run| run["waiting"].is_string())["waiting"];
    assert!(text(waiting).starts_with("waiting for the component `faulty_transform`"), "{waiting}");
    acme.cli(&format!("runs cancel {run}")).succeeds();
    acme.wait(&run, is("canceled"));
}

#[test]
fn uploads_and_requests_are_limited_for_each_tenant() {
    let hub = Hub::start(&[]);
    let (small, other) = (hub.tenant("small", "--upload-mb 1"), hub.tenant("other", ""));
    small.write("fits", vec![0; 1 << 20]);
    small.write("large", vec![0; 9 << 20]);
    small.cli("file upload fits").succeeds();
    small.cli("file upload large").refuses(&["quota of 1 MB"]);
    small.cli("component upload large").refuses(&["quota of 1 MB"]);
    hub.cli("tenant update small --requests-per-second 1").succeeds();
    let ask = |tenant: &Tenant| http(&hub.url, "GET", "/v1/whoami", Some(&tenant.token), "").0;
    assert!((0..50).any(|_| ask(&small) == 429));
    assert_eq!(ask(&other), 200);
    wait_until("it is served again", || ask(&small) == 200);
}

#[test]
fn a_tenant_that_fills_its_disk_loses_its_run_until_it_has_made_room() {
    SOURCE.create(
        "filling",
        &format!(
            "CREATE TABLE t (id INT PRIMARY KEY, text TEXT); {}",
            crate::harness::fill("t", 2000, "i, REPEAT('x', 8000)")
        ),
    );
    let hub = Hub::start(&[]);
    let (acme, other) = (hub.tenant("acme", "--disk-mb 2"), hub.tenant("other", ""));
    acme.write("large", vec![1; 3 << 20]);
    acme.cli("file upload large").refuses(&["disk quota of 2 MB"]);
    assert_eq!(acme.get("files"), serde_json::json!([]));

    // Every row is rejected, so only dead letters fill the disk.
    let rule = "transform: [{ source-table: filling.t, filter: '1 / (id - id) > 0' }]";
    acme.save("p", "STREAMING", "filling.t", &format!("{SQLITE}, on-error: dead-letter"), rule);
    acme.cli("runs start p --wait").fails(&["disk quota of 2 MB"]);
    assert!(acme.get("usage")["disk"]["state"].as_u64() > Some(2 << 20));
    for tenant in [&acme, &other] {
        tenant.save(
            "q",
            "snapshot",
            "filling.t",
            SQLITE,
            "transform: [{ source-table: filling.t, projection: id }]",
        );
    }
    acme.cli("runs start q --wait").fails(&["disk quota of 2 MB"]);
    other.cli("runs start q --wait").succeeds();
    acme.cli("pipeline delete p").succeeds();
    acme.cli("runs start q --wait").succeeds();
}
