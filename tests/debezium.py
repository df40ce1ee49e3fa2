"""Compares our messages for the SQL cases with Debezium's, field by field.

Fails unless they differ just as debezium-differences.txt says. `--rewrite` writes that file anew.
"""

import difflib
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import clients

PORT = os.environ["SOURCE_PORT"]
KNOWN = Path("tests/debezium-differences.txt")
CASES = {
    f"case{path.name[:2]}": path.read_text()
    for path in sorted(Path("tests/cases").glob("[01]*.sql"))
}
Message = dict[str, Any]


def sql(script: str) -> None:
    client = [
        "mysql",
        "--no-defaults",
        "-h127.0.0.1",
        f"-P{PORT}",
        "-uroot",
        "--default-character-set=utf8mb4",
        "--max-allowed-packet=1G",
    ]
    subprocess.run(client, input=script, text=True, check=True, stdout=subprocess.DEVNULL)


def parse(text: bytes) -> Message:
    """Messages of one table share their schema, which is most of their size."""
    schema, payload = text.split(b',"payload":', 1)
    return {"schema": parse_schema(schema), "payload": json.loads(payload.rstrip()[:-1])}


@cache
def parse_schema(head: bytes) -> Any:
    return json.loads(head + b"}")["schema"]


def start_debezium(folder: str) -> subprocess.Popen[bytes]:
    settings = {
        "name": "cases",
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "database.hostname": "127.0.0.1",
        "database.port": PORT,
        "database.user": "root",
        "database.password": "",
        "database.server.id": "77",
        "database.include.list": "case.*,marker",
        "topic.prefix": "theirs",
        "include.schema.changes": "false",
        "tombstones.on.delete": "false",
        "skipped.operations": "none",
        "bigint.unsigned.handling.mode": "precise",
        "event.processing.failure.handling.mode": "warn",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
        "schema.history.internal.file.filename": f"{folder}/history",
    }
    pairs = [f"{key}={value}" for key, value in settings.items()]
    return subprocess.Popen(
        ["java", "-cp", ".tools/debezium/*", "tests/Emit.java", *pairs], stdout=subprocess.PIPE
    )


def run_millrace(folder: str) -> None:
    source = {
        "type": "mysql",
        "hostname": "127.0.0.1",
        "port": PORT,
        "username": "root",
        "tables": r"case\.*.\.*",
    }
    sink = {
        "type": "kafka",
        "properties.bootstrap.servers": f"127.0.0.1:{os.environ['KAFKA_PORT']}",
        "properties.max.request.size": 90_000_000,
        "debezium-json.include-schema.enabled": True,
        "zero-dates": "null",
        "topic": "ours",
    }
    pipeline = {"execution.runtime-mode": "BATCH", "schema.change.behavior": "evolve"}
    file = Path(folder, "job.yaml")
    file.write_text(json.dumps({"source": source, "sink": sink, "pipeline": pipeline}))
    subprocess.run(["target/debug/millrace", "run", file], check=True, stdout=subprocess.DEVNULL)


def collect(folder: str, debezium: subprocess.Popen[bytes]) -> list[Message]:
    """Both tools copy the cases and then follow their changes. Gives Debezium's messages."""
    theirs: list[Message] = []

    def read_to_marker() -> None:
        for line in debezium.stdout or []:
            message = parse(line)
            if message["payload"]["source"]["db"] == "marker":
                return
            theirs.append(message)
        sys.exit("Debezium has stopped")

    run_millrace(folder)
    read_to_marker()
    for database, text in CASES.items():
        sql(f"USE {database};{text.split('-- @changes')[1]}")
    sql("INSERT INTO marker.t VALUES (2)")
    read_to_marker()
    run_millrace(folder)
    return theirs


def by_table(messages: list[Message]) -> dict[str, list[Message]]:
    """A copy's rows come in no order, so they are sorted."""
    tables = defaultdict(list)
    for message in sorted(
        messages,
        key=lambda message: (
            (0, str([*message["payload"]["after"].values()]))
            if message["payload"]["op"] == "r"
            else (1, "")
        ),
    ):
        tables["{db}.{table}".format(**message["payload"]["source"])].append(message)
    return tables


def fields(message: Message) -> Iterator[tuple[str, object]]:
    for image in ("before", "after"):
        for name, value in (message["payload"].get(image) or {}).items():
            yield f"{image}.{name}", value
    for part in message["schema"]["fields"]:
        for field in (
            part["fields"] if part["field"] == "after" and message["payload"]["op"] != "t" else []
        ):
            yield (
                f"type of {field['field']}",
                [field.get(key) for key in ("type", "name", "parameters")],
            )


def differences(ours: list[Message], theirs: list[Message]) -> Iterator[str]:
    operations = ["".join(message["payload"]["op"] for message in side) for side in (ours, theirs)]
    if operations[0] != operations[1]:
        runs = (
            " ".join(f"{len([*run])}{op}" for op, run in groupby(letters)) for letters in operations
        )
        yield "operations: {}, Debezium {}".format(*(letters or "none" for letters in runs))
    common = len(os.path.commonprefix(operations))
    for pair in zip(ours[:common], theirs[:common], strict=True):
        mine, other = (dict(fields(message)) for message in pair)
        for name in mine | other:
            if mine.get(name, ...) != other.get(name, ...):
                shown = (
                    json.dumps(side[name], ensure_ascii=False) if name in side else "absent"
                    for side in (mine, other)
                )
                yield "{}: {:.90}, Debezium {:.90}".format(name.split(".", 1)[-1], *shown)


def main(folder: str) -> None:
    for database, text in CASES.items():
        sql(f"CREATE DATABASE {database}; USE {database};\n{text.split('-- @changes')[0]}")
    sql("CREATE DATABASE marker; CREATE TABLE marker.t (id INT PRIMARY KEY)")
    sql("INSERT INTO marker.t VALUES (1)")
    debezium = start_debezium(folder)
    try:
        theirs = by_table(collect(folder, debezium))
    finally:
        debezium.kill()
    ours = by_table([parse(message.value()) for message in clients.messages("ours")[0]])
    lines = (
        f"{table} {line}\n"
        for table in sorted(ours | theirs)
        for line in differences(ours[table], theirs[table])
    )
    found = list(dict.fromkeys(lines))
    if "--rewrite" in sys.argv:
        KNOWN.write_text("".join(found))
    print(f"Compared {sum(map(len, ours.values()))} messages of {len(ours)} tables with Debezium's")
    sys.exit("".join(difflib.unified_diff(KNOWN.read_text().splitlines(keepends=True), found)) or 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
