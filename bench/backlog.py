"""What the benchmarks of a log's backlog share, whichever database it is of."""

import subprocess
from pathlib import Path

import duckdb
from measure import require_equal

CHANGES = 1_000_000


def debezium(connector: str, port: str, folder: Path, count: int, *broker: str) -> list[str]:
    subprocess.run(["scripts/java-packages", "bench/debezium"], check=True)
    program = ["bench/debezium/Follow.java", connector, port, str(folder), str(count), *broker]
    return ["java", "-XX:+UseParallelGC", "-cp", ".tools/debezium/*", *program]


def count_log_entries(table_folder: Path) -> None:
    images = f"FROM '{table_folder}/*.parquet' WHERE _op NOT IN ('snapshot', 'update_before')"
    require_equal(str(duckdb.sql(f"SELECT COUNT(*) {images}").fetchall()[0][0]), str(CHANGES))
