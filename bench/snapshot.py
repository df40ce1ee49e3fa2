"""Times snapshots of orders.sql beside other tools. Run it with `./dev bench snapshot`."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import duckdb
import duckdb_extensions
from chart import draw
from measure import (
    POSTGRES,
    SOURCE,
    TARGET,
    Contender,
    Figures,
    Server,
    add_baseline_flag,
    alternate,
    connection,
    growth,
    judge,
    postgres_connection,
    print_figures,
    require_equal,
    snapshot_job,
    with_baseline,
)

TABLE = "bench.orders"
ROWS = 2_000_000
MASK = str(Path("target/guests/mask.wasm").resolve())
SUMS = "COUNT(*), SUM(id), SUM(amount), COUNT(note)"


MASKING = {"component": MASK, "config": {"columns": ["email", "phone"], "key": "bench"}}
# The filter keeps every row, and is not one that the source could apply.
COMPUTING = {
    "projection": "*, amount * quantity AS total, UPPER(city) AS place, "
    "YEAR(created_at) AS `year`, "
    "CASE WHEN quantity > 5 THEN 'bulk' ELSE 'single' END AS size, customer_id % 16 AS bucket",
    "filter": "quantity + 1 > 0 AND CHAR_LENGTH(email) > 3",
}


def parquet_contenders(folder: Path) -> list[Contender]:
    lake = folder / "lake"
    expected = SOURCE.sql(f"SELECT {SUMS} FROM bench.orders")

    def prepare() -> None:
        shutil.rmtree(lake, ignore_errors=True)
        lake.mkdir()

    def check() -> None:
        sums = SUMS.replace("SUM(amount)", "SUM(amount::DECIMAL(12, 2))")
        sums = sums.replace("SUM(id)", "SUM(id::HUGEINT)")
        [row] = duckdb.sql(f"SELECT {sums} FROM '{lake}/**/*.parquet'").fetchall()
        require_equal("\t".join(map(str, row)), expected)

    def peer(name: str) -> list[list[str]]:
        return [[sys.executable, "bench/peers.py", name, SOURCE.port, f"{lake}/peer.parquet"]]

    sink: dict[str, object] = {"type": "parquet", "path": str(lake)}
    iceberg: dict[str, object] = {
        "type": "iceberg",
        "catalog.properties.type": "sql",
        "catalog.properties.warehouse": str(lake),
    }
    commands = {
        "Parquet: Millrace": snapshot_job(folder / "plain.yaml", TABLE, sink),
        "Parquet: Millrace with mask": snapshot_job(folder / "masked.yaml", TABLE, sink, MASKING),
        "Parquet: Millrace with expressions": snapshot_job(
            folder / "computed.yaml", TABLE, sink, COMPUTING
        ),
        "Iceberg: Millrace": snapshot_job(folder / "iceberg.yaml", TABLE, iceberg),
        "Parquet: connectorx + pyarrow": peer("connectorx"),
        "Parquet: DuckDB": peer("duckdb"),
    }
    floor = [[sys.executable, "bench/floor.py", SOURCE.port, expected.split()[0]]]
    return [
        *(Contender(name, command, prepare, check) for name, command in commands.items()),
        Contender("Floor: read and discard", floor, prepare, lambda: None),
    ]


def mysql_contenders(folder: Path) -> list[Contender]:
    dump = folder / "dump"
    checksum = "CHECKSUM TABLE bench.orders"
    expected = SOURCE.sql(checksum)

    def prepare() -> None:
        shutil.rmtree(dump, ignore_errors=True)
        TARGET.sql("DROP DATABASE IF EXISTS bench")

    def check() -> None:
        require_equal(TARGET.sql(checksum), expected)

    def tool(name: str, server: Server, *options: str) -> list[str]:
        return [name, "-h", "127.0.0.1", "-P", server.port, "-u", "root", "-t", "2", *options]

    peer = [
        tool("mydumper", SOURCE, "-B", "bench", "-r", "250000", "-o", str(dump)),
        tool("myloader", TARGET, "-d", str(dump)),
    ]
    ours = snapshot_job(folder / "mysql.yaml", TABLE, connection(TARGET))
    ddl = SOURCE.sql("SHOW CREATE TABLE bench.orders").split("\t")[1].replace("\\n", " ")
    client = (
        f"mysql --no-defaults -h127.0.0.1 -uroot --ssl-mode=DISABLED --local-infile -P{TARGET.port}"
    )
    load = "SET time_zone = '+00:00'; LOAD DATA LOCAL INFILE '{}' "
    load += "INTO TABLE bench.orders CHARSET binary"
    halves = {folder / "low.tsv": f"id <= {ROWS // 2}", folder / "high.tsv": f"id > {ROWS // 2}"}
    loads = " & ".join(f'{client} -e "{load.format(file)}"' for file in halves)

    def prepare_files() -> None:
        prepare()
        TARGET.sql(f"CREATE DATABASE bench; {ddl.replace('`orders`', 'bench.orders')}")
        for file, condition in halves.items():
            if not file.exists():
                query = f"SET time_zone = '+00:00'; SELECT * FROM bench.orders WHERE {condition}"
                file.write_text(SOURCE.sql(query).replace("\tNULL", "\t\\N") + "\n")

    return [
        Contender("MySQL: Millrace", ours, prepare, check),
        Contender("MySQL: mydumper + myloader", peer, prepare, check),
        Contender("Floor: LOAD DATA", [["sh", "-c", f"{loads}; wait"]], prepare_files, check),
    ]


def postgres_contenders(folder: Path) -> list[Contender]:
    """Both fill the same empty table, with its key in place."""
    expected = SOURCE.sql(f"SELECT {SUMS} FROM bench.orders")
    ours = snapshot_job(folder / "postgres.yaml", TABLE, postgres_connection())
    plan = json.loads(subprocess.check_output([ours[0][0], "plan", "--json", ours[0][2]]))
    ddl = ";".join(plan["tables"][0]["ddl"])

    def prepare() -> None:
        POSTGRES.sql(f"DROP TABLE IF EXISTS bench.orders; {ddl}; CHECKPOINT")

    def check() -> None:
        require_equal(POSTGRES.sql(f"SELECT {SUMS} FROM bench.orders"), expected)

    peer = [[sys.executable, "bench/peers.py", "postgres", SOURCE.port, POSTGRES.port]]
    commands = {"PostgreSQL: Millrace": ours, "PostgreSQL: DuckDB": peer}
    return [
        Contender(name, command, prepare, check, POSTGRES) for name, command in commands.items()
    ]


def multiply_rows() -> None:
    print("Growing the table to 20M rows", flush=True)
    others = "customer_id, status, quantity, amount, weight, email, phone, city, note"
    for turn in range(1, 10):
        SOURCE.sql(
            f"INSERT INTO bench.orders SELECT id + {turn * ROWS}, {others}, created_at, updated_at "
            f"FROM bench.orders WHERE id <= {ROWS}"
        )


def run(folder: Path, runs: int, chart: Path, baseline: str | None) -> None:
    duckdb_extensions.import_extension("mysql_scanner")
    duckdb_extensions.import_extension("postgres_scanner")
    print("Loading bench/orders.sql", flush=True)
    SOURCE.sql("CREATE DATABASE bench; USE bench;\n" + Path("bench/orders.sql").read_text())
    small: dict[str, Figures] = {}
    for contenders in (parquet_contenders, mysql_contenders, postgres_contenders):
        small |= alternate(with_baseline(contenders(folder), baseline), runs, folder)
    multiply_rows()
    large = alternate(parquet_contenders(folder)[:2], runs, folder)
    large |= alternate(mysql_contenders(folder)[:1], 1, folder)

    print_figures(small, ROWS)
    print_figures({f"{name}, 20M rows": measured for name, measured in large.items()}, 10 * ROWS)
    draw({name: measured for name, measured in small.items() if "baseline" not in name}, chart)

    def speedup(ours: str, peers: Sequence[str]) -> float:
        return min(small[peer].wall_seconds for peer in peers) / small[ours].wall_seconds

    parquet = speedup("Parquet: Millrace", ["Parquet: connectorx + pyarrow", "Parquet: DuckDB"])
    mysql = speedup("MySQL: Millrace", ["MySQL: mydumper + myloader"])
    postgres = speedup("PostgreSQL: Millrace", ["PostgreSQL: DuckDB"])
    masking = speedup("Parquet: Millrace", ["Parquet: Millrace with mask"]) - 1
    computing = speedup("Parquet: Millrace", ["Parquet: Millrace with expressions"]) - 1
    iceberg = speedup("Parquet: Millrace", ["Iceberg: Millrace"]) - 1
    reading = speedup("Floor: read and discard", ["Parquet: Millrace"])
    loading = speedup("Floor: LOAD DATA", ["MySQL: Millrace"])
    ours = small["Parquet: Millrace"]
    own_share = ours.cpu_seconds / ours.source_cpu_seconds
    masked = large["Parquet: Millrace with mask"].wall_seconds
    masking_many = masked / large["Parquet: Millrace"].wall_seconds - 1
    peak = max(measured.peak_megabytes for name, measured in small.items() if "Millrace" in name)
    judge(
        [
            ("To Parquet: 2x the faster peer", f"{parquet:.2f}x", parquet >= 2),
            ("To Parquet: half the source's CPU", f"{own_share:.2f}x", own_share <= 0.5),
            ("To Parquet: within 1.5x of the floor", f"{reading:.2f}x", reading <= 1.5),
            ("To MySQL: 1.5x mydumper + myloader", f"{mysql:.2f}x", mysql >= 1.5),
            ("To MySQL: within 1.2x of the floor", f"{loading:.2f}x", loading <= 1.2),
            ("To PostgreSQL: 2.5x DuckDB", f"{postgres:.2f}x", postgres >= 2.5),
            ("To Iceberg: within 20% of Parquet", f"{iceberg:+.0%}", iceberg <= 0.2),
            ("A Parquet job with mask: within 10%", f"{masking:+.0%}", masking <= 0.1),
            ("The same at 20M rows", f"{masking_many:+.0%}", masking_many <= 0.1),
            (
                "Five computed columns and a filter: within 10%",
                f"{computing:+.0%}",
                computing < 0.1,
            ),
            ("Memory: under 256 MB", f"{peak:.0f} MB", peak < 256),
            *(
                comparison
                for name in large
                for comparison in growth(f"{name}, 20M rows", small[name], large[name])
            ),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chart", type=Path, default="target/snapshot.svg")
    add_baseline_flag(parser)
    arguments = parser.parse_args()
    if missing := [tool for tool in ("mydumper", "myloader", "time") if not shutil.which(tool)]:
        raise SystemExit(f"missing: {' '.join(missing)} (Debian has `mydumper` and `time`)")
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.runs, arguments.chart, arguments.baseline)
