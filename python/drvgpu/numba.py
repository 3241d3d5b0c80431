"""Numba's CUDA arrays on DrvGPU's pool. NUMBA_CUDA_MEMORY_MANAGER=drvgpu.numba selects it too."""

import ctypes
import functools
import weakref
from typing import Any, ClassVar

import numba
from numba import cuda
from numba.cuda.cudadrv import driver

import drvgpu
from drvgpu import _core


class _Pooled(driver.AutoFreePointer):  # type: ignore[misc]
    """A block of the pool."""


def _require_numba_cuda() -> None:
    if not hasattr(driver, "binding"):
        raise drvgpu.UnsupportedError(
            "DrvGPU needs the numba-cuda package with NVIDIA's bindings, and this is the CUDA "
            f"target of Numba {numba.__version__} without them"
        )


@functools.cache
def _tell_extents() -> None:
    """Numba asks the driver for the size of an array, and would get that of the pool's pages."""
    plain = driver.device_extents

    @functools.wraps(plain)
    def device_extents(devmem: Any) -> Any:
        block = getattr(getattr(devmem, "gpu_data", devmem), "owner", None)
        if not isinstance(block, _Pooled):
            return plain(devmem)
        return block.device_pointer_value, block.device_pointer_value + block.size

    driver.device_extents = device_extents


class MemoryManager(driver.NumbaCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no stream, so a block is idle when it gets one, and is reused only after all work
    on the device, as after Numba's own frees.

    The pool lives in a device's first primary context. Numba's own manager serves a context that
    was made by hand, or after cuda.close() has reset the device.
    """

    _first_contexts: ClassVar[dict[int, Any]] = {}

    def _is_pooled(self) -> bool:
        device = self.context.device
        return (
            getattr(device, "primary_context", None) is self.context
            and self._first_contexts.setdefault(int(device.id), self.context) is self.context
        )

    @functools.cached_property
    def _stream(self) -> drvgpu.Stream:
        return self._gpu.stream()

    @functools.cached_property
    def _gpu(self) -> drvgpu.Device:
        return drvgpu.open("cuda", int(self.context.device.id))

    def initialize(self) -> None:
        _require_numba_cuda()
        _tell_extents()
        super().initialize()

    def memalloc(self, size: int) -> Any:
        if not self._is_pooled():
            return super().memalloc(size)
        block = self._attempt_allocation(lambda: self._allocate(max(size, 1)))
        block.finish_streams()
        block.lend()
        address, held = block.pointer(self._stream), [block]
        allocations, deallocations = self.allocations, self.deallocations

        def free(_address: int) -> None:
            held.clear()

        def finalize() -> None:
            allocations.pop(address, None)
            # Numba's queue would keep the block from the other libraries.
            if deallocations.is_disabled:
                deallocations.add_item(free, address, size)
            else:
                free(address)

        context = weakref.proxy(self.context)
        allocations[address] = _Pooled(context, ctypes.c_void_p(address), size, finalizer=finalize)
        return allocations[address].own()

    def _allocate(self, size: int) -> _core.Bytes:
        try:
            return self._gpu._manager.allocate(size, _core.MemoryType.device, self._stream)
        except MemoryError as error:
            code = driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise driver.CudaAPIError(code, f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from None

    def get_memory_info(self) -> Any:
        if not self._is_pooled():
            return super().get_memory_info()
        return cuda.MemoryInfo(free=self._gpu.available(), total=self._gpu.total_memory)

    def get_ipc_handle(self, memory: Any) -> Any:
        base, _ = driver.driver.cuMemGetAddressRange(memory.device_pointer_value)
        try:
            handle = driver.driver.cuIpcGetMemHandle(base)
        except driver.CudaAPIError as error:
            raise drvgpu.UnsupportedError(
                "pooled pages have no CUDA IPC handle: set DRVGPU_VIRTUAL_MEMORY=0, or send a "
                "shareable drvgpu.Array"
            ) from error
        source = self.context.device.get_device_identity()
        offset = memory.device_pointer_value - int(base)
        return driver.IpcHandle(memory, handle, memory.size, source, offset=offset)


_numba_memory_manager = MemoryManager


def install() -> None:
    """Makes the pool Numba's memory manager. Call it before Numba's first use of CUDA."""
    _require_numba_cuda()
    # A context keeps the manager that it was made with.
    contexts = [device.primary_context for device in driver.driver.devices.values()]
    if any(c is not None and not isinstance(c.memory_manager, MemoryManager) for c in contexts):
        raise RuntimeError("call drvgpu.numba.install() before Numba's first use of CUDA")
    cuda.set_memory_manager(MemoryManager)
