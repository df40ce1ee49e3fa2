//! The pipeline file, and the commands beside `run`.

use super::*;
use crate::harness::Hub;

/// Tables with each kind of key, which a split and a backfill must cut.
const SHOP: &str = r#"CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE named (name text COLLATE "und-x-icu", day date, PRIMARY KEY (name, day));
    CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO t SELECT n, n FROM generate_series(1, 3000) n;
    INSERT INTO named SELECT translate(md5(n::text), 'abc', 'AÉ_'), '2024-01-01' FROM generate_series(1, 3000) n; INSERT INTO bag SELECT n % 7 FROM t; ANALYZE;"#;
const CHANGES: &str = "UPDATE t SET n = -n WHERE id % 7 = 0; DELETE FROM named WHERE name LIKE '%1'; DELETE FROM bag WHERE n = 1; INSERT INTO bag VALUES (9)";

#[test]
fn flink_cdcs_file_runs_and_each_option_is_honoured_reported_or_refused() {
    let source = Cluster::newest().create(
        "flink",
        &format!(
            r#"{NUMBERS} CREATE SCHEMA "Other"; CREATE TABLE "Other"."Left" (id int PRIMARY KEY)"#
        ),
    );
    let (name, port) = (&source.name, &source.port);
    let job = Job::from_file(format!(
        r"source:
  type: postgres
  name: Postgres Source
  hostname: 127.0.0.1
  port: {port}
  username: postgres
  tables: {name}.\.*.\.*
  tables.exclude: {name}.Other.Left
  decoding.plugin.name: pgoutput
  slot.name: {name}
  table-id.include-database: true
  heartbeat.interval: 30s
  jdbc.properties.sslmode: disable
  debezium.publication.name: Flink's
transform:
  - source-table: {name}.public.t
    projection: id, __namespace_name__ AS db, __schema_name__ AS space
    filter: id = 1
sink: {{ type: sqlite, path: out.db }}
pipeline: {{ execution.runtime-mode: BATCH }}
"
    ));
    job.run().ends_with(0, &["`heartbeat.interval` is not needed"]);
    assert_eq!(job.sqlite("SELECT * FROM public_t"), format!("1\t{name}\tpublic"));
    assert_eq!(source.sql("SELECT pubname, tablename FROM pg_publication_tables"), "Flink's t");
    let text = job.text();
    for (from, to, words) in [
        (r".\.*.\.*", r".\.*", "must have the form `database.schema.table`"),
        (".Other.Left", "2.Other.Left", "does not begin with the job's database"),
        ("type: postgres", "type: postgresql", "there is no source of this `type`"),
        ("slot.name: ", "slot.name: My-", "lower-case letters, digits and `_`"),
        (
            "heartbeat.interval: 30s",
            "scan.startup.mode: earliest-offset",
            "keeps only the log that a slot holds back",
        ),
        ("heartbeat.interval: 30s", "debezium.decimal.handling.mode: double", "cannot be honoured"),
        ("heartbeat.interval: 30s", "types.as-text: money", "`timestamptz`"),
    ] {
        job.write("job.yaml", text.replace(from, to));
        job.plan().refuses(&[words]);
    }
}

#[test]
fn a_seatunnel_job_is_imported_and_runs() {
    let source = Cluster::newest()
        .create("tunnel", &format!("{NUMBERS} CREATE TABLE other (id int PRIMARY KEY)"));
    let (target, name) = (source.new_target(), &source.name);
    let job = Job::from_file(format!(
        r#"env {{ job.mode = BATCH }}
        source {{ Postgres-CDC {{ url = "jdbc:postgresql://127.0.0.1:{}/{name}", username = postgres, database-names = [{name}], schema-names = [public],
          table-names = ["{name}.public.t"], slot.name = {name} }} }}
        transform {{ Filter {{ table_transform = [{{ table_path = "{name}.public.t", exclude_fields = [n] }}] }} }}
        sink {{ Jdbc {{ url = "jdbc:postgresql://127.0.0.1:{}/postgres", user = postgres, database = "${{database_name}}", table = "${{schema_name}}.ods_${{table_name}}" }} }}"#,
        source.port, target.port
    ));
    job.write("job.yaml", job.command(&["import"]).succeeds().stdout);
    job.run().succeeds();
    source.sql("DELETE FROM t WHERE id > 2");
    job.run().succeeds();
    assert_eq!(target.sql("TABLE public.ods_t ORDER BY id"), "1\n2");
}

