"""Copies bench.orders with a peer: peers.py connectorx|duckdb PORT FILE, or postgres PORT PORT."""

import sys
from collections.abc import Callable


def with_connectorx(port: str, file: str) -> None:
    import connectorx
    import pyarrow.parquet

    batches = connectorx.read_sql(
        f"mysql://root@127.0.0.1:{port}/bench?prefer_socket=false",
        "SELECT * FROM orders",
        return_type="arrow_stream",
        partition_on="id",
        partition_num=2,
        batch_size=65536,
    )
    with pyarrow.parquet.ParquetWriter(file, batches.schema, compression="snappy") as writer:
        for batch in batches:
            writer.write_batch(batch)


def attach_source(port: str) -> None:
    import duckdb

    duckdb.sql("LOAD mysql_scanner; SET threads = 2; SET preserve_insertion_order = false")
    server = f"host=127.0.0.1 port={port} user=root database=bench ssl_mode=disabled"
    duckdb.sql(f"ATTACH '{server}' AS source (TYPE mysql, READ_ONLY)")


def with_duckdb(port: str, file: str) -> None:
    import duckdb

    attach_source(port)
    duckdb.sql(f"COPY source.orders TO '{file}' (FORMAT parquet, COMPRESSION snappy)")


def with_duckdb_to_postgres(port: str, target_port: str) -> None:
    import duckdb

    attach_source(port)
    server = f"host=127.0.0.1 port={target_port} user=postgres sslmode=disable"
    duckdb.sql(f"LOAD postgres_scanner; ATTACH '{server}' AS target (TYPE postgres)")
    duckdb.sql("INSERT INTO target.bench.orders FROM source.orders")


if __name__ == "__main__":
    peers: dict[str, Callable[[str, str], None]] = {
        "connectorx": with_connectorx,
        "duckdb": with_duckdb,
        "postgres": with_duckdb_to_postgres,
    }
    peers[sys.argv[1]](*sys.argv[2:])
