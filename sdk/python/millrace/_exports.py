"""A decorated function behind the WIT interface."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, get_args, get_origin, get_type_hints

import wit_world.exports
from componentize_py_types import Err
from wit_world.imports import types as wit

from ._arrays import date_reader, decode, encode, writer
from ._declare import ATTRIBUTE, Declaration, Reject
from ._types import DATES, Field, Mistake, fields, json_schema, kind, read_config, without_none


@dataclasses.dataclass
class NoConfig:
    pass


@contextmanager
def reported() -> Iterator[None]:
    """Hands an exception to the host, with the innermost line that is the author's."""
    try:
        yield
    except Err:
        raise
    except (Mistake, Reject) as error:
        raise Err(str(error)) from None
    except Exception as error:
        place, step = "", error.__traceback__
        while step:
            if step.tb_frame.f_globals["__name__"] == "guest":
                place = f" (guest.py, line {step.tb_lineno})"
            step = step.tb_next
        raise Err(f"{type(error).__name__}: {error}{place}") from None


def position(names: Sequence[str], name: str) -> int:
    for index, candidate in enumerate(names):
        if candidate.lower() == name.lower():
            return index
    raise Mistake(f"there is no column `{name}`; the columns are {', '.join(names)}")


class Opened:
    """The author's function with one config, for one table."""

    plan: Any

    def __init__(self, code: Callable[..., Any], config: str) -> None:
        self.declaration: Declaration = getattr(code, ATTRIBUTE)
        self.hints = get_type_hints(code, include_extras=True)
        self.parameters = [name for name in inspect.signature(code).parameters if name != "config"]
        for name in {*inspect.signature(code).parameters, "return"} - self.hints.keys():
            raise Mistake(f"`{name}` of `{code.__name__}` needs a type annotation")
        self.config = read_config(self.hints.get("config", NoConfig), json.loads(config))
        self.code = code
        self.keywords = {"config": self.config} if "config" in self.hints else {}
        self.inputs: list[tuple[Field, Any]] = []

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

    def each(self, batch: Any, work: Callable[..., Any]) -> tuple[list[Any], list[Any]]:
        """What `work` gives for each row's values, or None; and the rejections."""
        pairs = zip(batch.columns, self.inputs, strict=True)
        columns = [decode(array, data_type, batch.rows) for array, (_, data_type) in pairs]
        dates = [
            (index, date_reader(field, data_type))
            for index, (field, data_type) in enumerate(self.inputs)
            if kind(data_type) in DATES
        ]
        results, rejected = [], []
        for row in range(batch.rows):
            values = [column[row] for column in columns]
            try:
                for index, read in dates:
                    if values[index] is not None:
                        values[index] = read(values[index])
                results.append(work(*values))
            except Reject as rejection:
                results.append(None)
                rejected.append(wit.Rejection(row, str(rejection)))
        return results, rejected


class Transform(Opened):
    def __init__(self, code: Callable[..., Any], config: str, _table: Any, schema: Any) -> None:
        super().__init__(code, config)
        self.api = api = wit_world.exports.transformer
        reads = self.read_row(schema)
        record, filters = without_none(self.hints["return"])
        self.expands = get_origin(record) is list
        written = fields(get_args(record)[0] if self.expands else record)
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
        self.plan = api.TransformPlan(reads, columns, indices, not filters and not self.expands)

    def apply(self, batch: Any) -> Any:
        writers = [(field.name, writer(field, data_type)) for field, data_type in self.outputs]

        def work(*values: Any) -> list[list[Any]]:
            result = self.code(self.record(*values), **self.keywords)
            if result is None and self.plan.one_to_one:
                raise TypeError("it returned None, which its annotation lacks")
            rows = [] if result is None else result if self.expands else [result]
            return [[write(getattr(row, name)) for name, write in writers] for row in rows]

        results, rejected = self.each(batch, work)
        stand_in = [[None] * len(writers)] if self.plan.one_to_one else []
        rows = [
            (parent, row) for parent, result in enumerate(results) for row in result or stand_in
        ]
        columns = [
            encode([row[index] for _, row in rows], data_type)
            for index, (_, data_type) in enumerate(self.outputs)
        ]
        parents = None if self.plan.one_to_one else [parent for parent, _ in rows]
        return self.api.Output(columns, parents, rejected)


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

    def apply(self, batch: Any) -> Any:
        def work(*values: Any) -> int:
            table = self.code(self.record(*values), **self.keywords)
            if table not in self.tables:
                raise Reject(f"`{table}` is not among its tables")
            return self.tables[table]

        chosen, rejected = self.each(batch, work)
        return self.api.Routes([index or 0 for index in chosen], rejected)


class Function(Opened):
    def __init__(self, code: Callable[..., Any], config: str, arguments: list[Any]) -> None:
        super().__init__(code, config)
        self.api = wit_world.exports.scalar
        if len(arguments) != len(self.parameters):
            taken = len(self.parameters)
            raise Mistake(f"it is given {len(arguments)} arguments, and takes {taken}")
        for name, column in zip(self.parameters, arguments, strict=True):
            self.read(Field(name, self.hints[name]), column)
        self.result = Field("result", self.hints["return"])
        self.plan = self.api.ResultType(self.result.column().data_type, self.result.nullable)

    def apply(self, batch: Any) -> Any:
        write = writer(self.result, self.plan.data_type)
        values, rejected = self.each(
            batch, lambda *cells: write(self.code(*cells, **self.keywords))
        )
        return self.api.Results(encode(values, self.plan.data_type), rejected)


def export(world: str, module: ModuleType) -> tuple[type, type]:
    """The classes of a world's interface and of its resource."""
    marked = [member for member in vars(module).values() if inspect.isfunction(member)]
    marked = [
        member
        for member in marked
        if getattr(getattr(member, ATTRIBUTE, None), "world", "") == world
    ]
    if len(marked) != 1:
        raise Mistake(f"guest.py must have one function with `@{world}`, and has {len(marked)}")
    code = marked[0]
    opener: Any = {"transform": Transform, "router": Router, "function": Function}[world]

    class Interface:
        def config_schema(self) -> str:
            return json.dumps(json_schema(get_type_hints(code).get("config", NoConfig)))

        def plan(self, *arguments: Any) -> Any:
            with reported():
                return opener(code, *arguments).plan

    class Resource:
        opened: Any

        @classmethod
        def open(cls, *arguments: Any) -> "Resource":
            instance = cls()
            with reported():
                instance.opened = opener(code, *arguments)
            return instance

        def apply(self, batch: Any) -> Any:
            with reported():
                return self.opened.apply(batch)

        route = apply

    return Interface, Resource
