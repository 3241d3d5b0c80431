"""What may come in as an array. An Array has only values, so nothing else may be lost."""

import array
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drvgpu._dtypes import DType

_ONLY_VALUES = (np.ndarray, np.memmap, np.recarray)
# These hold no array.
_PLAIN = (int, float, complex, str, bytes, bytearray, memoryview, range, array.array, np.generic)
MOST_DIMENSIONS = 32 if np.__version__.startswith("1.") else 64


def refuse_subclass(kind: type) -> None:
    if issubclass(kind, np.ndarray) and kind not in _ONLY_VALUES:
        masked = issubclass(kind, np.ma.MaskedArray)
        loss, remedy = ("its mask", "filled()") if masked else ("its meaning", "numpy.asarray")
        raise TypeError(f"a {kind.__name__} would lose {loss} in an Array: use {remedy} first")


def _refuse_subclasses_in(items: Sequence[Any], depth: int) -> None:
    kinds = set(map(type, items))
    for kind in kinds:
        refuse_subclass(kind)
    if depth > MOST_DIMENSIONS:
        raise ValueError(f"an array has at most {MOST_DIMENSIONS} dimensions")
    if all(issubclass(kind, _PLAIN) for kind in kinds):
        return
    for item in items:
        if hasattr(item, "__array__"):
            refuse_subclass(type(np.asanyarray(item)))
        elif _is_nested(item):
            _refuse_subclasses_in(item, depth + 1)


def _is_nested(source: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(source, Sequence) and not isinstance(source, _PLAIN)


def to_numpy(source: ArrayLike, dtype: DType | None = None) -> NDArray[Any]:
    if _is_nested(source):
        _refuse_subclasses_in(source, 1)
    result = np.asanyarray(source, dtype)
    refuse_subclass(type(result))
    return np.asarray(result)
