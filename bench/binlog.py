"""Times the backlog of changes.sql beside other tools. Run it with `./dev bench binlog`."""

import argparse
import bisect
import json
import shutil
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

import pymysql
from backlog import CHANGES, count_log_entries, debezium
from confluent_kafka import Consumer, TopicPartition
from hard_transactions import time_cascades, time_held
from measure import (
    SOURCE,
    TARGET,
    Contender,
    Figures,
    Server,
    Target,
    add_baseline_flag,
    as_baseline,
    connection,
    judge,
    measure,
    medians,
    print_figures,
    require_equal,
)

COPIED = 2_000_000
PARALLEL = "MySQL in parallel"
STREAM_SECONDS = 15
KAFKA = Server("KAFKA")
BROKER = f"127.0.0.1:{KAFKA.port}"


def job(
    folder: Path,
    name: str,
    table: str,
    sink: dict[str, object],
    mode: str = "BATCH",
    database: str = "copy",
) -> list[str]:
    """The command for a job that writes `database`."""
    pipeline = {
        "source": {**connection(SOURCE), "tables": f"bench.{table}"},
        "route": [{"source-table": f"bench.{table}", "sink-table": f"{database}.{table}"}],
        "sink": sink,
        "pipeline": {"parallelism": 2, "execution.runtime-mode": mode},
    }
    (folder / f"{name}.yaml").write_text(json.dumps(pipeline))
    return ["target/release/millrace", "run", str(folder / f"{name}.yaml")]


def count_changes(topic: str, earlier: int) -> None:
    """Counts what is committed after the topic's first `earlier` offsets."""
    settings = {
        "isolation.level": "read_committed",
        "enable.partition.eof": True,
        "group.id": "bench",
    }
    consumer, count = Consumer({"bootstrap.servers": BROKER, **settings}), 0
    consumer.assign([TopicPartition(topic, 0, earlier)])
    while not (message := consumer.poll()).error():
        count += b'"op":"r"' not in message.value()
    consumer.close()
    require_equal(str(count), str(CHANGES))


def count_versions(table: str) -> None:
    """Each insert or update has opened a version, and the open ones are the source's rows."""
    opened, deletes = COPIED + CHANGES, 100_000
    require_equal(TARGET.sql(f"SELECT COUNT(*) FROM {table}"), str(opened - deletes))
    present = "SELECT COUNT(*), SUM(amount), SUM(quantity) FROM"
    require_equal(
        TARGET.sql(f"{present} {table} WHERE _valid_to IS NULL"),
        SOURCE.sql(f"{present} bench.orders"),
    )


class Discarder(BaseHTTPRequestHandler):
    """Counts the lines that are posted to each path."""

    protocol_version = "HTTP/1.1"
    lines: ClassVar[defaultdict[str, list[int]]] = defaultdict(list)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.lines[self.path].append(body.count(b"\n"))
        self.send_response_only(204)
        self.end_headers()


def count_posted(path: str) -> None:
    require_equal(str(sum(Discarder.lines[path])), str(COPIED + CHANGES))


def followers(folder: Path, database: str, baseline: str | None = None) -> list[Contender]:
    """A job for each sink that writes `database`, brought level with the source."""
    lake, table = folder / "lake", f"{database}.orders"
    receiver = ThreadingHTTPServer(("127.0.0.1", 0), Discarder)
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    sinks: list[tuple[str, dict[str, object], Callable[[], object], Server]] = [
        (
            "Parquet",
            {"type": "parquet", "path": str(lake / database)},
            lambda: count_log_entries(lake / database / database / "orders"),
            TARGET,
        ),
        (
            "Kafka",
            {"type": "kafka", "properties.bootstrap.servers": BROKER},
            lambda: count_changes(table, COPIED),
            KAFKA,
        ),
        ("MySQL", connection(TARGET), equals_source("bench.orders", table), TARGET),
        (
            PARALLEL,
            {**connection(TARGET), "apply-parallelism": 2},
            equals_source("bench.orders", f"{database}_parallel.orders"),
            TARGET,
        ),
        (
            "History",
            {**connection(TARGET), "write-mode": "history"},
            lambda: count_versions(f"{database}_history.orders"),
            TARGET,
        ),
        (
            "HTTP",
            {
                "type": "http",
                "url": f"http://127.0.0.1:{receiver.server_port}/{database}",
                "body.format": "jsonl",
            },
            lambda: count_posted(f"/{database}"),
            TARGET,
        ),
    ]
    contenders = []
    for kind, sink, check, server in sinks:
        written = database + {"History": "_history", PARALLEL: "_parallel"}.get(kind, "")
        if baseline and kind == PARALLEL:
            continue
        name = f"{kind}: Millrace"
        command = job(folder, f"{kind}-{database}", "orders", sink, database=written)
        if baseline:
            name, command[0] = as_baseline(name), baseline
        subprocess.run(command, check=True, capture_output=True)
        contenders.append(Contender(name, [command], lambda: None, check, server))
    return contenders


