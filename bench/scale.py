"""What a task and a worker cost. Run it with `./dev bench scale`."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from measure import (
    SOURCE,
    TARGET,
    Contender,
    Figures,
    connection,
    judge,
    measure,
    print_figures,
)

MILLRACE = "target/release/millrace"
MANY = 100


def nothing() -> None:
    pass


def run(folder: Path) -> None:
    SOURCE.sql("CREATE DATABASE bench; USE bench;\n" + Path("bench/orders.sql").read_text())
    SOURCE.sql("ANALYZE TABLE bench.orders")
    file, plan = str(folder / "job.yaml"), f"--plan={folder}/plan"
    results: dict[str, Figures] = {}

    def clear() -> None:
        shutil.rmtree(folder / "lake", ignore_errors=True)
        TARGET.sql("DROP DATABASE IF EXISTS bench; DROP DATABASE IF EXISTS _millrace")

    def verify() -> None:
        subprocess.run([MILLRACE, "verify", file], check=True, capture_output=True)

    def time(name: str, lines: list[list[str]], check: Callable[[], None] = nothing) -> float:
        commands = [[MILLRACE, *line] for line in lines]
        results[name] = measure(Contender(name, commands, nothing, check), folder / "time.txt")
        print(f"{name}: {results[name].wall_seconds:.2f} s", flush=True)
        return results[name].wall_seconds

    lake: dict[str, object] = {"type": "parquet", "path": "lake"}
    targets = []
    for name, sink in {"Parquet": lake, "MySQL": connection(TARGET)}.items():
        source = {**connection(SOURCE), "tables": "bench.orders"}
        settings = {"execution.runtime-mode": "BATCH"}
        Path(file).write_text(json.dumps({"source": source, "sink": sink, "pipeline": settings}))
        seconds = {}
        for count in (1, MANY):
            clear()
            time(f"{name}: split into {count}", [["split", file, plan, f"--tasks={count}"]])
            tasks = [["task", plan, f"--index={index}"] for index in range(count)]
            seconds[count] = time(f"{name}: {count} in a row", tasks)
            time(f"{name}: commit of {count}", [["commit", plan]], verify)
        time(f"{name}: a task that is done", [["task", plan, "--index=0"]])
        time(f"{name}: a worker takes over", [["run", file, "--worker=0/2"]])
        overhead = (seconds[MANY] - seconds[1]) / (MANY - 1)
        targets.append((f"{name}: under 1 s for each task", f"{overhead:.3f} s", overhead < 1))
    print_figures(results)
    judge(targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
