"""Damages three of 2M rows in each kind of database. Run it with `./dev bench verify`."""

import json
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path

from measure import (
    POSTGRES,
    SOURCE,
    TARGET,
    Contender,
    Figures,
    Server,
    Target,
    connection,
    judge,
    measure,
    postgres_connection,
    print_figures,
)

MILLRACE = "target/release/millrace"
DAMAGE = """
    UPDATE {table} SET email = replace(email, '@', 'A') WHERE id = 1234567;
    UPDATE {table} SET id = 2000001 WHERE id = 7;
"""
EXPECTED = [
    ("differing", "id = 1234567", ["email"]),
    ("extra", "id = 2000001", []),
    ("missing", "id = 7", []),
]


def verify(
    name: str, sink: dict[str, object], damage: Callable[[], object], server: Server, folder: Path
) -> tuple[dict[str, Figures], list[Target]]:
    file, report = folder / "job.yaml", folder / "report.json"
    source = {**connection(SOURCE), "tables": "bench.orders"}
    settings = {"parallelism": 2, "execution.runtime-mode": "BATCH"}
    file.write_text(json.dumps({"source": source, "sink": sink, "pipeline": settings}))
    copying = Contender("copy", [[MILLRACE, "run", str(file)]], lambda: None, lambda: None, server)
    copy = measure(copying, folder / "time.txt")
    damage()

    def step(label: str, flags: str, exit_status: int) -> tuple[str, Figures]:
        command = [
            [
                "sh",
                "-c",
                f'exec {MILLRACE} verify --json {flags} "$0" > "$1"',
                str(file),
                str(report),
            ]
        ]
        contender = Contender(label, command, lambda: None, lambda: None, server, exit_status)
        return f"{name}: {label}", measure(contender, folder / "time.txt")

    figures = dict([(f"{name}: the copy", copy), step("verify, which exits 3", "", 3)])
    found = [
        (
            difference["kind"],
            difference["key"],
            [column["column"] for column in difference["columns"]],
        )
        for difference in json.loads(report.read_text())["tables"][0]["differences"]
    ]
    figures |= [step("--repair", "--repair", 0), step("verify, which exits 0", "", 0)]
    cost = figures[f"{name}: verify, which exits 3"].cpu_seconds / copy.cpu_seconds
    return figures, [
        (f"{name}: just the three rows", f"{len(found)} found", found == EXPECTED),
        (f"{name}: within 2x the copy's CPU", f"{cost:.1f}x", cost <= 2),
    ]


def run(folder: Path) -> None:
    print("Loading bench/orders.sql", flush=True)
    SOURCE.sql("CREATE DATABASE bench; USE bench;\n" + Path("bench/orders.sql").read_text())
    damage, database = DAMAGE.format(table="bench.orders"), folder / "out.db"

    def damage_sqlite() -> None:
        sqlite3.connect(database).executescript(DAMAGE.format(table="bench_orders"))

    results = [
        verify("MySQL", connection(TARGET), lambda: TARGET.sql(damage), TARGET, folder),
        verify("PostgreSQL", postgres_connection(), lambda: POSTGRES.sql(damage), POSTGRES, folder),
        verify("SQLite", {"type": "sqlite", "path": str(database)}, damage_sqlite, TARGET, folder),
    ]
    figures = {name: measured for part, _ in results for name, measured in part.items()}
    print_figures(figures)
    peak = max(measured.peak_megabytes for measured in figures.values())
    targets = [target for _, part in results for target in part]
    judge([*targets, ("Memory: under 256 MB", f"{peak:.0f} MB", peak < 256)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
