"""catalog.py PORT FOLDER: an Iceberg REST catalog in front of pyiceberg's SQL catalog.

pyiceberg checks each requirement and applies each update. Tables are in the tests' S3 bucket.
The rest follows the protocol's OpenAPI file. Below `/vending`, the catalog sends its clients on to
`/moved`, gives S3's address and keys with each table, fails every other request for a token, and
lets a token expire after a few requests. Below `/signed`, it takes only AWS's signatures.
"""

import hashlib
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from pyiceberg import exceptions
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import CommitTableRequest

ADDRESS = {"s3.endpoint": f"http://127.0.0.1:{os.environ['S3_PORT']}", "s3.region": "us-east-1"}
KEYS = {"s3.access-key-id": "millrace", "s3.secret-access-key": "millrace-secret"}
CATALOG = SqlCatalog(
    "rest",
    uri=f"sqlite:///{sys.argv[2]}/catalog.db",
    warehouse="s3://lake/iceberg",
    **ADDRESS,
    **KEYS,
)
TOKEN_REQUESTS = count()
TOKEN_USES: Counter[str] = Counter()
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
            # As `PartitionSpecParser.java` has it.
            if body["partition-spec"].get("spec-id") is None:
                raise ValueError("Cannot parse missing int: spec-id")
            spec = PartitionSpec.model_validate(body["partition-spec"])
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
            # As `MetadataUpdateParser.java` has it up to 1.8.
            if any(len(update.get("snapshot-ids", [0])) != 1 for update in body["updates"]):
                raise ValueError("Invalid set of snapshot ids to remove. Expected one value")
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


def with_keys(table: Any) -> Any:
    """Only the keys of the longest prefix work. They expire at once, and must be renewed."""
    if "metadata" not in table:
        return table
    wrong = KEYS | {"s3.secret-access-key": "wrong"}
    expiry = {"s3.session-token-expires-at-ms": str(int(time.time() * 1000))}
    credentials = [
        {"prefix": "s3://lake", "config": wrong},
        {"prefix": table["metadata"]["location"], "config": KEYS | expiry},
    ]
    return table | {"config": ADDRESS | wrong, "storage-credentials": credentials}


class Handler(BaseHTTPRequestHandler):
    def is_signed(self, body: bytes) -> bool:
        """botocore signs the same request again."""
        pattern = r"Credential=millrace/\d+/eu-west-1/glue/.*SignedHeaders=(\S+), ?Signature=(\w+)"
        given = re.search(pattern, self.headers.get("authorization", ""))
        if not given or self.headers["x-amz-content-sha256"] != hashlib.sha256(body).hexdigest():
            return False
        headers = {name: self.headers[name] for name in given[1].split(";")}
        request = AWSRequest(
            self.command, f"http://{self.headers['host']}{self.path}", headers, body
        )
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = SigV4Auth(Credentials("millrace", "millrace-secret"), "glue", "eu-west-1")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return bool(signer.signature(text, request) == given[2])

    def token(self, service: str, body: bytes) -> tuple[int, Any]:
        if parse_qs(body.decode()).get("client_secret") != ["s&cret"]:
            return 401, {}
        if service and next(TOKEN_REQUESTS) % 2 == 0:
            return 503, {}
        token = f"brief-{os.urandom(4).hex()}" if service else "pass"
        return 200, {"access_token": token, "token_type": "bearer"}

    def login_status(self, service: str, body: bytes) -> int:
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        if service == "signed":
            return 200 if self.is_signed(body) else 403
        if service and token.startswith("brief-"):
            TOKEN_USES[token] += 1
            return 200 if TOKEN_USES[token] < 12 else 419
        return 200 if token == "pass" else 401

    def respond(self) -> tuple[int, Any]:
        service, _, rest = urlsplit(self.path).path.partition("/v1/")
        service, path = service.strip("/"), [unquote(part) for part in rest.split("/")]
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if path == ["oauth", "tokens"]:
            return self.token(service, body)
        if (status := self.login_status(service, body)) != 200:
            return status, {}
        if service == "vending":
            overrides = {"prefix": "main", "uri": f"http://{self.headers['host']}/moved"}
            return (
                (200, {"defaults": {}, "overrides": overrides}) if path == ["config"] else (400, {})
            )
        is_vending = self.headers["x-iceberg-access-delegation"] == "vended-credentials"
        try:
            with LOCK:
                result = answer_patiently(self.command, path, json.loads(body or "{}"))
            return 200, with_keys(result) if service == "moved" and is_vending else result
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
