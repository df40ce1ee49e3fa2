"""The Python template's function outside Millrace: in DuckDB, and in a plain CPython loop."""

import statistics
import time
from collections.abc import Callable

import duckdb

ROWS = 1_000_000
# The same text in MySQL and in DuckDB, for a whole number `i`.
EMAIL = "CONCAT('user', i * 7919 % 200000, '@Shop', i % 50, '.example')"


def domain(email: str) -> str:
    _, sign, rest = email.rpartition("@")
    if not sign:
        raise ValueError("the address has no @")
    return rest.lower()


def microseconds(runs: int) -> dict[str, float]:
    def timed(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(runs):
            started = time.process_time()
            work()
            seconds.append(time.process_time() - started)
        return statistics.median(seconds) / ROWS * 1e6

    database = duckdb.connect(config={"threads": 1})
    database.execute(f"CREATE TABLE people AS SELECT {EMAIL} AS email FROM range({ROWS}) t(i)")
    database.create_function("domain", domain)
    emails = [email for (email,) in database.execute("FROM people").fetchall()]

    def longest(expression: str) -> float:
        return timed(lambda: database.execute(f"SELECT max({expression}) FROM people").fetchall())

    return {
        "DuckDB's Python UDF": longest("domain(email)") - longest("email"),
        "A CPython loop": timed(lambda: [domain(email) for email in emails]),
    }
