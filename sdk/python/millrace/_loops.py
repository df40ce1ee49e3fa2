"""The loop that calls the author's function for each row.

It is generated for each plan, since in this interpreter one more call a row costs as much as a
small function's own work.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, cast

from ._types import Mistake

# Takes the batch's size, the rows to visit, their columns, and what to tell of a row that fails.
# Gives the output columns, and each output row's input row unless that is the same.
Loop = Callable[
    [int, Sequence[int], Sequence[Sequence[Any]], Callable[[int, BaseException], None]],
    tuple[list[list[Any]], list[int] | None],
]


class Yield(Enum):
    """What the function returns for one row."""

    VALUE = "value"
    ROW = "row"
    ROW_OR_NONE = "row or None"
    ROWS = "list of rows"


def row_loop(
    code: Callable[..., Any],
    record: type | None,
    inputs: int,
    keywords: dict[str, Any],
    gives: Yield,
    attributes: Sequence[str],
) -> Loop:
    """`record` holds the `inputs`; without one they are arguments. `attributes` are the fields of
    a dataclass, and so identifiers."""
    values = "".join(f"value_{index}, " for index in range(inputs))
    arguments = f"record({values}), " if record else values
    call = f"code({arguments}{''.join(f'{name}={name}' for name in keywords)})"
    cells = ["made"] if gives is Yield.VALUE else [f"made.{name}" for name in attributes]
    outputs = [f"output_{index}" for index in range(len(cells))]
    is_one_to_one = gives in (Yield.VALUE, Yield.ROW)
    if is_one_to_one:
        body = [f"made = {call}"]
        body += ["if made is None: raise TypeError(lacks_none)"] * (gives is Yield.ROW)
        body += [f"{output}[row] = {cell}" for output, cell in zip(outputs, cells, strict=True)]
    else:
        # All cells are read first, so that the columns stay of one length if one is missing.
        adding = [f"cell_{index} = {cell}" for index, cell in enumerate(cells)]
        adding += [f"{output}.append(cell_{index})" for index, output in enumerate(outputs)]
        each = (
            f"for made in {call} or ():"
            if gives is Yield.ROWS
            else f"if (made := {call}) is not None:"
        )
        body = [each, *(f"    {line}" for line in [*adding, "parents.append(row)"])]
    lines = [
        "def loop(size, rows, columns, fail):",
        f"    parents = {'None' if is_one_to_one else '[]'}",
        *(f"    {output} = {'[None] * size' if is_one_to_one else '[]'}" for output in outputs),
        f"    for row, {values} in zip(rows, *columns):",
        "        try:",
        *(f"            {line}" for line in body),
        "        except BaseException as error:",
        "            fail(row, error)",
        f"    return [{', '.join(outputs)}], parents",
    ]
    lacks_none = "it returned None, which its annotation lacks"
    scope = {"code": code, "record": record, "lacks_none": lacks_none, **keywords}
    exec("\n".join(lines), scope)
    return cast(Loop, scope["loop"])


def column_loop(
    code: Callable[..., Any],
    record: type | None,
    keywords: dict[str, Any],
    attributes: Sequence[str] | None,
) -> Loop:
    """Calls a function of whole columns. Without `attributes`, it returns its one column."""

    def loop(
        size: int,
        rows: Sequence[int],
        columns: Sequence[Sequence[Any]],
        fail: Callable[[int, BaseException], None],
    ) -> tuple[list[list[Any]], None]:
        outputs: list[Any] = [[] for _ in ([""] if attributes is None else attributes)]
        try:
            if rows:
                made = code(record(*columns), **keywords) if record else code(*columns, **keywords)
                outputs = [made] if attributes is None else [getattr(made, n) for n in attributes]
        except BaseException as error:
            # The host looks for the row at fault by halving the batch.
            if len(rows) > 1:
                raise
            fail(rows[0], error)
            return [[None] * size for _ in outputs], None
        for output in outputs:
            if not isinstance(output, list):
                raise Mistake(f"it gives a column that is {type(output).__name__}, not list")
            if len(output) != len(rows):
                raise Mistake(f"it gives a column of {len(output)} values for {len(rows)} rows")
        if len(rows) < size:
            by_row = [dict(zip(rows, output, strict=True)) for output in outputs]
            outputs = [list(map(values.get, range(size))) for values in by_row]
        return outputs, None

    return loop