#[test]
fn init_writes_a_file_that_runs() {
    let source = Cluster::newest().create("init", NUMBERS);
    let job = Job::from_file("");
    let answers = format!(
        "127.0.0.1\n{}\npostgres\nno\n{}\n\nsqlite\nout.db\nbatch\n",
        source.port, source.name
    );
    let mut init = std::process::Command::new(crate::harness::binary());
    Outcome::of(init.args(["init", "--source", "postgres"]).arg(job.path("new.yaml")), &answers)
        .succeeds();
    job.step("run new.yaml").succeeds();
    assert_eq!(job.sqlite("SELECT count(*) FROM public_t"), "50");
    assert!(
        job.step("drop-slot new.yaml")
            .succeeds()
            .stdout
            .contains("Dropped the replication slot millrace_new_")
    );
}

#[test]
fn a_snapshot_needs_no_slot_and_a_split_leaves_none() {
    let (source, target, job) = copying("snapshot", SHOP, "");
    job.edit("mode: initial", "mode: snapshot, scan.incremental.snapshot.chunk.size: 500");
    let kept = "SELECT (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary)";
    assert_eq!(
        job.command(&["preview", "--json", "--rows", "1"]).succeeds().json()["tables"][2]["rows"]
            [0][0],
        "1"
    );
    job.run().succeeds();
    target.assert_equals(&source);
    assert_eq!(source.sql(kept), "0");
    for step in ["split job.yaml --tasks 2", "task --index 0", "task --index 1"] {
        job.step(step).succeeds();
        source.sql(CHANGES);
    }
    for _ in 0..2 {
        job.step("commit").succeeds();
        target.assert_equals(&source);
        assert_eq!(source.sql(kept), "0");
    }
}

#[test]
fn workers_hand_tables_over_with_their_slots() {
    let (source, target, job) = copying("workers", SHOP, "");
    let slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary AND failover";
    for workers in [&["0/1"][..], &["1/3", "0/3", "2/3"], &["0/2", "1/2"], &["0/1"]] {
        for worker in workers {
            source.sql(CHANGES);
            job.share(worker);
        }
        workers.iter().for_each(|worker| drop(job.share(worker)));
        target.assert_equals(&source);
        assert_eq!(source.sql(slots), workers.len().to_string());
    }
}

#[test]
fn verify_backfill_and_an_end_position_work_beside_the_slot() {
    let (source, target, job) = copying("beside", SHOP, "");
    job.run().succeeds();
    source.sql("INSERT INTO t VALUES (5001, 0)");
    let [lsn, time] = ["SELECT pg_current_wal_lsn()", "SELECT to_json(clock_timestamp()) #>> '{}'"]
        .map(|query| source.sql(query));
    source.sql("INSERT INTO t VALUES (5002, 0)");
    let later = source.sql("SELECT to_json(clock_timestamp()) #>> '{}'");
    source.sql("INSERT INTO t VALUES (5003, 0)");
    for (end, last) in [(&lsn, "5001"), (&time, "5001"), (&later, "5002")] {
        job.run_with(&["--to", end]).succeeds();
        assert_eq!(target.sql("SELECT max(id) FROM t"), last);
    }
    job.run_with(&["--from", &lsn]).fails(&["has moved on"]);

    job.edit(", execution.runtime-mode: BATCH", "");
    let mut stream = job.stream();
    source.sql(CHANGES);
    await_equal(&mut stream, &target, &source);
    target.sql("DELETE FROM t WHERE id = 1; INSERT INTO named VALUES ('stray', 'infinity')");
    assert_eq!(job.verify(&[]).found(3), [1, 1, 0]);
    job.step("backfill job.yaml --wait").succeeds();
    target.assert_equals(&source);
    stream.stop().succeeds();
}

