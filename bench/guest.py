"""Times components: beside native code, in a job, beside peers, after an edit and in a reload."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import guest_jobs
import guest_peers
from measure import Target, judge

MILLRACE = "target/release/millrace"
SOURCES = {"rust": "src/lib.rs", "python": "guest.py", "js": "guest.ts"}
SCRIPTED = ("template_python", "template_js", "columns_python", "columns_js")


def guest(*arguments: object) -> None:
    subprocess.run([MILLRACE, "guest", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def build_projects(folder: Path) -> None:
    (folder / "node_modules").symlink_to(Path("node_modules").resolve())
    for name in ("template_rust", *SCRIPTED):
        project, (form, language) = folder / name, name.split("_")
        guest("new", "--lang", language, project)
        if form == "columns":
            source = project / SOURCES[language]
            shutil.copy(f"examples/scripts/domain_by_column{source.suffix}", source)
        guest("build", project)
        shutil.copy(project / f"{name}.wasm", folder)


def at_most(target: str, result: float, limit: float, unit: str) -> Target:
    return f"{target}: at most {limit}{unit}", f"{result:.2f}{unit}", result <= limit


def calls(folder: Path) -> list[Target]:
    build = ["cargo", "build", "--workspace", "--locked", "--release", "--example", "calls"]
    subprocess.run(build, check=True)
    lines = subprocess.check_output(["target/release/examples/calls", folder]).splitlines()
    ratios, verdicts = [], []
    print("| Component | ns a row | Native | Ratio | 10% rejected | First start ms | Cached ms |")
    print("|---|---|---|---|---|---|---|")
    for timings in map(json.loads, lines):
        name, compiling = timings["name"], timings["compile_ms"]
        sandboxed, native, cached = (
            statistics.median(timings[key]) for key in ("sandboxed_ns", "native_ns", "cached_ms")
        )
        rejecting = statistics.median(timings["rejecting_ns"] or [0]) / sandboxed
        times = f"{sandboxed:.1f} | {native:.1f} | {sandboxed / native:.2f}x"
        rejected = f"{rejecting:.2f}x" if rejecting else ""
        print(f"| `{name}` | {times} | {rejected} | {compiling:.0f} | {cached:.1f} |")
        if rejecting:
            verdicts.append(at_most(f"`{name}` with 10% rejected", rejecting, 1.5, "x"))
        if name not in SCRIPTED:
            ratios.append(sandboxed / native)
        elif name.startswith("template"):
            verdicts.append(at_most(f"A cached start of `{name}`", cached, 20, " ms"))
        if name == "passthrough":
            speed = timings["bytes_per_row"] / sandboxed
            verdicts.append(("`passthrough`: 2 GB/s", f"{speed:.2f} GB/s", speed >= 2))
    mean = statistics.geometric_mean(ratios)
    return [
        at_most("Rust beside native, geometric mean", mean, 1.5, "x"),
        at_most("Rust beside native, the worst", max(ratios), 2.2, "x"),
        *verdicts,
    ]


def edit_loop(folder: Path, language: str) -> Target:
    project, seconds = folder / f"template_{language}", []
    # The first run prepares the interpreter.
    guest("test", project)
    for _ in range(5):
        with (project / SOURCES[language]).open("a") as source:
            source.write("\n")
        started = time.monotonic()
        guest("test", project)
        seconds.append(time.monotonic() - started)
    return at_most(f"From an edit to its result, {language}", statistics.median(seconds), 2, " s")


def run(folder: Path, runs: int) -> None:
    tools = [Path(".tools/python/bin").resolve(), Path("node_modules/.bin").resolve()]
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *map(str, tools)])
    os.environ["CARGO_TARGET_DIR"] = str(Path("target/authored").resolve())
    build_projects(folder)
    del os.environ["CARGO_TARGET_DIR"]
    shutil.copytree("target/guests", folder, dirs_exist_ok=True)
    verdicts = [*calls(folder), edit_loop(folder, "python"), edit_loop(folder, "js")]
    guest_jobs.fill_source()
    added = guest_jobs.added_microseconds(folder, runs)
    print("\n| The domain of an address | µs a row |\n|---|---|")
    for name, microseconds in {**added, **guest_peers.microseconds(runs)}.items():
        print(f"| {name} | {microseconds:.2f} |")
    for name, limit in (("template_python", 2), ("columns_python", 1), ("template_js", 2.5)):
        verdicts.append(at_most(f"`{name}`, added to a job", added[name], limit, " µs"))
    print("\n| While the job | Another table's worst lag, s |\n|---|---|")
    for phase, seconds in guest_jobs.lags_in_reloads(folder).items():
        print(f"| {phase} | {seconds:.2f} |")
    judge(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), parser.parse_args().runs)
