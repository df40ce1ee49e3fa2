"""Leaves jobs in every state with one release's binary, and packs what they have stored.

capture.py BINARY ARCHIVE    needs gdb, and a binary with its symbols

`tests/e2e/released.rs` unpacks the archive and goes on from it. Pipeline files are named through
/proc/self/cwd, so that the absolute paths in plans and Iceberg tables hold in any folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import servers

BINARY, ARCHIVE = (Path(argument).resolve() for argument in sys.argv[1:3])
REPOSITORY = Path(__file__).resolve().parents[2]
LOOKUP = REPOSITORY / "tests/guests/lookup-0.1.0.wasm"
SOURCE = "type: mysql, hostname: 127.0.0.1, port: '${RESTORED_PORT}', username: root"
WAREHOUSE = "username: root, table.create.properties.replication_num: 1"
SINKS = {
    "mysql": "type: mysql, hostname: 127.0.0.1, port: '${TARGET_PORT}', username: root, "
    "progress-database: released_progress",
    "postgres": "type: postgres, hostname: 127.0.0.1, port: '${POSTGRES_PORT}', "
    "username: postgres, database: postgres, progress-schema: released_progress",
    "sqlite": "type: sqlite, path: out.db",
    "iceberg": "type: iceberg, catalog.properties.type: sql, catalog.properties.warehouse: lake",
    "doris": "type: doris, fenodes: '${DORIS_HTTP}', jdbc-url: 'jdbc:mysql://${DORIS_QUERY}', "
    + WAREHOUSE,
    "starrocks": "type: starrocks, load-url: '${STARROCKS_HTTP}', "
    "jdbc-url: 'jdbc:mysql://${STARROCKS_QUERY}', " + WAREHOUSE,
    "parquet": "type: parquet, path: files",
    "csv": "type: csv, path: files, null-text: <null>",
    "jsonl": "type: jsonl, path: files",
    "s3": "type: parquet, path: 's3://lake/released', s3.endpoint: 'http://127.0.0.1:${S3_PORT}', "
    "s3.access-key: millrace, s3.secret-key: '${S3_SECRET}'",
    "kafka": "type: kafka, properties.bootstrap.servers: '127.0.0.1:${KAFKA_PORT}'",
}
APPENDING = ["parquet", "csv", "jsonl", "s3", "kafka"]
VARIABLES = {"S3_SECRET": "millrace-secret", "REGION": "eu", "LABEL": "word"}


def source(sql: str) -> list[list[str]]:
    return servers.mysql("RESTORED", sql)


def create(job: str, tables: str = "t", rows: int = 3) -> None:
    values = ", ".join(f"({n}, 'naïve {n}', {n}.25)" for n in range(1, rows + 1))
    source(f"CREATE DATABASE released_{job}")
    for table in tables:
        source(
            f"USE released_{job}; CREATE TABLE {table} (id INT PRIMARY KEY, name VARCHAR(20), "
            f"price DECIMAL(8,2)); INSERT INTO {table} VALUES {values}"
        )


def write_job(
    job: str, sinks: list[str], mode: str = "BATCH", source_keys: str = "", rules: str = ""
) -> str:
    lines = [
        f"source: {{ {SOURCE}, tables: 'released_{job}.\\.*', {source_keys} }}",
        "sink:",
        *(f"  - {{ name: {name}, {SINKS[name]} }}" for name in sinks),
        f"pipeline: {{ name: released_{job}, execution.runtime-mode: {mode}, "
        "commit-interval: 100ms, schema.change.behavior: evolve, on-error: dead-letter }",
        rules,
    ]
    Path(f"{job}.yaml").write_text("\n".join(lines))
    return f"/proc/self/cwd/{job}.yaml"


def millrace(*arguments: str, check: bool = True) -> str:
    return subprocess.run([BINARY, *arguments], check=check, stdout=-1, text=True).stdout


def kill_after(seconds: float, process: subprocess.Popen[bytes]) -> None:
    time.sleep(seconds)
    if process.poll() is not None:
        sys.exit("the job has ended before it could be killed")
    process.kill()
    process.wait()


def streaming() -> None:
    create("streaming")
    millrace("run", write_job("streaming", list(SINKS)))
    job = subprocess.Popen([BINARY, "run", write_job("streaming", list(SINKS), "STREAMING")])
    source("USE released_streaming; UPDATE t SET id = 4 WHERE id = 1; DELETE FROM t WHERE id = 2")
    kill_after(10, job)
    write_job("streaming", list(SINKS))


def mid_copy() -> None:
    create("copying", rows=200)
    slowly = "scan.rate-limit: 20, scan.incremental.snapshot.chunk.size: 10"
    # A copy commits in stages only where no sink of its job appends.
    for sinks in ([name for name in SINKS if name not in APPENDING], APPENDING):
        file = write_job("copying", sinks, source_keys=slowly)
        kill_after(6, subprocess.Popen([BINARY, "run", file]))
    write_job("copying", list(SINKS))


def mid_ddl() -> None:
    """A run's second call of `create` follows its ALTER, and precedes the commit of that."""
    create("altering")
    millrace("run", write_job("altering", list(SINKS)))
    source("USE released_altering; ALTER TABLE t ADD n INT DEFAULT 7; UPDATE t SET n = 8 LIMIT 1")
    symbols = subprocess.check_output(["nm", BINARY], text=True).split()
    creates = [name for name in symbols if "catalog..Catalog$GT$6create17h" in name]
    for sink in SINKS:
        commands = [*(f"break '{name}'" for name in creates), "run", "continue", "kill"]
        script = [word for command in commands for word in ("-ex", command)]
        file = write_job("altering", [sink])
        subprocess.run(["gdb", "-batch", *script, "--args", BINARY, "run", file], check=True)
    write_job("altering", list(SINKS))


