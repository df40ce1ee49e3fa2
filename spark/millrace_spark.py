"""Runs a Millrace job's copy on Spark: `spark-submit millrace_spark.py job.yaml --plan PLACE`.

Spark places and retries the tasks. Millrace makes each safe to run twice, so speculation is too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyspark import SparkConf, SparkContext, SparkFiles

Report = dict[str, Any]


class Failure(Exception):
    """A step's own error, for which Spark tries it again."""


@dataclass(frozen=True)
class Millrace:
    binary: str
    plan: str
    # They travel with each task, since Spark's settings are shown on its pages and in its logs.
    variables: dict[str, str] = field(repr=False)

    def run(self, *arguments: str) -> Report:
        """Gives the step's report. Raises only if another try may help."""
        ended = subprocess.run(
            [SparkFiles.get(self.binary), *arguments, "--json", f"--plan={self.plan}"],
            env=os.environ | self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=False,
        )
        try:
            report: Report = json.loads(ended.stdout)
        except ValueError:
            raise Failure(f"`{arguments[0]}` has ended with status {ended.returncode}") from None
        if ended.returncode == 1:
            raise Failure(describe(report))
        return report


def describe(report: Report) -> str:
    error = report["error"]
    return str(error["message"]) + (f"\n  help: {error['help']}" if error.get("help") else "")


def succeeded(report: Report) -> Report:
    if "error" in report:
        print(f"error: {describe(report)}", file=sys.stderr)
        raise SystemExit(report["error"]["exit_status"])
    return report


def copy(spark: SparkContext, millrace: Millrace, options: argparse.Namespace) -> Report:
    pipeline = os.path.abspath(options.pipeline)
    # These two read and write beside the pipeline file, so they must run where that is.
    probes = spark.parallelize([pipeline] * spark.defaultParallelism, spark.defaultParallelism)
    is_shared = all(probes.map(os.path.exists).collect())

    def step(*arguments: str) -> Report:
        spark.setJobDescription(f"millrace {arguments[0]}")
        if not is_shared:
            return succeeded(millrace.run(*arguments))
        return succeeded(spark.parallelize([0], 1).map(lambda _: millrace.run(*arguments)).first())

    count = options.tasks or 2 * spark.defaultParallelism
    step("split", pipeline, f"--tasks={count}", *(["--restart"] if options.restart else []))
    spark.setJobDescription("millrace task")
    indices = spark.parallelize(range(count), count)
    tasks = indices.map(lambda index: millrace.run("task", f"--index={index}")).collect()
    rows = sum(succeeded(task)["rows_read"] for task in tasks)
    return step("commit") | {"tasks": count, "rows_read_by_tasks": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", help="the pipeline file")
    parser.add_argument("--plan", required=True, help="a shared folder, or s3://bucket/prefix")
    parser.add_argument("--binary", default="millrace", help="the binary to ship")
    parser.add_argument("--tasks", type=int, help="by default twice the cluster's cores")
    parser.add_argument("--restart", action="store_true", help="forget the job's progress")
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME", help="a variable to hand on"
    )
    options = parser.parse_args()
    binary = shutil.which(options.binary)
    if binary is None:
        parser.error(f"cannot run {options.binary}; name the binary with --binary")
    if unset := [name for name in options.env if name not in os.environ]:
        parser.error(f"--env names variables that are not set: {', '.join(unset)}")
    plan = options.plan if "://" in options.plan else os.path.abspath(options.plan)
    millrace = Millrace(Path(binary).name, plan, {name: os.environ[name] for name in options.env})
    settings = SparkConf().setAppName(f"millrace {Path(options.pipeline).stem}")
    with SparkContext(conf=settings) as spark:
        spark.addFile(Path(binary).absolute().as_uri())
        try:
            print(json.dumps(copy(spark, millrace, options), indent=2))
        except Failure as failure:
            raise SystemExit(f"error: {failure}") from None


if __name__ == "__main__":
    main()
