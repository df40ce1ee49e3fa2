"""Copies the orders with a peer: peers.py PEER PORT FILE, or postgres PORT TARGET_PORT."""

import sys
from collections.abc import Callable


def with_connectorx(url: str, file: str) -> None:
    import connectorx
    import pyarrow.parquet

    batches = connectorx.read_sql(
        url,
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


def with_duckdb_from_postgres(port: str, file: str) -> None:
    import duckdb

    duckdb.sql("LOAD postgres_scanner; SET threads = 2; SET preserve_insertion_order = false")
    server = f"host=127.0.0.1 port={port} user=postgres sslmode=disable"
    duckdb.sql(f"ATTACH '{server}' AS source (TYPE postgres, READ_ONLY)")
    duckdb.sql(f"COPY source.orders TO '{file}' (FORMAT parquet, COMPRESSION snappy)")


def with_duckdb_to_postgres(port: str, target_port: str) -> None:
    import duckdb

    attach_source(port)
    server = f"host=127.0.0.1 port={target_port} user=postgres sslmode=disable"
    duckdb.sql(f"LOAD postgres_scanner; ATTACH '{server}' AS target (TYPE postgres)")
    duckdb.sql("INSERT INTO target.bench.orders FROM source.orders")


if __name__ == "__main__":
    peers: dict[str, Callable[[str, str], None]] = {
        "connectorx": lambda port, file: with_connectorx(
            f"mysql://root@127.0.0.1:{port}/bench?prefer_socket=false", file
        ),
        "connectorx-from-postgres": lambda port, file: with_connectorx(
            f"postgresql://postgres@127.0.0.1:{port}/postgres?sslmode=disable", file
        ),
        "duckdb-from-postgres": with_duckdb_from_postgres,
        "duckdb": with_duckdb,
        "postgres": with_duckdb_to_postgres,
    }
    peers[sys.argv[1]](*sys.argv[2:])
