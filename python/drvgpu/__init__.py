"""GPU memory for Python: arrays, and one pool under PyTorch, CuPy, Numba and PyOpenCL.

drvgpu.torch, drvgpu.cupy, drvgpu.numba and drvgpu.pyopencl import their library at first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from drvgpu import _core
from drvgpu._array import Array
from drvgpu._core import DeviceError, Event, Stream, UnsupportedError
from drvgpu._device import Device, Pool, SharedEvent, open, tag
from drvgpu._dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
)
from drvgpu._safetensors import load_safetensors

__version__: str = _core.VERSION
BACKENDS: tuple[str, ...] = tuple(_core.BACKENDS.split())
"""The backends that this build holds, whether or not the machine has their devices."""

__all__ = [
    "BACKENDS",
    "Array",
    "Device",
    "DeviceError",
    "Event",
    "Pool",
    "SharedEvent",
    "Stream",
    "UnsupportedError",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "load_safetensors",
    "open",
    "tag",
]

if TYPE_CHECKING:
    from drvgpu import cupy as cupy
    from drvgpu import numba as numba
    from drvgpu import pyopencl as pyopencl
    from drvgpu import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("cupy", "numba", "pyopencl", "torch"):
            return importlib.import_module(f"drvgpu.{name}")
        raise AttributeError(f"module 'drvgpu' has no attribute {name!r}")
