"""What may come in as an array. An Array has only values, so nothing else may be lost."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drvgpu._dtypes import DType

_ONLY_VALUES = (np.ndarray, np.memmap, np.recarray)


def refuse_subclass(kind: type) -> None:
    if issubclass(kind, np.ndarray) and kind not in _ONLY_VALUES:
        masked = issubclass(kind, np.ma.MaskedArray)
        loss, remedy = ("its mask", "filled()") if masked else ("its meaning", "numpy.asarray")
        raise TypeError(f"a {kind.__name__} would lose {loss} in an Array: use {remedy} first")


def _refuse_subclasses_in(items: list[Any] | tuple[Any, ...]) -> None:
    kinds = set(map(type, items))
    for kind in kinds:
        refuse_subclass(kind)
    if any(issubclass(kind, list | tuple) for kind in kinds):
        for item in items:
            if isinstance(item, list | tuple):
                _refuse_subclasses_in(item)


def to_numpy(source: ArrayLike, dtype: DType | None = None) -> NDArray[Any]:
    if isinstance(source, list | tuple):
        _refuse_subclasses_in(source)
    array = np.asanyarray(source, dtype)
    refuse_subclass(type(array))
    return np.asarray(array)
