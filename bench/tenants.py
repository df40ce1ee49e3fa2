"""Fifty tenants at once, and one beside a hostile one. Run it with `./dev bench tenants`.

Further arguments go to `millrace serve`, as in `./dev bench tenants --cgroup DIR`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import SOURCE, connection, judge

TENANTS = 50
SMALL_ROWS = 20_000
LARGE_ROWS = 6_000_000
ROUNDS = 5
MASK = {"component": "mask", "config": {"columns": ["email"], "key": "k"}}


@dataclass(frozen=True)
class Client:
    url: str
    token: str

    def ask(self, method: str, path: str, body: object = None) -> Any:
        data = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        headers = {"authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        with urllib.request.urlopen(request) as answer:
            return json.load(answer)

    def tenant(self, name: str, component: str, **quotas: int) -> "Client":
        terms = {"allowed_hosts": [f"127.0.0.1:{SOURCE.port}"], "quotas": quotas}
        self.ask("PUT", f"tenants/{name}", terms)
        token = self.ask("POST", "tokens", {"name": name, "role": "write", "tenant": name})
        client = Client(f"{self.url}/tenants/{name}", token["token"])
        client.ask(
            "PUT", f"components/{component}", Path(f"target/guests/{component}.wasm").read_bytes()
        )
        return client

    def save(
        self, name: str, table: str, rule: dict[str, Any], parallelism: int, mode: str = "snapshot"
    ) -> None:
        pipeline = {
            "source": {**connection(SOURCE), "tables": table, "scan.startup.mode": mode},
            "transform": [{"source-table": table, **rule}],
            "sink": {"type": "parquet", "path": name, "save-mode": "drop-schema"},
            "pipeline": {"parallelism": parallelism, "execution.runtime-mode": "BATCH"},
        }
        self.ask("PUT", f"pipelines/{name}", {"text": json.dumps(pipeline)})

    def run(self, pipeline: str, action: str = "run", stop: threading.Event | None = None) -> Any:
        run = self.ask("POST", "runs", {"pipeline": pipeline, "action": action})
        while not run["ended_at"]:
            time.sleep(0.25)
            is_stopped = stop is not None and stop.is_set()
            run = self.ask(
                *("POST", f"runs/{run['id']}/cancel")
                if is_stopped
                else ("GET", f"runs/{run['id']}")
            )
        return run


@contextmanager
def meanwhile(*chores: Callable[[threading.Event], object]) -> Iterator[None]:
    """Repeats each chore on a thread of its own."""
    stop = threading.Event()

    def repeat(chore: Callable[[threading.Event], object]) -> None:
        while not stop.is_set():
            chore(stop)

    with ThreadPoolExecutor(len(chores)) as pool:
        repeating = pool.map(repeat, chores)
        try:
            yield
        finally:
            stop.set()
        list(repeating)


def timing(client: Client, times: list[float]) -> Callable[[threading.Event], object]:
    def ask(stop: threading.Event) -> None:
        started = time.monotonic()
        client.ask("GET", "runs")
        times.append(1000 * (time.monotonic() - started))
        stop.wait(0.03)

    return ask


def fill(table: str, rows: int) -> None:
    SOURCE.sql(
        f"CREATE TABLE {table} (id INT PRIMARY KEY, email VARCHAR(40), amount DECIMAL(9, 2)); "
        f"SET cte_max_recursion_depth = {rows}; INSERT INTO {table} WITH RECURSIVE s(i) AS "
        f"(SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < {rows}) "
        f"SELECT i, CONCAT('user', i, '@example.com'), i % 9999 FROM s; ANALYZE TABLE {table}"
    )


def crowd(admin: Client) -> tuple[int, float, list[float]]:
    """How many tenants' copies verify, how long the copies took, and the API's times."""
    tenants = [admin.tenant(f"t{number}", "mask") for number in range(TENANTS)]
    for number, tenant in enumerate(tenants):
        fill(f"shop.t{number}", SMALL_ROWS)
        tenant.save("p", f"shop.t{number}", MASK, 1, "initial")
    times: list[float] = []
    with ThreadPoolExecutor(TENANTS) as pool, meanwhile(timing(tenants[0], times)):
        started = time.monotonic()
        copies = list(pool.map(lambda tenant: tenant.run("p"), tenants))
        seconds = time.monotonic() - started
        verdicts = list(pool.map(lambda tenant: tenant.run("p", "verify"), tenants))
    for run in copies + verdicts:
        if run["error"]:
            print(run["error"]["message"])
    finished = [run["result"] for run in verdicts if run["state"] == "finished"]
    return sum(verdict["tables"][0]["equal"] == SMALL_ROWS for verdict in finished), seconds, times


def seconds_of_a_copy(tenant: Client) -> float:
    runs = [tenant.run("p") for _ in range(3)]
    if any(run["rows_written"] != LARGE_ROWS for run in runs):
        raise SystemExit(f"a copy is incomplete: {runs}")
    return float(statistics.median(run["result"]["seconds"] for run in runs))


def run(admin: Client) -> None:
    SOURCE.sql("SET GLOBAL max_connections = 1000; CREATE DATABASE shop")
    verified, crowd_seconds, crowd_times = crowd(admin)
    fill("shop.large", LARGE_ROWS)
    victim, twin = admin.tenant("victim", "mask"), admin.tenant("twin", "mask")
    hostile = admin.tenant("hostile", "faulty_transform", runs=8, memory_mb=1024, cpu=64)
    for tenant in (victim, twin):
        tenant.save("p", "shop.large", MASK, 2)
    faults = ["spins", "spins", "spins", "hoards"]
    for number, fault in enumerate(faults):
        limits = {"memory": "3GB", "timeout": "1h"}
        hostile.save(
            f"p{number}",
            "shop.large",
            {"component": "faulty_transform", "config": fault, "limits": limits},
            8,
        )

    def attack(number: int) -> Callable[[threading.Event], object]:
        return lambda stop: hostile.run(f"p{number}", stop=stop)

    print(f"A copy takes {seconds_of_a_copy(victim):.2f} s alone.")
    times, shares = list[float](), list[float]()
    for _ in range(ROUNDS):
        with meanwhile(lambda stop: twin.run("p", stop=stop)):
            shared = seconds_of_a_copy(victim)
        with meanwhile(timing(victim, times), *map(attack, range(len(faults)))):
            beset = seconds_of_a_copy(victim)
        print(f"It takes {shared:.2f} s beside a twin, and {beset:.2f} s beset.")
        shares.append(shared / beset)
    kills = sum("memory quota" in str(run["error"]) for run in hostile.ask("GET", "runs"))
    p99, crowd_p99 = (
        statistics.quantiles(latencies, n=100)[98] for latencies in (times, crowd_times)
    )

    print(f"The hostile tenant lost {kills} runs to its memory quota.")
    judge(
        [
            (
                f"{TENANTS} tenants at once: all verify",
                f"{verified}, copied in {crowd_seconds:.1f} s",
                verified == TENANTS,
            ),
            (
                f"Beset: 90% of the fair share, in each of {ROUNDS} rounds",
                ", ".join(f"{share:.0%}" for share in shares),
                min(shares) >= 0.9 and kills > 0,
            ),
            ("Beset: the API's p99 under 100 ms", f"{p99:.0f} ms", p99 < 100),
            (f"The same among {TENANTS} tenants", f"{crowd_p99:.0f} ms", crowd_p99 < 100),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        serve = ["target/release/millrace", "serve", f"--data={folder}/data", "--bind=127.0.0.1:0"]
        serve += sys.argv[1:]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                assert server.stdout
                token, url = (server.stdout.readline().split()[-1] for _ in range(2))
                run(Client(f"{url}/v1", token))
            finally:
                server.terminate()
