"""Times each example, and each language's template, beside the same Rust code run natively."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from measure import judge

OTHER_LANGUAGES = ("template_python", "template_js")


def build_templates(folder: Path) -> None:
    (folder / "node_modules").symlink_to(Path("node_modules").resolve())
    environment = {
        **os.environ,
        "PATH": f"{os.environ['PATH']}{os.pathsep}{Path('.tools/python/bin').resolve()}",
        "CARGO_TARGET_DIR": str(Path("target/authored").resolve()),
    }
    for language in ("rust", "python", "js"):
        project = folder / f"template_{language}"
        for command in (["new", "--lang", language], ["build"]):
            guest = ["target/release/millrace", "guest", *command, str(project)]
            subprocess.run(guest, check=True, env=environment, stdout=subprocess.DEVNULL)
        shutil.copy(project / f"{project.name}.wasm", folder)


def run(folder: Path) -> None:
    shutil.copytree("target/guests", folder, dirs_exist_ok=True)
    build_templates(folder)
    build = ["cargo", "build", "--workspace", "--locked", "--release", "--example", "calls"]
    subprocess.run(build, check=True)
    lines = subprocess.check_output(["target/release/examples/calls", folder]).splitlines()
    ratios, starts, speed = {}, {}, 0.0
    print("| Component | ns a row | Native | Ratio | First start, ms | Cached start, ms |")
    print("|---|---|---|---|---|---|")
    for timings in map(json.loads, lines):
        name, compiling, cached = timings["name"], timings["compile_ms"], timings["cached_ms"]
        sandboxed, native = (
            statistics.median(timings[key]) for key in ("sandboxed_ns", "native_ns")
        )
        times = f"{sandboxed:.1f} | {native:.1f} | {sandboxed / native:.2f}x"
        print(f"| `{name}` | {times} | {compiling:.0f} | {cached:.1f} |")
        starts[name] = cached
        if name not in OTHER_LANGUAGES:
            ratios[name] = sandboxed / native
        if name == "passthrough":
            speed = timings["bytes_per_row"] / sandboxed
    best, worst = min(ratios.values()), max(ratios.values())
    rust = max(starts[name] for name in ratios)
    others = max(starts[name] for name in OTHER_LANGUAGES)
    judge(
        [
            ("Rust: within 1.3x of native", f"{best:.2f}x to {worst:.2f}x", worst <= 1.3),
            ("`passthrough`: over 1 GB/s", f"{speed:.2f} GB/s", speed > 1),
            ("A cached start in Rust: under 10 ms", f"{rust:.1f} ms", rust < 10),
            ("The same in Python and JavaScript", f"{others:.1f} ms", others < 10),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
