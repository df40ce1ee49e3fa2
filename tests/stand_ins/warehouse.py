"""warehouse.py QUERY_PORT HTTP_PORT DIALECT: a stand-in for Doris or StarRocks, from their manuals.

A table's name can ask for a fault on each label's first load: `lost_reply`, `late_publish`,
`passing_failure` or `filtering`.
"""

import asyncio
import json
import logging
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from mysql_mimic import MysqlServer, Session
from mysql_mimic.errors import MysqlError
from statements import Cluster
from storage import Table

QUERY_PORT, HTTP_PORT, DIALECT = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
CLUSTER, LOCK = Cluster(DIALECT), threading.Lock()
SIGN = "__DORIS_DELETE_SIGN__" if DIALECT == "doris" else "__op"
STATES: dict[str, str] = {}


class Statements(Session):  # type: ignore[misc]
    async def handle_query(self, sql: str, attrs: object) -> Any:
        try:
            with LOCK:
                if sql == "SHOW LOAD":
                    return list(STATES.items()), ["Label", "State"]
                return CLUSTER.execute(sql)
        except (ValueError, KeyError, ArithmeticError) as error:
            raise MysqlError(f"errCode = 2, detailMessage = {error}") from error


def load(
    name: str, table: Table, headers: Any, records: list[dict[str, object]]
) -> dict[str, object] | None:
    label = headers["label"]
    if STATES.get(label) in ("COMMITTED", "VISIBLE"):
        return {"Status": "Label Already Exists", "ExistingJobStatus": "FINISHED"}
    if name == "passing_failure" and STATES.setdefault(label, "new") == "new":
        STATES[label] = "ABORTED"
        return {"Status": "Fail", "Message": "too many versions"}
    rows, filtered = [], int(name == "filtering")
    reads_sign = DIALECT != "doris" or headers["hidden_columns"] == SIGN
    for record in records:
        try:
            rows.append((table.take(record), reads_sign and record.get(SIGN) == 1))
        except (ValueError, ArithmeticError):
            filtered += 1
    if filtered and headers["strict_mode"] == "true" and headers["max_filter_ratio"] == "0":
        return {
            "Status": "Fail",
            "Message": "too many filtered rows",
            "NumberFilteredRows": filtered,
            "ErrorURL": "http://backend/errors",
        }

    def publish() -> None:
        STATES[label] = "VISIBLE"
        # No order is promised within a load.
        for row, deletes in reversed(rows):
            table.rows.pop(table.key_of(row), None) if deletes else table.put([row])

    if name == "late_publish":
        STATES[label] = "COMMITTED"
        CLUSTER.pending.append((time.monotonic() + 1, publish))
    else:
        publish()
    status = "Publish Timeout" if name == "late_publish" else "Success"
    return (
        None
        if name == "lost_reply"
        else {"Status": status, "NumberLoadedRows": len(rows), "NumberFilteredRows": filtered}
    )


class Handler(BaseHTTPRequestHandler):
    def reply(self, status: int, body: object, location: str | None = None) -> None:
        text = json.dumps(body).encode()
        self.send_response(status)
        if location:
            self.send_header("location", location)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def do_GET(self) -> None:
        with LOCK:
            CLUSTER.advance()
            state = STATES.get(parse_qs(urlsplit(self.path).query)["label"][0], "UNKNOWN")
        self.reply(200, {"data" if DIALECT == "doris" else "state": state})

    def do_PUT(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.headers["authorization"] != "Basic cm9vdDo=":
            return self.reply(401, {})
        if self.server is FRONTEND:
            if self.headers["expect"] != "100-continue":
                return self.reply(
                    200, {"status": "FAILED", "msg": "There is no 100-continue header"}
                )
            return self.reply(307, {}, f"http://root:@127.0.0.1:{BACKEND.server_port}{self.path}")
        database, name = map(unquote, self.path.split("/")[2:4])
        with LOCK:
            CLUSTER.advance()
            answer = load(name, CLUSTER.databases[database][name], self.headers, json.loads(body))
        if answer:
            self.reply(200, answer)

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_: object) -> None:
        """Tests kill their clients."""


FRONTEND, BACKEND = (Server(("127.0.0.1", port), Handler) for port in (HTTP_PORT, 0))
for server in (FRONTEND, BACKEND):
    threading.Thread(target=server.serve_forever, daemon=True).start()
logging.disable()
asyncio.run(
    MysqlServer(session_factory=Statements).serve_forever(host="127.0.0.1", port=QUERY_PORT)
)
