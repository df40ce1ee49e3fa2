"""Reads and rewrites a column of each type, twice. `act` makes it do something else."""

import os
import random
import socket
import time
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated

from millrace import log, read_file, transform


@dataclass
class Config:
    act: str = ""


@dataclass
class Every:
    id: Annotated[int, "INT"]
    small: Annotated[int | None, "MEDIUMINT"]
    big: Annotated[int | None, "BIGINT UNSIGNED"]
    single: Annotated[float | None, "FLOAT"]
    wide: float | None
    price: Annotated[Decimal | None, "DECIMAL(10,2)"]
    huge: Decimal | None
    words: Annotated[str | None, "VARCHAR(5)"]
    doc: Annotated[str | None, "JSON"]
    raw: bytes | None
    day: date | None
    moment: datetime | None
    instant: Annotated[datetime | None, "TIMESTAMP(3)"]
    span: timedelta | None


@transform
def rewrite(row: Every, config: Config) -> list[Every]:
    match config.act:
        case "file":
            log(str(os.listdir("/")))
        case "write":
            os.remove(__file__)
        case "socket":
            socket.socket()
        case "environment":
            log(os.environ["JOB"])
        case "speaks":
            print("printed", time.time(), os.urandom(4) == os.urandom(4), random.random() < 1)
            log(read_file("notes").decode(), "warn")
        case "rounds":
            row.price = Decimal("0.001")
    return [row, replace(row, id=-row.id)]
