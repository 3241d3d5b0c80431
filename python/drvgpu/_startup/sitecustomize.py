"""`drvgpu run` puts this on Python's path. It installs the pool in each imported library."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# Each module, and ours for it.
_SERVED = {
    "torch": "drvgpu.torch",
    "cupy": "drvgpu.cupy",
    "numba.cuda": "drvgpu.numba",
    "pyopencl": "drvgpu.pyopencl",
}
_WATCHED = {*_SERVED, *_SERVED.values()}


def _install(name: str) -> None:
    """A library brings our module, and that installs itself, whichever is imported first."""
    try:
        ours = importlib.import_module(_SERVED.get(name, name))
        if name not in _SERVED:
            ours.install()
    except Exception as error:  # A program that the pool cannot serve still runs.
        library = name.removeprefix("drvgpu.")
        print(f"drvgpu: {library} keeps its own allocator: {error}", file=sys.stderr)


class _Loader(importlib.abc.Loader):
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, spec: importlib.machinery.ModuleSpec) -> None:
        self._spec = spec
        self._plain: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._plain
        self._plain.exec_module(module)
        _install(self._spec.name)


class _Finder(importlib.abc.MetaPathFinder):
    _thread = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _WATCHED or target is not None or getattr(self._thread, "asking", False):
            return None
        self._thread.asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._thread.asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if p != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_the_one_that_this_hides()
