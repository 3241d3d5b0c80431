"""Reads a safetensors file straight into device memory."""

import functools
import itertools
import json
import math
import operator
import os
import stat
from typing import Any, BinaryIO, NamedTuple, SupportsIndex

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
# How the files start that people get in place of the weights.
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the weights with `git lfs pull`",
    b"pk\x03\x04": "a zip archive, as torch.save writes",
    b"\x80": "a pickle",
    b"gguf": "a GGUF file",
    b"\x93numpy": "a NumPy file",
    b"\x1f\x8b": "compressed with gzip",
    b"<": "a web page, or other markup",
    b"{": "JSON, such as the index of a model's parts",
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


def _read_header(file: BinaryIO, size: int) -> tuple[int, list[_Tensor]]:
    """Where the data starts, and the tensors, which fill the rest of the file."""
    prefix = file.read(_PREFIX)
    length = int.from_bytes(prefix, "little")
    if length > min(_LONGEST_HEADER, size - _PREFIX):
        opening = (prefix + file.read(64)).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for sign, kind in _OTHER_FILES.items():
            if opening.startswith(sign) and length > _LONGEST_HEADER:
                raise ValueError(f"it is {kind}")
        raise ValueError(f"it has {size} bytes, and a header of {length}")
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
    if start + spans[-1][1] != size:
        raise ValueError(f"it has {size} bytes, and should have {start + spans[-1][1]}")
    return start, tensors


def _find_source(device: object) -> _device.Device | _device.Pool:
    if isinstance(device, _device.Device | _device.Pool):
        return device
    if isinstance(device, SupportsIndex):
        return _device.open("auto", operator.index(device))
    backend, _, index = str(device).partition(":")  # which suits a torch.device too
    if index and not index.isdecimal():
        raise ValueError(f"{device!r} is not a device such as 'cuda:1'")
    return _device.open(backend, int(index or 0))


def _open_without_waiting(path: bytes | str, flags: int) -> int:
    """A named pipe would wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def load_safetensors(
    path: str | bytes | os.PathLike[str],
    device: _device.Device | _device.Pool | str | int = "auto",
    memory: _device.Memory = "device",
) -> dict[str, Array]:
    """The file's tensors, in a Pool or on a Device, which may be named as "cuda", "cuda:1" or 1.

    torch.from_dlpack takes each with no copy. A damaged file raises ValueError.
    """
    refusal = f"cannot load {os.fsdecode(path)!r} as safetensors"
    if os.path.isdir(path):
        raise ValueError(f"{refusal}: it is not a regular file")
    # The name may stand for another file at any moment, so all is read through one descriptor.
    with open(path, "rb", opener=_open_without_waiting) as file:
        before = os.fstat(file.fileno())
        try:
            if not stat.S_ISREG(before.st_mode):
                raise ValueError("it is not a regular file")
            start, tensors = _read_header(file, before.st_size)
        except ValueError as error:
            raise ValueError(f"{refusal}: {error}") from None
        source, kind = _find_source(device), _device.to_type(memory)
        blocks = {t.name: source._manager.allocate(t.end - t.begin, kind, None) for t in tensors}
        ranges = [(blocks[t.name], start + t.begin) for t in sorted(tensors)]
        try:
            _core.read_file(b"/proc/self/fd/%d" % file.fileno(), ranges)
        finally:
            after = os.fstat(file.fileno())
            if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise ValueError(f"{refusal}: it was written to while it was being read")
    return {t.name: Array(source.device, blocks[t.name], t.shape, t.dtype) for t in tensors}
