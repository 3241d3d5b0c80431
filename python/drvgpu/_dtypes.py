"""Element types, as NumPy and DLPack name them."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

DType = np.dtype[Any]
Kind = tuple[int, int]  # DLPack's code, and the bits

bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float8_e4m3fnuz: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
float8_e5m2fnuz: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)
float8_e8m0fnu: DType = np.dtype(ml_dtypes.float8_e8m0fnu)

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
    np.dtype(ml_dtypes.float8_e3m4): (7, 8),
    np.dtype(ml_dtypes.float8_e4m3): (8, 8),
    np.dtype(ml_dtypes.float8_e4m3b11fnuz): (9, 8),
    float8_e4m3fn: (10, 8),
    float8_e4m3fnuz: (11, 8),
    float8_e5m2: (12, 8),
    float8_e5m2fnuz: (13, 8),
    float8_e8m0fnu: (14, 8),
}
_DTYPES = {kind: dtype for dtype, kind in _KINDS.items()}


def to_dtype(like: DTypeLike) -> DType:
    dtype = np.dtype(like)
    if dtype.hasobject or dtype.itemsize == 0 or dtype.shape:
        raise TypeError(f"an Array cannot have elements of type {dtype}")
    return dtype


def is_added_to_numpy(dtype: DType) -> bool:
    """Whether it has a type such as bfloat16, which a description in letters cannot name."""
    if dtype.names is None:
        return dtype.base.type.__module__ != "numpy"
    return any(is_added_to_numpy(dtype[name].base) for name in dtype.names)


@functools.lru_cache
def has_buffer_format(dtype: DType) -> bool:
    """Whether the type is the same after a trip through the buffer protocol."""
    try:
        return bool(np.asarray(np.empty(1, dtype).data).dtype == dtype)
    except (ValueError, RuntimeError):
        return False


def to_kind(dtype: DType) -> Kind:
    if dtype not in _KINDS or not dtype.isnative:
        raise BufferError(f"DLPack has no elements of type {dtype}")
    return _KINDS[dtype]


def from_kind(kind: Kind) -> DType:
    if kind not in _DTYPES:
        raise BufferError(f"an Array has no elements of DLPack's code {kind[0]} and {kind[1]} bits")
    return _DTYPES[kind]
