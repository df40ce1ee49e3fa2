"""Copies tables of odd shapes, and then ten times their rows. Run it with `./dev bench shapes`."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import duckdb
from measure import (
    SOURCE,
    Contender,
    Figures,
    alternate,
    connection,
    judge,
    print_figures,
    require_equal,
)


@dataclass(frozen=True)
class Shape:
    name: str
    table: str
    rows: int
    # Its columns, and their values for the number `i`.
    columns: str
    values: str
    # Gives the same in MySQL and in DuckDB.
    total: str


WIDE = [("INT", "i * 7 + #"), ("VARCHAR(20)", "CONCAT('v', i % 5000 + #)"), ("DOUBLE", "i / 3e0")]
USUAL = "status, quantity, amount, weight, email, phone, city, note, created_at, updated_at"
SHAPES = [
    Shape(
        "200 columns",
        "wide",
        50_000,
        "id INT PRIMARY KEY, " + ", ".join(f"c{n} {WIDE[n % 3][0]}" for n in range(199)),
        "i, " + ", ".join(WIDE[n % 3][1].replace("#", str(n)) for n in range(199)),
        "SUM(c198)",
    ),
    Shape(
        "10 MB blobs",
        "blobs",
        10,
        "id INT PRIMARY KEY, body LONGBLOB",
        "i, AES_ENCRYPT(REPEAT('x', 10000000), i, REPEAT('v', 16))",
        "SUM(OCTET_LENGTH(body))",
    ),
    Shape(
        "A skewed text key",
        "skewed",
        300_000,
        "id VARCHAR(60) PRIMARY KEY, n INT, note VARCHAR(60)",
        "CONCAT(IF(i % 100, 'customer/de/berlin/', MD5(i % 997)), LPAD(i, 9, '0')), i, SHA1(i)",
        "SUM(n)",
    ),
]


def copy(label: str, table: str, total: str, folder: Path, runs: int = 3) -> Figures:
    lake, file = folder / "lake", folder / "job.yaml"
    source = {**connection(SOURCE), "tables": f"bench.{table}", "scan.startup.mode": "snapshot"}
    sink = {"type": "parquet", "path": str(lake)}
    file.write_text(json.dumps({"source": source, "sink": sink, "pipeline": {"parallelism": 2}}))
    expected = SOURCE.sql(f"SELECT COUNT(*), {total} FROM bench.{table}")

    def check() -> None:
        [row] = duckdb.sql(f"SELECT COUNT(*), {total} FROM '{lake}/**/*.parquet'").fetchall()
        require_equal("\t".join(map(str, row)), expected)

    command = [["target/release/millrace", "run", str(file)]]
    contender = Contender(label, command, lambda: shutil.rmtree(lake, ignore_errors=True), check)
    return alternate([contender], runs, folder)[label]


def grow(shape: Shape, start: int, end: int) -> None:
    SOURCE.sql(
        f"SET cte_max_recursion_depth = {end}, block_encryption_mode = 'aes-128-cbc'; "
        f"INSERT INTO bench.{shape.table} WITH RECURSIVE s(i) AS (SELECT {start + 1} UNION ALL "
        f"SELECT i + 1 FROM s WHERE i < {end}) SELECT {shape.values} FROM s"
    )


def run(folder: Path) -> None:
    SOURCE.sql("CREATE DATABASE bench")
    pairs: dict[str, tuple[int, Figures, Figures]] = {}
    for shape in SHAPES:
        SOURCE.sql(f"CREATE TABLE bench.{shape.table} ({shape.columns})")
        grow(shape, 0, shape.rows)
        few = copy(shape.name, shape.table, shape.total, folder)
        grow(shape, shape.rows, 10 * shape.rows)
        pairs[shape.name] = shape.rows, few, copy(shape.name, shape.table, shape.total, folder)
        SOURCE.sql(f"DROP TABLE bench.{shape.table}")
    name, rows = "The usual table", 2_000_000
    SOURCE.sql("USE bench;\n" + Path("bench/orders.sql").read_text())
    few = copy(name, "orders", "SUM(customer_id)", folder)
    for turn in range(1, 10):
        SOURCE.sql(
            f"INSERT INTO bench.orders SELECT id + {turn * rows}, customer_id, {USUAL} "
            f"FROM bench.orders WHERE id <= {rows}"
        )
    pairs[name] = rows, few, copy(name, "orders", "SUM(customer_id)", folder, 1)

    targets = []
    figures: dict[str, Figures] = {}
    for name, (rows, few, many) in pairs.items():
        figures |= {f"{name}, {rows:,} rows": few, f"{name}, {10 * rows:,} rows": many}
        time = many.wall_seconds / few.wall_seconds
        memory = many.peak_megabytes / few.peak_megabytes
        targets.append((f"{name}: at most 12.5 times the time", f"{time:.1f}x", time <= 12.5))
        targets.append((f"{name}: at most 1.5 times the memory", f"{memory:.2f}x", memory <= 1.5))
    print_figures(figures)
    judge(targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
