"""Devices, their private pools, and tags."""

import contextlib
import json
import math
import operator
import socket
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from drvgpu import _core
from drvgpu._array import DL_CUDA, Array, Channel, ShapeLike, to_shape
from drvgpu._core import Stream
from drvgpu._dtypes import from_kind, to_dtype
from drvgpu._sources import refuse_subclass, to_numpy

Memory = Literal["device", "host", "shared", "pinned", "svm", "unified"]
SuspendMode = Literal["keep", "discard", "on_host"]
Size = int | str
"""Bytes, or a text such as "2G", "1.5 GiB", "80%" or "unlimited"."""

_Member = TypeVar("_Member", bound=Enum)


def _choose(members: type[_Member], name: str) -> _Member:
    try:
        return members[name]
    except KeyError:
        raise ValueError(f"{name!r} is not one of {', '.join(members.__members__)}") from None


def to_type(memory: str) -> _core.MemoryType:
    return _choose(_core.MemoryType, "shared" if memory == "pinned" else memory)


def _await_message(connection: Channel) -> int:
    """Waits as the socket is set to, and so that a signal interrupts it."""
    if isinstance(connection, socket.socket):
        connection.recv(1, socket.MSG_PEEK)
    else:
        connection.poll(None)
    return connection.fileno()


class SharedEvent:
    """An event that several processes can record and wait for."""

    def __init__(self, event: _core.SharedEvent) -> None:
        self._event = event

    def record(self, stream: Stream | None = None) -> None:
        self._event.record(stream)

    def enqueue_wait(self, stream: Stream | None = None) -> None:
        """Holds back the stream's later work until the latest record."""
        self._event.enqueue_wait(stream)

    def wait(self) -> None:
        self._event.wait()

    def is_ready(self) -> bool:
        return self._event.is_ready()

    def send(self, connection: Channel) -> None:
        """Keep the event until the other end has received it."""
        self._event.send(connection.fileno())


class _Source:
    """What a Device and a Pool have in common: they make arrays."""

    _manager: _core.Manager

    @property
    def device(self) -> "Device":
        raise NotImplementedError

    def empty(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = np.float64,
        memory: Memory = "device",
        *,
        stream: Stream | None = None,
        shareable: bool = False,
    ) -> Array:
        """An array that is not initialised, for `stream`. "pinned" is the same as "shared"."""
        return self._allocate(shape, dtype, memory, stream, False, shareable)

    def zeros(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = np.float64,
        memory: Memory = "device",
        *,
        stream: Stream | None = None,
        shareable: bool = False,
    ) -> Array:
        return self._allocate(shape, dtype, memory, stream, True, shareable)

    def array(
        self,
        source: Array | ArrayLike,
        dtype: DTypeLike | None = None,
        memory: Memory = "device",
        *,
        stream: Stream | None = None,
        shareable: bool = False,
    ) -> Array:
        """A copy of another Array, or of anything that NumPy can make an array of."""
        kind = None if dtype is None else to_dtype(dtype)
        as_it_is = isinstance(source, Array) and (kind is None or kind == source.dtype)
        values: Any = source if as_it_is else to_numpy(source, kind)
        result = self._allocate(values.shape, values.dtype, memory, stream, False, shareable)
        result.copy_from(values, stream)
        return result

    def reserve(self, size: Size, memory: Memory = "device") -> None:
        """Gets memory from the driver now, so that later allocations need not."""
        self._manager.reserve(self._to_bytes(size), to_type(memory))

    def _allocate(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        memory: Memory,
        stream: Stream | None,
        zeroed: bool,
        shareable: bool,
    ) -> Array:
        kind = to_dtype(dtype)
        extents = to_shape(shape, kind)
        size = math.prod(extents) * kind.itemsize
        block = self._manager.allocate(size, to_type(memory), stream, zeroed, shareable)
        return Array(self.device, block, extents, kind)

    def _to_bytes(self, size: Size) -> int:
        text = size if isinstance(size, str) else str(operator.index(size))
        return _core.parse_size(text, self._manager.total_memory)