def prepare_replica() -> None:
    """Gives the target a `bench.orders` that is level with the source, to replicate into."""
    executed = SOURCE.sql("SELECT @@gtid_executed")
    TARGET.sql(
        "SET sql_log_bin = 0; CREATE DATABASE bench; CREATE TABLE bench.orders LIKE copy.orders; "
        f"INSERT INTO bench.orders TABLE copy.orders; SET GLOBAL gtid_purged = '+{executed}'; "
        "SET GLOBAL replica_parallel_workers = 4; CHANGE REPLICATION SOURCE TO "
        f"SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {SOURCE.port}, SOURCE_USER = 'root', "
        "SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"
    )


def replicate() -> list[str]:
    executed = SOURCE.sql("SELECT @@gtid_executed")
    script = f"START REPLICA; DO WAIT_FOR_EXECUTED_GTID_SET('{executed}', 900); STOP REPLICA"
    return ["mysql", "--no-defaults", "-h127.0.0.1", f"-P{TARGET.port}", "-uroot", "-e", script]


def equals_source(source: str, target: str) -> Callable[[], None]:
    return lambda: require_equal(
        TARGET.sql(f"CHECKSUM TABLE {target}").split()[1],
        SOURCE.sql(f"CHECKSUM TABLE {source}").split()[1],
    )


