"""Times PostgreSQL as a source beside other tools. Run it with `./dev bench postgres`."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import duckdb
import duckdb_extensions
from backlog import CHANGES, count_log_entries, debezium
from measure import (
    POSTGRES,
    Contender,
    Figures,
    Postgres,
    Target,
    alternate,
    judge,
    measure,
    medians,
    postgres_connection,
    print_figures,
    require_equal,
)

SOURCE = Postgres("SOURCE")
SCHEMA, ROWS, BACKLOG = re.split(r"-- @\w+", Path("bench/postgres-orders.sql").read_text())


def job(
    folder: Path,
    name: str,
    sink: Mapping[str, object],
    table: str = "orders",
    mode: str = "initial",
) -> list[str]:
    """The command for a job whose slot, and whose schema in the target, are called `name`."""
    source = {"port": SOURCE.port, "slot.name": name, "scan.startup.mode": mode}
    pipeline = {
        "source": {**postgres_connection(), **source, "tables": f"public.{table}"},
        "route": [{"source-table": f"public.{table}", "sink-table": f"{name}.{table}"}],
        "sink": sink,
        "pipeline": {"parallelism": 2, "execution.runtime-mode": "BATCH"},
    }
    (folder / f"{name}.yaml").write_text(json.dumps(pipeline))
    return ["target/release/millrace", "run", str(folder / f"{name}.yaml")]


def equals_source(schema: str, table: str = "orders") -> Callable[[], None]:
    digest = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {}.{} t"
    return lambda: require_equal(
        POSTGRES.sql(digest.format(schema, table)), SOURCE.sql(digest.format("public", table))
    )


def time_copies(folder: Path, results: dict[str, Figures], runs: int) -> list[Target]:
    lake = folder / "copies"
    sums = "count(*), sum(id), sum(amount::decimal(12, 2)), count(note)"
    expected = SOURCE.sql(f"SELECT {sums} FROM orders")

    def prepare() -> None:
        shutil.rmtree(lake, ignore_errors=True)
        lake.mkdir()

    def check() -> None:
        [row] = duckdb.sql(f"SELECT {sums} FROM '{lake}/**/*.parquet'").fetchall()
        require_equal("\t".join(map(str, row)), expected)

    def peer(name: str) -> list[str]:
        return [sys.executable, "bench/peers.py", name, SOURCE.port, f"{lake}/peer.parquet"]

    duckdb_extensions.import_extension("postgres_scanner")
    sink = {"type": "parquet", "path": str(lake)}
    commands = {
        "Copy to Parquet: Millrace": job(folder, "copy", sink, mode="snapshot"),
        "Copy to Parquet: connectorx + pyarrow": peer("connectorx-from-postgres"),
        "Copy to Parquet: DuckDB": peer("duckdb-from-postgres"),
    }
    contenders = [
        Contender(name, [command], prepare, check, POSTGRES) for name, command in commands.items()
    ]
    results |= alternate(contenders, runs, folder)
    ours, *peers = (results[name].wall_seconds for name in commands)
    speedup = min(peers) / ours
    return [("Copy to Parquet: 1.5x the faster peer", f"{speedup:.2f}x", speedup >= 1.5)]


def checkpoint() -> None:
    """Each writer then pays alike for the first change of a page."""
    POSTGRES.sql("CHECKPOINT")


def followers(folder: Path, turn: int) -> list[Contender]:
    """A job for each sink, brought level with the source."""
    lake, copy = f"lake{turn}", f"copy{turn}"
    to_lake = job(folder, lake, {"type": "parquet", "path": str(folder)})
    to_copy = job(folder, copy, postgres_connection())
    for command in (to_lake, to_copy):
        subprocess.run(command, check=True, capture_output=True)
    return [
        Contender(
            "Log to Parquet: Millrace",
            [to_lake],
            lambda: None,
            lambda: count_log_entries(folder / lake / "orders"),
            POSTGRES,
        ),
        Contender(
            "Log to PostgreSQL: Millrace", [to_copy], checkpoint, equals_source(copy), POSTGRES
        ),
    ]


def subscribe() -> None:
    """Gives the target a `public.orders` that is level with the source, and pauses it."""
    server = f"host=127.0.0.1 port={SOURCE.port} user=postgres sslmode=disable"
    # The jobs have made the table's enum there.
    POSTGRES.sql(SCHEMA[SCHEMA.index("CREATE TABLE") :])
    POSTGRES.sql(f"CREATE SUBSCRIPTION native CONNECTION '{server}' PUBLICATION peers")
    POSTGRES.sql(waiting_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"))
    POSTGRES.sql("ALTER SUBSCRIPTION native DISABLE")


def waiting_until(query: str) -> str:
    return f"DO $$ BEGIN WHILE ({query}) IS NOT TRUE LOOP PERFORM pg_sleep(0.02); END LOOP; END $$"


def peers_of_the_log(folder: Path) -> list[Contender]:
    end = SOURCE.sql("SELECT pg_current_wal_flush_lsn()")
    login = ["-h127.0.0.1", "-Upostgres", "-dpostgres"]
    options = ["-oproto_version=1", "-opublication_names=peers", "-obinary=true"]
    floor = ["pg_recvlogical", *login, f"-p{SOURCE.port}", "--slot=floor", "--start", *options]
    floor += [f"--endpos={end}", "--file=/dev/null", "--fsync-interval=0"]
    applied = waiting_until(f"SELECT max(received_lsn) >= '{end}' FROM pg_stat_subscription")
    native = ["psql", "-Xq", *login, f"-p{POSTGRES.port}"]
    native += ["-cALTER SUBSCRIPTION native ENABLE", f"-c{applied}"]
    discarding = debezium("postgres", SOURCE.port, folder, CHANGES)
    return [
        Contender("Log, discarded: pg_recvlogical", [floor], lambda: None, lambda: None, POSTGRES),
        Contender("Log, discarded: Debezium", [discarding], lambda: None, lambda: None, POSTGRES),
        Contender(
            "Log to PostgreSQL: subscription",
            [native],
            checkpoint,
            equals_source("public"),
            POSTGRES,
        ),
    ]


def time_backlog(folder: Path, results: dict[str, Figures], runs: int) -> list[Target]:
    print("Bringing every contender level with the source", flush=True)
    SOURCE.sql("CREATE PUBLICATION peers FOR TABLE orders")
    # A backlog can be taken only once, so each run has jobs of its own.
    contenders = [contender for turn in range(runs) for contender in followers(folder, turn)]
    subscribe()
    subprocess.run(debezium("postgres", SOURCE.port, folder, 0), check=True, capture_output=True)
    SOURCE.sql("SELECT pg_create_logical_replication_slot('floor', 'pgoutput')")
    POSTGRES.sql("VACUUM (FREEZE, ANALYZE)")
    SOURCE.sql(f"{BACKLOG} CHECKPOINT")

    timings: dict[str, list[Figures]] = {}
    for contender in contenders + peers_of_the_log(folder):
        figures = measure(contender, folder / "time.txt")
        print(f"{contender.name}: {figures.wall_seconds:.2f} s", flush=True)
        timings.setdefault(contender.name, []).append(figures)
    POSTGRES.sql("DROP SUBSCRIPTION native")
    results |= {name: medians(figures) for name, figures in timings.items()}
    lake, copy, floor, _, native = (results[name].wall_seconds for name in timings)
    warm = float((folder / "seconds").read_text()) / 0.9
    print(f"\nDebezium, warmed up: {warm:.1f} s for {CHANGES:,} changes")
    return [
        (
            "Log to Parquet: 5x Debezium, or within 1.3x of pg_recvlogical",
            f"{warm / lake:.1f}x, {lake / floor:.2f}x",
            warm / lake >= 5 or lake / floor <= 1.3,
        ),
        ("Log to PostgreSQL: 1.5x a subscription", f"{native / copy:.2f}x", native / copy >= 1.5),
    ]


def time_one_transaction(folder: Path, results: dict[str, Figures]) -> list[Target]:
    SOURCE.sql("CREATE TABLE big (id int PRIMARY KEY, email varchar(80), amount numeric(12, 2))")
    command = job(folder, "whole", postgres_connection(), "big")
    subprocess.run(command, check=True, capture_output=True)
    SOURCE.sql(
        "INSERT INTO big SELECT n * 10000000 + id, email, amount "
        "FROM generate_series(0, 2) n, orders LIMIT 5000000"
    )
    name = "One transaction of 5M rows: Millrace"
    contender = Contender(name, [command], checkpoint, equals_source("whole", "big"), POSTGRES)
    results[name] = measure(contender, folder / "time.txt")
    peak = results[name].peak_megabytes
    return [("One transaction of 5M rows: under 256 MB", f"{peak:.0f} MB", peak < 256)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the peers of the log run once")
    parser.add_argument("--only", choices=["copy", "backlog", "transaction"])
    arguments = parser.parse_args()
    if missing := [tool for tool in ("java", "mvn", "time") if not shutil.which(tool)]:
        raise SystemExit(f"missing: {' '.join(missing)}")
    print("Loading bench/postgres-orders.sql", flush=True)
    SOURCE.sql(f"{SCHEMA}{ROWS} CHECKPOINT")
    measured: dict[str, Figures] = {}
    targets = []
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only in (None, "copy"):
            targets += time_copies(Path(scratch), measured, arguments.runs)
        if arguments.only in (None, "backlog"):
            targets += time_backlog(Path(scratch), measured, arguments.runs)
        if arguments.only in (None, "transaction"):
            targets += time_one_transaction(Path(scratch), measured)
    print_figures(measured)
    judge(targets)
