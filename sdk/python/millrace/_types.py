"""What Python's annotations mean as columns and as config."""

import dataclasses
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from wit_world.imports import types as wit

from ._declare import Reject

INTEGERS = {"TINYINT": 8, "SMALLINT": 16, "MEDIUMINT": 24, "INT": 32, "BIGINT": 64}
LARGE = {"TINY": 0xFF, "": 0xFFFF, "MEDIUM": 0xFF_FFFF, "LONG": 0xFFFF_FFFF}
TEXTS = ("text", "enumeration", "set", "json")
BINARIES = ("binary", "geometry", "vector")
DATES = ("date", "datetime", "timestamp")
# For each Python type: the kinds of column that it stands for, and the type that it writes.
FIELDS: dict[type, tuple[tuple[str, ...], str]] = {
    bool: (("boolean",), "BOOLEAN"),
    int: (("integer", "bit", "year"), "BIGINT"),
    float: (("float", "double"), "DOUBLE"),
    Decimal: (("decimal",), "DECIMAL(65,30)"),
    str: (TEXTS, "LONGTEXT"),
    bytes: (BINARIES, "LONGBLOB"),
    date: (("date",), "DATE"),
    datetime: (("datetime", "timestamp"), "DATETIME(6)"),
    timedelta: (("time",), "TIME(6)"),
}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}


class Mistake(Exception):
    """Says all that there is to say, so it is shown without a traceback."""


def kind(data_type: Any) -> str:
    return type(data_type).__name__.removeprefix("DataType_").lower()


def parse_type(text: str) -> Any:
    found = re.fullmatch(r"([A-Z]+) ?(?:\((\d+)(?:, ?(\d+))?\))?( UNSIGNED)?", text.upper())
    name, first, second, unsigned = found.groups() if found else ("", None, None, None)
    number, case = int(first or 0), getattr(wit, f"DataType_{name.title()}", None)
    large = re.fullmatch("(TINY|MEDIUM|LONG|)(TEXT|BLOB)", name)
    if name in INTEGERS:
        return wit.DataType_Integer(wit.Integer(INTEGERS[name], not unsigned))
    if name == "DECIMAL" and first:
        return wit.DataType_Decimal(wit.Decimal(number, int(second or 0)))
    if case and name in ("BOOLEAN", "YEAR", "FLOAT", "DOUBLE", "DATE", "JSON") and not first:
        return case()
    if case and name in ("BIT", "DATETIME", "TIMESTAMP", "TIME", "VECTOR"):
        return case(number)
    if large and not first:
        size = wit.Size_Large(LARGE[large[1]])
    elif first and name in ("CHAR", "VARCHAR", "BINARY", "VARBINARY"):
        size = (wit.Size_Varying if name.startswith("VAR") else wit.Size_Fixed)(number)
    else:
        raise Mistake(f"`{text}` is no type; write one as in MySQL, such as VARCHAR(50)")
    is_text = name.endswith(("CHAR", "TEXT"))
    return wit.DataType_Text(wit.Text(size, None)) if is_text else wit.DataType_Binary(size)


def without_none(hint: Any) -> tuple[Any, bool]:
    """`T` of `T | None`, and whether None was there."""
    others = [case for case in get_args(hint) if case is not NoneType]
    if get_origin(hint) in (Union, UnionType) and len(others) == 1:
        return others[0], True
    return hint, False


class Field:
    def __init__(self, name: str, hint: Any) -> None:
        self.name, self.declared = name, None
        if get_origin(hint) is Annotated and get_origin(get_args(hint)[0]) is list:
            hint, self.declared, *_ = get_args(hint)
        self.is_column = get_origin(hint) is list
        if self.is_column:
            cases = get_args(hint)[0]
            is_union = get_origin(cases) in (Union, UnionType)
            hint = reduce(or_, set(get_args(cases)) - {Reject}) if is_union else cases
        hint, self.nullable = without_none(hint)
        if get_origin(hint) is Annotated:
            hint, self.declared, *_ = get_args(hint)
        self.type, is_optional = without_none(hint)
        self.nullable |= is_optional
        if self.type not in FIELDS:
            known = ", ".join(option.__name__ for option in FIELDS)
            raise Mistake(f"`{name}` must be annotated with one of {known}")

    def check_holds(self, column: Any) -> None:
        hinted, actual = self.type.__name__, kind(column.data_type)
        if actual not in FIELDS[self.type][0] and not (self.type is str and actual in DATES):
            raise Mistake(f"`{self.name}: {hinted}` cannot hold a column of {actual}")
        if column.nullable and not self.nullable:
            raise Mistake(f"`{self.name}` may be NULL, so it must be `{hinted} | None`")

    def column(self) -> Any:
        kinds, default = FIELDS[self.type]
        data_type = parse_type(self.declared or default)
        if kind(data_type) not in kinds:
            hinted = f"{self.name}: {self.type.__name__}"
            raise Mistake(f"`{hinted}` cannot be written as {self.declared}")
        return wit.Column(self.name, data_type, self.nullable, "")


def natural_field(column: Any) -> Field:
    """Reads the column, whatever its type."""
    actual = kind(column.data_type)
    return Field(column.name, next(hint for hint in FIELDS if actual in FIELDS[hint][0]) | None)


def members(record: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    """The fields that a dataclass is made from, each with its annotation."""
    if not dataclasses.is_dataclass(record):
        raise Mistake(f"{record} must be a dataclass")
    hints = get_type_hints(record, include_extras=True)
    return [(member, hints[member.name]) for member in dataclasses.fields(record) if member.init]


def fields(record: Any) -> list[Field]:
    return [Field(member.name, hint) for member, hint in members(record)]


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def json_schema(hint: Any) -> dict[str, Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        return {
            "type": "object",
            "properties": {member.name: json_schema(inner) for member, inner in members(hint)},
            "required": [member.name for member, _ in members(hint) if is_required(member)],
            "additionalProperties": False,
        }
    if origin in (Union, UnionType):
        return {"anyOf": [json_schema(case) for case in arguments]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is list:
        return {"type": "array", "items": json_schema(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": json_schema(arguments[1])}
    return {"type": JSON_TYPES[hint]} if hint in JSON_TYPES else {}


def read_config(hint: Any, value: Any, path: str = "config") -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        for case in arguments:
            try:
                return read_config(case, value, path)
            except Mistake:
                continue
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, dict):
        hints = {member.name: inner for member, inner in members(hint)}
        for name in value.keys() - hints.keys():
            raise Mistake(f"`{path}` has the unknown key `{name}`; it takes {list(hints)}")
        for member, _ in members(hint):
            if is_required(member) and member.name not in value:
                raise Mistake(f"`{path}` needs `{member.name}`")
        return hint(**{key: read_config(hints[key], value[key], f"{path}.{key}") for key in value})
    elif origin is list and isinstance(value, list):
        return [read_config(arguments[0], item, f"{path}[]") for item in value]
    elif origin is dict and isinstance(value, dict):
        return {key: read_config(arguments[1], value[key], f"{path}.{key}") for key in value}
    elif hint is float and type(value) is int:
        return float(value)
    elif hint is Any or type(value) is hint or (origin is Literal and value in arguments):
        return value
    raise Mistake(f"`{path}` must be {getattr(hint, '__name__', hint) if not origin else hint}")
