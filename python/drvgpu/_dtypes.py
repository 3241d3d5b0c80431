"""Element types, as NumPy and DLPack name them."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

DType = np.dtype[Any]
Kind = tuple[int, int]  # DLPack's code, and the bits

# NumPy lacks these, so each is a record whose one field holds the bits.
bfloat16: DType = np.dtype([("bfloat16", "u2")])
float8_e4m3fn: DType = np.dtype([("float8_e4m3fn", "u1")])
float8_e5m2: DType = np.dtype([("float8_e5m2", "u1")])
float8_e4m3fnuz: DType = np.dtype([("float8_e4m3fnuz", "u1")])
float8_e5m2fnuz: DType = np.dtype([("float8_e5m2fnuz", "u1")])
float8_e8m0fnu: DType = np.dtype([("float8_e8m0fnu", "u1")])

_KINDS: dict[DType, Kind] = {
    np.dtype(f"{letter}{size}"): (code, 8 * size)
    for letter, code, sizes in (
        ("i", 0, (1, 2, 4, 8)),
        ("u", 1, (1, 2, 4, 8)),
        ("f", 2, (2, 4, 8)),
        ("c", 5, (8, 16)),
        ("b", 6, (1,)),
    )
    for size in sizes
} | {
    bfloat16: (4, 16),
    float8_e4m3fn: (10, 8),
    float8_e4m3fnuz: (11, 8),
    float8_e5m2: (12, 8),
    float8_e5m2fnuz: (13, 8),
    float8_e8m0fnu: (14, 8),
}
_DTYPES = {kind: dtype for dtype, kind in _KINDS.items()}
_BY_NAME = {dtype.names[0]: dtype for dtype in _KINDS if dtype.names}


def to_dtype(like: DTypeLike) -> DType:
    dtype = _BY_NAME[like] if isinstance(like, str) and like in _BY_NAME else np.dtype(like)
    if dtype.hasobject or dtype.itemsize == 0 or dtype.shape:
        raise TypeError(f"an Array cannot have elements of type {dtype}")
    return dtype


def is_stand_in(dtype: DType) -> bool:
    return dtype in _BY_NAME.values()


def to_kind(dtype: DType) -> Kind:
    """The types of ml_dtypes go by the same names as ours."""
    kind = _KINDS.get(dtype) or _KINDS.get(_BY_NAME.get(dtype.name, dtype))
    if kind is None:
        raise BufferError(f"DLPack has no elements of type {dtype}")
    return kind


def from_kind(kind: Kind) -> DType:
    if kind not in _DTYPES:
        raise BufferError(f"an Array has no elements of DLPack's code {kind[0]} and {kind[1]} bits")
    return _DTYPES[kind]
