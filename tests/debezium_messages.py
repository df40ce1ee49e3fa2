"""Runs Debezium and Millrace, and compares their messages field by field."""

import difflib
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import clients

Message = dict[str, Any]


def parse(text: bytes) -> Message:
    """Messages of one table share their schema, which is most of their size."""
    schema, payload = text.split(b',"payload":', 1)
    return {"schema": parse_schema(schema), "payload": json.loads(payload.rstrip()[:-1])}


@cache
def parse_schema(head: bytes) -> Any:
    return json.loads(head + b"}")["schema"]


def emitting(settings: Mapping[str, str]) -> subprocess.Popen[bytes]:
    common = {
        "name": "cases",
        "database.hostname": "127.0.0.1",
        "database.port": os.environ["SOURCE_PORT"],
        "database.password": "",
        "topic.prefix": "theirs",
        "tombstones.on.delete": "false",
        "skipped.operations": "none",
        "event.processing.failure.handling.mode": "warn",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
    }
    pairs = [f"{key}={value}" for key, value in {**common, **settings}.items()]
    return subprocess.Popen(
        ["java", "-cp", ".tools/debezium/*", "tests/Emit.java", *pairs], stdout=subprocess.PIPE
    )


def table_of(message: Message) -> str:
    source = message["payload"]["source"]
    return f"{source.get('schema', source['db'])}.{source['table']}"


def read_to_marker(debezium: subprocess.Popen[bytes]) -> list[Message]:
    """What Debezium emits before the next row of `marker.t`."""
    messages: list[Message] = []
    for line in debezium.stdout or []:
        message = parse(line)
        if table_of(message) == "marker.t":
            return messages
        messages.append(message)
    sys.exit("Debezium has stopped")


def run_millrace(folder: str, source: Mapping[str, str], sink_keys: Mapping[str, str]) -> None:
    sink = {
        "type": "kafka",
        "properties.bootstrap.servers": f"127.0.0.1:{os.environ['KAFKA_PORT']}",
        "properties.max.request.size": 90_000_000,
        "debezium-json.include-schema.enabled": True,
        "topic": "ours",
        **sink_keys,
    }
    pipeline = {"execution.runtime-mode": "BATCH", "schema.change.behavior": "evolve"}
    file = Path(folder, "job.yaml")
    file.write_text(json.dumps({"source": source, "sink": sink, "pipeline": pipeline}))
    subprocess.run(["target/debug/millrace", "run", file], check=True, stdout=subprocess.DEVNULL)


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
        tables[table_of(message)].append(message)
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


def judge(emitted: list[Message], known: Path) -> None:
    """Exits with 1 unless our messages differ from Debezium's just as the file `known` says."""
    theirs = by_table(emitted)
    ours = by_table([parse(message.value()) for message in clients.messages("ours")[0]])
    lines = (
        f"{table} {line}\n"
        for table in sorted(ours | theirs)
        for line in differences(ours[table], theirs[table])
    )
    found = list(dict.fromkeys(lines))
    if "--rewrite" in sys.argv:
        known.write_text("".join(found))
    print(f"Compared {sum(map(len, ours.values()))} messages of {len(ours)} tables with Debezium's")
    sys.exit("".join(difflib.unified_diff(known.read_text().splitlines(keepends=True), found)) or 0)
