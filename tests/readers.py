"""Reads what Millrace wrote with readers that are not ours.

readers.py query KIND PATH SQL             prints rows, separated by tabs
readers.py rows KIND PATH DB T COLS KEY    prints a table's present rows
readers.py compare KIND PATH PORT DB...    fails unless each DB's tables match those in PATH
readers.py compare-postgres KIND PATH PORT DB MYSQL_PORT
                                           the same for the schema `public` of a PostgreSQL database
readers.py messages kafka PATH TOPIC       prints each message's partition, headers, key and value
readers.py facts KIND PATH DB T            prints Iceberg's snapshots and partitions as JSON
readers.py objects PREFIX                  prints the names in the S3 bucket
readers.py bucket                          makes that bucket

KIND is sqlite, parquet, csv, jsonl, s3 (Parquet below PATH) or iceberg; or with PATH unused,
postgres, kafka, rest (Iceberg in S3), doris or starrocks. `compare` leaves out the tables that
EXCLUDED lists. With READER=spark, Spark reads Iceberg in place of pyiceberg.
"""

import base64
import csv
import gc
import json
import os
import sqlite3
import sys
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

import clients

BYTES = ("binary", "blob", "geom", "point", "linestring", "polygon", "vector")
BUCKET = "lake"
Row = tuple[object, ...]
# Each table's name, its FROM clause, its columns with their base types, and its key.
POSTGRES_TABLES = """
    SELECT relname, concat(CASE relkind WHEN 'r' THEN 'ONLY ' END, c.oid::regclass),
      array_agg(attname::text ORDER BY attnum),
      array_agg(coalesce(nullif(typbasetype, 0), t.oid)::regtype::text ORDER BY attnum),
      coalesce(array_agg(attname::text) FILTER (WHERE attnum IN (SELECT unnest(indkey) FROM pg_index
        WHERE indrelid = c.oid AND indimmediate AND (indisprimary OR indisreplident))), '{}')
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    JOIN pg_type t ON t.oid = atttypid
    WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition
    GROUP BY c.oid"""
# For `canonical`, the types whose values a target may spell in its own way.
POSTGRES_TYPES = {
    "bytea": "blob",
    "boolean": "boolean",
    "timestamp without time zone": "datetime",
    "timestamp with time zone": "timestamp",
    "time without time zone": "time",
}
POSTGRES_VALUES = {"bytea": "{0}", "boolean": "{0}"}


def s3() -> Any:
    import boto3
    import botocore.config

    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{os.environ['S3_PORT']}",
        aws_access_key_id="millrace",
        aws_secret_access_key="millrace-secret",
        region_name="us-east-1",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )


def objects(client: Any, prefix: str) -> list[str]:
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix + "/")
    return [entry["Key"] for page in pages for entry in page.get("Contents", [])]


def download(prefix: str, folder: str) -> str:
    client = s3()
    for key in objects(client, prefix):
        Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, key).write_bytes(client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
    return str(Path(folder, prefix))


@cache
def duck() -> Any:
    import duckdb

    return duckdb.connect().execute("SET TimeZone = 'UTC'")


def postgres_connection(port: str, database: str) -> Any:
    import psycopg
    from psycopg.types.string import TextLoader

    settings = [
        "timezone=UTC",
        "datestyle=ISO",
        "intervalstyle=postgres",
        "extra_float_digits=3",
        "bytea_output=hex",
    ]
    options = " ".join(f"-c {setting}" for setting in settings)
    client = psycopg.connect(
        host="127.0.0.1", port=port, user="postgres", dbname=database, options=options
    )
    for name in ("json", "date", "timestamp", "timestamptz", "time", "interval"):
        client.adapters.register_loader(name, TextLoader)
    return client


def query(kind: str, path: str, sql: str) -> list[Row]:
    if kind == "sqlite":
        with sqlite3.connect(path) as database:
            return database.execute(sql).fetchall()
    if kind in ("doris", "starrocks"):
        return clients.warehouse_query(kind, sql)
    if kind == "postgres":
        with postgres_connection(os.environ["POSTGRES_PORT"], "postgres") as client:
            return list(client.execute(sql.encode(), binary=False).fetchall())
    connection = duck()
    connection.execute("SET file_search_path = ?", [path])
    result = connection.sql(sql)
    # Python would need a time zone package for instants.
    casts = [
        f"#{index}::TIMESTAMP" if "WITH TIME ZONE" in str(data_type) else f"#{index}"
        for index, data_type in enumerate(result.types, 1)
    ]
    return list(result.project(", ".join(casts)).fetchall())


def spark_query(script: str) -> list[Row]:
    """The rows of a script's last statement."""
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    spark = builder.config("spark.sql.session.timeZone", "UTC").getOrCreate()
    results = [spark.sql(statement) for statement in script.split(";\n")]
    return [tuple(row) for row in results[-1].collect()]


def file_rows(kind: str, folder: Path) -> Iterator[dict[str, object]]:
    for file in sorted(folder.rglob(f"*.{kind}")):
        if kind == "parquet":
            relation = f"read_parquet('{str(file).replace("'", "''")}', hive_partitioning = false)"
            names = [str(row[0]) for row in query(kind, "", f"DESCRIBE FROM {relation}")]
            for row in query(kind, "", f"FROM {relation}"):
                yield dict(zip(names, row, strict=True))
        elif kind == "jsonl":
            yield from map(json.loads, file.read_bytes().splitlines())
        else:
            csv.field_size_limit(sys.maxsize)
            # Before 3.13, Python cannot tell "" from nothing, so the tests set `null-text`.
            with file.open(newline="", encoding="utf-8") as lines:
                for line in csv.DictReader(lines, strict=True):
                    yield {name: None if text == "<null>" else text for name, text in line.items()}


