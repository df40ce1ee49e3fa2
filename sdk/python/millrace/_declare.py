"""The decorators. Each leaves its function as it is, so that unit tests can call it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

ATTRIBUTE = "__millrace__"


class Reject(Exception):
    """Refuses the row at hand. Any other exception does too, and shows its stack."""


@dataclass(frozen=True)
class Declaration:
    world: str
    remove: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    key: Sequence[str] | None = None
    tables: Sequence[str] | Callable[[Any], Sequence[str]] = ()
    # Flink CDC's `eval`, whose annotations say nothing of its arguments or of NULL.
    is_flink: bool = False

    def __call__[F: Callable[..., object]](self, code: F) -> F:
        setattr(code, ATTRIBUTE, self)
        return code


@overload
def transform[F: Callable[..., object]](code: F, /) -> F: ...
@overload
def transform(
    *,
    remove: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    key: Sequence[str] | None = None,
) -> Declaration: ...
def transform(
    code: Callable[..., object] | None = None,
    /,
    *,
    remove: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    key: Sequence[str] | None = None,
) -> object:
    """Marks `def f(row: Input, config: Config) -> Output`; `config` may be left out.

    `Input` has the columns to read. Each of `Output` takes its namesake's place, or goes at the
    end, and all others pass through. `Output | None` filters, and `list[Output]` expands.
    """
    declaration = Declaration("transform", remove, rename or {}, key)
    return declaration(code) if code else declaration


def router(*, tables: Sequence[str] | Callable[[Any], Sequence[str]]) -> Declaration:
    """Marks `def f(row: Input, config: Config) -> str`, which gives one of `tables`.

    Each is `database.table`. A function may make the list from the config.
    """
    return Declaration("router", tables=tables)


def function[F: Callable[..., object]](code: F) -> F:
    """Marks a function for expressions. A parameter named `config` is not one of its arguments."""
    return Declaration("function")(code)
