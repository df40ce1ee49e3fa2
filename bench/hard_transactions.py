"""The part of `./dev bench binlog` for cascades, and for transactions that are held back."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path

from measure import (
    POSTGRES,
    SOURCE,
    TARGET,
    Contender,
    Figures,
    Target,
    connection,
    measure,
    postgres_connection,
    require_equal,
)

CHILDREN = 2_000_000
PARENTS = 200_000
DELETED_PARENTS = 10_000
HELD_ROWS = 200_000
HELD_ROW_BYTES = 10_240


def level_job(folder: Path, name: str, database: str, sink: dict[str, object]) -> list[str]:
    """The command of a job that has just copied `database`."""
    pipeline = {
        "source": {**connection(SOURCE), "tables": rf"{database}.\.*"},
        "sink": sink,
        "pipeline": {"parallelism": 2, "execution.runtime-mode": "BATCH"},
    }
    file = folder / f"{name}-{database}.yaml"
    file.write_text(json.dumps(pipeline))
    command = ["target/release/millrace", "run", str(file)]
    subprocess.run(command, check=True, capture_output=True)
    return command


def numbers(count: int) -> str:
    return (
        "(WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 999) "
        "SELECT a.n * 1000 + b.n AS i "
        "FROM (SELECT n FROM s UNION ALL SELECT n + 1000 FROM s) a, s b "
        f"WHERE a.n < {count // 1000}) numbers"
    )


def has_children(database: str, query: Callable[[str], str]) -> Callable[[], None]:
    summary = f"SELECT CONCAT(COUNT(*), ' ', SUM(id)) FROM {database}.child"
    return lambda: require_equal(query(summary).strip(), SOURCE.sql(summary).strip())


def verified(command: list[str]) -> Callable[[], object]:
    verify = [command[0], "verify", "--strict", command[2]]
    return lambda: subprocess.run(verify, check=True, capture_output=True)


def time_cascades(folder: Path, results: dict[str, Figures]) -> list[Target]:
    """The same rows go: once by a foreign key, and once by deletes that the binlog has."""
    rules = {"logged": "", "cascaded": "ON DELETE CASCADE"}
    contenders = []
    for database, rule in rules.items():
        SOURCE.sql(
            f"SET sql_log_bin = 0, foreign_key_checks = 0; CREATE DATABASE {database}; "
            f"USE {database}; CREATE TABLE parent (id INT PRIMARY KEY); "
            "CREATE TABLE child (id INT PRIMARY KEY, parent INT, note VARCHAR(40), "
            f"FOREIGN KEY (parent) REFERENCES parent (id) {rule}); "
            f"INSERT INTO parent SELECT i FROM {numbers(PARENTS)} ORDER BY i; "
            f"INSERT INTO child SELECT i, i % {PARENTS}, MD5(i) FROM {numbers(CHILDREN)} ORDER BY i"
        )
        for kind, sink, server in [
            ("MySQL", connection(TARGET), TARGET),
            ("PostgreSQL", postgres_connection(), POSTGRES),
        ]:
            command = level_job(folder, kind, database, sink)
            check = has_children(database, server.sql)
            contenders.append(
                Contender(f"{kind}: {database} deletes", [command], lambda: None, check, server)
            )
        lake: dict[str, object] = {"type": "parquet", "path": str(folder / database)}
        command = level_job(folder, "Parquet", database, lake)
        contenders.append(
            Contender(f"Parquet: {database} deletes", [command], lambda: None, verified(command))
        )
    for database, rule in rules.items():
        deletes = [
            ("" if rule else f"DELETE FROM child WHERE parent = {parent}; ")
            + f"DELETE FROM parent WHERE id = {parent};"
            for parent in range(0, PARENTS, PARENTS // DELETED_PARENTS)
        ]
        SOURCE.sql(f"USE {database}; " + "\n".join(f"BEGIN; {sql} COMMIT;" for sql in deletes))
    for contender in sorted(contenders, key=lambda contender: contender.name):
        results[contender.name] = measure(contender, folder / "time.txt")
    targets = []
    for kind in ("MySQL", "PostgreSQL", "Parquet"):
        logged, cascaded = (results[f"{kind}: {name} deletes"].wall_seconds for name in rules)
        target = f"Cascades into {kind}: at most 3x logged deletes"
        targets.append((target, f"{cascaded / logged:.1f}x", cascaded <= 3 * logged))
    return targets


def time_held(folder: Path, results: dict[str, Figures]) -> list[Target]:
    """One transaction of 2 GB of each kind."""
    kinds = {
        "savepoint": "BEGIN; INSERT INTO t VALUES (-1, ''); SAVEPOINT s; {}; COMMIT",
        "xa": "XA START 'x'; {}; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'",
        "compressed": "SET binlog_transaction_compression = ON; {}",
    }
    value = f"REPEAT(MD5(i), {HELD_ROW_BYTES // 32})"
    insert = f"INSERT INTO t SELECT i, {value} FROM {numbers(HELD_ROWS)} ORDER BY i"
    targets = []
    for kind, transaction in kinds.items():
        SOURCE.sql(f"CREATE DATABASE {kind}; CREATE TABLE {kind}.t (id INT PRIMARY KEY, v TEXT)")
        command = level_job(folder, "held", kind, {"type": "parquet", "path": str(folder / kind)})
        SOURCE.sql(f"USE {kind}; {transaction.format(insert)}")
        name = f"Parquet: 2 GB at once, {kind}"
        contender = Contender(name, [command], lambda: None, verified(command))
        results[name] = measure(contender, folder / "time.txt")
        peak = results[name].peak_megabytes
        targets.append((f"2 GB at once, {kind}: under 256 MB", f"{peak:.0f} MB", peak < 256))
        SOURCE.sql(f"DROP DATABASE {kind}")
    return targets
