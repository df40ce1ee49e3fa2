"""Work that is hard on a sink, each at two sizes. It is the second part of `./dev bench shapes`."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, Popen

import duckdb
from measure import (
    POSTGRES,
    SOURCE,
    TARGET,
    Contender,
    Figures,
    Server,
    Target,
    connection,
    growth,
    measure,
    postgres_connection,
    require_equal,
)

WRITERS = 2


@dataclass
class Bench:
    folder: Path
    binary: str
    figures: dict[str, Figures] = field(default_factory=dict)

    @property
    def lake(self) -> Path:
        return self.folder / "lake"

    def sink(self, kind: str) -> dict[str, object]:
        if kind == "iceberg":
            catalog = {"type": "sql", "warehouse": str(self.lake)}
            return {"type": kind} | {f"catalog.properties.{k}": v for k, v in catalog.items()}
        if kind == "mysql":
            return connection(TARGET)
        return {"type": kind, "path": str(self.lake / "out.db" if kind == "sqlite" else self.lake)}

    def clear(self) -> None:
        shutil.rmtree(self.lake, ignore_errors=True)
        self.lake.mkdir()

    def pipeline(
        self, sink: Mapping[str, object], mode: str = "snapshot", tables: str = r"hard.\.*"
    ) -> None:
        """Begins a new job."""
        self.clear()
        source = {**connection(SOURCE), "tables": tables, "scan.startup.mode": mode}
        settings = {"name": f"job{time.time_ns()}", "parallelism": WRITERS}
        settings["execution.runtime-mode"] = "BATCH"
        job = {"source": source, "sink": sink, "pipeline": settings}
        (self.folder / "job.yaml").write_text(json.dumps(job))

    def command(self, verb: str) -> list[str]:
        return [self.binary, verb, str(self.folder / "job.yaml")]

    def untimed(self, verb: str) -> None:
        subprocess.run(self.command(verb), check=True, capture_output=True)

    def timed(self, name: str, verb: str = "run", target: Server = TARGET) -> Figures:
        contender = Contender(name, [self.command(verb)], lambda: None, lambda: None, target)
        figures = self.figures[name] = measure(contender, self.folder / "time.txt")
        print(f"{name}: {figures.wall_seconds:.2f} s", flush=True)
        return figures


def create(columns: str, rows: int, values: str) -> None:
    """`values` are SQL for the row with the number `i`."""
    SOURCE.sql(
        "SET sql_log_bin = 0; DROP DATABASE IF EXISTS hard; CREATE DATABASE hard; "
        f"CREATE TABLE hard.t ({columns}); SET cte_max_recursion_depth = {rows}; "
        "INSERT INTO hard.t WITH RECURSIVE s(i) AS "
        f"(SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < {rows}) SELECT {values} FROM s"
    )


def interleave(rows: int, values: int) -> None:
    create("id INT PRIMARY KEY, p INT, note CHAR(32)", rows, f"i, i % {values}, MD5(i)")


def partitions(bench: Bench) -> list[Target]:
    works = {
        "Parquet, 700 partition values": (700, bench.sink("parquet") | {"partition-keys": "p"}),
        "Iceberg, 64 buckets": (
            64,
            bench.sink("iceberg") | {"partition.key": "hard.t:bucket[64](id)"},
        ),
    }
    targets, runs = [], {name: list[Figures]() for name in works}
    for rows in (200_000, 2_000_000):
        interleave(rows, 700)
        for name, (values, sink) in works.items():
            bench.pipeline(sink)
            runs[name].append(bench.timed(f"{name}, {rows:,} rows"))
            count = f"SELECT count(*), count(DISTINCT id) FROM '{bench.lake}/hard/**/*.parquet'"
            require_equal(str(duckdb.sql(count).fetchall()), str([(rows, rows)]))
            files = len(list(bench.lake.rglob("*.parquet")))
            target = f"{name}, {rows:,} rows: a file for each value and writer"
            targets.append((target, f"{files:,}", files <= values * WRITERS))
    return targets + [target for name, both in runs.items() for target in growth(name, *both)]


def stopping(bench: Bench) -> list[Target]:
    targets = []
    for values in (200, 2_000):
        interleave(100 * values, values)
        bench.pipeline(bench.sink("parquet") | {"partition-keys": "p"})
        whole, waits = bench.timed(f"Parquet, {values:,} values of 100 rows").wall_seconds, []
        for share in (0.2, 0.4, 0.6, 0.8):
            bench.clear()
            with Popen(bench.command("run"), stdout=DEVNULL, stderr=DEVNULL) as job:
                time.sleep(whole * share)
                asked = time.monotonic()
                job.terminate()
            waits.append(time.monotonic() - asked)
        target = f"{values:,} partition values: SIGTERM within 2 s"
        targets.append((target, f"{max(waits):.2f} s", max(waits) <= 2))
    return targets


def keyless_deletes(bench: Bench) -> list[Target]:
    targets = []
    for kind in ("MySQL", "SQLite"):
        seconds = []
        for rows in (50_000, 500_000):
            create("n INT, note CHAR(32)", rows, "i, MD5(i)")
            TARGET.sql("DROP DATABASE IF EXISTS hard")
            bench.pipeline(bench.sink(kind.lower()), "initial")
            bench.untimed("run")
            SOURCE.sql("DELETE FROM hard.t WHERE n % 50 = 0")
            figures = bench.timed(f"{kind}, deleting 2% of {rows:,} keyless rows")
            seconds.append(figures.cpu_seconds + figures.target_cpu_seconds)
            bench.untimed("verify")
        ratio = seconds[1] / seconds[0]
        target = f"Keyless deletes in {kind}: at most 12.5 times the CPU"
        targets.append((target, f"{ratio:.1f}x", ratio <= 12.5))
    return targets


def large_update(bench: Bench) -> list[Target]:
    runs = []
    for rows in (500_000, 5_000_000):
        interleave(rows, 700)
        bench.pipeline(bench.sink("iceberg"), "initial")
        bench.untimed("run")
        SOURCE.sql("UPDATE hard.t SET p = p + 1")
        runs.append(bench.timed(f"Iceberg, one UPDATE of {rows:,} rows"))
        bench.untimed("verify")
    return growth("Iceberg, one UPDATE", *runs)


def equal_rows(bench: Bench) -> list[Target]:
    runs = []
    for rows in (500_000, 5_000_000):
        create("n INT, note CHAR(32)", rows, "1, MD5(1)")
        bench.pipeline(bench.sink("parquet"))
        bench.untimed("run")
        runs.append(bench.timed(f"`verify`, {rows:,} equal keyless rows", "verify"))
    return growth("`verify` of equal rows", *runs)


def rejected_rows(bench: Bench) -> list[Target]:
    targets = []
    for rows in (100_000, 1_000_000):
        interleave(rows, 10)
        seconds = []
        for least, work in enumerate(("none", "10%")):
            POSTGRES.sql(
                "DROP SCHEMA IF EXISTS hard CASCADE; CREATE SCHEMA hard; CREATE TABLE hard.t "
                f"(id int PRIMARY KEY, p int CHECK (p >= {least}), note varchar(32))"
            )
            bench.pipeline(postgres_connection() | {"on-error": "dead-letter"})
            name = f"PostgreSQL rejecting {work} of {rows:,} rows"
            seconds.append(bench.timed(name, target=POSTGRES).wall_seconds)
            expected = SOURCE.sql(f"SELECT COUNT(*), SUM(id) FROM hard.t WHERE p >= {least}")
            require_equal(POSTGRES.sql("SELECT count(*), sum(id) FROM hard.t"), expected)
        ratio = seconds[1] / seconds[0]
        targets.append((f"{name}: at most twice a clean run", f"{ratio:.1f}x", ratio <= 2))
    return targets


def checkpoints(bench: Bench) -> list[Target]:
    columns = ", ".join(f"column_{number} VARCHAR(40)" for number in range(30))
    create(f"id INT PRIMARY KEY, {columns}", 1, "i" + ", 'v'" * 30)
    written: dict[str, list[int]] = {"Parquet": [], "Iceberg": []}
    for first, end in ((1, 100), (100, 1_000)):
        SOURCE.sql("".join(f"CREATE TABLE hard.t{n} LIKE hard.t;" for n in range(first, end)))
        for kind, sizes in written.items():
            bench.pipeline(bench.sink(kind.lower()), "initial")
            bench.untimed("run")
            SOURCE.sql("UPDATE hard.t SET id = id + 1")
            started = time.time()
            bench.timed(f"{kind}, one change among {end:,} tables")
            files = (path.stat() for path in bench.lake.rglob("*") if path.suffix != ".db")
            sizes.append(sum(file.st_size for file in files if file.st_mtime >= started))
    return [
        (
            f"{kind}, one change: at most 1.5 times the bytes among ten times the tables",
            f"{few / 1000:,.0f} kB, {many / 1000:,.0f} kB",
            many <= 1.5 * few,
        )
        for kind, (few, many) in written.items()
    ]


WORKS: dict[str, Callable[[Bench], list[Target]]] = {
    work.__name__: work
    for work in (
        partitions,
        stopping,
        keyless_deletes,
        large_update,
        equal_rows,
        rejected_rows,
        checkpoints,
    )
}
