"""warehouse.py QUERY_PORT HTTP_PORT DIALECT [lower-case]: a stand-in for Doris or StarRocks.

It follows their manuals and their source. `lower-case` stands for `lower_case_table_names=1`.
A table's name can ask for a fault on each label's first load: `lost_reply`, `late_publish`,
`passing_failure` or `filtering`. A load with the value `slow_load` takes three seconds.
"""

import asyncio
import json
import logging
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from mysql_mimic import MysqlServer, Session
from mysql_mimic.errors import MysqlError
from statements import Cluster, names
from storage import Table

QUERY_PORT, HTTP_PORT, DIALECT = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
CLUSTER, LOCK = Cluster(DIALECT, "lower-case" in sys.argv), threading.Lock()
SIGN = "__DORIS_DELETE_SIGN__" if DIALECT == "doris" else "__op"
STATES: dict[str, str] = {}
FAILED_ONCE: set[str] = set()
PRIMARY_KEY_LIMIT_SIZE = 128


class Statements(Session):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.own_variables = CLUSTER.default_variables()

    async def handle_query(self, sql: str, attrs: object) -> Any:
        try:
            with LOCK:
                if sql == "SHOW LOAD":
                    return list(STATES.items()), ["Label", "State"]
                CLUSTER.variables = self.own_variables
                return CLUSTER.execute(sql)
        except (ValueError, KeyError, ArithmeticError) as error:
            raise MysqlError(f"errCode = 2, detailMessage = {error}") from error


def load(
    name: str, table: Table, headers: Any, records: list[dict[str, object]]
) -> dict[str, object] | None:
    label = headers["label"]
    if name == "passing_failure" and label not in FAILED_ONCE:
        FAILED_ONCE.add(label)
        return {"Status": "Fail", "Message": "too many versions"}
    rows, filtered = [], int(name == "filtering")
    reads_sign = DIALECT != "doris" or headers["hidden_columns"] == SIGN
    # StarRocks's `Load.java` leaves such a column out of the list that it makes itself.
    listed = names(headers.get("columns", "").encode("latin-1").decode())
    numbered = [
        column.name
        for column in table.columns
        if DIALECT == "starrocks" and column.auto_increment and column.name not in listed
    ]
    for number, record in enumerate(records, 1):
        record.update(dict.fromkeys(numbered, number))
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
    if DIALECT == "starrocks" and any(
        table.key_bytes(row) > PRIMARY_KEY_LIMIT_SIZE for row, _ in rows
    ):
        return {"Status": "Fail", "Message": "primary key size exceed the limit."}

    def publish() -> None:
        STATES[label] = "VISIBLE"
        if name == "progress":
            table.lagging_rows = dict(table.rows)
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
        if self.headers["authorization"] != "Basic cm9vdDo=":
            self.read_body()
            return self.reply(401, {})
        if self.server is BACKEND:
            return self.stream_load()
        self.read_body()
        if self.headers["expect"] != "100-continue":
            return self.reply(200, {"status": "FAILED", "msg": "There is no 100-continue header"})
        self.reply(307, {}, f"http://root:@127.0.0.1:{BACKEND.server_port}{self.path}")

    def read_body(self) -> bytes | None:
        """None if the sender has gone."""
        length = int(self.headers["content-length"])
        with suppress(OSError):
            if len(body := self.rfile.read(length)) == length:
                return body
        return None

    def stream_load(self) -> None:
        """As in `stream_load.cpp`, a transaction begins with the headers and may outlive them."""
        label = self.headers["label"]
        with LOCK:
            is_new = STATES.get(label, "ABORTED") == "ABORTED"
            STATES.update({label: "PREPARE"} if is_new else {})
        body = self.read_body()
        if not is_new:
            return self.reply(200, {"Status": "Label Already Exists"})
        if body is None:
            STATES[label] = "ABORTED"
            return None
        time.sleep(3 if b'"slow_load"' in body else 0)
        database, name = map(unquote, self.path.split("/")[2:4])
        with LOCK:
            CLUSTER.advance()
            STATES[label] = "ABORTED"
            table = CLUSTER.databases[database][CLUSTER.stored_name(name)]
            answer = load(name, table, self.headers, json.loads(body))
        return self.reply(200, answer) if answer else None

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
