"""Tables that take values by the rules that Doris and StarRocks document."""

import re
from array import array
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal

BITS = {"TINYINT": 8, "SMALLINT": 16, "INT": 32, "BIGINT": 64, "LARGEINT": 128, "BOOLEAN": 2}
Row = dict[str, str | None]


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    numbers: tuple[int, ...]
    nullable: bool
    default: str | None = None
    auto_increment: bool = False

    def check(self, dialect: str, is_key: bool) -> None:
        longest = 65533 if dialect == "doris" else 1 << 20
        unfit_for_keys = ("FLOAT", "DOUBLE", "STRING" if dialect == "doris" else "DECIMAL")
        match self.type, self.numbers:
            case _ if is_key and (self.type in unfit_for_keys or self.nullable):
                raise ValueError(f"{self.name} cannot be a key column")
            case "VARCHAR", (length,) if 1 <= length <= longest:
                pass
            case "DECIMAL", (precision, scale) if scale <= precision <= 38:
                pass
            case "DATETIME", (digits,) if dialect == "doris" and digits <= 6:
                pass
            case name, () if name in (*BITS, "FLOAT", "DOUBLE", "DATE", "DATETIME", "STRING"):
                pass
            case _:
                raise ValueError(f"{self.name} has no valid type")

    def shown(self, dialect: str) -> dict[str, str]:
        """Its type as `DESC ... ALL` shows it; see `DescribeStmt.java`."""
        name = {"STRING": "text"}.get(self.type, self.type.lower())
        numbers = f"({','.join(map(str, self.numbers))})" if self.numbers else ""
        if dialect != "doris":
            return {"Type": name + numbers}
        is_bare = name == "decimal" and (self.numbers[1] == 0 or self.numbers[0] == 9)
        version = {"decimal": "v3", "date": "v2", "datetime": "v2"}.get(name, "")
        return {
            "Type": "DECIMAL" if is_bare else name + numbers,
            "InternalType": name + version + numbers,
        }

    def take(self, value: object, dialect: str) -> str | None:
        """The value as the server would show it. Like the servers, it rounds fractions."""
        if value is None:
            if not self.nullable:
                raise ValueError(f"{self.name} is NOT NULL")
            return None
        text = str(value)
        match self.type:
            case "FLOAT" | "DOUBLE":
                return (
                    f"{array('f', [float(text)])[0]:.9g}"
                    if self.type == "FLOAT"
                    else repr(float(text))
                )
            case "DECIMAL" if Decimal(text).copy_abs() < 10 ** (self.numbers[0] - self.numbers[1]):
                return f"{Decimal(text):.{self.numbers[1]}f}"
            case "DATE" | "DATETIME":
                # Year 0 is valid there, and a leap year like 2000.
                time = datetime.fromisoformat(re.sub("^0000", "2000", text)).isoformat(
                    " ", "microseconds"
                )
                digits = self.numbers[0] if self.numbers else 0 if dialect == "doris" else 6
                return (
                    text[:4]
                    + time[4 : 10 if self.type == "DATE" else 20 + digits if digits else 19]
                )
            case "VARCHAR" | "STRING" if len(text.encode()) <= (*self.numbers, 1 << 20)[0]:
                return text
            case name if name in BITS and -(1 << BITS[name] - 1) <= int(text) < 1 << BITS[name] - 1:
                return str(int(text))
        raise ValueError(f"{self.name} cannot hold {text:.50}")


@dataclass
class Table:
    dialect: str
    columns: list[Column]
    key: list[str]
    properties: str
    rows: dict[object, Row] = field(default_factory=dict)
    jobs: list[dict[str, str]] = field(default_factory=list)
    # What a follower has, which is always one load behind.
    lagging_rows: dict[object, Row] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if [column.name for column in self.columns[: len(self.key)]] != self.key:
            raise ValueError("key columns should be an ordered prefix of the schema")
        if self.dialect == "starrocks" and self.columns[0].type in ("FLOAT", "DOUBLE"):
            raise ValueError("data type of first column cannot be a float")
        for column in self.columns:
            column.check(self.dialect, column.name in self.key)

    def column(self, name: str) -> Column:
        [found] = (stored for stored in self.columns if stored.name.lower() == name.lower())
        return found

    def take(self, values: dict[str, object] | Row) -> Row:
        return {
            stored.name: stored.take(values.get(stored.name), self.dialect)
            for stored in self.columns
        }

    def key_of(self, row: Row) -> object:
        return tuple(row[name] for name in self.key) or object()

    def key_bytes(self, row: Row) -> int:
        """As in StarRocks's `primary_key_encoder.cpp`."""
        sizes = {"DATE": 4, "DATETIME": 8} | {
            name: max(bits // 8, 1) for name, bits in BITS.items()
        }
        return sum(
            sizes.get(self.column(name).type)
            or len((row[name] or "").encode()) + 2 * (name != self.key[-1])
            for name in self.key
        )

    def put(self, rows: list[Row]) -> None:
        self.rows.update((self.key_of(row), row) for row in rows)

    def reshape(self, columns: list[Column], rows: list[Row]) -> None:
        changed = replace(self, columns=columns, rows={})
        changed.put([changed.take(row) for row in rows])
        self.columns, self.rows = columns, changed.rows