def present_rows(
    kind: str, path: str, database: str, table: str, columns: list[str], key: list[str]
) -> list[Row]:
    """For a change log, what its entries leave."""
    if kind in ("sqlite", "postgres"):
        relation = f'"{database}_{table}"' if kind == "sqlite" else f'"{database}"."{table}"'
        names = ", ".join(f'target."{column}"' for column in columns)
        return query(kind, path, f"SELECT {names} FROM {relation} target")
    if kind in ("doris", "starrocks"):
        return query(kind, path, f"SELECT `{'`, `'.join(columns)}` FROM `{database}`.`{table}`")
    if kind in ("iceberg", "rest"):
        return [
            tuple(row[name] for name in columns)
            for row in clients.iceberg_rows(kind, path, database, table)
        ]
    if kind == "kafka":
        return [
            row
            for log in clients.change_logs(database, table)
            for row in replay(log, columns, ["_key"] if key else [])
        ]
    entries = list(file_rows(kind, Path(path, database, table)))
    return replay(
        sorted(entries, key=lambda entry: int(str(entry.get("_sequence", 0)))), columns, key
    )


def replay(entries: list[dict[str, object]], columns: list[str], key: list[str]) -> list[Row]:
    rows: dict[Row, list[Row]] = {}
    for entry in entries:
        alike = rows.setdefault(tuple(entry.get(name) for name in key or columns), [])
        if entry.get("_op") == "truncate":
            rows.clear()
        elif entry.get("_op") in ("delete", "update_before"):
            alike[-1:] = []
        else:
            if key and "_op" in entry:
                alike.clear()
            alike.append(tuple(entry.get(name) for name in columns))
    return [row for alike in rows.values() for row in alike]


@cache
def source_connection(port: str) -> Any:
    import pymysql

    return pymysql.connect(
        host="127.0.0.1",
        port=int(port),
        user="root",
        init_command="SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = ''",
        autocommit=True,
        ssl_disabled=True,
    )


def mysql(port: str, sql: str) -> list[tuple[str, ...]]:
    with source_connection(port).cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall())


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
        return base64.b64decode(value) if isinstance(value, str) else value
    if data_type == "boolean":
        return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
    text = value.decode() if isinstance(value, bytes) else str(value)
    if data_type in ("float", "double"):
        # PostgreSQL prints a float with just the digits that tell it from other floats.
        return array("f", [float(text)])[0] if data_type == "float" else float(text)
    if data_type in ("decimal", "year") or data_type.endswith("int"):
        return Decimal(text)
    if isinstance(value, datetime | time) or data_type in ("datetime", "timestamp", "time"):
        text = text.removesuffix("+00").removesuffix("Z")
        return text.rstrip("0").rstrip(".") if "." in text else text
    return text


