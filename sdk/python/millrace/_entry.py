"""What componentize-py runs while it builds. A component starts from the memory that it leaves."""

import gc
import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

from ._declare import Declaration
from ._errors import reported
from ._exports import OPENERS, marked, modules, only_marked
from ._types import Mistake

# A script would otherwise compile these from their source in each instance.
PRELOADED = (
    "_strptime base64 bisect calendar collections copy csv functools hashlib heapq hmac "
    "importlib.resources ipaddress logging math pathlib random string unicodedata urllib.parse "
    "uuid zlib"
)
FLINK_FUNCTION = "python-code"
UNUSED = {"__pycache__", "ensurepip", "idlelib", "pydoc_data", "tkinter", "turtledemo", "_pyrepl"}


def prepare(world: str) -> None:
    """Imports what the component needs, and hands the standard library to the build."""
    sys.dont_write_bytecode = True
    if world == "interpreter":
        for name in PRELOADED.split():
            importlib.import_module(name)
    else:
        modules.append(importlib.import_module("guest"))
        only_marked(world)
    copy_standard_library()
    # The folders will have other content when the component runs.
    sys.path_importer_cache.clear()
    # A collection would otherwise write to every page that instances share.
    gc.freeze()


def copy_standard_library() -> None:
    """Only componentize-py has it. `shutil` would fail on WASI's lack of permissions."""
    for folder, folders, names in os.walk("/python"):
        folders[:] = set(folders) - UNUSED
        os.makedirs(f"/1{folder}")
        for name in names:
            Path(f"/1{folder}", name).write_bytes(Path(folder, name).read_bytes())


class Loader:
    def load(self, file_name: str, source: bytes) -> list[str]:
        module = sys.modules["guest"] = ModuleType("guest")
        module.__file__ = f"/0/{file_name}"
        modules.append(module)
        # The build has made these, and the script may have files of the same names.
        for name in ("transformer", "routing", "scalar"):
            sys.modules.pop(name, None)
        with reported():
            exec(compile(source, module.__file__, "exec"), vars(module))
            if file_name == FLINK_FUNCTION:
                if not inspect.isfunction(code := vars(module).get("eval")):
                    raise Mistake("`python-code` must define a function `eval`")
                Declaration("function", is_flink=True)(code)
        return [world for world in OPENERS if marked(world)]
