"""Prints what the demo wrote: one table from SQLite, and all from Parquet."""

import sqlite3
from pathlib import Path

import duckdb

OUT = Path("examples/demo/out")

print(f"\ncrm_people in {OUT / 'shop.db'}:")
for row in sqlite3.connect(OUT / "shop.db").execute("SELECT * FROM crm_people"):
    print(" ", row)

# The hidden folder holds what the sink records about its jobs.
for folder in sorted(OUT.glob("lake/[!.]*/*")):
    print(f"\n{folder}:")
    duckdb.read_parquet(f"{folder}/*.parquet").order("ALL").show()