def workers() -> None:
    create("workers", "abcd")
    file = write_job("workers", [name for name in SINKS if name != "sqlite"])
    for worker in ("0/2", "1/2"):
        millrace("run", file, "--worker", worker)


def mid_split() -> None:
    create("split", "ab")
    source("ALTER TABLE released_split.a ADD doubled INT AS (id * 2)")
    source("ALTER TABLE released_split.b ADD doubled INT AS (id * 2)")
    millrace("split", write_job("split", list(SINKS)), "--tasks", "2")
    millrace("task", "--index", "0")


def rules_and_dead_letters() -> None:
    source(
        "CREATE DATABASE released_rules; USE released_rules; "
        "CREATE TABLE t (id INT PRIMARY KEY, region CHAR(2), day DATE); "
        "INSERT INTO t VALUES (1, 'eu', '2024-01-02'), (2, 'us', NULL), (3, 'eu', '0000-00-00'); "
        "CREATE DATABASE released_leaky; USE released_leaky; "
        "CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(40), low VARCHAR(40) AS (LOWER(email)));"
        "CREATE DATABASE released_joined; USE released_joined; "
        "CREATE TABLE t (id INT PRIMARY KEY, nick VARCHAR(9)); INSERT INTO t VALUES (1, NULL)"
    )
    shutil.copy(LOOKUP, "lookup.wasm")
    Path("words.csv").write_text("id,word\n1,one\n4,four\n")
    steps = (
        "steps: [{ filter: \"region = '${REGION}'\" }, { component: lookup.wasm, "
        "files: { table: words.csv }, "
        "config: { column: id, add: [{ name: '${LABEL}', type: TEXT }] } }]"
    )
    for job, sink, rule in (
        ("rules", "parquet", steps),
        ("leaky", "sqlite", "projection: '* EXCEPT (email)'"),
        ("joined", "sqlite", "projection: \"id, nick || '!' AS shout\""),
    ):
        rules = f"transform: [{{ source-table: released_{job}.t, {rule} }}]"
        millrace("run", write_job(job, [sink], rules=rules))


