"""Compares our messages for the SQL cases with Debezium's, field by field.

Fails unless they differ just as debezium-differences.txt says. `--rewrite` writes that file anew.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from debezium_messages import Message, emitting, judge, read_to_marker, run_millrace

PORT = os.environ["SOURCE_PORT"]
KNOWN = Path("tests/debezium-differences.txt")
CASES = {
    f"case{path.name[:2]}": path.read_text()
    for path in sorted(Path("tests/cases").glob("[01]*.sql"))
}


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


def start_debezium(folder: str) -> subprocess.Popen[bytes]:
    settings = {
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "database.user": "root",
        "database.server.id": "77",
        "database.include.list": "case.*,marker",
        "include.schema.changes": "false",
        "bigint.unsigned.handling.mode": "precise",
        "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
        "schema.history.internal.file.filename": f"{folder}/history",
    }
    return emitting(settings)


def follow(folder: str) -> None:
    source = {
        "type": "mysql",
        "hostname": "127.0.0.1",
        "port": PORT,
        "username": "root",
        "tables": r"case\.*.\.*",
    }
    run_millrace(folder, source, {"zero-dates": "null"})


def collect(folder: str, debezium: subprocess.Popen[bytes]) -> list[Message]:
    """Both tools copy the cases and then follow their changes. Gives Debezium's messages."""
    follow(folder)
    theirs = read_to_marker(debezium)
    for database, text in CASES.items():
        sql(f"USE {database};{text.split('-- @changes')[1]}")
    sql("INSERT INTO marker.t VALUES (2)")
    theirs += read_to_marker(debezium)
    follow(folder)
    return theirs


def main(folder: str) -> None:
    for database, text in CASES.items():
        sql(f"CREATE DATABASE {database}; USE {database};\n{text.split('-- @changes')[0]}")
    sql("CREATE DATABASE marker; CREATE TABLE marker.t (id INT PRIMARY KEY)")
    sql("INSERT INTO marker.t VALUES (1)")
    debezium = start_debezium(folder)
    try:
        theirs = collect(folder, debezium)
    finally:
        debezium.kill()
    judge(theirs, KNOWN)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
