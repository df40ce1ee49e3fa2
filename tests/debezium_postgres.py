"""Compares our messages from PostgreSQL with those of Debezium's connector, field by field.

Fails unless they differ just as debezium-postgres-differences.txt says. `--rewrite` rewrites it.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from debezium_messages import emitting, judge, read_to_marker, run_millrace

PORT = os.environ["SOURCE_PORT"]
# Each case has a schema. Those with values that Kafka's types cannot hold are left out.
CASES = {
    f"case{path.name[:2]}": path.read_text().split("-- @changes")
    for path in sorted(Path("tests/postgres-cases").glob("*.sql"))
    if path.name[:2] in ("02", "03", "04", "11")
}
SOURCE = {
    "type": "postgres",
    "hostname": "127.0.0.1",
    "port": PORT,
    "username": "postgres",
    "tables": r"postgres.case\.*.\.*",
}
SETTINGS = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "database.user": "postgres",
    "database.dbname": "postgres",
    "plugin.name": "pgoutput",
    "publication.name": "theirs",
    "include.unknown.datatypes": "true",
}


def sql(script: str) -> None:
    client = ["psql", "-Xq", "-vON_ERROR_STOP=1", "-h127.0.0.1", f"-p{PORT}", "-Upostgres"]
    subprocess.run(client, input=script, text=True, check=True, stdout=subprocess.DEVNULL)


def main(folder: str) -> None:
    for schema, parts in CASES.items():
        sql(f"CREATE SCHEMA {schema}; SET search_path = {schema};\n{parts[0]}")
    sql("CREATE SCHEMA marker; CREATE TABLE marker.t (id int PRIMARY KEY)")
    sql("INSERT INTO marker.t VALUES (1)")
    sql("CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root)")
    debezium = emitting(SETTINGS)
    try:
        run_millrace(folder, SOURCE, {})
        theirs = read_to_marker(debezium)
        for schema, parts in CASES.items():
            sql(f"SET search_path = {schema};{parts[1]}")
        sql("INSERT INTO marker.t VALUES (2)")
        theirs += read_to_marker(debezium)
        run_millrace(folder, SOURCE, {})
    finally:
        debezium.kill()
    judge(theirs, Path("tests/debezium-postgres-differences.txt"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
