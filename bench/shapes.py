"""Gives odd tables and hard work to sinks, and then ten times as much: `./dev bench shapes`."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import duckdb
from measure import (
    SOURCE,
    Contender,
    Figures,
    Target,
    alternate,
    growth,
    judge,
    print_figures,
    require_equal,
)
from sink_shapes import WORKS, Bench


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


def copy(shape: Shape, bench: Bench) -> Figures:
    lake, table, totals = bench.lake, f"bench.{shape.table}", f"COUNT(*), {shape.total}"
    expected = SOURCE.sql(f"SELECT {totals} FROM {table}")

    def check() -> None:
        [row] = duckdb.sql(f"SELECT {totals} FROM '{lake}/**/*.parquet'").fetchall()
        require_equal("\t".join(map(str, row)), expected)

    bench.pipeline(bench.sink("parquet"), tables=table)
    contender = Contender(shape.name, [bench.command("run")], bench.clear, check)
    return alternate([contender], 3, bench.folder)[shape.name]


def grow(shape: Shape, start: int, end: int) -> None:
    SOURCE.sql(
        "SET sql_log_bin = 0; "
        f"SET cte_max_recursion_depth = {end}, block_encryption_mode = 'aes-128-cbc'; "
        f"INSERT INTO bench.{shape.table} WITH RECURSIVE s(i) AS (SELECT {start + 1} UNION ALL "
        f"SELECT i + 1 FROM s WHERE i < {end}) SELECT {shape.values} FROM s"
    )


def odd_tables(bench: Bench) -> list[Target]:
    SOURCE.sql("CREATE DATABASE bench")
    targets = []
    for shape in SHAPES:
        SOURCE.sql(f"CREATE TABLE bench.{shape.table} ({shape.columns})")
        grow(shape, 0, shape.rows)
        few = bench.figures[f"{shape.name}, {shape.rows:,} rows"] = copy(shape, bench)
        grow(shape, shape.rows, 10 * shape.rows)
        many = bench.figures[f"{shape.name}, {10 * shape.rows:,} rows"] = copy(shape, bench)
        targets += growth(shape.name, few, many)
        SOURCE.sql(f"DROP TABLE bench.{shape.table}")
    return targets


def main() -> None:
    works = {"odd_tables": odd_tables, **WORKS}
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--binary", default="target/release/millrace", help="another build")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.binary)
        targets = [target for name in arguments.only for target in works[name](bench)]
    print_figures(bench.figures)
    judge(targets)


if __name__ == "__main__":
    main()
