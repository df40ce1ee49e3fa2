"""Times a first copy, and a backfill beside a live table. Run it with `./dev bench backfill`."""

import argparse
import bisect
import json
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import duckdb
import pymysql
from measure import (
    SOURCE,
    TARGET,
    Contender,
    Server,
    add_baseline_flag,
    alternate,
    as_baseline,
    connection,
    judge,
    print_figures,
    require_equal,
    with_baseline,
)

MILLRACE = "target/release/millrace"
ROWS = 2_000_000
COMMITS_PER_SECOND = 200
ROWS_PER_COMMIT = 10


def write_job(file: Path, tables: str, sink: dict[str, object], mode: str = "BATCH") -> str:
    pipeline = {
        "source": {**connection(SOURCE), "tables": tables},
        "sink": sink,
        "pipeline": {"parallelism": 2, "execution.runtime-mode": mode},
    }
    file.write_text(json.dumps(pipeline))
    return str(file)


def require_copied(table: str) -> None:
    require_equal(*(server.sql(f"CHECKSUM TABLE bench.{table}") for server in (TARGET, SOURCE)))


def empty_target() -> None:
    TARGET.sql("DROP DATABASE IF EXISTS bench; DROP DATABASE IF EXISTS _millrace")


def first_copies(folder: Path) -> list[Contender]:
    lake = folder / "lake"
    to_mysql = write_job(folder / "mysql.yaml", "bench.orders", connection(TARGET))
    to_files = write_job(
        folder / "files.yaml", "bench.orders", {"type": "parquet", "path": str(lake)}
    )

    def count_files() -> None:
        counted = duckdb.sql(f"SELECT COUNT(DISTINCT id) FROM '{lake}/bench/orders/*.parquet'")
        require_equal(str(counted.fetchall()[0][0]), str(ROWS))

    return [
        Contender(
            "First copy to MySQL: Millrace",
            [[MILLRACE, "run", to_mysql]],
            empty_target,
            lambda: require_copied("orders"),
        ),
        Contender(
            "First copy to Parquet: Millrace",
            [[MILLRACE, "run", to_files]],
            lambda: shutil.rmtree(lake, ignore_errors=True),
            count_files,
        ),
    ]


def sized(folder: Path, table: str) -> list[Contender]:
    """A first copy of `table`, and then a backfill over it."""
    job = write_job(folder / f"{table}.yaml", f"bench.{table}", connection(TARGET))
    steps = [("First copy", "run", empty_target), ("Backfill", "backfill", lambda: None)]
    return [
        Contender(
            f"{work}: {table}", [[MILLRACE, verb, job]], before, lambda: require_copied(table)
        )
        for work, verb, before in steps
    ]


def cursor(server: Server) -> Any:
    port = int(server.port)
    return pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True).cursor()


class LiveTable:
    """Writes `bench.live` at an even pace, and polls the target for each commit."""

    def __init__(self) -> None:
        self.commits: list[float] = []
        self.sightings: list[tuple[int, float]] = []
        self.has_ended = threading.Event()
        self.writer = threading.Thread(target=self.write)
        self.watcher = threading.Thread(target=self.watch)
        self.writer.start()
        self.watcher.start()

    def write(self) -> None:
        source, started = cursor(SOURCE), time.monotonic()
        while not self.has_ended.is_set():
            number = len(self.commits)
            time.sleep(max(0, started + number / COMMITS_PER_SECOND - time.monotonic()))
            ids = range(number * ROWS_PER_COMMIT, (number + 1) * ROWS_PER_COMMIT)
            source.execute(f"INSERT INTO bench.live VALUES {', '.join(f'({id})' for id in ids)}")
            self.commits.append(time.monotonic())

    def watch(self) -> None:
        target, seen = cursor(TARGET), -1
        while self.writer.is_alive() or seen < len(self.commits) - 1:
            target.execute(f"SELECT COALESCE(MAX(id) DIV {ROWS_PER_COMMIT}, -1) FROM bench.live")
            [seen] = target.fetchone()
            self.sightings.append((seen, time.monotonic()))
            time.sleep(0.01)

    def end(self) -> list[float]:
        """Each commit's lag in seconds, in order of size."""
        self.has_ended.set()
        self.watcher.join()
        return sorted(
            self.sightings[bisect.bisect(self.sightings, (number, 0.0))][1] - committed
            for number, committed in enumerate(self.commits)
        )


def backfill_beside_the_log(folder: Path) -> tuple[float, float, int]:
    """The backfill's seconds, the live table's p99 lag, and the fewest rows that `orders` had."""
    empty_target()
    SOURCE.sql("CREATE TABLE bench.live (id INT PRIMARY KEY)")
    file, tables = folder / "live.yaml", "bench.(orders|live)"
    first_copy = [MILLRACE, "run", write_job(file, tables, connection(TARGET))]
    subprocess.run(first_copy, check=True, capture_output=True)
    # Every row must really be replaced.
    SOURCE.sql("SET sql_log_bin = 0; UPDATE bench.orders SET quantity = quantity + 1")
    job = write_job(file, tables, connection(TARGET), "STREAMING")
    with subprocess.Popen([MILLRACE, "run", job], stdout=subprocess.DEVNULL) as stream:
        try:
            time.sleep(2)
            live, started, counts = LiveTable(), time.monotonic(), []
            asking = subprocess.Popen([MILLRACE, "backfill", job, "bench.orders", "--wait"])
            while asking.poll() is None:
                counts.append(int(TARGET.sql("SELECT COUNT(*) FROM bench.orders")))
                time.sleep(2)
            seconds, lags = time.monotonic() - started, live.end()
        finally:
            stream.terminate()
    require_equal(str(asking.returncode), "0")
    require_copied("orders")
    require_copied("live")
    return seconds, lags[len(lags) * 99 // 100], min(counts)


def run(folder: Path, runs: int, baseline: str | None) -> None:
    print("Loading bench/orders.sql", flush=True)
    SOURCE.sql(
        "CREATE DATABASE bench; USE bench;\n"
        + Path("bench/orders.sql").read_text()
        + f"\nCREATE TABLE tenth LIKE orders; INSERT INTO tenth TABLE orders LIMIT {ROWS // 10};"
        + "ANALYZE TABLE orders, tenth"
    )
    copies = first_copies(folder)
    results = alternate(with_baseline(copies, baseline), runs, folder)
    results |= alternate(sized(folder, "tenth") + sized(folder, "orders"), 1, folder)
    seconds, p99, fewest = backfill_beside_the_log(folder)
    print_figures(results)
    print(f"\nThe backfill beside the log took {seconds:.0f} s")
    targets = [
        ("Another table's p99 lag under 1 s", f"{p99 * 1000:.0f} ms", p99 < 1),
        ("The backfilled table's count never drops", f"{fewest:,}", fewest == ROWS),
    ]
    for work in ("First copy", "Backfill"):
        few, many = (results[f"{work}: {table}"].peak_megabytes for table in ("tenth", "orders"))
        growth = many / few
        targets.append(
            (f"{work}: 10x the rows in 1.5x the memory", f"{growth:.2f}x", growth <= 1.5)
        )
    for name in (copy.name for copy in copies if baseline):
        ratio = results[name].wall_seconds / results[as_baseline(name)].wall_seconds
        targets.append((f"{name}: at most 1.1x the baseline's time", f"{ratio:.2f}x", ratio <= 1.1))
    judge(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each first copy")
    add_baseline_flag(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.runs, arguments.baseline)