def compare(kind: str, path: str, port: str, database: str) -> None:
    tables: dict[str, list[tuple[str, str]]] = {}
    keys: dict[str, list[str]] = {}
    for table, column, data_type, role in mysql(
        port,
        "SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE, COLUMN_KEY FROM information_schema.COLUMNS "
        "JOIN information_schema.TABLES USING (TABLE_SCHEMA, TABLE_NAME) "
        f"WHERE TABLE_SCHEMA = '{database}' AND TABLE_TYPE = 'BASE TABLE' "
        "ORDER BY ORDINAL_POSITION",
    ):
        tables.setdefault(table, []).append((column, data_type))
        keys.setdefault(table, []).extend([column] * (role == "PRI"))
    if not tables:
        sys.exit(f"{database} has no tables")
    for table, columns in tables.items():
        if table in os.environ.get("EXCLUDED", "").split():
            continue
        types = [data_type for _, data_type in columns]
        selected = ", ".join(as_hex(*column) for column in columns)
        source = [
            tuple(None if cell is None else bytes.fromhex(cell) for cell in row)
            for row in mysql(port, f"SELECT {selected} FROM `{database}`.`{table}`")
        ]
        names = [column for column, _ in columns]
        target = present_rows(kind, path, database, table, names, keys[table])
        require_same(f"{database}.{table}", source, target, types)


def require_same(table: str, source: Sequence[Row], target: list[Row], types: list[str]) -> None:
    expected, actual = (
        Counter(tuple(map(canonical, row, types)) for row in rows) for rows in (source, target)
    )
    if expected != actual:
        missing, extra = list(expected - actual)[:2], list(actual - expected)[:2]
        sys.exit(f"{table}: missing {str(missing)[:1500]}, extra {str(extra)[:1500]}")


def compare_postgres(kind: str, path: str, port: str, database: str, mysql_port: str) -> None:
    source = postgres_connection(port, database)
    tables = source.execute(POSTGRES_TABLES).fetchall()
    if not tables:
        sys.exit(f"{database} has no tables")
    for table, relation, columns, type_names, key in tables:
        types = [POSTGRES_TYPES.get(name, "text") for name in type_names]
        selected = ", ".join(
            POSTGRES_VALUES.get(name, "CASE num_nulls({0}) WHEN 0 THEN concat({0}) END").format(
                f'"{column}"'
            )
            for column, name in zip(columns, type_names, strict=True)
        )
        rows = source.execute(f"SELECT {selected} FROM {relation}".encode()).fetchall()
        if table in os.environ.get("EXCLUDED", "").split():
            continue
        if kind == "mysql":
            names = ", ".join(f"`{column}`" for column in columns)
            target: list[Row] = list(
                mysql(mysql_port, f"SELECT {names} FROM `{database}`.`{table}`")
            )
        else:
            target = present_rows(kind, path, database, table, columns, key)
        require_same(f"{database}.{table}", rows, target, types)


def main(verb: str, arguments: list[str], scratch: str) -> list[Row]:
    if verb == "bucket":
        client = s3()
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 100_000)
        return []
    if verb == "objects":
        return [(key,) for key in objects(s3(), arguments[0])]
    kind, path, *rest = arguments
    if kind == "s3":
        kind, path = "parquet", download(path, scratch)
    if verb == "query":
        return query(kind, path, *rest)
    if verb == "spark":
        return spark_query(*rest)
    if verb == "facts":
        return [(json.dumps(clients.iceberg_facts(kind, path, *rest)),)]
    if verb == "messages":
        return [
            (
                message.partition(),
                ",".join(f"{name}={value.decode()}" for name, value in message.headers() or []),
                message.key().decode(),
                message.value() and message.value().decode(),
            )
            for partition in clients.messages(rest[0])
            for message in partition
        ]
    if verb == "compare-postgres":
        compare_postgres(kind, path, *rest)
        return []
    if verb == "rows":
        columns, key = (names.replace(",", " ").split() for names in rest[2:])
        return present_rows(kind, path, rest[0], rest[1], columns, key)
    for database in rest[1:]:
        compare(kind, path, rest[0], database)
    return []


if __name__ == "__main__":
    # Collecting takes a fifth of the time of a process that mostly imports, and then ends.
    gc.disable()
    with tempfile.TemporaryDirectory() as temporary:
        for result_row in main(sys.argv[1], sys.argv[2:], temporary):
            print("\t".join("NULL" if cell is None else str(cell) for cell in result_row))
