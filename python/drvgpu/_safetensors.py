"""Reads a safetensors file straight into device memory."""

import functools
import itertools
import json
import math
import os
import stat
from typing import Any, NamedTuple

import numpy as np

from drvgpu import _core, _device, _dtypes
from drvgpu._array import Array, Shape, to_shape
from drvgpu._dtypes import DType

_PREFIX = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES: dict[str, DType] = {
    f"{letter.upper()}{8 * size}": np.dtype(f"<{letter}{size}")
    for letter, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)), ("c", (8,)))
    for size in sizes
} | {
    "BOOL": np.dtype(bool),
    "BF16": _dtypes.bfloat16,
    "F8_E4M3": _dtypes.float8_e4m3fn,
    "F8_E5M2": _dtypes.float8_e5m2,
    "F8_E4M3FNUZ": _dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": _dtypes.float8_e5m2fnuz,
    "F8_E8M0": _dtypes.float8_e8m0fnu,
}


class _Tensor(NamedTuple):
    begin: int
    end: int
    name: str
    shape: Shape
    dtype: DType


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("its header has a name twice")
    return entries


def _are_whole_numbers(values: object) -> bool:
    return isinstance(values, list) and set(map(type, values)) <= {int}


@functools.lru_cache  # The layers of a model repeat a few shapes.
def _measure(kind: str, *extents: int) -> tuple[Shape, int]:
    shape = to_shape(extents, _DTYPES[kind])
    return shape, math.prod(shape) * _DTYPES[kind].itemsize


def _describe(name: str, entry: object) -> _Tensor:
    fields: Any = entry if isinstance(entry, dict) else {}
    kind, extents, offsets = map(fields.get, ("dtype", "shape", "data_offsets"))
    if not (_are_whole_numbers(extents) and _are_whole_numbers(offsets) and len(offsets) == 2):
        raise ValueError(f"tensor {name[:200]!r} needs a shape, and two data_offsets")
    if not isinstance(kind, str) or kind not in _DTYPES:
        raise ValueError(f"the dtype of tensor {name[:200]!r} is not one of {', '.join(_DTYPES)}")
    shape, size = _measure(kind, *extents)
    if offsets[1] - offsets[0] != size:
        raise ValueError(f"the data_offsets of tensor {name[:200]!r} do not fit its shape")
    return _Tensor(offsets[0], offsets[1], name, shape, _DTYPES[kind])


def _read_header(path: bytes) -> tuple[int, list[_Tensor]]:
    """Where the data starts, and the tensors, which fill the rest of the file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(_PREFIX), "little")
        if length > min(_LONGEST_HEADER, status.st_size - _PREFIX):
            raise ValueError(f"it has {status.st_size} bytes, and a header of {length}")
        text = file.read(length)
    try:
        header = json.loads(text.decode(), object_pairs_hook=_refuse_repeats)
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its header is not JSON: {error}") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    tensors = [_describe(name, entry) for name, entry in header.items() if name != "__metadata__"]

    start = _PREFIX + length
    spans = [(0, 0), *sorted(tensor[:2] for tensor in tensors)]
    if any(before[1] != after[0] for before, after in itertools.pairwise(spans)):
        raise ValueError("its tensors overlap, or leave a gap")
    if start + spans[-1][1] != status.st_size:
        raise ValueError(f"it has {status.st_size} bytes, and should have {start + spans[-1][1]}")
    return start, tensors


def load_safetensors(
    path: str | bytes | os.PathLike[str],
    device: _device.Device | _device.Pool | str = "auto",
    memory: _device.Memory = "device",
) -> dict[str, Array]:
    """The file's tensors, in a Pool or on a Device, which may be named as "cuda" or "cuda:1".

    torch.from_dlpack takes each with no copy. A damaged file raises ValueError.
    """
    name = os.fsencode(path)
    try:
        start, tensors = _read_header(name)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fsdecode(name)!r} as safetensors: {error}") from None
    if isinstance(device, str):
        backend, _, index = device.partition(":")
        device = _device.open(backend, int(index or 0))
    allocate, kind = device._manager.allocate, _device.to_type(memory)
    blocks = {tensor.name: allocate(tensor.end - tensor.begin, kind, None) for tensor in tensors}
    _core.read_file(name, [(blocks[t.name], start + t.begin) for t in sorted(tensors)])
    return {t.name: Array(device.device, blocks[t.name], t.shape, t.dtype) for t in tensors}