def streaming_p99_ms(folder: Path) -> float:
    """Commits ten rows every 5 ms, and polls the target for each commit."""
    SOURCE.sql("CREATE TABLE bench.live (id INT PRIMARY KEY, note VARCHAR(60))")
    subprocess.run(job(folder, "live", "live", connection(TARGET)), check=True, capture_output=True)
    command = job(folder, "live", "live", connection(TARGET), "STREAMING")
    stream = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    source, target = (
        pymysql.connect(
            host="127.0.0.1", port=int(server.port), user="root", autocommit=True
        ).cursor()
        for server in (SOURCE, TARGET)
    )
    commits: list[float] = []
    sightings: list[tuple[int, float]] = []
    count = STREAM_SECONDS * 200

    def write() -> None:
        started = time.monotonic()
        for number in range(count):
            time.sleep(max(0, started + number / 200 - time.monotonic()))
            rows = ", ".join(f"({number * 10 + row}, 'leave at the door')" for row in range(10))
            source.execute(f"INSERT INTO bench.live VALUES {rows}")
            commits.append(time.monotonic())

    time.sleep(2)
    writer = threading.Thread(target=write)
    writer.start()
    deadline, seen = time.monotonic() + 4 * STREAM_SECONDS, -1
    while seen < count - 1 and time.monotonic() < deadline:
        target.execute("SELECT COALESCE(MAX(id) DIV 10, -1) FROM copy.live")
        [seen] = target.fetchone()
        sightings.append((seen, time.monotonic()))
        time.sleep(0.002)
    writer.join()
    stream.terminate()
    stream.wait()
    equals_source("bench.live", "copy.live")()
    delays = [sightings[bisect.bisect(sightings, (n, 0.0))][1] - at for n, at in enumerate(commits)]
    return sorted(delays)[len(delays) * 99 // 100] * 1000


def time_backlog(
    folder: Path, results: dict[str, Figures], runs: int, baseline: str | None
) -> list[Target]:
    def time_once(
        name: str, command: list[str], check: Callable[[], object], target: Server = TARGET
    ) -> Figures:
        results[name] = measure(
            Contender(name, [command], lambda: None, check, target), folder / "time.txt"
        )
        print(f"{name}: {results[name].wall_seconds:.2f} s", flush=True)
        return results[name]

    print("Loading bench/orders.sql, and bringing every contender level with it", flush=True)
    SOURCE.sql("CREATE DATABASE bench; USE bench;\n" + Path("bench/orders.sql").read_text())
    subprocess.run(debezium("mysql", SOURCE.port, folder, 0), check=True, capture_output=True)
    # A backlog can be taken only once, so each run has jobs of its own.
    contenders = []
    for turn in range(runs):
        contenders += followers(folder, f"copy{turn or ''}")
        contenders += followers(folder, f"baseline{turn}", baseline) if baseline else []
    prepare_replica()
    SOURCE.sql("USE bench;\n" + Path("bench/changes.sql").read_text())

    timings: dict[str, list[Figures]] = {}
    for contender in contenders:
        figures = measure(contender, folder / "time.txt")
        print(f"{contender.name}: {figures.wall_seconds:.2f} s", flush=True)
        timings.setdefault(contender.name, []).append(figures)
    results |= {name: medians(figures) for name, figures in timings.items()}
    lake, queue, ours = (results[f"{kind}: Millrace"] for kind in ("Parquet", "Kafka", "MySQL"))
    peer = time_once(
        "Discarded: Debezium, whole process",
        debezium("mysql", SOURCE.port, folder, CHANGES),
        lambda: None,
    )
    warm = float((folder / "seconds").read_text()) / 0.9
    time_once(
        "Kafka: Debezium, whole process",
        debezium("mysql", SOURCE.port, folder, CHANGES, BROKER),
        lambda: count_changes("debezium", 0),
        KAFKA,
    )
    sending = float((folder / "seconds").read_text()) / 0.9
    native = time_once("MySQL: replica", replicate(), equals_source("bench.orders", "bench.orders"))
    p99 = streaming_p99_ms(folder)

    SOURCE.sql(
        "CREATE TABLE bench.big (id INT PRIMARY KEY, email VARCHAR(80), amount DECIMAL(12, 2))"
    )
    to_big = job(folder, "big", "big", connection(TARGET))
    subprocess.run(to_big, check=True, capture_output=True)
    SOURCE.sql(
        "INSERT INTO bench.big SELECT n * 10000000 + id, email, amount "
        "FROM (VALUES ROW(0), ROW(1), ROW(2)) copies(n) STRAIGHT_JOIN bench.orders LIMIT 5000000"
    )
    big = time_once(
        "MySQL: Millrace, 5M rows at once", to_big, equals_source("bench.big", "copy.big")
    )

    print(
        f"\nDebezium, warmed up: {warm:.1f} s for {CHANGES:,} changes, {sending:.1f} s into Kafka"
    )
    kafka, memory = sending / queue.wall_seconds, lake.peak_megabytes / peer.peak_megabytes
    parquet, mysql = warm / lake.wall_seconds, native.wall_seconds / ours.wall_seconds
    parallel = native.wall_seconds / results[f"{PARALLEL}: Millrace"].wall_seconds
    history = results["History: Millrace"].wall_seconds / ours.wall_seconds
    posted = CHANGES / results["HTTP: Millrace"].wall_seconds
    return [
        ("To Parquet: 20x Debezium", f"{parquet:.1f}x", parquet >= 20),
        ("In a third of its memory", f"{memory:.1%}", memory <= 1 / 3),
        ("To Kafka: 8x Debezium", f"{kafka:.1f}x", kafka >= 8),
        ("To MySQL: 3x a native replica", f"{mysql:.1f}x", mysql >= 3),
        ("With parallel apply: 4x", f"{parallel:.1f}x", parallel >= 4),
        ("History: at most 1.5x the plain mode", f"{history:.2f}x", history <= 1.5),
        ("HTTP: 100,000 changes a second", f"{posted:,.0f}", posted >= 100_000),
        ("Streaming: p99 under 200 ms", f"{p99:.0f} ms", p99 < 200),
        (
            "5M rows at once: under 512 MB",
            f"{big.peak_megabytes:.0f} MB",
            big.peak_megabytes < 512,
        ),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1, help="of Millrace; each peer runs once")
    parser.add_argument("--only", choices=["backlog", "cascades", "held"])
    add_baseline_flag(parser)
    arguments = parser.parse_args()
    if missing := [tool for tool in ("java", "mvn", "time") if not shutil.which(tool)]:
        raise SystemExit(f"missing: {' '.join(missing)}")
    figures: dict[str, Figures] = {}
    targets = []
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only in (None, "backlog"):
            targets += time_backlog(Path(scratch), figures, arguments.runs, arguments.baseline)
        if arguments.only in (None, "cascades"):
            targets += time_cascades(Path(scratch), figures)
        if arguments.only in (None, "held"):
            targets += time_held(Path(scratch), figures)
    print_figures(figures)
    judge(targets)
