"""Runs a command and measures it, together with the servers that it keeps busy."""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Server:
    """A server that scripts/with-mysql has started."""

    name: str

    @property
    def port(self) -> str:
        return os.environ[f"{self.name}_PORT"]

    def sql(self, script: str) -> str:
        client = ["mysql", "--no-defaults", "-h127.0.0.1", f"-P{self.port}", "-uroot", "-NB"]
        client.append("--default-character-set=utf8mb4")
        return subprocess.check_output(client, input=script, text=True).strip()

    def cpu_seconds(self) -> float:
        server, ticks = os.environ[f"{self.name}_PID"], 0
        # With its children, ended or not: PostgreSQL has one for each connection.
        children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
        for process in [*children, server]:
            with suppress(FileNotFoundError, ProcessLookupError):
                fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
                ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")


class Postgres(Server):
    """A server that scripts/with-postgres has started."""

    def sql(self, script: str) -> str:
        client = ["psql", "-XAtq", "-F\t", "-h127.0.0.1", f"-p{self.port}", "-Upostgres"]
        settings = "SET client_min_messages = error;\n"
        return subprocess.check_output(client, input=settings + script, text=True).strip()


SOURCE = Server("SOURCE")
TARGET = Server("TARGET")
POSTGRES = Postgres("POSTGRES")
# What is aimed at, the result, and whether that meets it.
Target = tuple[str, str, bool]


@dataclass(frozen=True)
class Figures:
    wall_seconds: float
    cpu_seconds: float
    source_cpu_seconds: float
    target_cpu_seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class Contender:
    name: str
    commands: Sequence[Sequence[str]]
    # Neither is timed.
    prepare: Callable[[], object]
    check: Callable[[], object]
    target: Server = TARGET
    exit_status: int = 0


def connection(server: Server) -> dict[str, object]:
    # The peers do not encrypt either.
    keys = {"type": "mysql", "hostname": "127.0.0.1", "username": "root", "ssl-mode": "disabled"}
    return {**keys, "port": server.port}


def postgres_connection() -> dict[str, object]:
    keys = {"type": "postgres", "username": "postgres", "database": "postgres"}
    return {**connection(POSTGRES), **keys}


def snapshot_job(
    file: Path, table: str, sink: Mapping[str, object], rule: Mapping[str, object] | None = None
) -> list[list[str]]:
    """Writes a pipeline that copies one table, and gives the commands that run it."""
    pipeline = {
        "source": {**connection(SOURCE), "tables": table, "scan.startup.mode": "snapshot"},
        "transform": [{"source-table": table, **rule}] if rule else [],
        "sink": sink,
        "pipeline": {"parallelism": 2},
    }
    file.write_text(json.dumps(pipeline))
    return [["target/release/millrace", "run", str(file)]]


def with_baseline(contenders: Sequence[Contender], binary: str | None) -> list[Contender]:
    """Follows each plain Millrace contender with the same work by `binary`, if that is given."""
    result = []
    for contender in contenders:
        result.append(contender)
        if binary and contender.name.endswith(": Millrace"):
            commands = [[binary, *command[1:]] for command in contender.commands]
            result.append(replace(contender, name=as_baseline(contender.name), commands=commands))
    return result


def add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", help="another build of millrace, to run in turn with this one"
    )


def as_baseline(name: str) -> str:
    return name.replace("Millrace", "baseline")


def growth(name: str, few: Figures, many: Figures) -> list[Target]:
    """What ten times the rows may cost."""
    time, memory = many.wall_seconds / few.wall_seconds, many.peak_megabytes / few.peak_megabytes
    return [
        (f"{name}: at most 12.5 times the time", f"{time:.1f}x", time <= 12.5),
        (f"{name}: at most 1.5 times the memory", f"{memory:.2f}x", memory <= 1.5),
        (f"{name}: under 256 MB", f"{many.peak_megabytes:.0f} MB", many.peak_megabytes < 256),
    ]


def require_equal(actual: str, expected: str) -> None:
    if actual != expected:
        raise SystemExit(f"the copy differs from the source: {actual} for {expected}")


def measure(contender: Contender, report: Path) -> Figures:
    contender.prepare()
    source, target = SOURCE.cpu_seconds(), contender.target.cpu_seconds()
    started = time.monotonic()
    cpu_seconds = peak_kilobytes = 0.0
    for command in contender.commands:
        # A child's own peak would include this process's, from before it was replaced.
        timed = ["time", "--quiet", "--format=%U %S %M", f"--output={report}", *command]
        result = subprocess.run(timed, capture_output=True, text=True)
        if result.returncode != contender.exit_status:
            raise SystemExit(f"{contender.name} failed:\n{result.stdout[-2000:]}{result.stderr}")
        user, system, kilobytes = map(float, report.read_text().split())
        cpu_seconds += user + system
        peak_kilobytes = max(peak_kilobytes, kilobytes)
    wall_seconds = time.monotonic() - started
    # A child that ends while it is counted could be counted twice.
    time.sleep(0.2)
    source, target = SOURCE.cpu_seconds() - source, contender.target.cpu_seconds() - target
    contender.check()
    return Figures(wall_seconds, cpu_seconds, source, target, peak_kilobytes / 1024)


def alternate(contenders: Sequence[Contender], runs: int, folder: Path) -> dict[str, Figures]:
    """Each contender's medians over `runs` turns."""
    results: dict[str, list[Figures]] = {contender.name: [] for contender in contenders}
    for _ in range(runs):
        for contender in contenders:
            figures = measure(contender, folder / "time.txt")
            print(f"{contender.name}: {figures.wall_seconds:.2f} s", flush=True)
            results[contender.name].append(figures)
    return {name: medians(all_runs) for name, all_runs in results.items()}


def medians(runs: Sequence[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def print_figures(results: dict[str, Figures], rows: int | None = None) -> None:
    """With the number of `rows`, CPU time is for each million of them."""
    unit, millions = ("s/M", rows / 1e6) if rows else ("s", 1.0)
    print(f"\n| Work | Wall s | Own CPU {unit} | Source {unit} | Target {unit} | Peak MB |")
    print("|---|---|---|---|---|---|")
    for name, figures in results.items():
        wall, *cpu, megabytes = astuple(figures)
        seconds = [wall, *(spent / millions for spent in cpu)]
        print(f"| {name} | {' | '.join(f'{s:.2f}' for s in seconds)} | {megabytes:.0f} |")


def judge(targets: Sequence[Target]) -> None:
    """Prints each target with its result, and exits with 1 if one is missed."""
    print("\n| Target | Result | |\n|---|---|---|")
    for target, result, met in targets:
        print(f"| {target} | {result} | {'met' if met else 'MISSED'} |")
    raise SystemExit(0 if all(met for *_, met in targets) else 1)