def server() -> None:
    """Each secret, and the source's one value that a run's error quotes, has `s3cret` in it."""
    source(
        "CREATE USER released IDENTIFIED BY 's3cret-of-mysql'; GRANT ALL ON *.* TO released; "
        "CREATE DATABASE released_served; USE released_served; "
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); "
        "CREATE TABLE cards (id VARCHAR(20) PRIMARY KEY, day DATE); "
        "INSERT INTO cards VALUES ('s3cret-of-a-row', '0000-00-00')"
    )
    serve = [str(BINARY), "serve", "--json", "--data", "data", "--bind", "127.0.0.1:0"]
    process = subprocess.Popen(serve, stdout=-1, text=True)
    lines = iter(process.stdout or [])
    started = json.loads("".join(iter(lambda: next(lines), "}\n")) + "}")
    Path("admin-token").write_text(started["admin_token"])
    os.environ.update(
        MILLRACE_SERVER=started["url"],
        MILLRACE_TOKEN=started["admin_token"],
        MILLRACE_TENANT="acme",
    )
    millrace("tenant", "create", "acme", "--allow-host", "127.0.0.1")
    for connection in (
        "keys --type variables PASSWORD=s3cret-of-mysql",
        f"ports --type variables PORT={os.environ['RESTORED_PORT']}",
        "doris --type doris fenodes=127.0.0.1:1 Password=s3cret-of-doris "
        "jdbc-url=jdbc:mysql://127.0.0.1:1?password=s3cret-of-a-url",
    ):
        millrace("connection", "save", *connection.split())
    millrace("component", "upload", "lookup.wasm")
    millrace("file", "upload", "words.csv")
    head = (
        "source: { type: mysql, hostname: 127.0.0.1, port: '${PORT}', username: released, "
        "password: '${PASSWORD}', tables: released_served.TABLE }\n"
        "pipeline: { execution.runtime-mode: BATCH }\n"
    )
    pipelines = {
        "words": head.replace("TABLE", "t") + "sink: { type: sqlite, path: out.db }\n"
        "transform: [{ source-table: released_served.t, component: lookup, "
        "files: { table: uploads/words.csv }, "
        "config: { column: id, add: [{ name: word, type: TEXT }] } }]",
        "cards": head.replace("TABLE", "cards") + "sink: { type: parquet, path: lake }",
        "inline": head.replace("TABLE", "t") + "sink: { type: iceberg, "
        "catalog.properties.uri: 'http://me:s3cret-of-a-host@127.0.0.1:1', "
        "catalog.properties.client-secret: s3cret-of-a-client }",
    }
    for name, text in pipelines.items():
        Path("served.yaml").write_text(text)
        millrace("pipeline", "save", "served.yaml", "--name", name)
    millrace("runs", "start", "words", "--wait")
    millrace("runs", "start", "cards", "--wait", check=False)
    millrace("schedule", "set", "words", "--cron", "30 2 29 2 *", "--time-zone", "Europe/Berlin")
    process.terminate()
    process.wait()
    Path("served.yaml").unlink()
    shutil.rmtree("data/tenants/acme/cache")


def copy_binlog() -> None:
    """The server starts a file of its own after those that are closed."""
    source("FLUSH BINARY LOGS")
    closed, data = [row[0] for row in source("SHOW BINARY LOGS")[:-1]], os.environ["RESTORED_DATA"]
    Path("binlog").mkdir()
    for name in [*closed, "auto.cnf"]:
        shutil.copy(Path(data, name), "binlog")
    Path("binlog/binlog.index").write_text("".join(f"./{name}\n" for name in closed))


if __name__ == "__main__":
    os.environ.update(VARIABLES)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["MILLRACE_CACHE_DIR"] = cache
        os.chdir(folder)
        for state in (streaming, mid_copy, mid_ddl, workers, mid_split, rules_and_dead_letters):
            state()
        server()
        copy_binlog()
        servers.dump(Path(folder), REPOSITORY / ".tools/postgres/bin/pg_dump")
        subprocess.run(["tar", "--owner=0", "--group=0", "-czf", ARCHIVE, "."], check=True)
