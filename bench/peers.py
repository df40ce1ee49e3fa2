"""Copies bench.orders to Parquet with a peer: peers.py connectorx|duckdb PORT FILE."""

import sys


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


def with_duckdb(port: str, file: str) -> None:
    import duckdb

    duckdb.sql("LOAD mysql_scanner; SET threads = 2; SET preserve_insertion_order = false")
    server = f"host=127.0.0.1 port={port} user=root database=bench ssl_mode=disabled"
    duckdb.sql(f"ATTACH '{server}' AS source (TYPE mysql, READ_ONLY)")
    duckdb.sql(f"COPY source.orders TO '{file}' (FORMAT parquet, COMPRESSION snappy)")


if __name__ == "__main__":
    {"connectorx": with_connectorx, "duckdb": with_duckdb}[sys.argv[1]](*sys.argv[2:])
