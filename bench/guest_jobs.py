"""What a component adds to a job's CPU time, and what a reload does to the job's other tables."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import pymysql
from guest_peers import EMAIL, ROWS
from measure import SOURCE, TARGET, Contender, alternate, connection, require_equal, snapshot_job

MILLRACE = "target/release/millrace"
COMPONENTS = ("template_rust", "template_python", "columns_python", "template_js", "columns_js")


def fill_source() -> None:
    SOURCE.sql(f"""
        CREATE DATABASE crm; USE crm; SET cte_max_recursion_depth = 1000;
        CREATE TABLE people (id BIGINT PRIMARY KEY, email VARCHAR(80));
        INSERT INTO people
        WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 999)
        SELECT i, {EMAIL} FROM (SELECT a.n * 1000 + b.n AS i FROM s a, s b) t WHERE i < {ROWS};
        CREATE TABLE beats (id INT AUTO_INCREMENT PRIMARY KEY)""")


def added_microseconds(folder: Path, runs: int) -> dict[str, float]:
    """For each row of a copy into Parquet."""
    lake = folder / "lake"

    def contender(name: str, column: str, expression: str) -> Contender:
        rule = {"component": f"{name}.wasm"} if name in COMPONENTS else None
        sink = {"type": "parquet", "path": str(lake)}
        commands = snapshot_job(folder / f"{name}.yaml", "crm.people", sink, rule)
        expected = SOURCE.sql(f"SELECT SUM(LENGTH({expression})) FROM crm.people")

        def check() -> None:
            copied = duckdb.sql(f"SELECT sum(length({column})) FROM '{lake}/**/*.parquet'")
            require_equal(str(copied.fetchall()[0][0]), expected)

        def prepare() -> None:
            shutil.rmtree(lake, ignore_errors=True)

        # It is compiled before it is timed.
        prepare()
        subprocess.run(commands[0], check=True, capture_output=True)
        return Contender(name, commands, prepare, check)

    domain = "SUBSTRING_INDEX(email, '@', -1)"
    contenders = [contender(name, "domain", domain) for name in COMPONENTS]
    figures = alternate([contender("plain", "email", "email"), *contenders], runs, folder)
    plain = figures.pop("plain").cpu_seconds
    return {name: (spent.cpu_seconds - plain) / ROWS * 1e6 for name, spent in figures.items()}


def lags_in_reloads(folder: Path) -> dict[str, float]:
    """Times each insert into `beats` until it shows in the target, while `people` is changed."""
    script, file = folder / "domain.py", folder / "streaming.yaml"
    shutil.copy("sdk/templates/python/transform_guest.py", script)
    pipeline = {
        "source": {**connection(SOURCE), "tables": "crm.people, crm.beats"},
        "transform": [{"source-table": "crm.people", "component": script.name}],
        "sink": connection(TARGET),
    }
    file.write_text(json.dumps(pipeline))
    source, target = (
        pymysql.connect(
            host="127.0.0.1", port=int(server.port), user="root", autocommit=True
        ).cursor()
        for server in (SOURCE, TARGET)
    )

    def worst_lag_during(*command: str, exit_status: int = 0) -> float:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        worst = worst_lag_until(lambda: process.poll() is not None)
        require_equal(str(process.returncode), str(exit_status))
        return worst

    def worst_lag_until(is_done: Callable[[], bool]) -> float:
        worst = 0.0
        while not worst or not is_done():
            started = time.monotonic()
            source.execute("INSERT INTO crm.beats VALUES ()")
            while not target.execute("SELECT 1 FROM crm.beats WHERE id = %s", source.lastrowid):
                require_equal(str(job.poll()), "None")
                time.sleep(0.005)
            worst = max(worst, time.monotonic() - started)
        return worst

    def reload_with(old: str, new: str, exit_status: int) -> float:
        script.write_text(script.read_text().replace(old, new))
        return worst_lag_during(MILLRACE, "reload", str(file), exit_status=exit_status)

    def is_backfilled() -> bool:
        last = "SELECT 1 FROM crm.people WHERE id = %s AND BINARY domain LIKE 'SHOP%%'"
        return bool(target.execute(last, ROWS - 1))

    subprocess.run([MILLRACE, "backfill", str(file)], check=True, capture_output=True)
    job = subprocess.Popen([MILLRACE, "run", str(file)], stdout=subprocess.DEVNULL)
    try:
        worst_lag_until(lambda: True)
        lags = {
            "Streams": worst_lag_during("sleep", "3"),
            "Switches to a second version": reload_with("domain.lower()", "domain.upper()", 0),
            f"Backfills {ROWS:,} rows for it": worst_lag_until(is_backfilled),
            "Refuses a broken third": reload_with("domain.upper()", "domain.uper()", 2),
        }
    finally:
        job.terminate()
        job.wait()
    script.write_text(script.read_text().replace("uper", "upper"))
    # This also ends whatever the job had left of its backfill.
    subprocess.run([MILLRACE, "backfill", str(file), "crm.beats"], check=True, capture_output=True)
    subprocess.run([MILLRACE, "verify", "--strict", str(file)], check=True, capture_output=True)
    return lags
