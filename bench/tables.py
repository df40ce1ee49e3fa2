"""Copies 500, 1,000 and 5,000 small tables in 50 databases. Run it with `./dev bench tables`."""

import json
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pymysql
from measure import (
    POSTGRES,
    SOURCE,
    TARGET,
    Contender,
    Figures,
    connection,
    judge,
    measure,
    postgres_connection,
    print_figures,
    require_equal,
)

MILLRACE = "target/release/millrace"
DATABASES = [f"shop_{number}" for number in range(50)]
PARALLELISM = 2
ROWS = 20


def grow(start: int, end: int) -> None:
    """Gives each database the tables with these numbers. Every tenth has no key."""
    rows = ", ".join(f"({row}, 'name {row}', {row}.5, NOW())" for row in range(ROWS))
    SOURCE.sql(
        "".join(
            f"CREATE TABLE {database}.t{table} (id INT {'PRIMARY KEY' if table % 10 else ''}, "
            "name VARCHAR(40), amount DECIMAL(9, 2), made DATETIME); "
            f"INSERT INTO {database}.t{table} VALUES {rows};"
            for database in DATABASES
            for table in range(start, end)
        )
    )


def pipeline(file: Path, sink: dict[str, object]) -> str:
    source = {**connection(SOURCE), "username": "sync", "tables": r"shop_[0-9]+.\.*"}
    settings = {"parallelism": PARALLELISM, "execution.runtime-mode": "BATCH"}
    file.write_text(json.dumps({"source": source, "sink": sink, "pipeline": settings}))
    return str(file)


@contextmanager
def counting_connections(counts: list[int]) -> Iterator[None]:
    done = threading.Event()
    cursor = pymysql.connect(host="127.0.0.1", port=int(SOURCE.port), user="root").cursor()
    # The server lists an earlier run's binlog thread until its next heartbeat fails.
    counter_id = int(SOURCE.sql("SELECT CONNECTION_ID()"))

    def watch() -> None:
        while not done.wait(0.02):
            cursor.execute("SHOW PROCESSLIST")
            counts.append(
                sum(row[0] > counter_id and row[1] == "sync" for row in cursor.fetchall())
            )

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def queries_of_plan(file: str) -> int:
    def questions() -> int:
        status = "SHOW GLOBAL STATUS WHERE Variable_name IN ('Questions', 'Com_stmt_prepare')"
        return sum(
            int(word) for server in (SOURCE, TARGET) for word in server.sql(status).split()[1::2]
        )

    first, second = questions(), questions()
    subprocess.run([MILLRACE, "plan", file], check=True, capture_output=True)
    return questions() - second - (second - first)


def copy(tables: int, folder: Path, connections: list[int]) -> tuple[dict[str, Figures], int]:
    """Returns the figures, and the queries of a plan before the copy and of one after it."""
    lake: dict[str, object] = {"type": "parquet", "path": str(folder / "lake")}
    shutil.rmtree(folder / "lake", ignore_errors=True)
    TARGET.sql("".join(f"DROP DATABASE IF EXISTS {name};" for name in [*DATABASES, "_millrace"]))
    POSTGRES.sql(
        "".join(f"DROP SCHEMA IF EXISTS {name} CASCADE;" for name in [*DATABASES, "_millrace"])
    )
    sinks = {"MySQL": connection(TARGET), "PostgreSQL": postgres_connection(), "Parquet": lake}
    files = {name: pipeline(folder / f"{name}.yaml", sink) for name, sink in sinks.items()}
    queries, figures = queries_of_plan(files["MySQL"]), {}
    for name, file in files.items():

        def check(file: str = file) -> None:
            report = json.loads(subprocess.check_output([MILLRACE, "verify", "--json", file]))
            require_equal(
                str(sum(table["equal"] for table in report["tables"])), str(tables * ROWS)
            )

        for step in ("copy", "nothing to do"):
            label, server = (
                f"{name}, {tables:,} tables: {step}",
                POSTGRES if name == "PostgreSQL" else TARGET,
            )
            contender = Contender(
                label, [[MILLRACE, "run", file]], lambda: None, lambda: None, server
            )
            with counting_connections(connections):
                figures[label] = measure(contender, folder / "time.txt")
            print(f"{label}: {figures[label].wall_seconds:.2f} s", flush=True)
        check()
    return figures, queries + queries_of_plan(files["MySQL"])


def run(folder: Path) -> None:
    rights = "SELECT, RELOAD, REPLICATION SLAVE, REPLICATION CLIENT"
    SOURCE.sql(f"CREATE USER sync; GRANT {rights} ON *.* TO sync;")
    SOURCE.sql("".join(f"CREATE DATABASE {name};" for name in DATABASES))
    connections: list[int] = []
    grow(0, 10)
    few, few_queries = copy(500, folder, connections)
    grow(10, 20)
    some, _ = copy(1000, folder, connections)
    grow(20, 100)
    many, many_queries = copy(5000, folder, connections)
    print_figures(few | some | many)
    peak, most = max(measured.peak_megabytes for measured in many.values()), max(connections)
    growth = {
        name: many[f"{name}, 5,000 tables: copy"].wall_seconds
        / few[f"{name}, 500 tables: copy"].wall_seconds
        for name in ("MySQL", "PostgreSQL", "Parquet")
    }
    idle = {name: measured.wall_seconds for name, measured in some.items() if "nothing" in name}
    judge(
        [
            *((f"{name}: under 1 s", f"{wall:.2f} s", wall < 1) for name, wall in idle.items()),
            (f"Source connections: at most {PARALLELISM + 2}", str(most), most <= PARALLELISM + 2),
            (
                "Queries of two plans: no more for 5,000",
                f"{few_queries} and {many_queries}",
                many_queries <= few_queries,
            ),
            ("Memory: under 512 MB", f"{peak:.0f} MB", peak < 512),
            *(
                (
                    f"{name}: ten times the tables in at most 12.5 times the time",
                    f"{factor:.1f}x",
                    factor <= 12.5,
                )
                for name, factor in growth.items()
            ),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
