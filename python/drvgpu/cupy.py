"""CuPy on DrvGPU's pool."""

from typing import Any, NoReturn

import cupy

import drvgpu
from drvgpu import _core


def _open(index: int) -> drvgpu.Device:
    return drvgpu.open("hip" if cupy.cuda.runtime.is_hip else "cuda", index)


def _refuse(size: int, index: int, reason: str, memory: Any = "device") -> NoReturn:
    gpu = _open(index)
    reserved = gpu.statistics()["types"][memory.capitalize()]["reserved_bytes"]
    limit = min(gpu.budget(memory), gpu.total_memory) if memory == "device" else gpu.budget(memory)
    raise cupy.cuda.memory.OutOfMemoryError(size, reserved, limit) from MemoryError(reason)


def _allocate_pinned(size: int) -> Any:
    index = cupy.cuda.runtime.getDevice()
    try:
        block = _core.allocate_pinned(_open(index)._manager, size)
    except MemoryError as error:
        _refuse(size, index, str(error), "shared")
    return cupy.cuda.PinnedMemoryPointer(block, 0)


def install() -> None:
    """Makes the pool CuPy's allocator of device and pinned memory. Earlier arrays stay valid."""
    cupy.cuda.set_allocator(
        _core.make_cupy_allocator(
            lambda index: _open(index)._manager,
            cupy.cuda.runtime.getDevice,
            cupy.cuda.get_current_stream,
            cupy.cuda.UnownedMemory,
            cupy.cuda.MemoryPointer,
            _refuse,
        )
    )
    cupy.cuda.set_pinned_memory_allocator(_allocate_pinned)
