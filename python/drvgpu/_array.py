"""The Array, and its ways into other libraries."""

import math
import operator
import socket
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from drvgpu import _core
from drvgpu._dtypes import DType, has_buffer_format, is_added_to_numpy, to_dtype, to_kind
from drvgpu._sources import MOST_DIMENSIONS, to_numpy

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from drvgpu._device import Device

ShapeLike = SupportsIndex | Iterable[SupportsIndex]
Shape = tuple[int, ...]
Channel: TypeAlias = "socket.socket | Connection"
"""A Unix socket, or an end of a multiprocessing.Pipe."""

DL_CPU, DL_CUDA, DL_ROCM = 1, 2, 10


def to_shape(like: ShapeLike, dtype: DType) -> Shape:
    """Refuses what NumPy could not hold."""
    listed: Any = like if isinstance(like, tuple | list) or np.iterable(like) else (like,)
    shape = tuple(map(operator.index, listed))
    if len(shape) > MOST_DIMENSIONS or (shape and min(shape) < 0):
        raise ValueError(f"a shape has at most {MOST_DIMENSIONS} extents, and none is negative")
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise ValueError(f"the shape {shape} is too large for any array")
    return shape


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A view if the array is contiguous, and else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Array(_core.Viewable):
    """Elements in row-major order, in memory of one device. A Device or a Pool makes one."""

    __slots__ = ("__weakref__", "_bytes", "_device", "_dtype", "_shape")

    def __init__(self, device: "Device", memory: _core.Bytes, shape: Shape, dtype: DType) -> None:
        super().__init__()
        self._device, self._bytes, self._shape, self._dtype = device, memory, shape, dtype

    @property
    def device(self) -> "Device":
        return self._device

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._bytes.size

    @property
    def memory(self) -> str:
        """The kind of memory: "device", "host", "shared", "svm" or "unified"."""
        return self._bytes.type.name

    @property
    def readonly(self) -> bool:
        """Whether it wraps a tensor that was lent only for reading."""
        return self._bytes.readonly

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("an Array of no dimensions has no length")
        return self._shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("an Array has no truth value: use size, or numpy()")

    def __repr__(self) -> str:
        return f"<drvgpu.Array {self.shape} {self.dtype} in {self.memory} memory of {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Array cannot be pickled: use numpy() for a copy, or send()")

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, after the work on the array's streams."""
        result = np.empty(self._shape, self._dtype)
        self._bytes.read(_as_bytes(result))
        return result

    def copy_from(self, source: "Array | ArrayLike", stream: _core.Stream | None = None) -> None:
        """Copies an array of the same shape and type.

        With a stream, a copy from another Array runs in order on it. Any other copy blocks.
        """
        array = source if isinstance(source, Array) else to_numpy(source)
        if (array.shape, array.dtype) != (self._shape, self._dtype):
            raise ValueError(
                f"cannot copy {array.shape} {array.dtype} into {self._shape} {self._dtype}"
            )
        if isinstance(array, Array):
            self._bytes.copy_from(array._bytes, stream)
            return
        if stream is not None:
            stream.synchronize()
        self._bytes.write(_as_bytes(array))

    def view(self, dtype: DTypeLike | None = None, shape: ShapeLike | None = None) -> "Array":
        """The same bytes with another type or shape. Without a shape the result is flat."""
        kind = self._dtype if dtype is None else to_dtype(dtype)
        extents = to_shape(self.nbytes // kind.itemsize if shape is None else shape, kind)
        if math.prod(extents) * kind.itemsize != self.nbytes:
            raise ValueError(f"{self.nbytes} bytes are not {extents} {kind}")
        return Array(self._device, self._bytes, extents, kind)

    def pointer(self, stream: _core.Stream | None = None) -> int:
        """The address, or the cl_mem, for kernels on a stream, which becomes one of the array's."""
        return self._bytes.pointer(stream)

    def wait(self) -> None:
        """Waits for the work on the array's streams."""
        self._bytes.wait()

    def is_ready(self) -> bool:
        return self._bytes.is_ready()

    def send(self, connection: Channel) -> None:
        """Gives the memory of a shareable array to the other end of a Unix socket."""
        self._bytes.send(connection.fileno())

    def share_with(self, other: "Device") -> "Array":
        """The memory of a shareable array, for another backend on the same GPU."""
        return Array(other, other._manager.share(self._bytes), self._shape, self._dtype)

    def _host_view(self) -> NDArray[Any]:
        """What the buffer protocol gives. If this fails, NumPy goes on to __array__."""
        if self.memory == "device":
            raise BufferError("the host cannot see device memory: use numpy() for a copy")
        if not has_buffer_format(self._dtype):
            raise BufferError(f"a buffer has no format for {self._dtype}: use numpy.asarray")
        return self._map()

    def _map(self) -> NDArray[Any]:
        flat = self._bytes.map() if self.nbytes else np.empty(0, np.uint8)
        flat.flags.writeable = not self.readonly
        return flat.view(self._dtype).reshape(self._shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.memory == "device":
            raise ValueError("device memory reaches NumPy only as a copy")
        if copy is False and dtype is not None and np.dtype(dtype) != self._dtype:
            raise ValueError(f"{self._dtype} becomes {np.dtype(dtype)} only in a copy")
        host = self.numpy() if copy or self.memory == "device" else self._map()
        return np.asarray(host, dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It waits for the array's streams, since some consumers ignore the one it names."""
        if _core.dlpack_device(self._bytes)[0] != DL_CUDA:
            raise AttributeError("only the memory of a CUDA device has __cuda_array_interface__")
        if is_added_to_numpy(self._dtype):
            raise TypeError(f"__cuda_array_interface__ cannot name {self._dtype}: use from_dlpack")
        self._bytes.finish_streams()
        self._bytes.lend()
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.str,
            "descr": self._dtype.descr,
            "data": (self.pointer(), self.readonly),
            "strides": None,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _core.dlpack_device(self._bytes)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        kind = to_kind(self._dtype)
        own = self.__dlpack_device__()
        target = own if dl_device is None else tuple(dl_device)
        if target != own and (copy is False or target != (DL_CPU, 0)):
            raise BufferError(f"the array is on DLPack's device {own}, and not on {target}")
        consumer = _find_consumer(target[0], stream)
        source = self
        if copy or target != own:
            memory: Any = self.memory if target == own else "host"
            source = self._device.empty(self._shape, self._dtype, memory)
            source.copy_from(self)
        versioned = max_version is not None and max_version[0] >= 1
        return _core.to_dlpack(
            source._bytes, kind, self._shape, consumer, versioned, source is not self
        )


def _find_consumer(device_type: int, stream: int | None) -> int | None:
    """The handle that DLPack's number for a stream stands for; None for no stream."""
    if stream == -1 or (stream is None and device_type not in (DL_CUDA, DL_ROCM)):
        return None
    if stream is None or (device_type, stream) in ((DL_CUDA, 1), (DL_ROCM, 0)):
        return 0
    if (device_type == DL_CUDA and stream >= 2) or (device_type == DL_ROCM and stream > 2):
        return stream
    raise ValueError(f"{stream} is no stream of DLPack's device type {device_type}")
