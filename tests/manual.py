"""Completes each YAML example of the docs, checks it against the schema, and runs it."""

import json
import os
import re
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import jsonschema_rs
import yaml

ROOT = Path.cwd()
SCHEMA = jsonschema_rs.validator_for(json.loads(Path("docs/pipeline.schema.json").read_text()))
SOURCE = {"type": "mysql", "hostname": "127.0.0.1", "port": os.environ["MYSQL9_PORT"]}
POSTGRES = {"port": os.environ["NEWEST_PORT"], "username": "postgres"}
POSTGRES_SCHEMA = f"{os.environ['SHOP_DATABASE']}.public"
LAKE = {"type": "parquet", "path": "lake"}
VARIABLES = {
    "KEY": "a key",
    "MASK_KEY": "a key",
    "MYSQL_PASSWORD": "",
    "DORIS_PASSWORD": "",
    "POSTGRES_PASSWORD": "",
    "AWS_ENDPOINT": f"http://127.0.0.1:{os.environ['S3_PORT']}",
    "AWS_ALLOW_HTTP": "true",
    "AWS_ACCESS_KEY_ID": "millrace",
    "AWS_SECRET_ACCESS_KEY": "millrace-secret",
    "MILLRACE_CACHE_DIR": str(ROOT / "target/component-cache"),
    "PATH": f"{os.environ['PATH']}:{ROOT}/.tools/python/bin",
}


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(204)
        self.end_headers()


WEBHOOK = ThreadingHTTPServer(("127.0.0.1", 0), Webhook)
# What the examples call a server or a user, and what that is here.
STAND_INS = {
    "broker:9092": f"127.0.0.1:{os.environ['KAFKA_PORT']}",
    "frontend:8030": os.environ["DORIS_HTTP"],
    "frontend:9030": os.environ["DORIS_QUERY"],
    "https://glue.eu-west-1.amazonaws.com/iceberg": f"http://127.0.0.1:{os.environ['CATALOG_PORT']}/signed",
    "https://hooks.example.com": f"http://127.0.0.1:{WEBHOOK.server_port}",
    "username: sync": "username: root",
    "target/guests/": "",
    "shop.public": POSTGRES_SCHEMA,
}


def complete(example: dict[str, Any], name: str) -> dict[str, Any]:
    if "save-mode" in example:
        example = {"sink": example}
    source = {**SOURCE, "username": "root", "tables": r"shop.orders, crm.\.*"}
    source |= example.get("source", {})
    if source["type"] == "postgres":
        source |= POSTGRES | {
            "tables": example["source"].get("tables", f"{POSTGRES_SCHEMA}.orders")
        }
    sink = example.get("sink", {})
    return example | {
        "source": source,
        "sink": sink if isinstance(sink, list) or "type" in sink else LAKE | sink,
        "pipeline": example.get("pipeline", {}) | {"name": name, "execution.runtime-mode": "BATCH"},
    }


def run(page: Path, text: str, folder: Path) -> None:
    for written, actual in STAND_INS.items():
        text = text.replace(written, actual)
    if re.search(r"https?://(?!127\.0\.0\.1:)", text):
        raise SystemExit(f"an example in {page} names a server that has no stand-in")
    pipeline = complete(yaml.safe_load(text), folder.name)
    SCHEMA.validate(pipeline)
    misspelt = json.loads(json.dumps(pipeline).replace('"tables"', '"tabels"', 1))
    if SCHEMA.is_valid(misspelt):
        raise SystemExit("the schema lets an unknown key pass")
    # That one needs a server, whose own tests have its like.
    if "connection" in pipeline["source"]:
        return
    for guest in ROOT.glob("target/guests/*.wasm"):
        (folder / guest.name).symlink_to(guest)
    (folder / "job.yaml").write_text(json.dumps(pipeline))
    command = [str(ROOT / "target/debug/millrace"), "run", "--json", "job.yaml"]
    ended = subprocess.run(command, cwd=folder, env=os.environ | VARIABLES, capture_output=True)
    if ended.returncode != 0 or json.loads(ended.stdout)["rows_written"] == 0:
        raise SystemExit(f"an example in {page} fails:\n{text}{ended.stderr.decode()}")


if __name__ == "__main__":
    pages = [Path("README.md"), *Path("docs").glob("*.md")]
    # The tutorial has a test of its own, which follows it step by step.
    pages.remove(Path("docs/tutorial.md"))
    examples = [
        (page, text)
        for page in pages
        for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    if len(examples) < 10:
        raise SystemExit("the examples were not found")
    threading.Thread(target=WEBHOOK.serve_forever, daemon=True).start()
    for page, text in examples:
        with tempfile.TemporaryDirectory() as scratch:
            run(page, text, Path(scratch))
