"""catalog.py PORT FOLDER: an Iceberg REST catalog in front of pyiceberg's SQL catalog.

pyiceberg checks each requirement and applies each update. Tables are in the tests' S3 bucket.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pyiceberg import exceptions
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import CommitTableRequest

CATALOG = SqlCatalog(
    "rest",
    uri=f"sqlite:///{sys.argv[2]}/catalog.db",
    warehouse="s3://lake/iceberg",
    **{
        "s3.endpoint": f"http://127.0.0.1:{os.environ['S3_PORT']}",
        "s3.region": "us-east-1",
        "s3.access-key-id": "millrace",
        "s3.secret-access-key": "millrace-secret",
    },
)
LOCK = threading.Lock()
MISSING = (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError)
CONFLICTS = (
    exceptions.CommitFailedException,
    exceptions.TableAlreadyExistsError,
    exceptions.NamespaceAlreadyExistsError,
)


def described(table: Any) -> dict[str, Any]:
    return {
        "metadata-location": table.metadata_location,
        "metadata": json.loads(table.metadata.model_dump_json()),
    }


def answer(method: str, path: list[str], body: Any) -> Any:
    match method, path:
        case "GET", ["config"]:
            return {"defaults": {}, "overrides": {"prefix": "main"}}
        case "GET", ["main", "namespaces"]:
            return {"namespaces": CATALOG.list_namespaces()}
        case "POST", ["main", "namespaces"]:
            CATALOG.create_namespace(tuple(body["namespace"]))
        case "GET", ["main", "namespaces", space]:
            return {"namespace": [space], "properties": CATALOG.load_namespace_properties((space,))}
        case "GET", ["main", "namespaces", space, "tables"]:
            return {
                "identifiers": [
                    {"namespace": [space], "name": identifier[-1]}
                    for identifier in CATALOG.list_tables((space,))
                ]
            }
        case "POST", ["main", "namespaces", space, "tables"]:
            for number, field in enumerate(body["partition-spec"]["fields"], 1000):
                field["field-id"] = field.get("field-id") or number
            spec = PartitionSpec.model_validate({"fields": body["partition-spec"]["fields"]})
            place = f"s3://lake/iceberg/{os.urandom(8).hex()}"
            schema = Schema.model_validate(body["schema"])
            return described(
                CATALOG.create_table(
                    (space, body["name"]), schema, place, spec, properties=body["properties"]
                )
            )
        case "GET", ["main", "namespaces", space, "tables", name]:
            return described(CATALOG.load_table((space, name)))
        case "POST", ["main", "namespaces", space, "tables", name]:
            request = CommitTableRequest.model_validate(body)
            return described(
                CATALOG.commit_table(
                    CATALOG.load_table((space, name)), request.requirements, request.updates
                )
            )
        case "DELETE", ["main", "namespaces", space, "tables", name]:
            CATALOG.drop_table((space, name))
        case "POST", ["main", "tables", "rename"]:
            CATALOG.rename_table(
                *((*body[end]["namespace"], body[end]["name"]) for end in ("source", "destination"))
            )
        case _:
            raise ValueError("no such route")
    return {}


def answer_patiently(method: str, path: list[str], body: Any) -> Any:
    """Under load, SeaweedFS can lose an upload. pyiceberg has committed nothing by then."""
    for _ in range(3):
        with suppress(OSError):
            return answer(method, path, body)
    return answer(method, path, body)


class Handler(BaseHTTPRequestHandler):
    def respond(self) -> tuple[int, Any]:
        path = [unquote(part) for part in urlsplit(self.path).path.split("/")[2:]]
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        if path == ["oauth", "tokens"]:
            is_known = parse_qs(body).get("client_secret") == ["s&cret"]
            return (
                (200, {"access_token": "pass", "token_type": "bearer"}) if is_known else (401, {})
            )
        if self.headers["authorization"] != "Bearer pass":
            return 401, {}
        try:
            with LOCK:
                return 200, answer_patiently(self.command, path, json.loads(body or "{}"))
        except Exception as error:
            status = (
                404 if isinstance(error, MISSING) else 409 if isinstance(error, CONFLICTS) else 400
            )
            return status, {
                "error": {"message": str(error), "type": type(error).__name__, "code": status}
            }

    def do_GET(self) -> None:
        status, body = self.respond()
        text = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_: object) -> None:
        """Tests kill their clients."""


Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
