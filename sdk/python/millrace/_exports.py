"""A decorated function behind the WIT interface."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, get_args, get_origin, get_type_hints

import wit_world.exports
from wit_world.imports import host
from wit_world.imports import types as wit

from ._arrays import date_reader, decode, encode, encode_at_once, validity_without, writer
from ._declare import ATTRIBUTE, Declaration, Reject
from ._errors import describe, reported
from ._loops import Loop, Yield, column_loop, row_loop
from ._types import (
    DATES,
    Field,
    Mistake,
    fields,
    json_schema,
    kind,
    natural_field,
    read_config,
    without_none,
)

# The module that is the component, once it has been imported.
modules: list[ModuleType] = []


@dataclasses.dataclass
class NoConfig:
    pass


def position(names: Sequence[str], name: str) -> int:
    for index, candidate in enumerate(names):
        if candidate.lower() == name.lower():
            return index
    raise Mistake(f"there is no column `{name}`; the columns are {', '.join(names)}")


class Opened:
    """The author's function with one config, for one table."""

    plan: Any
    loop: Loop

    def __init__(self, code: Callable[..., Any], config: str) -> None:
        self.declaration: Declaration = getattr(code, ATTRIBUTE)
        self.hints = get_type_hints(code, include_extras=True)
        parameters = inspect.signature(code).parameters
        typed = ["return"] if self.declaration.is_flink else [*parameters, "return"]
        for name in typed:
            if name not in self.hints:
                raise Mistake(f"`{name}` of `{code.__name__}` needs a type annotation")
        self.parameters = [name for name in parameters if name != "config"]
        config_type = self.hints["config"] if "config" in typed else NoConfig
        self.config = read_config(config_type, json.loads(config))
        self.code = code
        self.keywords = {"config": self.config} if "config" in typed else {}
        self.record: type | None = None
        self.inputs: list[tuple[Field, Any]] = []
        # Of the batch at hand: each rejected row's first message.
        self.rejected: dict[int, str] = {}

    def read(self, field: Field, column: Any) -> None:
        field.check_holds(column)
        self.inputs.append((field, column.data_type))

    def read_row(self, schema: Any) -> list[int]:
        if len(self.parameters) != 1:
            raise Mistake(f"`{self.code.__name__}` must take one row, and may take `config`")
        self.record = self.hints[self.parameters[0]]
        names, reads = [column.name for column in schema.columns], []
        for field in fields(self.record):
            reads.append(position(names, field.name))
            self.read(field, schema.columns[reads[-1]])
        return reads

    def make_loop(self, gives: Yield, written: Sequence[Field]) -> None:
        names = [field.name for field in written]
        forms = {field.is_column for field in [*written, *(field for field, _ in self.inputs)]}
        if True not in forms:
            count = len(self.inputs)
            self.loop = row_loop(self.code, self.record, count, self.keywords, gives, names)
        elif False in forms or not self.inputs or gives not in (Yield.VALUE, Yield.ROW):
            raise Mistake(
                f"to work by column, `{self.code.__name__}` must read and write only lists, "
                "and cannot filter or expand"
            )
        else:
            attributes = names if gives is Yield.ROW else None
            self.loop = column_loop(self.code, self.record, self.keywords, attributes)

    def fail(self, row: int, error: BaseException) -> None:
        if row not in self.rejected:
            self.rejected[row] = describe(error, self.code)

    def evaluate(self, batch: Any) -> tuple[list[list[Any]], list[int] | None]:
        """See `Loop`."""
        self.rejected, columns = {}, []
        for array, (field, data_type) in zip(batch.columns, self.inputs, strict=True):
            columns.append(decode(array, data_type, batch.rows))
            if kind(data_type) in DATES:
                self.read_dates(columns[-1], date_reader(field, data_type))
        rows: Sequence[int] = range(batch.rows)
        if self.rejected:
            rows = [row for row in rows if row not in self.rejected]
            columns = [[column[row] for row in rows] for column in columns]
        return self.loop(batch.rows, rows, columns, self.fail)

    def read_dates(self, column: list[Any], read: Callable[[int], Any]) -> None:
        for row, number in enumerate(column):
            try:
                column[row] = None if number is None else read(number)
            except Reject as rejection:
                self.fail(row, rejection)

    def write(
        self, values: list[Any], field: Field, data_type: Any, parents: list[int] | None
    ) -> Any:
        """Rejects the rows whose values the column cannot hold."""
        if array := encode_at_once(values, field, data_type):
            return array
        rows = range(len(values)) if parents is None else parents
        if field.type in (str, int, float):
            # Most likely, some values are NULL or rejected, and the others are fine.
            wanted, filled, blank = field.type, values.copy(), field.type()
            gaps = [index for index, value in enumerate(values) if type(value) is not wanted]
            for index in gaps:
                value, filled[index] = values[index], blank
                if type(value) is Reject:
                    self.fail(rows[index], value)
                elif not (value is None and field.nullable or rows[index] in self.rejected):
                    break
            else:
                if array := encode_at_once(filled, field, data_type):
                    array.validity = validity_without(gaps, len(values))
                    return array
        convert, cells = writer(field, data_type), []
        for row, value in zip(rows, values, strict=True):
            try:
                cells.append(None if row in self.rejected else convert(value))
            except Exception as error:
                cells.append(None)
                self.fail(row, error)
        return encode(cells, data_type)

    def rejections(self) -> list[Any]:
        return [wit.Rejection(row, message) for row, message in self.rejected.items()]


