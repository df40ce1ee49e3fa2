"""Reads Kafka, Iceberg, Doris and StarRocks with their own clients."""

import json
import os
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any


@cache
def consumer() -> Any:
    from confluent_kafka import Consumer

    address = f"127.0.0.1:{os.environ['KAFKA_PORT']}"
    settings = {
        "isolation.level": "read_committed",
        "enable.partition.eof": True,
        "enable.auto.commit": False,
        "fetch.wait.max.ms": 10,
    }
    return Consumer({"bootstrap.servers": address, "group.id": "tests", **settings})


def messages(topic: str) -> list[list[Any]]:
    """The committed ones, for each partition."""
    from confluent_kafka import OFFSET_BEGINNING, TopicPartition

    numbers = consumer().list_topics(topic, 30).topics[topic].partitions
    consumer().assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in numbers])
    partitions: list[list[Any]] = [[] for _ in numbers]
    unfinished = set(numbers)
    while unfinished:
        message = consumer().poll(60)
        if message.error():
            unfinished.discard(message.partition())
        else:
            partitions[message.partition()].append(message)
    return partitions


def change_logs(database: str, table: str) -> list[list[dict[str, Any]]]:
    """Each partition's Debezium messages as the entries of a change log."""
    plain = (
        character if character.isascii() and character.isalnum() or character in ".-" else "_"
        for character in f"{database}.{table}"
    )
    logs = []
    for partition in messages("".join(plain)):
        log = []
        for message in partition:
            value = json.loads(message.value(), parse_float=Decimal)
            if value["op"] == "t":
                log.append({"_op": "truncate"})
            for image, operation in (("before", "delete"), ("after", "insert")):
                if value[image]:
                    log.append({**value[image], "_op": operation, "_key": message.key()})
        logs.append(log)
    return logs


@cache
def catalog(kind: str, warehouse: str) -> Any:
    from pyiceberg.catalog import load_catalog

    if kind == "iceberg":
        return load_catalog(
            "default",
            type="sql",
            uri=f"sqlite:///{Path(warehouse, 'catalog.db')}",
            warehouse=f"file://{warehouse}",
        )
    bucket = {
        "s3.endpoint": f"http://127.0.0.1:{os.environ['S3_PORT']}",
        "s3.region": "us-east-1",
        "s3.access-key-id": "millrace",
        "s3.secret-access-key": "millrace-secret",
    }
    return load_catalog(
        "rest",
        type="rest",
        uri=f"http://127.0.0.1:{os.environ['CATALOG_PORT']}",
        token="pass",
        **bucket,
    )


@cache
def spark(warehouse: str) -> Any:
    from pyspark.sql import SparkSession

    lake = "spark.sql.catalog.default"
    settings = {
        "spark.driver.extraClassPath": f"{Path(__file__).parents[1]}/.tools/spark/*",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.session.timeZone": "UTC",
        lake: "org.apache.iceberg.spark.SparkCatalog",
        f"{lake}.type": "jdbc",
        f"{lake}.uri": f"jdbc:sqlite:{warehouse}/catalog.db",
        f"{lake}.warehouse": warehouse,
    }
    return SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()


def iceberg_facts(kind: str, warehouse: str, database: str, table: str) -> dict[str, object]:
    loaded = catalog(kind, warehouse).load_table((database, table))
    return {
        "format": loaded.format_version,
        "summaries": [snapshot.summary.model_dump() for snapshot in loaded.snapshots()],
        "files": len(list(loaded.scan().plan_files())),
        "partitions": sorted(
            {str(list(task.file.partition)) for task in loaded.scan().plan_files()}
        ),
    }


def iceberg_rows(kind: str, warehouse: str, database: str, table: str) -> list[dict[str, Any]]:
    import pyarrow

    if os.environ.get("READER") == "spark":
        rows = spark(warehouse).table(f"default.`{database}`.`{table}`").toArrow()
    else:
        rows = catalog(kind, warehouse).load_table((database, table)).scan().to_arrow()
    for index, field in enumerate(rows.schema):
        if pyarrow.types.is_timestamp(field.type):
            rows = rows.set_column(index, field.name, rows[index].cast(pyarrow.timestamp("us")))
    return list(rows.to_pylist())


def warehouse_query(kind: str, sql: str) -> list[tuple[object, ...]]:
    import pymysql

    host, port = os.environ[f"{kind.upper()}_QUERY"].split(":")
    client = pymysql.connect(
        host=host, port=int(port), user="root", conv={}, autocommit=None, ssl_disabled=True
    )
    with client, client.cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall())