#[test]
fn a_cutover_sets_sequences_and_brings_the_constraints() {
    let schema = "CREATE SEQUENCE shared INCREMENT 10 START 100; CREATE TYPE mood AS ENUM ('ok');
        CREATE TABLE parent (id serial PRIMARY KEY, code varchar(9) UNIQUE, mood mood DEFAULT 'ok', made timestamptz DEFAULT now(), n int DEFAULT 3 CHECK (n > 0));
        CREATE TABLE child (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, parent int REFERENCES parent ON DELETE CASCADE, ticket int DEFAULT nextval('shared'));
        CREATE TABLE made (id serial PRIMARY KEY); CREATE VIEW codes AS SELECT code FROM parent;
        INSERT INTO parent (code) VALUES ('a'), ('b'), ('c'); INSERT INTO child (parent) VALUES (1), (2), (3); INSERT INTO made VALUES (DEFAULT), (DEFAULT);
        DELETE FROM parent WHERE id = 3";
    let (source, target, job) = copying("cutover", schema, STREAMING);
    target.sql("CREATE TABLE made (id serial PRIMARY KEY)");
    let mut stream = job.stream();
    await_equal(&mut stream, &target, &source);
    let report = job.step("cutover job.yaml --quiet-for 200ms --json").succeeds().json();
    stream.end().succeeds();
    assert_eq!(report["sinks"][0]["left_out"][0]["what"], "the view public.codes");
    let application = "INSERT INTO parent (code) VALUES ('d') RETURNING id, mood, n, made IS NULL; INSERT INTO child (parent) VALUES (1) RETURNING *; \
        INSERT INTO made VALUES (DEFAULT) RETURNING id; DELETE FROM parent WHERE id = 1; SELECT count(*) FROM child";
    assert_eq!(target.sql(application), source.sql(application));
    for refused in [
        "INSERT INTO parent (code) VALUES ('b')",
        "UPDATE parent SET n = 0",
        "INSERT INTO child (parent) VALUES (77)",
    ] {
        assert!(target.try_sql(refused).is_err(), "{refused}");
    }

    let source = Cluster::newest().create("cutover_mysql", schema);
    source.following_into(Sink::MySql, "").step("cutover job.yaml --quiet-for 200ms").succeeds();
    let application = format!(
        "USE {}; INSERT INTO parent (code) VALUES ('d'); SELECT id, mood, n, made IS NULL FROM parent WHERE code = 'd'",
        source.name
    );
    assert_eq!(TARGET.sql(&application), "4\tok\t3\t0");
}

#[test]
fn the_server_runs_a_pipeline_through_a_saved_connection() {
    let source = Cluster::newest().create("served", NUMBERS);
    let hub = Hub::start(&[]);
    let acme = hub.tenant("acme", &format!("--allow-host 127.0.0.1:{}", source.port));
    acme.cli(&format!("connection save pg --type postgres hostname=127.0.0.1 port={} username=postgres database={}", source.port, source.name)).succeeds();
    let text = format!(
        "source: {{ connection: pg, tables: {}.public.t }}\nsink: {{ {} }}\npipeline: {{ execution.runtime-mode: BATCH }}",
        source.name,
        Sink::Sqlite.keys()
    );
    acme.try_save("numbers", &text).succeeds();
    for count in ["50", "49"] {
        acme.cli("runs start numbers --wait").succeeds();
        assert_eq!(hub.reader(&acme).sqlite("SELECT count(*) FROM public_t"), count);
        source.sql("DELETE FROM t WHERE id = 1");
    }
}
