"""Numba's CUDA arrays on DrvGPU's pool. NUMBA_CUDA_MEMORY_MANAGER=drvgpu.numba selects it too."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from numba import cuda
from numba.cuda.cudadrv import driver

import drvgpu
from drvgpu import _core


class MemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no stream, so a block is idle when it gets one, and is reused only after a wait
    for the device. Numba's own frees wait for the device too.
    """

    _contexts: ClassVar[dict[int, Any]] = {}
    _deferring = 0

    @cached_property
    def _gpu(self) -> drvgpu.Device:
        return drvgpu.open("cuda", int(self.context.device.id))

    @cached_property
    def _stream(self) -> drvgpu.Stream:
        return self._gpu.stream()

    @property
    def interface_version(self) -> int:
        return 1

    def initialize(self) -> None:
        # Numba makes a second context for a device only after it has reset the device.
        if self._contexts.setdefault(self._gpu.index, self.context) is not self.context:
            raise drvgpu.UnsupportedError("DrvGPU's pool cannot be used after cuda.close()")
        self.deallocations.memory_capacity = self._gpu.total_memory

    def memalloc(self, size: int) -> Any:
        try:
            block = self._gpu._manager.allocate(
                max(size, 1), _core.MemoryType.device, self._stream, may_wait=not self._deferring
            )
        except MemoryError as error:
            code = driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise driver.CudaAPIError(code, f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from None
        block.wait()
        address = ctypes.c_void_p(block.pointer(self._stream))
        return cuda.MemoryPointer(weakref.proxy(self.context), address, size, owner=block.lend())

    def get_memory_info(self) -> Any:
        if not self._deferring:
            self._gpu.synchronize()  # so that what has been freed counts as free
        return cuda.MemoryInfo(free=self._gpu.available(), total=self._gpu.total_memory)

    def get_ipc_handle(self, memory: Any) -> NoReturn:
        raise drvgpu.UnsupportedError(
            "pooled memory has no CUDA IPC handle: make a shareable drvgpu.Array, and send that"
        )

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        self._deferring += 1
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._deferring -= 1


_numba_memory_manager = MemoryManager


def install() -> None:
    """Makes the pool Numba's memory manager. Call it before Numba's first use of CUDA."""
    # A context keeps the manager that it was made with.
    contexts = [device.primary_context for device in driver.driver.devices.values()]
    if any(c is not None and not isinstance(c.memory_manager, MemoryManager) for c in contexts):
        raise RuntimeError("call drvgpu.numba.install() before Numba's first use of CUDA")
    cuda.set_memory_manager(MemoryManager)
