"""The raw buffers of a column as Python values, and back. Nothing is rounded or cut."""

import struct
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Any

from wit_world.imports import types as wit

from ._declare import Reject
from ._types import BINARIES, TEXTS, Field, kind

DAY = 86_400_000_000
MICROSECOND = timedelta(microseconds=1)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
ZERO_TIMESTAMP = -(2**63)
# Between texts that have no offsets.
SEPARATOR = "\0"
FORMATS = {"bit": "Q", "year": "H", "float": "f", "double": "d", "date": "i"}
INTEGER_FORMATS = {8: "b", 16: "h", 24: "i", 32: "i", 64: "q"}


def number_format(data_type: Any) -> str:
    if kind(data_type) != "integer":
        return FORMATS.get(kind(data_type), "q")
    signed = INTEGER_FORMATS[data_type.value.bits]
    return signed if data_type.value.signed else signed.upper()


def decimal_width(data_type: Any) -> int:
    return 16 if data_type.value.precision <= 38 else 32


def bits(packed: bytes, rows: int) -> str:
    """A digit for each row."""
    return format(int.from_bytes(packed, "little"), "b").zfill(rows)[::-1][:rows]


def validity_without(nulls: Sequence[int], rows: int) -> bytes:
    validity = bytearray(b"\xff" * ((rows + 7) // 8))
    for row in nulls:
        validity[row >> 3] &= ~(1 << (row & 7))
    return bytes(validity) if nulls else b""


def pack_bits(digits: Sequence[str]) -> bytes:
    return int("".join(digits)[::-1] or "0", 2).to_bytes((len(digits) + 7) // 8, "little")


def decode(array: Any, data_type: Any, rows: int) -> list[Any]:
    """Dates stay numbers, for `date_reader`, since one of them may reject its row."""
    type_kind, data = kind(data_type), array.values
    values: list[Any]
    if type_kind in TEXTS and not array.offsets:
        values = data.decode().split(SEPARATOR)
    elif type_kind in TEXTS:
        values = [data[start:end].decode() for start, end in pairwise(array.offsets)]
    elif type_kind in BINARIES:
        values = [data[start:end] for start, end in pairwise(array.offsets)]
    elif type_kind == "boolean":
        values = [digit == "1" for digit in bits(data, rows)]
    elif type_kind == "decimal":
        width, scale = decimal_width(data_type), data_type.value.scale
        cells = (data[at : at + width] for at in range(0, rows * width, width))
        values = [Decimal(f"{int.from_bytes(c, 'little', signed=True)}e-{scale}") for c in cells]
    else:
        values = list(struct.unpack(f"<{rows}{number_format(data_type)}", data))
    if array.validity:
        present, row = bits(array.validity, rows), -1
        while (row := present.find("0", row + 1)) >= 0:
            values[row] = None
    if type_kind == "time":
        return [None if value is None else value * MICROSECOND for value in values]
    return values


def date_reader(field: Field, data_type: Any) -> Callable[[int], Any]:
    type_kind = kind(data_type)

    def read(number: int) -> Any:
        if type_kind == "timestamp" and number != ZERO_TIMESTAMP:
            instant = EPOCH + number * MICROSECOND
            return instant.replace(tzinfo=None).isoformat(" ") if field.type is str else instant
        day, micros = (number, 0) if type_kind == "date" else divmod(max(number, 0), DAY)
        parts = (day // 10_000, day // 100 % 100, day % 100)
        if field.type is str:
            clock = (datetime.min + micros * MICROSECOND).time()
            return "{:04}-{:02}-{:02}".format(*parts) + ("" if type_kind == "date" else f" {clock}")
        try:
            return date(*parts) if type_kind == "date" else datetime(*parts) + micros * MICROSECOND
        except ValueError:
            raise Reject(f"`{field.name}` is not in the calendar; read it as `str`") from None

    return read


def writer(field: Field, data_type: Any) -> Callable[[Any], Any]:
    """Turns one value into what `encode` takes, or rejects its row."""
    type_kind = kind(data_type)
    detail: Any = getattr(data_type, "value", None)
    accepted = (float, int) if field.type is float else field.type

    def unscaled(value: Decimal) -> int | None:
        if not value.is_finite() or abs(value.adjusted()) > 100 and value:
            return None
        numerator, denominator = value.as_integer_ratio()
        whole, rest = divmod(numerator * 10**detail.scale, denominator)
        return None if rest or abs(whole) >= 10**detail.precision else whole

    def integer(value: int) -> int | None:
        if type_kind == "year":
            return value if value == 0 or 1901 <= value <= 2155 else None
        width, signed = (detail, False) if type_kind == "bit" else (detail.bits, detail.signed)
        return value if value >> (width - signed) in (0, -signed) else None

    def number(value: float) -> float | None:
        try:
            struct.pack("<" + number_format(data_type), value)
        except (OverflowError, struct.error):
            return None
        return value

    def text(value: str) -> bytes | None:
        encoded = value.encode()
        if type_kind != "text":
            return encoded
        length = len(encoded if isinstance(detail.size, wit.Size_Large) else value)
        return encoded if length <= detail.size.value else None

    def day(value: date) -> int:
        return value.year * 10_000 + value.month * 100 + value.day

    def micros(value: Any) -> int | None:
        if type_kind != "time" and (value.tzinfo is None) != (type_kind == "datetime"):
            raise TypeError(f"`{field.name}`: a TIMESTAMP needs a time zone, a DATETIME takes none")
        if type_kind == "datetime":
            midnight = value.replace(hour=0, minute=0, second=0, microsecond=0)
            count = day(value) * DAY + (value - midnight) // MICROSECOND
        else:
            count = (value if type_kind == "time" else value - EPOCH) // MICROSECOND
        return None if count % 10 ** (6 - detail) or abs(count) >= 2**63 else count

    converters: dict[type, Callable[[Any], Any]] = {
        Decimal: unscaled,
        int: integer,
        float: number,
        str: text,
        date: lambda value: None if isinstance(value, datetime) else day(value),
        datetime: micros,
        timedelta: micros,
    }
    convert = converters.get(field.type, lambda value: value)

    def write(value: Any) -> Any:
        if value is None and field.nullable:
            return None
        if isinstance(value, Reject):
            raise value.with_traceback(None)
        if not isinstance(value, accepted):
            raise TypeError(f"`{field.name}` is {type(value).__name__}, not {field.type.__name__}")
        converted = convert(value)
        if converted is None:
            raise Reject(f"`{field.name}` would be {value!s:.60}, which its type cannot hold")
        return converted

    return write


def encode(values: Sequence[Any], data_type: Any) -> Any:
    """Takes what `writer` gives."""
    type_kind, offsets = kind(data_type), []
    if type_kind in TEXTS or type_kind in BINARIES:
        cells = [value or b"" for value in values]
        offsets, data = [0, *accumulate(map(len, cells))], b"".join(cells)
    elif type_kind == "boolean":
        data = pack_bits(["1" if value else "0" for value in values])
    elif type_kind == "decimal":
        width = decimal_width(data_type)
        data = b"".join((value or 0).to_bytes(width, "little", signed=True) for value in values)
    else:
        numbers = [0 if value is None else value for value in values]
        data = struct.pack(f"<{len(values)}{number_format(data_type)}", *numbers)
    nulls = [row for row, value in enumerate(values) if value is None]
    return wit.Array(validity_without(nulls, len(values)), offsets, data)


def encode_at_once(values: list[Any], field: Field, data_type: Any) -> Any:
    """Checks and encodes text or numbers without a step of Python for each. Gives None if the
    values need a closer look, as they do if one is None."""
    type_kind = kind(data_type)
    try:
        if field.type is str:
            joined = SEPARATOR.join(values)
            data = joined.encode()
            if joined.count(SEPARATOR) != len(values) - 1:
                return None
            if type_kind == "text" and len(data) > (size := data_type.value.size).value:
                in_bytes = isinstance(size, wit.Size_Large) and not joined.isascii()
                if max(map(len, map(str.encode, values) if in_bytes else values)) > size.value:
                    return None
            return wit.Array(b"", [], data)
        has_bounds = (
            type_kind in ("bit", "year") or type_kind == "integer" and data_type.value.bits == 24
        )
        if field.type in (int, float) and not has_bounds and set(map(type, values)) == {field.type}:
            return wit.Array(
                b"", [], struct.pack(f"<{len(values)}{number_format(data_type)}", *values)
            )
    except (OverflowError, TypeError, UnicodeEncodeError, struct.error):
        pass
    return None