class Transform(Opened):
    def __init__(self, code: Callable[..., Any], config: str, _table: Any, schema: Any) -> None:
        super().__init__(code, config)
        self.api = api = wit_world.exports.transformer
        reads = self.read_row(schema)
        record, filters = without_none(self.hints["return"])
        expands = get_origin(record) is list
        written = fields(get_args(record)[0] if expands else record)
        names = [column.name for column in schema.columns]
        key = [names[index] for index in schema.key]
        sources: list[int | Field] = list(range(len(names)))
        for field in written:
            if field.name.lower() in map(str.lower, names):
                sources[position(names, field.name)] = field
            else:
                names.append(field.name)
                sources.append(field)
        for name in self.declaration.remove:
            del sources[position(names, name)], names[position(names, name)]
        for old, new in self.declaration.rename.items():
            key = [new if part.lower() == old.lower() else part for part in key]
            names[position(names, old)] = new
        columns = [
            api.OutputColumn_Passed(api.Passed(source, name))
            if isinstance(source, int)
            else api.OutputColumn_Computed(dataclasses.replace(source.column(), name=name))
            for name, source in zip(names, sources, strict=True)
        ]
        self.outputs = [
            (source, source.column().data_type) for source in sources if isinstance(source, Field)
        ]
        parts = key if self.declaration.key is None else self.declaration.key
        indices = [position(names, part) for part in parts]
        self.plan = api.TransformPlan(reads, columns, indices, not filters and not expands)
        gives = Yield.ROWS if expands else Yield.ROW_OR_NONE if filters else Yield.ROW
        self.make_loop(gives, [field for field, _ in self.outputs])

    def apply(self, batch: Any) -> Any:
        columns, parents = self.evaluate(batch)
        arrays = [
            self.write(values, field, data_type, parents)
            for values, (field, data_type) in zip(columns, self.outputs, strict=True)
        ]
        return self.api.Output(arrays, parents, self.rejections())


class Router(Opened):
    def __init__(self, code: Callable[..., Any], config: str, _table: Any, schema: Any) -> None:
        super().__init__(code, config)
        self.api, tables = wit_world.exports.routing, self.declaration.tables
        names = dict.fromkeys(tables(self.config) if callable(tables) else tables)
        for name in names:
            if name.count(".") != 1:
                raise Mistake(f"`{name}` is not of the form `database.table`")
        self.tables = {name: index for index, name in enumerate(names)}
        destinations = [wit.TableId(*name.split(".")) for name in names]
        self.plan = self.api.RouterPlan(self.read_row(schema), destinations)
        self.make_loop(Yield.VALUE, [])

    def apply(self, batch: Any) -> Any:
        [tables], _ = self.evaluate(batch)
        chosen = [self.tables.get(table) if isinstance(table, str) else None for table in tables]
        if None in chosen:
            for row in [row for row, index in enumerate(chosen) if index is None]:
                stray = Reject(f"`{tables[row]}` is not among its tables")
                self.fail(row, tables[row] if isinstance(tables[row], Reject) else stray)
                chosen[row] = 0
        return self.api.Routes(chosen, self.rejections())


class Function(Opened):
    def __init__(self, code: Callable[..., Any], config: str, arguments: list[Any]) -> None:
        super().__init__(code, config)
        self.api, self.result = wit_world.exports.scalar, Field("result", self.hints["return"])
        if self.declaration.is_flink:
            try:
                inspect.signature(code).bind(*arguments)
            except TypeError as error:
                raise Mistake(f"it is given {len(arguments)} arguments: {error}") from None
            read, self.result.nullable = [natural_field(column) for column in arguments], True
        elif len(arguments) == len(self.parameters):
            read = [Field(name, self.hints[name]) for name in self.parameters]
        else:
            taken = len(self.parameters)
            raise Mistake(f"it is given {len(arguments)} arguments, and takes {taken}")
        for field, column in zip(read, arguments, strict=True):
            self.read(field, column)
        self.plan = self.api.ResultType(self.result.column().data_type, self.result.nullable)
        self.make_loop(Yield.VALUE, [self.result])

    def apply(self, batch: Any) -> Any:
        [values], _ = self.evaluate(batch)
        array = self.write(values, self.result, self.plan.data_type, None)
        return self.api.Results(array, self.rejections())


OPENERS: dict[str, Callable[..., Opened]] = {
    "transform": Transform,
    "router": Router,
    "function": Function,
}


def marked(world: str) -> list[Callable[..., Any]]:
    members = filter(inspect.isfunction, vars(modules[0]).values())
    return [
        code for code in members if getattr(getattr(code, ATTRIBUTE, None), "world", "") == world
    ]


def only_marked(world: str) -> Callable[..., Any]:
    found = marked(world)
    if len(found) != 1:
        raise Mistake(f"it must have one function with `@{world}`, and has {len(found)}")
    return found[0]


class Interface:
    """What a world exports. A subclass names the world."""

    world: str

    def config_schema(self) -> str:
        hints = get_type_hints(only_marked(self.world))
        return json.dumps(json_schema(hints.get("config", NoConfig)))

    def plan(self, *arguments: Any) -> Any:
        with reported():
            return OPENERS[self.world](only_marked(self.world), *arguments).plan


class Resource:
    """A world's resource. A subclass names the world."""

    world: str
    opened: Any

    @classmethod
    def open(cls, *arguments: Any) -> "Resource":
        instance = cls()
        host.separate_texts()
        with reported():
            instance.opened = OPENERS[cls.world](only_marked(cls.world), *arguments)
        return instance

    def apply(self, batch: Any) -> Any:
        with reported(self.opened.code):
            return self.opened.apply(batch)

    route = apply
