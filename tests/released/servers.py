"""Moves what a release has stored in the test servers into a folder, and back.

servers.py FOLDER    restores the dumps in FOLDER/dumps

Every database, schema and topic that belongs to the fixture has `released` in its name.
"""

import base64
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
import clients
import readers

MARK = "released"
WAREHOUSES = {"doris": "UNIQUE", "starrocks": "PRIMARY"}


def mysql_options(server: str) -> list[str]:
    return ["--no-defaults", "-h127.0.0.1", "-uroot", f"-P{os.environ[f'{server}_PORT']}"]


def mysql(server: str, sql: str) -> list[list[str]]:
    """Runs statements in a session of their own."""
    options = [*mysql_options(server), "-NB", "--default-character-set=utf8mb4"]
    output = subprocess.check_output(["mysql", *options, "-e", sql], text=True)
    return [line.split("\t") for line in output.splitlines()]


def postgres_options() -> list[str]:
    return ["-h127.0.0.1", "-Upostgres", f"-p{os.environ['POSTGRES_PORT']}"]


def kafka_settings() -> dict[str, str]:
    return {"bootstrap.servers": f"127.0.0.1:{os.environ['KAFKA_PORT']}"}


def dump_mysql(server: str) -> bytes:
    listed = mysql(server, f"SHOW DATABASES LIKE '{MARK}%'")
    options = ["--set-gtid-purged=OFF", "--skip-comments", "--databases"]
    databases = [name for [name] in listed]
    return subprocess.check_output(["mysqldump", *mysql_options(server), *options, *databases])


def dump_topics() -> dict[str, Any]:
    def text(raw: bytes | None) -> str | None:
        return None if raw is None else raw.decode()

    return {
        topic: [
            [(text(message.key()), text(message.value())) for message in partition]
            for partition in clients.messages(topic)
        ]
        for topic in clients.consumer().list_topics(timeout=30).topics
        if MARK in topic
    }


def dump_warehouse(kind: str) -> list[dict[str, Any]]:
    tables = []
    for (database,) in clients.warehouse_query(kind, "SHOW DATABASES"):
        if MARK not in str(database) and database != "millrace":
            continue
        for (table,) in clients.warehouse_query(kind, f"SHOW TABLES FROM `{database}`"):
            name = f"`{database}`.`{table}`"
            columns = [row[1:] for row in clients.warehouse_query(kind, f"DESC {name} ALL")]
            names = [str(column[0]) for column in columns]
            rows = clients.warehouse_query(kind, f"SELECT `{'`, `'.join(names)}` FROM {name}")
            records = [dict(zip(names, row, strict=True)) for row in rows]
            if database == "millrace":
                records = [record for record in records if MARK in str(record["job"])]
            tables.append({"name": [database, table], "columns": columns, "rows": records})
    return tables


def dump(folder: Path, pg_dump: Path) -> None:
    dumps = folder / "dumps"
    dumps.mkdir()
    (dumps / "source.sql").write_bytes(dump_mysql("RESTORED"))
    (dumps / "mysql.sql").write_bytes(dump_mysql("TARGET"))
    schemas = subprocess.check_output([pg_dump, *postgres_options(), f"--schema={MARK}*"])
    (dumps / "postgres.sql").write_bytes(schemas)
    (dumps / "kafka.json").write_text(json.dumps(dump_topics()))
    for kind in WAREHOUSES:
        (dumps / f"{kind}.json").write_text(json.dumps(dump_warehouse(kind)))
    readers.download(MARK, str(dumps / "s3"))


def restore_topics(topics: dict[str, Any]) -> None:
    from confluent_kafka import Producer
    from confluent_kafka.admin import AdminClient, NewTopic

    admin, producer = AdminClient(kafka_settings()), Producer(kafka_settings())
    wanted = [NewTopic(topic, len(partitions)) for topic, partitions in topics.items()]
    for creation in admin.create_topics(wanted).values():
        creation.result()
    for topic, partitions in topics.items():
        for partition, messages in enumerate(partitions):
            for key, value in messages:
                producer.produce(topic, value, key, partition)
    if producer.flush(60):
        sys.exit("Kafka has not taken every message")


def restore_warehouse(kind: str, tables: list[dict[str, Any]]) -> None:
    for table in tables:
        database, name = table["name"]
        definitions = [
            f"`{column}` {data_type.replace('text', 'string')} {'NOT ' * (nullable == 'NO')}NULL"
            for column, data_type, nullable, _ in table["columns"]
        ]
        key = ", ".join(f"`{column[0]}`" for column in table["columns"] if column[3] == "true")
        clients.warehouse_query(kind, f"CREATE DATABASE IF NOT EXISTS `{database}`")
        body = ",\n  ".join(definitions)
        clients.warehouse_query(
            kind,
            f"CREATE TABLE IF NOT EXISTS `{database}`.`{name}` (\n  {body}\n)\n"
            f"{WAREHOUSES[kind]} KEY({key})\nDISTRIBUTED BY HASH({key})\n"
            "PROPERTIES ('replication_num' = '1', 'enable_unique_key_merge_on_write' = 'true')",
        )
        load_rows(kind, database, name, table["rows"])


def load_rows(kind: str, database: str, table: str, rows: list[dict[str, Any]]) -> None:
    """A Stream Load, which the frontend redirects to a backend."""
    headers = {
        "authorization": f"Basic {base64.b64encode(b'root:').decode()}",
        "expect": "100-continue",
        "label": f"{MARK}-{database}-{table}",
    }
    url = f"http://{os.environ[f'{kind.upper()}_HTTP']}/api/{database}/{table}/_stream_load"
    request = urllib.request.Request(url, json.dumps(rows).encode(), headers, method="PUT")
    try:
        answer = urllib.request.urlopen(request)
    except urllib.error.HTTPError as redirect:
        request.full_url = redirect.headers["location"].replace("root:@", "")
        answer = urllib.request.urlopen(request)
    if json.load(answer)["NumberLoadedRows"] != len(rows):
        sys.exit(f"{kind} has not taken every row of {database}.{table}")


def restore(folder: Path) -> None:
    dumps = folder / "dumps"
    # The source's binlog has these rows already.
    source = b"SET sql_log_bin = 0;" + (dumps / "source.sql").read_bytes()
    for server, script in (("RESTORED", source), ("TARGET", (dumps / "mysql.sql").read_bytes())):
        subprocess.run(["mysql", *mysql_options(server)], input=script, check=True)
    psql = ["psql", "-Xq", "-vON_ERROR_STOP=1", *postgres_options(), "-f", dumps / "postgres.sql"]
    subprocess.run(list(map(str, psql)), check=True, stdout=subprocess.DEVNULL)
    restore_topics(json.loads((dumps / "kafka.json").read_text()))
    for kind in WAREHOUSES:
        restore_warehouse(kind, json.loads((dumps / f"{kind}.json").read_text()))
    bucket, objects = readers.s3(), dumps / "s3"
    for file in (path for path in objects.rglob("*") if path.is_file()):
        key = str(file.relative_to(objects))
        bucket.put_object(Bucket=readers.BUCKET, Key=key, Body=file.read_bytes())


if __name__ == "__main__":
    restore(Path(sys.argv[1]))
