"""Reads what Millrace wrote with readers that are not ours: DuckDB and Python's SQLite.

readers.py query parquet|sqlite PATH SQL         prints rows, separated by tabs
readers.py compare parquet|sqlite PATH PORT DB   fails unless DB's tables match those in PATH
"""

import sqlite3
import subprocess
import sys
from collections import Counter
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path

import duckdb

BYTES = ("binary", "blob", "geom", "point", "linestring", "polygon", "vector")


def query(kind: str, path: str, sql: str) -> list[tuple[object, ...]]:
    if kind == "sqlite":
        return sqlite3.connect(path).execute(sql).fetchall()
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'UTC'")
    connection.execute("SET file_search_path = ?", [path])
    result = connection.sql(sql)
    # Python would need a time zone package for instants.
    casts = [
        f"#{index}::TIMESTAMP" if "WITH TIME ZONE" in str(data_type) else f"#{index}"
        for index, data_type in enumerate(result.types, 1)
    ]
    return result.project(", ".join(casts)).fetchall()


def mysql(port: str, sql: str) -> list[list[str]]:
    client = ["mysql", "--no-defaults", "-h127.0.0.1", f"-P{port}", "-uroot", "-NB"]
    options = ["--default-character-set=utf8mb4", "--max-allowed-packet=1G"]
    session = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = '';"
    output = subprocess.check_output([*client, *options, "-e", session + sql], text=True)
    return [line.split("\t") for line in output.splitlines()]


def as_hex(column: str, data_type: str) -> str:
    """SQL for a column as the hexadecimal of its bytes or of its text."""
    name = f"`{column}`"
    if any(word in data_type for word in BYTES):
        return f"HEX({name})"
    number = {"float": f"CAST({name} AS DOUBLE)", "bit": f"CAST({name} AS UNSIGNED)"}
    return f"HEX(CONVERT({number.get(data_type, name)} USING utf8mb4))"


def canonical(value: object, data_type: str) -> object:
    """One form for a value, whether it is typed or is MySQL's text for it."""
    if value is None or any(word in data_type for word in BYTES):
        return value
    text = value.decode() if isinstance(value, bytes) else str(value)
    if data_type in ("float", "double"):
        return float(text)
    if data_type in ("decimal", "year") or data_type.endswith("int"):
        return Decimal(text)
    if isinstance(value, datetime | time) or data_type in ("datetime", "timestamp", "time"):
        return text.rstrip("0").rstrip(".") if "." in text else text
    return text


def compare(kind: str, path: str, port: str, database: str) -> None:
    tables: dict[str, list[tuple[str, str]]] = {}
    for table, column, data_type in mysql(
        port,
        "SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE FROM information_schema.COLUMNS "
        "JOIN information_schema.TABLES USING (TABLE_SCHEMA, TABLE_NAME) "
        f"WHERE TABLE_SCHEMA = '{database}' AND TABLE_TYPE = 'BASE TABLE' "
        "ORDER BY ORDINAL_POSITION",
    ):
        tables.setdefault(table, []).append((column, data_type))
    if not tables:
        sys.exit(f"{database} has no tables")
    for table, columns in tables.items():
        types = [data_type for _, data_type in columns]
        selected = ", ".join(as_hex(*column) for column in columns)
        source = [
            tuple(None if cell == "NULL" else bytes.fromhex(cell) for cell in row)
            for row in mysql(port, f"SELECT {selected} FROM `{database}`.`{table}`")
        ]
        files = f"'{Path(path, database, table)}/*.parquet'"
        relation = files if kind == "parquet" else f'"{database}_{table}"'
        names = ", ".join(f'"{column}"' for column, _ in columns)
        target = query(kind, path, f"SELECT {names} FROM {relation}")
        expected, actual = (
            Counter(tuple(map(canonical, row, types)) for row in rows) for rows in (source, target)
        )
        if expected != actual:
            missing, extra = list(expected - actual)[:2], list(actual - expected)[:2]
            sys.exit(f"{table}: missing {str(missing)[:1500]}, extra {str(extra)[:1500]}")


if __name__ == "__main__":
    if sys.argv[1] == "compare":
        compare(*sys.argv[2:])
    else:
        for result_row in query(*sys.argv[2:]):
            print("\t".join("NULL" if cell is None else str(cell) for cell in result_row))
