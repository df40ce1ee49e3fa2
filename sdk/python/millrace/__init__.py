"""Write Millrace transforms, routers and functions as typed functions over rows.

Rows and config are dataclasses. A field's type is one of `bool`, `int`, `float`, `Decimal`, `str`,
`bytes`, `date`, `datetime` and `timedelta`, with `| None` where there may be NULL.
`Annotated[Decimal, "DECIMAL(10,2)"]` gives a written column its type.

If each field or argument is a `list` of such a type, the function gets whole columns. It gives
lists of the same length, in which a `Reject` may stand in a value's place.
"""

from pathlib import Path

from ._declare import Reject, function, router, transform

try:
    from wit_world.imports import host as _host
except ImportError:
    _host = None

__all__ = ["Reject", "function", "log", "read_file", "router", "transform"]


def log(message: str, level: str = "info") -> None:
    """Writes to the job's log, at the level `debug`, `info`, `warn` or `error`."""
    if _host is None:
        print(f"{level}: {message}")
    else:
        _host.log(_host.Level[level.upper()], message)


def read_file(name: str) -> bytes:
    """A file that the rule lists under `files`. Outside a component, `name` is a path."""
    if _host is None:
        return Path(name).read_bytes()
    return bytes(_host.read_file(name))
