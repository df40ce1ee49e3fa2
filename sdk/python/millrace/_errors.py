"""Exceptions as messages for the host, with their stacks in the form that the WIT describes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from componentize_py_types import Err

from ._declare import Reject
from ._types import Mistake

# Where the author's files, the packages and the standard library are mounted.
SHOWN_FOLDERS = ("/0/", "/2/", "/python/")
MOST_FRAMES = 20
SELF_EXPLAINING = (Reject, Mistake)


def describe(error: BaseException, code: Callable[..., Any] | None = None) -> str:
    """`code` is blamed if the exception has passed through none of the author's lines."""
    if isinstance(error, SELF_EXPLAINING):
        return str(error)
    if isinstance(error, Err):
        return str(error.value)
    frames, step, text = [], error.__traceback__, str(error)
    while step:
        frames.append(
            (step.tb_frame.f_code.co_filename, step.tb_lineno, step.tb_frame.f_code.co_name)
        )
        step = step.tb_next
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 1, "<module>"))
        text = error.msg
    elif isinstance(error, ModuleNotFoundError):
        text += "; a package must be pure Python, and installed in the nearest `.venv`"
    frames = [frame for frame in frames if frame[0].startswith(SHOWN_FOLDERS)]
    if not frames and code:
        frames = [(code.__code__.co_filename, code.__code__.co_firstlineno, code.__name__)]
    # The author's own lines are the outermost, and must show however deep a library goes.
    del frames[MOST_FRAMES // 2 : -MOST_FRAMES // 2]
    stack = (
        f"\n    at {file.split('/', 2)[-1]}:{line} in {name}" for file, line, name in frames[::-1]
    )
    return type(error).__name__ + (f": {text}" if text else "") + "".join(stack)


@contextmanager
def reported(code: Callable[..., Any] | None = None) -> Iterator[None]:
    """Hands an exception to the host as the call's error."""
    try:
        yield
    except BaseException as error:
        message = describe(error, code)
    else:
        return
    raise Err(message)
