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


class _DrvGpuFinder(importlib.abc.MetaPathFinder):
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


def _start() -> None:
    # A hook that runs each sitecustomize on PYTHONPATH may come here a second time.
    if any(type(finder).__name__ == _DrvGpuFinder.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _DrvGpuFinder())
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    for imported_by_a_pth_file in _SERVED.keys() & sys.modules.keys():
        _install(imported_by_a_pth_file)
    # Python now finds the user's module of this name as if ours had never been. Without one, the
    # ImportError is the one that it expects.
    if getattr(sys.modules.get("sitecustomize"), "__dict__", None) is globals():
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


_start()