class Device(_Source):
    """One device and its pool. drvgpu.open gives it."""

    def __init__(self, manager: _core.Manager) -> None:
        self._manager = manager

    @property
    def device(self) -> "Device":
        return self

    @property
    def backend(self) -> str:
        return self._manager.backend.lower()

    @property
    def index(self) -> int:
        return self._manager.index

    @property
    def name(self) -> str:
        return self._manager.name

    @property
    def total_memory(self) -> int:
        return self._manager.total_memory

    def __repr__(self) -> str:
        return f"<drvgpu.Device {self.backend}:{self.index} {self.name}>"

    def from_dlpack(self, tensor: Any) -> Array:
        """Another library's contiguous tensor, with no copy, on the default stream."""
        refuse_subclass(type(tensor))
        if getattr(tensor, "is_neg", bool)():
            raise BufferError("DLPack would lose the tensor's sign: use resolve_neg() first")
        options = {"stream": 1} if tensor.__dlpack_device__()[0] == DL_CUDA else {}

        def export() -> object:
            try:
                return tensor.__dlpack__(max_version=(1, 1), **options)
            except TypeError:  # Producers from before DLPack 1.0 have no such argument.
                return tensor.__dlpack__(**options)

        block, kind, shape = _core.from_dlpack(self._manager, export)
        return Array(self, block, tuple(shape), from_kind(kind))

    def stream(self, *, timing: bool = False, priority: int = 0) -> Stream:
        """A new stream, which does not order itself against the default one."""
        return self._manager.create_stream(timing, priority)

    def borrow_stream(self, stream: Any, *, timing: bool = False) -> Stream:
        """Wraps, and keeps alive, a stream of PyTorch, CuPy or any with __cuda_stream__.

        A bare handle works too, and must outlive the result.
        """
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        else:
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        return self._manager.borrow_stream(handle, timing, stream)

    def synchronize(self) -> None:
        """Waits for all work on the device."""
        self._manager.synchronize()

    def pool(self, name: str = "") -> "Pool":
        """A private pool, which can be suspended. It shares this device's budgets."""
        return Pool(self, self._manager.create_pool(name))

    def statistics(self) -> dict[str, Any]:
        """The figures of all memory types together, and under "types", "tags" and "pools" apart."""
        snapshot: dict[str, Any] = json.loads(self._manager.statistics())
        totals: dict[str, Any] = snapshot["total"]
        return totals | snapshot

    def report(self) -> str:
        """The statistics as a table."""
        return self._manager.report()

    def reset_statistics(self) -> None:
        """Clears the sums, and lowers the peaks to what is live."""
        self._manager.reset_statistics()

    def budget(self, memory: Memory = "device") -> int:
        return self._manager.budget(to_type(memory))

    def set_budget(self, size: Size, memory: Memory = "device") -> None:
        """Limits what is held from the driver. A percentage is of the device's memory."""
        self._manager.set_budget(self._to_bytes(size), to_type(memory))

    def available(self, memory: Memory = "device") -> int:
        """The bytes that could still be allocated."""
        return self._manager.available(to_type(memory))

    def trim(self, keep: Size = 0) -> int:
        """Gives idle memory back to the driver, and returns its bytes."""
        return self._manager.trim(self._to_bytes(keep))

    def receive(
        self, connection: Channel, dtype: DTypeLike = np.uint8, shape: ShapeLike | None = None
    ) -> Array:
        """The memory from Array.send, or from SendBuffer in C++. Only its size travels."""
        kind = to_dtype(dtype)
        block = self._manager.receive(_await_message(connection))
        return Array(self, block, (block.size,), np.dtype(np.uint8)).view(kind, shape)

    def shared_event(self) -> SharedEvent:
        return SharedEvent(self._manager.create_shared_event())

    def receive_event(self, connection: Channel) -> SharedEvent:
        return SharedEvent(self._manager.receive_event(_await_message(connection)))


class Pool(_Source):
    """Memory that can leave the device, and come back at the same addresses."""

    _manager: _core.Pool

    def __init__(self, device: Device, pool: _core.Pool) -> None:
        self._device, self._manager = device, pool
        self._asked: SuspendMode | None = None
        # Once PyTorch has used the pool. One throws if it must not be suspended now, and the other
        # lists the blocks that must stay usable in any mode.
        self._check_suspension: Callable[[Pool], None] = lambda _: None
        self._list_spared: Callable[[], list[tuple[int, int]]] | None = None

    @property
    def device(self) -> Device:
        return self._device

    @property
    def suspended(self) -> str | None:
        """The mode that it is suspended in."""
        mode = self._manager.mode
        return None if mode is None else self._asked or mode.name

    def suspend(self, mode: SuspendMode | None = None) -> None:
        """Waits for the device, and gives the pool's device memory back.

        After "on_host" kernels can still use the memory, across the link. That is the default,
        where the device has it. "keep" saves the contents on the host, and "discard" leaves zeros;
        no kernel may then use the memory. For PyTorch's tensors, see drvgpu.torch.use_pool.
        """
        chosen = None if mode is None else _choose(_core.SuspendMode, mode)
        self._check_suspension(self)
        if self._list_spared is None or mode in (None, "on_host"):
            self._manager.suspend(chosen)
        elif mode == "keep":
            self._manager.suspend(None)
        else:
            self._manager.discard_except(self._list_spared())
        self._asked = mode

    def resume(self) -> None:
        """After a MemoryError the pool is still suspended, and nothing is lost."""
        self._manager.resume()

    def statistics(self) -> dict[str, Any]:
        return self._manager.describe()

    def trim(self, keep: Size = 0) -> int:
        return self._manager.trim(self._to_bytes(keep))


_devices: dict[tuple[str, int], Device] = {}


def open(backend: str = "auto", index: int = 0) -> Device:
    """The process's one Device for "cuda", "hip", "opencl", "cpu" or "auto", and that index."""
    key = (_core.choose_backend(backend), operator.index(index))
    return _devices.get(key) or _devices.setdefault(key, Device(_core.open_shared(*key)))


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Names what this thread allocates meanwhile, through any library, in statistics and traces."""
    scope = _core.Tag(name)
    try:
        yield
    finally:
        scope.end()
